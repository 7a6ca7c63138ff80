//! A member's transmit queue, with the packets that wait for it.
//!
//! The port counts each packet that it was given once. So the frames that the bond adds, which are LACPDUs,
//! announcements and copies, are kept out of its ledger.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Instant;

use pollmode_txq::{DEAD_AFTER, STAGED_BURST};

use super::counts::QueueCounts;
use crate::driver::{Handover, Ledger, Predecessor, Transmit};
use crate::{Burst, Caches, Counts, DropReason, Mbuf};

/// The most packets that wait for one member.
pub(super) const STAGED: usize = STAGED_BURST;
/// The most of the bond's own frames that do.
pub(super) const OWN_FRAMES: usize = 4;

/// Stands in for the queue of a member that is not started.
pub(super) struct Unplugged;

impl Transmit for Unplugged {
    fn transmit(&mut self, _: &mut Burst, _: &mut Caches, _: &Ledger) {}

    fn is_link_down(&mut self) -> bool {
        true
    }
}

pub(super) struct MemberTx {
    pub(super) queue: Box<dyn Transmit>,
    /// The port's packets, or copies of them.
    pub(super) staged: Burst,
    /// They go first, so that a full queue cannot starve LACP.
    own_frames: Burst,
    books: Books,
    handover: Handover,
    /// Since when it has refused all, unless it is a file, which is waited for.
    refusing_since: Option<Instant>,
    is_file: bool,
}

/// Who is owed the count of each packet that the member has yet to record.
struct Books {
    counts: Arc<QueueCounts>,
    /// The port's packets.
    pending: u64,
    /// The frames that the bond added, and their bytes.
    added: u64,
    added_bytes: u64,
    /// Where the member records while any of those is on its way.
    ledger: Box<Ledger>,
}

/// What a bond that restarts leaves for one member's transmit queue.
pub(super) struct Unfinished {
    pub(super) queue: usize,
    /// What the other members of a broadcast have sent.
    copies: Burst,
    /// They cover the copies, and what a device keeps over a restart, as a file's writer does.
    books: Books,
    handover: Handover,
}

impl Unfinished {
    pub(super) fn is_for(&self, output: &MemberTx) -> bool {
        self.handover.is_same(&output.handover)
    }
}

impl Predecessor for Unfinished {
    fn is_transmit(&self) -> bool {
        true
    }

    fn abandon(&mut self, port: &Ledger) {
        self.books.miss_copies(&self.copies);
        self.copies.drain().for_each(drop);
        self.books.record(port, |ledger| self.handover.end_transmit(ledger));
    }
}

impl Books {
    fn new(counts: Arc<QueueCounts>) -> Self {
        Self { counts, pending: 0, added: 0, added_bytes: 0, ledger: Box::default() }
    }

    /// Runs `call` with the ledger that the member is to record in.
    #[inline(always)]
    fn record<R>(&mut self, port: &Ledger, call: impl FnOnce(&Ledger) -> R) -> R {
        if self.added | self.added_bytes != 0 {
            let before = (self.ledger.counts(), self.ledger.left_in_ring().get());
            let result = call(&self.ledger);
            self.pass_on(&before, port);
            return result;
        }
        let before = port.totals();
        let result = call(port);
        let after = port.totals();
        let [packets, bytes, dropped] = std::array::from_fn(|nth| after[nth] - before[nth]);
        self.count(packets, bytes, dropped);
        self.pending = self.pending.wrapping_sub(packets + dropped);
        result
    }

    #[inline(always)]
    fn count(&self, packets: u64, bytes: u64, dropped: u64) {
        self.counts.packets.add(packets);
        self.counts.bytes.add(bytes);
        self.counts.dropped.add(dropped);
    }

    /// A device does not say which packet it means. So a loss is the port's if it can be, and a success the bond's.
    #[inline(never)]
    fn pass_on(&mut self, (before, left): &(Counts, u64), port: &Ledger) {
        let new = self.ledger.counts().since(before);
        self.count(new.packets, new.bytes, new.total_dropped());
        (0..new.alloc_failures).for_each(|_| port.alloc_failed());
        port.left_in_ring().add(self.ledger.left_in_ring().get() - left);

        let (added, added_bytes) = (self.added.min(new.packets), self.added_bytes.min(new.bytes));
        (self.added, self.added_bytes) = (self.added - added, self.added_bytes - added_bytes);
        port.passed((new.packets - added) as usize, (new.bytes - added_bytes) as usize);
        self.pending = self.pending.wrapping_sub(new.packets - added);
        for (reason, count) in new.drops().filter(|&(_, count)| count > 0) {
            let added = self.added.min(count.saturating_sub(self.pending));
            self.forget_added(added);
            port.dropped(reason, (count - added) as usize);
            self.pending = self.pending.wrapping_sub(count - added);
        }
    }

