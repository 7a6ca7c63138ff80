//! The rules of one group.

use pollmode_lookup::tuple_merge::{Pattern, TupleMerge};

use crate::flow::Masked;
use crate::flow::deep::{self, DeepKey};
use crate::flow::key::{Key, NARROW, WIDE};

/// The 32-bit words of a key and a deep key.
const DEEP: usize = WIDE + deep::LEN / 4;

/// Most rules look only at the [narrow](Key::narrow) part of a key, which is quicker to make and to compare.
#[derive(Default)]
pub(super) struct Group {
    pub(super) narrow: TupleMerge<Bits<NARROW>, NARROW>,
    pub(super) wide: TupleMerge<Bits<WIDE>, WIDE>,
    deep: TupleMerge<Bits<DEEP>, DEEP>,
}

impl Group {
    pub(super) fn insert(&mut self, way: &Masked, rank: u64, slot: u32) {
        if let Some(bits) = Bits::of_deep(way) {
            self.deep.insert(bits, rank, slot);
        } else if way.mask.is_narrow() {
            self.narrow.insert(Bits::of(way, Key::narrow), rank, slot);
        } else {
            self.wide.insert(Bits::of(way, Key::wide), rank, slot);
        }
    }

    pub(super) fn remove(&mut self, way: &Masked, rank: u64) {
        if let Some(bits) = Bits::of_deep(way) {
            self.deep.remove(bits, rank);
        } else if way.mask.is_narrow() {
            self.narrow.remove(Bits::of(way, Key::narrow), rank);
        } else {
            self.wide.remove(Bits::of(way, Key::wide), rank);
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.narrow.is_empty() && self.wide.is_empty() && self.deep.is_empty()
    }

    /// The slot of the best rule that matches.
    pub(super) fn winner(&self, key: &Key, deep: Option<&DeepKey>) -> Option<u32> {
        let deep = deep.and_then(|deep| self.deep.find(&joined(key, &deep.bytes)));
        let found = [self.narrow.find(&key.narrow()), self.wide.find(&key.wide()), deep];
        found.into_iter().flatten().min().map(|(_, slot)| slot)
    }
}

/// The keys that have `value` under `mask`.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Bits<const N: usize> {
    value: [u32; N],
    mask: [u32; N],
}

impl<const N: usize> Bits<N> {
    fn of(way: &Masked, part: impl Fn(&Key) -> [u32; N]) -> Self {
        Self { value: part(&way.value), mask: part(&way.mask) }
    }
}

impl Bits<DEEP> {
    fn of_deep(way: &Masked) -> Option<Self> {
        let [value, mask] = way.deep.as_deref()?;
        Some(Self { value: joined(&way.value, value), mask: joined(&way.mask, mask) })
    }
}

fn joined(key: &Key, deep: &[u8; deep::LEN]) -> [u32; DEEP] {
    let (wide, deep) = (key.wide(), deep.as_chunks().0);
    std::array::from_fn(|nth| {
        wide.get(nth).copied().unwrap_or_else(|| u32::from_le_bytes(deep[nth - WIDE]))
    })
}

impl<const N: usize> Default for Bits<N> {
    fn default() -> Self {
        Self { value: [0; N], mask: [0; N] }
    }
}

impl<const N: usize> Pattern<N> for Bits<N> {
    #[inline]
    fn mask(&self) -> [u32; N] {
        self.mask
    }

    #[inline]
    fn value(&self) -> [u32; N] {
        self.value
    }

    #[inline(always)]
    fn matches(&self, key: &[u32; N]) -> bool {
        (0..N).fold(0, |any, word| any | (key[word] ^ self.value[word]) & self.mask[word]) == 0
    }
}
