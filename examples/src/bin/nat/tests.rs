//! The NAT on the bench. Each test names the requirements of RFC 4787, RFC 5382 and RFC 5508 that it checks.

use std::collections::HashSet;
use std::net::SocketAddr;

use pollmode::header::{Frame, Headers, IcmpError, MacAddr, NeighbourMessage, Tcp};
use pollmode::testkit::Bench;
use pollmode::{Caches, Pool, PoolConfig, PortId};

use super::*;

const MINUTE: Duration = Duration::from_mins(1);
const NEIGHBOUR: MacAddr = MacAddr([2, 0, 0, 0, 0, 9]);
const SERVER: &str = "203.0.113.7:53";

type Make = fn(SocketAddr, SocketAddr) -> Vec<u8>;

struct Rig(Bench, StageHandle<Nat>);

fn end(text: &str) -> SocketAddr {
    text.parse().unwrap()
}

fn udp(from: SocketAddr, to: SocketAddr) -> Vec<u8> {
    // The payload has an address, which must stay as it is (RFC 4787 REQ-10, RFC 5382 REQ-6).
    Frame::udp(from, to, b"10.0.0.2:5000").to_vec()
}

fn tcp<const FLAGS: u8>(from: SocketAddr, to: SocketAddr) -> Vec<u8> {
    Frame::tcp(from, to, FLAGS, b"PORT 10,0,0,2").to_vec()
}

fn ping(from: SocketAddr, to: SocketAddr) -> Vec<u8> {
    Frame::ping(from.ip(), to.ip(), from.port(), 1, b"ping").to_vec()
}

fn pong(from: SocketAddr, to: SocketAddr) -> Vec<u8> {
    let mut headers = Headers::parse(ping(to, from)).unwrap();
    assert!(headers.answer_echo());
    headers.bytes().to_vec()
}

const SYN: Make = tcp::<{ Tcp::SYN }>;
const ACK: Make = tcp::<{ Tcp::ACK }>;
/// For each protocol, a packet that opens a session and one that answers it.
const EXCHANGES: [(Make, Make); 3] =
    [(udp, udp), (SYN, tcp::<{ Tcp::SYN | Tcp::ACK }>), (ping, pong)];

fn error(error: IcmpError, from: &str, about: &[u8]) -> Vec<u8> {
    Frame::icmp_error(error, from.parse().unwrap(), &Headers::parse(about).unwrap())
        .unwrap()
        .to_vec()
}

/// The IP packet in `frame`, a hop later.
fn forwarded(frame: Vec<u8>) -> Vec<u8> {
    let mut headers = Headers::parse(frame).unwrap();
    assert!(headers.take_hop());
    headers.bytes()[14..].to_vec()
}

fn fragments(frame: &[u8], mtu: u16) -> Vec<Vec<u8>> {
    let (pool, mut caches, mut burst) =
        (Pool::new(PoolConfig::new(64)).unwrap(), Caches::default(), Burst::new(32));
    let cache = caches.of(&pool);
    cache.alloc_copy(frame).unwrap().fragment(mtu, 0, cache, &mut burst).unwrap();
    burst.iter().map(pollmode::Mbuf::to_vec).collect()
}

impl Rig {
    fn new(options: &str) -> Self {
        let arguments = format!(
            "net_null0 10.0.0.1/8 net_null1 192.0.2.2/24 192.0.2.1 workers=2 sessions=2000 {options}"
        );
        let (app, stage) = app(&arguments.split_whitespace().collect::<Vec<_>>()).unwrap();
        Self(Bench::new(app).unwrap(), stage)
    }

    /// Feeds `frames` to `input`, answers ARP, and returns the other frames that left `output`.
    fn pass_all(
        &mut self,
        input: PortId,
        frames: impl IntoIterator<Item = Vec<u8>>,
        output: PortId,
    ) -> Vec<Vec<u8>> {
        let own = self.0.port(input).info().mac;
        for frame in frames {
            self.0.feed(input, [&own.0[..], &frame[6..]].concat());
        }
        let mut passed = Vec::new();
        for _ in 0..2 {
            for (port, sent) in [INSIDE, OUTSIDE].map(|port| (port, self.0.run().sent(port))) {
                for frame in sent {
                    match NeighbourMessage::parse(&frame)
                        .and_then(|request| request.reply(NEIGHBOUR, false))
                    {
                        Some(reply) => _ = self.0.feed(port, reply),
                        None => passed.extend((port == output).then(|| frame.into())),
                    }
                }
            }
        }
        passed
    }

