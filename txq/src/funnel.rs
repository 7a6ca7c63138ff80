//! Several senders on one transmit queue. Each fills a ring of its own, and whichever gets the token
//! empties all the rings into the device.

use std::sync::Arc;
use std::time::{Duration, Instant};

use pollmode_mbuf::sync::{Held, Token};
use pollmode_mbuf::{Burst, Caches, DropReason, Ledger, ring};

use crate::sink::{Route, Sink};
use crate::{Outlet, STAGED_BURST};

/// An output that has taken nothing for this long is dead.
pub const DEAD_AFTER: Duration = Duration::from_secs(1);

/// Shares `outlet` among one sink for each ledger, through rings that are `depth` packets deep.
pub fn funnel(outlet: Outlet, ledgers: &[Arc<Ledger>], depth: usize) -> Vec<Sink> {
    let (producers, lanes): (Vec<_>, Vec<_>) = ledgers
        .iter()
        .map(|ledger| {
            let (producer, ring) = ring::new(depth);
            (producer, Lane { ring, ledger: Arc::clone(ledger) })
        })
        .unzip();
    let neck = Arc::new(Token::new(Neck {
        outlet,
        lanes,
        turn: 0,
        taken: Burst::new(STAGED_BURST),
        stuck_since: None,
    }));
    let mouth = |(lane, ring)| Route::Funnel(Mouth { lane, ring, neck: Arc::clone(&neck) });
    producers
        .into_iter()
        .enumerate()
        .zip(ledgers)
        .map(|(ring, ledger)| Sink::new(mouth(ring), Arc::clone(ledger)))
        .collect()
}

struct Neck {
    outlet: Outlet,
    lanes: Vec<Lane>,
    /// The lane that `taken` came from.
    turn: usize,
    taken: Burst,
    stuck_since: Option<Instant>,
}

struct Lane {
    ring: ring::Consumer,
    /// Only the token's holder records what the device did with this lane's packets.
    ledger: Arc<Ledger>,
}

impl Neck {
    /// Sends what is in each ring, until the device is full. Returns whether it took everything.
    fn drain(&mut self, caches: &mut Caches) -> bool {
        if !self.send_taken(caches) {
            return false;
        }
        for _ in 0..self.lanes.len() {
            self.turn = (self.turn + 1) % self.lanes.len();
            // No more than is there now, so that a busy sender cannot keep this thread for ever.
            for _ in 0..self.lanes[self.turn].ring.waiting().div_ceil(STAGED_BURST) {
                self.lanes[self.turn].ring.receive(&mut self.taken);
                if !self.send_taken(caches) {
                    return false;
                }
            }
        }
        true
    }

    fn reap(&mut self, caches: &mut Caches) -> bool {
        let drained = self.drain(caches);
        self.outlet.reap(caches, &self.lanes[self.turn].ledger) || !drained
    }

    fn send_taken(&mut self, caches: &mut Caches) -> bool {
        if !self.taken.is_empty() {
            let offered = self.taken.len();
            self.outlet.send(&mut self.taken, caches, &self.lanes[self.turn].ledger);
            self.stuck_since = (self.taken.len() == offered)
                .then(|| self.stuck_since.unwrap_or_else(Instant::now));
        }
        self.taken.is_empty()
    }
}

impl Drop for Neck {
    fn drop(&mut self) {
        for lane in &mut self.lanes {
            lane.ledger.dropped(DropReason::Stopped, lane.ring.discard());
        }
        if let Some(lane) = self.lanes.get(self.turn) {
            lane.ledger.dropped(DropReason::Stopped, self.taken.len());
            self.outlet.close(&lane.ledger);
        }
    }
}

/// One sender's way into the funnel.
pub(crate) struct Mouth {
    lane: usize,
    ring: ring::Producer,
    neck: Arc<Token<Neck>>,
}

impl Mouth {
    #[inline(never)]
    pub(crate) fn send(&mut self, burst: &mut Burst, caches: &mut Caches) {
        self.ring.send(burst);
        while self.neck.try_take().is_some_and(|mut neck| neck.drain(caches))
            && self.ring.send(burst) > 0
        {}
    }

    #[inline(never)]
    pub(crate) fn reap(&mut self, caches: &mut Caches) -> bool {
        // Whoever holds the token may have passed this lane already, so it takes another look.
        self.neck.try_take().is_none_or(|mut neck| neck.reap(caches))
    }

    #[inline(never)]
    pub(crate) fn abandon_if_dead(&mut self, caches: &mut Caches) {
        let is_dead = |neck: &Held<'_, Neck>| {
            neck.stuck_since.is_some_and(|since| since.elapsed() > DEAD_AFTER)
        };
        let Some(mut neck) = self.neck.try_take().filter(is_dead) else { return };
        let Neck { outlet, lanes, turn, taken, .. } = &mut *neck;
        let reason =
            if outlet.is_link_down() { DropReason::LinkDown } else { DropReason::QueueFull };
        let (Lane { ring, ledger }, mut lost) = (&mut lanes[self.lane], Burst::new(STAGED_BURST));
        if *turn == self.lane {
            lost.take_from(taken, STAGED_BURST);
        }
        while ring.receive(&mut lost) > 0 || !lost.is_empty() {
            ledger.dropped_packets(reason, &lost);
            caches.free(&mut lost);
        }
    }

    pub(crate) fn is_link_down(&mut self) -> bool {
        self.neck.try_take().is_some_and(|mut neck| neck.outlet.is_link_down())
    }

    pub(crate) fn has_backlog(&mut self, caches: &mut Caches) -> bool {
        self.neck.take().reap(caches)
    }
}
