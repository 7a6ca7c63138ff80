use pollmode::{Burst, Caches, Mbuf, RxQueue};

fn use_after_submitting(packet: Mbuf, burst: &mut Burst) -> usize {
    let _ = burst.push(packet);
    packet.len()
}

fn poll_from_two_threads(queue: &mut RxQueue) {
    std::thread::scope(|scope| {
        scope.spawn(|| queue.receive(&mut Burst::new(1), &mut Caches::default()));
        scope.spawn(|| queue.receive(&mut Burst::new(1), &mut Caches::default()));
    });
}

fn keep_bytes_after_freeing(packet: Mbuf) -> u8 {
    let bytes = packet.data();
    drop(packet);
    bytes[0]
}

fn main() {}
