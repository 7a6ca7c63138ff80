//! What a driver itself spends on a packet. `ci/bench` runs this.
//!
//! `pollmode-cost BURSTS RECEIVER [SENDER]` sends 64-byte frames in bursts of 32, lets the device finish, and
//! receives them, `BURSTS` at a time. It prints how many packets it moved, and the median cycles for one
//! in each of the two functions below. Under callgrind, their instructions are counted.
//!
//! `pollmode-cost stage` runs a stage instead, and prints how many packets that moved.

mod stage;

use std::time::Duration;

use pollmode::{Burst, Caches, Config, Plan, PortConfig, Result, Runtime, RxQueue, TxQueue};
use pollmode_mbuf::cycles;

const PACKETS: usize = 1 << 16;
const BURST: usize = 32;
const SHORTEST_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(50);

/// Posts a burst, and frees those that are done.
#[inline(never)]
fn measured_send(tx: &mut TxQueue, burst: &mut Burst, caches: &mut Caches) -> usize {
    tx.send(burst, caches)
}

/// Receives a burst, and allocates and posts as many buffers.
#[inline(never)]
fn measured_receive(rx: &mut RxQueue, burst: &mut Burst, caches: &mut Caches) -> usize {
    rx.receive(burst, caches)
}

fn timed(samples: &mut Vec<u64>, work: impl FnOnce() -> usize) -> usize {
    let start = cycles();
    let packets = work();
    samples.extend((packets == BURST).then_some(cycles() - start));
    packets
}

fn main() -> Result<()> {
    let mut arguments = std::env::args().skip(1).peekable();
    if arguments.next_if_eq("stage").is_some() {
        println!("{}", stage::send_each()?);
        return Ok(());
    }
    let bursts: usize =
        arguments.next().and_then(|count| count.parse().ok()).expect("a count of bursts");
    let (mut config, mut port) = (Config::default(), PortConfig::default());
    // With an RSS parent, where the device has one. The frames are not IP, so all reach the first child.
    port.rx_queues = 2;
    for device in arguments {
        config.add_port(device.parse()?, port.clone());
    }
    let runtime = Runtime::start(Plan::new(config)?)?;
    while !runtime.ports().iter().all(|port| port.info().link_up) {
        std::thread::sleep(Duration::from_millis(10));
    }
    let sender = runtime.ports().last().expect("a device");
    let (mut rx, mut tx) = (runtime.ports()[0].rx_queue(0)?, sender.tx_queue(0)?);
    let (pool, mut caches, mut burst) = (sender.pool(), runtime.caches(), Burst::new(BURST));

    let (mut receiving, mut sending, mut pause) = (Vec::new(), Vec::new(), SHORTEST_PAUSE);
    for _ in 0..PACKETS / BURST / bursts {
        for _ in 0..bursts {
            caches.of(&pool).alloc_burst(&mut burst, 64);
            assert_eq!(burst.len(), BURST, "the pool is too small");
            // On a busy host a model may deliver frames well before it completes their sends.
            while timed(&mut sending, || measured_send(&mut tx, &mut burst, &mut caches)) < BURST
                && !burst.is_empty()
            {
                std::thread::sleep(SHORTEST_PAUSE);
            }
        }
        let mut expected = bursts * BURST;
        while expected > 0 {
            std::thread::sleep(pause);
            while expected > 0
                && let count @ 1.. =
                    timed(&mut receiving, || measured_receive(&mut rx, &mut burst, &mut caches))
            {
                caches.free(&mut burst);
                expected -= count;
            }
            // Empty polls are measured too, so adapt the pause until the device has usually finished before the
            // first poll.
            pause = pause
                .mul_f64(if expected > 0 { 2.0 } else { 0.995 })
                .clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
        }
    }
    let [receive, send] = [receiving, sending].map(|mut samples| {
        samples.sort_unstable();
        samples[samples.len() / 2] as f64 / BURST as f64
    });
    println!("{PACKETS} {receive:.1} {send:.1}");
    Ok(())
}
