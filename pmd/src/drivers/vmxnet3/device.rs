//! The card. It is reset when it is opened, and before its memory is freed.
#![expect(unsafe_code, reason = "the card writes into buffers")]

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::completions::Completions;
use super::config::{Config, DATA_LEN, Rings};
use super::registers::{Command, INTERRUPT_MASKS, Registers, TX_PRODUCERS};
use super::rx::Receiver;
use super::{rss, rx_ring_sizes, tx};
use crate::driver::pci::Function;
use crate::driver::vfio::{PciDevice, Protection};
use crate::driver::{
    Capabilities, Device, DeviceCounters, FilterBy, Health, Host, Needs, Queues, Setup, Status,
};
use crate::drivers::common::card::{
    self, DEFAULT_MTU, DESCRIPTOR_LEN, Lent, Sender, Shared, ring_size,
};
use crate::drivers::common::frame::Mtu;
use crate::drivers::common::rate_limited_log::RateLimitedLog;
use crate::header::MacAddr;
use crate::{Error, MacFilter, PortConfig, Result, RssConfig};

const RING_ALIGN: usize = 512;
/// The card takes no lower MTU. Software holds frames to the port's own.
const MIN_MTU: u16 = 60;
/// The events that say that a queue has stopped.
const QUEUE_ERRORS: u32 = 0b11;

pub(super) struct Vmxnet3Device {
    running: Option<Running>,
    registers: Registers,
    pci: PciDevice,
    has_rss: bool,
    mac: MacAddr,
    node: Option<u32>,
    filter: MacFilter,
    /// The card's counts up to the last stop.
    past_losses: [u64; 4],
    faults: u64,
    log: RateLimitedLog,
}

struct Running {
    shared: Arc<Shared>,
    config: Config,
    rx_queues: u16,
    rss: Option<RssConfig>,
}

/// A queue's rings, with their sizes.
type Allocated = [(Lent, usize); 3];

fn describe(rings: &Allocated) -> Rings {
    rings.each_ref().map(|(memory, size)| (memory.address(), *size))
}

fn spreading(port: &PortConfig, rx_queues: u16) -> Option<RssConfig> {
    port.toeplitz().filter(|_| rx_queues > 1)
}

impl Vmxnet3Device {
    pub(super) fn open(
        function: &Function,
        protection: Protection,
        has_rss: Option<bool>,
        host: &mut Host,
    ) -> Result<Self> {
        let pci = PciDevice::open(function, protection, host)?;
        let registers = Registers::map(&pci)?;
        registers.choose_revision()?;
        registers.reset();
        Ok(Self {
            running: None,
            has_rss: has_rss.unwrap_or(!registers.is_qemu()),
            mac: registers.permanent_address(),
            registers,
            pci,
            node: function.node(),
            filter: MacFilter::default(),
            past_losses: [0; _],
            faults: 0,
            log: RateLimitedLog::new(function.to_string()),
        })
    }

    fn bring_up(&mut self, Setup { port, needs, pool, .. }: Setup<'_>) -> Result<Queues> {
        let shared = Shared::new(pool, self.pci.map_pool(pool)?);
        let ring = |size: usize, entry_len: usize| -> Result<(Lent, usize)> {
            Ok((shared.lend(self.pci.alloc_dma(size * entry_len, RING_ALIGN)?), size))
        };
        let (tx_size, [heads, bodies]) = (ring_size(port.tx_depth), rx_ring_sizes(port));
        // The card needs a queue each way, whether or not the port uses it.
        let tx = (0..needs.tx_queues.max(1))
            .map(|_| {
                Ok([
                    ring(tx_size, DESCRIPTOR_LEN)?,
                    ring(tx_size, DATA_LEN)?,
                    ring(tx_size, DESCRIPTOR_LEN)?,
                ])
            })
            .collect::<Result<Vec<Allocated>>>()?;
        let rx = (0..needs.rx_queues.max(1))
            .map(|_| {
                Ok([
                    ring(heads, DESCRIPTOR_LEN)?,
                    ring(bodies, DESCRIPTOR_LEN)?,
                    ring(heads + bodies, DESCRIPTOR_LEN)?,
                ])
            })
            .collect::<Result<Vec<Allocated>>>()?;
        let vectors = self.pci.enable_msix(rx.len() as u16 + 1)?;
        let (mtu, vector_count) = (port.mtu.unwrap_or(DEFAULT_MTU), vectors.len().max(1));
        let [tx_rings, rx_rings] =
            [&tx, &rx].map(|all| all.iter().map(describe).collect::<Vec<_>>());
        let (rx_queues, rss) = (needs.rx_queues, spreading(port, needs.rx_queues));
        let described =
            rss.as_ref().map(|rss| rss::describe(&self.pci, rss, rx_queues)).transpose()?;
        let mut config = Config::new(
            &self.pci,
            &tx_rings,
            &rx_rings,
            described,
            mtu.max(MIN_MTU),
            vector_count as u8,
        )?;
        config.set_stripping(port.strip_vlan);

        let mut queues = Queues::default();
        for (number, [(memory, size), _, (completions, _)]) in
            tx.into_iter().enumerate().take(needs.tx_queues.into())
        {
            let ring = tx::Ring {
                shared: Arc::clone(&shared),
                memory,
                size,
                completions: Completions::new(completions, size),
                producer: self.registers.of_queue(TX_PRODUCERS, number),
                published: 0,
                done: 0,
            };
            queues.tx.push(Box::new(Sender::new(&shared, ring, size, Mtu(Some(mtu)))));
        }
        // Queues that shared a vector would mask it for each other.
        let has_vectors = vectors.len() >= rx.len();
        let receiver = |(number, [heads, bodies, (completions, size)]): (usize, Allocated)| {
            Receiver::new(
                (&shared, &self.registers, &config.queues),
                number,
                [heads, bodies],
                Completions::new(completions, size),
                Mtu(Some(mtu)),
                has_vectors.then(|| vectors[number].clone()),
            )
        };
        let receivers: Vec<_> =
            rx.into_iter().take(rx_queues.into()).enumerate().map(receiver).collect();
        config.set_filter(Some(&self.filter).filter(|_| rx_queues > 0));
        self.registers.set_config_address(config.address());
        self.running = Some(Running { shared, config, rx_queues, rss });
        // SAFETY: the card is told only of rings and buffers that `running` keeps, and `stop` frees those only once the
        // card is reset or its DMA is disabled.
        unsafe { self.pci.enable_dma()? };
        if self.registers.command(Command::Activate) != 0 {
            return Err(Error::runtime("the card refuses its settings")
                .with_remedy("try the default depths and MTU, and look at the hypervisor's log"));
        }
        (0..vector_count)
            .for_each(|vector| self.registers.of_queue(INTERRUPT_MASKS, vector).write(1));
        for receiver in receivers {
            receiver.announce_buffers();
            queues.rx.push(Box::new(receiver));
        }
        self.program_filter();
        self.read_link();
        Ok(queues)
    }

