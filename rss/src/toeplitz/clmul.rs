//! Toeplitz as carry-less multiplication, on x86-64.
#![expect(unsafe_code, reason = "vector casts, and code for detected CPU features")]

use std::arch::x86_64::{
    __m128i, _mm_and_si128, _mm_clmulepi64_si128, _mm_or_si128, _mm_set_epi64x, _mm_set1_epi8,
    _mm_shuffle_epi8, _mm_slli_epi16, _mm_srli_epi16, _mm_unpackhi_epi64, _mm_unpacklo_epi32,
    _mm_xor_si128,
};

use super::{Block, Engine, Window, factors};

const INPUTS: usize = 4;

/// The key's [`factors`]. Exists only on a CPU that has the features.
pub(super) struct Factors([i64; 3]);

impl Factors {
    pub(super) fn new(window: &Window) -> Option<Self> {
        let supported = is_x86_feature_detected!("pclmulqdq") && is_x86_feature_detected!("ssse3");
        supported.then(|| Self(factors(window).map(u64::cast_signed)))
    }

    #[target_feature(enable = "pclmulqdq,ssse3")]
    fn accumulate_all(&self, blocks: &[Block], hashes: &mut [u32]) {
        let (full_blocks, last_blocks) = blocks.as_chunks::<INPUTS>();
        let (full_hashes, last_hashes) = hashes.as_chunks_mut::<INPUTS>();
        for (blocks, hashes) in full_blocks.iter().zip(full_hashes) {
            *hashes = words(_mm_xor_si128(vector(*hashes), self.hash_four(blocks)));
        }
        if !last_blocks.is_empty() {
            let padded =
                std::array::from_fn(|index| last_blocks.get(index).copied().unwrap_or_default());
            last_hashes
                .iter_mut()
                .zip(words(self.hash_four(&padded)))
                .for_each(|(hash, new)| *hash ^= new);
        }
    }

    #[inline]
    #[target_feature(enable = "pclmulqdq,ssse3")]
    fn hash_four(&self, blocks: &[Block; INPUTS]) -> __m128i {
        let products = [
            self.product(&blocks[0]),
            self.product(&blocks[1]),
            self.product(&blocks[2]),
            self.product(&blocks[3]),
        ];
        let first_two = _mm_unpacklo_epi32(products[0], products[1]);
        let last_two = _mm_unpacklo_epi32(products[2], products[3]);
        reverse_each_word(_mm_unpackhi_epi64(first_two, last_two))
    }

    #[inline]
    #[target_feature(enable = "pclmulqdq,ssse3")]
    fn product(&self, block: &Block) -> __m128i {
        let word = |index: usize| u32::from_ne_bytes(block.as_chunks().0[index]);
        let bytes = vector([word(0), word(1), word(2), 0]);
        // Each big-endian word becomes a 64-bit number; an index of 0x80 gives zero.
        let first_two =
            _mm_shuffle_epi8(bytes, vector([0x0001_0203, 0x8080_8080, 0x0405_0607, 0x8080_8080]));
        let third =
            _mm_shuffle_epi8(bytes, vector([0x0809_0a0b, 0x8080_8080, 0x8080_8080, 0x8080_8080]));
        let factors = _mm_set_epi64x(self.0[1], self.0[0]);
        _mm_xor_si128(
            _mm_xor_si128(
                _mm_clmulepi64_si128::<0x00>(first_two, factors),
                _mm_clmulepi64_si128::<0x11>(first_two, factors),
            ),
            _mm_clmulepi64_si128::<0x00>(third, _mm_set_epi64x(0, self.0[2])),
        )
    }
}

impl Engine for Factors {
    fn accumulate(&self, blocks: &[Block], hashes: &mut [u32]) {
        // SAFETY: `new` found the features.
        unsafe { self.accumulate_all(blocks, hashes) }
    }
}

#[inline]
#[target_feature(enable = "ssse3")]
fn reverse_each_word(words: __m128i) -> __m128i {
    let bytes =
        _mm_shuffle_epi8(words, vector([0x0001_0203, 0x0405_0607, 0x0809_0a0b, 0x0c0d_0e0f]));
    let reversed_nibbles = vector([0x0c04_0800, 0x0e06_0a02, 0x0d05_0901, 0x0f07_0b03]);
    let reverse =
        |nibbles| _mm_shuffle_epi8(reversed_nibbles, _mm_and_si128(nibbles, _mm_set1_epi8(0x0f)));
    _mm_or_si128(_mm_slli_epi16::<4>(reverse(bytes)), reverse(_mm_srli_epi16::<4>(bytes)))
}

#[inline]
fn vector(words: [u32; 4]) -> __m128i {
    zerocopy::transmute!(words)
}

#[inline]
fn words(vector: __m128i) -> [u32; 4] {
    zerocopy::transmute!(vector)
}
