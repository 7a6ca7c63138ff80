//! Reassembles datagrams of four full fragments, in bursts of 32. `ci/bench` runs this beside `ci/peers/reassembly.c`.
//! Both take the IP version, and how many datagrams' fragments take turns. They print millions of fragments a second, and the
//! bytes of all the datagrams. Making fragments and freeing datagrams is not timed.

use std::error::Error;
use std::time::{Duration, Instant};

use pollmode::header::{Frame, Layout};
use pollmode::ip::Reassembler;
use pollmode::{Burst, Caches, Pool, PoolConfig, checksum};

const BURST: usize = 32;
const PARTS: usize = 4;
const BATCH: usize = 512;
const BATCHES: usize = 20_000;

fn main() -> Result<(), Box<dyn Error>> {
    let [version @ (4 | 6), turns @ (1 | 128)] =
        std::env::args().filter_map(|word| word.parse().ok()).collect::<Vec<usize>>()[..]
    else {
        return Err("this takes 4 or 6, and 1 or 128; run `ci/bench reassembly`".into());
    };
    let (pool, mut caches, mut parts) =
        (Pool::new(PoolConfig::new(4096))?, Caches::default(), Burst::new(PARTS));
    let (end, id_at) = if version == 4 { ("10.0.0.1:9", 18) } else { ("[fd00::1]:9", 60) };
    let frame = Frame::udp(end.parse()?, end.parse()?, &[0; PARTS * 1448 - 8]).fragmentable(0);
    let cache = caches.of(&pool);
    cache.alloc_frame(&frame).ok_or("no buffer")?.fragment(
        if version == 4 { 1468 } else { 1496 },
        0,
        cache,
        &mut parts,
    )?;
    let network =
        Layout::parse(parts[0].data()).and_then(|layout| layout.network).ok_or("not IP")?;

    let mut reassembler = Reassembler::with_limits(1024, Duration::from_secs(15))?;
    let mut bursts: Vec<_> = (0..BATCH / BURST).map(|_| Burst::new(BURST)).collect();
    let (began, mut spent, mut bytes) = (Instant::now(), Duration::ZERO, 0);
    for batch in 0..BATCHES {
        for nth in 0..BATCH {
            let id = batch * BATCH / PARTS + nth / (turns * PARTS) * turns + nth % turns;
            let part = parts[nth / turns % PARTS].data();
            let mut packet = caches.of(&pool).alloc_unzeroed(part.len()).ok_or("no buffer")?;
            packet.write_at(0, &part[..80])?;
            packet.write_at(id_at, &(id as u16).to_be_bytes())?;
            checksum::fill_ip(packet.data_mut(), &network);
            bursts[nth / BURST].push(packet).or(Err("no room"))?;
        }
        let start = Instant::now();
        for burst in &mut bursts {
            reassembler.reassemble_at(burst, 0, start - began, |_, reason| panic!("{reason}"));
        }
        spent += start.elapsed();
        for burst in &mut bursts {
            bytes += burst.tally().bytes;
            caches.free(burst);
        }
    }
    println!("{:.2} {bytes}", (BATCHES * BATCH) as f64 / spent.as_secs_f64() / 1e6);
    Ok(())
}
