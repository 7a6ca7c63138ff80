//! The actions that change a frame.

use std::net::IpAddr;

use pollmode_mbuf::header::{
    Ethernet, Header, Headers, IpVersion, Layout, MacAddr, PacketBytes, TunnelKind, Vlan,
    ether_type,
};
use pollmode_mbuf::{Flags, Mbuf};

/// The most bytes of headers that an action can add.
pub(super) const MAX_HEADERS: usize = 128;

/// A change to the outer headers. Checksums stay right.
///
/// A frame that lacks the header stays as it is. One whose headers are malformed, or that has no room for new ones, is dropped.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Rewrite {
    /// Set the Ethernet source.
    SourceMac(MacAddr),
    /// Set the Ethernet destination.
    DestinationMac(MacAddr),
    /// Swap the two.
    SwapMacs,
    /// Set the source, if it is of this version of IP.
    SourceIp(IpAddr),
    /// Likewise the destination.
    DestinationIp(IpAddr),
    /// Set the source port of this protocol, or of either TCP or UDP.
    SourcePort(u16, Option<u8>),
    /// Likewise the destination port.
    DestinationPort(u16, Option<u8>),
    /// Set the TTL or the hop limit, of this version of IP or of either.
    Ttl(u8, Option<IpVersion>),
    /// Lower it by one, unless it is 0.
    DecrementTtl,
    /// Set the six bits of the DSCP, of this version of IP.
    Dscp(u8, IpVersion),
    /// Add an outermost tag of this ether type. It begins with the priority and id of the tag behind it, or with 0.
    PushVlan(u16),
    /// Remove the outermost tag.
    PopVlan,
    /// Set its id.
    VlanId(u16),
    /// Set its priority.
    VlanPriority(u8),
    /// Leave the frame that VXLAN carries.
    VxlanDecap,
    /// Likewise for NVGRE, or any other Ethernet in GRE.
    NvgreDecap,
    /// Take so many bytes off the front, and put these headers there. Their lengths and checksums are filled in, and
    /// a UDP source port of 0 follows the inner flow.
    Replace(u16, Vec<u8>),
}

