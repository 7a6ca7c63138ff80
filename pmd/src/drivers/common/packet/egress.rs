//! How a socket's frames get from an interface to its driver.

use std::ffi::c_int;

use super::socket::LARGE_BUFFER;
use crate::drivers::common::interface::{Interface, Snapshot};

/// `fq_codel` drops frames that have waited for 5 ms, and tells no sender. This much leaves a gigabit link in under one.
const BUFFER_BEFORE_QDISC: c_int = 64 << 10;

#[derive(Clone, Copy, Debug)]
pub(super) struct Egress {
    pub(super) bypasses_qdisc: bool,
    /// The size of the socket's buffer, which bounds what waits in the kernel.
    pub(super) buffer: c_int,
    /// A veth and the loopback hand a frame on at once, so what they refuse is not for lack of room in a queue.
    pub(super) can_be_busy: bool,
}

impl Egress {
    /// See [`Options::bypass_qdisc`](super::Options::bypass_qdisc).
    pub(super) fn of(interface: &Interface, seen: &Snapshot, bypass_qdisc: Option<bool>) -> Self {
        let (is_card, has_qdisc) = (interface.card().is_some(), interface.has_qdisc());
        let bypasses_qdisc = bypass_qdisc.unwrap_or(is_card || has_qdisc);
        let can_be_busy = !interface.is_veth() && !seen.is_loopback();
        // Nothing bypasses the queueing discipline of the card under a bond, a bridge or a VLAN.
        let is_stacked = can_be_busy && !is_card;
        let meets_qdisc = is_stacked || has_qdisc && !bypasses_qdisc;
        let buffer = if meets_qdisc { BUFFER_BEFORE_QDISC } else { LARGE_BUFFER };
        Self { bypasses_qdisc, buffer, can_be_busy }
    }
}
