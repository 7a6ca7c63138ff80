//! A deployment that is running.

#[cfg(feature = "reload")]
mod change;
mod crew;
mod observe;
#[cfg(feature = "reload")]
mod reload;
#[cfg(feature = "reload")]
mod succession;

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};
use std::time::{Duration, Instant};

use crew::{Crew, Recruits};

use super::snapshot::{Reloads, Snapshot};
use super::{Deployment, printable};
use crate::flow::Place;
use crate::{DrainWatch, Error, Event, Port, Result, Runtime};

/// How long a stop goes on forwarding. Under steady load the queues are never empty.
const DRAIN: Duration = Duration::from_secs(1);
/// How long no packet of a file may move before `exit_on_eof` gives up.
const STUCK: Duration = Duration::from_secs(10);

/// A running [`Deployment`]. Any thread may use it. Dropping it stops it.
pub struct Service(pub(super) Arc<Shared>);

pub(super) struct Shared {
    /// Locked for the whole of a reload or a stop. `None` once stopped.
    engine: Mutex<Option<Engine>>,
    /// Locked for writing only briefly, so that a slow reload holds up no observer.
    live: RwLock<Live>,
    reloads: Mutex<Reloads>,
    started: Instant,
    is_stopping: AtomicBool,
    has_stopped: AtomicBool,
}

struct Engine {
    runtime: Runtime,
    eof: Option<DrainWatch>,
    /// The ports' failures that have been logged.
    told: Vec<Error>,
    #[cfg(feature = "metrics")]
    metrics: Option<super::door::Door>,
}

struct Live {
    deployment: Arc<Deployment>,
    /// In the file's order, which after a reload need not be that of their ids.
    ports: Vec<Port>,
    crew: Crew,
}

impl Service {
    /// Opens the ports and starts to forward. No file is overwritten before all that can be refused has been tried.
    pub fn start(deployment: Deployment) -> Result<Self> {
        #[cfg(feature = "metrics")]
        let listener = deployment.metrics.map(super::metrics::bind).transpose()?;
        let runtime = Runtime::open(deployment.plan.clone())?;
        let (ports, eof) = (runtime.ports().to_vec(), watch_for_eof(&deployment, &runtime)?);
        for (port, entry) in ports.iter().zip(&deployment.ports) {
            port.set_rules(entry.rules.iter().cloned())?;
        }
        ports.iter().try_for_each(Port::start)?;
        check_rule_places(&deployment, &ports)?;
        let mut crew = Crew::default();
        crew.launch(&runtime, Recruits::all(&deployment, &ports))?;
        let engine = Engine {
            runtime,
            eof,
            told: Vec::new(),
            #[cfg(feature = "metrics")]
            metrics: None,
        };
        let service = Self(Arc::new(Shared {
            engine: Mutex::new(Some(engine)),
            live: RwLock::new(Live { deployment: Arc::new(deployment), ports, crew }),
            reloads: Mutex::default(),
            started: Instant::now(),
            is_stopping: AtomicBool::new(false),
            has_stopped: AtomicBool::new(false),
        }));
        #[cfg(feature = "metrics")]
        if let Some(engine) = &mut *service.0.engine() {
            engine.metrics =
                listener.map(|listener| super::metrics::serve(listener, &service.0)).transpose()?;
        }
        Ok(service)
    }

