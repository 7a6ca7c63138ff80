//! Giving a port another plan, and with that perhaps another device. Its handles and counts stay.

use super::{Phase, State};
use crate::base::error::refuse;
use crate::driver::{GuardedDevice, Host};
use crate::plan::PortPlan;
use crate::{Pool, Result};

/// The plan and the pool that a port is to get.
pub(crate) struct PortChange {
    pub(crate) plan: PortPlan,
    pub(crate) pool: Pool,
    /// The plan's device, if it is open already.
    pub(crate) device: Option<GuardedDevice>,
}

impl State {
    /// Applies `next`, and returns the change that undoes it. A failure changes nothing.
    pub(crate) fn apply(&mut self, next: PortChange, host: &mut Host) -> Result<PortChange> {
        let mut undo =
            PortChange { plan: self.plan.clone(), pool: self.pool.clone(), device: None };
        if self.phase == Phase::Closed || next.plan.has_device_of(&self.plan) {
            return self.change_to(&next.plan, &next.pool).map(|()| undo);
        }
        let starts = self.phase != Phase::Stopped;
        self.device.prepare_to_yield(&next.plan.args);
        undo.device = self.detach_device();
        if let Err(error) = self.attach_device(next, starts, host) {
            self.detach_device();
            self.failure = self.attach_device(undo, starts, host).err();
            return Err(error);
        }
        Ok(undo)
    }

    /// Closes the device of a stopped port, and opens it again.
    pub(crate) fn reset(&mut self, host: &mut Host) -> Result<()> {
        self.check_open()?;
        if self.phase != Phase::Stopped {
            return refuse(format!("{} is started", self.plan.name), "stop it first");
        } else if self.plan.args.has_files() {
            return refuse(
                format!("a reset would begin the files of {} anew", self.plan.name),
                "close it, and attach it again",
            );
        }
        drop(self.release_device());
        let device = self.plan.open(host);
        self.failure = device.as_ref().err().cloned();
        device.map(|device| self.insert_device(device))
    }

    /// Closes the device that [`apply`](Self::apply) replaced, if any. Fails if its files lack packets.
    pub(crate) fn close_old_device(&self, undo: PortChange) -> Result<()> {
        let Some(mut device) = undo.device else { return Ok(()) };
        device.check_outputs(&self.sent()).map_err(|error| error.about(&undo.plan.name))
    }

    /// Lets go of the device, so that it undoes what it changed before another begins. One that has files is
    /// returned instead: opened again, it would start them anew. So is one that has just handed over an
    /// interface, which may have been renamed since it was opened.
    fn detach_device(&mut self) -> Option<GuardedDevice> {
        let has_interface = self.is_started() && self.plan.driver.follows_interface();
        self.stop_for_restart();
        let device = self.release_device();
        (has_interface || self.plan.args.has_files()).then_some(device)
    }

    fn attach_device(&mut self, change: PortChange, starts: bool, host: &mut Host) -> Result<()> {
        let PortChange { plan, pool, device } = change;
        self.insert_device(device.map_or_else(|| plan.open(host), Ok)?);
        self.failure = None;
        self.change_to(&plan, &pool)?;
        if starts { self.start() } else { Ok(()) }
    }
}
