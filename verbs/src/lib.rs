//! Owned, safe RDMA objects over `rdma-sys`, and endpoints made of them.
//!
//! Each object keeps those that it was made from alive, so they are destroyed in the order that the
//! library demands however they are dropped. Buffers that a device may still touch are owned by the
//! [`Receiver`] or [`Sender`] that posted them.
//!
//! This is an inner package of pollmode. Depend on `pollmode`, which exports the stable part.

mod endpoint;
mod error;
mod fault;
mod mlx4;
mod mlx5;
mod object;
mod queue;

pub use endpoint::adapter::Adapter;
pub use endpoint::channel::Channel;
pub use endpoint::datagram::{DatagramEndpoint, Origin};
pub use endpoint::pair::Pair;
pub use endpoint::reliable::{Leftovers, RcEndpoint, RcStatus, Refused};
pub use endpoint::settings::{DatagramSettings, Depths, RcSettings};
pub use endpoint::transport::Transport;
pub use error::{Error, Result};
pub use fault::Fault;
pub use mlx4::datapath::Mlx4Direct;
pub use mlx5::command;
pub use mlx5::datapath::Direct;
pub use mlx5::devx::{DevxDevice, DevxQueuePair, DevxRings};
pub use mlx5::loopback::{LoopSender, Loops};
pub use mlx5::receiver::DirectReceiver;
pub use mlx5::sender::DirectSender;
pub use mlx5::tuning::Tuning;
pub use object::address::{Address, Route};
pub use object::context::{Capabilities, Context, PortState};
pub use object::device::DeviceInfo;
pub use object::events::{Event, ObjectId};
pub use object::exposed::{Access, ExposedRegion, Remote};
pub use object::flow::{
    Bits, Flow, FlowAction, FlowKind, InnerMatch, Match, NetworkMatch, TransportMatch, TunnelMatch,
};
pub use object::memory::{MemoryRegion, ProtectionDomain};
pub use object::queue_pair::{QueuePair, State};
pub use object::rewrite::{FlowRewrite, HeaderField};
pub use object::rss::{HashFields, IndirectionTable, WorkQueue};
pub use queue::ethernet::{Datapath, EthernetReceiver, EthernetSender, ThroughVerbs};
pub use queue::mlx4_loopback::{ThroughMlx4, VfAddress};
pub use queue::receiver::{Receiver, RingShape, RxTarget};
pub use queue::ring::{Armed, ReceiveRing, SendRing};
pub use queue::sender::{Action, Sender};
pub use queue::syndromes::Syndromes;
pub use queue::tx_check::SenderShape;
