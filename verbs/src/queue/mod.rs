//! Queues that own the buffers which they post.

pub(crate) mod doorbell;
pub(crate) mod ethernet;
pub(crate) mod mlx4_loopback;
pub(crate) mod receiver;
pub(crate) mod ring;
pub(crate) mod sender;
pub(crate) mod syndromes;
pub(crate) mod tx_check;

use std::time::{Duration, Instant};

use pollmode_mbuf::{DropReason, Ledger};

use crate::object::completion::has_released_buffers;
use crate::{Fault, Result, State};

/// The device's object that a ring belongs to.
pub(crate) trait DeviceQueue: Send {
    fn move_to(&self, state: State) -> Result<()>;
}

/// Takes `owner` through error to reset. Returns whether the device has let go of its buffers.
pub(crate) fn stop(owner: &dyn DeviceQueue) -> bool {
    // It may be in error already, and if it cannot be moved to error, resetting will fail too.
    let _ = owner.move_to(State::Error);
    has_released_buffers(&owner.move_to(State::Reset))
}

/// Counts the packet, if there was one, of a receive that failed.
pub(crate) fn count_failed_receive(fault: Fault, ledger: &Ledger) {
    match fault {
        // The buffer came back empty.
        Fault::Flushed => {}
        Fault::TooLong => ledger.dropped(DropReason::Oversize, 1),
        _ => ledger.dropped(DropReason::DeviceError, 1),
    }
}

/// A device flushes within microseconds. One that has not after this long is reset instead.
const FLUSH_TIMEOUT: Duration = Duration::from_millis(250);

/// Polls a queue that was put in error until `is_done`. Returns whether it got there.
fn await_flush(mut is_done: impl FnMut() -> bool) -> bool {
    let start = Instant::now();
    loop {
        // Read first, so that a thread which was not running still gets one more look.
        let is_late = start.elapsed() > FLUSH_TIMEOUT;
        if is_done() {
            return true;
        }
        if is_late {
            return false;
        }
        std::thread::yield_now();
    }
}
