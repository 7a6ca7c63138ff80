//! The handle to a receive queue.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use pollmode_mbuf::ring::Prefetch;
use pollmode_mbuf::sync::{Biased, Owner};
use pollmode_rxq::{QueueState, Source};

use crate::base::error::OrCannot;
use crate::{Burst, Caches, Result, Sleeper};

/// The port's side of a receive queue. It is empty while the port is stopped.
pub(crate) struct RxSlot {
    source: Arc<Biased<Option<Source>>>,
    /// Where the source is, out of the handle's reach, while this queue alone is stopped.
    parked: Option<Source>,
    pub(crate) state: Arc<QueueState>,
}

impl RxSlot {
    pub(crate) fn new() -> Result<Self> {
        Ok(Self {
            source: Biased::new(None),
            parked: None,
            state: Arc::new(QueueState::new().or_cannot("make a receive queue")?),
        })
    }

    pub(crate) fn handle(&self) -> Option<RxQueue> {
        let source = self.source.own()?;
        self.state.polled.store(true, Ordering::Relaxed);
        Some(RxQueue { source, state: Arc::clone(&self.state), patient: false })
    }

    /// Whether packets wait here, and nobody will come for them.
    pub(crate) fn is_neglected(&self) -> bool {
        (self.is_stopped() || !self.state.polled.load(Ordering::Relaxed))
            && self.ask(Source::has_backlog)
    }

    pub(crate) fn is_patient(&self) -> bool {
        self.ask(Source::is_patient)
    }

    fn ask(&self, question: fn(&Source) -> bool) -> bool {
        let running = || self.source.visit(|source| source.as_ref().is_some_and(question));
        self.parked.as_ref().map_or_else(running, question)
    }

    pub(crate) fn is_stopped(&self) -> bool {
        self.state.stopped.load(Ordering::Relaxed)
    }

    pub(crate) fn set_stopped(&mut self, stopped: bool) {
        if self.state.stopped.swap(stopped, Ordering::Relaxed) != stopped {
            self.source.visit(|source| std::mem::swap(source, &mut self.parked));
            self.state.waker.wake();
        }
    }

    /// Changes all the queues at one moment, and wakes their pollers to see that.
    pub(crate) fn change_all<R>(
        slots: &mut [Self],
        change: impl FnOnce(&mut [&mut Option<Source>]) -> R,
    ) -> R {
        let (cells, parked): (Vec<_>, Vec<_>) = slots
            .iter_mut()
            .map(|slot| (slot.is_stopped(), slot))
            .map(|(is_stopped, slot)| (&*slot.source, is_stopped.then_some(&mut slot.parked)))
            .unzip();
        let result = Biased::visit_all(&cells, |sources| {
            let places =
                sources.into_iter().zip(parked).map(|(source, parked)| parked.unwrap_or(source));
            change(&mut places.collect::<Vec<_>>())
        });
        slots.iter().for_each(|slot| slot.state.waker.wake());
        result
    }
}

/// The right to poll one receive queue. It can move to another thread, but not be shared.
///
/// It stays valid while its port is stopped, reconfigured and started; a stopped queue is silent.
pub struct RxQueue {
    source: Owner<Option<Source>>,
    state: Arc<QueueState>,
    /// The last answer, for when the queue is stopped or being changed.
    patient: bool,
}

impl RxQueue {
    /// Appends the packets that have arrived to `burst`, and returns how many. This never waits.
    #[inline(always)]
    pub fn receive(&mut self, burst: &mut Burst, caches: &mut Caches) -> usize {
        self.source
            .enter(
                #[inline(always)]
                |source| match source {
                    Some(source) => source.receive(burst, caches),
                    None => 0,
                },
            )
            .unwrap_or(0)
    }

    /// See [`Source::prefetch`].
    #[inline]
    pub(crate) fn prefetch(&mut self, step: Prefetch, count: usize) -> bool {
        let is_cold = self.source.enter(|source| Some(source.as_mut()?.prefetch(step, count)));
        is_cold.flatten().unwrap_or(false)
    }

    /// Has `sleeper` wake when packets arrive, or when the queue is changed.
    pub fn arm(&mut self, sleeper: &mut Sleeper) {
        self.state.waker.arm(sleeper);
        if self.source.enter(|source| source.as_mut().map(|source| source.arm(sleeper))).is_none() {
            sleeper.back_off();
        }
    }

    /// Whether unread packets wait for as long as it takes, as a file's do. If so, hold those that
    /// cannot be sent yet, and nothing is lost.
    pub fn is_patient(&mut self) -> bool {
        let answer = self.source.enter(|source| source.as_ref().map(Source::is_patient));
        self.patient = answer.flatten().unwrap_or(self.patient);
        self.patient
    }

    /// Whether a patient queue may have packets left to give. This may wait for another poller's burst.
    pub fn has_backlog(&mut self) -> bool {
        self.source.enter(|source| source.as_ref().is_some_and(Source::has_backlog)).unwrap_or(true)
    }
}

impl Drop for RxQueue {
    fn drop(&mut self) {
        self.state.polled.store(false, Ordering::Relaxed);
    }
}
