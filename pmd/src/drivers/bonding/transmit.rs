//! One of a bond's transmit queues, which shares packets among its members'.
//!
//! A queue may refuse only the end of a burst, so each member's share is staged until that member takes it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use pollmode_mbuf::Dealer;

use super::counts::Deferred;
use super::hash::{Buckets, hash};
use super::member_tx::{MemberTx, Unfinished};
use super::options::{Mode, Options, Policy};
use super::roles::{Members, SharedRoles, each, set_of};
use super::unsent::Unsent;
use crate::driver::{Handover, Ledger, Predecessor, Transmit};
use crate::limits::MAX_MEMBERS;
use crate::{Burst, Caches, Flags, Mbuf, Pool};

const RETRY_PERIOD: Duration = Duration::from_millis(50);

pub(super) struct BondTx {
    outputs: Vec<MemberTx>,
    options: Options,
    roles: Arc<SharedRoles>,
    /// The members that get new packets, and the table for them.
    sending: Members,
    buckets: Buckets,
    /// Those for which packets wait.
    waiting: Members,
    /// Those that should send but take nothing, and when they are tried again. The others stand in, so that one
    /// cannot stop the bond.
    stalled: Members,
    retry_at: Instant,
    /// Those that may have packets to reap.
    in_flight: Members,
    /// The member that round-robin used last.
    turn: usize,
    /// For copies.
    pool: Pool,
    deferred: Deferred,
    /// What the last bond left. It goes before any new packet.
    unsent: Unsent,
    has_unsent: bool,
}

impl BondTx {
    pub(super) fn new(
        queue: usize,
        outputs: Vec<MemberTx>,
        options: &Options,
        roles: &Arc<SharedRoles>,
        pool: &Pool,
    ) -> Self {
        Self {
            buckets: Buckets::new(outputs.len(), 0),
            turn: outputs.len().saturating_sub(1),
            outputs,
            options: *options,
            roles: Arc::clone(roles),
            sending: 0,
            waiting: 0,
            stalled: 0,
            retry_at: Instant::now(),
            in_flight: 0,
            pool: pool.clone(),
            deferred: Deferred::default(),
            unsent: Unsent { queue, bursts: Vec::new() },
            has_unsent: false,
        }
    }

    pub(super) fn take_over(&mut self, mut unsent: Unsent) {
        unsent.keep_sendable(self.offloads(), &self.deferred.ledger());
        self.unsent.bursts.append(&mut unsent.bursts);
        self.has_unsent = true;
    }

    /// Gives each member what the last bond left for it alone, if that was on a queue that `is_ours`.
    pub(super) fn resume_members(&mut self, port: &Handover, is_ours: impl Fn(usize) -> bool) {
        for (member, output) in self.outputs.iter_mut().enumerate() {
            for old in port.take(|old: &Unfinished| is_ours(old.queue) && old.is_for(output)) {
                output.resume(old, self.options.mode == Mode::Broadcast);
            }
            self.waiting |= Members::from(output.has_waiting()) << member;
        }
    }

    /// Returns whether all have been taken.
    #[cold]
    fn send_unsent(&mut self, caches: &mut Caches, ledger: &Ledger) -> bool {
        let mut bursts = std::mem::take(&mut self.unsent.bursts);
        // Otherwise `transmit` would call this again.
        self.has_unsent = false;
        self.has_unsent = !bursts.iter_mut().filter(|burst| !burst.is_empty()).all(|burst| {
            self.transmit(burst, caches, ledger);
            burst.is_empty()
        });
        self.unsent.bursts = bursts;
        !self.has_unsent
    }

    pub(super) fn insert(&mut self, member: usize, queue: Box<dyn Transmit>) {
        self.outputs[member].queue = queue;
    }

    /// Closes and drops the queue of a member that restarts.
    pub(super) fn remove(&mut self, member: usize) {
        self.outputs[member].unplug(true, &self.deferred.ledger());
    }

    /// Has the port told of what the control thread counted in `lost`.
    pub(super) fn count_later(&mut self, lost: &Ledger) {
        self.deferred.ledger().add(&lost.counts());
    }

