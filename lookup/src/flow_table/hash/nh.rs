//! The hash for any CPU: NH, then multiply-shift.
//!
//! Both are universal, so two keys have the same 64 bits with a probability below 2⁻⁶¹.

use super::{BLOCK, Block, PIECE, secret};

pub(super) struct Nh {
    addends: [[u64; 2]; PIECE / BLOCK],
    /// Odd.
    multiplier: u128,
}

impl Nh {
    pub(super) fn random() -> Self {
        let addends = std::array::from_fn(|_| [secret() as u64, secret() as u64]);
        Self { addends, multiplier: secret() | 1 }
    }

    /// `len` tells a key's own zeros from the padding.
    #[inline(always)]
    pub(super) fn of(&self, blocks: &[Block], len: usize) -> u64 {
        let mut sum = len as u128;
        for (&block, &[low, high]) in blocks.iter().zip(&self.addends) {
            let block = u128::from_le_bytes(block);
            let (low, high) =
                (low.wrapping_add(block as u64), high.wrapping_add((block >> 64) as u64));
            sum = sum.wrapping_add(u128::from(low) * u128::from(high));
        }
        (sum.wrapping_mul(self.multiplier) >> 64) as u64
    }
}
