//! A network card on the PCI bus, as sysfs describes it.

use crate::host::Host;

pub const VFIO: &str = "vfio-pci";
pub const FOLDER: &str = "sys/bus/pci/devices";
const NETWORK_CLASS: &str = "0x02";
/// Kernel drivers that do nothing with a card by themselves.
const PASSIVE: [&str; 2] = [VFIO, "pci-stub"];
/// Cards that are driven while the kernel keeps them.
const BIFURCATED: [&str; 2] = ["mlx4_core", "mlx5_core"];

/// Each driver for VFIO, with its vendor and models.
const CARDS: [(&str, &str, &[&str]); 3] = [
    ("virtio", "0x1af4", &["0x1000", "0x1041"]),
    (
        "igb",
        "0x8086",
        &["0x10c9", "0x10e8", "0x150a", "0x1526", "0x1521", "0x1533", "0x157b", "0x1539"],
    ),
    ("vmxnet3", "0x15ad", &["0x07b0"]),
];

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
        let [vendor, model] = ["vendor", "device"].map(|file| host.text(path(file)));
        let ours =
            CARDS.iter().find(|(_, maker, models)| *maker == vendor && models.contains(&&*model));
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
            interfaces.iter().find_map(|interface| usage_of(host, interface))
        };
        Some(Self {
            address: address.to_owned(),
            kind: ours.map(|(kind, ..)| *kind),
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

fn usage_of(host: &Host, interface: &str) -> Option<String> {
    let folder = format!("sys/class/net/{interface}");
    let upper = host
        .list(&folder)
        .into_iter()
        .find_map(|file| Some(file.strip_prefix("upper_")?.to_owned()));
    if let Some(master) = host.link(format!("{folder}/master")) {
        Some(format!("{interface} belongs to {master}"))
    } else if let Some(upper) = upper {
        Some(format!("{upper} is on top of {interface}"))
    } else if host.is_up(interface) {
        Some(format!("{interface} is up"))
    } else {
        // An old kind of alias has a colon and a label after the name.
        let is_own =
            |address: &if_addrs::Interface| address.name.split(':').next() == Some(interface);
        match if_addrs::get_if_addrs() {
            Ok(all) => all
                .into_iter()
                .find(is_own)
                .map(|own| format!("{interface} has the address {}", own.ip())),
            Err(error) => Some(format!(
                "{interface} may have an address, since those cannot be read: {error}"
            )),
        }
    }
}
