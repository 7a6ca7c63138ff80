//! `net_igb`: Intel's 82576, I350, I210 and I211, over VFIO.
//!
//! `device` resets a card and starts it, through its `registers`, `phy` and `filter`. The queues are in `rx` and `tx`.
//! Each step names its source in Linux's `drivers/net/ethernet/intel/igb`.

mod counters;
mod device;
mod filter;
mod model;
mod phy;
mod registers;
mod rx;
mod tx;

use device::IgbDevice;
use model::Model;

use crate::driver::pci::Function;
use crate::driver::{Arg, Args, Device, Driver, Host, Needs};
use crate::drivers::common::card::{self, DESCRIPTOR_LEN, DEV, NO_IOMMU, ring_size};
use crate::{DeviceSpec, Error, PortConfig, Result};

const MAX_MTU: u16 = 9216;

pub(super) struct Igb;

impl Driver for Igb {
    fn name(&self) -> &'static str {
        "igb"
    }

    fn arguments(&self) -> &'static [Arg] {
        &[DEV, NO_IOMMU]
    }

    fn claims_pci(&self, address: &str) -> bool {
        Model::of(&Function(address.to_owned())).is_some()
    }

    fn split(&self, device: DeviceSpec) -> Vec<DeviceSpec> {
        vec![card::name_by_address(self.name(), device)]
    }

    fn needs(&self, args: &Args, port: &PortConfig) -> Result<Needs> {
        card::check_mtu(port, MAX_MTU)?;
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
        let model = Model::of(&function).ok_or_else(|| {
            Error::runtime(format!("{function} is not an 82576, I350, I210 or I211 for copper"))
                .with_remedy("`pollmode devices` shows how to open each card")
        })?;
        Ok(Box::new(IgbDevice::open(&function, model, card::protection(args), host)?))
    }
}
