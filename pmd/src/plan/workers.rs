//! Which worker serves which queue, and on which CPU.

use std::collections::HashMap;

use super::PortPlan;
use crate::base::error::refuse;
use crate::{PortConfig, QueueId, Result, Stream, WorkerConfig};

pub(super) fn check_streams(workers: &[WorkerConfig], ports: &[PortPlan]) -> Result<()> {
    let exists = |side: &str, queue: Option<QueueId>, count: fn(&PortConfig) -> u16| {
        let Some(queue) = queue else { return Ok(()) };
        if ports.get(queue.port).is_some_and(|port| queue.queue < count(&port.config)) {
            return Ok(());
        }
        let cause = format!("a stream uses {side} {queue}, which does not exist");
        refuse(cause, "ports and queues count from 0")
    };
    let mut pollers = HashMap::new();
    for (index, worker) in workers.iter().enumerate() {
        for &Stream { rx, tx, leg } in &worker.streams {
            let spread = leg.map(|leg| leg.fan_out);
            if rx.is_none() && tx.is_none() {
                return refuse(
                    "a stream has no queue",
                    "give it one to receive from or to send to",
                );
            }
            exists("receive", rx, |port| port.rx_queues)?;
            exists("transmit", tx, |port| port.tx_queues)?;
            if let Some(rx) = rx
                && let Some(other) = pollers.insert(rx, (index, spread))
                && (spread.is_none() || other != (index, spread))
            {
                let remedy =
                    "give the port a queue for each, or give both one worker and one `spread`";
                return refuse(format!("two streams use receive {rx}"), remedy);
            }
        }
    }
    Ok(())
}

/// Checks the CPUs that were chosen by hand, and chooses for the other workers.
pub(super) fn place(workers: &mut [WorkerConfig], allowed: &[usize]) -> Result<()> {
    let chosen: Vec<_> = workers.iter().flat_map(|worker| worker.cpus.clone()).collect();
    if let Some(cpu) = chosen.iter().find(|cpu| !allowed.contains(cpu)) {
        let cause = format!("CPU {cpu} is not one that this process may use");
        return refuse(cause, format!("choose from {allowed:?}"));
    }
    // Free CPUs first, and among them the first one last: it tends to take the system's interrupts.
    let mut candidates = allowed.to_vec();
    candidates.sort_by_key(|cpu| (chosen.contains(cpu), Some(cpu) == allowed.first()));
    for (worker, &cpu) in
        workers.iter_mut().filter(|worker| worker.cpus.is_empty()).zip(candidates.iter().cycle())
    {
        worker.cpus.push(cpu);
    }
    Ok(())
}

/// How many of `streams` send on each transmit queue.
pub(crate) fn senders<'a>(streams: impl Iterator<Item = &'a Stream>) -> HashMap<QueueId, usize> {
    let mut senders = HashMap::new();
    streams
        .filter_map(|stream| stream.tx)
        .for_each(|queue| *senders.entry(queue).or_default() += 1);
    senders
}
