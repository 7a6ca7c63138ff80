//! Several senders on one transmit queue. Each fills a ring of its own, and whichever wins a try-lock
//! empties all the rings into the queue.

use std::sync::Arc;
use std::time::{Duration, Instant};

use pollmode_mbuf::sync::{Held, Owner, TryLock};
use pollmode_mbuf::{Burst, Caches, Counter, DropReason, Ledger, ring};

use crate::sink::{Buffering, Sink, TxPath};
use crate::{OffloadQueue, STAGED_BURST};

/// An output that has taken nothing for this long is dead.
pub const DEAD_AFTER: Duration = Duration::from_secs(1);

/// Shares `device` among one sink for each ledger, through a ring whose depth `depth_of` gives for its position.
pub fn share_device(
    device: OffloadQueue,
    ledgers: &[Arc<Ledger>],
    depth_of: impl Fn(usize) -> usize,
) -> Vec<Sink> {
    sinks_for(Target::Device(device), ledgers, depth_of).into_iter().map(|(sink, _)| sink).collect()
}

/// Likewise for a port's `queue`, which counts in a ledger of its own, `taken`. With each sink comes
/// the count of the packets that it took and that were dropped later.
pub fn share(
    queue: Owner<Option<Sink>>,
    taken: Arc<Ledger>,
    ledgers: &[Arc<Ledger>],
    depth: usize,
) -> Vec<(Sink, Arc<Counter>)> {
    sinks_for(Target::Queue { queue, drops_seen: taken.total_dropped(), taken }, ledgers, |_| depth)
}

fn sinks_for(
    target: Target,
    ledgers: &[Arc<Ledger>],
    depth_of: impl Fn(usize) -> usize,
) -> Vec<(Sink, Arc<Counter>)> {
    let (rings, senders): (Vec<_>, Vec<_>) = ledgers
        .iter()
        .enumerate()
        .map(|(nth, ledger)| {
            let ((producer, ring), lost) = (ring::new(depth_of(nth)), Arc::<Counter>::default());
            ((producer, Arc::clone(&lost)), SenderRing { ring, ledger: Arc::clone(ledger), lost })
        })
        .unzip();
    let drain = Arc::new(TryLock::new(Drain {
        target,
        senders,
        turn: 0,
        taken: Burst::new(STAGED_BURST),
        stuck_since: None,
    }));
    let sink = |(sender, ((ring, lost), ledger))| {
        let producer = Producer {
            sender,
            ring,
            drain: Arc::clone(&drain),
            refusal_reason: DropReason::QueueFull,
        };
        (Sink::new(TxPath::Shared(producer), Arc::clone(ledger)), lost)
    };
    rings.into_iter().zip(ledgers).enumerate().map(sink).collect()
}

struct Drain {
    target: Target,
    senders: Vec<SenderRing>,
    /// The sender whose packets were sent last, and are in `taken`.
    turn: usize,
    taken: Burst,
    stuck_since: Option<Instant>,
}

struct SenderRing {
    ring: ring::Consumer,
    /// Only the lock's holder records what became of this sender's packets, here and in `lost`.
    ledger: Arc<Ledger>,
    lost: Arc<Counter>,
}

/// The queue that the senders share.
enum Target {
    Device(OffloadQueue),
    /// It is empty while it is stopped.
    Queue {
        queue: Owner<Option<Sink>>,
        taken: Arc<Ledger>,
        drops_seen: u64,
    },
}

impl Target {
    fn send(
        &mut self,
        burst: &mut Burst,
        caches: &mut Caches,
        sender: &SenderRing,
        how: Buffering,
    ) {
        match self {
            Self::Device(device) => device.send(burst, caches, &sender.ledger),
            Self::Queue { queue, .. } => {
                queue.enter(|sink| sink.as_mut().map(|sink| sink.send_with(burst, caches, how)));
                self.charge_drops(sender);
            }
        }
    }

    fn reap(&mut self, caches: &mut Caches, sender: &SenderRing) -> bool {
        match self {
            Self::Device(device) => device.reap(caches, &sender.ledger),
            Self::Queue { queue, .. } => {
                let is_busy =
                    queue.enter(|sink| sink.as_mut().is_some_and(|sink| sink.reap(caches)));
                self.charge_drops(sender);
                is_busy.unwrap_or(true)
            }
        }
    }

    fn has_backlog(&mut self, caches: &mut Caches, sender: &SenderRing) -> bool {
        match self {
            Self::Device(device) => device.reap(caches, &sender.ledger) || device.awaits_peer(),
            Self::Queue { queue, .. } => {
                let has_backlog =
                    queue.enter(|sink| sink.as_mut().is_some_and(|sink| sink.has_backlog(caches)));
                self.charge_drops(sender);
                has_backlog.unwrap_or(true)
            }
        }
    }

    /// Counts the queue's new drops against `sender`, which was the last to send.
    fn charge_drops(&mut self, sender: &SenderRing) {
        if let Self::Queue { taken, drops_seen, .. } = self {
            let drops = taken.total_dropped();
            sender.lost.add(drops - std::mem::replace(drops_seen, drops));
        }
    }

