//! The two devices that the suite runs on.

use std::any::Any;

use crate::driver::{Driver, Drivers};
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
    pub(super) lacking: Vec<Ability>,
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
}

impl Rig {
    /// Takes two device specifications, as `--vdev` does.
    ///
    /// # Panics
    /// If one is malformed.
    #[track_caller]
    pub fn new(sender: &str, receiver: &str) -> Self {
        Self {
            sender: sender.parse().unwrap(),
            receiver: receiver.parse().unwrap(),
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
        config.add_port(self.receiver.clone(), port.clone());
        config.add_port(self.sender.clone(), port);
        (config.burst, config.memory.hugepages) = (MAX_BURST, Hugepages::Never);
        config
    }
}
