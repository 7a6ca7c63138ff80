//! The card. It is reset at each start, and again before its memory is freed.
#![expect(unsafe_code, reason = "the card writes into buffers")]

use std::sync::Arc;
use std::time::Duration;

use super::counters::Counters;
use super::model::Model;
#[allow(clippy::wildcard_imports, reason = "it uses most of them")]
use super::registers::*;
use super::rx::Tags;
use super::{filter, link, phy, queues};
use crate::driver::pci::Function;
use crate::driver::vfio::{PciDevice, Protection};
use crate::driver::{Device, DeviceCounters, FilterBy, Health, Host, Queues, Setup, Status};
use crate::drivers::common::card::{self, Registers, Shared, bit};
use crate::drivers::common::rate_limited_log::RateLimitedLog;
use crate::header::MacAddr;
use crate::{Error, MacFilter, PortConfig, Result};

pub(super) struct IgbDevice {
    running: Option<Running>,
    registers: Registers,
    pci: PciDevice,
    function: Function,
    model: Model,
    mac: MacAddr,
    node: Option<u32>,
    filter: MacFilter,
    counters: Counters,
    log: RateLimitedLog,
}

struct Running {
    shared: Arc<Shared>,
    rx_queues: u16,
}

impl IgbDevice {
    pub(super) fn open(
        function: &Function,
        model: Model,
        protection: Protection,
        host: &mut Host,
    ) -> Result<Self> {
        let pci = PciDevice::open(function, protection, host)?;
        let registers = Registers::new(pci.map_bar(0)?, END)?;
        reset(&registers)?;
        if registers.read(CTRL_EXT) & CTRL_EXT_LINK_MODE != 0 {
            return Err(Error::runtime(format!("{function} does not use its own copper PHY"))
                .with_remedy("leave it with Linux's driver, and use `net_af_xdp`"));
        }
        let loaded = filter::permanent_address(&registers);
        let is_blank = loaded == MacAddr::default() || loaded.is_multicast();
        Ok(Self {
            running: None,
            registers,
            pci,
            function: function.clone(),
            model,
            mac: if is_blank { host.spare_mac() } else { loaded },
            node: function.node(),
            filter: MacFilter::default(),
            counters: Counters::new(model),
            log: RateLimitedLog::new(function.to_string()),
        })
    }

    fn bring_up(&mut self, setup @ Setup { port, needs, pool, .. }: Setup<'_>) -> Result<Queues> {
        let registers = self.registers.clone();
        reset(&registers)?;
        let shared = Shared::new(pool, self.pci.map_pool(pool)?);
        let rx_queues = needs.rx_queues;
        self.running = Some(Running { shared: Arc::clone(&shared), rx_queues });

        registers.update(CTRL_EXT, CTRL_EXT_DRV_LOAD, CTRL_EXT_DRV_LOAD);
        registers.update(CTRL, CTRL_SLU | CTRL_FORCED | CTRL_FLOW_CONTROL, CTRL_SLU);
        phy::power_up(&registers, self.model)?;
        registers.write(RCTL, RCTL_BAM | RCTL_LPE | RCTL_SECRC);
        registers.write(RLPML, queues::LONGEST_FRAME);
        registers.write(RXCSUM, RXCSUM_ALL);
        // Parsing IPv6's extension headers has an erratum (`igb_rx_fifo_flush_82575`).
        registers.update(RFCTL, RFCTL_IPV6_EX_DIS, RFCTL_IPV6_EX_DIS);
        filter::admit(&registers, &self.filter, self.mac);
        self.apply_settings(port, rx_queues);
        registers.write(GPIE, GPIE_MSIX);
        // A reset enables the first queue of each kind, with no ring.
        [rx_queue(0), tx_queue(0)].into_iter().for_each(|start| queues::disable(&registers, start));
        // SAFETY: the card is told only of rings that `shared` keeps, and of buffers that its `access` keeps. `stop`
        // frees those only once the card is reset or its DMA is disabled.
        unsafe { self.pci.enable_dma()? };

        registers.update(TCTL, TCTL_EN | TCTL_PSP, TCTL_EN | TCTL_PSP);
        self.counters.restart(&registers);
        let queues =
            queues::start((&self.pci, &registers, &shared), self.model, setup, &Tags::Report)?;
        if rx_queues > 0 {
            registers.update(RCTL, RCTL_EN, RCTL_EN);
        }
        self.read_link();
        Ok(queues)
    }

