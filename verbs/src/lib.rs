//! Owned, safe RDMA objects over `rdma-sys`.
//!
//! Each object keeps those that it was made from alive, so they are destroyed in the order that the
//! library demands however they are dropped. Buffers that a device may still touch are owned by the
//! [`Receiver`] or [`Sender`] that posted them.
//!
//! This is an inner package of pollmode. Depend on `pollmode`, which exports the stable part.
#![expect(unsafe_code, reason = "every object here wraps one of libibverbs")]

mod completion;
mod context;
mod device;
mod error;
mod events;
mod flow;
mod memory;
mod queue_pair;
mod raw;
mod receiver;
mod rss;
mod sender;

pub use context::{Capabilities, Context, PortState};
pub use device::DeviceInfo;
pub use error::{Error, Result};
pub use events::{Event, ObjectId};
pub use flow::{Flow, FlowKind, Match, Protocol};
pub use memory::{MemoryRegion, ProtectionDomain};
pub use queue_pair::QueuePair;
pub use receiver::{Inlet, Receiver, RingShape};
pub use rss::{HashFields, IndirectionTable, WorkQueue};
pub use sender::{Obstacle, Sender, SenderShape};
