//! The function. It is reset when it stops, before its memory is freed, and each start greets the PF anew.
#![expect(unsafe_code, reason = "the card writes into buffers")]

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::admin_queue::AdminQueue;
use super::channel::Channel;
use super::counters::Counters;
use super::filter::{self, Granted};
use super::registers::{END, RESET_STATE, is_out_of_reset};
use super::virtchnl::Features;
use super::{queues, rss};
use crate::base::lock::lock;
use crate::driver::pci::Function;
use crate::driver::vfio::{PciDevice, Protection};
use crate::driver::{
    Capabilities, Device, DeviceCounters, FilterBy, Health, Host, Needs, Queues, Setup, Status,
};
use crate::drivers::common::card::vf::{self, Backoff};
use crate::drivers::common::card::{self, Registers, Shared, retry_for};
use crate::drivers::common::rate_limited_log::RateLimitedLog;
use crate::header::MacAddr;
use crate::{MacFilter, PortConfig, Result, logging};

/// How long one attempt waits for a reset to end. That of the whole card takes longer, and so several attempts.
const RESET_TIME: Duration = Duration::from_secs(2);
/// A function reads as all ones during a reset too, so it has gone only once it has for this long.
const LONGEST_ABSENCE: Duration = Duration::from_secs(5);

pub(super) struct IavfDevice {
    running: Option<Running>,
    /// While there is one, the function can reach memory.
    channel: Option<Arc<Mutex<Channel>>>,
    registers: Registers,
    pci: PciDevice,
    function: Function,
    model: &'static str,
    mac: MacAddr,
    node: Option<u32>,
    filter: MacFilter,
    has_warned: bool,
    /// Whether its queues may still point at memory that was freed. Its DMA must then stay off.
    is_unreset: bool,
    /// The pairs of queues that it had before we asked for more, and the most that we have asked for.
    requested: Option<(u16, u16)>,
    absent_since: Option<Instant>,
    counters: Counters,
    backoff: Backoff,
    log: RateLimitedLog,
}

struct Running {
    shared: Arc<Shared>,
    granted: Granted,
    rx_queues: u16,
}

impl IavfDevice {
    pub(super) fn open(
        function: &Function,
        model: &'static str,
        protection: Protection,
        host: &mut Host,
    ) -> Result<Self> {
        let pci = PciDevice::open(function, protection, host)?;
        let mut device = Self {
            running: None,
            channel: None,
            registers: Registers::new(pci.map_bar(0)?, END)?,
            pci,
            function: function.clone(),
            model,
            mac: host.spare_mac(),
            node: function.node(),
            filter: MacFilter::default(),
            has_warned: false,
            is_unreset: false,
            requested: None,
            absent_since: None,
            counters: Counters::default(),
            backoff: Backoff::default(),
            log: RateLimitedLog::new(function.to_string()),
        };
        device.connect().map(|_| device)
    }

    /// The channel to the PF. It is a new one if the function was reset.
    fn connect(&mut self) -> Result<Arc<Mutex<Channel>>> {
        if let Some(channel) = self.channel.as_ref().filter(|channel| !lock(channel).is_over()) {
            return Ok(Arc::clone(channel));
        }
        self.backoff.check()?;
        let start = Instant::now();
        let outcome = loop {
            self.reset();
            // The card may end a reset before the PF does, which then resets the admin queue again or ignores us.
            match self.greet() {
                Err(_) if start.elapsed() < RESET_TIME && self.is_reset() => {}
                outcome => break outcome.inspect_err(|_| self.reset()),
            }
        };
        self.backoff.note(outcome, &mut self.log)
    }

    fn is_reset(&self) -> bool {
        self.channel.as_ref().is_some_and(|channel| lock(channel).is_over())
    }

    fn greet(&mut self) -> Result<Arc<Mutex<Channel>>> {
        if self.is_unreset {
            self.pci.reset()?;
            self.is_unreset = false;
        }
        retry_for(RESET_TIME, || is_out_of_reset(self.registers.read(RESET_STATE)).then_some(()))
            .ok_or_else(vf::no_answer)?;
        let channel =
            Arc::new(Mutex::new(Channel::new(AdminQueue::new(&self.pci, &self.registers)?)));
        self.channel = Some(Arc::clone(&channel));
        // SAFETY: the card is told only of memory that `channel` and `running` keep, and `reset` frees that only once
        // its DMA is disabled.
        unsafe { self.pci.enable_dma()? };
        lock(&channel).greet()?;
        let given = MacAddr(lock(&channel).resources.mac);
        // The PF remembers the last address that we chose.
        if given != MacAddr::default() && !given.is_multicast() && Some(given) != self.filter.mac {
            self.mac = given;
        }
        Ok(channel)
    }

    /// Resets the function, which has the PF forget its settings, and frees all that it could reach.
    fn reset(&mut self) {
        let Some(channel) = self.channel.take() else { return };
        let running = self.running.take();
        // Some hypervisors do not pass on the kernel's reset.
        let ask_pf = || {
            // SAFETY: nothing that the card was told of has been freed yet.
            unsafe { self.pci.enable_dma() }.is_ok() && lock(&channel).reset()
        };
        self.is_unreset = self.pci.reset().is_err() && !ask_pf();
        self.pci.disable_msix();
        if let (true, Err(error)) = (self.is_unreset, self.pci.disable_dma()) {
            self.log.warn("its buffers are given up, since it may still use them", &error);
            return std::mem::forget((channel, running));
        }
        // SAFETY: its DMA was stopped above.
        running.inspect(|running| unsafe { running.shared.access.end() });
    }

