//! The two devices that the suite runs on.

use std::any::Any;

use super::frames::DESTINATION;
use crate::driver::{Driver, Drivers};
use crate::header::MacAddr;
use crate::limits::MAX_BURST;
use crate::{Config, DeviceSpec, Hugepages, PortConfig};

/// Two connected devices: what `sender` sends, `receiver` receives. A check may open them several times.
pub struct Rig {
    /// The sending device.
    pub sender: DeviceSpec,
    /// The receiving device, which is opened first.
    pub receiver: DeviceSpec,
    drivers: Drivers,
    pub(super) window: Option<u64>,
    lacking: Vec<Ability>,
    is_looped: bool,
    pub(super) counts_allocations: bool,
    resources: Vec<Box<dyn Any + Send + Sync>>,
}

/// What a rig may [lack](Rig::without).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Ability {
    /// An MTU of 9000. A port that asks for it must fail to start.
    JumboFrames,
    /// Isolated ports, likewise.
    Isolation,
    /// Being sure to fill up within 6,000 frames, which an emulator's cable may hold.
    Overload,
    /// Receiving what it has not asked for, as an untrusted virtual function cannot. The receiver then lists the
    /// frames' address and VLANs.
    Promiscuity,
    /// Counting the frames that it has no room for. Nothing then overloads it, given a [window](Rig::with_window).
    DropCounts,
}

impl Rig {
    /// Takes two device specifications, as `--vdev` does.
    ///
    /// # Panics
    /// If one is malformed.
    #[track_caller]
    pub fn new(sender: &str, receiver: &str) -> Self {
        Self::of(sender.parse().unwrap(), receiver.parse().unwrap())
    }

    /// Takes two devices. If they are the same, that one receives what it sends, as with a loopback plug.
    pub fn of(sender: DeviceSpec, receiver: DeviceSpec) -> Self {
        Self {
            is_looped: sender == receiver,
            counts_allocations: true,
            sender,
            receiver,
            drivers: Drivers::default(),
            window: None,
            lacking: Vec::new(),
            resources: Vec::new(),
        }
    }

    /// Adds a driver to the built-in ones.
    #[must_use]
    pub fn with_driver(mut self, driver: impl Driver + 'static) -> Self {
        self.drivers.add(driver);
        self
    }

    /// Keeps at most this many frames in flight wherever a check expects no loss.
    ///
    /// It is for a link that has no flow control, and a receiver that holds less than a burst of 512.
    /// The checks of overload ignore it, so the driver must still count what it loses.
    #[must_use]
    pub fn with_window(self, frames: u64) -> Self {
        Self { window: Some(frames), ..self }
    }

    /// Says that the devices lack `ability`.
    #[must_use]
    pub fn without(mut self, ability: Ability) -> Self {
        self.lacking.push(ability);
        self
    }

    /// Does not look for allocations, for a program that has no [`CountingAllocator`](super::CountingAllocator).
    #[must_use]
    pub fn ignoring_allocations(self) -> Self {
        Self { counts_allocations: false, ..self }
    }

    pub(super) fn lacks(&self, ability: Ability) -> bool {
        self.lacking.contains(&ability)
    }

    /// Keeps something that the devices need, such as a temporary folder, until the rig is dropped.
    #[must_use]
    pub fn keeping(mut self, resource: impl Any + Send + Sync) -> Self {
        self.resources.push(Box::new(resource));
        self
    }

    /// Both devices, with the same settings: the receiver as port 0, the sender as port 1.
    pub fn config(&self, change: impl FnOnce(&mut PortConfig)) -> Config {
        let (mut config, mut port) = (Config::default(), PortConfig::default());
        change(&mut port);
        config.drivers = self.drivers.clone();
        let mut receiver = port.clone();
        receiver
            .filter
            .macs
            .extend(self.lacks(Ability::Promiscuity).then_some(MacAddr(DESTINATION)));
        config.add_port(self.receiver.clone(), receiver);
        if !self.is_looped {
            config.add_port(self.sender.clone(), port);
        }
        (config.burst, config.memory.hugepages) = (MAX_BURST, Hugepages::Never);
        config
    }
}
