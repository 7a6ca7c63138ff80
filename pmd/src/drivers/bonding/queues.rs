//! A started bond's queues. The port has a handle to each, and the control thread can step in between bursts: to
//! send an LACPDU, to read a queue that nobody polls, or to restart one member without the others.

use std::cell::RefCell;
use std::sync::{Arc, MutexGuard};
use std::time::{Duration, Instant};

use pollmode_mbuf::Counter;
use pollmode_mbuf::sync::{Biased, Owner};
use pollmode_rxq::Waker;
use pollmode_txq::Discard;

use super::member::Member;
use super::member_tx::MemberTx;
use super::options::{Mode, Options};
use super::receive::{BondRx, MemberRx};
use super::roles::{Members, SharedRoles};
use super::transmit::BondTx;
use super::unsent::Unsent;
use crate::base::error::OrCannot;
use crate::driver::{Handover, Ledger, Predecessor, Queues, Receive, Setup, Transmit};
use crate::{Burst, Caches, Counts, Flags, Mbuf, Result, Sleeper};

/// The control thread reads a queue for LACPDUs once nobody has polled it for this long.
const UNPOLLED_AFTER: Duration = Duration::from_millis(250);

pub(super) struct BondQueues {
    rx: Vec<Polled>,
    tx: Vec<Arc<Biased<BondTx>>>,
    /// How many of each the port has. LACP has one for itself in a direction that the port does not use.
    of_port: (usize, usize),
    /// The members' transmit queues beyond the bond's.
    unused: Vec<(usize, Box<dyn Transmit>)>,
    /// What the port was told that the queues honour.
    offloads: Flags,
    /// The members on which the bond's own frames may still be on their way.
    sending_own: Members,
    is_lacp: bool,
    handover: Handover,
}

struct Polled {
    queue: Arc<Biased<BondRx>>,
    polls: Arc<Counter>,
    /// That count when it last changed, and the time. LACP's own queue has none, and is always read.
    seen: (u64, Option<Instant>),
}

impl BondQueues {
    /// Queues that have none of their `members`' yet.
    pub(super) fn new(
        options: &Options,
        roles: &Arc<SharedRoles>,
        members: &mut [MutexGuard<'_, Member>],
        setup: Setup<'_>,
    ) -> Result<Self> {
        let is_lacp = options.mode == Mode::Lacp;
        let of_port = (usize::from(setup.needs.rx_queues), usize::from(setup.needs.tx_queues));
        let depth = if is_lacp && of_port.0 > 0 { setup.port.effective_rx_depth() } else { 0 };
        let rx = |_| {
            let queue = BondRx::new(roles, depth, Waker::new().or_cannot("make a receive queue")?);
            Ok(Polled {
                polls: Arc::clone(&queue.polls),
                queue: Biased::new(queue),
                seen: (0, None),
            })
        };
        let tx = |nth| {
            let output = |member: &mut MutexGuard<'_, Member>| {
                let is_file = member.plan.has_files();
                MemberTx::new(member.sent.of_queue(nth), member.handover.clone(), is_file)
            };
            let outputs = members.iter_mut().map(output).collect();
            Biased::new(BondTx::new(nth, outputs, options, roles, setup.pool))
        };
        Ok(Self {
            rx: (0..of_port.0.max(is_lacp.into())).map(rx).collect::<Result<_>>()?,
            tx: (0..of_port.1.max(is_lacp.into())).map(tx).collect(),
            of_port,
            unused: Vec::new(),
            offloads: Flags::empty(),
            sending_own: 0,
            is_lacp,
            handover: setup.handover.clone(),
        })
    }

