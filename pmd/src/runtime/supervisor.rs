//! The supervisor, which is a runtime's control thread: it services each device, restarts failed ports,
//! reports link changes, and then runs the checks of the service, if there is one.

use std::sync::{Arc, OnceLock, TryLockError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use crossbeam::channel::{self, Receiver, RecvTimeoutError, Sender};

use crate::base::error::OrCannot;
use crate::base::lock::lock;
use crate::port::PortList;
use crate::{Port, PortId, Result, Runtime};

const PERIOD: Duration = Duration::from_millis(50);
/// The most events that wait for the application. Beyond that, new ones are lost.
const BACKLOG: usize = 256;

/// Something that happened to a port.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event {
    /// The link of a started port went down.
    LinkDown(PortId),
    /// It came up.
    LinkUp(PortId),
    /// Its device was taken away. The port resumes if it comes back.
    Removed(PortId),
}

pub(super) struct Supervisor {
    /// The thread ends when the sender is dropped.
    running: Option<(Sender<()>, JoinHandle<()>)>,
    events: Receiver<Event>,
    watched: Arc<Watched>,
}

struct Watched {
    ports: PortList,
    hook: OnceLock<Box<dyn Fn() + Send + Sync>>,
}

impl Runtime {
    /// The oldest event that has not been taken yet.
    pub fn next_event(&self) -> Option<Event> {
        self.supervisor.events.try_recv().ok()
    }

    /// Has the supervisor call `hook` after each pass over the ports, until the runtime closes. There can be one
    /// hook. It must not wait for workers or for a reload, since no port recovers meanwhile.
    pub(crate) fn set_supervisor_hook(&self, hook: impl Fn() + Send + Sync + 'static) {
        self.supervisor.watched.hook.get_or_init(|| Box::new(hook));
    }
}

impl Supervisor {
    pub(super) fn spawn(ports: PortList) -> Result<Self> {
        let (keep_running, stopped) = channel::bounded(0);
        let (report, events) = channel::bounded(BACKLOG);
        let watched = Arc::new(Watched { ports, hook: OnceLock::new() });
        let own = Arc::clone(&watched);
        let run = move || {
            while stopped.recv_timeout(PERIOD) == Err(RecvTimeoutError::Timeout) {
                let ports = lock(&own.ports).clone();
                for event in ports.iter().filter_map(service_port).flatten() {
                    let _ = report.try_send(event);
                }
                own.hook.get().inspect(|hook| hook());
            }
        };
        let thread = thread::Builder::new().name("pollmode-ctrl".into()).spawn(run);
        let thread = thread.or_cannot("start the control thread")?;
        Ok(Self { running: Some((keep_running, thread)), events, watched })
    }

    pub(super) fn ports(&self) -> &PortList {
        &self.watched.ports
    }

    /// Supervises these ports from now on.
    pub(super) fn watch(&self, ports: &[Port]) {
        *lock(&self.watched.ports) = ports.to_vec();
    }

    pub(super) fn stop(&mut self) {
        if let Some((keep_running, thread)) = self.running.take() {
            drop(keep_running);
            // A panic has been reported by the panic hook, and the ports must still close.
            let _ = thread.join();
        }
    }
}

/// Services the device of `port`, and returns the events since the last call. Skips a port that is being reloaded.
fn service_port(port: &Port) -> Option<impl Iterator<Item = Event>> {
    let reload_lock = port.reload_lock.try_lock();
    if matches!(reload_lock, Err(TryLockError::WouldBlock)) {
        return None;
    }
    let (id, mut state) = (port.id(), port.state());
    // The port keeps a failure for `Runtime::check`.
    let _ = state.service();
    let removed = state.was_just_removed().then_some(Event::Removed(id));
    let link =
        state.link_change().map(|up| if up { Event::LinkUp(id) } else { Event::LinkDown(id) });
    Some(removed.into_iter().chain(link))
}
