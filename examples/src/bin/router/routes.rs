//! The routing table, and the file that it comes from.

use std::collections::BTreeMap;
use std::error::Error;
use std::net::Ipv4Addr;

use ipnet::Ipv4Net;
use pollmode::{App, PortId};
use poptrie::Poptrie;

use crate::Neighbours;

pub struct Routes {
    /// By port.
    pub own: Vec<Ipv4Net>,
    table: Poptrie<Ipv4Net, Route>,
}

#[derive(Clone, Copy)]
enum Route {
    Local,
    Connected(PortId),
    Via(Hop),
}

#[derive(Clone, Copy)]
pub struct Hop {
    pub port: PortId,
    pub address: Ipv4Addr,
}

impl Routes {
    #[inline]
    pub fn find(&self, address: Ipv4Addr) -> Result<Hop, &'static str> {
        match *self.table.lookup(address).ok_or("no_route")? {
            Route::Local => Err("local"),
            Route::Connected(port) => Ok(Hop { port, address }),
            Route::Via(hop) => Ok(hop),
        }
    }
}

/// Adds the file's ports to `app`.
pub fn read(file: &str, app: &mut App) -> Result<(Routes, Neighbours), String> {
    let (mut networks, mut table, mut neighbours) =
        (Vec::<Ipv4Net>::new(), BTreeMap::new(), Neighbours::new());
    let mut read_line = |line: &str| -> Result<(), Box<dyn Error>> {
        match *line.split_whitespace().collect::<Vec<_>>() {
            ["port", device, address] => {
                let (port, own): (_, Ipv4Net) = (app.port(device)?, address.parse()?);
                table.insert(own.trunc(), Route::Connected(port));
                table.insert(own.addr().into(), Route::Local);
                networks.push(own);
            }
            ["route", prefix, gateway] => {
                let address = gateway.parse()?;
                let port = networks.iter().position(|own| own.contains(&address));
                let port = port.ok_or("the gateway is on no port's network")?;
                table.insert(prefix.parse::<Ipv4Net>()?.trunc(), Route::Via(Hop { port, address }));
            }
            ["neighbour", address, mac] => drop(neighbours.insert(address.parse()?, mac.parse()?)),
            [] => {}
            _ => {
                return Err(
                    "expected `port DEVICE IP/LEN`, `route IP/LEN IP` or `neighbour IP MAC`".into(),
                );
            }
        }
        Ok(())
    };
    for (number, line) in (1..).zip(file.lines()) {
        read_line(line).map_err(|error| format!("line {number}: {error}"))?;
    }
    Ok((Routes { own: networks, table: table.into_iter().collect() }, neighbours))
}
