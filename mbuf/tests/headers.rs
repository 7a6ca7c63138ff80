//! Header parsing and checksums, against `etherparse`.

use etherparse::checksum::Sum16BitWords;
use etherparse::{
    IpFragOffset, IpHeaders, IpNumber, Ipv4Header, Ipv6Extensions, Ipv6FragmentHeader, Ipv6Header,
    Ipv6RawExtHeader, PacketBuilder, VlanId,
};
use pollmode_mbuf::header::{
    FiveTuple, FlowKey, Fragment, Header, Headers, Layout, Network, Udp, protocol,
};
use pollmode_mbuf::{Burst, Caches, Flags, Hugepages, Mbuf, Pool, PoolConfig, checksum};
use proptest::prelude::*;

/// Buffers of an odd size, so that chains put segments at odd offsets.
fn packet(frame: &[u8]) -> Mbuf {
    let mut config = PoolConfig::new(16);
    (config.buffer_size, config.placement.hugepages) = (128 + 301, Hugepages::Never);
    Caches::default().of(&Pool::new(config).unwrap()).alloc_copy(frame).unwrap()
}

fn network(frame: &[u8]) -> Network {
    Layout::parse(frame).unwrap().network.unwrap()
}

fn ipv4(change: impl FnOnce(&mut Ipv4Header)) -> IpHeaders {
    let mut header = Ipv4Header::new(0, 64, IpNumber::UDP, [10, 0, 0, 1], [10, 9, 8, 7]).unwrap();
    change(&mut header);
    IpHeaders::Ipv4(header, etherparse::Ipv4Extensions::default())
}

fn ipv6(extensions: Ipv6Extensions) -> IpHeaders {
    IpHeaders::Ipv6(
        Ipv6Header { source: [1; 16], destination: [0xfe; 16], ..Default::default() },
        extensions,
    )
}

fn frame(tags: u8, ip: IpHeaders, tcp: bool, payload: &[u8]) -> Vec<u8> {
    let (link, id) = (PacketBuilder::ethernet2([2; 6], [4; 6]), VlanId::try_new(5).unwrap());
    let network = match tags {
        0 => link.ip(ip),
        1 => link.single_vlan(id).ip(ip),
        _ => link.double_vlan(id, id).ip(ip),
    };
    let mut frame = Vec::new();
    if tcp {
        network.tcp(1000, 2000, 7, 100).write(&mut frame, payload).unwrap();
    } else {
        network.udp(1000, 2000).write(&mut frame, payload).unwrap();
    }
    frame
}

fn any_ip() -> impl Strategy<Value = IpHeaders> {
    let extension =
        |units: usize| Ipv6RawExtHeader::new_raw(IpNumber::UDP, &vec![0; 6 + 8 * units]).unwrap();
    prop_oneof![
        (0..=10_usize).prop_map(|words| ipv4(
            |header| header.options = vec![1; 4 * words][..].try_into().unwrap()
        )),
        (prop::option::of(0..4_usize), prop::option::of(0..4_usize)).prop_map(
            move |(hops, options)| {
                ipv6(Ipv6Extensions {
                    hop_by_hop_options: hops.map(extension),
                    destination_options: options.map(extension),
                    ..Default::default()
                })
            }
        ),
    ]
}

