//! What pollmode's tests share: frames, captures, network namespaces, and the conformance suite.

pub mod allocations;
pub mod azure;
pub mod capture;
pub mod forked_child;
pub mod frames;
pub mod guest;
pub mod host;
pub mod network;
pub mod peer;
pub mod softnic;
pub mod softvf;
pub mod surface;
pub mod test_port;
pub mod tshark;
pub mod tunnels;

use std::io;

pub use pollmode::testkit::conformance::{self, TIMEOUT, eventually};

/// Repeats a call that a signal has interrupted. The kernel never restarts one on a socket that has a timeout, and
/// the end of any test's child process can interrupt it.
pub fn uninterrupted<T, E: Into<io::Error>>(
    mut call: impl FnMut() -> Result<T, E>,
) -> io::Result<T> {
    loop {
        match call().map_err(Into::into) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            outcome => return outcome,
        }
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

/// The conformance suite on a `Requirement<Rig>`. Its tests are skipped unless that is met.
#[macro_export]
macro_rules! conformance {
    ($name:ident, $rig:expr $(, $manner:ident)?) => {
        pollmode::testkit::conformance_tests!($name, $crate::require!($rig) $(, $manner)?);
    };
}
