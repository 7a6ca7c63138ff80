//! Changing rules and RSS under traffic, and where rules run.

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};

use pollmode::flow::{Place, Rule};
use pollmode::{Burst, MacFilter, Port, Rss, RssConfig, RssFields, RssKey, Steering};
use pollmode_testbed::conformance::{Rig, Wire};
use pollmode_testbed::eventually;
use pollmode_testbed::frames::{self, addressed, numbered};

pub fn rule(pattern: &str, actions: &str) -> Rule {
    format!("ingress pattern {pattern} / end actions {actions} / end").parse().unwrap()
}

fn at_priority(priority: u32, mut rule: Rule) -> Rule {
    rule.priority = priority;
    rule
}

/// Runs `change` again and again while another thread sends and receives. Each frame must come just once.
fn under_traffic(mut wire: Wire, mut change: impl FnMut(&Port, u32)) {
    const WINDOW: u32 = 64;
    let (port, is_done, received) =
        (wire.receiver.clone(), AtomicBool::new(false), AtomicU32::new(0));
    let destinations = [port.info().mac.0, [0xff; 6], [1, 0, 0x5e, 0, 0, 1]];
    let carry = || {
        let (mut copies, mut burst, mut arrived) = (Vec::<u8>::new(), Burst::new(8), 0);
        loop {
            let ends = is_done.load(Ordering::Relaxed);
            if burst.is_empty() && !ends && copies.len() as u32 - arrived < WINDOW {
                let serials = (copies.len() as u32..).take(4);
                let frames = serials.map(|serial| {
                    addressed(&numbered(serial, 60), destinations[serial as usize % 3])
                });
                burst = wire.burst(&frames.collect::<Vec<_>>());
                copies.extend([0; 4]);
            }
            wire.send(&mut burst);
            for frame in wire.poll_all(32) {
                copies[frames::serial(&frame) as usize] += 1;
                assert_eq!(copies[frames::serial(&frame) as usize], 1, "a frame came twice");
                arrived += 1;
            }
            received.store(arrived, Ordering::Relaxed);
            if ends {
                break;
            }
        }
        eventually("every frame has come", || {
            wire.send(&mut burst);
            wire.poll_all(32).iter().for_each(|frame| copies[frames::serial(frame) as usize] += 1);
            !copies.contains(&0)
        });
        assert!(copies.iter().all(|&copies| copies == 1) && wire.poll_all(32).is_empty());
    };
    std::thread::scope(|scope| {
        let traffic = scope.spawn(carry);
        let changes = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
            for round in 0..150 {
                let before = received.load(Ordering::Relaxed);
                change(&port, round);
                eventually("traffic flows", || {
                    received.load(Ordering::Relaxed) > before || traffic.is_finished()
                });
            }
        }));
        is_done.store(true, Ordering::Relaxed);
        changes.unwrap();
    });
    assert_eq!(port.stats().rx.total_dropped(), 0);
}

fn four_queues(rig: &Rig, is_promiscuous: bool) -> Wire {
    Wire::new(rig, |port| {
        port.rx_queues = 4;
        (port.filter.promiscuous, port.filter.all_multicast) = (is_promiscuous, true);
    })
}

crate::on_each_rig!(changing_rules_loses_and_duplicates_nothing);

fn changing_rules_loses_and_duplicates_nothing(rig: &Rig, _: &str) {
    for is_promiscuous in [true, false] {
        let wire = four_queues(rig, is_promiscuous);
        let own = format!("eth dst is {}", wire.receiver.info().mac);
        let rules = [
            at_priority(2, rule(&format!("{own} / ipv4"), "queue index 3")),
            at_priority(
                1,
                rule(&format!("{own} / ipv4 / udp"), "rss types ip udp end queues 0 1 end"),
            ),
            rule("eth / ipv4 / tcp", "count / drop"),
            rule("eth / ipv4 / udp src spec 1000 src last 1100", "count / queue index 2"),
        ];
        under_traffic(wire, |port, round| match round % 8 {
            nth @ 0..4 => assert_eq!(port.add_rule(rules[nth as usize].clone()), Ok(nth)),
            7 => port.clear_rules(),
            nth => port.remove_rule((nth + round / 8) % 4).unwrap(),
        });
    }
}

