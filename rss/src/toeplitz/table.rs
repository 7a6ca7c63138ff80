//! Toeplitz by table look-up.

use super::{Block, Engine, Window, key_bits};

/// For each byte of a block, the hash of each of its values.
pub(super) struct Tables([[u32; 256]; size_of::<Block>()]);

impl Tables {
    pub(super) fn new(window: &Window) -> Self {
        Self(std::array::from_fn(|byte| {
            let mut table = [0; 256];
            for value in 1..256_usize {
                let lowest_bit = value.trailing_zeros() as usize;
                table[value] =
                    table[value & (value - 1)] ^ key_bits(window, 8 * byte + 7 - lowest_bit);
            }
            table
        }))
    }
}

impl Engine for Tables {
    fn accumulate(&self, blocks: &[Block], hashes: &mut [u32]) {
        for (block, hash) in blocks.iter().zip(hashes) {
            *hash = block
                .iter()
                .zip(&self.0)
                .fold(*hash, |hash, (&byte, table)| hash ^ table[usize::from(byte)]);
        }
    }
}
