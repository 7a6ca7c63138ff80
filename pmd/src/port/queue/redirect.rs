//! A transmit queue as the target of flow rules.

use std::collections::VecDeque;
use std::sync::Arc;

use pollmode_mbuf::Ledger;
use pollmode_mbuf::sync::TryLock;
use pollmode_rxq::{Progress, Redirect};
use pollmode_txq::{Buffering, LockedSink, Sink};

use super::FileOutput;
use crate::{Burst, Caches, DropReason, MAX_BURST, Mbuf};

/// Shared by the queue's port, and every receive queue whose rules send to it.
pub(crate) struct RuleTarget {
    pub(super) sink: LockedSink,
    taken: Arc<Ledger>,
    file_output: Arc<FileOutput>,
    /// Only the holder of `files` writes this.
    refused: Arc<Ledger>,
    files: TryLock<FilePackets>,
}

/// The packets of files and rings, which wait for room. Their queues are not read meanwhile.
struct FilePackets {
    first: Burst,
    rest: VecDeque<Mbuf>,
    sent: u64,
    dropped: u64,
    /// What the queue had lost before it became a target.
    earlier_drops: u64,
    recorded_loss: u64,
}

impl RuleTarget {
    pub(super) fn new(
        taken: &Arc<Ledger>,
        refused: &Arc<Ledger>,
        file_output: &Arc<FileOutput>,
    ) -> Self {
        Self {
            sink: LockedSink::default(),
            taken: Arc::clone(taken),
            file_output: Arc::clone(file_output),
            refused: Arc::clone(refused),
            files: TryLock::new(FilePackets {
                first: Burst::new(MAX_BURST),
                rest: VecDeque::with_capacity(8 * MAX_BURST),
                sent: 0,
                dropped: 0,
                earlier_drops: lost(taken),
                recorded_loss: 0,
            }),
        }
    }

    /// Drops what waits, and counts it as stopped.
    pub(super) fn clear(&self) {
        self.drop_waiting(&mut self.files.take(), DropReason::Stopped, &mut Caches::default());
    }

    fn drop_waiting(&self, files: &mut FilePackets, reason: DropReason, caches: &mut Caches) {
        while files.refill() {
            files.dropped += files.first.len() as u64;
            self.refused.dropped_packets(reason, &files.first);
            caches.free(&mut files.first);
        }
        self.record_loss(files);
    }

    /// A device does not say whose packet it dropped, so its drops count against the files.
    fn record_loss(&self, files: &mut FilePackets) {
        let lost = files.dropped + (lost(&self.taken) - files.earlier_drops).min(files.sent);
        self.file_output.record(files.sent, lost, &mut files.recorded_loss);
    }
}

fn lost(ledger: &Ledger) -> u64 {
    let counts = ledger.counts();
    counts.total_dropped() - counts.dropped(DropReason::Rule)
}

impl FilePackets {
    /// Returns whether any packet waits.
    fn refill(&mut self) -> bool {
        for packet in self.rest.drain(..self.first.room().min(self.rest.len())) {
            let pushed = self.first.push(packet);
            debug_assert!(pushed.is_ok(), "there was room");
        }
        !self.first.is_empty()
    }
}

impl Redirect for RuleTarget {
    fn send(&self, burst: &mut Burst, is_patient: bool, caches: &mut Caches) {
        let mut files = self.files.take();
        if is_patient {
            return files.rest.extend(burst.drain());
        }
        let mut sink = self.sink.take();
        sink.iter_mut().for_each(|sink| sink.send(burst, caches));
        if !burst.is_empty() {
            self.refused.dropped_packets(Sink::refusal_reason(sink.as_mut()), burst);
            caches.free(burst);
        }
    }

    fn flush(&self, caches: &mut Caches) -> Progress {
        let (files, mut sink) = (&mut *self.files.take(), self.sink.take());
        while files.refill() {
            let offered = files.first.len();
            sink.iter_mut()
                .for_each(|sink| sink.send_with(&mut files.first, caches, Buffering::Off));
            files.sent += (offered - files.first.len()) as u64;
            if !files.first.is_empty() {
                break;
            }
        }
        let is_busy = sink.as_mut().is_some_and(|sink| sink.reap(caches));
        if self.file_output.is_given_up() {
            self.drop_waiting(files, Sink::refusal_reason(sink.as_mut()), caches);
        } else if files.sent > 0 {
            self.record_loss(files);
        }
        match (files.first.is_empty(), is_busy) {
            (false, _) => Progress::Waiting,
            (true, true) => Progress::InFlight,
            (true, false) => Progress::Done,
        }
    }
}
