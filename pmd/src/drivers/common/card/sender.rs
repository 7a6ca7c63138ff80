//! A card's transmit queue, whose descriptors point into the pool's own buffers and are finished in order.
#![expect(unsafe_code, reason = "takes packets back from the card")]

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use pollmode_txq::tso::Tso;

use super::{Offload, Shared};
use crate::driver::{Ledger, Transmit, TxBuffers, barrier};
use crate::drivers::common::frame::{Mtu, PlainLengths};
use crate::{Burst, Caches, DropReason, Flags, Mbuf, Pages};

/// Every card's descriptors have 14 bits or more for a length.
const LONGEST_PART: usize = 0x3fff;
/// The smallest page of an IOMMU.
const PAGE: usize = 4096;
/// A full ring of jumbo frames leaves within this at 1 Gbit/s.
const DRAIN_TIME: Duration = Duration::from_millis(400);
/// A queue that has not moved for so many [ticks](Shared::ticks), some five seconds, has hung.
const HANG_TICKS: u32 = 100;
/// A busy queue does not ask about so many of its newest descriptors, or an eighth of its ring. The card is still
/// working on those, and each look at one costs a cache miss.
const TOO_NEW: usize = 128;

/// One card's format of descriptors. A position counts them from the start.
///
/// # Safety
/// [`is_done`](Self::is_done) is true only once the card has finished with all before that position.
pub(crate) unsafe trait TxRing: Send {
    const SHORTEST_FRAME: usize;
    /// A packet in more parts is copied first.
    const MOST_PARTS: usize;
    /// QEMU's cards drop a packet with a part that is not contiguous in the guest's memory. On ordinary pages, a part
    /// for a card that it emulates therefore ends with its page.
    const IS_EMULATED: bool;

    /// The requests that the card honours, besides segmentation.
    fn offloads(&self) -> Flags;

    /// Whether the card can cut a packet into frames with so much payload, if it is in buffers with so much `room`.
    fn can_segment(_segment_size: usize, _room: usize) -> bool {
        true
    }

    /// Whether the card can gather `packet` from these parts. If not, it is copied first.
    #[inline(always)]
    fn can_gather(_packet: &Mbuf, _parts: &[(u64, usize)]) -> bool {
        true
    }

    /// Vector code for the packets at the start of `packets` that are in one buffer of the pool, have a plain length
    /// and ask for nothing. It writes the descriptors of as many as it likes, and returns how many that are.
    #[inline(always)]
    fn describe_run(&mut self, _position: usize, _packets: &[Mbuf]) -> usize {
        0
    }

    /// Writes any descriptor that must go ahead of `packet`, at `position`. Returns whether there is one.
    fn prepare(&mut self, _position: usize, _packet: &mut Mbuf, _offload: &Offload) -> bool {
        false
    }

    /// Writes a descriptor from `position` on for each address and length of a packet of `len` bytes.
    fn describe(&mut self, position: usize, parts: &[(u64, usize)], len: usize, offload: &Offload);

    /// Hands the card all before `end`.
    fn publish(&mut self, end: usize);

    /// Whether the card has finished with all before `end`, which was published.
    fn is_done(&mut self, end: usize) -> bool;

    /// Starts fetching what the next call touches: the descriptors from `next` on, and the status of the oldest batch.
    #[inline(always)]
    fn prefetch(&mut self, _next: usize, _oldest_end: usize) {}

    /// Stops the queue, if the card can stop one alone.
    fn halt(&mut self) {}
}

pub(crate) struct Sender<R> {
    shared: Arc<Shared>,
    ring: R,
    buffers: TxBuffers,
    /// Those that the card has yet to finish, oldest first.
    batches: VecDeque<Batch>,
    /// The address and length of each part of the current packet.
    parts: Vec<(u64, usize)>,
    splits_at_pages: bool,
    mtu: Mtu,
    plain: PlainLengths,
    /// The tick at which the oldest batch became that.
    waiting_since: u32,
    too_new: usize,
}

/// The packets of one call.
#[derive(Clone, Copy, Default)]
struct Batch {
    end: usize,
    /// The frames and bytes that the card adds, by cutting packets up and by tagging them.
    added: (usize, usize),
}

enum Refusal {
    Drop(DropReason),
    NoRoom,
    NoBuffer,
}

