//! Which worker serves which queue, and on which CPU.

use std::collections::HashMap;

use super::PortPlan;
use crate::{Error, PortConfig, QueueId, Result, Stream, WorkerConfig};

pub(super) fn check_streams(workers: &[WorkerConfig], ports: &[PortPlan]) -> Result<()> {
    let exists = |side: &str, queue: Option<QueueId>, count: fn(&PortConfig) -> u16| match queue {
        Some(queue)
            if ports.get(queue.port).is_none_or(|port| queue.queue >= count(&port.config)) =>
        {
            let missing =
                Error::config(format!("a stream uses {side} {queue}, which does not exist"));
            Err(missing.with_remedy("ports and queues count from 0"))
        }
        _ => Ok(()),
    };
    let mut pollers = HashMap::new();
    for (index, worker) in workers.iter().enumerate() {
        for &Stream { rx, tx, spread } in &worker.streams {
            if rx.is_none() && tx.is_none() {
                return Err(Error::config("a stream has no queue")
                    .with_remedy("give it one to receive from or to send to"));
            }
            exists("receive", rx, |port| port.rx_queues)?;
            exists("transmit", tx, |port| port.tx_queues)?;
            if let Some(rx) = rx
                && pollers
                    .insert(rx, (index, spread))
                    .is_some_and(|other| spread.is_none() || other != (index, spread))
            {
                let twice = Error::config(format!("two streams use receive {rx}"));
                return Err(twice.with_remedy(
                    "give the port a queue for each, or give both one worker and one `spread`",
                ));
            }
        }
    }
    Ok(())
}

/// Checks the CPUs that were chosen by hand, and chooses for the other workers.
pub(super) fn place(workers: &mut [WorkerConfig], allowed: &[usize]) -> Result<()> {
    let chosen: Vec<_> = workers.iter().flat_map(|worker| worker.cpus.clone()).collect();
    if let Some(cpu) = chosen.iter().find(|cpu| !allowed.contains(cpu)) {
        let forbidden = Error::config(format!("CPU {cpu} is not one that this process may use"));
        return Err(forbidden.with_remedy(format!("choose from {allowed:?}")));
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
