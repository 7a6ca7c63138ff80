//! One stream of testpmd or of a deployment: receive, run the mode, send.

use pollmode_mbuf::ring::Prefetch;
use pollmode_mbuf::{Dealer, cycles};

use super::origins::Origins;
use super::report::BurstSizes;
use super::{
    Allocations, AppCounters, Context, Forward, Output, StreamReport, Unsent, Wait, drop_state,
};
use crate::{Burst, Caches, DropReason, Mbuf, Pool, Runtime, RxQueue, Sleeper, Stream};

pub(super) struct FwdStream<F> {
    /// Empty between two polls.
    burst: Burst,
    /// A stream of a fan-out has none of its own.
    rx: Option<RxQueue>,
    output: Option<Output>,
    pub(super) forwarder: F,
    pool: Pool,
    /// All but the output's counts.
    report: StreamReport,
    counters: AppCounters,
    record_cycles: bool,
    burst_sizes: Option<Box<[BurstSizes; 2]>>,
    /// Only a stream of a fan-out has any.
    pub(super) origins: Origins,
    /// Its place among its worker's streams in the plan.
    pub(super) position: usize,
}

impl<F: Forward> FwdStream<F> {
    pub(super) fn new(
        runtime: &Runtime,
        stream: Stream,
        position: usize,
        wait: Wait,
        rx: Option<RxQueue>,
        output: Option<Output>,
        forwarder: F,
    ) -> Self {
        let (ports, config) = (runtime.ports(), runtime.plan().config());
        Self {
            burst: Burst::for_receiving(config.burst),
            rx,
            output,
            forwarder,
            pool: ports[stream.home_port()].pool(),
            report: StreamReport { stream, wait, ..Default::default() },
            counters: AppCounters::default(),
            record_cycles: config.record_cycles,
            burst_sizes: config
                .record_bursts
                .then(|| [BurstSizes::new(), BurstSizes::new()].into()),
            origins: Origins::default(),
            position,
        }
    }

    pub(super) fn planned(&self) -> (Stream, Wait) {
        (self.report.stream, self.report.wait)
    }

    /// Sends a burst of what the forwarder wants sent before anything is received. Returns whether there
    /// may be more.
    pub(super) fn prime(&mut self, caches: &mut Caches) -> bool {
        if self.is_paused() {
            return false;
        }
        self.apply(caches, F::prime);
        let has_more = !self.burst.is_empty();
        self.send(caches);
        has_more
    }

