//! One port of a ConnectX, from the control thread's side.

mod card;
mod counters;
mod flow_type;
mod flows;
mod netdev;
mod parents;
mod patterns;
mod priority;
mod queues;
mod rewrites;
mod rules;
mod vf_filter;

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use card::Card;
pub(super) use card::{ports_at, probe};
use counters::Counters;
use flows::Flows;
use netdev::Netdev;
use parents::RxQueueSet;
use pollmode_verbs::{
    Datapath, Direct, EthernetSender, Event, MemoryRegion, Mlx4Direct, ObjectId, RingShape,
    SenderShape, Syndromes, ThroughMlx4, ThroughVerbs, VfAddress,
};
use queues::{QueueHealth, RxQueue, TxQueue};
use rules::Rules;
use vf_filter::VfFilter;

use super::tuning::Asked;
use super::{DEV, PORT, TIMESTAMPS, may_be_direct, needs_direct};
use crate::driver::{
    Args, Device, DeviceCounters, FilterBy, FlowTable, Health, Queues, Setup, Status,
};
use crate::{Error, MacFilter, PortConfig, Result, Rss, logging};

/// mlx5 copies this much of each frame into its request, and refuses a shorter one.
const SHORTEST_FRAME: usize = 18;
/// mlx5 carries frames this much longer than the MTU: a header and one tag (`MLX5E_ETH_HARD_MTU` in Linux).
const MLX5_OVERHEAD: usize = 18;
/// Up to here a frame and its request fill two cache lines, and copying beats a second read by the device.
const INLINE_FRAME: usize = 92;
/// The size of a send ring's blocks on mlx5, and the most that a packet is given.
const BLOCK: usize = 64;
const MOST_BLOCKS: usize = 8;
/// The bytes of a request before its data segments, and of each of those (`mlx5_calc_send_wqe` in rdma-core).
const REQUEST_HEADERS: usize = 48;
const SEGMENT: usize = 16;
/// A chain may always have this many segments before it is copied.
const FEWEST_TX_SEGMENTS: usize = 4;
/// At 400 Gb/s, a 32-bit count of frames takes seven seconds to wrap.
const SAMPLE_PERIOD: Duration = Duration::from_secs(1);

pub(super) struct ConnectX {
    name: String,
    port: u8,
    /// With direct rings, the count of their error completions.
    direct: Option<Arc<Syndromes>>,
    stamps: bool,
    asked: Asked,
    running: Option<Running>,
    vf_filter: VfFilter,
    vf_address: VfAddress,
    card: Card,
    /// The card has failed or was removed, and must be opened anew.
    is_gone: bool,
    link_up: bool,
    filter: MacFilter,
    counters: Counters,
    sampled: Instant,
    past_recoveries: u64,
}

struct Running {
    flows: Flows,
    rules: Rules,
    /// What the parents and the queues were made for.
    rss: Rss,
    strips_vlan: bool,
    queues: Vec<MonitoredQueue>,
    active_rx_queues: u16,
    /// The longest MTU that the receive queues have room for.
    mtu: u16,
    must_restart: bool,
}

struct MonitoredQueue {
    id: ObjectId,
    health: Arc<QueueHealth>,
    /// Its count of recoveries at the last check.
    seen: u64,
}

impl ConnectX {
    pub(super) fn open(args: &Args) -> Result<Self> {
        let (name, port) =
            (args.text(&DEV).unwrap_or_default(), args.number(&PORT).unwrap_or(1) as u8);
        let card = Card::open(name, port)?;
        let direct = match may_be_direct(args).then(|| card::check_direct(&card.context, args)) {
            Some(Ok(())) => Some(Arc::default()),
            Some(Err(error)) if needs_direct(args) => return Err(error.into()),
            _ => None,
        };
        let datapath = if direct.is_some() { "direct rings" } else { "verbs" };
        logging::info!("`{name}` is driven through {datapath}");
        let asked = Asked::from(args);
        if !asked.is_default() && (direct.is_none() || card.capabilities.is_mlx4()) {
            logging::warn!("`{name}` ignores the arguments that tune the direct rings of mlx5");
        }
        let mut counters = Counters::default();
        counters.sample(&card);
        counters.read(&card);
        Ok(Self {
            name: name.to_owned(),
            port,
            direct,
            stamps: args.is_on(&TIMESTAMPS),
            asked,
            running: None,
            vf_filter: VfFilter::default(),
            vf_address: VfAddress::default(),
            link_up: card.context.port(port)?.active,
            card,
            is_gone: false,
            filter: MacFilter::default(),
            counters,
            sampled: Instant::now(),
            past_recoveries: 0,
        })
    }

