//! A poll-mode packet framework: pinned workers own their queues and move hugepage buffers in bursts.
//!
//! Describe ports and workers in a [`Config`], validate it into a [`Plan`], and start a [`Runtime`].
//! Then either [launch](Runtime::launch) the workers with a closure for each burst, or take
//! [queue handles](Port::rx_queue) and write the loop yourself.
//!
//! ```
//! use pollmode::{Burst, Config, Context, Plan, PortConfig, QueueId, Runtime, Stream, WorkerConfig};
//!
//! let mut config = Config::default();
//! let wan = config.add_port("net_null0".parse()?, PortConfig::default());
//! let lan = config.add_port("net_null1".parse()?, PortConfig::default());
//! config.workers.push(WorkerConfig::new([Stream::new(QueueId::new(wan, 0), QueueId::new(lan, 0))]));
//!
//! let runtime = Runtime::start(Plan::new(config)?)?;
//! let workers = runtime.launch(|_| {
//!     |burst: &mut Burst, _: &mut Context| burst.edit_headers(|frame| frame[..12].rotate_left(6))
//! })?;
//! while runtime.ports()[lan].stats().tx.packets < 1000 {
//!     std::thread::yield_now();
//! }
//! workers.stop()?;
//! # Ok::<(), pollmode::Error>(())
//! ```

#![cfg_attr(
    not(all(feature = "control", feature = "metrics")),
    allow(dead_code, reason = "the optional pieces use parts of the core that nothing else does")
)]

pub mod capture;
mod cpus;
#[cfg(feature = "config")]
pub mod deploy;
pub mod driver;
mod drivers;
mod error;
pub mod flow;
pub mod limits;
mod plan;
mod port;
mod queue;
#[cfg(feature = "verbs")]
pub mod rdma;
mod runtime;
mod transport;
mod worker;

pub use cpus::{allowed_cpus, node_of_cpu, pin_current_thread};
pub use error::{Error, ErrorKind, Result};
pub use plan::{
    Config, DeviceSpec, Idle, MemoryConfig, Plan, PortConfig, PortId, QueueId, Retry, Rss, Spread,
    Stream, WorkerConfig,
};
pub use pollmode_mbuf::{
    Burst, Cache, Caches, Clock, Counts, DropReason, Flags, Hugepages, MAX_BURST, Mbuf, NoRoom,
    Pages, Pool, PoolConfig, Tally, checksum, header,
};
pub use pollmode_rss::{RssConfig, RssFields, RssKey};
pub use pollmode_rxq::{MacFilter, Sleeper};
pub use pollmode_txq::pace;
pub use port::{History, Phase, Port, PortInfo, PortStats, Steering};
pub use queue::{RxQueue, TxQueue};
pub use runtime::{Event, Runtime};
pub use worker::{Context, DrainWatch, Forward, StreamReport, WorkerReport, Workers};
