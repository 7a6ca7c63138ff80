//! ICMP, translating, clamping, chains and meters, against `etherparse` and plain models.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use etherparse::icmpv4::{DestUnreachableHeader, TimeExceededCode};
use etherparse::{
    Icmpv4Type, Icmpv6Type, PacketBuilder, SlicedPacket, TcpOptionElement, TransportSlice,
};
use pollmode_mbuf::header::{Frame, Headers, IcmpError, MacAddr, NeighbourMessage, Tcp};
use pollmode_mbuf::meter::{Colour, Marker, Profile, TokenBucket};
use pollmode_mbuf::{Caches, Hugepages, NoRoom, Pool, PoolConfig};
use proptest::prelude::*;

fn end(text: &str) -> SocketAddr {
    text.parse().unwrap()
}

/// A client, its public address, a server and a router.
fn hosts(is_ipv6: bool) -> [SocketAddr; 4] {
    if is_ipv6 {
        ["[fd00::2]:5000", "[2001:db8::1]:6001", "[3fff::7]:53", "[3fff::1]:0"]
    } else {
        ["10.0.0.2:5000", "192.0.2.1:6001", "203.0.113.7:53", "198.51.100.1:0"]
    }
    .map(end)
}

fn error(error: IcmpError, from: IpAddr, about: &[u8]) -> Option<Vec<u8>> {
    Frame::icmp_error(error, from, &Headers::parse(about).unwrap()).map(|frame| frame.to_vec())
}

#[test]
fn an_error_is_what_etherparse_builds_and_no_longer_than_the_rfcs_allow() {
    for len in [0, 5, 3000] {
        let link = || PacketBuilder::ethernet2(Frame::DESTINATION.0, Frame::SOURCE.0);
        let [client, _, server, router] = hosts(false);
        let packet = Frame::udp(client, server, &vec![7; len]).to_vec();
        for (ours, kind) in [
            (
                IcmpError::TimeExceeded,
                Icmpv4Type::TimeExceeded(TimeExceededCode::TtlExceededInTransit),
            ),
            (
                IcmpError::NoRoute,
                Icmpv4Type::DestinationUnreachable(DestUnreachableHeader::Network),
            ),
            (
                IcmpError::HostUnreachable,
                Icmpv4Type::DestinationUnreachable(DestUnreachableHeader::Host),
            ),
            (
                IcmpError::PortUnreachable,
                Icmpv4Type::DestinationUnreachable(DestUnreachableHeader::Port),
            ),
            (
                IcmpError::Prohibited,
                Icmpv4Type::DestinationUnreachable(DestUnreachableHeader::FilterProhibited),
            ),
            (
                IcmpError::TooBig(1400),
                Icmpv4Type::DestinationUnreachable(DestUnreachableHeader::FragmentationNeeded {
                    next_hop_mtu: 1400,
                }),
            ),
        ] {
            let (mut theirs, quote) = (Vec::new(), &packet[14..packet.len().min(14 + 576 - 28)]);
            link()
                .ipv4([198, 51, 100, 1], [10, 0, 0, 2], 64)
                .icmpv4(kind)
                .write(&mut theirs, quote)
                .unwrap();
            assert_eq!(error(ours, router.ip(), &packet), Some(theirs), "{ours:?}");
        }

        let [client, _, server, router] = hosts(true);
        let packet = Frame::udp(client, server, &vec![7; len]).to_vec();
        let octets =
            |end: SocketAddr| end.ip().to_string().parse::<std::net::Ipv6Addr>().unwrap().octets();
        let unreachable = |code| {
            Icmpv6Type::DestinationUnreachable(
                etherparse::icmpv6::DestUnreachableCode::from_u8(code).unwrap(),
            )
        };
        for (ours, kind) in [
            (
                IcmpError::TimeExceeded,
                Icmpv6Type::TimeExceeded(etherparse::icmpv6::TimeExceededCode::HopLimitExceeded),
            ),
            (IcmpError::NoRoute, unreachable(0)),
            (IcmpError::Prohibited, unreachable(1)),
            (IcmpError::HostUnreachable, unreachable(3)),
            (IcmpError::PortUnreachable, unreachable(4)),
            (IcmpError::TooBig(1400), Icmpv6Type::PacketTooBig { mtu: 1400 }),
        ] {
            let (mut theirs, quote) = (Vec::new(), &packet[14..packet.len().min(14 + 1280 - 48)]);
            link()
                .ipv6(octets(router), octets(client), 64)
                .icmpv6(kind)
                .write(&mut theirs, quote)
                .unwrap();
            assert_eq!(error(ours, router.ip(), &packet), Some(theirs), "{ours:?}");
        }
    }
}

