//! The software parent and the policy, over a scripted device.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use etherparse::PacketBuilder;
use pollmode_mbuf::header::MacAddr;
use pollmode_mbuf::{
    Burst, Caches, Counts, DropReason, Flags, Hugepages, Ledger, Mbuf, Pool, PoolConfig,
};
use pollmode_rss::{RssConfig, RssFields, SoftRss};
use pollmode_rxq::{MacFilter, Policy, QueueState, Receive, Sleeper, Source, spread};

const OWN: MacAddr = MacAddr([2, 0, 0, 0, 0, 1]);

struct Script {
    frames: VecDeque<Vec<u8>>,
    pool: Pool,
    patient: bool,
}

impl Receive for Script {
    fn receive(&mut self, burst: &mut Burst, caches: &mut Caches, _: &Ledger) {
        while burst.room() > 0
            && let Some(frame) = self.frames.pop_front()
        {
            burst.push(caches.of(&self.pool).alloc_copy(&frame).unwrap()).unwrap();
        }
    }

    fn arm(&mut self, _: &mut Sleeper) {}

    fn is_patient(&self) -> bool {
        self.patient
    }

    fn has_backlog(&self) -> bool {
        !self.frames.is_empty()
    }
}

fn script(frames: impl IntoIterator<Item = Vec<u8>>, patient: bool) -> Box<dyn Receive> {
    let mut config = PoolConfig::new(2048);
    config.placement.hugepages = Hugepages::Never;
    Box::new(Script {
        frames: frames.into_iter().collect(),
        pool: Pool::new(config).unwrap(),
        patient,
    })
}

fn udp(destination: MacAddr, serial: u32) -> Vec<u8> {
    let mut frame = Vec::new();
    let network =
        PacketBuilder::ethernet2([4; 6], destination.0).ipv4([10, 0, 0, 1], [10, 0, 0, 2], 64);
    network.udp((serial % 251) as u16, 9).write(&mut frame, &serial.to_be_bytes()).unwrap();
    frame
}

fn tagged(mut frame: Vec<u8>, tci: u16) -> Vec<u8> {
    frame.splice(12..12, [0x81, 0].into_iter().chain(tci.to_be_bytes()));
    frame
}

/// Three polled children, 32 deep, over `packets` numbered packets.
fn three_children(packets: u32, patient: bool) -> (Vec<Source>, Vec<Arc<QueueState>>) {
    let states: Vec<_> = (0..3).map(|_| Arc::new(QueueState::new().unwrap())).collect();
    let soft_rss = SoftRss::new(&RssConfig::new(RssFields::all()), 3).ok();
    let policy = Arc::new(Policy { soft_rss, ..Policy::default() });
    let mut children =
        spread(vec![script((0..packets).map(|serial| udp(OWN, serial)), patient)], &states, |_| 32);
    for (child, state) in children.iter_mut().zip(&states) {
        child.set_policy(&policy);
        state.polled.store(true, Ordering::Relaxed);
    }
    (children, states)
}

fn poll(source: &mut Source, times: usize) -> Vec<Mbuf> {
    let (mut burst, mut caches, mut packets) = (Burst::new(32), Caches::default(), Vec::new());
    for _ in 0..times {
        source.receive(&mut burst, &mut caches);
        packets.extend(std::iter::from_fn(|| burst.pop_front()));
    }
    packets
}

fn totals(states: &[Arc<QueueState>]) -> Counts {
    states.iter().map(|state| state.ledger.counts()).sum()
}

#[test]
fn children_on_their_own_threads_get_a_whole_file_in_order() {
    let (children, states) = three_children(50_000, true);
    std::thread::scope(|scope| {
        for (queue, mut child) in (0..).zip(children) {
            scope.spawn(move || {
                let mut last = None;
                while child.has_backlog() {
                    for packet in poll(&mut child, 1) {
                        assert_eq!(packet.hash().unwrap() % 128 % 3, queue);
                        let serial = Some(u32::from_be_bytes(*packet.data().last_chunk().unwrap()));
                        assert!(serial > last);
                        last = serial;
                    }
                    std::thread::yield_now();
                }
            });
        }
    });
    assert_eq!((totals(&states).packets, totals(&states).total_dropped()), (50_000, 0));
}

#[test]
fn a_file_waits_for_a_slow_child_and_stopping_counts_what_was_held() {
    let (mut children, states) = three_children(1000, true);
    let delivered = poll(&mut children[0], 200).len() as u64;
    assert!(delivered < 100 && children[0].has_backlog());
    assert_eq!(totals(&states).total_dropped(), 0);
    drop(children);
    let stopped = totals(&states).dropped(DropReason::Stopped);
    assert!(stopped > 32 && (delivered + stopped).is_multiple_of(32), "whole bursts were read");
}