proptest! {
    #[test]
    fn finds_the_headers_and_restores_the_checksums(
        tags in 0..3_u8, ip in any_ip(), tcp: bool,
        payload in prop::collection::vec(any::<u8>(), 0..1500), padding in 0..9_usize,
    ) {
        let mut frame = frame(tags, ip, tcp, &payload);
        let end = frame.len();
        frame.resize(end + padding, 0x55);
        let network = network(&frame);
        let transport = network.whole_transport().unwrap();
        prop_assert_eq!((network.offset, network.end), (14 + 4 * usize::from(tags), end));
        prop_assert_eq!(transport.offset + if tcp { 20 } else { 8 }, end - payload.len());
        prop_assert_eq!(Udp::at(&frame, transport.offset).unwrap().destination_port.get(), 2000);

        let is_v4 = frame[network.offset] >> 4 == 4;
        let verdicts = |ip: Flags, l4: Flags| if is_v4 { ip | l4 } else { l4 };
        let mut packet = packet(&frame);
        prop_assert_eq!(checksum::verify(&packet, &network), verdicts(Flags::IP_CHECKSUM_GOOD, Flags::L4_CHECKSUM_GOOD));

        let field = transport.offset + if tcp { 16 } else { 6 };
        packet.data_mut()[field] = if frame[field] == 0x40 { 0x41 } else { 0x40 };
        packet.data_mut()[network.offset + 10] ^= u8::from(is_v4);
        prop_assert_eq!(checksum::verify(&packet, &network), verdicts(Flags::IP_CHECKSUM_BAD, Flags::L4_CHECKSUM_BAD));

        checksum::fill_ip(packet.data_mut(), &network);
        prop_assert!(checksum::fill_transport(&mut packet, &network));
        prop_assert_eq!(packet.to_vec(), frame);
    }

    #[test]
    fn damaged_frames_never_panic_and_keep_their_payload(
        tags in 0..3_u8, ip in any_ip(), tcp: bool, cut in 0..260_usize,
        damage in prop::collection::vec((12..120_usize, any::<u8>()), 0..4),
    ) {
        let mut frame = frame(tags, ip, tcp, &[0xaa; 120]);
        for (offset, byte) in damage {
            frame[offset] = byte;
        }
        frame.truncate(cut);
        if let Some(network) = Layout::parse(&frame).and_then(|layout| layout.network) {
            let mut packet = packet(&frame);
            checksum::verify(&packet, &network);
            checksum::fill_ip(packet.data_mut(), &network);
            checksum::fill_transport(&mut packet, &network);
            let changed = packet.data().iter().zip(&frame).filter(|(new, old)| new != old).count();
            prop_assert!(changed <= 4, "only two checksum fields may change");
        }
    }
}

#[test]
fn fragments_are_recognised_and_their_checksums_left_alone() {
    for (offset, expected) in [(0, Fragment::First), (185, Fragment::Later)] {
        let offset = IpFragOffset::try_new(offset).unwrap();
        let v4 = ipv4(|header| (header.fragment_offset, header.more_fragments) = (offset, true));
        let fragment = Some(Ipv6FragmentHeader::new(IpNumber::UDP, offset, true, 1));
        for ip in [v4, ipv6(Ipv6Extensions { fragment, ..Default::default() })] {
            let frame = frame(0, ip, false, &[9; 64]);
            let network = network(&frame);
            assert_eq!(network.fragment, expected);
            assert_eq!(network.transport.is_some(), expected == Fragment::First);
            assert!(!checksum::fill_transport(&mut packet(&frame), &network));
        }
    }
}

#[test]
fn a_partial_sctp_checksum_is_a_crc() {
    let mut frame = frame(0, ipv4(|_| ()), false, &[0; 24]);
    frame[23] = protocol::SCTP;
    frame[34..].fill(0);
    let mut packet = packet(&frame);
    assert!(checksum::fill_partial(&mut packet, 34, 8));
    // RFC 3720, B.4: the CRC-32C of 32 zero bytes.
    assert_eq!(packet.data()[42..46], [0xaa, 0x36, 0x91, 0x8a]);
    assert!(!checksum::fill_partial(&mut packet, 60, 6));
}

/// A valid frame, mostly of a common shape, with a few of its headers' bytes changed, and perhaps cut or padded.
fn any_frame() -> impl Strategy<Value = Vec<u8>> {
    let ip = prop_oneof![3 => Just(ipv4(|_| ())), 3 => Just(ipv6(Ipv6Extensions::default())), 1 => any_ip()];
    let byte = prop_oneof![any::<u8>(), 0..64_u8, Just(0xff)];
    let changes = prop::collection::vec((12..76_usize, byte), 0..3);
    let payload = prop_oneof![9 => 0..8_usize, 1 => 200..400_usize];
    let resizing = prop_oneof![3 => Just(0), 1 => -60..10_isize];
    ((0..3_u8, ip, any::<bool>(), payload), changes, resizing).prop_map(
        |((tags, ip, tcp, payload), changes, resizing)| {
            let mut frame = frame(tags, ip, tcp, &vec![7; payload]);
            for (at, byte) in changes {
                let at = at % frame.len();
                frame[at] = byte;
            }
            frame.resize(frame.len().saturating_add_signed(resizing), 0xee);
            frame
        },
    )
}

