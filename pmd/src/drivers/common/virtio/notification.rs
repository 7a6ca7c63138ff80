//! Notifications (kicks and interrupts), and their suppression.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU16, AtomicU32, fence};

use super::packed::WrapCounter;
use crate::Sleeper;
use crate::driver::interrupt::Interrupt;
use crate::driver::shared::Window;

/// Wakes the peer.
pub(crate) type Notify = Arc<dyn Fn() + Send + Sync>;

/// How the two sides of a ring notify each other. A side without a notifier must poll.
#[derive(Default)]
pub(crate) struct Notifiers {
    pub(crate) outgoing: Option<Notify>,
    pub(crate) incoming: Option<Interrupt>,
}

impl Notifiers {
    pub(crate) fn of_events(outgoing: Option<Interrupt>, incoming: Option<Interrupt>) -> Self {
        Self { outgoing: outgoing.map(|event| Arc::new(move || event.raise()) as Notify), incoming }
    }
}

/// The fields in which each side enables notifications (sections 2.7.7, 2.7.10 and 2.8.10).
pub(super) enum SuppressionFields {
    /// `VIRTQ_AVAIL_F_NO_INTERRUPT` and `VIRTQ_USED_F_NO_NOTIFY`.
    Flag { own: Window<AtomicU16>, peer: Window<AtomicU16> },
    /// `used_event` and `avail_event`.
    EventIndex { own: Window<AtomicU16>, peer: Window<AtomicU16> },
    /// A packed ring's event suppression structures: a position in the low half, and flags in the high half.
    /// Our flags never refer to our position, so that holds `filler`.
    Packed { own: Window<AtomicU32>, peer: Window<AtomicU32>, wrap: WrapCounter, filler: u16 },
}

const ALWAYS: u32 = 0;
const NEVER: u32 = 1;
const AT_DESCRIPTOR: u32 = 2;

pub(crate) struct EventSuppression {
    fields: SuppressionFields,
    notifiers: Notifiers,
    is_enabled: bool,
}

impl EventSuppression {
    pub(super) fn new(fields: SuppressionFields, notifiers: Notifiers, next: u16) -> Self {
        let mut events = Self { fields, notifiers, is_enabled: true };
        events.disable_notifications(next);
        events
    }

    fn request(&mut self, is_enabled: bool, next: u16) {
        self.is_enabled = is_enabled;
        match &self.fields {
            SuppressionFields::Flag { own, .. } => {
                own[0].store(u16::from(!is_enabled).to_le(), Relaxed);
            }
            // An event index cannot be turned off. One just behind us notifies only once in 65,536 entries.
            SuppressionFields::EventIndex { own, .. } => {
                own[0].store(next.wrapping_sub((!is_enabled).into()).to_le(), Relaxed);
            }
            SuppressionFields::Packed { own, filler, .. } => {
                let flags = if is_enabled { ALWAYS } else { NEVER };
                own[0].store((flags << 16 | u32::from(*filler)).to_le(), Relaxed);
            }
        }
    }

    pub(super) fn enable_notifications(&mut self, next: u16, sleeper: &mut Sleeper) {
        self.request(true, next);
        match &self.notifiers.incoming {
            Some(interrupt) => interrupt.arm(sleeper),
            None => sleeper.back_off(),
        }
        // Pairs with the peer's fence in `notify_if_wanted`: it sees that notifications are on, or we see what it wrote.
        fence(SeqCst);
    }

    #[inline(always)]
    pub(super) fn disable_notifications(&mut self, next: u16) {
        if self.is_enabled {
            self.request(false, next);
        }
    }

    /// Notifies the peer, if it asked for that for a position in `old..new`. Those positions are published.
    #[inline(always)]
    pub(super) fn notify_if_wanted(&self, old: u16, new: u16) {
        fence(SeqCst);
        let is_wanted = match &self.fields {
            SuppressionFields::Flag { peer, .. } => u16::from_le(peer[0].load(Relaxed)) & 1 == 0,
            SuppressionFields::EventIndex { peer, .. } => {
                u16::from_le(peer[0].load(Relaxed)).wrapping_sub(old) < new.wrapping_sub(old)
            }
            SuppressionFields::Packed { peer, wrap, .. } => {
                let request = u32::from_le(peer[0].load(Relaxed));
                match request >> 16 & 3 {
                    NEVER => false,
                    AT_DESCRIPTOR => wrap.decode(request as u16).is_none_or(|position| {
                        wrap.distance(old, position) < wrap.distance(old, new)
                    }),
                    _ => true,
                }
            }
        };
        if is_wanted {
            self.notify();
        }
    }

    /// Notifies the peer, even if it has suppressed notifications.
    pub(crate) fn notify(&self) {
        self.notifiers.outgoing.iter().for_each(|notify| notify());
    }
}
