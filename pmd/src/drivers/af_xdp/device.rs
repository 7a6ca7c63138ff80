//! All the XDP sockets of one port on one interface.

use std::ops::Range;
use std::os::fd::AsFd;
use std::sync::{Arc, Mutex, Weak};

use super::bpf::Mode;
use super::checksums::Checksums;
use super::queue_set::QueueSet;
use super::redirect::Redirect;
use super::restart::{self, Restart};
use super::rx::Receiver;
use super::socket::{COUNTERS, Rings, Socket, SocketSettings, Umem};
use super::tx::Sender;
use super::{MIN_DEPTH, Options, depth, diagnostics, sizing};
use crate::base::busy_retry::BusyRetry;
use crate::base::lock::lock;
use crate::driver::{
    Capabilities, Device, DeviceCounters, FilterBy, FlowControl, FlowTable, Health, Host, Needs,
    Queues, Setup, Status, WeakMap,
};
use crate::drivers::common::counter_delta::{CardDrops, EthtoolDeltas};
use crate::drivers::common::frame::Mtu;
use crate::drivers::common::interface::{Interface, Snapshot};
use crate::drivers::common::link_state::LinkState;
use crate::drivers::common::packet::InterfaceFilter;
use crate::{MacFilter, Pool, Result, logging};

/// The offloads that take a VLAN tag off before XDP sees the frame.
const TAG_STRIPPING: [&str; 2] = ["rx-vlan-hw-parse", "rx-vlan-stag-hw-parse"];

/// The XDP programs and the UMEMs that the ports of one runtime share.
#[derive(Default)]
struct Shared {
    /// By interface index.
    redirects: WeakMap<i32, Redirect>,
    sockets: Vec<Weak<Socket>>,
    /// The interface and the first queue of each open port whose queues were chosen.
    claims: Vec<Weak<(i32, u32)>>,
    /// The interface and the number of queues of each running port that took all it could.
    leases: Vec<Weak<(i32, u32)>>,
}

pub(super) struct XdpDevice {
    running: Option<Running>,
    interface: Interface,
    options: Options,
    /// Those that it takes, since its last start.
    queues: Range<u32>,
    claim: Option<Arc<(i32, u32)>>,
    /// The first queue that another port had chosen when this one's were negotiated.
    limit: Option<u32>,
    shared: Arc<Mutex<Shared>>,
    seen: Snapshot,
    is_removed: bool,
    node: Option<u32>,
    interface_filter: InterfaceFilter,
    is_isolated: bool,
    has_warned: bool,
    datapath: Option<&'static str>,
    /// The counts of the sockets that were closed.
    past: [u64; COUNTERS.len()],
    ethtool: EthtoolDeltas,
    card_drops: CardDrops,
}

struct Running {
    /// The receivers of a port that only sends. They fill their rings once, and are never polled.
    unread: Vec<Receiver>,
    sockets: Vec<Arc<Socket>>,
    queue_set: QueueSet,
    umem: Umem,
    index: i32,
    /// Whether all that arrives at the card is for this port.
    receives_all: bool,
    _lease: Option<Arc<(i32, u32)>>,
    link_state: Arc<LinkState>,
}

impl XdpDevice {
    pub(super) fn open(name: &str, options: Options, host: &mut Host) -> Result<Self> {
        let (interface, seen) = Interface::open(name)?;
        super::socket::open()?;
        let mut ethtool = EthtoolDeltas::default();
        ethtool.read(Some(&interface), &[""]);
        let shared: Arc<Mutex<Shared>> = Arc::clone(host.shared());
        let claim = options.queues.as_ref().map(|queues| Arc::new((seen.index, queues.start)));
        lock(&shared).claims.retain(|claim| claim.strong_count() > 0);
        lock(&shared).claims.extend(claim.as_ref().map(Arc::downgrade));
        Ok(Self {
            queues: 0..0,
            claim,
            limit: None,
            card_drops: CardDrops::default(),
            running: None,
            node: interface.node(),
            interface,
            options,
            shared,
            seen,
            is_removed: false,
            interface_filter: InterfaceFilter::new()?,
            is_isolated: false,
            has_warned: false,
            datapath: None,
            past: [0; _],
            ethtool,
        })
    }

