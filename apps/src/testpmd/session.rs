//! A running testpmd: its ports, its settings, and whatever is forwarding.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use pollmode::driver::Input;
use pollmode::flow::{RuleId, StoredHeaders};
use pollmode::{
    Burst, Config, DrainWatch, Error, Event, Phase, Port, PortConfig, PortId, PortInfo, PortStats,
    Result, Runtime,
};

use super::cli::AppFlags;
use super::display;
use super::forwarding::{Forwarding, Summary};
use super::offloads::RxOffloads;
use super::port_record::PortRecord;
use super::queue::Queue;
use super::settings::Settings;
use super::streams::Route;
use crate::console;
use crate::modes::{Mode, Verbosity};
use crate::signals::{CHECK_INTERVAL, Interruption};

/// How long links get to come up before we go on without them.
const LINK_TIMEOUT: Duration = Duration::from_secs(3);

#[expect(clippy::struct_excessive_bools, reason = "they are independent")]
pub struct Session<'a> {
    pub flags: &'a AppFlags,
    pub interruption: &'a Interruption,
    pub runtime: Runtime,
    pub settings: Settings,
    pub forwarding: Option<Forwarding>,
    /// Watches for the end of the input files, with `--exit-on-eof`.
    pub drain: Option<DrainWatch>,
    /// The statistics of the last forwarding run.
    pub summary: Summary,
    pub verbosity: Verbosity,
    pub port_states: BTreeMap<PortId, PortState>,
    /// For the final ledger: the runtime forgets a closed port when another gets its id.
    pub closed: Vec<PortRecord>,
    pub stored_headers: StoredHeaders,
    /// The streams whose receive queues are stopped only because their transmit queues were at the start.
    pub disabled: Vec<Route>,
    pub hides_zeros: bool,
    pub flushes_rx: bool,
    /// The command files that are being run, by device and inode.
    pub loading: Vec<(u64, u64)>,
    /// Whether `start` only prepares, and leaves the launch of the workers for later.
    pub defers_start: bool,
    /// The settings of such a `start`.
    pub deferred_start: Option<Settings>,
    /// The first failure of a worker or a port that a command met, which fails the run.
    pub failure: Option<Error>,
    /// Whether the run has got so far that output files may be overwritten.
    has_begun: bool,
    pub has_quit: bool,
}

/// What the prompt remembers about a port.
#[derive(Default)]
pub struct PortState {
    /// Its counts when they were last cleared. The port's own go on, for the final ledger.
    pub cleared_at: PortStats,
    /// When its statistics were last shown, and what they were. Rates are measured from there.
    pub last_shown: Option<(Instant, PortStats)>,
    /// Its VLANs, which outlast turning the filter off.
    pub vlans: BTreeSet<u16>,
    /// Whether it splits frames, if it has been told.
    pub splits: Option<bool>,
    /// The queues that stay stopped when it starts.
    pub deferred: BTreeSet<Queue>,
    /// The depths that queues get when they are next set up.
    pub ring_sizes: BTreeMap<Queue, u32>,
    /// The rules that have been reported as aged.
    aged: Vec<RuleId>,
}

impl<'a> Session<'a> {
    pub fn new(
        flags: &'a AppFlags,
        interruption: &'a Interruption,
        runtime: Runtime,
        settings: Settings,
    ) -> Self {
        Self {
            flags,
            interruption,
            runtime,
            summary: Summary::empty(&settings),
            settings,
            forwarding: None,
            drain: None,
            verbosity: Verbosity::default(),
            port_states: BTreeMap::new(),
            closed: Vec::new(),
            stored_headers: StoredHeaders::default(),
            disabled: Vec::new(),
            hides_zeros: false,
            flushes_rx: false,
            loading: Vec::new(),
            defers_start: false,
            deferred_start: None,
            failure: None,
            has_begun: false,
            has_quit: false,
        }
    }

    /// The ports that have not been closed.
    pub fn ports(&self) -> Vec<Port> {
        display::open_ports(&self.runtime).cloned().collect()
    }

    /// A port's counts since they were cleared.
    pub fn stats(&self, port: &Port) -> PortStats {
        self.port_states
            .get(&port.id())
            .map_or_else(|| port.stats(), |state| port.stats().since(&state.cleared_at))
    }

    /// The block that shows those counts, and the rates since it was last made.
    pub fn stats_block(&mut self, port: &Port) -> String {
        let now = (Instant::now(), self.stats(port));
        let earlier =
            self.port_states.entry(port.id()).or_default().last_shown.replace(now.clone());
        display::port_stats(port.id(), &now, earlier.as_ref().unwrap_or(&now))
    }

    /// The settings of the `start` that is in force.
    pub fn started(&self) -> Option<&Settings> {
        self.forwarding.as_ref().map(Forwarding::settings).or(self.deferred_start.as_ref())
    }