#[test]
fn there_is_no_error_where_the_rfcs_forbid_one() {
    let expired = IcmpError::TimeExceeded;
    for (is_ipv6, nobody) in [
        (false, ["224.0.0.1:1", "255.255.255.255:1", "0.0.0.0:1", "127.0.0.1:1"]),
        (true, ["[ff02::1]:1", "[ff0e::5]:1", "[::]:1", "[::1]:1"]),
    ] {
        let [client, _, server, router] = hosts(is_ipv6);
        let (router, udp) = (router.ip(), |from, to| Frame::udp(from, to, &[0; 16]));
        let first = error(expired, router, &udp(client, server).to_vec()).unwrap();
        assert_eq!(error(expired, router, &first), None);
        assert!(
            error(expired, router, &Frame::ping(client.ip(), server.ip(), 1, 2, b"").to_vec())
                .is_some()
        );
        assert_eq!(error(expired, hosts(!is_ipv6)[3].ip(), &udp(client, server).to_vec()), None);
        assert_eq!(
            error(
                expired,
                router,
                &udp(client, server).between(Frame::SOURCE, MacAddr::BROADCAST).to_vec()
            ),
            None
        );
        for nobody in nobody.map(end) {
            assert_eq!(
                [udp(nobody, server), udp(client, nobody)].map(|it| error(
                    expired,
                    router,
                    &it.to_vec()
                )),
                [None, None]
            );
        }
        let to_group = udp(client, end(nobody[0])).to_vec();
        assert_eq!(error(IcmpError::TooBig(1280), router, &to_group), None);
    }
    let [client, _, server, router] = hosts(false);
    let mut later_fragment = Frame::udp(client, server, &[0; 16]).to_vec();
    later_fragment[20..22].copy_from_slice(&[0, 1]);
    assert_eq!(error(expired, router.ip(), &later_fragment), None);
}

#[test]
fn a_translated_packet_and_an_error_about_it_are_those_that_would_have_been_built() {
    for is_ipv6 in [false, true] {
        let [client, public, server, router] = hosts(is_ipv6);
        let kinds: [fn(SocketAddr, SocketAddr) -> Frame<'static>; 3] = [
            |from, to| Frame::udp(from, to, b"odd"),
            |from, to| Frame::tcp(from, to, Tcp::SYN, b""),
            |from, to| Frame::ping(from.ip(), to.ip(), from.port(), 3, b"odd"),
        ];
        for make in kinds {
            let (inside, outside) = (make(client, server).to_vec(), make(public, server).to_vec());
            let mut headers = Headers::parse(inside.clone()).unwrap();
            let flow = headers.connection().unwrap();
            assert!(flow.source == client && headers.translate_source(public));
            assert_eq!(headers.bytes(), outside);

            let [about_inside, about_outside] = [inside, outside]
                .map(|it| error(IcmpError::TooBig(1300), router.ip(), &it).unwrap());
            let mut headers = Headers::parse(about_outside.clone()).unwrap();
            assert_eq!(
                (headers.connection().unwrap().destination, headers.reported_mtu()),
                (public, Some(1300))
            );
            assert!(
                !headers.translate_destination(hosts(!is_ipv6)[0])
                    && headers.bytes() == about_outside
            );
            assert!(headers.translate_destination(client));
            assert_eq!(
                (headers.bytes(), headers.connection()),
                (&about_inside[..], Some(flow.reversed()))
            );

            let mut damaged = about_outside;
            *damaged.last_mut().unwrap() ^= 1;
            assert_eq!(Headers::parse(damaged).unwrap().connection(), None);
        }
    }
}

