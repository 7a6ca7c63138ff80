//! A ring that the card writes. The last bit of each entry changes with every lap.

use crate::driver::barrier;
use crate::drivers::common::card::{DESCRIPTOR_LEN, Lent};

pub(super) struct Completions {
    memory: Lent,
    size: usize,
    next: usize,
    generation: u64,
}

impl Completions {
    pub(super) fn new(memory: Lent, size: usize) -> Self {
        Self { memory, size, next: 0, generation: 1 }
    }

    /// The two halves of the next entry, if the card has written that.
    #[inline(always)]
    pub(super) fn peek(&self) -> Option<[u64; 2]> {
        let half = |nth: usize| self.memory.read::<u64>(self.next * DESCRIPTOR_LEN + 8 * nth);
        (half(1) >> 63 == self.generation).then(|| {
            barrier::from_device();
            [half(0), half(1)]
        })
    }

    #[inline(always)]
    pub(super) fn advance(&mut self) {
        self.next += 1;
        if self.next == self.size {
            (self.next, self.generation) = (0, self.generation ^ 1);
        }
    }
}
