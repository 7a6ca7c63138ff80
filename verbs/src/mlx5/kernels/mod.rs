//! The loops over packets of one buffer each, as scalar code and as vector code.
#![expect(unsafe_code, reason = "reads and writes rings and buffers' metadata through pointers")]

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod check;
mod scalar;

use std::ops::Range;

#[cfg(target_arch = "x86_64")]
pub(super) use avx2::Avx2;
#[cfg(all(test, target_arch = "x86_64"))]
pub(super) use check::agrees_with_scalar;
use pollmode_mbuf::device::{Geometry, Head};
use pollmode_mbuf::{Flags, Tally};
pub(super) use scalar::Scalar;

use super::layout::{Block, Cqe, CqeFormat, Framing, L2_HEADER, MiniCqe, Unit, data_segment};

/// What an `Mbuf` or a `RawMbuf` is inside. Copying one moves the buffer.
pub(super) type Handle = *mut Head;

/// A value in every lane of a vector. These are made once, so that no burst has to.
#[derive(Clone, Copy)]
#[repr(C, align(32))]
struct Lanes([u8; 32]);

impl Lanes {
    fn of<const N: usize>(value: [u8; N]) -> Self {
        Self(std::array::from_fn(|nth| value[nth % N]))
    }

    fn of_words(value: u32) -> Self {
        Self::of(value.to_ne_bytes())
    }

    fn of_addresses(value: usize) -> Self {
        Self::of((value as u64).to_ne_bytes())
    }
}

/// How one queue's buffers are posted for receiving, and described afterwards.
#[cfg_attr(
    not(target_arch = "x86_64"),
    expect(dead_code, reason = "only vector code reads the lanes")
)]
pub(super) struct RxParams {
    pub(super) cqe_format: CqeFormat,
    pub(super) key: u32,
    geometry: Geometry,
    room: Lanes,
    offset: Lanes,
    has_hash: Lanes,
    has_mark: Lanes,
    /// Half of the flags for each value of the four bits that [`Cqe::flags_of`] looks at, merged.
    half_flags: Lanes,
    heads: Lanes,
    stride: Lanes,
    first_packet: Lanes,
    room_and_key: Lanes,
}

impl RxParams {
    pub(super) fn new(cqe_format: CqeFormat, geometry: Geometry, key: u32) -> Self {
        let CqeFormat { headroom, room, valid_flags } = cqe_format;
        let half_flags =
            |bits: usize| ((Cqe::flags_of(bits as u8, bits as u8) & valid_flags).bits() / 2) as u8;
        Self {
            cqe_format,
            key,
            geometry,
            room: Lanes::of_words(room.into()),
            offset: Lanes::of_words(u32::from(headroom) << 16),
            has_hash: Lanes::of_words((Flags::HASH & valid_flags).bits().into()),
            has_mark: Lanes::of_words((Flags::MARK & valid_flags).bits().into()),
            half_flags: Lanes::of::<16>(std::array::from_fn(half_flags)),
            heads: Lanes::of_addresses(geometry.heads),
            stride: Lanes::of_addresses(geometry.stride),
            first_packet: Lanes::of_addresses(geometry.buffers + usize::from(headroom)),
            room_and_key: Lanes::of((u64::from(room) << 32 | u64::from(key)).to_be_bytes()),
        }
    }

    /// The data segment that posts the buffer at `address`.
    #[inline(always)]
    pub(super) fn segment_of(&self, address: usize) -> Unit {
        data_segment(
            address + usize::from(self.cqe_format.headroom),
            self.cqe_format.room.into(),
            self.key,
        )
    }
}

/// How one queue's requests to send are written.
#[cfg_attr(
    not(target_arch = "x86_64"),
    expect(dead_code, reason = "only vector code reads the lanes")
)]
pub(super) struct TxParams {
    pub(super) framing: Framing,
    pub(super) pair: u32,
    pub(super) key: u32,
    addresses: Range<usize>,
    lengths: Range<usize>,
    /// The request at position 0, without header or data segment.
    template: Block,
    /// The bounds of a packet's length, offset, flags and tag, as its metadata has them.
    least: Lanes,
    most: Lanes,
    /// The pool's addresses, moved so that a signed comparison can check them.
    bias: Lanes,
    biased_last: Lanes,
    keys: Lanes,
}

