//! All that reads or changes a frame's headers.

use std::net::{Ipv4Addr, Ipv6Addr};

use etherparse::PacketBuilder;
use pollmode_fuzz::Input;
use pollmode_rss::flow::{Hits, Matcher, PatternFilter, Prepared, parse_pattern};
use pollmode_rss::{Connections, SoftRss};
use pollmode_testbed::tunnels;
use pollmode_txq::{CutAt, Segmenter};

use crate::driver::Backing;
use crate::drivers::common::frame::Mtu;
use crate::drivers::common::offload::SegmentTotals;
use crate::drivers::common::vnet_header::{self, OffloadRequest};
use crate::header::{
    Frame, Headers, IcmpError, Layout, MacAddr, NeighbourMessage, Tunnel, TunnelKind,
    TunnelProtocol,
};
use crate::{Burst, Cache, Caches, Flags, Mbuf, RssConfig, RssFields, checksum};

fn tunnel(is_old: bool) -> Tunnel {
    let end = if is_old { Ipv4Addr::new(192, 0, 2, 1).into() } else { Ipv6Addr::LOCALHOST.into() };
    Tunnel::new((MacAddr([2; 6]), end), (MacAddr([4; 6]), end))
}

/// Before each frame come a size for its pieces, and a virtio header.
fn examples(cache: &mut Cache) -> Vec<Vec<u8>> {
    let mut frames = Vec::new();
    for (is_old, protocol) in
        [true, false].into_iter().flat_map(|old| (0..3).map(move |nth| (old, nth)))
    {
        let (link, mut frame, payload) =
            (PacketBuilder::ethernet2([2; 6], [4; 6]), Vec::new(), [7; 90]);
        let ip = if is_old { link.ipv4([1; 4], [2; 4], 9) } else { link.ipv6([1; 16], [2; 16], 9) };
        match protocol {
            0 => ip.udp(1, 2).write(&mut frame, &payload),
            1 => ip.tcp(1, 2, 3, 4).write(&mut frame, &payload),
            _ if is_old => ip.icmpv4_echo_request(1, 2).write(&mut frame, &payload),
            _ => ip.icmpv6_echo_request(1, 2).write(&mut frame, &payload),
        }
        .unwrap();
        for wrapping in 0..4 {
            let mut packet = cache.alloc_copy(&frame).unwrap();
            match wrapping {
                1 => packet.push_vlan(0x8100, 5).unwrap(),
                2 => packet.push_vxlan(&tunnel(is_old), 6).unwrap(),
                3 => packet.push_gre(&tunnel(is_old), Some(7)).unwrap(),
                _ => {}
            }
            let mut frame = packet.to_vec();
            let header = vnet_header::delegate(&mut frame.clone(), Some(40)).unwrap_or_default();
            frame.splice(..0, [40, 0].into_iter().chain(header));
            frames.push(frame);
        }
    }
    let inner = tunnels::inner(1, &[7; 90]);
    let nested = tunnels::KINDS.iter().fold(inner.clone(), |frame, (kind, _)| {
        if ["vxlan", "gtp", "gre", "geneve", "ipip"].contains(kind) {
            tunnels::wrapped(kind, &frame)
        } else {
            frame
        }
    });
    let others = tunnels::KINDS
        .map(|(kind, _)| tunnels::wrapped(kind, &inner))
        .into_iter()
        .chain([nested, tunnels::sctp(1, 2, 3)])
        .chain([true, false].into_iter().flat_map(|is_old| {
            let (own, about) = (tunnel(is_old).source, Headers::parse(&inner).unwrap());
            let error = Frame::icmp_error(IcmpError::TooBig(9), own.1, &about);
            error
                .into_iter()
                .chain(Frame::neighbour_request(own, own.1, None))
                .map(Vec::from)
                .collect::<Vec<_>>()
        }));
    frames.extend(others.map(|frame| [&[40; 1][..], &[0; 11], &frame].concat()));
    frames
}

