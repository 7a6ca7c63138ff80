//! A rate-limited log, so that a peer cannot flood us with warnings.

use std::fmt::Display;
use std::time::{Duration, Instant};

use crate::logging;

/// In each interval, a reason is logged once, and at most `MOST_REASONS` different ones are.
const INTERVAL: Duration = Duration::from_secs(10);
const MOST_REASONS: usize = 16;

pub(crate) struct RateLimitedLog {
    subject: String,
    recent: Vec<(String, Instant)>,
}

impl RateLimitedLog {
    pub(crate) fn new(subject: String) -> Self {
        Self { subject, recent: Vec::new() }
    }

    /// Logs what happened and why, unless the same reason was given lately.
    pub(crate) fn warn(&mut self, what: impl Display, why: &impl Display) {
        if self.is_new(why) {
            logging::warn!("{}: {what}: {why}", self.subject);
        }
    }

    /// Likewise for what is no fault.
    pub(crate) fn info(&mut self, what: impl Display, why: &impl Display) {
        if self.is_new(why) {
            logging::info!("{}: {what}: {why}", self.subject);
        }
    }

    fn is_new(&mut self, why: &impl Display) -> bool {
        let why = why.to_string();
        self.recent.retain(|(_, when)| when.elapsed() < INTERVAL);
        let is_new =
            self.recent.len() < MOST_REASONS && self.recent.iter().all(|(known, _)| *known != why);
        self.recent.extend(is_new.then(|| (why, Instant::now())));
        is_new
    }
}
