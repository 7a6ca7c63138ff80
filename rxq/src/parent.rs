//! The software RSS parent, which has no thread of its own: a child that finds its ring empty tries
//! the parent's lock and, holding it, drains the device into all the children's rings.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use pollmode_mbuf::sync::TryLock;
use pollmode_mbuf::{Burst, Caches, DropReason, Ledger, Mbuf, ring};

use crate::classifier::Classifier;
use crate::requeued::deliver_unread;
use crate::source::Feed;
use crate::{QueueState, Receive, Sleeper, Source};

/// The most packets that the parent takes from a device's queue at a time.
pub const PARENT_BURST: usize = 128;

/// Puts a parent over the device's `inputs`, with a child for each state, whose depth `depth_of` gives for its position.
pub fn spread(
    inputs: Vec<Box<dyn Receive>>,
    states: &[Arc<QueueState>],
    depth_of: impl Fn(usize) -> usize,
) -> Vec<Source> {
    let patient = inputs.iter().any(|input| input.is_patient());
    let (children, rings): (Vec<_>, Vec<_>) = states
        .iter()
        .enumerate()
        .map(|(nth, state)| {
            let (ring, consumer) = ring::new(depth_of(nth));
            let sorted = Burst::new(PARENT_BURST);
            (ChildRing { ring, sorted, abandoned: 0, state: Arc::clone(state) }, consumer)
        })
        .unzip();
    let arrivals =
        Burst::for_receiving((0..states.len()).map(depth_of).fold(PARENT_BURST, usize::min));
    let parent =
        Arc::new(TryLock::new(Parent { inputs, next_input: 0, arrivals, children, patient }));
    let child = |(index, ring)| {
        let (unread, parent) = (VecDeque::new(), Arc::clone(&parent));
        Feed::Child(Child { index, unread, ring, parent, patient })
    };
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
    children: Vec<ChildRing>,
    patient: bool,
}

/// The parent's end of one child's ring.
struct ChildRing {
    ring: ring::Producer,
    /// Packets for this child that are not yet in its ring.
    sorted: Burst,
    /// The packets that were put back in this child, and that it still had when it was dropped.
    abandoned: usize,
    /// Only the lock's holder writes this ledger's `Unpolled`, `Stopped` and `QueueFull`.
    state: Arc<QueueState>,
}

impl Parent {
    /// Moves one burst from the next input that has any. Its losses go into the caller's `ledger`.
    fn drain(&mut self, classifier: &mut Classifier, caches: &mut Caches, ledger: &Ledger) {
        if self.patient && !self.deliver(caches) {
            return;
        }
        for _ in 0..self.inputs.len() {
            let turn = self.next_input;
            self.next_input = (turn + 1) % self.inputs.len();
            self.inputs[turn].receive(&mut self.arrivals, caches, ledger);
            if !self.arrivals.is_empty() {
                classifier.apply(&mut self.arrivals, 0, caches, ledger);
                classifier.policy.rehash_fragments(&mut self.arrivals);
                self.sort(classifier, turn);
                self.deliver(caches);
                return;
            }
        }
    }

    fn sort(&mut self, classifier: &Classifier, input: usize) {
        let children = &mut self.children[..];
        let mut push = |queue: usize, packet| {
            let pushed = children[queue].sorted.push_unread(packet);
            debug_assert!(pushed.is_ok(), "`sorted` starts empty, and can hold all arrivals");
        };
        if let Some(soft_rss) = classifier.sole_rss() {
            self.arrivals
                .drain()
                .for_each(|packet| push(soft_rss.queue(packet.hash()).into(), packet));
        } else {
            for (nth, packet) in self.arrivals.drain().enumerate() {
                push(classifier.queue(nth, packet.hash(), input), packet);
            }
        }
    }

