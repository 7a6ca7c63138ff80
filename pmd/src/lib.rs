//! A poll-mode packet framework: pinned workers own their queues and move hugepage buffers in bursts.
//!
//! ```
//! use pollmode::{App, header::Ethernet};
//!
//! let mut app = App::new();
//! let (wan, sink) = (app.port("net_null0")?, app.port("net_null1,no-rx=1")?);
//! app.route(wan, sink);
//! app.stage(|burst, _worker| burst.edit_headers(Ethernet::swap_addresses));
//!
//! let service = app.start()?;
//! while service.snapshot().ports[sink].tx.packets < 1000 {}
//! service.stop()?;
//! # Ok::<(), pollmode::Error>(())
//! ```
//!
//! | To | See |
//! | --- | --- |
//! | Have workers call a closure with each burst | [`App`], [`Stage`], [`Worker`] |
//! | Poll queues on threads of your own | [`Runtime`], [`RxQueue`], [`TxQueue`] |
//! | Stop it, read its statistics, talk to it | [`Service`], [`Table`], [`channel`] |
//! | Read, change and make packets | [`Mbuf`], [`Burst`], [`header`] |
//! | Look up routes, flows and rules, a burst at a time | [`lookup`] |
//! | Find neighbours, send ICMP, reassemble | [`ip`] |
//! | Police a rate | [`meter`] |
//! | Test it | [`testkit`] |
//! | Drop and steer by rule | [`flow`] |
//! | Run a TOML file, with modes of your own | `deploy`, [`Forward`] |
//! | Log without blocking | [`logging`] |
//! | Write a driver | [`driver`] |
//! | Know how far it goes | [`limits`] |
//!
//! The manual, in the repository's `docs/`, has a tutorial and a table from DPDK's names to these.

#![cfg_attr(
    not(all(feature = "control", feature = "metrics")),
    allow(dead_code, reason = "the optional pieces use parts of the core that nothing else does")
)]

/// The programs in the README and the manual are tests too.
#[cfg(doctest)]
#[doc = include_str!("../../README.md")]
#[doc = include_str!("../../docs/tutorial.md")]
#[doc = include_str!("../../docs/library.md")]
#[doc = include_str!("../../docs/gateways.md")]
struct Manual;

// From the bottom layer up. Each imports only those before it, which `tests/layers.rs` checks.
mod base;

mod settings;

pub mod driver;

mod drivers;

mod plan;

mod port;

mod runtime;

mod worker;

pub mod service;

mod app;
#[cfg(feature = "config")]
pub mod deploy;

pub mod ip;

#[cfg(test)]
mod fuzz;
#[cfg(feature = "verbs")]
pub mod rdma;
pub mod testkit;

pub use app::{Answers, App, Stage, StageHandle, Worker};
#[doc(hidden)]
pub use base::cpus::parse_ranges;
pub use base::cpus::{allowed_cpus, node_of_cpu, pin_current_thread};
pub use base::error::{Error, ErrorKind, Result};
#[doc(hidden)]
pub use base::output_file::OutputFile;
pub use base::table::Table;
pub use base::{channel, limits, logging, lookup};
#[doc(hidden)]
pub use drivers::{Recorder, RecorderLimits};
pub use plan::{Config, Idle, MemoryConfig, Plan, Retry, Steering, Stream, WorkerConfig};
pub use pollmode_mbuf::quota::{cpu_quota, hugepages_left};
pub use pollmode_mbuf::{
    Burst, Cache, Caches, Clock, Counts, DropReason, Flags, Hugepages, Mbuf, MemoryError, NoRoom,
    Pages, Placement, Pool, PoolConfig, PoolError, Tally, checksum, header, meter,
};
pub use pollmode_rss::{RssConfig, RssError, RssFields, RssFunction, RssKey, RssOnly, RssOptions};
pub use pollmode_rxq::{MacFilter, Qinq, Sleeper};
pub use pollmode_txq::pace;
#[doc(hidden)]
pub use pollmode_txq::{CutAt, Segmenter};
pub use port::capture;
pub use port::queue::{RxQueue, TxQueue};
pub use port::{Phase, Port, PortInfo, PortStats};
pub use runtime::{Event, Runtime};
pub use service::Service;
pub use settings::{DeviceSpec, PortConfig, PortId, QueueId, QueueOffloads, Rss, flow};
pub use worker::{Context, DrainWatch, Forward, StreamReport, WorkerReport, Workers};

pub(crate) use base::limits::MAX_BURST;
