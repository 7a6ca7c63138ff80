//! Patterns beyond the five-tuple, and RSS through tunnels.

use std::collections::BTreeSet;

use etherparse::{ArpOperation, ArpPacket, EtherType, IpNumber, PacketBuilder};
use pollmode::header::{Encapsulation, Headers, Layout};
use pollmode::{DropReason, Mbuf, PortConfig, Rss, RssConfig, RssFields, RssFunction, RssOnly};
use pollmode_testbed::conformance::{Rig, Wire};
use pollmode_testbed::frames::{Frame, ethernet, numbered, tagged, toeplitz};
use pollmode_testbed::tunnels::{KINDS, inner, sctp, wrapped};

use crate::changes::rule;

pub fn ring(change: impl FnOnce(&mut PortConfig)) -> Wire {
    Wire::new(&crate::rig("ring").unwrap(), change)
}

/// What arrives of `frames`, each with its queue.
pub fn arrivals(wire: &mut Wire, frames: &[Frame]) -> Vec<(usize, Mbuf)> {
    let mut burst = wire.burst(frames);
    assert_eq!(wire.send(&mut burst), frames.len());
    let queues = 0..wire.receiver.info().config.rx_queues.into();
    let rounds = queues.clone().chain(queues);
    rounds.flat_map(|queue| wire.poll(queue, 512).into_iter().map(move |it| (queue, it))).collect()
}

/// The positions of the `frames` that match `pattern`.
fn matching(pattern: &str, frames: &[Frame]) -> Vec<usize> {
    let mut wire = ring(|_| ());
    wire.receiver.add_rule(rule(pattern, "flag")).unwrap();
    let packets = arrivals(&mut wire, frames);
    assert_eq!(packets.len(), frames.len());
    (0..frames.len()).filter(|&nth| packets[nth].1.mark().is_some()).collect()
}

#[test]
fn each_tunnel_is_told_from_the_others_and_seen_into() {
    let frames: Vec<_> = [5000, 5001]
        .into_iter()
        .flat_map(|port| KINDS.map(|(kind, _)| wrapped(kind, &inner(port, b"data"))))
        .chain([inner(5000, b"data")])
        .collect();
    for (nth, (kind, outer)) in KINDS.into_iter().enumerate() {
        let pattern =
            format!("{outer} / ipv4 dst is 10.0.0.2 ttl is 7 / tcp src is 5000 flags is 2");
        assert_eq!(matching(&pattern, &frames), [nth], "{kind}");
        assert_eq!(
            matching(&pattern.replace("is 42", "is 43").replace(".2.1", ".2.9"), &frames),
            [0; 0],
            "{kind}"
        );

        let headers = Headers::parse(&frames[nth][..]).unwrap();
        let carried = headers.inner().unwrap();
        assert_eq!(carried.five_tuple().unwrap().source.to_string(), "10.0.0.1:5000", "{kind}");
        assert_eq!(carried.payload(), b"data");
    }
    assert_eq!(matching("ipv4 / tcp src is 5000", &frames), [frames.len() - 1]);
}

#[test]
fn nesting_is_followed_up_to_its_limit() {
    let mut frame = inner(1, b"");
    for depth in 1..=6 {
        frame = wrapped("vxlan", &frame);
        let followed = Layout::parse(&frame).unwrap().encapsulations(&frame).count();
        assert_eq!(followed, depth.min(Encapsulation::MAX_DEPTH));
    }
}

