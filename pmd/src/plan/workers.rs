//! Which worker serves which queue, and on which CPU.

use std::collections::HashSet;

use super::PortPlan;
use crate::{Error, PortConfig, QueueId, Result, Stream, WorkerConfig};

pub(super) fn check_streams(workers: &[WorkerConfig], ports: &[PortPlan]) -> Result<()> {
    if workers.iter().any(|worker| worker.streams.contains(&Stream::default())) {
        return Err(Error::config("a stream has no queue")
            .with_remedy("give it one to receive from or to send to"));
    }
    let check = |side: &str, end: fn(&Stream) -> Option<QueueId>, count: fn(&PortConfig) -> u16| {
        let mut taken = HashSet::new();
        for queue in workers.iter().flat_map(|worker| &worker.streams).filter_map(end) {
            if ports.get(queue.port).is_none_or(|port| queue.queue >= count(&port.config)) {
                let missing =
                    Error::config(format!("a stream uses {side} {queue}, which does not exist"));
                return Err(missing.with_remedy("ports and queues count from 0"));
            }
            if !taken.insert(queue) {
                let twice = Error::config(format!("two streams use {side} {queue}"));
                return Err(twice.with_remedy("give the port a queue for each"));
            }
        }
        Ok(())
    };
    check("receive", |stream| stream.rx, |port| port.rx_queues)?;
    check("transmit", |stream| stream.tx, |port| port.tx_queues)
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
