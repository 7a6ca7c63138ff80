//! One of a bond's receive queues, which takes from its members' in turn.

use std::collections::VecDeque;
use std::sync::Arc;

use pollmode_rxq::Waker;

use super::counts::{Deferred, QueueCounts};
use super::lacp::Inbox;
use super::roles::SharedRoles;
use crate::driver::{Handover, Ledger, Receive};
use crate::{Burst, Caches, DropReason, Mbuf, Sleeper};

/// The frames that are read at once from a member that does not collect.
pub(super) const DISCARD_BURST: usize = 32;
/// While frames keep coming, one poll in this many looks at those members.
const DISCARD_PERIOD: u8 = 64;
/// The most bursts that the control thread reads in one pass.
const DRAIN_BURSTS: usize = 256;

/// A member's receive queue.
pub(super) struct MemberRx {
    pub(super) member: usize,
    pub(super) queue: Box<dyn Receive>,
    pub(super) counts: Arc<QueueCounts>,
    /// Where its LACPDUs go, in 802.3ad mode.
    pub(super) inbox: Option<Inbox>,
    pub(super) handover: Handover,
}

impl MemberRx {
    /// Returns how many frames it read, LACPDUs too. Unless it `collects`, the caller drops what is in `burst`.
    #[inline(always)]
    fn receive(
        &mut self,
        burst: &mut Burst,
        collects: bool,
        caches: &mut Caches,
        ledger: &Ledger,
    ) -> usize {
        let (packets, bytes, dropped) = (burst.len(), burst.tally().bytes, ledger.total_dropped());
        self.queue.receive(burst, caches, ledger);
        let (count, bytes) = (burst.len() - packets, burst.tally().bytes - bytes);
        if let Some(inbox) = &self.inbox {
            inbox.take_from(burst, packets, caches);
        }
        let unwanted = if collects { (0, 0) } else { (burst.len(), burst.tally().bytes) };
        self.counts.packets.add((count - unwanted.0) as u64);
        self.counts.bytes.add((bytes - unwanted.1) as u64);
        self.counts.dropped.add(ledger.total_dropped() - dropped + unwanted.0 as u64);
        count
    }
}

pub(super) struct BondRx {
    inputs: Vec<MemberRx>,
    roles: Arc<SharedRoles>,
    /// The input that comes first in the next poll, so that none can starve another.
    first: usize,
    polls_until_discard: u8,
    discarded: Burst,
    /// By this the control thread sees whether the queue is polled.
    pub(super) polls: Arc<pollmode_mbuf::Counter>,
    /// What the control thread read while it looked for LACPDUs, and the most that may wait there.
    held: VecDeque<Mbuf>,
    depth: usize,
    /// For a sleeper, when frames are held or a member's queues are replaced.
    waker: Waker,
    deferred: Deferred,
}

/// What came of [draining](BondRx::drain) a queue.
#[derive(Default)]
pub(super) struct Drained {
    /// The frames that found no room.
    pub(super) missed: u64,
    /// Whether frames are still unread.
    pub(super) has_more: bool,
}

impl BondRx {
    pub(super) fn new(roles: &Arc<SharedRoles>, depth: usize, waker: Waker) -> Self {
        Self {
            inputs: Vec::new(),
            roles: Arc::clone(roles),
            first: 0,
            polls_until_discard: 0,
            discarded: Burst::new(DISCARD_BURST),
            polls: Arc::default(),
            held: VecDeque::with_capacity(depth),
            depth,
            waker,
            deferred: Deferred::default(),
        }
    }

    pub(super) fn insert(&mut self, input: MemberRx) {
        self.inputs.push(input);
        self.waker.wake();
    }

    /// Closes and drops the queues of `member`.
    pub(super) fn remove(&mut self, member: usize) {
        let ledger = self.deferred.ledger();
        for mut input in self.inputs.extract_if(.., |input| input.member == member) {
            input.queue.close(&ledger);
        }
        self.first = 0;
        self.waker.wake();
    }

    /// Has the port told of what the control thread counted in `lost`.
    pub(super) fn count_later(&mut self, lost: &Ledger) {
        self.deferred.ledger().add(&lost.counts());
    }

