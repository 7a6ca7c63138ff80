//! A network card on the PCI bus, as sysfs describes it.

use std::fs::File;
use std::io;

use pollmode::driver::{Driver, Drivers};

use super::usage;
use crate::host::Host;

pub const VFIO: &str = "vfio-pci";
pub const FOLDER: &str = "sys/bus/pci/devices";
const NETWORK_CLASS: &str = "0x02";
/// Kernel drivers that do nothing with a card by themselves.
const PASSIVE: [&str; 2] = [VFIO, "pci-stub"];
/// Cards that are driven while the kernel keeps them.
const BIFURCATED: [&str; 2] = ["mlx4_core", "mlx5_core"];

pub struct Card {
    pub address: String,
    /// Which of our drivers takes it over VFIO.
    pub kind: Option<&'static str>,
    /// The kernel's.
    pub driver: Option<String>,
    pub interfaces: Vec<String>,
    pub node: Option<u32>,
    pub group: Option<String>,
    /// Whether VFIO has it, or would, with no IOMMU in front of it.
    pub is_unprotected: bool,
    pub can_have_vfio: bool,
    /// What shows that the host is using it.
    pub usage: Option<String>,
}

impl Card {
    pub const TO_GET_IOMMU: &str = "give the machine one, and boot with intel_iommu=on; or, letting the card overwrite any \
                                    memory: sudo modprobe vfio enable_unsafe_noiommu_mode=1";

    pub fn all(host: &Host) -> Vec<Self> {
        host.list(FOLDER).iter().filter_map(|address| Self::at(host, address)).collect()
    }

    /// The card at a full address.
    pub fn at(host: &Host, address: &str) -> Option<Self> {
        let path = |file: &str| format!("{FOLDER}/{address}/{file}");
        if !host.text(path("class")).starts_with(NETWORK_CLASS) {
            return None;
        }
        let id =
            |file| u16::from_str_radix(host.text(path(file)).trim_start_matches("0x"), 16).ok();
        let (ids, drivers) = (id("vendor").zip(id("device"))?, Drivers::default());
        let kind = drivers.iter().find(|driver| driver.pci_ids().contains(&ids)).map(Driver::name);
        // A virtio card has its interface one bus further down.
        let buses = host.list(path("")).into_iter().filter(|name| name.starts_with("virtio"));
        let interfaces: Vec<_> = buses
            .chain([".".to_owned()])
            .flat_map(|bus| host.list(path(&format!("{bus}/net"))))
            .collect();
        let (driver, group) = (host.link(path("driver")), host.link(path("iommu_group")));
        let usage = if host.read::<u32>(path("sriov_numvfs")) > Some(0) {
            Some("it has virtual functions".to_owned())
        } else if interfaces.is_empty()
            && driver.as_deref().is_some_and(|driver| !PASSIVE.contains(&driver))
        {
            Some("a process or another network namespace may have it".to_owned())
        } else {
            interfaces.iter().find_map(|interface| {
                let is_up = host.is_up(interface).then(|| format!("{interface} is up"));
                usage::dependant(host, interface).or(is_up).or_else(|| usage::address(interface))
            })
        };
        Some(Self {
            address: address.to_owned(),
            kind,
            driver,
            interfaces,
            node: host.read(path("numa_node")),
            is_unprotected: host.text(path("iommu_group/name")) == "vfio-noiommu",
            can_have_vfio: group.is_some()
                || host.text("sys/module/vfio/parameters/enable_unsafe_noiommu_mode") == "Y",
            group,
            usage,
        })
    }

    pub fn is_on_vfio(&self) -> bool {
        self.driver.as_deref() == Some(VFIO)
    }

    /// The file of its VFIO group, under the host's root.
    pub fn group_file(&self) -> String {
        let prefix = if self.is_unprotected { "noiommu-" } else { "" };
        format!("dev/vfio/{prefix}{}", self.group.as_deref().unwrap_or_default())
    }

    /// Opens that and closes it. It is busy if a process has this card, or another of its group.
    pub fn try_group(&self, host: &Host) -> io::Result<()> {
        File::options().read(true).write(true).open(host.0.join(self.group_file())).map(drop)
    }

    pub fn is_bifurcated(&self) -> bool {
        self.driver.as_deref().is_some_and(|driver| BIFURCATED.contains(&driver))
    }

    /// The flags with which testpmd opens it, as it is bound now.
    pub fn opened_by(&self) -> Option<String> {
        if self.is_bifurcated() || (self.is_on_vfio() && self.kind.is_some()) {
            Some(format!(
                "-a {}{}",
                self.address,
                if self.is_unprotected { ",noiommu=1" } else { "" }
            ))
        } else {
            self.interfaces.first().map(|interface| format!("--vdev net_af_xdp0,iface={interface}"))
        }
    }
}