    /// The shapes of the queues, on an interface with this MTU.
    fn shapes(&self, setup: Setup<'_>, mtu: u16) -> Result<(RingShape, SenderShape)> {
        let longest = PortConfig { mtu: Some(mtu), ..PortConfig::default() }.longest_frame();
        let (limits, room) = (&self.card.capabilities, setup.pool.config().data_room());
        let (rx_depth, tx_depth) =
            (super::rx_depth(setup.port, self.direct.is_some()), setup.port.effective_tx_depth());
        // A work queue's sizes are rounded up to powers of two.
        let [deepest, most_segments] = [limits.receive.requests, limits.receive.segments]
            .map(|limit| 1 << limit.max(1).ilog2());
        // `ThroughMlx4` takes one of a send request's entries.
        let most_segments = most_segments.min(limits.send.segments - usize::from(limits.is_mlx4()));
        let segments = longest.div_ceil(room);
        let tx_segments = segments.max(FEWEST_TX_SEGMENTS).min(most_segments);
        let mut inline = if self.direct.is_some() { 0 } else { INLINE_FRAME };
        // On mlx5 the limit is one of blocks, and the provider gives each request as many as the longest may need.
        let request = REQUEST_HEADERS + (SEGMENT * tx_segments).max(size_of::<u32>() + inline);
        let blocks = if limits.is_mlx5() { request.div_ceil(BLOCK).next_power_of_two() } else { 1 };
        for (side, depth, most) in
            [("receive", rx_depth, deepest), ("transmit", tx_depth, deepest / blocks)]
        {
            if depth > most {
                let deep = Error::config(format!(
                    "a {side} queue cannot be {depth} packets deep on this device"
                ));
                return Err(deep.with_remedy(format!("ask for at most {most}")));
            }
        }
        if segments > most_segments {
            let small = Error::config(format!(
                "a frame of {longest} bytes takes {segments} buffers, and the device allows {most_segments}"
            ));
            return Err(small.with_remedy("use larger buffers"));
        }
        // The pool was sized for the port's MTU. If the interface's is larger, fewer frames fit.
        let budget = rx_depth * setup.port.longest_frame().div_ceil(room);
        let requests = (budget / segments).clamp(1, rx_depth);
        if requests < rx_depth {
            logging::warn!(
                "the interface of `{}` lets in frames of {longest} bytes, so each receive queue holds {requests} and not {rx_depth}; give the port that MTU, or lower the interface's",
                self.name
            );
        }
        let allowed = if setup.port.mtu.is_some() { setup.port.longest_frame() } else { longest };
        // The card drops a longer frame, and reports success.
        let carried = if limits.is_mlx5() { usize::from(mtu) + MLX5_OVERHEAD } else { longest };
        if self.direct.is_some() && limits.is_mlx5() {
            // This only sizes the ring.
            let blocks = (deepest / tx_depth.next_power_of_two()).min(MOST_BLOCKS);
            let tuning = self.asked.tuning(setup.port.tx_queues, limits.part);
            inline = tuning.longest_inline().min((blocks - 1) * BLOCK);
        }
        let sending = SenderShape {
            requests: tx_depth,
            segments: tx_segments,
            inline,
            shortest: SHORTEST_FRAME,
            longest: allowed.min(carried),
        };
        Ok((RingShape { requests, segments }, sending))
    }

