//! RSS for the fallback alone: a software parent over its one queue, so that the primary's packets need none.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use pollmode_mbuf::sync::{Biased, Owner};
use pollmode_rss::SoftRss;
use pollmode_rxq::{PARENT_BURST, Policy, QueueState, Source, spread};

use crate::base::error::OrCannot;
use crate::driver::{Ledger, Receive};
use crate::{Burst, Caches, Counts, DropReason, PortConfig, Result, Sleeper};

fn depth(port: &PortConfig) -> usize {
    port.effective_rx_depth().next_power_of_two()
}

/// The most packets that wait in the parent of `port`.
pub(super) fn packets(port: &PortConfig) -> usize {
    if port.rx_queues > 1 { usize::from(port.rx_queues) * depth(port) + PARENT_BURST } else { 0 }
}

/// The control thread's side.
pub(super) struct Spreader {
    children: Children,
    states: Vec<Arc<QueueState>>,
}

#[derive(Clone)]
struct Children(Arc<[Arc<Biased<Child>>]>);

struct Child {
    /// `None` once it is closed.
    source: Option<Source>,
    state: Arc<QueueState>,
    /// How much of its own ledger the port has been told.
    reported: Counts,
}

impl Spreader {
    /// Replaces `queues` by a child for each of the port's.
    pub(super) fn new(queues: &mut Vec<Box<dyn Receive>>, port: &PortConfig) -> Result<Self> {
        let states = (0..port.rx_queues).map(|_| QueueState::new().map(Arc::new));
        let states = states.collect::<Result<Vec<_>, _>>().or_cannot("make a receive queue")?;
        // Like a card's queue, one that nobody polls fills up and then misses packets.
        states.iter().for_each(|state| state.polled.store(true, Ordering::Relaxed));
        let child = |(source, state): (Source, &Arc<QueueState>)| {
            let (state, reported) = (Arc::clone(state), Counts::default());
            Biased::new(Child { source: Some(source), state, reported })
        };
        let sources = spread(std::mem::take(queues), &states, |_| depth(port));
        let children = Children(sources.into_iter().zip(&states).map(child).collect());
        let owners = children.0.iter().filter_map(Biased::own);
        queues.extend(owners.map(|own| Box::new(Queue { own, all: children.clone() }) as _));
        Ok(Self { children, states })
    }

    /// Spreads as `port` says, over its first `queues`.
    pub(super) fn set_rss(&self, port: &PortConfig, queues: u16) {
        let soft_rss = port.toeplitz().and_then(|rss| SoftRss::new(&rss, queues).ok());
        let policy = Arc::new(Policy { soft_rss, ..Policy::default() });
        self.children.visit(|children| {
            let sources = children.into_iter().filter_map(|child| child.source.as_mut());
            sources.for_each(|source| source.set_policy(&policy));
        });
    }

    /// The packets that found their queue full.
    pub(super) fn missed(&self) -> u64 {
        self.states.iter().map(|state| state.ledger.counts().dropped(DropReason::QueueFull)).sum()
    }
}

impl Children {
    fn visit(&self, visit: impl FnOnce(Vec<&mut Child>)) {
        Biased::visit_all(&self.0.iter().map(Arc::as_ref).collect::<Vec<_>>(), visit);
    }
}

impl Child {
    /// Passes its losses on to `ledger`, but for those that [`Spreader::missed`] has.
    fn report(&mut self, ledger: &Ledger) {
        let now = self.state.ledger.counts();
        let new = now.since(&std::mem::replace(&mut self.reported, now));
        (0..new.alloc_failures).for_each(|_| ledger.alloc_failed());
        let losses = new.drops().filter(|&(why, count)| count > 0 && why != DropReason::QueueFull);
        losses.for_each(|(why, count)| ledger.dropped(why, count as usize));
    }
}

struct Queue {
    own: Owner<Child>,
    all: Children,
}

impl Receive for Queue {
    fn receive(&mut self, burst: &mut Burst, caches: &mut Caches, ledger: &Ledger) {
        self.own.enter(|child| {
            if let Some(source) = &mut child.source {
                source.receive(burst, caches);
                child.report(ledger);
            }
        });
    }

    fn arm(&mut self, sleeper: &mut Sleeper) {
        let armed = self.own.enter(|child| {
            child.state.waker.arm(sleeper);
            child.source.iter_mut().for_each(|source| source.arm(sleeper));
        });
        if armed.is_none() {
            sleeper.back_off();
        }
    }

    /// The first closes them all, since the parent counts what it holds only when its last child is gone.
    fn close(&mut self, ledger: &Ledger) {
        if self.own.enter(|child| child.source.is_none()) == Some(true) {
            return;
        }
        self.all.visit(|mut children| {
            children.iter_mut().for_each(|child| child.source = None);
            children.into_iter().for_each(|child| child.report(ledger));
        });
    }
}