    /// Sends the bond's own `frames`, each on its member, and pushes on those of the `earlier` members. Returns
    /// the members on which any may still be on its way.
    pub(super) fn send_own(&mut self, frames: &[(usize, Vec<u8>)], earlier: Members) -> Members {
        let (mut caches, ledger, mut busy) = (Caches::default(), self.deferred.ledger(), earlier);
        for (member, frame) in frames {
            // Without a buffer the frame is not sent, as if the link had lost it.
            if let Some(frame) = caches.of(&self.pool).alloc_copy(frame) {
                self.outputs[*member].add_own(frame);
                busy |= 1 << member;
            }
        }
        for member in each(busy) {
            let output = &mut self.outputs[member];
            // Reaping first makes room in a queue that nobody else uses now.
            output.reap(&mut caches, &ledger);
            if !output.push_own(&mut caches, &ledger) {
                self.waiting |= 1 << member;
            } else if !output.reap(&mut caches, &ledger) {
                busy &= !(1 << member);
            }
        }
        busy
    }

    /// Offers `frame` to those of the `standbys` that have stalled, which no packet would show to work again.
    pub(super) fn probe(&mut self, standbys: Members, frame: &[u8]) {
        let stalled = standbys & set_of(self.outputs.iter().map(MemberTx::is_stalled));
        let unprobed = each(stalled).filter(|&member| !self.outputs[member].has_waiting());
        let frames: Vec<_> = unprobed.map(|member| (member, frame.to_vec())).collect();
        self.send_own(&frames, stalled);
    }

    #[inline]
    pub(super) fn transmit(&mut self, burst: &mut Burst, caches: &mut Caches, ledger: &Ledger) {
        self.deferred.report(ledger);
        if self.has_unsent && !self.send_unsent(caches, ledger) {
            return;
        }
        if self.stalled != 0 && Instant::now() >= self.retry_at {
            self.stalled = 0;
        }
        let mut used = 0;
        loop {
            let (sending, offered) = (self.follow_roles(), burst.len());
            if self.waiting != 0 {
                used |= self.flush(caches, ledger);
            }
            if sending.is_power_of_two() {
                used |= sending;
                self.send_on(sending.trailing_zeros() as usize, burst, caches, ledger);
            } else if sending != 0 {
                let staged = if self.options.mode == Mode::Broadcast {
                    self.stage_copies(burst, caches, ledger)
                } else {
                    self.stage(burst)
                };
                each(staged).for_each(|member| self.push(member, caches, ledger));
                used |= staged;
            }
            // A member that has just been taken out leaves its packets to the others.
            let is_stuck = burst.len() == offered || sending.is_power_of_two();
            if burst.is_empty() || (is_stuck && self.follow_roles() == sending) {
                break;
            }
        }
        // The caller reaps only when it has nothing to send, which a busy member could put off for ever.
        if self.in_flight & !used != 0 {
            self.reap_members(self.in_flight & !used, caches, ledger);
        }
        self.in_flight |= used;
    }

    /// The members that get new packets now.
    #[inline(always)]
    fn follow_roles(&mut self) -> Members {
        let distributing = self.roles.get().distributing;
        let working = distributing & !self.stalled;
        let sending = if working == 0 { distributing } else { working };
        if sending != self.sending {
            std::hint::cold_path();
            (self.sending, self.buckets) = (sending, Buckets::new(self.outputs.len(), sending));
        }
        sending
    }

    #[inline(always)]
    fn send_on(&mut self, member: usize, burst: &mut Burst, caches: &mut Caches, ledger: &Ledger) {
        if self.waiting & 1 << member == 0 {
            let offered = burst.len();
            self.outputs[member].send(burst, caches, ledger);
            if !burst.is_empty() {
                if burst.len() == offered && self.outputs[member].note_refusal() {
                    self.stall(member);
                }
                self.check_link(member);
            }
            if self.stalled != 0 && self.options.mode == Mode::Broadcast {
                self.miss_copies(offered - burst.len());
            }
        }
    }

    /// Moves up to 32 packets to their members, and stops at one that finds no room. Returns the members.
    #[inline(always)]
    fn stage(&mut self, burst: &mut Burst) -> Members {
        let (outputs, buckets) = (&mut self.outputs[..], &self.buckets);
        macro_rules! stage_by_hash {
            ($policy:expr) => {
                stage_by(outputs, burst, |packet| buckets.member(hash($policy, packet.data())))
            };
        }
        match (self.options.mode, self.options.policy) {
            (Mode::RoundRobin, _) => {
                let (sending, turn) = (self.sending, &mut self.turn);
                stage_by(outputs, burst, |_| {
                    let later = sending & (!1 << *turn);
                    *turn = (if later == 0 { sending } else { later }).trailing_zeros() as usize;
                    *turn
                })
            }
            (_, Policy::L2) => stage_by_hash!(Policy::L2),
            (_, Policy::L23) => stage_by_hash!(Policy::L23),
            (_, Policy::L34) => stage_by_hash!(Policy::L34),
        }
    }

