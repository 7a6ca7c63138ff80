//! A sender and a receiver, the traffic between them, and its ledger.

use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use fastrand::Rng;
use pollmode::{
    Burst, Caches, Config, DeviceSpec, DropReason, Hugepages, Mbuf, Plan, Pool, PoolConfig, Port,
    PortConfig, PortId, Runtime, RxQueue, TxQueue,
};
use pollmode_testbed::{TIMEOUT, allocations};

use crate::checker::{Checker, frame};
use crate::relay::Relay;
use crate::scenario::{Pause, Scenario};

/// One frame of each flow, so that every queue gets some.
const MARKERS: usize = 251;
const LARGEST_BURST: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum End {
    Receiver,
    Sender,
}

/// What the ports have counted, those that have been closed too.
#[derive(Clone, Copy, Debug, Default)]
pub struct Ledger {
    offered: u64,
    sent: u64,
    not_sent: u64,
    delivered: u64,
    not_delivered: u64,
    /// Of those not sent, the ones that may have arrived all the same.
    unconfirmed: u64,
    /// An upper bound on the sent frames that a peer left unread when it disconnected.
    left_in_rings: u64,
    /// The frames actually left in rings, and the unconfirmed ones that arrived, as of the last episode.
    discrepancy: [u64; 2],
    /// Frames received from a sender whose counters cannot be read: a mock peer, or a killed process.
    external: u64,
}

pub struct Link {
    tx: Vec<TxQueue>,
    rx: Vec<RxQueue>,
    caches: Caches,
    pub runtime: Runtime,
    pub scenario: Scenario,
    pub rng: Rng,
    pub checker: Checker,
    /// A pool that belongs to no port, and then each port's pool that may still have buffers in use.
    pools: Vec<Pool>,
    /// The counts of closed ports only.
    closed: Ledger,
    /// The counts at the end of the last episode.
    settled: Ledger,
}

impl Ledger {
    pub fn add(&mut self, port: &Port) {
        let stats = port.stats();
        self.sent += stats.tx.packets;
        self.not_sent += stats.tx.total_dropped();
        self.delivered += stats.rx.packets;
        self.not_delivered += stats.rx.total_dropped();
        self.unconfirmed += stats.tx.dropped(DropReason::Unconfirmed);
        self.left_in_rings += left_in_rings(stats.extra.iter().map(|(name, count)| (name, count)));
    }

    fn received(&self) -> u64 {
        self.delivered + self.not_delivered
    }

    /// If the counts since `earlier` add up, how many frames were left in rings and how many arrived unconfirmed.
    fn balance_since(&self, earlier: &Self) -> Option<[u64; 2]> {
        let since = |count: fn(&Self) -> u64| count(self) - count(earlier);
        let (sent, received) =
            (since(|ledger| ledger.sent + ledger.external), since(Self::received));
        let discrepancy @ [lacking, excess] =
            [sent.saturating_sub(received), received.saturating_sub(sent)];
        (self.offered == self.sent + self.not_sent
            && lacking <= since(|ledger| ledger.left_in_rings)
            && excess <= since(|ledger| ledger.unconfirmed))
        .then_some(discrepancy)
    }
}

pub fn left_in_rings<'a>(extra: impl Iterator<Item = (&'a String, &'a u64)>) -> u64 {
    extra.filter(|(name, _)| *name == "tx_left_in_rings").map(|(_, count)| count).sum()
}

impl fmt::Display for Ledger {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { offered, external, delivered, discrepancy: [left, twice], .. } = self;
        write!(
            f,
            "{offered} offered + {external} from other senders = {delivered} delivered + {} dropped \
             + {left} left in rings - {twice} unconfirmed that arrived",
            self.not_sent + self.not_delivered
        )
    }
}

