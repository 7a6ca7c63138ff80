//! The egress rules of one of a device's transmit queues.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use pollmode_mbuf::sync::{Held, TryLock};
use pollmode_rss::flow::{Hits, Matcher};

/// Shared by the queue and its port.
#[derive(Default)]
pub struct EgressRules {
    is_active: AtomicBool,
    state: TryLock<EgressState>,
}

/// The rules, and what they have counted on this queue.
#[derive(Default)]
pub struct EgressState {
    pub(crate) matcher: Option<Arc<Matcher>>,
    /// By the slot of the rule.
    pub hits: Vec<Hits>,
}

impl EgressRules {
    /// Replaces the rules, and runs `also` on the hits before the queue sends again.
    pub fn set(&self, matcher: Option<&Arc<Matcher>>, also: impl FnOnce(&mut [Hits])) {
        let mut state = self.hold();
        let slots = state.hits.len().max(matcher.map_or(0, |matcher| matcher.slots()));
        state.hits.resize(slots, Hits::default());
        state.matcher = matcher.cloned();
        also(&mut state.hits);
        self.is_active.store(matcher.is_some(), Ordering::Relaxed);
    }

    /// The queue waits while its port has this. Were it to take nothing meanwhile, live packets would be lost.
    pub fn hold(&self) -> Held<'_, EgressState> {
        self.state.take()
    }

    #[inline(always)]
    pub(crate) fn is_active(&self) -> bool {
        self.is_active.load(Ordering::Relaxed)
    }
}
