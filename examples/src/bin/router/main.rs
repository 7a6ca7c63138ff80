//! A router for IPv4 and IPv6, with ARP, neighbour discovery and ICMP.
//!
//! ```text
//! router FILE [WORKERS]
//! ```
//!
//! ```text
//! port net_af_packet0,iface=eth1 192.0.2.1/24
//! port net_af_packet1,iface=eth2 198.51.100.1/24 2001:db8::1/64
//! route 203.0.113.0/24 198.51.100.2
//! neighbour 198.51.100.2 02:00:00:00:00:02
//! ```
#![forbid(unsafe_code)]

mod routes;
#[cfg(test)]
mod tests;

use std::error::Error;
use std::net::Ipv6Addr;

use pollmode::header::{IcmpError, ParsedPacket};
use pollmode::ip::{self, NextHop, Reassembler, Refusal};
use pollmode::{App, Burst, Worker};
use routes::Routes;

/// Takes a packet's hop, if it may go on to `hop`.
#[inline]
fn forward(packet: &mut ParsedPacket, hop: NextHop, worker: &Worker) -> Result<(), Refusal> {
    let mut headers = packet.headers().or(Err("malformed"))?;
    if headers.ipv6().is_some_and(|ip| Ipv6Addr::from(ip.source).is_unicast_link_local()) {
        return Err("bad_source".into());
    }
    Ok(headers.take_hop_within(worker.mtu(hop.port()))?)
}

fn app(file: &str, workers: usize) -> Result<App, Box<dyn Error>> {
    let mut app = App::new();
    let Routes { mut table, hops, mut host } = Routes::read(file, &mut app)?;
    host.report_unreachable();
    let fragments = Reassembler::new(&mut app);
    app.stage_with(
        move |_| (host.clone(), fragments.clone(), Burst::new(512)),
        move |(host, fragments, local), burst, worker| {
            host.receive(burst, worker);
            let places = table.lookup(burst.parse().keys());
            for (mut packet, place) in burst.parse().drain().zip(places) {
                match place.map(|place| hops.get(place as usize)) {
                    None => host.refuse(packet.into_mbuf(), IcmpError::NoRoute, worker),
                    Some(None) => local.push(packet.into_mbuf()).expect("no burst is longer"),
                    Some(Some(&hop)) => match forward(&mut packet, hop, worker) {
                        Ok(()) => host.send(hop, packet.into_mbuf(), worker),
                        Err(refusal) => host.refuse(packet.into_mbuf(), refusal, worker),
                    },
                }
            }
            if !local.is_empty() {
                fragments.reassemble(local, worker);
                local.drain().for_each(|packet| host.answer(packet, worker));
            }
        },
    )
    .workers(workers)
    .every(ip::TICK, |(host, fragments, _), worker| {
        host.tick(worker);
        fragments.tick(worker);
    });
    Ok(app)
}

fn main() -> Result<(), Box<dyn Error>> {
    let mut arguments = std::env::args().skip(1);
    let file = std::fs::read_to_string(arguments.next().ok_or("usage: router FILE [WORKERS]")?)?;
    let mut app = app(&file, arguments.next().map_or(Ok(1), |workers| workers.parse())?)?;
    app.serve_control("router");
    Ok(app.start()?.wait()?)
}
