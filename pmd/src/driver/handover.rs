//! What a port's old queues leave to its new ones, so that a restart has no gap.

use std::any::Any;
use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use super::Ledger;
use crate::base::lock::lock;

/// The state of a queue that was closed for a restart: its frames, or a socket that still listens.
pub(crate) trait Predecessor: Any + Send {
    /// Whether it comes from a transmit queue.
    fn is_transmit(&self) -> bool {
        false
    }

    /// Whether only a device on the same kernel interface takes it, so that it can be offered to any.
    fn names_interface(&self) -> bool {
        false
    }

    /// Counts all that it has as lost, since no queue takes over.
    fn abandon(&mut self, ledger: &Ledger);
}

/// Each port has one. It outlasts the device, which a reload may replace.
#[derive(Clone, Default)]
pub(crate) struct Handover(Arc<Shared>);

#[derive(Default)]
struct Shared {
    is_restarting: AtomicBool,
    predecessors: Mutex<Vec<Box<dyn Predecessor>>>,
}

impl Handover {
    pub(crate) fn begin(&self) {
        self.0.is_restarting.store(true, Ordering::Relaxed);
    }

    /// Whether the port means to start again at once.
    pub(crate) fn is_restarting(&self) -> bool {
        self.0.is_restarting.load(Ordering::Relaxed)
    }

    pub(crate) fn leave(&self, predecessor: impl Predecessor) {
        lock(&self.0.predecessors).push(Box::new(predecessor));
    }

    /// Takes the predecessors of one type that are `wanted`, in the order in which they were left.
    pub(crate) fn take<T: Predecessor>(&self, wanted: impl Fn(&T) -> bool) -> Vec<T> {
        lock(&self.0.predecessors)
            .extract_if(.., |left| (&**left as &dyn Any).downcast_ref().is_some_and(&wanted))
            .filter_map(|left| Some(*(left as Box<dyn Any>).downcast().ok()?))
            .collect()
    }

    /// Ends the restart, and counts in `rx` and `tx` what no queue has taken over.
    pub(crate) fn end(&self, rx: &Ledger, tx: &Ledger) {
        self.end_side(false, rx);
        self.end_transmit(tx);
    }

    pub(crate) fn end_transmit(&self, ledger: &Ledger) {
        self.end_side(true, ledger);
    }

    pub(crate) fn is_same(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    fn end_side(&self, is_transmit: bool, ledger: &Ledger) {
        self.0.is_restarting.store(false, Ordering::Relaxed);
        let side: Vec<_> = lock(&self.0.predecessors)
            .extract_if(.., |left| left.is_transmit() == is_transmit)
            .collect();
        side.into_iter().for_each(|mut left| left.abandon(ledger));
    }

    /// Passes on what names an interface, which can so move into a bond or out of one.
    pub(crate) fn pass_interfaces_to(&self, other: &Self) {
        let named: Vec<_> =
            lock(&self.0.predecessors).extract_if(.., |left| left.names_interface()).collect();
        lock(&other.0.predecessors).extend(named);
    }

    /// Begins the restart of a `member` of this port's device. It ends with this one.
    pub(crate) fn include(&self, member: &Self) {
        member.begin();
        member.pass_interfaces_to(self);
        for is_transmit in [false, true] {
            self.leave(Included { handover: member.clone(), is_transmit });
        }
    }
}

struct Included {
    handover: Handover,
    is_transmit: bool,
}

impl Predecessor for Included {
    fn is_transmit(&self) -> bool {
        self.is_transmit
    }

    fn abandon(&mut self, ledger: &Ledger) {
        self.handover.end_side(self.is_transmit, ledger);
    }
}

impl fmt::Debug for Handover {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Handover").field("is_restarting", &self.is_restarting()).finish()
    }
}
