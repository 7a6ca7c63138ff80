//! The checks. Each starts the rig, and panics if the driver fails it.

use std::time::{Duration, Instant};

use super::diagnosis::expect_same;
use super::frames::{self, Frame, addressed, numbered, sequence, tagged};
use super::{Ability, ResourceUsage, Rig, TIMEOUT, Wire, allocations, eventually};
use crate::header::MacAddr;
use crate::limits::MAX_BURST;
use crate::{
    Burst, Counts, DropReason, Flags, MacFilter, Mbuf, Plan, Port, PortConfig, PortStats, Rss,
    RssConfig, RssFields, Runtime, Sleeper,
};

/// An emulator on a loaded machine has emptied its cable by then.
const CABLE_TIME: Duration = Duration::from_secs(20);

/// Starts `rig` with a `change` that takes `ability`. Without that, it must refuse to start.
fn start_if_able(
    rig: &Rig,
    ability: Ability,
    change: impl FnOnce(&mut PortConfig),
) -> Option<Wire> {
    if rig.lacks(ability) {
        Plan::new(rig.config(change)).and_then(Runtime::start).unwrap_err();
        return None;
    }
    Some(Wire::new(rig, change))
}

/// An MTU of 1500 passes 1514 bytes, and 1518 with a tag. Tags survive whole.
pub fn frames_arrive_byte_exact_up_to_the_mtu(rig: &Rig) {
    let lists_vlans = rig.lacks(Ability::Promiscuity);
    let mut wire = Wire::new(rig, |port| {
        port.mtu = Some(1500);
        port.filter.vlans.extend([0, 5].into_iter().filter(|_| lists_vlans));
    });
    let mut sent: Vec<_> = (60..=1514).map(|len| numbered(len as u32, len)).collect();
    let (short, long) = (numbered(1, 60), numbered(2, 1514));
    sent.extend([
        tagged(&long, 0x8100, 5),
        tagged(&short, 0x8100, 0),
        tagged(&short, 0x8100, 0xf000),
    ]);
    sent.extend((!lists_vlans).then(|| tagged(&tagged(&short, 0x8100, 0x2007), 0x88a8, 0xafff)));
    expect_same(&wire.carry(&sent), &sent);

    let totals = (sent.len() as u64, sent.iter().map(Vec::len).sum::<usize>() as u64);
    wire.settle(sent.len());
    let (tx, rx) = (wire.sender.stats().tx, wire.receiver.stats().rx);
    assert_eq!([(tx.packets, tx.bytes), (rx.packets, rx.bytes)], [totals; 2]);
}

/// No index or scratch array is too small, and nothing waits for a burst to fill.
pub fn any_burst_size_works_and_a_lone_packet_leaves_at_once(rig: &Rig) {
    let mut wire = Wire::new(rig, |_| ());
    for size in [1, 33, 256, 512, 1] {
        for limit in [1, 33, 256, 512] {
            let sent = sequence(size, 64 + limit);
            let burst = wire.burst(&sent);
            expect_same(&wire.pass(burst, limit, sent.len()), &sent);
        }
    }
}

/// Frames around the buffer size and of 9000 bytes arrive whole, as does a chain that splits the headers.
pub fn long_frames_are_chained(rig: &Rig) {
    let Some(mut wire) = start_if_able(rig, Ability::JumboFrames, |port| port.mtu = Some(9000))
    else {
        return;
    };
    let sent = [2047, 2048, 2049, 4096, 4097, 9000, 9014].map(|len| numbered(len as u32, len));
    expect_same(&wire.carry(&sent), &sent);

    let (frame, pool) = (numbered(7, 3000), wire.sender.pool());
    let mut pieces = [0..5, 5..20, 20..21, 21..1500, 1500..3000]
        .map(|piece| wire.caches.of(&pool).alloc_copy(&frame[piece]).unwrap())
        .into_iter();
    let mut chain = pieces.next().unwrap();
    pieces.for_each(|piece| chain.chain(piece).unwrap());
    let mut burst = Burst::new(1);
    burst.push(chain).unwrap();
    expect_same(&wire.pass(burst, 1, 1), &[frame]);
    assert_eq!(
        wire.receiver.stats().rx.bytes,
        sent.iter().map(Vec::len).sum::<usize>() as u64 + 3000
    );
}

