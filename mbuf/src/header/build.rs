//! Making common frames.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use super::icmp::echo_kinds;
use super::parsed::icmp_of;
use super::{
    Arp, Be16, Be32, Ethernet, Header, Icmp, IpVersion, Ipv4, Ipv6, MacAddr, Tcp, Udp, Vlan,
    ether_type, protocol,
};
use crate::checksum::Sum;
use crate::{Cache, Mbuf};

/// The description of a frame, from which [`to_vec`](Self::to_vec) or [`Cache::alloc_frame`] makes its
/// bytes, with every length and checksum right. Only the former allocates.
///
/// If one address is IPv6, so is the packet, and the other is mapped into it.
///
/// ```
/// # use pollmode_mbuf::header::{Frame, MacAddr};
/// let query = Frame::udp("192.0.2.1:5000".parse()?, "192.0.2.2:53".parse()?, b"query")
///     .between("02:00:00:00:00:0a".parse()?, MacAddr::BROADCAST)
///     .vlan(7);
/// assert_eq!(query.to_vec().len(), 14 + 4 + 20 + 8 + 5);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Copy, PartialEq, Eq)]
#[must_use]
pub struct Frame<'a> {
    source: MacAddr,
    destination: MacAddr,
    vlan: Option<u16>,
    ttl: u8,
    id: Option<u16>,
    content: Content,
    payload: &'a [u8],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Content {
    Other(u16),
    Arp(Arp),
    Ip(IpAddr, IpAddr, Carried),
}

/// A transport header without its length and checksum.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Carried {
    Udp(Udp),
    Tcp(Tcp),
    Icmp(Icmp),
    /// Neighbour discovery's target, and one option.
    Discovery(Icmp, [u8; 24]),
    Other(u8),
}

impl<'a> Frame<'a> {
    /// The source of a frame that is given none.
    pub const SOURCE: MacAddr = MacAddr([2, 0, 0, 0, 0, 1]);
    /// Likewise the destination.
    pub const DESTINATION: MacAddr = MacAddr([2, 0, 0, 0, 0, 2]);

    /// A frame of any type.
    pub fn ethernet(ether_type: u16, payload: &'a [u8]) -> Self {
        let (source, destination) = (Self::SOURCE, Self::DESTINATION);
        Self {
            source,
            destination,
            vlan: None,
            ttl: 64,
            id: None,
            content: Content::Other(ether_type),
            payload,
        }
    }

    /// A UDP datagram.
    pub fn udp(source: SocketAddr, destination: SocketAddr, payload: &'a [u8]) -> Self {
        let [source_port, destination_port] =
            [source, destination].map(|end| Be16::new(end.port()));
        let udp = Udp { source_port, destination_port, ..Udp::default() };
        Self::ip(source.ip(), destination.ip(), Carried::Udp(udp), payload)
    }

    /// A TCP segment with these flags, such as [`Tcp::SYN`].
    pub fn tcp(source: SocketAddr, destination: SocketAddr, flags: u8, payload: &'a [u8]) -> Self {
        let tcp = Tcp {
            source_port: Be16::new(source.port()),
            destination_port: Be16::new(destination.port()),
            data_offset: (Tcp::LEN as u8 / 4) << 4,
            flags,
            window: Be16::new(u16::MAX),
            ..Tcp::default()
        };
        Self::ip(source.ip(), destination.ip(), Carried::Tcp(tcp), payload)
    }

    /// An ICMP echo request.
    pub fn ping(
        source: IpAddr,
        destination: IpAddr,
        id: u16,
        sequence: u16,
        payload: &'a [u8],
    ) -> Self {
        let is_old = source.is_ipv4() && destination.is_ipv4();
        let [kind, _] = echo_kinds(if is_old { IpVersion::V4 } else { IpVersion::V6 });
        let icmp =
            Icmp { kind, id: Be16::new(id), sequence: Be16::new(sequence), ..Icmp::default() };
        Self::ip(source, destination, Carried::Icmp(icmp), payload)
    }

    /// A broadcast in which the station with the addresses `mac` and `ip` asks who has `target`.
    pub fn arp_request(mac: MacAddr, ip: Ipv4Addr, target: Ipv4Addr) -> Self {
        Self::arp(Arp::REQUEST, (mac, ip.octets()), (MacAddr::default(), target.octets()))
            .between(mac, MacAddr::BROADCAST)
    }