    #[inline]
    pub(super) fn receive(&mut self, burst: &mut Burst, caches: &mut Caches, ledger: &Ledger) {
        self.polls.add(1);
        self.deferred.report(ledger);
        if self.held.is_empty() {
            self.poll(burst, caches, ledger);
        } else {
            for packet in self.held.drain(..burst.room().min(self.held.len())) {
                let pushed = burst.push(packet);
                debug_assert!(pushed.is_ok(), "there was room");
            }
        }
    }

    /// Returns whether any member had frames.
    #[inline(always)]
    fn poll(&mut self, burst: &mut Burst, caches: &mut Caches, ledger: &Ledger) -> bool {
        let (collecting, mut count, mut has_others) = (self.roles.get().collecting, 0, false);
        let (later, sooner) = self.inputs.split_at_mut(self.first);
        self.first = if sooner.len() > 1 { self.first + 1 } else { 0 };
        for input in sooner.iter_mut().chain(later) {
            if collecting & 1 << input.member == 0 {
                has_others = true;
            } else if burst.room() > 0 {
                count += input.receive(burst, true, caches, ledger);
            }
        }
        if has_others {
            self.polls_until_discard = self.polls_until_discard.saturating_sub(1);
            if count == 0 || self.polls_until_discard == 0 {
                count += self.discard(collecting, caches, ledger);
            }
        }
        count > 0
    }

    /// A switch floods to a backup too, so its frames would be duplicates, or the bond's own.
    #[inline(never)]
    fn discard(&mut self, collecting: u16, caches: &mut Caches, ledger: &Ledger) -> usize {
        let mut count = 0;
        for input in self.inputs.iter_mut().filter(|input| collecting & 1 << input.member == 0) {
            count += input.receive(&mut self.discarded, false, caches, ledger);
            ledger.dropped_packets(DropReason::Filtered, &self.discarded);
            caches.free(&mut self.discarded);
        }
        self.polls_until_discard = DISCARD_PERIOD;
        count
    }

    /// Reads the members in place of an owner that does not poll, so that LACPDUs get through.
    pub(super) fn drain(&mut self) -> Drained {
        let (mut burst, mut caches) = (Burst::new(DISCARD_BURST), Caches::default());
        let (ledger, mut drained) = (self.deferred.ledger(), Drained { missed: 0, has_more: true });
        let may_drop = self.depth == 0 || !self.is_patient();
        for _ in 0..DRAIN_BURSTS {
            let room = self.depth - self.held.len();
            if room == 0 && !may_drop {
                break;
            }
            burst.set_limit(if may_drop { DISCARD_BURST } else { DISCARD_BURST.min(room) });
            drained.has_more = self.poll(&mut burst, &mut caches, &ledger);
            self.held.extend(burst.drain().take(room));
            drained.missed += burst.len() as u64;
            caches.free(&mut burst);
            if !drained.has_more {
                break;
            }
        }
        if !self.held.is_empty() {
            self.waker.wake();
        }
        drained
    }

    pub(super) fn arm(&mut self, sleeper: &mut Sleeper) {
        self.waker.arm(sleeper);
        self.inputs.iter_mut().for_each(|input| input.queue.arm(sleeper));
        if !self.held.is_empty() {
            sleeper.stay_awake();
        }
    }

    pub(super) fn is_patient(&self) -> bool {
        self.inputs.iter().any(|input| input.queue.is_patient())
    }

    pub(super) fn has_backlog(&self) -> bool {
        !self.held.is_empty() || self.inputs.iter().any(|input| input.queue.has_backlog())
    }

    pub(super) fn close(&mut self, port: &Handover, ledger: &Ledger) {
        self.deferred.report(ledger);
        ledger.dropped(DropReason::Stopped, self.held.drain(..).count());
        // A member would count its unread LACPDUs as the port's packets.
        if self.depth > 0 && !port.is_restarting() {
            let (mut burst, mut caches) = (Burst::new(DISCARD_BURST), Caches::default());
            for _ in 0..DRAIN_BURSTS {
                if !self.poll(&mut burst, &mut caches, ledger) {
                    break;
                }
                ledger.dropped_packets(DropReason::Stopped, &burst);
                caches.free(&mut burst);
            }
        }
        for mut input in self.inputs.drain(..) {
            if port.is_restarting() {
                input.handover.begin();
            }
            input.queue.close(ledger);
        }
        self.first = 0;
    }
}
