//! `net_vmxnet3`: the card of a `VMware` guest, over VFIO, in revision 1 of its interface.
//!
//! `device` describes the rings in a `config` and activates them, through its `registers`. The queues are in `rx` and
//! `tx`. The layouts are those of `vmxnet3_defs.h`, in Linux and in DPDK.

mod completions;
mod config;
mod device;
mod registers;
mod rss;
mod rx;
mod tx;

use device::Vmxnet3Device;

use crate::driver::{Arg, ArgKind, Args, Device, Driver, Host, Needs};
use crate::drivers::common::card::{self, DEFAULT_MTU, DESCRIPTOR_LEN, DEV, NO_IOMMU, ring_size};
use crate::{DeviceSpec, PortConfig, Result};

const IDS: (u16, u16) = (0x15ad, 0x07b0);
const MAX_MTU: u16 = 9000;
/// In each direction.
const MAX_QUEUES: u16 = 8;

const RSS: Arg =
    Arg::new("rss", ArgKind::Switch, "let the card spread frames; by default on, but for QEMU's");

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
        &[DEV, NO_IOMMU, RSS]
    }

    fn pci_ids(&self) -> Vec<(u16, u16)> {
        vec![IDS]
    }

    fn split(&self, device: DeviceSpec) -> Vec<DeviceSpec> {
        vec![card::name_by_address(self.name(), device)]
    }

    fn needs(&self, args: &Args, port: &PortConfig) -> Result<Needs> {
        card::function(args).and(card::check_limits(port, MAX_MTU))?;
        // The card takes a power of two.
        let tx_queues = port.tx_queues.min(MAX_QUEUES).checked_ilog2().map_or(0, |log| 1 << log);
        let follows_rss = port.rx_queues.is_power_of_two()
            && port.rx_queues <= MAX_QUEUES
            && port.toeplitz().is_none_or(|it| rss::can_follow(&it));
        let rx_queues = if follows_rss { port.rx_queues } else { port.rx_queues.min(1) };
        let needs = Needs {
            follows_rss,
            negotiates: rx_queues > 1,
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
        if function.ids() != Some(IDS) {
            return Err(card::not_ours(&function, "a vmxnet3"));
        }
        let has_rss = args.is_given(&RSS).then(|| args.is_on(&RSS));
        Ok(Box::new(Vmxnet3Device::open(&function, card::protection(args), has_rss, host)?))
    }
}