    /// Moves sorted packets into the rings. Returns whether none is left waiting.
    fn deliver(&mut self, caches: &mut Caches) -> bool {
        let mut all_gone = true;
        for child in self.children.iter_mut().filter(|child| !child.sorted.is_empty()) {
            let stopped = child.state.stopped.load(Ordering::Relaxed);
            let polled = child.state.polled.load(Ordering::Relaxed) && !stopped;
            if (polled || self.patient) && child.ring.send(&mut child.sorted) > 0 {
                child.state.waker.wake();
            }
            if !self.patient {
                let reason = match (polled, stopped) {
                    (true, _) => DropReason::QueueFull,
                    (false, true) => DropReason::Stopped,
                    (false, false) => DropReason::Unpolled,
                };
                child.state.ledger.dropped_packets(reason, &child.sorted);
                caches.free(&mut child.sorted);
            }
            all_gone &= child.sorted.is_empty();
        }
        all_gone
    }

    fn is_blocked(&self) -> bool {
        self.children.iter().any(|child| !child.sorted.is_empty())
    }
}

impl Drop for Parent {
    fn drop(&mut self) {
        for child in &self.children {
            let held = child.sorted.len() + child.ring.waiting() + child.abandoned;
            child.state.ledger.dropped(DropReason::Stopped, held);
        }
        if let Some(first) = self.children.first() {
            self.inputs.iter_mut().for_each(|input| input.close(&first.state.ledger));
        }
    }
}

pub(crate) struct Child {
    /// Its position among the parent's children.
    index: usize,
    /// What was put back, which comes before all that is in the ring.
    pub(crate) unread: VecDeque<Mbuf>,
    ring: ring::Consumer,
    parent: Arc<TryLock<Parent>>,
    patient: bool,
}

impl Child {
    pub(crate) fn receive(
        &mut self,
        classifier: &mut Classifier,
        burst: &mut Burst,
        caches: &mut Caches,
        ledger: &Ledger,
    ) {
        if !self.unread.is_empty() {
            return deliver_unread(&mut self.unread, burst);
        }
        if self.ring.receive(burst) > 0 || burst.room() == 0 {
            return;
        }
        if let Some(mut parent) = self.parent.try_take() {
            parent.drain(classifier, caches, ledger);
        }
        self.ring.receive(burst);
    }

    pub(crate) fn arm(&mut self, sleeper: &mut Sleeper) {
        match self.parent.try_take() {
            _ if self.has_unread() => sleeper.stay_awake(),
            Some(mut parent) if !parent.is_blocked() => {
                parent.inputs.iter_mut().for_each(|input| input.arm(sleeper));
            }
            // Another child is draining, or has yet to make room.
            _ => sleeper.back_off(),
        }
    }

    pub(crate) fn take_unread(&mut self) -> Vec<Mbuf> {
        let (mut parent, mut one) = (self.parent.take(), Burst::new(1));
        let queued = std::iter::from_fn(|| {
            self.ring.receive(&mut one);
            one.pop_front().or_else(|| parent.children[self.index].sorted.pop_front())
        });
        self.unread.drain(..).chain(queued).collect()
    }

    /// Takes the device's queues from the parent, unless another child has.
    pub(crate) fn take_inputs(&mut self) -> Vec<Box<dyn Receive>> {
        std::mem::take(&mut self.parent.take().inputs)
    }

    fn has_unread(&self) -> bool {
        !self.unread.is_empty() || self.ring.waiting() > 0
    }

    pub(crate) fn is_patient(&self) -> bool {
        self.patient
    }

    pub(crate) fn has_backlog(&self) -> bool {
        // Check the parent first, so that a packet that leaves it meanwhile is seen in the ring. Wait
        // for the lock: idle children hold it much of the time, so a taken lock does not mean a backlog.
        let parent = self.parent.take();
        let upstream = parent.is_blocked() || parent.inputs.iter().any(|input| input.has_backlog());
        upstream || self.has_unread()
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        if !self.unread.is_empty() {
            self.parent.take().children[self.index].abandoned = self.unread.len();
        }
    }
}
