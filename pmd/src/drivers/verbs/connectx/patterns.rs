//! From a rule's pattern to what the card can match, or the reason why it cannot.

use std::net::{Ipv4Addr, Ipv6Addr};

use pollmode_verbs::{Match, NetworkMatch, TransportMatch};

use crate::flow::{Field, Layer, Masked, Rule};
use crate::header::{MacAddr, ether_type, protocol};
use crate::{Error, Result};

/// A range takes a flow for each prefix.
const MAX_ALTERNATIVES: usize = 32;

/// Patterns that no frame matches two of, and that together match just what `rule` does. There is one
/// exception: the card looks for an ether type behind any tags, and so finds it in more frames.
pub(super) fn of(rule: &Rule, is_mlx4: bool) -> Result<Vec<Match>> {
    let alternatives = rule.alternatives()?;
    need(alternatives.len() <= MAX_ALTERNATIVES, "so ragged a range")?;
    need(!alternatives.iter().any(Masked::is_deep), "a tunnel, or so rare a field")?;
    let mut patterns = Vec::new();
    for masked in &alternatives {
        let (link, transport) = (link(masked)?, transport(masked)?);
        let others = [(Layer::Sctp, protocol::SCTP), (Layer::Esp, protocol::ESP)];
        let carried = others.into_iter().find(|&(layer, _)| masked.needs(layer));
        let versions: &[bool] = match (masked.needs(Layer::Ipv4), masked.needs(Layer::Ipv6)) {
            (true, _) => &[false],
            (_, true) => &[true],
            _ if transport.is_some() || carried.is_some() => &[false, true],
            _ => &[],
        };
        patterns.extend(versions.is_empty().then_some(link));
        for &is_ipv6 in versions {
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
            patterns.push(Match { network: Some(network), transport, ..link });
        }
    }
    if is_mlx4 {
        patterns.iter().try_for_each(check_mlx4)?;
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
    Ok(NetworkMatch { is_ipv6, source, destination, protocol: masked.get(protocol) })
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
    if let Some(NetworkMatch { is_ipv6, source, destination, protocol }) = pattern.network {
        need(!is_ipv6 && protocol.1 == 0, "IPv6, or a protocol other than TCP and UDP")?;
        need(
            [source.1, destination.1].iter().all(|mask| [0, u32::MAX.into()].contains(mask)),
            "part of an address",
        )?;
    }
    let ports = pattern.transport.iter().flat_map(|ports| [ports.source.1, ports.destination.1]);
    need(ports.into_iter().all(|mask| mask == 0 || mask == u16::MAX), "part of a port")
}
