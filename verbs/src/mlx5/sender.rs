//! A send ring that is written directly.
#![expect(unsafe_code, reason = "lends packets to the device, through a ring that it reads")]

use std::collections::VecDeque;

use pollmode_mbuf::header::{Header, Vlan};
use pollmode_mbuf::{Burst, Caches, DeviceAccess, DropReason, Flags, Ledger, Mbuf, Tally};
use pollmode_txq::TxBuffers;
use pollmode_txq::tso::{self, Tso};

use super::completions::CompletionRing;
use super::features::SendFeatures;
use super::kernels::{self, Kernels, Scalar, TxParams};
use super::layout::{Cqe, Framing, HEADER, L2_HEADER, MOST_UNITS, Unit};
use super::multi_packet::{self, HEADER_UNITS, MOST_PACKETS};
use super::request::RequestFormat;
use super::send_queue::{SendMemory, SendQueue};
use crate::object::completion::has_released_buffers;
use crate::queue::stop;
use crate::queue::tx_check::MOST_TSO_SEGMENTS;
use crate::queue::tx_check::TxCheck;
use crate::{Fault, SendRing, State, Tuning};

/// While traffic flows and there is room, completions are looked for only after so many more packets.
const REAP_EVERY: usize = 128;

/// How a run of packets of one buffer each is posted.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Method {
    /// A request of one block for each.
    Blocks,
    /// Multi-packet requests that point at them.
    Pointers,
    /// Multi-packet requests that hold those of up to this length.
    Inline(usize),
    /// As any other packet.
    OneByOne,
}

/// What the device adds to a packet on the wire, by cutting it or tagging it.
struct Addition {
    /// The packet's position.
    position: usize,
    frames: usize,
    bytes: usize,
}

/// A send ring of mlx5. It owns each packet until the device is done with it.
pub struct DirectSender {
    queue: SendQueue,
    completions: CompletionRing,
    /// A slot for each packet.
    buffers: TxBuffers,
    /// The most packets in flight.
    limit: usize,
    reap_every: usize,
    /// The position of the packet before which it next looks for completions.
    next_reap: usize,
    method: Method,
    #[cfg_attr(not(target_arch = "x86_64"), expect(dead_code, reason = "it has only scalar code"))]
    has_vectors: bool,
    writing: TxParams,
    format: RequestFormat,
    max_tso: usize,
    /// For the packets in flight, oldest first. It never grows.
    additions: VecDeque<Addition>,
    /// Where a request is made before it is known to fit.
    scratch: Box<[Unit; MOST_UNITS]>,
    fault: Option<Fault>,
    tx_check: TxCheck,
}

impl DirectSender {
    /// A sender of Ethernet frames on a card with these features, or without them, of messages on a connection.
    ///
    /// # Safety
    /// `memory` is true, and its ring completes in `completions`, which has room for the shape's requests.
    pub(super) unsafe fn new(
        memory: SendMemory,
        completions: CompletionRing,
        mut tx_check: TxCheck,
        ethernet: Option<(SendFeatures, Tuning)>,
    ) -> Self {
        // SAFETY: the caller's promise.
        let queue = unsafe { SendQueue::new(memory) };
        let most_units = (4 * queue.size()).min(MOST_UNITS);
        let mut format = RequestFormat {
            framing: Framing::Connection,
            pair: queue.memory.number,
            key: tx_check.region.key,
            inline_header: 0,
            inline_whole: 0,
            offloads: Flags::empty(),
            inserts_vlan: false,
        };
        let (mut method, mut framing, mut longest_header) = (Method::Blocks, format.framing, 0);
        if let Some((features, tuning)) = ethernet {
            // A request keeps room for a tag, and for a pointer to the rest of the packet.
            let longest_inline = (most_units - 1) * size_of::<Unit>() - HEADER - Vlan::LEN;
            if let header @ 1.. = features.needed_header.max(tuning.inline_header) {
                format.inline_header = header.min(longest_inline).max(L2_HEADER);
            }
            (format.framing, format.inserts_vlan) = (Framing::Ethernet, features.inserts_vlan);
            format.inline_whole = tuning.inline_single.min(longest_inline);
            format.offloads.insert(Flags::INSERT_VLAN);
            format.offloads.set(Flags::SEGMENT, features.max_tso > 0 && most_units == MOST_UNITS);
            longest_header = format.inline_header.max(L2_HEADER) + Vlan::LEN;
            framing = if format.inline_header > 0 { Framing::InlineHeader } else { format.framing };
            if features.multi_packet && tuning.multi_packet && format.inline_header == 0 {
                let longest = tuning.inline_multi.min(longest_inline);
                method = if longest > 0 { Method::Inline(longest) } else { Method::Pointers };
            } else if format.inline_whole > 0 || format.inline_header > L2_HEADER {
                method = Method::OneByOne;
            }
        }
        tx_check.offloads = format.offloads;
        tx_check.shape.segments =
            tx_check.shape.segments.min(most_units - format.units_before_data(longest_header));
        tx_check.shape.shortest = tx_check.shape.shortest.max(longest_header.min(L2_HEADER));
        let (shape, region) = (tx_check.shape, &tx_check.region);
        let lengths = shape.shortest..shape.longest + 1;
        Self {
            writing: TxParams::new(
                framing,
                format.pair,
                region.key,
                region.addresses.clone(),
                lengths,
            ),
            has_vectors: kernels::has_vectors(),
            completions,
            buffers: TxBuffers::new(shape.requests, &region.pool, &DeviceAccess::default()),
            limit: shape.requests,
            reap_every: REAP_EVERY.min(shape.requests.min(queue.size()) / 4),
            next_reap: 0,
            queue,
            method,
            format,
            max_tso: ethernet.map_or(0, |(features, _)| features.max_tso),
            additions: VecDeque::with_capacity(shape.requests),
            scratch: Box::new([[0; _]; _]),
            fault: None,
            tx_check,
        }
    }

