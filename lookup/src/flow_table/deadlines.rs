//! Where the next entry may expire: a tournament tree over groups of slots.

use std::ops::Range;

use pollmode_mbuf::{HugeArray, MemoryError};

/// The slots in a group.
pub(super) const GROUP: usize = 32;
pub(super) const NEVER: u64 = u64::MAX;

/// For each group, a time before which none of its entries expires. Refreshing or removing an entry leaves that true,
/// so lookups never touch this.
pub(super) struct Deadlines {
    /// Node `n` is the earlier of `2n` and `2n + 1`. The root is 1, and the second half are the groups.
    nodes: HugeArray<u64>,
}

impl Deadlines {
    pub(super) fn new(slots: usize) -> Result<Self, MemoryError> {
        Ok(Self { nodes: HugeArray::new(2 * slots.div_ceil(GROUP), |_| NEVER)? })
    }

    #[inline]
    fn groups(&self) -> usize {
        self.nodes.len() / 2
    }

    /// Notes that the entry in `slot` expires at `deadline`.
    #[inline]
    pub(super) fn note(&mut self, slot: usize, deadline: u64) {
        let mut node = self.groups() + slot / GROUP;
        while node > 0 && self.nodes[node] > deadline {
            self.nodes[node] = deadline;
            node /= 2;
        }
    }

    /// Whether an entry in the group of `slot` may have expired.
    #[inline]
    pub(super) fn is_due(&self, slot: usize, now: u64) -> bool {
        self.nodes[self.groups() + slot / GROUP] <= now
    }

    /// The slots of the group that has been due for longest, if any is due.
    #[inline]
    pub(super) fn due(&self, now: u64) -> Option<Range<usize>> {
        if self.nodes[1] > now {
            return None;
        }
        let mut node = 1;
        while node < self.groups() {
            node = 2 * node + usize::from(self.nodes[2 * node + 1] < self.nodes[2 * node]);
        }
        let first = (node - self.groups()) * GROUP;
        Some(first..first + GROUP)
    }

    /// Notes that nothing in the group of `slot` expires before `deadline`.
    pub(super) fn postpone(&mut self, slot: usize, deadline: u64) {
        let mut node = self.groups() + slot / GROUP;
        self.nodes[node] = deadline;
        while node > 1 {
            self.nodes[node / 2] = self.nodes[node].min(self.nodes[node ^ 1]);
            node /= 2;
        }
    }

    pub(super) fn clear(&mut self) {
        self.nodes.fill(NEVER);
    }

    pub(super) fn memory(&self) -> usize {
        self.nodes.memory()
    }
}