    /// The answer to `request` from the station at `mac`.
    pub fn arp_reply(request: &Arp, mac: MacAddr) -> Self {
        Self::arp(Arp::REPLY, (mac, request.target_ip), (request.sender_mac, request.sender_ip))
            .between(mac, request.sender_mac)
    }

    /// Sets the Ethernet addresses.
    pub fn between(self, source: MacAddr, destination: MacAddr) -> Self {
        Self { source, destination, ..self }
    }

    /// Gives it a VLAN tag with this priority and id.
    pub fn vlan(self, tci: u16) -> Self {
        Self { vlan: Some(tci), ..self }
    }

    /// Sets the TTL or the hop limit, which is otherwise 64.
    pub fn ttl(self, ttl: u8) -> Self {
        Self { ttl, ..self }
    }

    /// Lets routers fragment an IPv4 packet, which then needs an identification.
    pub fn fragmentable(self, id: u16) -> Self {
        Self { id: Some(id), ..self }
    }

    /// Sets the numbers of a TCP segment, which are otherwise 0.
    pub fn sequence(mut self, sequence: u32, acknowledgment: u32) -> Self {
        if let Content::Ip(_, _, Carried::Tcp(tcp)) = &mut self.content {
            (tcp.sequence, tcp.acknowledgment) = (Be32::new(sequence), Be32::new(acknowledgment));
        }
        self
    }

    /// The bytes.
    ///
    /// # Panics
    /// If the payload is too long for an IP packet.
    pub fn to_vec(&self) -> Vec<u8> {
        [self.own_head().expect("the payload is too long for IP").bytes(), self.payload].concat()
    }

    pub(super) fn ip(
        source: IpAddr,
        destination: IpAddr,
        carried: Carried,
        payload: &'a [u8],
    ) -> Self {
        Self { content: Content::Ip(source, destination, carried), ..Self::ethernet(0, payload) }
    }

    fn arp(operation: u16, sender: (MacAddr, [u8; 4]), target: (MacAddr, [u8; 4])) -> Self {
        let arp = Arp {
            hardware_type: Be16::new(1),
            protocol_type: Be16::new(ether_type::IPV4),
            hardware_len: 6,
            protocol_len: 4,
            operation: Be16::new(operation),
            sender_mac: sender.0,
            sender_ip: sender.1,
            target_mac: target.0,
            target_ip: target.1,
        };
        Self { content: Content::Arp(arp), ..Self::ethernet(0, &[]) }
    }

    fn own_head(&self) -> Option<Head> {
        self.head(self.payload.len(), Some(Sum::of(self.payload)))
    }

    /// The headers for a payload of `len` bytes. Without its `sum`, UDP gets no checksum.
    pub(super) fn head(&self, len: usize, sum: Option<Sum>) -> Option<Head> {
        let mut head = Head { bytes: [0; Head::CAPACITY], len: 0 };
        let link = |head: &mut Head, inner| {
            let ether_type = Be16::new(self.vlan.map_or(inner, |_| ether_type::VLAN));
            head.add(&Ethernet { destination: self.destination, source: self.source, ether_type });
            if let Some(tci) = self.vlan {
                head.add(&Vlan { tci: Be16::new(tci), ether_type: Be16::new(inner) });
            }
        };
        match self.content {
            Content::Other(ether_type) => link(&mut head, ether_type),
            Content::Arp(arp) => {
                link(&mut head, ether_type::ARP);
                head.add(&arp);
            }
            Content::Ip(IpAddr::V4(source), IpAddr::V4(destination), carried) => {
                link(&mut head, ether_type::IPV4);
                let mut ip = Ipv4 {
                    version_ihl: 0x45,
                    total_len: Be16::new((Ipv4::LEN + carried.len() + len).try_into().ok()?),
                    // RFC 6864: a packet that may not be fragmented needs no id.
                    flags_offset: Be16::new(self.id.map_or(0x4000, |_| 0)),
                    id: Be16::new(self.id.unwrap_or(0)),
                    ttl: self.ttl,
                    protocol: carried.protocol(IpVersion::V4),
                    source: source.octets(),
                    destination: destination.octets(),
                    ..Ipv4::default()
                };
                ip.checksum.set(Sum::of(ip.bytes()).checksum());
                head.add(&ip);
                carried.finish(&mut head, IpVersion::V4, len, sum);
            }
            Content::Ip(source, destination, carried) => {
                link(&mut head, ether_type::IPV6);
                head.add(&Ipv6 {
                    version_class_label: Be32::new(6 << 28),
                    payload_len: Be16::new((carried.len() + len).try_into().ok()?),
                    next_header: carried.protocol(IpVersion::V6),
                    hop_limit: self.ttl,
                    source: as_ipv6(source).octets(),
                    destination: as_ipv6(destination).octets(),
                });
                carried.finish(&mut head, IpVersion::V6, len, sum);
            }
        }
        Some(head)
    }
}

