//! `net_bonding` in the modes without a protocol, with a port at the far end of each member.

use std::collections::HashMap;

use pollmode::driver::MemberState::{self, Active, Down, Returning, Stalled, Standby};
use pollmode::{Burst, Caches, DropReason, Mbuf, RxQueue};
use pollmode_testbed::frames::{self, Frame, sequence};
use pollmode_testbed::host::{Requirement, run};
use pollmode_testbed::network::{isolate, veth};
use pollmode_testbed::test_port::TestPort;
use pollmode_testbed::{eventually, extra, require, softvf, tshark};

use crate::assert_says;

/// A bond of the members `m0` and so on, and the far end of each.
fn bond(count: usize, arguments: &str) -> Requirement<(TestPort, Vec<TestPort>)> {
    isolate()?;
    (0..count).for_each(|nth| veth(&format!("m{nth}"), &format!("far{nth}")));
    let far = (0..count).map(|nth| TestPort::new(&format!("net_af_packet,iface=far{nth}")));
    Ok((TestPort::new(&device(count, arguments)), far.collect()))
}

fn device(count: usize, arguments: &str) -> String {
    let members: Vec<_> =
        (0..count).map(|nth| format!("member=net_af_packet{nth}(iface=m{nth})")).collect();
    format!("net_bonding0,{},{arguments}", members.join(","))
}

#[track_caller]
pub fn until_states(bond: &TestPort, states: &[MemberState]) {
    eventually(&format!("the members are {states:?}"), || {
        bond.port
            .bond()
            .unwrap()
            .members
            .iter()
            .map(|member| member.state)
            .eq(states.iter().copied())
    });
}

fn set_far_link(far: &[TestPort], nth: usize, is_up: bool) {
    run(&format!("ip link set far{nth} {}", if is_up { "up" } else { "down" }));
    far[nth].until_link(is_up);
}

pub fn flow(number: u16, is_reply: bool) -> Frame {
    let mut ends = [([10, 0, 0, 1], 20_000 + number), ([10, 0, 0, 2], 80)];
    ends.rotate_left(is_reply.into());
    let ([(source, from), (destination, to)], mut frame) = (ends, Vec::new());
    let headers = frames::ethernet().ipv4(source, destination, 64).udp(from, to);
    headers.write(&mut frame, &number.to_be_bytes().repeat(9)).unwrap();
    frame
}

/// Sends `frames` in full bursts, and returns what comes to each far end, once `expected` have in all.
fn spread(
    bond: &mut TestPort,
    far: &mut [TestPort],
    frames: &[Frame],
    copies: usize,
) -> Vec<Vec<Frame>> {
    let (mut heard, mut sent) = (vec![Vec::new(); far.len()], 0);
    for batch in frames.chunks(100) {
        let mut burst = Burst::new(100);
        for frame in batch {
            burst.push(bond.caches.of(&bond.port.pool()).alloc_copy(frame).unwrap()).unwrap();
        }
        sent += batch.len();
        eventually("all have come", || {
            pollmode_testbed::allocations::forbidden(|| {
                bond.tx[0].send(&mut burst, &mut bond.caches);
                bond.tx[0].reap(&mut bond.caches)
            });
            far.iter_mut().zip(&mut heard).for_each(|(far, heard)| heard.extend(far.poll()));
            heard.iter().map(Vec::len).sum::<usize>() == sent * copies
        });
    }
    heard
}

