//! One stream at work: receive, transform, send.

use std::time::Instant;

use pollmode_mbuf::cycles;

use super::report::BurstSizes;
use super::{Books, Context, Forward, StreamReport};
use crate::{
    Burst, Caches, DropReason, Mbuf, Pool, Retry, Runtime, RxQueue, Sleeper, Stream, TxQueue,
};

pub(super) struct Lane<F> {
    /// Empty between turns, unless it holds the unsent tail of a patient input.
    burst: Burst,
    rx: Option<RxQueue>,
    tx: Option<TxQueue>,
    /// In a fan, whether to hold what cannot be sent yet.
    pub(super) waits: bool,
    /// In a fan, whether the forwarder has yet to see the burst.
    is_fresh: bool,
    pub(super) forwarder: F,
    pool: Pool,
    pub(super) report: StreamReport,
    books: Books,
    retry: Retry,
    record_cycles: bool,
    burst_sizes: Option<Box<[BurstSizes; 2]>>,
}

/// The packets that one turn received and sent.
#[derive(Clone, Copy, Default)]
struct Turn {
    received: usize,
    sent: usize,
}

impl Turn {
    #[inline]
    fn moved_any(self) -> bool {
        self.received | self.sent != 0
    }
}

impl<F: Forward> Lane<F> {
    pub(super) fn new(
        runtime: &Runtime,
        stream: Stream,
        mut rx: Option<RxQueue>,
        tx: Option<TxQueue>,
        forwarder: F,
    ) -> Self {
        let (ports, config) = (runtime.ports(), runtime.plan().config());
        let home = stream.tx.or(stream.rx).expect("the plan refuses a stream with neither end");
        Self {
            burst: Burst::new(config.burst),
            report: StreamReport {
                stream,
                patient: rx.as_mut().is_some_and(RxQueue::is_patient),
                ..Default::default()
            },
            rx,
            tx,
            waits: false,
            is_fresh: false,
            forwarder,
            pool: ports[home.port].pool(),
            books: Books::default(),
            retry: config.retry,
            record_cycles: config.record_cycles,
            burst_sizes: config
                .record_bursts
                .then(|| Box::new([BurstSizes::new(), BurstSizes::new()])),
        }
    }

    /// Sends a burst of what the forwarder wants sent before anything is received. Returns whether there
    /// may be more.
    pub(super) fn prime(&mut self, caches: &mut Caches) -> bool {
        self.apply(caches, F::prime);
        if self.burst.is_empty() {
            return false;
        }
        self.send(caches);
        self.burst.is_empty()
    }

