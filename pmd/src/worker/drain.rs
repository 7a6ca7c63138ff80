//! Telling when the queues have drained, or every input file has been forwarded.

use std::time::{Duration, Instant};

use super::{StreamReport, WorkerReport, Workers};
use crate::driver::Input;
use crate::{Error, Port, QueueId, Result, Runtime};

/// How long to wait for live ports to fall quiet once the files are done. They may never do so.
const LIVE_GRACE: Duration = Duration::from_millis(250);

impl Workers {
    /// Waits until the workers have nothing left to do, for at most `limit`. Says whether they had not.
    pub(crate) fn drain(&self, limit: Duration) -> bool {
        let (start, mut last) = (Instant::now(), Vec::new());
        while let Some(now) = self
            .reports_within(limit.saturating_sub(start.elapsed()))
            .into_iter()
            .collect::<Option<Vec<_>>>()
        {
            // Each has looked since the last sighting, and found nothing.
            let is_done = |(then, now): (&WorkerReport, &WorkerReport)| {
                now.idle_cycles > then.idle_cycles
                    && now.streams == then.streams
                    && now.streams.iter().all(|stream| !stream.blocked)
            };
            if last.len() == now.len() && last.iter().zip(&now).all(is_done) {
                return true;
            } else if start.elapsed() > limit {
                break;
            }
            last = now;
            std::thread::sleep(Duration::from_millis(1));
        }
        false
    }
}

/// Watches for the moment when all input files have been read and every ring has drained.
#[derive(Debug)]
pub struct DrainWatch {
    ports: Vec<Port>,
    /// Those whose files the workers read.
    files: Vec<Port>,
    patience: Duration,
    last: Option<Sighting>,
    last_progress: Instant,
}

#[derive(Clone, Copy, Debug)]
struct Sighting {
    /// Grows whenever a packet leaves a file or a ring, or a stream that reads one.
    patient_work: u64,
    live_work: u64,
    finished: bool,
}

impl DrainWatch {
    /// Watches the files that `runtime`'s workers read. It is an error if none does, or if one never
    /// ends. `patience` is how long nothing may move before that counts as being stuck.
    pub fn new(runtime: &Runtime, patience: Duration) -> Result<Self> {
        let is_read = |port: &&Port| {
            runtime.plan().streams().any(|stream| stream.rx.is_some_and(|rx| rx.port == port.id()))
        };
        let files: Vec<_> = runtime
            .ports()
            .iter()
            .filter(is_read)
            .filter(|port| port.info().input != Input::Live)
            .cloned()
            .collect();
        if files.is_empty() {
            let endless =
                Error::config("no input file is being read, so there is no end to wait for");
            return Err(endless.with_remedy("receive from a file, or end after a time instead"));
        }
        if let Some(info) = files.iter().map(Port::info).find(|info| info.input == Input::Endless) {
            let endless = Error::config(format!(
                "{} replays its file for ever, so there is no end to wait for",
                info.name
            ));
            return Err(endless.with_remedy("replay it once, or end after a time instead"));
        }
        Ok(Self {
            ports: runtime.ports().to_vec(),
            files,
            patience,
            last: None,
            last_progress: Instant::now(),
        })
    }

    /// Whether all is forwarded. Call it again and again; it fails when progress has stopped.
    pub fn is_drained(&mut self, workers: &Workers) -> Result<bool> {
        let input = self.files.iter().map(|port| port.info().input).max();
        let streams: Vec<_> =
            workers.reports()?.into_iter().flat_map(|report| report.streams).collect();
        let work = |patient| {
            let streams = streams.iter().filter(|stream| stream.patient == patient);
            streams.map(|stream| stream.received + stream.sent).sum::<u64>()
        };
        let patient = || streams.iter().filter(|stream| stream.patient);
        // The input of an app may feed any output.
        let is_fed = |stream: &&StreamReport| stream.patient || stream.stream.rx.is_none();
        let is_waited_for = patient().any(|stream| stream.blocked);
        let blocked =
            streams.iter().filter(is_fed).filter(|stream| stream.blocked && is_waited_for);
        let blocked = { blocked }.find_map(|stream| stream.stream.tx);
        let unread = patient().any(|stream| stream.has_input) || self.neglected_queue().is_some();
        let now = Sighting {
            patient_work: work(true)
                + self.files.iter().map(|port| port.stats().rx.total_dropped()).sum::<u64>(),
            live_work: work(false),
            finished: input == Some(Input::Ended) && blocked.is_none() && !unread,
        };
        // Workers answer at different moments, so one sighting could miss a packet between two of
        // them. Two that agree, with no work done in between, cannot.
        let unchanged = self.last.replace(now).filter(|last| last.patient_work == now.patient_work);
        // Waiting for a pipe's writer is no fault, unless what it wrote is stuck.
        let Some(last) = unchanged.filter(|_| input != Some(Input::Waiting) || blocked.is_some())
        else {
            self.last_progress = Instant::now();
            return Ok(false);
        };
        if last.finished && now.finished {
            return Ok(last.live_work == now.live_work || self.last_progress.elapsed() > LIVE_GRACE);
        }
        if self.last_progress.elapsed() > self.patience {
            Err(self.stuck(blocked))
        } else {
            Ok(false)
        }
    }

    fn neglected_queue(&self) -> Option<QueueId> {
        self.ports.iter().find_map(Port::neglected_queue)
    }

    fn stuck(&self, blocked: Option<QueueId>) -> Error {
        let stuck = Error::runtime(format!(
            "no packet has moved for {:?}, and the input is not all forwarded",
            self.patience
        ));
        match (blocked, self.neglected_queue()) {
            (Some(tx), _) => stuck
                .with_remedy(format!("see that something takes the packets from transmit {tx}")),
            (None, Some(rx)) => stuck.with_remedy(format!("see that receive {rx} is polled")),
            (None, None) => stuck,
        }
    }
}
