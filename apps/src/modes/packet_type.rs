//! A packet's type in DPDK's names, and the lengths of its headers.

use pollmode::header::{
    Encapsulation, Ethernet, Fragment, Header, IpVersion, Ipv4, Ipv6, Layout, Network, Sctp,
    TunnelKind, Udp, Vlan, ether_type, protocol,
};

#[derive(Default)]
struct Description {
    /// All that is known, as a card would say it.
    hardware: Vec<String>,
    /// The part of that which DPDK's software knows too.
    software: Vec<String>,
    fields: Vec<String>,
    /// Whether the headers so far include a tunnel that DPDK's software stops at.
    is_past_software: bool,
}

/// The parts of a verbose line that follow from the headers.
pub fn describe(frame: &[u8]) -> Vec<String> {
    let (Some(layout), mut text) = (Layout::parse(frame), Description::default()) else {
        return Vec::new();
    };
    let tunnel = layout.encapsulation(frame);
    text.link("", layout.link_len, Some(layout.ether_type));
    if let Some(network) = layout.network {
        text.network("", frame, &network, tunnel.is_some());
    }
    tunnel.into_iter().for_each(|tunnel| text.tunnel(frame, &tunnel));
    let (hardware, software) = (text.hardware.join(" "), text.software.join(" "));
    [vec![format!("hw ptype: {hardware}  - sw ptype: {software} ")], text.fields].concat()
}

impl Description {
    fn name(&mut self, level: &str, hardware: &str, software: Option<&str>) {
        let level = level.to_uppercase();
        self.hardware.push(format!("{level}{hardware}"));
        self.software.extend(
            software.filter(|_| !self.is_past_software).map(|name| format!("{level}{name}")),
        );
    }

    fn link(&mut self, level: &str, len: usize, carried: Option<u16>) {
        let by_tags = ["L2_ETHER", "L2_ETHER_VLAN", "L2_ETHER_QINQ"]
            [((len - Ethernet::LEN) / Vlan::LEN).min(2)];
        let name = match carried {
            Some(ether_type::ARP) => "L2_ETHER_ARP",
            Some(ether_type::MPLS | ether_type::MPLS_MULTICAST) => "L2_ETHER_MPLS",
            Some(ether_type::PPPOE_SESSION) => "L2_ETHER_PPPOE",
            Some(0x88cc) => "L2_ETHER_LLDP",
            Some(0x88f7) => "L2_ETHER_TIMESYNC",
            Some(0x8906) => "L2_ETHER_FCOE",
            Some(0x894f) => "L2_ETHER_NSH",
            _ => by_tags,
        };
        self.name(level, name, Some(by_tags));
        self.fields.push(format!("{level}l2_len={len}"));
    }

    fn network(&mut self, level: &str, frame: &[u8], network: &Network, has_tunnel: bool) {
        let (fixed, names) = match network.version {
            IpVersion::V4 => (Ipv4::LEN, ["L3_IPV4", "L3_IPV4_EXT"]),
            IpVersion::V6 => (Ipv6::LEN, ["L3_IPV6", "L3_IPV6_EXT"]),
        };
        let len = network.transport.map_or(fixed, |transport| transport.offset - network.offset);
        let name = names[usize::from(len > fixed)];
        self.name(level, name, Some(name));
        self.fields.push(format!("{level}l3_len={len}"));
        let header = frame.get(network.offset + len..).unwrap_or_default();
        let (name, len) = match network.protocol {
            _ if network.fragment != Fragment::Whole => ("L4_FRAG", Some(0)),
            protocol::UDP => ("L4_UDP", Some(Udp::LEN)),
            protocol::TCP => ("L4_TCP", header.get(12).map(|offset| usize::from(offset >> 4) * 4)),
            protocol::SCTP => ("L4_SCTP", Some(Sctp::LEN)),
            protocol::ICMP | protocol::ICMPV6 => ("L4_ICMP", None),
            protocol::ESP if level.is_empty() => ("TUNNEL_ESP", None),
            _ if has_tunnel => return,
            _ => ("L4_NONFRAG", None),
        };
        self.name(level, name, len.and(Some(name)));
        self.fields.extend(len.map(|len| format!("{level}l4_len={len}")));
        if let ("", "L4_UDP" | "L4_TCP", Some(&[high, low])) =
            (level, name, header.get(2..4).filter(|_| len.is_some()))
        {
            self.fields.push(format!(
                "Destination {} port={}",
                &name[3..],
                u16::from_be_bytes([high, low])
            ));
        }
    }

    fn tunnel(&mut self, frame: &[u8], tunnel: &Encapsulation) {
        let (name, is_known_to_software) = match tunnel.kind {
            TunnelKind::IpInIp => (Some("TUNNEL_IP"), true),
            TunnelKind::Gre if tunnel.label.is_some() => (Some("TUNNEL_MPLS_IN_GRE"), false),
            TunnelKind::Gre if tunnel.is_bridged => (Some("TUNNEL_NVGRE"), true),
            TunnelKind::Gre => (Some("TUNNEL_GRE"), true),
            TunnelKind::Vxlan => (Some("TUNNEL_VXLAN"), false),
            TunnelKind::VxlanGpe => (Some("TUNNEL_VXLAN_GPE"), false),
            TunnelKind::Geneve => (Some("TUNNEL_GENEVE"), false),
            TunnelKind::GtpU => (Some("TUNNEL_GTPU"), false),
            TunnelKind::Mpls if self.hardware.len() > 1 => (Some("TUNNEL_MPLS_IN_UDP"), false),
            _ => (None, false),
        };
        self.is_past_software = !is_known_to_software;
        name.into_iter().for_each(|name| self.name("", name, Some(name)));
        self.fields.push(format!("tunnel_len={}", tunnel.payload - tunnel.offset));
        self.fields.extend(tunnel.id.map(|id| format!("tunnel_id={id}")));
        let Some(inner) = tunnel.inner else { return };
        if tunnel.is_bridged {
            self.link("inner_", inner.link_len - tunnel.payload, None);
        }
        inner
            .network
            .into_iter()
            .for_each(|network| self.network("inner_", frame, &network, false));
    }
}
