//! A worker's transmit queue. Every packet of testpmd, a deployment or an app leaves through one of these.
//!
//! The caller [offers](Output::offer) a burst, and then [holds](Output::hold) or [drops](Output::drop_unsent) what
//! is left: a file waits, and live traffic does not.

use std::time::{Duration, Instant};

use pollmode_txq::{Buffering, DEAD_AFTER};

use super::backlog::Backlog;
use super::{StreamReport, Unsent, Wait};
use crate::{Burst, Caches, Clock, DropReason, Mbuf, Retry, Runtime, Stream, TxQueue};

pub(crate) struct Output {
    tx: TxQueue,
    /// Whether the backlog is empty, no file can feed it, and it is not being timed.
    is_fast: bool,
    sent: u64,
    dropped: u64,
    backlog: Box<Backlog>,
    /// The longest that its inputs' packets wait.
    wait: Wait,
    /// Whether its inputs have other outputs, which a dead one would hold up.
    is_one_of_several: bool,
    /// Since when it has had a backlog and taken nothing.
    stalled_since: Option<Duration>,
    clock: Clock,
    retry: Retry,
    /// Those of `sent` and `dropped` that could wait for ever, as a file's can.
    file_sent: u64,
    file_dropped: u64,
    /// How many lost packets of files it has recorded with its port.
    recorded_loss: u64,
    /// Whether the next workers carry on with what it has not sent.
    pub(super) has_successor: bool,
}

impl Output {
    /// The output of one input, whose packets wait for it without limit if they wait at all.
    pub(crate) fn only(runtime: &Runtime, tx: TxQueue, wait: Wait) -> Self {
        let config = runtime.plan().config();
        Self {
            tx,
            is_fast: wait != Wait::Forever,
            sent: 0,
            dropped: 0,
            backlog: Box::new(Backlog::new(1, 0)),
            wait,
            is_one_of_several: false,
            stalled_since: None,
            clock: config.clock.clone(),
            retry: config.retry,
            file_sent: 0,
            file_dropped: 0,
            recorded_loss: 0,
            has_successor: false,
        }
    }

    /// One of the outputs of some inputs.
    pub(crate) fn one_of_several(
        runtime: &Runtime,
        tx: TxQueue,
        wait: Wait,
        backlog: Backlog,
    ) -> Self {
        Self {
            is_one_of_several: true,
            backlog: Box::new(backlog),
            ..Self::only(runtime, tx, wait)
        }
    }

    #[inline]
    pub(crate) fn backlog(&self) -> &Backlog {
        &self.backlog
    }

    #[inline(always)]
    pub(crate) fn has_backlog(&self) -> bool {
        !self.is_fast && !self.backlog.is_empty()
    }

    /// Sends the backlog and then `burst`, as far as there is room. Returns how many of the burst it sent.
    #[inline(always)]
    pub(crate) fn offer(&mut self, burst: &mut Burst, wait: Wait, caches: &mut Caches) -> usize {
        if !self.is_fast {
            return self.offer_after_backlog(burst, wait, caches);
        }
        let sent = self.tx.send(burst, caches);
        self.sent += sent as u64;
        sent
    }

    #[inline(never)]
    fn offer_after_backlog(&mut self, burst: &mut Burst, wait: Wait, caches: &mut Caches) -> usize {
        self.send_backlog(caches);
        if !self.backlog.is_empty() {
            return 0;
        }
        let sent = transmit(&mut self.tx, burst, wait, caches);
        self.count_sent(sent, wait);
        sent
    }

    /// Moves `burst` to the backlog. The input numbered `holder` must pause until it has left.
    #[cold]
    pub(crate) fn hold(&mut self, burst: &mut Burst, holder: usize, caches: &mut Caches) {
        self.backlog.append(burst, holder);
        self.is_fast = false;
        self.drop_backlog_if_dead(caches);
    }

    /// Tries again as often as the plan says, and drops what is left of `burst`. Returns how many it sent.
    #[cold]
    pub(crate) fn drop_unsent(&mut self, burst: &mut Burst, caches: &mut Caches) -> usize {
        let mut sent = 0;
        for _ in 0..self.retry.times {
            let start = Instant::now();
            while start.elapsed() < self.retry.delay {
                std::hint::spin_loop();
            }
            sent += self.offer(burst, Wait::Never, caches);
            if burst.is_empty() {
                return sent;
            }
        }
        let reason = self.tx.refusal_reason();
        self.discard(burst, reason, caches);
        sent
    }

    pub(crate) fn discard(&mut self, burst: &mut Burst, reason: DropReason, caches: &mut Caches) {
        self.dropped += burst.len() as u64;
        self.tx.discard(burst, caches, reason);
    }

    /// Counts a copy of `packet` that could not be made.
    pub(crate) fn count_missing_copy(&mut self, packet: &Mbuf, wait: Wait) {
        self.count_dropped(1, wait);
        self.tx.count_drop(packet, DropReason::NoBuffer);
    }