    /// The IP packet that `frame` becomes.
    fn pass(&mut self, input: PortId, frame: Vec<u8>, output: PortId) -> Option<Vec<u8>> {
        let mut passed = self.pass_all(input, [frame], output);
        assert!(passed.len() <= 1);
        passed.pop().map(|frame| frame[14..].to_vec())
    }

    /// Sends from `inside` to `peer`, and returns the public end.
    fn open(&mut self, make: Make, inside: SocketAddr, peer: SocketAddr) -> SocketAddr {
        let sent = self.pass_all(INSIDE, [make(inside, peer)], OUTSIDE);
        let public = Headers::parse(&sent[0]).unwrap().connection().unwrap().source;
        assert_eq!(sent[0][14..], forwarded(make(public, peer)));
        public
    }

    fn lets_in(
        &mut self,
        make: Make,
        peer: SocketAddr,
        public: SocketAddr,
        inside: SocketAddr,
    ) -> bool {
        let passed = self.pass(OUTSIDE, make(peer, public), INSIDE);
        passed.inspect(|packet| assert_eq!(*packet, forwarded(make(peer, inside)))).is_some()
    }

    fn sessions_after(&mut self, time: Duration) -> usize {
        self.0.advance(time);
        let answers = self.1.ask(Nat::list);
        self.pass_all(INSIDE, [], INSIDE);
        answers.wait().unwrap().concat().len()
    }
}

/// RFC 4787 REQ-1, 8, 10 and 11; RFC 5382 REQ-1, 3 and 6; RFC 5508 REQ-1.
#[test]
fn mapping_and_filtering_are_independent_of_the_far_end() {
    let (mut rig, peers) = (
        Rig::new(""),
        (1..20).map(|nth| SocketAddr::from(([203, 0, 113, nth], 80 + u16::from(nth)))),
    );
    for ((ask, answer), inside) in EXCHANGES
        .into_iter()
        .flat_map(|it| ["10.0.0.2:5000", "10.0.0.3:5000"].map(|inside| (it, end(inside))))
    {
        let public = rig.open(ask, inside, end(SERVER));
        for peer in peers.clone() {
            assert!(rig.lets_in(answer, peer, public, inside));
            assert_eq!(rig.open(ask, inside, peer), public);
        }
    }
    assert_eq!(rig.sessions_after(Duration::ZERO), 6);
}

/// RFC 4787 REQ-2, 3 and 4; RFC 5382 REQ-7.
#[test]
fn a_host_keeps_one_address_and_no_port_is_shared_or_changes_its_range_or_parity() {
    let (mut rig, mut taken) = (Rig::new("addresses=3"), HashSet::new());
    for (nth, make) in [udp, SYN].into_iter().enumerate() {
        for host in 2..8 {
            let publics = [53, 500, 1023, 1024, 5001, 65_535]
                .map(|port| (port, rig.open(make, ([10, 0, 0, host], port).into(), end(SERVER))));
            for (port, public) in publics {
                assert!(public.ip() == publics[0].1.ip() && taken.insert((nth, public)));
                assert_eq!((public.port() % 2, public.port() < 1024), (port % 2, port < 1024));
            }
        }
    }
    assert_eq!(taken.iter().map(|(_, public)| public.ip()).collect::<HashSet<_>>().len(), 3);
}

#[test]
fn replies_arrive_on_the_worker_that_has_their_session() {
    let mut rig = Rig::new("");
    let insides = (2..60).map(|host| SocketAddr::from(([10, 0, 0, host], 5000)));
    let sessions: Vec<_> =
        insides.map(|inside| (inside, rig.open(udp, inside, end(SERVER)))).collect();
    let mut reply_to_all = || {
        assert!(sessions.iter().all(|&(inside, public)| rig.lets_in(
            udp,
            end(SERVER),
            public,
            inside
        )));
        rig.0.snapshot().counter("handed")
    };
    // The first time, ARP is handed on.
    assert_eq!(reply_to_all(), reply_to_all());
}

