//! AVX2 and AVX-512.
#![expect(unsafe_code, reason = "code for a detected CPU feature")]

#[allow(clippy::wildcard_imports, reason = "the intrinsics' names say where they are from")]
use std::arch::x86_64::*;

use zerocopy::transmute;

use super::{Vectors, Work};

macro_rules! instruction_set {
    ($name:ident, $feature:tt, $lanes:literal, $pack:ident, $gather:ident) => {
        #[derive(Clone, Copy, Debug)]
        pub(in super::super) struct $name(());

        impl $name {
            pub(super) fn detect() -> Option<Self> {
                (is_x86_feature_detected!($feature) && is_x86_feature_detected!("popcnt"))
                    .then_some(Self(()))
            }

            #[inline]
            pub(super) fn run(self, work: impl Work) {
                #[target_feature(enable = $feature, enable = "popcnt")]
                fn compiled(vectors: $name, work: impl Work) {
                    work.run(vectors);
                }
                // SAFETY: only `detect` makes a `Self`, so the CPU has the features.
                unsafe { compiled(self, work) }
            }
        }

        impl Vectors for $name {
            #[inline(always)]
            fn retain_from<const N: usize>(
                self,
                least: u32,
                items: &mut [u32; N],
                len: usize,
            ) -> usize {
                // SAFETY: as in `run`.
                retain::<N, $lanes>(items, len, |group, lanes| unsafe {
                    $pack(group, lanes, least)
                })
            }

            #[inline(always)]
            fn gather<const N: usize>(self, table: &[u32], places: &mut [u32; N]) {
                for group in places.as_chunks_mut().0 {
                    // SAFETY: as in `run`.
                    *group = unsafe { $gather(table, *group) };
                }
            }

            #[inline(always)]
            fn all_bits_if(self, condition: bool) -> u64 {
                opaque(u64::from(condition).wrapping_neg())
            }
        }
    };
}

instruction_set!(Avx2, "avx2", 8, pack_avx2, gather_avx2);
instruction_set!(Avx512, "avx512vl", 16, pack_avx512, gather_avx512);

/// Hides where `value` comes from. The compiler would otherwise turn its uses into branches.
#[inline(always)]
fn opaque(mut value: u64) -> u64 {
    // SAFETY: there is no instruction.
    unsafe {
        std::arch::asm!("/* {0} */", inout(reg) value, options(pure, nomem, nostack, preserves_flags));
    }
    value
}

/// `pack` gets a group and a bit for each lane that counts. It moves those to keep to the front, and gives their bits.
#[inline(always)]
fn retain<const N: usize, const LANES: usize>(
    items: &mut [u32; N],
    len: usize,
    pack: impl Fn([u32; LANES], u32) -> ([u32; LANES], u32),
) -> usize {
    let (mut kept, len) = (0, len.min(N));
    let mut step = |start: usize, lanes| {
        let (packed, bits) = pack(*items[start..].first_chunk().expect("groups fill it"), lanes);
        // This ends within the group that was read.
        *items[kept..].first_chunk_mut().expect("no more is kept than read") = packed;
        kept += bits.count_ones() as usize;
    };
    (0..len / LANES).for_each(|group| step(group * LANES, u32::MAX));
    if len % LANES > 0 {
        step(len - len % LANES, (1 << (len % LANES)) - 1);
    }
    kept
}

/// For each set of eight bits, the positions of those that are set.
static POSITIONS: [[u8; 8]; 256] = {
    let (mut table, mut bits) = ([[0; 8]; 256], 0);
    while bits < table.len() {
        let (mut rest, mut nth) = (bits, 0);
        while rest != 0 {
            table[bits][nth] = rest.trailing_zeros() as u8;
            (rest, nth) = (rest & (rest - 1), nth + 1);
        }
        bits += 1;
    }
    table
};

#[inline]
#[target_feature(enable = "avx2")]
fn pack_avx2(group: [u32; 8], lanes: u32, least: u32) -> ([u32; 8], u32) {
    let group: __m256i = transmute!(group);
    let is_kept = _mm256_cmpgt_epi32(group, _mm256_set1_epi32(least.cast_signed() - 1));
    let bits = _mm256_movemask_ps(_mm256_castsi256_ps(is_kept)).cast_unsigned() & lanes;
    let order = _mm256_cvtepu8_epi32(_mm_cvtsi64_si128(transmute!(POSITIONS[bits as usize % 256])));
    (transmute!(_mm256_permutevar8x32_epi32(group, order)), bits)
}

#[inline]
#[target_feature(enable = "avx512f")]
fn pack_avx512(group: [u32; 16], lanes: u32, least: u32) -> ([u32; 16], u32) {
    let group: __m512i = transmute!(group);
    let bits =
        _mm512_mask_cmpge_epu32_mask(lanes as u16, group, _mm512_set1_epi32(least.cast_signed()));
    (transmute!(_mm512_mask_compress_epi32(group, bits, group)), bits.into())
}

/// A gather's indices are signed.
#[inline(always)]
fn last_index(table: &[u32]) -> i32 {
    table.len().checked_sub(1).and_then(|last| last.try_into().ok()).expect("a table has slots")
}

#[inline]
#[target_feature(enable = "avx2")]
fn gather_avx2(table: &[u32], places: [u32; 8]) -> [u32; 8] {
    let places = _mm256_min_epu32(transmute!(places), _mm256_set1_epi32(last_index(table)));
    // SAFETY: each place is within `table`.
    transmute!(unsafe { _mm256_i32gather_epi32::<4>(table.as_ptr().cast(), places) })
}

#[inline]
#[target_feature(enable = "avx512f")]
fn gather_avx512(table: &[u32], places: [u32; 16]) -> [u32; 16] {
    let places = _mm512_min_epu32(transmute!(places), _mm512_set1_epi32(last_index(table)));
    // SAFETY: each place is within `table`.
    transmute!(unsafe { _mm512_i32gather_epi32::<4>(places, table.as_ptr().cast()) })
}
