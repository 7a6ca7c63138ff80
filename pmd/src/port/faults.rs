//! Fault injection: queues that wrap a device's own, and drop, reorder or refuse packets by a seed.

use fastrand::Rng;

use crate::driver::{Ledger, Queues, Receive, Transmit};
use crate::settings::{Chance, Faults};
use crate::{Burst, Caches, DropReason, Flags, MAX_BURST, Mbuf, Sleeper};

/// A packet that is held back for reordering is delivered after this many empty polls.
const MAX_EMPTY_POLLS: u8 = 32;

impl Faults {
    pub(super) fn wrap(self, queues: Queues) -> Queues {
        let (faults, mut seeds, mut wrapped) = (self, Rng::with_seed(self.seed), Queues::default());
        for queue in queues.rx {
            let (rng, arrivals) = (seeds.fork(), Burst::new(MAX_BURST));
            let faulty = FaultyRx { queue, faults, rng, arrivals, overtaken: None, polls_left: 0 };
            wrapped.rx.push(Box::new(faulty));
        }
        for queue in queues.tx {
            let (rng, refused) = (seeds.fork(), Burst::new(MAX_BURST));
            wrapped.tx.push(Box::new(FaultyTx { queue, chance: self.back_pressure, rng, refused }));
        }
        wrapped
    }
}

struct FaultyRx {
    queue: Box<dyn Receive>,
    faults: Faults,
    rng: Rng,
    arrivals: Burst,
    overtaken: Option<Mbuf>,
    /// The empty polls for which `overtaken` still waits. It is 0 once another has passed it.
    polls_left: u8,
}

impl FaultyRx {
    fn next(&mut self, caches: &mut Caches, ledger: &Ledger) -> Option<Mbuf> {
        while self.overtaken.is_none() || self.polls_left > 0 {
            let packet = self.arrivals.pop_front()?;
            if self.faults.loss.comes_up(&mut self.rng) {
                ledger.dropped_packet(DropReason::Injected, &packet);
                caches.free_one(packet);
            } else if self.overtaken.is_none() && self.faults.reordering.comes_up(&mut self.rng) {
                (self.overtaken, self.polls_left) = (Some(packet), MAX_EMPTY_POLLS);
            } else {
                self.polls_left = 0;
                return Some(packet);
            }
        }
        self.overtaken.take()
    }

    fn held(&self) -> usize {
        self.arrivals.len() + usize::from(self.overtaken.is_some())
    }
}

impl Receive for FaultyRx {
    fn receive(&mut self, burst: &mut Burst, caches: &mut Caches, ledger: &Ledger) {
        if self.arrivals.is_empty() {
            self.arrivals.set_limit(burst.room());
            self.queue.receive(&mut self.arrivals, caches, ledger);
            self.polls_left = self.polls_left.saturating_sub(self.arrivals.is_empty().into());
        }
        while burst.room() > 0
            && let Some(packet) = self.next(caches, ledger)
        {
            let pushed = burst.push(packet);
            debug_assert!(pushed.is_ok(), "there was room");
        }
    }

    fn arm(&mut self, sleeper: &mut Sleeper) {
        if self.held() > 0 { sleeper.stay_awake() } else { self.queue.arm(sleeper) }
    }

    fn is_patient(&self) -> bool {
        self.queue.is_patient()
    }

    fn has_backlog(&self) -> bool {
        self.held() > 0 || self.queue.has_backlog()
    }

    fn close(&mut self, ledger: &Ledger) {
        ledger.dropped(DropReason::Stopped, self.held());
        self.queue.close(ledger);
    }
}

struct FaultyTx {
    queue: Box<dyn Transmit>,
    chance: Chance,
    rng: Rng,
    refused: Burst,
}

impl Transmit for FaultyTx {
    fn transmit(&mut self, burst: &mut Burst, caches: &mut Caches, ledger: &Ledger) {
        let admitted =
            (0..burst.len()).take_while(|_| !self.chance.comes_up(&mut self.rng)).count();
        // The refused packets must fit again, even in a burst whose limit was lowered.
        burst.set_limit(burst.len() + burst.room());
        burst.filter_from(admitted, |packet| self.refused.push(packet).err());
        if !burst.is_empty() {
            self.queue.transmit(burst, caches, ledger);
        }
        burst.take_from(&mut self.refused, MAX_BURST);
    }

    fn reap(&mut self, caches: &mut Caches, ledger: &Ledger) -> bool {
        self.queue.reap(caches, ledger)
    }

    fn awaits_peer(&mut self) -> bool {
        self.queue.awaits_peer()
    }

    fn is_link_down(&mut self) -> bool {
        self.queue.is_link_down()
    }

    fn offloads(&self) -> Flags {
        self.queue.offloads()
    }

    fn can_segment(&self, packet: &crate::Mbuf) -> bool {
        self.queue.can_segment(packet)
    }

    fn outlasts_sender(&self) -> bool {
        self.queue.outlasts_sender()
    }

    fn spooled(&mut self) -> u64 {
        self.queue.spooled()
    }

    fn drain(&mut self, ledger: &Ledger) {
        self.queue.drain(ledger);
    }

    fn close(&mut self, ledger: &Ledger) {
        self.queue.close(ledger);
    }
}