/// Buffers that have held a valid frame, so that a parser which read past a packet's end would be misled.
fn used_buffers(buffer_size: u16) -> (Pool, Caches) {
    let mut config = PoolConfig::new(1024);
    (config.buffer_size, config.placement.hugepages) = (buffer_size, Hugepages::Never);
    let (pool, mut caches) = (Pool::new(config).unwrap(), Caches::default());
    let old = frame(0, ipv4(|_| ()), false, &[0; 8]);
    let mut burst = Burst::new(128);
    while burst.push(caches.of(&pool).alloc_copy(&old).unwrap()).is_ok() {}
    caches.free(&mut burst);
    (pool, caches)
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(600))]

    #[test]
    fn a_burst_is_parsed_as_each_of_its_packets_would_be(
        frames in prop::collection::vec(any_frame(), 0..80),
        parsed_earlier in 0..80_usize,
        room in prop_oneof![Just(301_u16), Just(74), Just(73)],
    ) {
        let ((pool, mut caches), mut burst) = (used_buffers(128 + room), Burst::new(80));
        for (nth, frame) in frames.iter().enumerate() {
            if nth == parsed_earlier {
                burst.parse();
            }
            burst.push(caches.of(&pool).alloc_copy(frame).unwrap()).unwrap();
        }
        let keys = burst.parse().keys().to_vec();
        prop_assert_eq!(keys.len(), frames.len());
        for ((mut parsed, frame), key) in burst.parse().drain().zip(&frames).zip(keys) {
            let mut alone = caches.of(&pool).alloc_copy(frame).unwrap();
            let expected = alone.parse();
            let layout = expected.as_ref().map(|headers| *headers.layout()).map_err(|&cause| cause);
            prop_assert_eq!(parsed.headers().map(|headers| *headers.layout()), layout);
            let flow = expected.as_ref().ok().and_then(Headers::five_tuple);
            prop_assert_eq!((key, *parsed.key()), flow.map_or_else(Default::default, |flow| (flow.into(), flow.into())));
            prop_assert_eq!(key.five_tuple(), flow);
            prop_assert_eq!(key.reversed().five_tuple(), flow.map(FiveTuple::reversed));
            let is_bad = expected.is_ok_and(|headers| {
                let start = &frame[headers.layout().link_len..];
                headers.ipv4().is_some_and(|ip| {
                    let sum = Sum16BitWords::new().add_slice(&start[..ip.header_len()]);
                    sum.ones_complement() != 0
                })
            });
            prop_assert_eq!(parsed.has_bad_checksum(), is_bad);
        }
    }
}

#[test]
fn a_cards_verdict_on_the_checksum_is_taken() {
    for tags in 0..3 {
        let (mut damaged, mut burst) = (frame(tags, ipv4(|_| ()), false, b"hello"), Burst::new(3));
        damaged[24 + 4 * usize::from(tags)] ^= 1;
        for flags in [Flags::IP_CHECKSUM_GOOD, Flags::empty(), Flags::FILL_IP_CHECKSUM] {
            let mut packet = packet(&damaged);
            packet.insert_flags(flags);
            burst.push(packet).unwrap();
        }
        let verdicts: Vec<_> = burst.parse().drain().map(|each| each.has_bad_checksum()).collect();
        assert_eq!(verdicts, [false, true, false]);
    }
}

#[test]
fn a_burst_is_parsed_again_after_any_change() {
    let changes: [fn(&mut Burst); 6] = [
        |burst| burst.edit_headers(|frame| frame[37] ^= 1),
        |burst| burst[1].data_mut()[37] ^= 1,
        |burst| drop(burst.pop_front()),
        |burst| drop(burst.drain().next()),
        |burst| drop(burst.parse().drain().next()),
        |burst| burst.filter_from(1, |packet| (packet.data()[37] != 1).then_some(packet)),
    ];
    for change in changes {
        let mut burst = Burst::new(3);
        for port in 0..3 {
            let mut frame = frame(0, ipv4(|_| ()), false, b"hello");
            frame[37] = port;
            burst.push(packet(&frame)).unwrap();
        }
        burst.parse();
        change(&mut burst);
        let keys = burst.parse().keys().to_vec();
        let flows = burst.iter_mut().map(|packet| packet.parse().unwrap().five_tuple());
        assert!(keys.len() >= 2 && flows.eq(keys.iter().map(FlowKey::five_tuple)));
    }
}

#[test]
fn the_headers_of_a_parsed_packet_follow_a_change_to_it() {
    let mut burst = Burst::new(1);
    burst.push(packet(&frame(0, ipv4(|_| ()), false, b"hello"))).unwrap();
    let mut parsed = burst.parse().drain().next().unwrap();
    parsed.push_vlan(0x8100, 7).unwrap();
    let headers = parsed.headers().unwrap();
    assert_eq!((headers.layout().link_len, headers.payload().len()), (18, 5));
}
