//! An app as an IP host: its neighbours, and its ICMP.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use pollmode::App;
use pollmode::header::{Frame, IcmpError, MacAddr, NeighbourMessage};
use pollmode::ip::{self, Host, NextHop};
use pollmode::testkit::{Bench, Sent};
use pollmode_testbed::allocations::forbidden;

use crate::{assert_balanced, connected};

const SECOND: Duration = Duration::from_secs(1);
const MAC: MacAddr = MacAddr([2, 0, 0, 0, 0, 9]);

fn ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}

/// What comes from port 0 goes to its destination on port 1, and what comes from there is for the host.
fn host(workers: usize) -> (Bench, [MacAddr; 2]) {
    let mut app: App = connected(["net_null0", "net_null1"]);
    let mut host = Host::new(&mut app);
    for (port, address) in
        [(0, "192.0.2.1/24"), (0, "2001:db8::1/64"), (1, "10.0.0.1/8"), (1, "fd00::1/64")]
    {
        host.add_address(port, address.parse().unwrap());
    }
    let handle = |host: &mut Host, burst: &mut pollmode::Burst, worker: &mut pollmode::Worker| {
        forbidden(|| {
            host.receive(burst, worker);
            for mut packet in burst.drain() {
                match packet.parse().unwrap().take_hop_within(worker.mtu(1)) {
                    _ if worker.input() == 1 => host.answer(packet, worker),
                    Ok(()) => host.send(NextHop::on_link(1), packet, worker),
                    Err(error) => host.refuse(packet, error, worker),
                }
            }
        });
    };
    app.stage_with(move |_| host.clone(), handle).workers(workers).every(ip::TICK, Host::tick);
    let bench = Bench::new(app).unwrap();
    let macs = [0, 1].map(|port| bench.port(port).info().mac);
    (bench, macs)
}

fn to(destination: IpAddr, port: u16, mac: MacAddr) -> Frame<'static> {
    let source = ip(if destination.is_ipv4() { "192.0.2.2" } else { "2001:db8::2" });
    Frame::udp(SocketAddr::new(source, port), SocketAddr::new(destination, 9), b"hello")
        .between(Frame::SOURCE, mac)
}

fn answer(request: &Sent, mac: MacAddr) -> Frame<'static> {
    NeighbourMessage::parse(request).unwrap().reply(mac, false).unwrap()
}

#[test]
fn packets_on_every_worker_wait_in_order_for_one_answer() {
    for (own, neighbour) in
        [("10.0.0.1", "10.0.0.9"), ("fd00::1", "fd00::9")].map(|(own, other)| (ip(own), ip(other)))
    {
        let (mut bench, [near, far]) = host(3);
        for (port, ttl) in (1..=30).flat_map(|port| [(port, 9), (port, 8)]) {
            bench.feed(0, to(neighbour, port, near).ttl(ttl));
        }
        let requests = bench.run().sent(1);
        assert_eq!(requests, [Frame::neighbour_request((far, own), neighbour, None).unwrap(); 3]);
        let sent = bench.feed(1, answer(&requests[0], MAC)).run().sent(1);
        for port in 1..=30 {
            let of_flow: Vec<_> = sent
                .iter()
                .filter(|it| it.headers().five_tuple().unwrap().source.port() == port)
                .cloned()
                .collect();
            assert_eq!(
                of_flow,
                [8, 7].map(|ttl| to(neighbour, port, near).ttl(ttl).between(far, MAC))
            );
        }
        assert_balanced(&bench.snapshot());
    }
}

#[test]
fn a_neighbour_in_use_is_checked_and_followed_and_an_idle_one_is_forgotten() {
    for (own, neighbour) in
        [("10.0.0.1", "10.0.0.9"), ("fd00::1", "fd00::9")].map(|(own, other)| (ip(own), ip(other)))
    {
        let (mut bench, [near, far]) = host(1);
        let request = |known| Frame::neighbour_request((far, own), neighbour, known).unwrap();
        let (packet, other) = (to(neighbour, 1, near), MacAddr([2; 6]));
        let first = bench.feed(0, packet).run().sent(1).remove(0);
        bench.feed(1, answer(&first, MAC)).run().feed(0, packet).advance(29 * SECOND);
        assert_eq!(bench.sent(1), [packet.ttl(63).between(far, MAC); 2]);

        assert_eq!(bench.advance(SECOND).sent(1), [request(Some(MAC))]);
        assert_eq!(bench.feed(0, packet).run().sent(1), [packet.ttl(63).between(far, MAC)]);
        assert_eq!(bench.advance(5 * SECOND).sent(1), [request(Some(MAC)); 2]);
        assert_eq!(bench.feed(0, packet).run().sent(1), [request(None)]);
        assert_eq!(
            bench.feed(1, answer(&first, other)).run().sent(1),
            [packet.ttl(63).between(far, other)]
        );

        assert_eq!(bench.advance(91 * SECOND).sent(1).len(), 0);
        assert_eq!(bench.feed(0, packet).advance(9 * SECOND).sent(1), [request(None); 3]);
        assert_eq!((bench.snapshot().dropped("unreachable"), bench.sent(0).len()), (1, 0));
    }
}

