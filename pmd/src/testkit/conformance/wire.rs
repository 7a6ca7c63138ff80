//! A rig's two ports, polled from the test's own thread.

use super::diagnosis::CountsOnFailure;
use super::frames::Frame;
use super::{Rig, allocations, eventually};
use crate::limits::MAX_BURST;
use crate::{
    Burst, Caches, Hugepages, Mbuf, Plan, Pool, PoolConfig, Port, PortConfig, Runtime, RxQueue,
    TxQueue,
};

/// A started rig. Every call into a queue is checked not to allocate.
pub struct Wire {
    _counts: CountsOnFailure,
    /// The sender's queue 0.
    pub tx: TxQueue,
    /// All the receiver's queues.
    pub rx: Vec<RxQueue>,
    /// This thread's caches.
    pub caches: Caches,
    /// A pool that no port knows of.
    pub foreign: Pool,
    /// The sending port.
    pub sender: Port,
    /// The receiving port.
    pub receiver: Port,
    /// The runtime of both.
    pub runtime: Runtime,
    window: Option<u64>,
}

impl Wire {
    /// Starts `rig`, with `change` made to both ports' settings.
    pub fn new(rig: &Rig, change: impl FnOnce(&mut PortConfig)) -> Self {
        let runtime = Runtime::start(Plan::new(rig.config(change)).unwrap()).unwrap();
        if rig.counts_allocations {
            allocations::assert_counted();
        }
        Self { window: rig.window, ..Self::of(runtime) }
    }

    /// Takes a runtime that was started from a rig's configuration.
    pub fn of(runtime: Runtime) -> Self {
        let ports = runtime.ports();
        let (receiver, sender) = (ports[0].clone(), ports.get(1).unwrap_or(&ports[0]).clone());
        let mut foreign = PoolConfig::new(4096);
        foreign.placement.hugepages = Hugepages::Never;
        let foreign = Pool::new(foreign).unwrap();
        let mut wire = Self {
            _counts: CountsOnFailure([sender.clone(), receiver.clone()]),
            tx: sender.tx_queue(0).unwrap(),
            rx: Vec::new(),
            caches: Caches::new([&foreign]),
            foreign,
            sender,
            receiver,
            runtime,
            window: None,
        };
        wire.adopt_settings();
        wire
    }

    /// Takes the receive queues and pools that the ports now have, and waits for their links.
    pub fn adopt_settings(&mut self) {
        for queue in self.rx.len() as u16..self.receiver.info().config.rx_queues {
            self.rx.push(self.receiver.rx_queue(queue).unwrap());
        }
        for pool in self.runtime.pools() {
            self.caches.of(&pool);
        }
        eventually("the links are up", || {
            self.sender.info().link_up && self.receiver.info().link_up
        });
    }

    /// `frames` in buffers of `pool`.
    pub fn burst_from(&mut self, pool: &Pool, frames: &[Frame]) -> Burst {
        let mut burst = Burst::new(MAX_BURST);
        for frame in frames {
            burst.push(self.caches.of(pool).alloc_copy(frame).unwrap()).unwrap();
        }
        burst
    }

    /// `frames` in buffers of the sender's pool.
    pub fn burst(&mut self, frames: &[Frame]) -> Burst {
        self.burst_from(&self.sender.pool(), frames)
    }

    /// Offers `burst` once, and returns how many were taken.
    pub fn send(&mut self, burst: &mut Burst) -> usize {
        allocations::forbidden(|| self.tx.send(burst, &mut self.caches))
    }

    /// Offers as much of `burst` as the rig's window has room for.
    pub(super) fn send_within_window(&mut self, burst: &mut Burst) -> usize {
        let Some(window) = self.window else { return self.send(burst) };
        let (tx, rx) = (self.sender.stats().tx, self.receiver.stats().rx);
        let room = (window + rx.packets + rx.total_dropped()).saturating_sub(tx.packets);
        let mut packets = burst.drain().collect::<Vec<_>>().into_iter();
        packets.by_ref().take(room as usize).for_each(|packet| burst.push(packet).unwrap());
        let taken = self.send(burst);
        packets.for_each(|packet| burst.push(packet).unwrap());
        taken
    }

    /// Polls one queue once, for up to `limit` packets.
    pub fn poll(&mut self, queue: usize, limit: usize) -> Vec<Mbuf> {
        let mut burst = Burst::new(limit);
        allocations::forbidden(|| {
            self.tx.reap(&mut self.caches);
            self.rx[queue].receive(&mut burst, &mut self.caches)
        });
        std::iter::from_fn(|| burst.pop_front()).collect()
    }

    /// Polls every queue once.
    pub fn poll_all(&mut self, limit: usize) -> Vec<Frame> {
        (0..self.rx.len())
            .flat_map(|queue| self.poll(queue, limit))
            .map(|packet| packet.to_vec())
            .collect()
    }

    /// Sends all of `burst`, receiving up to `limit` at a time, until `expected` frames have come.
    pub fn pass(&mut self, mut burst: Burst, limit: usize, expected: usize) -> Vec<Frame> {
        let mut arrived = Vec::new();
        eventually("the frames arrive", || {
            self.send_within_window(&mut burst);
            arrived.extend(self.poll_all(limit));
            burst.is_empty() && arrived.len() >= expected
        });
        arrived
    }

    /// Sends `frames`, and returns as many as arrive next.
    pub fn carry(&mut self, frames: &[Frame]) -> Vec<Frame> {
        let carry = |frames: &[Frame]| {
            let burst = self.burst(frames);
            self.pass(burst, MAX_BURST, frames.len())
        };
        frames.chunks(32).flat_map(carry).collect()
    }

    /// Receives until each of the `taken` packets that the sender took is either delivered or counted as lost.
    pub fn settle(&mut self, taken: usize) -> Vec<Frame> {
        let mut arrived = Vec::new();
        eventually("the ledger balances", || {
            arrived.extend(self.poll_all(MAX_BURST));
            let (tx, rx) = (self.sender.stats().tx, self.receiver.stats().rx);
            tx.packets + tx.total_dropped() == taken as u64
                && tx.packets == rx.packets + rx.total_dropped()
        });
        arrived
    }
}