#[test]
fn a_backup_takes_over_announces_itself_and_yields_to_the_primary() {
    let (mut bond, mut far) = require!(bond(2, "primary=net_af_packet1"));
    let (frames, mac) = (sequence(50, 60), bond.port.info().mac);
    until_states(&bond, &[Standby, Active]);
    assert!(spread(&mut bond, &mut far, &frames, 1) == [vec![], frames.clone()]);

    // What a switch floods to both members arrives once.
    far.iter_mut().for_each(|far| far.send(0, &frames));
    assert!(bond.receive(50) == frames);
    eventually("the backup's are counted", || {
        assert!(bond.poll().is_empty());
        bond.port.stats().rx.dropped(DropReason::Filtered) == 50
    });

    for (is_up, states, active) in [(false, [Active, Down], 0), (true, [Standby, Active], 1)] {
        set_far_link(&far, 1, is_up);
        until_states(&bond, &states);
        let announcement = far[active].receive(1);
        let fields = tshark::dissected(&announcement, &["eth.src", "arp.opcode", "_ws.malformed"]);
        assert_eq!(
            fields[0].split_whitespace().collect::<Vec<_>>(),
            ["eth:arp", &mac.to_string().to_lowercase(), "3"]
        );
        assert!(spread(&mut bond, &mut far, &frames, 1)[active] == frames);
        far[active].send(0, &frames);
        assert!(bond.receive(50) == frames);
    }
    let (sent, members) = (bond.port.stats().tx, bond.port.bond().unwrap().members);
    assert_eq!((sent.packets, sent.bytes, sent.total_dropped()), (150, 150 * 60, 0));
    assert_eq!([members[0].tx.packets, members[1].tx.packets], [51, 101]);
    assert_eq!(
        [members[0].rx.packets, members[0].rx.dropped, members[1].link_changes],
        [50, 50, 2]
    );
    bond.finish();
}

#[test]
fn a_link_that_returns_waits_out_its_delay_unless_no_other_works() {
    let (bond, far) = require!(bond(2, "primary=net_af_packet0,up_delay=3600000"));
    until_states(&bond, &[Active, Standby]);
    set_far_link(&far, 0, false);
    until_states(&bond, &[Down, Active]);
    set_far_link(&far, 0, true);
    until_states(&bond, &[Returning, Active]);
    set_far_link(&far, 1, false);
    until_states(&bond, &[Active, Down]);
    set_far_link(&far, 0, false);
    bond.until_link(false);
}

#[test]
fn balance_keeps_each_flow_on_a_member_and_moves_only_those_of_a_dead_one() {
    let (mut bond, mut far) = require!(bond(3, "mode=balance,xmit_policy=l34"));
    let frames: Vec<_> = (0..900).flat_map(|nth| [flow(nth, false), flow(nth, true)]).collect();
    let members = |bond: &mut TestPort, far: &mut [TestPort]| {
        let mut members = HashMap::new();
        for (member, heard) in spread(bond, far, &frames, 1).iter().enumerate() {
            assert!(heard.is_sorted_by_key(|frame| [frame[42], frame[43]]));
            for frame in heard {
                assert_eq!(*members.entry([frame[42], frame[43]]).or_insert(member), member);
            }
        }
        members
    };
    let before = members(&mut bond, &mut far);
    assert!((0..3).all(|nth| before.values().filter(|&&it| it == nth).count().abs_diff(300) < 30));
    set_far_link(&far, 1, false);
    until_states(&bond, &[Active, Down, Active]);
    let during = members(&mut bond, &mut far);
    assert!(before.iter().all(|(flow, &old)| (during[flow] == old) != (old == 1)));
    set_far_link(&far, 1, true);
    until_states(&bond, &[Active; 3]);
    assert!(members(&mut bond, &mut far) == before);
    assert_eq!((bond.port.stats().tx.packets, bond.port.stats().tx.total_dropped()), (5400, 0));
    bond.finish();
}

#[test]
fn round_robin_deals_and_broadcast_copies_and_the_port_counts_each_packet_once() {
    let frames = sequence(300, 100);
    for (mode, copies) in [("round-robin", 1), ("broadcast", 3)] {
        let (mut bond, mut far) = require!(bond(3, &format!("mode={mode}")));
        for (nth, heard) in spread(&mut bond, &mut far, &frames, copies).iter().enumerate() {
            let (first, step) = if copies == 1 { (nth, 3) } else { (0, 1) };
            assert!(heard.iter().eq(frames.iter().skip(first).step_by(step)), "{mode}");
        }
        assert!(bond.offer(0, &frames::numbered(0, 1600)));
        eventually("it is counted", || {
            bond.poll().is_empty() && bond.port.stats().tx.total_dropped() > 0
        });
        let sent = bond.port.stats().tx;
        assert_eq!(
            (sent.packets, sent.bytes, sent.dropped(DropReason::Oversize)),
            (300, 30_000, 1)
        );
        assert_eq!(bond.port.bond().unwrap().members[2].tx.packets, 100 * copies as u64);
        bond.finish();
    }
}

