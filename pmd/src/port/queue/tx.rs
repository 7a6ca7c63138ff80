//! The handle to a transmit queue.

use std::sync::Arc;

use pollmode_mbuf::sync::{Biased, Owner};
use pollmode_mbuf::{Counter, Ledger};
use pollmode_rxq::{Progress, Redirect};
use pollmode_txq::{Buffering, Sink, share};

use super::{FileOutput, RuleTarget};
use crate::limits::MAX_DEPTH;
use crate::{Burst, Caches, Counts, DropReason, Mbuf};

/// The port's side of a transmit queue. It is empty while the port is stopped.
pub(crate) struct TxSlot {
    sink: Arc<Biased<Option<Sink>>>,
    /// Where the sink is, out of the handle's reach, while this queue alone is stopped.
    parked: Option<Sink>,
    is_stopped: bool,
    /// What became of the packets that the queue took.
    pub(crate) taken: Arc<Ledger>,
    /// The packets that the handle's owner gave up on, then flow rules, and then each of those who share the handle.
    /// Apart, because each has another writer.
    pub(crate) refused: Vec<Arc<Ledger>>,
    pub(crate) file_output: Arc<FileOutput>,
    /// Where the sink is while flow rules send on it too.
    target: Option<Arc<RuleTarget>>,
}

impl TxSlot {
    pub(crate) fn new() -> Self {
        Self {
            sink: Biased::new(None),
            parked: None,
            is_stopped: false,
            taken: Arc::default(),
            refused: vec![Arc::default(), Arc::default()],
            target: None,
            file_output: Arc::default(),
        }
    }

    pub(crate) fn handle(&self) -> Option<TxQueue> {
        let lost = Lost::Since(self.taken.total_dropped());
        Some(self.handle_to(self.sink.own()?, &self.refused[0], lost))
    }

    /// Shares the handle among `count` senders, each with a ring that is `depth` packets deep.
    pub(crate) fn shares(&mut self, count: usize, depth: usize) -> Option<Vec<TxQueue>> {
        let queue = self.sink.own()?;
        self.refused.resize_with(self.refused.len().max(2 + count), Arc::default);
        let ledgers = &self.refused[2..2 + count];
        let handle = |((sink, lost), refused)| {
            Some(self.handle_to(Biased::new(Some(sink)).own()?, refused, Lost::Share(lost)))
        };
        let shares = share(queue, Arc::clone(&self.taken), ledgers, depth);
        shares.into_iter().zip(ledgers).map(handle).collect()
    }

    fn handle_to(&self, sink: Owner<Option<Sink>>, refused: &Arc<Ledger>, lost: Lost) -> TxQueue {
        TxQueue {
            sink,
            buffering: Buffering::On,
            refused: Arc::clone(refused),
            taken: Arc::clone(&self.taken),
            lost,
            last_send: (0, 0),
            file_output: Arc::clone(&self.file_output),
        }
    }

    pub(crate) fn replace(&mut self, sink: Option<Sink>) -> Option<Sink> {
        if self.is_stopped {
            return std::mem::replace(&mut self.parked, sink);
        }
        self.exchange(sink)
    }

    fn exchange(&self, sink: Option<Sink>) -> Option<Sink> {
        match &self.target {
            Some(target) => std::mem::replace(&mut *target.sink.take(), sink),
            None => self.sink.visit(|old| std::mem::replace(old, sink)),
        }
    }

    /// Lets flow rules send on the queue, for as long as the result is kept.
    pub(crate) fn target(&mut self) -> Arc<dyn Redirect> {
        let target = self.target.get_or_insert_with(|| {
            let target = RuleTarget::new(&self.taken, &self.refused[1], &self.file_output);
            self.sink.visit(|sink| *target.sink.take() = sink.replace(Sink::locked(&target.sink)));
            Arc::new(target)
        });
        Arc::clone(target) as _
    }

    /// Gives the handle the queue to itself again, if no rule is left and their packets have gone.
    pub(crate) fn release_target(&mut self) {
        let is_unused = |target: &mut Arc<RuleTarget>| {
            Arc::strong_count(target) == 1 && target.flush(&mut Caches::default()) == Progress::Done
        };
        if let Some(target) = self.target.take_if(is_unused) {
            self.sink.visit(|sink| *sink = target.sink.take().take());
        }
    }

    /// Drops the packets of rules that still wait for room.
    pub(crate) fn clear_target(&self) {
        self.target.iter().for_each(|target| target.clear());
    }

    pub(crate) fn is_stopped(&self) -> bool {
        self.is_stopped
    }

    pub(crate) fn set_stopped(&mut self, stopped: bool) {
        if std::mem::replace(&mut self.is_stopped, stopped) != stopped {
            let parked = self.parked.take();
            self.parked = self.exchange(parked);
        }
    }

    pub(crate) fn counts(&self) -> Counts {
        let ledgers = self.refused.iter().chain([&self.taken]);
        ledgers.map(|ledger| ledger.counts()).chain([self.file_output.orphans()]).sum()
    }
}

