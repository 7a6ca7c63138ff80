//! The two rings that carry messages to the PF and back (`iavf_adminq.c`).

use super::registers::{ADMIN_ENABLE, AdminRing, FROM_PF, TO_PF};
use crate::Result;
use crate::driver::barrier;
use crate::driver::vfio::{DmaMemory, PciDevice};
use crate::drivers::common::card::{Registers, bit};

const SIZE: usize = 32;
const BUFFER_LEN: usize = 4096;
const DESCRIPTOR_LEN: usize = 32;
pub(super) const MEMORY: usize = 2 * SIZE * (BUFFER_LEN + DESCRIPTOR_LEN);

/// A descriptor's flags (`struct iavf_aq_desc`).
const LARGE_BUFFER: u64 = 1 << 9;
const READ_BUFFER: u64 = 1 << 10;
const HAS_BUFFER: u64 = 1 << 12;
const NO_INTERRUPT: u64 = 1 << 13;
const SMALL_BUFFER_LEN: usize = 512;
const SEND_TO_PF: u64 = 0x0801 << 16;

pub(super) struct Message {
    pub(super) operation: u32,
    /// 0, or why the PF refuses.
    pub(super) status: i32,
    pub(super) body: Vec<u8>,
}

struct Ring {
    descriptors: DmaMemory,
    buffers: DmaMemory,
    next: usize,
}

impl Ring {
    fn new(pci: &PciDevice) -> Result<Self> {
        let descriptors = pci.alloc_dma(SIZE * DESCRIPTOR_LEN, 4096)?;
        Ok(Self { descriptors, buffers: pci.alloc_dma(SIZE * BUFFER_LEN, 4096)?, next: 0 })
    }

    /// Writes the descriptor in `slot`, with `len` bytes of that slot's buffer.
    fn describe(&mut self, slot: usize, command: u64, operation: u32, len: usize) {
        let flags = bit(HAS_BUFFER, len > 0) | bit(LARGE_BUFFER, len > SMALL_BUFFER_LEN);
        let address = bit(self.buffers.address() + (slot * BUFFER_LEN) as u64, len > 0);
        // The address has its high half first.
        let words =
            [command | flags | (len as u64) << 32, operation.into(), 0, address.rotate_left(32)];
        for (offset, word) in (slot * DESCRIPTOR_LEN..).step_by(8).zip(words) {
            self.descriptors.write(offset, word);
        }
    }

    fn enable(&self, registers: &Registers, at: &AdminRing) {
        let address = self.descriptors.address();
        registers.write(at.head, 0);
        registers.write(at.tail, 0);
        registers.write(at.address[0], address as u32);
        registers.write(at.address[1], (address >> 32) as u32);
        registers.write(at.len, ADMIN_ENABLE | SIZE as u32);
    }
}

/// Stop the function's DMA before dropping it.
pub(super) struct AdminQueue {
    registers: Registers,
    to_pf: Ring,
    from_pf: Ring,
}

impl AdminQueue {
    pub(super) fn new(pci: &PciDevice, registers: &Registers) -> Result<Self> {
        let (to_pf, mut from_pf) = (Ring::new(pci)?, Ring::new(pci)?);
        (0..SIZE).for_each(|slot| from_pf.describe(slot, 0, 0, BUFFER_LEN));
        barrier::to_device();
        to_pf.enable(registers, &TO_PF);
        from_pf.enable(registers, &FROM_PF);
        registers.write(FROM_PF.tail, SIZE as u32 - 1);
        Ok(Self { registers: registers.clone(), to_pf, from_pf })
    }

    /// Whether there has been neither a reset nor an error since it was made.
    pub(super) fn is_intact(&self) -> bool {
        [TO_PF, FROM_PF].iter().all(|at| self.registers.read(at.len) == ADMIN_ENABLE | SIZE as u32)
    }

    /// Returns false if the ring is full.
    pub(super) fn send(&mut self, operation: u32, body: &[u8]) -> bool {
        let (slot, after) = (self.to_pf.next, (self.to_pf.next + 1) % SIZE);
        if self.registers.read(TO_PF.head) as usize == after {
            return false;
        }
        assert!(body.len() <= BUFFER_LEN);
        (slot * BUFFER_LEN..).zip(body).for_each(|(at, &byte)| self.to_pf.buffers.write(at, byte));
        let command = SEND_TO_PF | NO_INTERRUPT | bit(READ_BUFFER, !body.is_empty());
        self.to_pf.describe(slot, command, operation, body.len());
        self.to_pf.next = after;
        barrier::to_device();
        self.registers.write(TO_PF.tail, after as u32);
        true
    }

    pub(super) fn receive(&mut self) -> Option<Message> {
        let slot = self.from_pf.next;
        // A reset moves the head too.
        if self.registers.read(FROM_PF.head) as usize == slot || !self.is_intact() {
            return None;
        }
        barrier::from_device();
        let (Ring { descriptors, buffers, .. }, start) = (&self.from_pf, slot * DESCRIPTOR_LEN);
        let len = usize::from(descriptors.read::<u16>(start + 4)).min(BUFFER_LEN);
        let message = Message {
            operation: descriptors.read(start + 8),
            status: descriptors.read::<u32>(start + 12).cast_signed(),
            body: (0..len).map(|offset| buffers.read(slot * BUFFER_LEN + offset)).collect(),
        };
        self.from_pf.describe(slot, 0, 0, BUFFER_LEN);
        self.from_pf.next = (slot + 1) % SIZE;
        barrier::to_device();
        self.registers.write(FROM_PF.tail, slot as u32);
        Some(message)
    }
}
