//! Changing what a runtime runs.

use std::sync::PoisonError;

use super::{Runtime, pools};
use crate::plan::{PoolPlan, Sizing};
use crate::port::{Outfit, State};
use crate::{Config, DeviceSpec, Error, Phase, Port, PortConfig, PortId, Result};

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
        self.reconfigure_and(config, |_| Ok(()))
    }

    /// Likewise, and then runs `rest`. If that fails, the change is undone too.
    pub(crate) fn reconfigure_and<T>(
        &mut self,
        config: Config,
        rest: impl FnOnce(&Self) -> Result<T>,
    ) -> Result<T> {
        if config.ports.len() != self.ports.len() {
            let other = Error::config("the new configuration has another number of ports");
            return Err(other.with_remedy("attach or close ports to change that"));
        }
        let plan = self.plan.revised(config, &self.closed_ports())?;
        let (pools, sizing) =
            (pools::adapt(&self.plan, &plan, &self.ports)?, Sizing::new(&plan.config));
        let (old_plan, mut formers) = (std::mem::replace(&mut self.plan, plan), Vec::new());
        let worn = (0..self.ports.len()).try_for_each(|id| {
            self.wear(id, Outfit::new(&self.plan.ports[id], &pools[id], &sizing))
                .map(|former| formers.push(former))
        });
        worn.and_then(|()| rest(self)).inspect_err(|_| {
            let failures = formers
                .into_iter()
                .enumerate()
                .rev()
                .filter_map(|(id, former)| self.wear(id, former).err());
            failures.for_each(|error| log::warn!("cannot undo a change: {error}"));
            self.plan = old_plan;
        })
    }

    fn wear(&mut self, id: PortId, outfit: Outfit) -> Result<Outfit> {
        let host = self.host.get_mut().unwrap_or_else(PoisonError::into_inner);
        host.port = id;
        self.ports[id].state().wear(outfit, host)
    }

    /// Opens another device as a stopped port, with the lowest id that is free.
    ///
    /// It has a pool of its own, until the runtime is reconfigured while the ports that could share it
    /// are stopped.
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
        let plan = self.plan.revised(config, closed.get(1..).unwrap_or_default())?;
        let (planned, sizing) = (&plan.ports[id], Sizing::new(&plan.config));

        let host = self.host.get_mut().unwrap_or_else(PoisonError::into_inner);
        host.port = id;
        let mut device = planned.open(host)?;
        let own = PoolPlan { config: sizing.pool(&[planned], &plan.ports)?, ports: vec![id] };
        let node = device.status().node;
        let state = State::new(planned, device, pools::map(&plan, &own, |_| node)?, sizing)?;
        self.ports.splice(place, [Port::new(id, state)]);
        self.control.watch(&self.ports);
        self.plan = plan;
        Ok(id)
    }

    fn closed_ports(&self) -> Vec<PortId> {
        self.ports.iter().filter(|port| port.state().phase == Phase::Closed).map(Port::id).collect()
    }
}
