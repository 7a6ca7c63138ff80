//! Hashes IPv4 tuples with ports, in bursts of 32. `ci/bench` runs this beside `ci/peers/toeplitz.c`,
//! which draws the same tuples; both print millions of hashes a second and a digest of the results.

use std::hint::black_box;
use std::time::{Duration, Instant};

use pollmode_rss::{Block, Method, RssKey, Toeplitz};

const TUPLES: usize = 1024;
const BURST: usize = 32;

fn main() {
    let mut state = 1_u32;
    let mut next_byte = || {
        state = state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
        (state >> 24) as u8
    };
    let tuples: Vec<Block> = (0..TUPLES).map(|_| std::array::from_fn(|_| next_byte())).collect();

    for method in Method::ALL {
        let Some(toeplitz) = Toeplitz::with_method(&RssKey::default(), method) else { continue };
        let mut hashes = [0; TUPLES];
        let (start, mut passes) = (Instant::now(), 0);
        while start.elapsed() < Duration::from_millis(300) {
            for _ in 0..100 {
                for (tuples, hashes) in
                    black_box(&tuples).chunks(BURST).zip(hashes.as_chunks_mut::<BURST>().0)
                {
                    hashes.fill(0);
                    toeplitz.accumulate(0, tuples, hashes);
                }
                black_box(&mut hashes);
            }
            passes += 100;
        }
        let rate = (passes * TUPLES) as f64 / start.elapsed().as_secs_f64() / 1e6;
        let digest =
            hashes.iter().fold(0_u32, |digest, &hash| digest.wrapping_mul(31).wrapping_add(hash));
        println!("{method:?} {rate:.1} {digest:08x}");
    }
}
