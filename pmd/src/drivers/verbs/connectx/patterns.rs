//! From a rule's pattern to what the card can match, or the reason why it cannot.

use std::net::{Ipv4Addr, Ipv6Addr};

use pollmode_verbs::{InnerMatch, Match, NetworkMatch, TransportMatch, TunnelMatch};

use crate::flow::{Field, Layer, Masked, Rule};
use crate::header::{MacAddr, ether_type, protocol, tunnel_port};
use crate::{Error, Result};

/// A range takes a flow for each prefix.
const MAX_ALTERNATIVES: usize = 32;

/// Patterns that no frame matches two of, and that together match just what `rule` does. There is one
/// exception: the card looks for an ether type behind any tags, and so finds it in more frames.
pub(super) fn of(rule: &Rule, is_mlx4: bool) -> Result<Vec<Match>> {
    let alternatives = rule.alternatives()?;
    need(alternatives.len() <= MAX_ALTERNATIVES, "so ragged a range")?;
    let mut patterns = Vec::new();
    for masked in &alternatives {
        if masked.is_deep() {
            need(!is_mlx4, "a tunnel, or so rare a field")?;
            patterns.extend(tunneled(masked)?);
        } else {
            patterns.extend(headers(masked)?);
        }
    }
    if is_mlx4 {
        patterns.iter().try_for_each(check_mlx4)?;
    }
    Ok(patterns)
}

/// The patterns for one packet's headers: one for each version of IP that it may have.
fn headers(masked: &Masked) -> Result<Vec<Match>> {
    let (link, transport) = (link(masked)?, transport(masked)?);
    let others =
        [(Layer::Sctp, protocol::SCTP), (Layer::Esp, protocol::ESP), (Layer::Gre, protocol::GRE)];
    let carried = others.into_iter().find(|&(layer, _)| masked.needs(layer));
    let versions: &[bool] = match (masked.needs(Layer::Ipv4), masked.needs(Layer::Ipv6)) {
        (true, _) => &[false],
        (_, true) => &[true],
        _ if transport.is_some() || carried.is_some() => &[false, true],
        _ => return Ok(vec![link]),
    };
    let over = |&is_ipv6: &bool| {
        let mut network = network(masked, is_ipv6)?;
        if transport.is_some() {
            network.protocol = (0, 0);
        } else if let Some((_, protocol)) = carried {
            network.protocol = (protocol, u8::MAX);
        }
        let implied = if is_ipv6 { ether_type::IPV6 } else { ether_type::IPV4 };
        need(
            [(0, 0), (implied, u16::MAX)].contains(&link.ether_type),
            "an ether type that is not its IP's",
        )?;
        Ok(Match { network: Some(network), transport, ..link })
    };
    versions.iter().map(over).collect()
}

/// The card reads 0 from a header that is not there, so a pattern must ask for something that only a tunnel has.
fn tunneled(masked: &Masked) -> Result<Vec<Match>> {
    let is_vxlan = masked.needs(Layer::Vxlan);
    let Some(tunnel) = masked.tunnel().filter(|_| is_vxlan || masked.needs(Layer::Gre)) else {
        return need(false, "a tunnel other than VXLAN and GRE, or so rare a field")
            .map(|()| Vec::new());
    };
    let (id, protocol) = (tunnel.id.unwrap_or_default(), tunnel.protocol);
    need(is_vxlan || tunnel.id.is_none() || id.0 != 0, "a key of 0, or of any value")?;
    need(
        is_vxlan || !tunnel.is_bridged || protocol == (ether_type::BRIDGED, u16::MAX),
        "Ethernet in GRE, unless `protocol` says so",
    )?;
    let header = if is_vxlan {
        TunnelMatch::Vxlan { vni: id }
    } else {
        TunnelMatch::Gre { protocol, key: id }
    };
    let (mut patterns, inners) = (Vec::new(), headers(&tunnel.inner)?);
    for mut outer in headers(masked)? {
        if let Some(TransportMatch { destination: port, .. }) = &mut outer.transport {
            need(tunnel_port::VXLAN & port.1 == port.0, "VXLAN on another port")?;
            *port = (tunnel_port::VXLAN, u16::MAX);
        }
        for &Match { destination, source, tag, ether_type, network, transport, .. } in &inners {
            need(tag.1 | ether_type.1 == 0, "a tag or an ether type inside a tunnel")?;
            need(
                id.0 != 0 || network.is_some(),
                "a tunnel without its identifier or an inner IP header",
            )?;
            let inner = InnerMatch { destination, source, network, transport };
            patterns.push(Match { tunnel: Some((header, inner)), ..outer });
        }
    }
    Ok(patterns)
}

