//! `net_virtio_pci`: a virtio network card, as a guest has one, over VFIO.
//!
//! It is set up through its `registers` and its `control` queue. The rings' code is in `common::virtio`.

mod control;
mod device;
mod registers;
mod running;

use crate::driver::{Arg, ArgKind, Args, Device, Driver, Host, Needs};
use crate::drivers::common::card::{self, DEV, NO_IOMMU, function};
use crate::drivers::common::virtio::{Features, QueueSizes};
use crate::{DeviceSpec, PortConfig, Result};
use device::VirtioPciDevice;

/// The transitional network device, and the modern one.
const IDS: [(u16, u16); 2] = [(0x1af4, 0x1000), (0x1af4, 0x1041)];

const DEFAULT_RING_SIZE: u16 = 1024;
/// A ring of this size still fits one hugepage, with its tables.
const MAX_RING_SIZE: u16 = 8192;

const ARGUMENTS: &[Arg] = &[
    DEV,
    NO_IOMMU,
    Arg::new("vdpa", ArgKind::Refused("give the device to QEMU with the kernel's vhost-vdpa"), ""),
    Arg::new("vectorized", ArgKind::Ignored, ""),
    Arg::new("speed", ArgKind::Ignored, ""),
];

pub(super) struct VirtioPci;

/// The rings that `port` asks for. The device may allow fewer or smaller ones.
fn sizes(port: &PortConfig) -> QueueSizes {
    let sizes = QueueSizes::of(port, DEFAULT_RING_SIZE);
    QueueSizes { size: sizes.size.min(MAX_RING_SIZE), ..sizes }
}

impl Driver for VirtioPci {
    fn name(&self) -> &'static str {
        "virtio_pci"
    }

    fn arguments(&self) -> &'static [Arg] {
        ARGUMENTS
    }

    fn pci_ids(&self) -> Vec<(u16, u16)> {
        IDS.into()
    }

    fn split(&self, device: DeviceSpec) -> Vec<DeviceSpec> {
        vec![card::name_by_address(self.name(), device)]
    }

    fn needs(&self, args: &Args, port: &PortConfig) -> Result<Needs> {
        function(args)?;
        Ok(card::with_contiguous_buffers(sizes(port).needs(port, Features::RINGS), args))
    }

    fn memory(&self, _: &Args, port: &PortConfig, _: &Needs) -> usize {
        sizes(port).memory()
    }

    fn node(&self, args: &Args) -> Option<u32> {
        function(args).ok()?.node()
    }

    fn is_exclusive(&self) -> bool {
        true
    }

    fn open(&self, args: &Args, host: &mut Host) -> Result<Box<dyn Device>> {
        let function = function(args)?;
        if !self.claims_pci(function.address()) {
            return Err(card::not_ours(&function, "a virtio network device"));
        }
        Ok(Box::new(VirtioPciDevice::open(&function, card::protection(args), host)?))
    }
}