impl Link {
    pub fn new(scenario: Scenario, seed: u64) -> Self {
        let mut config = Config::default();
        for device in &scenario.devices {
            config.add_port(device.parse().unwrap(), PortConfig::default());
        }
        (config.burst, config.memory.hugepages) = (LARGEST_BURST, Hugepages::Never);
        let mut foreign = PoolConfig::new(8192);
        foreign.placement.hugepages = Hugepages::Never;
        let mut link = Self {
            tx: Vec::new(),
            rx: Vec::new(),
            caches: Caches::default(),
            runtime: Runtime::start(Plan::new(config).unwrap()).unwrap(),
            rng: Rng::with_seed(seed),
            checker: Checker::new(scenario.longest),
            scenario,
            pools: vec![Pool::new(foreign).unwrap()],
            closed: Ledger::default(),
            settled: Ledger::default(),
        };
        link.take_queues();
        link.await_links();
        link
    }

    fn id(&self, end: End) -> PortId {
        if end == End::Sender { self.runtime.ports().len() - 1 } else { 0 }
    }

    pub fn port(&self, end: End) -> Port {
        self.runtime.ports()[self.id(end)].clone()
    }

    /// Takes the queues and the pools that the ports now have.
    pub fn take_queues(&mut self) {
        let [receiver, sender] = [End::Receiver, End::Sender].map(|end| self.port(end));
        // Handles outlive a restart, and are inert while the port has fewer queues.
        let more = self.rx.len() as u16..receiver.info().config.rx_queues;
        self.rx.extend(more.map(|queue| receiver.rx_queue(queue).unwrap()));
        let more = self.tx.len() as u16..sender.info().config.tx_queues;
        self.tx.extend(more.map(|queue| sender.tx_queue(queue).unwrap()));
        for pool in self.runtime.pools() {
            if !self.pools.contains(&pool) {
                self.pools.push(pool);
            }
        }
        self.caches = Caches::new(&self.pools);
    }

    /// Closes one end, and returns what opens it again.
    pub fn close(&mut self, end: End) -> (DeviceSpec, PortConfig) {
        let (port, description) =
            (self.port(end), self.runtime.config().ports.swap_remove(self.id(end)));
        port.close().unwrap();
        self.closed.add(&port);
        port.clear_stats();
        if port.id() == self.id(End::Receiver) {
            self.rx.clear();
        }
        if port.id() == self.id(End::Sender) {
            self.tx.clear();
        }
        description
    }

    pub fn open(&mut self, (device, settings): (DeviceSpec, PortConfig)) {
        let id = self.runtime.attach(device, settings).unwrap();
        self.runtime.ports()[id].start().unwrap();
        self.take_queues();
    }

    /// Offers up to `count` new frames once, and returns how many were taken. The rest are dropped.
    pub fn offer(&mut self, count: usize) -> usize {
        if self.tx.is_empty() {
            return 0;
        }
        let count = self.scenario.window.map_or(count, |window| {
            let ledger = self.ledger();
            count.min((window + ledger.not_sent + ledger.received()).saturating_sub(ledger.offered)
                as usize)
        });
        let sender = self.port(End::Sender);
        let pool = if self.rng.bool() { sender.pool() } else { self.pools[0].clone() };
        let (mut burst, queue) = (
            Burst::new(LARGEST_BURST),
            self.rng.usize(..usize::from(sender.info().config.tx_queues)),
        );
        for _ in 0..count {
            if let Some(packet) = self.caches.of(&pool).alloc_copy(&self.checker.issue()) {
                burst.push(packet).unwrap();
            }
        }
        self.closed.offered += burst.len() as u64;
        allocations::forbidden(|| {
            let taken = self.tx[queue].send(&mut burst, &mut self.caches);
            self.tx[queue].discard(&mut burst, &mut self.caches, DropReason::QueueFull);
            taken
        })
    }