    /// Moves one burst. Returns whether any packet moved.
    #[inline]
    pub(super) fn poll<const RECORD: bool>(&mut self, caches: &mut Caches) -> bool {
        let start = if RECORD && self.record_cycles { cycles() } else { 0 };
        let (received, sent) = if self.is_paused() {
            (0, self.send_backlog(caches))
        } else {
            let received = self.rx.as_mut().map_or(0, |rx| rx.receive(&mut self.burst, caches));
            self.report.received += received as u64;
            if received > 0 || self.forwarder.generates() {
                #[expect(
                    clippy::redundant_closure_for_method_calls,
                    reason = "the method alone is not inlined"
                )]
                self.apply(
                    caches,
                    #[inline(always)]
                    |forwarder, burst, context| forwarder.forward(burst, context),
                );
            }
            (received, self.send(caches))
        };
        if RECORD {
            self.record(received, sent, start);
        }
        received | sent != 0
    }

    /// Takes a step towards having its next burst in the cache. Returns whether that was cold.
    #[inline(never)]
    pub(super) fn prefetch(&mut self, step: Prefetch) -> bool {
        let count = self.burst.room();
        self.rx.as_mut().is_some_and(|rx| rx.prefetch(step, count))
    }

    /// Whether its input must not be read, because earlier packets wait for room.
    #[inline(always)]
    pub(super) fn is_paused(&self) -> bool {
        self.output.as_ref().is_some_and(Output::has_backlog)
    }

    pub(super) fn set_burst(&mut self, limit: usize) {
        self.burst.set_limit(limit);
    }

    /// Takes a packet from its fan-out, which calls [`poll_share`](Self::poll_share) next.
    #[inline(always)]
    pub(super) fn accept(&mut self, origin: u8, packet: Mbuf) {
        self.report.received += 1;
        self.origins.note(origin);
        let pushed = self.burst.push(packet);
        debug_assert!(pushed.is_ok(), "its share of the fan-out's burst fits in ours");
    }

    /// Likewise for a `set` of a batch's packets. `taken` has those of each branch.
    #[inline(always)]
    pub(super) fn accept_set(&mut self, dealer: &mut Dealer<'_>, set: u32, taken: &[u32]) {
        let count = dealer.give(set, &mut self.burst);
        debug_assert_eq!(count, set.count_ones() as usize, "its share fits in our burst");
        self.report.received += count as u64;
        self.origins.note_set(set, taken);
    }

    /// A copy of `packet` to accept. If there is no buffer for it, that counts as a drop.
    pub(super) fn copy_for(
        &mut self,
        origin: u8,
        packet: &Mbuf,
        caches: &mut Caches,
    ) -> Option<Mbuf> {
        let copy = caches.of(&self.pool).alloc_clone(packet);
        if copy.is_none() {
            self.report.received += 1;
            if let Some(output) = &mut self.output {
                output.count_missing_copy(packet, self.report.wait);
                self.origins.count_missing_copy(origin);
            } else {
                self.report.consumed += 1;
            }
        }
        copy
    }

    /// Gives the drops of the last burst their origins, unless some of it is still held.
    #[inline]
    pub(super) fn settle(&mut self) {
        if !self.is_paused() {
            self.origins.settle(self.output.as_ref().map_or(0, Output::dropped));
        }
    }

    /// Forwards what it has accepted. Returns whether any packet was sent.
    pub(super) fn poll_share(&mut self, caches: &mut Caches) -> bool {
        if self.is_paused() {
            return self.send_backlog(caches) > 0;
        }
        if !self.burst.is_empty() || self.forwarder.generates() {
            self.apply(caches, F::forward);
        }
        self.send(caches) > 0
    }

    /// Runs the application, and accounts for the packets that it added or took away.
    #[inline(always)]
    fn apply(
        &mut self,
        caches: &mut Caches,
        work: impl FnOnce(&mut F, &mut Burst, &mut Context<'_>),
    ) {
        let before = self.burst.len();
        let (pool, counters, allocations) =
            (&self.pool, &mut self.counters, Allocations::default());
        let mut context = Context { caches, pool, counters, consumed: 0, allocations };
        work(&mut self.forwarder, &mut self.burst, &mut context);
        let (after, made) = (self.burst.len(), context.allocations.end());
        if after != before || context.consumed > 0 || made > 0 {
            self.report.count_call(before, made, after, context.consumed);
        }
    }

    /// Empties the burst, or reaps if it is empty already. Returns how many packets were sent.
    #[inline(always)]
    fn send(&mut self, caches: &mut Caches) -> usize {
        let sent = match &mut self.output {
            Some(output) if self.burst.is_empty() => {
                output.reap(caches);
                return 0;
            }
            Some(output) => output.offer(&mut self.burst, self.report.wait, caches),
            None => 0,
        };
        if self.burst.is_empty() { sent } else { sent + self.hold_or_drop(caches) }
    }

    /// Returns how many more were sent.
    #[cold]
    fn hold_or_drop(&mut self, caches: &mut Caches) -> usize {
        // The queue is asked too, since it may not have been started at the launch.
        let waits =
            self.report.wait != Wait::Never || self.rx.as_mut().is_some_and(RxQueue::is_patient);
        match &mut self.output {
            Some(output) if waits => output.hold(&mut self.burst, 0, caches),
            Some(output) => return output.drop_unsent(&mut self.burst, caches),
            None => {
                self.report.consumed += self.burst.len() as u64;
                caches.free(&mut self.burst);
            }
        }
        0
    }

    fn send_backlog(&mut self, caches: &mut Caches) -> usize {
        self.output.as_mut().map_or(0, |output| output.send_backlog(caches))
    }

    /// Takes on packets that an earlier stream had received and could not send.
    pub(super) fn inherit(&mut self, packets: Vec<Mbuf>) {
        self.report.received += packets.len() as u64;
        match &mut self.output {
            Some(output) => output.inherit(packets),
            None => self.report.consumed += packets.len() as u64,
        }
    }

    pub(super) fn expect_successor(&mut self) {
        self.output.iter_mut().for_each(|output| output.has_successor = true);
    }

    /// Takes the packets that wait for room. They then count as received by the stream that sends them.
    pub(super) fn take_unsent(&mut self) -> Option<Unsent> {
        let output = self.output.as_mut()?;
        let count = output.backlog().len() as u64;
        self.origins.withdraw(count as usize);
        let received = self.report.received.min(count);
        self.report.received -= received;
        self.report.generated -= count - received;
        Some(output.take_unsent(self.report.stream))
    }

    /// Frees all that it holds, and counts it.
    pub(super) fn stop(&mut self, caches: &mut Caches) {
        if let Some(output) = &mut self.output {
            output.discard(&mut self.burst, DropReason::Stopped, caches);
            output.stop(caches);
        }
        caches.free(&mut self.burst);
        self.report.balance(self.report.received, self.output.as_ref().map_or(0, Output::handled));
    }

    /// Drops the forwarder, counts what that held in its entry of `reports`, and returns the queues.
    pub(super) fn finish(self, reports: &mut [StreamReport]) -> (Option<RxQueue>, Option<Output>) {
        drop_state(self.forwarder, &mut reports[self.position]);
        (self.rx, self.output)
    }

    fn record(&mut self, received: usize, sent: usize, start: u64) {
        if self.record_cycles && received | sent != 0 {
            self.report.busy_cycles += cycles().wrapping_sub(start);
        }
        if let Some([rx_sizes, tx_sizes]) = self.burst_sizes.as_deref_mut() {
            if self.rx.is_some() {
                rx_sizes.record(received);
            }
            if sent > 0 {
                tx_sizes.record(sent);
            }
        }
    }

    /// Tries once more to send what is held. Returns whether anything is still on its way.
    pub(super) fn flush(&mut self, caches: &mut Caches) -> bool {
        self.output.as_mut().is_some_and(|output| output.flush(caches))
    }

    pub(super) fn arm(&mut self, sleeper: &mut Sleeper, caches: &mut Caches) {
        // Nothing signals that there is room again, or that sent buffers are back.
        if self.flush(caches) || self.forwarder.generates() {
            sleeper.back_off();
        }
        if !self.is_paused() {
            self.rx.iter_mut().for_each(|rx| rx.arm(sleeper));
        }
    }

    /// The report of a stream of a fan-out.
    pub(super) fn report_with_origins(&mut self, caches: &mut Caches) -> StreamReport {
        let whole = self.report(caches);
        self.settle();
        let held = self.output.as_ref().map_or(0, |output| output.backlog().len());
        StreamReport { by_forward: self.origins.divide(&whole, held), ..whole }
    }

    pub(super) fn report(&mut self, caches: &mut Caches) -> StreamReport {
        let [rx_bursts, tx_bursts] = self
            .burst_sizes
            .as_deref()
            .map(|both| both.each_ref().map(BurstSizes::counts))
            .unwrap_or_default();
        let StreamReport { stream, wait, received, .. } = self.report;
        let output =
            self.output.as_mut().map(|output| output.report(stream, wait == Wait::Forever, caches));
        let StreamReport { sent, dropped, progress, blocked_by, .. } = output.unwrap_or_default();
        StreamReport {
            sent,
            dropped,
            rx_bursts,
            tx_bursts,
            // A mode that generates goes on sending after its file has ended.
            progress: received + if self.forwarder.generates() { 0 } else { progress },
            has_input: self.rx.as_mut().is_some_and(RxQueue::has_backlog),
            blocked_by,
            ..self.report.with(&self.counters)
        }
    }
}
