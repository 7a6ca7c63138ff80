//! Queues that own the buffers which they post.

mod ethernet;
pub(crate) mod gate;
pub(crate) mod in_flight;
pub(crate) mod receiver;
pub(crate) mod sender;

use std::time::{Duration, Instant};

/// A device flushes within microseconds. One that has not after this long is reset instead.
const FLUSH_PATIENCE: Duration = Duration::from_millis(250);

/// Polls a queue that was put in error until `is_done`. Returns whether it got there.
fn await_flush(mut is_done: impl FnMut() -> bool) -> bool {
    let start = Instant::now();
    loop {
        // Read first, so that a thread which was not running still gets one more look.
        let is_late = start.elapsed() > FLUSH_PATIENCE;
        if is_done() {
            return true;
        }
        if is_late {
            return false;
        }
        std::thread::yield_now();
    }
}
