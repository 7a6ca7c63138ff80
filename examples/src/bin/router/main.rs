//! A router for IPv4 and IPv6. It sends no ICMP, and knows only the IPv6 neighbours that its file lists.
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
//!
//! The fast stage only reads tables. It hands ARP, and packets whose next hop is not known yet, through a ring
//! to the slow stage, which adds a route for each neighbour that it hears of.
#![forbid(unsafe_code)]

mod arp;
mod routes;

use std::error::Error;
use std::net::Ipv6Addr;

use arp::Resolver;
use pollmode::header::{MacAddr, ParsedPacket};
use pollmode::{App, PortId, Table, Worker};
use routes::{Hop, Routes};

fn is_unroutable(source: Ipv6Addr) -> bool {
    source.is_unicast_link_local() || source.is_multicast() || source.is_unspecified()
}

/// Checks a packet and rewrites it for `hop`. Returns its port, or none if it is for the slow stage.
#[inline]
fn forward(
    packet: &mut ParsedPacket,
    hop: Option<&Hop>,
    own: MacAddr,
    worker: &Worker,
) -> Result<Option<PortId>, &'static str> {
    let (is_damaged, mut headers) =
        (packet.has_bad_checksum(), packet.headers().or(Err("malformed"))?);
    match hop {
        _ if headers.vlan().is_some() => Err("tagged"),
        _ if headers.layout().network.is_none() => headers.arp().map(|_| None).ok_or("not_ip"),
        _ if headers.ethernet().destination != own => Err("not_for_us"),
        _ if is_damaged => Err("bad_checksum"),
        _ if headers.ipv6().is_some_and(|ip| is_unroutable(ip.source.into())) => Err("bad_source"),
        None => Err("no_route"),
        Some(Hop::Local) => Err("local"),
        _ if !headers.take_hop() => Err("ttl_expired"),
        Some(&Hop::Neighbour(port, mac)) => {
            headers.ethernet_mut().set_addresses(worker.mac(port), mac);
            Ok(Some(port))
        }
        Some(_) => Ok(None),
    }
}

fn app(file: &str, workers: usize) -> Result<App, Box<dyn Error>> {
    let mut app = App::new();
    let routes = Routes::read(file, &mut app)?;
    let (mut table, mut hops, slow) =
        (routes.table.clone(), Table::new(routes.hops.clone()), app.ring("slow"));

    let resolver = Resolver::new(routes, hops.clone());
    app.stage(move |burst, worker| {
        let (places, hops) = (table.lookup(burst.parse().keys()), &hops.get()[..]);
        let own = worker.mac(worker.input());
        worker.dispatch(burst, |packet, worker| {
            // A neighbour's route comes just before its hop, and the slow stage has both.
            let hop = |place| hops.get(place as usize).unwrap_or(&Hop::Connected(0));
            let port = forward(packet, places[packet.position()].map(hop), own, worker)?;
            Ok(port.unwrap_or_else(|| {
                packet.set_user(worker.input() as u64);
                slow
            }))
        });
    })
    .name("fast")
    .workers(workers);

    let mut resolver = Some(resolver);
    app.stage_with(move |_| resolver.take().expect("there is one worker"), Resolver::handle)
        .name("slow")
        .inputs([slow])
        .every(arp::RETRY, Resolver::retry);
    app.reserve(arp::MOST_WAITING as u32);
    Ok(app)
}

fn main() -> Result<(), Box<dyn Error>> {
    let mut arguments = std::env::args().skip(1);
    let file = std::fs::read_to_string(arguments.next().ok_or("usage: router FILE [WORKERS]")?)?;
    let mut app = app(&file, arguments.next().map_or(Ok(1), |workers| workers.parse())?)?;
    app.serve_control("router");
    Ok(app.start()?.wait()?)
}

#[cfg(test)]
mod tests {
    use pollmode::header::{Frame, Headers};
    use pollmode::testkit::Bench;

    use super::*;

    const FILE: &str = "port net_null0 192.0.2.1/24
        port net_null1 198.51.100.1/24 2001:db8::1/64
        neighbour 2001:db8::9 02:00:00:00:00:06
        route ::/0 2001:db8::9
        route 10.0.0.0/8 192.0.2.9
        route 10.1.0.0/16 198.51.100.9
        neighbour 192.0.2.9 02:00:00:00:00:09";

    fn router() -> (Bench, [MacAddr; 2]) {
        let bench = Bench::new(app(FILE, 2).unwrap()).unwrap();
        let macs = [0, 1].map(|port| bench.port(port).info().mac);
        (bench, macs)
    }

