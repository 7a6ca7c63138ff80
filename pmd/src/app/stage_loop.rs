//! One worker of an app at work: receive, call the closure, send.

use std::any::Any;
use std::sync::Arc;
use std::time::Duration;

use super::Worker;
use super::deadlock::WaitGraph;
use super::handoff::Handoff;
use super::output::Origin;
use super::program::{AnyProgram, Moment, Programs};
use crate::worker::{LoopBody, TxHandles, Wait, Waits, drop_state};
use crate::{
    Burst, PortId, QueueId, Result, Runtime, RxQueue, Sleeper, Stream, StreamReport, WorkerConfig,
};

pub(crate) struct StageLoop {
    burst: Burst,
    inputs: Vec<Input>,
    worker: Worker,
    program: Box<dyn AnyProgram>,
    has_handlers: bool,
    graph: Arc<WaitGraph>,
}

struct Input {
    rx: RxQueue,
    origin: Origin,
    route: Option<PortId>,
    report: StreamReport,
}

impl Input {
    /// Whether it must not be read, because its packets wait for room.
    #[inline]
    fn is_paused(&self, worker: &Worker, graph: &WaitGraph) -> bool {
        let waits =
            |holder| worker.outputs.iter().any(|output| output.queue.backlog().holds_up(holder));
        // A ring must go on for others' sake: the packets that they wait with may have to pass through it.
        let yields = || graph.is_overfull() || waits(Origin::kept(worker.outputs.len()));
        match self.origin {
            Origin { wait: Wait::Never, .. } => false,
            Origin { holder, .. } => waits(holder) || (!graph.is_ring(holder) && yields()),
        }
    }
}

impl StageLoop {
    /// The loop of each of the plan's workers. They take the queues of `runtime`, whose ports are started.
    pub(crate) fn all(runtime: &Runtime, programs: Programs) -> Result<Vec<Self>> {
        let (mut outputs, config) = (TxHandles::take_all(runtime)?, runtime.plan().config());
        let began = config.clock.steady();
        let (waits, graph) = (Waits::new(runtime), WaitGraph::new(runtime));
        let input = |stream: Stream, QueueId { port, queue }| {
            Ok(Input {
                rx: runtime.ports()[port].rx_queue(queue)?,
                origin: Origin { holder: port, wait: waits.of_port(port) },
                route: config.routes.iter().find(|&&(from, _)| from == port).map(|&(_, to)| to),
                report: StreamReport { stream, ..StreamReport::default() },
            })
        };
        // Each stage's workers are numbered from 0.
        let stages = programs.chunk_by(|(one, _), (next, _)| one < next);
        let handoffs =
            stages.map(|stage| Handoff::for_stage(stage.len())).collect::<Result<Vec<_>>>()?;
        let programs =
            programs.into_iter().map(|(_, program)| program).zip(handoffs.into_iter().flatten());
        let stage_loop =
            |((program, handoff), worker): ((Box<dyn AnyProgram>, _), &WorkerConfig)| {
                let streams = &worker.streams;
                let inputs = streams.iter().filter_map(|&stream| Some(input(stream, stream.rx?)));
                Ok(Self {
                    burst: Burst::for_receiving(config.burst),
                    worker: Worker::new(
                        runtime,
                        handoff,
                        began,
                        streams,
                        &mut outputs,
                        (&waits, &graph),
                    ),
                    inputs: inputs.collect::<Result<_>>()?,
                    has_handlers: program.inboxes() > 0 || program.next_timer().is_some(),
                    program,
                    graph: Arc::clone(&graph),
                })
            };
        programs.zip(&config.workers).map(stage_loop).collect()
    }

    /// How long it is until its next timer.
    pub(crate) fn until_timer(&self) -> Option<Duration> {
        Some(self.program.next_timer()?.saturating_sub(self.worker.now()))
    }

    /// Calls a timer, a hook or the like. Returns what `call` does, or else whether it did anything with packets.
    #[inline(never)]
    fn outside_burst(
        &mut self,
        call: impl FnOnce(&mut dyn AnyProgram, &mut Worker) -> bool,
    ) -> bool {
        (self.worker.origin, self.worker.route) = (self.worker.handler_origin, None);
        let had_work = call(&mut *self.program, &mut self.worker);
        let has_acted = self.worker.has_acted();
        if has_acted {
            self.worker.end_call(0, None);
        }
        had_work | has_acted
    }

    fn run_hooks(&mut self, moment: Moment) {
        self.outside_burst(|program, worker| {
            program.run_hooks(moment, worker);
            false
        });
    }

    /// Where the next packet that was handed to it came from, unless that input's packets wait for room.
    fn next_handed(&mut self, ring: usize) -> Option<Origin> {
        let Worker { handoff, outputs, .. } = &mut self.worker;
        let is_paused = |origin: &Origin| {
            outputs.iter().any(|output| output.queue.backlog().holds_up(origin.holder))
        };
        handoff.next_origin(ring).filter(|origin| origin.wait == Wait::Never || !is_paused(origin))
    }

    /// Serves the handoff in both directions. Returns whether any packet moved.
    #[inline(never)]
    fn poll_handoff(&mut self) -> bool {
        let mut moved = self.worker.handoff.has_unsent() && self.worker.flush_handoff();
        // Every other worker may hand on a burst for each that this one receives.
        for turn in 0..(self.inputs.len().max(1) * self.worker.workers()).max(2) {
            let mut next = |ring| Some((ring, self.next_handed(ring)?));
            let Some((ring, origin)) = next(turn % 2).or_else(|| next(1 - turn % 2)) else { break };
            let route = self
                .inputs
                .iter()
                .find(|input| input.origin.holder == origin.holder)
                .and_then(|input| input.route);
            self.worker.handoff.receive(ring, origin, &mut self.burst);
            (self.worker.is_handed, moved) = (true, true);
            process(&mut *self.program, &mut self.worker, &mut self.burst, origin, route);
            self.worker.is_handed = false;
        }
        moved
    }
}