/// RFC 4787 REQ-5 and 6; RFC 5508 REQ-2.
#[test]
fn a_session_lasts_five_minutes_from_its_last_outbound_packet() {
    for (ask, answer) in [EXCHANGES[0], EXCHANGES[2]] {
        let (mut rig, inside, server) = (Rig::new(""), end("10.0.0.2:53"), end(SERVER));
        let public = rig.open(ask, inside, server);
        assert_eq!((rig.sessions_after(4 * MINUTE), rig.open(ask, inside, server)), (1, public));
        assert!(
            rig.sessions_after(MINUTE * 49 / 10) == 1
                && rig.lets_in(answer, server, public, inside)
        );
        assert!(
            rig.sessions_after(MINUTE / 5) == 0 && !rig.lets_in(answer, server, public, inside)
        );
    }
}

/// RFC 5382 REQ-2 and 5.
#[test]
fn tcp_opens_in_every_way_and_lasts_by_its_state() {
    const FIN: Make = tcp::<{ Tcp::FIN | Tcp::ACK }>;
    const RESET: Make = tcp::<{ Tcp::RST }>;
    let (inside, server, other, syn_ack) =
        (end("10.0.0.2:5000"), end(SERVER), end("203.0.113.8:80"), EXCHANGES[1].1);
    let handshake = [(false, syn_ack, server), (true, ACK, server)];
    let then = |more: &[(bool, Make, SocketAddr)]| [&handshake, more].concat();
    for (steps, minutes) in [
        (vec![], 5),
        (then(&[]), 124),
        (vec![(false, SYN, server), (true, syn_ack, server), (false, syn_ack, server)], 124),
        (then(&[(true, FIN, server)]), 124),
        (then(&[(true, FIN, server), (false, FIN, server), (true, ACK, server)]), 5),
        (then(&[(false, RESET, server)]), 5),
        (then(&[(false, RESET, server), (false, ACK, server)]), 124),
        (then(&[(false, RESET, other)]), 124),
        (then(&[(true, SYN, other), (true, RESET, other)]), 124),
        (then(&[(false, RESET, server), (false, SYN, other), (true, RESET, other)]), 5),
        (
            then(&[
                (false, RESET, server),
                (true, SYN, server),
                (false, syn_ack, server),
                (true, ACK, server),
            ]),
            124,
        ),
    ] {
        let mut rig = Rig::new("");
        let public = rig.open(SYN, inside, server);
        for &(is_outbound, make, peer) in &steps {
            assert!(if is_outbound {
                rig.open(make, inside, peer) == public
            } else {
                rig.lets_in(make, peer, public, inside)
            });
        }
        let lasts =
            [MINUTE * (10 * minutes - 1) / 10, MINUTE / 5].map(|time| rig.sessions_after(time));
        assert_eq!(lasts, [1, 0], "{} steps, {minutes} minutes", steps.len());
    }
}

/// RFC 5382 REQ-4; RFC 4787 REQ-7.
#[test]
fn nothing_answers_a_stranger_and_the_two_networks_are_kept_apart() {
    let (mut rig, inside) = (Rig::new(""), end("10.0.0.2:5000"));
    let public = rig.open(udp, inside, end(SERVER));
    for (input, frame, reason) in [
        (OUTSIDE, SYN(end(SERVER), public), "no_session"),
        (OUTSIDE, udp(end(SERVER), inside), "no_session"),
        (OUTSIDE, udp(end("10.0.0.3:1"), public), "bad_source"),
        (INSIDE, udp(end("192.0.2.2:1"), public), "bad_source"),
        (INSIDE, pong(inside, end(SERVER)), "no_session"),
        (INSIDE, udp(end("[fd00::1]:1"), end("[3fff::1]:1")), "untranslatable"),
    ] {
        let before = rig.0.snapshot();
        rig.pass(input, frame, OUTSIDE);
        let after = rig.0.advance(MINUTE / 10).snapshot();
        assert_eq!(
            (after.dropped(reason) - before.dropped(reason), after.forwards[0].sent),
            (1, before.forwards[0].sent),
            "{reason}"
        );
    }
    assert!(app(&["net_null0", "10.0.0.1/8", "net_null1", "10.1.0.2/24", "10.1.0.1"]).is_err());
}