/// One burst may mix pools, and each buffer returns to its own.
pub fn buffers_of_any_pool_can_be_sent(rig: &Rig) {
    let mut wire = Wire::new(rig, |_| ());
    let (sent, mut burst) = (sequence(40, 1000), Burst::new(40));
    for (frame, pool) in sent.iter().zip([wire.foreign.clone(), wire.sender.pool()].iter().cycle())
    {
        burst.push(wire.caches.of(pool).alloc_copy(frame).unwrap()).unwrap();
    }
    expect_same(&wire.pass(burst, 32, 40), &sent);
    let Wire { foreign, .. } = { wire };
    eventually("the buffers are back", || foreign.available() == foreign.config().buffers as usize);
}

/// A frame that is too long or too short is delivered whole or counted as one error: never cut short, and never handed back.
pub fn an_unsendable_frame_costs_only_itself(rig: &Rig) {
    let mut wire = Wire::new(rig, |port| port.mtu = Some(1500));
    let sent = [
        numbered(0, 60),
        numbered(1, 20_000),
        numbered(2, 60),
        vec![0xab; 5],
        vec![],
        numbered(3, 60),
    ];
    let mut burst = wire.burst(&sent);
    eventually("all is taken", || wire.send(&mut burst) == 0 && burst.is_empty());
    let arrived = wire.settle(sent.len());
    let survivors: Vec<_> =
        sent.iter().filter(|frame| frame.len() == 60 || arrived.contains(frame)).cloned().collect();
    expect_same(&arrived, &survivors);
    assert_eq!(wire.sender.stats().tx.errors() as usize, sent.len() - arrived.len());
}

/// Overload is never an error. What is lost beyond the sender is counted by the receiver.
///
/// A rig that lacks [`Ability::DropCounts`] only has its rings go round.
pub fn a_full_ring_leaves_the_tail_with_the_caller(rig: &Rig) {
    let mut wire = Wire::new(rig, |_| ());
    if rig.lacks(Ability::DropCounts) {
        return expect_same(&wire.carry(&sequence(2000, 600)), &sequence(2000, 600));
    }
    let (sent, mut taken) = (sequence(6000, 600), 0);
    for frames in sent.chunks(100) {
        let mut burst = wire.burst(frames);
        let count = wire.send(&mut burst);
        taken += count;
        assert!(burst.iter().map(Mbuf::to_vec).eq(frames[count..].iter().cloned()));
        if !burst.is_empty() {
            break;
        }
    }
    let must_fill = !rig.lacks(Ability::Overload);
    // Frames that are still on the cable would find room once the receiver is polled. Some receivers count only then.
    let start = Instant::now();
    while must_fill
        && taken == sent.len()
        && wire.receiver.stats().rx.total_dropped() == 0
        && start.elapsed() < CABLE_TIME
    {
        std::thread::sleep(Duration::from_millis(10));
    }
    let arrived = wire.settle(taken);
    assert!(arrived.len() < sent.len() || !must_fill, "nothing filled up, so this proves nothing");
    assert!(arrived.iter().all(|frame| *frame == sent[frames::serial(frame) as usize]));
    assert!(arrived.is_sorted_by(|earlier, later| frames::serial(earlier) < frames::serial(later)));
    assert_eq!((wire.sender.stats().tx.total_dropped(), wire.receiver.stats().rx.errors()), (0, 0));
    expect_same(&wire.carry(&sent[..50]), &sent[..50]);
}

