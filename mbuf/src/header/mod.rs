//! Checked views of protocol headers.
//!
//! A view is the packet's own bytes, seen as a struct after one length check. [`Layout::parse`] finds
//! where the headers are. Nothing here allocates or panics, whatever the bytes.

mod layout;
mod mac;
mod swap;
mod tag;
mod wire;

pub use layout::{Fragment, IpVersion, Layout, Network, Transport};
pub use mac::{MacAddr, ParseMacError};
pub use wire::{
    Arp, Be16, Be32, Ethernet, Header, Icmp, Ipv4, Ipv6, Tcp, Udp, Vlan, ether_type, protocol,
};
