//! The routes and their next hops, and the file that they come from.

use std::collections::HashMap;
use std::error::Error;

use pollmode::App;
use pollmode::ip::{Host, NextHop};
use pollmode::limits::MAX_NEXT_HOP;
use pollmode::lookup::{IpNet, RouteTable};

const SYNTAX: &str = "expected `port DEVICE IP/LEN...`, `route IP/LEN IP` or `neighbour IP MAC`";
/// The place of what is never passed on. It is beyond every hop.
const LOCAL: u32 = MAX_NEXT_HOP;

pub struct Routes {
    /// It gives places in `hops`.
    pub table: RouteTable,
    pub hops: Vec<NextHop>,
    pub host: Host,
}

impl Routes {
    /// Adds the file's ports to `app`.
    pub fn read(file: &str, app: &mut App) -> Result<Self, Box<dyn Error>> {
        let mut routes = Self { table: RouteTable::new()?, hops: Vec::new(), host: Host::new(app) };
        let mut lines: Vec<_> = (1..).zip(file.trim_start_matches('\u{feff}').lines()).collect();
        // Gateways and neighbours are on the networks of ports.
        lines.sort_by_key(|(_, line)| !line.trim_start().starts_with("port"));
        let mut places = HashMap::new();
        for (number, line) in lines {
            routes
                .add(line, app, &mut places)
                .map_err(|error| format!("line {number}, {line}: {error}"))?;
        }
        // No router passes these on, whatever its default route (RFC 4291).
        for prefix in ["fe80::/10", "fe80::/64"] {
            routes.table.insert(prefix.parse()?, LOCAL)?;
        }
        Ok(routes)
    }

    fn add(
        &mut self,
        line: &str,
        app: &mut App,
        places: &mut HashMap<NextHop, u32>,
    ) -> Result<(), Box<dyn Error>> {
        let Self { table, hops, host } = self;
        let mut place_of = |hop| {
            *places.entry(hop).or_insert_with(|| {
                hops.push(hop);
                hops.len() as u32 - 1
            })
        };
        match *line.split_whitespace().collect::<Vec<_>>() {
            ["port", device, ref addresses @ ..] if !addresses.is_empty() => {
                let port = app.port(device)?;
                for address in addresses {
                    let own: IpNet = address.parse()?;
                    host.add_address(port, own);
                    table.insert(own.trunc(), place_of(NextHop::on_link(port)))?;
                    table.insert(own.addr().into(), LOCAL)?;
                }
            }
            ["route", prefix, gateway] => {
                table.insert(
                    prefix.parse::<IpNet>()?.trunc(),
                    place_of(host.next_hop(gateway.parse()?)?),
                )?;
            }
            ["neighbour", address, mac] => {
                _ = host.add_neighbour(address.parse()?, mac.parse()?)?;
            }
            [] => {}
            _ => return Err(SYNTAX.into()),
        }
        Ok(())
    }
}