#[test]
fn each_rarer_field_is_matched() {
    let (v4, v6) =
        (|| ethernet().ipv4([1; 4], [2; 4], 9), || ethernet().ipv6([1; 16], [2; 16], 33));
    let mut frames = vec![Vec::new(); 5];
    v4().icmpv4_echo_request(1234, 77).write(&mut frames[0], &[]).unwrap();
    v6().icmpv6_echo_reply(1, 2).write(&mut frames[1], &[]).unwrap();
    frames[1][14..18].copy_from_slice(&[0x6a, 0xb1, 0x23, 0x45]);
    v4().write(&mut frames[2], IpNumber(50), &[0, 0, 1, 2, 0, 0, 0, 1]).unwrap();
    let arp = ArpPacket::new(
        1.into(),
        EtherType::IPV4,
        ArpOperation::REPLY,
        &[2; 6],
        &[10, 0, 0, 1],
        &[4; 6],
        &[10, 0, 0, 2],
    );
    PacketBuilder::ethernet2([2; 6], [4; 6]).arp(arp.unwrap()).write(&mut frames[3]).unwrap();
    v4().tcp(1, 2, 3, 4).syn().ack(1).write(&mut frames[4], &[]).unwrap();
    frames.extend([
        sctp(2905, 3868, 70_000),
        tagged(&tagged(&numbered(0, 60), 0x8100, 0x5007), 0x9100, 0xa005),
    ]);
    for (nth, right, wrong) in [
        (0, "icmp type is 8 code is 0 ident is 1234 seq is 77", "icmp seq is 78"),
        (1, "icmp6 type is 129 code is 0", "icmp type is 129"),
        (1, "ipv6 tc is 0xab flow is 0x12345 hop is 33", "ipv6 tc is 0xba"),
        (2, "esp spi is 258", "esp spi is 1"),
        (
            3,
            "arp_eth_ipv4 opcode is 2 spa is 10.0.0.1 tpa is 10.0.0.2 sha is 02:02:02:02:02:02 tha is 04:04:04:04:04:04",
            "arp_eth_ipv4 opcode is 0",
        ),
        (4, "tcp flags spec 0x10 flags mask 0x10", "tcp flags is 0x10"),
        (5, "sctp src is 2905 dst spec 3000 dst last 4000 tag is 70000", "sctp src is 0"),
        (
            6,
            "vlan pcp is 5 dei is 0 vid is 5 / vlan pcp is 2 dei is 1 / ipv4 / udp",
            "vlan pcp is 2",
        ),
    ] {
        assert_eq!(
            (matching(right, &frames), matching(wrong, &frames)),
            (vec![nth], vec![]),
            "{right}"
        );
    }
}

/// The first `len` bytes of the IPv4 datagram at `start`, as a fragment.
fn first_fragment(frame: &[u8], start: usize, len: usize) -> Frame {
    let mut frame = frame[..start + 20 + len].to_vec();
    frame[start + 2..start + 4].copy_from_slice(&(20 + len as u16).to_be_bytes());
    frame[start + 6] = 0x20;
    frame
}

#[test]
fn fragments_do_not_get_past_a_drop() {
    let (mut wire, syn) = (ring(|_| ()), inner(9, &[0; 100]));
    for pattern in ["tcp flags is 2", "vxlan / ipv4 / tcp dst is 80", "sctp dst is 2"] {
        wire.receiver.add_rule(rule(pattern, "drop")).unwrap();
    }
    let mut later = rule("tcp dst is 80", "drop");
    later.group = 1;
    wire.receiver.add_rule(later).unwrap();
    wire.receiver.add_rule(rule("nvgre", "nvgre_decap / jump group 1")).unwrap();
    let spared = first_fragment(&wrapped("geneve", &syn), 14, 104);
    let frames = [
        first_fragment(&syn, 14, 24),
        // It has its ports, and not its flags.
        first_fragment(&syn, 14, 8),
        first_fragment(&wrapped("vxlan", &syn), 14, 104),
        wrapped("vxlan", &first_fragment(&syn, 14, 24)),
        first_fragment(&sctp(1, 2, 3), 14, 16),
        first_fragment(&wrapped("nvgre", &syn), 14, 104),
        spared.clone(),
    ];
    assert!(arrivals(&mut wire, &frames).iter().map(|(_, it)| it.to_vec()).eq([spared]));
    assert_eq!(wire.receiver.stats().rx.dropped(DropReason::Rule), 6);
}

fn hash_of(change: impl FnOnce(&mut RssConfig), frame: Frame) -> Option<u32> {
    let mut rss = RssConfig::new(RssFields::all());
    change(&mut rss);
    let mut wire = ring(|port| (port.rx_queues, port.rss) = (4, Rss::Toeplitz(rss)));
    arrivals(&mut wire, &[frame])[0].1.hash()
}

