//! Rules that change frames, that age, and that apply to what is sent.

use std::time::{Duration, Instant};

use pollmode::flow::Rule;
use pollmode::{DropReason, Flags};
use pollmode_testbed::conformance::{Rig, Wire};
use pollmode_testbed::eventually;
use pollmode_testbed::frames::{Frame, ethernet, numbered, sequence, tagged};
use pollmode_testbed::tunnels::{inner, wrapped};

use crate::changes::rule;
use crate::tunnels::{arrivals, ring};

fn after(actions: &str, frame: &[u8]) -> Option<Frame> {
    let mut wire = ring(|_| ());
    wire.receiver.add_rule(rule("eth", actions)).unwrap();
    let arrived = arrivals(&mut wire, &[frame.to_vec()]).pop().map(|(_, packet)| packet.to_vec());
    assert_eq!(wire.receiver.stats().rx.dropped(DropReason::Rule), u64::from(arrived.is_none()));
    arrived
}

fn udp(is_ipv6: bool, [source, destination]: [u8; 2], ttl: u8, ports: [u16; 2]) -> Frame {
    let ip = if is_ipv6 {
        ethernet().ipv6([source; 16], [destination; 16], ttl)
    } else {
        ethernet().ipv4([source; 4], [destination; 4], ttl)
    };
    let mut frame = Vec::new();
    ip.udp(ports[0], ports[1]).write(&mut frame, b"some payload").unwrap();
    frame
}

#[test]
fn a_rewritten_frame_is_the_one_that_would_have_been_built() {
    let [v4, v6] = [false, true].map(|is_ipv6| udp(is_ipv6, [1, 2], 9, [3, 4]));
    let ports = "set_tp_src port 30 / set_tp_dst port 40";
    let all = format!(
        "set_ipv4_src ipv4_addr 5.5.5.5 / set_ipv4_dst ipv4_addr 6.6.6.6 / set_ipv6_src ipv6_addr {} / \
         set_ipv6_dst ipv6_addr {} / set_ttl ttl_value 70 / dec_ttl / {ports}",
        ["707"; 8].join(":"),
        ["808"; 8].join(":")
    );
    assert_eq!(after(&all, &v4), Some(udp(false, [5, 6], 69, [30, 40])));
    assert_eq!(after(&all, &v6), Some(udp(true, [7, 8], 69, [30, 40])));
    assert_eq!(
        after("dec_ttl / dec_ttl", &udp(false, [1, 2], 1, [3, 4])),
        Some(udp(false, [1, 2], 0, [3, 4]))
    );

    let modify = |field, value, width| {
        format!(
            "modify_field op set dst_type {field} src_type value src_value {value} width {width}"
        )
    };
    let fields = [
        modify("ipv4_dst", "09090909", 32),
        modify("udp_port_src", "0102", 16),
        modify("tcp_port_dst", "0050", 16),
        modify("ipv6_hoplimit", "01", 8),
    ];
    assert_eq!(after(&fields.join(" / "), &v4), Some(udp(false, [1, 9], 9, [258, 4])));

    let macs = after(
        "set_mac_src mac_addr 02:00:00:00:00:01 / mac_swap / set_mac_src mac_addr 04:00:00:00:00:02",
        &v4,
    );
    assert_eq!(macs, Some([&[2, 0, 0, 0, 0, 1, 4, 0, 0, 0, 0, 2], &v4[12..]].concat()));
    let tags = "of_push_vlan ethertype 0x8100 / of_set_vlan_vid vlan_vid 7 / of_push_vlan ethertype 0x88a8 / of_set_vlan_pcp vlan_pcp 5";
    assert_eq!(after(tags, &v4), Some(tagged(&tagged(&v4, 0x8100, 7), 0x88a8, 0xa007)));
    assert_eq!(after("of_pop_vlan / of_pop_vlan", &tagged(&v4, 0x9100, 7)), Some(v4));
}

#[test]
fn a_frame_without_the_header_stays_and_one_that_cannot_be_changed_is_dropped() {
    let (frame, set) = (inner(1, b""), "set_ipv4_dst ipv4_addr 1.1.1.1");
    let not_ip = [&frame[..12], &[0x88, 0xb5], &[7; 50]].concat();
    assert_eq!(
        after(&format!("{set} / vxlan_decap / of_set_vlan_vid vlan_vid 1"), &not_ip),
        Some(not_ip)
    );
    assert_eq!(after(set, &frame[..40]), None);
    let encap = "vxlan_encap ip-src ::1 ip-dst ::2";
    assert!(
        after(encap, &frame).is_some() && after(&format!("{encap} / {encap}"), &frame).is_none()
    );
    assert_eq!(after("raw_decap size 50", &frame), None);
}