    /// Logs what has happened to the ports, and says whether the work is done, as with `exit_on_eof`. Call it
    /// a few times a second. It fails if a worker has; a port that fails only loses its own share.
    pub fn tend(&self) -> Result<bool> {
        // A reload has it.
        let Ok(mut engine) = self.0.engine.try_lock() else { return Ok(false) };
        let Some(Engine { runtime, eof, told, .. }) = &mut *engine else { return Ok(true) };
        let live = self.0.live();
        while let Some(event) = runtime.next_event() {
            let (Event::LinkUp(id) | Event::LinkDown(id) | Event::Removed(id)) = event;
            let Some(position) = live.ports.iter().position(|port| port.id() == id) else {
                continue;
            };
            let name = printable(&live.deployment.ports[position].name);
            match event {
                Event::LinkUp(_) => log::info!("the link of port `{name}` is up"),
                Event::LinkDown(_) => log::warn!("the link of port `{name}` is down"),
                Event::Removed(_) => log::warn!("the device of port `{name}` is gone"),
            }
        }
        for failure in live.ports.iter().filter_map(|port| port.info().failure) {
            if !told.contains(&failure) {
                log::error!("{failure}");
                told.push(failure);
            }
        }
        match (live.crew.workers().filter(|workers| !workers.have_failed()), eof) {
            (Some(workers), Some(eof)) => eof.is_drained(workers),
            (Some(_), None) => Ok(false),
            (None, _) => {
                drop(live);
                self.0.live_mut().crew.stop().and(Err(Error::runtime("the workers have ended")))
            }
        }
    }

    /// Its counts and its state. This also works once it has stopped.
    pub fn snapshot(&self) -> Snapshot {
        self.0.snapshot()
    }

    /// Fails if a worker does not answer within a second.
    pub fn check_health(&self) -> Result<()> {
        self.0.check_health()
    }

    /// Loads the file again, and changes to it. On failure the old configuration keeps running.
    ///
    /// Returns what has changed, a line for each.
    #[cfg(feature = "reload")]
    pub fn reload(&self) -> Result<Vec<String>> {
        self.0.reload()
    }

    /// Forwards what is queued, for up to a second, and closes the ports. Returns the first failure of a
    /// worker or a port.
    pub fn stop(&self) -> Result<()> {
        self.0.is_stopping.store(true, Ordering::Relaxed);
        let Some(engine) = self.0.engine().take() else { return Ok(()) };
        if self.0.live().crew.workers().is_some_and(|workers| !workers.drain(DRAIN)) {
            log::info!(
                "packets were still coming after {DRAIN:?}; any that are left count as `stopped`"
            );
        }
        let stopped = self.0.live_mut().crew.stop();
        let closed = engine.runtime.close();
        self.0.has_stopped.store(true, Ordering::Release);
        stopped.and(closed)
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        // Whoever wants to know about failures calls `stop`.
        let _ = self.stop();
    }
}

impl std::fmt::Debug for Service {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Service").field(&self.0.live().deployment).finish()
    }
}

impl Shared {
    // A mode that panicked while it was made must not keep the ports from being closed.
    fn engine(&self) -> MutexGuard<'_, Option<Engine>> {
        self.engine.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn live(&self) -> RwLockReadGuard<'_, Live> {
        self.live.read().unwrap_or_else(PoisonError::into_inner)
    }

    fn live_mut(&self) -> RwLockWriteGuard<'_, Live> {
        self.live.write().unwrap_or_else(PoisonError::into_inner)
    }

    fn reloads(&self) -> MutexGuard<'_, Reloads> {
        self.reloads.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn watch_for_eof(deployment: &Deployment, runtime: &Runtime) -> Result<Option<DrainWatch>> {
    deployment.exits_on_eof.then(|| DrainWatch::new(runtime, STUCK)).transpose()
}

fn check_rule_places(deployment: &Deployment, ports: &[Port]) -> Result<()> {
    for (port, entry) in
        ports.iter().zip(&deployment.ports).filter(|_| deployment.needs_device_rules)
    {
        for (rule, name) in port.rules().into_iter().zip(&entry.rule_names) {
            if let Place::Software(reason) = rule.place {
                let reason = reason.as_deref().unwrap_or("the device runs no rules");
                let cause = format!(
                    "rule `{name}` of port `{}` would run in software: {reason}",
                    entry.name
                );
                return Err(Error::runtime(printable(&cause))
                    .with_remedy("change it, or take \"device_rules\" out of `require`"));
            }
        }
    }
    Ok(())
}