    /// The port's handles. They can be had once.
    pub(super) fn handles(&mut self) -> Queues {
        self.offloads = self.tx.first().map(|tx| tx.visit(|tx| tx.offloads())).unwrap_or_default();
        for unsent in self.handover.take(|_: &Unsent| self.of_port.1 > 0) {
            self.tx[unsent.queue % self.of_port.1].visit(|tx| tx.take_over(unsent));
        }
        let count = self.tx.len();
        for (nth, tx) in self.tx.iter().enumerate() {
            tx.visit(|tx| tx.resume_members(&self.handover, |queue| queue % count == nth));
        }
        // Starting the members may have taken long, and nobody could poll meanwhile.
        self.rx[..self.of_port.0].iter_mut().for_each(|rx| rx.seen.1 = Some(Instant::now()));
        let rx = self.rx[..self.of_port.0].iter().filter_map(|Polled { queue, .. }| {
            let (is_patient, handover) = (queue.visit(|rx| rx.is_patient()), self.handover.clone());
            Some(Box::new(RxHandle { queue: queue.own()?.into(), is_patient, handover }) as _)
        });
        let tx = self.tx[..self.of_port.1].iter().filter_map(|queue| {
            let (offloads, handover) = (self.offloads, self.handover.clone());
            Some(Box::new(TxHandle { queue: queue.own()?.into(), offloads, handover }) as _)
        });
        Queues::new(rx.collect(), tx.collect())
    }

    /// Whether a member's `queues` can serve the port as it was started.
    pub(super) fn can_take(&self, queues: &Queues) -> bool {
        (queues.tx.is_empty() || queues.tx.len() >= self.tx.len())
            && queues.tx.iter().all(|queue| queue.offloads().contains(self.offloads))
    }

    pub(super) fn insert(&mut self, position: usize, member: &mut Member, queues: Queues) {
        for (queue, nth) in queues.rx.into_iter().zip((0..self.rx.len()).cycle()) {
            let input = MemberRx {
                member: position,
                queue,
                counts: member.received.of_queue(nth),
                inbox: self.is_lacp.then(|| member.inbox.clone()),
                handover: member.handover.clone(),
            };
            self.rx[nth].queue.visit(|rx| rx.insert(input));
        }
        let mut own = queues.tx.into_iter();
        for tx in &self.tx {
            // As on a port of its own, a device that only receives discards what it is sent.
            let queue = own.next().unwrap_or_else(|| Box::new(Discard));
            tx.visit(|tx| tx.insert(position, queue));
        }
        self.unused.extend(own.map(|queue| (position, queue)));
    }

    /// Closes and drops the queues of a member that is to restart.
    pub(super) fn remove(&mut self, position: usize) {
        self.rx.iter().for_each(|rx| rx.queue.visit(|rx| rx.remove(position)));
        self.tx.iter().for_each(|tx| tx.visit(|tx| tx.remove(position)));
        for (_, mut queue) in self.unused.extract_if(.., |(member, _)| *member == position) {
            queue.close(&Ledger::default());
        }
    }

    /// Ends a member's restart, and counts what its new queues have not taken over.
    pub(super) fn end_handover(&self, member: &Handover) {
        let (lost_rx, lost_tx) = (Ledger::default(), Ledger::default());
        member.end(&lost_rx, &lost_tx);
        self.rx.iter().take(1).for_each(|rx| rx.queue.visit(|rx| rx.count_later(&lost_rx)));
        self.tx.iter().take(1).for_each(|tx| tx.visit(|tx| tx.count_later(&lost_tx)));
    }

    /// Sends each of the bond's own `frames` on its member.
    pub(super) fn send_own(&mut self, frames: &[(usize, Vec<u8>)]) {
        if let Some(tx) = self.tx.first().filter(|_| !frames.is_empty() || self.sending_own != 0) {
            self.sending_own = tx.visit(|tx| tx.send_own(frames, self.sending_own));
        }
    }

    /// Finds out whether these stalled `standbys` take frames again.
    pub(super) fn probe(&self, standbys: Members, frame: &[u8]) {
        self.tx.iter().for_each(|tx| tx.visit(|tx| tx.probe(standbys, frame)));
    }

    /// Reads the queues that nobody polls. Returns how many frames found no room, and whether any are unread.
    pub(super) fn drain_unpolled(&mut self, now: Instant) -> (u64, bool) {
        let (mut missed, mut has_more) = (0, false);
        for Polled { queue, polls, seen } in &mut self.rx {
            if polls.get() != seen.0 {
                *seen = (polls.get(), Some(now));
            } else if seen.1.is_none_or(|polled| now - polled >= UNPOLLED_AFTER) {
                let drained = queue.visit(BondRx::drain);
                (missed, has_more) = (missed + drained.missed, has_more | drained.has_more);
            }
        }
        (missed, has_more)
    }