#[test]
fn a_later_group_sees_what_was_in_the_tunnel() {
    let (mut wire, frames) = (ring(|port| port.rx_queues = 2), [inner(1, b""), inner(2, b"")]);
    let mut later = rule("ipv4 / tcp src is 2", "queue index 1");
    later.group = 1;
    let unwrap = "raw_decap size 58 / raw_encap eth src is 02:aa:00:00:00:01 dst is 02:bb:00:00:00:02 type is 0x800 / end_set";
    let rules = [
        rule("vxlan", "vxlan_decap / jump group 1"),
        rule("gtpu", &format!("{unwrap} / jump group 1")),
        later,
    ];
    wire.receiver.set_rules(rules).unwrap();
    for kind in ["vxlan", "gtp"] {
        let arrived = arrivals(&mut wire, &frames.each_ref().map(|frame| wrapped(kind, frame)));
        assert!(
            arrived
                .iter()
                .any(|(queue, packet)| (*queue, packet.to_vec()) == (1, frames[1].clone()))
        );
        assert!(
            arrived.len() == 2
                && arrived.iter().all(|(_, packet)| frames.contains(&packet.to_vec()))
        );
    }
}

crate::on_each_rig!(a_tag_that_the_port_strips_is_rewritten_first);

fn a_tag_that_the_port_strips_is_rewritten_first(rig: &Rig, _: &str) {
    let (mut wire, frame) = (Wire::new(rig, |port| port.strip_vlan = true), numbered(0, 60));
    wire.receiver.add_rule(rule("vlan vid is 5", "of_set_vlan_vid vlan_vid 6")).unwrap();
    let (mut burst, mut arrived) = (wire.burst(&[tagged(&frame, 0x8100, 0x2005)]), Vec::new());
    eventually("it has come", || {
        wire.send(&mut burst);
        arrived = wire.poll(0, 1);
        !arrived.is_empty()
    });
    assert_eq!((arrived[0].to_vec(), arrived[0].stripped_vlan()), (frame, Some(0x2006)));
}

fn egress(text: &str) -> Rule {
    format!("egress pattern {text} / end").parse().unwrap()
}

crate::on_each_rig!(egress_rules_see_frames_as_they_leave);

fn egress_rules_see_frames_as_they_leave(rig: &Rig, _: &str) {
    let mut wire = Wire::new(rig, |_| ());
    let sender = wire.sender.clone();
    let dropping = sender.add_rule(egress("udp src is 1001 / end actions count / drop")).unwrap();
    sender.add_rule(egress("vlan vid is 5 / end actions of_set_vlan_vid vlan_vid 6")).unwrap();
    let frames = sequence(3, 60);
    for round in 1..=2 {
        let mut burst = wire.burst(&frames);
        burst[2].set_vlan_to_insert(5);
        burst[2].insert_flags(Flags::FILL_CHECKSUMS);
        assert_eq!(wire.pass(burst, 32, 2), [frames[0].clone(), tagged(&frames[2], 0x8100, 6)]);
        assert_eq!(sender.rule_hits(dropping).unwrap().packets, round);
        assert_eq!(sender.stats().tx.dropped(DropReason::Rule), round);
        sender.stop();
        sender.start().unwrap();
        eventually("the link is up", || sender.info().link_up);
    }
    sender.clear_rules();
    assert_eq!(wire.carry(&frames), frames);
    let error = sender.add_rule(egress("eth / end actions queue index 0")).unwrap_err();
    assert!(error.to_string().contains("`queue` cannot be used"), "{error}");
}

#[test]
fn only_a_rule_that_nothing_matches_ages() {
    let mut wire = ring(|_| ());
    let start = Instant::now();
    let [busy, idle] = [("udp", 3), ("tcp", 3)].map(|(pattern, seconds)| {
        wire.receiver.add_rule(rule(pattern, &format!("age timeout {seconds}"))).unwrap()
    });
    eventually("one has aged", || {
        wire.carry(&[numbered(0, 60)]);
        !wire.receiver.aged_rules().is_empty()
    });
    assert!(start.elapsed() >= Duration::from_secs(3));
    assert_eq!(wire.receiver.aged_rules(), [idle]);
    eventually("both have aged", || wire.receiver.aged_rules() == [busy, idle]);
    wire.carry(&[inner(1, b"")]);
    eventually("one is in use again", || wire.receiver.aged_rules() == [busy]);
}