    fn program_filter(&mut self) {
        let Some(running) = &mut self.running else { return };
        running.config.set_filter(Some(&self.filter).filter(|_| running.rx_queues > 0));
        self.registers.set_address(self.filter.mac.unwrap_or(self.mac));
        self.registers.command(Command::UpdateVlanFilters);
        self.registers.command(Command::UpdateRxMode);
    }

    /// The link's speed in Mbit/s, while it is up. The queues learn of the link from this.
    fn read_link(&self) -> Option<u32> {
        let (running, link) = (self.running.as_ref()?, self.registers.command(Command::GetLink));
        let is_up = link & 1 != 0 && link != u32::MAX;
        running.shared.is_link_up.store(is_up, Relaxed);
        is_up.then_some(link >> 16)
    }

    fn losses(&self) -> [u64; 4] {
        let Some(running) = &self.running else { return self.past_losses };
        self.registers.command(Command::GetStats);
        let losses = running.config.queues.losses();
        std::array::from_fn(|nth| self.past_losses[nth].saturating_add(losses[nth]))
    }
}

impl Device for Vmxnet3Device {
    fn status(&mut self) -> Status {
        let speed = self.read_link();
        Status {
            link_up: speed.is_some(),
            link_speed: speed,
            removed: self.registers.has_gone(),
            node: self.node,
            ..Status::up(self.mac)
        }
    }

    fn capabilities(&mut self, _: &Needs) -> Result<Capabilities> {
        Ok(Capabilities { has_rss: self.has_rss, ..Capabilities::UNLIMITED })
    }

    fn start(&mut self, setup: Setup<'_>) -> Result<Queues> {
        self.bring_up(setup).inspect_err(|_| self.stop())
    }

    fn stop(&mut self) {
        self.past_losses = self.losses();
        let Some(running) = self.running.take() else { return };
        self.registers.reset();
        // A card that has gone took no command.
        if let Err(error) = self.pci.disable_dma()
            && self.registers.has_gone()
        {
            self.log.warn("its buffers are given up, since it may still use them", &error);
            return std::mem::forget(running);
        }
        self.pci.disable_msix();
        // SAFETY: its DMA was stopped above.
        unsafe { running.shared.access.end() };
    }

    fn set_filter(&mut self, filter: &MacFilter) -> Result<FilterBy> {
        self.filter = filter.clone();
        self.program_filter();
        // A virtual switch may pass more than it was asked to.
        Ok(FilterBy::Software)
    }

    fn adjust(&mut self, port: &PortConfig) -> Result<Health> {
        if let Some(running) = &mut self.running {
            if running.rss != spreading(port, running.rx_queues) {
                return Ok(Health::Restart);
            }
            running.config.set_stripping(port.strip_vlan);
            self.registers.command(Command::UpdateFeatures);
        }
        Ok(Health::Good)
    }

    fn counters(&mut self) -> DeviceCounters {
        let [missed, errors @ ..] = self.losses();
        let errors =
            ["rx_card_errors", "tx_card_errors", "tx_card_discards"].into_iter().zip(errors);
        let extra = errors.chain([("device_faults", self.faults)]);
        DeviceCounters {
            missed: Some(missed),
            extra: extra.map(|(name, count)| (name.to_owned(), count)).collect(),
        }
    }

    fn service(&mut self) -> Result<Health> {
        card::check_present(&self.pci, self.registers.has_gone())?;
        self.read_link();
        let Some(running) = &self.running else { return Ok(Health::Good) };
        let events = running.config.events();
        if events != 0 {
            self.registers.acknowledge(events);
        }
        let fault = if let Some(fault) = running.shared.service() {
            fault
        } else if events & QUEUE_ERRORS != 0 {
            "it has stopped a queue"
        } else {
            return Ok(Health::Good);
        };
        self.log.warn("restarting it", &fault);
        self.faults += 1;
        Ok(Health::Restart)
    }
}

impl Drop for Vmxnet3Device {
    fn drop(&mut self) {
        self.stop();
    }
}
