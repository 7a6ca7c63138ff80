//! A port's life cycle.

use std::sync::Arc;
use std::time::{Duration, Instant};

use pollmode_rxq::Policy;
use pollmode_txq::EgressRules;

use super::rules::RuleSet;
use super::{History, LiveStatus, PortStats, wiring};
use crate::base::busy_retry::BusyRetry;
use crate::capture::Session;
use crate::driver::{
    BondStatus, Device, DeviceCounters, FilterBy, GuardedDevice, Handover, Health, Ledger, Queues,
    Setup, Status,
};
use crate::plan::{PortPlan, check_memory};
use crate::port::queue::{RxSlot, TxSlot};
use crate::{Caches, Clock, DropReason, Error, Mbuf, Pool, PortConfig, Result, logging};

/// How long stopping waits for packets that were sent to leave.
const LINGER: Duration = Duration::from_millis(500);

/// Where a port is in its life.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Phase {
    /// It passes no traffic, and any setting can be changed.
    Stopped,
    /// It passes traffic, if its link is up.
    Started,
    /// A fault has stopped it. The control thread keeps trying to start it.
    Recovering,
    /// It has let go of its device. Its counts can still be read.
    Closed,
}

#[expect(clippy::struct_excessive_bools, reason = "they are independent")]
pub(crate) struct State {
    pub(crate) plan: PortPlan,
    pub(crate) pool: Pool,
    pub(crate) phase: Phase,
    /// Slots are never removed, so that handles and counts outlive a change in the queue count.
    pub(super) rx: Vec<RxSlot>,
    pub(super) tx: Vec<TxSlot>,
    /// Declared before the device, so that their flows are dropped first.
    pub(super) rules: RuleSet,
    /// Whether a rule has ever rewritten arrivals. Its frames can outlast it in the device's rings.
    pub(super) has_had_rewrites: bool,
    /// Those of each of the device's transmit queues, while it is started.
    pub(super) egress: Vec<Arc<EgressRules>>,
    /// When the counts of the rules that age were last read.
    pub(super) aged_at: Instant,
    pub(super) device: GuardedDevice,
    pub(super) filter_by: FilterBy,
    pub(super) policy: Arc<Policy>,
    /// Whether the receive queues are children of the software parent now.
    pub(super) has_parent: bool,
    /// Whether a receive queue may still hold requeued packets.
    pub(super) has_requeued: bool,
    pub(super) live: LiveStatus,
    /// For the meters of its rules.
    pub(super) clock: Clock,
    pub(super) cleared_at: PortStats,
    /// The buffers that a pool for this port alone would have; its share of the one that it uses.
    pub(super) share: u32,
    /// During a restart, what software had yet to deliver on each receive queue.
    unread: Vec<Vec<Mbuf>>,
    /// During a restart, what the device's queues held, and what arrives meanwhile.
    handover: Handover,
    /// The link state that was last reported; `None` while the user has the port stopped.
    reported_link: Option<bool>,
    reported_removed: bool,
    /// For the control thread's next attempt. Only its first after a fault may wait, since that holds up other ports.
    recovery_retry: BusyRetry,
    pub(super) failure: Option<Error>,
    pub(super) history: History,
    /// Added to what the device has missed, so that the count goes on across devices.
    missed_before: u64,
    pub(super) captures: Vec<Arc<Session>>,
    /// Whether its output files keep their old contents, although it has been started.
    pub(super) is_provisional: bool,
}

impl State {
    pub(crate) fn new(
        plan: &PortPlan,
        device: GuardedDevice,
        pool: Pool,
        clock: &Clock,
    ) -> Result<Self> {
        let mut state = Self {
            share: plan.own_pool()?.buffers,
            plan: plan.clone(),
            pool,
            rx: Vec::new(),
            tx: Vec::new(),
            rules: RuleSet::default(),
            has_had_rewrites: false,
            egress: Vec::new(),
            aged_at: Instant::now(),
            filter_by: FilterBy::Software,
            policy: Arc::default(),
            has_parent: false,
            has_requeued: false,
            live: LiveStatus::default(),
            clock: clock.clone(),
            cleared_at: PortStats::default(),
            device,
            phase: Phase::Stopped,
            unread: Vec::new(),
            handover: Handover::default(),
            reported_link: None,
            reported_removed: false,
            recovery_retry: BusyRetry::Off,
            failure: None,
            history: History::default(),
            missed_before: 0,
            captures: Vec::new(),
            is_provisional: false,
        };
        state.add_slots(&plan.config)?;
        Ok(state)
    }

    pub(super) fn is_started(&self) -> bool {
        self.phase == Phase::Started
    }

    pub(super) fn status(&mut self) -> Status {
        let status = self.device.status();
        let status = Status { mac: self.plan.config.filter.mac.unwrap_or(status.mac), ..status };
        // The supervisor comes here at each pass.
        self.publish_link(&status);
        status
    }