#[test]
fn a_quote_of_eight_bytes_of_tcp_is_translated() {
    let [client, public, server, _] = hosts(false);
    let about = |from: SocketAddr, to: [u8; 4]| {
        let (mut frame, kind) =
            (Vec::new(), Icmpv4Type::DestinationUnreachable(DestUnreachableHeader::Host));
        let quote = &Frame::tcp(from, server, Tcp::SYN, b"").to_vec()[14..42];
        PacketBuilder::ethernet2([2; 6], [4; 6])
            .ipv4([9; 4], to, 7)
            .icmpv4(kind)
            .write(&mut frame, quote)
            .unwrap();
        Headers::parse(frame).unwrap()
    };
    let mut headers = about(public, [192, 0, 2, 1]);
    assert!(headers.translate_destination(client));
    assert_eq!(headers.bytes(), about(client, [10, 0, 0, 2]).bytes());
    assert_eq!(
        about(public, [192, 0, 2, 9]).connection(),
        None,
        "it went to another than the sender"
    );
}

#[test]
fn an_echo_is_answered_with_a_right_checksum() {
    let [client, _, server, _] = hosts(false);
    let mut headers =
        Headers::parse(Frame::ping(client.ip(), server.ip(), 1, 2, b"abc").ttl(1).to_vec())
            .unwrap();
    assert!(headers.answer_echo() && !headers.answer_echo() && headers.set_echo_id(9));
    let mut theirs = Vec::new();
    let ip = PacketBuilder::ethernet2(Frame::DESTINATION.0, Frame::SOURCE.0).ipv4(
        [203, 0, 113, 7],
        [10, 0, 0, 2],
        64,
    );
    ip.icmpv4_echo_reply(9, 2).write(&mut theirs, b"abc").unwrap();
    assert_eq!(headers.bytes(), theirs);
}

#[test]
fn the_mss_is_lowered_at_any_offset_and_never_raised() {
    for padding in 0..3 {
        let segment = |mss, is_syn| {
            let mut options = vec![TcpOptionElement::Noop; padding];
            options.extend([
                TcpOptionElement::SelectiveAcknowledgementPermitted,
                TcpOptionElement::MaximumSegmentSize(mss),
            ]);
            let tcp =
                PacketBuilder::ethernet2([2; 6], [4; 6]).ipv4([1; 4], [2; 4], 9).tcp(1, 2, 3, 4);
            let mut frame = Vec::new();
            if is_syn { tcp.syn() } else { tcp }
                .options(&options)
                .unwrap()
                .write(&mut frame, b"x")
                .unwrap();
            frame
        };
        for (offered, is_syn, left) in [(1460, true, 1200), (536, true, 536), (1460, false, 1460)] {
            let mut headers = Headers::parse(segment(offered, is_syn)).unwrap();
            assert_eq!(
                (headers.clamp_mss(1200), headers.bytes()),
                (offered != left, &segment(left, is_syn)[..])
            );
        }
    }
}

#[test]
fn neighbour_discovery_is_refused_from_beyond_the_link_or_if_damaged() {
    let [own, target, ..] = hosts(true).map(|end| end.ip());
    let request = Frame::neighbour_request((Frame::SOURCE, own), target, None).unwrap();
    let bytes = request.to_vec();
    let Some(TransportSlice::Icmpv6(icmp)) = SlicedPacket::from_ethernet(&bytes).unwrap().transport
    else {
        panic!()
    };
    assert!(
        icmp.is_checksum_valid(
            bytes[22..38].try_into().unwrap(),
            bytes[38..54].try_into().unwrap()
        )
    );
    assert_eq!(bytes[..6], [0x33, 0x33, 0xff, 0, 0, 1]);

    let heard = NeighbourMessage::parse(&bytes).unwrap();
    assert_eq!(
        (heard.asks_for, heard.address, heard.mac),
        (Some(target), own, Some(Frame::SOURCE))
    );
    let reply =
        NeighbourMessage::parse(&heard.reply(Frame::DESTINATION, true).unwrap().to_vec()).unwrap();
    assert_eq!(
        (reply.asks_for, reply.address, reply.mac, reply.is_solicited),
        (None, target, Some(Frame::DESTINATION), true)
    );

    assert_eq!(NeighbourMessage::parse(&request.ttl(254).to_vec()), None);
    let mut damaged = bytes;
    damaged[70] ^= 1;
    assert_eq!(NeighbourMessage::parse(&damaged), None);
}

