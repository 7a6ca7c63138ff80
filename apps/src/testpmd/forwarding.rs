//! One stretch of forwarding, from start to stop.

use std::sync::Arc;
use std::time::{Duration, Instant};

use pollmode::{PortId, PortStats, Result, Runtime, Stream, WorkerReport, Workers};

use super::setup::Setup;
use crate::modes::{BadChecksums, Launch, Surroundings};

pub struct Forwarding {
    pub workers: Workers,
    started: Instant,
    bad_checksums: Vec<Arc<BadChecksums>>,
}

/// What a stretch of forwarding did.
#[derive(Default)]
pub struct Summary {
    pub elapsed: Duration,
    /// In the order of the setup's lcores. It is empty if a worker failed.
    pub workers: Vec<WorkerReport>,
    /// By port.
    pub ports: Vec<PortStats>,
    /// The bad IP and transport checksums that each stream received, in the order of the setup's routes.
    pub bad_checksums: Vec<(u64, u64)>,
}

impl Forwarding {
    pub fn start(setup: &Setup, runtime: &Runtime) -> Result<Self> {
        let places: Vec<_> = setup
            .lcores
            .iter()
            .flat_map(|(lcore, routes)| routes.iter().map(move |route| (lcore, route)))
            .collect();
        let bad_checksums: Vec<Arc<BadChecksums>> = places.iter().map(|_| Arc::default()).collect();
        let mac = |port: PortId| runtime.ports()[port].info().mac;
        let surroundings = |stream: &Stream| {
            let is_this = |(_, route): &(_, &super::streams::Route)| {
                stream.rx == Some(route.rx) || stream.tx == Some(route.tx)
            };
            let index = places.iter().position(is_this).expect("each stream was made from a route");
            let (lcore, route) = places[index];
            Surroundings {
                own: mac(route.tx.port),
                peer: setup.peer(route.tx.port),
                lcore: lcore.id as u32,
                bad_checksums: Arc::clone(&bad_checksums[index]),
            }
        };
        let launch = Launch {
            runtime,
            frames: &setup.frames,
            first_bursts: setup.flags.tx_first.into(),
            surroundings: &surroundings,
        };
        let started = Instant::now();
        Ok(Self { workers: launch.start(setup.flags.mode())?, started, bad_checksums })
    }

    /// Stops the workers. There are totals even if one of them failed.
    pub fn stop(self, runtime: &Runtime) -> (Summary, Result<()>) {
        let (workers, verdict) = match self.workers.stop() {
            Ok(reports) => (reports, Ok(())),
            Err(error) => (Vec::new(), Err(error)),
        };
        let summary = Summary {
            elapsed: self.started.elapsed(),
            workers,
            ports: runtime.ports().iter().map(pollmode::Port::stats).collect(),
            bad_checksums: self.bad_checksums.iter().map(|bad| bad.counts()).collect(),
        };
        (summary, verdict)
    }
}