    fn forget_added(&mut self, count: u64) {
        self.added_bytes -= (self.added_bytes * count).checked_div(self.added).unwrap_or(0);
        self.added -= count;
    }

    fn forget_copies(&mut self, copies: &[Mbuf]) {
        let bytes: usize = copies.iter().map(Mbuf::len).sum();
        self.added = self.added.saturating_sub(copies.len() as u64);
        self.added_bytes = self.added_bytes.saturating_sub(bytes as u64);
    }

    fn miss_copies(&mut self, copies: &[Mbuf]) {
        self.forget_copies(copies);
        self.counts.dropped.add(copies.len() as u64);
    }
}

impl MemberTx {
    pub(super) fn new(counts: Arc<QueueCounts>, handover: Handover, is_file: bool) -> Self {
        Self {
            queue: Box::new(Unplugged),
            staged: Burst::new(STAGED),
            own_frames: Burst::new(OWN_FRAMES),
            books: Books::new(counts),
            handover,
            refusing_since: None,
            is_file,
        }
    }

    /// Notes that so many more of the port's packets are staged, or fewer.
    #[inline(always)]
    pub(super) fn note_staged(&mut self, count: isize) {
        self.books.pending = self.books.pending.wrapping_add_signed(count as i64);
    }

    /// Notes that so many copies have been staged, with so many `bytes` in all.
    #[inline]
    pub(super) fn note_copies(&mut self, count: usize, bytes: usize) {
        self.books.added += count as u64;
        self.books.added_bytes += bytes as u64;
    }

    /// Counts copies that it was not given.
    pub(super) fn miss(&self, count: usize) {
        self.books.counts.dropped.add(count as u64);
    }

    /// How many of the first packets that are staged for a broadcast are copies.
    pub(super) fn copies(&self) -> usize {
        self.staged.len().min(self.books.added as usize)
    }

    /// Takes out the last `count` staged packets, and returns those that are not among the first `copies`.
    pub(super) fn unstage(&mut self, count: usize, copies: usize) -> Burst {
        let (first, mut last) =
            (self.staged.len().saturating_sub(count), Burst::new(self.staged.len().max(1)));
        self.books.forget_copies(&self.staged[first..copies.max(first)]);
        self.staged.filter_from(first, |packet| last.push(packet).err());
        (first..copies).for_each(|_| drop(last.pop_front()));
        self.note_staged(-(last.len().cast_signed()));
        last
    }

    /// Tells the port that the staged packets have left, on the other members of a broadcast. They stay as copies.
    pub(super) fn count_staged_as_sent(&mut self, port: &Ledger) {
        let originals = &self.staged[self.copies()..];
        let (count, bytes) = (originals.len(), originals.iter().map(Mbuf::len).sum());
        port.passed(count, bytes);
        self.note_staged(-(count.cast_signed()));
        self.note_copies(count, bytes);
    }

    /// Frees what is staged for a dead member of a broadcast.
    pub(super) fn give_up_broadcast(&mut self, caches: &mut Caches, port: &Ledger) {
        self.count_staged_as_sent(port);
        self.books.miss_copies(&self.staged);
        caches.free(&mut self.staged);
    }

    /// What the next bond must know, once this `queue` is closed and only copies are staged.
    pub(super) fn suspend(&mut self, queue: usize) -> Option<Unfinished> {
        let Books { counts, pending, added, added_bytes, .. } = &self.books;
        let empty = (pending | added | added_bytes != 0).then(|| Books::new(Arc::clone(counts)))?;
        Some(Unfinished {
            queue,
            copies: std::mem::replace(&mut self.staged, Burst::new(STAGED)),
            books: std::mem::replace(&mut self.books, empty),
            handover: self.handover.clone(),
        })
    }

    pub(super) fn resume(&mut self, mut old: Unfinished, is_broadcast: bool) {
        if is_broadcast {
            self.staged.take_from(&mut old.copies, usize::MAX);
        }
        old.books.miss_copies(&old.copies);
        self.books.pending = self.books.pending.wrapping_add(old.books.pending);
        self.books.added += old.books.added;
        self.books.added_bytes += old.books.added_bytes;
    }