/// The driver counts the failed allocations and recovers. One that needs no buffer just delivers.
pub fn an_empty_pool_is_counted_and_survived(rig: &Rig) {
    let mut wire = Wire::new(rig, |_| ());
    let pool = wire.receiver.pool();
    let held: Vec<_> = std::iter::from_fn(|| wire.caches.of(&pool).alloc(0)).collect();
    let sent = sequence(20, 60);
    let mut burst = wire.burst_from(&wire.foreign.clone(), &sent);
    let mut arrived = Vec::new();
    eventually("the shortage is noticed", || {
        wire.send(&mut burst);
        arrived.extend(wire.poll_all(32));
        arrived.len() == sent.len()
            || wire.receiver.stats().rx.alloc_failures + wire.sender.stats().tx.alloc_failures > 0
    });
    drop(held);
    arrived.extend(wire.pass(burst, 32, 0));
    arrived.extend(wire.settle(sent.len()));
    assert_eq!(arrived.len() as u64 + wire.receiver.stats().rx.dropped(DropReason::NoBuffer), 20);
    expect_same(&wire.carry(&sent), &sent);
}

/// The same handles work throughout, also with new queue counts, and a stopped queue is inert.
pub fn traffic_resumes_after_each_restart(rig: &Rig) {
    let mut wire = Wire::new(rig, |_| ());
    let (sent, mut carried) = (sequence(100, 60), 0);
    for queues in [1, 4, 2, 1] {
        let ports = [wire.sender.clone(), wire.receiver.clone()];
        let mut more = ports[0].info().config;
        more.tx_queues += 1;
        assert!(ports[0].configure(more).is_err(), "a started port keeps its queues");
        ports.iter().for_each(Port::stop);
        let mut burst = wire.burst(&sent);
        assert_eq!(
            (wire.send(&mut burst), wire.poll_all(32).len(), ports[0].info().link_up),
            (0, 0, false)
        );
        for port in &ports {
            let mut config = port.info().config;
            (config.rx_queues, config.tx_queues) = (queues, queues);
            port.configure(config).and_then(|()| port.start()).unwrap();
        }
        wire.adopt_settings();
        let mut arrived = wire.pass(burst, 32, sent.len());
        arrived.sort_by_key(|frame| frames::serial(frame));
        expect_same(&arrived, &sent);
        carried += 100;
        assert_eq!(wire.receiver.stats().rx.packets, carried, "counts survive");
    }
}

/// What waited in a stopped port is either counted or, as in a file, still there after the next start.
pub fn stopping_loses_nothing_uncounted(rig: &Rig) {
    let mut wire = Wire::new(rig, |_| ());
    let burst = wire.burst(&sequence(50, 60));
    let delivered = wire.pass(burst, 1, 1).len();
    wire.sender.stop();
    wire.receiver.stop();
    wire.receiver.start().and_then(|()| wire.sender.start()).unwrap();
    let (later, stopped) =
        (wire.settle(50).len(), wire.receiver.stats().rx.dropped(DropReason::Stopped));
    assert_eq!(delivered + later + stopped as usize, 50);
}

/// Four queues get the flows that Toeplitz gives them, whether the device or software hashes.
pub fn rss_puts_each_flow_where_its_hash_says(rig: &Rig) {
    let mut wire = Wire::new(rig, |port| {
        (port.rx_queues, port.rss, port.hash_packets) =
            (4, Rss::Toeplitz(RssConfig::new(RssFields::all())), true);
    });
    let sent = sequence(500, 60);
    let (mut burst, mut arrived) = (wire.burst(&sent), vec![Vec::<Frame>::new(); 4]);
    eventually("all arrive", || {
        wire.send_within_window(&mut burst);
        for (queue, frames) in arrived.iter_mut().enumerate() {
            for packet in wire.poll(queue, 32) {
                assert_eq!(packet.hash(), Some(frames::toeplitz(&packet.data()[26..38])));
                frames.push(packet.to_vec());
            }
        }
        arrived.iter().map(Vec::len).sum::<usize>() == sent.len()
    });
    let stats = wire.receiver.stats();
    for (queue, frames) in arrived.iter().enumerate() {
        // Order is promised within a flow, which a stable sort by flow keeps.
        let by_flow = |mut frames: Vec<Frame>| {
            frames.sort_by_key(|frame| frames::serial(frame) % 251);
            frames
        };
        let expected = sent.iter().filter(|frame| frames::queue_of(frame, 4) == queue).cloned();
        expect_same(&by_flow(frames.clone()), &by_flow(expected.collect()));
        assert_eq!(stats.rx_queues[queue].packets, frames.len() as u64);
    }
}

