//! Reading, changing and making protocol headers.
//!
//! [`Mbuf::parse`](crate::Mbuf::parse) gives [`Headers`], with a view of each header and changes that keep
//! checksums right. A view is the packet's own bytes, seen as a struct. [`Burst::parse`](crate::Burst::parse) does
//! the same faster for a whole burst, and gives the [keys](FlowKey) that tables look up. [`Frame`] makes new packets, and
//! [`Tunnel`] wraps them. [`Headers::inner`] looks into tunnels. Nothing that reads a packet allocates or panics, whatever its bytes.

mod build;
mod burst;
mod connection;
mod encapsulation;
mod flow_key;
mod fragment;
mod icmp;
mod layout;
mod mac;
mod mss;
mod neighbour;
mod outer;
mod parsed;
mod payload;
mod rewrite;
mod storage;
pub(crate) mod summary;
mod swap;
mod tag;
mod tunnel;
mod wire;

pub use build::Frame;
pub use burst::{PackedLayout, ParseResults, ParsedBurst, ParsedPacket};
#[doc(hidden)]
pub use encapsulation::gre;
pub use encapsulation::{Encapsulation, TunnelKind, tunnel_port};
pub use flow_key::FlowKey;
pub use fragment::{FragmentError, FragmentHeader};
pub use icmp::{IcmpError, is_unicast};
pub use layout::{Fragment, IpVersion, Layout, Network, Transport};
pub use mac::{MacAddr, ParseMacError};
pub use neighbour::NeighbourMessage;
pub use outer::{OuterHeaders, TunnelProtocol};
pub use parsed::{FiveTuple, Headers, Malformed};
pub use payload::Payload;
pub use storage::{PacketBytes, Storage, StorageMut};
pub use tunnel::{Tunnel, TunnelError};
pub use wire::{
    Arp, Be16, Be32, Esp, Ethernet, Header, Icmp, Ipv4, Ipv6, Sctp, Tcp, Udp, Vlan, ether_type,
    protocol,
};
