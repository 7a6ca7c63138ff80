//! A receive queue: a ring for the first buffers of frames, one for their further ones, and one of completions
//! (`vmxnet3_rq_rx_complete`).
#![expect(unsafe_code, reason = "takes buffers back from the card")]

use std::sync::Arc;

use super::completions::Completions;
use super::config::QueueTable;
use super::generation;
use super::registers::{Command, INTERRUPT_MASKS, RX_PRODUCERS, Registers};
use crate::driver::vfio::{MsixVector, Register};
use crate::driver::{Ledger, Receive, RxBuffers, barrier};
use crate::drivers::common::card::{DESCRIPTOR_LEN, Lent, Shared};
use crate::drivers::common::frame::Mtu;
use crate::{Burst, Caches, DropReason, Flags, Mbuf, Sleeper};

/// In the second half of a descriptor or of a completion.
const LEN: u64 = 0x3fff;
/// The other bits of a descriptor's.
const IS_BODY_SHIFT: u32 = 14;
const GENERATION_SHIFT: u32 = 31;
/// Those of the first half of a completion.
const SLOT: u64 = 0xfff;
const END_OF_PACKET: u64 = 1 << 14;
const START_OF_PACKET: u64 = 1 << 15;
const RING_SHIFT: u32 = 16;
const HASH_TYPE: u64 = 0xf << 26;
const UNCHECKED: u64 = 1 << 30;
/// Those of its second half.
const ERROR: u64 = 1 << 14;
const TAG_STRIPPED: u64 = 1 << 15;
const TRANSPORT_GOOD: u64 = 1 << 48;
const TCP_OR_UDP: u64 = 3 << 49;
const IPV4_GOOD: u64 = 1 << 51 | 1 << 53;
const FRAGMENT: u64 = 1 << 54;

struct Ring {
    memory: Lent,
    size: usize,
    buffers: RxBuffers,
    /// How many descriptors have been completed, and how many posted.
    next: usize,
    posted: usize,
    producer: Register<u32>,
}

impl Ring {
    /// One descriptor stays empty, or a full ring would look empty to the card.
    #[inline]
    fn missing(&self) -> usize {
        self.next + self.size - 1 - self.posted
    }
}

pub(super) struct Receiver {
    shared: Arc<Shared>,
    registers: Registers,
    table: QueueTable,
    number: usize,
    rings: [Ring; 2],
    completions: Completions,
    /// The bytes that the card may write into a buffer.
    capacity: usize,
    /// A frame that goes on in the next completion.
    partial: Option<Mbuf>,
    mtu: Mtu,
    /// It is masked unless the worker sleeps.
    vector: Option<MsixVector>,
    mask: Register<u32>,
    is_unmasked: bool,
}

impl Receiver {
    /// Fills the rings.
    pub(super) fn new(
        (shared, registers, table): (&Arc<Shared>, &Registers, &QueueTable),
        number: usize,
        rings: [(Lent, usize); 2],
        completions: Completions,
        mtu: Mtu,
        vector: Option<MsixVector>,
    ) -> Self {
        let mut producers = RX_PRODUCERS.into_iter().map(|first| registers.of_queue(first, number));
        let ring = |(memory, size)| {
            let buffers = RxBuffers::new(size, &shared.pool, &shared.access);
            let producer = producers.next().expect("each ring has one");
            Ring { memory, size, buffers, next: 0, posted: 0, producer }
        };
        let mut receiver = Self {
            shared: Arc::clone(shared),
            registers: registers.clone(),
            table: table.clone(),
            number,
            rings: rings.map(ring),
            completions,
            capacity: shared.pool.config().data_room().min(LEN as usize),
            partial: None,
            mtu,
            vector,
            mask: registers.of_queue(INTERRUPT_MASKS, number),
            is_unmasked: false,
        };
        receiver.refill(&mut Caches::default());
        receiver
    }

    /// Tells the card, which has just been activated, how far the rings are filled.
    pub(super) fn announce_buffers(&self) {
        self.rings
            .iter()
            .for_each(|ring| ring.producer.write((ring.posted & (ring.size - 1)) as u32));
    }

    fn is_full(&self) -> bool {
        self.rings.iter().all(|ring| ring.missing() == 0)
    }

