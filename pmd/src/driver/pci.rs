//! A PCI function, as sysfs and its configuration space describe it.

use std::fmt::{self, Display};
use std::fs;
use std::path::PathBuf;

use crate::base::sysfs;
use crate::{DeviceSpec, Error, Result};

/// The length of conventional configuration space, which has the header and the list of capabilities.
pub const CONFIG_LEN: usize = 256;

/// A PCI function, named by its address. It need not exist, and nothing here opens or changes it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Function(pub(crate) String);

impl Function {
    /// The function at `address`, such as `0000:03:00.0` or `03:00.0`.
    pub fn at(address: &str) -> Result<Self> {
        DeviceSpec::new(address).pci_address().map(Self).ok_or_else(|| {
            Error::config(format!("`{address}` is not a PCI address"))
                .with_remedy("write it like 0000:03:00.0")
        })
    }

    /// Its full address, with the domain.
    pub fn address(&self) -> &str {
        &self.0
    }

    fn path(&self, file: &str) -> PathBuf {
        ["/sys/bus/pci/devices", &self.0, file].iter().collect()
    }

    fn id(&self, file: &str) -> Option<u16> {
        u16::from_str_radix(sysfs::read::<String>(self.path(file))?.trim_start_matches("0x"), 16)
            .ok()
    }

    /// Its vendor ID, if it exists.
    pub fn vendor(&self) -> Option<u16> {
        self.id("vendor")
    }

    /// Its device ID, if it exists.
    pub fn device(&self) -> Option<u16> {
        self.id("device")
    }

    pub(crate) fn ids(&self) -> Option<(u16, u16)> {
        self.vendor().zip(self.device())
    }

    /// The NUMA node that it is attached to, if the kernel knows.
    pub fn node(&self) -> Option<u32> {
        sysfs::read(self.path("numa_node"))
    }

    /// The kernel driver that it is bound to.
    pub(crate) fn driver(&self) -> Option<String> {
        sysfs::link(self.path("driver"))
    }

    pub(crate) fn iommu_group(&self) -> Option<String> {
        sysfs::link(self.path("iommu_group"))
    }

    /// The kernel's network interface on it, or on a bus of its own such as virtio.
    pub(crate) fn interface(&self) -> Option<String> {
        let children = fs::read_dir(self.path(""))
            .ok()?
            .flatten()
            .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
        let mut folders = std::iter::once(self.path("")).chain(children.map(|entry| entry.path()));
        folders.find_map(|folder| {
            fs::read_dir(folder.join("net")).ok()?.next()?.ok()?.file_name().into_string().ok()
        })
    }
}

impl Display for Function {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the PCI device {}", self.0)
    }
}

/// Walks the list of capabilities. It gives each one's ID and its offset in `config`.
pub fn capabilities(config: &[u8; CONFIG_LEN]) -> impl Iterator<Item = (u8, usize)> {
    const STATUS: usize = 6;
    const HAS_LIST: u8 = 1 << 4;
    const LIST: usize = 0x34;
    const HEADER_LEN: usize = 0x40;

    let follow =
        |pointer: usize| Some(usize::from(config[pointer] & !3)).filter(|&at| at >= HEADER_LEN);
    let first = follow(LIST).filter(|_| config[STATUS] & HAS_LIST != 0);
    // A longer list than fits must be a loop.
    let starts =
        std::iter::successors(first, move |at| follow(at + 1)).take((CONFIG_LEN - HEADER_LEN) / 4);
    starts.map(|at| (config[at], at))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_gets_its_domain() {
        assert_eq!(Function::at("03:00.1").unwrap().address(), "0000:03:00.1");
        assert!(Function::at("../03:00.1").is_err());
    }

    #[test]
    fn a_list_of_capabilities_ends_even_if_it_loops() {
        let mut config = [0; CONFIG_LEN];
        let ids = |config: &_| capabilities(config).map(|(id, _)| id).collect::<Vec<_>>();
        (config[0x34], config[0x40], config[0x41], config[0xfc]) = (0x41, 9, 0xff, 0x11);
        assert!(ids(&config).is_empty(), "the status says that there is no list");
        config[6] = 0x10;
        assert_eq!(ids(&config), [9, 0x11]);
        config[0xfd] = 0x40;
        assert_eq!(ids(&config).len(), 48);
    }
}
