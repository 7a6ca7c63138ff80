//! A service's workers, the ports that they serve, and the counts that outlive them.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::{Outline, snapshot};
use crate::base::lock::lock;
use crate::worker::is_on_worker;
use crate::{DropReason, Port, QueueId, Result, StreamReport, WorkerReport, Workers};

/// A worker that takes longer to answer is stalled.
const STALL: Duration = Duration::from_secs(1);

/// Whether a worker is stalled, and its last answer.
pub(crate) type Answer = (bool, Option<WorkerReport>);

/// What streams have counted, by the names of forwards and of ports.
#[derive(Clone, Default)]
pub(crate) struct ForwardTotals {
    pub(super) forwards: HashMap<String, snapshot::Forward>,
    pub(super) unmatched: HashMap<String, u64>,
}

pub(crate) struct WorkerSet {
    pub(crate) outline: Arc<Outline>,
    /// In the outline's order, which after a reload need not be that of their ids.
    pub(crate) ports: Vec<Port>,
    workers: Option<Workers>,
    last_reports: Mutex<Vec<Option<WorkerReport>>>,
    /// The counts of the workers that have stopped.
    pub(super) past: ForwardTotals,
    /// Which links were up when the service stopped.
    pub(super) last_links: Vec<bool>,
    /// Likewise, for the states of bonds' members.
    pub(super) last_bonds: Vec<Option<crate::driver::BondStatus>>,
}

impl WorkerSet {
    pub(super) fn new(outline: Arc<Outline>, ports: Vec<Port>, workers: Workers) -> Self {
        Self {
            last_reports: Mutex::new(vec![None; outline.owners.len()]),
            outline,
            ports,
            workers: Some(workers),
            past: ForwardTotals::default(),
            last_links: Vec::new(),
            last_bonds: Vec::new(),
        }
    }

    /// The workers, unless they have been stopped.
    pub(crate) fn get(&self) -> Option<&Workers> {
        self.workers.as_ref()
    }

    /// The workers, unless they have been stopped or have failed.
    pub(super) fn running(&self) -> Option<&Workers> {
        self.get().filter(|workers| !workers.have_failed())
    }

    /// Replaces the stopped workers with `workers`, which were launched for the current outline.
    pub(crate) fn restart(&mut self, workers: Workers) {
        self.last_reports = Mutex::new(vec![None; self.outline.owners.len()]);
        self.workers = Some(workers);
    }

    pub(crate) fn stop(&mut self) -> Result<()> {
        let Some((outcome, reports)) = self.workers.take().map(|mut workers| workers.join()) else {
            return Ok(());
        };
        for (worker, (last, report)) in lock(&self.last_reports).iter_mut().zip(reports).enumerate()
        {
            *last = report.or(last.take());
            // The rest of a report stays, for a snapshot after the end.
            if let Some(report) = last {
                let streams = std::mem::take(&mut report.streams);
                add_streams(&mut self.past, &self.outline, worker, &streams);
            }
        }
        outcome
    }

    /// Counts as stopped the packets that replaced modes still `held`, by worker and then by stream.
    pub(crate) fn count_held(&mut self, held: &[Vec<u64>]) {
        for (worker, held) in held.iter().enumerate() {
            let streams = self.outline.streams(worker).zip(held);
            for ((_, forward), held) in streams.filter(|(_, held)| **held > 0) {
                let discards =
                    &mut self.past.forwards.entry(forward.name.clone()).or_default().discards;
                *discards.entry(DropReason::Stopped.name().to_owned()).or_default() += held;
            }
        }
    }

    /// Asks each worker for its report. A worker that calls this would wait for itself, so it gets the last reports.
    pub(super) fn ask(&self) -> Vec<Answer> {
        let answers =
            self.get().filter(|_| !is_on_worker()).map(|workers| workers.reports_within(STALL));
        let mut last_reports = lock(&self.last_reports);
        let Some(answers) = answers else {
            return last_reports.iter().map(|last| (false, last.clone())).collect();
        };
        let update = |(last, answer): (&mut Option<WorkerReport>, Option<WorkerReport>)| {
            let is_stalled = answer.is_none();
            // Another thread may have stored a later report.
            *last = last.take().into_iter().chain(answer).max_by_key(|report| report.elapsed);
            (is_stalled, last.clone())
        };
        last_reports.iter_mut().zip(answers).map(update).collect()
    }
}

/// Adds the counts of one worker's `streams` to those of their forwards.
pub(super) fn add_streams(
    totals: &mut ForwardTotals,
    outline: &Outline,
    worker: usize,
    streams: &[StreamReport],
) {
    for ((planned, owner), stream) in outline.streams(worker).zip(streams) {
        let name = |queue: QueueId| &outline.ports[queue.port].name;
        if let Some(rx) = planned.rx.filter(|_| stream.unmatched > 0) {
            *totals.unmatched.entry(name(rx).clone()).or_default() += stream.unmatched;
        }
        for &(forward, count) in &stream.matched {
            let name = outline.forwards[forward].name.clone();
            totals.forwards.entry(name).or_default().matched += count;
        }
        let parts =
            stream.by_forward.iter().map(|(forward, part)| (&outline.forwards[*forward], part));
        for (forward, part) in parts.chain(stream.by_forward.is_empty().then_some((owner, stream)))
        {
            add(
                totals.forwards.entry(forward.name.clone()).or_default(),
                part,
                planned.tx.map(name),
            );
        }
    }
}

fn add(total: &mut snapshot::Forward, stream: &StreamReport, output: Option<&String>) {
    total.received += stream.received;
    total.generated += stream.generated;
    total.sent += stream.sent;
    total.dropped += stream.dropped;
    total.consumed += stream.consumed;
    for (sums, counts) in
        [(&mut total.discards, &stream.discards), (&mut total.counters, &stream.counters)]
    {
        for &(name, count) in counts {
            let sum = sums.entry(name.to_owned()).or_default();
            *sum = sum.wrapping_add(count);
        }
    }
    let Some(port) = output else { return };
    if total.outputs.iter().all(|known| known.port != *port) {
        total.outputs.push(snapshot::Output { port: port.clone(), ..Default::default() });
    }
    for known in total.outputs.iter_mut().filter(|known| known.port == *port) {
        (known.sent, known.dropped) = (known.sent + stream.sent, known.dropped + stream.dropped);
    }
}
