//! The packets that a bond had taken, and no member had, when it restarted. A file's must not be lost.

use crate::driver::{Ledger, Predecessor};
use crate::{Burst, DropReason, Flags};

/// Those of one transmit queue.
#[derive(Default)]
pub(super) struct Unsent {
    pub(super) queue: usize,
    /// In the order in which they must leave.
    pub(super) bursts: Vec<Burst>,
}

impl Unsent {
    /// Drops the packets that ask for more than `offloads`, since software has had its turn with them.
    pub(super) fn keep_sendable(&mut self, offloads: Flags, ledger: &Ledger) {
        for burst in &mut self.bursts {
            let before = burst.len();
            burst.filter_from(0, |packet| {
                offloads.contains(packet.flags() & Flags::OFFLOADS).then_some(packet)
            });
            ledger.dropped(DropReason::Stopped, before - burst.len());
        }
    }
}

impl Predecessor for Unsent {
    fn is_transmit(&self) -> bool {
        true
    }

    fn abandon(&mut self, ledger: &Ledger) {
        ledger.dropped(DropReason::Stopped, self.bursts.drain(..).map(|burst| burst.len()).sum());
    }
}