    fn refill(&mut self, caches: &mut Caches) {
        let (Shared { mapping, pool, .. }, capacity) = (&*self.shared, self.capacity);
        let headroom = usize::from(pool.config().headroom);
        for (is_body, ring) in (0_u64..).zip(&mut self.rings) {
            let missing = ring.missing();
            let Ring { memory, size, buffers, posted, producer, .. } = ring;
            let slots = (*posted..*posted + missing).map(|position| position & (*size - 1));
            let count = buffers.refill(slots, caches, |slot, buffer| {
                let address = mapping.address_at(buffer.offset + headroom, capacity);
                memory.write(slot * DESCRIPTOR_LEN, address.expect("a buffer is in one piece"));
                barrier::to_device();
                let marks =
                    is_body << IS_BODY_SHIFT | generation(*posted, *size) << GENERATION_SHIFT;
                memory.write(slot * DESCRIPTOR_LEN + 8, marks | capacity as u64);
                *posted += 1;
            });
            if count > 0 && self.table.wants_rx_producer(self.number) {
                barrier::to_device();
                producer.write((*posted & (*size - 1)) as u32);
            }
        }
    }

    /// Adds a completion's buffer to its frame, and returns the frame if that is all of it.
    #[inline(always)]
    fn take(&mut self, [place, status]: [u64; 2]) -> Result<Option<Mbuf>, ()> {
        // The card numbers all the queues' first rings, and then their second ones.
        let ring = match ((place >> RING_SHIFT) as usize & 0x3ff).wrapping_sub(self.number) {
            0 => &mut self.rings[0],
            distance if distance == self.table.rx_queues => &mut self.rings[1],
            _ => return Err(()),
        };
        let (slot, len) = ((place & SLOT) as usize, (status & LEN) as usize);
        let is_start = place & START_OF_PACKET != 0;
        if slot != ring.next & (ring.size - 1)
            || len > self.capacity
            || is_start != self.partial.is_none()
        {
            return Err(());
        }
        let headroom = self.shared.pool.config().headroom.into();
        // SAFETY: the card has completed this slot.
        let segment = unsafe { ring.buffers.take(slot, headroom, len) }.ok_or(())?;
        ring.next += 1;
        self.completions.advance();
        let mut packet = match self.partial.take() {
            None => segment,
            Some(packet) if len == 0 => packet,
            Some(mut packet) => packet.chain(segment).map(|()| packet).map_err(drop)?,
        };
        // Either end of a frame may have it.
        if place & HASH_TYPE != 0 {
            packet.set_hash((place >> 32) as u32);
        }
        if place & END_OF_PACKET == 0 {
            self.partial = Some(packet);
            return Ok(None);
        }
        // An empty frame only gives a buffer back.
        Ok(Some(packet).filter(|packet| !packet.is_empty()))
    }
}

/// Software looks at any checksum that the card does not call good.
#[inline(always)]
fn annotate(packet: &mut Mbuf, [place, status]: [u64; 2]) {
    if status & TAG_STRIPPED != 0 {
        packet.set_stripped_vlan((status >> 16) as u16);
    }
    if place & UNCHECKED == 0 {
        if status & IPV4_GOOD == IPV4_GOOD {
            packet.insert_flags(Flags::IP_CHECKSUM_GOOD);
        }
        if status & (TRANSPORT_GOOD | FRAGMENT) == TRANSPORT_GOOD && status & TCP_OR_UDP != 0 {
            packet.insert_flags(Flags::L4_CHECKSUM_GOOD);
        }
    }
}

impl Receive for Receiver {
    fn receive(&mut self, burst: &mut Burst, caches: &mut Caches, ledger: &Ledger) {
        if std::mem::take(&mut self.is_unmasked) {
            self.mask.write(1);
        }
        while burst.room() > 0
            && let Some(completion @ [_, status]) = self.completions.peek()
        {
            let mut packet = match self.take(completion) {
                Ok(Some(packet)) => packet,
                Ok(None) => continue,
                Err(()) => return self.shared.report_bad_descriptor(),
            };
            annotate(&mut packet, completion);
            let damage = (status & ERROR != 0).then_some(DropReason::DeviceError);
            match damage.or_else(|| self.mtu.drop_reason(packet.data(), packet.len())) {
                None => drop(burst.push(packet)),
                Some(reason) => ledger.dropped_packet(reason, &packet),
            }
        }
        if !self.is_full() {
            self.refill(caches);
            if !self.is_full() {
                ledger.alloc_failed();
            }
        }
    }

    fn arm(&mut self, sleeper: &mut Sleeper) {
        let Some(vector) = self.vector.as_ref().filter(|_| self.is_full()) else {
            return sleeper.back_off();
        };
        vector.arm(sleeper);
        self.mask.write(0);
        self.is_unmasked = true;
        if self.completions.peek().is_some() {
            sleeper.stay_awake();
        }
    }

    /// The card cannot stop one queue alone, and its port is stopping.
    fn close(&mut self, ledger: &Ledger) {
        self.registers.command(Command::Quiesce);
        while let Some(Ok(frame)) = self.completions.peek().map(|completion| self.take(completion))
        {
            ledger.dropped(DropReason::Stopped, frame.is_some().into());
        }
    }
}