#[test]
fn every_packet_is_sent_or_counted_while_members_are_cut_under_traffic() {
    for mode in ["active-backup", "balance,xmit_policy=l34", "round-robin"] {
        let (mut bond, mut far) = require!(bond(2, &format!("mode={mode}")));
        let (mut offered, mut heard) = (0, 0);
        for (cut, is_up) in [(0, false), (0, true), (1, false), (1, true)] {
            let state = if is_up { "up" } else { "down" };
            let mut ip = std::process::Command::new("ip");
            let mut ip = ip.args(["link", "set", &format!("far{cut}"), state]).spawn().unwrap();
            eventually("the bond has seen it", || {
                bond.send(0, &(0..20).map(|nth| flow(nth, false)).collect::<Vec<_>>());
                offered += 20;
                heard +=
                    far.iter_mut().flat_map(TestPort::poll).filter(|it| it[12] == 8).count() as u64;
                let is_down = bond.port.bond().unwrap().members[cut].state == Down;
                ip.try_wait().unwrap().is_some() && is_down != is_up
            });
            assert!(ip.wait().unwrap().success());
        }
        eventually("the counts agree", || {
            bond.poll();
            heard +=
                far.iter_mut().flat_map(TestPort::poll).filter(|it| it[12] == 8).count() as u64;
            let sent = bond.port.stats().tx;
            let unread: u64 = far.iter().map(|far| far.port.stats().rx.total_dropped()).sum();
            sent.packets + sent.total_dropped() == offered && heard + unread >= sent.packets
        });
        assert!(heard <= bond.port.stats().tx.packets, "{mode}");
        bond.finish();
    }
}

/// A bond of two rings. Their far ends are the ports 1 and 2.
fn of_rings(arguments: &str) -> String {
    let ring = |name, action| format!("net_ring_{name}{action}(nodeaction={name}:0:{action})");
    let [near, far] = ["CREATE", "ATTACH"].map(|action| ["a", "b"].map(|name| ring(name, action)));
    let far = far.map(|device| device.replace('(', ",").replace(')', "")).join(" ");
    format!("net_bonding0,{arguments},member={},member={} {far}", near[0], near[1])
}

fn restart_rings(bond: &mut TestPort, arguments: &str) {
    let mut config = bond.runtime.config();
    config.ports[0].0 = of_rings(arguments).split(' ').next().unwrap().parse().unwrap();
    bond.runtime.reconfigure(config).unwrap();
}

fn read_serials(queue: &mut RxQueue, caches: &mut Caches) -> Vec<u32> {
    let mut burst = Burst::new(32);
    queue.receive(&mut burst, caches);
    let is_numbered = |frame: &&[u8]| frame[12..14] == [8, 0];
    burst.iter().map(Mbuf::data).filter(is_numbered).map(frames::serial).collect()
}

#[test]
fn a_backup_stands_in_for_a_primary_until_that_takes_packets_again() {
    let mut bond = TestPort::new(&of_rings("primary=net_ring_aCREATE"));
    let mut far = [1, 2].map(|port| bond.runtime.ports()[port].rx_queue(0).unwrap());
    let (mut heard, mut sent) = ([Vec::new(), Vec::new()], 0);
    eventually("the backup sends", || {
        for _ in 0..32 {
            sent += u32::from(bond.offer(0, &frames::numbered(sent, 60)));
        }
        heard[1].extend(read_serials(&mut far[1], &mut bond.caches));
        !heard[1].is_empty()
    });
    until_states(&bond, &[Stalled, Active]);
    eventually("all have come", || {
        for (heard, far) in heard.iter_mut().zip(&mut far) {
            heard.extend(read_serials(far, &mut bond.caches));
        }
        heard.concat().into_iter().eq(0..sent)
    });
    until_states(&bond, &[Active, Standby]);
    let counts = bond.port.stats().tx;
    assert_eq!((counts.packets, counts.total_dropped()), (sent.into(), 0));
}