fn look_inside(frame: &[u8]) {
    let Some(layout) = Layout::parse(frame) else { return };
    let mut end = 0;
    for tunnel in layout.encapsulations(frame) {
        assert!(
            end <= tunnel.offset
                && tunnel.offset <= tunnel.payload
                && tunnel.payload <= frame.len()
        );
        end = tunnel.payload;
    }
    if let Some(inner) = Headers::parse(frame).ok().as_ref().and_then(Headers::inner) {
        let _ = (
            format!("{inner:?}"),
            inner.payload(),
            inner.sctp(),
            inner.inner().map(|it| it.five_tuple()),
        );
    }
}

/// Rules that look at every kind of field, and make every kind of change.
fn matcher() -> Matcher {
    let mut matcher = Matcher::default();
    let rules = [
        "ingress pattern vxlan / eth / vlan / ipv4 / tcp flags is 2 / end actions drop",
        "ingress pattern gtpu / ipv4 / end actions raw_decap size 58 / raw_encap eth / mpls / end_set / jump group 1",
        "ingress pattern end actions vxlan_decap / nvgre_decap / dec_ttl / set_ipv6_dscp dscp_value 1 / jump group 1",
        "group 1 ingress pattern end actions of_pop_vlan / raw_encap eth / ipv6 / udp / gtpu / end_set / rss level 2",
    ];
    for (slot, rule) in (0..).zip(rules) {
        matcher.insert(
            slot,
            &Prepared::new(&format!("{rule} / end").parse().unwrap(), slot, 4).unwrap(),
        );
    }
    matcher
}

fn verdict(packet: &Mbuf) -> Option<Flags> {
    Layout::parse(packet.data())?.network.map(|network| checksum::verify(packet, &network))
}

fn rewrite(packet: &mut Mbuf) {
    let Some(network) = Layout::parse(packet.data()).and_then(|layout| layout.network) else {
        return;
    };
    checksum::fill_ip(packet.data_mut(), &network);
    let could = checksum::can_fill_transport(packet, &network);
    assert_eq!(checksum::fill_transport(packet, &network), could);
    let before = verdict(packet);
    assert!(!could || before.unwrap().contains(Flags::L4_CHECKSUM_GOOD));

    let Ok(mut headers) = packet.parse() else { return };
    let _ = (format!("{headers:?}"), headers.payload(), headers.vlan(), headers.five_tuple());
    _ = headers.set_source("198.51.100.1:7".parse().unwrap());
    _ = headers.set_destination("[2001:db8::1]:8".parse().unwrap());
    _ = headers.set_source_port(9);
    _ = headers.take_hop();
    headers.turn_around();
    let _ = (
        headers.clamp_mss(9),
        headers.take_hop_within(68),
        headers.fragment(),
        headers.answer_echo(),
    );
    for end in ["198.51.100.1:7", "[2001:db8::1]:8"]
        .map(|end| end.parse::<std::net::SocketAddr>().unwrap())
    {
        let had = headers.connection().is_some_and(|flow| flow.source.is_ipv4() == end.is_ipv4());
        assert_eq!([headers.translate_source(end), headers.translate_destination(end)], [had; 2]);
        let _ = Frame::icmp_error(IcmpError::TimeExceeded, end.ip(), &headers)
            .map(|error| error.to_vec());
    }
    assert_eq!(verdict(packet), before, "a change spoilt a checksum");
}

