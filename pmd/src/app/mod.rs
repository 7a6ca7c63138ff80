//! A packet application: ports, and closures that workers run on each burst.

mod deadlock;
mod handle;
mod handoff;
mod layout;
mod order;
mod output;
mod program;
mod stage;
mod stage_loop;
mod worker;

use std::any::Any;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

pub use handle::{Answers, StageHandle};
use stage::AnyStage;
pub use stage::Stage;
pub(crate) use stage_loop::StageLoop;
pub use worker::Worker;

use crate::channel::{self, ChannelCounters, Receiver, Sender};
use crate::driver::Driver;
use crate::service::PortEntry;
use crate::{
    Burst, Config, DeviceSpec, Error, Idle, MemoryConfig, PortConfig, PortId, Result, Rss,
    RssConfig, RssFields, Service, Workers,
};

/// The description of a packet application. [Start](Self::start) it, or put it on a
/// [test bench](crate::testkit::Bench).
///
/// Add ports, and a [stage](Self::stage): a closure that its workers call with each burst. pollmode gives every
/// worker a receive queue on each input and a transmit queue on every port, pins it, and counts every packet.
///
/// ```
/// use pollmode::App;
///
/// let mut app = App::new();
/// let (wan, lan) = (app.port("net_null0")?, app.port("net_null1")?);
/// app.connect(wan, lan);
/// app.stage(|burst, worker| {
///     worker.filter(burst, |packet, _| if packet.len() < 100 { Err("runt") } else { Ok(()) });
/// })
/// .workers(2);
///
/// let service = app.start()?;
/// while service.snapshot().dropped("runt") == 0 {}
/// assert_eq!(service.snapshot().ports[lan].tx.packets, 0);
/// # Ok::<(), pollmode::Error>(())
/// ```
#[must_use = "an app does nothing until it is started"]
pub struct App {
    pub(crate) config: Config,
    pub(crate) ports: Vec<PortEntry>,
    channels: Vec<Arc<ChannelCounters>>,
    stages: Vec<Box<dyn AnyStage>>,
    /// The buffers that each worker may hold on to.
    pub(crate) reserved_per_worker: u32,
    exits_on_eof: bool,
    eof_linger: Option<Duration>,
    metrics: Option<SocketAddr>,
    instance: Option<String>,
}

impl Default for App {
    fn default() -> Self {
        Self::new()
    }
}

impl App {
    /// An app with no ports and no stages.
    pub fn new() -> Self {
        Self {
            config: Config { idle: Idle::Sleep, ..Config::default() },
            ports: Vec::new(),
            stages: Vec::new(),
            channels: Vec::new(),
            reserved_per_worker: 0,
            exits_on_eof: false,
            eof_linger: None,
            metrics: None,
            instance: None,
        }
    }

    /// Adds a port, such as `net_af_packet0,iface=eth1` or a PCI address. Ids count from 0.
    ///
    /// Nothing is opened before the start. With several workers, each gets some of the flows, by a hash
    /// of their addresses and ports.
    pub fn port(&mut self, device: &str) -> Result<PortId> {
        let device: DeviceSpec = device.parse()?;
        let name = device.name().to_owned();
        let mut ports = self.config.drivers.ports_of(device)?;
        if ports.len() != 1 {
            let names: Vec<_> = ports.iter().map(|port| format!("`{port:?}`")).collect();
            return Err(Error::config(format!("`{name}` stands for {} ports", ports.len()))
                .with_remedy(format!("add each by itself: {}", names.join(", "))));
        }
        let device = ports.remove(0);
        let declared = self.config.drivers.find(&device)?.arguments();
        crate::driver::Args::check(declared, &device).map_err(|error| error.about(&name))?;
        Ok(self.declare(device, name, false))
    }

    /// Adds a ring of 1024 packets, through which workers hand packets to the stage that has it
    /// [as an input](Stage::inputs). It is a port like any other: sent to, connected, spread by flow and counted.
    pub fn ring(&mut self, name: &str) -> PortId {
        let device = DeviceSpec::new(format!("net_ring_{name}")).with("wake", 1);
        self.declare(device, name.to_owned(), true)
    }

    fn declare(&mut self, device: DeviceSpec, name: String, is_ring: bool) -> PortId {
        self.ports.push(PortEntry { name, is_ring, ..PortEntry::default() });
        let rss = Rss::Toeplitz(RssConfig::new(RssFields::all()));
        self.config.add_port(device, PortConfig { rss, ..PortConfig::default() })
    }

    /// The settings of a port. The numbers of its queues are not read: they follow from the stages.
    ///
    /// # Panics
    /// If there is no such port.
    pub fn port_config(&mut self, port: PortId) -> &mut PortConfig {
        &mut self.config.ports[port].1
    }

    /// Sends the packets that a closure leaves in a burst from `input` on `output`. Without this, they are
    /// discarded as `unrouted`.
    pub fn route(&mut self, input: PortId, output: PortId) {
        self.config.routes.push((input, output));
    }

    /// [Routes](Self::route) each port to the other.
    pub fn connect(&mut self, one: PortId, other: PortId) {
        self.config.routes.extend([(one, other), (other, one)]);
    }

