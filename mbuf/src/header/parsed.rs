//! A frame that has been parsed once, and typed access to its headers.

use std::fmt;
use std::net::{IpAddr, SocketAddr};

use super::{
    Arp, Encapsulation, Esp, Ethernet, Fragment, Header, Icmp, IpVersion, Ipv4, Ipv6, Layout,
    Network, PacketBytes, Payload, Sctp, Storage, StorageMut, Tcp, Udp, Vlan, ether_type, protocol,
};
use crate::{Flags, Mbuf};

/// A frame's bytes, with where its headers are. [`Mbuf::parse`] makes one.
///
/// It borrows the packet, so the packet cannot be resized or sent while it lives. The `set_` methods keep
/// the checksums of IPv4, TCP, UDP and ICMP right. A change through a `_mut` view leaves the checksums to the caller.
///
/// A change drops the packet's hash and checksum verdicts where it may make them false.
///
/// ```
/// # use pollmode_mbuf::header::{Frame, Headers};
/// let frame = Frame::udp("192.0.2.1:5000".parse()?, "192.0.2.2:53".parse()?, b"query");
/// let mut headers = Headers::parse(frame.to_vec())?;
/// assert_eq!(headers.udp().map(|udp| udp.destination_port.get()), Some(53));
///
/// assert!(headers.set_destination("198.51.100.7:5353".parse()?));
/// assert_eq!(headers.five_tuple().map(|flow| flow.destination.port()), Some(5353));
/// assert_eq!(headers.payload(), b"query");
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
pub struct Headers<B> {
    pub(super) bytes: B,
    pub(super) layout: Layout,
}

/// The header that is cut off, or contradicts itself or the frame's length.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Malformed {
    /// Ethernet, or a VLAN tag.
    #[error("the frame ends within its Ethernet header")]
    Ethernet,
    /// IPv4, or IPv6 with its extensions.
    #[error("the IP header is cut off or wrong")]
    Ip,
    /// TCP, UDP or ICMP.
    #[error("the transport header is cut off or wrong")]
    Transport,
}

/// A flow's addresses, ports and protocol. The ports are 0 for protocols that have none, and in later fragments.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct FiveTuple {
    /// The sender.
    pub source: SocketAddr,
    /// The receiver.
    pub destination: SocketAddr,
    /// One of [`protocol`].
    pub protocol: u8,
}

impl FiveTuple {
    /// The five-tuple of the opposite direction.
    #[inline]
    #[must_use]
    pub fn reversed(self) -> Self {
        Self { source: self.destination, destination: self.source, ..self }
    }
}

impl Mbuf {
    /// Finds the packet's headers and checks their lengths, but no checksum. This never allocates.
    #[inline(always)]
    pub fn parse(&mut self) -> Result<Headers<PacketBytes<'_>>, Malformed> {
        self.gather_headers();
        let (len, is_uncut) = (self.len(), self.segment_size().is_some());
        Headers::parse_start(self.borrow_bytes(), len, is_uncut)
    }
}

impl Headers<PacketBytes<'_>> {
    /// What follows the last header that is known, without padding, in all the packet's segments.
    #[inline]
    pub fn payload(&self) -> Payload<'_> {
        let offset = self.payload_offset();
        let first = self.bytes().get(offset..).unwrap_or_default();
        Payload::new(first, self.bytes.rest, self.end().saturating_sub(offset))
    }
}

impl<B: AsRef<[u8]>> Headers<B> {
    /// Parses a whole frame, given as a slice or a vector.
    #[inline]
    pub fn parse(frame: B) -> Result<Self, Malformed> {
        let len = frame.as_ref().len();
        Self::parse_start(frame, len, false)
    }

    /// What follows the last header that is known, without padding.
    #[inline]
    pub fn payload(&self) -> &[u8] {
        self.payload_start()
    }
}