    fn settings(
        &self,
        queue: u32,
        [rx_depth, tx_depth]: [u32; 2],
        busy_retry: BusyRetry,
    ) -> SocketSettings<'_> {
        let (index, busy_budget) = (self.seen.index.cast_unsigned(), self.options.busy_budget);
        SocketSettings {
            interface: &self.interface,
            index,
            queue,
            fill_depth: sizing::fill_depth(Some(&self.interface), rx_depth),
            rx_depth,
            tx_depth,
            busy_budget,
            busy_retry,
        }
    }

    fn needs_fragments(&self, pool: &Pool) -> bool {
        sizing::longest_frame(&self.seen) > pool.config().data_room()
    }

    fn bind_all(
        &self,
        shared: &mut Shared,
        umem: &Umem,
        depths: [u32; 2],
        busy_retry: BusyRetry,
    ) -> Result<Vec<(Arc<Socket>, Rings)>> {
        shared.sockets.retain(|socket| socket.strong_count() > 0);
        let others = shared.sockets.iter().filter(|_| self.options.shares_umem);
        let other_port = others.filter_map(Weak::upgrade).find(|socket| socket.umem == *umem);
        let mut bound: Vec<(Arc<Socket>, _)> = Vec::new();
        for queue in self.queues.clone() {
            let settings = self.settings(queue, depths, busy_retry);
            let sibling = bound.first().map(|(first, _)| &**first).or(other_port.as_deref());
            let (socket, rings) = match Socket::bind(settings, umem, sibling) {
                // A socket inherits the other port's zero-copy, which this card may lack.
                Err(_) if bound.is_empty() && sibling.is_some_and(|other| other.is_zero_copy) => {
                    Socket::bind(settings, umem, None)?
                }
                outcome => outcome?,
            };
            bound.push((Arc::new(socket), rings));
        }
        if self.options.shares_umem {
            shared.sockets.extend(bound.first().map(|(socket, _)| Arc::downgrade(socket)));
        }
        Ok(bound)
    }

    fn socket_counters(&self) -> [u64; COUNTERS.len()] {
        let sockets = self.running.iter().flat_map(|running| &running.sockets);
        let each = sockets.filter_map(|socket| socket.counters());
        each.fold(self.past, |total, counts| std::array::from_fn(|nth| total[nth] + counts[nth]))
    }

    fn first_claimed(&self) -> u32 {
        let claims: Vec<_> = lock(&self.shared).claims.iter().filter_map(Weak::upgrade).collect();
        claims
            .iter()
            .filter(|claim| claim.0 == self.seen.index)
            .map(|claim| claim.1)
            .min()
            .unwrap_or(u32::MAX)
    }

    /// Gives a port that took all queues the time to restart without those that this one has chosen.
    fn wait_for_leases(&self, busy_retry: BusyRetry) {
        let Some(&(index, first @ 1..)) = self.claim.as_deref() else { return };
        let is_leased = || {
            let mut shared = lock(&self.shared);
            shared.leases.retain(|lease| lease.strong_count() > 0);
            shared
                .leases
                .iter()
                .filter_map(Weak::upgrade)
                .any(|lease| lease.0 == index && lease.1 > first)
        };
        busy_retry.run(is_leased, |&is_leased| is_leased);
    }

    /// The card cannot say for which queue, or for which rule, a frame was.
    fn count_card_drops(&mut self) -> u64 {
        let are_ours = !self.is_isolated && self.running.as_ref().is_some_and(|it| it.receives_all);
        self.card_drops.read(|| self.interface.rx_missed(), are_ours)
    }

    /// Whether the card has released our buffers. It does so some time after the socket closes, and only then can
    /// the queue be bound again.
    fn has_released(&self, umem: Umem) -> bool {
        let umem = Umem { force_copy: true, ..umem };
        let is_free = |queue| {
            Socket::bind(self.settings(queue, [MIN_DEPTH; 2], BusyRetry::On), &umem, None).is_ok()
        };
        self.is_removed || self.queues.clone().all(is_free)
    }
}

impl Device for XdpDevice {
    fn status(&mut self) -> Status {
        let status = Status {
            node: self.node,
            removed: self.is_removed,
            datapath: self.datapath,
            ..self.seen.status()
        };
        self.running.as_ref().map_or(status, |running| running.link_state.correct(status))
    }

    fn card(&mut self) -> Option<String> {
        self.interface.card()
    }

    /// A port that takes all queues leaves those from the first that another has chosen.
    fn capabilities(&mut self, _: &Needs) -> Result<Capabilities> {
        let limit = *self.limit.insert(self.first_claimed());
        let present = self.interface.ethtool().channels().map_or(1, |channels| channels.count);
        let most = limit.min(present).clamp(1, u16::MAX.into()) as u16;
        Ok(Capabilities::new(most, most, true))
    }

