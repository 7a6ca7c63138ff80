//! Starting a port in two steps, so that a start that fails elsewhere leaves its output files as they were.

use super::{Phase, Port, State};
use crate::{Counts, Result};

impl Port {
    /// Starts the port, but leaves its output files as they are until [`start`](Self::start) or
    /// [`Runtime::begin_outputs`](crate::Runtime::begin_outputs). What is sent to them waits meanwhile.
    #[doc(hidden)]
    pub fn start_provisionally(&self) -> Result<()> {
        let mut state = self.state();
        state.start().inspect(|()| state.is_provisional = true)
    }
}

impl State {
    /// Does nothing to a device that has never been started.
    pub(crate) fn begin_outputs(&mut self) -> Result<()> {
        if !std::mem::take(&mut self.is_provisional) && self.phase == Phase::Stopped {
            return Ok(());
        }
        let begun = self.device.follow(&self.plan.args).and_then(|()| self.device.begin_outputs());
        begun.map_err(|error| error.about(&self.plan.name))
    }

    pub(crate) fn begin_outputs_unless_provisional(&mut self) -> Result<()> {
        if self.is_provisional { Ok(()) } else { self.begin_outputs() }
    }

    /// Fails if the stopped port's files lack packets, because for a while they could not be written.
    pub(super) fn check_outputs(&mut self) -> Result<()> {
        let sent = self.sent();
        self.device.check_outputs(&sent).map_err(|error| error.about(&self.plan.name))
    }

    pub(super) fn sent(&self) -> Counts {
        self.tx.iter().map(crate::port::queue::TxSlot::counts).sum()
    }
}
