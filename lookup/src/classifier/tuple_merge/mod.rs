//! The engine of [`Classifier`](super::Classifier) and of flow rules: tuple merging, for any masks.
//!
//! Each table hashes the bits of its mask, and holds rules that fix at least those bits. So rules of many masks share
//! a table, and a key is compared in full with the few in its slot. No rule is in two tables.

mod plan;
mod search;
mod simd;
mod table;
#[cfg(test)]
mod tests;

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};

pub use search::{BATCH, Winners};
use simd::Level;
use table::Table;

/// The most rules of a table that agree in its bits, unless they fix no others.
const MAX_COLLISIONS: usize = 16;
/// The index that ends a chain. Its entry is no rule's.
const END: u32 = 0;

/// A set of keys of `N` words.
pub trait Pattern<const N: usize>: Copy + Default + Ord {
    /// Bits in which all its keys agree.
    fn mask(&self) -> [u32; N];
    /// One of its keys.
    fn value(&self) -> [u32; N];
    /// Whether `key` is one of them.
    fn matches(&self, key: &[u32; N]) -> bool;
}

#[derive(Clone, Copy, Default)]
#[repr(C, align(16))]
struct Entry<P> {
    node: Node,
    pattern: P,
}

#[derive(Clone, Copy, Default)]
struct Node {
    rank: u64,
    id: u32,
    /// The next in its slot, whose rank is no lower.
    next: u32,
}

/// Patterns, each with a rank and an id. Of those that match a key, the lowest rank wins.
#[derive(Clone)]
pub struct TupleMerge<P, const N: usize> {
    tables: Vec<Table<N>>,
    entries: Vec<Entry<P>>,
    free_entries: Vec<u32>,
    /// The ids of rules whose very pattern a better one has, by pattern and rank. They would only lengthen a chain.
    shadowed: BTreeMap<(P, u64), u32>,
    inserts: usize,
    /// What `inserts` was when a rule last needed a table of its own.
    last_misfit: usize,
    /// Rules may come from traffic, as in a block list, whose sender must not be able to aim them at one slot.
    seed: u32,
    level: Level,
}

impl<P: Pattern<N>, const N: usize> Default for TupleMerge<P, N> {
    fn default() -> Self {
        Self {
            tables: Vec::new(),
            entries: Vec::new(),
            free_entries: Vec::new(),
            shadowed: BTreeMap::new(),
            inserts: 0,
            last_misfit: 0,
            seed: RandomState::new().hash_one(()) as u32,
            level: Level::best(),
        }
    }
}

impl<P: Pattern<N>, const N: usize> TupleMerge<P, N> {
    /// Takes each rule's pattern, rank and id. This is faster than inserting them.
    pub fn new(mut rules: Vec<(P, u64, u32)>) -> Self {
        let mut set = Self::default();
        rules.sort_unstable_by_key(|&(pattern, rank, _)| (pattern.value(), pattern, rank));
        set.entries.reserve_exact(rules.len() + 1);
        let mut indices = Vec::new();
        for same in rules.chunk_by(|one, other| one.0 == other.0) {
            indices.push(set.add_entry(same[0].0, same[0].1, same[0].2));
            set.shadowed.extend(same[1..].iter().map(|&(pattern, rank, id)| ((pattern, rank), id)));
        }
        set.add_tables(indices);
        set
    }

