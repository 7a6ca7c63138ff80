//! Which lengths a frame may have.

use std::ops::Range;

use crate::DropReason;
use crate::header::{Ethernet, Header, Layout, Vlan};
use crate::limits::MAX_FRAME;

/// Whether a frame of `len` bytes that begins with `start` has more than `mtu` after its tags. Cards leave room
/// for one tag whether or not it is there.
#[inline]
pub(crate) fn exceeds_mtu(start: &[u8], len: usize, mtu: usize) -> bool {
    len > Ethernet::LEN + Vlan::LEN + mtu
        && Layout::parse(start).is_none_or(|layout| len > layout.link_len + mtu)
}

/// A port's MTU, if it has one.
#[derive(Clone, Copy)]
pub(crate) struct Mtu(pub(crate) Option<u16>);

impl Mtu {
    /// Why a frame of `len` bytes that begins with `start` cannot pass.
    #[inline]
    pub(crate) fn drop_reason(self, start: &[u8], len: usize) -> Option<DropReason> {
        if len < Ethernet::LEN {
            Some(DropReason::Malformed)
        } else if len > MAX_FRAME || self.0.is_some_and(|mtu| exceeds_mtu(start, len, mtu.into())) {
            Some(DropReason::Oversize)
        } else {
            None
        }
    }

    /// The lengths that pass whatever the frame holds, and that fit `room` bytes.
    pub(crate) fn plain(self, room: usize) -> PlainLengths {
        let longest = self.0.map_or(room, |mtu| room.min(Ethernet::LEN + usize::from(mtu)));
        PlainLengths((longest + 1).saturating_sub(Ethernet::LEN))
    }
}

/// The lengths that a fast path takes without a closer look.
#[derive(Clone, Copy)]
pub(crate) struct PlainLengths(usize);

impl PlainLengths {
    #[cfg_attr(not(target_arch = "x86_64"), expect(dead_code, reason = "only AVX2 code asks"))]
    pub(crate) fn range(self) -> Range<usize> {
        Ethernet::LEN..Ethernet::LEN + self.0
    }

    #[inline(always)]
    pub(crate) fn contains(self, len: usize) -> bool {
        len.wrapping_sub(Ethernet::LEN) < self.0
    }
}
