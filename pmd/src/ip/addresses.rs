//! A host's own addresses.

use std::net::IpAddr;

use crate::base::error::refuse;
use crate::lookup::IpNet;
use crate::{PortId, Result};

#[derive(Clone, Debug, Default)]
pub(super) struct Addresses(pub(super) Vec<(PortId, IpNet)>);

fn is_link_local(address: IpAddr) -> bool {
    matches!(address, IpAddr::V6(address) if address.is_unicast_link_local())
}

impl Addresses {
    pub(super) fn of(&self, port: PortId) -> impl Iterator<Item = IpNet> {
        self.0.iter().filter(move |(on, _)| *on == port).map(|&(_, own)| own)
    }

    pub(super) fn contains(&self, address: IpAddr) -> bool {
        self.0.iter().any(|(_, own)| own.addr() == address)
    }

    /// Whether it stands for all hosts of one of the networks. The smallest have no such address (RFC 3021).
    pub(super) fn is_broadcast(&self, address: IpAddr) -> bool {
        self.0.iter().any(|(_, own)| {
            address.is_ipv4() && own.prefix_len() < 31 && own.broadcast() == address
        })
    }

    pub(super) fn is_on_link(&self, port: PortId, address: IpAddr) -> bool {
        is_link_local(address) || self.of(port).any(|own| own.contains(&address))
    }

    /// The port with the narrowest network that holds `address`.
    pub(super) fn port_of(&self, address: IpAddr) -> Result<PortId> {
        let networks = || self.0.iter().filter(|(_, own)| own.contains(&address));
        let Some(&(port, best)) = networks().max_by_key(|(_, own)| own.prefix_len()) else {
            return refuse(
                format!("{address} is on no port's network"),
                "give a port an address there",
            );
        };
        if networks().any(|(other, own)| *other != port && own.prefix_len() == best.prefix_len()) {
            return refuse(
                format!("{address} is on the networks of two ports"),
                "give only one port that network",
            );
        }
        Ok(port)
    }

    /// The address from which to talk to `peer` on `port`: best one of its network, then of its scope, then of that port.
    pub(super) fn source_for(&self, port: PortId, peer: IpAddr) -> Option<IpAddr> {
        let usable = self.0.iter().filter(|(on, own)| {
            own.addr().is_ipv4() == peer.is_ipv4() && (*on == port || !is_link_local(own.addr()))
        });
        let rank = |(on, own): &&(PortId, IpNet)| {
            (
                !(*on == port && own.contains(&peer)),
                is_link_local(own.addr()) != is_link_local(peer),
                *on != port,
            )
        };
        usable.min_by_key(rank).map(|(_, own)| own.addr())
    }
}