    /// Allows only this many more packets for now. Those that are reaped make room for as many.
    #[inline]
    pub(super) fn allow(&mut self, more: usize) {
        self.limit = self.tx_check.shape.requests.min(self.in_flight() + more);
    }

    /// Frees packets that have been sent, if that is due before `count` more are.
    #[inline(always)]
    pub(super) fn reap_if_due(&mut self, count: usize, caches: &mut Caches, ledger: &Ledger) {
        if self.in_flight() + count > self.limit || self.queue.room() < self.queue.size() / 2 {
            self.reap(caches, ledger);
        } else if self.buffers.posted() >= self.next_reap {
            // Enough to catch up with a card that has stalled, but not so many that the cache overflows.
            self.reap_up_to(self.reap_every + self.reap_every / 4, caches, ledger);
        }
    }

    /// Frees the packets that have been sent, a burst at a time, until there are none or it has freed `most`.
    #[inline(never)]
    fn reap_up_to(&mut self, most: usize, caches: &mut Caches, ledger: &Ledger) {
        self.next_reap = self.buffers.posted() + self.reap_every;
        // The card reads the record, so it is not written for nothing.
        if self.completions.peek().is_none() {
            return;
        }
        while let Some(entry) = self.completions.peek() {
            if entry.is(Cqe::SENT) {
                self.queue.complete_through(entry.wqe_counter());
            } else {
                self.fail(&{ *entry });
            }
            self.completions.skip(1);
            if self.queue.completed() - self.buffers.freed() >= most {
                break;
            }
        }
        self.completions.release();
        // SAFETY: their requests have completed, and only packets of the registered pool are posted.
        unsafe { self.buffers.complete_fast(self.queue.completed(), caches, ledger) };
        if !self.additions.is_empty() {
            self.count_additions(ledger);
        }
    }

    /// Takes packets from the front of `burst` without reaping. Returns how many it posted.
    #[inline(always)]
    pub(super) fn post_all(
        &mut self,
        burst: &mut Burst,
        caches: &mut Caches,
        ledger: &Ledger,
    ) -> usize {
        let before = self.in_flight();
        while self.fault.is_none() && !burst.is_empty() {
            self.post(burst);
            if burst.is_empty() || !self.tx_check.drop_or_copy(&self.buffers, burst, caches, ledger)
            {
                break;
            }
        }
        self.in_flight() - before
    }

    #[inline(always)]
    fn post(&mut self, burst: &mut Burst) {
        #[cfg(target_arch = "x86_64")]
        if self.has_vectors {
            // SAFETY: the CPU has the features.
            return unsafe { self.post_with_vectors(burst) };
        }
        self.post_without_vectors(burst);
    }

    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx2,movbe")]
    fn post_with_vectors(&mut self, burst: &mut Burst) {
        // SAFETY: this function has the features.
        unsafe { self.post_with::<kernels::Avx2>(burst) };
    }

    #[inline(never)]
    fn post_without_vectors(&mut self, burst: &mut Burst) {
        // SAFETY: these need no feature.
        unsafe { self.post_with::<Scalar>(burst) };
    }