crate::on_each_rig!(replacing_all_rules_loses_and_duplicates_nothing);

fn replacing_all_rules_loses_and_duplicates_nothing(rig: &Rig, kind: &str) {
    for is_isolated in [false, true] {
        let wire = four_queues(rig, false);
        let port = wire.receiver.clone();
        let own = format!("eth dst is {}", port.info().mac);
        let choices = [
            at_priority(2, rule(&format!("{own} / ipv4"), "queue index 3")),
            at_priority(2, rule(&format!("{own} / ipv4"), "queue index 2")),
            at_priority(
                1,
                rule(&format!("{own} / ipv4 / udp"), "rss types ip udp end queues 0 1 end"),
            ),
            rule(&format!("{own} / ipv4 / udp"), "count / queue index 2"),
        ];
        // Each set delivers every frame, even to an isolated port.
        let set = |round: u32| {
            let groups = ["ff:ff:ff:ff:ff:ff", "01:00:5e:00:00:01"]
                .map(|group| rule(&format!("eth dst is {group}"), "queue index 1"));
            let chosen =
                choices.iter().enumerate().filter(|(nth, _)| (1 + round * 7 % 15) >> nth & 1 == 1);
            chosen.map(|(_, rule)| rule.clone()).chain(groups).collect::<Vec<_>>()
        };
        port.set_rules(set(0)).unwrap();
        let mut filter = port.info().config.filter;
        filter.isolated = is_isolated;
        port.set_filter(filter).unwrap();
        under_traffic(wire, |port, round| {
            port.set_rules(set(round)).unwrap();
            if is_isolated && kind != "ring" && round % 10 == 0 {
                let inexact = at_priority(9, rule("eth / ipv4 ttl is 1", "queue index 0"));
                assert!(port.set_rules(set(round).into_iter().chain([inexact])).is_err());
            }
            assert!(port.set_rules([rule("eth", "queue index 4")]).is_err());
            assert!(port.rules().into_iter().map(|info| info.rule).eq(set(round)));
        });
    }
}

crate::on_each_rig!(changing_rss_loses_and_duplicates_nothing);

fn changing_rss_loses_and_duplicates_nothing(rig: &Rig, kind: &str) {
    for is_promiscuous in [true, false] {
        under_traffic(four_queues(rig, is_promiscuous), |port, round| {
            let mut rss = RssConfig::new(
                [RssFields::all(), RssFields::IP, RssFields::empty()][round as usize % 3],
            );
            rss.key = RssKey(frames::noise(round, 40).try_into().unwrap());
            rss.table = (kind != "mlx4").then(|| {
                frames::noise(round, 16).iter().map(|&byte| u16::from(byte % 4)).collect()
            });
            let mut config = port.info().config;
            config.rss = if round % 7 == 0 { Rss::Any } else { Rss::Toeplitz(rss) };
            port.configure(config).unwrap();
        });
    }
}

crate::on_each_rig!(a_new_table_is_followed_and_a_wrong_one_changes_nothing);

fn a_new_table_is_followed_and_a_wrong_one_changes_nothing(rig: &Rig, kind: &str) {
    let mut wire = four_queues(rig, true);
    let configure = |port: &Port, table: Option<Vec<u16>>| {
        let (mut config, mut rss) = (port.info().config, RssConfig::new(RssFields::all()));
        rss.table = table;
        config.rss = Rss::Toeplitz(rss);
        port.configure(config)
    };
    configure(&wire.receiver, None).unwrap();
    assert_eq!(configure(&wire.receiver, Some(vec![3, 2, 1, 0])).is_ok(), kind != "mlx4");
    let before = wire.receiver.info();
    assert!(configure(&wire.receiver, Some(vec![4])).is_err() && wire.receiver.info() == before);
    let (mut burst, mut count) = (wire.burst(&frames::sequence(200, 60)), 0);
    eventually("all arrive", || {
        wire.send(&mut burst);
        for queue in 0..4 {
            for packet in wire.poll(queue, 32) {
                assert_eq!(
                    frames::queue_of(packet.data(), 4),
                    if kind == "mlx4" { queue } else { 3 - queue }
                );
                count += 1;
            }
        }
        count == 200
    });
}