    /// Runs `work` while another thread sends on the first queue.
    pub fn while_sending(&mut self, work: impl FnOnce(&mut Self)) {
        const MOST_FRAMES: u32 = 20_000;
        let (mut queue, pool, is_over) =
            (self.tx.remove(0), self.pools[0].clone(), AtomicBool::new(false));
        let (first, longest) = (self.checker.reserve(MOST_FRAMES), self.scenario.longest);
        let (has_begun, begun) = std::sync::mpsc::channel();
        let send = || {
            let (mut caches, mut burst, mut offered) = (Caches::default(), Burst::new(1), 0);
            has_begun.send(()).unwrap();
            for serial in
                (first..first + MOST_FRAMES).take_while(|_| !is_over.load(Ordering::Relaxed))
            {
                if let Some(packet) = caches.of(&pool).alloc_copy(&frame(serial, longest)) {
                    burst.push(packet).unwrap();
                    queue.send(&mut burst, &mut caches);
                    queue.discard(&mut burst, &mut caches, DropReason::QueueFull);
                    offered += 1;
                }
                std::thread::sleep(Duration::from_micros(50));
            }
            offered
        };
        self.closed.offered += std::thread::scope(|scope| {
            let sender = scope.spawn(send);
            begun.recv().unwrap();
            work(self);
            is_over.store(true, Ordering::Relaxed);
            sender.join().unwrap()
        });
        self.tx.insert(0, queue);
        self.take_queues();
    }

    /// Polls every queue once, and returns how many frames came.
    pub fn poll(&mut self, limit: usize) -> usize {
        let (mut burst, mut count) = (Burst::new(limit), 0);
        self.scenario.disk.iter_mut().for_each(|disk| _ = disk.copy_to_pipe());
        for queue in &mut self.tx {
            allocations::forbidden(|| queue.reap(&mut self.caches));
        }
        for queue in &mut self.rx {
            count += allocations::forbidden(|| queue.receive(&mut burst, &mut self.caches));
            burst.iter().for_each(|packet| self.checker.check(&packet.to_vec()));
            self.caches.free(&mut burst);
        }
        count
    }

    /// Sends and polls at random, and returns with frames still in flight.
    pub fn send_traffic(&mut self) {
        for _ in 0..self.rng.usize(1..self.scenario.bursts) {
            let [polled, offered] = [(); 2].map(|()| self.rng.usize(1..=LARGEST_BURST));
            self.poll(polled);
            self.offer(offered);
        }
    }

    /// Polls until `condition` holds, for at most `timeout`. Returns whether it held.
    fn poll_for(
        &mut self,
        timeout: Duration,
        mut condition: impl FnMut(&mut Self) -> bool,
    ) -> bool {
        let start = Instant::now();
        while start.elapsed() < timeout {
            if self.poll(LARGEST_BURST) == 0 {
                if condition(self) {
                    return true;
                }
                std::thread::sleep(Duration::from_millis(1));
            }
        }
        false
    }

    #[track_caller]
    pub fn poll_until(&mut self, what: &str, condition: impl FnMut(&mut Self) -> bool) {
        let holds = self.poll_for(TIMEOUT, condition);
        let ports: Vec<_> =
            self.runtime.ports().iter().map(|port| (port.info(), port.stats())).collect();
        assert!(
            holds,
            "gave up waiting until {what}:\nfrom {:?}\n  to {:?}\n{ports:?}",
            self.settled,
            self.ledger()
        );
    }

    pub fn pause(&mut self) {
        match self.scenario.before_a_stop {
            Pause::No => {}
            Pause::UntilSent => self.poll_until("all has left", |link| {
                !link.tx.iter_mut().any(|queue| queue.reap(&mut link.caches))
            }),
            Pause::UntilReceived => self.settle(),
        }
    }

    pub fn await_links(&mut self) {
        self.poll_until("the links are up", |link| {
            link.runtime.ports().iter().all(|port| port.info().link_up)
                && link.scenario.relay.iter().all(Relay::is_up)
        });
    }

    /// Whether the port that faces `end` has its link.
    pub fn has_peer_at(&self, end: End) -> bool {
        let other = if end == End::Sender { End::Receiver } else { End::Sender };
        self.scenario.relay.as_ref().map_or_else(|| self.port(other).info().link_up, Relay::is_up)
    }

