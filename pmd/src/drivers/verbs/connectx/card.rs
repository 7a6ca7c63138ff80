//! Finding and opening one port of a card, and the kernel's interface on the same port.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use pollmode_verbs::{Capabilities, Context, DeviceInfo, ProtectionDomain};

use crate::header::MacAddr;
use crate::transport::interface::Interface;
use crate::{DeviceSpec, Error, Result};

pub(super) struct Card {
    pub(super) context: Arc<Context>,
    pub(super) domain: Arc<ProtectionDomain>,
    pub(super) capabilities: Capabilities,
    pub(super) mac: MacAddr,
    pub(super) node: Option<u32>,
    /// The MTU and the ethtool counters are the kernel interface's. It may be in another namespace.
    pub(super) interface: Option<Interface>,
    /// The file that counts the frames for which a queue had no buffer.
    pub(super) missed_file: PathBuf,
}

impl Card {
    /// `name` is the device's, or its PCI address.
    pub(super) fn open(name: &str, port: u8) -> Result<Self> {
        let device = find(name)?;
        let context = Context::open(&device.name)?;
        let capabilities = context.capabilities()?;
        if !(1..=capabilities.ports).contains(&port) {
            let missing = Error::config(format!("`{name}` has no port {port}"));
            return Err(
                missing.with_remedy(format!("it has {}, counted from 1", capabilities.ports))
            );
        }
        check_fit(name, &capabilities, context.port(port)?.ethernet)?;

        let no_interface = || {
            Error::runtime(format!(
                "port {port} of `{name}` has no network interface to take its address from"
            ))
            .with_remedy("load mlx4_en or mlx5_core, and run in the interface's network namespace")
        };
        let folder = interface_folder(&device.sysfs, port).ok_or_else(no_interface)?;
        let missed_file = if capabilities.is_mlx4() {
            folder.join("statistics/rx_dropped")
        } else {
            device.sysfs.join(format!("ports/{port}/hw_counters/out_of_buffer"))
        };
        Ok(Self {
            domain: ProtectionDomain::new(&context)?,
            context,
            capabilities,
            mac: read(&folder.join("address")).ok_or_else(no_interface)?,
            node: read(&device.sysfs.join("device/numa_node")),
            interface: folder
                .file_name()
                .and_then(|name| Some(Interface::find(name.to_str()?).ok()?.0)),
            missed_file,
        })
    }
}

fn check_fit(name: &str, capabilities: &Capabilities, is_ethernet: bool) -> Result<()> {
    let (cause, remedy) = if !capabilities.is_connectx() {
        (
            "has no raw Ethernet queue pairs, as a ConnectX does",
            "use its interface, with `--vdev net_af_packet0,iface=NAME`",
        )
    } else if !is_ethernet {
        (
            "has this port in InfiniBand mode",
            "switch it to Ethernet with `mstconfig -d BDF set LINK_TYPE_P1=ETH` (or P2), and reboot",
        )
    } else if !capabilities.flow_steering {
        (
            "has flow steering turned off",
            "load mlx4_core with `log_num_mgm_entry_size=-1`, in /etc/modprobe.d/mlx4.conf",
        )
    } else {
        return Ok(());
    };
    Err(Error::runtime(format!("`{name}` {cause}")).with_remedy(remedy))
}

fn find(name: &str) -> Result<DeviceInfo> {
    let mut devices = DeviceInfo::all()?;
    let address = DeviceSpec::new(name).pci_address();
    if let Some(index) = devices.iter().position(|device| {
        device.name == name || address.is_some() && address_of(device) == address
    }) {
        return Ok(devices.swap_remove(index));
    }
    if devices.is_empty() {
        return Err(Error::runtime(format!("there is no RDMA device, so no `{name}`")).with_remedy(
            "install ibverbs-providers, run `modprobe -a ib_uverbs mlx5_ib` (or mlx4_ib), and in a container pass in /dev/infiniband",
        ));
    }
    Err(Error::runtime(format!("there is no RDMA device `{name}`"))
        .with_choices(name, devices.iter().map(|device| device.name.as_str())))
}

pub(in crate::drivers::verbs) fn ports_at(address: &str) -> Option<usize> {
    Some(fs::read_dir(find(address).ok()?.sysfs.join("ports")).ok()?.count())
}

fn address_of(device: &DeviceInfo) -> Option<String> {
    Some(fs::read_link(device.sysfs.join("device")).ok()?.file_name()?.to_str()?.to_owned())
}

/// The sysfs folder of the kernel's interface on `port`. A switch's representors, which share the
/// PCI function, have a port name such as `pf0vf1`.
fn interface_folder(sysfs: &Path, port: u8) -> Option<PathBuf> {
    let folders = fs::read_dir(sysfs.join("device/net")).ok()?.flatten().map(|entry| entry.path());
    let is_representor = |folder: &PathBuf| {
        read::<String>(&folder.join("phys_port_name")).is_some_and(|name| name.contains("pf"))
    };
    folders
        .filter(|folder| !is_representor(folder))
        .find(|folder| read(&folder.join("dev_port")) == Some(port - 1))
}

pub(super) fn read<T: std::str::FromStr>(file: &Path) -> Option<T> {
    fs::read_to_string(file).ok()?.trim().parse().ok()
}

impl From<pollmode_verbs::Error> for Error {
    fn from(error: pollmode_verbs::Error) -> Self {
        let failure = Self::runtime(error);
        match (error.step, error.errno) {
            ("ibv_create_qp" | "ibv_create_qp_ex" | "ibv_create_flow", libc::EPERM) => {
                failure.with_remedy("raw Ethernet needs CAP_NET_RAW: run as root, or grant it with `setcap cap_net_raw+ep PROGRAM`")
            }
            ("ibv_reg_mr" | "ibv_create_cq" | "ibv_create_qp" | "ibv_create_wq", libc::ENOMEM | libc::EPERM) => failure.with_remedy(
                "the locked-memory limit may be too low: raise it with `ulimit -l unlimited` or `LimitMEMLOCK=infinity`, or grant CAP_IPC_LOCK",
            ),
            ("ibv_open_device", libc::EACCES | libc::EPERM | libc::ENOENT) => {
                failure.with_remedy("see that this user may read and write /dev/infiniband/uverbs*")
            }
            _ => failure,
        }
    }
}
