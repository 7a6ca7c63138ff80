//! The fields that a [key](super::key) has no room for: rarer ones of the outer headers, and all that a tunnel carries.
//!
//! A deep key follows a key, and their places count on from one into the other. It has the outer extras, and then a
//! key and extras for the inner packet.

use pollmode_mbuf::Mbuf;
use pollmode_mbuf::header::{
    Arp, Encapsulation, Fragment, Header, IpVersion, Layout, Network, TunnelKind, ether_type,
    protocol,
};

use super::key::{self, Key};

const EXTRAS: usize = 32;
/// How far an inner field is from its outer twin.
pub(super) const INNER: usize = key::LEN + EXTRAS;
pub(super) const LEN: usize = 2 * INNER - key::LEN;
/// The headers of a chain that rules can see beyond a key.
const LONGEST_HEADERS: usize = 1024;

/// Where each extra starts. What never comes together shares a place.
pub(super) mod at {
    pub(in crate::flow) const HAS: usize = super::key::LEN;
    pub(in crate::flow) const TUNNEL: usize = HAS + 1;
    pub(in crate::flow) const HOP_LIMIT: usize = HAS + 2;
    /// The first word of IPv6.
    pub(in crate::flow) const CLASS_AND_LABEL: usize = HAS + 4;
    /// The start of the transport header, as far as TCP's flags.
    pub(in crate::flow) const TRANSPORT: usize = HAS + 8;
    /// ARP, from its operation on.
    pub(in crate::flow) const ARP: usize = HAS + 8;
    pub(in crate::flow) const TUNNEL_ID: usize = HAS + 22;
    pub(in crate::flow) const TUNNEL_PROTOCOL: usize = HAS + 26;
    pub(in crate::flow) const LABEL: usize = HAS + 28;
}

/// Which extras a frame has.
pub(super) mod has {
    pub(in crate::flow) const TRANSPORT: u8 = 1 << 0;
    pub(in crate::flow) const ARP: u8 = 1 << 1;
    pub(in crate::flow) const TUNNEL_ID: u8 = 1 << 2;
    pub(in crate::flow) const LABEL: u8 = 1 << 3;
    /// An inner packet has an Ethernet header.
    pub(in crate::flow) const ETHERNET: u8 = 1 << 4;
}

/// How a kind is written at [`at::TUNNEL`].
pub(super) fn tunnel_number(kind: TunnelKind) -> u8 {
    kind as u8 + 1
}

#[derive(Clone, Copy)]
pub(super) struct DeepKey {
    pub(super) bytes: [u8; LEN],
    /// Whether the outer packet or the inner one is a first fragment.
    pub(super) has_first_fragment: bool,
    /// Whether such a fragment ends within its transport header.
    pub(super) is_cut_off: bool,
}

impl DeepKey {
    pub(super) fn of_packet(packet: &Mbuf, reassembles: bool) -> Self {
        if !packet.is_chained() {
            return Self::of(packet.data(), reassembles);
        }
        let mut copy = [0; LONGEST_HEADERS];
        let copy = &mut copy[..packet.len().min(LONGEST_HEADERS)];
        packet.read_at(0, copy).expect("the packet is no shorter");
        Self::of(copy, reassembles)
    }

    /// A fragment has no fields beyond IP, unless it is a first one and this `reassembles`.
    pub(super) fn of(frame: &[u8], reassembles: bool) -> Self {
        let mut deep = Self { bytes: [0; LEN], has_first_fragment: false, is_cut_off: false };
        let Some(outer) = Layout::parse(frame) else { return deep };
        let frame = &frame[..outer.network.map_or(usize::MAX, |ip| ip.end).min(frame.len())];
        let is_whole = deep.read_extras(0, frame, &outer, reassembles);
        if let Some(tunnel) = outer.encapsulation_of_datagram(frame).filter(|_| is_whole) {
            deep.read_tunnel(frame, &tunnel, reassembles);
        }
        deep
    }

    fn put(&mut self, place: usize, bytes: &[u8]) {
        self.bytes[place - key::LEN..][..bytes.len()].copy_from_slice(bytes);
    }

    fn raise(&mut self, level: usize, part: u8) {
        self.bytes[level + at::HAS - key::LEN] |= part;
    }

    /// Returns whether what follows IP counts.
    fn read_extras(
        &mut self,
        level: usize,
        frame: &[u8],
        layout: &Layout,
        reassembles: bool,
    ) -> bool {
        let Some(network) = layout.network else {
            let arp =
                Arp::at(frame, layout.link_len).filter(|_| layout.ether_type == ether_type::ARP);
            if let Some(arp) = arp.filter(|arp| arp.is_ipv4_over_ethernet()) {
                self.put(level + at::ARP, &arp.bytes()[std::mem::offset_of!(Arp, operation)..]);
                self.raise(level, has::ARP);
            }
            return true;
        };
        if let (IpVersion::V6, Some(header)) =
            (network.version, frame.get(network.offset..network.offset + 8))
        {
            self.put(level + at::CLASS_AND_LABEL, &header[..4]);
            self.put(level + at::HOP_LIMIT, &header[7..]);
        }
        let (is_first, header) =
            (network.fragment == Fragment::First, transport_header(frame, &network));
        self.has_first_fragment |= is_first;
        self.is_cut_off |= is_first && header.is_none();
        let is_whole = network.fragment == Fragment::Whole || (is_first && reassembles);
        if let Some(header) = header.filter(|_| is_whole) {
            self.put(level + at::TRANSPORT, header);
            self.raise(level, has::TRANSPORT);
        }
        is_whole
    }

    fn read_tunnel(&mut self, frame: &[u8], tunnel: &Encapsulation, reassembles: bool) {
        self.put(at::TUNNEL, &[tunnel_number(tunnel.kind)]);
        self.put(at::TUNNEL_PROTOCOL, &tunnel.protocol.to_be_bytes());
        for (value, place, part) in
            [(tunnel.id, at::TUNNEL_ID, has::TUNNEL_ID), (tunnel.label, at::LABEL, has::LABEL)]
        {
            if let Some(value) = value {
                self.put(place, &value.to_be_bytes());
                self.raise(0, part);
            }
        }
        let Some(inner) = tunnel.inner else { return };
        let mut key = Key::default();
        if tunnel.is_bridged {
            key.read(&frame[tunnel.payload..], None);
            self.raise(INNER, has::ETHERNET);
        } else {
            key = inner.network.and_then(|network| Key::of_network(frame, &network)).unwrap_or(key);
        }
        self.put(INNER, &key.reassembled().filter(|_| reassembles).unwrap_or(key).to_bytes());
        self.read_extras(INNER, frame, &inner, reassembles);
    }
}

/// As much of the transport header as has fields that rules look at, unless the packet ends before that.
fn transport_header<'a>(frame: &'a [u8], network: &Network) -> Option<&'a [u8]> {
    let transport = network.transport?;
    let len = match transport.protocol {
        protocol::TCP => 14,
        protocol::ICMP | protocol::ICMPV6 | protocol::SCTP | protocol::ESP => 8,
        _ => 0,
    };
    frame[..network.end.min(frame.len())].get(transport.offset..transport.offset + len)
}