fn wrap_and_unwrap(packet: &mut Mbuf, frame: &[u8]) {
    let tunnel = tunnel(frame.len().is_multiple_of(2));
    if packet.push_vxlan(&tunnel, 6).is_ok() {
        assert_eq!(packet.pop_vxlan(), Some(6));
    }
    if packet.push_gre(&tunnel, None).is_ok() {
        assert_eq!(packet.pop_gre(), Some(None));
    }
    if packet.push_vlan(0x8100, 5).is_ok() {
        assert_eq!(packet.pop_vlan(), Some(5));
    }
    assert_eq!(packet.to_vec(), frame);
    let _ = (packet.pop_vlan(), packet.pop_vxlan(), packet.pop_gre(), packet.pop_tunnel());
    let _ = packet.pop_tunnel_as(TunnelKind::Geneve);
    if frame.len().is_multiple_of(3) {
        packet.set_segment_size(9);
    }
    let _ = tunnel.prepare(TunnelProtocol::GtpU(1)).unwrap().push(packet);
}

fn cut(frame: &[u8], place: CutAt, size: u16, cache: &mut Cache) {
    let Some(mut segmenter) = Segmenter::at(place, frame, frame.len(), size) else { return };
    for _ in 0..segmenter.remaining().min(8) {
        let piece = segmenter.next_piece(frame, cache).unwrap();
        assert!(piece.len() <= segmenter.longest_piece());
        assert!(!verdict(&piece).is_some_and(|flags| {
            flags.intersects(Flags::IP_CHECKSUM_BAD | Flags::L4_CHECKSUM_BAD)
        }));
    }
}

#[test]
fn fuzz_headers() {
    let pools = [2048, 100].map(|room| super::pool(512, room, Backing::Private));
    let (mut caches, mut segmented) = (Caches::default(), SegmentTotals::default());
    let soft_rss = SoftRss::new(&RssConfig::new(RssFields::all()), 4).unwrap();
    let filter =
        PatternFilter::new(&parse_pattern("eth / vlan / ipv6 / tcp dst is 2 / end").unwrap())
            .unwrap();
    let (matcher, mut connections) = (matcher(), [false, true].map(Connections::new));
    pollmode_fuzz::bytes(20_000, examples(caches.of(&pools[0])), |input| {
        let mut input = Input::new(input);
        let (size, header, frame) =
            (u16::from_le_bytes(input.array()), input.array(), input.rest());
        let _ = (filter.passes(frame), vnet_header::delegate(&mut frame.to_vec(), Some(size)));
        look_inside(frame);
        let _ = NeighbourMessage::parse(frame).map(|message| message.reply(MacAddr([2; 6]), true));
        for pool in &pools {
            let cache = caches.of(pool);
            let mut packets = crate::Burst::new(3);
            while packets.push(cache.alloc_copy(frame).unwrap()).is_ok() {}
            connections.iter_mut().for_each(|known| known.hash(&packets, &mut [None; 3]));
            soft_rss.set_hashes(&mut packets, 0);
            let mut parsed = packets.parse().drain().next().map(|mut packet| {
                (packet.headers().map(|headers| *headers.layout()), packet.into_mbuf())
            });
            let (layout, alone) = parsed.as_mut().unwrap();
            assert_eq!(*layout, alone.parse().map(|headers| *headers.layout()));
            let _ = format!("{packets:?}");
            rewrite(&mut packets[0]);
            let _ = cache.alloc_copy(frame).unwrap().fragment(size, 1, cache, &mut Burst::new(8));
            wrap_and_unwrap(&mut packets[1], frame);
            let (mut alone, mut verdicts) = (Burst::new(1), Vec::new());
            alone.push(cache.alloc_copy(frame).unwrap()).unwrap();
            matcher.classify(&mut alone, 0, false, &mut [Hits::default(); 4], &mut verdicts);
            matcher.spread(&mut alone, 0, &[0], &mut verdicts);
            for place in
                [CutAt::Outermost, CutAt::Innermost(6), CutAt::Innermost(17), CutAt::Inside]
            {
                cut(frame, place, size, cache);
            }
            let arrival = (frame, OffloadRequest::read(&header));
            let _ = segmented.offloads(Mtu(Some(1500))).deliver(
                arrival,
                &mut Burst::new(4),
                cache,
                |_| Ok(()),
            );
        }
    });
}