#[test]
fn what_waits_for_full_members_outlasts_a_restart_of_the_bond() {
    for (mode, copies) in [("round-robin", 1), ("balance,xmit_policy=l34", 1), ("broadcast", 2)] {
        let mut bond = TestPort::new(&of_rings(&format!("mode={mode}")));
        let mut far = [1, 2].map(|port| bond.runtime.ports()[port].rx_queue(0).unwrap());
        let sent = (0..100_000).find(|&nth| !bond.offer(0, &frames::numbered(nth, 60))).unwrap();
        assert!(bond.port.stats().tx.packets < sent.into(), "{mode}: nothing waits");
        for delay in [1, 2] {
            restart_rings(&mut bond, &format!("mode={mode},up_delay={delay}"));
        }
        let mut heard = Vec::new();
        eventually(&format!("all have come in {mode}"), || {
            far.iter_mut().for_each(|far| heard.extend(read_serials(far, &mut bond.caches)));
            !bond.tx[0].reap(&mut bond.caches) && heard.len() >= copies * sent as usize
        });
        heard.sort_unstable();
        assert!(heard.into_iter().eq((0..sent).flat_map(|nth| vec![nth; copies])), "{mode}");
        let counts = bond.port.stats().tx;
        assert_eq!((counts.packets, counts.total_dropped()), (sent.into(), 0), "{mode}");
    }
}

#[test]
fn a_member_that_lags_in_a_broadcast_gets_every_packet_across_restarts() {
    for slow in [0, 1] {
        let mut bond = TestPort::new(&of_rings("mode=broadcast"));
        let mut far = [1, 2].map(|port| bond.runtime.ports()[port].rx_queue(0).unwrap());
        let mut heard = [Vec::new(), Vec::new()];
        let is_refused = |&nth: &u32| {
            heard[1 - slow].extend(read_serials(&mut far[1 - slow], &mut bond.caches));
            !bond.offer(0, &frames::numbered(nth, 60))
        };
        let sent = (0..100_000).find(is_refused).unwrap();
        for delay in [1, 2] {
            restart_rings(&mut bond, &format!("mode=broadcast,up_delay={delay}"));
        }
        eventually("all have come", || {
            let is_busy = bond.tx[0].reap(&mut bond.caches);
            let read = far.each_mut().map(|far| read_serials(far, &mut bond.caches));
            heard.iter_mut().zip(&read).for_each(|(heard, read)| heard.extend(read));
            !is_busy && read.concat().is_empty()
        });
        assert!(heard.iter().all(|heard| heard.iter().copied().eq(0..sent)), "{slow} lags");
        let counts = bond.port.stats().tx;
        assert_eq!((counts.packets, counts.bytes), (sent.into(), u64::from(sent) * 60));
    }
}

#[test]
fn a_primary_that_refuses_its_announcement_is_left_again() {
    let mut bond = TestPort::new(&of_rings("primary=net_ring_aCREATE"));
    let mut far = bond.runtime.ports()[2].rx_queue(0).unwrap();
    for delay in [1, 2] {
        let mut has_come = false;
        eventually("the backup sends", || {
            (0..32).for_each(|_| _ = bond.offer(0, &frames::numbered(delay, 60)));
            has_come |= read_serials(&mut far, &mut bond.caches).contains(&delay);
            has_come && bond.port.bond().unwrap().members[0].state == Stalled
        });
        // The restart forgets the stall, so the full primary takes over.
        restart_rings(&mut bond, &format!("primary=net_ring_aCREATE,up_delay={delay}"));
    }
}

#[test]
fn a_member_that_takes_nothing_does_not_stop_the_others() {
    let mut bond = TestPort::new(&of_rings("mode=0"));
    let mut reader = bond.runtime.ports()[1].rx_queue(0).unwrap();
    let (mut burst, mut offered) = (Burst::new(32), 0);
    eventually("far more than a ring holds has been taken", || {
        for _ in 0..32 {
            offered += u64::from(bond.offer(0, &frames::numbered(0, 60)));
        }
        reader.receive(&mut burst, &mut bond.caches);
        bond.caches.free(&mut burst);
        offered > 4000
    });
    eventually("the other has sent what waited for it", || {
        reader.receive(&mut burst, &mut bond.caches);
        bond.caches.free(&mut burst);
        !bond.tx[0].reap(&mut bond.caches)
    });
    assert_eq!((bond.port.stats().tx.packets, bond.port.stats().tx.total_dropped()), (offered, 0));
    until_states(&bond, &[Active, Stalled]);
}

