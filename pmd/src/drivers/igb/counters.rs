//! The frames that the card itself has dropped (`igb_update_stats`).

use super::model::Model;
use super::registers::{CRCERRS, MPC, ROC, RUC, STATUS, TCTL, TCTL_EN, queue, rx_queue};
use crate::driver::DeviceCounters;
use crate::drivers::common::card::Registers;

/// Reading clears these.
const ERRORS: [(&str, usize); 3] =
    [("rx_crc_errors", CRCERRS), ("rx_undersize_errors", RUC), ("rx_oversize_errors", ROC)];

pub(super) struct Counters {
    model: Model,
    missed: u64,
    errors: [u64; ERRORS.len()],
    /// Each queue's last count of drops, on a card where reading does not clear that.
    queue_drops: [u32; 16],
    pub(super) faults: u64,
}

impl Counters {
    pub(super) fn new(model: Model) -> Self {
        Self { model, missed: 0, errors: [0; _], queue_drops: [0; _], faults: 0 }
    }

    /// Forgets what the card counted while it was not ours. Call it once its transmitter is enabled.
    pub(super) fn restart(&mut self, registers: &Registers) {
        let before = (self.missed, self.errors);
        self.read(registers, self.model.queues());
        (self.missed, self.errors) = before;
    }

    pub(super) fn read(&mut self, registers: &Registers, rx_queues: u16) {
        // A card that has gone reads as all ones, and one that was reset has started its counts again.
        if registers.read(STATUS) == u32::MAX || registers.read(TCTL) & TCTL_EN == 0 {
            return;
        }
        self.missed += u64::from(registers.read(MPC));
        for (number, last) in self.queue_drops.iter_mut().enumerate().take(rx_queues.into()) {
            let count = registers.read(rx_queue(number) + queue::DROPS);
            let before =
                if self.model.clears_queue_drops() { 0 } else { std::mem::replace(last, count) };
            self.missed += u64::from(count.wrapping_sub(before));
        }
        for (total, (_, register)) in self.errors.iter_mut().zip(ERRORS) {
            *total += u64::from(registers.read(register));
        }
    }

    pub(super) fn totals(&self) -> DeviceCounters {
        let errors = ERRORS.map(|(name, _)| name).into_iter().zip(self.errors);
        let extra = errors.chain([("device_faults", self.faults)]);
        DeviceCounters {
            missed: Some(self.missed),
            extra: extra.map(|(name, count)| (name.to_owned(), count)).collect(),
        }
    }
}
