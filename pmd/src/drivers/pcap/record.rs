//! What a capture's record becomes, whether it is streamed or preloaded.

use std::time::Duration;

use super::progress::Progress;
use crate::driver::Ledger;
use crate::{Burst, Cache, DropReason};

/// The most records that one poll steps over, so that it ends soon whatever the file holds.
pub(super) const RECORDS_PER_POLL: usize = 4096;

pub(super) struct Record<'a> {
    /// The Ethernet header that it is given, or nothing, and the rest of the frame.
    pub(super) parts: [&'a [u8]; 2],
    pub(super) time: Option<Duration>,
    /// How many more bytes it had on the wire.
    pub(super) missing: u32,
    /// Why it cannot become a packet.
    pub(super) drop_reason: Option<DropReason>,
}

impl Record<'_> {
    pub(super) fn len(&self) -> usize {
        self.parts[0].len() + self.parts[1].len()
    }

    /// Appends its packet to `burst`, which has room, or counts it as dropped. Returns `false` if it must wait for
    /// buffers.
    #[inline]
    pub(super) fn deliver(
        &self,
        burst: &mut Burst,
        cache: &mut Cache,
        ledger: &Ledger,
        progress: &Progress,
    ) -> bool {
        if let Some(reason) = self.drop_reason {
            ledger.dropped_frame(reason, self.parts[1]);
            return true;
        }
        let copy = match self.parts {
            [[], frame] => cache.alloc_copy(frame),
            _ => cache.alloc_joined(&self.parts),
        };
        let Some(mut packet) = copy else {
            ledger.alloc_failed();
            return false;
        };
        if let Some(time) = self.time {
            packet.set_time(time);
        }
        if self.missing > 0 {
            packet.set_wire_len(packet.len() + self.missing as usize);
            progress.cut_short.add(1);
        }
        let pushed = burst.push(packet);
        debug_assert!(pushed.is_ok(), "there was room");
        true
    }
}
