//! How far pollmode goes. Asking for more is an [`Error`](crate::Error), and a longer frame is a counted drop.
//!
//! A device may allow less. A later version may raise any of these, and will lower none.

pub use pollmode_lookup::{MAX_CLASSIFIER_RULES, MAX_FLOWS, MAX_NEXT_HOP, MAX_ROUTES};
pub use pollmode_mbuf::{MAX_BUFFERS, MAX_BURST};
pub use pollmode_rss::flow::MAX_RULES;
pub use pollmode_rxq::MAX_MACS;

/// The most ports in a runtime.
pub const MAX_PORTS: usize = 1024;

/// The most queues that a port has in each direction, and the most workers in an app.
pub const MAX_QUEUES: u16 = 512;

/// The most members of a bond.
pub const MAX_MEMBERS: usize = 16;

/// The most packets in a queue.
pub const MAX_DEPTH: u32 = 1 << 16;

/// The longest frame on a link: the loopback's MTU, or a whole offloaded packet, with headers.
pub const MAX_FRAME: usize = (1 << 16) + 128;

/// The longest packet in a capture.
pub const MAX_CAPTURED: u32 = 262_144;

/// The most messages in a channel.
pub const MAX_MESSAGES: usize = 1 << 20;

/// The most bytes in a deployment's file.
pub const MAX_FILE: u64 = 16 << 20;
/// The neighbours that one worker knows.
pub const MAX_NEIGHBOURS: usize = 16_384;
/// The fragments of a datagram that is reassembled. The longest has fewer, at the least MTU of 576.
pub const MAX_FRAGMENTS: usize = 128;
/// The buffers that a reassembler holds.
pub const MAX_REASSEMBLY_BUFFERS: usize = 1 << 20;

/// The most forwards of a deployment that receive from one port.
pub(crate) const MAX_MATCHES: usize = 250;