/// The right to send on one transmit queue. It can move to another thread, but not be shared.
///
/// It stays valid while its port is stopped, reconfigured and started; a stopped queue takes nothing.
pub struct TxQueue {
    sink: Owner<Option<Sink>>,
    pub(crate) buffering: Buffering,
    refused: Arc<Ledger>,
    taken: Arc<Ledger>,
    lost: Lost,
    /// What the sender had sent, and what the whole queue had passed or spooled, when the former was last seen
    /// to change.
    last_send: (u64, u64),
    pub(crate) file_output: Arc<FileOutput>,
}

/// Where to read how many of the packets that a handle took were dropped later.
enum Lost {
    /// In the queue's ledger, which had so many drops when the handle was made.
    Since(u64),
    Share(Arc<Counter>),
}

impl TxQueue {
    /// Takes packets from the front of `burst`, and returns how many. This never waits for room.
    ///
    /// Those that are left did not fit: send them again, or [discard](Self::discard) them. A packet
    /// that can never be sent is taken, and counted as dropped.
    #[inline(always)]
    pub fn send(&mut self, burst: &mut Burst, caches: &mut Caches) -> usize {
        let offered = burst.len();
        let has_entered = self.sink.enter(
            #[inline(always)]
            |sink| {
                if let Some(sink) = sink {
                    sink.send_with(burst, caches, self.buffering);
                }
            },
        );
        if has_entered.is_none() {
            self.send_after_port(burst, caches);
        }
        offered - burst.len()
    }

    /// The port has the queue only to swap its sink. A refusal in that moment would lose live packets.
    #[cold]
    #[inline(never)]
    fn send_after_port(&mut self, burst: &mut Burst, caches: &mut Caches) {
        let how = self.buffering;
        while self
            .sink
            .enter(|sink| sink.iter_mut().for_each(|it| it.send_with(burst, caches, how)))
            .is_none()
        {
            std::thread::yield_now();
        }
    }

    /// Pushes on what was sent earlier, and frees what is done. Call it when there is nothing to
    /// send. Returns whether packets may still be on their way.
    #[inline]
    pub fn reap(&mut self, caches: &mut Caches) -> bool {
        self.sink.enter(|sink| sink.as_mut().is_some_and(|sink| sink.reap(caches))).unwrap_or(true)
    }

    /// Drops what waits in software for a device that has taken nothing for a second.
    pub(crate) fn drop_buffered_if_dead(&mut self, caches: &mut Caches) {
        self.sink.enter(|sink| sink.iter_mut().for_each(|sink| sink.drop_buffered_if_dead(caches)));
    }

    /// See [`Sink::outlasts_sender`].
    pub(crate) fn outlasts_sender(&mut self) -> bool {
        self.sink.enter(|sink| sink.as_ref().is_some_and(Sink::outlasts_sender)) == Some(true)
    }

    /// See [`Sink::drain`].
    pub(crate) fn drain(&mut self) {
        self.sink.enter(|sink| sink.iter_mut().for_each(Sink::drain));
    }

    /// Drops what waits in software, and counts it as stopped.
    pub(crate) fn drop_buffered(&mut self, caches: &mut Caches) {
        self.sink.enter(|sink| sink.iter_mut().for_each(|sink| sink.drop_buffered(caches)));
    }

    /// Whether any of the packets that were `sent` so far may still be on their way. This may wait for
    /// another sender's burst.
    pub(crate) fn has_backlog(&mut self, sent: u64, caches: &mut Caches) -> bool {
        let is_busy =
            self.sink.enter(|sink| sink.as_mut().is_some_and(|sink| sink.has_backlog(caches)));
        // In this order, so that a packet that another sender counts meanwhile is not missed.
        let spooled = Sink::spooled_in(&mut self.sink);
        let passed = self.taken.counts().packets;
        if self.last_send.0 != sent {
            self.last_send = (sent, passed + spooled);
        }
        // Other traffic may keep the queue busy for ever, but no ring holds more than this.
        is_busy.unwrap_or(true) && sent > 0 && passed <= self.last_send.1 + u64::from(MAX_DEPTH)
    }

    /// Why it takes no packet now: it is full or stopped, or its link is down. Pass that to [`discard`](Self::discard).
    pub fn refusal_reason(&mut self) -> DropReason {
        Sink::refusal_reason_of(&mut self.sink)
    }

    /// How many of the packets that this handle took were dropped later.
    pub(crate) fn dropped_later(&self) -> u64 {
        match &self.lost {
            Lost::Since(before) => self.taken.total_dropped() - before,
            Lost::Share(lost) => lost.get(),
        }
    }

    /// At most how many of those were lost, as opposed to dropped by a rule.
    pub(crate) fn lost_later(&self) -> u64 {
        let lost = |counts: Counts| counts.total_dropped() - counts.dropped(DropReason::Rule);
        self.dropped_later().min(lost(self.taken.counts()) + lost(self.refused.counts()))
    }

    /// Frees the packets in `burst`, and counts them as dropped on this queue.
    #[inline]
    pub fn discard(&mut self, burst: &mut Burst, caches: &mut Caches, reason: DropReason) {
        self.refused.dropped_packets(reason, burst);
        caches.free(burst);
    }

    /// Counts `packet` as dropped on this queue, although it lives on elsewhere.
    pub(crate) fn count_drop(&mut self, packet: &Mbuf, reason: DropReason) {
        self.refused.dropped_packet(reason, packet);
    }
}
