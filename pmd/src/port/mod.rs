//! A port: one device, with the software that makes it look like every other.

mod info;
mod state;
mod stats;
mod wiring;

use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

pub use info::{PortInfo, Steering};
pub(crate) use state::State;
pub use stats::PortStats;

use crate::{Error, MacFilter, Pool, PortConfig, PortId, QueueId, Result, RxQueue, TxQueue};

/// A handle to one port of a [`Runtime`](crate::Runtime). Clones are handles to the same port.
///
/// Its methods are for control threads. They take effect at once, even while queues are polled.
#[derive(Clone)]
pub struct Port {
    id: PortId,
    state: Arc<Mutex<State>>,
}

impl Port {
    pub(crate) fn new(id: PortId, state: State) -> Self {
        Self { id, state: Arc::new(Mutex::new(state)) }
    }

    pub(crate) fn state(&self) -> MutexGuard<'_, State> {
        // A driver that panicked must not keep the others from being closed.
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The port's id.
    pub fn id(&self) -> PortId {
        self.id
    }

    /// What the port is like now.
    pub fn info(&self) -> PortInfo {
        self.state().info()
    }

    /// The pool that the port receives into.
    pub fn pool(&self) -> Pool {
        self.state().pool.clone()
    }

    /// Starts traffic. Starting a started port does nothing.
    pub fn start(&self) -> Result<()> {
        self.state().start()
    }

    /// Stops traffic, after a short wait for what was sent to leave. All else that is still queued is
    /// counted as [stopped](crate::DropReason::Stopped).
    pub fn stop(&self) {
        self.state().stop();
    }

    /// Changes the settings of a stopped port. On failure they are as they were.
    pub fn configure(&self, config: PortConfig) -> Result<()> {
        self.state().configure(config)
    }

    /// Changes which frames the port admits, without stopping it.
    pub fn set_filter(&self, filter: MacFilter) -> Result<()> {
        self.state().set_filter(filter)
    }

    /// Takes the handle to a receive queue. There is one at a time.
    pub fn rx_queue(&self, queue: u16) -> Result<RxQueue> {
        let state = self.state();
        self.take("receive", queue, state.plan.config.rx_queues, |index| state.rx[index].handle())
    }

    /// Takes the handle to a transmit queue. There is one at a time.
    pub fn tx_queue(&self, queue: u16) -> Result<TxQueue> {
        let state = self.state();
        self.take("transmit", queue, state.plan.config.tx_queues, |index| state.tx[index].handle())
    }

    /// The counts since the port was opened, or since they were cleared.
    pub fn stats(&self) -> PortStats {
        self.state().stats()
    }

    /// Makes every count start again from 0.
    pub fn clear_stats(&self) {
        self.state().clear_stats();
    }

    /// A patient receive queue in which packets wait, and that nobody polls.
    pub(crate) fn neglected_queue(&self) -> Option<QueueId> {
        let queue = self.state().rx.iter().position(crate::queue::RxSlot::is_neglected)?;
        Some(QueueId::new(self.id, queue as u16))
    }

    fn take<T>(
        &self,
        side: &str,
        queue: u16,
        count: u16,
        take: impl FnOnce(usize) -> Option<T>,
    ) -> Result<T> {
        let id = QueueId::new(self.id, queue);
        if queue >= count {
            return Err(Error::config(format!("there is no {side} {id}"))
                .with_remedy(format!("the port has {count}")));
        }
        take(queue.into()).ok_or_else(|| {
            Error::config(format!("{side} {id} is taken")).with_remedy("drop its handle first")
        })
    }
}

impl fmt::Debug for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Port").field(&self.id).finish()
    }
}
