//! Receive-side scaling and flow rules: which queue a packet belongs to. Nothing here does I/O.
//!
//! This is an inner package of pollmode. Depend on `pollmode`, which exports the stable part.

mod batch;
mod config;
mod connections;
pub mod filter;
pub mod flow;
mod soft_rss;
mod symmetric;
mod toeplitz;

pub use config::{RssConfig, RssError, RssFields, RssFunction, RssKey, RssOnly, RssOptions};
pub use connections::Connections;
pub use soft_rss::SoftRss;
pub use toeplitz::{Block, Method, Toeplitz};
