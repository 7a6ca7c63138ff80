//! A port's life cycle.

use std::time::{Duration, Instant};

use pollmode_rxq::Source;

use super::{PortStats, wiring};
use crate::driver::{Device, DeviceCounters, FilterBy, Health, Queues, Setup, Status};
use crate::plan::{PortPlan, Sizing};
use crate::queue::{RxSlot, TxSlot};
use crate::{Caches, DropReason, Error, MacFilter, Mbuf, Pool, PortConfig, Result};

/// How long stopping waits for packets that were sent to leave.
const LINGER: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Stopped,
    Started,
    /// Stopped by a fault. The control thread keeps trying to start it.
    Recovering,
}

pub(crate) struct State {
    pub(super) plan: PortPlan,
    pub(super) pool: Pool,
    /// Slots are never removed, so that handles and counts outlive a change in the queue count.
    pub(super) rx: Vec<RxSlot>,
    pub(super) tx: Vec<TxSlot>,
    pub(super) filter_by: FilterBy,
    pub(super) cleared_at: PortStats,
    device: Box<dyn Device>,
    phase: Phase,
    /// While it recovers, what each child of the software parent had yet to deliver.
    unread: Vec<Vec<Mbuf>>,
    /// The link state that was last reported; `None` while the user has the port stopped.
    reported_link: Option<bool>,
    reported_removed: bool,
    failure: Option<Error>,
    sizing: Sizing,
    /// The buffers that a pool for this port alone would have; its share of the one that it uses.
    share: u32,
}

impl State {
    pub(crate) fn new(
        plan: &PortPlan,
        device: Box<dyn Device>,
        pool: Pool,
        sizing: Sizing,
    ) -> Result<Self> {
        let mut state = Self {
            share: sizing.pool(&[plan], std::slice::from_ref(plan))?.count,
            plan: plan.clone(),
            pool,
            rx: Vec::new(),
            tx: Vec::new(),
            filter_by: FilterBy::Software,
            cleared_at: PortStats::default(),
            device,
            phase: Phase::Stopped,
            unread: Vec::new(),
            reported_link: None,
            reported_removed: false,
            failure: None,
            sizing,
        };
        state.add_slots(&plan.config)?;
        Ok(state)
    }

    pub(super) fn is_started(&self) -> bool {
        self.phase == Phase::Started
    }

    pub(super) fn status(&mut self) -> Status {
        self.device.status()
    }

    pub(super) fn counters(&mut self) -> DeviceCounters {
        self.device.counters()
    }

    pub(super) fn start(&mut self) -> Result<()> {
        if self.is_started() {
            return Ok(());
        }
        let queues = self.start_device().map_err(|error| error.about(&self.plan.name))?;
        let status = self.device.status();
        let policy = wiring::policy(&self.plan, status.mac, self.filter_by);
        for (slot, sink) in
            self.tx.iter().zip(wiring::sinks(&self.plan, queues.tx, &self.tx, &self.pool))
        {
            slot.replace(Some(sink));
        }
        let mut sources = wiring::sources(&self.plan, queues.rx, &self.rx);
        sources
            .iter_mut()
            .zip(self.unread.drain(..))
            .for_each(|(source, unread)| source.put_back(unread));
        for (slot, mut source) in self.rx.iter().zip(sources) {
            source.set_policy(&policy);
            slot.change(|empty| *empty = Some(source));
        }
        self.phase = Phase::Started;
        self.reported_link.get_or_insert(status.link_up);
        Ok(())
    }

    fn start_device(&mut self) -> Result<Queues> {
        let PortPlan { config, needs, .. } = &self.plan;
        self.filter_by = self.device.set_filter(&config.filter)?;
        let queues = self.device.start(Setup { port: config, needs, pool: &self.pool })?;
        if (queues.rx.len(), queues.tx.len()) != (needs.rx_queues.into(), needs.tx_queues.into()) {
            drop(queues);
            self.device.stop();
            return Err(Error::runtime("the driver made other queues than it declared"));
        }
        Ok(queues)
    }

    pub(super) fn stop(&mut self) {
        self.reported_link = None;
        self.halt();
        for (slot, unread) in self.rx.iter().zip(self.unread.drain(..)) {
            slot.state.ledger.dropped(DropReason::Stopped, unread.len());
        }
    }