#[test]
fn the_others_stand_in_while_a_dead_member_waits_out_its_delay() {
    for mode in ["round-robin", "broadcast"] {
        let (mut bond, mut far) = require!(bond(2, &format!("mode={mode},down_delay=3600000")));
        set_far_link(&far, 0, false);
        eventually("the bond has seen it", || {
            bond.port.bond().unwrap().members[0].link_changes == 1
        });
        let frames = sequence(1000, 60);
        let mut heard = spread(&mut bond, &mut far, &frames, 1).remove(1);
        heard.sort_by_key(|frame| frames::serial(frame));
        assert!(heard == frames, "{mode}");
        assert_eq!((bond.port.stats().tx.packets, bond.port.stats().tx.total_dropped()), (1000, 0));
    }
}

#[test]
fn one_member_is_reset_while_the_other_goes_on() {
    require!(softvf::cabled("ice"));
    let card = softvf::device(0).replacen(',', "(", 1);
    let mut bond =
        TestPort::new(&format!("net_bonding0,mode=broadcast,member=net_ring0,member={card})"));
    let mut far = TestPort::new(&softvf::device(1));
    let frames = sequence(20, 60);
    until_states(&bond, &[Active; 2]);
    far.until_link(true);
    softvf::command("reset 0 300");
    let mut sent = 0;
    eventually("the card sends again", || {
        bond.expect_echo(&frames, 20);
        sent += 20;
        far.poll();
        extra(&bond.port, "device_faults") == 1
            && bond.port.bond().unwrap().members[1].state == Active
    });
    let last = [frames::numbered(99, 60)];
    bond.expect_echo(&last, 1);
    eventually("it has come", || far.poll().contains(&last[0]));
    far.send(0, &frames);
    assert!(bond.receive(20) == frames);
    assert_eq!((bond.port.stats().tx.packets, bond.port.stats().tx.total_dropped()), (sent + 1, 0));
}

#[test]
fn another_set_of_members_keeps_those_that_stay_and_what_they_had_received() {
    let (mut bond, mut far) = require!(bond(3, "mode=balance"));
    let frames = sequence(30, 60);
    far.iter_mut().zip(frames.chunks(10)).for_each(|(far, frames)| far.send(0, frames));
    let mut config = bond.runtime.config();
    config.ports[0].0 =
        device(2, "mode=broadcast").replace("net_af_packet", "net_af_packet_new").parse().unwrap();
    bond.runtime.reconfigure(config).unwrap();
    let mut received = bond.receive(20);
    received.sort_by_key(|frame| frames::serial(frame));
    assert!(received == frames[..20]);
    assert_eq!(bond.port.stats().rx.dropped(DropReason::Stopped), 10);
    assert!(spread(&mut bond, &mut far, &frames, 2) == [frames.clone(), frames, vec![]]);
}

#[test]
fn the_address_stays_when_the_first_member_leaves() {
    let (mut bond, _far) = require!(bond(2, "mode=1"));
    let (mac, mut config) = (bond.port.info().mac, bond.runtime.config());
    config.ports[0].0 = "net_bonding0,member=net_af_packet1(iface=m1)".parse().unwrap();
    bond.runtime.reconfigure(config).unwrap();
    assert_eq!(bond.port.info().mac, mac);
}

#[test]
fn wrong_bonds_are_refused() {
    let many: Vec<_> = (0..17).map(|nth| format!("member=net_null{nth}")).collect();
    for (device, parts) in [
        ("net_bonding0,mode=5", &["mode=5", "active-backup"][..]),
        ("net_bonding0,member=net_null0,primary=net_null1", &["`net_null1` is not a member"]),
        ("net_bonding0,member=net_null0(size=0)", &["net_null0", "size=0"]),
        ("net_bonding0,member=net_null0(size=64", &["have no `)`"]),
        ("net_bonding0,member=net_bonding1", &["`net_bonding1` is a bond"]),
        ("net_bond0,slave=net_null0,slave=net_null0", &["same device", "once"]),
        ("net_bonding0,member=net_af_packet0(iface=x) net_af_packet1,iface=x", &["same device"]),
        ("net_bonding0,member=net_pcap0(tx_pcap=x),member=net_pcap1(tx_pcap=x)", &["same file"]),
        (&format!("net_bonding0,{}", many.join(",")), &["17 members", "at most 16"]),
    ] {
        assert_says(&TestPort::error_of(device), parts);
    }
    let secret: pollmode::DeviceSpec =
        "net_bonding0,member=net_memif0(id=1,secret=a,b)".parse().unwrap();
    assert_eq!(format!("{secret:?}"), "net_bonding0,member=net_memif0(id=1,secret=…)");
}
