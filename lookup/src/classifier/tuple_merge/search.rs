//! Looking keys up. Each step is taken for a whole batch, so that its loads overlap.

use std::array::from_fn;
use std::hint::select_unpredictable;

use super::simd::{Vectors, Work};
use super::table::{Table, follow, mix, slot_of};
use super::{END, Entry, Node, Pattern, TupleMerge};

/// The keys that are looked up in one go.
pub const BATCH: usize = 32;
/// The tables whose chains are walked together.
const TABLES_AT_ONCE: usize = 8;
/// So few keys are moved together, to be hashed with half the work.
const FEW: usize = BATCH / 2;
/// Added to the row of a key that some tables may have a better rule for. Other keys have 0.
const OPEN: u32 = BATCH as u32;

pub(super) static NO_RULE: Node = Node { rank: u64::MAX, id: Winners::NONE, next: END };

/// The best rule so far for each key of a batch. Several searches may add to it.
pub struct Winners<'a>([&'a Node; BATCH]);

impl Winners<'_> {
    /// The id that says that no rule matches.
    pub const NONE: u32 = u32::MAX;

    /// Each one's id.
    #[inline(always)]
    pub fn ids(&self) -> [u32; BATCH] {
        from_fn(|row| self.0[row].id)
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
        for table in &self.tables {
            improve(&mut winner, walk(&self.entries, table.first(key), key));
        }
        (winner.id != Winners::NONE).then_some((winner.rank, winner.id))
    }

    /// Updates `winners` for the first `len` of `keys`.
    #[inline]
    pub fn search<'a>(&'a self, keys: &[[u32; N]; BATCH], len: usize, winners: &mut Winners<'a>) {
        if !self.is_empty() {
            self.level.run(Search { rules: self, keys, len, winners });
        }
    }

    /// Writes the id of the best rule for each of the first `len` of `keys`. This is faster than
    /// [`search`](Self::search), where no other set competes.
    #[inline]
    pub fn search_alone(&self, keys: &[[u32; N]; BATCH], len: usize, ids: &mut [u32; BATCH]) {
        if let [table] = &self.tables[..] {
            return self.level.run(SearchTable { table, entries: &self.entries, keys, len, ids });
        }
        let mut winners = Winners::default();
        self.search(keys, len, &mut winners);
        *ids = winners.ids();
    }
}

/// With a single table there are no ranks to compare.
struct SearchTable<'a, P, const N: usize> {
    table: &'a Table<N>,
    entries: &'a [Entry<P>],
    keys: &'a [[u32; N]; BATCH],
    len: usize,
    ids: &'a mut [u32; BATCH],
}

impl<P: Pattern<N>, const N: usize> Work for SearchTable<'_, P, N> {
    #[inline(always)]
    fn run(self, vectors: impl Vectors) {
        let Self { table, entries, keys, len, ids } = self;
        let firsts = probe(vectors, table, &columns_of::<N, BATCH>(keys.iter()));
        for row in 0..len.min(BATCH) {
            ids[row] = walk(entries, firsts[row], &keys[row]).id;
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
        let columns = columns_of(keys.iter());
        if let [table] = &rules.tables[..] {
            // With one chain for each key, the steps that avoid branches cost more than the branches.
            let firsts = probe(vectors, table, &columns);
            for row in 0..len.min(BATCH) {
                improve(&mut winners.0[row], walk(entries, firsts[row], &keys[row]));
            }
            return;
        }
        // A candidate is an entry's index times `BATCH`, plus the row of the key to compare it with.
        let mut candidates = [0; TABLES_AT_ONCE * BATCH];
        for tables in rules.tables.chunks(TABLES_AT_ONCE) {
            // Wide rules tend to come last, so most keys have a winner that the later tables cannot beat.
            let best = tables.iter().fold(u64::MAX, |best, table| best.min(table.best_rank));
            let mut rows: [u32; BATCH] = from_fn(|row| {
                select_unpredictable(row < len && best < winners.0[row].rank, OPEN + row as u32, 0)
            });
            let open = rows.iter().filter(|&&row| row >= OPEN).count();
            let mut count = if open > FEW {
                find_candidates(vectors, tables, &columns, &rows, &mut candidates)
            } else if open > 0 {
                vectors.retain_from(OPEN, &mut rows, BATCH);
                let rows: [u32; FEW] = from_fn(|nth| if nth < open { rows[nth] } else { 0 });
                let columns = columns_of(rows.iter().map(|&row| &keys[row as usize % BATCH]));
                find_candidates(vectors, tables, &columns, &rows, &mut candidates)
            } else {
                0
            };
            // Each round takes one step along every chain that has not ended.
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

/// Each word of the keys, side by side.
#[inline(always)]
fn columns_of<'a, const N: usize, const KEYS: usize>(
    keys: impl Iterator<Item = &'a [u32; N]>,
) -> [[u32; KEYS]; N] {
    let mut columns = [[0; KEYS]; N];
    for (nth, key) in (0..KEYS).zip(keys) {
        columns.iter_mut().zip(key).for_each(|(column, word)| column[nth] = *word);
    }
    columns
}

/// Writes a candidate for each table and key, which is `END` if there is none, and returns how many it wrote.
#[inline(always)]
fn find_candidates<const N: usize, const KEYS: usize>(
    vectors: impl Vectors,
    tables: &[Table<N>],
    columns: &[[u32; KEYS]; N],
    rows: &[u32; KEYS],
    candidates: &mut [u32],
) -> usize {
    for (table, candidates) in tables.iter().zip(candidates.as_chunks_mut::<KEYS>().0) {
        let firsts = probe(vectors, table, columns);
        for ((candidate, first), &row) in candidates.iter_mut().zip(firsts).zip(rows) {
            *candidate = if row >= OPEN { first * BATCH as u32 + row % OPEN } else { END };
        }
    }
    tables.len() * KEYS
}

/// The first entry in the slot of each key.
#[inline(always)]
fn probe<const N: usize, const KEYS: usize>(
    vectors: impl Vectors,
    table: &Table<N>,
    columns: &[[u32; KEYS]; N],
) -> [u32; KEYS] {
    let mut hashes = [table.seed; KEYS];
    for (column, &mask) in columns.iter().zip(&table.mask).filter(|(_, mask)| **mask != 0) {
        hashes.iter_mut().zip(column).for_each(|(hash, word)| *hash = mix(*hash, word & mask));
    }
    hashes.iter_mut().for_each(|hash| *hash = slot_of(*hash, table.slots.len()));
    vectors.gather(&table.slots, &mut hashes);
    hashes
}

/// The first match in the chain from `first` on, or else a node like [`NO_RULE`].
#[inline(always)]
fn walk<'a, P: Pattern<N>, const N: usize>(
    entries: &'a [Entry<P>],
    first: u32,
    key: &[u32; N],
) -> &'a Node {
    // Most chains have one entry or none, and the entry at `END` spares a test for which.
    let Entry { node, pattern } = &entries[first as usize];
    if pattern.matches(key) {
        return node;
    }
    for (_, entry) in follow(entries, node.next) {
        if entry.pattern.matches(key) {
            return &entry.node;
        }
    }
    &NO_RULE
}

#[inline(always)]
fn improve<'a>(winner: &mut &'a Node, node: &'a Node) {
    if node.rank < winner.rank {
        *winner = node;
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
