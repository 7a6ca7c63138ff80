//! Adding and removing routes. Each store leaves every address with its old answer or its new one.

use std::collections::HashMap;
use std::ops::Range;

use ipnet::IpNet;
use pollmode_mbuf::header::FlowKey;

use super::RouteError;
use super::trie::{
    CHUNK_ENTRIES, Entry, FIRST_NODE, MAX_CHUNKS, NODE_ENTRIES, ROOT_BYTES, Trie, root_position,
};

/// What only the thread that changes the trie needs.
pub(super) struct Updater {
    /// The trie forgets a route where longer ones hide it.
    pub(super) routes: HashMap<IpNet, u32>,
    /// The position of the first node that has never been used.
    unused: usize,
    /// Nodes that a reader may still be in.
    unlinked: Vec<usize>,
    free: Vec<usize>,
}

impl Updater {
    pub(super) fn new() -> Self {
        Self { routes: HashMap::new(), unused: FIRST_NODE, unlinked: Vec::new(), free: Vec::new() }
    }

    pub(super) fn insert(
        &mut self,
        trie: &Trie,
        prefix: IpNet,
        next_hop: u32,
    ) -> Result<Option<u32>, RouteError> {
        let entries = self.entries_of(trie, prefix).inspect_err(|_| self.prune(trie, prefix))?;
        overwrite(trie, entries, prefix.prefix_len(), Entry::leaf(prefix.prefix_len(), next_hop));
        Ok(self.routes.insert(prefix, next_hop))
    }

    pub(super) fn remove(&mut self, trie: &Trie, prefix: IpNet) -> Option<u32> {
        let next_hop = self.routes.remove(&prefix)?;
        let covering = std::iter::successors(prefix.supernet(), IpNet::supernet)
            .find_map(|wider| Some(Entry::leaf(wider.prefix_len(), *self.routes.get(&wider)?)));
        let entries = self.entries_of(trie, prefix).expect("a route's nodes stay while it does");
        overwrite(trie, entries, prefix.prefix_len(), covering.unwrap_or(Entry::NO_ROUTE));
        self.prune(trie, prefix);
        Some(next_hop)
    }

    /// The bytes of the trie and of the list of routes.
    pub(super) fn memory(&self) -> usize {
        self.unused.next_multiple_of(CHUNK_ENTRIES) * size_of::<Entry>()
            + self.routes.capacity() * 8 / 7 * (size_of::<(IpNet, u32)>() + 1)
    }

    /// The entries that `prefix` expands into, after making any node that is missing on the way.
    fn entries_of(&mut self, trie: &Trie, prefix: IpNet) -> Result<Range<usize>, RouteError> {
        let ((family, address), len) =
            (FlowKey::address(prefix.addr()), prefix.prefix_len().into());
        let (mut position, mut depth) = (root_position(family, &address), ROOT_BYTES);
        while 8 * depth < len {
            let entry = trie.get(position);
            let node = if let Some(node) = entry.node() {
                node
            } else {
                let node = self.allocate(trie)?;
                (node..node + NODE_ENTRIES).for_each(|each| trie.set(each, entry));
                trie.set(position, Entry::link(node));
                node
            };
            (position, depth) = (node + usize::from(address[depth]), depth + 1);
        }
        Ok(position..position + (1 << (8 * depth - len)))
    }

    /// Unlinks the nodes on the way to `prefix` that say no more than one leaf would.
    fn prune(&mut self, trie: &Trie, prefix: IpNet) {
        let (family, address) = FlowKey::address(prefix.addr());
        self.prune_below(trie, root_position(family, &address), &address, ROOT_BYTES);
    }

    fn prune_below(&mut self, trie: &Trie, position: usize, address: &[u8; 16], depth: usize) {
        let Some(node) = trie.get(position).node() else { return };
        self.prune_below(trie, node + usize::from(address[depth]), address, depth + 1);
        if (node..node + NODE_ENTRIES).all(|each| trie.get(each).is_leaf_within(8 * depth as u8)) {
            trie.set(position, trie.get(node));
            self.unlinked.push(node);
        }
    }

    fn allocate(&mut self, trie: &Trie) -> Result<usize, RouteError> {
        // Recycling makes readers start over, so it waits until the only other way is to grow.
        let is_chunk_used_up = self.unused.is_multiple_of(CHUNK_ENTRIES);
        if is_chunk_used_up && self.free.is_empty() && !self.unlinked.is_empty() {
            trie.recycle();
            std::mem::swap(&mut self.free, &mut self.unlinked);
        }
        if let Some(node) = self.free.pop() {
            return Ok(node);
        }
        if is_chunk_used_up {
            match self.unused / CHUNK_ENTRIES {
                MAX_CHUNKS => return Err(RouteError::TooManyNodes),
                next => trie.add_chunk(next).map_err(RouteError::Memory)?,
            }
        }
        self.unused += NODE_ENTRIES;
        Ok(self.unused - NODE_ENTRIES)
    }
}

/// Puts `leaf` in place of every leaf, among `entries` and below them, that no route longer than `prefix_len` has won.
fn overwrite(trie: &Trie, entries: Range<usize>, prefix_len: u8, leaf: Entry) {
    for position in entries {
        let entry = trie.get(position);
        if let Some(node) = entry.node() {
            overwrite(trie, node..node + NODE_ENTRIES, prefix_len, leaf);
        } else if entry.is_leaf_within(prefix_len) {
            trie.set(position, leaf);
        }
    }
}
