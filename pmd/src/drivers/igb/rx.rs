//! A receive queue: a ring of advanced descriptors, each with one buffer of the pool.
#![expect(unsafe_code, reason = "takes buffers back from the card")]

use std::sync::Arc;

use super::registers::{self, EICR, EIMC, EIMS, Registers, queue};
use crate::driver::vfio::{MsixVector, Register};
use crate::driver::{Ledger, Receive, RxBuffers, barrier};
use crate::drivers::common::card::{DESCRIPTOR_LEN, Lent, Shared};
use crate::drivers::common::frame::Mtu;
use crate::{Burst, Caches, DropReason, Flags, Mbuf, Sleeper};

/// The bits of the second half of a descriptor that the card has written back (`union e1000_adv_rx_desc`).
const DONE: u64 = 1 << 0;
const END_OF_PACKET: u64 = 1 << 1;
const TAG_STRIPPED: u64 = 1 << 3;
const L4_CHECKED: u64 = 1 << 5;
const IP_CHECKED: u64 = 1 << 6;
const L4_ERROR: u64 = 1 << 29;
const IP_ERROR: u64 = 1 << 30;
const FRAME_ERROR: u64 = 1 << 31;
/// In the first half, these say which fields were hashed.
const HASH_TYPE: u64 = 0xf;

pub(super) struct Receiver {
    shared: Arc<Shared>,
    registers: Registers,
    number: usize,
    ring: Lent,
    buffers: RxBuffers,
    size: usize,
    /// How many descriptors have been read, and how many posted.
    next: usize,
    posted: usize,
    /// The bytes that the card may write into a buffer.
    capacity: usize,
    /// A frame that goes on in the next descriptor.
    partial: Option<Mbuf>,
    mtu: Mtu,
    tail: Register<u32>,
    interrupt: Option<QueueInterrupt>,
}

/// A vector with the same number as its queue. It is masked unless the worker sleeps.
struct QueueInterrupt {
    vector: MsixVector,
    is_unmasked: bool,
    clear: Register<u32>,
    unmask: Register<u32>,
    mask: Register<u32>,
}

impl Receiver {
    /// Takes over an enabled queue, and fills its ring.
    pub(super) fn new(
        (shared, registers): (&Arc<Shared>, &Registers),
        number: usize,
        (ring, size): (Lent, usize),
        capacity: usize,
        mtu: Mtu,
        vector: Option<MsixVector>,
    ) -> Self {
        let [clear, unmask, mask] = [EICR, EIMS, EIMC].map(|offset| registers.at(offset));
        let mut receiver = Self {
            shared: Arc::clone(shared),
            registers: registers.clone(),
            number,
            ring,
            buffers: RxBuffers::new(size, &shared.pool, &shared.access),
            size,
            next: 0,
            posted: 0,
            capacity,
            partial: None,
            mtu,
            tail: registers.at(registers::rx_queue(number) + queue::TAIL),
            interrupt: vector.map(|vector| QueueInterrupt {
                vector,
                is_unmasked: false,
                clear,
                unmask,
                mask,
            }),
        };
        receiver.refill(&mut Caches::default());
        receiver
    }

    /// One descriptor stays empty, since the card takes a tail that is at its head for an empty ring.
    #[inline]
    fn missing(&self) -> usize {
        self.next + self.size - 1 - self.posted
    }

    /// Returns whether the pool had enough buffers.
    #[inline]
    fn refill(&mut self, caches: &mut Caches) -> bool {
        let (missing, last_slot) = (self.missing(), self.size - 1);
        let slots = (self.posted..self.posted + missing).map(|position| position & last_slot);
        let (Shared { mapping, pool, .. }, ring) = (&*self.shared, &mut self.ring);
        let headroom = usize::from(pool.config().headroom);
        let count = self.buffers.refill(slots, caches, |slot, buffer| {
            let address = mapping.address_at(buffer.offset + headroom, self.capacity);
            ring.write(slot * DESCRIPTOR_LEN, address.expect("a buffer is in one piece"));
            ring.write(slot * DESCRIPTOR_LEN + 8, 0_u64);
        });
        if count > 0 {
            self.posted += count;
            barrier::to_device();
            self.tail.write((self.posted & last_slot) as u32);
        }
        count == missing
    }