    /// Whether it has no rule.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.tables.is_empty()
    }

    /// How many hash tables a key is looked up in.
    pub fn tables(&self) -> usize {
        self.tables.len()
    }

    /// The bytes that it has allocated, not counting a B-tree's spare room.
    pub fn memory(&self) -> usize {
        self.tables.iter().map(Table::memory).sum::<usize>()
            + self.entries.capacity() * size_of::<Entry<P>>()
            + self.free_entries.capacity() * size_of::<u32>()
            + self.shadowed.len() * size_of::<((P, u64), u32)>()
    }

    /// Adds a rule. No other has both its pattern and its rank, which is not `u64::MAX`.
    pub fn insert(&mut self, pattern: P, rank: u64, id: u32) {
        if let Some((table, index)) = self.locate(&pattern) {
            let rival = self.entries[index as usize].node;
            let (winner, loser) =
                ((rank, id).min((rival.rank, rival.id)), (rank, id).max((rival.rank, rival.id)));
            self.shadowed.insert((pattern, loser.0), loser.1);
            return self.rerank(table, index, winner);
        }
        self.inserts += 1;
        let table = self.table_for(&pattern).unwrap_or_else(|| {
            self.last_misfit = self.inserts;
            self.tables.push(Table::new(pattern.mask(), self.seed, 1));
            self.tables.len() - 1
        });
        let index = self.add_entry(pattern, rank, id);
        self.tables[table].link(&mut self.entries, index);
        self.tables[table].fit_slots(&mut self.entries);
        self.merge_small_tables();
    }

    /// Removes a rule that it has.
    pub fn remove(&mut self, pattern: P, rank: u64) {
        if self.shadowed.remove(&(pattern, rank)).is_some() {
            return;
        }
        let (table, index) = self.locate(&pattern).expect("the rule was inserted");
        let heir = self.shadowed.extract_if((pattern, 0)..=(pattern, u64::MAX), |_, _| true).next();
        if let Some(((_, rank), id)) = heir {
            return self.rerank(table, index, (rank, id));
        }
        self.tables[table].unlink(&mut self.entries, index);
        self.tables[table].fit_slots(&mut self.entries);
        self.free_entries.push(index);
        self.tables.retain(|table| table.len > 0);
        if self.is_empty() {
            *self = Self::default();
        }
    }

    fn add_entry(&mut self, pattern: P, rank: u64, id: u32) -> u32 {
        if self.entries.is_empty() {
            self.entries.push(Entry { node: search::NO_RULE, pattern: P::default() });
        }
        let index = self.free_entries.pop().unwrap_or_else(|| {
            self.entries.push(Entry::default());
            self.entries.len() as u32 - 1
        });
        self.entries[index as usize] = Entry { node: Node { rank, id, next: END }, pattern };
        index
    }

    fn rerank(&mut self, table: usize, index: u32, (rank, id): (u64, u32)) {
        self.tables[table].unlink(&mut self.entries, index);
        self.entries[index as usize].node = Node { rank, id, next: END };
        self.tables[table].link(&mut self.entries, index);
    }

    /// The tables that could hold `pattern`, with their positions.
    fn tables_within(&self, pattern: &P) -> impl Iterator<Item = (usize, &Table<N>)> {
        let mask = pattern.mask();
        self.tables.iter().enumerate().filter(move |(_, table)| covers(&mask, &table.mask))
    }

    /// The table and the entry that have `pattern`.
    fn locate(&self, pattern: &P) -> Option<(usize, u32)> {
        self.tables_within(pattern).find_map(|(position, table)| {
            let mut chain = table.chain(&self.entries, &pattern.value());
            Some((position, chain.find(|(_, entry)| entry.pattern == *pattern)?.0))
        })
    }

    /// The table in which `pattern` has the fewest collisions, if any will do.
    fn table_for(&self, pattern: &P) -> Option<usize> {
        let value = pattern.value();
        let choices = self.tables_within(pattern).filter_map(|(position, table)| {
            let bits = and(&value, &table.mask);
            let chain = table.chain(&self.entries, &value);
            let same = chain.filter(|(_, entry)| and(&entry.pattern.value(), &table.mask) == bits);
            let collisions = same.take(MAX_COLLISIONS).count();
            (collisions < MAX_COLLISIONS || table.mask == pattern.mask())
                .then_some((collisions, position))
        });
        choices.min().map(|(_, position)| position)
    }

    /// Plans the smallest tables anew, if a rule has lately needed its own. Four times as many rules are planned a
    /// quarter as often, so that an insert's share of the work grows only with the logarithm of their number.
    fn merge_small_tables(&mut self) {
        let period = 1 << (self.inserts.trailing_zeros() & !1);
        if period == 1 || self.last_misfit + period <= self.inserts {
            return;
        }
        self.tables.sort_by_key(|table| Reverse(table.len));
        let mut indices = Vec::new();
        while let Some(table) = self.tables.pop_if(|table| indices.len() + table.len <= 4 * period)
        {
            indices.extend(table.indices(&self.entries));
        }
        self.add_tables(indices);
    }

    /// Makes tables for these entries.
    fn add_tables(&mut self, indices: Vec<u32>) {
        for (mask, members) in plan::partition(&self.entries, indices) {
            let mut table = Table::new(mask, self.seed, members.len());
            table.link_all(&mut self.entries, members);
            self.tables.push(table);
        }
        // A winner that is found early ends the other tables' chains early.
        self.tables.sort_by_key(|table| Reverse(table.len));
    }
}

#[inline(always)]
fn and<const N: usize>(one: &[u32; N], other: &[u32; N]) -> [u32; N] {
    std::array::from_fn(|word| one[word] & other[word])
}

/// Whether `mask` has all of `bits`.
#[inline(always)]
fn covers<const N: usize>(mask: &[u32; N], bits: &[u32; N]) -> bool {
    (0..N).fold(0, |missing, word| missing | bits[word] & !mask[word]) == 0
}
