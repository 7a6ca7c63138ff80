//! The receive queue of an Intel card. A descriptor has one buffer of the pool, and the card writes back over it.
#![expect(unsafe_code, reason = "takes buffers back from the card")]

use std::sync::Arc;

use pollmode_mbuf::device::{self, RxMetadata};
use pollmode_mbuf::{Tally, prefetch_for_write};

use super::rx_run::{self, Handle, RxParams, RxRun};
use super::{Lent, Shared};
use crate::driver::{Ledger, Receive, RxBuffers, barrier};
use crate::drivers::common::frame::Mtu;
use crate::header::ether_type;
use crate::{Burst, Caches, DropReason, Flags, Mbuf, Sleeper};

/// Every such card has these bits in the second word of a descriptor that it has written back.
pub(crate) const DONE: u64 = 1 << 0;
pub(crate) const END_OF_PACKET: u64 = 1 << 1;
/// A busy queue moves its tail only by this much, or an eighth of its ring, since each write crosses the bus.
const TAIL_STEP: usize = 64;

/// What the card says of one buffer. All but the length counts only in a frame's last.
#[derive(Clone, Copy, Default)]
pub(crate) struct WriteBack {
    pub(crate) metadata: RxMetadata,
    pub(crate) damage: Option<DropReason>,
    /// Whether the card has stripped the tag in `metadata` unasked.
    pub(crate) must_restore_tag: bool,
}

/// One card's format of descriptors, and the registers of one queue.
///
/// # Safety
/// The methods for runs do what those of [`rx_run`] do.
pub(crate) unsafe trait RxRing: Send + Sized {
    const DESCRIPTOR_LEN: usize;

    /// Reads the first two words of a descriptor that is done.
    fn decode(&self, descriptor: [u64; 2]) -> WriteBack;

    /// # Safety
    /// As for [`rx_run::describe`].
    #[inline(always)]
    unsafe fn describe_run(&self, params: &RxParams, run: RxRun, most: usize) -> (usize, Tally) {
        // SAFETY: the caller's promise.
        unsafe { rx_run::describe(self, params, run, most) }
    }

    /// # Safety
    /// As for [`rx_run::post`].
    #[inline(always)]
    unsafe fn post_run(&self, params: &RxParams, run: RxRun, fresh: *const Handle, count: usize) {
        // SAFETY: the caller's promise.
        unsafe { rx_run::post::<Self>(params, run, fresh, count) };
    }

    /// Hands the card the descriptors before the slot `tail`.
    fn publish(&mut self, tail: u32);

    /// Has the queue's interrupt wake `sleeper`, and returns whether it can. All that the card wrote before is then visible.
    fn unmask(&mut self, sleeper: &mut Sleeper) -> bool;

    /// Undoes that, now that the queue is polled again.
    fn mask(&mut self);

    /// Notes a poll, and whether it found a descriptor.
    fn note_poll(&mut self, _has_found: bool) {}

    /// Stops the queue, as far as the card still answers.
    fn halt(&mut self);
}

pub(crate) struct Receiver<R> {
    shared: Arc<Shared>,
    ring: R,
    memory: Lent,
    buffers: RxBuffers,
    size: usize,
    /// How many descriptors have been read, how many written, and how many of those the card has been told of.
    next: usize,
    posted: usize,
    published: usize,
    /// The descriptors before this position have been prefetched, and likewise the frames.
    prefetched: usize,
    frames_prefetched: usize,
    params: RxParams,
    /// A frame that goes on in the next descriptor.
    partial: Option<Mbuf>,
    mtu: Mtu,
    is_unmasked: bool,
}

impl<R: RxRing> Receiver<R> {
    /// Fills the `size` descriptors in `memory`, and hands them over. The card writes up to `capacity` bytes into a buffer.
    pub(crate) fn new(
        shared: &Arc<Shared>,
        ring: R,
        (memory, size): (Lent, usize),
        capacity: usize,
        mtu: Mtu,
    ) -> Self {
        assert!(size.is_power_of_two() && memory.len() >= size * R::DESCRIPTOR_LEN);
        let mut receiver = Self {
            shared: Arc::clone(shared),
            ring,
            memory,
            buffers: RxBuffers::new(size, &shared.pool, &shared.access),
            size,
            next: 0,
            posted: 0,
            published: 0,
            prefetched: 0,
            frames_prefetched: 0,
            params: RxParams::new(shared, capacity, mtu),
            partial: None,
            mtu,
            is_unmasked: false,
        };
        receiver.refill(&mut Caches::default());
        receiver.publish();
        receiver
    }