impl<R: TxRing> Sender<R> {
    /// `ring` has `size` descriptors, which is a power of two.
    pub(crate) fn new(shared: &Arc<Shared>, ring: R, size: usize, mtu: Mtu) -> Self {
        Self {
            shared: Arc::clone(shared),
            ring,
            buffers: TxBuffers::new(size, &shared.pool, &shared.access),
            batches: VecDeque::with_capacity(size),
            parts: Vec::with_capacity(R::MOST_PARTS),
            splits_at_pages: R::IS_EMULATED && shared.pool.region().pages() == Pages::Ordinary,
            mtu,
            plain: mtu.plain(LONGEST_PART),
            waiting_since: 0,
            too_new: TOO_NEW.min(size / 8),
        }
    }

    /// Frees the batches that begin before `position`, as far as the card has finished them.
    #[inline(always)]
    fn reap_until(&mut self, position: usize, caches: &mut Caches, ledger: &Ledger) {
        let now = self.shared.ticks.load(Ordering::Relaxed);
        while self.buffers.freed() < position
            && let Some(&Batch { end, added: (frames, bytes) }) = self.batches.front()
        {
            if !self.ring.is_done(end) {
                if now.wrapping_sub(self.waiting_since) > HANG_TICKS {
                    self.shared.report_hang();
                }
                return;
            }
            barrier::from_device();
            // SAFETY: the ring's promise, and a packet that was not in the pool was copied there.
            unsafe { self.buffers.complete_fast(end, caches, ledger) };
            ledger.passed(frames, bytes);
            self.batches.pop_front();
            self.waiting_since = now;
        }
    }

    /// The usual case: takes the packets at the front of `burst` that need one descriptor each, and ask for nothing.
    #[inline(always)]
    fn send_plain(&mut self, burst: &mut Burst) {
        let position = self.buffers.posted();
        let packets = &burst[..burst.len().min(self.buffers.room() - 1)];
        let mut count = self.ring.describe_run(position, packets);
        for packet in &packets[count..] {
            let frame = packet.data();
            let crosses_page = frame.as_ptr().addr() % PAGE + frame.len() > PAGE;
            let is_plain = !packet.flags().intersects(Flags::OFFLOADS | Flags::CHAINED)
                && self.plain.contains(frame.len())
                && frame.len() >= R::SHORTEST_FRAME
                && !(self.splits_at_pages && crosses_page);
            let Some(address) = self.shared.mapping.address_of(frame).filter(|_| is_plain) else {
                break;
            };
            let parts = [(address, frame.len())];
            self.ring.describe(position + count, &parts, frame.len(), &Offload::default());
            count += 1;
        }
        self.buffers.push_burst(burst, count);
    }

    /// Takes the first packet of `burst`, whatever it is. Returns false if that must wait.
    #[inline(never)]
    fn send_any(
        &mut self,
        burst: &mut Burst,
        batch: &mut Batch,
        caches: &mut Caches,
        ledger: &Ledger,
    ) -> bool {
        match self.describe(&mut burst[0], caches).map(|offload| offload.added()) {
            Ok((frames, bytes)) => {
                self.buffers.push(burst.pop_front());
                batch.added = (batch.added.0 + frames, batch.added.1 + bytes);
            }
            Err(Refusal::Drop(reason)) => {
                ledger.dropped_packet(reason, &burst[0]);
                caches.free_front(burst, 1);
            }
            Err(Refusal::NoRoom) => return false,
            Err(Refusal::NoBuffer) => {
                ledger.alloc_failed();
                return false;
            }
        }
        true
    }

    /// Finds the parts of `packet`. Returns whether they are few enough, and the card can reach them all.
    #[inline(always)]
    fn find_parts(&mut self, packet: &Mbuf) -> bool {
        self.parts.clear();
        for mut rest in packet.segments() {
            // An empty segment gives no part, on which a card might hang.
            while !rest.is_empty() {
                let longest = if self.splits_at_pages {
                    PAGE - rest.as_ptr().addr() % PAGE
                } else {
                    LONGEST_PART
                };
                let part;
                (part, rest) = rest.split_at(rest.len().min(longest));
                match self.shared.mapping.address_of(part) {
                    Some(address) if self.parts.len() < R::MOST_PARTS => {
                        self.parts.push((address, part.len()));
                    }
                    _ => return false,
                }
            }
        }
        R::can_gather(packet, &self.parts)
    }

