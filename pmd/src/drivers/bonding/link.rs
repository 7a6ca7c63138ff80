//! Whether a member's link may be used, after the delays that keep a flapping one out.

use std::time::Instant;

use super::options::Options;

#[derive(Default)]
pub(super) struct Link {
    pub(super) has_carrier: bool,
    pub(super) is_usable: bool,
    /// When the carrier last changed. The first that it gets is no change, and is used at once.
    changed_at: Option<Instant>,
    was_ever_up: bool,
    pub(super) changes: u64,
}

impl Link {
    pub(super) fn follow(&mut self, has_carrier: bool, options: &Options, now: Instant) {
        if std::mem::replace(&mut self.has_carrier, has_carrier) != has_carrier
            && std::mem::replace(&mut self.was_ever_up, true)
        {
            (self.changed_at, self.changes) = (Some(now), self.changes + 1);
        }
        let delay = if has_carrier { options.up_delay } else { options.down_delay };
        if self.changed_at.is_none_or(|changed| now - changed >= delay) {
            self.is_usable = has_carrier;
        }
    }

    /// For a bond that was stopped.
    pub(super) fn forget(&mut self) {
        *self = Self { changes: self.changes, ..Self::default() };
    }
}
