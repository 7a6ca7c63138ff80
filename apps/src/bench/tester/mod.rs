//! Trials on real ports.

mod tasks;
mod timeline;

use std::collections::BTreeMap;
use std::sync::atomic::Ordering;
use std::sync::mpsc;
use std::time::Duration;

use pollmode::pace::Pacer;
use pollmode::{DropReason, Pool, Port, PortStats, Result, Runtime, RxQueue, TxQueue};
use tasks::{RxTask, Task, TaskStatus, TxProgress, TxTask};
use timeline::Timeline;

use super::method::Method;
use super::rx_counter::RxCounter;
use super::setup::Setup;
use super::stamp::Stamp;
use super::trial::{DirectionStats, Offer, Purpose, Stop, Tester, Trial};
use crate::traffic::{Destinations, Endpoints, Frames, IpHost, queue_share, run_workers};

/// The receive drops that mean that the tester was too slow. Others can be of foreign frames, and must not explain
/// a loss.
const OVERLOAD: [DropReason; 5] = [
    DropReason::Missed,
    DropReason::QueueFull,
    DropReason::NoBuffer,
    DropReason::DeviceError,
    DropReason::Stopped,
];

/// One port, with its queues.
pub struct Side {
    pub port: Port,
    /// The endpoints of the frames that this port sends.
    pub endpoints: Endpoints,
    pub destinations: Option<Destinations>,
    pub pool: Pool,
    pub tx: Vec<TxQueue>,
    pub rx: Vec<RxQueue>,
}

impl Side {
    pub fn new(port: &Port, endpoints: Endpoints) -> Result<Self> {
        let queues = 0..port.info().config.tx_queues;
        Ok(Self {
            port: port.clone(),
            endpoints,
            destinations: None,
            pool: port.pool(),
            tx: queues.clone().map(|queue| port.tx_queue(queue)).collect::<Result<_>>()?,
            rx: queues.map(|queue| port.rx_queue(queue)).collect::<Result<_>>()?,
        })
    }
}

pub struct PortTester<'a> {
    /// The sending port, and then the receiving one if that is another.
    pub sides: Vec<Side>,
    pub runtime: Runtime,
    pub setup: Setup<'a>,
    /// The stamp of the last trial's first frame.
    pub stamp: Stamp,
    /// The longest delay of a probe. A trial waits at least twice that for its last frames.
    pub delay: Duration,
}

impl Tester for PortTester<'_> {
    fn run(&mut self, offer: &Offer) -> Result<Trial, Stop> {
        self.stamp.trial = self.stamp.trial.wrapping_add(1);
        let (sides, queues) = (self.sides.len(), self.sides[0].tx.len());
        let Setup { method, cpus, ref timer, interruption, .. } = self.setup;
        let before: Vec<_> = self.sides.iter().map(|side| side.port.stats()).collect();
        let statuses = || (0..sides * queues).map(|_| TaskStatus::default()).collect::<Vec<_>>();
        let (sent, received) = (statuses(), statuses());
        let statuses = [&sent[..], &received];
        let timeline = Timeline::new(offer, method, self.delay, timer.now());

        let tasks = tasks(&mut self.sides, offer, method, &timeline, self.stamp, statuses);
        let mut workers: Vec<_> = cpus.iter().map(|_| Vec::new()).collect();
        for (nth, task) in tasks.into_iter().enumerate() {
            workers[nth % cpus.len()].push(task);
        }
        let may_yield = offer.purpose != Purpose::Latency;
        let work = |tasks: &mut Vec<_>, mut caches, stop: &_| {
            tasks::work(tasks, &mut caches, timer, stop, may_yield);
        };
        let outcomes = run_workers(&self.runtime, cpus, &mut workers, work, |finished| {
            let is_cut_short = || interruption.is_requested() || finished() > 0;
            timeline.wait(timer, statuses, is_cut_short);
        });
        outcomes.into_iter().collect::<Result<()>>()?;
        if interruption.is_requested() {
            return Err(Stop::Interrupted);
        }
        self.runtime.check()?;

        let mut per_direction = gather(workers, sides, queues, &timeline);
        let change = |(side, before): (&Side, _)| side.port.stats().since(before);
        let changes: Vec<_> = self.sides.iter().zip(&before).map(change).collect();
        for (way, stats) in per_direction.iter_mut().enumerate() {
            stats.sent = stats.sent.saturating_sub(changes[way].tx.total_dropped());
            stats.own_drops =
                OVERLOAD.map(|reason| changes[sides - 1 - way].rx.dropped(reason)).iter().sum();
        }
        per_direction.truncate(method.directions.len());
        let latencies = per_direction.iter().find_map(|stats| stats.latencies.as_ref());
        if let Some(latencies) = latencies.filter(|_| offer.purpose == Purpose::Probe) {
            self.delay = self.delay.max(Duration::from_nanos(latencies.since_sent.max()));
        }
        Ok(Trial { offer: *offer, per_direction, counters: counters(&changes) })
    }
}