    /// Posts packets until one does not fit or is not admitted, and rings the doorbell once.
    ///
    /// # Safety
    /// The CPU has the features that `K` needs.
    #[inline(always)]
    unsafe fn post_with<K: Kernels>(&mut self, burst: &mut Burst) {
        let Tally { bytes, flags } = burst.tally();
        let room = burst.len().min(self.limit - self.in_flight());
        let plain = if flags.intersects(Flags::CHAINED | Flags::OFFLOADS) { 0 } else { room };
        // SAFETY: the caller's promise, and `room` is within the burst. What is written is committed next.
        let count = unsafe { self.write_runs::<K>(burst.get_unchecked(..plain), false) };
        if count == burst.len() {
            // SAFETY: they have all been copied, the burst is never empty here, and the slots keep them.
            unsafe {
                self.buffers.commit(burst, count, bytes);
                self.queue.ring_doorbell();
            }
        } else {
            self.post_the_rest(burst, count, room);
        }
    }

    /// Writes requests for `packets` and copies them into the next slots, as far as the method goes. Returns how many.
    ///
    /// # Safety
    /// The CPU has the features that `K` needs, there are free slots for them all, and none is chained. The caller
    /// commits those that were copied.
    #[inline(always)]
    unsafe fn write_runs<K: Kernels>(&mut self, packets: &[Mbuf], fills_checksums: bool) -> usize {
        let mut done = 0;
        while done < packets.len() {
            // SAFETY: the caller's promise.
            match unsafe {
                self.write_run::<K>(&packets[done..], self.buffers.posted() + done, fills_checksums)
            } {
                0 => break,
                count => done += count,
            }
        }
        done
    }

    /// Likewise for those, from the packet at `position`, that one call of a kernel takes.
    ///
    /// # Safety
    /// As for [`write_runs`](Self::write_runs).
    #[inline(always)]
    unsafe fn write_run<K: Kernels>(
        &mut self,
        packets: &[Mbuf],
        position: usize,
        fills_checksums: bool,
    ) -> usize {
        let (block, first_slot) = (self.queue.posted(), self.buffers.slot(position));
        // The last slot's number is a mask.
        let most = packets.len().min(self.buffers.slot(usize::MAX) - first_slot + 1);
        let (handles, slots) =
            (packets.as_ptr().cast(), self.buffers.as_mut_ptr().wrapping_add(first_slot));
        if self.method == Method::Blocks && !fills_checksums {
            let blocks = self.queue.free_blocks();
            let most = most.min(blocks.len()).min(TxParams::PERIOD - block % TxParams::PERIOD);
            // SAFETY: the caller's promise, and the run ends within the slots, the blocks and the period.
            let count = unsafe {
                K::write(&self.writing, handles, slots, blocks.as_mut_ptr(), block, most)
            };
            if count > 0 {
                self.queue.add_blocks(count, position + count);
            }
            return count;
        }
        let Some((header, data)) = self.queue.free_units().split_first_chunk_mut() else {
            return 0;
        };
        let most = most.min(MOST_PACKETS).min(data.len());
        let (count, units) = match self.method {
            Method::Pointers => {
                // SAFETY: the caller's promise, and the run ends within the slots and the units.
                let count =
                    unsafe { K::point(&self.writing, handles, slots, data.as_mut_ptr(), most) };
                (count, count)
            }
            Method::Inline(longest) => {
                let room = data.len().min(MOST_UNITS - HEADER_UNITS);
                // SAFETY: the run ends within the slots. Those beyond what is written are never looked at.
                unsafe { slots.copy_from_nonoverlapping(handles, most) };
                multi_packet::write_inline(
                    &self.writing,
                    &packets[..most],
                    longest,
                    &mut data[..room],
                )
            }
            Method::Blocks | Method::OneByOne => return 0,
        };
        if count > 0 {
            *header = multi_packet::header(self.format.pair, block, units, fills_checksums);
            self.queue.add_request(HEADER_UNITS + units, position + count);
        }
        count
    }

