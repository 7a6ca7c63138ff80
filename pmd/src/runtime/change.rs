//! Changing what a runtime runs.

use std::sync::PoisonError;

use super::{Runtime, pools};
use crate::base::error::refuse;
use crate::base::lock::lock;
use crate::driver::Host;
use crate::port::{PortChange, State};
use crate::{Config, DeviceSpec, Phase, Plan, Port, PortConfig, PortId, Result, logging};

/// A change that is ready to be made.
pub(crate) struct Prepared {
    plan: Plan,
    changes: Vec<(PortId, PortChange)>,
}

impl Runtime {
    /// The configuration, with each port's settings as they are now.
    pub fn config(&self) -> Config {
        let mut config = self.plan.config.clone();
        for ((_, settings), port) in config.ports.iter_mut().zip(&self.ports) {
            settings.clone_from(&port.state().plan.config);
        }
        config
    }

    /// Changes to `config`, which has as many ports. On failure all is as it was.
    ///
    /// A started port is restarted if it gets another device or other arguments, if the change cannot be made
    /// under traffic, or if it needs another pool. Its handles stay valid. The settings for workers apply to
    /// those that are launched next.
    pub fn reconfigure(&mut self, config: Config) -> Result<()> {
        let prepared = self.prepare(config, &[])?;
        self.commit(prepared, |runtime| {
            let mut ports = runtime.ports.iter();
            ports.try_for_each(|port| port.state().begin_outputs_unless_provisional())
        })
    }

    /// Does all of a change that disturbs no port: checks it, maps its pools and opens what devices it can.
    /// The ports that are `leaving` are left as they are, for the caller to close.
    pub(crate) fn prepare(&mut self, config: Config, leaving: &[PortId]) -> Result<Prepared> {
        if config.ports.len() != self.ports.len() {
            let cause = "the new configuration has another number of ports";
            return refuse(cause, "attach or close ports to change that");
        }
        let plan = self.plan.revised(config, &[&self.closed_ports(), leaving].concat())?;
        let (pools, mut changes) = (pools::adapt(&self.plan, &plan, &self.ports)?, Vec::new());
        for (id, next) in plan.ports.iter().enumerate().filter(|(_, next)| !next.is_closed) {
            let current = self.ports[id].state().plan.clone();
            // Opened now if both devices can be, so that a wrong name or path costs the running ports nothing.
            let opens_now = !next.has_device_of(&current) && !current.driver.is_exclusive();
            let device = opens_now.then(|| next.open(self.host_for(id))).transpose()?;
            changes.push((id, PortChange { plan: next.clone(), pool: pools[id].clone(), device }));
        }
        Ok(Prepared { plan, changes })
    }

    /// Makes the change, and then runs `rest`. If either fails, the ports are put back.
    pub(crate) fn commit<T>(
        &mut self,
        Prepared { plan, changes }: Prepared,
        rest: impl FnOnce(&Self) -> Result<T>,
    ) -> Result<T> {
        let (old_plan, mut undo_log) = (std::mem::replace(&mut self.plan, plan), Vec::new());
        let applied = changes.into_iter().try_for_each(|(id, change)| {
            self.apply(id, change).map(|undo| undo_log.push((id, undo)))
        });
        let outcome = applied.and_then(|()| rest(self));
        if outcome.is_ok() {
            for (id, undo) in undo_log {
                let result = self.ports[id].state().close_old_device(undo);
                self.note_closed(result);
            }
        } else {
            let failures =
                undo_log.into_iter().rev().filter_map(|(id, undo)| self.apply(id, undo).err());
            failures.for_each(|error| logging::warn!("cannot undo a change: {error}"));
            self.plan = old_plan;
        }
        outcome
    }

    fn apply(&mut self, id: PortId, change: PortChange) -> Result<PortChange> {
        let port = self.ports[id].clone();
        let _reloading = lock(&port.reload_lock);
        port.state().apply(change, self.host_for(id))
    }

    fn host_for(&mut self, id: PortId) -> &mut Host {
        let host = self.host.get_mut().unwrap_or_else(PoisonError::into_inner);
        host.port = id;
        host
    }

    /// Opens another device as a stopped port, with the lowest id that is free.
    ///
    /// It has a pool of its own, of the default size, until the runtime is reconfigured while the ports that
    /// could share it are stopped.
    pub fn attach(&mut self, device: DeviceSpec, settings: PortConfig) -> Result<PortId> {
        let (mut config, closed) = (self.config(), self.closed_ports());
        let id = closed.first().copied().unwrap_or(self.ports.len());
        let place = id..self.ports.len().min(id + 1);
        config.ports.splice(place.clone(), [(device, settings)]);
        for worker in &mut config.workers {
            worker
                .streams
                .retain(|stream| [stream.rx, stream.tx].iter().flatten().all(|end| end.port != id));
        }
        // A size that was chosen for the other ports says nothing about this one.
        let buffers = config.memory.buffers.take();
        let mut plan = self.plan.revised(config, closed.get(1..).unwrap_or_default())?;
        let planned = &plan.ports[id];

        let mut device = planned.open(self.host_for(id))?;
        let own = plan.sizing.pool(vec![id], &plan.ports)?;
        let node = device.status().node;
        let state =
            State::new(planned, device, pools::map(&plan, &own, |_| node)?, &plan.config.clock)?;
        self.ports.splice(place, [Port::new(id, state, self.supervisor.ports())]);
        self.supervisor.watch(&self.ports);
        plan.config.memory.buffers = buffers;
        self.plan = plan;
        Ok(id)
    }

    /// Closes the device of a stopped port and opens it again, which resets a card. The port keeps its settings,
    /// its rules and its counts.
    pub fn reset(&mut self, port: &Port) -> Result<()> {
        let _reloading = lock(&port.reload_lock);
        port.state().reset(self.host_for(port.id()))
    }

    fn closed_ports(&self) -> Vec<PortId> {
        self.ports.iter().filter(|port| port.state().phase == Phase::Closed).map(Port::id).collect()
    }
}
