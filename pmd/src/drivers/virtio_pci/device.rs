//! The device. It is reset and set up at each start, and reset again before its memory is freed.

use super::registers::Registers;
use super::running::Running;
use crate::driver::pci::Function;
use crate::driver::vfio::{PciDevice, Protection};
use crate::driver::{Device, DeviceCounters, FilterBy, Health, Host, Queues, Setup, Status};
use crate::drivers::common::card;
use crate::drivers::common::rate_limited_log::RateLimitedLog;
use crate::drivers::common::virtio::{Features, check_buffers};
use crate::header::MacAddr;
use crate::{Error, MacFilter, PortConfig, Result};

/// On x86, the fences between CPUs order a real device's accesses too.
const ORDERING: Features =
    if cfg!(target_arch = "x86_64") { Features::ORDER_PLATFORM } else { Features::empty() };
const WANTED: Features = Features::RINGS
    .union(Features::MTU)
    .union(Features::MAC)
    .union(Features::STATUS)
    .union(Features::CTRL_VQ)
    .union(Features::CTRL_RX)
    .union(Features::CTRL_MAC_ADDR)
    .union(Features::MQ)
    .union(Features::SPEED_DUPLEX)
    .union(Features::ACCESS_PLATFORM)
    .union(ORDERING);

pub(super) struct VirtioPciDevice {
    running: Option<Running>,
    registers: Registers,
    pci: PciDevice,
    features: Features,
    mac: MacAddr,
    node: Option<u32>,
    filter: MacFilter,
    log: RateLimitedLog,
    faults: u64,
    /// The frames that stops have left in the receive and the transmit rings.
    left_in_rings: [u64; 2],
}

impl VirtioPciDevice {
    pub(super) fn open(
        function: &Function,
        protection: Protection,
        host: &mut Host,
    ) -> Result<Self> {
        let pci = PciDevice::open(function, protection, host)?;
        let registers = Registers::find(&pci)?;
        let mut features = registers.negotiate(WANTED)?;
        if !features.contains(Features::CTRL_VQ) {
            features -= Features::MQ | Features::CTRL_RX | Features::CTRL_MAC_ADDR;
        }
        if protection == Protection::Iommu && !features.contains(Features::ACCESS_PLATFORM) {
            // It would take our addresses for physical ones, and write there.
            let bypass = Error::runtime(format!("{function} goes round the IOMMU"));
            return Err(bypass.with_remedy("give it `iommu_platform=on,disable-legacy=on` in QEMU"));
        }
        Ok(Self {
            running: None,
            mac: registers.mac(features).unwrap_or(host.spare_mac()),
            registers,
            pci,
            features,
            node: function.node(),
            filter: MacFilter::default(),
            log: RateLimitedLog::new(function.to_string()),
            faults: 0,
            left_in_rings: [0; 2],
        })
    }

    fn bring_up(&mut self, setup: Setup<'_>) -> Result<Queues> {
        self.features = self.registers.negotiate(self.features)?;
        // To accept a card's MTU is to promise buffers for it (section 5.1.4.2).
        let is_too_long = |mtu| {
            let port = PortConfig { mtu: Some(mtu), ..PortConfig::default() };
            check_buffers(&port, setup.pool, self.features).is_err()
        };
        if self.registers.mtu(self.features).is_some_and(is_too_long) {
            self.features = self.registers.negotiate(self.features - Features::MTU)?;
        }
        let (running, queues) = Running::new(setup)?;
        self.running.insert(running).bring_up(&self.pci, &self.registers, self.features, setup)?;
        self.program_filter(&self.filter.clone())?;
        Ok(queues)
    }

    fn program_filter(&mut self, filter: &MacFilter) -> Result<()> {
        if filter.promiscuous && !self.features.contains(Features::CTRL_RX) {
            self.log.warn(
                "it may drop frames for other addresses",
                &"it cannot be made promiscuous; give it `ctrl_rx=on`",
            );
        }
        let control = self.running.as_mut().and_then(|running| running.control.as_mut());
        control.map_or(Ok(()), |control| control.set_filter(filter, filter.mac.unwrap_or(self.mac)))
    }
}

impl Device for VirtioPciDevice {
    fn status(&mut self) -> Status {
        let link_up = self.running.is_some() && self.registers.is_link_up(self.features);
        let mode = self.registers.link_mode(self.features).filter(|_| link_up).unwrap_or_default();
        Status {
            link_up,
            link_speed: mode.speed,
            link_duplex: mode.duplex,
            mtu: self.registers.mtu(self.features),
            node: self.node,
            datapath: Some(self.features.datapath()),
            ..Status::up(self.mac)
        }
    }

    fn start(&mut self, setup: Setup<'_>) -> Result<Queues> {
        self.bring_up(setup).inspect_err(|_| self.stop())
    }

    fn stop(&mut self) {
        let Some(running) = self.running.take() else { return };
        // Either of these stops its DMA.
        if let (Err(error), Err(_)) = (self.registers.reset(), self.pci.disable_dma()) {
            self.log.warn("its buffers are given up, since it may still use them", &error);
            return std::mem::forget(running);
        }
        self.pci.disable_msix();
        #[expect(unsafe_code, reason = "frees the buffers that the device had")]
        // SAFETY: its DMA was stopped above.
        let left = unsafe { running.free() };
        for (total, left) in self.left_in_rings.iter_mut().zip(left) {
            *total += left as u64;
        }
    }

    fn set_filter(&mut self, filter: &MacFilter) -> Result<FilterBy> {
        if let Err(error) = self.program_filter(filter) {
            let _ = self.program_filter(&self.filter.clone());
            return Err(error);
        }
        self.filter = filter.clone();
        // The specification lets a device pass more than it was asked to.
        Ok(FilterBy::Software)
    }

    fn counters(&mut self) -> DeviceCounters {
        let [rx, tx] = self.left_in_rings;
        let extra =
            [("device_faults", self.faults), ("rx_left_in_rings", rx), ("tx_left_in_rings", tx)];
        // Only the host counts the frames that found no buffer.
        DeviceCounters {
            missed: None,
            extra: extra.map(|(name, count)| (name.to_owned(), count)).into(),
        }
    }

    fn service(&mut self) -> Result<Health> {
        card::check_present(&self.pci, false)?;
        let Some(running) = &self.running else { return Ok(Health::Good) };
        let is_stuck = running.control.as_ref().is_some_and(|control| control.is_stuck);
        let fault = match running.alarm.fault() {
            Some(fault) => fault,
            None if is_stuck => "its control queue is stuck",
            None if self.registers.needs_reset() => "it asks for a reset",
            None => return Ok(Health::Good),
        };
        self.log.warn("restarting it", &fault);
        self.faults += 1;
        Ok(Health::Restart)
    }
}

impl Drop for VirtioPciDevice {
    fn drop(&mut self) {
        self.stop();
    }
}