impl<B: Storage> Headers<B> {
    /// Parses the first `bytes` of a frame that is `len` long. If it `is_uncut`, its length fields
    /// are for segmentation to fill in.
    #[inline(always)]
    pub(super) fn parse_start(bytes: B, len: usize, is_uncut: bool) -> Result<Self, Malformed> {
        let mut layout = Layout::parse(bytes.head()).ok_or(Malformed::Ethernet)?;
        match (&mut layout.network, layout.ether_type) {
            (Some(network), _) => check(network, bytes.head(), len, is_uncut)?,
            (None, ether_type::IPV4 | ether_type::IPV6) => return Err(Malformed::Ip),
            (None, tag) if ether_type::is_vlan(tag) => return Err(Malformed::Ethernet),
            (None, _) => {}
        }
        Ok(Self { bytes, layout })
    }

    /// Where the headers are.
    #[inline]
    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    /// The bytes that [`layout`](Self::layout) refers to. Of a chain that is the first segment, so use `payload`
    /// for the content.
    #[inline]
    pub fn bytes(&self) -> &[u8] {
        self.bytes.head()
    }

    /// The Ethernet header.
    #[inline]
    pub fn ethernet(&self) -> &Ethernet {
        Ethernet::at(self.bytes(), 0).expect("it was parsed")
    }

    /// The outermost VLAN tag.
    #[inline]
    pub fn vlan(&self) -> Option<&Vlan> {
        Vlan::at(self.bytes(), Ethernet::LEN).filter(|_| self.layout.link_len > Ethernet::LEN)
    }

    /// The length of the IP packet, or 0. UDP's own length may end the network layer sooner.
    #[doc(hidden)]
    #[inline(always)]
    pub fn ip_len(&self) -> usize {
        let stated = match self.ipv4() {
            Some(ip) => ip.total_len.get().into(),
            None => self.ipv6().map_or(0, |ip| Ipv6::LEN + usize::from(ip.payload_len.get())),
        };
        // A packet that has yet to be segmented may state none.
        self.layout.network.map_or(0, |ip| stated.max(ip.end - ip.offset))
    }

    /// The tunnel, labels or session of PPP that the packet has after these headers.
    pub fn encapsulation(&self) -> Option<Encapsulation> {
        self.layout.encapsulation(self.bytes())
    }