    /// Queues one of the bond's own frames, in place of the oldest if need be.
    pub(super) fn add_own(&mut self, frame: Mbuf) {
        if self.own_frames.room() == 0 {
            self.own_frames.pop_front();
        }
        let pushed = self.own_frames.push(frame);
        debug_assert!(pushed.is_ok(), "there was room");
    }

    #[inline(always)]
    pub(super) fn has_waiting(&self) -> bool {
        !self.staged.is_empty() || !self.own_frames.is_empty()
    }

    /// Offers `burst`, when nothing waits.
    #[inline(always)]
    pub(super) fn send(&mut self, burst: &mut Burst, caches: &mut Caches, port: &Ledger) {
        let Self { queue, books, .. } = self;
        let offered = burst.len();
        books.pending = books.pending.wrapping_add(offered as u64);
        books.record(port, |ledger| queue.transmit(burst, caches, ledger));
        books.pending = books.pending.wrapping_sub(burst.len() as u64);
        if burst.len() < offered {
            self.end_refusal();
        }
    }

    #[inline(always)]
    fn end_refusal(&mut self) {
        if self.refusing_since.is_some() {
            self.refusing_since = None;
            self.books.counts.is_stalled.store(false, Ordering::Relaxed);
        }
    }

    /// Returns whether all its own frames have been taken.
    #[cold]
    pub(super) fn push_own(&mut self, caches: &mut Caches, port: &Ledger) -> bool {
        let Self { queue, books, own_frames, .. } = self;
        let offered = own_frames.len();
        if offered > 0 {
            books.added += offered as u64;
            books.added_bytes += own_frames.tally().bytes as u64;
            books.record(port, |ledger| queue.transmit(own_frames, caches, ledger));
            books.added = books.added.saturating_sub(own_frames.len() as u64);
            books.added_bytes = books.added_bytes.saturating_sub(own_frames.tally().bytes as u64);
        }
        if own_frames.len() < offered {
            self.end_refusal();
        }
        self.own_frames.is_empty()
    }

    /// Offers all that waits. Returns whether it took any staged packet.
    #[inline(always)]
    pub(super) fn push(&mut self, caches: &mut Caches, port: &Ledger) -> bool {
        let before = self.staged.len();
        if (self.own_frames.is_empty() || self.push_own(caches, port)) && before > 0 {
            let Self { queue, books, staged, .. } = self;
            books.record(port, |ledger| queue.transmit(staged, caches, ledger));
        }
        let has_taken = self.staged.len() < before;
        if has_taken {
            self.end_refusal();
        }
        has_taken
    }

    /// Notes that it took nothing. Returns whether that has gone on so long that it should get no more.
    #[cold]
    pub(super) fn note_refusal(&mut self) -> bool {
        let is_stalled = !self.is_file
            && self.refusing_since.get_or_insert_with(Instant::now).elapsed() > DEAD_AFTER;
        self.books.counts.is_stalled.store(is_stalled, Ordering::Relaxed);
        is_stalled
    }

    pub(super) fn is_stalled(&self) -> bool {
        self.books.counts.is_stalled.load(Ordering::Relaxed)
    }

    pub(super) fn reap(&mut self, caches: &mut Caches, port: &Ledger) -> bool {
        let Self { queue, books, .. } = self;
        books.record(port, |ledger| queue.reap(caches, ledger))
    }

    pub(super) fn drain(&mut self, port: &Ledger) {
        let Self { queue, books, .. } = self;
        books.record(port, |ledger| queue.drain(ledger));
    }

    /// Closes and drops its queue. What is staged stays.
    pub(super) fn unplug(&mut self, is_restarting: bool, port: &Ledger) {
        if is_restarting {
            self.handover.begin();
        }
        let mut queue = std::mem::replace(&mut self.queue, Box::new(Unplugged));
        self.books.record(port, |ledger| queue.close(ledger));
        self.end_refusal();
    }

    /// Counts what is still staged when its queue has gone for good.
    pub(super) fn abandon(&mut self, port: &Ledger) {
        let staged = self.staged.drain().count();
        self.books.record(port, |ledger| ledger.dropped(DropReason::Stopped, staged));
        self.own_frames.drain().for_each(drop);
    }
}
