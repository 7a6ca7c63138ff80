//! Looking keys up. Each step is taken for a whole batch, so that its loads overlap.

use std::array::from_fn;
use std::hint::select_unpredictable;

use super::simd::{Vectors, Work};
use super::table::{Table, mix, slot_of};
use super::{END, Entry, Node, Pattern, TupleMerge};

/// The keys that are looked up in one go.
pub const BATCH: usize = 32;
/// The tables whose chains are walked together.
const TABLES_AT_ONCE: usize = 8;
/// So few keys are moved together, to be hashed with half the work.
const FEW: usize = BATCH / 2;
/// Added to the row of a key that some tables may have a better rule for. Other keys have 0.
const OPEN: u32 = BATCH as u32;

static NO_RULE: Node = Node { rank: u64::MAX, id: Winners::NONE, next: END };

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
        let columns = columns_of(keys.iter());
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
