//! The loops over packets of one buffer each, as scalar code and as vector code.
#![expect(unsafe_code, reason = "reads and writes rings and buffers' metadata through pointers")]

#[cfg(target_arch = "x86_64")]
mod avx2;
mod check;
mod scalar;

use std::ops::Range;

#[cfg(target_arch = "x86_64")]
pub(super) use avx2::Avx2;
#[cfg(test)]
pub(super) use check::agrees_with_scalar;
use pollmode_mbuf::Tally;
use pollmode_mbuf::device::{Geometry, Head};
pub(super) use scalar::Scalar;

use super::layout::{Block, Cqe, Framing, L2_HEADER, Reading, Unit};

/// What an `Mbuf` or a `Blank` is inside. Copying one moves the buffer.
pub(super) type Handle = *mut Head;

/// How one queue's buffers are posted for receiving.
#[derive(Clone, Copy)]
pub(super) struct Lending {
    pub(super) geometry: Geometry,
    pub(super) headroom: usize,
    pub(super) room: usize,
    pub(super) key: u32,
}

/// How one queue's requests to send are written.
pub(super) struct Writing {
    pub(super) framing: Framing,
    pub(super) pair: u32,
    pub(super) key: u32,
    pub(super) addresses: Range<usize>,
    pub(super) lengths: Range<usize>,
    /// The request at position 0, without header or data segment.
    template: Block,
}

impl Writing {
    /// Shorter packets are left to the general path, so that a kernel may read this much of any.
    const SHORTEST: usize = 34;
    /// The positions of one call must differ only in their low byte.
    pub(super) const PERIOD: usize = 256;

    pub(super) fn new(
        framing: Framing,
        pair: u32,
        key: u32,
        addresses: Range<usize>,
        lengths: Range<usize>,
    ) -> Self {
        let template = framing.begin(pair, 0, 1, &[0; L2_HEADER], false);
        Self {
            framing,
            pair,
            key,
            addresses,
            lengths: lengths.start.max(Self::SHORTEST)..lengths.end,
            template,
        }
    }
}

/// Each function works on `count` consecutive entries of each array that it is given.
pub(super) trait Kernels {
    /// Describes the buffers in `posted` as `completions` say, moves them to `out`, and leaves nulls.
    /// Prefetches each packet, by the address in its request.
    ///
    /// # Safety
    /// The CPU has the features, the arrays are valid, and the device has let go of the buffers.
    unsafe fn describe(
        reading: &Reading,
        completions: *const Cqe,
        requests: *const Unit,
        posted: *mut Handle,
        out: *mut Handle,
        count: usize,
    ) -> Tally;

    /// Moves `blanks` to `posted`, and writes a receive request for each.
    ///
    /// # Safety
    /// The CPU has the features, and the arrays are valid.
    unsafe fn lend(
        lending: &Lending,
        blanks: *const Handle,
        posted: *mut Handle,
        requests: *mut Unit,
        count: usize,
    );

    /// Moves `packets` to `posted` and writes a block for each, from `position` on, until one has a length
    /// or an address out of range. Returns how many.
    ///
    /// # Safety
    /// The CPU has the features, the arrays are valid, and no multiple of [`Writing::PERIOD`] is crossed.
    unsafe fn write(
        writing: &Writing,
        packets: *const Handle,
        posted: *mut Handle,
        blocks: *mut Block,
        position: usize,
        count: usize,
    ) -> usize;
}

/// Whether the CPU can run the vector kernels, and they give the same bytes as the scalar ones.
pub(super) fn has_vectors() -> bool {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("movbe") {
        // SAFETY: the CPU has the features.
        return (0..3).all(|seed| unsafe { check::agrees_with_scalar::<Avx2>(seed) });
    }
    false
}
