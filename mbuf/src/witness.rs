//! Showing a queue's packets to whoever captures them. With nobody there, it costs one test.

use std::sync::atomic::{AtomicU8, AtomicU64, Ordering};

use crate::sync::Token;
use crate::{Burst, DropReason, Ledger, Mbuf};

/// A frame, in a buffer or not yet.
#[derive(Clone, Copy, Debug)]
#[expect(missing_docs, reason = "the types say it")]
pub enum Frame<'a> {
    Packet(&'a Mbuf),
    Bytes(&'a [u8]),
}

bitflags::bitflags! {
    /// Which of a queue's packets a witness is shown.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Interest: u8 {
        /// Those that it delivers or sends.
        const PASSED = 1;
        /// Those that it loses.
        const DROPPED = 2;
    }
}

/// Looks at the packets of one queue, in the poll loop. It may be shown more than it has an interest in.
pub trait Witness: Send {
    /// These were delivered to the application.
    fn received(&mut self, packets: &[Mbuf]);

    /// These are about to be offered to the device, after which they cannot be looked at.
    fn offered(&mut self, packets: &[Mbuf]);

    /// The device took the first `count` of those. It has sent all that were not shown as dropped meanwhile.
    fn taken(&mut self, count: usize);

    /// This was lost.
    fn dropped(&mut self, reason: DropReason, frame: Frame<'_>);
}

struct Seat {
    id: usize,
    interest: Interest,
    witness: Box<dyn Witness>,
}

/// The witnesses of one queue.
#[derive(Default)]
pub struct Gallery {
    /// That of all the seats together.
    interest: AtomicU8,
    seats: Token<Vec<Seat>>,
    unseen: AtomicU64,
}

impl Gallery {
    /// That of the queue which `ledger` belongs to.
    #[inline]
    pub fn of(ledger: &Ledger) -> &Self {
        &ledger.gallery
    }

    /// Adds a witness, under an id by which to dismiss it.
    pub fn seat(&self, id: usize, interest: Interest, witness: Box<dyn Witness>) {
        self.change(|seats| seats.push(Seat { id, interest, witness }));
    }

    /// Removes a witness.
    pub fn dismiss(&self, id: usize) {
        // Dropped only once the poll loop can have the seats again.
        let _leaving: Vec<_> =
            self.change(|seats| seats.extract_if(.., |seat| seat.id == id).collect());
    }

    fn change<R>(&self, change: impl FnOnce(&mut Vec<Seat>) -> R) -> R {
        let mut seats = self.seats.take();
        let result = change(&mut seats);
        let interest: Interest = seats.iter().map(|seat| seat.interest).collect();
        self.interest.store(interest.bits(), Ordering::Relaxed);
        result
    }

    /// The packets that no witness was shown, because another thread was showing them others.
    pub fn unseen(&self) -> u64 {
        self.unseen.load(Ordering::Relaxed)
    }

    /// Whether any witness has this interest.
    #[inline]
    pub fn wants(&self, interest: Interest) -> bool {
        self.interest.load(Ordering::Relaxed) & interest.bits() != 0
    }

    /// Shows packets that were delivered to the application.
    #[inline]
    pub fn show_received(&self, packets: &[Mbuf]) {
        if self.wants(Interest::PASSED) && !packets.is_empty() {
            std::hint::cold_path();
            self.show(packets.len(), |witness| witness.received(packets));
        }
    }

    /// Runs `send`, and shows the packets that it takes from `burst`.
    #[inline]
    pub fn show_sending(&self, burst: &mut Burst, send: impl FnOnce(&mut Burst)) {
        if !self.wants(Interest::PASSED) {
            return send(burst);
        }
        let (offered, were_seen) = (burst.len(), self.show(0, |witness| witness.offered(burst)));
        send(burst);
        let taken = offered - burst.len();
        if were_seen {
            self.show(taken, |witness| witness.taken(taken));
        } else {
            self.unseen.fetch_add(taken as u64, Ordering::Relaxed);
        }
    }

    #[cold]
    pub(crate) fn show_dropped<'a>(
        &self,
        reason: DropReason,
        frames: &(impl ExactSizeIterator<Item = Frame<'a>> + Clone),
    ) {
        self.show(frames.len(), |witness| {
            frames.clone().for_each(|frame| witness.dropped(reason, frame));
        });
    }

    fn show(&self, packets: usize, mut show: impl FnMut(&mut dyn Witness)) -> bool {
        let Some(mut seats) = self.seats.try_take() else {
            self.unseen.fetch_add(packets as u64, Ordering::Relaxed);
            return false;
        };
        seats.iter_mut().for_each(|seat| show(&mut *seat.witness));
        true
    }
}

impl std::fmt::Debug for Gallery {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Gallery").finish_non_exhaustive()
    }
}
