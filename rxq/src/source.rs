//! A receive queue as the application sees it: a device's own, or a child of the software parent.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use pollmode_mbuf::capture_tap::{CaptureTaps, Interest};
use pollmode_mbuf::ring::Prefetch;
use pollmode_mbuf::{Burst, Caches, DropReason, Ledger, Mbuf};
use pollmode_rss::flow::{Hits, Matcher};

use crate::classifier::Classifier;
use crate::parent::Child;
use crate::redirect::Redirects;
use crate::requeued::Requeued;
use crate::{Policy, Progress, Receive, Silence, Sleeper, Targets, Waker, spread};

/// What a receive queue keeps while its port is stopped, reconfigured and started.
#[derive(Debug)]
pub struct QueueState {
    /// The queue's counters.
    pub ledger: Ledger,
    /// Wakes whoever polls the queue.
    pub waker: Waker,
    /// Whether anybody polls the queue.
    pub polled: AtomicBool,
    /// Whether this queue alone has been stopped.
    pub stopped: AtomicBool,
}

impl QueueState {
    /// The state of a new queue, which nobody polls.
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            ledger: Ledger::default(),
            waker: Waker::new()?,
            polled: AtomicBool::new(false),
            stopped: AtomicBool::new(false),
        })
    }
}

impl AsRef<Ledger> for QueueState {
    fn as_ref(&self) -> &Ledger {
        &self.ledger
    }
}

/// Where one receive queue's packets come from, and what is done to them on the way.
pub struct Source {
    feed: Feed,
    /// Whether the classifier or a capture has anything to do. If not, it costs one test for each burst.
    needs_software: bool,
    classifier: Box<Classifier>,
    state: Arc<QueueState>,
}

// A plain tag is quicker to test than a niche in a child's fields.
#[repr(u8)]
pub(crate) enum Feed {
    Device(Box<dyn Receive>),
    Child(Child),
    Requeued(Box<Requeued>),
}

impl Source {
    /// A queue that is the device's own.
    pub fn direct(queue: Box<dyn Receive>, state: Arc<QueueState>) -> Self {
        Self::new(Feed::Device(queue), state)
    }

    pub(crate) fn new(feed: Feed, state: Arc<QueueState>) -> Self {
        Self { feed, needs_software: false, classifier: Box::default(), state }
    }

    fn update_needs_software(&mut self) {
        self.needs_software = self.classifier.is_needed()
            || CaptureTaps::of(&self.state.ledger).wants(Interest::PASSED);
    }

    /// Replaces the work that is done in software. Call it too when a capture has begun or ended.
    pub fn set_policy(&mut self, policy: &Arc<Policy>) {
        self.classifier.policy = Arc::clone(policy);
        self.update_needs_software();
    }

    /// Replaces the work that this queue does besides.
    pub fn set_own_policy(&mut self, policy: Policy) {
        self.classifier.own_policy = policy.is_active().then(|| Box::new(policy));
        self.update_needs_software();
    }

    /// Replaces the flow rules that are matched in software. `targets` has every port that they send to.
    pub fn set_rules(&mut self, rules: Option<&Arc<Matcher>>, targets: &Targets) {
        self.classifier.set_rules(rules);
        self.classifier.redirects = (!targets.is_empty())
            .then(|| Box::new(Redirects::new(targets.clone(), self.is_patient())));
        if targets.is_empty() {
            self.settle();
        } else if matches!(self.feed, Feed::Device(_)) {
            // The targets need a turn at each poll, which the shortest path does not give them.
            self.requeue(VecDeque::new());
        }
        self.update_needs_software();
    }

    /// Says whether a rule in the device may have rewritten frames.
    pub fn set_device_rewrites(&mut self, rewrites: bool) {
        self.classifier.device_rewrites = rewrites;
        self.update_needs_software();
    }

    fn redirect_progress(&self) -> Progress {
        self.classifier.redirects.as_ref().map_or(Progress::Done, |redirects| redirects.progress)
    }

    /// What the rules have counted here, by their slots.
    pub fn hits(&mut self) -> &mut [Hits] {
        &mut self.classifier.hits
    }

    /// Appends the packets that have arrived to `burst`, counts them, and returns how many.
    #[inline(always)]
    pub fn receive(&mut self, burst: &mut Burst, caches: &mut Caches) -> usize {
        let (packets_before, bytes_before) = (burst.len(), burst.tally().bytes);
        let ledger = &self.state.ledger;
        if let Feed::Device(queue) = &mut self.feed {
            queue.receive(burst, caches, ledger);
            if self.needs_software && burst.len() > packets_before {
                classify(&mut self.classifier, burst, packets_before, caches, ledger);
            }
        } else {
            self.feed.receive_indirectly(&mut self.classifier, burst, caches, ledger);
        }
        let packets = burst.len() - packets_before;
        if packets > 0 {
            ledger.passed(packets, burst.tally().bytes - bytes_before);
        }
        packets
    }

    /// See [`Receive::prefetch`].
    #[inline]
    pub fn prefetch(&mut self, step: Prefetch, count: usize) -> bool {
        if let Feed::Device(queue) = &mut self.feed { queue.prefetch(step, count) } else { false }
    }

    /// Tells `sleeper` how to wait for packets. The caller has armed the queue's waker.
    pub fn arm(&mut self, sleeper: &mut Sleeper) {
        match self.redirect_progress() {
            Progress::Waiting if self.is_patient() => return sleeper.back_off(),
            Progress::Waiting | Progress::InFlight => sleeper.back_off(),
            Progress::Done => {}
        }
        match &mut self.feed {
            Feed::Device(queue) => queue.arm(sleeper),
            Feed::Child(child) => child.arm(sleeper),
            Feed::Requeued(requeued) if requeued.unread.is_empty() => requeued.queue.arm(sleeper),
            Feed::Requeued(_) => sleeper.stay_awake(),
        }
    }

