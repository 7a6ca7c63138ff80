//! The multibit trie that workers read: a root for the first 16 bits of each IP, and a node for each byte after them.
//!
//! A route is expanded into every entry that it wins, so a lookup ends at its first leaf. Entries are atomics, and
//! are changed in place. Nodes are never unmapped, only used again; a reader that may have been in one then starts over.

use std::hint::select_unpredictable;
use std::sync::OnceLock;

use pollmode_mbuf::sync::atomic::{AtomicU32, AtomicUsize, Ordering};
use pollmode_mbuf::{HugeArray, MemoryError, prefetch};

pub(super) const NODE_ENTRIES: usize = 256;
/// Loom tracks each entry, so its trie is smaller.
pub(super) const ROOT_BYTES: usize = if cfg!(pollmode_loom) { 1 } else { 2 };
const ROOT_ENTRIES: usize = 1 << (8 * ROOT_BYTES);
/// A root for each IP, after an empty one for packets that have neither.
pub(super) const FIRST_NODE: usize = 3 * ROOT_ENTRIES;
/// The trie grows by one hugepage at a time, so nothing is ever copied.
pub(super) const CHUNK_ENTRIES: usize = 8 * ROOT_ENTRIES;
pub(super) const MAX_CHUNKS: usize = 2048;
/// The addresses that go down the trie together.
const BATCH: usize = 64;

/// The highest next hop that a route can have.
pub const MAX_NEXT_HOP: u32 = u32::MAX >> Entry::HOP_SHIFT;

/// Either a node's position, with the lowest bit set, or a leaf: a next hop, and one more than its prefix's length.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Entry(u32);

impl Entry {
    pub(super) const NO_ROUTE: Self = Self(0);
    const HOP_SHIFT: u32 = 9;

    pub(super) fn leaf(prefix_len: u8, next_hop: u32) -> Self {
        Self(next_hop << Self::HOP_SHIFT | (u32::from(prefix_len) + 1) << 1)
    }

    pub(super) fn link(node: usize) -> Self {
        Self(node as u32 | 1)
    }

    #[inline(always)]
    pub(super) fn node(self) -> Option<usize> {
        (self.0 & 1 == 1).then_some(self.0 as usize & !1)
    }

    /// Whether it is a leaf whose route, if it has one, is no longer than `prefix_len`.
    pub(super) fn is_leaf_within(self, prefix_len: u8) -> bool {
        self.node().is_none() && (self.0 >> 1) & 0xff <= u32::from(prefix_len) + 1
    }

    #[inline(always)]
    fn next_hop(self) -> Option<u32> {
        (self != Self::NO_ROUTE).then_some(self.0 >> Self::HOP_SHIFT)
    }
}

/// Where the root's entry for `address` is. `family` is as in a key.
#[inline(always)]
pub(super) fn root_position(family: u8, address: &[u8; 16]) -> usize {
    let index = |position: usize, &byte: &u8| position << 8 | usize::from(byte);
    address[..ROOT_BYTES].iter().fold(family.into(), index)
}

pub(super) struct Trie {
    chunks: Box<[OnceLock<HugeArray<AtomicU32>>; MAX_CHUNKS]>,
    /// It rises before nodes that were unlinked are used again.
    generation: AtomicUsize,
}

impl Trie {
    pub(super) fn new() -> Result<Self, MemoryError> {
        let chunks: Box<[_]> = (0..MAX_CHUNKS).map(|_| OnceLock::new()).collect();
        let chunks = chunks.try_into().ok().expect("there are that many");
        let trie = Self { chunks, generation: AtomicUsize::new(0) };
        trie.add_chunk(0)?;
        Ok(trie)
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

    /// Goes down one level at a time, and asks for all of a level's entries before it reads any.
    #[inline(always)]
    fn walk<T>(
        &self,
        items: &[T],
        address: impl Fn(&T) -> (u8, &[u8; 16]),
        entries: &mut [Entry; BATCH],
    ) {
        let (roots, entries) = (self.chunk(0), &mut entries[..items.len()]);
        let (mut slots, mut any) = ([&roots[0]; BATCH], 0);
        for (item, entry) in items.iter().zip(entries.iter_mut()) {
            let (family, bytes) = address(item);
            *entry = read(&roots[root_position(family % 4, bytes)]);
            any |= entry.0;
        }
        for depth in ROOT_BYTES..16 {
            if Entry(std::mem::take(&mut any)).node().is_none() {
                break;
            }
            // An item that has reached its leaf reads an entry that is ignored, since a branch would often be mispredicted.
            for ((item, entry), slot) in items.iter().zip(&*entries).zip(&mut slots) {
                let node = select_unpredictable(entry.node().is_some(), entry.0 as usize & !1, 0);
                *slot = self.slot(node + usize::from(address(item).1[depth]));
                prefetch(*slot);
            }
            for (entry, slot) in entries.iter_mut().zip(&slots) {
                *entry = select_unpredictable(entry.node().is_some(), read(slot), *entry);
                any |= entry.0;
            }
        }
    }

    #[inline(always)]
    pub(super) fn get(&self, position: usize) -> Entry {
        read(self.slot(position))
    }

    /// Release pairs with `read`: whoever sees a link sees the node, and whoever sees a next hop sees what it stands for.
    pub(super) fn set(&self, position: usize, entry: Entry) {
        self.slot(position).store(entry.0, Ordering::Release);
    }

    pub(super) fn add_chunk(&self, index: usize) -> Result<(), MemoryError> {
        let chunk = HugeArray::new(CHUNK_ENTRIES, |_| AtomicU32::new(Entry::NO_ROUTE.0))?;
        self.chunks[index].get_or_init(|| chunk);
        Ok(())
    }

    /// Allows the nodes that have been unlinked to be written. Only one thread at a time may change the trie.
    pub(super) fn recycle(&self) {
        self.generation.fetch_add(1, Ordering::Release);
    }

    #[inline(always)]
    fn slot(&self, position: usize) -> &AtomicU32 {
        &self.chunk(position / CHUNK_ENTRIES)[position % CHUNK_ENTRIES]
    }

    #[inline(always)]
    fn chunk(&self, index: usize) -> &[AtomicU32] {
        self.chunks[index % MAX_CHUNKS].get().expect("a chunk is added before a link to it")
    }
}

#[inline(always)]
fn read(slot: &AtomicU32) -> Entry {
    Entry(slot.load(Ordering::Acquire))
}
