//! The capture tap on one queue, which copies packets into the capture's ring in the poll loop.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use pollmode_mbuf::capture_tap::{CaptureTap, Frame, Interest};
use pollmode_rss::flow::PatternFilter;
use rtrb::Producer;
use zerocopy::IntoBytes;

use super::record::Header;
use super::{CapturePoint, Captured, Session};
use crate::flow::Filter;
use crate::limits;
use crate::{Clock, DropReason, MAX_BURST, Mbuf};

/// Room for the longest burst of ordinary frames, and for a few of any size.
const SCRATCH_SIZE: usize = 4 * limits::MAX_CAPTURED as usize;

pub(super) struct Copier {
    interest: Interest,
    pattern: Option<PatternFilter>,
    filter: Option<Filter>,
    snaplen: usize,
    /// The header fields of the next record. Its `bytes` stay empty.
    next: Captured,
    ring: Producer<u8>,
    lost: Arc<AtomicU64>,
    /// Where records are put together. It never grows.
    scratch: Vec<u8>,
    /// The packets that are being offered to the device.
    offers: Vec<Offer>,
    /// Whether that offer found the ring full, and so staged no records.
    is_offer_lost: bool,
}

struct Offer {
    /// The address of the packet's bytes, which identifies it if the device drops it.
    address: usize,
    staged: Staged,
}

enum Staged {
    Unwanted,
    NoRoom,
    InScratch(Range<usize>),
}

impl Copier {
    /// The tap of `session` at `point`.
    pub(super) fn new(
        session: &Session,
        point: &CapturePoint,
        interest: Interest,
        ring: Producer<u8>,
    ) -> Self {
        let CapturePoint { direction, queue, .. } = *point;
        let time = Duration::ZERO;
        Self {
            interest,
            pattern: session.pattern.clone(),
            filter: session.selection.filter.clone(),
            snaplen: session.selection.snaplen as usize,
            next: Captured { time, direction, queue, dropped: None, len: 0, bytes: Vec::new() },
            ring,
            lost: Arc::clone(&session.lost),
            scratch: Vec::with_capacity(SCRATCH_SIZE),
            offers: Vec::with_capacity(MAX_BURST),
            is_offer_lost: false,
        }
    }

    /// Whether the whole burst can be counted as lost without a look at it, so that a reader that has fallen
    /// behind costs next to nothing.
    fn is_full_for(&self, packets: &[Mbuf]) -> bool {
        let has_no_room =
            |first: &Mbuf| self.ring.slots() < size_of::<Header>() + first.len().min(self.snaplen);
        self.pattern.is_none() && self.filter.is_none() && packets.first().is_some_and(has_no_room)
    }

    fn begin(&mut self, dropped: Option<DropReason>) {
        (self.next.time, self.next.dropped) = (Clock::system().now(), dropped);
    }

    /// Appends a record to `scratch`, if that then has no more than `room` bytes.
    #[inline]
    fn stage(&mut self, frame: Frame<'_>, room: usize) -> Staged {
        let (head, len, wire_len) = match frame {
            Frame::Packet(packet) => (packet.data(), packet.len(), packet.wire_len()),
            Frame::Bytes(bytes) => (bytes, bytes.len(), bytes.len()),
        };
        let (start, copied) = (self.scratch.len(), len.min(self.snaplen));
        let passes = |filter: &Filter| match frame {
            Frame::Packet(packet) => filter.passes(packet),
            Frame::Bytes(bytes) => filter.passes_frame(bytes),
        };
        if !(self.pattern.iter().all(|pattern| pattern.passes(head))
            && self.filter.iter().all(passes))
        {
            return Staged::Unwanted;
        } else if start + size_of::<Header>() + copied > room.min(SCRATCH_SIZE) {
            return Staged::NoRoom;
        }
        self.next.len = wire_len as u32;
        self.scratch.extend_from_slice(Header::new(&self.next, copied).as_bytes());
        match frame {
            Frame::Packet(packet) => {
                packet.range(0, copied).for_each(|piece| self.scratch.extend_from_slice(piece));
            }
            Frame::Bytes(bytes) => self.scratch.extend_from_slice(&bytes[..copied]),
        }
        Staged::InScratch(start..self.scratch.len())
    }

    fn copy<'a>(&mut self, frames: impl Iterator<Item = Frame<'a>>) {
        // The records that are in `scratch` already belong to the burst being sent.
        let (start, mut room, mut lost) = (self.scratch.len(), self.ring.slots(), 0);
        for frame in frames {
            let staged = self.stage(frame, start + room);
            lost += u64::from(!push_record(&staged, &self.scratch, &mut self.ring));
            room -= self.scratch.len() - start;
            self.scratch.truncate(start);
        }
        self.lose(lost);
    }

    fn lose(&self, copies: u64) {
        if copies > 0 {
            self.lost.fetch_add(copies, Ordering::Relaxed);
        }
    }
}

/// Returns whether nothing was lost.
#[inline]
fn push_record(staged: &Staged, scratch: &[u8], ring: &mut Producer<u8>) -> bool {
    match staged {
        Staged::Unwanted => true,
        Staged::NoRoom => false,
        Staged::InScratch(record) => ring.push_entire_slice(&scratch[record.clone()]).is_ok(),
    }
}

impl CaptureTap for Copier {
    fn received(&mut self, packets: &[Mbuf]) {
        if !self.interest.contains(Interest::PASSED) {
            return;
        }
        if self.is_full_for(packets) {
            self.lose(packets.len() as u64);
        } else {
            self.begin(None);
            self.copy(packets.iter().map(Frame::Packet));
        }
    }

    fn offered(&mut self, packets: &[Mbuf]) {
        self.offers.clear();
        self.scratch.clear();
        let is_wanted = self.interest.contains(Interest::PASSED);
        self.is_offer_lost = is_wanted && self.is_full_for(packets);
        if is_wanted && !self.is_offer_lost {
            self.begin(None);
            let room = self.ring.slots();
            for packet in packets {
                let staged = self.stage(Frame::Packet(packet), room);
                self.offers.push(Offer { address: packet.data().as_ptr().addr(), staged });
            }
        }
    }

    fn taken(&mut self, count: usize) {
        let sent = self.offers.drain(..).take(count);
        let lost =
            sent.filter(|offer| !push_record(&offer.staged, &self.scratch, &mut self.ring)).count();
        self.lose(if self.is_offer_lost { count } else { lost } as u64);
        self.scratch.clear();
    }

    fn dropped(&mut self, reason: DropReason, frame: Frame<'_>) {
        if let Frame::Packet(packet) = frame
            && let Some(offer) =
                self.offers.iter_mut().find(|offer| offer.address == packet.data().as_ptr().addr())
        {
            offer.staged = Staged::Unwanted;
        }
        if self.interest.contains(Interest::DROPPED) {
            self.begin(Some(reason));
            self.copy(std::iter::once(frame));
        }
    }
}