    fn bring_up(&mut self, setup @ Setup { port, needs, pool, .. }: Setup<'_>) -> Result<Queues> {
        let channel = self.connect()?;
        let (shared, mut granted) =
            (Shared::new(pool, self.pci.map_pool(pool)?), Granted::default());
        {
            let channel = &mut *lock(&channel);
            granted.set_stripping(channel, port.strip_vlan)?;
            rss::spread(channel, port.toeplitz().as_ref(), needs.rx_queues)?;
            granted.admit(channel, &self.filter, self.mac)?;
            self.counters.restart(channel)?;
        }
        let rx_queues = needs.rx_queues;
        self.running = Some(Running { shared: Arc::clone(&shared), granted, rx_queues });
        let queues = queues::start((&self.pci, &self.registers, &shared), &channel, setup)?;
        self.read_link();
        Ok(queues)
    }

    /// The link's speed in Mbit/s, while it is up. The queues learn of the link from this.
    fn read_link(&self) -> Option<u32> {
        // The PF's events must be read even while it is stopped, or they would fill the admin queue.
        let (link, running) = (lock(self.channel.as_ref()?).link(), self.running.as_ref()?);
        running.shared.is_link_up.store(link.is_some(), Relaxed);
        link
    }

    fn read_counters(&mut self) {
        let (Some(channel), Some(_)) = (&self.channel, &self.running) else { return };
        let channel = &mut *lock(channel);
        if let Err(error) = self.counters.read(channel)
            && !channel.is_over()
        {
            self.log.warn("its counts of drops are out of date", &error);
        }
    }

    fn has_gone(&mut self) -> bool {
        let is_absent = self.registers.read(RESET_STATE) == u32::MAX;
        self.absent_since = is_absent.then(|| self.absent_since.unwrap_or_else(Instant::now));
        self.absent_since.is_some_and(|since| since.elapsed() > LONGEST_ABSENCE)
    }
}

impl Device for IavfDevice {
    fn status(&mut self) -> Status {
        let speed = self.read_link();
        Status {
            link_up: speed.is_some(),
            link_speed: speed.filter(|&speed| speed > 0),
            removed: self.has_gone(),
            node: self.node,
            ..Status::up(self.mac)
        }
    }

    fn card(&mut self) -> Option<String> {
        Some(format!("Intel {} virtual function at {}", self.model, self.function.address()))
    }

    fn capabilities(&mut self, wanted: &Needs) -> Result<Capabilities> {
        let (channel, wanted) = (self.connect()?, wanted.rx_queues.max(wanted.tx_queues));
        let resources = lock(&channel).resources;
        let (original, asked) = self.requested.unwrap_or((resources.pairs.get(), 0));
        if wanted > resources.pairs.get().max(asked) && resources.has(Features::REQUEST_QUEUES) {
            self.requested = Some((original, wanted));
            lock(&channel).request_queues(wanted);
        }
        drop(channel);
        let resources = lock(&*self.connect()?).resources;
        let pairs = resources.pairs.get();
        Ok(Capabilities::new(pairs, pairs, rss::is_offered(&resources)))
    }

    fn start(&mut self, setup: Setup<'_>) -> Result<Queues> {
        self.bring_up(setup).inspect_err(|_| self.reset())
    }

    fn stop(&mut self) {
        self.read_counters();
        self.reset();
    }

    fn set_filter(&mut self, filter: &MacFilter) -> Result<FilterBy> {
        if let (Some(channel), Some(Running { granted, .. })) = (&self.channel, &mut self.running) {
            let channel = &mut *lock(channel);
            granted
                .admit(channel, filter, self.mac)
                .inspect_err(|_| drop(granted.admit(channel, &self.filter, self.mac)))?;
        }
        // A function is not told whether it is trusted, and its request succeeds either way.
        if (filter.promiscuous || filter.all_multicast)
            && !std::mem::replace(&mut self.has_warned, true)
        {
            logging::warn!(
                "{} is a virtual function, so it gets other addresses' frames only if its physical function trusts it: `ip link set PF vf N trust on`",
                self.function
            );
        }
        self.filter = filter.clone();
        Ok(filter::applied_by(filter))
    }

    fn adjust(&mut self, port: &PortConfig) -> Result<Health> {
        if let (Some(channel), Some(running)) = (&self.channel, &mut self.running) {
            let channel = &mut *lock(channel);
            let outcome = rss::spread(channel, port.toeplitz().as_ref(), running.rx_queues)
                .and_then(|()| running.granted.set_stripping(channel, port.strip_vlan));
            // A restart undoes whatever part the PF has taken.
            return Ok(if outcome.is_ok() { Health::Good } else { Health::Restart });
        }
        Ok(Health::Good)
    }

    fn counters(&mut self) -> DeviceCounters {
        self.read_counters();
        self.counters.totals()
    }

    fn service(&mut self) -> Result<Health> {
        let has_gone = self.has_gone();
        card::check_present(&self.pci, has_gone)?;
        self.read_link();
        if self.counters.is_due() {
            self.read_counters();
        }
        let Some(running) = &self.running else { return Ok(Health::Good) };
        let reset = self.is_reset().then_some("its physical function has reset it");
        let Some(fault) = reset.or(running.shared.service()) else { return Ok(Health::Good) };
        self.log.warn("restarting it", &fault);
        self.counters.faults += 1;
        Ok(Health::Restart)
    }
}

impl Drop for IavfDevice {
    fn drop(&mut self) {
        self.stop();
        // The PF would keep the further queues from its other functions.
        if let Some((original, _)) = self.requested
            && let Ok(channel) = self.connect()
        {
            lock(&channel).request_queues(original);
        }
        self.reset();
    }
}
