//! The checksum's inner loop, compiled for each vector width and chosen at run time.
#![cfg_attr(
    any(target_arch = "x86_64", target_arch = "aarch64"),
    expect(unsafe_code, reason = "calls code for detected CPU features")
)]

use std::sync::LazyLock;

use super::sum::{fold, scalar};

/// Below this many bytes, an indirect call costs more than vectors save.
pub(super) const MIN_VECTOR_LEN: usize = 128;

type Routine = fn(&[u8]) -> u64;

static BEST: LazyLock<Routine> =
    LazyLock::new(|| supported().find(|&routine| agrees(routine)).unwrap_or(scalar));

/// A number that folds to the sum of `bytes`.
#[inline]
pub(super) fn sum(bytes: &[u8]) -> u64 {
    BEST(bytes)
}

/// The routines that this CPU can run, widest first.
fn supported() -> impl Iterator<Item = Routine> {
    #[cfg(target_arch = "x86_64")]
    let wide = {
        #[target_feature(enable = "avx512f")]
        fn avx512(bytes: &[u8]) -> u64 {
            lanes(bytes)
        }
        #[target_feature(enable = "avx2")]
        fn avx2(bytes: &[u8]) -> u64 {
            lanes(bytes)
        }
        // SAFETY: the routine is given out only if the CPU has the feature.
        let avx512: Routine = |bytes| unsafe { avx512(bytes) };
        // SAFETY: as above.
        let avx2: Routine = |bytes| unsafe { avx2(bytes) };
        [
            is_x86_feature_detected!("avx512f").then_some(avx512),
            is_x86_feature_detected!("avx2").then_some(avx2),
        ]
    };
    #[cfg(target_arch = "aarch64")]
    // SAFETY: every aarch64 CPU that runs Linux has NEON.
    let wide: [Option<Routine>; 1] = [Some(|bytes| unsafe { neon(bytes) })];
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    let wide: [Option<Routine>; 0] = [];
    wide.into_iter().flatten().chain([lanes as Routine])
}

/// Adds the two halves of each 64-bit word, a form that the compiler widens to any vector size.
#[inline(always)]
fn lanes(bytes: &[u8]) -> u64 {
    let (words, rest) = bytes.as_chunks::<8>();
    let halves = words
        .iter()
        .map(|&word| u64::from_ne_bytes(word))
        .map(|word| (word >> 32) + (word & 0xffff_ffff));
    halves.sum::<u64>() + scalar(rest)
}

/// One instruction widens and adds sixteen bytes. Four sums keep each from waiting for the last.
#[cfg(target_arch = "aarch64")]
#[target_feature(enable = "neon")]
fn neon(bytes: &[u8]) -> u64 {
    use std::arch::aarch64::{uint32x4_t, vaddvq_u64, vdupq_n_u64, vpadalq_u32};

    let ((blocks, rest), mut sums) = (bytes.as_chunks::<64>(), [vdupq_n_u64(0); 4]);
    for block in blocks {
        let vectors: [uint32x4_t; 4] = zerocopy::transmute!(*block);
        sums = std::array::from_fn(|nth| vpadalq_u32(sums[nth], vectors[nth]));
    }
    sums.into_iter().map(|sum| vaddvq_u64(sum)).sum::<u64>() + scalar(rest)
}

/// Whether `routine` gives what the scalar one does. Not every CPU is at hand for testing.
fn agrees(routine: Routine) -> bool {
    let bytes: [u8; 1031] = std::array::from_fn(|index| (index * index / 3 + 0x9d) as u8);
    (0..bytes.len())
        .step_by(103)
        .all(|start| fold(routine(&bytes[start..])) == fold(scalar(&bytes[start..])))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_routine_matches_the_scalar_one_at_every_length() {
        let mixed: Vec<u8> =
            (0..1200_u32).map(|index| (index.wrapping_mul(2_654_435_761) >> 19) as u8).collect();
        let carries = vec![0xff; 300_000];
        for routine in supported() {
            assert!(agrees(routine));
            assert_eq!(fold(routine(&carries)), 0xffff);
            for (start, end) in
                (0..3).flat_map(|start| (start..mixed.len()).map(move |end| (start, end)))
            {
                assert_eq!(fold(routine(&mixed[start..end])), fold(scalar(&mixed[start..end])));
            }
        }
        assert!(!agrees(|bytes| scalar(&bytes[1..])), "the check at start-up must be able to fail");
    }
}
