//! Packet sockets with mapped rings in both directions, for `net_af_packet` and for `net_pcap`.

mod egress;
mod geometry;
mod gro;
mod interface_filter;
mod link;
mod restart;
mod rx;
mod rx_frame;
mod slots;
mod socket;
mod stall;
mod tx;

pub(crate) use geometry::RingSize;
pub(crate) use interface_filter::InterfaceFilter;
pub(crate) use link::{Link, Options};
pub(crate) use restart::Listener;
pub(crate) use socket::Fanout;