    fn apply_settings(&self, port: &PortConfig, rx_queues: u16) {
        filter::spread(&self.registers, port.toeplitz().as_ref(), rx_queues);
        self.registers.update(CTRL, CTRL_VME, bit(CTRL_VME, port.strip_vlan));
    }

    fn read_link(&self) -> Status {
        link::read(&self.registers, self.running.as_ref().map(|it| &*it.shared), self.mac)
    }
}

/// Stops the card's DMA, and resets all but its PHY (`igb_reset_hw_82575`).
fn reset(registers: &Registers) -> Result<()> {
    registers.update(CTRL, CTRL_GIO_MASTER_DISABLE, CTRL_GIO_MASTER_DISABLE);
    // The reset ends any request that does not end by itself.
    let _ = registers.wait(STATUS, (STATUS_GIO_MASTER_ENABLE, 0), "finish its transfers");
    registers.write(IMC, u32::MAX);
    registers.write(RCTL, 0);
    registers.write(TCTL, TCTL_PSP);
    std::thread::sleep(Duration::from_millis(10));
    registers.update(CTRL, CTRL_RST, CTRL_RST);
    // An I350 does not answer meanwhile (`igb_reset_hw_82580`).
    std::thread::sleep(Duration::from_millis(5));
    registers.wait(CTRL, (CTRL_RST, 0), "reset")?;
    // It loads its settings within 10 ms, and with no EEPROM never says that it has (`igb_get_auto_rd_done`).
    if registers.read(EECD) & EECD_AUTO_RD == 0 {
        std::thread::sleep(Duration::from_millis(20));
    }
    registers.write(IMC, u32::MAX);
    registers.write(EIMC, u32::MAX);
    Ok(())
}

impl Device for IgbDevice {
    fn status(&mut self) -> Status {
        Status { node: self.node, ..self.read_link() }
    }

    fn card(&mut self) -> Option<String> {
        Some(format!("Intel {} at {}", self.model.name(), self.function.address()))
    }

    fn start(&mut self, setup: Setup<'_>) -> Result<Queues> {
        self.bring_up(setup).inspect_err(|_| self.stop())
    }

    fn stop(&mut self) {
        let Some(running) = self.running.take() else { return };
        self.counters.read(&self.registers, running.rx_queues);
        // Either of these stops its DMA.
        if let (Err(error), Err(_)) = (reset(&self.registers), self.pci.disable_dma()) {
            self.log.warn("its buffers are given up, since it may still use them", &error);
            return std::mem::forget(running);
        }
        self.pci.disable_msix();
        // SAFETY: its DMA was stopped above.
        unsafe { running.shared.access.end() };
    }

    fn set_filter(&mut self, filter: &MacFilter) -> Result<FilterBy> {
        self.filter = filter.clone();
        if self.running.is_some() {
            filter::admit(&self.registers, filter, self.mac);
        }
        Ok(filter::applied_by(filter))
    }

    fn adjust(&mut self, port: &PortConfig) -> Result<Health> {
        self.running.iter().for_each(|running| self.apply_settings(port, running.rx_queues));
        Ok(Health::Good)
    }

    fn counters(&mut self) -> DeviceCounters {
        if let Some(running) = &self.running {
            self.counters.read(&self.registers, running.rx_queues);
        }
        self.counters.totals()
    }

    fn service(&mut self) -> Result<Health> {
        card::check_present(&self.pci, self.read_link().removed)?;
        let Some(running) = &self.running else { return Ok(Health::Good) };
        // They stick at 32 bits.
        self.counters.read(&self.registers, running.rx_queues);
        let reset = (self.registers.read(TCTL) & TCTL_EN == 0).then_some("it was reset");
        let Some(fault) = running.shared.service().or(reset) else { return Ok(Health::Good) };
        self.log.warn("restarting it", &fault);
        self.counters.faults += 1;
        Ok(Health::Restart)
    }
}

impl Drop for IgbDevice {
    fn drop(&mut self) {
        self.stop();
    }
}
