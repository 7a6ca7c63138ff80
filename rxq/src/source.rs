//! A receive queue as the application sees it: a device's own, or a child of the software parent.

use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use pollmode_mbuf::{Burst, Caches, DropReason, Ledger, Mbuf};

use crate::parent::Child;
use crate::{Doorbell, Policy, Receive, Sleeper};

/// What a receive queue keeps while its port is stopped, reconfigured and started.
#[derive(Debug)]
pub struct QueueState {
    /// The queue's counters.
    pub ledger: Ledger,
    /// Wakes whoever polls the queue.
    pub doorbell: Doorbell,
    /// Whether anybody does.
    pub polled: AtomicBool,
}

impl QueueState {
    /// The state of a new queue, which nobody polls.
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            ledger: Ledger::default(),
            doorbell: Doorbell::new()?,
            polled: AtomicBool::new(false),
        })
    }
}

/// Where one receive queue's packets come from, and what is done to them on the way.
pub struct Source {
    feed: Feed,
    /// `None` when there is nothing to do, which costs one test for each burst.
    policy: Option<Arc<Policy>>,
    state: Arc<QueueState>,
}

pub(crate) enum Feed {
    Device(Box<dyn Receive>),
    Child(Child),
}

impl Source {
    /// A queue that is the device's own.
    pub fn direct(queue: Box<dyn Receive>, state: Arc<QueueState>) -> Self {
        Self::new(Feed::Device(queue), state)
    }

    pub(crate) fn new(feed: Feed, state: Arc<QueueState>) -> Self {
        Self { feed, policy: None, state }
    }

    /// Replaces the work that is done in software.
    pub fn set_policy(&mut self, policy: &Arc<Policy>) {
        self.policy = policy.is_active().then(|| Arc::clone(policy));
    }

    /// Appends the packets that have arrived to `burst`, counts them, and returns how many.
    #[inline(always)]
    pub fn receive(&mut self, burst: &mut Burst, caches: &mut Caches) -> usize {
        let (packets_before, bytes_before) = (burst.len(), burst.tally().bytes);
        let (policy, ledger) = (self.policy.as_deref(), &self.state.ledger);
        match &mut self.feed {
            Feed::Device(queue) => admit(queue.as_mut(), policy, burst, caches, ledger),
            Feed::Child(child) => child.receive(policy, burst, caches, ledger),
        }
        let packets = burst.len() - packets_before;
        if packets > 0 {
            ledger.passed(packets, burst.tally().bytes - bytes_before);
        }
        packets
    }

    /// Tells `sleeper` how to wait for packets. The caller has armed the queue's doorbell.
    pub fn arm(&mut self, sleeper: &mut Sleeper) {
        match &mut self.feed {
            Feed::Device(queue) => queue.arm(sleeper),
            Feed::Child(child) => child.arm(sleeper),
        }
    }

    /// Takes the packets that wait in a child's ring, to [put back](Self::put_back) in its successor.
    pub fn take_unread(&mut self) -> Vec<Mbuf> {
        if let Feed::Child(child) = &mut self.feed { child.take_unread() } else { Vec::new() }
    }

    /// Has these delivered first. Any that it has no room for are counted as stopped.
    pub fn put_back(&mut self, packets: Vec<Mbuf>) {
        let lost = if let Feed::Child(child) = &mut self.feed {
            child.put_back(packets)
        } else {
            packets.len()
        };
        self.state.ledger.dropped(DropReason::Stopped, lost);
    }

    /// See [`Receive::is_patient`].
    pub fn is_patient(&self) -> bool {
        match &self.feed {
            Feed::Device(queue) => queue.is_patient(),
            Feed::Child(child) => child.is_patient(),
        }
    }

    /// See [`Receive::has_backlog`].
    pub fn has_backlog(&self) -> bool {
        match &self.feed {
            Feed::Device(queue) => queue.has_backlog(),
            Feed::Child(child) => child.has_backlog(),
        }
    }
}

impl Drop for Source {
    /// Counts what was never read. A child's parent does that once its last child is gone.
    fn drop(&mut self) {
        if let Feed::Device(queue) = &mut self.feed {
            queue.close(&self.state.ledger);
        }
    }
}

/// Receives from a device's queue and applies the policy to what came.
#[inline]
pub(crate) fn admit(
    queue: &mut dyn Receive,
    policy: Option<&Policy>,
    burst: &mut Burst,
    caches: &mut Caches,
    ledger: &Ledger,
) {
    let before = burst.len();
    queue.receive(burst, caches, ledger);
    if let Some(policy) = policy
        && burst.len() > before
    {
        policy.apply(burst, before, caches, ledger);
    }
}