    fn make_queues(&mut self, path: &impl Datapath, setup: Setup<'_>) -> Result<Queues> {
        // There is room for any frame that the interface lets in.
        let mtu = self.status().mtu.max(setup.port.mtu).unwrap_or(PortConfig::DEFAULT_MTU);
        let (rx_shape, tx_shape) = self.shapes(setup, mtu)?;
        // Only now: with an MTU that the queues cannot have, the port could never start again.
        if let Some(netdev) = &mut self.card.netdev {
            netdev.start(setup.port.mtu)?;
        }

        let region = MemoryRegion::new(&self.card.domain, setup.pool)?;
        let (rx_queues, children) =
            RxQueueSet::new(path, &self.card, self.port, &region, setup.port, rx_shape)?;
        let (parents, active) = rx_queues.parents(setup.port)?;
        let senders = (0..setup.port.tx_queues)
            .map(|_| EthernetSender::new(path, &region, self.port, tx_shape))
            .collect::<Result<Vec<_>, _>>()?;
        // Last, so that no frame comes before there are buffers for it.
        let mut flows = Flows::new(parents, &self.card);
        self.vf_filter.admit(&self.card, &self.filter)?;
        flows.apply(&self.filter).inspect_err(|_| self.vf_filter.withdraw())?;

        let (mut queues, mut monitored) = (Queues::default(), Vec::new());
        let mut monitor = |id| {
            Arc::clone(
                &monitored.push_mut(MonitoredQueue { id, health: Arc::default(), seen: 0 }).health,
            )
        };
        for receiver in children {
            queues.rx.push(Box::new(RxQueue { health: monitor(receiver.id()), receiver }));
        }
        for sender in senders {
            let (health, fills_checksums) =
                (monitor(sender.id()), self.card.capabilities.checksum_offload);
            queues.tx.push(Box::new(TxQueue { sender, health, fills_checksums }));
        }
        if active > 1 && active < setup.port.rx_queues {
            logging::warn!(
                "`{}` spreads over a power of two of queues: the card itself uses {active} of the {}",
                self.name,
                setup.port.rx_queues
            );
        }
        monitored.iter().for_each(|queue| queue.health.publish(self.link_up));
        self.running = Some(Running {
            flows,
            rules: Rules::new(
                rx_queues,
                &self.card,
                self.direct.is_some() && setup.needs.annotates,
            ),
            rss: setup.port.rss.clone(),
            strips_vlan: path.strips_vlan(),
            queues: monitored,
            active_rx_queues: active,
            mtu,
            must_restart: false,
        });
        Ok(queues)
    }

    fn take_events(&mut self) {
        while let Some(event) = self.card.context.next_event() {
            match (event, &mut self.running) {
                (Event::DeviceFailed, _) => {
                    logging::warn!(
                        "`{}` has failed or was removed; its port resumes if it comes back",
                        self.name
                    );
                    self.is_gone = true;
                }
                (Event::CompletionQueueFailed(_), Some(running)) => running.must_restart = true,
                (Event::QueueFailed(id), Some(running)) => {
                    // A queue that has recovered since the last look saw this failure for itself.
                    for queue in running.queues.iter().filter(|queue| queue.id == id) {
                        queue.health.recoveries_due.store(queue.seen + 1, Ordering::Relaxed);
                    }
                }
                _ => {}
            }
        }
    }

    /// A card that has come back counts from 0, which must not be taken for a wrap.
    fn sample(&mut self) {
        self.sampled = Instant::now();
        if !self.is_gone {
            self.counters.sample(&self.card);
        }
    }

    fn recoveries(&self) -> u64 {
        let queues = self.running.iter().flat_map(|running| &running.queues);
        self.past_recoveries + queues.map(|queue| queue.health.recoveries.get()).sum::<u64>()
    }
}

impl Device for ConnectX {
    fn card(&mut self) -> Option<String> {
        self.card.netdev.as_ref()?.interface.card()
    }

    fn status(&mut self) -> Status {
        let interface = self.card.netdev.as_ref().and_then(Netdev::status);
        Status {
            mtu: interface.and_then(|status| status.mtu),
            // Verbs has only InfiniBand's rates, to which the kernel rounds an Ethernet link's.
            link_speed: interface.and_then(|status| status.link_speed),
            link_duplex: interface.and_then(|status| status.link_duplex),
            link_up: self.link_up && !self.is_gone,
            removed: self.is_gone,
            node: self.card.node,
            datapath: Some(if self.direct.is_some() { "direct" } else { "verbs" }),
            active_rx_queues: self.running.as_ref().map(|running| running.active_rx_queues),
            ..Status::up(self.card.mac)
        }
    }

