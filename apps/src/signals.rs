//! Signals. A handler only sets a flag, so that one may come at any moment.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use pollmode::{Error, Result};
use signal_hook::consts::{SIGALRM, SIGHUP, SIGINT, SIGTERM, SIGUSR1, SIGUSR2, SIGXFSZ};
use signal_hook::flag;

/// Whether the user has asked the program to end.
pub struct Interruption(Arc<AtomicBool>);

impl Interruption {
    /// From now on SIGINT or SIGTERM is a request to end, and a second one ends the process at once.
    pub fn catch() -> Result<Self> {
        let (requested, unheeded) = (Arc::default(), Arc::default());
        let register = || {
            for signal in [SIGINT, SIGTERM] {
                flag::register_conditional_default(signal, Arc::clone(&requested))?;
                flag::register(signal, Arc::clone(&requested))?;
            }
            // Left alone, these would kill the process with its totals unprinted.
            [SIGHUP, SIGUSR1, SIGUSR2, SIGALRM, SIGXFSZ]
                .into_iter()
                .try_for_each(|signal| flag::register(signal, Arc::clone(&unheeded)).map(drop))
        };
        register().map_err(|error| Error::runtime(format!("cannot catch signals: {error}")))?;
        Ok(Self(requested))
    }

    pub fn is_requested(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }
}