    /// Writes the descriptors of `packet`, and takes the slots of all but the last.
    #[inline(always)]
    fn describe(&mut self, packet: &mut Mbuf, caches: &mut Caches) -> Result<Offload, Refusal> {
        if !packet.flags().contains(Flags::SEGMENT) {
            let is_runt = (packet.len() < R::SHORTEST_FRAME).then_some(DropReason::Malformed);
            if let Some(reason) =
                is_runt.or_else(|| self.mtu.drop_reason(packet.data(), packet.len()))
            {
                return Err(Refusal::Drop(reason));
            }
        }
        let has_requests = packet.flags().intersects(Flags::OFFLOADS);
        if has_requests {
            // This moves bytes between buffers, so it goes before finding them.
            packet.gather_headers();
        }
        if !self.find_parts(packet) {
            if !self.buffers.copy_to_pool(packet, caches) {
                return Err(Refusal::NoBuffer);
            } else if !self.find_parts(packet) {
                return Err(Refusal::Drop(DropReason::Oversize));
            }
        }
        // One more may go ahead. Another stays empty, or a full ring would look empty to the card.
        if self.buffers.room() < self.parts.len() + 2 {
            return Err(Refusal::NoRoom);
        }
        let offload = if has_requests {
            Offload::prepare(packet).ok_or(Refusal::Drop(DropReason::Malformed))?
        } else {
            Offload::default()
        };
        if has_requests && self.ring.prepare(self.buffers.posted(), packet, &offload) {
            self.buffers.push(None);
        }
        self.ring.describe(self.buffers.posted(), &self.parts, packet.len(), &offload);
        (1..self.parts.len()).for_each(|_| self.buffers.push(None));
        Ok(offload)
    }
}

impl<R: TxRing> Transmit for Sender<R> {
    fn transmit(&mut self, burst: &mut Burst, caches: &mut Caches, ledger: &Ledger) {
        let now = self.shared.ticks.load(Ordering::Relaxed);
        // One batch usually makes up for this one. A slow sender, or one that is short of room, frees all that it can.
        let end = if now == self.waiting_since && self.buffers.room() > burst.len() + self.too_new {
            (self.buffers.freed() + burst.len())
                .min(self.buffers.posted().saturating_sub(self.too_new))
        } else {
            usize::MAX
        };
        self.reap_until(end, caches, ledger);
        if self.is_link_down() {
            return;
        }
        let (start, mut batch) = (self.buffers.posted(), Batch::default());
        loop {
            self.send_plain(burst);
            if burst.is_empty() || !self.send_any(burst, &mut batch, caches, ledger) {
                break;
            }
        }
        batch.end = self.buffers.posted();
        if batch.end != start {
            if self.batches.is_empty() {
                self.waiting_since = now;
            }
            self.batches.push_back(batch);
            self.ring.publish(batch.end);
            self.ring.prefetch(batch.end, self.batches[0].end);
        }
    }

    #[inline]
    fn reap(&mut self, caches: &mut Caches, ledger: &Ledger) -> bool {
        self.reap_until(usize::MAX, caches, ledger);
        !self.batches.is_empty()
    }

    #[inline]
    fn is_link_down(&mut self) -> bool {
        !self.shared.is_link_up.load(Ordering::Relaxed)
    }

    fn offloads(&self) -> Flags {
        self.ring.offloads()
    }

    fn can_segment(&self, packet: &Mbuf) -> bool {
        // It may be copied, into as many buffers as this pool needs.
        let room = self.shared.pool.config().data_room();
        let parts_in_buffer = if self.splits_at_pages {
            1 + room.div_ceil(PAGE)
        } else {
            room.div_ceil(LONGEST_PART)
        };
        let fits = |tso: Tso| {
            R::can_segment(tso.segment_size.into(), room)
                && self.mtu.drop_reason(packet.data(), tso.longest_frame(packet)).is_none()
        };
        packet.len().div_ceil(room) * parts_in_buffer <= R::MOST_PARTS
            && Tso::of(packet).is_some_and(fits)
    }

    fn close(&mut self, ledger: &Ledger) {
        let (start, mut caches) = (Instant::now(), Caches::default());
        while self.reap(&mut caches, ledger) && !self.is_link_down() && start.elapsed() < DRAIN_TIME
        {
            std::thread::sleep(Duration::from_micros(100));
        }
        self.ring.halt();
        self.reap(&mut caches, ledger);
        // Part of the oldest batch may have left.
        ledger.dropped(DropReason::Unconfirmed, self.buffers.in_flight());
    }
}