#[test]
fn a_scan_and_a_flood_of_requests_leave_room_for_a_real_neighbour() {
    let (mut bench, [near, far]) = host(1);
    let nth_host = |nth: u32| IpAddr::from((0x0a01_0000 + nth).to_be_bytes());
    for nth in 0..20_000 {
        bench
            .feed(1, Frame::neighbour_request((MAC, nth_host(nth)), ip("10.0.0.1"), None).unwrap());
    }
    assert_eq!(bench.run().sent(1).len(), 20_000);
    (0..20_000).for_each(|nth| _ = bench.feed(0, to(nth_host(30_000 + nth), 1, near)));
    assert!(bench.run().sent(1).len() > 19_900);
    assert_eq!(bench.snapshot().dropped("too_many_waiting"), 20_000 - 1024);

    let packet = to(ip("10.0.0.9"), 1, near);
    let request = bench.feed(0, packet).run().sent(1).remove(0);
    assert_eq!(
        bench.feed(1, answer(&request, MAC)).run().sent(1),
        [packet.ttl(63).between(far, MAC)]
    );
    let stats = bench.advance(4 * SECOND).snapshot();
    assert_eq!(stats.dropped("too_many_waiting") + stats.dropped("unreachable"), 20_000);
    assert_balanced(&stats);
}

#[test]
fn one_neighbours_newest_packets_wait() {
    let ((mut bench, [near, far]), neighbour) = (host(1), ip("10.0.0.9"));
    (0..300).for_each(|port| _ = bench.feed(0, to(neighbour, port, near)));
    let request = bench.run().sent(1).remove(0);
    let newest: Vec<_> =
        (44..300).map(|port| to(neighbour, port, near).ttl(63).between(far, MAC)).collect();
    assert_eq!(bench.feed(1, answer(&request, MAC)).run().sent(1), newest);
}

#[test]
fn what_follows_udp_within_ip_is_sent_and_counts_towards_the_mtu() {
    let (mut bench, [near, _]) = host(1);
    let with_surplus = |payload: &[u8], may_split| {
        let frame =
            Frame::udp("192.0.2.2:1".parse().unwrap(), "10.0.0.9:9".parse().unwrap(), payload);
        let mut bytes = if may_split { frame.fragmentable(1) } else { frame }
            .between(Frame::SOURCE, near)
            .to_vec();
        bytes[38..42].copy_from_slice(&[0, 108, 0, 0]);
        bytes
    };
    let request = bench.feed(0, with_surplus(&[7; 1000], false)).run().sent(1).remove(0);
    let lengths = |sent: Vec<Sent>| sent.iter().map(|frame| frame.len()).collect::<Vec<_>>();
    assert_eq!(lengths(bench.feed(1, answer(&request, MAC)).run().sent(1)), [1042]);
    assert_eq!(lengths(bench.feed(0, with_surplus(&[7; 1500], true)).run().sent(1)), [1514, 62]);
    let errors = bench.feed(0, with_surplus(&[7; 1500], false)).run().sent(0);
    assert_eq!(errors[0].headers().reported_mtu(), Some(1500));
}

#[test]
fn a_packet_for_no_single_host_goes_no_further() {
    let (mut bench, [near, _]) = host(1);
    for nobody in ["0.0.0.0", "127.0.0.1", "224.0.0.9", "255.255.255.255", "::", "::1", "ff02::1"] {
        bench.feed(0, to(ip(nobody), 1, near));
    }
    assert_eq!(bench.run().snapshot().dropped("bad_destination"), 7);
}

#[test]
fn errors_are_limited_and_a_flood_of_others_leaves_those_about_size() {
    let (mut bench, [near, _]) = host(1);
    let (expired, far) = (to(ip("10.0.0.9"), 1, near).ttl(1), "10.0.0.9:9".parse().unwrap());
    let mut flood = |time| {
        bench.advance(time);
        (0..200).for_each(|_| _ = bench.feed(0, expired));
        bench.run().sent(0).len()
    };
    assert_eq!([0, 0, 10, 1000].map(|time| flood(Duration::from_millis(time))), [50, 0, 10, 50]);
    assert_eq!(bench.snapshot().counter("icmp_errors_withheld"), 800 - 110);

    let long = Frame::udp("192.0.2.2:1".parse().unwrap(), far, &[0; 1473])
        .between(Frame::SOURCE, near)
        .to_vec();
    let about = pollmode::header::Headers::parse(&long).unwrap();
    let too_big = Frame::icmp_error(IcmpError::TooBig(1500), ip("192.0.2.1"), &about).unwrap();
    assert_eq!(bench.feed(0, long.clone()).run().sent(0), [too_big]);
    assert_eq!(
        bench.advance(SECOND).feed(0, to(ip("10.255.255.255"), 1, near).ttl(1)).run().sent(0).len(),
        0
    );
}

#[test]
fn only_sound_packets_for_the_port_pass_and_each_other_has_its_reason() {
    let (mut bench, [near, far]) = host(1);
    let packet = to(ip("10.0.0.9"), 1, near);
    let mut damaged = packet.to_vec();
    damaged[24] ^= 1;
    let from_group = Frame::udp("224.0.0.1:1".parse().unwrap(), "10.0.0.9:1".parse().unwrap(), b"");
    for (reason, frame) in [
        ("malformed", packet.to_vec()[..40].to_vec()),
        ("tagged", packet.vlan(5).to_vec()),
        ("not_ip", Frame::ethernet(0x88b5, b"").between(Frame::SOURCE, near).to_vec()),
        ("not_for_us", packet.between(Frame::SOURCE, far).to_vec()),
        ("bad_checksum", damaged),
        ("bad_source", from_group.between(Frame::SOURCE, near).to_vec()),
        ("no_neighbour", to(ip("10.255.255.255"), 1, near).to_vec()),
    ] {
        assert_eq!(bench.feed(0, frame).run().snapshot().dropped(reason), 1, "{reason}");
    }
    let for_another_port =
        Frame::neighbour_request((MAC, ip("192.0.2.2")), ip("10.0.0.1"), None).unwrap();
    assert_eq!((bench.feed(0, for_another_port).run().sent(0).len(), bench.sent(1).len()), (0, 0));
}
