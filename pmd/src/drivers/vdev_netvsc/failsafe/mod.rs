//! One device made of two: a fast primary that comes and goes, and a fallback that stays.
//!
//! It receives from both, and sends on the primary while that has a link. The port restarts to add or remove the
//! primary's queues, and the fallback listens throughout. Nothing here knows what kind of device either is.

mod merge;
mod primary;
mod spread;

pub(super) use primary::Hotplug;
use primary::Primary;
use spread::Spreader;

use crate::driver::{
    Device, DeviceCounters, FilterBy, FlowHandle, FlowTable, Health, Needs, Queues, Setup, Status,
};
use crate::flow::Rule;
use crate::{Error, MacFilter, PortConfig, Result, Rss, logging};

/// The needs of a device whose members have these.
pub(super) fn needs(port: &PortConfig, primary: &Needs, fallback: &Needs) -> Needs {
    // A card's symmetric hash is not software's, so the members would disagree.
    let is_symmetric = matches!(&port.rss, Rss::Toeplitz(rss) if rss.symmetric);
    Needs {
        follows_rss: primary.follows_rss && !is_symmetric,
        rx_packets: primary.rx_packets + fallback.rx_packets + spread::packets(port),
        tx_packets: primary.tx_packets.max(fallback.tx_packets),
        longest_frame: primary.longest_frame.max(fallback.longest_frame),
        rx_wake_fds: usize::from(port.rx_queues) + 1,
        ..Needs::queues(port.rx_queues, port.tx_queues)
    }
}

/// The queues that the fallback is started with.
pub(super) fn fallback_needs(port: &PortConfig, sends: bool) -> Needs {
    Needs::queues(port.rx_queues.min(1), if sends { port.tx_queues } else { 0 })
}

pub(super) struct Failsafe<H> {
    fallback: Box<dyn Device>,
    fallback_datapath: &'static str,
    primary: Primary<H>,
    filter: MacFilter,
    is_started: bool,
    spreader: Option<Spreader>,
    /// What earlier spreaders had no room for.
    missed_before: u64,
    /// Whether the next start goes on if the primary fails. One that the user asks for reports the error instead.
    may_fall_back: bool,
}

impl<H: Hotplug> Failsafe<H> {
    pub(super) fn open(
        fallback: Box<dyn Device>,
        fallback_datapath: &'static str,
        hotplug: H,
    ) -> Result<Self> {
        Ok(Self {
            fallback,
            fallback_datapath,
            primary: Primary::open(hotplug)?,
            filter: MacFilter::default(),
            is_started: false,
            spreader: None,
            missed_before: 0,
            may_fall_back: false,
        })
    }

    fn start_fallback(&mut self, setup: Setup<'_>) -> Result<Queues> {
        let needs = fallback_needs(setup.port, self.primary.started().is_none());
        let mut queues = self.fallback.start(Setup { needs: &needs, ..setup })?;
        if setup.port.rx_queues > 1 {
            let spreader =
                Spreader::new(&mut queues.rx, setup.port).inspect_err(|_| self.fallback.stop())?;
            self.spreader = Some(spreader);
            self.follow_rss(setup.port);
        }
        Ok(queues)
    }

    /// Has the fallback's packets go to the queues that the primary would choose.
    fn follow_rss(&mut self, port: &PortConfig) {
        let active = self.primary.started().and_then(|primary| primary.status().active_rx_queues);
        if let Some(spreader) = &self.spreader {
            spreader.set_rss(port, active.unwrap_or(port.rx_queues));
        }
    }

    fn filter_fallback(&mut self, filter: &MacFilter) -> Result<()> {
        // The port leaves it to the flow table to admit what the rules of an isolated device match.
        let admits_all = filter.isolated && self.primary.started().is_some();
        let everything = MacFilter::promiscuous();
        self.fallback.set_filter(if admits_all { &everything } else { filter }).map(drop)
    }
}

/// `port`, for a primary that must leave to software what the fallback cannot do.
fn without_offloads(port: &PortConfig) -> PortConfig {
    PortConfig { strip_vlan: false, ..port.clone() }
}