crate::on_each_rig!(the_parent_comes_and_goes_with_the_rules_that_need_it: ring);

fn the_parent_comes_and_goes_with_the_rules_that_need_it(rig: &Rig, _: &str) {
    let mut wire = four_queues(rig, true);
    let (port, sent) = (wire.receiver.clone(), frames::sequence(500, 60));
    port.add_rule(rule("eth", "count")).unwrap();
    assert_eq!(port.info().steering, Steering::Device);
    let steering = port.add_rule(rule("eth / ipv6", "queue index 1")).unwrap();
    assert_eq!(port.info().steering, Steering::DeviceAndRules);
    let mut burst = wire.burst(&sent);
    assert_eq!(wire.send(&mut burst), 500);
    // Each poll of another queue moves a burst into queue 0's ring.
    let mut arrived = Vec::new();
    for _ in 0..3 {
        assert!(wire.poll(1, 32).is_empty());
        port.remove_rule(steering).unwrap();
        assert_eq!(port.info().steering, Steering::Device);
        arrived.extend(wire.poll(0, 10).iter().map(pollmode::Mbuf::to_vec));
        port.add_rule(rule("eth / ipv6", "queue index 1")).unwrap();
    }
    port.remove_rule(steering).unwrap();
    arrived.extend(wire.settle(500));
    assert!(arrived == sent && port.rule_hits(0).unwrap().packets == 500);
}

crate::on_each_rig!(one_queue_stops_and_starts_while_the_others_run);

fn one_queue_stops_and_starts_while_the_others_run(rig: &Rig, _: &str) {
    let (mut wire, sent) = (Wire::new(rig, |_| ()), frames::sequence(10, 60));
    wire.sender.set_tx_queue_stopped(0, true).unwrap();
    wire.receiver.set_rx_queue_stopped(0, true).unwrap();
    let mut burst = wire.burst(&sent);
    assert_eq!((wire.send(&mut burst), wire.sender.info().stopped_tx_queues), (0, vec![0]));
    wire.sender.set_tx_queue_stopped(0, false).unwrap();
    let counting = wire.receiver.add_rule(rule("eth", "count")).unwrap();
    eventually("they have left", || {
        wire.send(&mut burst);
        assert!(wire.poll_all(32).is_empty());
        wire.sender.stats().tx.packets == 10
    });
    wire.receiver.set_rx_queue_stopped(0, false).unwrap();
    assert!(wire.settle(10) == sent && wire.receiver.rule_hits(counting).unwrap().packets == 10);
    assert!(wire.receiver.set_rx_queue_stopped(1, true).is_err());
}

crate::on_each_rig!(each_rule_runs_where_it_can_be_honoured);