    /// Commits the first `written` packets, and goes on with packets of any kind until `room` are posted.
    #[inline(never)]
    fn post_the_rest(&mut self, burst: &mut Burst, mut written: usize, room: usize) {
        let is_multi_packet = matches!(self.method, Method::Pointers | Method::Inline(_));
        let kind = |packet: &Mbuf| packet.flags() & (Flags::CHAINED | Flags::OFFLOADS);
        let mut count = 0;
        loop {
            if written > 0 {
                let bytes = burst[..written].iter().map(Mbuf::len).sum();
                // SAFETY: so many have been copied.
                unsafe { self.buffers.commit(burst, written, bytes) };
                count += written;
            }
            let Some(first) = burst[..room - count].first().map(kind) else { break };
            let has_run = is_multi_packet && Flags::FILL_CHECKSUMS.contains(first);
            let alike =
                burst[..room - count].iter().take_while(|packet| has_run && kind(packet) == first);
            // SAFETY: there is room for them, none is chained, and the next round commits them.
            written = unsafe {
                self.write_runs::<Scalar>(
                    &burst[..alike.count()],
                    first.contains(Flags::FILL_L4_CHECKSUM),
                )
            };
            if written == 0 {
                if !self.tx_check.admits(&burst[0]) || !self.write_any(&burst[0]) {
                    break;
                }
                self.buffers.push(burst.pop_front());
                count += 1;
            }
        }
        if count > 0 {
            // SAFETY: the slots keep the packets.
            unsafe { self.queue.ring_doorbell() };
        }
    }

    /// Writes a request for an admitted packet. Returns false unless there are enough free blocks.
    fn write_any(&mut self, packet: &Mbuf) -> bool {
        let position = self.buffers.posted();
        let request = self.format.make(packet, self.queue.posted(), &mut self.scratch);
        let Some(request) =
            request.filter(|request| self.queue.push_request(request.units, position + 1))
        else {
            return false;
        };
        if request.added_bytes > 0 {
            self.additions.push_back(Addition {
                position,
                frames: request.added_frames,
                bytes: request.added_bytes,
            });
        }
        true
    }

    /// The first error names the first request that failed. All those before it were sent.
    #[cold]
    fn fail(&mut self, entry: &Cqe) {
        if entry.is(Cqe::SEND_ERROR) && self.fault.is_none() {
            self.queue.complete_before(entry.wqe_counter());
        }
        self.completions.count_error(entry).note(&mut self.fault);
    }

    #[cold]
    fn count_additions(&mut self, ledger: &Ledger) {
        while let Some(added) =
            self.additions.pop_front_if(|added| added.position < self.queue.completed())
        {
            ledger.passed(added.frames, added.bytes);
        }
    }
}

impl SendRing for DirectSender {
    #[inline]
    fn transmit(&mut self, burst: &mut Burst, caches: &mut Caches, ledger: &Ledger) {
        self.reap_if_due(burst.len(), caches, ledger);
        self.post_all(burst, caches, ledger);
    }

    fn offloads(&self) -> Flags {
        self.format.offloads
    }

    fn can_segment(&self, packet: &Mbuf) -> bool {
        let TxCheck { shape, region, .. } = &self.tx_check;
        // One of another pool is copied, into as many buffers as this pool needs.
        let buffers = packet.len().div_ceil(region.pool.config().data_room());
        let fits = |tso: Tso| tso.longest_frame(packet) + tso::tag_len(packet) <= shape.longest;
        self.format.offloads.contains(Flags::SEGMENT)
            && packet.len() <= self.max_tso
            && buffers <= MOST_TSO_SEGMENTS
            && Tso::of(packet).is_some_and(fits)
    }

    #[inline]
    fn reap(&mut self, caches: &mut Caches, ledger: &Ledger) {
        self.reap_up_to(usize::MAX, caches, ledger);
    }

    #[inline]
    fn in_flight(&self) -> usize {
        self.buffers.in_flight()
    }

    #[inline]
    fn fault(&self) -> Option<Fault> {
        self.fault
    }

    fn halt(&mut self, reason: DropReason, caches: &mut Caches, ledger: &Ledger) {
        // The provider no longer cleans this completion queue, so a reset loses nothing that is in it.
        let has_released_buffers = stop(self.queue.memory.owner.as_ref());
        self.reap(caches, ledger);
        Fault::Flushed.note(&mut self.fault);
        if has_released_buffers {
            ledger.dropped(reason, self.in_flight());
            // SAFETY: the queue was reset.
            unsafe { self.buffers.clear() };
            self.queue.clear();
            self.additions.clear();
            self.next_reap = 0;
        }
    }

    fn restart(&mut self) {
        if self.buffers.posted() == 0 {
            self.fault = None;
        }
    }
}

impl Drop for DirectSender {
    /// Packets that the device will not let go of are leaked.
    fn drop(&mut self) {
        if self.in_flight() > 0
            && has_released_buffers(&self.queue.memory.owner.move_to(State::Reset))
        {
            // SAFETY: the queue was reset.
            unsafe { self.buffers.clear() };
        }
    }
}
