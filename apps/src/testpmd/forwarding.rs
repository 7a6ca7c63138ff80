//! One forwarding run, from `start` to `stop`.

use std::sync::Arc;
use std::time::{Duration, Instant};

use pollmode::{Port, PortStats, Result, Runtime, Stream, StreamReport, WorkerReport, Workers};

use super::display::pool_name;
use super::settings::Settings;
use super::streams::Route;
use crate::modes::{BadChecksums, StreamSettings, Verbose, Verbosity};

pub struct Forwarding {
    pub workers: Workers,
    meter: FwdCounters,
}

/// The counters of a run, apart from the workers' own.
struct FwdCounters {
    started: Instant,
    bad_checksums: Vec<Arc<BadChecksums>>,
    /// The counts at the start, or when they were cleared.
    origin: Summary,
}

/// The statistics of a forwarding run.
pub struct Summary {
    pub settings: Settings,
    pub elapsed: Duration,
    /// In the order of the settings' layout. It is empty if a worker failed.
    pub workers: Vec<WorkerReport>,
    /// By port.
    pub ports: Vec<PortStats>,
    /// The bad IP and transport checksums that each stream received, in the order of the routes.
    pub bad_checksums: Vec<(u64, u64)>,
}

impl Forwarding {
    /// The runtime has been configured with `settings`.
    pub fn start(settings: &Settings, runtime: &Runtime, verbosity: &Verbosity) -> Result<Self> {
        let layout = settings.layout();
        let places: Vec<_> = layout
            .iter()
            .flat_map(|(lcore, routes)| routes.iter().map(move |route| (lcore, route)))
            .collect();
        let bad_checksums: Vec<Arc<BadChecksums>> = places.iter().map(|_| Arc::default()).collect();
        let stream_settings = |stream: &Stream| {
            let is_this = |(_, route): &(_, &Route)| {
                stream.rx.map_or(stream.tx == Some(route.tx), |rx| rx == route.rx)
            };
            let index = places.iter().position(is_this).expect("each stream was made from a route");
            let (lcore, &Route { rx, tx }) = places[index];
            let output = settings.output(tx.port);
            let pool = pool_name(runtime, stream.rx.unwrap_or(tx).port);
            StreamSettings {
                frames: settings.frames.clone(),
                first_bursts: settings.first_bursts,
                own: runtime.ports()[tx.port].info().mac,
                peer: settings.peer(tx.port),
                lcore: lcore.id as u32,
                bad_checksums: Arc::clone(&bad_checksums[index]),
                csum: settings.csum(tx),
                outer_vlan: output
                    .outer_vlan
                    .map(|id| (runtime.ports()[tx.port].info().config.qinq.outer_type, id)),
                vlan: output.vlan.filter(|_| settings.mode.inserts_vlan()),
                verbose: Verbose { level: verbosity.clone(), rx, tx, pool },
            }
        };
        let origin = Summary {
            ports: runtime.ports().iter().map(Port::stats).collect(),
            ..Summary::empty(settings)
        };
        let started = Instant::now();
        let workers = settings.mode.launch(runtime, &stream_settings)?;
        Ok(Self { workers, meter: FwdCounters { started, bad_checksums, origin } })
    }

    /// The settings at the start.
    pub fn settings(&self) -> &Settings {
        &self.meter.origin.settings
    }

    pub fn so_far(&self, runtime: &Runtime) -> Result<Summary> {
        Ok(self.meter.read(runtime, self.workers.reports()?).since(&self.meter.origin))
    }

    pub fn clear(&mut self, runtime: &Runtime) -> Result<()> {
        self.meter.origin = self.meter.read(runtime, self.workers.reports()?);
        Ok(())
    }

    /// Stops the workers. There are totals even if one of them failed.
    pub fn stop(self, runtime: &Runtime) -> (Summary, Result<()>) {
        let reports = self.workers.stop();
        let totals = self.meter.read(runtime, reports.clone().unwrap_or_default());
        (totals.since(&self.meter.origin), reports.map(drop))
    }
}

impl FwdCounters {
    fn read(&self, runtime: &Runtime, workers: Vec<WorkerReport>) -> Summary {
        Summary {
            settings: self.origin.settings.clone(),
            elapsed: self.started.elapsed(),
            workers,
            ports: runtime.ports().iter().map(Port::stats).collect(),
            bad_checksums: self.bad_checksums.iter().map(|bad| bad.counts()).collect(),
        }
    }
}

impl Summary {
    pub fn empty(settings: &Settings) -> Self {
        Self {
            settings: settings.clone(),
            elapsed: Duration::ZERO,
            workers: Vec::new(),
            ports: Vec::new(),
            bad_checksums: Vec::new(),
        }
    }

    fn since(mut self, earlier: &Self) -> Self {
        self.elapsed = self.elapsed.saturating_sub(earlier.elapsed);
        self.ports.iter_mut().zip(&earlier.ports).for_each(|(now, then)| *now = now.since(then));
        for (now, then) in self.bad_checksums.iter_mut().zip(&earlier.bad_checksums) {
            *now = (now.0 - then.0, now.1 - then.1);
        }
        for (now, then) in self.workers.iter_mut().zip(&earlier.workers) {
            now.streams.iter_mut().zip(&then.streams).for_each(|(now, then)| subtract(now, then));
        }
        self
    }
}

fn subtract(now: &mut StreamReport, then: &StreamReport) {
    // These fall when a packet is kept for the next start, or dropped after it was sent.
    now.received = now.received.saturating_sub(then.received);
    now.generated = now.generated.saturating_sub(then.generated);
    now.sent = now.sent.saturating_sub(then.sent);
    now.dropped -= then.dropped;
    now.consumed -= then.consumed;
    now.busy_cycles -= then.busy_cycles;
    for (sizes, earlier) in
        [(&mut now.rx_bursts, &then.rx_bursts), (&mut now.tx_bursts, &then.tx_bursts)]
    {
        sizes.retain_mut(|(size, count)| {
            *count -=
                earlier.iter().find(|(other, _)| other == size).map_or(0, |(_, count)| *count);
            *count > 0
        });
    }
}
