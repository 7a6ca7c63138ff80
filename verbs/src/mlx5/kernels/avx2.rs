//! Eight completions or four requests at a time, in 256-bit registers. What is left over goes to [`Scalar`].
#![allow(
    clippy::wildcard_imports,
    clippy::cast_ptr_alignment,
    reason = "intrinsics, and their unaligned loads"
)]

use std::arch::x86_64::*;
use std::array::from_fn;

use pollmode_mbuf::device::Geometry;
use pollmode_mbuf::{Flags, Tally};

use super::super::layout::{Block, Cqe, Framing, Reading, Unit};
use super::scalar::prefetch_packet;
use super::{Handle, Kernels, Lending, Scalar, Writing};

pub(in super::super) struct Avx2;

/// A byte shuffle, the same in both halves. -1 gives a zero.
macro_rules! shuffle {
    ($vector:expr, $(4 x $word:tt)? $(2 x $quad:tt)?) => {{
        const PICKS: [i8; 32] = {
            let (mut picks, one) = ([0; 32], $($word)? $($quad)?);
            let mut nth = 0;
            while nth < 32 {
                let (pick, group): (i8, _) = (one[nth % one.len()], (nth % 16 / one.len() * one.len()) as u8);
                picks[nth] = if pick < 0 { pick } else { pick + group.cast_signed() };
                nth += 1;
            }
            picks
        };
        _mm256_shuffle_epi8($vector, _mm256_loadu_si256(PICKS.as_ptr().cast()))
    }};
}

impl Kernels for Avx2 {
    #[inline(always)]
    unsafe fn describe(
        reading: &Reading,
        completions: *const Cqe,
        requests: *const Unit,
        posted: *mut Handle,
        out: *mut Handle,
        count: usize,
    ) -> Tally {
        let whole = count - count % 8;
        // SAFETY: the caller's promise. Every load is within its completion, and every store within a `Head`.
        unsafe {
            let splat = |value: u32| _mm256_set1_epi32(value.cast_signed());
            let believed = |flag: Flags| splat((flag & reading.believed).bits().into());
            let half_flags =
                _mm256_broadcastsi128_si256(_mm_loadu_si128(reading.half_flags.as_ptr().cast()));
            let (room, offset) =
                (splat(reading.room.into()), splat(u32::from(reading.headroom) << 16));
            let (has_hash, has_mark, zero) =
                (believed(Flags::HASH), believed(Flags::MARK), _mm256_setzero_si256());
            let (mut bytes, mut union) = (zero, zero);
            for first in (0..whole).step_by(8) {
                let completions = completions.add(first);
                // The hash is word 2 of these 32 bytes, its type word 3, and the flags and the VLAN word 6.
                let [hash, kind, about, _] = columns(completions, Cqe::HASH - 8);
                // Of these, the length is word 3 and the flow tag word 6.
                let [_, len, tag, _] = columns(completions, Cqe::BYTE_COUNT - 12);

                let len = _mm256_min_epu32(shuffle!(len, 4 x [3, 2, 1, 0]), room);
                let tag = shuffle!(tag, 4 x [3, 2, 1, -1]);
                let bits = splat(u32::from_le_bytes([
                    Cqe::L3_OK | Cqe::L4_OK,
                    Cqe::VLAN_STRIPPED | Cqe::IPV4,
                    0,
                    0,
                ]));
                let half = _mm256_shuffle_epi8(
                    half_flags,
                    _mm256_maddubs_epi16(_mm256_and_si256(about, bits), _mm256_set1_epi8(1)),
                );
                let hashed = _mm256_andnot_si256(
                    _mm256_cmpeq_epi32(_mm256_and_si256(kind, splat(0xff)), zero),
                    has_hash,
                );
                let marked = _mm256_andnot_si256(_mm256_cmpeq_epi32(tag, zero), has_mark);
                let flags =
                    _mm256_or_si256(_mm256_add_epi32(half, half), _mm256_or_si256(hashed, marked));
                (bytes, union) = (_mm256_add_epi32(bytes, len), _mm256_or_si256(union, flags));

                let descriptions = rows([
                    _mm256_or_si256(len, offset),
                    _mm256_or_si256(flags, shuffle!(about, 4 x [-1, -1, 3, 2])),
                    shuffle!(hash, 4 x [3, 2, 1, 0]),
                    _mm256_add_epi32(tag, splat(u32::MAX)),
                ]);
                let (posted, out) = (posted.add(first), out.add(first));
                for (nth, pair) in descriptions.into_iter().enumerate() {
                    let place =
                        |nth: usize| (&raw mut (*posted.add(nth).read()).description).cast();
                    _mm256_storeu2_m128i(place(nth + 4), place(nth), pair);
                }
                out.copy_from_nonoverlapping(posted, 8);
                posted.write_bytes(0, 8);
                (first..first + 8).for_each(|nth| prefetch_packet(requests.add(nth)));
            }
            let words = |vector| std::mem::transmute::<__m256i, [u32; 8]>(vector).into_iter();
            let mut tally = Tally {
                bytes: words(bytes).fold(0, u32::wrapping_add) as usize,
                flags: Flags::from_bits_retain(
                    words(union).fold(0, |all, flags| all | flags) as u16
                ),
            };
            if whole < count {
                let rest = Scalar::describe(
                    reading,
                    completions.add(whole),
                    requests.add(whole),
                    posted.add(whole),
                    out.add(whole),
                    count - whole,
                );
                (tally.bytes, tally.flags) = (tally.bytes + rest.bytes, tally.flags | rest.flags);
            }
            tally
        }
    }