    /// Adds a stage: by default, one worker that receives from every port which no other stage names.
    ///
    /// Each worker has a clone of `on_burst`, so what it captures is that worker's own. It is never called
    /// with an empty burst. It should not block, lock or allocate, since packets wait meanwhile.
    pub fn stage(
        &mut self,
        mut on_burst: impl FnMut(&mut Burst, &mut Worker) + Clone + Send + 'static,
    ) -> &mut Stage {
        self.stage_with(|_| (), move |(), burst, worker| on_burst(burst, worker))
    }

    /// Likewise, with a state for each worker that its [timers](Stage::every) and
    /// [messages](Stage::on_message) share. `state` makes it, given the worker's number in the stage.
    pub fn stage_with<S: Send + 'static>(
        &mut self,
        mut state: impl FnMut(usize) -> S + Send + 'static,
        on_burst: impl FnMut(&mut S, &mut Burst, &mut Worker) + Clone + Send + 'static,
    ) -> &mut Stage<S> {
        self.try_stage_with(move |index| Ok::<_, Error>(state(index)), on_burst)
    }

    /// Likewise for a state that can fail to be made, as a table can. The app then fails to start, with that error's text.
    pub fn try_stage_with<S: Send + 'static, E: std::fmt::Display>(
        &mut self,
        mut state: impl FnMut(usize) -> Result<S, E> + Send + 'static,
        on_burst: impl FnMut(&mut S, &mut Burst, &mut Worker) + Clone + Send + 'static,
    ) -> &mut Stage<S> {
        let state = move |index| state(index).map_err(Error::config);
        let name = format!("stage{}", self.stages.len());
        let stage: &mut dyn Any =
            &mut **self.stages.push_mut(Box::new(Stage::new(name, state, on_burst)));
        stage.downcast_mut().expect("it has just been added")
    }

    /// Makes a [channel](crate::channel) that holds up to `capacity` messages. Its overflows are in the
    /// statistics, under `name`.
    pub fn channel<T>(&mut self, name: &str, capacity: usize) -> (Sender<T>, Receiver<T>) {
        let (sender, receiver, counters) = channel::new(name, capacity);
        self.channels.push(counters);
        (sender, receiver)
    }

    /// Makes room in the pools for `buffers` more, which the application may hold on to without starving a port.
    /// A packet of up to 2048 bytes takes one.
    pub fn reserve(&mut self, buffers: u32) {
        self.config.memory.reserved = self.config.memory.reserved.saturating_add(buffers);
    }

    /// The settings of the pools.
    pub fn memory_config(&mut self) -> &mut MemoryConfig {
        &mut self.config.memory
    }

    /// Sets what workers do without traffic. By default they sleep.
    pub fn idle(&mut self, idle: Idle) {
        self.config.idle = idle;
    }

    /// Sets the most packets in a burst, which is otherwise 32.
    pub fn burst(&mut self, packets: usize) {
        self.config.burst = packets;
    }

    /// Adds a driver, for the ports that are added from now on.
    pub fn add_driver(&mut self, driver: impl Driver + 'static) {
        self.config.drivers.add(driver);
    }

    /// Has the service stop once every input file has been forwarded. It fails if any of their packets was lost.
    pub fn exit_on_eof(&mut self) {
        self.exits_on_eof = true;
    }

    /// Sets how long it then goes on, so that replies can come back. By default that is a second if it
    /// receives from a live port, and otherwise no time.
    pub fn eof_linger(&mut self, linger: Duration) {
        self.eof_linger = Some(linger);
    }

    /// Serves `/metrics`, `/healthz` and `/readyz` at `address`.
    #[cfg(feature = "metrics")]
    pub fn serve_metrics(&mut self, address: SocketAddr) {
        self.metrics = Some(address);
    }

    /// Lets `pollmode stats`, `top` and `capture` find the service as the instance `name` or, if that is
    /// taken, under a name with the process's id.
    #[cfg(feature = "control")]
    pub fn serve_control(&mut self, name: &str) {
        self.instance = Some(name.to_owned());
    }

    /// Checks it all, opens the ports, and starts the workers. The calling thread is not pinned.
    pub fn start(self) -> Result<Service> {
        #[cfg(feature = "control")]
        let instance = self.instance.clone();
        let (outline, programs) = self.lay_out(true)?;
        #[cfg(feature = "control")]
        let instance =
            instance.as_deref().map(crate::service::control::Instance::claim_like).transpose()?;
        let service = Service::open(Arc::new(outline), |resources| {
            Workers::assign(&resources.runtime, StageLoop::all(&resources.runtime, programs)?)
        })?;
        #[cfg(feature = "control")]
        if let Some(instance) = instance {
            service.serve_control(instance)?;
        }
        Ok(service)
    }
}

impl std::fmt::Debug for App {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let ports: Vec<_> = self.config.ports.iter().map(|(device, _)| device).collect();
        let stages: Vec<_> = self.stages.iter().map(|stage| stage.placement()).collect();
        f.debug_struct("App")
            .field("ports", &ports)
            .field("stages", &stages)
            .finish_non_exhaustive()
    }
}
