//! Ports and workers that are running, and the ways to look at them.
//!
//! | Feature | Adds |
//! | --- | --- |
//! | `metrics` | The HTTP endpoint for Prometheus and health checks |
//! | `control` | The socket that `pollmode stats`, `top`, `capture` and `reload` use, and its client |

#[cfg(feature = "control")]
pub mod control;
#[cfg(any(feature = "control", feature = "metrics"))]
mod listener;
#[cfg(feature = "metrics")]
pub(crate) mod metrics;
mod observe;
mod outline;
mod outputs;
#[cfg(feature = "reload")]
mod reload;
mod shared;
mod shutdown;
pub mod snapshot;
mod supervise;
mod worker_set;

use std::sync::Arc;

pub(crate) use observe::describe;
#[cfg(feature = "config")]
pub(crate) use outline::Direction;
pub(crate) use outline::{ForwardEntry, Outline, PortEntry};
#[cfg(feature = "reload")]
pub(crate) use reload::Reload;
pub(crate) use shared::{Resources, Shared};
#[cfg(feature = "reload")]
pub(crate) use shutdown::watch_for_eof;
use snapshot::Snapshot;
pub(crate) use worker_set::ForwardTotals;
pub(crate) use worker_set::WorkerSet;

use crate::base::output_file::OldContents;
use crate::{Port, Result, Runtime, Table, Workers};

/// An [`App`](crate::App) or a deployment that is running. Any thread or task may use it, and none is pinned
/// by it. Dropping it stops it. A capture that is in the place of one of its outputs is renamed, not overwritten.
///
/// If a worker panics, it stops by itself and closes its ports. The error, which names the worker, comes from
/// [`wait`](Self::wait), [`stopped`](Self::stopped) and [`stop`](Self::stop). A port that fails loses only its
/// own share, and is reported in the same way at the end.
///
/// ```
/// # use pollmode::App;
/// let mut app = App::new();
/// app.port("net_null0,no-rx=1")?;
/// app.stage(|_burst, _worker| ());
/// let service = app.start()?;
///
/// std::thread::scope(|scope| {
///     scope.spawn(|| service.request_stop());
///     service.wait()
/// })?;
/// assert_eq!(service.snapshot().ports[0].rx.packets, 0);
/// # Ok::<(), pollmode::Error>(())
/// ```
#[must_use = "dropping a service stops it"]
pub struct Service {
    shared: Arc<Shared>,
    /// Wakes the shutdown thread.
    wake: crossbeam::channel::Sender<()>,
    end: Arc<shutdown::End>,
}

impl Service {
    /// Starts the ports of `outline`, and then the workers that `launch` makes.
    pub(crate) fn open(
        outline: Arc<Outline>,
        launch: impl FnOnce(&mut Resources) -> Result<Workers>,
    ) -> Result<Self> {
        #[cfg(feature = "metrics")]
        let listener = outline.metrics.map(metrics::bind).transpose()?;
        let runtime = Runtime::open_with(outline.plan.clone(), OldContents::SetAside)?;
        let (ports, eof) = (runtime.ports().to_vec(), shutdown::watch_for_eof(&outline, &runtime)?);
        for (port, entry) in ports.iter().zip(&outline.ports) {
            port.set_rules(entry.rules.iter().cloned())?;
        }
        ports.iter().try_for_each(Port::start_provisionally)?;
        let mut resources = Resources::new(runtime, eof);
        let workers = WorkerSet::new(outline, ports, launch(&mut resources)?);
        resources.runtime.begin_outputs()?;
        let service = Self::spawn(&Arc::new(Shared::new(resources, workers)))?;
        #[cfg(feature = "metrics")]
        if let Some(resources) = &mut *service.shared.resources() {
            resources.metrics =
                listener.map(|each| metrics::serve(each, &service.shared)).transpose()?;
        }
        Ok(service)
    }

    /// Serves the control socket of `instance` until the service has stopped.
    #[cfg(feature = "control")]
    pub(crate) fn serve_control(&self, instance: control::Instance) -> Result<()> {
        if let Some(resources) = &mut *self.shared.resources() {
            resources.control = Some(instance.serve(self)?);
        }
        Ok(())
    }

    /// The counts and the state of the service. This also works once it has stopped.
    ///
    /// Each worker answers between two bursts, so a task may call this. Only a stalled one holds it up, for a second.
    /// A worker that calls it gets the ports' current counts, and the stages' counts from the last snapshot.
    pub fn snapshot(&self) -> Snapshot {
        self.shared.snapshot()
    }

    /// Its ports, in the order in which they were declared: for their rules, filters and captures.
    pub fn ports(&self) -> Vec<Port> {
        self.shared.ports().1
    }

    /// Fails if a worker does not answer within a second, or if it is a worker that asks.
    pub fn check_health(&self) -> Result<()> {
        if crate::worker::is_on_worker() {
            return Err(crate::Error::config("a worker cannot wait for the workers")
                .with_remedy("ask on another thread; `Table::publish` waits for nobody"));
        }
        self.shared.check_health()
    }

    /// [Publishes](Table::publish) `value`, and returns once every worker has ended the burst that it was in, so
    /// that none acts on the old one again. It fails, with the value published, as
    /// [`check_health`](Self::check_health) does. A task that must never block calls [`Table::publish`] alone.
    pub fn publish<T>(&self, table: &Table<T>, value: T) -> Result<()> {
        table.publish(value);
        self.check_health()
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        // Only `stop` can report a failure.
        let _ = self.stop();
    }
}

impl std::fmt::Debug for Service {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Service").field("has_stopped", &self.has_stopped()).finish_non_exhaustive()
    }
}

/// `text` with its control characters escaped, so that a terminal or a log does not interpret them.
#[doc(hidden)]
pub fn printable(text: &str) -> String {
    let needs_escape =
        |c: char| c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    text.chars()
        .map(|c| if needs_escape(c) { c.escape_default().to_string() } else { c.to_string() })
        .collect()
}
