//! The memory of an Intel card's transmit ring. A position counts its descriptors from the start.

use pollmode_mbuf::{prefetch, prefetch_for_write};

use super::{DESCRIPTOR_LEN, Lent};

pub(crate) struct TxDescriptors {
    memory: Lent,
    size: usize,
}

impl TxDescriptors {
    pub(crate) fn new((memory, size): (Lent, usize)) -> Self {
        assert!(size.is_power_of_two() && memory.len() >= size * DESCRIPTOR_LEN);
        Self { memory, size }
    }

    #[inline(always)]
    pub(crate) fn slot(&self, position: usize) -> usize {
        position & (self.size - 1)
    }

    /// The descriptor at `position`, and how many there are from that to the ring's end.
    #[inline(always)]
    pub(crate) fn run(&mut self, position: usize) -> (*mut u8, usize) {
        let slot = self.slot(position);
        (self.memory.as_mut_ptr().wrapping_add(slot * DESCRIPTOR_LEN), self.size - slot)
    }

    #[inline(always)]
    pub(crate) fn write(&mut self, position: usize, [first, second]: [u64; 2]) {
        let offset = self.slot(position) * DESCRIPTOR_LEN;
        self.memory.write(offset, first);
        self.memory.write(offset + 8, second);
    }

    /// The second word of the descriptor before `end`, which has its commands, and later its status.
    #[inline(always)]
    pub(crate) fn last_word(&self, end: usize) -> u64 {
        self.memory.read(self.slot(end - 1) * DESCRIPTOR_LEN + 8)
    }

    #[inline(always)]
    pub(crate) fn add_to_last_word(&mut self, end: usize, bits: u64) {
        let (slot, word) = (self.slot(end - 1), self.last_word(end));
        self.memory.write(slot * DESCRIPTOR_LEN + 8, word | bits);
    }

    /// As [`TxRing::prefetch`](super::TxRing::prefetch).
    #[inline(always)]
    pub(crate) fn prefetch(&mut self, next: usize, oldest_end: usize) {
        prefetch_for_write::<8>(self.run(next).0);
        prefetch(self.run(oldest_end - 1).0);
    }
}