impl TxParams {
    /// The positions of one call must differ only in their low byte.
    pub(super) const PERIOD: usize = 256;

    pub(super) fn new(
        framing: Framing,
        pair: u32,
        key: u32,
        addresses: Range<usize>,
        lengths: Range<usize>,
    ) -> Self {
        // A data segment is never empty.
        let lengths = lengths.start.max(framing.inlined() + 1)..lengths.end;
        let [shortest, longest] =
            [lengths.start, lengths.end.saturating_sub(1)].map(|len| len.min(0xffff) as u64);
        let bias = (1_usize << (usize::BITS - 1)).wrapping_sub(addresses.start);
        Self {
            template: framing.begin(pair, 0, 1, &[0; L2_HEADER], false),
            least: Lanes::of(shortest.to_ne_bytes()),
            most: Lanes::of((longest | u64::MAX << 16).to_ne_bytes()),
            bias: Lanes::of_addresses(bias),
            biased_last: Lanes::of_addresses(bias.wrapping_add(addresses.end - 1)),
            keys: Lanes::of(u64::from(key).to_be_bytes()),
            framing,
            pair,
            key,
            addresses,
            lengths,
        }
    }

    /// Whether the kernels take a packet of `len` bytes in the buffer that has this address.
    #[inline(always)]
    pub(super) fn admits(&self, address: usize, len: usize) -> bool {
        self.lengths.contains(&len) && self.addresses.contains(&address)
    }
}

/// The arrays of one exchange of full buffers for empty ones.
#[derive(Clone, Copy)]
pub(super) struct Exchange {
    pub(super) completions: *const Cqe,
    pub(super) requests: *mut Unit,
    pub(super) posted: *mut Handle,
    pub(super) fresh: *const Handle,
    pub(super) out: *mut Handle,
}

impl Exchange {
    #[inline(always)]
    fn skip(self, count: usize) -> Self {
        Self {
            completions: self.completions.wrapping_add(count),
            requests: self.requests.wrapping_add(count),
            posted: self.posted.wrapping_add(count),
            fresh: self.fresh.wrapping_add(count),
            out: self.out.wrapping_add(count),
        }
    }
}

/// Each function works on `count` consecutive entries of each array that it is given.
pub(super) trait Kernels {
    /// Writes eight completions, from a session's `title` and each of `minis`.
    ///
    /// # Safety
    /// The CPU has the features, and `out` has room.
    unsafe fn expand(title: &Cqe, minis: &[MiniCqe; 8], out: *mut Cqe);

    /// Describes the posted buffers as their completions say, moves them to `out`, and posts `fresh`
    /// in their places.
    ///
    /// # Safety
    /// The CPU has the features, the arrays are valid, and the device has let go of the buffers.
    unsafe fn exchange(job: &RxParams, arrays: Exchange, count: usize) -> Tally;

    /// Moves `packets` to `posted` and writes a block for each, from `position` on, until one has a length
    /// or a buffer out of range. Returns how many.
    ///
    /// # Safety
    /// The CPU has the features, the arrays are valid, and no multiple of [`TxParams::PERIOD`] is crossed.
    unsafe fn write(
        writing: &TxParams,
        packets: *const Handle,
        posted: *mut Handle,
        blocks: *mut Block,
        position: usize,
        count: usize,
    ) -> usize;

    /// Likewise, but writes only a data segment for each, as a multi-packet request has them.
    ///
    /// # Safety
    /// The CPU has the features, and the arrays are valid.
    unsafe fn point(
        writing: &TxParams,
        packets: *const Handle,
        posted: *mut Handle,
        segments: *mut Unit,
        count: usize,
    ) -> usize;
}

/// Whether the CPU can run the vector kernels, and they give the same bytes as the scalar ones.
pub(super) fn has_vectors() -> bool {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("movbe") {
        // SAFETY: the CPU has the features.
        return (0..3).all(|seed| unsafe { check::agrees_with_scalar::<Avx2>(seed, &[]) });
    }
    false
}
