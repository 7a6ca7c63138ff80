//! The keyed hash: NH, then multiply-shift, then a fixed permutation.
//!
//! The first two are universal, so two keys that were chosen without the secret have the same 64 bits with a
//! probability below 2⁻⁶¹. They are also nearly linear, and the permutation keeps evenly spaced keys from getting
//! evenly spaced buckets.

use std::hash::{BuildHasher, Hash, Hasher, RandomState};

/// NH multiplies the two halves of each block.
const BLOCK: usize = 16;
/// The bound holds for keys of this many bytes. A longer one is hashed in pieces, each beginning with the last hash.
const PIECE: usize = 128;

pub(super) struct KeyedHash {
    addends: [[u64; 2]; PIECE / BLOCK],
    /// Odd.
    multiplier: u128,
}

impl KeyedHash {
    pub(super) fn random() -> Self {
        // This is SipHash, under a key from the operating system that differs for each call.
        let source = RandomState::new();
        let pair = |index: usize| [0, 1].map(|half| source.hash_one((index, half)));
        let [low, high] = pair(PIECE).map(u128::from);
        Self { addends: std::array::from_fn(pair), multiplier: high << 64 | low | 1 }
    }

    #[inline(always)]
    pub(super) fn of(&self, key: &impl Hash) -> u64 {
        let mut message = Message { hash: self, bytes: [0; PIECE], len: 0 };
        key.hash(&mut message);
        message.finish()
    }
}

/// The bytes of a key. For one of a fixed size, the compiler keeps them in registers.
struct Message<'a> {
    hash: &'a KeyedHash,
    bytes: [u8; PIECE],
    len: usize,
}

impl Message<'_> {
    #[cold]
    fn write_in_pieces(&mut self, bytes: &[u8]) {
        for &byte in bytes {
            if self.len == PIECE {
                let so_far = self.finish().to_le_bytes();
                (self.bytes, self.len) = ([0; PIECE], so_far.len());
                self.bytes[..self.len].copy_from_slice(&so_far);
            }
            self.bytes[self.len] = byte;
            self.len += 1;
        }
    }
}

impl Hasher for Message<'_> {
    #[inline(always)]
    fn write(&mut self, bytes: &[u8]) {
        match self.bytes.get_mut(self.len..self.len + bytes.len()) {
            Some(room) => {
                room.copy_from_slice(bytes);
                self.len += bytes.len();
            }
            None => self.write_in_pieces(bytes),
        }
    }

    #[inline(always)]
    fn finish(&self) -> u64 {
        let words = self.bytes.as_chunks::<8>().0;
        // The length tells a key's own zeros from the padding.
        let mut sum = self.len as u128;
        for block in 0..self.len.div_ceil(BLOCK) {
            let half = |half: usize| {
                let word = u64::from_le_bytes(words[2 * block + half]);
                u128::from(word.wrapping_add(self.hash.addends[block][half]))
            };
            sum = sum.wrapping_add(half(0) * half(1));
        }
        let hash = (sum.wrapping_mul(self.hash.multiplier) >> 64) as u64;
        // The multiplier is 2⁶⁴ over the golden ratio.
        (hash ^ hash >> 32).wrapping_mul(0x9e37_79b9_7f4a_7c15)
    }
}
