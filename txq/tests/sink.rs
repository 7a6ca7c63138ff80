//! Software offloads and shared queues, over a device that takes only so much at a time.

use std::sync::{Arc, Mutex};

use etherparse::{PacketBuilder, VlanId};
use pollmode_mbuf::{
    Burst, Caches, Counts, DropReason, Flags, Hugepages, Ledger, Mbuf, Pool, PoolConfig,
};
use pollmode_txq::{OffloadQueue, Sink, Transmit, share_device};
use proptest::prelude::*;

type Wire = Arc<Mutex<Vec<Vec<u8>>>>;

struct Narrow {
    wire: Wire,
    per_call: usize,
}

impl Transmit for Narrow {
    fn transmit(&mut self, burst: &mut Burst, _: &mut Caches, ledger: &Ledger) {
        for packet in std::iter::from_fn(|| burst.pop_front()).take(self.per_call) {
            assert!(!packet.flags().intersects(Flags::OFFLOADS));
            ledger.passed(1, packet.len());
            self.wire.lock().unwrap().push(packet.to_vec());
        }
    }
}

fn device(buffers: u32, per_call: usize) -> (OffloadQueue, Pool, Wire) {
    let mut config = PoolConfig::new(buffers);
    config.placement.hugepages = Hugepages::Never;
    let (pool, wire) = (Pool::new(config).unwrap(), Wire::default());
    (
        OffloadQueue::new(Box::new(Narrow { wire: Arc::clone(&wire), per_call }), pool.clone()),
        pool,
        wire,
    )
}

fn send_all(sink: &mut Sink, packets: impl IntoIterator<Item = Mbuf>, caches: &mut Caches) {
    let mut burst = Burst::new(32);
    packets.into_iter().for_each(|packet| burst.push(packet).unwrap());
    while !burst.is_empty() {
        sink.send(&mut burst, caches);
        std::thread::yield_now();
    }
    while sink.reap(caches) {
        std::thread::yield_now();
    }
}

#[derive(Clone, Copy, Debug)]
struct Shape {
    ipv6: bool,
    tcp: bool,
}

/// What `etherparse` makes of piece number `index`, which starts `offset` bytes into the payload.
fn build(shape: Shape, index: u16, offset: u32, last: bool, payload: &[u8]) -> Vec<u8> {
    let link = PacketBuilder::ethernet2([2; 6], [4; 6]).single_vlan(VlanId::try_new(9).unwrap());
    let network = if shape.ipv6 {
        link.ipv6([1; 16], [2; 16], 64)
    } else {
        let mut header =
            etherparse::Ipv4Header::new(0, 64, 0.into(), [10, 0, 0, 1], [10, 0, 0, 2]).unwrap();
        header.identification = index.wrapping_sub(3);
        link.ip(etherparse::IpHeaders::Ipv4(header, etherparse::Ipv4Extensions::default()))
    };
    let mut frame = Vec::new();
    if shape.tcp {
        let tcp = network.tcp(1, 2, offset.wrapping_sub(5000), 99).ack(7);
        let tcp = tcp.options(&[etherparse::TcpOptionElement::Timestamp(1, 2)]).unwrap();
        let tcp = if index == 0 { tcp.cwr() } else { tcp };
        if last { tcp.psh().fin() } else { tcp }.write(&mut frame, payload).unwrap();
    } else {
        network.udp(1, 2).write(&mut frame, payload).unwrap();
    }
    frame
}

proptest! {
    #[test]
    fn pieces_are_the_packets_that_a_sender_would_have_built(
        ipv6: bool, tcp: bool, len in 1..60_000_usize, size in 200..9000_u16, per_call in 1..80_usize,
    ) {
        let (shape, payload) = (Shape { ipv6, tcp }, (0..len).map(|at| (at % 251) as u8).collect::<Vec<_>>());
        // Too few buffers for all the pieces, so that cutting must pause.
        let (device, pool, wire) = device(40, per_call);
        let (mut sink, mut caches) = (Sink::direct(device, Arc::default()), Caches::new([&pool]));
        let mut whole = caches.of(&pool).alloc_copy(&build(shape, 0, 0, true, &payload)).unwrap();
        whole.set_segment_size(size);
        let after = caches.of(&pool).alloc_copy(b"a plain packet that must not overtake").unwrap();
        send_all(&mut sink, [whole, after], &mut caches);

        let mut expected: Vec<_> = (0..).zip(payload.chunks(size.into())).map(|(index, piece)| {
            let offset = usize::from(index) * usize::from(size);
            build(shape, index, offset as u32, offset + piece.len() == len, piece)
        }).collect();
        expected.push(b"a plain packet that must not overtake".to_vec());
        prop_assert!(*wire.lock().unwrap() == expected);
        drop((sink, caches));
        prop_assert_eq!(pool.available(), 40);
    }
}