    pub(super) fn check_open(&self) -> Result<()> {
        if self.phase == Phase::Closed { Err(closed().about(&self.plan.name)) } else { Ok(()) }
    }

    pub(super) fn counters(&mut self) -> DeviceCounters {
        let counters = self.device.counters();
        DeviceCounters {
            missed: counters.missed.map(|missed| missed.wrapping_add(self.missed_before)),
            ..counters
        }
    }

    /// Takes the device of a stopped port, and leaves a stand-in with its final status and counters.
    pub(super) fn release_device(&mut self) -> GuardedDevice {
        while self.device.is_disconnecting() && self.device.service().is_ok() {
            std::thread::sleep(Duration::from_millis(1));
        }
        let last_state = Closed {
            status: self.status(),
            counters: self.device.counters(),
            bond: self.device.bond(),
        };
        std::mem::replace(
            &mut self.device,
            GuardedDevice::new(&self.plan.name, Box::new(last_state)),
        )
    }

    pub(super) fn insert_device(&mut self, mut device: GuardedDevice) {
        let missed =
            [self.counters(), device.counters()].map(|counters| counters.missed.unwrap_or(0));
        (self.device, self.missed_before) = (device, missed[0].wrapping_sub(missed[1]));
    }

    pub(super) fn start(&mut self) -> Result<()> {
        self.attempt_start(BusyRetry::On)
    }

    fn attempt_start(&mut self, busy_retry: BusyRetry) -> Result<()> {
        if self.is_started() {
            return Ok(());
        }
        let queues = self.start_device(busy_retry).map_err(|error| error.about(&self.plan.name))?;
        self.end_handover();
        let before = std::mem::replace(&mut self.phase, Phase::Started);
        let placed = self.place_rules();
        let sinks;
        (sinks, self.egress) = wiring::sinks(&self.plan, queues.tx, &self.tx, &self.pool);
        self.publish_egress(|_| ());
        for (slot, sink) in self.tx.iter_mut().zip(sinks) {
            slot.replace(Some(sink));
        }
        let unread = std::mem::take(&mut self.unread);
        self.install(queues.rx, unread);
        if let Err(error) = placed {
            self.stop_device();
            self.phase = before;
            return Err(error);
        }
        let link_up = self.status().link_up;
        self.reported_link.get_or_insert(link_up);
        self.history.starts += 1;
        self.history.recoveries += u64::from(before == Phase::Recovering);
        Ok(())
    }

    fn place_rules(&mut self) -> Result<()> {
        if let Some(table) = self.device.flow_table() {
            self.rules.offload_all(table);
            if self.plan.config.filter.isolated {
                self.rules.admit_all(table).map_err(|error| error.about(&self.plan.name))?;
            }
        }
        if self.rules.has_any_in_software() {
            self.filter_device(&self.plan.config.filter.clone())
        } else {
            Ok(())
        }
    }

    fn start_device(&mut self, busy_retry: BusyRetry) -> Result<Queues> {
        self.plan.negotiate(&mut self.device)?;
        check_memory([&self.plan])?;
        let (config, needs) = (&self.plan.config.for_device(), &self.plan.needs.clone());
        self.filter_by = self.give_filter(config.filter.clone())?;
        let (pool, handover) = (&self.pool, &self.handover);
        let queues =
            self.device.start(Setup { port: config, needs, pool, busy_retry, handover })?;
        if (queues.rx.len(), queues.tx.len()) != (needs.rx_queues.into(), needs.tx_queues.into()) {
            self.device.guard().drop_each([queues]);
            self.device.stop();
            return Err(Error::runtime("the driver made other queues than it declared"));
        }
        Ok(match config.faults {
            Some(faults) => faults.wrap(queues),
            None => queues,
        })
    }

    pub(super) fn stop(&mut self) {
        self.reported_link = None;
        self.stop_device();
        self.end_handover();
        for (slot, unread) in self.rx.iter().zip(self.unread.drain(..)) {
            slot.state.ledger.dropped(DropReason::Stopped, unread.len());
        }
        self.rx.iter_mut().for_each(|slot| slot.set_stopped(false));
        self.tx.iter_mut().for_each(|slot| slot.set_stopped(false));
        self.tx.iter().for_each(TxSlot::clear_target);
    }

