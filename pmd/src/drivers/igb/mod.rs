//! `net_igb`: Intel's 82576, I350, I210 and I211, and the virtual functions of the first two, over VFIO.
//!
//! `device` resets a card and starts it, through its `registers`, `phy` and `filter`. `vf` does that for a virtual
//! function, through its `mailbox`. Both have `queues`, with the descriptors of `rx` and `tx`.
//! Each step names its source in Linux's `drivers/net/ethernet/intel`.

mod counters;
mod device;
mod filter;
mod link;
mod mailbox;
mod model;
mod phy;
mod queues;
mod registers;
mod rx;
mod tx;
mod vf;
mod vf_filter;

use device::IgbDevice;
use model::Model;
use vf::VfDevice;

use crate::driver::{Arg, Args, Device, Driver, Host, Needs};
use crate::drivers::common::card::{self, DESCRIPTOR_LEN, DEV, NO_IOMMU, ring_size};
use crate::{DeviceSpec, PortConfig, Result};

const MAX_MTU: u16 = 9216;

pub(super) struct Igb;

impl Driver for Igb {
    fn name(&self) -> &'static str {
        "igb"
    }

    fn arguments(&self) -> &'static [Arg] {
        &[DEV, NO_IOMMU]
    }

    fn pci_ids(&self) -> Vec<(u16, u16)> {
        Model::ids().map(|(ids, _)| ids).collect()
    }

    fn split(&self, device: DeviceSpec) -> Vec<DeviceSpec> {
        vec![card::name_by_address(self.name(), device)]
    }

    fn needs(&self, args: &Args, port: &PortConfig) -> Result<Needs> {
        card::check_limits(port, MAX_MTU)?;
        let most = Model::of(&card::function(args)?).unwrap_or(Model::I82576).queues();
        let table_len = port.toeplitz().and_then(|rss| rss.table).map_or(0, |table| table.len());
        let follows_rss = port.rx_queues <= most && table_len <= filter::TABLE_LEN;
        // Software's parent reads one queue as fast as several.
        let rx_queues = if follows_rss { port.rx_queues } else { port.rx_queues.min(1) };
        let tx_queues = port.tx_queues.min(most);
        let needs = Needs {
            follows_rss,
            annotates: true,
            rx_packets: usize::from(rx_queues) * ring_size(port.rx_depth),
            tx_packets: usize::from(tx_queues) * ring_size(port.tx_depth),
            ..Needs::queues(rx_queues, tx_queues)
        };
        Ok(card::with_contiguous_buffers(needs, args))
    }

    fn memory(&self, _: &Args, _: &PortConfig, needs: &Needs) -> usize {
        (needs.rx_packets + needs.tx_packets) * DESCRIPTOR_LEN
    }

    fn node(&self, args: &Args) -> Option<u32> {
        card::function(args).ok()?.node()
    }

    fn is_exclusive(&self) -> bool {
        true
    }

    fn open(&self, args: &Args, host: &mut Host) -> Result<Box<dyn Device>> {
        let function = card::function(args)?;
        let model = Model::of(&function)
            .ok_or_else(|| card::not_ours(&function, "an 82576, I350, I210 or I211 for copper"))?;
        let protection = card::protection(args);
        Ok(if model.is_virtual() {
            Box::new(VfDevice::open(&function, model, protection, host)?)
        } else {
            Box::new(IgbDevice::open(&function, model, protection, host)?)
        })
    }
}