    /// The second half of the descriptor at `position`, if the card has finished with that.
    #[inline(always)]
    fn written_back(&self, position: usize) -> Option<u64> {
        let offset = (position & (self.size - 1)) * DESCRIPTOR_LEN + 8;
        let is_done = position < self.posted && self.ring.read::<u64>(offset) & DONE != 0;
        is_done.then(|| {
            barrier::from_device();
            self.ring.read(offset)
        })
    }

    /// Adds the next descriptor's buffer to its frame, and returns the frame if that is all of it.
    #[inline(always)]
    fn take(&mut self, status: u64) -> Result<Option<Mbuf>, ()> {
        let (slot, len) = (self.next & (self.size - 1), usize::from((status >> 32) as u16));
        let is_last = status & END_OF_PACKET != 0;
        if len > self.capacity || (!is_last && len == 0) {
            return Err(());
        }
        let headroom = self.shared.pool.config().headroom.into();
        // SAFETY: the descriptor was posted, and the card has written it back.
        let segment = unsafe { self.buffers.take(slot, headroom, len) }.ok_or(())?;
        self.next += 1;
        let mut packet = match self.partial.take() {
            None => segment,
            Some(mut packet) => packet.chain(segment).map(|()| packet).map_err(drop)?,
        };
        if !is_last {
            self.partial = Some(packet);
            return Ok(None);
        }
        annotate(&mut packet, self.ring.read(slot * DESCRIPTOR_LEN), status);
        Ok(Some(packet))
    }
}

/// Software looks at any checksum that the card does not call good.
#[inline(always)]
fn annotate(packet: &mut Mbuf, hash: u64, status: u64) {
    if hash & HASH_TYPE != 0 {
        packet.set_hash((hash >> 32) as u32);
    }
    if status & TAG_STRIPPED != 0 {
        packet.set_stripped_vlan((status >> 48) as u16);
    }
    if status & (IP_CHECKED | IP_ERROR) == IP_CHECKED {
        packet.insert_flags(Flags::IP_CHECKSUM_GOOD);
    }
    if status & (L4_CHECKED | L4_ERROR) == L4_CHECKED {
        packet.insert_flags(Flags::L4_CHECKSUM_GOOD);
    }
}

impl Receive for Receiver {
    fn receive(&mut self, burst: &mut Burst, caches: &mut Caches, ledger: &Ledger) {
        if let Some(interrupt) = self.interrupt.as_mut().filter(|it| it.is_unmasked) {
            interrupt.mask.write(1 << self.number);
            interrupt.is_unmasked = false;
        }
        while burst.room() > 0
            && let Some(status) = self.written_back(self.next)
        {
            let packet = match self.take(status) {
                Ok(Some(packet)) => packet,
                Ok(None) => continue,
                Err(()) => return self.shared.report_bad_descriptor(),
            };
            let damage = (status & FRAME_ERROR != 0).then_some(DropReason::DeviceError);
            match damage.or_else(|| self.mtu.drop_reason(packet.data(), packet.len())) {
                None => drop(burst.push(packet)),
                Some(reason) => ledger.dropped_packet(reason, &packet),
            }
        }
        if self.missing() > 0 && !self.refill(caches) {
            ledger.alloc_failed();
        }
    }

    fn arm(&mut self, sleeper: &mut Sleeper) {
        let is_full = self.missing() == 0;
        let Some(interrupt) = self.interrupt.as_mut().filter(|_| is_full) else {
            return sleeper.back_off();
        };
        interrupt.clear.write(1 << self.number);
        interrupt.vector.arm(sleeper);
        interrupt.unmask.write(1 << self.number);
        interrupt.is_unmasked = true;
        // This read waits for those writes, and for any descriptor that the card wrote before them.
        interrupt.unmask.read();
        if self.written_back(self.next).is_some() {
            sleeper.stay_awake();
        }
    }

    fn close(&mut self, ledger: &Ledger) {
        self.registers.disable_queue(registers::rx_queue(self.number));
        let unread = (self.next..).map_while(|position| self.written_back(position));
        ledger.dropped(
            DropReason::Stopped,
            unread.filter(|status| status & END_OF_PACKET != 0).count(),
        );
    }
}
