//! Telling systemd that we are ready, and alive. Without it, this does nothing.

use std::time::{Duration, Instant};

use pollmode::Result;
use sd_notify::NotifyState;

pub struct Systemd {
    /// How often the watchdog wants to hear from us, if there is one.
    period: Option<Duration>,
    fed: Instant,
}

impl Systemd {
    pub fn ready() -> Self {
        notify(NotifyState::Ready);
        Self { period: sd_notify::watchdog_enabled().map(|limit| limit / 4), fed: Instant::now() }
    }

    /// Only while the workers answer, so that systemd restarts a service whose worker has stalled.
    pub fn feed_watchdog(&mut self, check_health: impl FnOnce() -> Result<()>) {
        if self.period.is_some_and(|period| self.fed.elapsed() >= period) {
            self.fed = Instant::now();
            check_health()
                .map_or_else(|error| log::error!("{error}"), |()| notify(NotifyState::Watchdog));
        }
    }

    pub fn stopping() {
        notify(NotifyState::Stopping);
    }
}

fn notify(state: NotifyState<'_>) {
    sd_notify::notify(&[state])
        .unwrap_or_else(|error| log::warn!("cannot notify systemd: {error}"));
}
