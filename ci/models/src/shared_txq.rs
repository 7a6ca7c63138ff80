//! Several senders on one transmit queue.

use std::sync::{Arc, Mutex};

use pollmode_mbuf::{Backing, Burst, Caches, Ledger};
use pollmode_txq::{OffloadQueue, Transmit, share_device};

use crate::{Places, explore, numbered, small_pool, spawn};

struct Device {
    sent: Arc<Mutex<Vec<pollmode_mbuf::Mbuf>>>,
    registers: Places,
}

impl Transmit for Device {
    fn transmit(&mut self, burst: &mut Burst, _: &mut Caches, _: &Ledger) {
        self.registers.touch(0);
        self.sent.lock().unwrap().extend(burst.drain());
    }
}

#[test]
fn a_sender_that_is_told_that_nothing_is_left_has_had_its_packet_sent() {
    explore(3, || {
        let (pool, sent) = (small_pool(2, Backing::Private), Arc::new(Mutex::new(Vec::new())));
        let device = Device { sent: Arc::clone(&sent), registers: Places::new(1) };
        let sinks = share_device(
            OffloadQueue::new(Box::new(device), pool.clone()),
            &[Arc::default(), Arc::default()],
            |_| 2,
        );
        let mut packets = numbered(&pool, 2);
        let senders = sinks.into_iter().zip(packets.drain()).map(|(mut sink, packet)| {
            let sent = Arc::clone(&sent);
            spawn(move || {
                let (serial, mut burst, mut caches) =
                    (packet.user(), Burst::new(1), Caches::default());
                burst.push(packet).unwrap();
                sink.send(&mut burst, &mut caches);
                let is_left = sink.reap(&mut caches);
                let times =
                    sent.lock().unwrap().iter().filter(|packet| packet.user() == serial).count();
                assert!(times == 1 || (times == 0 && is_left));
                sink
            })
        });
        senders.collect::<Vec<_>>().into_iter().for_each(|sender| drop(sender.join().unwrap()));
    });
}
