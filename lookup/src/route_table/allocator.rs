//! Finding room for the trie's nodes.

use super::RouteError;
use super::chunks::{CHUNK_WORDS, MAX_CHUNKS};
use super::node::{DENSE_ENTRIES, LINE, Node};
use super::trie::{FIRST_NODE, Trie};

/// Recycling makes readers start over, so it waits for this many nodes.
const RECYCLE_BATCH: usize = if cfg!(pollmode_loom) { 1 } else { 256 };

/// A line keeps its kind of node for good, so a reader that is late never takes runs for an entry.
pub(super) struct Allocator {
    /// The first position that has never been used.
    unused: usize,
    /// The dense nodes, and then the sparse.
    spares: [Spares; 2],
}

#[derive(Default)]
struct Spares {
    /// A reader may still be in these.
    unlinked: Vec<usize>,
    free: Vec<usize>,
}

impl Allocator {
    pub(super) fn new() -> Self {
        Self { unused: FIRST_NODE, spares: Default::default() }
    }

    pub(super) fn allocate(&mut self, trie: &Trie, is_sparse: bool) -> Result<Node, RouteError> {
        let Spares { unlinked, free } = &mut self.spares[usize::from(is_sparse)];
        if free.is_empty() && unlinked.len() >= RECYCLE_BATCH {
            trie.recycle();
            std::mem::swap(free, unlinked);
        }
        if let Some(position) = free.pop() {
            return Ok(Node { position, is_sparse });
        }
        let position = self.unused;
        if position.is_multiple_of(CHUNK_WORDS) {
            match position / CHUNK_WORDS {
                MAX_CHUNKS => return Err(RouteError::TooManyNodes),
                _ => trie.chunks.grow().map_err(RouteError::Memory)?,
            }
        }
        self.unused += DENSE_ENTRIES;
        if is_sparse && !cfg!(pollmode_loom) {
            free.extend((position + LINE..self.unused).step_by(LINE));
        }
        Ok(Node { position, is_sparse })
    }

    /// Takes back a node that nothing links to any more.
    pub(super) fn retire(&mut self, node: Node) {
        self.spares[usize::from(node.is_sparse)].unlinked.push(node.position);
    }

    /// The bytes of the trie's chunks.
    pub(super) fn memory(&self) -> usize {
        self.unused.next_multiple_of(CHUNK_WORDS) * size_of::<u32>()
    }
}
