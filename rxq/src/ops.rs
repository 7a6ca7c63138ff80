//! What a driver's receive queue does.

use pollmode_mbuf::ring::Prefetch;
use pollmode_mbuf::{Burst, Caches, Ledger};

use crate::Sleeper;

/// One receive queue of a device.
///
/// Except for [`close`](Self::close), these methods run in the poll loop: they must not allocate,
/// lock, log, block or panic.
pub trait Receive: Send {
    /// Appends the packets that have arrived to `burst`, as many as it has room for.
    ///
    /// The driver records in `ledger` each packet that it loses and each time that the pool is
    /// empty. The caller counts the packets that are delivered.
    fn receive(&mut self, burst: &mut Burst, caches: &mut Caches, ledger: &Ledger);

    /// Takes a step towards having the next so many packets in the cache, if they have waited long enough to leave
    /// it. Returns whether they have.
    #[doc(hidden)]
    fn prefetch(&mut self, _step: Prefetch, _count: usize) -> bool {
        false
    }

    /// Prepares to sleep: turns notification on, looks once more, and tells `sleeper` how to wait.
    fn arm(&mut self, sleeper: &mut Sleeper) {
        sleeper.back_off();
    }

    /// Whether unread packets wait for as long as it takes, as a file's do. Those that were read
    /// from such a queue are then held until there is room for them, not dropped.
    fn is_patient(&self) -> bool {
        false
    }

    /// Whether a patient queue has packets left to give.
    fn has_backlog(&self) -> bool {
        false
    }

    /// Records the packets that arrived and will now never be read. The queue is dropped next.
    fn close(&mut self, _ledger: &Ledger) {}
}

/// A queue on which nothing ever arrives.
#[derive(Debug)]
pub struct Silence;

impl Receive for Silence {
    fn receive(&mut self, _: &mut Burst, _: &mut Caches, _: &Ledger) {}

    fn arm(&mut self, _: &mut Sleeper) {}
}
