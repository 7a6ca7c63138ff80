//! ICMP for both versions of IP: making errors, and reading and changing errors and echoes.

use std::net::IpAddr;

use super::build::Carried;
use super::{
    Be16, Fragment, Frame, Header, Headers, Icmp, IpVersion, Ipv4, Ipv6, Layout, Network, Storage,
    StorageMut, ether_type, protocol,
};
use crate::Flags;
use crate::checksum::{Sum, adjust, update};

/// The longest errors that RFC 1812 and RFC 4443 allow.
const LONGEST_V4: usize = 576;
const LONGEST_V6: usize = 1280;
const REDIRECT_V6: u8 = 137;

/// Why a packet goes no further, as ICMP can tell its sender. [`Frame::icmp_error`] makes the message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum IcmpError {
    /// Its TTL or hop limit has run out.
    TimeExceeded,
    /// There is no route to its destination.
    NoRoute,
    /// Its next hop does not answer.
    HostUnreachable,
    /// Nothing listens on its port.
    PortUnreachable,
    /// A policy refuses it.
    Prohibited,
    /// It is longer than this MTU, and may not be fragmented.
    TooBig(u16),
}

impl IcmpError {
    /// A reason to count the packet under.
    pub fn name(self) -> &'static str {
        match self {
            Self::TimeExceeded => "ttl_expired",
            Self::NoRoute => "no_route",
            Self::HostUnreachable => "unreachable",
            Self::PortUnreachable => "port_unreachable",
            Self::Prohibited => "prohibited",
            Self::TooBig(_) => "too_big",
        }
    }

    fn header(self, version: IpVersion) -> Icmp {
        let (old, new, mtu) = match self {
            Self::TimeExceeded => ((11, 0), (3, 0), 0),
            Self::NoRoute => ((3, 0), (1, 0), 0),
            Self::HostUnreachable => ((3, 1), (1, 3), 0),
            Self::PortUnreachable => ((3, 3), (1, 4), 0),
            Self::Prohibited => ((3, 13), (1, 1), 0),
            Self::TooBig(mtu) => ((3, 4), (2, 0), mtu),
        };
        let (kind, code) = if version == IpVersion::V4 { old } else { new };
        Icmp { kind, code, sequence: Be16::new(mtu), ..Icmp::default() }
    }
}

/// The types of an echo request and of its reply.
pub(super) fn echo_kinds(version: IpVersion) -> [u8; 2] {
    match version {
        IpVersion::V4 => [Icmp::ECHO_REQUEST, Icmp::ECHO_REPLY],
        IpVersion::V6 => [128, 129],
    }
}

/// Whether `address` can be that of one host on a network.
#[doc(hidden)]
pub fn is_unicast(address: IpAddr) -> bool {
    match address {
        IpAddr::V4(address) => !matches!(address.octets()[0], 0 | 127 | 224..),
        IpAddr::V6(address) => {
            !(address.is_multicast() || address.is_unspecified() || address.is_loopback())
        }
    }
}

impl<'a> Frame<'a> {
    /// The message from `source` that tells the sender of `packet` about `error`. It quotes as much as the RFCs allow,
    /// and has the packet's Ethernet addresses, swapped, and its tag.
    ///
    /// There is none where RFC 1812 and RFC 4443 forbid one: about another error, a later fragment of IPv4, or a packet
    /// to a group or from no single host. Nor is there if `source` is of the other IP version. Limiting the rate is left to the caller.
    pub fn icmp_error<B: Storage>(
        error: IcmpError,
        source: IpAddr,
        packet: &'a Headers<B>,
    ) -> Option<Self> {
        let (network, flow, link) =
            (packet.layout.network?, packet.five_tuple()?, packet.ethernet());
        let is_old = network.version == IpVersion::V4;
        let is_query = |icmp: &Icmp| {
            if is_old {
                matches!(icmp.kind, 0 | 8..=10 | 13..=18)
            } else {
                icmp.kind >= 128 && icmp.kind != REDIRECT_V6
            }
        };
        if source.is_ipv4() != is_old
            || !packet.icmp().is_none_or(is_query)
            || (is_old && network.fragment == Fragment::Later)
            || !is_unicast(flow.destination.ip())
            || (link.source.is_multicast() || link.destination.is_multicast())
            || !is_unicast(flow.source.ip())
        {
            return None;
        }
        let room = if is_old { LONGEST_V4 - Ipv4::LEN } else { LONGEST_V6 - Ipv6::LEN } - Icmp::LEN;
        let end = network.end.min(network.offset + room).min(packet.bytes().len());
        let (header, quote) = (error.header(network.version), &packet.bytes()[network.offset..end]);
        let frame = Self::ip(source, flow.source.ip(), Carried::Icmp(header), quote)
            .between(link.destination, link.source);
        Some(packet.vlan().map_or(frame, |tag| frame.vlan(tag.tci.get())))
    }
}

impl<B: Storage> Headers<B> {
    /// The identifier of an echo request or reply.
    pub fn echo_id(&self) -> Option<u16> {
        let (icmp, version) = (self.icmp()?, self.layout.network?.version);
        echo_kinds(version).contains(&icmp.kind).then(|| icmp.id.get())
    }

