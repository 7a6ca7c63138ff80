//! Where a packet is inside a tunnel, behind labels, or in a PPP session.

use super::{Header, IpVersion, Layout, Network, Transport, Udp, ether_type, protocol};

/// The UDP destination ports by which tunnels are known.
pub mod tunnel_port {
    /// GTP for user data, 3GPP TS 29.281.
    pub const GTP_U: u16 = 2152;
    /// VXLAN, RFC 7348.
    pub const VXLAN: u16 = 4789;
    /// VXLAN with its generic protocol extension.
    pub const VXLAN_GPE: u16 = 4790;
    /// Geneve, RFC 8926.
    pub const GENEVE: u16 = 6081;
    /// MPLS in UDP, RFC 7510.
    pub const MPLS: u16 = 6635;
}

/// The bits of GRE's first byte that say which fields follow, RFC 2890.
#[doc(hidden)]
pub mod gre {
    pub const HAS_CHECKSUM: u8 = 0x80;
    pub const HAS_KEY: u8 = 0x20;
    pub const HAS_SEQUENCE: u8 = 0x10;
}

pub(super) const VXLAN_HAS_VNI: u8 = 0x08;
const GPE_HAS_PROTOCOL: u8 = 0x04;
const GTP_HAS_EXTENSION: u8 = 0x04;
pub(super) const GTP_USER_DATA: u8 = 255;
const LAST_LABEL: u32 = 1 << 8;

/// A way to carry one packet in another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum TunnelKind {
    /// IPv4 or IPv6 straight after either.
    IpInIp,
    /// GRE of version 0. With a key and an Ethernet frame, that is NVGRE.
    Gre,
    /// VXLAN.
    Vxlan,
    /// VXLAN-GPE.
    VxlanGpe,
    /// Geneve.
    Geneve,
    /// GTP-U.
    GtpU,
    /// MPLS, after Ethernet or UDP.
    Mpls,
    /// A session of PPP over Ethernet.
    Pppoe,
}

/// One level of encapsulation. All offsets count from the start of the frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Encapsulation {
    /// Which it is.
    pub kind: TunnelKind,
    /// Where its own header starts.
    pub offset: usize,
    /// Its VNI, key, TEID or session, if it has one.
    pub id: Option<u32>,
    /// Its own word for what it carries: an ether type in GRE and Geneve, the next protocol in VXLAN-GPE, the
    /// message's type in GTP, PPP's protocol, and otherwise 0.
    pub protocol: u16,
    /// The top entry of a stack of MPLS labels, which may also be inside another kind.
    pub label: Option<u32>,
    /// Where what it carries starts.
    pub payload: usize,
    /// Whether that starts with an Ethernet header.
    pub is_bridged: bool,
    /// The headers there, if they are Ethernet or IP.
    pub inner: Option<Layout>,
}

impl Encapsulation {
    /// The most levels that [`Layout::encapsulations`] follows.
    pub const MAX_DEPTH: usize = 4;
    /// The most labels in a stack, and the most extension headers in GTP. What is behind more has no layout.
    pub const MAX_STACK: usize = 8;
}

impl Layout {
    /// The encapsulation that follows these headers of `frame`. A fragment has none.
    pub fn encapsulation(&self, frame: &[u8]) -> Option<Encapsulation> {
        let is_whole = self.network.is_none_or(|network| network.whole_transport().is_some());
        self.encapsulation_of_datagram(frame).filter(|_| is_whole)
    }

    /// Each encapsulation from the outside in, up to [`Encapsulation::MAX_DEPTH`] of them.
    pub fn encapsulations(&self, frame: &[u8]) -> impl Iterator<Item = Encapsulation> {
        let next = |outer: &Encapsulation| outer.inner?.encapsulation(frame);
        std::iter::successors(self.encapsulation(frame), next).take(Encapsulation::MAX_DEPTH)
    }

    /// As [`encapsulation`](Self::encapsulation), but a first fragment is taken for its whole datagram.
    #[doc(hidden)]
    pub fn encapsulation_of_datagram(&self, frame: &[u8]) -> Option<Encapsulation> {
        let (kind, offset) = self.tunnel_start(frame)?;
        self.encapsulation_at(frame, kind, offset)
    }

    /// The encapsulation of this `kind` whose header is at `offset`.
    #[inline]
    pub(super) fn encapsulation_at(
        &self,
        frame: &[u8],
        kind: TunnelKind,
        offset: usize,
    ) -> Option<Encapsulation> {
        let frame = &frame[..self.network.map_or(usize::MAX, |ip| ip.end).min(frame.len())];
        let Shim { len, id, protocol, carries } = Shim::read(kind, frame.get(offset..)?)?;
        let (mut payload, mut carries, mut label) = (offset + len, carries, None);
        if matches!(carries, ether_type::MPLS | ether_type::MPLS_MULTICAST) {
            let entries = frame.get(payload..)?.as_chunks().0.iter().take(Encapsulation::MAX_STACK);
            let mut entries = entries.map(|&entry| u32::from_be_bytes(entry)).peekable();
            label = Some(*entries.peek()?);
            if let Some(last) = entries.position(|entry| entry & LAST_LABEL != 0) {
                payload += 4 * (last + 1);
                carries = guess_ip(frame.get(payload));
            }
        }
        let inner = match carries {
            ether_type::BRIDGED => Self::parse_at(frame, payload),
            ether_type::IPV4 | ether_type::IPV6 => {
                let is_ipv4 = carries == ether_type::IPV4;
                Network::at(frame, payload)
                    .filter(|network| (network.version == IpVersion::V4) == is_ipv4)
                    .map(|ip| Self { ether_type: carries, link_len: payload, network: Some(ip) })
            }
            _ => None,
        };
        let is_bridged = carries == ether_type::BRIDGED;
        Some(Encapsulation { kind, offset, id, protocol, label, payload, is_bridged, inner })
    }

