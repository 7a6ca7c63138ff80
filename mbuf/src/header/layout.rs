//! Where a frame's headers are.

use std::ops::Range;

use super::{Ethernet, Header, Ipv4, Ipv6, Vlan, ether_type, protocol};

/// The offsets of a frame's headers, as far as they are present and well formed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Layout {
    /// The type that follows the last VLAN tag.
    pub ether_type: u16,
    /// Where that protocol starts.
    pub link_len: usize,
    /// The IP header, if there is a whole one.
    pub network: Option<Network>,
}

/// An IP version.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum IpVersion {
    /// IPv4.
    V4,
    /// IPv6.
    V6,
}

/// Which part of a datagram a packet is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fragment {
    /// All of it.
    Whole,
    /// Its start, which has the transport header.
    First,
    /// A later part, which has none.
    Later,
}

/// An IP header.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Network {
    /// Which IP.
    pub version: IpVersion,
    /// Where the header starts.
    pub offset: usize,
    /// Where the header says that the packet ends: before any padding, or beyond a cut-off frame.
    pub end: usize,
    /// Which part of its datagram the packet is.
    pub fragment: Fragment,
    /// What it carries, after any extension headers that are there. A later fragment says so too.
    pub protocol: u8,
    /// Whether an IPv4 source route or an IPv6 routing header has hops left, so that the destination is not the final one.
    #[doc(hidden)]
    pub source_routed: bool,
    /// What follows the options or extension headers. A later fragment has nothing there.
    pub transport: Option<Transport>,
    /// Where the options or the last extension header end.
    pub(super) headers_end: usize,
}

/// The start of what IP carries. The frame may end before this header does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Transport {
    /// One of [`protocol`].
    pub protocol: u8,
    /// Where it starts.
    pub offset: usize,
}

impl Layout {
    /// Reads the headers of `frame`; `None` if it is shorter than an Ethernet header.
    #[inline(always)]
    pub fn parse(frame: &[u8]) -> Option<Self> {
        Self::parse_at(frame, 0)
    }

    /// Likewise for the frame that starts at `offset`.
    #[inline(always)]
    pub(super) fn parse_at(frame: &[u8], offset: usize) -> Option<Self> {
        let (mut ether_type, mut link_len) =
            (Ethernet::at(frame, offset)?.ether_type.get(), offset + Ethernet::LEN);
        while ether_type::is_vlan(ether_type) {
            let Some(tag) = Vlan::at(frame, link_len) else { break };
            (ether_type, link_len) = (tag.ether_type.get(), link_len + Vlan::LEN);
        }
        let network = match ether_type {
            ether_type::IPV4 => Network::ipv4(frame, link_len),
            ether_type::IPV6 => Network::ipv6(frame, link_len),
            _ => None,
        };
        Some(Self { ether_type, link_len, network })
    }

    /// The headers of `frame` if it has the commonest shape, in which the addresses and ports are at fixed places:
    /// no tag, IPv4 with no options, not a fragment, and TCP or UDP. This is faster than parsing.
    #[inline(always)]
    #[doc(hidden)]
    pub fn plain_ipv4(frame: &[u8]) -> Option<&[u8; Ethernet::LEN + Ipv4::LEN + 4]> {
        let headers = frame.first_chunk::<{ Ethernet::LEN + Ipv4::LEN + 4 }>()?;
        let ip = Ipv4::at(headers, Ethernet::LEN)?;
        // One comparison covers the ether type, the version and the header's length, and another covers the
        // fragment's bits and the protocol.
        let word = |nth: usize| u32::from_le_bytes(headers.as_chunks().0[nth]);
        let is_whole = |protocol: u8| word(5) & 0xff00_ff3f == u32::from(protocol) << 24;
        let is_plain = word(3) & 0xff_ffff == u32::from(ether_type::IPV4.swap_bytes()) | 0x45 << 16
            && usize::from(ip.total_len.get()) >= Ipv4::LEN + 4
            && (is_whole(protocol::UDP) || is_whole(protocol::TCP));
        is_plain.then_some(headers)
    }
}

impl Network {
    /// Reads the IP header, of either version, that starts `offset` bytes into `frame`.
    #[doc(hidden)]
    pub fn at(frame: &[u8], offset: usize) -> Option<Self> {
        Self::ipv4(frame, offset).or_else(|| Self::ipv6(frame, offset))
    }

    /// Where the source address and, after it, the destination address are.
    #[inline]
    pub fn addresses(&self) -> Range<usize> {
        match self.version {
            IpVersion::V4 => self.offset + 12..self.offset + Ipv4::LEN,
            IpVersion::V6 => self.offset + 8..self.offset + Ipv6::LEN,
        }
    }

    /// Whether the header says where the packet ends. Before segmentation offload it may not.
    #[inline]
    #[doc(hidden)]
    pub fn has_length(&self) -> bool {
        self.end != UNDECLARED
    }