/// RFC 4787 REQ-9; RFC 5382 REQ-8; RFC 5508 REQ-7.
#[test]
fn inside_hosts_reach_each_other_by_their_public_ends() {
    let (mut rig, [one, other]) = (Rig::new(""), ["10.0.0.2:5000", "10.0.0.3:6000"].map(end));
    for make in [udp, SYN] {
        let [ones, others] = [one, other].map(|inside| rig.open(make, inside, end(SERVER)));
        assert_eq!(rig.pass(INSIDE, make(one, others), INSIDE), Some(forwarded(make(ones, other))));
        let refused = |from: SocketAddr, to: SocketAddr| {
            error(IcmpError::PortUnreachable, &to.ip().to_string(), &make(from, to))
        };
        assert_eq!(
            rig.pass(INSIDE, refused(ones, other), INSIDE),
            Some(forwarded(refused(one, others)))
        );
    }
}

/// RFC 4787 REQ-12; RFC 5382 REQ-9 and 10; RFC 5508 REQ-4, 5, 6 and 10.
#[test]
fn errors_pass_both_ways_from_anybody_and_leave_the_session_as_it_is() {
    let (inside, server) = (end("10.0.0.2:5000"), end(SERVER));
    for (ask, answer) in EXCHANGES {
        let mut rig = Rig::new("");
        let public = rig.open(ask, inside, server);
        rig.sessions_after(4 * MINUTE);
        for kind in [IcmpError::TooBig(1400), IcmpError::TimeExceeded, IcmpError::HostUnreachable] {
            let about = |from| error(kind, "198.51.100.1", &ask(from, server));
            assert_eq!(rig.pass(OUTSIDE, about(public), INSIDE), Some(forwarded(about(inside))));
            let outbound = error(kind, "10.0.0.77", &answer(server, inside));
            assert_eq!(
                rig.pass(INSIDE, outbound, OUTSIDE),
                Some(forwarded(error(kind, "192.0.2.2", &answer(server, public))))
            );
        }
        assert_eq!([MINUTE * 9 / 10, MINUTE / 5].map(|time| rig.sessions_after(time)), [1, 0]);
        assert_eq!(
            rig.pass(
                OUTSIDE,
                error(IcmpError::NoRoute, "198.51.100.1", &ask(public, server)),
                INSIDE
            ),
            None
        );
        assert_eq!(
            rig.pass(
                INSIDE,
                error(IcmpError::NoRoute, "10.0.0.2", &answer(server, inside)),
                OUTSIDE
            ),
            None
        );
    }
}

/// RFC 5508 REQ-3.
#[test]
fn an_error_is_checked_but_for_the_transport_checksum_that_it_quotes() {
    let (mut rig, server) = (Rig::new(""), end(SERVER));
    let sent = udp(rig.open(udp, end("10.0.0.2:5000"), server), server);
    let about = |packet: &[u8]| error(IcmpError::NoRoute, "198.51.100.1", packet);
    let flipped = |mut frame: Vec<u8>, place: usize| {
        frame[place] ^= 1;
        frame
    };
    let mut with_options = sent.clone();
    with_options.splice(34..34, [1; 4]);
    (with_options[14], with_options[17]) = (0x46, with_options[17] + 4);
    let network = Headers::parse(&with_options).unwrap().layout().network.unwrap();
    pollmode::checksum::fill_ip(&mut with_options, &network);
    let errors = [
        flipped(about(&sent), 36),
        about(&flipped(sent.clone(), 24)),
        about(&flipped(sent, 40)),
        about(&with_options),
    ];
    let passed = errors.map(|frame| rig.pass_all(OUTSIDE, [frame], INSIDE).pop());
    let quoted = passed
        .map(|frame| Some(Headers::parse(frame?).unwrap().quoted().unwrap().five_tuple()?.source));
    assert_eq!(quoted, [None, None, Some(end("10.0.0.2:5000")), Some(end("10.0.0.2:5000"))]);
}

