//! The card. It is reset at each start, and again before its memory is freed.
#![expect(unsafe_code, reason = "the card writes into buffers")]

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::counters::Counters;
use super::model::Model;
#[allow(clippy::wildcard_imports, reason = "it uses most of them")]
use super::registers::*;
use super::rx::Receiver;
use super::{filter, phy, tx};
use crate::driver::pci::Function;
use crate::driver::vfio::{MsixVector, PciDevice, Protection};
use crate::driver::{
    Device, DeviceCounters, Duplex, FilterBy, Health, Host, Queues, Setup, Status,
};
use crate::drivers::common::card::{
    self, DEFAULT_MTU, DESCRIPTOR_LEN, Lent, Sender, Shared, ring_size,
};
use crate::drivers::common::frame::Mtu;
use crate::drivers::common::rate_limited_log::RateLimitedLog;
use crate::header::MacAddr;
use crate::{Error, MacFilter, PortConfig, Result};

/// The card takes the longest frames that it can, so that those over the MTU are counted one by one.
const LONGEST_FRAME: u32 = 0x2600;
/// SRRCTL's bits. The low ones have the size of a buffer, in KiB.
const ADVANCED_DESCRIPTORS: u32 = 1 << 25;
const DROP_WHEN_FULL: u32 = 1 << 31;
/// When to fetch descriptors, as Linux has it. Each is written back at once, so no frame waits for a timer.
const RX_THRESHOLDS: u32 = 8 | 8 << 8;
const TX_THRESHOLDS: u32 = 8 | 1 << 8;
/// A transmit queue that has not moved for this long has hung.
const TX_TIMEOUT: Duration = Duration::from_secs(5);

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
    mtu: u16,
    /// The head of each transmit ring, and when that last moved or the ring was empty.
    tx_progress: Vec<(u32, Instant)>,
}