    /// Moves one burst. Returns whether any packet moved.
    #[inline]
    pub(super) fn take_turn<const RECORD: bool>(&mut self, caches: &mut Caches) -> bool {
        let start = if RECORD && self.record_cycles { cycles() } else { 0 };
        let mut turn = Turn::default();
        if self.burst.is_empty() {
            turn.received = self.rx.as_mut().map_or(0, |rx| rx.receive(&mut self.burst, caches));
            self.report.received += turn.received as u64;
            if turn.received > 0 || self.forwarder.generates() {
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
        }
        if self.burst.is_empty() {
            self.reap(caches);
        } else {
            turn.sent = self.send(caches);
        }
        if RECORD {
            self.record(turn, start);
        }
        turn.moved_any()
    }

    pub(super) fn is_holding(&self) -> bool {
        !self.burst.is_empty()
    }

    /// Takes a packet from a fan, which deals only to lanes that hold nothing.
    pub(super) fn accept(&mut self, packet: Mbuf) {
        self.report.received += 1;
        self.is_fresh = true;
        let pushed = self.burst.push(packet);
        debug_assert!(pushed.is_ok(), "the fan's burst is no longer than ours");
    }

    pub(super) fn accept_copy(&mut self, packet: &Mbuf, caches: &mut Caches) {
        if let Some(copy) = caches.of(&self.pool).alloc_clone(packet) {
            return self.accept(copy);
        }
        self.report.received += 1;
        self.report.dropped += 1;
        self.tx.iter_mut().for_each(|tx| tx.forgo(packet, DropReason::NoBuffer));
    }

    /// A turn in a fan. Returns how many packets were sent.
    pub(super) fn take_share(&mut self, caches: &mut Caches) -> usize {
        if std::mem::take(&mut self.is_fresh)
            || (self.burst.is_empty() && self.forwarder.generates())
        {
            self.apply(caches, F::forward);
        }
        if self.burst.is_empty() {
            self.reap(caches);
            return 0;
        }
        self.send(caches)
    }

    /// Runs the application, and accounts for the packets that it added or took away.
    #[inline(always)]
    fn apply(
        &mut self,
        caches: &mut Caches,
        work: impl FnOnce(&mut F, &mut Burst, &mut Context<'_>),
    ) {
        let before = self.burst.len();
        let mut context = Context { caches, pool: &self.pool, books: &mut self.books, consumed: 0 };
        work(&mut self.forwarder, &mut self.burst, &mut context);
        let accounted = self.burst.len() + context.consumed;
        if accounted != before || context.consumed > 0 {
            self.report.generated += accounted.saturating_sub(before) as u64;
            self.report.consumed += (context.consumed + before.saturating_sub(accounted)) as u64;
        }
    }

    #[inline(always)]
    fn send(&mut self, caches: &mut Caches) -> usize {
        let sent = self.tx.as_mut().map_or(0, |tx| tx.send(&mut self.burst, caches));
        self.report.sent += sent as u64;
        if self.burst.is_empty() { sent } else { sent + self.send_the_rest(caches) }
    }

    /// A file waits; live traffic does not. Returns how many more were sent.
    #[cold]
    fn send_the_rest(&mut self, caches: &mut Caches) -> usize {
        let (mut sent, mut reason) = (0, DropReason::QueueFull);
        if let Some(tx) = &mut self.tx {
            if self.waits {
                tx.abandon_if_dead(caches);
                return 0;
            } else if self.rx.as_mut().is_some_and(RxQueue::is_patient) {
                return 0;
            }
            for _ in 0..self.retry.times {
                let start = Instant::now();
                while start.elapsed() < self.retry.delay {
                    std::hint::spin_loop();
                }
                sent += tx.send(&mut self.burst, caches);
                if self.burst.is_empty() {
                    break;
                }
            }
            reason = tx.obstacle();
        }
        self.report.sent += sent as u64;
        self.give_up(caches, reason);
        sent
    }

    #[inline]
    fn reap(&mut self, caches: &mut Caches) -> bool {
        let Some(tx) = &mut self.tx else { return false };
        let is_busy = tx.reap(caches);
        if is_busy && !self.report.patient {
            tx.abandon_if_dead(caches);
        }
        is_busy
    }

    /// Frees what is in the burst, and counts it.
    pub(super) fn give_up(&mut self, caches: &mut Caches, reason: DropReason) {
        let count = self.burst.len() as u64;
        if let Some(tx) = &mut self.tx {
            self.report.dropped += count;
            tx.discard(&mut self.burst, caches, reason);
        } else {
            self.report.consumed += count;
            caches.free(&mut self.burst);
        }
    }

    fn record(&mut self, turn: Turn, start: u64) {
        if self.record_cycles && turn.moved_any() {
            self.report.busy_cycles += cycles().wrapping_sub(start);
        }
        if let Some([received, sent]) = self.burst_sizes.as_deref_mut() {
            if self.rx.is_some() {
                received.record(turn.received);
            }
            if turn.sent > 0 {
                sent.record(turn.sent);
            }
        }
    }

    /// Tries once more to send what is held. Returns whether anything is still on its way.
    pub(super) fn flush(&mut self, caches: &mut Caches) -> bool {
        if !self.burst.is_empty() {
            self.send(caches);
        }
        self.reap(caches) || !self.burst.is_empty()
    }

    pub(super) fn arm(&mut self, sleeper: &mut Sleeper, caches: &mut Caches) {
        // Nothing signals that there is room again, or that sent buffers are back.
        if self.flush(caches) || self.forwarder.generates() {
            sleeper.back_off();
        }
        if let Some(rx) = self.rx.as_mut().filter(|_| self.burst.is_empty()) {
            rx.arm(sleeper);
        }
    }

    pub(super) fn report(&mut self, caches: &mut Caches) -> StreamReport {
        let [rx_bursts, tx_bursts] = self
            .burst_sizes
            .as_deref()
            .map(|both| both.each_ref().map(BurstSizes::counts))
            .unwrap_or_default();
        let blocked =
            !self.burst.is_empty() || self.tx.as_mut().is_some_and(|tx| tx.has_backlog(caches));
        let has_input = self.rx.as_mut().is_some_and(RxQueue::has_backlog);
        StreamReport { rx_bursts, tx_bursts, has_input, blocked, ..self.report.with(&self.books) }
    }
}
