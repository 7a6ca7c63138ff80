//! Rules that send to another port or meter, and offloads of one queue.

use pollmode::flow::Rule;
use pollmode::header::Frame;
use pollmode::testkit::Bench;
use pollmode::{App, Burst, Config, DropReason, Flags, Plan, PortConfig, Runtime};
use pollmode_testbed::frames::{numbered, serial, tagged};

use crate::changes::rule;
use crate::tunnels::{arrivals, ring};

fn to_port(port: u16) -> Frame<'static> {
    Frame::udp(([192, 0, 2, 1], 1).into(), ([192, 0, 2, 2], port).into(), b"payload")
}

fn three_ports(workers: usize) -> Bench {
    let mut app = App::new();
    let [wan, lan, _] = [0, 1, 2].map(|nth| app.port(&format!("net_null{nth}")).unwrap());
    app.route(wan, lan);
    app.stage(|burst, worker| worker.count("seen", burst.len() as u64)).workers(workers);
    Bench::new(app).unwrap()
}

#[test]
fn a_rule_sends_past_the_application_and_both_ports_count_it() {
    for workers in [1, 3] {
        let mut bench = three_ports(workers);
        let port = bench.port(0).clone();
        let dns = port.add_rule(rule("udp dst is 53", "dec_ttl / port_id id 2")).unwrap();
        let text =
            "transfer pattern udp dst is 123 / end actions represented_port ethdev_port_id 1 / end";
        port.add_rule(text.parse().unwrap()).unwrap();
        for port in [53, 123, 80, 53] {
            bench.feed(0, to_port(port).ttl(9));
        }
        assert_eq!(bench.run().sent(2), [to_port(53).ttl(8); 2]);
        assert_eq!(bench.sent(1), [to_port(123).ttl(9), to_port(80).ttl(9)]);
        let snapshot = bench.snapshot();
        let [rx, lan, dmz] = [
            snapshot.ports[0].rx.packets,
            snapshot.ports[1].tx.packets,
            snapshot.ports[2].tx.packets,
        ];
        assert_eq!((rx, lan, dmz, snapshot.counter("seen")), (4, 2, 2, 1));

        bench.port(2).stop();
        bench.feed(0, to_port(53)).run();
        assert_eq!(bench.port(2).stats().tx.dropped(DropReason::Stopped), 1);
        bench.port(2).start().unwrap();
        assert_eq!(bench.feed(0, to_port(53).ttl(9)).run().sent(2), [to_port(53).ttl(8)]);

        port.remove_rule(dns).unwrap();
        assert_eq!(bench.feed(0, to_port(53)).run().sent(1), [to_port(53)]);
    }
}

#[test]
fn a_rule_cannot_send_where_there_is_no_port_nor_on_the_way_out() {
    let bench = three_ports(1);
    let egress: Rule = "egress pattern eth / end actions port_id id 1 / end".parse().unwrap();
    for (rule, cause) in [
        (rule("eth", "port_id id 3"), "port 3, which is not open"),
        (egress, "`port_id` cannot be used"),
    ] {
        for error in [
            bench.port(0).check_rule(&rule).unwrap_err(),
            bench.port(0).add_rule(rule).unwrap_err(),
        ] {
            assert!(error.to_string().contains(cause), "{error}");
        }
    }
    assert!("ingress pattern eth / end actions drop / port_id id 1 / end".parse::<Rule>().is_err());
}

#[test]
fn the_packets_of_a_ring_wait_for_a_full_target_and_keep_their_order() {
    const PACKETS: u32 = 5000;
    let mut config = Config::default();
    for device in ["net_ring0", "net_ring1"] {
        config.add_port(device.parse().unwrap(), PortConfig::default());
    }
    let runtime = Runtime::start(Plan::new(config).unwrap()).unwrap();
    let (ports, mut caches) = (runtime.ports(), runtime.caches());
    let (mut tx, mut input, mut output) = (
        ports[0].tx_queue(0).unwrap(),
        ports[0].rx_queue(0).unwrap(),
        ports[1].rx_queue(0).unwrap(),
    );
    ports[0].add_rule(rule("eth", "port_id id 1")).unwrap();
    let (mut unsent, mut burst, mut made, mut arrived) =
        (Burst::new(32), Burst::new(32), 0, Vec::new());
    for round in 0..2000 {
        while unsent.room() > 0 && made < PACKETS {
            unsent
                .push(caches.of(&ports[0].pool()).alloc_copy(&numbered(made, 64)).unwrap())
                .unwrap();
            made += 1;
        }
        tx.send(&mut unsent, &mut caches);
        assert_eq!(input.receive(&mut burst, &mut caches), 0);
        if round == 500 {
            assert!(input.has_backlog() && made < PACKETS, "nothing was held up");
        } else if round > 500 {
            output.receive(&mut burst, &mut caches);
            arrived.extend(burst.drain().map(|packet| serial(&packet.to_vec())));
        }
    }
    assert!(arrived.into_iter().eq(0..PACKETS));
    assert_eq!(ports[1].stats().tx.total_dropped(), 0);
}

#[test]
fn one_queue_strips_and_checks_while_the_other_does_not() {
    let mut wire = ring(|port| {
        port.rx_queues = 2;
        let own = port.rx_queue_offloads.entry(1).or_default();
        (own.strip_vlan, own.verify_checksums) = (true, true);
    });
    for queue in [0, 1] {
        wire.receiver
            .add_rule(rule(&format!("udp dst is {queue}"), &format!("queue index {queue}")))
            .unwrap();
    }
    let frames = [0, 1].map(|port| tagged(&to_port(port).to_vec(), 0x8100, 7));
    let seen: Vec<_> = arrivals(&mut wire, &frames)
        .into_iter()
        .map(|(queue, it)| {
            (queue, it.stripped_vlan(), it.flags().contains(Flags::L4_CHECKSUM_GOOD), it.to_vec())
        })
        .collect();
    assert_eq!(
        seen,
        [(0, None, false, frames[0].clone()), (1, Some(7), true, to_port(1).to_vec())]
    );
}

#[test]
fn a_meter_polices_all_queues_together_and_marks_what_is_yellow() {
    for (profile, yellow) in [("ebs 490", 0), ("pir 9800 pbs 980", 10)] {
        let mut bench = three_ports(3);
        let actions = format!("meter cir 4900 cbs 490 {profile} yellow_dscp 10");
        bench.port(0).add_rule(rule("udp", &actions)).unwrap();
        let mut offer = |pause| {
            bench.advance(std::time::Duration::from_millis(pause));
            (0..100).for_each(|port| _ = bench.feed(0, to_port(port)));
            let sent = bench.run().sent(1);
            [0, 10 << 2]
                .map(|tos| sent.iter().filter(|it| it.headers().ipv4().unwrap().tos == tos).count())
        };
        // Each frame has 49 bytes.
        assert_eq!([0, 0, 100].map(&mut offer), [[10, 10], [0, 0], [10, yellow]]);
        assert_eq!(bench.port(0).stats().rx.dropped(DropReason::Rule), 270 - yellow as u64);
    }
    let bench = three_ports(1);
    for (actions, cause) in
        [("meter cir 9 cbs 1", "in bytes"), ("meter cir 9 cbs 99 pir 8 pbs 99", "peak rate")]
    {
        let error = bench.port(0).add_rule(rule("eth", actions)).unwrap_err();
        assert!(error.to_string().contains(cause), "{error}");
    }
}