/// The RFCs' own words, a token at a time. Each rate divides a second into whole steps of a millisecond.
fn model(profile: Profile, packets: &[(u64, u64, Colour)]) -> Vec<Colour> {
    let (cir, cbs, pir, second, has_peak) = match profile {
        Profile::SingleRate { cir, cbs, ebs } => (cir, cbs, 0, ebs, false),
        Profile::TwoRate { cir, cbs, pir, pbs } => (cir, cbs, pir, pbs, true),
        _ => unreachable!(),
    };
    let (mut tc, mut other) = (cbs, second);
    let colour = |&(milliseconds, size, given): &(u64, u64, Colour)| {
        for _ in 0..milliseconds * cir / 1000 {
            if tc < cbs {
                tc += 1;
            } else if !has_peak && other < second {
                other += 1;
            }
        }
        other = second.min(other + milliseconds * pir / 1000);
        let (colour, from_committed, from_other) = match (has_peak, given) {
            (true, _) if given == Colour::Red || other < size => (Colour::Red, 0, 0),
            (true, _) if given == Colour::Yellow || tc < size => (Colour::Yellow, 0, size),
            (true, _) => (Colour::Green, size, size),
            (false, Colour::Green) if tc >= size => (Colour::Green, size, 0),
            (false, Colour::Green | Colour::Yellow) if other >= size => (Colour::Yellow, 0, size),
            (false, _) => (Colour::Red, 0, 0),
        };
        (tc, other) = (tc - from_committed, other - from_other);
        colour
    };
    packets.iter().map(colour).collect()
}

#[test]
fn a_bucket_loses_nothing_to_rounding_and_survives_extremes() {
    let mut bucket = TokenBucket::new(3, 2);
    let taken =
        (0..=100_000).filter(|&step| bucket.take(1, Duration::from_micros(step * 100))).count();
    assert_eq!(taken, 2 + 30);
    let mut bucket = TokenBucket::new(u64::MAX, u64::MAX);
    assert!(bucket.take(u64::MAX, Duration::MAX) && !bucket.take(1, Duration::ZERO));
}

proptest! {
    #[test]
    fn markers_follow_their_rfcs(
        has_peak: bool,
        packets in prop::collection::vec((0..4_u64, 1..200_u64, prop::sample::select(&[Colour::Green, Colour::Green, Colour::Yellow, Colour::Red][..])), 0..200),
    ) {
        let profile = if has_peak {
            Profile::TwoRate { cir: 20_000, cbs: 300, pir: 40_000, pbs: 400 }
        } else {
            Profile::SingleRate { cir: 40_000, cbs: 200, ebs: 400 }
        };
        let (mut marker, mut now) = (Marker::new(profile), Duration::ZERO);
        let ours: Vec<_> = packets.iter().map(|&(milliseconds, size, colour)| {
            now += Duration::from_millis(milliseconds);
            marker.mark_aware(colour, size, now)
        }).collect();
        prop_assert_eq!(ours, model(profile, &packets));
    }

    #[test]
    fn a_chain_is_split_joined_and_made_contiguous(lens in prop::collection::vec(1..1500_usize, 1..5), at in 0..4000_usize, wanted in 0..2500_usize) {
        let mut config = PoolConfig::new(64);
        config.placement.hugepages = Hugepages::Never;
        let (pool, mut caches) = (Pool::new(config).unwrap(), Caches::default());
        let (cache, bytes) = (caches.of(&pool), (0..lens.iter().sum()).map(|nth: usize| (nth % 251) as u8).collect::<Vec<_>>());
        let mut packet = cache.alloc_copy(&bytes[..lens[0]]).unwrap();
        for len in &lens[1..] {
            let start = packet.len();
            packet.chain(cache.alloc_copy(&bytes[start..start + len]).unwrap()).unwrap();
        }
        // Half the time, between two segments.
        let at = if at % 2 == 0 { lens[0] } else { at };
        let place = packet.range(at, 1).flatten().next().map(std::ptr::from_ref);
        if let Ok(rest) = packet.split_off(at, cache) {
            prop_assert_eq!((packet.to_vec(), rest.to_vec()), (bytes[..at].to_vec(), bytes[at..].to_vec()));
            prop_assert_eq!((packet.len(), rest.len()), (at, bytes.len() - at));
            prop_assert!(at != lens[0] || place == Some(rest.data().as_ptr()), "it was copied");
            packet.chain(rest).unwrap();
        } else {
            prop_assert!(at >= bytes.len());
        }
        let expected = bytes.get(..wanted).filter(|_| wanted <= 2176).ok_or(NoRoom);
        prop_assert_eq!(packet.make_contiguous(wanted), expected);
        prop_assert_eq!((packet.len(), packet.to_vec()), (bytes.len(), bytes));
    }
}
