//! Tunnels and rewrites in the model's mlx5. It must deliver what software does, on the same queues.

use etherparse::PacketBuilder;
use pollmode::flow::{Place, Rule};
use pollmode::{MacFilter, Rss, RssConfig, RssFields};
use pollmode_testbed::conformance::{Rig, Wire};
use pollmode_testbed::frames::{Frame, ethernet};
use pollmode_testbed::tunnels::{KINDS, inner, wrapped};
use pollmode_testbed::{eventually, require, softnic};

const QUEUES: usize = 4;
/// Software runs this, and no frame here matches it.
const BYSTANDER: &str =
    "priority 9 ingress pattern eth / ipv4 / esp spi is 1 / end actions count / end";

fn wire(rig: &Rig) -> Wire {
    let wire = Wire::new(rig, |port| {
        (port.rx_queues, port.rss) =
            (QUEUES as u16, Rss::Toeplitz(RssConfig::new(RssFields::all())));
    });
    wire.receiver.set_filter(MacFilter::promiscuous()).unwrap();
    wire
}

/// TCP, UDP and ARP over both versions of IP, bare and in each tunnel that the card knows, and what only looks like those.
fn frames() -> Vec<Frame> {
    let mut bare = Vec::new();
    for port in 1000..1008 {
        bare.push(inner(port, &[7; 20]));
        let builders = [
            ethernet().ipv4([10, 0, 0, 1], [10, 0, 0, 2], 0),
            ethernet().ipv6([1; 16], [2; 16], 9),
        ];
        for ip in builders {
            ip.udp(port, 80).write(bare.push_mut(Vec::new()), &[7; 30]).unwrap();
        }
    }
    let mut frames = bare.clone();
    bare.push([&bare[0][..12], &[8, 6], &[0; 46]].concat());
    for kind in ["vxlan", "vxlan6", "nvgre"] {
        frames.extend(bare.iter().map(|frame| wrapped(kind, frame)));
    }
    // A mark of congestion around a packet that can take one. Neither side looks at these checksums.
    for (port, kind) in (1000..1012).zip(["vxlan", "vxlan6", "nvgre"].into_iter().cycle()) {
        let mut carried = inner(port, &[7; 20]);
        carried[15] |= 2;
        frames.push_mut(wrapped(kind, &carried))[15] |= if kind == "vxlan6" { 0x30 } else { 3 };
    }
    frames.extend((1000..1008).map(|port| wrapped("gre", &inner(port, &[7; 20]))));
    let others = KINDS.iter().filter(|(kind, _)| ["geneve", "gtp", "ipip"].contains(kind));
    frames.extend(others.map(|(kind, _)| wrapped(kind, &bare[0])));
    let no_vxlan = PacketBuilder::ethernet2([2; 6], [4; 6]).ipv4([1; 4], [2; 4], 9).udp(1, 4789);
    no_vxlan.write(frames.push_mut(Vec::new()), &[0; 40]).unwrap();
    frames
}

/// Each frame that arrives, with its queue and its mark, in order.
fn arrivals(wire: &mut Wire, frames: &[Frame]) -> Vec<(Frame, usize, Option<u32>)> {
    let (mut burst, mut arrived) = (wire.burst(frames), Vec::new());
    eventually("every frame arrives", || {
        wire.send(&mut burst);
        for queue in 0..QUEUES {
            arrived.extend(
                wire.poll(queue, 64).iter().map(|packet| (packet.to_vec(), queue, packet.mark())),
            );
        }
        arrived.len() == frames.len()
    });
    arrived.sort();
    arrived
}

fn rule(pattern: &str, actions: &str) -> Rule {
    format!("ingress pattern {pattern} / end actions {actions} / end").parse().unwrap()
}

#[test]
fn the_card_does_what_software_does() {
    let (mut card, mut software) =
        (wire(&require!(crate::rig("direct"))), wire(&require!(crate::rig("ring"))));
    let (frames, all) = (frames(), "rss types ip udp tcp end");
    let untouched = arrivals(&mut software, &frames);
    for (pattern, actions) in [
        ("udp / vxlan vni is 42", "mark id 5 / queue index 3"),
        ("udp / vxlan / eth / ipv4 / tcp src is 1003", "mark id 5 / queue index 2"),
        ("udp / vxlan vni is 42", &format!("{all} level 2")),
        ("udp / vxlan / eth / ipv6", "rss types udp end queues 1 2 3 end level 2"),
        ("gre / ipv4", &format!("{all} level 2")),
        ("gre / gre_key value is 42", "mark id 6 / queue index 1"),
        ("nvgre tni is 42", &format!("{all} level 2")),
        ("udp / vxlan vni is 42", &format!("vxlan_decap / {all}")),
        (
            "nvgre tni is 42 / eth / ipv4 / tcp dst is 80",
            "nvgre_decap / set_tp_dst port 81 / set_ttl ttl_value 3 / queue index 1",
        ),
        (
            "eth",
            "set_mac_src mac_addr 02:01:02:03:04:05 / set_mac_dst mac_addr 02:06:07:08:09:0a / queue index 2",
        ),
        (
            "ipv4 dst is 10.0.0.2 / udp dst is 80",
            &format!("set_ipv4_dst ipv4_addr 10.9.8.7 / set_ipv4_src ipv4_addr 1.2.3.4 / {all}"),
        ),
        ("ipv4 / tcp", "set_ipv4_dscp dscp_value 46 / queue index 1"),
        (
            "ipv6 / udp dst is 80",
            &format!(
                "set_ipv6_src ipv6_addr 2001:db8:1:2:3:4:5:6 / set_ipv6_dst ipv6_addr 2001:db8::9 / set_ipv6_dscp dscp_value 10 / set_ttl ttl_value 2 / {all}"
            ),
        ),
        (
            "udp dst is 80",
            &format!("set_tp_src port 9 / set_tp_src port 7 / set_tp_dst port 8 / {all}"),
        ),
    ] {
        let case = format!("{pattern}: {actions}");
        software.receiver.set_rules([rule(pattern, actions)]).unwrap();
        let expected = arrivals(&mut software, &frames);
        assert!(expected != untouched, "{case} changes nothing");
        card.receiver.clear_rules();
        let id = card.receiver.add_rule(rule(pattern, actions)).unwrap();
        assert!(arrivals(&mut card, &frames) == expected, "{case}");
        card.receiver.add_rule(BYSTANDER.parse().unwrap()).unwrap();
        assert_eq!(card.receiver.rule(id).unwrap().place, Place::Device, "{case}");
        assert!(arrivals(&mut card, &frames) == expected, "{case}, beside a rule in software");
    }
}

