//! The trie's entries, and its two kinds of node.
//!
//! A dense node has an entry for each value of a byte. A sparse one is a single cache line, with an entry for each run
//! of values. Most nodes hold few routes, so sparse ones keep far more of a table in the caches.

use std::ops::Range;

use wide::u8x16;

/// The words in a cache line.
pub(super) const LINE: usize = 16;
pub(super) const DENSE_ENTRIES: usize = 256;
/// A sparse node begins with its [`Runs`].
pub(super) const RUN_WORDS: usize = 3;
pub(super) const MAX_RUNS: usize = LINE - RUN_WORDS;

/// The highest next hop that a route can have.
pub const MAX_NEXT_HOP: u32 = u32::MAX >> Entry::HOP_SHIFT;

/// Either a link, which is a node's position and two flags, or a leaf: a next hop, and one more than its prefix's length.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Entry(pub(super) u32);

#[derive(Clone, Copy)]
pub(super) struct Node {
    /// That of its first word, which begins a line.
    pub(super) position: usize,
    pub(super) is_sparse: bool,
}

impl Entry {
    pub(super) const NO_ROUTE: Self = Self(0);
    const LINK: u32 = 1;
    const SPARSE: u32 = 2;
    const HOP_SHIFT: u32 = 9;

    pub(super) fn leaf(prefix_len: u8, next_hop: u32) -> Self {
        Self(next_hop << Self::HOP_SHIFT | (u32::from(prefix_len) + 1) << 1)
    }

    pub(super) fn link(Node { position, is_sparse }: Node) -> Self {
        Self(position as u32 | Self::LINK | if is_sparse { Self::SPARSE } else { 0 })
    }

    #[inline(always)]
    pub(super) fn is_link(self) -> bool {
        self.0 & Self::LINK != 0
    }

    /// The node that a link leads to.
    #[inline(always)]
    pub(super) fn target(self) -> Node {
        Node { position: self.0 as usize / LINE * LINE, is_sparse: self.0 & Self::SPARSE != 0 }
    }

    pub(super) fn node(self) -> Option<Node> {
        self.is_link().then(|| self.target())
    }

    /// Whether it is a leaf whose route, if it has one, is no longer than `prefix_len`.
    pub(super) fn is_leaf_within(self, prefix_len: u8) -> bool {
        !self.is_link() && (self.0 >> 1) & 0xff <= u32::from(prefix_len) + 1
    }

    #[inline(always)]
    pub(super) fn next_hop(self) -> Option<u32> {
        (self != Self::NO_ROUTE).then_some(self.0 >> Self::HOP_SHIFT)
    }
}

/// The last value of each run, in order, and then 255 over again. Read from a node, the last four bytes are an entry's.
#[derive(Clone, Copy)]
pub(super) struct Runs(pub(super) u8x16);

impl Runs {
    pub(super) const ONE: Self = Self(u8x16::MAX);

    /// The number of the run that has `value`, if there are at most [`MAX_RUNS`].
    #[inline(always)]
    pub(super) fn find(self, value: u8) -> usize {
        let are_past = u8x16::splat(value).saturating_sub(self.0).simd_eq(u8x16::ZERO);
        (are_past.to_bitmask() | 1 << (MAX_RUNS - 1)).trailing_zeros() as usize
    }

    /// The last values of these runs, after cutting them so that none crosses an end of `values`, and how many they are.
    pub(super) fn cut(self, values: &Range<usize>) -> ([u8; 16], usize) {
        let (mut lasts, mut count) = (self.0.to_array(), self.find(u8::MAX) + 1);
        lasts[MAX_RUNS - 1..].fill(u8::MAX);
        for last in [values.start, values.end].map(|end| end.wrapping_sub(1) as u8) {
            let run = lasts.partition_point(|&other| other < last);
            if lasts[run] != last {
                lasts.copy_within(run..15, run + 1);
                (lasts[run], count) = (last, count + 1);
            }
        }
        (lasts, count)
    }
}