    #[inline(always)]
    unsafe fn lend(
        lending: &Lending,
        blanks: *const Handle,
        posted: *mut Handle,
        requests: *mut Unit,
        count: usize,
    ) {
        let (Geometry { heads, buffers, stride }, whole) = (lending.geometry, count - count % 8);
        // SAFETY: the caller's promise.
        unsafe {
            let splat = |value: usize| _mm256_set1_epi64x(value.cast_signed() as i64);
            let (heads, stride, base) =
                (splat(heads), splat(stride), splat(buffers + lending.headroom));
            let len_and_key = splat((lending.room << 32 | lending.key as usize).to_be());
            for first in (0..whole).step_by(8) {
                for first in [first, first + 4] {
                    let handles = _mm256_loadu_si256(blanks.add(first).cast());
                    _mm256_storeu_si256(posted.add(first).cast(), handles);
                    // From each buffer's index, so that its metadata stays out of the cache until it is filled.
                    let index = _mm256_srli_epi64::<{ Geometry::HEAD_SHIFT }>(_mm256_sub_epi64(
                        handles, heads,
                    ));
                    let address = _mm256_add_epi64(_mm256_mul_epu32(index, stride), base);
                    let address = _mm256_permute4x64_epi64::<0b11_01_10_00>(
                        shuffle!(address, 2 x [7, 6, 5, 4, 3, 2, 1, 0]),
                    );
                    _mm256_storeu_si256(
                        requests.add(first).cast(),
                        _mm256_unpacklo_epi64(len_and_key, address),
                    );
                    _mm256_storeu_si256(
                        requests.add(first + 2).cast(),
                        _mm256_unpackhi_epi64(len_and_key, address),
                    );
                }
            }
            if whole < count {
                Scalar::lend(
                    lending,
                    blanks.add(whole),
                    posted.add(whole),
                    requests.add(whole),
                    count - whole,
                );
            }
        }
    }

    #[inline(always)]
    unsafe fn write(
        writing: &Writing,
        packets: *const Handle,
        posted: *mut Handle,
        blocks: *mut Block,
        position: usize,
        count: usize,
    ) -> usize {
        // SAFETY: the caller's promise.
        unsafe {
            let done = if writing.framing == Framing::InlineHeader {
                write_fours::<true>(writing, packets, posted, blocks, position, count / 4)
            } else {
                write_fours::<false>(writing, packets, posted, blocks, position, count / 4)
            };
            if done == count {
                return count;
            }
            done + Scalar::write(
                writing,
                packets.add(done),
                posted.add(done),
                blocks.add(done),
                position + done,
                count - done,
            )
        }
    }
}

/// Words 2, 3, 6 and 7 of the 32 bytes at `offset` in each of eight completions.
///
/// # Safety
/// The CPU has AVX2, and there are eight.
#[inline(always)]
unsafe fn columns(completions: *const Cqe, offset: usize) -> [__m256i; 4] {
    // SAFETY: the caller's promise.
    unsafe {
        let load = |nth: usize| _mm256_loadu_si256(completions.add(nth).byte_add(offset).cast());
        let pairs: [_; 4] = from_fn(|nth| _mm256_unpackhi_epi32(load(2 * nth), load(2 * nth + 1)));
        let even =
            [_mm256_unpacklo_epi64(pairs[0], pairs[1]), _mm256_unpacklo_epi64(pairs[2], pairs[3])];
        let odd =
            [_mm256_unpackhi_epi64(pairs[0], pairs[1]), _mm256_unpackhi_epi64(pairs[2], pairs[3])];
        [
            _mm256_permute2x128_si256::<0x20>(even[0], even[1]),
            _mm256_permute2x128_si256::<0x20>(odd[0], odd[1]),
            _mm256_permute2x128_si256::<0x31>(even[0], even[1]),
            _mm256_permute2x128_si256::<0x31>(odd[0], odd[1]),
        ]
    }
}