#[test]
fn live_traffic_for_a_full_or_unpolled_child_is_dropped_and_counted() {
    let (mut children, states) = three_children(1000, false);
    states[2].polled.store(false, Ordering::Relaxed);
    poll(&mut children[0], 200);
    drop(children);
    let [served, slow, unpolled] = [0, 1, 2].map(|queue| states[queue].ledger.counts());
    assert_eq!((served.total_dropped(), slow.dropped(DropReason::Stopped)), (0, 32));
    assert_eq!(
        served.packets
            + 32
            + slow.dropped(DropReason::QueueFull)
            + unpolled.dropped(DropReason::Unpolled),
        1000
    );
}

#[test]
fn a_sleeping_child_is_woken_by_the_child_that_drains() {
    let (mut children, states) = three_children(32, false);
    let mut sleeper = Sleeper::default();
    states[1].waker.arm(&mut sleeper);
    children[1].arm(&mut sleeper);
    let start = Instant::now();
    std::thread::scope(|scope| {
        scope.spawn(|| poll(&mut children[0], 1));
        sleeper.sleep(Duration::from_mins(1));
    });
    assert!(start.elapsed() < Duration::from_mins(1));
    assert!(!poll(&mut children[1], 1).is_empty());
}

fn through(policy: Policy, frames: &[Vec<u8>]) -> (Vec<Mbuf>, Counts) {
    let state = Arc::new(QueueState::new().unwrap());
    let mut source = Source::direct(script(frames.to_vec(), false), Arc::clone(&state));
    source.set_policy(&Arc::new(policy));
    (poll(&mut source, 1), state.ledger.counts())
}

#[test]
fn the_filter_admits_what_it_was_told_to() {
    let (other, group, other_group) = (MacAddr([2; 6]), MacAddr([1; 6]), MacAddr([3; 6]));
    let mut frames =
        [OWN, MacAddr::BROADCAST, other, group, other_group].map(|to| udp(to, 0)).to_vec();
    frames.extend([
        tagged(udp(OWN, 0), 0xe005),
        tagged(udp(OWN, 0), 6),
        tagged(udp(OWN, 0), 0xe000),
        vec![0xff; 5],
    ]);
    let check = |change: &dyn Fn(&mut MacFilter), admitted: &[usize]| {
        let mut filter = MacFilter::default();
        change(&mut filter);
        let (packets, counts) =
            through(Policy { filter: Some((OWN, filter)), ..Policy::default() }, &frames);
        let expected: Vec<_> = admitted.iter().map(|&index| frames[index].clone()).collect();
        assert_eq!(packets.iter().map(Mbuf::to_vec).collect::<Vec<_>>(), expected);
        assert_eq!(counts.packets + counts.dropped(DropReason::Filtered), 9);
    };
    check(&|_| (), &[0, 1, 5, 6, 7]);
    check(&|filter| filter.macs.extend([other, group]), &[0, 1, 2, 3, 5, 6, 7]);
    check(&|filter| filter.all_multicast = true, &[0, 1, 3, 4, 5, 6, 7]);
    check(&|filter| filter.vlans.extend([5]), &[5]);
    check(&|filter| filter.vlans.extend([0, 5]), &[0, 1, 5, 7]);
    check(&|filter| (filter.isolated, filter.promiscuous) = (true, true), &[]);
    check(&|filter| (filter.promiscuous, filter.vlans) = (true, [0].into()), &[0, 1, 2, 3, 4, 7]);
    check(&|filter| filter.promiscuous = true, &[0, 1, 2, 3, 4, 5, 6, 7, 8]);
}

#[test]
fn tags_are_stripped_and_checksums_verified() {
    let mut damaged = udp(OWN, 1);
    damaged[44] ^= 1;
    let policy = Policy { strip_vlan: true, verify_checksums: true, ..Policy::default() };
    let (packets, counts) = through(policy, &[tagged(udp(OWN, 1), 0xa007), damaged]);
    assert_eq!((packets[0].to_vec(), packets[0].stripped_vlan()), (udp(OWN, 1), Some(0xa007)));
    assert!(packets[0].flags().contains(Flags::IP_CHECKSUM_GOOD | Flags::L4_CHECKSUM_GOOD));
    assert_eq!(packets[1].flags(), Flags::IP_CHECKSUM_GOOD | Flags::L4_CHECKSUM_BAD);
    assert_eq!(counts.bytes, 2 * 46);
}
