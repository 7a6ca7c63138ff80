//! One receive queue that feeds several streams.

use pollmode_rss::filter::BATCH;

use super::branch::Branch;
use super::fwd_stream::FwdStream;
use super::matches::{Hashes, Matches};
use super::shares::Shares;
use super::{Forward, StreamReport};
use crate::plan::FanOutPlan;
use crate::{Burst, Caches, Clock, Flags, Mbuf, Runtime, RxQueue, Sleeper};

pub(super) struct FanOut<F> {
    pub(super) rx: RxQueue,
    burst: Burst,
    matches: Matches,
    hashes: Hashes,
    /// Each with the index of the hashes that it goes by.
    branches: Vec<(Branch, usize)>,
    /// The forward of each branch.
    forwards: Vec<usize>,
    /// For each stream, a bit for each of the batch's packets that it is to get.
    sets: Vec<u32>,
    unmatched: u64,
    clock: Clock,
    pub(super) streams: Vec<FwdStream<F>>,
}

impl<F: Forward> FanOut<F> {
    pub(super) fn new(
        runtime: &Runtime,
        rx: RxQueue,
        mut streams: Vec<FwdStream<F>>,
        planned: &FanOutPlan,
        made: &mut Vec<Shares>,
    ) -> Self {
        let config = runtime.plan().config();
        let burst = planned.burst(config.burst);
        for (position, stream) in streams.iter_mut().enumerate() {
            stream.set_burst(burst * planned.repeats(position));
        }
        let branch = |(index, planned)| {
            (
                Branch::new(runtime, index, planned, &mut streams, made),
                planned.hashes_inner().into(),
            )
        };
        let branches: Vec<(_, usize)> = planned.branches.iter().enumerate().map(branch).collect();
        let is_hashed = |is_inner| {
            branches
                .iter()
                .any(|(branch, level)| branch.needs_hash() && *level == usize::from(is_inner))
        };
        Self {
            rx,
            burst: Burst::for_receiving(burst),
            matches: Matches::new(planned),
            hashes: Hashes::new(
                runtime,
                streams[0].planned().0.rx.expect("a fan-out receives"),
                is_hashed,
            ),
            forwards: planned.branches.iter().map(|branch| branch.forward).collect(),
            branches,
            sets: vec![0; streams.len()],
            unmatched: 0,
            clock: config.clock.clone(),
            streams,
        }
    }

    /// Moves one burst. Returns whether any packet moved.
    pub(super) fn poll(&mut self, caches: &mut Caches) -> bool {
        let has_received = !self.is_paused() && self.rx.receive(&mut self.burst, caches) > 0;
        if has_received {
            let mut now = None;
            let mut now = || *now.get_or_insert_with(|| self.clock.steady());
            self.branches.iter_mut().for_each(|(branch, _)| branch.follow_links(&mut now));
            self.streams.iter_mut().for_each(FwdStream::settle);
            if self.burst.tally().flags.contains(Flags::CHAINED) {
                self.burst.iter_mut().for_each(Mbuf::gather_headers);
            }
            while !self.burst.is_empty() {
                self.deal_batch(caches);
            }
        }
        self.streams
            .iter_mut()
            .fold(has_received, |moved, stream| stream.poll_share(caches) | moved)
    }

    fn is_paused(&self) -> bool {
        self.streams.iter().any(FwdStream::is_paused)
    }

    #[inline(never)]
    fn deal_batch(&mut self, caches: &mut Caches) {
        let batch = &self.burst[..self.burst.len().min(BATCH)];
        self.matches.find(batch);
        self.hashes.find(batch);
        let copied = self.matches.copies.iter().fold(0, |all, (_, packets)| all | packets);
        let mut taken = self.branches.iter().zip(&self.matches.taken);
        if copied == 0 && taken.all(|((branch, _), &packets)| packets == 0 || branch.only_moves()) {
            self.deal_sets(caches);
        } else {
            self.deal_each(copied, caches);
        }
    }

    /// Moves each stream's packets in one go, which is several times faster than a packet at a time.
    #[inline(always)]
    fn deal_sets(&mut self, caches: &mut Caches) {
        let Self { burst, matches, hashes, branches, streams, sets, .. } = self;
        for ((branch, level), &packets) in branches.iter().zip(&matches.taken) {
            branch.divide(packets, &hashes.of_batch[level % 2], sets);
        }
        let mut dealer = burst.deal(BATCH);
        for (stream, set) in streams.iter_mut().zip(sets).filter(|(_, set)| **set != 0) {
            stream.accept_set(&mut dealer, std::mem::take(set), &matches.taken);
        }
        for packet in dealer {
            self.unmatched += 1;
            caches.free_one(packet);
        }
    }

    #[inline(never)]
    fn deal_each(&mut self, copied: u32, caches: &mut Caches) {
        let Self { burst, matches, hashes, branches, streams, unmatched, .. } = self;
        let takers = matches.takers();
        for (nth, packet) in (0..BATCH).zip(burst.drain()) {
            if copied >> nth & 1 != 0 {
                for (branch, _) in
                    matches.copies.iter().filter(|(_, packets)| packets >> nth & 1 != 0)
                {
                    let (branch, level) = &branches[*branch];
                    branch.copy(&packet, hashes.of_batch[level % 2][nth], streams, caches);
                }
            }
            if let Some((branch, level)) = branches.get(usize::from(takers[nth]).wrapping_sub(1)) {
                branch.take(packet, hashes.of_batch[level % 2][nth], streams, caches);
            } else {
                *unmatched += 1;
                caches.free_one(packet);
            }
        }
    }

    pub(super) fn arm(&mut self, sleeper: &mut Sleeper, caches: &mut Caches) {
        self.streams.iter_mut().for_each(|stream| stream.arm(sleeper, caches));
        if !self.is_paused() {
            self.rx.arm(sleeper);
        }
    }

    /// Each stream's position and report.
    pub(super) fn reports(&mut self, caches: &mut Caches) -> Vec<(usize, StreamReport)> {
        let (has_input, mut unmatched) = (self.rx.has_backlog(), self.unmatched);
        let mut matched = self.forwards.iter().copied().zip(self.matches.matched.clone()).collect();
        let report = |stream: &mut FwdStream<F>| {
            let mut report = stream.report_with_origins(caches);
            // The first stream speaks for the fan-out.
            report.unmatched = std::mem::take(&mut unmatched);
            report.matched = std::mem::take(&mut matched);
            (stream.position, StreamReport { has_input, ..report })
        };
        self.streams.iter_mut().map(report).collect()
    }
}
