//! The packet ring.

use pollmode_mbuf::{Backing, Burst, Mbuf, ring};

use crate::{Places, explore, numbered, small_pool, spawn};

const SLOTS: u64 = 2;
const PACKETS: u64 = 4;

#[test]
fn packets_and_slots_change_hands_in_order() {
    explore(3, || {
        let pool = small_pool(PACKETS as u32, Backing::Private);
        let (mut producer, mut consumer) = ring::new(SLOTS as usize);
        // What was done to each packet before it was sent, and to its slot before that was given back.
        let (written, read) = (Places::new(PACKETS as usize), Places::new(PACKETS as usize));
        let mut packets = numbered(&pool, PACKETS as usize);

        let sender = spawn({
            let (written, read) = (written.clone(), read.clone());
            move || {
                for packet in packets.drain() {
                    let (serial, mut burst) = (packet.user(), Burst::new(1));
                    written.touch(serial);
                    burst.push(packet).unwrap();
                    while producer.send(&mut burst) == 0 {
                        loom::thread::yield_now();
                    }
                    serial.checked_sub(SLOTS).inspect(|&evicted| read.touch(evicted));
                }
            }
        });

        let mut received = Vec::new();
        for serial in 0..PACKETS {
            let mut burst = Burst::new(1);
            read.touch(serial);
            while consumer.receive(&mut burst) == 0 {
                loom::thread::yield_now();
            }
            written.touch(serial);
            received.extend(burst.drain());
        }
        sender.join().unwrap();
        assert!(received.iter().map(Mbuf::user).eq(0..PACKETS));
    });
}
