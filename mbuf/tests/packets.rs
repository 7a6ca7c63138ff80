//! Parsing, building, rewriting and tunnels, against `etherparse`.

use std::net::{IpAddr, SocketAddr};

use etherparse::{PacketBuilder, SlicedPacket, TransportSlice};
use pollmode_mbuf::header::{
    FiveTuple, Frame, Headers, MacAddr, Malformed, Tcp, Tunnel, TunnelError,
};
use pollmode_mbuf::{Burst, Caches, Flags, Hugepages, Mbuf, Pool, PoolConfig};
use proptest::prelude::*;

fn pool() -> Pool {
    let mut config = PoolConfig::new(64);
    config.placement.hugepages = Hugepages::Never;
    Pool::new(config).unwrap()
}

fn packet(frame: &[u8]) -> Mbuf {
    Caches::default().of(&pool()).alloc_copy(frame).unwrap()
}

#[derive(Clone, Copy, Debug)]
enum Kind {
    Udp,
    Tcp,
    Ping,
}

/// What etherparse builds.
fn theirs(kind: Kind, [from, to]: [SocketAddr; 2], ttl: u8, payload: &[u8]) -> Vec<u8> {
    let link = PacketBuilder::ethernet2(Frame::SOURCE.0, Frame::DESTINATION.0);
    let ip = match (from.ip(), to.ip()) {
        (IpAddr::V4(from), IpAddr::V4(to)) => link.ipv4(from.octets(), to.octets(), ttl),
        (IpAddr::V6(from), IpAddr::V6(to)) => link.ipv6(from.octets(), to.octets(), ttl),
        _ => unreachable!(),
    };
    let mut frame = Vec::new();
    match kind {
        Kind::Udp => ip.udp(from.port(), to.port()).write(&mut frame, payload),
        Kind::Tcp => ip.tcp(from.port(), to.port(), 7, 65535).ack(9).write(&mut frame, payload),
        Kind::Ping if from.is_ipv4() => ip.icmpv4_echo_request(7, 9).write(&mut frame, payload),
        Kind::Ping => ip.icmpv6_echo_request(7, 9).write(&mut frame, payload),
    }
    .unwrap();
    frame
}

fn ours(kind: Kind, [from, to]: [SocketAddr; 2], payload: &[u8]) -> Frame<'_> {
    match kind {
        Kind::Udp => Frame::udp(from, to, payload),
        Kind::Tcp => Frame::tcp(from, to, Tcp::ACK, payload).sequence(7, 9),
        Kind::Ping => Frame::ping(from.ip(), to.ip(), 7, 9, payload),
    }
}

fn kinds() -> impl Strategy<Value = Kind> {
    prop_oneof![Just(Kind::Udp), Just(Kind::Tcp), Just(Kind::Ping)]
}

fn ends() -> impl Strategy<Value = [SocketAddr; 4]> {
    prop_oneof![
        any::<[([u8; 4], u16); 4]>().prop_map(|ends| ends.map(SocketAddr::from)),
        any::<[([u8; 16], u16); 4]>().prop_map(|ends| ends.map(SocketAddr::from)),
    ]
}

fn payloads() -> impl Strategy<Value = Vec<u8>> {
    prop::collection::vec(any::<u8>(), 0..200)
}

fn query() -> Vec<u8> {
    theirs(
        Kind::Udp,
        ["192.0.2.1:5000", "192.0.2.2:53"].map(|end| end.parse().unwrap()),
        64,
        b"query",
    )
}