    fn to(host: [u8; 4], router: MacAddr) -> Frame<'static> {
        Frame::udp(([192, 0, 2, 2], 1).into(), (host, 2).into(), b"hello")
            .between(Frame::SOURCE, router)
    }

    #[test]
    fn the_longest_prefix_wins_and_a_packet_waits_for_arp() {
        let (mut bench, [near, far]) = router();
        let (wide, narrow) = (to([10, 2, 0, 1], near), to([10, 1, 0, 1], near));
        bench.feed(0, wide).feed(0, narrow).run();
        assert_eq!(bench.sent(0), [wide.ttl(63).between(near, MacAddr([2, 0, 0, 0, 0, 9]))]);
        let question = Frame::arp_request(far, [198, 51, 100, 1].into(), [198, 51, 100, 9].into());
        assert_eq!(bench.sent(1), [question]);

        let question = Headers::parse(question.to_vec()).unwrap();
        bench.feed(1, Frame::arp_reply(question.arp().unwrap(), Frame::DESTINATION)).run();
        bench.feed(0, narrow).run();
        assert_eq!(bench.sent(1), [narrow.ttl(63).between(far, Frame::DESTINATION); 2]);
        // The second packet took the fast path.
        assert_eq!(bench.snapshot().forwards[1].received, 2);
    }

    #[test]
    fn ipv6_goes_to_listed_neighbours_and_link_local_packets_go_nowhere() {
        let (mut bench, [near, far]) = router();
        let frame = |from: &str, to: &str| {
            let [from, to] = [from, to].map(|host| (host.parse::<Ipv6Addr>().unwrap(), 9).into());
            Frame::udp(from, to, b"hello").between(Frame::SOURCE, near)
        };
        let routed = frame("3fff::1", "3fff::2");
        bench.feed(0, routed).feed(0, routed.ttl(1)).feed(0, frame("3fff::1", "2001:db8::7"));
        bench.feed(0, frame("fe80::1", "3fff::2")).feed(0, frame("3fff::1", "fe80::2")).run();
        assert_eq!(bench.sent(1), [routed.ttl(63).between(far, MacAddr([2, 0, 0, 0, 0, 6]))]);
        for reason in ["ttl_expired", "no_neighbour", "bad_source", "local"] {
            assert_eq!(bench.snapshot().dropped(reason), 1, "{reason}");
        }
    }

    #[test]
    fn a_neighbour_is_on_the_narrowest_network_and_a_link_local_one_is_only_a_gateway() {
        let file = "port net_null0 10.0.0.1/8
            neighbour 10.1.0.9 02:00:00:00:00:09
            route ::/0 fe80::2
            port net_null1 10.1.0.1/16 fe80::1/64
            neighbour fe80::2 02:00:00:00:00:09";
        let mut bench = Bench::new(app(file, 1).unwrap()).unwrap();
        let [near, far] = [0, 1].map(|port| bench.port(port).info().mac);
        let frame = |from: &str, to: &str| {
            let [from, to] = [from, to].map(|host| (host.parse::<Ipv6Addr>().unwrap(), 9).into());
            Frame::udp(from, to, b"hello").between(Frame::SOURCE, near)
        };
        let routed = [to([10, 1, 0, 9], near), frame("3fff::1", "3fff::2")];
        bench.feed(0, routed[0]).feed(0, routed[1]).feed(0, frame("3fff::1", "fe80::2"));
        bench.feed(0, frame("::", "3fff::2")).feed(0, frame("ff02::1", "3fff::2")).run();
        let neighbour = MacAddr([2, 0, 0, 0, 0, 9]);
        assert_eq!(bench.sent(1), routed.map(|frame| frame.ttl(63).between(far, neighbour)));
        assert_eq!(["local", "bad_source"].map(|why| bench.snapshot().dropped(why)), [1, 2]);

        for (line, cause) in [
            ("port net_null2 fe80::3/64", "only one port"),
            ("neighbour 192.0.2.9 02:00:00:00:00:09", "no port's network"),
            ("route 3fff::/20 fe80::7", "fe80::7 needs a `neighbour`"),
        ] {
            let error = app(&format!("{file}\n{line}"), 1).err().unwrap().to_string();
            assert!(error.contains(cause), "{error}");
        }
    }

    #[test]
    fn it_gives_up_on_a_silent_host_and_names_every_drop() {
        let (mut bench, [near, _]) = router();
        let mut damaged = to([10, 2, 0, 1], near).to_vec();
        damaged[24] ^= 1;
        bench
            .feed(0, to([198, 51, 100, 77], near))
            .feed(0, to([10, 2, 0, 1], near).ttl(1))
            .feed(0, damaged);
        bench
            .feed(0, to([10, 2, 0, 1], near).to_vec()[..40].to_vec())
            .feed(0, to([8, 8, 8, 8], near))
            .feed(0, to([192, 0, 2, 1], near))
            .advance(10 * arp::RETRY);
        assert_eq!((bench.sent(0).len(), bench.sent(1).len()), (0, 3));
        for reason in
            ["unreachable", "ttl_expired", "bad_checksum", "no_route", "local", "malformed"]
        {
            assert_eq!(bench.snapshot().dropped(reason), 1, "{reason}");
        }
    }
}
