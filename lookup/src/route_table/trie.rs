//! The multibit trie that workers read: a root for the first 16 bits of each IP, and a node for each byte after them.
//!
//! A route is expanded into every entry that it wins, so a lookup ends at its first leaf. Entries are atomics, and
//! are changed in place. Nodes are never unmapped, only used again; a reader that may have been in one then starts over.

use std::hint::select_unpredictable;
use std::ops::Range;

use pollmode_mbuf::sync::atomic::{AtomicU32, AtomicUsize, Ordering};
use pollmode_mbuf::{MemoryError, prefetch};

use super::chunks::{Chunks, Line, first_bytes};
use super::node::{DENSE_ENTRIES, Entry, LINE, Node, RUN_WORDS, Runs};

/// Loom tracks each entry, so its trie is smaller.
pub(super) const ROOT_BYTES: usize = if cfg!(pollmode_loom) { 1 } else { 2 };
const ROOT_ENTRIES: usize = 1 << (8 * ROOT_BYTES);
/// A root for each IP, after an empty one for packets that have neither.
pub(super) const FIRST_NODE: usize = 3 * ROOT_ENTRIES;
/// The addresses that go down the trie together.
const BATCH: usize = 64;

/// Where the root's entry for `address` is. `family` is as in a key.
#[inline(always)]
pub(super) fn root_position(family: u8, address: &[u8; 16]) -> usize {
    let index = |position: usize, &byte: &u8| position << 8 | usize::from(byte);
    address[..ROOT_BYTES].iter().fold(family.into(), index)
}

pub(super) struct Trie {
    pub(super) chunks: Chunks,
    /// It rises before nodes that were unlinked are used again.
    generation: AtomicUsize,
}

impl Trie {
    pub(super) fn new() -> Result<Self, MemoryError> {
        Ok(Self { chunks: Chunks::new()?, generation: AtomicUsize::new(0) })
    }

    /// Finds the next hop of each item, whose family and bytes `address` gives.
    #[inline(always)]
    pub(super) fn lookup<T>(
        &self,
        items: &[T],
        address: impl Fn(&T) -> (u8, &[u8; 16]),
        next_hops: &mut [Option<u32>],
    ) {
        let mut entries = [Entry::NO_ROUTE; BATCH];
        for (items, next_hops) in items.chunks(BATCH).zip(next_hops.chunks_mut(BATCH)) {
            loop {
                // Acquire pairs with the store in `recycle`, so that the nodes which were unlinked before it are out of reach.
                let generation = self.generation.load(Ordering::Acquire);
                self.walk(items, &address, &mut entries);
                // The walk's loads acquire, so if one saw a node's new use, this sees the rise.
                if self.generation.load(Ordering::Relaxed) == generation {
                    break;
                }
            }
            next_hops.iter_mut().zip(&entries).for_each(|(hop, entry)| *hop = entry.next_hop());
        }
    }

    /// Goes down one level at a time, and asks for all of a level's lines before it reads any. Nothing branches on an
    /// entry, since that would often be mispredicted.
    #[inline(always)]
    fn walk<T>(
        &self,
        items: &[T],
        address: impl Fn(&T) -> (u8, &[u8; 16]),
        entries: &mut [Entry; BATCH],
    ) {
        let roots = self.chunks.chunk(0).as_flattened();
        // The first `count` are the items that have not reached a leaf.
        let (mut pending, mut count) = ([0_u8; BATCH], 0);
        for (nth, item) in (0..BATCH).zip(items) {
            let (family, bytes) = address(item);
            let entry = read(&roots[root_position(family % 4, bytes)]);
            (entries[nth], pending[count % BATCH]) = (entry, nth as u8);
            count += usize::from(entry.is_link());
        }
        let (mut lines, mut values) = ([self.chunks.line(0); BATCH], [0; BATCH]);
        for depth in ROOT_BYTES..16 {
            let level = 0..std::mem::take(&mut count).min(BATCH);
            if level.is_empty() {
                break;
            }
            for at in level.clone() {
                let nth = usize::from(pending[at]) % BATCH;
                let (node, value) = (entries[nth].target(), address(&items[nth]).1[depth]);
                let offset = select_unpredictable(node.is_sparse, 0, usize::from(value));
                (lines[at], values[at]) = (self.chunks.line(node.position + offset), value);
                prefetch(lines[at]);
            }
            for at in level {
                let (nth, line, value) = (pending[at], lines[at], values[at]);
                let entry = &mut entries[usize::from(nth) % BATCH];
                let run = RUN_WORDS + runs_in(line).find(value);
                let word = select_unpredictable(entry.target().is_sparse, run, value.into());
                *entry = read(&line[word % LINE]);
                pending[count % BATCH] = nth;
                count += usize::from(entry.is_link());
            }
        }
    }

    #[inline(always)]
    pub(super) fn get(&self, position: usize) -> Entry {
        read(&self.chunks.line(position)[position % LINE])
    }

    /// Release pairs with `read`: whoever sees a link sees the node, and whoever sees a next hop sees what it stands for.
    pub(super) fn set(&self, position: usize, entry: Entry) {
        self.chunks.line(position)[position % LINE].store(entry.0, Ordering::Release);
    }

    /// Writes the words of a node that is not linked yet.
    pub(super) fn fill(&self, node: Node, words: &[u32]) {
        for (position, words) in (node.position..).step_by(LINE).zip(words.chunks(LINE)) {
            let line = self.chunks.line(position).iter().zip(words);
            line.for_each(|(slot, &word)| slot.store(word, Ordering::Release));
        }
    }

    /// Those of a sparse node. They stay the same while it is linked.
    pub(super) fn runs(&self, node: Node) -> Runs {
        runs_in(self.chunks.line(node.position))
    }

    /// The position of the entry that `node` has for `value`.
    pub(super) fn position_in(&self, node: Node, value: usize) -> usize {
        node.position
            + if node.is_sparse { RUN_WORDS + self.runs(node).find(value as u8) } else { value }
    }

    /// The positions of all its entries.
    pub(super) fn entries_in(&self, node: Node) -> Range<usize> {
        self.position_in(node, 0)..self.position_in(node, DENSE_ENTRIES - 1) + 1
    }

    /// Allows the nodes that have been unlinked to be written. Only one thread at a time may change the trie.
    pub(super) fn recycle(&self) {
        self.generation.fetch_add(1, Ordering::Release);
    }
}

#[inline(always)]
fn runs_in(line: &Line) -> Runs {
    Runs(first_bytes(line))
}

#[inline(always)]
fn read(slot: &AtomicU32) -> Entry {
    Entry(slot.load(Ordering::Acquire))
}
