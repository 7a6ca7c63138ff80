//! The endpoint on the bench.

use std::net::SocketAddr;

use pollmode::header::{Frame, Headers, NeighbourMessage};
use pollmode::testkit::{Bench, Sent};

use super::*;

const LOCAL: MacAddr = MacAddr([2, 0, 0, 0, 0, 0xa]);
const FAR: MacAddr = MacAddr([2, 0, 0, 0, 0, 0xb]);
const ROUTER: MacAddr = MacAddr([2, 0, 0, 0, 0, 0xc]);

/// An endpoint with two remotes, behind a router that it knows.
fn vtep() -> Bench {
    let arguments =
        "net_null0 net_null1 192.0.2.1/24 42 198.51.100.2 198.51.100.3 via=192.0.2.254 port=8472";
    let mut bench = Bench::new(app(&arguments.split(' ').collect::<Vec<_>>()).unwrap()).unwrap();
    let request = Frame::arp_request(ROUTER, [192, 0, 2, 254].into(), [192, 0, 2, 1].into());
    assert!(
        NeighbourMessage::parse(&bench.feed(UNDERLAY, request).run().sent(UNDERLAY)[0]).is_some()
    );
    bench
}

fn frame(from: MacAddr, to: MacAddr, payload: &[u8]) -> Frame<'_> {
    Frame::udp(([10, 0, 0, from.0[5]], 9).into(), ([10, 0, 0, to.0[5]], 9).into(), payload)
        .between(from, to)
}

fn from_remote(bench: &mut Bench, host: u8, vni: u8, inner: Frame<'_>) -> Vec<Sent> {
    let payload = [&[8, 0, 0, 0, 0, 0, vni, 0][..], &inner.to_vec()].concat();
    let outer =
        Frame::udp(([198, 51, 100, host], 50_000).into(), ([192, 0, 2, 1], 8472).into(), &payload);
    let own = bench.port(UNDERLAY).info().mac;
    bench.feed(UNDERLAY, outer.between(ROUTER, own)).run().sent(ACCESS)
}

/// The remote of each packet that `inner` becomes, and the frame in it.
fn to_remotes(bench: &mut Bench, inner: Frame<'_>) -> Vec<(SocketAddr, Vec<u8>)> {
    let sent = bench.feed(ACCESS, inner).run().sent(UNDERLAY);
    sent.iter()
        .map(|it| {
            (it.headers().five_tuple().unwrap().destination, it.headers().payload()[8..].to_vec())
        })
        .collect()
}

#[test]
fn it_floods_until_it_has_learnt_and_again_once_it_has_forgotten() {
    let (mut bench, out, back) = (vtep(), frame(LOCAL, FAR, b"out"), frame(FAR, LOCAL, b"back"));
    let at = |host| (SocketAddr::from(([198, 51, 100, host], 8472)), out.to_vec());
    assert_eq!(to_remotes(&mut bench, out), [at(3), at(2)]);
    for host in [3, 2] {
        assert_eq!(from_remote(&mut bench, host, 42, back), [back]);
        assert_eq!(to_remotes(&mut bench, out), [at(host)]);
    }
    assert_eq!(to_remotes(&mut bench, frame(ROUTER, LOCAL, b"")), []);
    assert_eq!(
        from_remote(&mut bench, 9, 42, back).len() + from_remote(&mut bench, 2, 43, back).len(),
        0
    );
    let stats = bench.snapshot();
    assert_eq!(
        ["same_segment", "unknown_remote", "other_vni"].map(|why| stats.dropped(why)),
        [1; 3]
    );

    bench.advance(AGEING).sent(UNDERLAY);
    bench
        .feed(UNDERLAY, Frame::arp_request(ROUTER, [192, 0, 2, 254].into(), [192, 0, 2, 1].into()))
        .run()
        .sent(UNDERLAY);
    assert_eq!(to_remotes(&mut bench, out), [at(3), at(2)]);
}

#[test]
fn a_long_packet_is_fragmented_or_refused_by_the_mtu_of_its_path() {
    let (mut bench, payload) = (vtep(), [7; 1423]);
    from_remote(&mut bench, 2, 42, frame(FAR, LOCAL, b""));
    let (fits, long) = (frame(LOCAL, FAR, &payload[1..]), frame(LOCAL, FAR, &payload));
    let refusal = |bench: &mut Bench, frame| {
        assert_eq!(to_remotes(bench, frame), []);
        bench.sent(ACCESS)[0].headers().reported_mtu()
    };
    assert_eq!(
        [refusal(&mut bench, long), refusal(&mut bench, fits.vlan(5))],
        [Some(1450), Some(1446)]
    );
    let lens: Vec<_> =
        to_remotes(&mut bench, long.fragmentable(1)).iter().map(|(_, inner)| inner.len()).collect();
    assert_eq!(lens, [14 + 20 + 1424, 14 + 20 + 7]);

    let outer =
        Headers::parse(bench.feed(ACCESS, fits).run().sent(UNDERLAY).remove(0).to_vec()).unwrap();
    bench
        .feed(
            UNDERLAY,
            Frame::icmp_error(IcmpError::TooBig(1300), [192, 0, 2, 254].into(), &outer).unwrap(),
        )
        .run();
    assert_eq!(refusal(&mut bench, fits), Some(1250));
}