    fn halt(&mut self) {
        if std::mem::replace(&mut self.phase, Phase::Stopped) != Phase::Started {
            return;
        }
        let mut sinks: Vec<_> = self.tx.iter().filter_map(|slot| slot.replace(None)).collect();
        let (mut caches, deadline) = (Caches::default(), Instant::now() + LINGER);
        while sinks.iter_mut().fold(false, |busy, sink| sink.reap(&mut caches) | busy)
            && Instant::now() < deadline
        {
            std::thread::sleep(Duration::from_micros(100));
        }
        drop(sinks);
        // Dropping counts what was never read, so first make sure that nobody else is counting.
        let mut sources: Vec<_> =
            self.rx.iter().filter_map(|slot| slot.change(Option::take)).collect();
        self.unread = sources.iter_mut().map(Source::take_unread).collect();
        drop(sources);
        self.device.stop();
    }

    /// Stops the port and lets go of its device. Its counts can still be read.
    pub(crate) fn close(&mut self) -> Result<()> {
        self.stop();
        let verdict = self.service();
        self.device = Box::new(Closed { status: self.status(), counters: self.counters() });
        verdict
    }

    pub(super) fn configure(&mut self, config: PortConfig) -> Result<()> {
        if self.phase != Phase::Stopped {
            return Err(Error::config(format!("{} is started", self.plan.name))
                .with_remedy("stop it first"));
        }
        let plan = self.plan.with_config(config)?;
        let mut alone = self.sizing.pool(&[&plan], std::slice::from_ref(&plan))?;
        self.add_slots(&plan.config)?;
        // A pool never grows, so a port that outgrows its share gets a pool of its own.
        if alone.count > self.share || plan.needs.buffers != self.plan.needs.buffers {
            alone.placement.node = self.pool.config().placement.node;
            self.pool = Pool::new(alone).map_err(Error::runtime)?;
            self.share = self.pool.config().count;
        }
        self.plan = plan;
        Ok(())
    }

    fn add_slots(&mut self, config: &PortConfig) -> Result<()> {
        while self.rx.len() < config.rx_queues.into() {
            self.rx.push(RxSlot::new()?);
        }
        self.tx.resize_with(self.tx.len().max(config.tx_queues.into()), TxSlot::new);
        Ok(())
    }

    pub(super) fn set_filter(&mut self, filter: MacFilter) -> Result<()> {
        let plan = self.plan.with_config(PortConfig { filter, ..self.plan.config.clone() })?;
        self.filter_by =
            self.device.set_filter(&plan.config.filter).map_err(|error| error.about(&plan.name))?;
        self.plan = plan;
        let policy = wiring::policy(&self.plan, self.device.status().mac, self.filter_by);
        for slot in &self.rx {
            slot.change(|source| source.as_mut().map(|source| source.set_policy(&policy)));
        }
        Ok(())
    }

    /// The link's new state, if it changed since this was last asked.
    pub(crate) fn link_change(&mut self) -> Option<bool> {
        let before = self.reported_link?;
        let up = self.is_started() && self.status().link_up;
        self.reported_link = Some(up);
        (up != before).then_some(up)
    }

    /// Whether the device was taken away since this was last asked.
    pub(crate) fn was_just_removed(&mut self) -> bool {
        let removed = self.status().removed;
        !std::mem::replace(&mut self.reported_removed, removed) && removed
    }

    /// Looks after the device. Returns its first failure, from then on.
    pub(crate) fn service(&mut self) -> Result<()> {
        match self.device.service() {
            Ok(Health::Restart) if self.is_started() => {
                self.halt();
                self.phase = Phase::Recovering;
            }
            Ok(_) => {}
            Err(error) => drop(self.failure.get_or_insert_with(|| error.about(&self.plan.name))),
        }
        if self.phase == Phase::Recovering {
            match self.start() {
                Ok(()) => log::info!("{}: restarted", self.plan.name),
                Err(error) => log::debug!("{error}"),
            }
        }
        self.failure.clone().map_or(Ok(()), Err)
    }
}

/// What is left of a device that was closed.
struct Closed {
    status: Status,
    counters: DeviceCounters,
}

impl Device for Closed {
    fn status(&mut self) -> Status {
        self.status
    }

    fn start(&mut self, _: Setup<'_>) -> Result<Queues> {
        Err(Error::config("the port is closed")
            .with_remedy("keep its runtime for as long as the port is used"))
    }

    fn counters(&mut self) -> DeviceCounters {
        self.counters.clone()
    }
}
