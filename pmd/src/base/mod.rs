//! What every layer may use, and what knows nothing of ports.

pub(crate) mod busy_retry;
pub mod channel;
pub(crate) mod cpus;
pub(crate) mod error;
pub mod limits;
pub(crate) mod lock;
pub mod logging;
pub mod lookup;
pub(crate) mod notify;
pub(crate) mod output_file;
pub(crate) mod panics;
pub(crate) mod paths;
pub(crate) mod split_mix;
pub(crate) mod sysfs;
pub(crate) mod table;
