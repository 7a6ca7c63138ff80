//! A port: one device, with the software that makes it look like every other.

mod apply;
pub mod capture;
mod captures;
mod change;
mod faults;
mod files;
mod info;
mod live;
mod outputs;
pub(crate) mod queue;
mod rules;
mod state;
mod stats;
mod wiring;

use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, Weak};

pub(crate) use apply::PortChange;
pub(crate) use info::History;
pub use info::PortInfo;
pub(crate) use live::{LiveStatus, MacAndMtu};
#[cfg(feature = "config")]
pub(crate) use rules::RuleSet;
pub use state::Phase;
pub(crate) use state::State;
pub use stats::PortStats;

use crate::base::error::refuse;
use crate::base::lock::lock;
use crate::driver::FlowControl;
use crate::{Error, MacFilter, Pool, PortConfig, PortId, QueueId, Result, RxQueue, TxQueue};

/// A handle to one port of a [`Runtime`](crate::Runtime). Clones are handles to the same port.
///
/// Its methods are for control threads. They take effect at once, even while queues are polled.
#[derive(Clone)]
pub struct Port {
    id: PortId,
    state: Arc<Mutex<State>>,
    /// Held, before `state`, while a reload changes the port. Opening a device that is busy takes seconds, so the
    /// control thread only tries this lock, and goes on to the other ports.
    pub(crate) reload_lock: Arc<Mutex<()>>,
    siblings: Weak<Mutex<Vec<Self>>>,
}

/// All the ports of a runtime, by id.
pub(crate) type PortList = Arc<Mutex<Vec<Port>>>;

impl Port {
    pub(crate) fn new(id: PortId, state: State, siblings: &PortList) -> Self {
        let (state, siblings) = (Arc::new(Mutex::new(state)), Arc::downgrade(siblings));
        Self { id, state, reload_lock: Arc::default(), siblings }
    }

    pub(crate) fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    /// The port's id.
    pub fn id(&self) -> PortId {
        self.id
    }

    /// Its counts of starts, recoveries and link changes.
    pub(crate) fn history(&self) -> History {
        self.state().history
    }

    /// The pool that the port receives into. Once the port is [closed](Self::close), it is one of a single buffer.
    pub fn pool(&self) -> Pool {
        self.state().pool.clone()
    }

    /// Starts traffic, and then empties the port's output files, the first time. Starting a started port does nothing.
    pub fn start(&self) -> Result<()> {
        let mut state = self.state();
        state.start().and_then(|()| state.begin_outputs())
    }

    /// Stops traffic, after a short wait for what was sent to leave. All else that is still queued is
    /// counted as [stopped](crate::DropReason::Stopped).
    pub fn stop(&self) {
        self.state().stop();
    }

    /// Stops the port and lets go of its device and its pool, and returns the failure that it had, if any. Its id
    /// is free for the next one that is [attached](crate::Runtime::attach).
    pub fn close(&self) -> Result<()> {
        let mut state = self.state();
        let result = state.close();
        state.release_pool();
        result
    }

    /// Changes the settings. On failure they are as they were.
    ///
    /// The filter, RSS, hashing, VLAN stripping and checksum checks can change under traffic, if the
    /// device allows. For the rest, the port must be stopped.
    pub fn configure(&self, config: PortConfig) -> Result<()> {
        self.state().configure(config)
    }

    /// Changes which frames the port admits, without stopping it.
    pub fn set_filter(&self, filter: MacFilter) -> Result<()> {
        let mut state = self.state();
        let config = PortConfig { filter, ..state.plan.config.clone() };
        state.configure(config)
    }

    /// Which pause frames the port's link uses, if it has flow control that a port can reach.
    pub fn flow_control(&self) -> Option<FlowControl> {
        self.state().device.flow_control()
    }

    /// Changes that, until the port lets go of its device. The link may go down for a moment.
    pub fn set_flow_control(&self, wanted: FlowControl) -> Result<()> {
        let mut state = self.state();
        if state.device.flow_control().is_none() {
            let cause = format!("{} has no flow control that can be set", state.plan.name);
            return refuse(
                cause,
                "that takes a card of the kernel's, under `net_af_packet` or `net_af_xdp`",
            );
        }
        state.device.set_flow_control(wanted)
    }

    /// Stops one receive queue of a started port, or starts it again, as the port's next start does.
    ///
    /// Meanwhile its packets wait in the device. Under a software parent, a file's wait there, and live ones
    /// are counted as stopped.
    pub fn set_rx_queue_stopped(&self, queue: u16, stopped: bool) -> Result<()> {
        let mut state = self.started()?;
        let index = self.index("receive", queue, state.plan.config.rx_queues)?;
        state.rx[index].set_stopped(stopped);
        Ok(())
    }

    /// Stops one transmit queue, or starts it again. A stopped queue takes nothing.
    pub fn set_tx_queue_stopped(&self, queue: u16, stopped: bool) -> Result<()> {
        let mut state = self.started()?;
        let index = self.index("transmit", queue, state.plan.config.tx_queues)?;
        state.tx[index].set_stopped(stopped);
        Ok(())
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

    /// Takes the handle to a transmit queue, as one for each of `senders`. Several then share it.
    pub(crate) fn tx_shares(&self, queue: u16, senders: usize) -> Result<Vec<TxQueue>> {
        if senders == 1 {
            return Ok(vec![self.tx_queue(queue)?]);
        }
        let mut state = self.state();
        let (count, depth) = (state.plan.config.tx_queues, state.plan.shared_tx_depth());
        let shares =
            self.take("transmit", queue, count, |index| state.tx[index].shares(senders, depth));
        state.extend_captures();
        shares
    }

    fn started(&self) -> Result<MutexGuard<'_, State>> {
        let stopped = || {
            Error::config(format!("port {} is not started", self.id)).with_remedy("start it first")
        };
        Some(self.state()).filter(|state| state.is_started()).ok_or_else(stopped)
    }

    fn index(&self, side: &str, queue: u16, count: u16) -> Result<usize> {
        if queue >= count {
            let cause = format!("there is no {side} {}", QueueId::new(self.id, queue));
            return refuse(cause, format!("the port has {count}"));
        }
        Ok(queue.into())
    }

    fn take<T>(
        &self,
        side: &str,
        queue: u16,
        count: u16,
        take: impl FnOnce(usize) -> Option<T>,
    ) -> Result<T> {
        take(self.index(side, queue, count)?).ok_or_else(|| {
            Error::config(format!("{side} {} is taken", QueueId::new(self.id, queue)))
                .with_remedy("drop its handle first")
        })
    }
}

impl fmt::Debug for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Port").field(&self.id).finish()
    }
}