    /// Returns how many packets left the backlog.
    #[inline(never)]
    pub(crate) fn send_backlog(&mut self, caches: &mut Caches) -> usize {
        if self.backlog.is_empty() {
            return 0;
        }
        let Self { tx, backlog, wait, .. } = self;
        let sent = backlog.offer(|burst| _ = transmit(tx, burst, *wait, caches));
        self.count_sent(sent, self.wait);
        self.drop_backlog_if_dead(caches);
        sent
    }

    /// Frees what the device has sent. Returns whether any packet is still on its way.
    #[inline]
    pub(crate) fn reap(&mut self, caches: &mut Caches) -> bool {
        let is_busy = self.tx.reap(caches);
        if is_busy && (self.is_one_of_several || self.wait == Wait::Never) {
            self.tx.drop_buffered_if_dead(caches);
        }
        is_busy || self.has_backlog()
    }

    /// Sends the backlog, and then [reaps](Self::reap).
    pub(crate) fn flush(&mut self, caches: &mut Caches) -> bool {
        self.send_backlog(caches);
        // Nothing is received while a worker lingers, so a reload must not wait for a disk.
        self.reap(caches) && !(self.has_successor && self.tx.outlasts_sender())
    }

    fn count_sent(&mut self, sent: usize, wait: Wait) {
        self.sent += sent as u64;
        if wait == Wait::Forever {
            self.file_sent += sent as u64;
        }
        if sent > 0 {
            self.stalled_since = None;
            self.is_fast = self.wait != Wait::Forever && self.backlog.is_empty();
        }
    }

    fn count_dropped(&mut self, dropped: usize, wait: Wait) {
        self.dropped += dropped as u64;
        if wait == Wait::Forever {
            self.file_dropped += dropped as u64;
        }
    }

    fn drop_backlog_if_dead(&mut self, caches: &mut Caches) {
        if self.backlog.is_empty() {
            return;
        }
        let has_timed_out = self.is_one_of_several && self.wait != Wait::Forever && {
            let now = self.clock.steady();
            now.saturating_sub(*self.stalled_since.get_or_insert(now)) >= DEAD_AFTER
        };
        if has_timed_out || self.tx.file_output.is_given_up() {
            let reason = self.tx.refusal_reason();
            // A port that was given up gets packets again once it is merely full.
            if has_timed_out || reason != DropReason::QueueFull {
                self.drop_backlog(reason, caches);
            }
        }
    }

    fn drop_backlog(&mut self, reason: DropReason, caches: &mut Caches) {
        let dropped = self.backlog.offer(|burst| self.tx.discard(burst, caches, reason));
        self.count_dropped(dropped, self.wait);
    }

    /// Drops all that waits in software, as the worker stops.
    pub(crate) fn stop(&mut self, caches: &mut Caches) {
        self.drop_backlog(DropReason::Stopped, caches);
        self.tx.drop_buffered(caches);
        if !self.has_successor {
            self.tx.drain();
        }
    }

    /// Takes the backlog of `stream`, for the next workers.
    pub(super) fn take_unsent(&mut self, stream: Stream) -> Unsent {
        let mut packets = Vec::new();
        self.backlog.offer(|burst| packets.extend(burst.drain()));
        Unsent::new(stream, packets, &self.tx.file_output)
    }

    /// Puts packets that an earlier worker could not send in the backlog of the only input.
    pub(super) fn inherit(&mut self, packets: Vec<Mbuf>) {
        self.backlog.extend(packets, 0);
        self.is_fast = false;
    }

    /// The packets that it has refused.
    pub(super) fn dropped(&self) -> u64 {
        self.dropped
    }

    /// The packets that it has taken or refused, whatever became of them.
    pub(crate) fn handled(&self) -> u64 {
        self.sent + self.dropped
    }

    /// Its counts, as the report of `stream`. What it lost is a file's only if it `carries_files`.
    pub(crate) fn report(
        &mut self,
        stream: Stream,
        carries_files: bool,
        caches: &mut Caches,
    ) -> StreamReport {
        let (file_sent, file_dropped) =
            if carries_files { (self.file_sent, self.file_dropped) } else { (0, 0) };
        let awaited = if carries_files { file_sent } else { self.sent };
        let is_blocked = self.tx.has_backlog(awaited, caches) || !self.backlog.is_empty();
        // The pieces of a segmented packet are dropped one by one, so there can be more drops than packets.
        let dropped_later = self.tx.dropped_later().min(self.sent);
        // A device does not say whose packet it dropped, so its drops count against the files.
        let file_loss = file_dropped + self.tx.lost_later().min(file_sent);
        self.tx.file_output.record(file_sent, file_loss, &mut self.recorded_loss);
        StreamReport {
            stream,
            sent: self.sent - dropped_later,
            dropped: self.dropped + dropped_later,
            progress: file_sent + file_dropped,
            blocked_by: is_blocked.then(|| self.tx.refusal_reason()),
            ..StreamReport::default()
        }
    }
}

fn transmit(tx: &mut TxQueue, burst: &mut Burst, wait: Wait, caches: &mut Caches) -> usize {
    tx.buffering = if wait == Wait::Forever { Buffering::Off } else { Buffering::On };
    let sent = tx.send(burst, caches);
    tx.buffering = Buffering::On;
    sent
}