    fn refusal_reason(&mut self) -> DropReason {
        match self {
            Self::Device(device) => device.refusal_reason(),
            Self::Queue { queue, .. } => Sink::refusal_reason_of(queue),
        }
    }
}

impl Drain {
    /// Sends what is in each ring, until the queue is full. Returns whether it took everything.
    fn drain(&mut self, caches: &mut Caches) -> bool {
        if !self.send_taken(caches) {
            return false;
        }
        for _ in 0..self.senders.len() {
            self.turn = (self.turn + 1) % self.senders.len();
            // No more than is there now, so that a busy sender cannot keep this thread for ever.
            for _ in 0..self.senders[self.turn].ring.waiting().div_ceil(STAGED_BURST) {
                self.senders[self.turn].ring.receive(&mut self.taken);
                if !self.send_taken(caches) {
                    return false;
                }
            }
        }
        true
    }

    fn reap(&mut self, caches: &mut Caches) -> bool {
        let drained = self.drain(caches);
        self.target.reap(caches, &self.senders[self.turn]) || !drained
    }

    fn send_taken(&mut self, caches: &mut Caches) -> bool {
        if !self.taken.is_empty() {
            let offered = self.taken.len();
            self.target.send(&mut self.taken, caches, &self.senders[self.turn], Buffering::On);
            self.stuck_since = (self.taken.len() == offered)
                .then(|| self.stuck_since.unwrap_or_else(Instant::now));
        }
        self.taken.is_empty()
    }

    /// Drops and counts what waits in one sender's ring.
    fn clear(&mut self, sender: usize, reason: DropReason, caches: &mut Caches) {
        let (SenderRing { ring, ledger, lost }, mut burst) =
            (&mut self.senders[sender], Burst::new(STAGED_BURST));
        if self.turn == sender {
            burst.take_from(&mut self.taken, STAGED_BURST);
        }
        while ring.receive(&mut burst) > 0 || !burst.is_empty() {
            ledger.dropped_packets(reason, &burst);
            lost.add(burst.len() as u64);
            caches.free(&mut burst);
        }
    }
}

impl Drop for Drain {
    fn drop(&mut self) {
        for sender in &mut self.senders {
            sender.ledger.dropped(DropReason::Stopped, sender.ring.discard());
        }
        if let Some(sender) = self.senders.get(self.turn) {
            sender.ledger.dropped(DropReason::Stopped, self.taken.len());
            if let Target::Device(device) = &mut self.target {
                device.close(&sender.ledger);
            }
        }
    }
}

/// One sender's ring into the shared queue.
pub(crate) struct Producer {
    sender: usize,
    ring: ring::Producer,
    drain: Arc<TryLock<Drain>>,
    /// The last answer, for when another sender has the lock.
    refusal_reason: DropReason,
}

impl Producer {
    #[inline(never)]
    pub(crate) fn send(&mut self, burst: &mut Burst, caches: &mut Caches, how: Buffering) {
        if how == Buffering::Off {
            return self.send_unbuffered(burst, caches);
        }
        self.ring.send(burst);
        while self.drain.try_take().is_some_and(|mut drain| drain.drain(caches))
            && self.ring.send(burst) > 0
        {}
    }

    fn send_unbuffered(&mut self, burst: &mut Burst, caches: &mut Caches) {
        let Some(mut held) = self.drain.try_take() else { return };
        let drain = &mut *held;
        if drain.drain(caches) {
            drain.turn = self.sender;
            drain.target.send(burst, caches, &drain.senders[self.sender], Buffering::Off);
        }
    }

    #[inline(never)]
    pub(crate) fn reap(&mut self, caches: &mut Caches) -> bool {
        // Whoever holds the lock may have passed this sender's ring already, so report it as busy.
        self.drain.try_take().is_none_or(|mut drain| drain.reap(caches))
    }

    #[inline(never)]
    pub(crate) fn drop_buffered_if_dead(&mut self, caches: &mut Caches) {
        let is_dead = |drain: &Held<'_, Drain>| {
            drain.stuck_since.is_some_and(|since| since.elapsed() > DEAD_AFTER)
        };
        if let Some(mut drain) = self.drain.try_take().filter(is_dead) {
            let reason = drain.target.refusal_reason();
            drain.clear(self.sender, reason, caches);
        }
    }

    pub(crate) fn drop_buffered(&mut self, caches: &mut Caches) {
        self.drain.take().clear(self.sender, DropReason::Stopped, caches);
    }

    pub(crate) fn refusal_reason(&mut self) -> DropReason {
        if let Some(mut drain) = self.drain.try_take() {
            self.refusal_reason = drain.target.refusal_reason();
        }
        self.refusal_reason
    }

    pub(crate) fn spooled(&mut self) -> u64 {
        match &mut self.drain.take().target {
            Target::Device(device) => device.spooled(),
            Target::Queue { queue, .. } => Sink::spooled_in(queue),
        }
    }

    pub(crate) fn has_backlog(&mut self, caches: &mut Caches) -> bool {
        let drain = &mut *self.drain.take();
        self.refusal_reason = drain.target.refusal_reason();
        let drained = drain.drain(caches);
        drain.target.has_backlog(caches, &drain.senders[drain.turn]) || !drained
    }
}