/// Calls the closure with `burst`, and sends what it leaves there.
#[inline(always)]
fn process(
    program: &mut dyn AnyProgram,
    worker: &mut Worker,
    burst: &mut Burst,
    origin: Origin,
    route: Option<PortId>,
) {
    let given = burst.len();
    (worker.input, worker.origin, worker.route) = (origin.holder, origin, route);
    if route.is_some() {
        worker.order.record(burst);
    }
    program.on_burst(burst, worker);
    if worker.has_acted() || burst.len() != given {
        worker.end_call(given, Some(burst));
        if burst.is_empty() {
            return;
        }
    }
    match route {
        Some(port) => worker.outputs[port].send(burst, origin, &mut worker.caches),
        None => discard_unrouted(worker, burst),
    }
}

#[cold]
fn discard_unrouted(worker: &mut Worker, burst: &mut Burst) {
    worker.counters.drops.add("unrouted", burst.len() as u64);
    worker.balance.consumed += burst.len() as u64;
    worker.caches.free(burst);
}

impl LoopBody for StageLoop {
    fn prime(&mut self) -> bool {
        self.run_hooks(Moment::Start);
        false
    }

    fn wind_up(&mut self) {
        self.run_hooks(Moment::Stop);
    }

    #[inline(always)]
    fn poll_once<const RECORD: bool>(&mut self) -> bool {
        let (Self { burst, inputs, worker, program, graph, .. }, mut moved) = (&mut *self, false);
        worker.begin_round();
        for input in inputs {
            if input.is_paused(worker, graph) {
                continue;
            }
            let Input { rx, origin, route, report } = input;
            let received = rx.receive(burst, &mut worker.caches);
            if received == 0 {
                continue;
            }
            report.received += received as u64;
            moved = true;
            process(&mut **program, worker, burst, *origin, *route);
        }
        if self.worker.handoff.has_arrivals() | self.worker.handoff.has_unsent() {
            moved |= self.poll_handoff();
        }
        if self.has_handlers {
            moved |= self.outside_burst(|program, worker| program.run_handlers(worker));
        }
        for output in &mut self.worker.outputs {
            moved |= output.end_round(&mut self.worker.caches);
        }
        moved
    }

    fn wakers(&self) -> usize {
        1 + self.program.inboxes()
    }

    fn arm(&mut self, sleeper: &mut Sleeper) -> Duration {
        // Nothing signals that there is room again, or that sent buffers are back.
        if self.flush() {
            sleeper.back_off();
        }
        for input in &mut self.inputs {
            if input.is_paused(&self.worker, &self.graph) {
                sleeper.back_off();
            } else {
                input.rx.arm(sleeper);
            }
        }
        self.worker.handoff.arm(sleeper);
        if (0..2).any(|ring| self.next_handed(ring).is_some()) {
            sleeper.stay_awake();
        }
        self.program.arm(sleeper);
        self.until_timer().unwrap_or(Duration::MAX)
    }

    fn flush(&mut self) -> bool {
        if self.worker.handoff.has_unsent() {
            self.worker.flush_handoff();
        }
        let Worker { outputs, caches, handoff, .. } = &mut self.worker;
        outputs.iter_mut().fold(handoff.has_unsent(), |busy, output| output.flush(caches) | busy)
    }

    fn stop(&mut self) {
        let Worker { outputs, ports, caches, discards, order, counters, balance, handoff, .. } =
            &mut self.worker;
        let in_call = self.burst.len() + order.sent.len();
        if in_call > 0 {
            counters.drops.add("panic", in_call as u64);
            order.sent.clear();
            caches.free(&mut self.burst);
        }
        caches.free(discards);
        for (output, port) in outputs.iter_mut().zip(ports) {
            output.stop(&mut port.staged, caches);
        }
        let left = handoff.close().map(|packet| caches.free_one(packet)).count() as u64;
        if left > 0 {
            counters.drops.add("stopped", left);
            balance.consumed += left;
        }
        let received: u64 = self.inputs.iter().map(|input| input.report.received).sum();
        let handled: u64 = outputs.iter().map(|output| output.queue.handled()).sum();
        balance.balance(received + handoff.taken, handled + handoff.given);
    }

    fn finish(mut self) -> (Vec<StreamReport>, Box<dyn Any + Send>) {
        let mut reports = self.reports();
        drop_state(self.program, &mut reports[0]);
        (reports, Box::new((self.inputs, self.worker)))
    }

    /// What belongs to no one queue is put down to the first.
    fn reports(&mut self) -> Vec<StreamReport> {
        let Worker { outputs, caches, counters, balance, handoff, .. } = &mut self.worker;
        let received =
            self.inputs.iter_mut().map(|Input { rx, report, origin, .. }| StreamReport {
                wait: if self.graph.is_live_ring(origin.holder) {
                    Wait::Never
                } else {
                    origin.wait
                },
                has_input: rx.has_backlog() || handoff.has_file_packets(),
                progress: report.received + handoff.taken_of_files,
                ..report.clone()
            });
        let sent = outputs.iter_mut().map(|output| output.report(caches));
        let mut reports: Vec<_> = received.chain(sent).collect();
        let StreamReport { generated, consumed, .. } = *balance;
        reports[0] = StreamReport { generated, consumed, ..reports[0].with(counters) };
        reports
    }
}
