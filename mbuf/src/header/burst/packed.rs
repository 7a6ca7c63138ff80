//! What parsing one packet found, in three words.

use crate::checksum::Sum;
use crate::header::{
    FlowKey, Fragment, IpVersion, Layout, Malformed, Network, Transport, protocol,
};
use crate::{Flags, Mbuf};

/// A [`Layout`] or a [`Malformed`], and whether an IPv4 header's checksum is wrong.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[doc(hidden)]
pub struct PackedLayout {
    /// The ether type, and above it the link's length.
    pub(super) link: u32,
    /// From the lowest bit: the constants below, the protocol, and where IP's headers end.
    pub(super) network: u32,
    pub(super) end: u32,
}

impl PackedLayout {
    pub(super) const IPV4: u32 = 1 << 0;
    pub(super) const IPV6: u32 = 1 << 1;
    const FIRST_FRAGMENT: u32 = 1 << 2;
    const LATER_FRAGMENT: u32 = 1 << 3;
    const SOURCE_ROUTED: u32 = 1 << 4;
    pub(super) const BAD_CHECKSUM: u32 = 1 << 5;
    const BAD_IP: u32 = 1 << 6;
    const BAD_TRANSPORT: u32 = 1 << 7;
    const BAD_ETHERNET: u32 = Self::BAD_IP | Self::BAD_TRANSPORT;

    /// With either flag, the header's checksum need not be added up.
    pub(super) const VOUCHED: Flags = Flags::IP_CHECKSUM_GOOD.union(Flags::FILL_IP_CHECKSUM);

    /// Runs the general parser.
    #[inline(never)]
    pub(super) fn of(packet: &mut Mbuf) -> (Self, FlowKey) {
        let is_vouched = packet.flags().intersects(Self::VOUCHED);
        let headers = match packet.parse() {
            Ok(headers) => headers,
            Err(cause) => {
                let network = match cause {
                    Malformed::Ethernet => Self::BAD_ETHERNET,
                    Malformed::Ip => Self::BAD_IP,
                    Malformed::Transport => Self::BAD_TRANSPORT,
                };
                return (Self { network, ..Self::default() }, FlowKey::default());
            }
        };
        let Layout { ether_type, link_len, network } = *headers.layout();
        let link = u32::from(ether_type) | (link_len as u32) << 16;
        let (Some(ip), Some(flow)) = (network, headers.five_tuple()) else {
            return (Self { link, ..Self::default() }, FlowKey::default());
        };
        let is_ipv4 = ip.version == IpVersion::V4;
        let sum = || Sum::of(&headers.bytes()[ip.offset..ip.headers_end]).checksum();
        let bit = |bit, is_set| if is_set { bit } else { 0 };
        let network = if is_ipv4 { Self::IPV4 } else { Self::IPV6 }
            | bit(Self::FIRST_FRAGMENT, ip.fragment == Fragment::First)
            | bit(Self::LATER_FRAGMENT, ip.fragment == Fragment::Later)
            | bit(Self::SOURCE_ROUTED, ip.source_routed)
            | bit(Self::BAD_CHECKSUM, is_ipv4 && !is_vouched && sum() != 0)
            | u32::from(ip.protocol) << 8
            | (ip.headers_end as u32) << 16;
        (Self { link, network, end: ip.end as u32 }, flow.into())
    }

    /// The layout that [`Mbuf::parse`] gives.
    #[inline(always)]
    pub fn unpack(self) -> Result<Layout, Malformed> {
        match self.network & Self::BAD_ETHERNET {
            0 => {}
            Self::BAD_IP => return Err(Malformed::Ip),
            Self::BAD_TRANSPORT => return Err(Malformed::Transport),
            _ => return Err(Malformed::Ethernet),
        }
        let (link_len, headers_end) = ((self.link >> 16) as usize, (self.network >> 16) as usize);
        let protocol = (self.network >> 8) as u8;
        let network = self.has(Self::IPV4 | Self::IPV6).then(|| Network {
            version: if self.has(Self::IPV4) { IpVersion::V4 } else { IpVersion::V6 },
            offset: link_len,
            end: self.end as usize,
            fragment: match self.network & (Self::FIRST_FRAGMENT | Self::LATER_FRAGMENT) {
                0 => Fragment::Whole,
                Self::FIRST_FRAGMENT => Fragment::First,
                _ => Fragment::Later,
            },
            protocol,
            source_routed: self.has(Self::SOURCE_ROUTED),
            transport: (!self.has(Self::LATER_FRAGMENT))
                .then_some(Transport { protocol, offset: headers_end }),
            headers_end,
        });
        Ok(Layout { ether_type: self.link as u16, link_len, network })
    }

    /// Whether the packet is well formed, and a whole datagram of either IP.
    #[inline(always)]
    pub fn is_datagram(self) -> bool {
        self.has(Self::IPV4 | Self::IPV6) && !self.has(Self::FIRST_FRAGMENT | Self::LATER_FRAGMENT)
    }

    /// Whether the packet is a well-formed fragment.
    #[inline(always)]
    pub fn is_fragment(self) -> bool {
        self.has(Self::FIRST_FRAGMENT | Self::LATER_FRAGMENT)
    }

    /// Whether the packet is well-formed IP with no tag, and no wrong checksum in that header.
    #[inline(always)]
    pub fn is_sound_untagged_ip(self) -> bool {
        self.has(Self::IPV4 | Self::IPV6) && !self.has(Self::BAD_CHECKSUM) && self.link >> 16 == 14
    }

    /// Whether the packet is well formed, and [of the commonest shape](Layout::plain_ipv4).
    #[inline(always)]
    pub fn is_plain_ipv4(self) -> bool {
        let plain = |protocol: u8| Self::IPV4 | u32::from(protocol) << 8 | (14 + 20) << 16;
        let network = self.network & !Self::BAD_CHECKSUM;
        (network == plain(protocol::TCP)) | (network == plain(protocol::UDP))
    }

    #[inline(always)]
    pub(super) fn has(self, bits: u32) -> bool {
        self.network & bits != 0
    }
}
