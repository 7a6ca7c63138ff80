//! Toeplitz as bit-matrix products.
//!
//! Byte `j` of the hash is the XOR, over the input's bytes `i`, of byte `i` times an 8×8 bit matrix
//! made from key bytes `i + j` and `i + j + 1`. GFNI applies one matrix to eight bytes in each 64-bit
//! lane. So a lane gets the same byte of eight different inputs, and no multiplier is ever idle.
#![expect(unsafe_code, reason = "vector loads and stores, and code for detected CPU features")]

use std::arch::x86_64::{
    __m512i, _mm256_mask_storeu_epi32, _mm256_maskz_loadu_epi32, _mm256_permutexvar_epi8,
    _mm256_xor_si256, _mm512_castsi256_si512, _mm512_castsi512_si256, _mm512_extracti64x4_epi64,
    _mm512_gf2p8affine_epi64_epi8, _mm512_maskz_loadu_epi32, _mm512_permutex2var_epi8,
    _mm512_setzero_si512, _mm512_xor_si512,
};

use super::{Block, Engine, Window, key_bits};

const INPUTS: usize = 8;
/// Each step covers two input bytes: lanes 0 to 3 make the four hash bytes from one, 4 to 7 from the next.
const STEPS: usize = size_of::<Block>() / 2;

/// Exists only on a CPU that has the features.
pub(super) struct Multiplier {
    matrices: [__m512i; STEPS],
    gathers: [__m512i; STEPS],
    scatter: __m512i,
}

impl Multiplier {
    pub(super) fn new(window: &Window) -> Option<Self> {
        let supported = is_x86_feature_detected!("gfni")
            && is_x86_feature_detected!("avx512vbmi")
            && is_x86_feature_detected!("avx512vl");
        let input_byte = |step: usize, lane: usize| 2 * step + lane / 4;
        supported.then(|| Self {
            matrices: std::array::from_fn(|step| {
                vector(|lane, row| {
                    (key_bits(window, 8 * input_byte(step, lane) + row) >> (24 - 8 * (lane % 4)))
                        as u8
                })
            }),
            gathers: std::array::from_fn(|step| {
                vector(|lane, input| (input * size_of::<Block>() + input_byte(step, lane)) as u8)
            }),
            // From four lanes of hash bytes, most significant first, to eight little-endian words.
            scatter: vector(|lane, byte| ((3 - byte % 4) * INPUTS + 2 * lane + byte / 4) as u8),
        })
    }

    #[target_feature(enable = "gfni,avx512vbmi,avx512vl")]
    fn accumulate_all(&self, blocks: &[Block], hashes: &mut [u32]) {
        let (full_blocks, last_blocks) = blocks.as_chunks::<INPUTS>();
        let (full_hashes, last_hashes) = hashes.as_chunks_mut::<INPUTS>();
        for (blocks, hashes) in full_blocks.iter().zip(full_hashes) {
            self.accumulate_eight(blocks, hashes);
        }
        if !last_blocks.is_empty() {
            self.accumulate_eight(last_blocks, last_hashes);
        }
    }

    #[inline]
    #[target_feature(enable = "gfni,avx512vbmi,avx512vl")]
    fn accumulate_eight(&self, blocks: &[Block], hashes: &mut [u32]) {
        let count = blocks.len().min(hashes.len()).min(INPUTS);
        let (words, outputs) = ((1_u32 << (3 * count)) - 1, ((1_u32 << count) - 1) as u8);
        let start = blocks.as_ptr();
        // SAFETY: the masks select only the words of the first `count` blocks.
        let (low, high) = unsafe {
            (
                _mm512_maskz_loadu_epi32(words as u16, start.cast()),
                _mm256_maskz_loadu_epi32((words >> 16) as u8, start.wrapping_byte_add(64).cast()),
            )
        };
        let mut sum = _mm512_setzero_si512();
        for (&gather, &matrices) in self.gathers.iter().zip(&self.matrices) {
            let bytes = _mm512_permutex2var_epi8(low, gather, _mm512_castsi256_si512(high));
            sum = _mm512_xor_si512(sum, _mm512_gf2p8affine_epi64_epi8::<0>(bytes, matrices));
        }
        let sum =
            _mm256_xor_si256(_mm512_castsi512_si256(sum), _mm512_extracti64x4_epi64::<1>(sum));
        let new = _mm256_permutexvar_epi8(_mm512_castsi512_si256(self.scatter), sum);
        // SAFETY: the mask selects only the first `count` hashes.
        unsafe {
            let old = _mm256_maskz_loadu_epi32(outputs, hashes.as_ptr().cast());
            _mm256_mask_storeu_epi32(
                hashes.as_mut_ptr().cast(),
                outputs,
                _mm256_xor_si256(old, new),
            );
        }
    }
}

impl Engine for Multiplier {
    fn accumulate(&self, blocks: &[Block], hashes: &mut [u32]) {
        // SAFETY: `new` found the features.
        unsafe { self.accumulate_all(blocks, hashes) }
    }
}

/// A vector from the value of each byte of each 64-bit lane.
fn vector(byte: impl Fn(usize, usize) -> u8) -> __m512i {
    let bytes: [u8; 64] = std::array::from_fn(|index| byte(index / 8, index % 8));
    zerocopy::transmute!(bytes)
}