    /// Gives the first member as many packets as all have room for, and the others copies.
    fn stage_copies(&mut self, burst: &mut Burst, caches: &mut Caches, ledger: &Ledger) -> Members {
        let (sending, outputs) = (self.sending, &mut self.outputs);
        let (first, others) = (sending.trailing_zeros() as usize, sending & (sending - 1));
        let rooms = each(sending).map(|member| outputs[member].staged.room());
        let mut count = rooms.fold(burst.len(), usize::min);
        let mut before = [0; Members::BITS as usize];
        let cache = caches.of(&self.pool);
        for member in each(others) {
            let staged = &mut outputs[member].staged;
            before[member] = staged.len();
            let copied = cache.clone_burst(&burst[..count], staged);
            if copied < count {
                count = copied;
                ledger.alloc_failed();
            }
        }
        let bytes = if count == burst.len() {
            burst.tally().bytes
        } else {
            burst[..count].iter().map(Mbuf::len).sum()
        };
        for member in each(others) {
            let (output, end) = (&mut outputs[member], before[member] + count);
            if output.staged.len() > end {
                output.staged.filter_from(end, |_| None);
            }
            output.note_copies(count, bytes);
        }
        outputs[first].staged.take_from(burst, count);
        outputs[first].note_staged(count.cast_signed());
        self.miss_copies(count);
        if count > 0 { sending } else { 0 }
    }

    fn miss_copies(&self, count: usize) {
        each(self.stalled & !self.sending).for_each(|member| self.outputs[member].miss(count));
    }

    /// Offers a member all that waits for it.
    #[inline(always)]
    fn push(&mut self, member: usize, caches: &mut Caches, ledger: &Ledger) {
        let (output, bit) = (&mut self.outputs[member], 1 << member);
        let has_taken = output.push(caches, ledger);
        if output.has_waiting() {
            std::hint::cold_path();
            self.waiting |= bit;
            if !has_taken && output.note_refusal() {
                self.stall(member);
            }
            self.check_link(member);
        } else {
            self.waiting &= !bit;
        }
    }

    /// A device knows of a lost link before the control thread does.
    #[cold]
    fn check_link(&mut self, member: usize) {
        match (self.outputs[member].queue.is_link_down(), self.options.down_delay.is_zero()) {
            (true, true) => self.roles.take_out(member),
            (true, false) => self.stall(member),
            (false, _) => {}
        }
    }

    #[cold]
    fn stall(&mut self, member: usize) {
        (self.stalled, self.retry_at) = (self.stalled | 1 << member, Instant::now() + RETRY_PERIOD);
    }

    /// Pushes on all that waits, and gives the packets of dead and stalled members to the others. Returns those that it used.
    #[inline(never)]
    fn flush(&mut self, caches: &mut Caches, ledger: &Ledger) -> Members {
        let sending = self.follow_roles();
        for dead in each(self.waiting & !sending).filter(|_| sending != 0) {
            let output = &mut self.outputs[dead];
            if self.options.mode == Mode::Broadcast {
                output.give_up_broadcast(caches, ledger);
            } else if !output.staged.is_empty() {
                let mut orphans = Burst::new(output.staged.len());
                orphans.take_from(&mut output.staged, usize::MAX);
                let count = orphans.len();
                for _ in 0..count.div_ceil(Dealer::MOST) {
                    self.waiting |= self.stage(&mut orphans);
                }
                self.outputs[dead].note_staged(orphans.len().cast_signed() - count.cast_signed());
                self.outputs[dead].staged.take_from(&mut orphans, usize::MAX);
            }
        }
        let used = self.waiting;
        for member in each(used) {
            let output = &mut self.outputs[member];
            if sending & 1 << member != 0 {
                self.push(member, caches, ledger);
            } else if output.push_own(caches, ledger) && !output.has_waiting() {
                self.waiting &= !(1 << member);
            }
        }
        used
    }

    #[inline(never)]
    fn reap_members(&mut self, members: Members, caches: &mut Caches, ledger: &Ledger) {
        for member in each(members) {
            let is_busy = self.outputs[member].reap(caches, ledger);
            self.in_flight = self.in_flight & !(1 << member) | Members::from(is_busy) << member;
        }
    }

