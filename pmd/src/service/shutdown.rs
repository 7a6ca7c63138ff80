//! Stopping a service, on a thread that sleeps until a stop is requested or the supervisor wakes it.
//!
//! The thread does all that waits for workers, so that neither the supervisor nor an async task has to.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering;
use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::Duration;

use crossbeam::channel;

use super::{Outline, Resources, Service, Shared};
use crate::base::error::OrCannot;
use crate::base::notify::Notify;
use crate::worker::is_on_worker;
use crate::{DrainWatch, Error, Result, Runtime, Workers, logging};

/// How long a stop goes on forwarding. Under steady load the queues are never empty.
const DRAIN: Duration = Duration::from_secs(1);
/// How long `exit_on_eof` waits for an output whose link is down.
const STUCK: Duration = Duration::from_secs(10);

/// How a service has ended, for those who wait for that.
#[derive(Default)]
pub(super) struct End {
    outcome: OnceLock<Result<()>>,
    notify: Notify,
}

impl Service {
    /// Starts the shutdown thread, and adds the service's checks to the supervisor.
    pub(super) fn spawn(service: &Arc<Shared>) -> Result<Self> {
        let ((wake, woken), end) = (channel::bounded(1), Arc::<End>::default());
        let shared = Arc::clone(service);
        // It drops `shared` before the outcome is set, so that dropping a service has freed its pools on return.
        let wait_and_stop = AssertUnwindSafe(move || {
            let mut is_done = Ok(false);
            while is_done == Ok(false)
                && woken.recv().is_ok()
                && !shared.is_stopping.load(Ordering::SeqCst)
            {
                is_done = shared.is_done();
            }
            shared.stop(is_done.map(drop))
        });
        let own = Arc::clone(&end);
        let run = move || {
            let panicked = |_| Err(Error::runtime("a driver panicked while stopping"));
            let outcome = catch_unwind(wait_and_stop).unwrap_or_else(panicked);
            own.outcome.get_or_init(|| outcome);
            own.notify.notify_all();
        };
        let thread = thread::Builder::new().name("pollmode-stop".into());
        thread.spawn(run).or_cannot("start a service")?;
        if let Some(resources) = &*service.resources() {
            // The cycle of references ends when the runtime closes.
            let (service, wake) = (Arc::clone(service), wake.clone());
            resources.runtime.set_supervisor_hook(move || {
                if service.supervise() {
                    let _ = wake.try_send(());
                }
            });
        }
        Ok(Self { shared: Arc::clone(service), wake, end })
    }

    /// Tells the service to forward what is queued, for up to a second, and then close its ports. This does not wait.
    pub fn request_stop(&self) {
        self.shared.is_stopping.store(true, Ordering::SeqCst);
        // If this fails, a wake-up is pending or the thread has ended.
        let _ = self.wake.try_send(());
    }

    /// Whether it has stopped, for any reason.
    pub fn has_stopped(&self) -> bool {
        self.end.outcome.get().is_some()
    }

    /// Waits until it has stopped. Returns the first failure of a worker or a port.
    pub fn wait(&self) -> Result<()> {
        if is_on_worker() && !self.has_stopped() {
            return Err(Error::config("a worker cannot wait for a service")
                .with_remedy("call `request_stop`, and wait on another thread"));
        }
        self.end.notify.block_until(|| self.end.outcome.get()).clone()
    }

    /// As [`wait`](Self::wait), for a task of any async runtime. Cancelling this changes nothing.
    pub async fn stopped(&self) -> Result<()> {
        self.end.notify.until(|| self.end.outcome.get()).await.clone()
    }

    /// [Requests a stop](Self::request_stop), and [waits](Self::wait).
    pub fn stop(&self) -> Result<()> {
        self.request_stop();
        self.wait()
    }
}

impl Shared {
    /// Whether the input files have been forwarded. Fails if the workers have. A stalled worker blocks this.
    fn is_done(&self) -> Result<bool> {
        let Some(Resources { eof, .. }) = &mut *self.resources() else { return Ok(true) };
        let workers = self.workers();
        let running = workers.running().ok_or_else(|| Error::runtime("the workers have ended"))?;
        eof.as_mut().map_or(Ok(false), |eof| eof.is_drained(running))
    }

    /// Returns the first failure, of which `so_far` may be one.
    fn stop(&self, so_far: Result<()>) -> Result<()> {
        self.is_stopping.store(true, Ordering::Relaxed);
        let Some(resources) = self.resources().take() else { return so_far };
        let is_busy = |workers: &Workers| !workers.drain(DRAIN) && !workers.have_failed();
        if self.workers().get().is_some_and(is_busy) {
            logging::info!(
                "packets were still coming after {DRAIN:?}; any that are left count as `stopped`"
            );
        }
        // The application's code may use its service, so none of it runs under the write lock.
        self.workers().get().into_iter().for_each(Workers::dismiss);
        let mut workers = self.workers_mut();
        workers.last_links = workers.ports.iter().map(|port| port.info().link_up).collect();
        workers.last_bonds = workers.ports.iter().map(crate::Port::bond).collect();
        let stopped = workers.stop();
        drop(workers);
        let closed = resources.runtime.close();
        self.has_stopped.store(true, Ordering::Release);
        // In this order, because an earlier failure may have caused a later one.
        stopped
            .and(closed)
            .and(so_far)
            .and(resources.eof.map_or(Ok(()), |eof| eof.check_for_loss()))
    }
}

pub(crate) fn watch_for_eof(outline: &Outline, runtime: &Runtime) -> Result<Option<DrainWatch>> {
    let mut watch = outline.exits_on_eof.then(|| DrainWatch::new(runtime, STUCK)).transpose()?;
    watch.iter_mut().zip(outline.eof_linger).for_each(|(watch, linger)| watch.set_linger(linger));
    Ok(watch)
}
