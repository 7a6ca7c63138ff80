//! The software parent, whose children take turns to drain the device.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use pollmode_mbuf::{Backing, Burst, Caches, Ledger, Mbuf};
use pollmode_rss::{RssConfig, RssFields, SoftRss};
use pollmode_rxq::{Policy, QueueState, Receive, Sleeper, Source, spread};

use crate::{Places, explore, numbered, small_pool, spawn};

const PACKETS: usize = 4;

/// Gives two packets at a time: one for each child.
struct Device {
    packets: Burst,
    registers: Places,
}

impl Receive for Device {
    fn receive(&mut self, burst: &mut Burst, _: &mut Caches, _: &Ledger) {
        self.registers.touch(0);
        for packet in std::iter::from_fn(|| self.packets.pop_front()).take(2) {
            burst.push(packet).unwrap();
        }
    }

    fn arm(&mut self, sleeper: &mut Sleeper) {
        self.registers.touch(0);
        if !self.packets.is_empty() {
            sleeper.stay_awake();
        }
    }
}

fn family() -> [(Source, Arc<QueueState>); 2] {
    let mut packets = numbered(&small_pool(PACKETS as u32, Backing::Private), PACKETS);
    for packet in packets.iter_mut() {
        // Two of Microsoft's vectors: the first hash is even, and the second odd.
        let addresses =
            [[66, 9, 149, 187, 161, 142, 100, 80], [153, 39, 163, 191, 202, 188, 127, 2]];
        let flow = addresses[packet.user() as usize % 2];
        packet.data_mut()[12..18].copy_from_slice(&[8, 0, 0x45, 0, 0, 46]);
        packet.data_mut()[26..34].copy_from_slice(&flow);
    }
    let states = [(); 2].map(|()| Arc::new(QueueState::new().unwrap()));
    let device = Device { packets, registers: Places::new(1) };
    let soft_rss = SoftRss::new(&RssConfig::new(RssFields::all()), 2).ok();
    let policy = Arc::new(Policy { soft_rss, ..Policy::default() });
    let mut children = spread(vec![Box::new(device)], &states, |_| 4).into_iter();
    states.map(|state| {
        let mut child = children.next().unwrap();
        child.set_policy(&policy);
        state.polled.store(true, Ordering::Relaxed);
        (child, state)
    })
}

fn poll(child: &mut Source, received: &mut Vec<Mbuf>) {
    let mut burst = Burst::new(PACKETS);
    child.receive(&mut burst, &mut Caches::default());
    received.extend(burst.drain());
}

#[test]
fn each_child_gets_its_own_packets_once_and_in_order() {
    explore(2, || {
        let workers = family().map(|(mut child, _)| {
            spawn(move || {
                let mut received = Vec::new();
                poll(&mut child, &mut received);
                (child, received)
            })
        });
        let mut children = workers.map(|worker| worker.join().unwrap());
        for ((child, received), first) in children.iter_mut().zip(0..) {
            (0..2).for_each(|_| poll(child, received));
            assert_eq!(received.iter().map(Mbuf::user).collect::<Vec<_>>(), [first, first + 2]);
        }
    });
}

#[test]
fn a_child_does_not_sleep_through_what_another_drained_for_it() {
    explore(3, || {
        let [(mut busy, _), (mut sleepy, state)] = family();
        let drainer = spawn(move || {
            let mut received = Vec::new();
            (0..2).for_each(|_| poll(&mut busy, &mut received));
            (busy, received)
        });
        let mut sleeper = Sleeper::default();
        state.waker.arm(&mut sleeper);
        sleepy.arm(&mut sleeper);

        let _kept = drainer.join().unwrap();
        assert!(sleeper.sleep(Duration::from_nanos(1)));
    });
}
