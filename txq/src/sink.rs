//! A transmit queue as the application sees it: a device's own, or a share of one.

use std::sync::Arc;

use pollmode_mbuf::sync::{Owner, TryLock};
use pollmode_mbuf::{Burst, Caches, DropReason, Ledger};

use crate::OffloadQueue;
use crate::shared::Producer;

/// Where one transmit queue's packets go.
pub struct Sink {
    route: TxPath,
    ledger: Arc<Ledger>,
}

/// Whether packets may wait in the ring into a shared queue, from which they are dropped if the queue dies or stops.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Buffering {
    /// They may, so the sender never waits for another's turn. This is for live traffic.
    On,
    /// What the device does not take stays with the sender. This is for a file's packets.
    Off,
}

/// A sink that flow rules send on too. It is empty while its queue is stopped.
///
/// Senders wait for each other's bursts, since a rule has no ring to leave live packets in.
pub type LockedSink = Arc<TryLock<Option<Sink>>>;

// A plain tag is quicker to test than a niche.
#[repr(u8)]
pub(crate) enum TxPath {
    Device(OffloadQueue),
    Shared(Producer),
    Locked(LockedSink),
}

#[inline(never)]
fn with_locked<R: Default>(locked: &LockedSink, call: impl FnOnce(&mut Sink) -> R) -> R {
    locked.take().as_mut().map(call).unwrap_or_default()
}

impl Sink {
    /// A queue that is the device's own.
    pub fn direct(device: OffloadQueue, ledger: Arc<Ledger>) -> Self {
        Self::new(TxPath::Device(device), ledger)
    }

    /// A way to `sink` for one of its senders.
    pub fn locked(sink: &LockedSink) -> Self {
        Self::new(TxPath::Locked(Arc::clone(sink)), Arc::default())
    }

    pub(crate) fn new(route: TxPath, ledger: Arc<Ledger>) -> Self {
        Self { route, ledger }
    }

    /// Takes packets from the front of `burst`, and leaves those that do not fit.
    #[inline]
    pub fn send(&mut self, burst: &mut Burst, caches: &mut Caches) {
        self.send_with(burst, caches, Buffering::On);
    }

    /// Likewise, with a choice of buffering.
    #[inline]
    pub fn send_with(&mut self, burst: &mut Burst, caches: &mut Caches, how: Buffering) {
        match &mut self.route {
            TxPath::Device(device) => device.send(burst, caches, &self.ledger),
            TxPath::Shared(producer) => producer.send(burst, caches, how),
            TxPath::Locked(sink) => with_locked(sink, |sink| sink.send_with(burst, caches, how)),
        }
    }

    /// Pushes on what was taken earlier, and frees what is done. Returns whether any may be left.
    #[inline]
    pub fn reap(&mut self, caches: &mut Caches) -> bool {
        match &mut self.route {
            TxPath::Device(device) => device.reap(caches, &self.ledger),
            TxPath::Shared(producer) => producer.reap(caches),
            TxPath::Locked(sink) => with_locked(sink, |sink| sink.reap(caches)),
        }
    }

    /// Drops and counts what waits for a shared queue, if the device has taken nothing for a second.
    #[inline]
    pub fn drop_buffered_if_dead(&mut self, caches: &mut Caches) {
        match &mut self.route {
            TxPath::Device(_) => {}
            TxPath::Shared(producer) => producer.drop_buffered_if_dead(caches),
            TxPath::Locked(sink) => with_locked(sink, |sink| sink.drop_buffered_if_dead(caches)),
        }
    }

    /// Drops what waits for a shared queue, and counts it as stopped. This waits for another sender's turn to end.
    pub fn drop_buffered(&mut self, caches: &mut Caches) {
        match &mut self.route {
            TxPath::Device(_) => {}
            TxPath::Shared(producer) => producer.drop_buffered(caches),
            TxPath::Locked(sink) => with_locked(sink, |sink| sink.drop_buffered(caches)),
        }
    }

    /// See [`Transmit::outlasts_sender`](crate::Transmit::outlasts_sender).
    pub fn outlasts_sender(&self) -> bool {
        matches!(&self.route, TxPath::Device(device) if device.outlasts_sender())
    }

    /// See [`Transmit::spooled`](crate::Transmit::spooled). This waits for another sender's turn to end.
    pub fn spooled(&mut self) -> u64 {
        match &mut self.route {
            TxPath::Device(device) => device.spooled(),
            TxPath::Shared(producer) => producer.spooled(),
            TxPath::Locked(sink) => with_locked(sink, Self::spooled),
        }
    }

    /// Likewise for a port's `queue`, which is empty while it is stopped.
    pub fn spooled_in(queue: &mut Owner<Option<Self>>) -> u64 {
        queue.enter(|sink| sink.as_mut().map(Self::spooled)).flatten().unwrap_or(0)
    }

    /// [Drains](crate::Transmit::drain) the device, unless other senders share it.
    pub fn drain(&mut self) {
        if let TxPath::Device(device) = &mut self.route {
            device.drain(&self.ledger);
        }
    }

    /// Why a port's `queue`, which is empty while it is stopped, did not take a packet.
    pub fn refusal_reason_of(queue: &mut Owner<Option<Self>>) -> DropReason {
        // The port has the queue only to stop or start it.
        queue.enter(|sink| Self::refusal_reason(sink.as_mut())).unwrap_or(DropReason::Stopped)
    }

    /// Likewise for the `sink` itself.
    pub fn refusal_reason(sink: Option<&mut Self>) -> DropReason {
        match sink.map(|sink| &mut sink.route) {
            Some(TxPath::Device(device)) => device.refusal_reason(),
            Some(TxPath::Shared(producer)) => producer.refusal_reason(),
            Some(TxPath::Locked(sink)) => Self::refusal_reason(sink.take().as_mut()),
            None => DropReason::Stopped,
        }
    }

    /// Like [`reap`](Self::reap), but exact: it waits for another sender's turn to end, and counts what a
    /// peer has yet to take.
    pub fn has_backlog(&mut self, caches: &mut Caches) -> bool {
        match &mut self.route {
            TxPath::Device(device) => device.reap(caches, &self.ledger) || device.awaits_peer(),
            TxPath::Shared(producer) => producer.has_backlog(caches),
            TxPath::Locked(sink) => with_locked(sink, |sink| sink.has_backlog(caches)),
        }
    }
}

impl Drop for Sink {
    /// Counts what never left. A shared queue does that once its last sender is gone.
    fn drop(&mut self) {
        if let TxPath::Device(device) = &mut self.route {
            device.close(&self.ledger);
        }
    }
}