/// mlx5 keeps such flows in a table that comes after all others, and in which they have one priority.
pub(super) fn is_multicast_only(pattern: &Match) -> bool {
    pattern.destination.0.is_multicast() && pattern.destination.1.is_multicast()
}

pub(super) fn need(is_met: bool, otherwise: &str) -> Result<()> {
    if is_met { Ok(()) } else { Err(Error::config(format!("the device cannot match {otherwise}"))) }
}

fn link(masked: &Masked) -> Result<Match> {
    let (tag, ether_type) = (masked.get(Field::VLAN_TCI), masked.get(Field::ETH_TYPE));
    need(!masked.needs(Layer::InnerVlan), "a second tag")?;
    need(masked.get(Field::VLAN_INNER_TYPE).1 == 0, "the type behind a tag")?;
    need(!masked.needs(Layer::Vlan) || tag.1 != 0, "a tag of any value")?;
    let is_plain = ether_type.1 == u16::MAX && !ether_type::is_vlan(ether_type.0);
    need(ether_type.1 == 0 || is_plain, "the type of a tag, or part of a type")?;
    let (destination, source) = (masked.get(Field::ETH_DST), masked.get(Field::ETH_SRC));
    Ok(Match { destination, source, tag, ether_type, ..Match::default() })
}

fn network(masked: &Masked, is_ipv6: bool) -> Result<NetworkMatch> {
    need(
        masked.get(Field::IPV4_TOS).1 | masked.get(Field::IPV4_TTL).1 == 0,
        "the type of service or the time to live",
    )?;
    let six = |field| <[Ipv6Addr; 2]>::from(masked.get(field)).map(Ipv6Addr::to_bits).into();
    let four =
        |field| <[Ipv4Addr; 2]>::from(masked.get(field)).map(|ip| u128::from(ip.to_bits())).into();
    let (source, destination, protocol) = if is_ipv6 {
        (six(Field::IPV6_SRC), six(Field::IPV6_DST), Field::IPV6_PROTO)
    } else {
        (four(Field::IPV4_SRC), four(Field::IPV4_DST), Field::IPV4_PROTO)
    };
    Ok(NetworkMatch { is_ipv6, source, destination, protocol: masked.get(protocol), ecn: (0, 0) })
}

fn transport(masked: &Masked) -> Result<Option<TransportMatch>> {
    let is_tcp = masked.needs(Layer::Tcp);
    let ports =
        if is_tcp { [Field::TCP_SRC, Field::TCP_DST] } else { [Field::UDP_SRC, Field::UDP_DST] };
    let [source, destination] = ports.map(|port| masked.get(port));
    need(!masked.needs_ports() || source.0 | destination.0 != 0, "port 0 and no fragment")?;
    Ok((is_tcp || masked.needs(Layer::Udp)).then_some(TransportMatch {
        is_tcp,
        source,
        destination,
    }))
}

fn check_mlx4(pattern: &Match) -> Result<()> {
    need(pattern.destination.1 == MacAddr::BROADCAST, "without a whole Ethernet destination")?;
    need(
        pattern.source.1 == MacAddr::default() && pattern.ether_type.1 == 0,
        "the Ethernet source or type",
    )?;
    need([0, 0x0fff].contains(&pattern.tag.1), "more or less of a tag than its id")?;
    if let Some(NetworkMatch { is_ipv6, source, destination, protocol, .. }) = pattern.network {
        need(!is_ipv6 && protocol.1 == 0, "IPv6, or a protocol other than TCP and UDP")?;
        need(
            [source.1, destination.1].iter().all(|mask| [0, u32::MAX.into()].contains(mask)),
            "part of an address",
        )?;
    }
    let ports = pattern.transport.iter().flat_map(|ports| [ports.source.1, ports.destination.1]);
    need(ports.into_iter().all(|mask| mask == 0 || mask == u16::MAX), "part of a port")
}

/// The packet inside a tunnel, as a pattern of its own.
pub(super) fn inner(pattern: &Match) -> Option<Match> {
    let (_, InnerMatch { destination, source, network, transport }) = pattern.tunnel?;
    Some(Match { destination, source, network, transport, ..Match::default() })
}