/// Turns four columns of eight words into rows: the nth result has rows n and n + 4.
///
/// # Safety
/// The CPU has AVX2.
#[inline(always)]
unsafe fn rows([a, b, c, d]: [__m256i; 4]) -> [__m256i; 4] {
    // SAFETY: the caller's promise.
    unsafe {
        let (low, high) = (
            [_mm256_unpacklo_epi32(a, b), _mm256_unpacklo_epi32(c, d)],
            [_mm256_unpackhi_epi32(a, b), _mm256_unpackhi_epi32(c, d)],
        );
        [
            _mm256_unpacklo_epi64(low[0], low[1]),
            _mm256_unpackhi_epi64(low[0], low[1]),
            _mm256_unpacklo_epi64(high[0], high[1]),
            _mm256_unpackhi_epi64(high[0], high[1]),
        ]
    }
}

/// Writes up to `fours` groups of four requests, and stops before a group with a packet out of range.
///
/// # Safety
/// As for [`Kernels::write`].
#[inline(always)]
unsafe fn write_fours<const INLINE: bool>(
    writing: &Writing,
    packets: *const Handle,
    posted: *mut Handle,
    blocks: *mut Block,
    position: usize,
    fours: usize,
) -> usize {
    // SAFETY: the caller's promise. The 34 bytes that are read of a packet are checked to be there.
    unsafe {
        let splat = |value: usize| _mm256_set1_epi64x(value.cast_signed() as i64);
        let (inlined, data_unit) =
            (if INLINE { Framing::InlineHeader.inlined() } else { 0 }, writing.framing.units());
        let (shortest, longest) =
            (splat(writing.lengths.start), splat(writing.lengths.end.wrapping_sub(1)));
        let (lowest, highest) = (splat(writing.addresses.start), splat(writing.addresses.end - 1));
        let key = splat((writing.key as usize).to_be());
        // The position is in bytes 1 and 2.
        let at = |position: usize| {
            _mm256_setr_epi32(
                (u32::from(position as u16) << 8).to_be().cast_signed(),
                0,
                0,
                0,
                0,
                0,
                0,
                0,
            )
        };
        let mut control =
            _mm256_or_si256(_mm256_load_si256((&raw const writing.template).cast()), at(position));
        for first in (0..fours).map(|nth| 4 * nth) {
            let head = |nth: usize| packets.add(first + nth).read().cast::<__m128i>();
            let (even, odd) =
                (_mm256_loadu2_m128i(head(2), head(0)), _mm256_loadu2_m128i(head(3), head(1)));
            let (buffer, state) =
                (_mm256_unpacklo_epi64(even, odd), _mm256_unpackhi_epi64(even, odd));
            let len = _mm256_and_si256(state, splat(0xffff));
            let address =
                _mm256_add_epi64(buffer, shuffle!(state, 2 x [2, 3, -1, -1, -1, -1, -1, -1]));
            // A difference is negative exactly when its bound is broken.
            let outside = _mm256_or_si256(
                _mm256_or_si256(_mm256_sub_epi64(len, shortest), _mm256_sub_epi64(longest, len)),
                _mm256_or_si256(
                    _mm256_sub_epi64(address, lowest),
                    _mm256_sub_epi64(highest, address),
                ),
            );
            if _mm256_movemask_pd(_mm256_castsi256_pd(outside)) != 0 {
                return first;
            }
            let rest =
                shuffle!(_mm256_sub_epi64(len, splat(inlined)), 2 x [-1, -1, 1, 0, -1, -1, -1, -1]);
            let after =
                shuffle!(_mm256_add_epi64(address, splat(inlined)), 2 x [7, 6, 5, 4, 3, 2, 1, 0]);
            let len_and_key = _mm256_or_si256(rest, key);
            // The first has those of packets 0 and 2.
            let segments = [
                _mm256_unpacklo_epi64(len_and_key, after),
                _mm256_unpackhi_epi64(len_and_key, after),
            ];
            for nth in 0..4 {
                let (block, segment) = (blocks.add(first + nth).cast::<u8>(), segments[nth % 2]);
                _mm256_store_si256(block.cast(), control);
                control = _mm256_add_epi8(control, at(1));
                let segment = if nth < 2 {
                    _mm256_castsi256_si128(segment)
                } else {
                    _mm256_extracti128_si256::<1>(segment)
                };
                _mm_store_si128(block.add(16 * if INLINE { 3 } else { data_unit }).cast(), segment);
                if INLINE {
                    let header = std::ptr::with_exposed_provenance::<u8>(
                        std::mem::transmute::<__m256i, [usize; 4]>(address)[nth],
                    );
                    block.add(30).copy_from_nonoverlapping(header, 2);
                    block.add(32).copy_from_nonoverlapping(header.add(2), 16);
                }
            }
            posted.add(first).copy_from_nonoverlapping(packets.add(first), 4);
        }
        4 * fours
    }
}
