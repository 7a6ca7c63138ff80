//! The tasks of a trial: one sends on each transmit queue, and one receives on each receive queue.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::mpsc::{Receiver, SyncSender};

use pollmode::header::NeighbourMessage;
use pollmode::pace::{Pacer, Timer};
use pollmode::{Burst, Caches, Pool, RxQueue, TxQueue};

use crate::bench::rx_counter::RxCounter;
use crate::bench::stall::StallDetector;
use crate::bench::stamp::Stamp;
use crate::traffic::{BURST, Frames, IpHost};

/// What a task reports to the main thread, on a cache line of its own.
#[derive(Default)]
#[repr(align(128))]
pub struct TaskStatus {
    pub frames: AtomicU64,
    pub is_busy: AtomicBool,
}

pub enum Task<'a> {
    Send(Box<TxTask<'a>>),
    Receive(Box<RxTask<'a>>),
}

pub struct TxTask<'a> {
    pub tx: &'a mut TxQueue,
    pub pool: &'a Pool,
    pub status: &'a TaskStatus,
    pub frames: Frames,
    /// The next frame's stamp, except for its send time.
    pub stamp: Stamp,
    pub pacer: Pacer,
    pub planned: u64,
    /// When to stop sending, even if planned frames are left.
    pub deadline: u64,
    /// On a port's first queue: when to send a learning frame, and the neighbour requests to answer.
    pub learn_at: Option<u64>,
    pub requests: Option<(IpHost, Receiver<NeighbourMessage>)>,
    /// This queue's rate, in frames a second.
    pub rate: f64,
    pub progress: TxProgress,
}

#[derive(Clone, Copy, Default)]
pub struct TxProgress {
    pub taken: u64,
    pub stalls: StallDetector,
    /// When the last frame had been handed over.
    pub finished: u64,
}

pub struct RxTask<'a> {
    pub rx: &'a mut RxQueue,
    pub status: &'a TaskStatus,
    pub rx_counter: RxCounter,
    pub host: IpHost,
    pub requests: SyncSender<NeighbourMessage>,
}

impl TxTask<'_> {
    /// Returns whether frames are due soon.
    #[inline]
    fn poll(&mut self, burst: &mut Burst, caches: &mut Caches, timer: &Timer) -> bool {
        let now = timer.now();
        if let Some((host, requests)) = &self.requests
            && let Ok(request) = requests.try_recv()
        {
            host.answer(&request, self.tx, self.pool, caches);
        }
        if self.learn_at.take_if(|time| *time <= now).is_some() {
            self.send(burst, caches, 1, Stamp { stream: Stamp::LEARNING, ..self.stamp });
        }
        let left = if now < self.deadline { self.planned - self.progress.taken } else { 0 };
        let due = self.pacer.backlog(now).min(left);
        if due == 0 {
            let is_in_flight = self.tx.reap(caches) && now < self.deadline;
            self.status
                .is_busy
                .store(left > 0 || is_in_flight || self.learn_at.is_some(), Ordering::Release);
            return left > 0 && self.pacer.due() < now + 1_000_000;
        }
        let taken = self.send(
            burst,
            caches,
            due.min(BURST as u64) as usize,
            Stamp { sent: now, ..self.stamp },
        );
        self.pacer.advance(taken);
        self.stamp.sequence = self.stamp.sequence.wrapping_add(taken as u32);
        self.progress.taken += taken;
        self.progress.stalls.observe(due, taken, self.rate);
        self.progress.finished = timer.now();
        self.status.frames.store(self.progress.taken, Ordering::Relaxed);
        true
    }

    /// Frames that do not fit are made again later, so that a send time never includes our own waiting.
    #[inline]
    fn send(
        &mut self,
        burst: &mut Burst,
        caches: &mut Caches,
        count: usize,
        mut stamp: Stamp,
    ) -> u64 {
        self.frames.fill(burst, caches.of(self.pool), count, || {
            let bytes = stamp.to_bytes();
            stamp.sequence = stamp.sequence.wrapping_add(1);
            bytes
        });
        let taken = self.tx.send(burst, caches);
        caches.free(burst);
        taken as u64
    }
}

impl RxTask<'_> {
    /// Returns whether anything arrived. It takes several bursts' worth, to keep up with a sender on the same
    /// thread.
    #[inline]
    fn poll(&mut self, burst: &mut Burst, caches: &mut Caches, timer: &Timer) -> bool {
        burst.set_limit(4 * BURST);
        if self.rx.receive(burst, caches) == 0 {
            return false;
        }
        let now = timer.now();
        for packet in burst.iter() {
            if !self.rx_counter.record(Stamp::of(packet), now)
                && let Some(request) = NeighbourMessage::parse(packet.data())
                    .filter(|message| self.host.is_target_of(message))
            {
                // A neighbour that gets no answer asks again.
                let _ = self.requests.try_send(request);
            }
        }
        caches.free(burst);
        self.status.frames.store(self.rx_counter.stats.received, Ordering::Relaxed);
        true
    }
}

pub fn work(
    tasks: &mut [Task<'_>],
    caches: &mut Caches,
    timer: &Timer,
    stop: &AtomicBool,
    may_yield: bool,
) {
    let mut burst = Burst::new(BURST);
    while !stop.load(Ordering::Relaxed) {
        let poll = |task: &mut Task<'_>| match task {
            Task::Send(sending) => sending.poll(&mut burst, caches, timer),
            Task::Receive(receiving) => receiving.poll(&mut burst, caches, timer),
        };
        // The device may be a program that wants this CPU.
        if !tasks.iter_mut().map(poll).fold(false, |any, is_busy| any | is_busy) && may_yield {
            std::thread::yield_now();
        }
    }
}
