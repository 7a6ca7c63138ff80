//! The transmit trait, and what all senders share: packets in flight, software offloads, shared queues and pacing.
//!
//! This is an inner package of pollmode. Depend on `pollmode`, which exports the stable part.

mod buffers;
mod egress;
mod offload;
mod ops;
pub mod pace;
mod segment;
mod shared;
mod sink;
pub mod tso;

pub use buffers::TxBuffers;
pub use egress::{EgressRules, EgressState};
pub use offload::{OffloadQueue, STAGED_BURST};
pub use ops::{Discard, Transmit};
pub use segment::{CutAt, Frame, Segmenter};
pub use shared::{DEAD_AFTER, share, share_device};
pub use sink::{Buffering, LockedSink, Sink};
