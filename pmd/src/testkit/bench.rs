//! An app whose workers and clock move only when a test says.

use std::collections::VecDeque;
use std::path::Path;
use std::time::Duration;

use super::device::{BenchDriver, FrameQueues};
use super::{Sent, capture};
use crate::app::StageLoop;
use crate::service::snapshot::Snapshot;
use crate::service::{ForwardTotals, Outline, describe};
use crate::worker::LoopBody;
use crate::{App, Clock, DeviceSpec, Hugepages, Port, PortId, Result, Runtime, WorkerReport};

/// Rounds in which nothing moves before an app is at rest. Faults hold packets back for some.
const QUIET_ROUNDS: usize = 256;
/// An app that is still busy after this many, with nothing new to receive, always will be.
const MOST_ROUNDS: usize = 200_000;

/// An [`App`] under test. See [the module](super).
///
/// A panic in a closure is the test's own. Methods that take a port panic if the app has no such one.
pub struct Bench {
    loops: Vec<StageLoop>,
    /// By port. A ring has none.
    devices: Vec<Option<FrameQueues>>,
    /// Frames that were fed, and have yet to reach their ports.
    on_the_wire: VecDeque<(PortId, Vec<u8>)>,
    clock: Clock,
    outline: Outline,
    runtime: Runtime,
}

impl Bench {
    /// Checks `app` as starting it would, and gives each port a device in memory in place of its own.
    /// Port N has the address 02:70:6d:64:00:N.
    pub fn new(mut app: App) -> Result<Self> {
        let devices: Vec<_> =
            app.ports.iter().map(|port| (!port.is_ring).then(FrameQueues::default)).collect();
        for (id, (device, _)) in
            app.config.ports.iter_mut().enumerate().filter(|&(id, _)| devices[id].is_some())
        {
            *device = DeviceSpec::new(format!("net_bench{id}"));
        }
        let clock = Clock::manual(Duration::ZERO);
        app.add_driver(BenchDriver(devices.clone()));
        (app.config.clock, app.config.memory.hugepages) = (clock.clone(), Hugepages::Never);
        (app.config.memory.lock, app.config.memory.numa) = (false, false);
        // The test's machine need not have the CPUs that the app names.
        let (outline, programs) = app.lay_out(false)?;
        let runtime = Runtime::start(outline.plan.clone())?;
        let mut loops = StageLoop::all(&runtime, programs)?;
        loops.iter_mut().for_each(|stage_loop| _ = stage_loop.prime());
        Ok(Self { loops, devices, on_the_wire: VecDeque::new(), clock, outline, runtime })
    }

    /// Puts a frame on the wire to `port`: a [`Frame`](crate::header::Frame), or bytes. No worker runs yet.
    #[track_caller]
    pub fn feed(&mut self, port: PortId, frame: impl Into<Vec<u8>>) -> &mut Self {
        self.device(port);
        self.on_the_wire.push_back((port, frame.into()));
        self
    }

    /// Feeds and [runs](Self::run) each frame of a pcap or pcapng file, [advancing](Self::advance) the clock
    /// by the time between them.
    pub fn replay(&mut self, port: PortId, path: impl AsRef<Path>) -> Result<&mut Self> {
        let mut last = None;
        for (time, frame) in capture::read(path.as_ref())? {
            self.pass_time(time.saturating_sub(last.unwrap_or(time)));
            last = last.max(Some(time));
            self.feed(port, frame).deliver();
        }
        Ok(self.run())
    }

    /// Runs the workers in turn until nothing is left to do. Frames arrive no faster than they are dealt with,
    /// so no queue overflows.
    ///
    /// # Panics
    /// If the app never comes to rest, as when packets go round a ring for ever.
    #[track_caller]
    pub fn run(&mut self) -> &mut Self {
        self.deliver();
        self.go_until_quiet(QUIET_ROUNDS);
        self
    }

    /// Lets all that was fed arrive, and gives one worker one round: a burst from each input, then its timers
    /// and messages. Workers are numbered through all stages. Returns whether it did anything.
    pub fn step(&mut self, worker: usize) -> bool {
        self.move_to_devices(usize::MAX);
        self.loops[worker].poll_once::<false>()
    }

    /// [Runs](Self::run), and then moves the clock on by `time`. Each timer is called at its very moment, as often
    /// as it falls due.
    #[track_caller]
    pub fn advance(&mut self, time: Duration) -> &mut Self {
        self.run().pass_time(time);
        self.run()
    }

    /// [Runs](Self::run), and then calls the [hooks for the stop](crate::Stage::on_stop).
    #[track_caller]
    pub fn stop(&mut self) -> &mut Self {
        self.run().loops.iter_mut().for_each(LoopBody::wind_up);
        self.run()
    }

    /// Takes the frames that have left `port`, in order.
    #[track_caller]
    pub fn sent(&mut self, port: PortId) -> Vec<Sent> {
        std::mem::take(&mut self.device(port).frames().sent)
    }

    /// The port, for its address, its rules and its filter.
    pub fn port(&self, port: PortId) -> &Port {
        &self.runtime.ports()[port]
    }

    /// The statistics, as [`Service::snapshot`](crate::Service::snapshot) gives them.
    pub fn snapshot(&mut self) -> Snapshot {
        let elapsed = self.clock.steady();
        let answer = |stage_loop: &mut StageLoop| {
            let streams = stage_loop.reports();
            (false, Some(WorkerReport { streams, cycles: 0, idle_cycles: 0, elapsed }))
        };
        let answers: Vec<_> = self.loops.iter_mut().map(answer).collect();
        Snapshot {
            seconds: elapsed.as_secs_f64(),
            ..describe(&self.outline, self.runtime.ports(), answers, ForwardTotals::default(), &[])
        }
    }

    #[track_caller]
    fn device(&self, port: PortId) -> &FrameQueues {
        self.devices[port].as_ref().expect("a ring is inside the app; use the ports around it")
    }

    fn move_to_devices(&mut self, most: usize) {
        for (port, frame) in self.on_the_wire.drain(..most.min(self.on_the_wire.len())) {
            let device = self.devices[port].as_ref().expect("`feed` checked it");
            device.frames().arrived.push_back(frame);
        }
    }

    #[track_caller]
    fn deliver(&mut self) {
        while !self.on_the_wire.is_empty() {
            self.move_to_devices(self.outline.plan.config().burst);
            self.go_until_quiet(2);
        }
    }

    #[track_caller]
    fn pass_time(&mut self, mut time: Duration) {
        while !time.is_zero() {
            let step =
                self.loops.iter().filter_map(StageLoop::until_timer).fold(time, Duration::min);
            self.clock.advance(step);
            time = time.saturating_sub(step);
            self.go_until_quiet(2);
        }
    }

    #[track_caller]
    fn go_until_quiet(&mut self, rounds: usize) {
        let waiting =
            |bench: &Self| bench.devices.iter().flatten().map(FrameQueues::waiting).sum::<usize>();
        let (mut quiet, mut busy) = (0, 0);
        while quiet < rounds {
            let before = waiting(self);
            let moved = self
                .loops
                .iter_mut()
                .fold(false, |moved, stage_loop| stage_loop.poll_once::<false>() | moved);
            (quiet, busy) = match (waiting(self) < before, moved) {
                (true, _) => (0, 0),
                (false, true) => (0, busy + 1),
                (false, false) => (quiet + 1, busy),
            };
            assert!(busy < MOST_ROUNDS, "the app never comes to rest; use `Bench::step`");
        }
    }
}

impl std::fmt::Debug for Bench {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Bench").field("now", &self.clock.steady()).finish_non_exhaustive()
    }
}
