//! Memory that a peer, a device or the kernel may write at any moment.
//!
//! No reference to its plain bytes ever exists. Indices and descriptors are atomics, seen through a
//! [`Window`]. Packet bytes are only copied, through a [`Span`], whose bounds were checked when it was made.

mod bus;
mod memory;
mod register;
mod span;

pub(crate) use bus::BusAddresses;
pub(crate) use memory::{Atomic, Memory, Sealing, Window};
pub(crate) use register::Register;
pub(crate) use span::{Span, deliver, gather, scatter};
