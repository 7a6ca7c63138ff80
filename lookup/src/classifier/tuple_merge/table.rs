//! One hash table, whose slots start chains of entries in the order of their ranks.

use std::cmp::Reverse;

use super::{END, Entry, Pattern};

/// Most keys are not in most tables, and an empty slot says so soonest.
const SLOTS_PER_RULE: usize = 6;
const MIN_SLOTS: usize = 32;

#[derive(Clone)]
pub(super) struct Table<const N: usize> {
    pub(super) mask: [u32; N],
    pub(super) seed: u32,
    pub(super) len: usize,
    /// None of its rules has a lower rank.
    pub(super) best_rank: u64,
    pub(super) slots: Box<[u32]>,
}

/// Adds a word to a hash. The shift lets the word's high bits reach the low ones.
#[inline(always)]
pub(super) fn mix(hash: u32, word: u32) -> u32 {
    let product = (hash ^ word).wrapping_mul(0x9e37_79b1);
    product ^ product >> 15
}

/// Ends a hash, for one of `slots` places.
#[inline(always)]
pub(super) fn slot_of(hash: u32, slots: usize) -> u32 {
    ((u64::from(hash.wrapping_mul(0x85eb_ca6b)) * u64::from(slots as u32)) >> 32) as u32
}

#[inline(always)]
pub(super) fn hash<const N: usize>(seed: u32, key: &[u32; N], mask: &[u32; N]) -> u32 {
    let words = key.iter().zip(mask).filter(|(_, mask)| **mask != 0);
    words.fold(seed, |hash, (word, mask)| mix(hash, word & mask))
}

fn slots_for(rules: usize) -> usize {
    (rules * SLOTS_PER_RULE).max(MIN_SLOTS)
}

impl<const N: usize> Table<N> {
    /// An empty table with room for so many `rules`.
    pub(super) fn new(mask: [u32; N], seed: u32, rules: usize) -> Self {
        Self { mask, seed, len: 0, best_rank: u64::MAX, slots: vec![END; slots_for(rules)].into() }
    }

    pub(super) fn memory(&self) -> usize {
        size_of::<Self>() + size_of_val(&*self.slots)
    }

    #[inline]
    fn slot(&self, key: &[u32; N]) -> usize {
        slot_of(hash(self.seed, key, &self.mask), self.slots.len()) as usize
    }

    /// The first entry in the slot of `key`.
    #[inline]
    pub(super) fn first(&self, key: &[u32; N]) -> u32 {
        self.slots[self.slot(key)]
    }

    /// The entries in the slot of `key`, with their indices.
    #[inline]
    pub(super) fn chain<'a, P>(
        &self,
        entries: &'a [Entry<P>],
        key: &[u32; N],
    ) -> impl Iterator<Item = (u32, &'a Entry<P>)> + use<'a, P, N> {
        follow(entries, self.first(key))
    }

    pub(super) fn indices<P>(&self, entries: &[Entry<P>]) -> impl Iterator<Item = u32> {
        self.slots.iter().flat_map(|&first| follow(entries, first)).map(|(index, _)| index)
    }

    pub(super) fn link<P: Pattern<N>>(&mut self, entries: &mut [Entry<P>], index: u32) {
        let Entry { pattern, node } = entries[index as usize];
        let link = self.link_to(entries, &pattern, |_, entry| entry.node.rank >= node.rank);
        entries[index as usize].node.next = std::mem::replace(link, index);
        self.len += 1;
        self.best_rank = self.best_rank.min(node.rank);
    }

    pub(super) fn link_all<P: Pattern<N>>(&mut self, entries: &mut [Entry<P>], indices: Vec<u32>) {
        // The worst first, so that each goes to the front of its chain.
        let mut ranked: Vec<_> =
            indices.into_iter().map(|index| (entries[index as usize].node.rank, index)).collect();
        ranked.sort_unstable_by_key(|&(rank, _)| Reverse(rank));
        ranked.into_iter().for_each(|(_, index)| self.link(entries, index));
    }

    pub(super) fn unlink<P: Pattern<N>>(&mut self, entries: &mut [Entry<P>], index: u32) {
        let Entry { pattern, node } = entries[index as usize];
        *self.link_to(entries, &pattern, |other, _| other == index) = node.next;
        self.len -= 1;
    }

    /// Grows or shrinks the table, if its rules call for that.
    pub(super) fn fit_slots<P: Pattern<N>>(&mut self, entries: &mut [Entry<P>]) {
        let wanted = slots_for(self.len);
        if !(wanted * 2 / 3..=4 * wanted).contains(&self.slots.len()) {
            let indices = self.indices(entries).collect();
            *self = Self::new(self.mask, self.seed, self.len * 3 / 2);
            self.link_all(entries, indices);
        }
    }

    /// The link to the first entry in the chain of `pattern` that `is_sought`, or else the chain's last link.
    fn link_to<'a, P: Pattern<N>>(
        &'a mut self,
        entries: &'a mut [Entry<P>],
        pattern: &P,
        is_sought: impl Fn(u32, &Entry<P>) -> bool,
    ) -> &'a mut u32 {
        let slot = self.slot(&pattern.value());
        let before = follow(entries, self.slots[slot])
            .take_while(|&(index, entry)| !is_sought(index, entry));
        match before.last() {
            Some((index, _)) => &mut entries[index as usize].node.next,
            None => &mut self.slots[slot],
        }
    }
}

#[inline]
pub(super) fn follow<P>(
    entries: &[Entry<P>],
    mut next: u32,
) -> impl Iterator<Item = (u32, &Entry<P>)> {
    std::iter::from_fn(move || {
        let entry = entries.get(next as usize).filter(|_| next != END)?;
        Some((std::mem::replace(&mut next, entry.node.next), entry))
    })
}
