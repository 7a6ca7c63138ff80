//! One port's plan: its driver, and which of its work falls to software.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::pools::Sizing;
use crate::base::error::refuse;
use crate::base::panics;
use crate::driver::{Arg, Args, Driver, Drivers, GuardedDevice, Host, Needs};
use crate::header::ether_type;
use crate::limits::{MAX_DEPTH, MAX_MACS, MAX_QUEUES};
use crate::{DeviceSpec, Error, PortConfig, QueueOffloads, Result, logging};

/// The MTU of the shortest Ethernet frame.
const MIN_MTU: u16 = 46;
/// The most parts of a buffer split.
const MAX_SPLIT: usize = 8;

#[derive(Clone)]
pub(crate) struct PortPlan {
    pub(crate) name: String,
    pub(crate) device: DeviceSpec,
    pub(crate) driver: Arc<dyn Driver>,
    pub(crate) args: Args,
    pub(crate) config: PortConfig,
    /// What the driver declared. For a device that negotiates, each start lowers `needs` from this.
    pub(super) declared: Needs,
    pub(crate) needs: Needs,
    pub(crate) is_closed: bool,
    /// Shared with the whole plan, so that the port can size a pool when its settings change.
    pub(super) sizing: Arc<Sizing>,
    /// Whether software computes a symmetric hash even if the device could.
    pub(super) symmetric_in_software: bool,
}

impl PortPlan {
    pub(crate) fn new(drivers: &Drivers, device: &DeviceSpec, config: PortConfig) -> Result<Self> {
        let (name, driver) = (device.name().to_owned(), drivers.find(device)?);
        let about = |error: Error| error.about(&name);
        let mut args = Args::check(driver.arguments(), device).map_err(about)?;
        if driver.arguments().contains(&Arg::MEMBER) {
            args.members = super::members::plan(drivers, device).map_err(about)?;
        }
        Self {
            name,
            device: device.clone(),
            driver,
            args,
            config: PortConfig::default(),
            declared: Needs::default(),
            needs: Needs::default(),
            is_closed: false,
            sizing: Arc::default(),
            symmetric_in_software: false,
        }
        .with_config(config)
    }

    /// The plan for the same device with other settings.
    pub(crate) fn with_config(&self, config: PortConfig) -> Result<Self> {
        let ask = || panics::catch(&self.name, || self.driver.needs(&self.args, &config)).flatten();
        let needs = check(&config).and_then(|()| ask());
        let needs = needs.map_err(|error| error.about(&self.name))?;
        let plan = Self { declared: needs.clone(), needs, config, ..self.clone() };
        plan.check_queue_depths().map_err(|error| error.about(&self.name))?;
        Ok(plan)
    }

