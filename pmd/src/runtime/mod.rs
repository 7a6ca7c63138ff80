//! A running plan: its pools, its ports and its control thread.

mod change;
mod pools;
mod supervisor;
mod unsent;

use std::sync::Mutex;

pub use supervisor::Event;
use supervisor::Supervisor;
pub(crate) use unsent::{KeptConnections, Unsent, UnsentPackets};

use crate::base::output_file::OldContents;
use crate::driver::Host;
use crate::port::{PortList, State};
use crate::{Caches, Phase, Plan, Pool, Port, Result, logging};

/// The pools and ports of a [`Plan`]. Dropping it closes them, and undoes what they changed.
///
/// Use it to poll queues on threads of your own; an [`App`](crate::App) supplies the threads. Runtimes share no
/// state, so several can run side by side.
///
/// ```
/// use pollmode::{Burst, Config, DropReason, Plan, PortConfig, Runtime};
///
/// let mut config = Config::default();
/// let id = config.add_port("net_null0".parse()?, PortConfig::default());
/// let runtime = Runtime::start(Plan::new(config)?)?;
/// let port = &runtime.ports()[id];
///
/// let (mut rx, mut tx, mut caches) = (port.rx_queue(0)?, port.tx_queue(0)?, runtime.caches());
/// let reflector = std::thread::spawn(move || {
///     let mut burst = Burst::new(32);
///     for _ in 0..100 {
///         rx.receive(&mut burst, &mut caches);
///         tx.send(&mut burst, &mut caches);
///         tx.discard(&mut burst, &mut caches, DropReason::QueueFull);
///     }
/// });
/// reflector.join().unwrap();
/// assert_eq!(port.stats().tx.packets, 3200);
/// # Ok::<(), pollmode::Error>(())
/// ```
pub struct Runtime {
    plan: Plan,
    ports: Vec<Port>,
    supervisor: Supervisor,
    pub(crate) unsent: UnsentPackets,
    pub(crate) connections: KeptConnections,
    /// The first failure of a device that a change has closed, such as an incomplete output file.
    past_loss: Result<()>,
    /// Only ever borrowed exclusively. The lock lets threads share a runtime.
    host: Mutex<Host>,
}

impl Runtime {
    /// Opens the plan's devices, maps its pools, and starts every port. Only then are output files emptied.
    pub fn start(plan: Plan) -> Result<Self> {
        let runtime = Self::open(plan)?;
        runtime.ports.iter().try_for_each(Port::start_provisionally)?;
        runtime.begin_outputs()?;
        Ok(runtime)
    }

    /// Opens the plan's devices and maps its pools, leaving the ports stopped.
    pub fn open(plan: Plan) -> Result<Self> {
        Self::open_with(plan, OldContents::Overwrite)
    }

    pub(crate) fn open_with(plan: Plan, old_contents: OldContents) -> Result<Self> {
        let mut host = Host::new(plan.config.clock.clone(), old_contents);
        let mut devices = Vec::new();
        for (id, port) in plan.ports.iter().enumerate() {
            host.port = id;
            devices.push(port.open(&mut host)?);
        }
        let nodes: Vec<_> = devices.iter_mut().map(|device| device.status().node).collect();
        let (mut ports, list) = (Vec::new(), PortList::default());
        for (id, (device, pool)) in
            devices.into_iter().zip(pools::map_all(&plan, &nodes)?).enumerate()
        {
            ports.push(Port::new(
                id,
                State::new(&plan.ports[id], device, pool, &plan.config.clock)?,
                &list,
            ));
        }
        let (supervisor, unsent) = (Supervisor::spawn(list)?, UnsentPackets::default());
        supervisor.watch(&ports);
        Ok(Self {
            supervisor,
            unsent,
            connections: KeptConnections::default(),
            plan,
            ports,
            host: host.into(),
            past_loss: Ok(()),
        })
    }

    /// Empties the output files of the ports that were [started provisionally](Port::start_provisionally), and
    /// has them write.
    #[doc(hidden)]
    pub fn begin_outputs(&self) -> Result<()> {
        self.ports.iter().try_for_each(|port| port.state().begin_outputs())
    }

    /// The plan that it was last given. [`config`](Self::config) has the ports' settings as they are now.
    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    /// The ports, by id. One that is closed keeps its place until another is attached.
    pub fn ports(&self) -> &[Port] {
        &self.ports
    }

    /// The pools that the open ports use, each once.
    pub fn pools(&self) -> Vec<Pool> {
        let mut pools = Vec::new();
        let open = self.ports.iter().filter(|port| port.state().phase != Phase::Closed);
        for pool in open.map(Port::pool) {
            if !pools.contains(&pool) {
                pools.push(pool);
            }
        }
        pools
    }

    /// Buffer caches for a thread that polls queues itself.
    pub fn caches(&self) -> Caches {
        Caches::new(&self.pools())
    }

    /// Fails if a port has failed for good, as when a file cannot be read or written.
    pub fn check(&self) -> Result<()> {
        self.ports.iter().try_for_each(|port| port.state().service())
    }

    /// Closes every port, and returns the first failure that any had. Their counts can still be read.
    pub fn close(mut self) -> Result<()> {
        self.close_ports()
    }

    /// Logs the failure of a device that a change has closed, and keeps it for [`close`](Self::close).
    pub(crate) fn note_closed(&mut self, result: Result<()>) {
        if let Err(error) = result {
            logging::error!("{error}");
            self.past_loss = self.past_loss.clone().and(Err(error));
        }
    }

    fn close_ports(&mut self) -> Result<()> {
        self.supervisor.stop();
        self.unsent.clear();
        if self.ports.is_empty() {
            return Ok(());
        }
        // Stop all before closing any, because one port's last packets may be another's.
        self.ports.iter().for_each(Port::stop);
        // They keep their pools, which the final statistics describe.
        let results: Vec<_> = self.ports.drain(..).map(|port| port.state().close()).collect();
        crate::logging::flush();
        results.into_iter().collect::<Result<()>>().and(self.past_loss.clone())
    }
}

impl Drop for Runtime {
    fn drop(&mut self) {
        // Only `close` can report a failure.
        let _ = self.close_ports();
    }
}

impl std::fmt::Debug for Runtime {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Runtime").field("ports", &self.plan.ports).finish_non_exhaustive()
    }
}
