//! Finding a tag in two buckets at once.
#![cfg_attr(target_arch = "x86_64", expect(unsafe_code, reason = "CPU instructions"))]

/// The slots in a bucket.
pub(super) const WAYS: usize = 8;
/// The tag of a free slot.
pub(super) const FREE: u16 = 0;

/// Sixteen bits of the hash of each key in a bucket.
#[derive(Clone, Copy)]
#[repr(align(16))]
pub(super) struct Tags(pub(super) [u16; WAYS]);

/// A bit for each slot that has `tag`, with those of the first bucket lowest.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
pub(super) fn matches([first, second]: [&Tags; 2], tag: u16) -> u32 {
    use std::arch::x86_64::{
        _mm_cmpeq_epi16, _mm_load_si128, _mm_movemask_epi8, _mm_packs_epi16, _mm_set1_epi16,
    };
    // SAFETY: every x86-64 CPU has SSE2, and `Tags` has the size and the alignment of a vector.
    unsafe {
        let tag = _mm_set1_epi16(tag.cast_signed());
        let equal =
            |tags| _mm_cmpeq_epi16(_mm_load_si128(std::ptr::from_ref::<Tags>(tags).cast()), tag);
        _mm_movemask_epi8(_mm_packs_epi16(equal(first), equal(second))).cast_unsigned()
    }
}

#[cfg(not(target_arch = "x86_64"))]
pub(super) use scalar_matches as matches;

#[cfg(any(test, not(target_arch = "x86_64")))]
#[inline(always)]
pub(super) fn scalar_matches(buckets: [&Tags; 2], tag: u16) -> u32 {
    let bits = |tags: &Tags| (0..WAYS).map(|way| u32::from(tags.0[way] == tag) << way).sum::<u32>();
    bits(buckets[0]) | bits(buckets[1]) << WAYS
}

#[cfg(all(test, target_arch = "x86_64"))]
#[test]
fn the_vector_comparison_agrees_with_the_scalar_one() {
    let mut random = fastrand::Rng::with_seed(1);
    let mut tag = || [FREE, 1, 0xff, 0x100, 0x7fff, 0x8000, 0xffff][random.usize(..7)];
    for _ in 0..10_000 {
        let [first, second] = [(); 2].map(|()| Tags(std::array::from_fn(|_| tag())));
        let (buckets, tag) = ([&first, &second], tag());
        assert_eq!(matches(buckets, tag), scalar_matches(buckets, tag));
    }
}
