//! The one validated description from which a runtime starts.

mod config;
mod fan_out;
pub(crate) mod files;
pub(crate) mod members;
mod memory;
mod pools;
mod port;
mod rss;
mod workers;

pub use config::{Config, Idle, MemoryConfig, Retry, Stream, WorkerConfig};
#[cfg(feature = "config")]
pub(crate) use fan_out::Spread;
pub(crate) use fan_out::{Branch, Edits, FanOutPlan, Leg, Share};
pub(crate) use memory::check_memory;
pub(crate) use pools::PoolPlan;
use pools::Sizing;
pub(crate) use port::PortPlan;
pub use rss::Steering;
pub(crate) use workers::senders;

use std::collections::{BTreeSet, HashSet};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use crate::base::error::refuse;
use crate::base::paths;
use crate::driver::ArgKind;
use crate::limits::MAX_PORTS;
use crate::{MAX_BURST, PortId, QueueId, Result};

/// A [`Config`] that has been checked, with all that follows from it worked out.
///
/// Making one touches no device and changes nothing.
#[derive(Clone, Debug)]
pub struct Plan {
    pub(crate) config: Config,
    pub(crate) ports: Vec<PortPlan>,
    pub(crate) pools: Vec<PoolPlan>,
    pub(crate) sizing: Arc<Sizing>,
    /// The CPUs of the thread that made the first plan, which may have pinned itself since.
    allowed_cpus: Vec<usize>,
}

impl Plan {
    /// Checks `config`, places its workers on the CPUs that this thread may use, and sizes its pools.
    pub fn new(config: Config) -> Result<Self> {
        Self::make(config, &[], crate::allowed_cpus())
    }

    /// The plan for a change to `config`. The `closed` ports keep their ids, but get no pool and no files.
    pub(crate) fn revised(&self, config: Config, closed: &[PortId]) -> Result<Self> {
        Self::make(config, closed, self.allowed_cpus.clone())
    }

    pub(crate) fn make(
        mut config: Config,
        closed: &[PortId],
        allowed_cpus: Vec<usize>,
    ) -> Result<Self> {
        let Retry { times, delay } = config.retry;
        if delay.max(Duration::from_micros(1)).saturating_mul(times) > Duration::from_secs(1) {
            let cause =
                format!("{times} retries, {delay:?} apart, would keep a worker for too long");
            return refuse(cause, "keep them within a second, and a million");
        }
        if !(1..=MAX_BURST).contains(&config.burst) {
            let cause = format!("a burst cannot have {} packets", config.burst);
            return refuse(cause, format!("ask for 1 to {MAX_BURST}"));
        }
        if config.ports.len() > MAX_PORTS {
            let cause = format!("there are {} ports", config.ports.len());
            return refuse(cause, format!("use at most {MAX_PORTS}"));
        }
        let (mut ports, mut names) = (Vec::new(), HashSet::new());
        for (id, (device, port)) in config.ports.iter().enumerate() {
            let is_closed = closed.contains(&id);
            if !is_closed && !config.names_may_repeat && !names.insert(device.name()) {
                let cause = format!("two devices are named `{}`", device.name());
                return refuse(
                    cause,
                    "give each its own suffix, as in `net_null0` and `net_null1`",
                );
            }
            let port = PortPlan::new(&config.drivers, device, port.clone())?;
            ports.push(PortPlan { is_closed, ..port });
        }
        port::check_overlap(&ports)?;
        // During a reload, a port that leaves may have the device of one that comes. The file was checked.
        if !config.names_may_repeat {
            members::check_unshared(&ports)?;
        }
        files::check(&ports, &config.input_files, &config.reserved_files)?;
        workers::check_streams(&config.workers, &ports)?;
        rss::unify_symmetric(&config, &mut ports);
        workers::place(&mut config.workers, &allowed_cpus)?;
        let sizing = Arc::new(Sizing::new(&config));
        for port in &mut ports {
            port.sizing = Arc::clone(&sizing);
        }
        let pools = sizing.pools(&ports)?;
        Ok(Self { config, ports, pools, sizing, allowed_cpus })
    }

    /// The configuration, with each worker's CPUs filled in.
    pub fn config(&self) -> &Config {
        &self.config
    }

    /// Whether a port reads a capture from standard input, which nothing else may then read.
    #[doc(hidden)]
    pub fn reads_standard_input(&self) -> bool {
        self.files(ArgKind::InputFile).any(paths::is_standard_input)
    }

    /// Whether a port writes a capture to standard output, which nothing else may then write.
    #[doc(hidden)]
    pub fn writes_standard_output(&self) -> bool {
        self.files(ArgKind::OutputFile).any(paths::is_standard_output)
    }

    pub(crate) fn files(&self, kind: ArgKind) -> impl Iterator<Item = &Path> {
        self.ports.iter().filter(|port| !port.is_closed).flat_map(move |port| files::of(port, kind))
    }

    /// The receive queues that no worker polls, on ports where some are polled.
    pub(crate) fn unpolled_queues(&self) -> Vec<QueueId> {
        let polled: HashSet<_> = self.streams().filter_map(|stream| stream.rx).collect();
        let ports: BTreeSet<_> = polled.iter().map(|queue| queue.port).collect();
        let queues =
            |id: PortId| (0..self.ports[id].config.rx_queues).map(move |nth| QueueId::new(id, nth));
        ports.into_iter().flat_map(queues).filter(|queue| !polled.contains(queue)).collect()
    }

    pub(crate) fn streams(&self) -> impl Iterator<Item = &Stream> {
        self.config.workers.iter().flat_map(|worker| &worker.streams)
    }
}
