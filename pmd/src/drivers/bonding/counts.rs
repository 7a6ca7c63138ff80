//! The counts that a bond keeps beside its port's.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use pollmode_mbuf::Counter;

use crate::Counts;
use crate::driver::{Ledger, MemberCounts};

/// One member's packets on one of the bond's queues.
#[derive(Default)]
#[repr(align(128))]
pub(super) struct QueueCounts {
    pub(super) packets: Counter,
    pub(super) bytes: Counter,
    pub(super) dropped: Counter,
    /// Whether it has been refusing this queue's packets for too long.
    pub(super) is_stalled: AtomicBool,
}

/// A member's counts in one direction, for each queue that the bond has had.
#[derive(Clone, Default)]
pub(super) struct SideCounts(Vec<Arc<QueueCounts>>);

impl SideCounts {
    pub(super) fn of_queue(&mut self, queue: usize) -> Arc<QueueCounts> {
        self.0.resize_with(self.0.len().max(queue + 1), Arc::default);
        Arc::clone(&self.0[queue])
    }

    pub(super) fn is_any_stalled(&self) -> bool {
        self.0.iter().any(|queue| queue.is_stalled.load(Ordering::Relaxed))
    }

    pub(super) fn total(&self) -> MemberCounts {
        let sum = |of: fn(&QueueCounts) -> &Counter| self.0.iter().map(|it| of(it).get()).sum();
        MemberCounts {
            packets: sum(|counts| &counts.packets),
            bytes: sum(|counts| &counts.bytes),
            dropped: sum(|counts| &counts.dropped),
        }
    }
}

/// What the control thread has counted on a queue. The port's ledger has one writer, so the queue's next call
/// passes it on.
#[derive(Default)]
pub(super) struct Deferred {
    ledger: Arc<Ledger>,
    reported: Counts,
    left_reported: u64,
    is_pending: bool,
}

impl Deferred {
    pub(super) fn ledger(&mut self) -> Arc<Ledger> {
        self.is_pending = true;
        Arc::clone(&self.ledger)
    }

    #[inline(always)]
    pub(super) fn report(&mut self, port: &Ledger) {
        if self.is_pending {
            self.report_pending(port);
        }
    }

    #[cold]
    fn report_pending(&mut self, port: &Ledger) {
        let (now, left) = (self.ledger.counts(), self.ledger.left_in_ring().get());
        port.add(&now.since(&std::mem::replace(&mut self.reported, now)));
        port.left_in_ring().add(left - std::mem::replace(&mut self.left_reported, left));
        self.is_pending = false;
    }
}