impl IgbDevice {
    pub(super) fn open(
        function: &Function,
        model: Model,
        protection: Protection,
        host: &mut Host,
    ) -> Result<Self> {
        let pci = PciDevice::open(function, protection, host)?;
        let registers = Registers::new(pci.map_bar(0)?)?;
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

    fn bring_up(&mut self, Setup { port, needs, pool, .. }: Setup<'_>) -> Result<Queues> {
        let buffer_kib = (pool.config().data_room() / 1024).min(16);
        if buffer_kib == 0 {
            return Err(Error::config("the card needs buffers with room for 1024 bytes")
                .with_remedy("make the pool's buffers larger"));
        }
        let registers = self.registers.clone();
        reset(&registers)?;
        let shared = Shared::new(pool, self.pci.map_pool(pool)?);
        let (rx_queues, mtu) = (needs.rx_queues, port.mtu.unwrap_or(DEFAULT_MTU));
        let tx_progress = vec![(0, Instant::now()); needs.tx_queues.into()];
        self.running = Some(Running { shared: Arc::clone(&shared), rx_queues, mtu, tx_progress });

        registers.update(CTRL_EXT, CTRL_EXT_DRV_LOAD, CTRL_EXT_DRV_LOAD);
        registers.update(CTRL, CTRL_SLU | CTRL_FORCED | CTRL_FLOW_CONTROL, CTRL_SLU);
        phy::power_up(&registers, self.model)?;
        registers.write(RCTL, RCTL_BAM | RCTL_LPE | RCTL_SECRC);
        registers.write(RLPML, LONGEST_FRAME);
        registers.write(RXCSUM, RXCSUM_ALL);
        // Parsing IPv6's extension headers has an erratum (`igb_rx_fifo_flush_82575`).
        registers.update(RFCTL, RFCTL_IPV6_EX_DIS, RFCTL_IPV6_EX_DIS);
        filter::admit(&registers, &self.filter, self.mac);
        self.apply_settings(port, rx_queues);
        let mut vectors = self.set_up_interrupts(rx_queues)?.into_iter();
        // A reset enables the first queue of each kind, with no ring.
        [rx_queue(0), tx_queue(0)].into_iter().for_each(|start| registers.disable_queue(start));
        // SAFETY: the card is told only of rings that `shared` keeps, and of buffers that its `access` keeps. `stop`
        // frees those only once the card is reset or its DMA is disabled.
        unsafe { self.pci.enable_dma()? };

        let ring = |start, depth, thresholds| -> Result<(Lent, usize)> {
            let size = ring_size(depth);
            let ring = shared.lend(self.pci.alloc_dma(size * DESCRIPTOR_LEN, 128)?);
            registers.enable_queue(start, ring.address(), size * DESCRIPTOR_LEN, thresholds)?;
            Ok((ring, size))
        };
        let (mut queues, mtu) = (Queues::default(), Mtu(Some(mtu)));
        registers.update(TCTL, TCTL_EN | TCTL_PSP, TCTL_EN | TCTL_PSP);
        self.counters.restart(&registers);
        for number in 0..needs.tx_queues.into() {
            let ring = ring(tx_queue(number), port.tx_depth, TX_THRESHOLDS)?;
            let ring = tx::Ring::new(&registers, number, ring);
            queues.tx.push(Box::new(Sender::new(&shared, ring, ring_size(port.tx_depth), mtu)));
        }
        for number in 0..rx_queues.into() {
            // Otherwise a full queue would hold up the others.
            let when_full = if rx_queues > 1 { DROP_WHEN_FULL } else { 0 };
            registers.write(
                rx_queue(number) + queue::SRRCTL,
                ADVANCED_DESCRIPTORS | when_full | buffer_kib as u32,
            );
            let ring = ring(rx_queue(number), port.rx_depth, RX_THRESHOLDS)?;
            queues.rx.push(Box::new(Receiver::new(
                (&shared, &registers),
                number,
                ring,
                buffer_kib * 1024,
                mtu,
                vectors.next(),
            )));
        }
        if rx_queues > 0 {
            registers.update(RCTL, RCTL_EN, RCTL_EN);
        }
        self.read_link();
        Ok(queues)
    }

    /// Gives each receive queue the vector of its own number, while there are any (`igb_configure_msix`).
    fn set_up_interrupts(&self, rx_queues: u16) -> Result<Vec<MsixVector>> {
        let vectors = self.pci.enable_msix(rx_queues)?;
        self.registers.write(GPIE, GPIE_MSIX);
        for number in 0..vectors.len() {
            let (register, shift) = self.model.vector_field(number);
            self.registers.update(
                IVAR + 4 * register,
                0xff << shift,
                (IVAR_VALID | number as u32) << shift,
            );
        }
        for register in [EIAC, EIAM] {
            self.registers.write(register, (1 << vectors.len()) - 1);
        }
        Ok(vectors)
    }

    fn apply_settings(&self, port: &PortConfig, rx_queues: u16) {
        filter::spread(&self.registers, port.toeplitz().as_ref(), rx_queues);
        self.registers.update(CTRL, CTRL_VME, if port.strip_vlan { CTRL_VME } else { 0 });
    }

    /// The status register, unless the card has gone. The queues learn of the link from this.
    fn read_link(&self) -> Option<u32> {
        let status = Some(self.registers.read(STATUS)).filter(|&status| status != u32::MAX);
        if let Some(running) = &self.running {
            running
                .shared
                .is_link_up
                .store(status.is_some_and(|status| status & STATUS_LU != 0), Relaxed);
        }
        status
    }
}

impl Running {
    fn fault(&mut self, registers: &Registers) -> Option<&'static str> {
        let Shared { is_link_up, alarm, .. } = &*self.shared;
        if let Some(fault) = alarm.fault() {
            return Some(fault);
        } else if registers.read(TCTL) & TCTL_EN == 0 {
            return Some("it was reset");
        }
        for (number, (last_head, moved)) in self.tx_progress.iter_mut().enumerate() {
            let [head, tail] =
                [queue::HEAD, queue::TAIL].map(|at| registers.read(tx_queue(number) + at));
            if std::mem::replace(last_head, head) != head
                || head == tail
                || !is_link_up.load(Relaxed)
            {
                *moved = Instant::now();
            } else if moved.elapsed() > TX_TIMEOUT {
                return Some("a transmit queue has hung");
            }
        }
        None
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
        let status = self.read_link();
        let link = status.filter(|status| self.running.is_some() && status & STATUS_LU != 0);
        Status {
            link_up: link.is_some(),
            link_speed: link
                .map(|status| [10, 100, 1000, 1000][(status >> STATUS_SPEED_SHIFT) as usize % 4]),
            link_duplex: link
                .map(|status| if status & STATUS_FD == 0 { Duplex::Half } else { Duplex::Full }),
            mtu: Some(self.running.as_ref().map_or(DEFAULT_MTU, |running| running.mtu)),
            removed: status.is_none(),
            node: self.node,
            ..Status::up(self.mac)
        }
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
        if self.read_link().is_none() {
            return Err(card::has_gone(&self.function));
        }
        let Some(running) = &mut self.running else { return Ok(Health::Good) };
        // They stick at 32 bits.
        self.counters.read(&self.registers, running.rx_queues);
        let Some(fault) = running.fault(&self.registers) else { return Ok(Health::Good) };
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