    /// The MTU that an error of the kind [`IcmpError::TooBig`] reports. Check what it [quotes](Self::quoted) before believing it.
    pub fn reported_mtu(&self) -> Option<u16> {
        let (icmp, too_big) =
            (self.icmp()?, IcmpError::TooBig(0).header(self.layout.network?.version));
        ((icmp.kind, icmp.code, icmp.id.get()) == (too_big.kind, too_big.code, 0))
            .then(|| icmp.sequence.get())
    }

    /// The start of the packet that an ICMP error quotes, unless the error's checksum or the quoted IPv4 header's is wrong.
    ///
    /// The quote may end after the ports, so prefer [`five_tuple`](Self::five_tuple) to [`tcp`](Self::tcp). Its
    /// [`ethernet`](Self::ethernet) is the error's.
    pub fn quoted(&self) -> Option<Headers<&[u8]>> {
        let (outer, kind) = (self.layout.network?, self.icmp()?.kind);
        let (start, is_old) = (outer.whole_transport()?.offset, outer.version == IpVersion::V4);
        let bytes = self.bytes().get(..outer.end)?;
        let is_error = if is_old { matches!(kind, 3 | 11 | 12) } else { matches!(kind, 1..=4) };
        if !is_error || message_sum(bytes, &outer)?.checksum() != 0 {
            return None;
        }
        let inner =
            Network::at(bytes, start + Icmp::LEN).filter(|inner| inner.version == outer.version)?;
        let bytes = &bytes[..inner.end.min(bytes.len())];
        let header = bytes.get(inner.offset..inner.headers_end)?;
        // RFC 792 has every error quote eight bytes more, and that is where ports and identifiers are.
        let is_whole = inner.transport.is_none_or(|transport| transport.offset + 8 <= bytes.len());
        let ether_type = if is_old { ether_type::IPV4 } else { ether_type::IPV6 };
        let layout = Layout { ether_type, network: Some(inner), ..self.layout };
        (is_whole && (!is_old || Sum::of(header).checksum() == 0))
            .then_some(Headers { bytes, layout })
    }
}

/// The sum over the ICMP message of `network`, which is 0 as a checksum if that is right.
pub(super) fn message_sum(frame: &[u8], network: &Network) -> Option<Sum> {
    let message = frame.get(network.whole_transport()?.offset..network.end)?;
    let [high, low] = (message.len() as u16).to_be_bytes();
    let pseudo_header = match network.version {
        IpVersion::V4 => Sum::default(),
        IpVersion::V6 => {
            Sum::of(&frame[network.addresses()]).and(&[0, protocol::ICMPV6, high, low])
        }
    };
    Some(pseudo_header.and(message))
}

impl<B: StorageMut> Headers<B> {
    /// [Takes a hop](Self::take_hop) on the way to a link with this `mtu`. If it fails, nothing is changed, so the
    /// error quotes the packet as it came. IPv4 that is too long passes if it may be fragmented.
    #[inline(always)]
    pub fn take_hop_within(&mut self, mtu: u16) -> Result<(), IcmpError> {
        if self.ip_len() > mtu.into() {
            std::hint::cold_path();
            let (may_split, ttl) = match (self.ipv4(), self.ipv6()) {
                (Some(ip), _) => (ip.may_be_fragmented(), ip.ttl),
                (None, ip) => (false, ip.map_or(0, |ip| ip.hop_limit)),
            };
            if !may_split && ttl > 1 {
                return Err(IcmpError::TooBig(mtu));
            }
        }
        if self.take_hop() { Ok(()) } else { Err(IcmpError::TimeExceeded) }
    }

    /// Changes the identifier of an echo request or reply. Returns `false` if the packet is neither.
    #[must_use]
    pub fn set_echo_id(&mut self, id: u16) -> bool {
        self.echo_id().is_some() && self.change_icmp(|icmp| icmp.id.set(id))
    }

    /// Turns a whole echo request into its reply, with a TTL of 64. Returns `false`, changing nothing, for any other packet.
    #[must_use]
    pub fn answer_echo(&mut self) -> bool {
        let Some(network) = self.layout.network.filter(|_| !self.is_fragment()) else {
            return false;
        };
        let [request, reply] = echo_kinds(network.version);
        if self.icmp().is_none_or(|icmp| icmp.kind != request) {
            return false;
        }
        self.turn_around();
        self.set_ttl(64) && self.change_icmp(|icmp| icmp.kind = reply)
    }

    /// Lets `edit` change the packet that an error [quotes](Self::quoted), and keeps the error's checksum right. The
    /// `set_` methods keep those of the quote right, as far as it has them.
    pub fn edit_quoted<R>(&mut self, edit: impl FnOnce(&mut Headers<&mut [u8]>) -> R) -> Option<R> {
        let (layout, end) = self.quoted().map(|quoted| (quoted.layout, quoted.bytes.len()))?;
        let (start, bytes) =
            (layout.network?.offset, &mut self.bytes.head_mut(Flags::empty())[..end]);
        let before = !Sum::of(&bytes[start..]).checksum();
        let result = edit(&mut Headers { bytes: &mut *bytes, layout });
        let after = !Sum::of(&bytes[start..]).checksum();
        let Icmp { checksum, .. } = self.icmp_mut()?;
        checksum.set(update(checksum.get(), before, after));
        Some(result)
    }

    fn change_icmp(&mut self, change: impl FnOnce(&mut Icmp)) -> bool {
        let Some(icmp) = self.icmp_mut() else { return false };
        let before = *icmp;
        change(icmp);
        icmp.checksum.set(adjust(before.checksum.get(), before.bytes(), icmp.bytes()));
        true
    }
}
