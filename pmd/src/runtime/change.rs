//! Changing what a runtime runs.

use std::sync::PoisonError;

use super::{Runtime, pools};
use crate::plan::{PoolPlan, Sizing};
use crate::port::State;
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

    /// Changes to `config`, which has the same devices. On failure all is as it was.
    ///
    /// A started port is restarted if the change cannot be made under traffic, or needs a larger pool.
    /// Its handles stay valid. The settings for workers apply to those that are launched next.
    pub fn reconfigure(&mut self, config: Config) -> Result<()> {
        if !config.ports.iter().map(|(device, _)| device).eq(self
            .plan
            .config
            .ports
            .iter()
            .map(|(device, _)| device))
        {
            let other = Error::config("the new configuration has other devices");
            return Err(other.with_remedy("attach or close ports to change those"));
        }
        let plan = self.plan.revised(config, &self.closed_ports())?;
        let (pools, sizing) = (pools::adapt(&plan, &self.ports)?, Sizing::new(&plan.config));
        let mut changed: Vec<(&Port, _, _)> = Vec::new();
        for ((port, planned), pool) in self.ports.iter().zip(&plan.ports).zip(&pools) {
            let mut state = port.state();
            let before = (port, state.plan.clone(), state.pool.clone());
            if let Err(error) = state.adopt(planned, pool, &sizing) {
                for (port, planned, pool) in changed.iter().rev() {
                    let undone = port.state().adopt(planned, pool, &Sizing::new(&self.plan.config));
                    undone.unwrap_or_else(|error| log::warn!("cannot undo a change: {error}"));
                }
                return Err(error);
            }
            changed.push(before);
        }
        self.plan = plan;
        Ok(())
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
        let mut device =
            planned.driver.open(&planned.args, host).map_err(|error| error.about(&planned.name))?;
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
