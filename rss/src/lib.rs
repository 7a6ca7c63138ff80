//! Receive-side scaling and flow rules: which queue a packet belongs to. Nothing here does I/O.
//!
//! This is an inner package of pollmode. Depend on `pollmode`, which exports the stable part.

mod batch;
mod config;
pub mod flow;
mod soft_rss;
mod symmetric;
mod toeplitz;

pub use config::{RssConfig, RssError, RssFields, RssFunction, RssKey, RssOnly, RssOptions};
pub use soft_rss::{SoftRss, connection_hash};
pub use toeplitz::{Block, Method, Toeplitz};
