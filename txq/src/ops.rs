//! What a driver's transmit queue does.

use pollmode_mbuf::{Burst, Caches, Flags, Ledger, Mbuf};

/// One transmit queue of a device.
///
/// Except for [`close`](Self::close), these methods run in the poll loop: they must not allocate,
/// lock, log, block or panic.
pub trait Transmit: Send {
    /// Takes packets, of any pool, from the front of `burst`.
    ///
    /// What is left means "no room, try again" and nothing else: a packet that can never be sent is
    /// taken and counted as dropped. The driver records every packet that it takes in `ledger`, once,
    /// as passed or dropped, at the time when it knows which.
    fn transmit(&mut self, burst: &mut Burst, caches: &mut Caches, ledger: &Ledger);

    /// Pushes on what was taken earlier, and frees what is done. Returns whether any is left.
    fn reap(&mut self, _caches: &mut Caches, _ledger: &Ledger) -> bool {
        false
    }

    /// Whether a peer had yet to take some packets at the last [`reap`](Self::reap), although that has stopped
    /// reporting them. A run does not end with its files until the peer has them.
    fn awaits_peer(&mut self) -> bool {
        false
    }

    /// Whether it has no room because its link is down, and not because it is full. A queue takes
    /// nothing while its link is down, so that a file's packets can wait for the link.
    fn is_link_down(&mut self) -> bool {
        false
    }

    /// The requests among [`Flags::OFFLOADS`] that the device honours. Software does the others.
    ///
    /// With [`Flags::TRUNCATED`], it is no wire, and takes truncated packets too. Software drops them otherwise.
    fn offloads(&self) -> Flags {
        Flags::empty()
    }

    /// Whether a device that does not honour every request for [segmentation](Flags::SEGMENT) honours that of
    /// `packet`, checksums included. The headers are in its first buffer.
    fn can_segment(&self, _packet: &Mbuf) -> bool {
        false
    }

    /// Whether what it has taken leaves in the end whoever sends next, so that a sender that is replaced need
    /// not wait.
    #[doc(hidden)]
    fn outlasts_sender(&self) -> bool {
        false
    }

    /// How many packets it has taken and not yet counted, if that can be more than a ring holds.
    #[doc(hidden)]
    fn spooled(&mut self) -> u64 {
        0
    }

    /// Its only sender has ended. A queue that holds packets in software waits until they have left, or drops
    /// those that cannot, so that the sender's last counts are final.
    #[doc(hidden)]
    fn drain(&mut self, _ledger: &Ledger) {}

    /// Records the packets that were taken and will now never leave. The queue is dropped next.
    fn close(&mut self, _ledger: &Ledger) {}
}

/// A queue that sends into the void: it counts packets as sent, and frees them.
#[derive(Debug)]
pub struct Discard;

impl Transmit for Discard {
    fn transmit(&mut self, burst: &mut Burst, caches: &mut Caches, ledger: &Ledger) {
        ledger.passed(burst.len(), burst.tally().bytes);
        caches.free(burst);
    }

    fn offloads(&self) -> Flags {
        Flags::TRUNCATED
    }
}
