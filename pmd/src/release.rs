//! Waiting for a name, a queue or a device that its last user has closed.
//!
//! Closing frees it only once no copy of the descriptor is left, and a child that any thread is starting has
//! copies until its exec. The kernel also frees some things in the background.

use std::io;
use std::time::{Duration, Instant};

use rustix::io::Errno;

/// What is still taken after this is somebody else's.
const PATIENCE: Duration = Duration::from_secs(2);
const PAUSE: Duration = Duration::from_millis(2);

/// Repeats `attempt` while its outcome `is_taken`, for a while. Returns the last outcome.
pub(crate) fn outwait<T>(mut attempt: impl FnMut() -> T, is_taken: impl Fn(&T) -> bool) -> T {
    let start = Instant::now();
    loop {
        // Asked first, so that a thread that was held up still makes one attempt after the time.
        let is_last = start.elapsed() > PATIENCE;
        let outcome = attempt();
        if is_last || !is_taken(&outcome) {
            return outcome;
        }
        std::thread::sleep(PAUSE);
    }
}

/// Likewise while a system call fails with one of the `taken` errors.
pub(crate) fn retry<T>(
    taken: &[Errno],
    attempt: impl FnMut() -> Result<T, Errno>,
) -> Result<T, Errno> {
    outwait(attempt, |outcome| outcome.as_ref().is_err_and(|error| taken.contains(error)))
}

/// The same for a call that fails as the standard library's do.
pub(crate) fn retry_io<T>(taken: Errno, attempt: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    outwait(attempt, |outcome| {
        outcome.as_ref().is_err_and(|error| Errno::from_io_error(error) == Some(taken))
    })
}
