//! A `tx_pcap` that is a series of files, or a file with a buffer. No call on a file system is sure not to block,
//! so the worker makes none:
//!
//! ```text
//! worker ─► spool ─► writer thread ─► files ─► finisher thread (only for a series)
//!           blocks   encodes, writes, heals    syncs, renames, deletes, repairs
//! ```

mod encoding;
mod files;
mod finisher;
mod output;
mod recorder;
mod repair;
mod series;
mod settings;
mod spool;
mod writer;
mod zstd;

pub(super) use output::DiskOutput;
pub use recorder::{Recorder, RecorderLimits};
pub(super) use series::Series;
pub(super) use settings::{Settings, have_same_series, is_buffered, memory};