proptest! {
    #[test]
    fn frames_are_built_as_etherparse_builds_them(kind in kinds(), [a, b, ..] in ends(), payload in payloads()) {
        let (frame, expected) = (ours(kind, [a, b], &payload).ttl(3), theirs(kind, [a, b], 3, &payload));
        prop_assert_eq!(&frame.to_vec(), &expected);
        let mut packet = Caches::default().of(&pool()).alloc_frame(&frame.vlan(5)).unwrap();
        prop_assert_eq!((packet.pop_vlan(), packet.to_vec()), (Some(5), expected));
        prop_assert_eq!(packet.parse().unwrap().payload().to_vec(), payload);
    }

    #[test]
    fn a_rewritten_frame_is_the_one_that_was_built_so(kind in kinds(), [a, b, c, d] in ends(), payload in payloads()) {
        let mut headers = Headers::parse(theirs(kind, [a, b], 2, &payload)).unwrap();
        if matches!(kind, Kind::Ping) {
            prop_assert!(!headers.set_source(c) && !headers.set_destination_port(1));
            prop_assert!(headers.set_source_ip(c.ip()) && headers.set_destination_ip(d.ip()));
        } else {
            prop_assert!(headers.set_source(c) && headers.set_destination(d));
            let flow = headers.five_tuple().unwrap();
            prop_assert_eq!(flow, FiveTuple { source: c, destination: d, ..flow });
        }
        prop_assert!(headers.take_hop() && !headers.take_hop());
        prop_assert_eq!(headers.bytes(), theirs(kind, [c, d], 1, &payload));
        headers.turn_around();
        prop_assert_eq!(&headers.bytes()[12..], &theirs(kind, [d, c], 1, &payload)[12..]);
    }

    #[test]
    fn no_bytes_make_anything_panic(
        kind in kinds(), [a, b, c, _] in ends(), len in 0..110_usize, tunnel in 0..3,
        damage in prop::collection::vec((12..110_usize, prop_oneof![any::<u8>(), 0..3_u8, 43..45_u8]), 0..4),
    ) {
        let mut wrapped = packet(&theirs(kind, [a, b], 9, &[1; 40]));
        let outer = Tunnel::new((Frame::SOURCE, a.ip()), (Frame::SOURCE, b.ip()));
        match tunnel {
            1 => wrapped.push_vxlan(&outer, 1).unwrap(),
            2 => wrapped.push_gre(&outer, Some(1)).unwrap(),
            _ => {}
        }
        let mut frame = wrapped.to_vec();
        damage.iter().filter_map(|&(at, byte)| frame.get_mut(at).map(|old| *old = byte)).count();
        for frame in [&frame[..], &frame[..len.min(frame.len())]] {
            let mut packet = packet(frame);
            prop_assert!(format!("{packet:?}").contains("bytes"), "{packet:?}");
            if let Ok(mut headers) = packet.parse() {
                prop_assert!(headers.payload().len() <= frame.len() - 14);
                let _ = (headers.set_source(c), headers.set_destination_ip(c.ip()), headers.take_hop());
                headers.turn_around();
            }
            let _ = (packet.pop_vxlan(), packet.pop_gre(), packet.push_vxlan(&outer, 1));
        }
    }

    #[test]
    fn tunnels_carry_a_frame_whole_and_never_move_it([a, b, ..] in ends(), payload in payloads(), key in 0..1_u32 << 24) {
        let inner = theirs(Kind::Tcp, [b, a], 9, &payload);
        let tunnel = Tunnel::new((Frame::SOURCE, a.ip()), (Frame::DESTINATION, b.ip()));
        let mut packet = packet(&inner);
        let place = packet.data().as_ptr();

        packet.push_vxlan(&tunnel, key).unwrap();
        let wrapped = packet.to_vec();
        let Some(TransportSlice::Udp(udp)) = SlicedPacket::from_ethernet(&wrapped).unwrap().transport else { panic!() };
        let carried = [&[8, 0, 0, 0][..], &(key << 8).to_be_bytes(), &inner].concat();
        let mut expected = theirs(Kind::Udp, [(a.ip(), udp.source_port()).into(), (b.ip(), 4789).into()], 64, &carried);
        if a.is_ipv4() {
            expected[40..42].fill(0);
        }
        prop_assert!(wrapped == expected && udp.source_port() >= 49152);
        packet.extend(b"padding").unwrap();
        prop_assert_eq!((packet.pop_gre(), packet.pop_vxlan()), (None, Some(key)));

        for key in [None, Some(key)] {
            packet.push_gre(&tunnel, key).unwrap();
            prop_assert_eq!((packet.pop_vxlan(), packet.pop_gre()), (None, Some(key)));
        }
        prop_assert_eq!((packet.data().as_ptr(), packet.to_vec()), (place, inner));
    }
}