#[test]
fn a_packet_whose_ip_length_is_zero_ends_with_its_frame_and_no_piece_has_its_jumbo_header() {
    let payload: Vec<_> = (0..150_000_usize).map(|at| (at % 251) as u8).collect();
    for (ipv6, has_jumbo_header) in [(false, false), (true, false), (true, true)] {
        let shape = Shape { ipv6, tcp: true };
        let mut frame = [&build(shape, 0, 0, true, &[]), &payload[..]].concat();
        frame[if ipv6 { 22..24 } else { 20..22 }].fill(0);
        if has_jumbo_header {
            let len = (frame.len() + 8 - 58) as u32;
            frame[24] = 0;
            frame.splice(58..58, [6, 0, 0xc2, 4].into_iter().chain(len.to_be_bytes()));
        }
        let (device, pool, wire) = device(100, 64);
        let (mut sink, mut caches) = (Sink::direct(device, Arc::default()), Caches::new([&pool]));
        let mut whole = caches.of(&pool).alloc_copy(&frame).unwrap();
        whole.set_segment_size(1000);
        send_all(&mut sink, [whole], &mut caches);
        let expected = (0..)
            .zip(payload.chunks(1000))
            .map(|(nth, piece)| build(shape, nth, 1000 * u32::from(nth), nth == 149, piece));
        assert!(wire.lock().unwrap().iter().cloned().eq(expected), "{ipv6} {has_jumbo_header}");
    }
}

#[test]
fn checksums_are_filled_and_an_impossible_request_is_one_counted_error() {
    let (device, pool, wire) = device(64, 1);
    let (ledger, mut caches) = (Arc::<Ledger>::default(), Caches::default());
    let good = build(Shape { ipv6: false, tcp: false }, 0, 0, true, &[7; 3001]);
    let mut packets = [&[0; 60][..], &good, &[0; 60], &good]
        .map(|frame| caches.of(&pool).alloc_copy(frame).unwrap());
    packets[0].insert_flags(Flags::FILL_L4_CHECKSUM);
    packets[1].write_at(28, &[1, 2]).and(packets[1].write_at(44, &[3, 4])).unwrap();
    packets[1].insert_flags(Flags::FILL_IP_CHECKSUM | Flags::FILL_L4_CHECKSUM);
    packets[2].set_segment_size(10);
    packets[3].set_segment_size(0);
    send_all(&mut Sink::direct(device, Arc::clone(&ledger)), packets, &mut caches);
    assert_eq!(*wire.lock().unwrap(), [good]);
    assert_eq!((ledger.counts().packets, ledger.counts().dropped(DropReason::Malformed)), (1, 3));
}

#[test]
fn a_shared_queue_keeps_each_senders_order_and_count() {
    let (device, pool, wire) = device(4096, 20);
    let ledgers: Vec<Arc<Ledger>> = (0..3).map(|_| Arc::default()).collect();
    std::thread::scope(|scope| {
        for (sender, mut sink) in (0_u8..).zip(share_device(device, &ledgers, |_| 16)) {
            let (pool, mut caches) = (&pool, Caches::default());
            scope.spawn(move || {
                for round in 0..200_u8 {
                    let packets: Vec<_> = (0..30)
                        .map(|nth| caches.of(pool).alloc_copy(&[sender, round, nth]).unwrap())
                        .collect();
                    send_all(&mut sink, packets, &mut caches);
                }
            });
        }
    });
    for (sender, ledger) in (0..).zip(&ledgers) {
        let own: Vec<_> =
            wire.lock().unwrap().iter().filter(|frame| frame[0] == sender).cloned().collect();
        assert!(own.is_sorted_by(|earlier, later| earlier < later));
        assert_eq!((own.len(), ledger.counts().packets), (6000, 6000));
    }
}

#[test]
fn what_a_closed_shared_queue_still_held_is_counted_as_stopped_and_not_as_sent() {
    let (device, pool, _) = device(256, 0);
    let (ledgers, mut caches) = ([Arc::<Ledger>::default(), Arc::default()], Caches::default());
    let mut sinks = share_device(device, &ledgers, |_| 16);
    let mut taken = 0;
    for sink in &mut sinks {
        let mut burst = Burst::new(100);
        caches.of(&pool).alloc_burst(&mut burst, 60);
        sink.send(&mut burst, &mut caches);
        taken += 100 - burst.len() as u64;
    }
    drop((sinks, caches));
    let total: Counts = ledgers.iter().map(|ledger| ledger.counts()).sum();
    assert!((32..200).contains(&taken));
    assert_eq!(
        (total.packets, total.dropped(DropReason::Stopped), pool.available()),
        (0, taken, 256)
    );
}