    #[inline(always)]
    fn slot(&self, position: usize) -> usize {
        position & (self.size - 1)
    }

    #[inline(always)]
    fn missing(&self) -> usize {
        self.next + self.size - self.posted
    }

    fn refill(&mut self, caches: &mut Caches) {
        let last_slot = self.size - 1;
        let slots = (self.posted..self.next + self.size).map(|position| position & last_slot);
        let Self { memory, params, .. } = self;
        self.posted += self.buffers.refill(slots, caches, |slot, buffer| {
            memory.write(slot * R::DESCRIPTOR_LEN, params.bus_address(buffer.address));
            memory.write(slot * R::DESCRIPTOR_LEN + 8, 0_u64);
        });
    }

    /// The last descriptor is held back, since the card takes a tail that is at its head for an empty ring.
    #[inline(always)]
    fn publish(&mut self) {
        if self.published != self.posted {
            self.published = self.posted;
            barrier::to_device();
            self.ring.publish(self.slot(self.posted - 1) as u32);
        }
    }

    #[inline(always)]
    fn is_done(&self, position: usize) -> bool {
        position < self.posted
            && self.memory.read::<u64>(self.slot(position) * R::DESCRIPTOR_LEN + 8) & DONE != 0
    }

    /// The first two words of the descriptor at `position`, if the card has finished with that.
    #[inline(always)]
    fn written_back(&self, position: usize) -> Option<[u64; 2]> {
        self.is_done(position).then(|| {
            barrier::from_device();
            [0, 8].map(|word| self.memory.read(self.slot(position) * R::DESCRIPTOR_LEN + word))
        })
    }

    /// The usual case: frames of one buffer each, whose descriptors get new buffers at once. Returns whether there were any.
    #[inline(always)]
    fn exchange(&mut self, burst: &mut Burst, caches: &mut Caches) -> bool {
        if self.missing() > 0 || self.partial.is_some() {
            return false;
        }
        let (slot, room) = (self.slot(self.next), burst.room());
        if self.prefetched <= self.next {
            self.prefetch_descriptors(room + 1);
        }
        let run = RxRun {
            descriptors: self.memory.as_mut_ptr().wrapping_add(slot * R::DESCRIPTOR_LEN),
            posted: self.buffers.as_mut_ptr().wrapping_add(slot),
        };
        let Self { ring, params, .. } = &*self;
        // SAFETY: every slot has a buffer, and the run ends with the ring.
        let (count, tally) = unsafe { ring.describe_run(params, run, room.min(self.size - slot)) };
        // SAFETY: the card has finished with `count` buffers, which are described. Each moves to the burst, which has
        // room, and an empty buffer of the same pool takes its slot.
        let is_done = count > 0
            && unsafe {
                device::exchange_runs(caches.of(self.buffers.pool()), burst, count, |fresh, out| {
                    out.copy_from_nonoverlapping(run.posted, count);
                    ring.post_run(params, run, fresh, count);
                    tally
                })
            };
        if is_done {
            (self.next, self.posted) = (self.next + count, self.posted + count);
        }
        let are_read = device::note_prefetch(burst, self.frames_prefetched >= self.next);
        // What is waiting can come while the caller works. Fetching more would take lines that the card is about to write.
        if count == room && self.is_done(self.next) {
            self.prefetch_descriptors(2 * count);
            if are_read {
                self.prefetch_frames(count);
            }
        }
        is_done
    }

    /// Fetches the next `count` for writing, since each is given a new buffer as soon as it has been read.
    #[inline(always)]
    fn prefetch_descriptors(&mut self, count: usize) {
        const LINES: usize = 8;
        let mut position = self.prefetched.max(self.next);
        while position < self.next + count {
            let offset = self.slot(position) * R::DESCRIPTOR_LEN;
            prefetch_for_write::<LINES>(self.memory.as_mut_ptr().wrapping_add(offset));
            position += LINES * 64 / R::DESCRIPTOR_LEN;
        }
        self.prefetched = position;
    }

