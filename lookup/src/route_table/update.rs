//! Adding and removing routes. Each store leaves every address with its old answer or its new one.

use std::collections::HashMap;
use std::ops::Range;

use ipnet::IpNet;
use pollmode_mbuf::header::FlowKey;
use zerocopy::IntoBytes;

use super::RouteError;
use super::allocator::Allocator;
use super::node::{DENSE_ENTRIES, Entry, LINE, MAX_RUNS, Node, RUN_WORDS, Runs};
use super::trie::{ROOT_BYTES, Trie, root_position};

/// What only the thread that changes the trie needs.
pub(super) struct Updater {
    /// The trie forgets a route where longer ones hide it.
    pub(super) routes: HashMap<IpNet, u32>,
    nodes: Allocator,
}

impl Updater {
    pub(super) fn new() -> Self {
        Self { routes: HashMap::new(), nodes: Allocator::new() }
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
        let entries = self.entries_of(trie, prefix).expect("a route's runs stay while it does");
        overwrite(trie, entries, prefix.prefix_len(), covering.unwrap_or(Entry::NO_ROUTE));
        self.prune(trie, prefix);
        Some(next_hop)
    }

    /// The bytes of the trie and of the list of routes.
    pub(super) fn memory(&self) -> usize {
        self.nodes.memory() + self.routes.capacity() * 8 / 7 * (size_of::<(IpNet, u32)>() + 1)
    }

    /// The entries that `prefix` expands into, after making any node or run that is missing on the way.
    fn entries_of(&mut self, trie: &Trie, prefix: IpNet) -> Result<Range<usize>, RouteError> {
        let ((family, address), len) =
            (FlowKey::address(prefix.addr()), usize::from(prefix.prefix_len()));
        let span =
            |first: usize, bytes: usize| first..first + (1 << (8 * bytes).saturating_sub(len));
        let mut entries = span(root_position(family, &address), ROOT_BYTES);
        for (depth, &byte) in address.iter().enumerate().take(len.div_ceil(8)).skip(ROOT_BYTES) {
            let values = span(byte.into(), depth + 1);
            let node = self.node_for(trie, entries.start, &values)?;
            entries =
                trie.position_in(node, values.start)..trie.position_in(node, values.end - 1) + 1;
        }
        Ok(entries)
    }

    /// The node below the entry at `parent`, in which `values` share no entry with others. If that takes a new node,
    /// it gives the same answers as what it replaces.
    fn node_for(
        &mut self,
        trie: &Trie,
        parent: usize,
        values: &Range<usize>,
    ) -> Result<Node, RouteError> {
        let entry = trie.get(parent);
        let runs = match entry.node() {
            Some(dense) if !dense.is_sparse => return Ok(dense),
            old => old.map_or(Runs::ONE, |old| trie.runs(old)),
        };
        let (lasts, count) = runs.cut(values);
        if let Some(old) = entry.node().filter(|_| count == runs.find(u8::MAX) + 1) {
            return Ok(old);
        }
        let of_run = |run: usize| {
            entry.node().map_or(entry, |old| trie.get(trie.position_in(old, lasts[run].into()))).0
        };
        let new = self.nodes.allocate(trie, count <= MAX_RUNS)?;
        if new.is_sparse {
            let mut words = [Entry::NO_ROUTE.0; LINE];
            words.as_mut_bytes()[..MAX_RUNS - 1].copy_from_slice(&lasts[..MAX_RUNS - 1]);
            (0..count).for_each(|run| words[RUN_WORDS + run] = of_run(run));
            trie.fill(new, &words);
        } else {
            let mut words = [Entry::NO_ROUTE.0; DENSE_ENTRIES];
            (0..count).rev().for_each(|run| words[..=lasts[run].into()].fill(of_run(run)));
            trie.fill(new, &words);
        }
        trie.set(parent, Entry::link(new));
        entry.node().into_iter().for_each(|old| self.nodes.retire(old));
        Ok(new)
    }

    /// Unlinks the nodes on the way to `prefix` that say no more than one leaf would.
    fn prune(&mut self, trie: &Trie, prefix: IpNet) {
        let (family, address) = FlowKey::address(prefix.addr());
        self.prune_below(trie, root_position(family, &address), &address, ROOT_BYTES);
    }

    fn prune_below(&mut self, trie: &Trie, position: usize, address: &[u8; 16], depth: usize) {
        let Some(node) = trie.get(position).node() else { return };
        self.prune_below(trie, trie.position_in(node, address[depth].into()), address, depth + 1);
        if trie.entries_in(node).all(|each| trie.get(each).is_leaf_within(8 * depth as u8)) {
            trie.set(position, trie.get(trie.entries_in(node).start));
            self.nodes.retire(node);
        }
    }
}

/// Puts `leaf` in place of every leaf, among `entries` and below them, that no route longer than `prefix_len` has won.
fn overwrite(trie: &Trie, entries: Range<usize>, prefix_len: u8, leaf: Entry) {
    for position in entries {
        let entry = trie.get(position);
        if let Some(node) = entry.node() {
            overwrite(trie, trie.entries_in(node), prefix_len, leaf);
        } else if entry.is_leaf_within(prefix_len) {
            trie.set(position, leaf);
        }
    }
}
