//! The software RSS parent, which has no thread of its own: a child that finds its ring empty tries
//! the parent's token and, holding it, drains the device into all the children's rings.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use pollmode_mbuf::{Burst, Caches, DropReason, Ledger, Mbuf, Token, ring};

use crate::source::{Feed, admit};
use crate::{Policy, QueueState, Receive, Sleeper, Source};

/// The most packets that the parent takes from a device's queue at a time.
pub const PARENT_BURST: usize = 128;

/// Puts a parent over the device's `inputs`, with one child, `depth` packets deep, for each state.
pub fn spread(
    inputs: Vec<Box<dyn Receive>>,
    states: &[Arc<QueueState>],
    depth: usize,
) -> Vec<Source> {
    let patient = inputs.iter().any(|input| input.is_patient());
    let (lanes, rings): (Vec<_>, Vec<_>) = states
        .iter()
        .map(|state| {
            let (ring, consumer) = ring::new(depth);
            (Lane { ring, sorted: Burst::new(PARENT_BURST), state: Arc::clone(state) }, consumer)
        })
        .unzip();
    let arrivals = Burst::new(PARENT_BURST.min(depth));
    let parent = Arc::new(Token::new(Parent { inputs, next_input: 0, arrivals, lanes, patient }));
    let child =
        |(index, ring)| Feed::Child(Child { index, ring, parent: Arc::clone(&parent), patient });
    rings
        .into_iter()
        .enumerate()
        .zip(states)
        .map(|(ring, state)| Source::new(child(ring), Arc::clone(state)))
        .collect()
}

struct Parent {
    inputs: Vec<Box<dyn Receive>>,
    next_input: usize,
    arrivals: Burst,
    lanes: Vec<Lane>,
    patient: bool,
}

/// The way to one child.
struct Lane {
    ring: ring::Producer,
    /// Packets for this child that are not yet in its ring.
    sorted: Burst,
    /// Only the token's holder writes this ledger's `Unpolled` and `QueueFull`.
    state: Arc<QueueState>,
}

impl Parent {
    /// Moves one burst from the next input that has any. Its losses go into the caller's `ledger`.
    fn drain(&mut self, policy: Option<&Policy>, caches: &mut Caches, ledger: &Ledger) {
        if self.patient && !self.deliver(caches) {
            return;
        }
        for _ in 0..self.inputs.len() {
            let turn = self.next_input;
            self.next_input = (turn + 1) % self.inputs.len();
            admit(self.inputs[turn].as_mut(), policy, &mut self.arrivals, caches, ledger);
            if !self.arrivals.is_empty() {
                self.sort(policy);
                self.deliver(caches);
                return;
            }
        }
    }

    fn sort(&mut self, policy: Option<&Policy>) {
        let spreader = policy.and_then(|policy| policy.spreader.as_ref());
        while let Some(packet) = self.arrivals.pop_front() {
            let queue = spreader.map_or(0, |spreader| spreader.queue(packet.hash()));
            let pushed = self.lanes[usize::from(queue)].sorted.push(packet);
            debug_assert!(pushed.is_ok(), "lanes start empty, and each can hold all arrivals");
        }
    }

    /// Moves sorted packets into the rings. Returns whether none is left waiting.
    fn deliver(&mut self, caches: &mut Caches) -> bool {
        let mut all_gone = true;
        for lane in self.lanes.iter_mut().filter(|lane| !lane.sorted.is_empty()) {
            let polled = lane.state.polled.load(Ordering::Relaxed);
            if polled && lane.ring.send(&mut lane.sorted) > 0 {
                lane.state.doorbell.ring();
            }
            if !(polled && self.patient) {
                let reason = if polled { DropReason::QueueFull } else { DropReason::Unpolled };
                lane.state.ledger.dropped(reason, lane.sorted.len());
                caches.free(&mut lane.sorted);
            }
            all_gone &= lane.sorted.is_empty();
        }
        all_gone
    }

    fn is_blocked(&self) -> bool {
        self.lanes.iter().any(|lane| !lane.sorted.is_empty())
    }
}

impl Drop for Parent {
    fn drop(&mut self) {
        for lane in &self.lanes {
            lane.state.ledger.dropped(DropReason::Stopped, lane.sorted.len() + lane.ring.waiting());
        }
        if let Some(first) = self.lanes.first() {
            self.inputs.iter_mut().for_each(|input| input.close(&first.state.ledger));
        }
    }
}

pub(crate) struct Child {
    /// Of its lane.
    index: usize,
    ring: ring::Consumer,
    parent: Arc<Token<Parent>>,
    patient: bool,
}

impl Child {
    #[inline(never)]
    pub(crate) fn receive(
        &mut self,
        policy: Option<&Policy>,
        burst: &mut Burst,
        caches: &mut Caches,
        ledger: &Ledger,
    ) {
        if self.ring.receive(burst) > 0 || burst.room() == 0 {
            return;
        }
        if let Some(mut parent) = self.parent.try_take() {
            parent.drain(policy, caches, ledger);
        }
        self.ring.receive(burst);
    }

    pub(crate) fn arm(&mut self, sleeper: &mut Sleeper) {
        match self.parent.try_take() {
            _ if self.ring.waiting() > 0 => sleeper.stay_awake(),
            Some(mut parent) if !parent.is_blocked() => {
                parent.inputs.iter_mut().for_each(|input| input.arm(sleeper));
            }
            // Another child is draining, or has yet to make room.
            _ => sleeper.back_off(),
        }
    }

    pub(crate) fn take_unread(&mut self) -> Vec<Mbuf> {
        let mut one = Burst::new(1);
        std::iter::from_fn(|| {
            self.ring.receive(&mut one);
            one.pop_front()
        })
        .collect()
    }

    /// Returns how many did not fit.
    pub(crate) fn put_back(&mut self, packets: Vec<Mbuf>) -> usize {
        let (mut parent, offered) = (self.parent.take(), packets.len());
        let send = |packet| {
            let mut one = Burst::new(1);
            one.push(packet).map_or(0, |()| parent.lanes[self.index].ring.send(&mut one))
        };
        offered - packets.into_iter().map(send).sum::<usize>()
    }

    pub(crate) fn is_patient(&self) -> bool {
        self.patient
    }

    pub(crate) fn has_backlog(&self) -> bool {
        // The parent first: a packet that leaves it meanwhile is then seen in the ring. Idle children
        // have the token much of the time, so a token that is taken says nothing.
        let parent = self.parent.take();
        let upstream = parent.is_blocked() || parent.inputs.iter().any(|input| input.has_backlog());
        upstream || self.ring.waiting() > 0
    }
}
