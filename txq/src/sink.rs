//! A transmit queue as the application sees it: a device's own, or a share of one.

use std::sync::Arc;

use pollmode_mbuf::{Burst, Caches, Ledger};

use crate::Outlet;
use crate::funnel::Mouth;

/// Where one transmit queue's packets go.
pub struct Sink {
    route: Route,
    ledger: Arc<Ledger>,
}

pub(crate) enum Route {
    Device(Outlet),
    Funnel(Mouth),
}

impl Sink {
    /// A queue that is the device's own.
    pub fn direct(outlet: Outlet, ledger: Arc<Ledger>) -> Self {
        Self::new(Route::Device(outlet), ledger)
    }

    pub(crate) fn new(route: Route, ledger: Arc<Ledger>) -> Self {
        Self { route, ledger }
    }

    /// Takes packets from the front of `burst`, and leaves those that do not fit.
    #[inline]
    pub fn send(&mut self, burst: &mut Burst, caches: &mut Caches) {
        match &mut self.route {
            Route::Device(outlet) => outlet.send(burst, caches, &self.ledger),
            Route::Funnel(mouth) => mouth.send(burst, caches),
        }
    }

    /// Pushes on what was taken earlier, and frees what is done. Returns whether any may be left.
    #[inline]
    pub fn reap(&mut self, caches: &mut Caches) -> bool {
        match &mut self.route {
            Route::Device(outlet) => outlet.reap(caches, &self.ledger),
            Route::Funnel(mouth) => mouth.reap(caches),
        }
    }

    /// Drops and counts what waits in a funnel, if the device has taken nothing for a second.
    #[inline]
    pub fn abandon_if_dead(&mut self, caches: &mut Caches) {
        if let Route::Funnel(mouth) = &mut self.route {
            mouth.abandon_if_dead(caches);
        }
    }

    /// See [`Transmit::is_link_down`](crate::Transmit::is_link_down).
    pub fn is_link_down(&mut self) -> bool {
        match &mut self.route {
            Route::Device(outlet) => outlet.is_link_down(),
            Route::Funnel(mouth) => mouth.is_link_down(),
        }
    }

    /// Like [`reap`](Self::reap), but waits for another sender's turn to end, and so is exact.
    pub fn has_backlog(&mut self, caches: &mut Caches) -> bool {
        match &mut self.route {
            Route::Device(outlet) => outlet.reap(caches, &self.ledger),
            Route::Funnel(mouth) => mouth.has_backlog(caches),
        }
    }
}

impl Drop for Sink {
    /// Counts what never left. A funnel does that once its last sender is gone.
    fn drop(&mut self) {
        if let Route::Device(outlet) = &mut self.route {
            outlet.close(&self.ledger);
        }
    }
}
