//! A set of workers that all run the same closures.

use std::any::Any;
use std::time::Duration;

use super::program::{AnyProgram, Handlers, Inbox, Moment, Program, Timer};
use super::{StageHandle, Worker};
use crate::base::error::refuse;
use crate::channel::Receiver;
use crate::{Burst, PortId, Result};

/// Workers that share some inputs and run the same closures, each with a state of type `S`.
/// [`App::stage`](crate::App::stage) adds one.
///
/// ```
/// use std::time::Duration;
///
/// let mut app = pollmode::App::new();
/// let (wan, lan, ring) = (app.port("net_null0")?, app.port("net_null1")?, app.ring("handoff"));
/// app.route(wan, ring);
/// app.route(ring, lan);
/// app.stage(|_burst, _worker| ()).name("receive").inputs([wan]);
/// app.stage_with(|_| 0, |bytes, burst, _worker| *bytes += burst.tally().bytes)
///     .name("meter")
///     .inputs([ring])
///     .workers(2)
///     .every(Duration::from_millis(10), |bytes, worker| {
///         worker.count("metered_bytes", std::mem::take(bytes) as u64);
///     });
///
/// let service = app.start()?;
/// while service.snapshot().counter("metered_bytes") == 0 {}
/// # Ok::<(), pollmode::Error>(())
/// ```
pub struct Stage<S = ()> {
    placement: StagePlacement,
    program: Box<MakeProgram<S>>,
    handlers: Vec<Box<AddHandler<S>>>,
}

type MakeProgram<S> = dyn FnMut(usize, Handlers<S>) -> Result<Box<dyn AnyProgram>> + Send;
type AddHandler<S> = dyn Fn(&mut Handlers<S>) -> Result<()> + Send;

/// Where a stage works.
#[derive(Debug)]
pub(super) struct StagePlacement {
    pub(super) name: String,
    pub(super) workers: usize,
    /// One for each worker, if they were chosen.
    pub(super) cpus: Vec<usize>,
    pub(super) inputs: Option<Vec<PortId>>,
}

/// A stage with any state.
pub(super) trait AnyStage: Any + Send {
    fn placement(&self) -> &StagePlacement;

    /// The code and the state of the stage's worker number `index`.
    fn program(&mut self, index: usize) -> Result<Box<dyn AnyProgram>>;
}

impl<S: Send + 'static> Stage<S> {
    pub(super) fn new(
        name: String,
        mut state: impl FnMut(usize) -> Result<S> + Send + 'static,
        on_burst: impl FnMut(&mut S, &mut Burst, &mut Worker) + Clone + Send + 'static,
    ) -> Self {
        Self {
            placement: StagePlacement { name, workers: 1, cpus: Vec::new(), inputs: None },
            program: Box::new(move |index, handlers| {
                Ok(Box::new(Program { state: state(index)?, on_burst: on_burst.clone(), handlers }))
            }),
            handlers: Vec::new(),
        }
    }

    /// Names it in the statistics, where it is otherwise `stage0`, `stage1` and so on.
    pub fn name(&mut self, name: &str) -> &mut Self {
        name.clone_into(&mut self.placement.name);
        self
    }

    /// Gives it `count` workers, on CPUs that pollmode chooses. With too few CPUs, they share.
    pub fn workers(&mut self, count: usize) -> &mut Self {
        (self.placement.workers, self.placement.cpus) = (count, Vec::new());
        self
    }

    /// Gives it one worker on each of `cpus` instead.
    pub fn cpus(&mut self, cpus: impl IntoIterator<Item = usize>) -> &mut Self {
        self.placement.cpus = cpus.into_iter().collect();
        self.placement.workers = self.placement.cpus.len();
        self
    }

    /// Has it receive from these ports and rings alone. None is the input of two stages.
    pub fn inputs(&mut self, ports: impl IntoIterator<Item = PortId>) -> &mut Self {
        self.placement.inputs = Some(ports.into_iter().collect());
        self
    }

    /// Has each worker call `on_timer` once in every `period`, between two bursts. A worker that falls behind
    /// skips the calls that it missed.
    pub fn every(
        &mut self,
        period: Duration,
        on_timer: impl FnMut(&mut S, &mut Worker) + Clone + Send + 'static,
    ) -> &mut Self {
        self.handlers.push(Box::new(move |handlers| {
            if period.is_zero() {
                return refuse("a timer has a period of 0", "give it a longer one");
            }
            handlers.timers.push(Timer { period, due: period, call: Box::new(on_timer.clone()) });
            Ok(())
        }));
        self
    }

    /// Has one of the workers call `on_message` with each message, between two bursts. To tell a certain one or all,
    /// use a [`handle`](Self::handle) or publish a [`Table`](crate::Table).
    pub fn on_message<T: Send + 'static>(
        &mut self,
        receiver: Receiver<T>,
        on_message: impl FnMut(&mut S, T, &mut Worker) + Clone + Send + 'static,
    ) -> &mut Self {
        self.handlers.push(Box::new(move |handlers| {
            receiver.add_waker()?;
            handlers
                .inboxes
                .push(Box::new(Inbox { receiver: receiver.clone(), call: on_message.clone() }));
            Ok(())
        }));
        self
    }

    /// Has each worker call `hook` on its own thread, before its first burst.
    pub fn on_start(
        &mut self,
        hook: impl FnMut(&mut S, &mut Worker) + Clone + Send + 'static,
    ) -> &mut Self {
        self.on(Moment::Start, hook)
    }

    /// Has each worker call `hook` after its last burst, unless it has panicked. What the hook sends still leaves.
    pub fn on_stop(
        &mut self,
        hook: impl FnMut(&mut S, &mut Worker) + Clone + Send + 'static,
    ) -> &mut Self {
        self.on(Moment::Stop, hook)
    }

    fn on(
        &mut self,
        moment: Moment,
        hook: impl FnMut(&mut S, &mut Worker) + Clone + Send + 'static,
    ) -> &mut Self {
        self.handlers.push(Box::new(move |handlers| {
            handlers.hooks.push((moment, Box::new(hook.clone())));
            Ok(())
        }));
        self
    }

    /// A way to run closures on its workers' state while they work.
    pub fn handle(&mut self) -> StageHandle<S> {
        let handle = StageHandle::new();
        let own = handle.clone();
        self.handlers.push(Box::new(move |handlers| {
            handlers.inboxes.push(Box::new(own.add_worker()?));
            Ok(())
        }));
        handle
    }
}

impl<S: Send + 'static> AnyStage for Stage<S> {
    fn placement(&self) -> &StagePlacement {
        &self.placement
    }

    fn program(&mut self, index: usize) -> Result<Box<dyn AnyProgram>> {
        let mut handlers = Handlers { timers: Vec::new(), inboxes: Vec::new(), hooks: Vec::new() };
        self.handlers.iter().try_for_each(|add| add(&mut handlers))?;
        (self.program)(index, handlers)
    }
}

impl<S> std::fmt::Debug for Stage<S> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Stage").field(&self.placement).finish()
    }
}
