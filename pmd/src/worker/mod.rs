//! Pinned workers that own their queues.

mod allocations;
mod app_counters;
mod backlog;
mod branch;
mod eof;
mod fan_out;
mod forward;
mod fwd_stream;
mod lcore;
mod loop_body;
mod matches;
mod origins;
mod output;
mod report;
mod shares;
mod streams;
mod tx_handles;
mod wait;

use std::any::Any;
use std::cell::Cell;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

pub(crate) use app_counters::{AppCounters, drop_state};
use crossbeam::channel;
pub use eof::DrainWatch;
pub use forward::{Context, Forward};
use lcore::{Command, Commander, IdleAction, Lcore};
use pollmode_mbuf::thread_counts;
pub use report::{StreamReport, WorkerReport};
#[cfg(feature = "config")]
pub(crate) use shares::hash_name;
pub(crate) use shares::outputs_in_use;
use streams::Streams;
pub(crate) use wait::{Wait, Waits};
pub(crate) use {
    allocations::Allocations, backlog::Backlog, loop_body::LoopBody, output::Output,
    tx_handles::TxHandles,
};

use crate::base::error::OrCannot;
use crate::runtime::{Unsent, UnsentPackets};
use crate::{
    Caches, Config, Error, Idle, Result, Runtime, Sleeper, Stream, logging, pin_current_thread,
};

/// How long a worker may take to answer before it is taken to be stuck.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(10);

/// A worker with this many questions waiting is stuck, and more would only fill the memory.
const MOST_UNANSWERED: usize = 1024;

thread_local!(static IS_WORKER: Cell<bool> = const { Cell::new(false) });

/// Whether this thread is a worker, which must never wait for workers.
pub(crate) fn is_on_worker() -> bool {
    IS_WORKER.get()
}

/// The running workers of a [`Runtime`]. Dropping this stops them.
pub struct Workers {
    commanders: Arc<[Arc<Commander>]>,
    threads: Vec<JoinHandle<Ended>>,
    unsent: UnsentPackets,
    /// As they were at the launch.
    pub(crate) waits: Waits,
}

/// A worker's outcome and last report. Its queues come too, so that none counts as unpolled while another worker runs.
type Ended = (Result<()>, WorkerReport, Box<dyn Any + Send>);

impl Runtime {
    /// Starts the plan's workers. `forwarder` makes the handler of each stream.
    pub fn launch<F: Forward>(&self, mut forwarder: impl FnMut(&Stream) -> F) -> Result<Workers> {
        for queue in self.plan().unpolled_queues() {
            logging::warn!("nobody polls receive {queue}, so what arrives there is not forwarded");
        }
        let ends = self.plan().streams().flat_map(|stream| [stream.rx, stream.tx]).flatten();
        let pools: Vec<_> = ends.map(|queue| self.ports()[queue.port].pool()).collect();
        let (mut outputs, waits) = (TxHandles::take_all(self)?, Waits::new(self));
        let (workers, mut shares) = (&self.plan().config().workers, Vec::new());
        let bodies = workers.iter().map(|worker| {
            let caches = Caches::new(&pools);
            Streams::new(
                self,
                &worker.streams,
                &waits,
                &mut outputs,
                caches,
                &mut shares,
                &mut forwarder,
            )
        });
        let mut bodies: Vec<_> = bodies.collect::<Result<_>>()?;
        for (worker, position, packets) in self.unsent.hand_out(workers) {
            bodies[worker].inherit(position, packets);
        }
        Workers::assign(self, bodies)
    }
}

