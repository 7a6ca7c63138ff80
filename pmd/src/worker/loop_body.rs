//! What a worker's poll loop calls in each round: streams, or a stage of an app.

use std::any::Any;
use std::time::Duration;

use super::{StreamReport, Unsent};
use crate::Sleeper;

/// The queues of one worker, with the code that serves them.
pub(crate) trait LoopBody: Send + 'static {
    /// Sends a burst of what goes out before anything is received. Returns whether there may be more.
    fn prime(&mut self) -> bool {
        false
    }

    /// Polls each input once, and forwards what it gives. Returns whether any packet moved.
    fn poll_once<const RECORD: bool>(&mut self) -> bool;

    /// The file descriptors that it sleeps on besides those of its queues.
    fn wakers(&self) -> usize {
        0
    }

    /// Prepares to sleep, and returns for how long at most.
    fn arm(&mut self, sleeper: &mut Sleeper) -> Duration;

    /// Does the application's last work, before what is held is flushed.
    fn wind_up(&mut self) {}

    /// Tries once more to send what is held. Returns whether anything is still on its way.
    fn flush(&mut self) -> bool;

    /// Learns that other workers will carry on with its queues.
    fn expect_successor(&mut self) {}

    /// Takes the packets that wait for room, for the next workers to send.
    fn take_unsent(&mut self) -> Vec<Unsent> {
        Vec::new()
    }

    /// Frees what is held, and counts it. This follows a panic too.
    fn stop(&mut self);

    /// Drops the application's state, and returns the last reports and the queues.
    fn finish(self) -> (Vec<StreamReport>, Box<dyn Any + Send>);

    /// The reports of its streams, in the plan's order.
    fn reports(&mut self) -> Vec<StreamReport>;

    /// Swaps its forwarders for those in `other`. A stage has none.
    fn exchange(&mut self, _other: &mut dyn Any) {}
}