impl Rewrite {
    /// Its name in a rule's text.
    pub fn name(&self) -> &'static str {
        match self {
            Self::SourceMac(_) => "set_mac_src",
            Self::DestinationMac(_) => "set_mac_dst",
            Self::SwapMacs => "mac_swap",
            Self::SourceIp(IpAddr::V4(_)) => "set_ipv4_src",
            Self::SourceIp(IpAddr::V6(_)) => "set_ipv6_src",
            Self::DestinationIp(IpAddr::V4(_)) => "set_ipv4_dst",
            Self::DestinationIp(IpAddr::V6(_)) => "set_ipv6_dst",
            Self::SourcePort(..) => "set_tp_src",
            Self::DestinationPort(..) => "set_tp_dst",
            Self::Ttl(..) => "set_ttl",
            Self::DecrementTtl => "dec_ttl",
            Self::Dscp(_, IpVersion::V4) => "set_ipv4_dscp",
            Self::Dscp(_, IpVersion::V6) => "set_ipv6_dscp",
            Self::PushVlan(_) => "of_push_vlan",
            Self::PopVlan => "of_pop_vlan",
            Self::VlanId(_) => "of_set_vlan_vid",
            Self::VlanPriority(_) => "of_set_vlan_pcp",
            Self::VxlanDecap => "vxlan_decap",
            Self::NvgreDecap => "nvgre_decap",
            Self::Replace(_, headers) if headers.is_empty() => "raw_decap",
            Self::Replace(..) => "raw_encap",
        }
    }

    /// What is wrong with its value, if anything.
    pub(super) fn fault(&self) -> Option<&'static str> {
        match self {
            Self::Dscp(64.., _) => Some("a DSCP is below 64"),
            Self::VlanId(4096..) => Some("a VLAN's id is below 4096"),
            Self::VlanPriority(8..) => Some("a VLAN's priority is below 8"),
            Self::PushVlan(kind) if !ether_type::is_vlan(*kind) => {
                Some("a tag's type is 0x8100, 0x88a8 or 0x9100")
            }
            Self::Replace(0, headers) if headers.is_empty() => {
                Some("it has no headers; give them with it, or `set` them first")
            }
            Self::Replace(_, headers)
                if !headers.is_empty()
                    && !(Ethernet::LEN..=MAX_HEADERS).contains(&headers.len()) =>
            {
                Some("its headers begin with Ethernet's, and have at most 128 bytes")
            }
            _ => None,
        }
    }

    /// `None` if the packet must be dropped.
    pub(super) fn apply(&self, packet: &mut Mbuf) -> Option<()> {
        packet.gather_headers();
        match *self {
            Self::SourceMac(mac) => packet.write_at(6, &mac.0).ok(),
            Self::DestinationMac(mac) => packet.write_at(0, &mac.0).ok(),
            Self::SwapMacs => {
                let &Ethernet { source, destination, .. } = Ethernet::at(packet.data(), 0)?;
                packet.write_at(0, [source.0, destination.0].as_flattened()).ok()
            }
            Self::SourceIp(address) => change_ip(packet, None, |ip| ip.set_source_ip(address)),
            Self::DestinationIp(address) => {
                change_ip(packet, None, |ip| ip.set_destination_ip(address))
            }
            Self::SourcePort(port, protocol) => {
                change_ip(packet, None, |ip| carries(ip, protocol) && ip.set_source_port(port))
            }
            Self::DestinationPort(port, protocol) => {
                change_ip(packet, None, |ip| carries(ip, protocol) && ip.set_destination_port(port))
            }
            Self::Ttl(ttl, version) => change_ip(packet, version, |ip| ip.set_ttl(ttl)),
            Self::DecrementTtl => change_ip(packet, None, |ip| ip.take_hop() || ip.set_ttl(0)),
            Self::Dscp(dscp, version) => change_ip(packet, Some(version), |ip| ip.set_dscp(dscp)),
            Self::PushVlan(kind) => {
                packet.push_vlan(kind, packet.vlan().map_or(0, |tag| tag.tci.get())).ok()
            }
            Self::PopVlan => packet.pop_vlan().map(drop).or(Some(())),
            Self::VlanId(id) => set_tag(packet, id, 0x0fff),
            Self::VlanPriority(priority) => set_tag(packet, u16::from(priority) << 13, 0xe000),
            Self::VxlanDecap if is_bridged_in(packet, TunnelKind::Vxlan) => {
                packet.pop_vxlan().map(drop)
            }
            Self::NvgreDecap if is_bridged_in(packet, TunnelKind::Gre) => {
                packet.pop_gre().map(drop)
            }
            Self::VxlanDecap | Self::NvgreDecap => Some(()),
            Self::Replace(len, ref headers) => packet.replace_headers(len.into(), headers).ok(),
        }
    }
}

/// Rules see a frame as it was on the wire, so a tag that its device took off goes back first.
pub(super) fn restore_tag(packet: &mut Mbuf, tci: u16) -> Option<()> {
    packet.remove_flags(Flags::VLAN_STRIPPED);
    packet.push_vlan(ether_type::VLAN, tci).ok()
}

fn change_ip(
    packet: &mut Mbuf,
    version: Option<IpVersion>,
    change: impl FnOnce(&mut Headers<PacketBytes<'_>>) -> bool,
) -> Option<()> {
    let mut headers = packet.parse().ok()?;
    if headers
        .layout()
        .network
        .is_some_and(|ip| version.is_none_or(|version| version == ip.version))
    {
        change(&mut headers);
    }
    Some(())
}

fn carries(headers: &Headers<PacketBytes<'_>>, protocol: Option<u8>) -> bool {
    protocol.is_none() || headers.layout().network.map(|ip| ip.protocol) == protocol
}

fn set_tag(packet: &mut Mbuf, bits: u16, mask: u16) -> Option<()> {
    let Some(Vlan { tci, .. }) = packet.vlan() else { return Some(()) };
    packet.write_at(Ethernet::LEN, &(tci.get() & !mask | bits).to_be_bytes()).ok()
}

fn is_bridged_in(packet: &Mbuf, kind: TunnelKind) -> bool {
    let tunnel =
        Layout::parse(packet.data()).and_then(|layout| layout.encapsulation(packet.data()));
    tunnel.is_some_and(|tunnel| tunnel.kind == kind && tunnel.is_bridged)
}
