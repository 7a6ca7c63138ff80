//! Finding the driver for a device's name.

mod unsupported;

use std::sync::Arc;

use crate::driver::Driver;
use crate::{DeviceSpec, Error, Result, logging};

/// The drivers that a plan may use. The default is all that are built in.
#[derive(Clone)]
pub struct Drivers(Vec<Arc<dyn Driver>>);

impl Default for Drivers {
    fn default() -> Self {
        Self(super::built_in())
    }
}

impl Drivers {
    /// Adds a driver. It takes precedence over another of the same name.
    pub fn add(&mut self, driver: impl Driver + 'static) {
        self.0.push(Arc::new(driver));
    }

    /// Every driver.
    pub fn iter(&self) -> impl Iterator<Item = &dyn Driver> {
        self.0.iter().map(Arc::as_ref)
    }

    /// The ports that `device` stands for: nearly always one, itself. A PCI address must go through this.
    pub fn ports_of(&self, device: DeviceSpec) -> Result<Vec<DeviceSpec>> {
        Ok(self.find(&device)?.split(device))
    }

    /// The ports that a command line's `devices` stand for. A PCI address that is a part of another device, as
    /// the VF of a `net_vdev_netvsc` is, makes no port of its own.
    #[doc(hidden)]
    pub fn ports_of_all<'a>(
        &self,
        devices: impl Iterator<Item = &'a DeviceSpec>,
    ) -> Result<Vec<DeviceSpec>> {
        let (functions, mut vdevs): (Vec<_>, Vec<_>) =
            devices.cloned().enumerate().partition(|(_, one)| one.pci_address().is_some());
        let mut kept = Vec::new();
        for (position, function) in functions {
            let whole = vdevs
                .iter_mut()
                .find_map(|(_, vdev)| Some((self.find(vdev).ok()?.absorb(vdev, &function)?, vdev)));
            match whole {
                Some((merged, vdev)) => {
                    logging::info!("{} is taken as a part of {}", function.name(), vdev.name());
                    *vdev = merged;
                }
                None => kept.push((position, function)),
            }
        }
        kept.extend(vdevs);
        kept.sort_by_key(|&(position, _)| position);
        let ports = kept.into_iter().map(|(_, device)| self.ports_of(device));
        Ok(ports.collect::<Result<Vec<_>>>()?.concat())
    }

    /// The driver of `device`.
    ///
    /// A name is a PCI address, or `net_` (or the older `eth_`), the driver's name, and any suffix.
    /// As in DPDK, a `virtio_` name needs no `net_`.
    pub fn find(&self, device: &DeviceSpec) -> Result<Arc<dyn Driver>> {
        let (name, address) = (device.name(), device.pci_address());
        if let Some(driver) =
            address.and_then(|address| self.0.iter().rfind(|driver| driver.claims_pci(&address)))
        {
            return Ok(Arc::clone(driver));
        }
        if let Some(advice) = unsupported::advice(device) {
            return Err(advice);
        }
        let rest = name.strip_prefix("net_").or_else(|| name.strip_prefix("eth_"));
        let rest = rest.or(name.starts_with("virtio_").then_some(name)).unwrap_or_default();
        // DPDK's guide has `net_bond0` and `eth_bond0` too.
        let is_alias = |driver: &str| driver == "bonding" && rest.starts_with("bond");
        let is_named = |driver: &str| rest.starts_with(driver) || is_alias(driver);
        let matching = self.0.iter().filter(|driver| is_named(driver.name()));
        matching.max_by_key(|driver| driver.name().len()).cloned().ok_or_else(|| {
            let known: Vec<_> =
                self.iter().map(|driver| format!("net_{}", driver.name())).collect();
            let bare =
                name.trim_start_matches("net_").trim_end_matches(|c: char| c.is_ascii_digit());
            Error::config(format!("no driver for device `{name}`"))
                .with_choices(&format!("net_{bare}"), known.iter().map(String::as_str))
        })
    }
}

impl std::fmt::Debug for Drivers {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_list().entries(self.iter().map(Driver::name)).finish()
    }
}
