//! One worker of an app at work: receive, call the closure, send.

use std::time::Duration;

use super::Worker;
use super::output::Output;
use super::program::Logic;
use crate::worker::Duty;
use crate::{Burst, PortId, Result, Runtime, RxQueue, Sleeper, Stream, StreamReport};

pub(crate) struct Station {
    burst: Burst,
    inputs: Vec<Input>,
    worker: Worker,
    logic: Box<dyn Logic>,
    has_chores: bool,
    /// The packets that the application made, and those that ended in it.
    balance: StreamReport,
}

struct Input {
    rx: RxQueue,
    port: PortId,
    route: Option<PortId>,
    report: StreamReport,
}

impl Station {
    pub(super) fn new(
        runtime: &Runtime,
        streams: &[Stream],
        routes: &[Option<PortId>],
        worker: Worker,
        logic: Box<dyn Logic>,
    ) -> Result<Self> {
        let mut inputs = Vec::new();
        for (stream, queue) in streams.iter().filter_map(|&stream| Some((stream, stream.rx?))) {
            let mut rx = runtime.ports()[queue.port].rx_queue(queue.queue)?;
            let report =
                StreamReport { stream, patient: rx.is_patient(), ..StreamReport::default() };
            inputs.push(Input { rx, port: queue.port, route: routes[queue.port], report });
        }
        Ok(Self {
            burst: Burst::new(runtime.plan().config().burst),
            inputs,
            worker,
            has_chores: logic.inboxes() > 0 || logic.next_timer().is_some(),
            logic,
            balance: StreamReport::default(),
        })
    }

    /// How long it is until its next timer.
    pub(crate) fn until_timer(&self) -> Option<Duration> {
        Some(self.logic.next_timer()?.saturating_sub(self.worker.now()))
    }

    #[inline(never)]
    fn do_chores(&mut self) -> bool {
        self.worker.is_patient = false;
        let had_messages = self.logic.do_chores(&mut self.worker);
        let has_sent = self.worker.handled > 0;
        if has_sent {
            settle(&mut self.worker, &mut self.balance, 0, 0);
        }
        had_messages | has_sent
    }
}

/// Sends what a call has staged, and accounts for the packets that it added or took away.
#[inline(never)]
fn settle(worker: &mut Worker, balance: &mut StreamReport, given: usize, left: usize) {
    let accounted = left + std::mem::take(&mut worker.handled);
    balance.generated += accounted.saturating_sub(given) as u64;
    balance.consumed +=
        (std::mem::take(&mut worker.discarded) + given.saturating_sub(accounted)) as u64;
    for output in worker.outputs.iter_mut().filter(|output| !output.staged.is_empty()) {
        output.send_staged(worker.is_patient, &mut worker.caches);
    }
}

#[cold]
fn discard_unrouted(worker: &mut Worker, balance: &mut StreamReport, burst: &mut Burst) {
    worker.books.drops.add("unrouted", burst.len() as u64);
    balance.consumed += burst.len() as u64;
    worker.caches.free(burst);
}

impl Duty for Station {
    #[inline(always)]
    fn go_round<const RECORD: bool>(&mut self) -> bool {
        let (Self { burst, inputs, worker, logic, balance, .. }, mut moved) = (&mut *self, false);
        for Input { rx, port, route, report } in inputs {
            if report.patient && worker.outputs.iter().any(Output::is_holding) {
                continue;
            }
            let received = rx.receive(burst, &mut worker.caches);
            if received == 0 {
                continue;
            }
            report.received += received as u64;
            (worker.input, worker.is_patient, moved) = (*port, report.patient, true);
            logic.on_burst(burst, worker);
            if worker.handled > 0 || burst.len() != received {
                settle(worker, balance, received, burst.len());
                if burst.is_empty() {
                    continue;
                }
            }
            match *route {
                Some(port) => {
                    worker.outputs[port].send_burst(burst, report.patient, &mut worker.caches);
                }
                None => discard_unrouted(worker, balance, burst),
            }
        }
        if self.has_chores {
            moved |= self.do_chores();
        }
        for output in &mut self.worker.outputs {
            moved |= output.end_round(&mut self.worker.caches);
        }
        moved
    }

    fn doorbells(&self) -> usize {
        self.logic.inboxes()
    }

    fn arm(&mut self, sleeper: &mut Sleeper) -> Duration {
        // Nothing signals that there is room again, or that sent buffers are back.
        if self.flush() {
            sleeper.back_off();
        }
        let is_holding = self.worker.outputs.iter().any(Output::is_holding);
        for input in self.inputs.iter_mut().filter(|input| !(is_holding && input.report.patient)) {
            input.rx.arm(sleeper);
        }
        self.logic.arm(sleeper);
        self.until_timer().unwrap_or(Duration::MAX)
    }

    fn flush(&mut self) -> bool {
        let Worker { outputs, caches, .. } = &mut self.worker;
        outputs.iter_mut().fold(false, |busy, output| output.flush(caches) | busy)
    }

    fn give_up(&mut self) {
        let Worker { outputs, caches, books, .. } = &mut self.worker;
        if !self.burst.is_empty() {
            books.drops.add("panic", self.burst.len() as u64);
            caches.free(&mut self.burst);
        }
        outputs.iter_mut().for_each(|output| output.give_up(caches));
        let mut all = StreamReport {
            received: self.inputs.iter().map(|input| input.report.received).sum(),
            sent: outputs.iter().map(|output| output.report.sent).sum(),
            dropped: outputs.iter().map(|output| output.report.dropped).sum(),
            ..self.balance.clone()
        };
        all.balance();
        (self.balance.generated, self.balance.consumed) = (all.generated, all.consumed);
    }

    /// What belongs to no one queue is put down to the first.
    fn reports(&mut self) -> Vec<StreamReport> {
        let Worker { outputs, caches, books, .. } = &mut self.worker;
        let sent: Vec<_> = outputs.iter_mut().map(|output| output.report(caches)).collect();
        let blocked = sent.iter().any(|report| report.blocked);
        let received = self.inputs.iter_mut().map(|Input { rx, report, .. }| StreamReport {
            has_input: rx.has_backlog(),
            blocked,
            ..report.clone()
        });
        let mut reports: Vec<_> = received.chain(sent).collect();
        let StreamReport { generated, consumed, .. } = self.balance;
        reports[0] = StreamReport { generated, consumed, ..reports[0].with(books) };
        reports
    }
}
