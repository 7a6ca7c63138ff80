//! The hash for a CPU with AES-NI: the XOR of each block after four rounds of AES, all with secrets of their own.
//!
//! No difference passes four such rounds with a probability above 2⁻¹¹³, so two keys have the same 64 bits with one
//! of at most 2⁻⁴⁹. With fewer rounds, some keys would often collide under any secrets.
#![expect(unsafe_code, reason = "CPU instructions")]

use std::arch::x86_64::__m128i;
use std::array::from_fn;

use super::{BLOCK, Block, PIECE, secret};

/// One exists only if the CPU has the instructions.
pub(super) struct Aes {
    round_keys: [[__m128i; 4]; PIECE / BLOCK],
    /// For each length, which tells a key's own zeros from the padding.
    starts: [__m128i; PIECE + 1],
}

#[inline(always)]
fn vector(block: Block) -> __m128i {
    // SAFETY: any 16 bytes are a vector.
    unsafe { std::mem::transmute(block) }
}

impl Aes {
    pub(super) fn random() -> Option<Self> {
        let secret = |_| vector(secret().to_le_bytes());
        is_x86_feature_detected!("aes")
            .then(|| Self { round_keys: from_fn(|_| from_fn(secret)), starts: from_fn(secret) })
    }

    #[inline(always)]
    pub(super) fn of(&self, blocks: &[Block], len: usize) -> u64 {
        let mut sum = self.starts[len];
        for (&block, keys) in blocks.iter().zip(&self.round_keys) {
            // SAFETY: the CPU has AES-NI, and only registers are used. The intrinsics could not be inlined into a
            // caller that is compiled without it.
            unsafe {
                std::arch::asm!(
                    "pxor {state}, {0}",
                    "aesenc {state}, {1}",
                    "aesenc {state}, {2}",
                    "aesenc {state}, {3}",
                    "aesenc {state}, {4}",
                    in(xmm_reg) keys[0],
                    in(xmm_reg) keys[1],
                    in(xmm_reg) keys[2],
                    in(xmm_reg) keys[3],
                    in(xmm_reg) sum,
                    state = inout(xmm_reg) vector(block) => sum,
                    options(nomem, nostack, preserves_flags),
                );
            }
        }
        // SAFETY: every x86-64 CPU has SSE2.
        unsafe { std::arch::x86_64::_mm_cvtsi128_si64(sum) }.cast_unsigned()
    }
}