#[test]
fn rss_sees_past_labels_and_into_tunnels_if_asked() {
    let frame = inner(5000, b"");
    let (input, own) = (&frame[26..38], Some(toeplitz(&frame[26..38])));
    assert_eq!(hash_of(|_| (), tagged(&frame, 0x9100, 5)), own);
    for (kind, _) in KINDS {
        let is_only_labelled = ["mpls", "pppoe"].contains(&kind);
        assert_eq!(hash_of(|_| (), wrapped(kind, &frame)) == own, is_only_labelled, "{kind}");
        assert_eq!(hash_of(|rss| rss.options.inner = true, wrapped(kind, &frame)), own, "{kind}");
    }
    let nested = wrapped("pppoe", &wrapped("gtp", &frame));
    assert_eq!(hash_of(|rss| rss.options.inner = true, nested), own);

    let only = |only| hash_of(|rss| rss.options.only = only, frame.clone());
    assert_eq!(only(RssOnly::L3_SRC), Some(toeplitz(&[&input[..4], &input[8..]].concat())));
    assert_eq!(
        only(RssOnly::L3_DST | RssOnly::L4_DST),
        Some(toeplitz(&[&input[4..8], &input[10..]].concat()))
    );
    assert_eq!(only(RssOnly::all()), own);
    assert_eq!(
        hash_of(|rss| rss.options.function = RssFunction::SimpleXor, frame.clone()),
        Some(0x0a00_0001 ^ 0x0a00_0002 ^ 0x1388_0050)
    );
}

crate::on_each_rig!(a_rule_on_one_protocol_spares_the_others);

fn a_rule_on_one_protocol_spares_the_others(rig: &Rig, _: &str) {
    let (own, others) = (sctp(1, 2, 3), [numbered(0, 60), wrapped("gre", &inner(1, b""))]);
    for item in ["sctp", "esp", "icmp", "icmp6", "arp_eth_ipv4", "vxlan", "nvgre", "mpls", "pppoes"]
    {
        let mut wire = Wire::new(rig, |_| ());
        wire.receiver.add_rule(rule(&format!("eth / {item}"), "drop")).unwrap();
        let sent = [&[[&own[..], &[0; 10]].concat()], &others[..]].concat();
        let (burst, spared) = (wire.burst(&sent), &sent[usize::from(item == "sctp")..]);
        assert_eq!(wire.pass(burst, 32, spared.len()), spared, "{item}");
    }
}

crate::on_each_rig!(inner_flows_of_one_tunnel_reach_every_queue);

fn inner_flows_of_one_tunnel_reach_every_queue(rig: &Rig, _: &str) {
    let mut rss = RssConfig::new(RssFields::all());
    rss.options.inner = true;
    let mut wire = Wire::new(rig, |port| (port.rx_queues, port.rss) = (4, Rss::Toeplitz(rss)));
    let frames: Vec<_> = (0..32).map(|port| wrapped("gtp", &inner(port, b""))).collect();
    let (mut burst, mut seen) = (wire.burst(&frames), Vec::new());
    pollmode_testbed::eventually("all have come", || {
        wire.send(&mut burst);
        for queue in 0..4 {
            seen.extend(wire.poll(queue, 32).iter().map(|packet| (queue, packet.to_vec())));
        }
        seen.len() == frames.len()
    });
    assert!(seen.iter().all(|(queue, frame)| *queue == toeplitz(&frame[70..82]) as usize % 4));
    assert_eq!(seen.iter().map(|(queue, _)| queue).collect::<BTreeSet<_>>().len(), 4);
}

#[test]
fn a_rule_spreads_by_its_own_function_and_level() {
    let (frame, mut rss) = (inner(5000, b""), RssConfig::new(RssFields::IP));
    rss.table = Some(vec![3]);
    let mut wire = ring(|port| (port.rx_queues, port.rss) = (4, Rss::Toeplitz(rss)));
    let mut outcome = |action: &str, frame: Frame| {
        wire.receiver.set_rules([rule("eth", action)]).unwrap();
        let (queue, packet) = arrivals(&mut wire, &[frame]).remove(0);
        (queue, packet.hash().unwrap())
    };
    let hash = toeplitz(&frame[26..38]);
    assert_eq!(
        outcome("rss level 2 types tcp end", wrapped("vxlan", &frame)),
        (hash as usize % 4, hash)
    );
    assert_eq!(outcome("rss types tcp end queues end func toeplitz", frame.clone()), (3, hash));
    assert_eq!(
        outcome("rss types ip l3-src-only end func simple_xor", frame.clone()),
        (1, 0x0a00_0001)
    );
    let mut back = Headers::parse(frame.clone()).unwrap();
    back.turn_around();
    let symmetric = "rss types tcp end func symmetric_toeplitz";
    let folded = toeplitz(&[0, 0, 0, 3, 0, 0, 0, 3, 0x13, 0xd8, 0x13, 0xd8]);
    assert_eq!(outcome(symmetric, frame.clone()).1, folded);
    assert_eq!(outcome(symmetric, frame), outcome(symmetric, back.bytes().to_vec()));
}
