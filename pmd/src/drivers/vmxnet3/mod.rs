//! `net_vmxnet3`: the card of a `VMware` guest, over VFIO, in revision 1 of its interface.
//!
//! `device` describes the rings in a `config` and activates them, through its `registers`. The queues are in `rx` and
//! `tx`. The layouts are those of `vmxnet3_defs.h`, in Linux and in DPDK.

mod completions;
mod config;
mod device;
mod registers;
mod rx;
mod tx;

use device::Vmxnet3Device;

use crate::driver::pci::Function;
use crate::driver::{Arg, Args, Device, Driver, Host, Needs};
use crate::drivers::common::card::{self, DEFAULT_MTU, DESCRIPTOR_LEN, DEV, NO_IOMMU, ring_size};
use crate::{DeviceSpec, Error, PortConfig, Result};

const IDS: (u16, u16) = (0x15ad, 0x07b0);
const MAX_MTU: u16 = 9000;
const MAX_TX_QUEUES: u16 = 8;

fn is_vmxnet3(function: &Function) -> bool {
    function.vendor().zip(function.device()) == Some(IDS)
}

/// The descriptors for the first buffers of frames, and for their further ones.
fn rx_ring_sizes(port: &PortConfig) -> [usize; 2] {
    let heads = ring_size(port.rx_depth);
    [heads, if port.mtu > Some(DEFAULT_MTU) { heads } else { 64 }]
}

/// The bit that hands over the descriptor at `position` in a ring of `size`, a power of two. It is 1 on the first lap.
#[inline(always)]
fn generation(position: usize, size: usize) -> u64 {
    u64::from(position & size == 0)
}

pub(super) struct Vmxnet3;

impl Driver for Vmxnet3 {
    fn name(&self) -> &'static str {
        "vmxnet3"
    }

    fn arguments(&self) -> &'static [Arg] {
        &[DEV, NO_IOMMU]
    }

    fn claims_pci(&self, address: &str) -> bool {
        is_vmxnet3(&Function(address.to_owned()))
    }

    fn split(&self, device: DeviceSpec) -> Vec<DeviceSpec> {
        vec![card::name_by_address(self.name(), device)]
    }

    fn needs(&self, args: &Args, port: &PortConfig) -> Result<Needs> {
        card::function(args).and(card::check_mtu(port, MAX_MTU))?;
        // The card takes a power of two.
        let tx_queues = port.tx_queues.min(MAX_TX_QUEUES).checked_ilog2().map_or(0, |log| 1 << log);
        let rx_queues = port.rx_queues.min(1);
        let needs = Needs {
            annotates: true,
            rx_packets: usize::from(rx_queues) * rx_ring_sizes(port).iter().sum::<usize>(),
            tx_packets: usize::from(tx_queues) * ring_size(port.tx_depth),
            ..Needs::queues(rx_queues, tx_queues)
        };
        Ok(card::with_contiguous_buffers(needs, args))
    }

    fn memory(&self, _: &Args, _: &PortConfig, needs: &Needs) -> usize {
        2 * (needs.rx_packets + needs.tx_packets) * DESCRIPTOR_LEN
            + needs.tx_packets * config::DATA_LEN
    }

    fn node(&self, args: &Args) -> Option<u32> {
        card::function(args).ok()?.node()
    }

    fn is_exclusive(&self) -> bool {
        true
    }

    fn open(&self, args: &Args, host: &mut Host) -> Result<Box<dyn Device>> {
        let function = card::function(args)?;
        if !is_vmxnet3(&function) {
            return Err(Error::runtime(format!("{function} is not a vmxnet3"))
                .with_remedy("`pollmode devices` shows how to open each card"));
        }
        Ok(Box::new(Vmxnet3Device::open(&function, card::protection(args), host)?))
    }
}
