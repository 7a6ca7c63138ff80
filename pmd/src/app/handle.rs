//! Reaching the state of a stage's workers from outside.

use std::sync::{Arc, Mutex};

use crossbeam::channel as jobs;
use pollmode_rxq::Waker;

use super::Worker;
use super::program::{AnyInbox, MESSAGES_A_ROUND};
use crate::base::error::{OrCannot, refuse};
use crate::base::lock::lock;
use crate::channel::{self, Receiver};
use crate::{Error, Result, Sleeper};

/// A worker with so many calls waiting is stuck, and more would only fill the memory.
const MOST_WAITING: usize = 1024;

type Call<S> = Box<dyn FnOnce(&mut S, &mut Worker) + Send>;

/// Runs closures on the state of a stage's workers, between two bursts. [`Stage::handle`](crate::Stage::handle) gives
/// one, which any thread may use once the app has started.
///
/// A worker runs them in the order in which they were given, and its packets wait meanwhile. Each call allocates, so
/// between workers use [`Worker::hand_to`] for whatever happens to every packet.
///
/// ```
/// let mut app = pollmode::App::new();
/// app.port("net_null0,no-rx=1")?;
/// let stage = app.stage_with(|_| 0, |total, burst, _worker| *total += burst.len()).workers(2).handle();
///
/// let _service = app.start()?;
/// stage.tell(1, |total, _worker| *total += 5)?;
/// assert_eq!(stage.ask(|total, _worker| *total).wait()?, [0, 5]);
/// # Ok::<(), pollmode::Error>(())
/// ```
pub struct StageHandle<S>(Arc<Mutex<Vec<Caller<S>>>>);

struct Caller<S>(jobs::Sender<Call<S>>, Arc<Waker>);

/// One worker's end.
pub(super) struct Calls<S>(jobs::Receiver<Call<S>>, Arc<Waker>);

impl<S: 'static> StageHandle<S> {
    pub(super) fn new() -> Self {
        Self(Arc::default())
    }

    /// Adds the next worker.
    pub(super) fn add_worker(&self) -> Result<Calls<S>> {
        let ((sender, receiver), waker) =
            (jobs::unbounded(), Arc::new(Waker::new().or_cannot("make a worker")?));
        lock(&self.0).push(Caller(sender, Arc::clone(&waker)));
        Ok(Calls(receiver, waker))
    }

    /// Has the worker with this [`index`](Worker::index) run `call`. This does not wait for it.
    pub fn tell(
        &self,
        index: usize,
        call: impl FnOnce(&mut S, &mut Worker) + Send + 'static,
    ) -> Result<()> {
        let callers = lock(&self.0);
        let Some(Caller(calls, waker)) = callers.get(index) else {
            return match callers.len() {
                0 => refuse("the stage has no workers yet", "start the app first"),
                count => {
                    refuse(format!("the stage has no worker {index}"), format!("it has {count}"))
                }
            };
        };
        if calls.len() >= MOST_WAITING {
            return Err(Error::runtime(format!("worker {index} has {MOST_WAITING} calls waiting")));
        }
        calls.send(Box::new(call)).map_err(|_| stopped())?;
        waker.wake();
        Ok(())
    }

    /// Has every worker run it.
    pub fn tell_all(
        &self,
        call: impl FnOnce(&mut S, &mut Worker) + Clone + Send + 'static,
    ) -> Result<()> {
        self.indexes().try_for_each(|index| self.tell(index, call.clone()))
    }

    /// Has every worker run `question`. On a [bench](crate::testkit::Bench), let that run before waiting for the answers.
    pub fn ask<T: Send + 'static>(
        &self,
        question: impl FnOnce(&mut S, &mut Worker) -> T + Clone + Send + 'static,
    ) -> Answers<T> {
        let ask = |index| {
            let ((reply, answer, _), question) = (channel::new("answer", 1), question.clone());
            // The asker may have gone.
            self.tell(index, move |state, worker| drop(reply.try_send(question(state, worker))))
                .map(|()| answer)
        };
        Answers(self.indexes().map(ask).collect())
    }

    /// Before the start there is one, which is then refused.
    fn indexes(&self) -> std::ops::Range<usize> {
        0..lock(&self.0).len().max(1)
    }
}

fn stopped() -> Error {
    Error::runtime("the stage's workers have stopped")
}

/// The answers to [`StageHandle::ask`], in the order of the workers. They fail if one has stopped.
#[must_use = "the answers have to be waited for"]
#[derive(Debug)]
pub struct Answers<T>(Result<Vec<Receiver<T>>>);

impl<T> Answers<T> {
    /// Blocks until all are there. A worker may not, since it could be waiting for itself.
    pub fn wait(self) -> Result<Vec<T>> {
        if crate::worker::is_on_worker() {
            return refuse("a worker cannot wait for the workers", "ask on another thread");
        }
        self.0?.iter().map(|answer| answer.receive_blocking().ok_or_else(stopped)).collect()
    }

    /// The same for a task, of any async runtime.
    pub async fn gather(self) -> Result<Vec<T>> {
        let mut answers = Vec::new();
        for answer in self.0? {
            answers.push(answer.receive().await.ok_or_else(stopped)?);
        }
        Ok(answers)
    }
}

impl<S> AnyInbox<S> for Calls<S> {
    fn deliver(&mut self, state: &mut S, worker: &mut Worker) -> bool {
        // Testing for emptiness first spares an idle worker a fence.
        !self.0.is_empty()
            && self.0.try_iter().take(MESSAGES_A_ROUND).fold(false, |_, call| {
                call(state, worker);
                worker.end_handler();
                true
            })
    }

    fn arm(&self, sleeper: &mut Sleeper) {
        self.1.arm(sleeper);
        if !self.0.is_empty() {
            sleeper.stay_awake();
        }
    }
}

impl<S> Clone for StageHandle<S> {
    fn clone(&self) -> Self {
        Self(Arc::clone(&self.0))
    }
}

impl<S> std::fmt::Debug for StageHandle<S> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("StageHandle").field("workers", &lock(&self.0).len()).finish()
    }
}