    pub fn record_failure(&mut self, error: &Error) {
        self.failure.get_or_insert_with(|| error.clone());
    }

    pub fn should_end(&self) -> bool {
        self.has_quit
            || self.interruption.is_requested()
            || self.forwarding.as_ref().is_some_and(|running| running.workers.have_failed())
    }

    /// Changes the settings of `ports`: of all of them, or if that fails, of none.
    pub fn configure(&mut self, ports: &[Port], change: impl Fn(&mut PortConfig)) -> Result<()> {
        let mut config = self.runtime.config();
        ports.iter().for_each(|port| change(&mut config.ports[port.id()].1));
        self.runtime.reconfigure(config)
    }

    /// Like `configure`, for every port, including those that are attached later.
    pub fn configure_all(&mut self, change: impl Fn(&mut PortConfig)) -> Result<()> {
        let (mut config, mut settings) = (self.runtime.config(), self.settings.clone());
        change(&mut settings.port);
        config.ports.iter_mut().for_each(|(_, port)| change(port));
        self.apply(config, settings)
    }

    /// Reconfigures the runtime with `config` and `settings`, and keeps `settings` if that succeeds.
    pub fn apply(&mut self, mut config: Config, settings: Settings) -> Result<()> {
        settings.describe(&mut config);
        self.runtime.reconfigure(config)?;
        self.settings = settings;
        Ok(())
    }

    pub fn rx_offloads(&self, port: &Port) -> RxOffloads {
        let splits = self.port_states.get(&port.id()).and_then(|state| state.splits);
        let port = port.info().config;
        RxOffloads {
            filters_vlans: !port.filter.vlans.is_empty(),
            splits: splits.unwrap_or(self.settings.splits),
            port,
        }
    }

    /// Gives a stopped port the settings that wait for its start, and starts all but its deferred queues.
    fn start_port(&mut self, port: &Port) -> Result<()> {
        let RxOffloads { port: before, splits, .. } = self.rx_offloads(port);
        let (mut config, state) = (before.clone(), self.port_states.entry(port.id()).or_default());
        let exists = |queue: &Queue| queue.number < queue.count(&before);
        config.split = self.settings.split.parts(splits)?;
        for (queue, depth) in
            std::mem::take(&mut state.ring_sizes).into_iter().filter(|(queue, _)| exists(queue))
        {
            queue.set_depth(&mut config, depth);
        }
        let deferred: Vec<_> = state.deferred.iter().copied().filter(exists).collect();
        if config != before {
            self.configure(std::slice::from_ref(port), |port| port.clone_from(&config))?;
        }
        port.start_provisionally()?;
        deferred.into_iter().try_for_each(|queue| queue.set_stopped(port, true))
    }

    pub fn start_ports(&mut self, ports: &[Port]) -> Result<()> {
        for port in ports.iter().filter(|port| port.info().phase == Phase::Stopped) {
            self.start_port(port)?;
            console::print(display::started_port(port));
        }
        if self.has_begun {
            self.runtime.begin_outputs()?;
        }
        if !self.flags.disable_link_check {
            console::print("Checking link statuses...\n");
            self.wait_for_links(ports);
            console::print(display::links(ports));
        }
        console::print("Done\n");
        Ok(())
    }

    /// Overwrites the output files. Call it only after every check that can reject the run.
    pub fn begin_outputs(&mut self) -> Result<()> {
        self.has_begun = true;
        self.runtime.begin_outputs()
    }

    /// Gives links a moment to come up, so that the first packets are not lost to a link that is about to.
    fn wait_for_links(&self, ports: &[Port]) {
        let start = Instant::now();
        // A file's link is down only when it has been read, which nothing will change.
        let is_settled = |info: PortInfo| info.link_up || info.input != Input::Live;
        while !ports.iter().all(|port| is_settled(port.info()))
            && start.elapsed() < LINK_TIMEOUT
            && !self.should_end()
        {
            std::thread::sleep(CHECK_INTERVAL);
        }
    }

    pub fn are_all_started(&self) -> bool {
        self.ports().iter().all(|port| port.info().phase != Phase::Stopped)
    }

    /// Starts the workers, each stream with so many bursts of txonly frames.
    pub fn start_forwarding(&mut self, first_bursts: u32) -> Result<()> {
        let settings = Settings { first_bursts, ..self.settings.clone() };
        settings.check()?;
        self.apply(self.runtime.config(), settings)?;
        if self.flushes_rx {
            self.flush_rx()?;
        }
        let streams = display::streams(&self.settings, &self.runtime);
        console::print(streams + &display::queues(&self.settings, &self.runtime));
        self.summary = Summary::empty(&self.settings);
        self.deferred_start = Some(self.settings.clone());
        if self.defers_start { Ok(()) } else { self.launch_deferred() }
    }

