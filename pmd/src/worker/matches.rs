//! Which branches of a fan-out each packet of a batch goes to, and the hash of its connection.

use pollmode_rss::Connections;
use pollmode_rss::filter::{BATCH, FilterSet};

use crate::base::lock::lock;
use crate::plan::FanOutPlan;
use crate::runtime::KeptConnections;
use crate::{Mbuf, QueueId, Runtime};

/// For each byte, a word with a byte for each of its bits.
const BYTES_OF_BITS: [u64; 256] = {
    let (mut words, mut bits) = ([0; 256], 1);
    while bits < 256 {
        words[bits] = words[bits / 2] << 8 | bits as u64 & 1;
        bits += 1;
    }
    words
};

pub(super) struct Matches {
    filters: Option<FilterSet>,
    /// For each branch, the position of its filter, and whether it is a copy.
    tests: Vec<(Option<usize>, bool)>,
    /// For each branch, a bit for each packet of which it gets the original.
    pub(super) taken: Vec<u32>,
    /// Each branch that gets copies, with a bit for each of those packets.
    pub(super) copies: Vec<(usize, u32)>,
    /// For each branch, how many packets it has matched.
    pub(super) matched: Vec<u64>,
}

impl Matches {
    pub(super) fn new(planned: &FanOutPlan) -> Self {
        let mut filters = Vec::new();
        let tests = planned.branches.iter().map(|branch| {
            filters.extend(branch.filter.clone());
            (branch.filter.as_ref().map(|_| filters.len() - 1), branch.is_copy)
        });
        let tests: Vec<_> = tests.collect();
        let filters = (!filters.is_empty()).then(|| FilterSet::new(filters));
        let (copies, matched) = (Vec::with_capacity(tests.len()), vec![0; tests.len()]);
        Self { filters, copies, matched, taken: vec![0; tests.len()], tests }
    }

    /// Matches 1 to [`BATCH`] packets.
    pub(super) fn find(&mut self, batch: &[Mbuf]) {
        let mut left = u32::MAX >> (BATCH - batch.len());
        let mut selector = self.filters.as_mut().map(|filters| filters.on(batch));
        self.copies.clear();
        for (branch, &(filter, is_copy)) in self.tests.iter().enumerate() {
            let packets = selector
                .as_mut()
                .zip(filter)
                .map_or(left, |(selector, filter)| selector.select(filter, left));
            self.matched[branch] += u64::from(packets.count_ones());
            if is_copy {
                self.copies.push((branch, packets));
            } else {
                self.taken[branch] = packets;
                left &= !packets;
            }
        }
        // A packet that nothing takes need not be copied for the last that wants it.
        for (branch, packets) in self.copies.iter_mut().rev() {
            let originals = *packets & left;
            self.taken[*branch] = originals;
            (*packets, left) = (*packets & !originals, left & !originals);
        }
    }

    /// For each packet, one more than the index of the branch that gets the original, or 0.
    pub(super) fn takers(&self) -> [u8; BATCH] {
        let mut takers = [0_u64; BATCH / 8];
        for (number, packets) in (1..).zip(&self.taken) {
            for (word, bits) in takers.iter_mut().zip(packets.to_le_bytes()) {
                *word |= BYTES_OF_BITS[usize::from(bits)] * number;
            }
        }
        zerocopy::transmute!(takers.map(u64::to_le_bytes))
    }
}

/// The hashes of a batch's outer connections and of its inner ones, as far as any branch needs them.
pub(super) struct Hashes {
    connections: [Option<Connections>; 2],
    pub(super) of_batch: [[Option<u64>; BATCH]; 2],
    /// Where the next workers find `connections`, so that a reload parts no datagram.
    kept: (KeptConnections, QueueId),
}

impl Drop for Hashes {
    fn drop(&mut self) {
        lock(&self.kept.0).insert(self.kept.1, std::mem::take(&mut self.connections));
    }
}

impl Hashes {
    pub(super) fn new(runtime: &Runtime, queue: QueueId, needs: impl Fn(bool) -> bool) -> Self {
        let mut earlier = lock(&runtime.connections).remove(&queue).unwrap_or_default();
        let connections = [false, true].map(|is_inner| {
            let earlier = earlier[usize::from(is_inner)].take();
            needs(is_inner).then(|| earlier.unwrap_or_else(|| Connections::new(is_inner)))
        });
        Self {
            connections,
            of_batch: [[None; BATCH]; 2],
            kept: (runtime.connections.clone(), queue),
        }
    }

    pub(super) fn find(&mut self, batch: &[Mbuf]) {
        for (connections, hashes) in self.connections.iter_mut().zip(&mut self.of_batch) {
            connections.iter_mut().for_each(|connections| connections.hash(batch, hashes));
        }
    }
}
