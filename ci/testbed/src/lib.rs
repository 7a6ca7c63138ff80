//! What pollmode's tests share: frames, captures, network namespaces, and the conformance suite.

pub mod allocations;
pub mod capture;
pub mod conformance;
pub mod frames;
pub mod guest;
pub mod hand;
pub mod heir;
pub mod host;
pub mod network;
pub mod peer;
pub mod softnic;
pub mod surface;

use std::time::{Duration, Instant};

/// Long enough for a loaded machine. It only turns a hang into a failure; no test depends on speed.
pub const PATIENCE: Duration = Duration::from_mins(2);

/// Repeats `condition` until it holds.
#[track_caller]
pub fn eventually(what: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < PATIENCE, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_micros(200));
    }
}

/// One of the counters of a port's device.
#[track_caller]
pub fn extra(port: &pollmode::Port, name: &str) -> u64 {
    port.stats().extra.iter().find(|(known, _)| known == name).unwrap().1
}

/// Ends the test, as skipped, unless the requirement is met. With `POLLMODE_NO_SKIP=1` that is a failure.
#[macro_export]
macro_rules! require {
    ($requirement:expr) => {
        match $requirement {
            Ok(met) => met,
            Err(missing) => return $crate::host::skip(&missing),
        }
    };
}