    /// The headers of what that carries, if they are sound and in the first segment. Where that is IP with no
    /// Ethernet header of its own, [`ethernet`](Self::ethernet) and [`vlan`](Self::vlan) stay the outer ones.
    ///
    /// ```
    /// # use pollmode_mbuf::header::{Frame, Headers, MacAddr, Tunnel};
    /// # use pollmode_mbuf::{Caches, Pool, PoolConfig};
    /// # let (pool, mut caches) = (Pool::new(PoolConfig::new(64))?, Caches::default());
    /// let frame = Frame::udp("10.0.0.1:5000".parse()?, "10.0.0.2:53".parse()?, b"query").to_vec();
    /// let mut packet = caches.of(&pool).alloc_copy(&frame).unwrap();
    /// let end = (MacAddr([2; 6]), "192.0.2.1".parse()?);
    /// packet.push_vxlan(&Tunnel::new(end, end), 7)?;
    ///
    /// let outer = packet.parse()?;
    /// assert_eq!(outer.encapsulation().and_then(|tunnel| tunnel.id), Some(7));
    /// assert_eq!(outer.inner().unwrap().udp().unwrap().destination_port.get(), 53);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn inner(&self) -> Option<Headers<&[u8]>> {
        let (tunnel, end) = (self.encapsulation()?, self.end());
        let bytes = &self.bytes()[..end.min(self.bytes().len())];
        // Labels have no length, so behind them it is the segment that must hold the packet.
        let len = if self.layout.network.is_some() { end } else { bytes.len() };
        if tunnel.is_bridged {
            let frame = bytes.get(tunnel.payload..)?;
            return Headers::parse_start(frame, len - tunnel.payload, false).ok();
        }
        let mut layout = Layout { link_len: self.layout.link_len, ..tunnel.inner? };
        check(layout.network.as_mut()?, bytes, len, false).ok()?;
        Some(Headers { bytes, layout })
    }

    /// Whether this is a piece of a datagram. RSS hashes those by their addresses alone.
    #[inline]
    pub fn is_fragment(&self) -> bool {
        self.layout.network.is_some_and(|network| network.fragment != Fragment::Whole)
    }

    /// Whether a router has marked it for congestion, by ECN.
    #[doc(hidden)]
    #[inline]
    pub fn is_congested(&self) -> bool {
        self.ecn() == 3
    }

    #[inline]
    pub(super) fn ecn(&self) -> u8 {
        let of_v6 = || self.ipv6().map_or(0, |ip| (ip.version_class_label.get() >> 20) as u8);
        self.ipv4().map_or_else(of_v6, |ip| ip.tos) & 3
    }

    /// The addresses, ports and protocol of an IP packet.
    #[inline]
    pub fn five_tuple(&self) -> Option<FiveTuple> {
        let network = self.layout.network?;
        let (source, destination): (IpAddr, IpAddr) = match network.version {
            IpVersion::V4 => self.ipv4().map(|ip| (ip.source.into(), ip.destination.into()))?,
            IpVersion::V6 => self.ipv6().map(|ip| (ip.source.into(), ip.destination.into()))?,
        };
        let ports = network.ports().and_then(|ports| self.bytes().get(ports)?.first_chunk());
        let [a, b, c, d] = ports.copied().unwrap_or_default();
        Some(FiveTuple {
            source: (source, u16::from_be_bytes([a, b])).into(),
            destination: (destination, u16::from_be_bytes([c, d])).into(),
            protocol: network.protocol,
        })
    }

    /// The part of the payload that is in the first segment.
    #[inline]
    pub(super) fn payload_start(&self) -> &[u8] {
        self.bytes()
            .get(self.payload_offset()..self.end().min(self.bytes().len()))
            .unwrap_or_default()
    }

    #[inline]
    fn end(&self) -> usize {
        self.layout.network.map_or(usize::MAX, |network| network.end)
    }

    #[inline]
    pub(super) fn payload_offset(&self) -> usize {
        let Some(network) = self.layout.network else { return self.layout.link_len };
        network.headers_end + transport_len(&network, self.bytes()).unwrap_or(0)
    }

    #[inline]
    fn arp_offset(&self) -> Option<usize> {
        let offset = self.layout.link_len;
        let arp = Arp::at(self.bytes(), offset)?;
        (self.layout.ether_type == ether_type::ARP && arp.is_ipv4_over_ethernet()).then_some(offset)
    }

    #[inline]
    fn ip_offset(&self, version: IpVersion) -> Option<usize> {
        self.layout.network.filter(|network| network.version == version).map(|ip| ip.offset)
    }

    #[inline]
    fn transport_offset(&self, protocol: u8) -> Option<usize> {
        let transport = self.layout.network?.transport?;
        (transport.protocol == protocol).then_some(transport.offset)
    }

    #[inline]
    fn icmp_offset(&self) -> Option<usize> {
        self.transport_offset(icmp_of(self.layout.network?.version))
    }
}

impl<B: StorageMut> Headers<B> {
    /// The Ethernet header, to change.
    #[inline]
    pub fn ethernet_mut(&mut self) -> &mut Ethernet {
        Ethernet::at_mut(self.bytes.head_mut(Flags::empty()), 0).expect("it was parsed")
    }
}

