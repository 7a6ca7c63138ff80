//! One worker's closures and their state.

use std::time::Duration;

use super::Worker;
use crate::channel::Receiver;
use crate::{Burst, Sleeper};

/// The messages that one channel may deliver between two rounds, so that it cannot starve the ports.
pub(super) const MESSAGES_A_ROUND: usize = 32;

/// For each worker of an app, its number in its stage, and its code.
pub(crate) type Programs = Vec<(usize, Box<dyn AnyProgram>)>;

/// A program of any type. This is a burst's one dynamic call into the application.
pub(crate) trait AnyProgram: Send {
    fn on_burst(&mut self, burst: &mut Burst, worker: &mut Worker);

    /// Calls the timers that are due, and delivers messages. Returns whether there were any of those.
    fn run_handlers(&mut self, worker: &mut Worker) -> bool;

    /// Calls its hooks for that moment.
    fn run_hooks(&mut self, moment: Moment, worker: &mut Worker);

    fn inboxes(&self) -> usize;

    fn arm(&self, sleeper: &mut Sleeper);

    /// When the next timer is due, by [`Worker::now`].
    fn next_timer(&self) -> Option<Duration>;
}

pub(super) struct Program<S, F> {
    pub(super) state: S,
    pub(super) on_burst: F,
    pub(super) handlers: Handlers<S>,
}

pub(super) struct Handlers<S> {
    pub(super) timers: Vec<Timer<S>>,
    pub(super) inboxes: Vec<Box<dyn AnyInbox<S>>>,
    pub(super) hooks: Vec<(Moment, Box<OnTimer<S>>)>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Moment {
    Start,
    Stop,
}

type OnTimer<S> = dyn FnMut(&mut S, &mut Worker) + Send;

pub(super) struct Timer<S> {
    pub(super) period: Duration,
    pub(super) due: Duration,
    pub(super) call: Box<OnTimer<S>>,
}

pub(super) struct Inbox<T, F> {
    pub(super) receiver: Receiver<T>,
    pub(super) call: F,
}

/// An inbox of any messages.
pub(super) trait AnyInbox<S>: Send {
    /// Returns whether there were any.
    fn deliver(&mut self, state: &mut S, worker: &mut Worker) -> bool;

    fn arm(&self, sleeper: &mut Sleeper);
}

impl<S, T: Send, F: FnMut(&mut S, T, &mut Worker) + Send> AnyInbox<S> for Inbox<T, F> {
    fn deliver(&mut self, state: &mut S, worker: &mut Worker) -> bool {
        let messages = std::iter::from_fn(|| self.receiver.try_receive()).take(MESSAGES_A_ROUND);
        messages.fold(false, |_, message| {
            (self.call)(state, message, worker);
            worker.end_handler();
            true
        })
    }

    fn arm(&self, sleeper: &mut Sleeper) {
        self.receiver.arm(sleeper);
    }
}

impl<S: Send, F: FnMut(&mut S, &mut Burst, &mut Worker) + Send> AnyProgram for Program<S, F> {
    fn on_burst(&mut self, burst: &mut Burst, worker: &mut Worker) {
        (self.on_burst)(&mut self.state, burst, worker);
    }

    fn run_handlers(&mut self, worker: &mut Worker) -> bool {
        let Handlers { timers, inboxes, .. } = &mut self.handlers;
        if !timers.is_empty() {
            let now = worker.now();
            for timer in timers.iter_mut().filter(|timer| timer.due <= now) {
                let late = now.saturating_sub(timer.due).as_nanos() % timer.period.as_nanos();
                timer.due = now
                    .saturating_sub(Duration::from_nanos_u128(late))
                    .saturating_add(timer.period);
                (timer.call)(&mut self.state, worker);
                worker.end_handler();
            }
        }
        inboxes.iter_mut().fold(false, |any, inbox| inbox.deliver(&mut self.state, worker) | any)
    }

    fn run_hooks(&mut self, moment: Moment, worker: &mut Worker) {
        for (_, mut hook) in self.handlers.hooks.extract_if(.., |(own, _)| *own == moment) {
            hook(&mut self.state, worker);
            worker.end_handler();
        }
    }

    fn inboxes(&self) -> usize {
        self.handlers.inboxes.len()
    }

    fn arm(&self, sleeper: &mut Sleeper) {
        self.handlers.inboxes.iter().for_each(|inbox| inbox.arm(sleeper));
    }

    fn next_timer(&self) -> Option<Duration> {
        self.handlers.timers.iter().map(|timer| timer.due).min()
    }
}