#[test]
fn each_fault_names_its_header_and_padding_is_no_fault() {
    let parse = |frame: &[u8]| Headers::parse(frame).map(|headers| headers.payload().len());
    let with = |at: usize, byte| [&query()[..at], &[byte], &query()[at + 1..]].concat();
    assert_eq!(parse(&[query(), vec![0; 13]].concat()), Ok(5));
    assert_eq!(parse(&query()[..13]), Err(Malformed::Ethernet));
    assert_eq!(parse(&with(12, 0x81)[..17]), Err(Malformed::Ethernet));
    for wrong in [&query()[..33], &query()[..46], &with(14, 0x44), &with(17, 19), &with(17, 0)] {
        assert_eq!(parse(wrong), Err(Malformed::Ip));
    }
    assert_eq!([parse(&with(17, 27)), parse(&with(23, 6))], [Err(Malformed::Transport); 2]);
    assert_eq!([0, 7, 14].map(|len| parse(&with(39, len))), [Err(Malformed::Transport); 3]);
    assert_eq!(parse(&with(39, 9)), Ok(1));

    let mut uncut = packet(&with(17, 0));
    uncut.set_segment_size(2);
    assert_eq!(uncut.parse().unwrap().payload(), b"query");
}

#[test]
fn a_later_fragments_payload_follows_all_its_extensions() {
    let ends = ["[2001:db8::1]:1", "[2001:db8::2]:2"].map(|end| end.parse().unwrap());
    let mut frame = theirs(Kind::Udp, ends, 9, &[0; 12])[..54].to_vec();
    frame[20] = 0;
    frame.extend([44, 0, 1, 4, 0, 0, 0, 0].iter().chain(&[17, 0, 0, 8, 0, 0, 0, 1]).chain(b"data"));
    assert_eq!(Headers::parse(frame).unwrap().payload(), b"data");
}

#[test]
fn gre_is_laid_out_as_rfc_2890_says() {
    let tunnel = Tunnel::new(
        (Frame::SOURCE, [192, 0, 2, 1].into()),
        (Frame::DESTINATION, [192, 0, 2, 2].into()),
    );
    let wrapped = |gre: &[u8]| {
        let link = PacketBuilder::ethernet2(Frame::SOURCE.0, Frame::DESTINATION.0);
        let (ip, mut frame) = (link.ipv4([192, 0, 2, 1], [192, 0, 2, 2], 64), Vec::new());
        ip.write(&mut frame, etherparse::IpNumber::GRE, &[gre, &query()].concat()).unwrap();
        frame
    };
    let mut ours = packet(&query());
    ours.push_gre(&tunnel, Some(0x0102_0304)).unwrap();
    assert_eq!(ours.to_vec(), wrapped(&[0x20, 0, 0x65, 0x58, 1, 2, 3, 4]));

    let mut all_options =
        packet(&wrapped(&[0xb3, 0xf8, 0x65, 0x58, 9, 9, 0, 0, 0, 0, 0, 7, 9, 9, 9, 9]));
    assert_eq!((all_options.pop_gre(), all_options.to_vec()), (Some(Some(7)), query()));
    for refused in [[0x40, 0], [0x08, 0], [0, 1]] {
        assert_eq!(packet(&wrapped(&[refused[0], refused[1], 0x65, 0x58])).pop_gre(), None);
    }
}

#[test]
fn a_rewrite_leaves_alone_what_has_no_checksum_or_is_of_another_version() {
    let mut unchecked = query();
    unchecked[40..42].fill(0);
    let mut headers = Headers::parse(unchecked.clone()).unwrap();
    assert!(!headers.set_source("[::1]:1".parse().unwrap()) && headers.bytes() == unchecked);
    assert!(headers.set_source("10.0.0.1:1".parse().unwrap()));
    assert_eq!(headers.udp().unwrap().checksum.get(), 0);

    let mut later_fragment = query();
    later_fragment[20..22].copy_from_slice(&[0, 1]);
    let mut headers = Headers::parse(later_fragment.clone()).unwrap();
    assert!(headers.set_source_ip([10, 0, 0, 1].into()) && !headers.set_source_port(1));
    assert!(headers.is_fragment() && headers.payload() == &later_fragment[34..]);

    let mut headers = Headers::parse(query()).unwrap();
    for port in 0..=u16::MAX {
        assert!(headers.set_source_port(port) && headers.udp().unwrap().checksum.get() != 0);
    }
}

