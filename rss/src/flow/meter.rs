//! The action that polices a rule's traffic.

use std::sync::OnceLock;

use pollmode_mbuf::meter::{Colour, Marker, Profile};
use pollmode_mbuf::sync::TryLock;
use pollmode_mbuf::{Clock, Mbuf};

/// One rule's meter, which all the port's queues share.
pub(super) struct Policer {
    marker: TryLock<Marker>,
    yellow_dscp: Option<u8>,
    /// The port's. Without one, time stands still.
    pub(super) clock: OnceLock<Clock>,
}

impl Policer {
    pub(super) fn new(profile: Profile, yellow_dscp: Option<u8>) -> Self {
        Self { marker: TryLock::new(Marker::new(profile)), yellow_dscp, clock: OnceLock::new() }
    }

    /// Returns whether `packet`, which had `len` bytes on the wire, may go on.
    #[inline(never)]
    pub(super) fn admits(&self, packet: &mut Mbuf, len: usize) -> bool {
        let now = self.clock.get().map(Clock::steady).unwrap_or_default();
        let colour = self.marker.take().mark(len as u64, now);
        if let (Colour::Yellow, Some(dscp)) = (colour, self.yellow_dscp) {
            // A frame that is not IP has nothing to be marked in.
            let _ = packet.parse().map(|mut headers| headers.set_dscp(dscp));
        }
        colour != Colour::Red
    }
}

impl std::fmt::Debug for Policer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Policer").finish_non_exhaustive()
    }
}

/// What is wrong with a meter, if anything.
pub(super) fn fault(profile: Profile, yellow_dscp: Option<u8>) -> Option<&'static str> {
    match profile {
        _ if yellow_dscp > Some(63) => Some("a DSCP is below 64"),
        Profile::TwoRate { cir, pir, .. } if pir < cir => {
            Some("its peak rate is below its committed one")
        }
        Profile::SingleRate { cbs: ..60, ebs: ..60, .. } | Profile::TwoRate { pbs: ..60, .. } => {
            Some("its bursts are in bytes, and too small for any frame")
        }
        _ => None,
    }
}
