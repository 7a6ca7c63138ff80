//! What virtual functions share. They get their settings by asking the driver of their physical function (PF).

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use crate::drivers::common::rate_limited_log::RateLimitedLog;
use crate::header::MacAddr;
use crate::{Error, Result};

/// Says that the PF does not answer.
pub(crate) fn no_answer() -> Error {
    Error::runtime("its physical function does not answer")
        .with_remedy("bring that up with `ip link set PF up`, and look at its host's `dmesg`")
}

/// Says that the PF will not let it have `mac`.
pub(crate) fn address_refused(mac: MacAddr) -> Error {
    Error::runtime(format!("its physical function refuses it the address {mac}"))
        .with_remedy("run `ip link set PF vf N trust on`, or ask for fewer addresses")
}

/// Makes `granted` into `wanted`, and has `change` add or remove each item. Removing comes first, since the PF has a limit.
pub(crate) fn follow<T: Copy + Ord>(
    granted: &mut BTreeSet<T>,
    wanted: &BTreeSet<T>,
    mut change: impl FnMut(T, bool) -> Result<()>,
) -> Result<()> {
    for item in &*granted - wanted {
        change(item, false)?;
        granted.remove(&item);
    }
    for item in wanted - granted {
        change(item, true)?;
        granted.insert(item);
    }
    Ok(())
}

/// Spaces out the attempts to reach a PF that is away. Each holds up the control thread, which other ports share.
#[derive(Default)]
pub(crate) struct Backoff(Option<(Instant, Error)>);

impl Backoff {
    const PAUSE: Duration = Duration::from_secs(2);

    /// Gives the last attempt's error, if it is too soon for another.
    pub(crate) fn check(&self) -> Result<()> {
        let recent = self.0.as_ref().filter(|(when, _)| when.elapsed() < Self::PAUSE);
        recent.map_or(Ok(()), |(_, error)| Err(error.clone()))
    }

    /// Notes an attempt's `outcome`. A port that heals by itself would not show a failure, so a repeated one is logged.
    pub(crate) fn note<T>(&mut self, outcome: Result<T>, log: &mut RateLimitedLog) -> Result<T> {
        if let (Err(error), Some(_)) = (&outcome, &self.0) {
            log.warn("it is still down", error);
        }
        self.0 = outcome.as_ref().err().map(|error| (Instant::now(), error.clone()));
        outcome
    }
}