#[test]
fn a_tunnel_finishes_checksums_first_and_refuses_what_it_cannot_carry() {
    let end = (MacAddr::BROADCAST, "2001:db8::1".parse().unwrap());
    let (tunnel, mut unfinished) = (Tunnel::new(end, end), packet(&query()));
    assert_eq!(packet(&[0; 13]).push_vxlan(&tunnel, 1), Err(TunnelError::TooShort));
    assert_eq!(packet(&[0; 13]).push_gre(&tunnel, None), Err(TunnelError::TooShort));
    unfinished.write_at(40, &[1, 2]).unwrap();
    unfinished.insert_flags(Flags::FILL_L4_CHECKSUM);
    assert_eq!(unfinished.push_vxlan(&tunnel, 1 << 24), Err(TunnelError::Vni));
    unfinished.push_vxlan(&tunnel, 1).unwrap();
    assert_eq!(unfinished.push_vxlan(&tunnel, 1), Err(TunnelError::NoHeadroom));
    assert!(unfinished.flags().is_empty() && unfinished.data().ends_with(&query()));
    let (mut uncut, end) = (packet(&query()), (MacAddr::BROADCAST, [192, 0, 2, 1].into()));
    uncut.set_segment_size(100);
    let twice = [0; 2].map(|_| uncut.push_gre(&Tunnel::new(end, end), None));
    assert_eq!(twice, [Ok(()), Err(TunnelError::Unsegmented)]);
    assert_eq!(packet(&vec![0; 65535]).push_gre(&tunnel, None), Err(TunnelError::TooLong));
}

#[test]
fn debug_reads_like_a_line_of_tcpdump() {
    let (asker, target) = ([192, 0, 2, 1].into(), [192, 0, 2, 2].into());
    let request =
        Headers::parse(Frame::arp_request(Frame::SOURCE, asker, target).to_vec()).unwrap();
    let reply = Frame::arp_reply(request.arp().unwrap(), Frame::DESTINATION).vlan(7);
    assert_eq!(
        [
            format!("{request:?}"),
            format!("{:?}", packet(&reply.to_vec())),
            format!("{:?}", packet(&query()))
        ],
        [
            "02:00:00:00:00:01 > FF:FF:FF:FF:FF:FF, ARP who has 192.0.2.2, tell 192.0.2.1",
            "Mbuf(46 bytes, 02:00:00:00:00:02 > 02:00:00:00:00:01, VLAN 7, ARP 192.0.2.2 is at 02:00:00:00:00:02)",
            "Mbuf(47 bytes, 02:00:00:00:00:01 > 02:00:00:00:00:02, UDP 192.0.2.1:5000 > 192.0.2.2:53)",
        ]
    );
}

#[test]
fn a_filter_that_panics_loses_no_buffer() {
    let (pool, mut burst) = (pool(), Burst::new(8));
    Caches::default().of(&pool).alloc_burst(&mut burst, 60);
    burst.iter_mut().zip(0..).for_each(|(packet, serial)| packet.set_user(serial));
    let filter = std::panic::AssertUnwindSafe(|| {
        burst.filter_from(1, |packet| {
            assert!(packet.user() < 4, "on purpose");
            (packet.user() != 2).then_some(packet)
        });
    });
    assert!(std::panic::catch_unwind(filter).is_err());
    assert_eq!(burst.drain().map(|packet| packet.user()).collect::<Vec<_>>(), [0, 1, 3, 5, 6, 7]);
    assert_eq!(pool.available(), 64);
}

#[test]
fn a_wire_length_and_a_time_do_not_disturb_each_other() {
    let time = std::time::Duration::new(u32::MAX.into(), 999_999_999);
    for missing in [1, 65_535, 65_536, 262_143] {
        let mut truncated = packet(&[0; 96]);
        truncated.set_time(time / 2);
        truncated.set_wire_len(96 + missing);
        assert_eq!(truncated.time(), Some(time / 2));
        truncated.set_time(time);
        truncated.set_segment_size(10);
        truncated.prepend(4).unwrap();
        assert_eq!(
            (truncated.wire_len(), truncated.time(), truncated.segment_size()),
            (100 + missing, Some(time), None)
        );
        truncated.set_wire_len(100);
        assert_eq!((truncated.wire_len(), truncated.flags()), (100, Flags::TIME));
    }
}
