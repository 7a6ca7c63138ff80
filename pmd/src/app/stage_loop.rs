//! One worker of an app at work: receive, call the closure, send.

use std::any::Any;
use std::sync::Arc;
use std::time::Duration;

use super::Worker;
use super::deadlock::WaitGraph;
use super::output::Origin;
use super::program::{AnyProgram, Programs};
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
        let stage_loop = |((index, program), worker): ((_, Box<dyn AnyProgram>), &WorkerConfig)| {
            let streams = &worker.streams;
            let inputs = streams.iter().filter_map(|&stream| Some(input(stream, stream.rx?)));
            Ok(Self {
                burst: Burst::for_receiving(config.burst),
                worker: Worker::new(runtime, index, began, streams, &mut outputs, (&waits, &graph)),
                inputs: inputs.collect::<Result<_>>()?,
                has_handlers: program.inboxes() > 0 || program.next_timer().is_some(),
                program,
                graph: Arc::clone(&graph),
            })
        };
        programs.into_iter().zip(&config.workers).map(stage_loop).collect()
    }

    /// How long it is until its next timer.
    pub(crate) fn until_timer(&self) -> Option<Duration> {
        Some(self.program.next_timer()?.saturating_sub(self.worker.now()))
    }

    #[inline(never)]
    fn run_handlers(&mut self) -> bool {
        (self.worker.origin, self.worker.route) = (self.worker.handler_origin, None);
        let had_messages = self.program.run_handlers(&mut self.worker);
        let has_acted = self.worker.has_acted();
        if has_acted {
            self.worker.end_call(0, None);
        }
        had_messages | has_acted
    }
}

#[cold]
fn discard_unrouted(worker: &mut Worker, burst: &mut Burst) {
    worker.counters.drops.add("unrouted", burst.len() as u64);
    worker.balance.consumed += burst.len() as u64;
    worker.caches.free(burst);
}

impl LoopBody for StageLoop {
    #[inline(always)]
    fn poll_once<const RECORD: bool>(&mut self) -> bool {
        let (Self { burst, inputs, worker, program, graph, .. }, mut moved) = (&mut *self, false);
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
            (worker.input, worker.origin, worker.route) = (origin.holder, *origin, *route);
            moved = true;
            if route.is_some() {
                worker.order.record(burst);
            }
            program.on_burst(burst, worker);
            if worker.has_acted() || burst.len() != received {
                worker.end_call(received, Some(burst));
                if burst.is_empty() {
                    continue;
                }
            }
            match *route {
                Some(port) => worker.outputs[port].send(burst, *origin, &mut worker.caches),
                None => discard_unrouted(worker, burst),
            }
        }
        if self.has_handlers {
            moved |= self.run_handlers();
        }
        for output in &mut self.worker.outputs {
            moved |= output.end_round(&mut self.worker.caches);
        }
        moved
    }

    fn wakers(&self) -> usize {
        self.program.inboxes()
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
        self.program.arm(sleeper);
        self.until_timer().unwrap_or(Duration::MAX)
    }

    fn flush(&mut self) -> bool {
        let Worker { outputs, caches, .. } = &mut self.worker;
        outputs.iter_mut().fold(false, |busy, output| output.flush(caches) | busy)
    }

    fn stop(&mut self) {
        let Worker { outputs, ports, caches, discards, order, counters, balance, .. } =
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
        let received = self.inputs.iter().map(|input| input.report.received).sum();
        balance.balance(received, outputs.iter().map(|output| output.queue.handled()).sum());
    }

    fn finish(mut self) -> (Vec<StreamReport>, Box<dyn Any + Send>) {
        let mut reports = self.reports();
        drop_state(self.program, &mut reports[0]);
        (reports, Box::new((self.inputs, self.worker)))
    }

    /// What belongs to no one queue is put down to the first.
    fn reports(&mut self) -> Vec<StreamReport> {
        let Worker { outputs, caches, counters, balance, .. } = &mut self.worker;
        let received =
            self.inputs.iter_mut().map(|Input { rx, report, origin, .. }| StreamReport {
                wait: if self.graph.is_live_ring(origin.holder) {
                    Wait::Never
                } else {
                    origin.wait
                },
                has_input: rx.has_backlog(),
                progress: report.received,
                ..report.clone()
            });
        let sent = outputs.iter_mut().map(|output| output.report(caches));
        let mut reports: Vec<_> = received.chain(sent).collect();
        let StreamReport { generated, consumed, .. } = *balance;
        reports[0] = StreamReport { generated, consumed, ..reports[0].with(counters) };
        reports
    }
}