    /// Launches the workers of a `start` that has been prepared, if there is one.
    pub fn launch_deferred(&mut self) -> Result<()> {
        if let Some(settings) = self.deferred_start.take() {
            if !self.defers_start && !self.flags.interactive {
                // Reject `--exit-on-eof` without an input file, before any output is overwritten.
                super::watch::drain(self)?;
            }
            self.begin_outputs()?;
            self.disable_streams(&settings)?;
            self.forwarding = Some(Forwarding::start(&settings, &self.runtime, &self.verbosity)?);
        }
        Ok(())
    }

    /// As in DPDK, a stream receives nothing if it starts with its transmit queue stopped.
    fn disable_streams(&mut self, settings: &Settings) -> Result<()> {
        let ports = self.runtime.ports();
        for route @ Route { rx, tx } in settings.routes() {
            if !matches!(settings.mode, Mode::RxOnly | Mode::TxOnly)
                && ports[tx.port].info().stopped_tx_queues.contains(&tx.queue)
                && !ports[rx.port].info().stopped_rx_queues.contains(&rx.queue)
            {
                ports[rx.port].set_rx_queue_stopped(rx.queue, true)?;
                self.disabled.push(route);
            }
        }
        Ok(())
    }

    pub fn enable_streams(&mut self, is_chosen: impl Fn(&Route) -> bool) {
        for Route { rx, .. } in self.disabled.extract_if(.., |route| is_chosen(route)) {
            // This fails only while the port recovers from a fault.
            if let Err(error) = self.runtime.ports()[rx.port].set_rx_queue_stopped(rx.queue, false)
            {
                log::warn!("receive {rx} stays stopped: {error}");
            }
        }
    }

    /// Discards the packets that wait on live queues, up to one queue depth from each.
    fn flush_rx(&self) -> Result<()> {
        let (mut burst, mut caches, mut discarded) = (Burst::new(32), self.runtime.caches(), 0);
        let depth = self.settings.port.rx_depth.unwrap_or(PortConfig::DEFAULT_DEPTH) as usize;
        let workers = &self.runtime.plan().config().workers;
        let inputs =
            workers.iter().flat_map(|worker| &worker.streams).filter_map(|stream| stream.rx);
        let queues = inputs.map(|input| self.runtime.ports()[input.port].rx_queue(input.queue));
        for queue in &mut queues.collect::<Result<Vec<_>>>()? {
            let limit = discarded + depth;
            while discarded < limit
                && !queue.is_patient()
                && queue.receive(&mut burst, &mut caches) > 0
            {
                discarded += burst.len();
                caches.free(&mut burst);
            }
        }
        if discarded > 0 {
            console::print(format_args!("Discarded {discarded} packets that were waiting\n"));
        }
        Ok(())
    }

    /// Stops forwarding, and prints the totals even if a worker failed.
    pub fn stop_forwarding(&mut self) -> Result<()> {
        // Later commands may count on the first bursts of a deferred start, so it sends those and receives nothing.
        if self.deferred_start.as_ref().is_some_and(|settings| settings.first_bursts > 0) {
            let mut config = self.runtime.config();
            for worker in &mut config.workers {
                worker.streams.retain_mut(|stream| {
                    stream.rx = None;
                    stream.tx.is_some()
                });
            }
            self.runtime.reconfigure(config)?;
            self.launch_deferred()?;
        }
        let mut result = Ok(());
        if let Some(forwarding) = self.forwarding.take() {
            (self.summary, result) = forwarding.stop(&self.runtime);
            self.enable_streams(|_| true);
        } else if self.deferred_start.take().is_none() {
            return Ok(());
        }
        console::print("Telling cores to stop...\nWaiting for lcores to finish...\n");
        console::print(display::forward_stats(&self.summary) + "\nDone.\n");
        result
    }

    /// Reports what has happened to the ports, and fails if one has failed for good.
    pub fn poll_events(&mut self) -> Result<()> {
        while let Some(event) = self.runtime.next_event() {
            let (port, what) = match event {
                Event::LinkUp(port) | Event::LinkDown(port)
                    if !self.flags.no_lsc_interrupt && self.flags.reports("intr_lsc") =>
                {
                    (port, "link state change")
                }
                Event::Removed(port)
                    if !self.flags.no_rmv_interrupt && self.flags.reports("intr_rmv") =>
                {
                    (port, "device removal")
                }
                _ => continue,
            };
            console::print(format_args!("\nPort {port}: {what} event\n"));
        }
        for port in self.runtime.ports().iter().filter(|_| self.flags.reports("flow_aged")) {
            let (aged, state) = (port.aged_rules(), self.port_states.entry(port.id()).or_default());
            if aged.iter().any(|id| state.aged.binary_search(id).is_err()) {
                console::print(format_args!("\nPort {}: flow aged event\n", port.id()));
            }
            state.aged = aged;
        }
        self.runtime.check()
    }
}
