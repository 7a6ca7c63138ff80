//! From a rule's rewrites to mlx5's actions, or the reason why it cannot make them as software does.

use std::net::IpAddr;
use std::sync::Arc;

use pollmode_verbs::{Context, FlowRewrite, HeaderField, Match, TunnelMatch};

use super::patterns;
use crate::flow::{Rewrite, Rule};
use crate::header::{IpVersion, ether_type, protocol};
use crate::{Error, Result};

/// What the card does to the frames of one pattern.
#[derive(Clone, Default)]
pub(super) struct Rewrites {
    pub(super) decapsulates: bool,
    fields: Vec<(HeaderField, Vec<u8>)>,
}

impl Rewrites {
    /// The card cannot skip a frame that lacks a header, so `pattern` must have each one that is changed.
    pub(super) fn of(rule: &Rule, mut pattern: Match) -> Result<Self> {
        let mut all = Self::default();
        for (nth, rewrite) in rule.rewrites().enumerate() {
            match patterns::inner(&pattern) {
                Some(inner) if nth == 0 && takes_off_tunnel(rewrite, &pattern) => {
                    (pattern, all.decapsulates) = (inner, true);
                }
                _ => {
                    let set = field(rewrite, &pattern).ok_or_else(|| {
                        Error::config(format!(
                            "the device cannot `{}` in all that the pattern matches",
                            rewrite.name()
                        ))
                    })?;
                    all.fields.retain(|(earlier, _)| *earlier != set.0);
                    all.fields.push(set);
                }
            }
        }
        Ok(all)
    }

    /// Whether they change what is hashed.
    pub(super) fn change_flow(&self) -> bool {
        use HeaderField::{DestinationMac, Dscp, HopLimit, SourceMac, Ttl};
        self.fields
            .iter()
            .any(|(field, _)| !matches!(field, SourceMac | DestinationMac | Dscp | Ttl | HopLimit))
    }

    pub(super) fn make(&self, context: &Arc<Context>) -> Result<Arc<[FlowRewrite]>> {
        let decapsulation = self.decapsulates.then(|| FlowRewrite::decapsulate(context));
        let fields =
            (!self.fields.is_empty()).then(|| FlowRewrite::set_fields(context, &self.fields));
        Ok(decapsulation.into_iter().chain(fields).collect::<Result<_, _>>()?)
    }
}

fn takes_off_tunnel(rewrite: &Rewrite, pattern: &Match) -> bool {
    matches!(
        (rewrite, pattern.tunnel),
        (Rewrite::VxlanDecap, Some((TunnelMatch::Vxlan { .. }, _)))
            | (
                Rewrite::NvgreDecap,
                Some((TunnelMatch::Gre { protocol: (ether_type::BRIDGED, u16::MAX), .. }, _))
            )
    )
}

/// Linux lets the card change IP's addresses and DSCP only before TCP or UDP (`modify_header_match_supported`), and
/// `dec_ttl` would wrap at 0.
fn field(rewrite: &Rewrite, pattern: &Match) -> Option<(HeaderField, Vec<u8>)> {
    use HeaderField as Field;
    let version = pattern.network.map(|ip| if ip.is_ipv6 { IpVersion::V6 } else { IpVersion::V4 });
    let before_ports = version.filter(|_| pattern.transport.is_some());
    // Only a pattern with a port leaves out fragments. The later ones have no ports, and the card may not mend the
    // checksum in the first.
    let ports = pattern.transport.filter(|ports| ports.source.0 | ports.destination.0 != 0);
    let address = |ip, [four, six]: [Field; 2]| match (ip, ports.and(version)?) {
        (IpAddr::V4(ip), IpVersion::V4) => Some((four, ip.octets().to_vec())),
        (IpAddr::V6(ip), IpVersion::V6) => Some((six, ip.octets().to_vec())),
        _ => None,
    };
    let port = |port: u16, only: Option<u8>, [tcp, udp]: [Field; 2]| {
        let (field, carried) =
            if ports?.is_tcp { (tcp, protocol::TCP) } else { (udp, protocol::UDP) };
        only.is_none_or(|only| only == carried).then(|| (field, port.to_be_bytes().to_vec()))
    };
    match *rewrite {
        Rewrite::SourceMac(mac) => Some((Field::SourceMac, mac.0.to_vec())),
        Rewrite::DestinationMac(mac) => Some((Field::DestinationMac, mac.0.to_vec())),
        Rewrite::SourceIp(ip) => address(ip, [Field::SourceIpv4, Field::SourceIpv6]),
        Rewrite::DestinationIp(ip) => address(ip, [Field::DestinationIpv4, Field::DestinationIpv6]),
        Rewrite::SourcePort(number, only) => {
            port(number, only, [Field::TcpSource, Field::UdpSource])
        }
        Rewrite::DestinationPort(number, only) => {
            port(number, only, [Field::TcpDestination, Field::UdpDestination])
        }
        Rewrite::Ttl(ttl, only) if only.is_none() || only == version => {
            Some((if version? == IpVersion::V4 { Field::Ttl } else { Field::HopLimit }, vec![ttl]))
        }
        Rewrite::Dscp(dscp, only) if before_ports == Some(only) => Some((Field::Dscp, vec![dscp])),
        _ => None,
    }
}
