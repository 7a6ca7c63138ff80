//! The loop that a worker's thread runs.

use std::any::Any;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use crossbeam::channel::{Receiver, Sender, TryRecvError};
use pollmode_mbuf::cycles;
use pollmode_rxq::Waker;

use super::{LoopBody, StreamReport, UnsentPackets, WorkerReport};
use crate::base::panics;
use crate::{Error, Result, Sleeper};

/// Empty rounds before a worker that may sleep does so: some tens of microseconds.
const SPIN_ROUNDS: u32 = 1000;
/// How long a worker may send its first packets before it looks for commands.
const PRIMING: Duration = Duration::from_secs(2);
/// How long a stopping worker keeps trying to send what it holds.
const LINGER: Duration = Duration::from_millis(200);

pub(super) enum Command {
    Report(Sender<WorkerReport>),
    /// A `Vec<Option<F>>` of forwarders to swap in. It goes back with the old ones, to be dropped elsewhere.
    Exchange(Box<dyn Any + Send>, Sender<Box<dyn Any + Send>>),
    /// From now on, a stop leaves the packets that wait for room here.
    KeepUnsent(UnsentPackets),
    Stop,
}

/// The way to command one worker.
pub(super) struct Commander {
    pub(super) commands: Sender<Command>,
    /// Tells the worker to look at its channel, which costs too much to do in every round.
    has_command: AtomicBool,
    waker: Waker,
}

impl Commander {
    pub(super) fn new(commands: Sender<Command>) -> std::io::Result<Self> {
        Ok(Self { commands, has_command: AtomicBool::new(false), waker: Waker::new()? })
    }

    pub(super) fn send(&self, command: Command) {
        // A worker that has ended needs no telling.
        let _ = self.commands.send(command);
        self.has_command.store(true, Ordering::Release);
        self.waker.wake();
    }
}

/// What a worker does in a round in which no packet moved.
#[derive(Clone, Copy)]
pub(super) enum IdleAction {
    Spin,
    /// It shares its CPU with another worker, which may have work.
    Yield,
    Sleep,
}

pub(super) struct Lcore<D> {
    pub(super) body: D,
    pub(super) commands: Receiver<Command>,
    pub(super) commander: Arc<Commander>,
    pub(super) idle: IdleAction,
    pub(super) sleeper: Sleeper,
    pub(super) record: bool,
    pub(super) launched: (Instant, u64),
    /// The time without traffic. It is taken while there is none, so that load costs nothing to measure.
    pub(super) idle_cycles: u64,
    /// When the last idle round ended.
    pub(super) idle_since: u64,
    pub(super) unsent: Option<UnsentPackets>,
}

impl<D: LoopBody> Lcore<D> {
    /// Forwards until told to stop, or until the application panics.
    pub(super) fn run(&mut self) -> Result<()> {
        // After a panic the forwarders are never called again, and the queues are in a sound state.
        let outcome = panic::catch_unwind(AssertUnwindSafe(|| {
            match (self.prime(), self.record) {
                (true, true) => self.poll::<true>(),
                (true, false) => self.poll::<false>(),
                (false, _) => {}
            }
            self.body.wind_up();
            self.unsent.iter().for_each(|_| self.body.expect_successor());
            self.linger();
            self.unsent.iter().for_each(|kept| kept.add(self.body.take_unsent()));
        }));
        self.body.stop();
        outcome.map_err(|panic| {
            let text = panics::message(&*panic).unwrap_or("with no message");
            Error::runtime(format!("panicked: {text}"))
        })
    }

    /// Returns whether to go on. A stop cuts it short only once it has taken long, so that a brief run still
    /// sends all its first packets.
    fn prime(&mut self) -> bool {
        while self.body.prime() {
            if self.commander.has_command.load(Ordering::Relaxed)
                && self.launched.0.elapsed() > PRIMING
                && !self.run_commands()
            {
                return false;
            }
        }
        true
    }

    #[inline(never)]
    fn poll<const RECORD: bool>(&mut self) {
        let mut empty_rounds = 0;
        loop {
            if self.body.poll_once::<RECORD>() {
                empty_rounds = 0;
            } else {
                empty_rounds = self.idle(empty_rounds);
            }
            if self.commander.has_command.load(Ordering::Relaxed) && !self.run_commands() {
                return;
            }
        }
    }

    /// Returns the new count of empty rounds.
    #[inline(never)]
    fn idle(&mut self, empty_rounds: u32) -> u32 {
        let start = if empty_rounds == 0 { cycles() } else { self.idle_since };
        match self.idle {
            IdleAction::Sleep if empty_rounds >= SPIN_ROUNDS => self.sleep(),
            IdleAction::Spin | IdleAction::Sleep => std::hint::spin_loop(),
            IdleAction::Yield => thread::yield_now(),
        }
        self.idle_since = cycles();
        self.idle_cycles += self.idle_since.saturating_sub(start);
        empty_rounds.saturating_add(1)
    }

    fn sleep(&mut self) {
        self.commander.waker.arm(&mut self.sleeper);
        if self.commander.has_command.load(Ordering::Relaxed) {
            self.sleeper.stay_awake();
        }
        let longest = self.body.arm(&mut self.sleeper);
        self.sleeper.sleep(longest);
    }

    /// Carries out the commands that are waiting. Returns whether to go on.
    #[cold]
    fn run_commands(&mut self) -> bool {
        // Acquire pairs with the release in `Commander::send`, which follows the command.
        self.commander.has_command.swap(false, Ordering::Acquire);
        loop {
            match self.commands.try_recv() {
                // The asker may have given up waiting.
                Ok(Command::Report(reply)) => {
                    let streams = self.body.reports();
                    drop(reply.try_send(self.report(streams)));
                }
                Ok(Command::Exchange(mut forwarders, reply)) => {
                    self.body.exchange(&mut *forwarders);
                    drop(reply.try_send(forwarders));
                }
                Ok(Command::KeepUnsent(kept)) => self.unsent = Some(kept),
                Ok(Command::Stop) | Err(TryRecvError::Disconnected) => return false,
                Err(TryRecvError::Empty) => return true,
            }
        }
    }

    fn linger(&mut self) {
        let deadline = Instant::now() + LINGER;
        while self.body.flush() && Instant::now() < deadline {
            thread::yield_now();
        }
    }

    /// Drops the application's state, and returns the last report and the queues.
    pub(super) fn finish(self) -> (WorkerReport, Box<dyn Any + Send>) {
        let report = self.report(Vec::new());
        let (streams, queues) = self.body.finish();
        (WorkerReport { streams, ..report }, queues)
    }

    fn report(&self, streams: Vec<StreamReport>) -> WorkerReport {
        WorkerReport {
            streams,
            idle_cycles: self.idle_cycles,
            elapsed: self.launched.0.elapsed(),
            cycles: cycles().wrapping_sub(self.launched.1),
        }
    }
}
