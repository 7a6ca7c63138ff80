//! What workers say about their streams.

use hdrhistogram::Histogram;

use super::{AppCounters, Wait};
use crate::{DropReason, MAX_BURST, Stream};

/// What one worker has done since it was launched.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct WorkerReport {
    /// Its streams, in the plan's order.
    pub streams: Vec<StreamReport>,
    /// The cycles of the time-stamp counter since its launch.
    pub cycles: u64,
    /// Those of them in which it found no packets, awake or asleep.
    pub idle_cycles: u64,
    /// The time since its launch.
    pub elapsed: std::time::Duration,
}

/// What one stream has done. Once it has stopped, `received + generated = sent + dropped + consumed`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct StreamReport {
    /// Which stream.
    pub stream: Stream,
    /// Packets from the receive queue.
    pub received: u64,
    /// Packets that the application made.
    pub generated: u64,
    /// Packets that the transmit queue took, and has not dropped.
    pub sent: u64,
    /// Packets that it had no room for, or dropped. The port counts the reasons.
    pub dropped: u64,
    /// Packets that ended in the application.
    pub consumed: u64,
    /// The reasons that it gave for some of those, each with its count.
    pub discards: Vec<(&'static str, u64)>,
    /// Its own counters.
    pub counters: Vec<(&'static str, u64)>,
    /// Cycles spent on bursts that were not empty, if they were recorded.
    pub busy_cycles: u64,
    /// Each size of received burst that occurred, and how often, if that was recorded.
    pub rx_bursts: Vec<(usize, u64)>,
    /// Likewise for the bursts that were sent.
    pub tx_bursts: Vec<(usize, u64)>,
    /// In a fan-out, its counts by the indexes of the forwards that feed it.
    pub(crate) by_forward: Vec<(usize, Self)>,
    /// The packets of its receive queue that no forward wanted.
    pub(crate) unmatched: u64,
    /// Likewise, each forward with the packets that it matched.
    pub(crate) matched: Vec<(usize, u64)>,
    /// How long its packets wait for room.
    pub(crate) wait: Wait,
    /// Grows whenever one of those that can wait moves.
    pub(crate) progress: u64,
    /// Whether packets wait before it.
    pub(crate) has_input: bool,
    /// If packets wait in it or after it, why.
    pub(crate) blocked_by: Option<DropReason>,
}

impl StreamReport {
    pub(crate) fn with(&self, counters: &AppCounters) -> Self {
        Self {
            discards: counters.drops.0.clone(),
            counters: counters.counts.0.clone(),
            ..self.clone()
        }
    }

    /// Counts a call of the application that was `given` packets and `made` more, and that then `passed_on` and
    /// `discarded` so many. It has dropped or kept the rest.
    #[inline(always)]
    pub(crate) fn count_call(
        &mut self,
        given: usize,
        made: usize,
        passed_on: usize,
        discarded: usize,
    ) {
        // Any more than it made are packets that it had kept.
        let generated = made.max((passed_on + discarded).saturating_sub(given));
        self.generated += generated as u64;
        self.consumed += (given + generated - passed_on) as u64;
    }

    /// Accounts for the packets that a call which panicked had added or taken away, given how many were
    /// `received`, and how many the outputs have `handled`.
    pub(crate) fn balance(&mut self, received: u64, handled: u64) {
        let (came, went) = (received + self.generated, handled + self.consumed);
        self.generated += went.saturating_sub(came);
        self.consumed += came.saturating_sub(went);
    }
}

/// Bursts, counted by size.
pub(super) struct BurstSizes(Histogram<u64>);

impl BurstSizes {
    pub(super) fn new() -> Self {
        // Three digits give every size a bucket of its own. Fixed bounds mean that recording never allocates.
        Self(Histogram::new_with_max(MAX_BURST as u64, 3).expect("the bounds are valid"))
    }

    pub(super) fn record(&mut self, size: usize) {
        self.0.saturating_record(size as u64);
    }

    pub(super) fn counts(&self) -> Vec<(usize, u64)> {
        self.0
            .iter_recorded()
            .map(|bucket| (bucket.value_iterated_to() as usize, bucket.count_at_value()))
            .collect()
    }
}