macro_rules! views {
    ($($(#[$doc:meta])* $get:ident, $get_mut:ident: $header:ty = $offset:ident($($key:expr)?), $stale:expr;)*) => {
        impl<B: Storage> Headers<B> {$(
            $(#[$doc])*
            #[inline(always)]
            pub fn $get(&self) -> Option<&$header> {
                <$header>::at(self.bytes(), self.$offset($($key)?)?)
            }
        )*}

        impl<B: StorageMut> Headers<B> {$(
            #[doc = concat!("As [`", stringify!($get), "`](Self::", stringify!($get), "), to change.")]
            #[inline(always)]
            pub fn $get_mut(&mut self) -> Option<&mut $header> {
                let offset = self.$offset($($key)?)?;
                <$header>::at_mut(self.bytes.head_mut($stale), offset)
            }
        )*}
    };
}

/// What a change to a transport header may make false.
const FROM_TRANSPORT: Flags =
    Flags::HASH.union(Flags::L4_CHECKSUM_GOOD).union(Flags::L4_CHECKSUM_BAD);

views! {
    /// The ARP message, if it is about IPv4.
    arp, arp_mut: Arp = arp_offset(), Flags::empty();
    /// The IPv4 header.
    ipv4, ipv4_mut: Ipv4 = ip_offset(IpVersion::V4), Flags::FROM_BYTES;
    /// The IPv6 header.
    ipv6, ipv6_mut: Ipv6 = ip_offset(IpVersion::V6), Flags::FROM_BYTES;
    /// The TCP header. Of the fragments, only the first has one.
    tcp, tcp_mut: Tcp = transport_offset(protocol::TCP), FROM_TRANSPORT;
    /// The UDP header, likewise.
    udp, udp_mut: Udp = transport_offset(protocol::UDP), FROM_TRANSPORT;
    /// The SCTP header, likewise. It counts as payload too.
    sctp, sctp_mut: Sctp = transport_offset(protocol::SCTP), FROM_TRANSPORT;
    /// The ESP header, likewise.
    esp, esp_mut: Esp = transport_offset(protocol::ESP), FROM_TRANSPORT;
    /// The ICMP header of either IP, likewise.
    icmp, icmp_mut: Icmp = icmp_offset(), FROM_TRANSPORT;
}

impl<B: Storage> fmt::Debug for Headers<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        super::summary::of_headers(self, f)
    }
}

#[inline]
pub(super) fn icmp_of(version: IpVersion) -> u8 {
    match version {
        IpVersion::V4 => protocol::ICMP,
        IpVersion::V6 => protocol::ICMPV6,
    }
}

/// Checks that the packet lies within the frame, and its headers within the packet.
#[inline(always)]
fn check(network: &mut Network, bytes: &[u8], len: usize, is_uncut: bool) -> Result<(), Malformed> {
    if is_uncut && !network.has_length() {
        network.end = len;
    }
    let payload = network.headers_end;
    let is_cut_off = network.transport.is_none() && network.fragment != Fragment::Later;
    if is_cut_off || !(payload..=len).contains(&network.end) || payload > bytes.len() {
        return Err(Malformed::Ip);
    }
    let header_len = transport_len(network, bytes).ok_or(Malformed::Transport)?;
    if payload + header_len > network.end.min(bytes.len()) {
        return Err(Malformed::Transport);
    }
    let is_datagram = network.protocol == protocol::UDP && network.fragment == Fragment::Whole;
    if let Some(udp) = Udp::at(bytes, payload).filter(|_| is_datagram && !is_uncut) {
        let end = payload + usize::from(udp.len.get());
        if !(payload + Udp::LEN..=network.end).contains(&end) {
            return Err(Malformed::Transport);
        }
        network.end = end;
    }
    Ok(())
}

/// The length of the transport header: 0 if there is none that we know, and `None` if it is wrong.
#[inline(always)]
fn transport_len(network: &Network, bytes: &[u8]) -> Option<usize> {
    let Some(transport) = network.transport else { return Some(0) };
    match transport.protocol {
        protocol::UDP => Some(Udp::LEN),
        protocol::TCP => {
            Some(Tcp::at(bytes, transport.offset)?.header_len()).filter(|&len| len >= Tcp::LEN)
        }
        other if other == icmp_of(network.version) => Some(Icmp::LEN),
        _ => Some(0),
    }
}
