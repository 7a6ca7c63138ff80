//! Which forwards the packets of a fan-out's stream came from.
//!
//! Forwards with one output share a stream, so that their packets leave in the order in which they came.

use pollmode_rss::filter::BATCH;

use super::StreamReport;
use crate::MAX_BURST;

#[derive(Default)]
pub(super) struct Origins {
    /// The first is the forward that the stream itself counts under.
    counts: Vec<Counts>,
    /// The origin of each packet of the last burst. An output takes them from the front, and holds or drops the rest.
    last_burst: Vec<u8>,
    /// The packets that follow those: for each batch, the set of each origin. They are put in order only if a drop
    /// needs that.
    last_sets: Vec<u32>,
    /// How many of the output's drops have been given an origin.
    charged: u64,
}

#[derive(Clone, Copy, Default)]
struct Counts {
    branch: usize,
    forward: usize,
    /// What it gave the stream, or failed to copy for it.
    given: u64,
    dropped: u64,
    unsampled: u64,
    unedited: u64,
}

impl Origins {
    /// Adds a forward with the index of its branch, and returns its origin.
    pub(super) fn add(&mut self, branch: usize, forward: usize) -> u8 {
        self.last_burst.reserve(MAX_BURST);
        self.last_sets.reserve(MAX_BURST / BATCH * (self.counts.len() + 1));
        self.counts.push(Counts { branch, forward, ..Counts::default() });
        (self.counts.len() - 1) as u8
    }

    #[inline(always)]
    pub(super) fn note(&mut self, origin: u8) {
        self.expand_sets();
        self.counts[usize::from(origin)].given += 1;
        self.last_burst.push(origin);
    }

    /// Notes a `set` of a batch's packets. `taken` has those of each branch.
    #[inline(always)]
    pub(super) fn note_set(&mut self, set: u32, taken: &[u32]) {
        for counts in &mut self.counts {
            let own = taken[counts.branch] & set;
            counts.given += u64::from(own.count_ones());
            self.last_sets.push(own);
        }
    }

    #[inline(always)]
    fn expand_sets(&mut self) {
        if !self.last_sets.is_empty() {
            std::hint::cold_path();
            for sets in self.last_sets.chunks(self.counts.len()) {
                let origin = |nth| sets.iter().position(|set| set >> nth & 1 != 0);
                self.last_burst.extend((0..BATCH).filter_map(origin).map(|origin| origin as u8));
            }
            self.last_sets.clear();
        }
    }

    pub(super) fn count_missing_copy(&mut self, origin: u8) {
        let counts = &mut self.counts[usize::from(origin)];
        (counts.given, counts.dropped, self.charged) =
            (counts.given + 1, counts.dropped + 1, self.charged + 1);
    }

    pub(super) fn count_unsampled(&mut self, origin: u8) {
        self.counts[usize::from(origin)].unsampled += 1;
    }

    pub(super) fn count_unedited(&mut self, origin: u8) {
        self.counts[usize::from(origin)].unedited += 1;
    }

    /// Ends the last burst, of which nothing is held any more. The output has `dropped` so many in all.
    #[inline]
    pub(super) fn settle(&mut self, dropped: u64) {
        let new = dropped - std::mem::replace(&mut self.charged, dropped);
        if new > 0 {
            self.expand_sets();
        }
        for &origin in self.last_burst.iter().rev().take(new as usize) {
            self.counts[usize::from(origin)].dropped += 1;
        }
        self.last_burst.clear();
        self.last_sets.clear();
    }

    /// Forgets the last `count` packets, which go to the next workers.
    pub(super) fn withdraw(&mut self, count: usize) {
        self.expand_sets();
        let withdrawn = self.last_burst.drain(self.last_burst.len().saturating_sub(count)..);
        for origin in withdrawn {
            self.counts[usize::from(origin)].given -= 1;
        }
    }

    /// Divides the stream's report, while it has `held` so many packets. What the device drops later has no known origin,
    /// and counts under the first forward as far as that goes.
    pub(super) fn divide(
        &mut self,
        whole: &StreamReport,
        held: usize,
    ) -> Vec<(usize, StreamReport)> {
        self.expand_sets();
        let mut rest = whole.clone();
        let mut parts = Vec::new();
        for (origin, counts) in self.counts.iter().enumerate().rev() {
            let mut part = if origin == 0 {
                std::mem::take(&mut rest)
            } else {
                let held = self
                    .last_burst
                    .iter()
                    .rev()
                    .take(held)
                    .filter(|&&each| usize::from(each) == origin)
                    .count();
                let gone = counts.given - held as u64;
                let sent = (gone - counts.dropped).min(rest.sent);
                let part = StreamReport {
                    received: counts.given,
                    sent,
                    dropped: gone - sent,
                    ..StreamReport::default()
                };
                rest.received = rest.received.saturating_sub(part.received);
                (rest.sent, rest.dropped) =
                    (rest.sent - sent, rest.dropped.saturating_sub(part.dropped));
                part
            };
            for (reason, count) in
                [("not_sampled", counts.unsampled), ("no_headroom", counts.unedited)]
            {
                (part.received, part.consumed) = (part.received + count, part.consumed + count);
                part.discards.extend((count > 0).then_some((reason, count)));
            }
            parts.push((counts.forward, part));
        }
        parts
    }
}