    pub(super) fn reap(&mut self, caches: &mut Caches, ledger: &Ledger) -> bool {
        self.deferred.report(ledger);
        if self.waiting != 0 {
            self.flush(caches, ledger);
        }
        if self.has_unsent {
            self.send_unsent(caches, ledger);
        }
        self.reap_members(((1_u32 << self.outputs.len()) - 1) as Members, caches, ledger);
        self.in_flight != 0 || self.holds_packets()
    }

    fn holds_packets(&self) -> bool {
        self.has_unsent || self.outputs.iter().any(|output| !output.staged.is_empty())
    }

    pub(super) fn awaits_peer(&mut self) -> bool {
        self.outputs.iter_mut().any(|output| output.queue.awaits_peer())
    }

    pub(super) fn outlasts_sender(&self) -> bool {
        !self.holds_packets() && self.outputs.iter().all(|output| output.queue.outlasts_sender())
    }

    pub(super) fn spooled(&mut self) -> u64 {
        self.outputs.iter_mut().map(|output| output.queue.spooled()).sum()
    }

    pub(super) fn drain(&mut self, ledger: &Ledger) {
        self.outputs.iter_mut().for_each(|output| output.drain(ledger));
    }

    pub(super) fn is_link_down(&mut self) -> bool {
        each(self.follow_roles()).all(|member| self.outputs[member].queue.is_link_down())
    }

    /// The requests that every member honours.
    pub(super) fn offloads(&self) -> Flags {
        let each = self.outputs.iter().map(|output| output.queue.offloads());
        each.reduce(Flags::intersection).unwrap_or_default()
    }

    pub(super) fn can_segment(&self, packet: &Mbuf) -> bool {
        self.outputs.iter().all(|MemberTx { queue, .. }| {
            queue.offloads().contains(Flags::SEGMENT) || queue.can_segment(packet)
        })
    }

    pub(super) fn close(&mut self, port: &Handover, ledger: &Ledger) {
        self.deferred.report(ledger);
        self.outputs.iter_mut().for_each(|output| output.unplug(port.is_restarting(), ledger));
        if port.is_restarting() {
            let queue = self.unsent.queue;
            if self.holds_packets() {
                let mut bursts = self.unstage(ledger);
                bursts.append(&mut self.unsent.bursts);
                port.leave(Unsent { queue, bursts });
            }
            let unfinished = self.outputs.iter_mut().filter_map(|output| output.suspend(queue));
            unfinished.for_each(|unfinished| port.leave(unfinished));
        }
        self.has_unsent = false;
        self.unsent.abandon(ledger);
        self.outputs.iter_mut().for_each(|output| output.abandon(ledger));
    }

    /// Takes back the packets that no member has sent. A broadcast's member that lags keeps the rest, as copies.
    fn unstage(&mut self, ledger: &Ledger) -> Vec<Burst> {
        let outputs = &mut self.outputs;
        if self.options.mode != Mode::Broadcast {
            return outputs.iter_mut().map(|output| output.unstage(usize::MAX, 0)).collect();
        }
        // All are given the same packets, so the one that is furthest ahead has just those.
        let given = if self.sending == 0 { self.waiting } else { self.sending };
        let ahead = each(given).map(|member| outputs[member].staged.len()).min().unwrap_or(0);
        let unsent = ahead.min(outputs.iter().map(|it| it.staged.len() - it.copies()).sum());
        let take = |output: &mut MemberTx| {
            let last = output.unstage(unsent, output.copies());
            output.count_staged_as_sent(ledger);
            last
        };
        outputs.iter_mut().map(take).collect()
    }
}

#[inline(always)]
fn stage_by(
    outputs: &mut [MemberTx],
    burst: &mut Burst,
    mut member_of: impl FnMut(&Mbuf) -> usize,
) -> Members {
    let (mut sets, mut used) = ([0_u32; MAX_MEMBERS], 0);
    for (nth, packet) in (0..Dealer::MOST).zip(burst.iter()) {
        let member = member_of(packet) % MAX_MEMBERS;
        sets[member] |= 1 << nth;
        used |= 1 << member;
    }
    let mut count = Dealer::MOST;
    for member in each(used).filter(|&member| outputs[member].staged.room() < Dealer::MOST) {
        let beyond = (0..outputs[member].staged.room())
            .fold(sets[member], |set, _| set & set.wrapping_sub(1));
        count = count.min(beyond.trailing_zeros() as usize);
    }
    let mut dealer = burst.deal(count);
    for member in each(used) {
        let given = dealer.give(sets[member], &mut outputs[member].staged);
        outputs[member].note_staged(given.cast_signed());
    }
    used
}
