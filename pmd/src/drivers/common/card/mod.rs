//! What the drivers of PCI cards share: their arguments, and for a card with plain rings, its registers and queues.

mod offload;
mod receiver;
mod registers;
pub(crate) mod rx_run;
mod sender;
mod shared;
mod tx_descriptors;
pub(crate) mod vf;

pub(crate) use offload::{Checksums, Offload};
#[cfg(target_arch = "x86_64")]
pub(crate) use receiver::{DONE, END_OF_PACKET};
pub(crate) use receiver::{Receiver, RxRing, WriteBack};
pub(crate) use registers::{Registers, failure, retry, retry_for};
pub(crate) use sender::{Sender, TxRing};
pub(crate) use shared::{Lent, Shared};
pub(crate) use tx_descriptors::TxDescriptors;

use crate::driver::pci::Function;
use crate::driver::vfio::{PciDevice, Protection};
use crate::driver::{Arg, ArgKind, Args, Needs};
use crate::{DeviceSpec, Error, Pool, PoolConfig, PortConfig, Result};

pub(crate) const DESCRIPTOR_LEN: usize = 16;
pub(crate) const DEFAULT_MTU: u16 = 1500;
const MAX_DEPTH: u32 = 4096;

pub(crate) const DEV: Arg =
    Arg::new("dev", ArgKind::Text("ADDRESS"), "the device's PCI address").required();
pub(crate) const NO_IOMMU: Arg =
    Arg::flag("noiommu", "accept that no IOMMU keeps the device from other memory");

pub(crate) fn function(args: &Args) -> Result<Function> {
    let text = args.text(&DEV).unwrap_or_default();
    DeviceSpec::new(text).pci_address().map(Function).ok_or_else(|| {
        Error::config(format!("`dev={text}` is not a PCI address"))
            .with_remedy("write it like 0000:03:00.0")
    })
}

pub(crate) fn protection(args: &Args) -> Protection {
    if args.is_on(&NO_IOMMU) { Protection::None } else { Protection::Iommu }
}

/// Turns a bare PCI address into a device of `driver`.
pub(crate) fn name_by_address(driver: &str, device: DeviceSpec) -> DeviceSpec {
    let Some(address) = device.pci_address() else { return device };
    DeviceSpec::new(format!("net_{driver}_{address}"))
        .with(DEV.name, address)
        .with_all(device.args())
}

/// `needs`, with buffers that never span two hugepages if there is no IOMMU.
pub(crate) fn with_contiguous_buffers(mut needs: Needs, args: &Args) -> Needs {
    if args.is_on(&NO_IOMMU) {
        needs.buffers.stride = Some(u32::from(PoolConfig::new(1).buffer_size).next_power_of_two());
    }
    needs
}

/// The descriptors in a ring of this depth.
pub(crate) fn ring_size(depth: Option<u32>) -> usize {
    depth.map_or(1024, |depth| depth.clamp(64, MAX_DEPTH).next_power_of_two() as usize)
}

/// Refuses an MTU over `most_mtu`, and rings that are too deep.
pub(crate) fn check_limits(port: &PortConfig, most_mtu: u16) -> Result<()> {
    let (cause, most) = match (port.mtu, port.rx_depth.max(port.tx_depth)) {
        (Some(mtu), _) if mtu > most_mtu => (format!("carry an MTU of {mtu}"), most_mtu.into()),
        (_, Some(depth)) if depth > MAX_DEPTH => {
            (format!("have a queue of depth {depth}"), MAX_DEPTH)
        }
        _ => return Ok(()),
    };
    Err(Error::config(format!("the card cannot {cause}"))
        .with_remedy(format!("give it at most {most}")))
}

/// The bytes that a card may write into a buffer of `pool`, if it counts them in `unit`s and takes at most `most`.
pub(crate) fn capacity(pool: &Pool, unit: usize, most: usize) -> Result<usize> {
    const LEAST: usize = 1024;
    let room = pool.config().data_room().min(most);
    if room < LEAST {
        return Err(Error::config(format!("the card needs buffers with room for {LEAST} bytes"))
            .with_remedy("make the pool's buffers larger"));
    }
    Ok(room - room % unit)
}

/// Fails if the card `has_gone`, or is about to.
pub(crate) fn check_present(pci: &PciDevice, has_gone: bool) -> Result<()> {
    let cause = match (has_gone, pci.is_wanted_back()) {
        (false, false) => return Ok(()),
        (true, _) => "has gone",
        (_, true) => "is being unplugged, or unbound from vfio-pci",
    };
    Err(Error::runtime(format!("{} {cause}", pci.function))
        .with_remedy("put it back, bind it to vfio-pci, and start again"))
}

/// Says that `function` is not `what` a driver was named for.
pub(crate) fn not_ours(function: &Function, what: &str) -> Error {
    Error::runtime(format!("{function} is not {what}"))
        .with_remedy("`pollmode devices` shows how to open each card")
}

/// `bit`, if it `is_set`.
#[inline(always)]
pub(crate) fn bit<T: Default>(bit: T, is_set: bool) -> T {
    if is_set { bit } else { T::default() }
}
