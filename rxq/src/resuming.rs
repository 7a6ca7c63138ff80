//! A device's queue that has just left the software parent, with the packets that were on their way.

use std::collections::VecDeque;

use pollmode_mbuf::{Burst, Mbuf};

use crate::Receive;

pub(crate) struct Resuming {
    /// These have been inspected, and come first.
    pub(crate) unread: VecDeque<Mbuf>,
    pub(crate) queue: Box<dyn Receive>,
}

impl Resuming {
    /// Returns whether all the unread packets had been delivered already.
    pub(crate) fn catch_up(&mut self, burst: &mut Burst) -> bool {
        let was_empty = self.unread.is_empty();
        for packet in self.unread.drain(..burst.room().min(self.unread.len())) {
            let pushed = burst.push(packet);
            debug_assert!(pushed.is_ok(), "there was room");
        }
        was_empty
    }
}