    fn check_queue_depths(&self) -> Result<()> {
        let PortConfig { rx_queues, tx_queues, rx_queue_depths, tx_queue_depths, .. } =
            &self.config;
        let all_share = self.shares_tx() && *tx_queues / 2 >= self.needs.tx_queues;
        for (depths, count, can_differ) in [
            (rx_queue_depths, rx_queues, self.has_software_parent()),
            (tx_queue_depths, tx_queues, all_share),
        ] {
            match depths.keys().next_back() {
                Some(queue) if queue >= count => {
                    return refuse(
                        format!("there is no queue {queue} to have a depth"),
                        format!("the port has {count}"),
                    );
                }
                Some(_) if !can_differ => {
                    return refuse(
                        "the device's own queues all have one depth",
                        "set that of the whole port",
                    );
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// Lowers the needs to what the open `device` has now, if it negotiates.
    pub(crate) fn negotiate(&mut self, device: &mut GuardedDevice) -> Result<()> {
        if !self.declared.negotiates {
            return Ok(());
        }
        let needs = device.capabilities(&self.declared)?.limit(&self.declared);
        let directions = |needs: &Needs| (needs.rx_queues > 0, needs.tx_queues > 0);
        if directions(&needs) != directions(&self.declared) {
            return Err(Error::runtime("the device was granted no queue in one direction")
                .with_remedy("have its host or physical function give it some"));
        }
        if needs != self.needs && needs != self.declared {
            logging::warn!(
                "{}: the device has {} receive and {} transmit queues to use, so software does the rest",
                self.name,
                needs.rx_queues,
                needs.tx_queues
            );
        }
        self.needs = needs;
        Ok(())
    }

    pub(crate) fn open(&self, host: &mut Host) -> Result<GuardedDevice> {
        let members = &self.args.members;
        let is_null = self.driver.name() == "null"
            || !members.is_empty() && members.iter().all(|member| member.driver.name() == "null");
        host.has_traffic.fetch_or(!is_null, Ordering::Relaxed);
        let opened = panics::catch(&self.name, || self.driver.open(&self.args, host)).flatten();
        Ok(GuardedDevice::new(&self.name, opened.map_err(|error| error.about(&self.name))?))
    }

    /// Whether the two have the same driver, and arguments that one device can serve, under whatever names.
    pub(crate) fn has_device_of(&self, other: &Self) -> bool {
        self.driver.name() == other.driver.name()
            && (self.device.has_arguments_of(&other.device)
                || self.driver.can_follow(&other.args, &self.args))
    }

    /// Whether the two have the same device, queues and buffers, so that one can follow the other under traffic.
    pub(crate) fn has_queues_of(&self, other: &Self) -> bool {
        let queues = |port: &PortConfig| {
            (
                port.rx_queues,
                port.tx_queues,
                port.rx_depth,
                port.tx_depth,
                port.mtu,
                port.faults,
                port.qinq,
            )
        };
        self.has_device_of(other)
            && queues(&self.config) == queues(&other.config)
            && self.config.rx_queue_depths == other.config.rx_queue_depths
            && self.config.tx_queue_depths == other.config.tx_queue_depths
            && self.declared == other.declared
    }

    /// Whether several transmit queues share each of the device's.
    pub(crate) fn shares_tx(&self) -> bool {
        self.needs.tx_queues > 0 && self.needs.tx_queues < self.config.tx_queues
    }

    /// The depth of a child `queue` of the software parent.
    pub(crate) fn child_depth_of(&self, queue: usize) -> usize {
        let own = self.config.rx_queue_depths.get(&(queue as u16));
        own.map_or(self.config.effective_rx_depth(), |&depth| depth as usize).next_power_of_two()
    }

    /// That of the deepest.
    pub(crate) fn child_depth(&self) -> usize {
        let own = self.config.rx_queue_depths.values().map(|&depth| depth as usize);
        own.fold(self.config.effective_rx_depth(), usize::max).next_power_of_two()
    }

    /// The depth of the ring by which `queue` shares one of the device's transmit queues.
    pub(crate) fn shared_tx_depth_of(&self, queue: usize) -> usize {
        let own = self.config.tx_queue_depths.get(&(queue as u16));
        own.map_or(self.config.effective_tx_depth(), |&depth| depth as usize).next_power_of_two()
    }

    /// That of the deepest.
    pub(crate) fn shared_tx_depth(&self) -> usize {
        let own = self.config.tx_queue_depths.values().map(|&depth| depth as usize);
        own.fold(self.config.effective_tx_depth(), usize::max).next_power_of_two()
    }
}

/// Refuses a port whose device another port drives as a part of its own.
pub(super) fn check_overlap(ports: &[PortPlan]) -> Result<()> {
    let open = || ports.iter().filter(|port| !port.is_closed);
    for whole in open() {
        let is_part = |part: &&PortPlan| whole.driver.absorb(&whole.device, &part.device).is_some();
        if let Some(part) = open().find(is_part) {
            let cause = format!("`{}` drives the device of `{}` too", whole.name, part.name);
            return refuse(cause, format!("leave `{}` out", part.name));
        }
    }
    Ok(())
}

fn check(config: &PortConfig) -> Result<()> {
    let queues = config.rx_queues.max(config.tx_queues);
    if !(1..=MAX_QUEUES).contains(&queues) {
        let cause = format!("a port cannot have {queues} queues");
        return refuse(cause, format!("ask for 1 to {MAX_QUEUES}"));
    }
    let own = config.rx_queue_depths.values().chain(config.tx_queue_depths.values()).copied();
    let mut depths = config.rx_depth.into_iter().chain(config.tx_depth).chain(own);
    if let Some(depth) = depths.find(|depth| !(1..=MAX_DEPTH).contains(depth)) {
        let cause = format!("a queue cannot be {depth} packets deep");
        return refuse(cause, format!("ask for 1 to {MAX_DEPTH}"));
    }
    if let Some(mtu) = config.mtu.filter(|&mtu| mtu < MIN_MTU) {
        let cause = format!("an MTU of {mtu} is too small");
        return refuse(cause, format!("ask for at least {MIN_MTU}"));
    }
    if let Some(id) = config.filter.vlans.last().filter(|&&id| id > 4095) {
        return refuse(format!("there is no VLAN {id}"), "ask for 0 to 4095");
    }
    if !ether_type::is_vlan(config.qinq.outer_type) {
        let cause = format!("{:#06x} is not the type of a tag", config.qinq.outer_type);
        return refuse(cause, "ask for 0x88a8, 0x9100 or 0x8100");
    }
    let is_reshaped = config.qinq.is_on() || !config.split.is_empty();
    if is_reshaped && config.rx_queue_offloads.values().any(|own| *own != QueueOffloads::default())
    {
        let cause = "a queue cannot have offloads of its own beside QinQ or a buffer split";
        return refuse(cause, "set them for the whole port");
    }
    let parts = &config.split;
    if parts.len() > MAX_SPLIT
        || parts.iter().any(Range::is_empty)
        || !parts.is_sorted_by(|one, next| one.end <= next.start)
    {
        let remedy = format!(
            "give at most {MAX_SPLIT} parts, in order, that are not empty and do not overlap"
        );
        return refuse("frames cannot be split so", remedy);
    }
    if config.filter.macs.len() > MAX_MACS {
        let cause = format!("the filter has over {MAX_MACS} addresses");
        return refuse(cause, "use all-multicast or promiscuous mode instead");
    }
    if let Some(rss) = config.toeplitz() {
        rss.effective_table(config.rx_queues).map_err(Error::config)?;
    }
    Ok(())
}

impl fmt::Debug for PortPlan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PortPlan")
            .field("name", &self.name)
            .field("needs", &self.needs)
            .finish_non_exhaustive()
    }
}
