//! What to run, before it is checked.

use std::path::PathBuf;
use std::time::Duration;

use super::{FanOutPlan, Leg};
use crate::drivers::Drivers;
use crate::{Clock, DeviceSpec, Hugepages, PortConfig, PortId, QueueId};

/// Everything about a runtime. [`Plan::new`](crate::Plan::new) checks it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Config {
    /// The devices, each with its settings.
    pub ports: Vec<(DeviceSpec, PortConfig)>,
    /// The workers. There are none if the application polls the queues itself.
    pub workers: Vec<WorkerConfig>,
    /// The buffer pools.
    pub memory: MemoryConfig,
    /// The most packets that a worker moves at a time.
    pub burst: usize,
    /// What a worker does when there is no traffic.
    pub idle: Idle,
    /// How a worker tries again when a transmit queue is full. By default it does not.
    pub retry: Retry,
    /// Have workers count the cycles that they spend on packets.
    pub record_cycles: bool,
    /// Have workers count their bursts by size.
    pub record_bursts: bool,
    /// Files that the application will write, which therefore no port may read or write.
    pub reserved_files: Vec<PathBuf>,
    /// Files that the program itself reads, which nothing may overwrite.
    pub input_files: Vec<PathBuf>,
    /// The drivers to choose from.
    pub drivers: Drivers,
    /// The clock that stamps packets written to files.
    pub clock: Clock,
    /// For a deployment: during a reload, a port that is being removed may have the name of a new one.
    pub(crate) names_may_repeat: bool,
    /// For an app, whose streams have one end each: each port with the one that it forwards to.
    pub(crate) routes: Vec<(PortId, PortId)>,
    /// For a deployment: how the packets of a port are dealt to its streams.
    pub(crate) fan_outs: Vec<FanOutPlan>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            ports: Vec::new(),
            workers: Vec::new(),
            memory: MemoryConfig::default(),
            burst: 32,
            idle: Idle::default(),
            retry: Retry::default(),
            record_cycles: false,
            record_bursts: false,
            reserved_files: Vec::new(),
            input_files: Vec::new(),
            drivers: Drivers::default(),
            clock: Clock::system(),
            names_may_repeat: false,
            routes: Vec::new(),
            fan_outs: Vec::new(),
        }
    }
}

impl Config {
    /// Adds a port, and returns its id.
    pub fn add_port(&mut self, device: DeviceSpec, port: PortConfig) -> PortId {
        self.ports.push((device, port));
        self.ports.len() - 1
    }
}

/// The buffer pools. Ports whose devices can use the same buffers share one.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemoryConfig {
    /// The buffers in each pool. By default, enough to fill every ring, burst and cache at once.
    pub buffers: Option<u32>,
    /// The bytes in each buffer, with 128 of headroom. A longer frame becomes a chain.
    pub buffer_size: u16,
    /// The segments in a packet that the application makes, if more than the MTU implies.
    pub segments: usize,
    /// The free buffers that each worker keeps to itself; at least two bursts.
    pub cache_size: u32,
    /// Extra buffers in a pool of the default size, so that a later change needs no other pool, or for the packets that workers hand to each other.
    pub(crate) spare_buffers: u32,
    /// The buffers in each pool that are for packets which the application holds on to.
    pub reserved: u32,
    /// Whether to use hugepages.
    pub hugepages: Hugepages,
    /// Place each pool on the NUMA node of its devices or, failing that, of its first worker.
    pub numa: bool,
    /// Keep ordinary pages out of swap, as far as the locked-memory limit allows.
    pub lock: bool,
}

impl Default for MemoryConfig {
    fn default() -> Self {
        Self {
            buffers: None,
            buffer_size: 2176,
            segments: 1,
            cache_size: 256,
            spare_buffers: 0,
            reserved: 0,
            hugepages: Hugepages::Prefer,
            numa: true,
            lock: true,
        }
    }
}

impl MemoryConfig {
    /// Whether a pool that was mapped for one is right for the other, if it is large enough.
    pub(crate) fn can_reuse_pools_of(&self, other: &Self) -> bool {
        *self
            == Self {
                segments: self.segments,
                spare_buffers: self.spare_buffers,
                reserved: self.reserved,
                ..other.clone()
            }
    }
}

/// What a worker does when there is no traffic.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Idle {
    /// It keeps polling: the least delay, and a whole CPU.
    #[default]
    Poll,
    /// It polls for a moment, and then sleeps until packets come.
    Sleep,
}

/// Trying again to send live traffic, before it is dropped. The worker serves no other stream meanwhile.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Retry {
    /// How many more times.
    pub times: u32,
    /// How long to spin before each. Together they may take up to a second.
    pub delay: Duration,
}

impl Retry {
    /// So many more `times`, each after `delay`.
    pub const fn new(times: u32, delay: Duration) -> Self {
        Self { times, delay }
    }
}

/// One pinned thread, and the streams that it serves in turn.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct WorkerConfig {
    /// The CPUs that it may run on. If empty, the plan chooses one of those allowed.
    pub cpus: Vec<usize>,
    /// Its streams.
    pub streams: Vec<Stream>,
}

impl WorkerConfig {
    /// A worker for `streams`, on a CPU that the plan chooses.
    pub fn new(streams: impl IntoIterator<Item = Stream>) -> Self {
        Self { cpus: Vec::new(), streams: streams.into_iter().collect() }
    }
}

/// The way from one receive queue, through the application, to one transmit queue.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stream {
    /// Where packets come from. A generator has none.
    pub rx: Option<QueueId>,
    /// Where they go. With none, they end here. Streams that name the same queue share it through rings.
    pub tx: Option<QueueId>,
    /// Given if it shares its receive queue with other streams of its worker, or gets only some of its packets.
    pub(crate) leg: Option<Leg>,
}

impl Stream {
    /// A stream from `rx` to `tx`, either of which may be `None`.
    pub fn new(rx: impl Into<Option<QueueId>>, tx: impl Into<Option<QueueId>>) -> Self {
        Self { rx: rx.into(), tx: tx.into(), leg: None }
    }

    /// The port that it sends on or, with none, receives from.
    pub(crate) fn home_port(&self) -> PortId {
        self.tx.or(self.rx).expect("the plan refuses a stream with neither end").port
    }
}