    /// Adds `count` frames from an external sender to the ledger.
    pub fn expect_external(&mut self, count: u64) {
        self.closed.external += count;
    }

    /// Takes every buffer that the pool of one end has left.
    pub fn exhaust_pool(&mut self, end: End) -> Vec<Mbuf> {
        let pool = self.port(end).pool();
        std::iter::from_fn(|| self.caches.of(&pool).alloc(0)).collect()
    }

    fn ledger(&self) -> Ledger {
        let mut ledger = self.closed;
        self.runtime.ports().iter().for_each(|port| ledger.add(port));
        if let Some(relay) = &self.scenario.relay {
            let (dropped, left) = relay.losses();
            ledger.not_delivered += dropped;
            ledger.left_in_rings += left;
        }
        ledger
    }

    /// Runs `work`, during which frames come from a sender whose counters cannot be read.
    pub fn with_external_sender(&mut self, work: impl FnOnce(&mut Self)) {
        self.settle();
        work(self);
        self.await_links();
        self.send_markers();
        let (now, then) = (self.ledger(), self.settled);
        self.closed.external += (now.received() - then.received()) - (now.sent - then.sent);
    }

    /// Sends a frame of every flow until all of one such set arrive. Nothing older is then on its way.
    fn send_markers(&mut self) {
        let start = Instant::now();
        loop {
            let first = self.checker.next_serial();
            for _ in 0..MARKERS.div_ceil(32) {
                self.offer(32);
                if !self.poll_for(start.elapsed() + Duration::from_millis(50), |link| {
                    link.checker.have_all_arrived_from(first)
                }) {
                    break;
                }
            }
            if self.checker.have_all_arrived_from(first) {
                return;
            }
            assert!(start.elapsed() < TIMEOUT, "traffic does not resume: {:?}", self.ledger());
        }
    }

    /// Ends an episode: traffic must flow again, and the ledger must account for every frame.
    pub fn settle(&mut self) {
        self.await_links();
        self.send_markers();
        let mut balance = None;
        self.poll_until("the ledger balances", |link| {
            let ledger = link.ledger();
            balance = ledger.balance_since(&link.settled).map(|discrepancy| (ledger, discrepancy));
            balance.is_some()
        });
        let (ledger, discrepancy) = balance.unwrap();
        assert_eq!(ledger.delivered, self.checker.arrivals);
        self.closed.discrepancy = [0, 1].map(|nth| ledger.discrepancy[nth] + discrepancy[nth]);
        self.settled = Ledger { discrepancy: self.closed.discrepancy, ..ledger };
        self.checker.end_episode();
        while self.runtime.next_event().is_some() {}

        // Forget a pool that no port uses, once all its buffers are back.
        let (in_use, foreign) = (self.runtime.pools(), self.pools[0].clone());
        self.caches = Caches::default();
        self.pools
            .retain(|pool| *pool == foreign || in_use.contains(pool) || !has_all_buffers(pool));
        self.caches = Caches::new(&self.pools);
    }

    pub fn pool_bytes(&self) -> usize {
        self.pools
            .iter()
            .map(|pool| pool.region().size())
            .chain(self.scenario.relay.iter().map(Relay::pool_bytes))
            .sum()
    }

    /// Closes everything, and checks that every buffer is back in its pool.
    pub fn finish(self) -> Ledger {
        let Self { tx, rx, caches, runtime, pools, settled, scenario, .. } = self;
        match runtime.close() {
            // A capture that has lost packets must say so.
            Err(error) if scenario.disk.is_some() => {
                assert!(error.to_string().contains("No space left"), "{error}");
            }
            closed => closed.unwrap(),
        }
        drop((tx, rx, caches));
        assert!(pools.iter().all(has_all_buffers), "{pools:?}");
        settled
    }
}

fn has_all_buffers(pool: &Pool) -> bool {
    pool.available() == pool.config().buffers as usize
}