    fn start(&mut self, setup: Setup<'_>) -> Result<Queues> {
        let Setup { port, needs, pool, busy_retry, .. } = setup;
        self.interface.take_over(setup.handover, port.mtu);
        if let Some(mtu) = port.mtu {
            self.interface.raise_mtu(mtu.into())?;
        }
        self.seen = self.interface.snapshot()?;
        let sockets = needs.rx_queues.max(needs.tx_queues).max(1);
        self.queues = self.options.queues.clone().unwrap_or(0..sockets.into());
        diagnostics::check_queues(&self.interface, &self.queues)?;
        if needs.rx_queues > 0
            && let Err(error) = self.interface.turn_off(&TAG_STRIPPING)
        {
            logging::warn!("frames will arrive without their VLAN tags: {error}");
        }
        self.wait_for_leases(busy_retry);
        let shared = Arc::clone(&self.shared);
        let mut shared = lock(&shared);
        let takes_fragments = self.needs_fragments(pool);
        // Even a port that only sends has a program, without which a card does no zero-copy.
        let redirect = shared.redirects.get(self.seen.index, |_| {
            Redirect::new(&self.interface, &self.seen, &self.options, takes_fragments, busy_retry)
                .map(Arc::new)
        })?;
        let is_generic = redirect.mode == Mode::Generic;
        // The card may have come, or its MTU grown, since the pool was made.
        let would_cut = !takes_fragments
            && sizing::longest_frame(&self.seen)
                > sizing::room_for_card(&self.interface, pool.config().stride());
        let umem = Umem {
            pool: pool.clone(),
            force_copy: self.options.force_copy || is_generic || would_cut,
            takes_fragments,
        };
        let depths = [port.rx_depth, port.tx_depth].map(depth);
        let bound = self.bind_all(&mut shared, &umem, depths, busy_retry)?;
        let is_zero_copy = bound.iter().all(|(socket, _)| socket.is_zero_copy);

        let mut queue_set = QueueSet::new(redirect, self.queues.clone());
        queue_set.isolate(self.is_isolated)?;
        let link_state = LinkState::new(&self.interface, &self.seen, port.mtu);
        let is_veth = self.interface.is_veth();
        let checksums = if is_veth { Checksums::Sampled } else { Checksums::Finished };
        let mappings = (self.options.pinned_map.is_none()).then(|| {
            restart::queue_mappings(&self.interface, &self.queues, is_veth && !is_generic)
        });
        let restart = Restart::new(setup, self.seen.index, mappings);
        let (mut queues, mut receivers) = (Queues::default(), Vec::new());
        let (mut unread, mut sockets) = (Vec::new(), Vec::new());
        for (socket, Rings { fill, rx, tx, completion }) in bound {
            let receiver = Receiver::new(
                Arc::clone(&socket),
                (rx, fill),
                (Arc::clone(&queue_set.entries), Arc::clone(&restart)),
                Mtu(port.mtu),
                checksums,
            );
            if needs.rx_queues > 0 { &mut receivers } else { &mut unread }.push(receiver);
            if queues.tx.len() < needs.tx_queues.into() {
                let sender =
                    Sender::new(Arc::clone(&socket), (tx, completion), Arc::clone(&link_state));
                queues.tx.push(Box::new(sender));
            }
            sockets.push(socket);
        }
        let mut entries = self.queues.clone().zip(&sockets).take(needs.rx_queues.into());
        let entered = entries
            .try_for_each(|(queue, socket)| queue_set.entries.insert(queue, socket.as_fd()))
            // No queue will be closed, and the kernel must be done with their buffers.
            .inspect_err(|_| queue_set.entries.remove_all());
        let receives_all = needs.rx_queues > 0
            && self
                .interface
                .ethtool()
                .channels()
                .is_none_or(|all| all.count as usize <= sockets.len());
        let index = self.seen.index;
        let lease = self.limit.map(|_| Arc::new((index, self.queues.end)));
        shared.leases.extend(lease.as_ref().map(Arc::downgrade));
        self.running = Some(Running {
            unread,
            sockets,
            queue_set,
            umem,
            index,
            receives_all,
            _lease: lease,
            link_state,
        });
        self.count_card_drops();
        if let Err(error) = entered {
            drop((queues, receivers));
            self.stop();
            return Err(error);
        }
        queues.rx = restart.resume(receivers);
        let copying = if is_generic { "generic" } else { "native" };
        self.datapath = Some(if is_zero_copy { "zero-copy" } else { copying });
        if needs.rx_queues > 0 && !std::mem::replace(&mut self.has_warned, true) {
            diagnostics::warnings(&self.interface, &self.queues, is_generic)
                .iter()
                .for_each(|warning| logging::warn!("{warning}"));
        }
        Ok(queues)
    }