    #[inline(always)]
    fn prefetch_frames(&mut self, count: usize) {
        let slot = self.slot(self.next);
        let count = count.min(self.size - slot);
        // SAFETY: every slot has a buffer, and these end with the ring.
        let buffers =
            unsafe { std::slice::from_raw_parts(self.buffers.as_mut_ptr().add(slot), count) };
        for &buffer in buffers {
            // From its index: a load of its metadata would queue behind these prefetches.
            let frame = self.params.geometry.buffer_of(buffer) + usize::from(self.params.headroom);
            prefetch_for_write::<1>(std::ptr::without_provenance(frame));
        }
        self.frames_prefetched = self.next + count;
    }

    /// One descriptor at a time, whatever it holds.
    #[inline(never)]
    fn receive_any(&mut self, burst: &mut Burst, ledger: &Ledger) {
        while burst.room() > 0
            && let Some(descriptor) = self.written_back(self.next)
        {
            let said = self.ring.decode(descriptor);
            let is_last = descriptor[1] & END_OF_PACKET != 0;
            let Some(mut packet) = self.take(said.metadata.len.into(), is_last) else {
                return self.shared.report_bad_descriptor();
            };
            if !is_last {
                self.partial = Some(packet);
                continue;
            }
            let damage = said.damage.or_else(|| annotate(&mut packet, &said).err());
            match damage.or_else(|| self.mtu.drop_reason(packet.data(), packet.len())) {
                None => drop(burst.push(packet)),
                Some(reason) => ledger.dropped_packet(reason, &packet),
            }
        }
    }

    /// The frame so far, with the next descriptor's buffer. `None` if that makes no sense.
    fn take(&mut self, len: usize, is_last: bool) -> Option<Mbuf> {
        if len > self.params.capacity || (!is_last && len == 0) {
            return None;
        }
        // SAFETY: the descriptor was posted, and the card has written it back.
        let segment =
            unsafe { self.buffers.take(self.slot(self.next), self.params.headroom.into(), len) }?;
        self.next += 1;
        match self.partial.take() {
            None => Some(segment),
            // The card may have spent a buffer on a CRC that it then stripped.
            Some(packet) if len == 0 => Some(packet),
            Some(mut packet) => packet.chain(segment).ok().map(|()| packet),
        }
    }
}

fn annotate(packet: &mut Mbuf, said: &WriteBack) -> Result<(), DropReason> {
    let RxMetadata { flags, vlan, hash, .. } = said.metadata;
    if said.must_restore_tag {
        packet.push_vlan(ether_type::VLAN, vlan).or(Err(DropReason::NoBuffer))?;
    }
    if flags.contains(Flags::VLAN_STRIPPED) {
        packet.set_stripped_vlan(vlan);
    }
    if flags.contains(Flags::HASH) {
        packet.set_hash(hash);
    }
    packet.insert_flags(flags & Flags::VERDICTS);
    Ok(())
}

impl<R: RxRing> Receive for Receiver<R> {
    fn receive(&mut self, burst: &mut Burst, caches: &mut Caches, ledger: &Ledger) {
        if self.is_unmasked {
            self.is_unmasked = false;
            self.ring.mask();
        }
        let first = self.next;
        while burst.room() > 0 && self.is_done(self.next) {
            if !self.exchange(burst, caches) {
                self.receive_any(burst, ledger);
                break;
            }
        }
        if self.missing() > 0 {
            self.refill(caches);
            if self.missing() > 0 {
                ledger.alloc_failed();
            }
        }
        self.ring.note_poll(self.next != first);
        if self.next == first {
            // The card takes back each line that it writes.
            (self.prefetched, self.frames_prefetched) = (0, 0);
        }
        if self.next == first || self.posted - self.published >= TAIL_STEP.min(self.size / 8) {
            self.publish();
        }
    }

    fn arm(&mut self, sleeper: &mut Sleeper) {
        self.publish();
        self.is_unmasked = self.missing() == 0 && self.ring.unmask(sleeper);
        if self.is_done(self.next) {
            sleeper.stay_awake();
        } else if !self.is_unmasked {
            sleeper.back_off();
        }
    }

    fn close(&mut self, ledger: &Ledger) {
        self.ring.halt();
        let unread = (self.next..).map_while(|position| self.written_back(position));
        let frames = unread.filter(|[_, status]| status & END_OF_PACKET != 0).count();
        ledger.dropped(DropReason::Stopped, frames);
    }
}