impl Workers {
    /// Starts a thread for each of the plan's workers. The `bodies` have taken every queue already, so that
    /// no packet meets one without a poller.
    pub(crate) fn assign<D: LoopBody>(runtime: &Runtime, bodies: Vec<D>) -> Result<Self> {
        let config = runtime.plan().config();
        let (mut lcores, mut commanders) = (Vec::new(), Vec::new());
        for (index, (body, worker)) in bodies.into_iter().zip(&config.workers).enumerate() {
            let (sender, commands) = channel::unbounded();
            let commander = Arc::new(Commander::new(sender).or_cannot("make a worker")?);
            commanders.push(Arc::clone(&commander));
            let descriptors = descriptors_of(runtime, &worker.streams) + body.wakers();
            lcores.push(Lcore {
                body,
                idle_cycles: 0,
                idle_since: 0,
                unsent: None,
                commands,
                commander,
                idle: idle_action_of(config, index),
                sleeper: Sleeper::with_capacity(descriptors),
                record: config.record_cycles || config.record_bursts,
                launched: (Instant::now(), pollmode_mbuf::cycles()),
            });
        }
        let mut workers = Self {
            commanders: commanders.into(),
            threads: Vec::new(),
            unsent: runtime.unsent.clone(),
            waits: Waits::new(runtime),
        };
        for (lcore, worker) in lcores.into_iter().zip(&config.workers) {
            workers.spawn(lcore, worker.cpus.clone())?;
        }
        Ok(workers)
    }

    fn spawn<D: LoopBody>(&mut self, mut lcore: Lcore<D>, cpus: Vec<usize>) -> Result<()> {
        let (index, everyone) = (self.threads.len(), Arc::clone(&self.commanders));
        let work = move || {
            IS_WORKER.set(true);
            let outcome = pin_current_thread(&cpus).and_then(|()| lcore.run());
            if outcome.is_err() {
                everyone.iter().for_each(|commander| commander.send(Command::Stop));
            }
            let outcome = outcome.map_err(|error| error.about(format!("worker {index}")));
            let (report, queues) = lcore.finish();
            (outcome, report, queues)
        };
        let thread = thread::Builder::new().name(format!("pollmode-w{index}")).spawn(work);
        self.threads.push(thread.or_cannot("start a worker")?);
        Ok(())
    }

    /// Whether the workers have ended by themselves, because one failed. [`stop`](Self::stop) says why.
    pub fn have_failed(&self) -> bool {
        self.threads.iter().any(JoinHandle::is_finished)
    }

    /// Asks each worker what it has done so far.
    pub fn reports(&self) -> Result<Vec<WorkerReport>> {
        let silent = |index| Error::runtime(format!("worker {index} does not answer"));
        let answers = self.reports_within(ANSWER_TIMEOUT).into_iter().enumerate();
        answers.map(|(index, answer)| answer.ok_or_else(|| silent(index))).collect()
    }

    /// The report of each worker that answers in time.
    pub(crate) fn reports_within(&self, timeout: Duration) -> Vec<Option<WorkerReport>> {
        let ask = |commander: &Arc<Commander>| {
            let (reply, answer) = channel::bounded(1);
            if commander.commands.len() < MOST_UNANSWERED {
                commander.send(Command::Report(reply));
            }
            answer
        };
        let answers: Vec<_> = self.commanders.iter().map(ask).collect();
        let deadline = Instant::now() + timeout;
        answers.iter().map(|answer| answer.recv_deadline(deadline).ok()).collect()
    }

    /// Waits until the workers have nothing left to do, for at most `limit`. Returns whether they got there.
    pub(crate) fn drain(&self, limit: Duration) -> bool {
        let (start, mut last) = (Instant::now(), Vec::new());
        let ask = || self.reports_within(limit.saturating_sub(start.elapsed()));
        while let Some(now) = ask().into_iter().collect::<Option<Vec<_>>>() {
            // Each has looked since the last observation, and found nothing.
            let is_done = |(then, now): (&WorkerReport, &WorkerReport)| {
                now.idle_cycles > then.idle_cycles
                    && now.streams == then.streams
                    && now.streams.iter().all(|stream| stream.blocked_by.is_none())
            };
            if last.len() == now.len() && last.iter().zip(&now).all(is_done) {
                return true;
            } else if start.elapsed() > limit {
                break;
            }
            last = now;
            thread::sleep(Duration::from_millis(1));
        }
        false
    }

