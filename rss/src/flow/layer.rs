//! The headers that a pattern can name, and their order.

/// A header that a frame may have. After a tunnel, it can be an [inner](super::Condition::inner) one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Layer {
    /// Ethernet, which every frame has.
    Eth,
    /// The outermost VLAN tag. A pattern without it matches tagged frames too.
    Vlan,
    /// A second tag.
    InnerVlan,
    /// IPv4, behind any number of tags.
    Ipv4,
    /// IPv6, likewise.
    Ipv6,
    /// UDP over either IP. Fragments match, unless the pattern looks at a field: then only the first does, and
    /// only to be dropped.
    Udp,
    /// TCP, likewise.
    Tcp,
    /// SCTP, likewise.
    Sctp,
    /// ESP, likewise.
    Esp,
    /// ICMP over IPv4, likewise.
    Icmp,
    /// ICMP over IPv6, likewise.
    Icmp6,
    /// ARP for IPv4 over Ethernet.
    Arp,
    /// IP straight after IP. Like every tunnel, it is only ever an outer layer.
    IpInIp,
    /// GRE.
    Gre,
    /// GRE that has a key.
    GreKey,
    /// GRE that has a key, and carries Ethernet.
    Nvgre,
    /// VXLAN.
    Vxlan,
    /// VXLAN-GPE.
    VxlanGpe,
    /// Geneve.
    Geneve,
    /// GTP-U.
    Gtpu,
    /// A session of PPP over Ethernet.
    Pppoe,
    /// The top one of a stack of MPLS labels, after Ethernet or in a tunnel.
    Mpls,
}

use Layer::{
    Arp, Esp, Eth, Geneve, Gre, GreKey, Gtpu, Icmp, Icmp6, InnerVlan, IpInIp, Ipv4, Ipv6, Mpls,
    Nvgre, Pppoe, Sctp, Tcp, Udp, Vlan, Vxlan, VxlanGpe,
};

/// In the order of their headers.
const ALL: [Layer; 21] = [
    Eth, Vlan, InnerVlan, Arp, Pppoe, Ipv4, Ipv6, Udp, Tcp, Sctp, Icmp, Icmp6, Esp, Gre, GreKey,
    Nvgre, Vxlan, VxlanGpe, Geneve, Gtpu, Mpls,
];

impl Layer {
    /// Its name in a rule's text.
    pub fn name(self) -> &'static str {
        match self {
            Eth => "eth",
            Vlan | InnerVlan => "vlan",
            Ipv4 => "ipv4",
            Ipv6 => "ipv6",
            Udp => "udp",
            Tcp => "tcp",
            Sctp => "sctp",
            Esp => "esp",
            Icmp => "icmp",
            Icmp6 => "icmp6",
            Arp => "arp_eth_ipv4",
            IpInIp => "ipip",
            Gre => "gre",
            GreKey => "gre_key",
            Nvgre => "nvgre",
            Vxlan => "vxlan",
            VxlanGpe => "vxlan-gpe",
            Geneve => "geneve",
            Gtpu => "gtpu",
            Pppoe => "pppoes",
            Mpls => "mpls",
        }
    }

    pub(super) fn is_tunnel(self) -> bool {
        self >= IpInIp
    }

    /// Whether it is carried by IP.
    pub(super) fn is_transport(self) -> bool {
        (Udp..=Icmp6).contains(&self)
    }

    /// The layers that may come next in a pattern, each with whether it is inner. Any between them may be left out.
    pub(super) fn after(last: Option<(Self, bool)>) -> Vec<(Self, bool)> {
        let (last, is_inner) =
            (last.map(|(layer, _)| layer), last.is_some_and(|(_, is_inner)| is_inner));
        let follows = |next: Self| match (last, next) {
            (_, InnerVlan) => last == Some(Vlan),
            (_, GreKey) => last == Some(Gre),
            (None, _) => true,
            (Some(Eth), _) => next != Eth,
            (Some(Vlan | InnerVlan), _) => next > InnerVlan,
            (Some(Ipv4 | Ipv6), _) => next.is_transport() || (next.is_tunnel() && next != Pppoe),
            (Some(Udp), _) => next >= Vxlan && next != Pppoe,
            (Some(Gre | GreKey | VxlanGpe | Geneve | Pppoe), _) => next == Mpls,
            _ => false,
        };
        let begins_inner = |next: Self| match last {
            Some(Ipv4 | Ipv6) => matches!(next, Ipv4 | Ipv6),
            Some(last) => last.is_tunnel() && !next.is_tunnel() && next != InnerVlan,
            None => false,
        };
        let same = ALL.into_iter().filter(|&next| follows(next) && !(is_inner && next.is_tunnel()));
        let inner = ALL.into_iter().filter(|&next| !is_inner && begins_inner(next));
        same.map(|next| (next, is_inner)).chain(inner.map(|next| (next, true))).collect()
    }
}
