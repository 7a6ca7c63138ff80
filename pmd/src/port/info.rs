//! What a port says about itself.

use super::{Phase, Port};
use crate::driver::{BondStatus, Duplex, FilterBy, Input};
use crate::header::MacAddr;
use crate::port::queue::{RxSlot, TxSlot};
use crate::{Error, PortConfig, Steering};

/// What a port is like, and which of its parts run in software.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PortInfo {
    /// The device's name.
    pub name: String,
    /// The driver's name.
    pub driver: &'static str,
    /// Whether it is stopped, started or closed.
    pub phase: Phase,
    /// The port's settings.
    pub config: PortConfig,
    /// Its own address.
    pub mac: MacAddr,
    /// The MTU in force.
    pub mtu: u16,
    /// Whether it is started and its link is up.
    pub link_up: bool,
    /// The speed of its link in Mbit/s, if that is known.
    pub link_speed: Option<u32>,
    /// The duplex mode of its link, if that is known.
    pub link_duplex: Option<Duplex>,
    /// The NUMA node that its device is attached to.
    pub node: Option<u32>,
    /// Where its packets come from.
    pub input: Input,
    /// Who spreads packets over its receive queues.
    pub steering: Steering,
    /// How many of its receive queues, from the first, get traffic. The others are set up, but inactive.
    pub active_rx_queues: u16,
    /// Who applies its MAC filter.
    pub filter_by: FilterBy,
    /// The transmit queues that its device has. If the port has more, they share these.
    pub device_tx_queues: u16,
    /// The receive queues that have been stopped individually.
    pub stopped_rx_queues: Vec<u16>,
    /// The transmit queues that have been stopped individually.
    pub stopped_tx_queues: Vec<u16>,
    /// The way that its device moves packets, or its driver's name if there is only one.
    pub datapath: &'static str,
    /// Why it has failed for good, if it has.
    pub failure: Option<Error>,
}

/// What has happened to a port since it was opened.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct History {
    /// The times that it was started, for any reason.
    pub starts: u64,
    /// Those of them that followed a fault.
    pub recoveries: u64,
    /// The times that its link went down or came up.
    pub link_changes: u64,
}

impl Port {
    /// What the port is like now.
    pub fn info(&self) -> PortInfo {
        let mut state = self.state();
        let status = state.status();
        let config = state.plan.config.clone();
        PortInfo {
            name: state.plan.name.clone(),
            driver: state.plan.driver.name(),
            mac: status.mac,
            mtu: state.mtu(&status),
            link_up: status.link_up && state.is_started(),
            link_speed: status.link_speed,
            link_duplex: status.link_duplex,
            node: status.node,
            input: status.input,
            steering: state.plan.steering(state.rules.steers_in_software()),
            active_rx_queues: (status.active_rx_queues)
                .filter(|_| !state.plan.has_software_parent())
                .unwrap_or(config.rx_queues),
            filter_by: state.filter_by,
            device_tx_queues: state.plan.needs.tx_queues,
            phase: state.phase,
            stopped_rx_queues: positions(state.rx.iter().map(RxSlot::is_stopped)),
            stopped_tx_queues: positions(state.tx.iter().map(TxSlot::is_stopped)),
            datapath: status.datapath.unwrap_or(state.plan.driver.name()),
            failure: state.failure.clone(),
            config,
        }
    }

    /// Which card is behind the port, such as `eth1, igb at 0000:03:00.0`. A veth or a TAP has none, and its
    /// [speed](PortInfo::link_speed) is invented.
    pub fn card(&self) -> Option<String> {
        self.state().device.card()
    }

    /// Its mode and its members, if it is a bond.
    pub fn bond(&self) -> Option<BondStatus> {
        self.state().device.bond()
    }
}

fn positions(flags: impl Iterator<Item = bool>) -> Vec<u16> {
    (0..).zip(flags).filter_map(|(position, flag)| flag.then_some(position)).collect()
}
