//! Failed calls.

use std::ffi::c_int;
use std::io;

/// The result of a verbs call.
pub type Result<T> = std::result::Result<T, Error>;

/// Which call failed, and how. Making one does not allocate.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{step} failed: {}", io::Error::from_raw_os_error(*.errno))]
pub struct Error {
    /// The name of the call.
    pub step: &'static str,
    /// The system's reason.
    pub errno: c_int,
}

impl Error {
    /// For a call that has just failed, leaving its reason in `errno`.
    pub(crate) fn last(step: &'static str) -> Self {
        Self { step, errno: io::Error::last_os_error().raw_os_error().unwrap_or(libc::EIO) }
    }

    /// For a call that returns 0, a reason, or -1 with the reason in `errno`.
    pub(crate) fn check(step: &'static str, status: c_int) -> Result<()> {
        match status {
            0 => Ok(()),
            -1 => Err(Self::last(step)),
            errno => Err(Self { step, errno: errno.abs() }),
        }
    }
}