/// Builds the tasks. The busy ones come first, so that they get a worker each.
fn tasks<'a>(
    sides: &'a mut [Side],
    offer: &Offer,
    method: &Method,
    timeline: &Timeline,
    stamp: Stamp,
    [sent, received]: [&'a [TaskStatus]; 2],
) -> Vec<Task<'a>> {
    let (count, queues, ways) = (sides.len(), sides[0].tx.len(), method.directions.len());
    // Offset each queue by one gap, so that the combined traffic is evenly spaced too.
    let together = Pacer::constant(timeline.start, offer.rate);
    let schedules: Vec<_> = (0..queues as u64)
        .map(|queue| Pacer::constant(together.due_after(queue), offer.rate / queues as f64))
        .collect();
    let (mut busy, mut idle) = (Vec::new(), Vec::new());
    for (side, Side { endpoints, destinations, pool, tx, rx, .. }) in sides.iter_mut().enumerate() {
        let (request_sender, requests) = mpsc::sync_channel(16);
        let (mut requests, peer) = (Some((IpHost(*endpoints), requests)), count - 1 - side);
        for (queue, (tx, rx)) in tx.iter_mut().zip(rx).enumerate() {
            let (stream, frames) =
                (side * queues + queue, if side < ways { offer.frames() } else { 0 });
            sent[stream].is_busy.store(true, Ordering::Relaxed);
            let sending = TxTask {
                tx,
                pool,
                status: &sent[stream],
                frames: Frames::new(
                    endpoints,
                    destinations.as_ref(),
                    &offer.size.cycle(method.least_size),
                    (queue as u64, queues as u64),
                ),
                stamp: Stamp { stream: stream as u8, ..stamp },
                pacer: schedules[queue].clone(),
                planned: queue_share(frames, queue as u64, queues as u64),
                deadline: timeline.deadline,
                learn_at: (queue == 0).then_some(timeline.learn),
                requests: requests.take(),
                rate: offer.rate / queues as f64,
                progress: TxProgress::default(),
            };
            if side < ways { &mut busy } else { &mut idle }.push(Task::Send(Box::new(sending)));
            let expected = Stamp { stream: (peer * queues) as u8, ..stamp };
            let records_latency = offer.purpose != Purpose::Count && peer < ways;
            let rx_counter = RxCounter::new(expected, &schedules, records_latency);
            let receiving = RxTask {
                rx,
                status: &received[stream],
                rx_counter,
                host: IpHost(*endpoints),
                requests: request_sender.clone(),
            };
            if peer < ways { &mut busy } else { &mut idle }
                .push(Task::Receive(Box::new(receiving)));
        }
    }
    busy.extend(idle);
    busy
}

/// Adds up the tasks' counts by direction, indexed by the sending port.
fn gather(
    workers: Vec<Vec<Task<'_>>>,
    sides: usize,
    queues: usize,
    timeline: &Timeline,
) -> Vec<DirectionStats> {
    let mut per_direction = vec![DirectionStats::default(); sides];
    for task in workers.into_iter().flatten() {
        match task {
            Task::Send(sending) => {
                let stats = &mut per_direction[usize::from(sending.stamp.stream) / queues];
                let TxProgress { taken, stalls, finished } = sending.progress;
                (stats.sent, stats.rushed) = (stats.sent + taken, stats.rushed + stalls.frames);
                stats.seconds = stats.seconds.max(timeline.seconds_until(finished));
            }
            Task::Receive(receiving) => {
                per_direction[usize::from(receiving.rx_counter.first_stream) / queues]
                    .add(&receiving.rx_counter.stats);
            }
        }
    }
    per_direction
}

/// The port counters that changed, by names such as `port1_rx_missed`. Port 0 is the sending one.
fn counters(changes: &[PortStats]) -> BTreeMap<String, u64> {
    let mut counters = BTreeMap::new();
    for (port, stats) in changes.iter().enumerate() {
        for (side, counts) in [("rx", stats.rx), ("tx", stats.tx)] {
            let drops = counts.drops().map(|(reason, count)| (reason.name(), count));
            let all = [("packets", counts.packets), ("alloc_failures", counts.alloc_failures)]
                .into_iter()
                .chain(drops);
            counters.extend(all.map(|(name, count)| (format!("port{port}_{side}_{name}"), count)));
        }
        counters
            .extend(stats.extra.iter().map(|(name, count)| (format!("port{port}_{name}"), *count)));
    }
    counters.retain(|_, count| *count > 0);
    counters
}
