//! Fills a flow table with IPv4 five-tuples, and looks them up at random in bursts of 32. `ci/bench` runs this beside
//! `ci/peers/flows.c`, which draws the same ones. Both take the number of flows and the bytes of a key: 40 for a
//! `FlowKey`, or 16 for one with no room for IPv6. They print millions of lookups a second, a digest of the values, the
//! table's bytes, and the seconds that making and filling it took.

use std::error::Error;
use std::hash::Hash;
use std::hint::black_box;
use std::time::{Duration, Instant};

use pollmode_lookup::FlowTable;
use pollmode_mbuf::header::{FiveTuple, FlowKey, protocol};

const BURST: usize = 32;
/// Keys are drawn between the timings, so many at a time that they are in the cache, as a parser leaves them.
const BATCH: usize = 512;
const BATCHES: usize = 40_000;

/// The source and the destination, and their ports.
fn ends(number: u32) -> (u32, u32, u16, u16) {
    let bits = (u64::from(number) + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    // An odd multiplier gives each flow a source of its own.
    (number.wrapping_mul(2_654_435_761), (bits >> 32) as u32, (bits >> 16) as u16, bits as u16)
}

fn flow_key(number: u32) -> FlowKey {
    let (source, destination, source_port, destination_port) = ends(number);
    let source = (source.to_be_bytes(), source_port).into();
    let destination = (destination.to_be_bytes(), destination_port).into();
    FiveTuple { source, destination, protocol: protocol::UDP }.into()
}

fn ipv4_key(number: u32) -> u128 {
    let (source, destination, source_port, destination_port) = ends(number);
    let ports = u32::from(source_port) << 16 | u32::from(destination_port);
    zerocopy::transmute!([source, destination, ports, protocol::UDP.into()])
}

#[inline(never)]
fn sum_of_values<K: Copy + Eq + Hash>(
    table: &mut FlowTable<K, u64>,
    burst: &[K],
    now: Duration,
) -> u64 {
    let mut found = table.lookup(burst.iter().copied(), now);
    (0..burst.len()).map(|position| found.get_mut(position).map_or(0, |value| *value)).sum()
}

fn main() -> Result<(), Box<dyn Error>> {
    match std::env::args().filter_map(|word| word.parse().ok()).collect::<Vec<_>>()[..] {
        [flows, 16] => measure(flows, ipv4_key),
        [flows, 40] => measure(flows, flow_key),
        _ => Err("this takes the number of flows, and 16 or 40; run `ci/bench flows`".into()),
    }
}

fn measure<K: Copy + Eq + Hash>(
    flows: u32,
    flow: impl Fn(u32) -> K + Copy,
) -> Result<(), Box<dyn Error>> {
    let (mut keys, began) = (Vec::with_capacity(BATCH), Instant::now());
    let mut table = FlowTable::new(flows as usize, Duration::from_mins(1))?;
    for first in (0..flows).step_by(BURST) {
        let numbers = first..flows.min(first + BURST as u32);
        let mut found = table.lookup(numbers.clone().map(flow), Duration::ZERO);
        for (position, number) in numbers.enumerate() {
            found.insert(position, u64::from(number) + 1)?;
        }
    }
    let filling = began.elapsed().as_secs_f64();

    let (mut state, mut digest, mut spent) = (1_u64, 0_u64, Duration::ZERO);
    for _ in 0..BATCHES {
        keys.clear();
        keys.extend((0..BATCH).map(|_| {
            state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            flow((((state >> 32) * u64::from(flows)) >> 32) as u32)
        }));
        let start = Instant::now();
        for burst in black_box(&keys).chunks(BURST) {
            let sum = sum_of_values(&mut table, burst, start - began);
            digest = digest.wrapping_mul(31).wrapping_add(sum);
        }
        spent += start.elapsed();
    }
    let rate = (BATCHES * BATCH) as f64 / spent.as_secs_f64() / 1e6;
    println!("{rate:.2} {digest:016x} {} {filling:.6}", table.memory());
    Ok(())
}