    /// Swaps in, between two bursts, each forwarder that is given. They are by worker and then by stream,
    /// and of the type that was launched. Returns how many packets each of the old ones still held.
    pub(crate) fn exchange<F: Forward>(&self, forwarders: Vec<Vec<Option<F>>>) -> Vec<Vec<u64>> {
        let exchange = |(commander, forwarders): (&Arc<Commander>, Vec<Option<F>>)| {
            let (reply, old) = channel::bounded(1);
            commander.send(Command::Exchange(Box::new(forwarders), reply));
            // A worker that is stuck makes the change when it goes on.
            let old = old.recv_timeout(ANSWER_TIMEOUT).ok().and_then(|old| old.downcast().ok());
            let old: Vec<Option<F>> = old.map_or_else(Vec::new, |old| *old);
            old.into_iter().map(thread_counts::drop_and_count).collect()
        };
        self.commanders.iter().zip(forwarders).map(exchange).collect()
    }

    /// Has the next stop keep a file's packets that wait for room, and not drop them. The runtime's next
    /// workers send them first; if it has none, they count as [stopped](crate::DropReason::Stopped).
    #[doc(hidden)]
    pub fn keep_unsent(&self) {
        for commander in &*self.commanders {
            commander.send(Command::KeepUnsent(self.unsent.clone()));
        }
    }

    /// Stops the workers, and returns their last reports, or the first one's failure.
    pub fn stop(mut self) -> Result<Vec<WorkerReport>> {
        let (outcome, reports) = self.join();
        outcome.map(|()| reports.into_iter().flatten().collect())
    }

    /// Tells the workers to stop, and waits until they have.
    pub(crate) fn dismiss(&self) {
        self.commanders.iter().for_each(|commander| commander.send(Command::Stop));
        while !self.threads.iter().all(JoinHandle::is_finished) {
            thread::sleep(Duration::from_micros(200));
        }
    }

    /// As [`stop`](Self::stop), with the reports of those that failed too, if they could make one.
    pub(crate) fn join(&mut self) -> (Result<()>, Vec<Option<WorkerReport>>) {
        self.commanders.iter().for_each(|commander| commander.send(Command::Stop));
        let ended: Vec<_> = self.threads.drain(..).map(JoinHandle::join).collect();
        let part = |ended: thread::Result<Ended>| match ended {
            Ok((outcome, report, _queues)) => (outcome, Some(report)),
            Err(_) => (Err(Error::runtime("a worker's state panicked while stopping")), None),
        };
        let (outcomes, reports): (Vec<_>, _) = ended.into_iter().map(part).collect();
        (outcomes.into_iter().collect(), reports)
    }
}

impl Drop for Workers {
    fn drop(&mut self) {
        // Whoever wants to know about failures calls `stop`.
        let _ = self.join();
    }
}

impl std::fmt::Debug for Workers {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Workers").field(&self.threads.len()).finish()
    }
}

fn idle_action_of(config: &Config, index: usize) -> IdleAction {
    let own = &config.workers[index].cpus;
    let on_own_cpus =
        config.workers.iter().filter(|worker| worker.cpus.iter().any(|cpu| own.contains(cpu)));
    match config.idle {
        Idle::Sleep => IdleAction::Sleep,
        Idle::Poll if on_own_cpus.count() > 1 => IdleAction::Yield,
        Idle::Poll => IdleAction::Spin,
    }
}

/// The most descriptors that a worker may sleep on: its waker, each queue's, and each device queue's.
fn descriptors_of(runtime: &Runtime, streams: &[Stream]) -> usize {
    let inputs = streams.iter().filter_map(|stream| stream.rx);
    1 + inputs
        .map(|rx| &runtime.plan().ports[rx.port].needs)
        .map(|needs| 1 + usize::from(needs.rx_queues) + needs.rx_wake_fds)
        .sum::<usize>()
}