#[test]
fn software_keeps_what_the_card_would_do_differently() {
    let card = wire(&require!(crate::rig("direct")));
    for (pattern, actions, reason) in [
        ("udp / vxlan", "queue index 1", "without its identifier"),
        ("udp / gtpu teid is 1", "queue index 1", "other than VXLAN and GRE"),
        ("gre / gre_key value is 0 / ipv4", "queue index 1", "a key of 0"),
        ("udp / vxlan vni is 1 / eth / ipv4 / tcp flags is 2", "queue index 1", "so rare a field"),
        ("ipv4", "rss level 2", "that the pattern names"),
        ("ipv4", "dec_ttl / queue index 1", "`dec_ttl`"),
        ("eth", "set_ttl ttl_value 1 / queue index 1", "`set_ttl`"),
        ("ipv4 / udp", "set_ipv4_dst ipv4_addr 1.1.1.1 / queue index 1", "`set_ipv4_dst`"),
        ("ipv4 / udp", "set_tp_dst port 1 / queue index 1", "`set_tp_dst`"),
        ("ipv4 / udp dst is 4789", "vxlan_decap / queue index 1", "`vxlan_decap`"),
        ("ipv4", "set_ttl ttl_value 1 / mark id 1 / queue index 1", "both mark and rewrite"),
    ] {
        card.receiver.set_rules([rule(pattern, actions)]).unwrap();
        let place = card.receiver.rule(0).unwrap().place;
        assert!(
            matches!(&place, Place::Software(Some(why)) if why.contains(reason)),
            "{pattern}: {place:?}"
        );
    }
    let mut rewriting = rule("ipv4", "set_ttl ttl_value 1 / queue index 1");
    rewriting.priority = 1;
    card.receiver.set_rules([rewriting]).unwrap();
    assert_eq!(card.receiver.rule(0).unwrap().place, Place::Device);
    card.receiver.add_rule(rule("ipv4 / udp dst is 53", "drop")).unwrap();
    assert_ne!(
        card.receiver.rule(0).unwrap().place,
        Place::Device,
        "first fragments would get past the drop"
    );
}

#[test]
fn a_frame_in_the_ring_is_not_rewritten_again_when_its_rule_moves_to_software() {
    let mut card = wire(&require!(crate::rig("direct")));
    let mut decapsulation = rule("udp / vxlan vni is 42", "vxlan_decap / queue index 1");
    decapsulation.priority = 1;
    let id = card.receiver.add_rule(decapsulation).unwrap();
    let once = wrapped("vxlan", &inner(1, &[7; 20]));
    let mut burst = card.burst(&[wrapped("vxlan", &once)]);
    let before = card.sender.stats().tx.packets;
    eventually("it has left", || {
        card.send(&mut burst);
        card.poll(0, 64).is_empty() && card.sender.stats().tx.packets > before
    });
    card.receiver.add_rule(rule("ipv4 / udp src is 9", "count")).unwrap();
    assert_ne!(card.receiver.rule(id).unwrap().place, Place::Device);
    let mut arrived = Vec::new();
    eventually("it arrives", || {
        arrived.extend(card.poll(1, 64).iter().map(|packet| (packet.to_vec(), packet.mark())));
        !arrived.is_empty()
    });
    assert_eq!(arrived, [(once, None)]);
}

#[test]
fn a_card_that_refuses_an_action_leaves_the_rule_to_software() {
    let mut card = wire(&require!(crate::rig("direct")));
    // This makes the parent, so that the next call is the action's.
    card.receiver.add_rule(rule("udp / vxlan vni is 1", "queue index 1")).unwrap();
    softnic::command("fail 1");
    let id = card
        .receiver
        .add_rule(rule("udp / vxlan vni is 42", "vxlan_decap / queue index 1"))
        .unwrap();
    assert_ne!(card.receiver.rule(id).unwrap().place, Place::Device);
    assert_eq!(softnic::failed_call().unwrap(), "mlx5dv_create_flow_action_packet_reformat");
    let frame = inner(1, &[7; 20]);
    assert_eq!(arrivals(&mut card, &[wrapped("vxlan", &frame)]), [(frame, 1, None)]);
}
