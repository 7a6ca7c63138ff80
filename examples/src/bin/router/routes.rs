//! The routes and their next hops, and the file that they come from.

use std::collections::HashMap;
use std::error::Error;
use std::net::IpAddr;

use pollmode::header::MacAddr;
use pollmode::lookup::{IpNet, RouteTable};
use pollmode::{App, PortId};

const SYNTAX: &str = "expected `port DEVICE IP/LEN...`, `route IP/LEN IP` or `neighbour IP MAC`";

pub struct Routes {
    /// It gives places in `hops`.
    pub table: RouteTable,
    pub hops: Vec<Hop>,
    pub own: Vec<(PortId, IpNet)>,
    /// The place of each gateway and neighbour.
    pub places: HashMap<IpAddr, usize>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Hop {
    Local,
    /// The destination is on this port's network, and its Ethernet address is not known yet.
    Connected(PortId),
    /// Likewise a gateway.
    Via(PortId, IpAddr),
    Neighbour(PortId, MacAddr),
}

impl Routes {
    /// Adds the file's ports to `app`.
    pub fn read(file: &str, app: &mut App) -> Result<Self, Box<dyn Error>> {
        let (table, hops) = (RouteTable::new()?, vec![Hop::Local]);
        let mut routes = Self { table, hops, own: Vec::new(), places: HashMap::new() };
        let mut lines: Vec<_> = (1..).zip(file.trim_start_matches('\u{feff}').lines()).collect();
        // Ports come first, and neighbours last.
        lines.sort_by_key(|(_, line)| {
            ["route", "neighbour"].iter().position(|word| line.trim_start().starts_with(word))
        });
        for (number, line) in lines {
            routes.add(line, app).map_err(|error| format!("line {number}, {line}: {error}"))?;
        }
        if let Some(Hop::Via(_, gateway)) =
            routes.hops.iter().find(|hop| matches!(hop, Hop::Via(_, IpAddr::V6(_))))
        {
            return Err(format!("the gateway {gateway} needs a `neighbour` line").into());
        }
        // No router passes these on, whatever its default route (RFC 4291).
        routes.table.insert("fe80::/10".parse()?, 0)?;
        routes.table.insert("ff00::/8".parse()?, 0)?;
        Ok(routes)
    }

    fn add(&mut self, line: &str, app: &mut App) -> Result<(), Box<dyn Error>> {
        match *line.split_whitespace().collect::<Vec<_>>() {
            ["port", device, ref addresses @ ..] if !addresses.is_empty() => {
                let port = app.port(device)?;
                self.hops.push(Hop::Connected(port));
                for address in addresses {
                    let own: IpNet = address.parse()?;
                    if !matches!(own, IpNet::V6(own) if own.addr().is_unicast_link_local()) {
                        self.table.insert(own.trunc(), self.hops.len() as u32 - 1)?;
                    } else if self.port_of(own.addr()).is_some_and(|other| other != port) {
                        return Err("only one port can have a link-local network".into());
                    }
                    self.table.insert(own.addr().into(), 0)?;
                    self.own.push((port, own));
                }
            }
            ["route", prefix, gateway] => {
                let (_, place) =
                    self.place_of(gateway.parse()?).ok_or("the gateway is on no port's network")?;
                self.table.insert(prefix.parse::<IpNet>()?.trunc(), place as u32)?;
            }
            ["neighbour", address, mac] => {
                self.learn(address.parse()?, mac.parse()?).ok_or("it is on no port's network")?;
            }
            [] => {}
            _ => return Err(SYNTAX.into()),
        }
        Ok(())
    }

    pub fn find(&self, address: IpAddr) -> Option<Hop> {
        self.table.find(address).map(|place| self.hops[place as usize])
    }

    /// Returns whether `hops` has changed.
    pub fn learn(&mut self, address: IpAddr, mac: MacAddr) -> Option<bool> {
        let (port, place) = self.place_of(address)?;
        if self.find(address) == Some(Hop::Connected(port)) {
            self.table.insert(address.into(), place as u32).ok()?;
        }
        let hop = Hop::Neighbour(port, mac);
        Some(std::mem::replace(&mut self.hops[place], hop) != hop)
    }

    /// The port with the narrowest network that holds `address`.
    pub fn port_of(&self, address: IpAddr) -> Option<PortId> {
        let networks = self.own.iter().filter(|(_, own)| own.contains(&address));
        networks.max_by_key(|(_, own)| own.prefix_len()).map(|&(port, _)| port)
    }

    fn place_of(&mut self, address: IpAddr) -> Option<(PortId, usize)> {
        let port = self.port_of(address)?;
        let place = self.places.entry(address).or_insert_with(|| {
            self.hops.push(Hop::Via(port, address));
            self.hops.len() - 1
        });
        Some((port, *place))
    }
}
