//! Looking keys up. Each step is taken for a whole batch, so that its loads overlap.

use std::hint::select_unpredictable;

use super::simd::{Vectors, Work};
use super::table::{Table, mix, slot_of};
use super::{END, Entry, Node, Pattern, TupleMerge};

/// The keys that are looked up in one go.
pub const BATCH: usize = 32;
/// The tables whose chains are walked together.
const TABLES_AT_ONCE: usize = 8;

static NO_RULE: Node = Node { rank: u64::MAX, id: Winners::NONE, next: END };

/// The best rule so far for each key of a batch. Several searches may add to it.
pub struct Winners<'a>([&'a Node; BATCH]);

impl Winners<'_> {
    /// The id that says that no rule matches.
    pub const NONE: u32 = u32::MAX;

    /// Each one's id.
    #[inline(always)]
    pub fn ids(&self) -> [u32; BATCH] {
        std::array::from_fn(|row| self.0[row].id)
    }
}

impl Default for Winners<'_> {
    #[inline(always)]
    fn default() -> Self {
        Self([&NO_RULE; BATCH])
    }
}

impl<P: Pattern<N>, const N: usize> TupleMerge<P, N> {
    /// The rank and the id of the best rule that matches `key`.
    pub fn find(&self, key: &[u32; N]) -> Option<(u64, u32)> {
        let mut winner = &NO_RULE;
        self.tables
            .iter()
            .for_each(|table| walk(&self.entries, table.first(key), key, &mut winner));
        (winner.id != Winners::NONE).then_some((winner.rank, winner.id))
    }

    /// Updates `winners` for the first `len` of `keys`.
    #[inline]
    pub fn search<'a>(&'a self, keys: &[[u32; N]; BATCH], len: usize, winners: &mut Winners<'a>) {
        if !self.is_empty() {
            self.level.run(Search { rules: self, keys, len, winners });
        }
    }
}

pub(super) struct Search<'a, 'b, P, const N: usize> {
    pub(super) rules: &'a TupleMerge<P, N>,
    pub(super) keys: &'b [[u32; N]; BATCH],
    pub(super) len: usize,
    pub(super) winners: &'b mut Winners<'a>,
}

impl<P: Pattern<N>, const N: usize> Work for Search<'_, '_, P, N> {
    #[inline(always)]
    fn run(self, vectors: impl Vectors) {
        let Self { rules, keys, len, winners } = self;
        let entries = &rules.entries[..];
        let mut columns = [[0; BATCH]; N];
        for (row, key) in keys.iter().enumerate() {
            columns.iter_mut().zip(key).for_each(|(column, word)| column[row] = *word);
        }
        if let [table] = &rules.tables[..] {
            // With one chain for each key, the steps that avoid branches cost more than the branches.
            let firsts = probe(vectors, table, &columns);
            for row in 0..len.min(BATCH) {
                walk(entries, firsts[row], &keys[row], &mut winners.0[row]);
            }
            return;
        }
        // A candidate is an entry's index times `BATCH`, plus the row of the key to compare it with.
        let mut candidates = [0; TABLES_AT_ONCE * BATCH];
        for tables in rules.tables.chunks(TABLES_AT_ONCE) {
            for (table, candidates) in tables.iter().zip(candidates.as_chunks_mut::<BATCH>().0) {
                let firsts = probe(vectors, table, &columns);
                for (row, (candidate, first)) in (0..).zip(candidates.iter_mut().zip(firsts)) {
                    *candidate = if row < len as u32 { first * BATCH as u32 + row } else { END };
                }
            }
            // Each round takes one step along every chain that has not ended.
            let mut count = tables.len() * BATCH;
            while count > 0 {
                count = vectors.retain_from(BATCH as u32, &mut candidates, count);
                for candidate in &mut candidates[..count] {
                    let (index, row) = (*candidate as usize / BATCH, *candidate as usize % BATCH);
                    let next = compare(vectors, &entries[index], &keys[row], &mut winners.0[row]);
                    *candidate = next * BATCH as u32 + row as u32;
                }
            }
        }
    }
}

/// The first entry in the slot of each key.
#[inline(always)]
fn probe<const N: usize>(
    vectors: impl Vectors,
    table: &Table<N>,
    columns: &[[u32; BATCH]; N],
) -> [u32; BATCH] {
    let mut hashes = [table.seed; BATCH];
    for (column, &mask) in columns.iter().zip(&table.mask).filter(|(_, mask)| **mask != 0) {
        hashes.iter_mut().zip(column).for_each(|(hash, word)| *hash = mix(*hash, word & mask));
    }
    hashes.iter_mut().for_each(|hash| *hash = slot_of(*hash, table.slots.len()));
    vectors.gather(&table.slots, &mut hashes);
    hashes
}

/// Makes the first match in the chain from `next` on the winner, if it is that.
#[inline(always)]
fn walk<'a, P: Pattern<N>, const N: usize>(
    entries: &'a [Entry<P>],
    mut next: u32,
    key: &[u32; N],
    winner: &mut &'a Node,
) {
    while next != END {
        let Entry { node, pattern } = &entries[next as usize];
        if pattern.matches(key) {
            if node.rank < winner.rank {
                *winner = node;
            }
            return;
        }
        next = node.next;
    }
}

/// Makes `entry` the winner if it is that, and returns the next in its chain if that still could be.
#[inline(always)]
fn compare<'a, P: Pattern<N>, const N: usize>(
    vectors: impl Vectors,
    entry: &'a Entry<P>,
    key: &[u32; N],
    winner: &mut &'a Node,
) -> u32 {
    let miss = vectors.all_bits_if(!entry.pattern.matches(key));
    let (node, rival) = (&entry.node, *winner);
    *winner = select_unpredictable(node.rank | miss < rival.rank, node, rival);
    select_unpredictable(node.rank < rival.rank, node.next & miss as u32, END)
}