fn each_rule_runs_where_it_can_be_honoured(rig: &Rig, kind: &str) {
    let wire = four_queues(rig, true);
    let (port, own) = (&wire.receiver, format!("eth dst is {}", wire.receiver.info().mac));
    let is_in_device = |id| port.rule(id).unwrap().place == Place::Device;
    let (all, mlx5) = ("mlx4 mlx5 direct", "mlx5 direct");
    for (pattern, actions, devices) in [
        (
            format!("{own} / vlan vid is 5 / ipv4 src is 10.0.0.1 / udp dst is 53"),
            "queue index 1",
            all,
        ),
        (format!("{own} / ipv4 / tcp"), "rss types ipv4-tcp end queues 2 3 end", all),
        (own.clone(), "rss queues 1 2 end", mlx5),
        (format!("{own} src is 02:00:00:00:00:09"), "queue index 1", mlx5),
        (
            "eth / ipv6 dst spec 2001:db8:: dst prefix 32 / udp dst spec 5 dst last 9".to_owned(),
            "drop",
            mlx5,
        ),
        (own.clone(), "mark id 7 / queue index 1", "direct"),
        (own.clone(), "count / queue index 1", ""),
        (format!("{own} type is 0x0806"), "queue index 1", ""),
        (format!("{own} / ipv4 ttl is 1"), "queue index 1", ""),
        ("eth dst is ff:ff:ff:ff:ff:ff".to_owned(), "queue index 1", ""),
        ("eth dst is ff:ff:ff:ff:ff:ff / ipv4".to_owned(), "queue index 1", "mlx4"),
    ] {
        let id = port.add_rule(rule(&pattern, actions)).unwrap();
        assert_eq!(
            is_in_device(id),
            devices.contains(kind),
            "{pattern} {actions}: {:?}",
            port.rule(id)
        );
        port.clear_rules();
    }
    if kind == "ring" {
        return;
    }
    // A rule in software takes with it those that it wins over, and only those.
    let [tcp, udp] = ["tcp", "udp"]
        .map(|item| at_priority(1, rule(&format!("{own} / ipv4 / {item}"), "queue index 1")));
    let [tcp, udp] = [tcp, udp].map(|rule| port.add_rule(rule).unwrap());
    port.add_rule(rule("eth / ipv4 / udp src is 7", "count / drop")).unwrap();
    assert!(is_in_device(tcp));
    assert_eq!(
        port.rule(udp).unwrap().place,
        Place::Software(Some("rule 2 comes first, and is in software".to_owned()))
    );

    // What would take the kernel's frames from an isolated port is refused, whichever comes first.
    let (inexact, mut isolated) =
        (rule("eth / ipv4 ttl is 1", "queue index 0"), MacFilter::default());
    isolated.isolated = true;
    port.clear_rules();
    port.add_rule(inexact.clone()).unwrap();
    assert!(
        port.set_filter(isolated.clone())
            .unwrap_err()
            .to_string()
            .contains("rule 0: the device cannot match")
    );
    assert!(!port.info().config.filter.isolated);
    port.clear_rules();
    port.set_filter(isolated).unwrap();
    assert!(
        port.check_rule(&inexact).is_err()
            && port.add_rule(inexact).is_err()
            && port.rules().is_empty()
    );
}

#[cfg(feature = "verbs")]
crate::on_each_rig!(a_device_that_refuses_leaves_all_as_it_was: mlx4, mlx5);

#[cfg(feature = "verbs")]
fn a_device_that_refuses_leaves_all_as_it_was(rig: &Rig, _: &str) {
    use pollmode_testbed::softnic;
    let mut wire = four_queues(rig, false);
    let port = wire.receiver.clone();
    let (own, objects) = (port.info().mac, softnic::objects());
    let sent: Vec<_> =
        frames::sequence(20, 60).iter().map(|frame| addressed(frame, own.0)).collect();
    let spreading = rule(&format!("eth dst is {own}"), "rss types ip udp end queues 2 3 end");
    for nth in 1.. {
        let mut config = port.info().config;
        let mut rss = RssConfig::new(RssFields::all());
        rss.key.0[0] = nth;
        config.rss = Rss::Toeplitz(rss);
        softnic::command(&format!("fail {nth}"));
        let (before, changed) = (port.info(), port.configure(config));
        assert!(changed.is_ok() || port.info() == before);
        port.add_rule(spreading.clone()).unwrap();
        let has_failed = softnic::failed_call().is_some();
        softnic::command("fail 0");
        assert_eq!(wire.carry(&sent).len(), 20);
        assert!(wire.poll_all(32).is_empty());
        port.clear_rules();
        if !has_failed {
            break;
        }
    }
    assert_eq!(softnic::objects(), objects);
}

#[cfg(feature = "verbs")]
crate::on_each_rig!(an_mtu_that_the_queues_cannot_have_changes_nothing: mlx4, mlx5);

#[cfg(feature = "verbs")]
fn an_mtu_that_the_queues_cannot_have_changes_nothing(rig: &Rig, _: &str) {
    let mut wire = Wire::new(rig, |_| ());
    let (before, mut config) = (wire.receiver.info(), wire.runtime.config());
    config.ports[wire.receiver.id()].1.mtu = Some(u16::MAX);
    let refusal = wire.runtime.reconfigure(config).unwrap_err();
    assert!(refusal.to_string().contains("use larger buffers"), "{refusal}");
    assert_eq!(wire.receiver.info(), before);
    assert_eq!(wire.carry(&frames::sequence(20, 60)).len(), 20);
}