    fn stop(&mut self) {
        self.past = self.socket_counters();
        self.card_drops.read(|| self.interface.rx_missed(), false);
        self.interface_filter.invalidate();
        self.interface.hand_over();
        let Some(Running { unread, sockets, queue_set, umem, .. }) = self.running.take() else {
            return;
        };
        drop(unread);
        let is_zero_copy = sockets.iter().any(|socket| socket.is_zero_copy);
        let accesses: Vec<_> = sockets.iter().map(|socket| socket.access.clone()).collect();
        // While the lock is held, no other port holds a reference to one of our sockets.
        let shared = lock(&self.shared);
        drop((sockets, queue_set, shared));
        if is_zero_copy && !self.has_released(umem) {
            logging::warn!(
                "`{}` may still be using some buffers, so they stay out of the pool",
                self.interface.name()
            );
            return;
        }
        #[expect(unsafe_code, reason = "frees the buffers that the kernel had")]
        // SAFETY: the queues and the sockets are closed, and a card has let go of the pool.
        accesses.iter().for_each(|access| unsafe { access.end() });
    }

    fn set_filter(&mut self, filter: &MacFilter) -> Result<FilterBy> {
        let isolate = |running: &mut Option<Running>, is_on| {
            running.as_mut().map_or(Ok(()), |running| running.queue_set.isolate(is_on))
        };
        isolate(&mut self.running, filter.isolated)?;
        // The program does the isolating, so the card's own filter is that of a port that is not isolated.
        let mut wider = filter.clone();
        wider.isolated = false;
        self.interface_filter
            .admit(&self.interface, &wider)
            .inspect_err(|_| drop(isolate(&mut self.running, self.is_isolated)))?;
        self.is_isolated = filter.isolated;
        self.count_card_drops();
        Ok(FilterBy::Software)
    }

    fn flow_table(&mut self) -> Option<&mut dyn FlowTable> {
        self.running.as_mut().map(|running| &mut running.queue_set as _)
    }

    fn flow_control(&mut self) -> Option<FlowControl> {
        self.interface.ethtool().flow_control()
    }

    fn set_flow_control(&mut self, wanted: FlowControl) -> Result<()> {
        self.interface.set_flow_control(wanted)
    }

    fn counters(&mut self) -> DeviceCounters {
        let counts @ [dropped, ring_full, ..] = self.socket_counters();
        let sockets = COUNTERS.into_iter().map(str::to_owned).zip(counts);
        let driver = self.ethtool.read(Some(&self.interface), &[""]).into_iter();
        let extra =
            sockets.chain(driver.map(|(name, count)| (format!("ethtool_{name}"), count))).collect();
        DeviceCounters { missed: Some(dropped + ring_full + self.count_card_drops()), extra }
    }

    /// Follows the interface as it goes down and up, changes its MTU, or is deleted and made anew.
    fn service(&mut self) -> Result<Health> {
        let seen = self.interface.snapshot();
        (self.is_removed, self.seen) = (seen.is_err(), seen.unwrap_or(self.seen.gone()));
        let Some(running) = &self.running else { return Ok(Health::Good) };
        running.link_state.publish(&self.seen);
        // An interface that comes back from another namespace has its old index, but has unbound our sockets.
        let has_error = |socket| rustix::net::sockopt::socket_error(socket) != Ok(Ok(()));
        let is_unbound = running.sockets.iter().any(has_error);
        let is_outgrown = self.needs_fragments(&running.umem.pool) && !running.umem.takes_fragments;
        let is_reclaimed = self.limit.is_some_and(|limit| limit != self.first_claimed());
        let must_restart =
            is_unbound || is_reclaimed || is_outgrown || self.seen.index != running.index;
        Ok(if must_restart { Health::Restart } else { Health::Good })
    }
}

impl Drop for XdpDevice {
    fn drop(&mut self) {
        self.stop();
    }
}