/// The port's own address, broadcast and chosen groups pass once; others pass only in promiscuous mode.
pub fn the_filter_can_change_under_traffic(rig: &Rig) {
    let mut wire = Wire::new(rig, |_| ());
    let (group, other_group) = ([1, 0, 0x5e, 0, 0, 1], [1, 0, 0x5e, 0, 0, 2]);
    let destinations =
        [frames::DESTINATION, other_group, group, [0xff; 6], wire.receiver.info().mac.0];
    let sent = destinations.map(|destination| addressed(&numbered(0, 60), destination));
    let mut filters = [
        MacFilter::default(),
        MacFilter::default(),
        MacFilter::default(),
        MacFilter::promiscuous(),
    ];
    filters[1].macs.insert(MacAddr(group));
    filters[2].all_multicast = true;
    let tried = if rig.lacks(Ability::Promiscuity) { 2 } else { filters.len() };
    for (filter, first_admitted) in filters.into_iter().zip([3, 2, 1, 0]).take(tried) {
        wire.receiver.set_filter(filter).unwrap();
        let burst = wire.burst(&sent);
        expect_same(&wire.pass(burst, 32, sent.len() - first_admitted), &sent[first_admitted..]);
    }
}

/// Flow rules work on an isolated port, whether the device or software runs them.
pub fn rules_drop_steer_and_count(rig: &Rig) {
    let isolate = |port: &mut PortConfig| (port.rx_queues, port.filter.isolated) = (2, true);
    let Some(mut wire) = start_if_able(rig, Ability::Isolation, isolate) else { return };
    let ids = ["src is 1000 / end actions count / drop", "/ end actions count / queue index 1"]
        .map(|rest| {
            let link = MacAddr(frames::DESTINATION);
            wire.receiver
                .add_rule(
                    format!("ingress pattern eth dst is {link} / ipv4 / udp {rest} / end")
                        .parse()
                        .unwrap(),
                )
                .unwrap()
        });
    let sent = sequence(20, 60);
    let mut burst =
        wire.burst(&[&[addressed(&sent[1], wire.receiver.info().mac.0)], &sent[..]].concat());
    let mut arrived = Vec::new();
    eventually("the rules have seen every frame", || {
        wire.send(&mut burst);
        assert!(wire.poll(0, 32).is_empty());
        arrived.extend(wire.poll(1, 32).iter().map(Mbuf::to_vec));
        arrived.len() >= 19 && ids.map(|id| wire.receiver.rule_hits(id).unwrap().packets) == [1, 19]
    });
    arrived.sort_by_key(|frame| frames::serial(frame));
    expect_same(&arrived, &sent[1..]);
    assert_eq!(wire.receiver.stats().rx.dropped(DropReason::Rule), 1);
}

/// Checksums are filled in and long packets segmented, by the device or by software.
pub fn offloads_are_honoured(rig: &Rig) {
    let mut wire = Wire::new(rig, |port| port.verify_checksums = true);
    let (small, large) = (numbered(1, 101), numbered(2, 42 + 2500));
    let mut burst = wire.burst(&[small.clone(), large.clone()]);
    burst[0].write_at(24, &[0, 0]).and(burst[0].write_at(40, &[0, 0])).unwrap();
    burst[0].insert_flags(Flags::FILL_IP_CHECKSUM | Flags::FILL_L4_CHECKSUM);
    burst[1].set_segment_size(1000);
    let mut arrived = Vec::new();
    eventually("the pieces arrive", || {
        wire.send(&mut burst);
        arrived.extend(wire.poll(0, 32));
        arrived.len() == 4
    });
    assert!(
        arrived.iter().all(|packet| packet
            .flags()
            .contains(Flags::IP_CHECKSUM_GOOD | Flags::L4_CHECKSUM_GOOD))
    );
    assert!(arrived[0].data() == small);
    assert!(arrived[1..].iter().map(|piece| &piece.data()[42..]).eq(large[42..].chunks(1000)));
}

