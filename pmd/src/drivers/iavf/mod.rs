//! `net_iavf`: a virtual function (VF) of Intel's 700 and 800 series, over VFIO.
//!
//! A VF has few `registers`. All else it asks of the driver of its physical function (PF), in `virtchnl` messages that a
//! `channel` passes through the `admin_queue`. `device` starts it, with a `filter` and `rss`. The descriptors are in `rx`
//! and `tx`, with vector code in `avx2`.
//!
//! Each step names its source in Linux's `drivers/net/ethernet/intel`: `iavf` for the VF, and `i40e` and `ice` for the PFs.

mod admin_queue;
#[cfg(target_arch = "x86_64")]
mod avx2;
mod channel;
mod counters;
mod device;
mod filter;
mod queues;
mod registers;
mod rss;
mod rx;
mod tx;
mod vector;
mod virtchnl;

use device::IavfDevice;

use crate::driver::pci::Function;
use crate::driver::{Arg, Args, Device, Driver, Host, Needs};
use crate::drivers::common::card::{self, DESCRIPTOR_LEN, DEV, NO_IOMMU, RxRing, ring_size};
use crate::{DeviceSpec, PortConfig, Result};

const INTEL: u16 = 0x8086;
/// The IDs in `iavf_devids.h`.
const MODELS: [(u16, &str); 4] =
    [(0x154c, "700 series"), (0x1571, "700 series"), (0x37cd, "X722"), (0x1889, "adaptive")];
/// More need other messages, which Linux's PFs do not take.
const MAX_QUEUES: u16 = 16;
/// What the longest frame leaves, with its CRC and two tags.
const MAX_MTU: u16 = 9702;

fn model_of(function: &Function) -> Option<&'static str> {
    let ids = function.ids()?;
    MODELS.iter().find_map(|&(id, name)| (ids == (INTEL, id)).then_some(name))
}

pub(super) struct Iavf;

impl Driver for Iavf {
    fn name(&self) -> &'static str {
        "iavf"
    }

    fn arguments(&self) -> &'static [Arg] {
        &[DEV, NO_IOMMU]
    }

    fn pci_ids(&self) -> Vec<(u16, u16)> {
        MODELS.map(|(id, _)| (INTEL, id)).into()
    }

    fn split(&self, device: DeviceSpec) -> Vec<DeviceSpec> {
        vec![card::name_by_address(self.name(), device)]
    }

    fn needs(&self, args: &Args, port: &PortConfig) -> Result<Needs> {
        card::function(args).and(card::check_limits(port, MAX_MTU))?;
        // Software's parent reads one queue as fast as several.
        let rx_queues = if port.rx_queues <= MAX_QUEUES { port.rx_queues } else { 1 };
        let tx_queues = port.tx_queues.min(MAX_QUEUES);
        let needs = Needs {
            follows_rss: rx_queues == port.rx_queues
                && port.toeplitz().is_none_or(|it| rss::can_follow(&it)),
            annotates: true,
            negotiates: true,
            rx_packets: usize::from(rx_queues) * ring_size(port.rx_depth),
            tx_packets: usize::from(tx_queues) * ring_size(port.tx_depth),
            ..Needs::queues(rx_queues, tx_queues)
        };
        Ok(card::with_contiguous_buffers(needs, args))
    }

    fn memory(&self, _: &Args, _: &PortConfig, needs: &Needs) -> usize {
        needs.rx_packets * rx::Ring::DESCRIPTOR_LEN
            + needs.tx_packets * DESCRIPTOR_LEN
            + admin_queue::MEMORY
    }

    fn node(&self, args: &Args) -> Option<u32> {
        card::function(args).ok()?.node()
    }

    fn is_exclusive(&self) -> bool {
        true
    }

    fn open(&self, args: &Args, host: &mut Host) -> Result<Box<dyn Device>> {
        let function = card::function(args)?;
        let model = model_of(&function).ok_or_else(|| {
            card::not_ours(&function, "a virtual function of Intel's 700 or 800 series")
        })?;
        Ok(Box::new(IavfDevice::open(&function, model, card::protection(args), host)?))
    }
}