    /// The transport header, if the packet is a whole datagram.
    #[inline]
    pub fn whole_transport(&self) -> Option<Transport> {
        self.transport.filter(|_| self.fragment == Fragment::Whole)
    }

    /// Where the two ports of a TCP or UDP header are, unless the packet ends before they do.
    #[inline]
    pub fn ports(&self) -> Option<Range<usize>> {
        let Transport { protocol, offset } = self.transport?;
        (matches!(protocol, protocol::TCP | protocol::UDP) && offset + 4 <= self.end)
            .then_some(offset..offset + 4)
    }

    #[inline]
    fn ipv4(frame: &[u8], offset: usize) -> Option<Self> {
        let header = Ipv4::at(frame, offset)?;
        let payload = offset + header.header_len();
        if !(0x45..=0x4f).contains(&header.version_ihl) || payload > frame.len() {
            return None;
        }
        let place = header.flags_offset.get();
        let fragment = Fragment::new(place & 0x1fff, place & 0x2000 != 0);
        let transport = Transport { protocol: header.protocol, offset: payload };
        Some(Self {
            version: IpVersion::V4,
            offset,
            end: declared_end(offset, header.total_len.get()),
            fragment,
            protocol: header.protocol,
            source_routed: header.header_len() > Ipv4::LEN
                && has_hops_left(frame.get(offset + Ipv4::LEN..payload)?),
            transport: (fragment != Fragment::Later).then_some(transport),
            headers_end: payload,
        })
    }

    #[inline]
    fn ipv6(frame: &[u8], offset: usize) -> Option<Self> {
        let header =
            Ipv6::at(frame, offset).filter(|header| header.version_class_label.get() >> 28 == 6)?;
        let mut network = Self {
            version: IpVersion::V6,
            offset,
            end: offset + Ipv6::LEN + usize::from(header.payload_len.get()),
            fragment: Fragment::Whole,
            protocol: header.next_header,
            source_routed: false,
            transport: None,
            headers_end: offset + Ipv6::LEN,
        };
        let mut next = Transport { protocol: header.next_header, offset: offset + Ipv6::LEN };
        if network.end == next.offset && next.protocol != NO_NEXT_HEADER {
            network.end = UNDECLARED;
        }
        // Each extension is at least eight bytes long, so the frame's end bounds the walk.
        while is_extension(next.protocol) {
            let Some(&[protocol, units, high, low]) = frame.get(next.offset..next.offset + 4)
            else {
                return Some(network);
            };
            if next.protocol == protocol::FRAGMENT {
                network.fragment =
                    Fragment::new(u16::from_be_bytes([high, low]) >> 3, low & 1 != 0);
            }
            let len = extension_len(next.protocol, units);
            (network.protocol, network.headers_end) = (protocol, next.offset + len);
            network.source_routed |= next.protocol == protocol::ROUTING && low != 0;
            if network.fragment == Fragment::Later {
                return Some(network);
            }
            next = Transport { protocol, offset: next.offset + len };
        }
        network.transport = Some(next);
        Some(network)
    }
}

/// Whether IPv4's `options` have a source route that is not used up (RFC 791).
#[cold]
fn has_hops_left(mut options: &[u8]) -> bool {
    const NO_OPERATION: u8 = 1;
    const LOOSE_ROUTE: u8 = 131;
    const STRICT_ROUTE: u8 = 137;
    loop {
        options = match *options {
            [LOOSE_ROUTE | STRICT_ROUTE, len, pointer, ..] => return pointer <= len,
            [NO_OPERATION, ..] => &options[1..],
            [2..=u8::MAX, len @ 2..=u8::MAX, ..] => options.get(len.into()..).unwrap_or_default(),
            _ => return false,
        };
    }
}

const NO_NEXT_HEADER: u8 = 59;

/// The end of a packet whose length field is zero, as it is before segmentation offload fills it in.
const UNDECLARED: usize = usize::MAX;

#[inline]
fn declared_end(start: usize, len: u16) -> usize {
    if len == 0 { UNDECLARED } else { start + usize::from(len) }
}

#[inline]
fn is_extension(protocol: u8) -> bool {
    use protocol::{AUTHENTICATION, DESTINATION_OPTIONS, FRAGMENT, HOP_BY_HOP, ROUTING};
    matches!(protocol, HOP_BY_HOP | ROUTING | FRAGMENT | AUTHENTICATION | DESTINATION_OPTIONS)
}

/// The length of an extension header, given its second byte.
#[inline]
pub(super) fn extension_len(protocol: u8, units: u8) -> usize {
    match protocol {
        protocol::FRAGMENT => 8,
        protocol::AUTHENTICATION => (usize::from(units) + 2) * 4,
        _ => (usize::from(units) + 1) * 8,
    }
}

impl Fragment {
    #[inline]
    fn new(offset: u16, more: bool) -> Self {
        match (offset, more) {
            (0, false) => Self::Whole,
            (0, true) => Self::First,
            _ => Self::Later,
        }
    }
}
