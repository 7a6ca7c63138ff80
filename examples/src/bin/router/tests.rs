//! The router on the bench.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use pollmode::header::{Frame, Headers, MacAddr, NeighbourMessage};
use pollmode::testkit::Bench;

use super::*;

const FILE: &str = "port net_null0 192.0.2.1/24 3fff::1/64
    port net_null1 198.51.100.1/24 2001:db8::1/64
    neighbour 2001:db8::9 02:00:00:00:00:09
    route ::/0 2001:db8::9
    route 10.0.0.0/8 192.0.2.9
    route 10.1.0.0/16 198.51.100.9
    neighbour 192.0.2.9 02:00:00:00:00:09";
const NEIGHBOUR: MacAddr = MacAddr([2, 0, 0, 0, 0, 9]);

fn router(file: &str) -> (Bench, [MacAddr; 2]) {
    let bench = Bench::new(app(file, 2).unwrap()).unwrap();
    let macs = [0, 1].map(|port| bench.port(port).info().mac);
    (bench, macs)
}

fn ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}

fn udp(from: &str, to: &str, router: MacAddr) -> Frame<'static> {
    Frame::udp(SocketAddr::new(ip(from), 1), SocketAddr::new(ip(to), 2), b"hello")
        .between(Frame::SOURCE, router)
}

#[test]
fn the_longest_prefix_wins_and_a_packet_waits_for_its_neighbour() {
    let (mut bench, [near, far]) = router(FILE);
    let (wide, routed) = (udp("192.0.2.2", "10.2.0.1", near), udp("3fff::2", "3fff:1::2", near));
    bench.feed(0, wide).feed(0, routed).run();
    assert_eq!(bench.sent(0), [wide.ttl(63).between(near, NEIGHBOUR)]);
    assert_eq!(bench.sent(1), [routed.ttl(63).between(far, NEIGHBOUR)]);

    for (from, to, own, asked) in [
        ("192.0.2.2", "10.1.0.1", "198.51.100.1", "198.51.100.9"),
        ("3fff::2", "2001:db8::7", "2001:db8::1", "2001:db8::7"),
    ] {
        let packet = udp(from, to, near);
        let question = bench.feed(0, packet).run().sent(1);
        assert_eq!(question, [Frame::neighbour_request((far, ip(own)), ip(asked), None).unwrap()]);
        let answer = NeighbourMessage::parse(&question[0])
            .unwrap()
            .reply(Frame::DESTINATION, false)
            .unwrap();
        bench.feed(1, answer).run().feed(0, packet).run();
        assert_eq!(bench.sent(1), [packet.ttl(63).between(far, Frame::DESTINATION); 2]);
    }
}

#[test]
fn a_neighbour_is_on_the_narrowest_network_and_a_link_local_one_is_only_a_gateway() {
    let file = "port net_null0 10.0.0.1/8
        neighbour 10.1.0.9 02:00:00:00:00:09
        route ::/0 fe80::2
        port net_null1 10.1.0.1/16 fe80::1/64
        neighbour fe80::2 02:00:00:00:00:09";
    let (mut bench, [near, far]) = router(file);
    let routed = [udp("10.0.0.2", "10.1.0.9", near), udp("3fff::1", "3fff::2", near)];
    for packet in routed {
        assert_eq!(bench.feed(0, packet).run().sent(1), [packet.ttl(63).between(far, NEIGHBOUR)]);
    }
    for (from, to) in
        [("3fff::1", "fe80::2"), ("::", "3fff::2"), ("ff02::1", "3fff::2"), ("fe80::1", "3fff::2")]
    {
        assert_eq!(bench.feed(0, udp(from, to, near)).run().sent(1).len(), 0);
    }
    assert_eq!(["local", "bad_source"].map(|why| bench.snapshot().dropped(why)), [1, 3]);

    for (line, cause) in [
        ("port net_null2 fe80::3/64", "only one port"),
        ("neighbour 192.0.2.9 02:00:00:00:00:09", "no port's network"),
    ] {
        let error = app(&format!("{file}\n{line}"), 1).err().unwrap().to_string();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn it_tells_the_sender_why_a_packet_went_no_further() {
    let (mut bench, [near, _]) = router(FILE);
    for (packet, error, reason) in [
        (udp("192.0.2.2", "10.2.0.1", near).ttl(1), IcmpError::TimeExceeded, "ttl_expired"),
        (udp("192.0.2.2", "8.8.8.8", near), IcmpError::NoRoute, "no_route"),
        (udp("192.0.2.2", "192.0.2.1", near), IcmpError::PortUnreachable, "local"),
        (udp("3fff::2", "2001:db8::77", near), IcmpError::HostUnreachable, "unreachable"),
    ] {
        let quoted = if error == IcmpError::HostUnreachable { packet.ttl(63) } else { packet };
        let quoted = Headers::parse(quoted.to_vec()).unwrap();
        let own = ip(if quoted.ipv4().is_some() { "192.0.2.1" } else { "3fff::1" });
        bench.feed(0, packet).advance(Duration::from_secs(4));
        assert_eq!(bench.sent(0), [Frame::icmp_error(error, own, &quoted).unwrap()]);
        assert_eq!(bench.snapshot().dropped(reason), 1, "{reason}");
    }
}
