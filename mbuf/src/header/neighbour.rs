//! The messages of ARP (RFC 826) and of IPv6's neighbour discovery (RFC 4861), in one form.

use std::net::{IpAddr, Ipv6Addr};

use super::build::Carried;
use super::icmp::message_sum;
use super::{Arp, Be16, Frame, Headers, Icmp, MacAddr};

const SOLICITATION: u8 = 135;
const ADVERTISEMENT: u8 = 136;
const ROUTER: u16 = 0x8000;
const SOLICITED: u16 = 0x4000;
const OVERRIDE: u16 = 0x2000;
/// The options that hold the sender's and the target's Ethernet address.
const SOURCE_MAC: u8 = 1;
const TARGET_MAC: u8 = 2;
/// The hop limit that shows that no router has forwarded a message.
const ON_LINK: u8 = 255;
const ALL_NODES: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 1);
/// The groups for requests. An address's group ends in its last three bytes.
const SOLICITED_NODES: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 1, 0xff00, 0);

/// A request for an Ethernet address, or a reply with one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct NeighbourMessage {
    /// The address that a request asks about. A reply has none.
    pub asks_for: Option<IpAddr>,
    /// The address that it tells of: a request's sender, or what a reply answers for. It is unspecified if the
    /// sender only checks that `asks_for` is free.
    pub address: IpAddr,
    /// The Ethernet address that it gives for that. IPv6 may leave it out.
    pub mac: Option<MacAddr>,
    /// Whether that may replace another which is known.
    pub overrides: bool,
    /// Whether it answers a request of the receiver's, and so shows that the link works both ways.
    pub is_solicited: bool,
    sender: MacAddr,
}

impl NeighbourMessage {
    /// Reads `frame`, and makes the checks that the RFCs ask for.
    pub fn parse(frame: &[u8]) -> Option<Self> {
        let headers = Headers::parse(frame).ok()?;
        let message = match headers.arp() {
            Some(arp) => Self::of_arp(arp, &headers),
            None => Self::of_discovery(&headers),
        }?;
        let is_of_group =
            message.sender.is_multicast() || message.mac.is_some_and(MacAddr::is_multicast);
        (!is_of_group && !message.address.is_multicast()).then_some(message)
    }

    fn of_arp(arp: &Arp, headers: &Headers<&[u8]>) -> Option<Self> {
        let is_request = arp.operation.get() == Arp::REQUEST;
        (is_request || arp.operation.get() == Arp::REPLY).then_some(Self {
            asks_for: is_request.then_some(arp.target_ip.into()),
            address: arp.sender_ip.into(),
            mac: Some(arp.sender_mac),
            overrides: true,
            is_solicited: !is_request && !headers.ethernet().destination.is_multicast(),
            sender: arp.sender_mac,
        })
    }

    fn of_discovery(headers: &Headers<&[u8]>) -> Option<Self> {
        let (ip, icmp) = (headers.ipv6()?, headers.icmp()?);
        let (is_request, flags) = (icmp.kind == SOLICITATION, icmp.id.get());
        if !(is_request || icmp.kind == ADVERTISEMENT)
            || (ip.hop_limit, icmp.code) != (ON_LINK, 0)
            || message_sum(headers.bytes(), &headers.layout.network?)?.checksum() != 0
        {
            return None;
        }
        let (&target, mut options) = headers.payload().split_first_chunk::<16>()?;
        let (wanted, mut mac) = (if is_request { SOURCE_MAC } else { TARGET_MAC }, None);
        while let [kind, units, rest @ ..] = options {
            if (*kind, *units) == (wanted, 1) {
                mac = rest.first_chunk().copied().map(MacAddr);
            }
            options = options.get(8 * usize::from(*units)..).filter(|_| *units > 0)?;
        }
        Some(Self {
            asks_for: is_request.then_some(target.into()),
            address: if is_request { ip.source } else { target }.into(),
            mac,
            overrides: is_request || flags & OVERRIDE != 0,
            is_solicited: !is_request && flags & SOLICITED != 0,
            sender: mac.unwrap_or(headers.ethernet().source),
        })
    }

    /// The reply to a request, from the station at `mac`. Over IPv6 it says whether that `is_router`.
    pub fn reply(&self, mac: MacAddr, is_router: bool) -> Option<Frame<'static>> {
        let router = if is_router { ROUTER } else { 0 };
        match (self.asks_for?, self.address) {
            (IpAddr::V4(own), IpAddr::V4(asker)) => {
                let (sender_ip, target_ip) = (asker.octets(), own.octets());
                Some(Frame::arp_reply(
                    &Arp { sender_mac: self.sender, sender_ip, target_ip, ..Arp::default() },
                    mac,
                ))
            }
            (IpAddr::V6(own), IpAddr::V6(Ipv6Addr::UNSPECIFIED)) => {
                Some(discovery(ADVERTISEMENT, router | OVERRIDE, own, (mac, own), group(ALL_NODES)))
            }
            (IpAddr::V6(own), IpAddr::V6(asker)) => Some(discovery(
                ADVERTISEMENT,
                router | SOLICITED | OVERRIDE,
                own,
                (mac, own),
                (self.sender, asker),
            )),
            _ => None,
        }
    }
}

impl Frame<'static> {
    /// The request in which the station with the addresses `from` asks who has `target`, by ARP or neighbour discovery.
    /// If its address is `known`, the request goes there alone. There is none across IP versions.
    pub fn neighbour_request(
        from: (MacAddr, IpAddr),
        target: IpAddr,
        known: Option<MacAddr>,
    ) -> Option<Self> {
        match (from.1, target) {
            (IpAddr::V4(own), IpAddr::V4(target)) => Some(
                Self::arp_request(from.0, own, target)
                    .between(from.0, known.unwrap_or(MacAddr::BROADCAST)),
            ),
            (IpAddr::V6(own), IpAddr::V6(target)) => {
                let nodes =
                    Ipv6Addr::from(SOLICITED_NODES.to_bits() | target.to_bits() & 0xff_ffff);
                Some(discovery(
                    SOLICITATION,
                    0,
                    target,
                    (from.0, own),
                    known.map_or(group(nodes), |mac| (mac, target)),
                ))
            }
            _ => None,
        }
    }
}

fn group(address: Ipv6Addr) -> (MacAddr, Ipv6Addr) {
    let [.., a, b, c, d] = address.octets();
    (MacAddr([0x33, 0x33, a, b, c, d]), address)
}

fn discovery(
    kind: u8,
    flags: u16,
    target: Ipv6Addr,
    from: (MacAddr, Ipv6Addr),
    to: (MacAddr, Ipv6Addr),
) -> Frame<'static> {
    let mut body = [0; 24];
    body[..16].copy_from_slice(&target.octets());
    body[16..18].copy_from_slice(&[if kind == SOLICITATION { SOURCE_MAC } else { TARGET_MAC }, 1]);
    body[18..].copy_from_slice(&from.0.0);
    let header = Icmp { kind, id: Be16::new(flags), ..Icmp::default() };
    Frame::ip(from.1.into(), to.1.into(), Carried::Discovery(header, body), &[])
        .between(from.0, to.0)
        .ttl(ON_LINK)
}