/// RFC 4787 REQ-13; RFC 5508 section 7, and REQ-10.
#[test]
fn the_nat_is_a_router_that_answers_pings_and_reports_size_and_ttl() {
    let (mut rig, inside, server) = (Rig::new(""), end("10.0.0.2:5000"), end(SERVER));
    let public = rig.open(udp, inside, server);
    for (port, from, to, own) in
        [(INSIDE, inside, server, "10.0.0.1"), (OUTSIDE, server, public, "192.0.2.2")]
    {
        let (long, old) = (Frame::udp(from, to, &[0; 1473]), Frame::udp(from, to, b"").ttl(1));
        for (frame, kind) in [(long, IcmpError::TooBig(1500)), (old, IcmpError::TimeExceeded)] {
            assert_eq!(
                rig.pass(port, frame.to_vec(), port).unwrap(),
                error(kind, own, &frame.to_vec())[14..]
            );
        }
        let own = SocketAddr::new(own.parse().unwrap(), 0);
        assert_eq!(rig.pass(port, ping(from, own), port).unwrap(), pong(own, from)[14..]);
    }
}

/// RFC 4787 REQ-13a and 14.
#[test]
fn fragments_pass_in_any_order_under_a_flood_of_first_ones() {
    let (mut rig, inside, server, payload) =
        (Rig::new(""), end("10.0.0.2:5000"), end(SERVER), [7; 8000]);
    let public = rig.open(udp, inside, server);
    let datagram = |from, to| Frame::udp(from, to, &payload).fragmentable(0);
    for (input, output, came, left) in [
        (INSIDE, OUTSIDE, datagram(inside, server), datagram(public, server)),
        (OUTSIDE, INSIDE, datagram(server, public), datagram(server, inside)),
    ] {
        let first = fragments(&came.to_vec(), 576).remove(0);
        let attack = |id: u16| {
            let mut frame = first.clone();
            frame[18..20].copy_from_slice(&id.to_be_bytes());
            pollmode::checksum::fill_ip(
                &mut frame,
                &Headers::parse(&first).unwrap().layout().network.unwrap(),
            );
            frame
        };
        let pieces = fragments(&came.to_vec(), 1000).into_iter().rev().zip((5000..).step_by(50));
        let mixed = (1..5000)
            .map(attack)
            .chain(pieces.flat_map(|(piece, id)| (id..id + 50).map(attack).chain([piece])));
        let passed = rig.pass_all(input, mixed, output);
        let expected = fragments(&left.ttl(63).to_vec(), 1500);
        assert!(passed.iter().map(|it| &it[14..]).eq(expected.iter().map(|it| &it[14..])));
    }
    assert!(rig.0.snapshot().dropped("fragment_evicted") > 8000);
}

/// RFC 5508 REQ-8.
#[test]
fn running_out_of_ports_or_sessions_is_counted_and_harms_no_session() {
    // Below 1024 there are 511 odd ports.
    for (port, reason, most) in [(53, "out_of_ports", 511), (5000, "out_of_sessions", 4000)] {
        let (mut rig, inside, server) = (
            Rig::new("gateway_mac=02:00:00:00:00:09"),
            SocketAddr::from(([10, 0, 0, 2], port)),
            end(SERVER),
        );
        let public = rig.open(udp, inside, server);
        for round in 0..2 {
            rig.open(udp, inside, server);
            let flood = (0..10_000_u32)
                .map(|nth| udp((Ipv4Addr::from(0x0a01_0000 + nth), port).into(), server));
            let errors = rig.pass_all(INSIDE, flood, INSIDE);
            assert_eq!(errors[0][34..36], [3, 13]);
            assert_eq!(
                (rig.sessions_after(3 * MINUTE), rig.0.snapshot().dropped(reason)),
                (most, (round + 1) * (10_001 - most as u64))
            );
            assert!(
                rig.open(udp, inside, server) == public && rig.lets_in(udp, server, public, inside)
            );
            assert_eq!(rig.sessions_after(3 * MINUTE), 1);
        }
    }
}