/// Clearing resets all counters, including the kernel's and the device's.
pub fn clearing_makes_everything_read_zero(rig: &Rig) {
    let mut wire = Wire::new(rig, |port| port.rx_depth = Some(64));
    let count = if rig.lacks(Ability::DropCounts) { 32 } else { MAX_BURST };
    let mut burst = wire.burst(&sequence(count as u32, 60));
    let taken = wire.send(&mut burst);
    wire.settle(taken);
    for port in [&wire.sender, &wire.receiver] {
        port.clear_stats();
        let PortStats { rx, tx, rx_queues, tx_queues, extra, .. } = port.stats();
        assert!(
            [rx, tx]
                .iter()
                .chain(&rx_queues)
                .chain(&tx_queues)
                .all(|counts| *counts == Counts::default())
        );
        assert!(extra.iter().all(|(_, count)| *count == 0));
    }
    wire.carry(&sequence(3, 60));
    assert_eq!(wire.receiver.stats().rx.packets, 3);
}

/// The receiver wakes whether the packet comes before arming, between arming and sleeping, or during the sleep.
pub fn a_sleeping_receiver_wakes_for_traffic(rig: &Rig) {
    let mut wire = Wire::new(rig, |_| ());
    let (mut sleeper, mut caches, mut arrived) =
        (Sleeper::default(), wire.runtime.caches(), Burst::new(1));
    let start = Instant::now();
    for moment in [0, 1, 2].repeat(5) {
        let mut burst = wire.burst(&[numbered(moment, 60)]);
        let Wire { tx, rx, caches: sender_caches, .. } = &mut wire;
        let mut send = || assert_eq!(tx.send(&mut burst, sender_caches), 1);
        assert_eq!(rx[0].receive(&mut arrived, &mut caches), 0);
        if moment == 0 {
            send();
        }
        allocations::forbidden(|| rx[0].arm(&mut sleeper));
        if moment == 1 {
            send();
        }
        std::thread::scope(|scope| {
            if moment == 2 {
                scope.spawn(send);
            }
            sleeper.sleep(TIMEOUT);
            while rx[0].receive(&mut arrived, &mut caches) == 0 && start.elapsed() < TIMEOUT {
                rx[0].arm(&mut sleeper);
                sleeper.sleep(TIMEOUT);
            }
        });
        assert!(start.elapsed() < TIMEOUT, "a wake-up was lost");
        assert_eq!(frames::serial(arrived.pop_front().unwrap().data()), moment);
    }
}

/// No descriptor, mapping or buffer leaks when ports close with traffic queued, close unstarted, or fail to start.
///
/// It looks at the whole process, so no other test may run in that meanwhile.
pub fn nothing_leaks(rig: &Rig) {
    let several_queues = |port: &mut PortConfig| (port.rx_queues, port.tx_queues) = (2, 2);
    // A C library may keep something from its first use.
    drop(Runtime::open(Plan::new(rig.config(several_queues)).unwrap()).unwrap());
    let before = ResourceUsage::now();
    for round in 0..100 {
        let mut config = rig.config(several_queues);
        match round % 10 {
            0 => {
                let mut wire = Wire::new(rig, several_queues);
                assert_ne!(ResourceUsage::now(), before);
                let burst = wire.burst(&sequence(100, 60));
                wire.pass(burst, 1, 1);
                let pools = wire.runtime.pools();
                drop(wire);
                assert!(
                    pools.iter().all(|pool| pool.available() == pool.config().buffers as usize),
                    "{pools:?}"
                );
            }
            // The first fails when opened, and the second when started, after the rig's ports were.
            1..=4 => {
                let broken = if round % 10 < 4 {
                    "net_pcap9,rx_pcap=/nonexistent"
                } else {
                    "net_pcap9,tx_pcap=/dev/full"
                };
                config.add_port(broken.parse().unwrap(), PortConfig::default());
                Runtime::start(Plan::new(config).unwrap()).unwrap_err();
            }
            _ => drop(Runtime::open(Plan::new(config).unwrap()).unwrap()),
        }
        assert_eq!(ResourceUsage::now(), before, "after round {round}");
    }
}