    /// Closes the members' queues that the port has not, which after a failed start is all of them.
    pub(super) fn close(self) {
        let (ledger, lost) = (Ledger::default(), Ledger::default());
        for (nth, rx) in self.rx.iter().enumerate() {
            let ledger = if nth < self.of_port.0 { &lost } else { &ledger };
            rx.queue.visit(|rx| rx.close(&self.handover, ledger));
        }
        if lost.total_dropped() > 0 {
            self.handover.leave(Lost(lost.counts()));
        }
        self.tx.iter().for_each(|tx| tx.visit(|tx| tx.close(&self.handover, &ledger)));
        self.unused.into_iter().for_each(|(_, mut queue)| queue.close(&ledger));
    }
}

/// The frames that members had received for a bond that then failed to start.
struct Lost(Counts);

impl Predecessor for Lost {
    fn abandon(&mut self, ledger: &Ledger) {
        self.0.drops().for_each(|(reason, count)| ledger.dropped(reason, count as usize));
    }
}

/// Runs `work`, after any visit of the control thread. That is short, and a refusal would lose live packets.
#[inline(always)]
fn enter<T, R>(queue: &mut Owner<T>, mut work: impl FnMut(&mut T) -> R) -> R {
    loop {
        match queue.enter(&mut work) {
            Some(result) => return result,
            None => std::thread::yield_now(),
        }
    }
}

/// The cell is for the methods that take `&self`.
struct RxHandle {
    queue: RefCell<Owner<BondRx>>,
    is_patient: bool,
    handover: Handover,
}

impl Receive for RxHandle {
    fn receive(&mut self, burst: &mut Burst, caches: &mut Caches, ledger: &Ledger) {
        self.queue.get_mut().enter(|rx| rx.receive(burst, caches, ledger));
    }

    fn arm(&mut self, sleeper: &mut Sleeper) {
        if self.queue.get_mut().enter(|rx| rx.arm(sleeper)).is_none() {
            sleeper.back_off();
        }
    }

    fn is_patient(&self) -> bool {
        self.is_patient
    }

    fn has_backlog(&self) -> bool {
        self.is_patient && enter(&mut self.queue.borrow_mut(), |rx| rx.has_backlog())
    }

    fn close(&mut self, ledger: &Ledger) {
        enter(self.queue.get_mut(), |rx| rx.close(&self.handover, ledger));
    }
}

struct TxHandle {
    queue: RefCell<Owner<BondTx>>,
    offloads: Flags,
    handover: Handover,
}

impl Transmit for TxHandle {
    fn transmit(&mut self, burst: &mut Burst, caches: &mut Caches, ledger: &Ledger) {
        enter(self.queue.get_mut(), |tx| tx.transmit(burst, caches, ledger));
    }

    fn reap(&mut self, caches: &mut Caches, ledger: &Ledger) -> bool {
        enter(self.queue.get_mut(), |tx| tx.reap(caches, ledger))
    }

    fn awaits_peer(&mut self) -> bool {
        enter(self.queue.get_mut(), BondTx::awaits_peer)
    }

    fn outlasts_sender(&self) -> bool {
        enter(&mut self.queue.borrow_mut(), |tx| tx.outlasts_sender())
    }

    fn spooled(&mut self) -> u64 {
        enter(self.queue.get_mut(), BondTx::spooled)
    }

    fn drain(&mut self, ledger: &Ledger) {
        enter(self.queue.get_mut(), |tx| tx.drain(ledger));
    }

    fn is_link_down(&mut self) -> bool {
        enter(self.queue.get_mut(), BondTx::is_link_down)
    }

    fn offloads(&self) -> Flags {
        self.offloads
    }

    fn can_segment(&self, packet: &Mbuf) -> bool {
        enter(&mut self.queue.borrow_mut(), |tx| tx.can_segment(packet))
    }

    fn close(&mut self, ledger: &Ledger) {
        enter(self.queue.get_mut(), |tx| tx.close(&self.handover, ledger));
    }
}
