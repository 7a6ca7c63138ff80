//! What `gen` and `bench` share: their options, frames, rates, ports and neighbours.

mod destinations;
mod frames;
mod neighbours;
mod options;
mod ports;
mod rate;
mod workers;

pub use destinations::Destinations;
pub use frames::{Endpoints, FCS, Frames, Size};
pub use neighbours::IpHost;
pub use options::{CoreOptions, FlowOptions};
pub use ports::{check_fit, open, start};
pub use rate::{Rate, Scaled, WIRE_OVERHEAD, with_bits};
pub use workers::{queue_share, run_workers};

/// The most packets that are moved at a time.
pub const BURST: usize = 32;
