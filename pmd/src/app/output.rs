//! A stage's output to one port, which any of the worker's inputs may feed.

use std::sync::Arc;

use super::deadlock::{Cycles, WaitGraph};
use crate::worker::{Backlog, Output, Wait};
use crate::{Burst, Caches, DropReason, Mbuf, PortId, Runtime, Stream, StreamReport, TxQueue};

/// How many packets of live traffic may wait for a ring without pausing their input.
const MOST_IN_CYCLE: usize = 1024;

/// Where the packets that are sent now came from.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Origin {
    /// What pauses while they wait: a port, or [`Origin::kept`].
    pub(super) holder: usize,
    pub(super) wait: Wait,
}

impl Origin {
    pub(super) const LIVE: Self = Self { holder: 0, wait: Wait::Never };

    /// The holder of what a timer or a message sends and did not make, in an app with so many `ports`.
    pub(super) fn kept(ports: usize) -> usize {
        ports
    }
}

pub(super) struct StageOutput {
    pub(super) queue: Output,
    traffic: Traffic,
    stream: Stream,
    wait: Wait,
    cycles: Cycles,
    /// The holder of what waits in a [cycle](super::cycles), which pauses no input.
    in_cycle: usize,
    is_overfull: bool,
    /// Whether it was given any packet of a file, directly or through rings.
    carries_files: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Traffic {
    None,
    /// Packets may be on their way, and have to be sent or reaped.
    Earlier,
    InThisRound,
}

impl StageOutput {
    /// The output of a worker whose inputs wait at most as long as `wait`.
    pub(super) fn new(
        runtime: &Runtime,
        (stream, port): (Stream, PortId),
        tx: TxQueue,
        wait: Wait,
        graph: &Arc<WaitGraph>,
    ) -> Self {
        let in_cycle = Origin::kept(runtime.ports().len()) + 1;
        let buffers = runtime.plan().pools.iter().map(|pool| pool.config.buffers as usize).sum();
        let backlog = if wait == Wait::Never {
            Backlog::new(0, 0)
        } else {
            Backlog::new(in_cycle + 1, buffers)
        };
        Self {
            queue: Output::one_of_several(runtime, tx, wait, backlog),
            traffic: Traffic::None,
            stream,
            wait,
            cycles: Cycles::new(graph, port),
            in_cycle,
            is_overfull: false,
            carries_files: false,
        }
    }

    /// Takes all of `burst`: sends it, or has it wait, or drops it.
    #[inline(always)]
    pub(super) fn send(&mut self, burst: &mut Burst, origin: Origin, caches: &mut Caches) {
        self.traffic = Traffic::InThisRound;
        self.note_origin(origin);
        self.queue.offer(burst, origin.wait, caches);
        if !burst.is_empty() {
            self.hold_or_drop(burst, origin, caches);
        } else if self.is_overfull {
            self.publish_overfull();
        }
    }

    #[inline(always)]
    fn note_origin(&mut self, origin: Origin) {
        let Cycles { graph, output, .. } = &self.cycles;
        if origin.wait == Wait::Forever && !self.carries_files && !graph.is_live_ring(origin.holder)
        {
            self.carries_files = true;
            graph.note_file_packets(*output);
        }
    }

    #[cold]
    fn hold_or_drop(&mut self, burst: &mut Burst, origin: Origin, caches: &mut Caches) {
        let is_in_cycle = origin.wait != Wait::Never && self.cycles.closes_cycle(origin.holder);
        let may_wait = match origin.wait {
            Wait::Never => false,
            // Nothing pauses live traffic, so it would fill the pool.
            Wait::Briefly => !is_in_cycle || self.queue.backlog().len() < MOST_IN_CYCLE,
            Wait::Forever => true,
        };
        if may_wait {
            self.queue.hold(burst, if is_in_cycle { self.in_cycle } else { origin.holder }, caches);
        } else {
            self.queue.drop_unsent(burst, caches);
        }
        self.publish_overfull();
    }

    #[inline(never)]
    fn publish_overfull(&mut self) {
        let is_overfull = self.queue.backlog().holds_up(self.in_cycle);
        if std::mem::replace(&mut self.is_overfull, is_overfull) != is_overfull {
            self.cycles.graph.set_overfull(is_overfull);
        }
    }

    pub(super) fn count_missing_copy(&mut self, packet: &Mbuf, origin: Origin) {
        self.note_origin(origin);
        self.queue.count_missing_copy(packet, origin.wait);
    }

    /// Sends and reaps earlier packets, unless this round has sent some. Returns whether any moved.
    #[inline(always)]
    pub(super) fn end_round(&mut self, caches: &mut Caches) -> bool {
        match self.traffic {
            Traffic::InThisRound => self.traffic = Traffic::Earlier,
            Traffic::Earlier => return self.send_and_reap(caches),
            Traffic::None => {}
        }
        false
    }

    #[inline(never)]
    fn send_and_reap(&mut self, caches: &mut Caches) -> bool {
        let waiting = self.queue.backlog().len();
        self.traffic = if self.queue.flush(caches) { Traffic::Earlier } else { Traffic::None };
        self.publish_overfull();
        self.queue.backlog().len() < waiting
    }

    /// Returns whether any packet is still on its way.
    pub(super) fn flush(&mut self, caches: &mut Caches) -> bool {
        if self.traffic != Traffic::None {
            self.send_and_reap(caches);
        }
        self.traffic != Traffic::None
    }

    pub(super) fn report(&mut self, caches: &mut Caches) -> StreamReport {
        // While a cycle is full, the files wait for whatever holds it up.
        let blocks_cycle = self.wait == Wait::Forever
            && self.queue.has_backlog()
            && self.cycles.graph.is_overfull();
        let wait = if self.carries_files || blocks_cycle { Wait::Forever } else { Wait::Never };
        StreamReport { wait, ..self.queue.report(self.stream, self.carries_files, caches) }
    }

    /// Frees what waits, and what is still `staged` after a panic, and counts it.
    pub(super) fn stop(&mut self, staged: &mut Burst, caches: &mut Caches) {
        self.queue.discard(staged, DropReason::Stopped, caches);
        self.queue.stop(caches);
        self.publish_overfull();
    }
}