impl<H: Hotplug> Device for Failsafe<H> {
    fn status(&mut self) -> Status {
        let fallback = self.fallback.status();
        if let Some(primary) = self.primary.started() {
            // It is `removed` only until the port has stopped it, which then does not wait for what was sent.
            return Status { mac: fallback.mac, mtu: fallback.mtu, ..primary.status() };
        }
        Status { datapath: self.primary.datapath().or(Some(self.fallback_datapath)), ..fallback }
    }

    fn start(&mut self, setup: Setup<'_>) -> Result<Queues> {
        let may_fall_back = std::mem::replace(&mut self.may_fall_back, true);
        let port = without_offloads(setup.port);
        let primary =
            self.primary.start(Setup { port: &port, ..setup }, &self.filter, may_fall_back)?;
        let queues = match (self.start_fallback(setup), primary) {
            (Ok(fallback), Some(primary)) => {
                Queues { rx: merge::pairwise(primary.rx, fallback.rx), tx: primary.tx }
            }
            (Ok(fallback), None) => fallback,
            (Err(error), primary) => {
                drop(primary);
                self.primary.stop();
                return Err(error);
            }
        };
        (self.is_started, self.may_fall_back) = (true, false);
        Ok(queues)
    }

    fn stop(&mut self) {
        self.is_started = false;
        self.missed_before += self.spreader.take().map_or(0, |spreader| spreader.missed());
        self.primary.stop();
        self.fallback.stop();
    }

    fn set_filter(&mut self, filter: &MacFilter) -> Result<FilterBy> {
        self.filter_fallback(filter)?;
        if let Some(Err(error)) = self.primary.started().map(|primary| primary.set_filter(filter)) {
            return self.filter_fallback(&self.filter.clone()).and(Err(error));
        }
        self.filter = filter.clone();
        Ok(FilterBy::Software)
    }

    fn adjust(&mut self, port: &PortConfig) -> Result<Health> {
        if let Some(primary) = self.primary.started()
            && primary.adjust(&without_offloads(port))? == Health::Restart
        {
            return Ok(Health::Restart);
        }
        self.follow_rss(port);
        Ok(Health::Good)
    }

    fn flow_table(&mut self) -> Option<&mut dyn FlowTable> {
        self.primary.started()?.flow_table()?;
        Some(self)
    }

    fn counters(&mut self) -> DeviceCounters {
        let mut all = self.fallback.counters();
        let unspread = self.missed_before + self.spreader.as_ref().map_or(0, Spreader::missed);
        all.add(DeviceCounters::new(Some(unspread)));
        all.add(self.primary.counters());
        all
    }

    fn service(&mut self) -> Result<Health> {
        let health = [self.fallback.service()?, self.primary.service()];
        if !self.is_started || !health.contains(&Health::Restart) {
            return Ok(Health::Good);
        }
        self.may_fall_back = true;
        Ok(Health::Restart)
    }
}

/// Software runs every rule, so that both members obey them. The primary only admits an isolated port's frames.
impl<H: Hotplug> FlowTable for Failsafe<H> {
    fn level(&self, _: &Rule) -> Result<u32> {
        Err(in_software())
    }

    fn attach(&mut self, _: &Rule) -> Result<FlowHandle> {
        Err(in_software())
    }

    fn check_admission(&self, _: &Rule) -> Result<()> {
        Ok(())
    }

    /// A refusal must not keep the port from starting on a primary that has just come.
    fn admit(&mut self, rule: &Rule) -> Result<FlowHandle> {
        let table = self.primary.started().and_then(Device::flow_table);
        let admitted = table.map_or_else(|| Err(in_software()), |table| table.admit(rule));
        Ok(admitted.unwrap_or_else(|error| {
            logging::warn!(
                "a rule gets its frames only through {}: {error}",
                self.fallback_datapath
            );
            Box::new(())
        }))
    }
}

fn in_software() -> Error {
    Error::config("the port receives from two devices, and only one can run rules")
}
