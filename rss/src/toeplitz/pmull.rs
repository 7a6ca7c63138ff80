//! Toeplitz as carry-less multiplication, on aarch64.
#![expect(unsafe_code, reason = "code for a detected CPU feature")]

use std::arch::aarch64::{uint8x16_t, vdupq_n_u8, veorq_u8, vmull_p64};

use zerocopy::transmute;

use super::{Block, Engine, Window, factors};

/// The key's [`factors`]. Exists only on a CPU that has PMULL.
pub(super) struct Factors([u64; 3]);

impl Factors {
    pub(super) fn new(window: &Window) -> Option<Self> {
        // Rust's name for the feature covers both instructions.
        std::arch::is_aarch64_feature_detected!("aes").then(|| Self(factors(window)))
    }

    #[target_feature(enable = "neon,aes")]
    fn accumulate_all(&self, blocks: &[Block], hashes: &mut [u32]) {
        for (block, hash) in blocks.iter().zip(hashes) {
            let mut sum = vdupq_n_u8(0);
            for (&word, factor) in block.as_chunks().0.iter().zip(self.0) {
                let product: uint8x16_t =
                    transmute!(vmull_p64(u32::from_be_bytes(word).into(), factor));
                sum = veorq_u8(sum, product);
            }
            let [_, reversed, ..]: [u32; 4] = transmute!(sum);
            *hash ^= reversed.reverse_bits();
        }
    }
}

impl Engine for Factors {
    fn accumulate(&self, blocks: &[Block], hashes: &mut [u32]) {
        // SAFETY: `new` found the feature.
        unsafe { self.accumulate_all(blocks, hashes) }
    }
}