    fn tunnel_start(&self, frame: &[u8]) -> Option<(TunnelKind, usize)> {
        let Some(network) = self.network else {
            return match self.ether_type {
                ether_type::MPLS | ether_type::MPLS_MULTICAST => Some(TunnelKind::Mpls),
                ether_type::PPPOE_SESSION => Some(TunnelKind::Pppoe),
                _ => None,
            }
            .map(|kind| (kind, self.link_len));
        };
        let Transport { protocol, offset } = network.transport?;
        let in_udp = match protocol {
            protocol::IPV4 | protocol::IPV6 => return Some((TunnelKind::IpInIp, offset)),
            protocol::GRE => return Some((TunnelKind::Gre, offset)),
            protocol::UDP => match Udp::at(frame, offset)?.destination_port.get() {
                tunnel_port::VXLAN => TunnelKind::Vxlan,
                tunnel_port::VXLAN_GPE => TunnelKind::VxlanGpe,
                tunnel_port::GENEVE => TunnelKind::Geneve,
                tunnel_port::GTP_U => TunnelKind::GtpU,
                tunnel_port::MPLS => TunnelKind::Mpls,
                _ => return None,
            },
            _ => return None,
        };
        Some((in_udp, offset + Udp::LEN))
    }
}

/// A tunnel's own header.
struct Shim {
    len: usize,
    id: Option<u32>,
    protocol: u16,
    /// The ether type of its payload, or 0.
    carries: u16,
}

impl Shim {
    /// `None` if the header is cut off, or is of a version or form that is not known.
    fn read(kind: TunnelKind, bytes: &[u8]) -> Option<Self> {
        let word = |at: usize| bytes.get(at..)?.first_chunk().copied().map(u32::from_be_bytes);
        let [flags, second, high, low] = word(0)?.to_be_bytes();
        let (half, vni) = (u16::from_be_bytes([high, low]), word(4).map(|word| word >> 8));
        let (len, id, protocol, carries) = match kind {
            TunnelKind::IpInIp => (0, None, 0, guess_ip(Some(&flags))),
            TunnelKind::Mpls => (0, None, 0, ether_type::MPLS),
            TunnelKind::Vxlan if flags & VXLAN_HAS_VNI != 0 => (8, vni, 0, ether_type::BRIDGED),
            TunnelKind::VxlanGpe if flags & 0x30 == 0 => {
                let carries = match low {
                    _ if flags & GPE_HAS_PROTOCOL == 0 => ether_type::BRIDGED,
                    1 => ether_type::IPV4,
                    2 => ether_type::IPV6,
                    3 => ether_type::BRIDGED,
                    5 => ether_type::MPLS,
                    _ => 0,
                };
                (8, vni, low.into(), carries)
            }
            TunnelKind::Geneve if flags >> 6 == 0 => (8 + 4 * usize::from(flags), vni, half, half),
            // RFC 2784 has a receiver refuse routing and recursion, and ignore the other reserved bits.
            TunnelKind::Gre if flags & 0x4c == 0 && second.trailing_zeros() >= 3 => {
                let [checksum, key, sequence] =
                    [gre::HAS_CHECKSUM, gre::HAS_KEY, gre::HAS_SEQUENCE]
                        .map(|option| if flags & option == 0 { 0 } else { 4 });
                (4 + checksum + key + sequence, word(4 + checksum).filter(|_| key > 0), half, half)
            }
            TunnelKind::GtpU if flags >> 4 == 3 => {
                let (len, has_ended) = gtp_len(bytes)?;
                let is_data = second == GTP_USER_DATA && has_ended;
                (len, word(4), second.into(), guess_ip(bytes.get(len).filter(|_| is_data)))
            }
            TunnelKind::Pppoe if (flags, second) == (0x11, 0) => {
                let protocol = word(4)? as u16;
                let carries = match protocol {
                    0x21 => ether_type::IPV4,
                    0x57 => ether_type::IPV6,
                    0x281 => ether_type::MPLS,
                    _ => 0,
                };
                (8, Some(half.into()), protocol, carries)
            }
            _ => return None,
        };
        (len <= bytes.len()).then_some(Self { len, id, protocol, carries })
    }
}

/// The length of a GTP header with its extensions, and whether the last of those was reached.
fn gtp_len(bytes: &[u8]) -> Option<(usize, bool)> {
    let flags = *bytes.first()?;
    let mut len = if flags.trailing_zeros() >= 3 { 8 } else { 12 };
    for _ in 0..=Encapsulation::MAX_STACK {
        // Each ends with the type of the next, and begins with its length in words.
        if flags & GTP_HAS_EXTENSION == 0 || *bytes.get(len - 1)? == 0 {
            return Some((len, true));
        }
        len += 4 * usize::from(*bytes.get(len).filter(|&&words| words > 0)?);
    }
    Some((len, false))
}

/// Labels and GTP do not say what they carry, so its first four bits must (RFC 4928).
fn guess_ip(first: Option<&u8>) -> u16 {
    match first.map(|byte| byte >> 4) {
        Some(4) => ether_type::IPV4,
        Some(6) => ether_type::IPV6,
        _ => 0,
    }
}