    /// Stops the device, and keeps what software had received for the next start.
    pub(super) fn stop_device(&mut self) {
        if self.phase == Phase::Closed
            || std::mem::replace(&mut self.phase, Phase::Stopped) != Phase::Started
        {
            return;
        }
        let mut sinks: Vec<_> = self.tx.iter_mut().filter_map(|slot| slot.replace(None)).collect();
        // A device that is gone sends no more.
        let linger = if self.device.status().removed { Duration::ZERO } else { LINGER };
        let (mut caches, deadline) = (Caches::default(), Instant::now() + linger);
        let guard = self.device.guard();
        let mut reap = || sinks.iter_mut().fold(false, |busy, sink| sink.reap(&mut caches) | busy);
        while guard.run(&mut reap) == Ok(true) && Instant::now() < deadline {
            std::thread::sleep(Duration::from_micros(100));
        }
        guard.drop_each(sinks);
        for rules in self.egress.drain(..) {
            rules.set(None, |hits| self.rules.add_past_hits(hits));
        }
        // Dropping counts what was never read, so first make sure that nobody else is counting.
        let mut sources: Vec<_> = RxSlot::change_all(&mut self.rx, |sources| {
            sources.iter_mut().filter_map(|source| source.take()).collect()
        });
        for source in &mut sources {
            self.unread.push(source.take_unread());
            self.rules.add_past_hits(source.hits());
        }
        self.rules.detach_all();
        guard.drop_each(sources);
        self.device.stop();
    }

    /// As [`stop_device`](Self::stop_device), but the device also keeps what arrives until the next start.
    pub(super) fn stop_for_restart(&mut self) {
        if self.is_started() {
            self.handover.begin();
        }
        self.stop_device();
    }

    /// Counts what arrived during a restart and has found no queue. No queue may be running, since a ledger
    /// has one writer.
    fn end_handover(&mut self) {
        let unused = Ledger::default();
        let rx = self.rx.first().map_or(&unused, |slot| &slot.state.ledger);
        self.handover.end(rx, self.tx.first().map_or(&unused, |slot| &slot.taken));
    }

    pub(super) fn recover(&mut self) {
        self.stop_for_restart();
        (self.phase, self.recovery_retry) = (Phase::Recovering, BusyRetry::On);
    }

    /// Stops the port and lets go of its device. Its counts can still be read.
    pub(crate) fn close(&mut self) -> Result<()> {
        self.stop();
        let result = self.service().and_then(|()| self.check_outputs());
        let closed = self.release_device().close();
        // The failure is returned here, and must not also fail a runtime that goes on without this port.
        (self.phase, self.failure) = (Phase::Closed, None);
        result.and(closed)
    }

    pub(super) fn add_slots(&mut self, config: &PortConfig) -> Result<()> {
        while self.rx.len() < config.rx_queues.into() {
            self.rx.push(RxSlot::new()?);
        }
        self.tx.resize_with(self.tx.len().max(config.tx_queues.into()), TxSlot::new);
        self.extend_captures();
        Ok(())
    }

    /// The link's new state, if it changed since this was last asked.
    pub(crate) fn link_change(&mut self) -> Option<bool> {
        let before = self.reported_link?;
        let up = self.is_started() && self.status().link_up;
        self.reported_link = Some(up);
        self.history.link_changes += u64::from(up != before);
        (up != before).then_some(up)
    }

    /// Whether the device was taken away since this was last asked.
    pub(crate) fn was_just_removed(&mut self) -> bool {
        let removed = self.status().removed;
        !std::mem::replace(&mut self.reported_removed, removed) && removed
    }

    /// Services the device and restarts it if it asks. Once it has failed, every call returns that failure.
    pub(crate) fn service(&mut self) -> Result<()> {
        // A restart also runs the driver's queues, which the device does not guard.
        let guard = self.device.guard();
        if let Err(panic) = guard.run(|| self.service_device()).and_then(|()| guard.check()) {
            self.failure = Some(panic.about(&self.plan.name));
            // The first panic is the one to report.
            let _ = guard.run(|| self.stop_device());
        }
        self.publish_failure(self.failure.is_some() || self.phase == Phase::Closed);
        self.failure.clone().map_or(Ok(()), Err)
    }

    fn service_device(&mut self) {
        match self.device.service() {
            Ok(Health::Restart) if self.is_started() => self.recover(),
            Ok(_) => {}
            Err(error) => drop(self.failure.get_or_insert_with(|| error.about(&self.plan.name))),
        }
        self.settle();
        self.tx.iter_mut().for_each(TxSlot::release_target);
        self.age_rules();
        if self.phase == Phase::Recovering {
            let busy_retry = std::mem::replace(&mut self.recovery_retry, BusyRetry::Off);
            match self.attempt_start(busy_retry) {
                Ok(()) => logging::info!("{}: restarted", self.plan.name),
                Err(error) => logging::debug!("{error}"),
            }
        }
    }
}

fn closed() -> Error {
    Error::config("the port is closed")
        .with_remedy("attach its device again, or keep its runtime for as long as it is used")
}

/// Stands in for a device that was closed.
struct Closed {
    status: Status,
    counters: DeviceCounters,
    bond: Option<BondStatus>,
}

impl Device for Closed {
    fn status(&mut self) -> Status {
        self.status
    }

    fn start(&mut self, _: Setup<'_>) -> Result<Queues> {
        Err(closed())
    }

    fn bond(&mut self) -> Option<BondStatus> {
        self.bond.clone()
    }

    fn counters(&mut self) -> DeviceCounters {
        self.counters.clone()
    }
}