impl From<Frame<'_>> for Vec<u8> {
    fn from(frame: Frame<'_>) -> Self {
        frame.to_vec()
    }
}

impl std::fmt::Debug for Frame<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Some(head) = self.own_head() else { return f.write_str("too long for IP") };
        super::summary::of_frame(head.bytes(), head.len + self.payload.len(), f)
    }
}

impl Cache {
    /// A packet that holds `frame`. `None` if the pool has too few buffers, or the payload is too long for IP.
    pub fn alloc_frame(&mut self, frame: &Frame<'_>) -> Option<Mbuf> {
        self.alloc_joined(&[frame.own_head()?.bytes(), frame.payload])
    }
}

fn as_ipv6(address: IpAddr) -> Ipv6Addr {
    match address {
        IpAddr::V4(address) => address.to_ipv6_mapped(),
        IpAddr::V6(address) => address,
    }
}

impl Carried {
    fn len(&self) -> usize {
        match self {
            Self::Udp(_) => Udp::LEN,
            Self::Tcp(_) => Tcp::LEN,
            Self::Icmp(_) => Icmp::LEN,
            Self::Discovery(_, body) => Icmp::LEN + body.len(),
            Self::Other(_) => 0,
        }
    }

    fn protocol(&self, version: IpVersion) -> u8 {
        match *self {
            Self::Udp(_) => protocol::UDP,
            Self::Tcp(_) => protocol::TCP,
            Self::Icmp(_) | Self::Discovery(..) => icmp_of(version),
            Self::Other(protocol) => protocol,
        }
    }

    /// Appends the header to `head`, which ends with the IP addresses.
    fn finish(self, head: &mut Head, version: IpVersion, payload_len: usize, sum: Option<Sum>) {
        let len = (self.len() + payload_len) as u16;
        let addresses = if version == IpVersion::V4 { 2 * 4 } else { 2 * 16 };
        let pseudo_header = (sum.unwrap_or_default().padded())
            .and(&head.bytes()[head.len - addresses..])
            .and(&[0, self.protocol(version)])
            .and(&len.to_be_bytes());
        match self {
            Self::Udp(mut udp) => {
                udp.len.set(len);
                udp.checksum.set(match pseudo_header.and(udp.bytes()).checksum() {
                    _ if sum.is_none() => 0,
                    0 => 0xffff,
                    checksum => checksum,
                });
                head.add(&udp);
            }
            Self::Tcp(mut tcp) => {
                tcp.checksum.set(pseudo_header.and(tcp.bytes()).checksum());
                head.add(&tcp);
            }
            Self::Icmp(mut icmp) => {
                let covered = match version {
                    IpVersion::V4 => sum.unwrap_or_default().padded(),
                    IpVersion::V6 => pseudo_header,
                };
                icmp.checksum.set(covered.and(icmp.bytes()).checksum());
                head.add(&icmp);
            }
            Self::Discovery(mut icmp, body) => {
                icmp.checksum.set(pseudo_header.and(icmp.bytes()).and(&body).checksum());
                head.add(&icmp);
                head.add_bytes(&body);
            }
            Self::Other(_) => {}
        }
    }
}

/// The headers of a frame, on the stack.
pub(super) struct Head {
    bytes: [u8; Self::CAPACITY],
    len: usize,
}

impl Head {
    const CAPACITY: usize = Ethernet::LEN + Vlan::LEN + Ipv6::LEN + Icmp::LEN + 24;

    pub(super) fn bytes(&self) -> &[u8] {
        &self.bytes[..self.len]
    }

    fn add<H: Header>(&mut self, header: &H) {
        self.add_bytes(header.bytes());
    }

    fn add_bytes(&mut self, bytes: &[u8]) {
        self.bytes[self.len..][..bytes.len()].copy_from_slice(bytes);
        self.len += bytes.len();
    }
}
