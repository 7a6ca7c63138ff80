//! The ports that a receive queue's rules send to.

use std::sync::Arc;

use pollmode_mbuf::capture_tap::CaptureTaps;
use pollmode_mbuf::{Burst, Caches, Ledger, MAX_BURST, Mbuf};

/// A port's output, as any receive queue may use it. Its methods run in the poll loop.
pub trait Redirect: Send + Sync {
    /// Takes all of `burst`. What finds no room waits if it `is_patient`, and is otherwise dropped and counted.
    fn send(&self, burst: &mut Burst, is_patient: bool, caches: &mut Caches);

    /// Pushes on what was sent earlier.
    fn flush(&self, caches: &mut Caches) -> Progress;
}

/// How far the packets that were redirected have come.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Progress {
    /// They have left.
    #[default]
    Done,
    /// The port has taken them all.
    InFlight,
    /// Some wait for room.
    Waiting,
}

/// Each port that the rules name, by its id, in order.
pub type Targets = Vec<(u16, Arc<dyn Redirect>)>;

pub(crate) struct Redirects {
    targets: Targets,
    is_patient: bool,
    pub(crate) progress: Progress,
    /// A run of packets for the port `staged_for`.
    staged: Burst,
    staged_for: u16,
}

impl Redirects {
    pub(crate) fn new(targets: Targets, is_patient: bool) -> Self {
        // The queue that this replaces may have left packets there.
        let progress = Progress::Waiting;
        Self { targets, is_patient, progress, staged: Burst::new(MAX_BURST), staged_for: 0 }
    }

    pub(crate) fn stage(&mut self, port: u16, packet: Mbuf, caches: &mut Caches, ledger: &Ledger) {
        if port != self.staged_for {
            self.send(caches, ledger);
            self.staged_for = port;
        }
        let pushed = self.staged.push(packet);
        debug_assert!(pushed.is_ok(), "no burst is longer");
    }

    /// Sends what is staged, which counts in `ledger` as received.
    pub(crate) fn send(&mut self, caches: &mut Caches, ledger: &Ledger) {
        if self.staged.is_empty() {
            return;
        }
        CaptureTaps::of(ledger).on_receive(&self.staged);
        ledger.passed(self.staged.len(), self.staged.tally().bytes);
        let place = self.targets.partition_point(|&(port, _)| port < self.staged_for);
        self.targets[place].1.send(&mut self.staged, self.is_patient, caches);
        // The next flush will tell.
        self.progress = Progress::Waiting;
    }

    /// Returns whether the queue may be read, which a file may not while packets wait for room.
    pub(crate) fn flush(&mut self, caches: &mut Caches) -> bool {
        if self.progress != Progress::Done {
            let each = self.targets.iter().map(|(_, target)| target.flush(caches));
            self.progress = each.max().unwrap_or_default();
        }
        !self.is_patient || self.progress != Progress::Waiting
    }
}