    fn start(&mut self, setup: Setup<'_>) -> Result<Queues> {
        // Pending events are about queues that no longer exist, or say that the card is gone.
        self.take_events();
        if self.is_gone {
            (self.card, self.is_gone) = (Card::open(&self.name, self.port)?, false);
            self.counters.rebase(&self.card);
        }
        if let Some(netdev) = &mut self.card.netdev {
            netdev.take_over(setup.handover, setup.port.mtu);
        }
        if self.card.capabilities.is_mlx4() {
            self.vf_address.set(self.filter.mac.unwrap_or(self.card.mac));
            let vf_address = self.card.is_vf.then(|| self.vf_address.clone());
            return match self.direct.clone() {
                Some(syndromes) => self.make_queues(&Mlx4Direct { syndromes, vf_address }, setup),
                None => self.make_queues(&ThroughMlx4 { vf_address }, setup),
            };
        }
        let Some(syndromes) = self.direct.clone() else {
            return self.make_queues(&ThroughVerbs, setup);
        };
        let strips_vlan = setup.port.strip_vlan && self.card.capabilities.strips_vlan;
        let tuning = self.asked.tuning(setup.port.tx_queues, self.card.capabilities.part);
        if self.asked.has_unused_lengths(tuning) {
            logging::warn!(
                "`{}` has too few transmit queues to copy packets into requests; lower `txqs_min_inline`",
                self.name
            );
        }
        self.make_queues(&Direct { syndromes, strips_vlan, stamps: self.stamps, tuning }, setup)
    }

    fn stop(&mut self) {
        self.past_recoveries = self.recoveries();
        self.running = None;
        self.vf_filter.withdraw();
        if let Some(netdev) = &mut self.card.netdev {
            netdev.stop();
        }
    }

    fn set_filter(&mut self, filter: &MacFilter) -> Result<FilterBy> {
        let by = flows::check(filter, self.card.capabilities.is_mlx4())?;
        if let Some(running) = &mut self.running {
            self.vf_filter.admit(&self.card, filter)?;
            if let Err(error) = running.flows.apply(filter) {
                return self.vf_filter.admit(&self.card, &self.filter).and(Err(error));
            }
        }
        self.filter = filter.clone();
        self.vf_address.set(filter.mac.unwrap_or(self.card.mac));
        Ok(by)
    }

    fn adjust(&mut self, port: &PortConfig) -> Result<Health> {
        let Some(running) = &mut self.running else { return Ok(Health::Good) };
        // Software can strip what the device does not, but cannot tell which type a stripped tag had.
        if (running.strips_vlan && !port.strip_vlan) || !running.rules.rx_queues.supports(port) {
            return Ok(Health::Restart);
        }
        if running.rss != port.rss {
            let (parents, active) = running.rules.rx_queues.parents(port)?;
            running.flows.move_to(&parents, &self.filter)?;
            (running.rss, running.active_rx_queues) = (port.rss.clone(), active);
        }
        Ok(Health::Good)
    }

    fn flow_table(&mut self) -> Option<&mut dyn FlowTable> {
        Some(&mut self.running.as_mut()?.rules)
    }

    fn counters(&mut self) -> DeviceCounters {
        self.sample();
        let mut counters = self.counters.read(&self.card);
        counters.extra.push(("queue_recoveries".to_owned(), self.recoveries()));
        counters.extra.extend(self.direct.iter().flat_map(|syndromes| syndromes.counts()));
        counters
    }

    fn service(&mut self) -> Result<Health> {
        self.take_events();
        if self.sampled.elapsed() > SAMPLE_PERIOD {
            self.sample();
        }
        // Queried each time, so that a lost event cannot leave the link state wrong.
        self.link_up = self.card.context.port(self.port).map_or(self.link_up, |port| port.active);
        let interface_mtu = self.status().mtu;
        let Some(running) = &mut self.running else { return Ok(Health::Good) };
        for queue in &mut running.queues {
            queue.seen = queue.health.recoveries.get();
            queue.health.publish(self.link_up);
            running.must_restart |= queue.health.broken.load(Ordering::Relaxed);
        }
        let restart = running.must_restart || self.is_gone || interface_mtu > Some(running.mtu);
        Ok(if restart { Health::Restart } else { Health::Good })
    }
}
