//! A virtual function of an 82576 or an I350. It is reset at each start, and again before its memory is freed.
#![expect(unsafe_code, reason = "the card writes into buffers")]

use std::sync::Arc;

use super::mailbox::{Kind, Mailbox};
use super::model::Model;
use super::registers::{CTRL, CTRL_RST, EIMC, queue, rx_queue, tx_queue};
use super::rx::Tags;
use super::vf_filter::Granted;
use super::{link, queues};
use crate::driver::pci::Function;
use crate::driver::vfio::{PciDevice, Protection};
use crate::driver::{Device, DeviceCounters, FilterBy, Health, Host, Queues, Setup, Status};
use crate::drivers::common::card::vf::Backoff;
use crate::drivers::common::card::{self, Registers, Shared};
use crate::drivers::common::rate_limited_log::RateLimitedLog;
use crate::header::MacAddr;
use crate::{MacFilter, PortConfig, Result, logging};

/// The length of its BAR.
const END: usize = 0x4000;

pub(super) struct VfDevice {
    running: Option<Running>,
    mailbox: Mailbox,
    registers: Registers,
    pci: PciDevice,
    function: Function,
    model: Model,
    mac: MacAddr,
    node: Option<u32>,
    filter: MacFilter,
    has_warned: bool,
    missed: u64,
    faults: u64,
    backoff: Backoff,
    log: RateLimitedLog,
}

struct Running {
    shared: Arc<Shared>,
    granted: Granted,
    /// Where the registers of one of its queues begin. A reset disables that.
    queue: Option<usize>,
}

impl VfDevice {
    pub(super) fn open(
        function: &Function,
        model: Model,
        protection: Protection,
        host: &mut Host,
    ) -> Result<Self> {
        let pci = PciDevice::open(function, protection, host)?;
        let registers = Registers::new(pci.map_bar(0)?, END)?;
        let mut device = Self {
            running: None,
            mailbox: Mailbox::new(&registers),
            registers,
            pci,
            function: function.clone(),
            model,
            mac: host.spare_mac(),
            node: function.node(),
            filter: MacFilter::default(),
            has_warned: false,
            missed: 0,
            faults: 0,
            backoff: Backoff::default(),
            log: RateLimitedLog::new(function.to_string()),
        };
        device.greet().map(|_| device)
    }

    /// Resets the function, and takes any address that its PF has for it.
    fn greet(&mut self) -> Result<Option<MacAddr>> {
        self.backoff.check()?;
        self.reset();
        let given = self.backoff.note(self.mailbox.greet(), &mut self.log)?;
        // The PF remembers the last address that we chose.
        self.mac = given.filter(|&given| Some(given) != self.filter.mac).unwrap_or(self.mac);
        Ok(given)
    }

    /// Stops its queues and masks its interrupts.
    fn reset(&self) {
        self.registers.write(EIMC, u32::MAX);
        self.registers.write(CTRL, CTRL_RST);
    }

    fn bring_up(&mut self, setup @ Setup { needs, pool, .. }: Setup<'_>) -> Result<Queues> {
        let given = self.greet()?;
        let mut granted = Granted::new(&mut self.mailbox, given)?;
        self.mailbox.ask(Kind::LongestFrame, 0, &[queues::LONGEST_FRAME])?;
        let admitted = granted.admit(&mut self.mailbox, &self.filter, self.mac);
        admitted.inspect_err(|_| granted.withdraw(&mut self.mailbox))?;
        let swaps_local = self.model == Model::I350Vf;
        let tags = Tags::Restore { has_own_vlans: Arc::clone(&granted.has_own_vlans), swaps_local };
        let shared = Shared::new(pool, self.pci.map_pool(pool)?);
        let queue = [(needs.rx_queues, rx_queue(0)), (needs.tx_queues, tx_queue(0))]
            .into_iter()
            .find_map(|(count, start)| (count > 0).then_some(start));
        self.running = Some(Running { shared: Arc::clone(&shared), granted, queue });
        // Reading clears it.
        self.registers.read(rx_queue(0) + queue::DROPS);
        // SAFETY: the card is told only of rings that `shared` keeps, and of buffers that its `access` keeps. `stop`
        // frees those only once its DMA is disabled.
        unsafe { self.pci.enable_dma()? };
        let queues =
            queues::start((&self.pci, &self.registers, &shared), self.model, setup, &tags)?;
        self.read_link();
        Ok(queues)
    }

    fn read_link(&self) -> Status {
        link::read(&self.registers, self.running.as_ref().map(|it| &*it.shared), self.mac)
    }

    fn count_drops(&mut self) {
        let drops = self.registers.read(rx_queue(0) + queue::DROPS);
        if self.running.is_some() && drops != u32::MAX {
            self.missed += u64::from(drops);
        }
    }
}

impl Device for VfDevice {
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
        self.count_drops();
        let Some(running) = self.running.take() else { return };
        running.granted.withdraw(&mut self.mailbox);
        self.reset();
        if let Err(error) = self.pci.disable_dma() {
            self.log.warn("its buffers are given up, since it may still use them", &error);
            return std::mem::forget(running);
        }
        self.pci.disable_msix();
        // SAFETY: its DMA was stopped above.
        unsafe { running.shared.access.end() };
    }

    fn set_filter(&mut self, filter: &MacFilter) -> Result<FilterBy> {
        if let Some(Running { granted, .. }) = &mut self.running {
            granted
                .admit(&mut self.mailbox, filter, self.mac)
                .inspect_err(|_| drop(granted.admit(&mut self.mailbox, &self.filter, self.mac)))?;
        }
        if filter.promiscuous && !std::mem::replace(&mut self.has_warned, true) {
            logging::warn!(
                "{} is a virtual function that cannot be promiscuous: it gets only the addresses and VLANs that its port lists, broadcast and multicast",
                self.function
            );
        }
        self.filter = filter.clone();
        // The card hashes groups.
        Ok(FilterBy::Software)
    }

    /// Software does RSS, and strips tags.
    fn adjust(&mut self, _: &PortConfig) -> Result<Health> {
        Ok(Health::Good)
    }

    fn counters(&mut self) -> DeviceCounters {
        self.count_drops();
        DeviceCounters {
            missed: Some(self.missed),
            extra: vec![("device_faults".into(), self.faults)],
        }
    }

    fn service(&mut self) -> Result<Health> {
        card::check_present(&self.pci, self.read_link().removed)?;
        self.count_drops();
        let Some(running) = &self.running else { return Ok(Health::Good) };
        let is_disabled = |start| self.registers.read(start + queue::CONTROL) & queue::ENABLE == 0;
        let was_reset = self.mailbox.is_forgotten() || running.queue.is_some_and(is_disabled);
        let Some(fault) = running.shared.service().or(was_reset.then_some("it was reset")) else {
            return Ok(Health::Good);
        };
        self.log.warn("restarting it", &fault);
        self.faults += 1;
        Ok(Health::Restart)
    }
}

impl Drop for VfDevice {
    fn drop(&mut self) {
        self.stop();
    }
}
