//! An interrupt vector's timer, on which the card writes back descriptors that do not fill a cache line.
//!
//! The 800 series and the X722 can run that timer with the interrupt masked. On the others it stops at each interrupt, so a
//! queue that waits for a descriptor unmasks it again and again (`iavf_enable_wb_on_itr`, `iavf_force_wb`).

use super::registers::VECTOR_CONTROLS;
use crate::driver::vfio::Register;
use crate::drivers::common::card::Registers;

/// Each has the timer's period, in units of 2 µs. With interrupts, a longer one costs the host less.
const UNMASKED: u32 = 1 | 16 << 5;
const MASKED_WITH_TIMER: u32 = 1 << 30 | 2 << 5;
const POLLS_BETWEEN_UNMASKING: u32 = 128;

pub(super) struct Vector {
    control: Register<u32>,
    has_masked_timer: bool,
    idle_polls: u32,
}

impl Vector {
    /// Starts the timer of the vector `number`. Vector 0 is the admin queue's.
    pub(super) fn new(registers: &Registers, number: usize, has_masked_timer: bool) -> Self {
        let control = registers.at(VECTOR_CONTROLS + 4 * (number - 1));
        let vector = Self { control, has_masked_timer, idle_polls: 0 };
        vector.resume_polling();
        vector
    }

    pub(super) fn unmask(&self) {
        self.control.write(UNMASKED);
        // This read waits for that write, and for any descriptor that the card wrote before it.
        self.control.read();
    }

    pub(super) fn resume_polling(&self) {
        self.control.write(if self.has_masked_timer { MASKED_WITH_TIMER } else { UNMASKED });
    }

    /// Notes a poll, and whether it found a descriptor. The timer has probably stopped after one that did.
    #[inline(always)]
    pub(super) fn note_poll(&mut self, has_found: bool) {
        if has_found {
            self.idle_polls = 0;
        } else if !self.has_masked_timer {
            if self.idle_polls == 0 {
                self.resume_polling();
            }
            self.idle_polls = (self.idle_polls + 1) % POLLS_BETWEEN_UNMASKING;
        }
    }
}