    /// Takes the packets that software holds for this queue, to [put back](Self::put_back) in its successor.
    pub fn take_unread(&mut self) -> Vec<Mbuf> {
        match &mut self.feed {
            Feed::Device(_) => Vec::new(),
            Feed::Child(child) => child.take_unread(),
            Feed::Requeued(requeued) => requeued.unread.drain(..).collect(),
        }
    }

    /// Requeues `packets`, to be delivered before any others.
    pub fn put_back(&mut self, packets: Vec<Mbuf>) {
        if let Feed::Child(child) = &mut self.feed {
            child.unread = packets.into_iter().chain(child.unread.drain(..)).collect();
        } else if !packets.is_empty() {
            let unread = packets.into_iter().chain(self.take_unread()).collect();
            self.requeue(unread);
        }
    }

    fn requeue(&mut self, unread: VecDeque<Mbuf>) {
        let queue = self.take_inputs().remove(0);
        self.feed = Feed::Requeued(Box::new(Requeued { unread, queue }));
    }

    /// Returns to the shortest path, if all that was put back has been delivered. Says whether it has.
    pub fn settle(&mut self) -> bool {
        match &self.feed {
            Feed::Requeued(requeued) if !requeued.unread.is_empty() => return false,
            Feed::Requeued(_) if self.classifier.redirects.is_none() => {
                self.feed = Feed::Device(self.take_inputs().remove(0));
            }
            Feed::Requeued(_) | Feed::Device(_) | Feed::Child(_) => {}
        }
        true
    }

    /// Takes the device's queues, and leaves [`Silence`] in their place. Of a parent's children, the first gets them all.
    fn take_inputs(&mut self) -> Vec<Box<dyn Receive>> {
        let queue = match &mut self.feed {
            Feed::Device(queue) => queue,
            Feed::Requeued(requeued) => &mut requeued.queue,
            Feed::Child(child) => return child.take_inputs(),
        };
        vec![std::mem::replace(queue, Box::new(Silence))]
    }

    /// See [`Receive::is_patient`].
    pub fn is_patient(&self) -> bool {
        match &self.feed {
            Feed::Device(queue) => queue.is_patient(),
            Feed::Child(child) => child.is_patient(),
            Feed::Requeued(requeued) => requeued.queue.is_patient(),
        }
    }

    /// See [`Receive::has_backlog`].
    pub fn has_backlog(&self) -> bool {
        if self.is_patient() && self.redirect_progress() == Progress::Waiting {
            return true;
        }
        match &self.feed {
            Feed::Device(queue) => queue.has_backlog(),
            Feed::Child(child) => child.has_backlog(),
            Feed::Requeued(requeued) => !requeued.unread.is_empty() || requeued.queue.has_backlog(),
        }
    }
}

impl Drop for Source {
    /// Counts what was never read. A child's parent does that once its last child is gone.
    fn drop(&mut self) {
        if !matches!(self.feed, Feed::Child(_)) {
            let unread = self.take_unread().len();
            self.state.ledger.dropped(DropReason::Stopped, unread);
            self.take_inputs().remove(0).close(&self.state.ledger);
        }
    }
}

impl Feed {
    #[inline(never)]
    fn receive_indirectly(
        &mut self,
        classifier: &mut Classifier,
        burst: &mut Burst,
        caches: &mut Caches,
        ledger: &Ledger,
    ) {
        if classifier.redirects.as_mut().is_some_and(|redirects| !redirects.flush(caches)) {
            return;
        }
        let before = burst.len();
        match self {
            Self::Child(child) => child.receive(classifier, burst, caches, ledger),
            Self::Requeued(requeued) => {
                if requeued.deliver(burst) {
                    requeued.queue.receive(burst, caches, ledger);
                    classifier.apply(burst, before, caches, ledger);
                }
            }
            Self::Device(_) => {}
        }
        classifier.deliver(burst, before, caches, ledger);
    }
}

#[inline(never)]
fn classify(
    classifier: &mut Classifier,
    burst: &mut Burst,
    from: usize,
    caches: &mut Caches,
    ledger: &Ledger,
) {
    classifier.apply(burst, from, caches, ledger);
    classifier.deliver(burst, from, caches, ledger);
}

/// Puts all of a port's `sources` under a software parent whose children have these `depths`, or with
/// none, gives each its own queue of the device again. No packet is lost, and none is
/// reordered. The device has a queue for each.
pub fn regroup(sources: &mut [&mut Source], depths: Option<&[usize]>) {
    let unread: Vec<_> = sources.iter_mut().map(|source| source.take_unread()).collect();
    let inputs: Vec<_> = sources.iter_mut().flat_map(|source| source.take_inputs()).collect();
    let states: Vec<_> = sources.iter().map(|source| Arc::clone(&source.state)).collect();
    let successors = match depths {
        Some(depths) => spread(inputs, &states, |nth| depths[nth]),
        None => inputs
            .into_iter()
            .zip(states)
            .map(|(queue, state)| Source::direct(queue, state))
            .collect(),
    };
    for ((source, mut successor), unread) in sources.iter_mut().zip(successors).zip(unread) {
        std::mem::swap(&mut source.feed, &mut successor.feed);
        source.put_back(unread);
    }
}
