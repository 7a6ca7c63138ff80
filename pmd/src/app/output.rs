//! A worker's way to one port.

use std::time::Duration;

use pollmode_txq::DEAD_AFTER;

use crate::header::MacAddr;
use crate::{
    Burst, Caches, Clock, DropReason, MAX_BURST, Mbuf, Pool, Port, Stream, StreamReport, TxQueue,
};

pub(super) struct Output {
    /// What the application has sent in this turn, after any that wait from earlier ones.
    pub(super) staged: Burst,
    tx: TxQueue,
    /// How many at the front of `staged` came from a patient input, and wait for room.
    waiting: usize,
    /// Since when it has taken none of those.
    stuck_since: Option<Duration>,
    /// False for a ring that this worker empties, which would then wait for itself.
    may_wait: bool,
    traffic: Traffic,
    clock: Clock,
    pub(super) pool: Pool,
    pub(super) mac: MacAddr,
    pub(super) report: StreamReport,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Traffic {
    None,
    /// Packets may be on their way, and have to be pushed on or reaped.
    Earlier,
    InThisRound,
}

impl Output {
    pub(super) fn new(
        port: &Port,
        stream: Stream,
        tx: TxQueue,
        may_wait: bool,
        clock: Clock,
    ) -> Self {
        Self {
            staged: Burst::new(MAX_BURST),
            tx,
            waiting: 0,
            stuck_since: None,
            may_wait,
            traffic: Traffic::None,
            clock,
            pool: port.pool(),
            mac: port.info().mac,
            report: StreamReport { stream, ..StreamReport::default() },
        }
    }

    #[inline]
    pub(super) fn is_holding(&self) -> bool {
        self.waiting > 0
    }

    #[inline]
    pub(super) fn push(&mut self, packet: Mbuf, is_patient: bool, caches: &mut Caches) {
        if let Err(packet) = self.staged.push(packet) {
            self.push_after_sending(packet, is_patient, caches);
        }
    }

    #[cold]
    fn push_after_sending(&mut self, packet: Mbuf, is_patient: bool, caches: &mut Caches) {
        self.send_staged(is_patient, caches);
        if let Err(packet) = self.staged.push(packet) {
            self.forgo(&packet, DropReason::QueueFull);
            caches.free_one(packet);
        }
    }

    /// Sends all of `burst`, after what is staged.
    #[inline(always)]
    pub(super) fn send_burst(&mut self, burst: &mut Burst, is_patient: bool, caches: &mut Caches) {
        if self.staged.is_empty() {
            self.traffic = Traffic::InThisRound;
            let sent = self.tx.send(burst, caches);
            self.report.sent += sent as u64;
            if sent > 0 {
                self.stuck_since = None;
            }
        }
        if !burst.is_empty() {
            self.send_by_staging(burst, is_patient, caches);
        }
    }

    #[cold]
    fn send_by_staging(&mut self, burst: &mut Burst, is_patient: bool, caches: &mut Caches) {
        burst.drain().for_each(|packet| self.push(packet, is_patient, caches));
        self.send_staged(is_patient, caches);
    }

    /// A file waits; live traffic does not. Returns whether any were sent.
    pub(super) fn send_staged(&mut self, is_patient: bool, caches: &mut Caches) -> bool {
        let sent = self.tx.send(&mut self.staged, caches);
        self.traffic = Traffic::InThisRound;
        self.report.sent += sent as u64;
        self.waiting = if is_patient && self.may_wait {
            self.staged.len()
        } else {
            self.waiting.saturating_sub(sent)
        };
        if sent > 0 {
            self.stuck_since = None;
        }
        if !self.staged.is_empty() {
            self.drop_what_cannot_wait(caches);
        }
        sent > 0
    }

    #[cold]
    fn drop_what_cannot_wait(&mut self, caches: &mut Caches) {
        if self.is_holding() {
            let now = self.clock.steady();
            if now.saturating_sub(*self.stuck_since.get_or_insert(now)) >= DEAD_AFTER {
                self.waiting = 0;
            }
        }
        let Self { staged, tx, report, waiting, .. } = self;
        let reason = tx.obstacle();
        staged.filter_from(*waiting, |packet| {
            report.dropped += 1;
            tx.forgo(&packet, reason);
            caches.free_one(packet);
            None
        });
    }

    /// Counts a packet as dropped here.
    pub(super) fn forgo(&mut self, packet: &Mbuf, reason: DropReason) {
        self.report.dropped += 1;
        self.tx.forgo(packet, reason);
    }

    /// Looks after earlier packets, at the end of a round. Returns whether any moved.
    #[inline(always)]
    pub(super) fn end_round(&mut self, caches: &mut Caches) -> bool {
        match self.traffic {
            Traffic::InThisRound => self.traffic = Traffic::Earlier,
            Traffic::Earlier => return self.push_on(caches),
            Traffic::None => {}
        }
        false
    }

    #[inline(never)]
    fn push_on(&mut self, caches: &mut Caches) -> bool {
        let moved = !self.staged.is_empty() && self.send_staged(false, caches);
        let is_busy = self.tx.reap(caches);
        if is_busy {
            self.tx.abandon_if_dead(caches);
        }
        self.traffic = if is_busy || self.is_holding() { Traffic::Earlier } else { Traffic::None };
        moved
    }

    /// Pushes on what is on its way. Returns whether any still is.
    pub(super) fn flush(&mut self, caches: &mut Caches) -> bool {
        if self.traffic != Traffic::None || !self.staged.is_empty() {
            self.push_on(caches);
        }
        self.traffic != Traffic::None
    }

    pub(super) fn report(&mut self, caches: &mut Caches) -> StreamReport {
        StreamReport {
            blocked: self.is_holding() || self.tx.has_backlog(caches),
            ..self.report.clone()
        }
    }

    pub(super) fn give_up(&mut self, caches: &mut Caches) {
        (self.waiting, self.report.dropped) = (0, self.report.dropped + self.staged.len() as u64);
        self.tx.discard(&mut self.staged, caches, DropReason::Stopped);
    }
}
