//! All the packet sockets of one port on one interface.

use std::ffi::c_int;
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::net::sockopt::socket_recv_buffer_size;

use super::egress::Egress;
use super::geometry::{Geometry, RingSize};
use super::rx::Receiver;
use super::socket::{Direction, Fanout, Socket};
use super::stall::StallDetector;
use super::tx::{self, Sender};
use super::{InterfaceFilter, gro, restart};
use crate::base::error::OrCannot;
use crate::driver::{
    Device, DeviceCounters, FilterBy, FlowControl, Health, Queues, Setup, Status, Transmit,
};
use crate::drivers::common::counter_delta::{CardDrops, EthtoolDeltas};
use crate::drivers::common::frame::Mtu;
use crate::drivers::common::interface::{Interface, Snapshot};
use crate::drivers::common::link_state::LinkState;
use crate::drivers::common::offload::SegmentTotals;
use crate::{MacFilter, Result, logging};

/// How often offloads are turned off again. Another port on the interface turns them on when it closes.
const OFFLOAD_PERIOD: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Options {
    pub(crate) ring: RingSize,
    /// By default on a card, and wherever there is a queueing discipline, which may reorder frames and drop them silently.
    pub(crate) bypass_qdisc: Option<bool>,
    pub(crate) fanout: Fanout,
    /// Also receive what the host sends.
    pub(crate) see_outgoing: bool,
}

pub(crate) struct Link {
    interface: Interface,
    options: Options,
    seen: Snapshot,
    node: Option<u32>,
    interface_filter: InterfaceFilter,
    running: Option<Running>,
    missed: Option<u64>,
    card_drops: CardDrops,
    segmented: SegmentTotals,
    /// `None` once the interface is known to count no pause frames.
    pauses: Option<EthtoolDeltas>,
    /// When offloads were last turned off; `None` once that has failed.
    offloads_checked: Option<Instant>,
}

struct Running {
    index: c_int,
    /// It is bound like the others, whether or not the port has queues.
    ringless: Arc<Socket>,
    /// Whether the sockets are to bypass a queueing discipline, should one be added.
    watches_for_qdisc: bool,
    port_mtu: Option<u16>,
    rx_geometry: Geometry,
    rings: Vec<Ring>,
    link_state: Arc<LinkState>,
}

/// A receiving socket, as the control thread sees it.
struct Ring {
    socket: Arc<Socket>,
    stalls: StallDetector,
}

impl Link {
    /// Finds the interface, and makes sure that we may open packet sockets.
    pub(crate) fn open(name: &str, options: Options) -> Result<Self> {
        let (interface, seen) = Interface::open(name)?;
        let interface_filter = InterfaceFilter::new()?;
        Ok(Self {
            node: interface.node(),
            interface,
            options,
            seen,
            interface_filter,
            running: None,
            missed: Some(0),
            card_drops: CardDrops::default(),
            segmented: SegmentTotals::default(),
            pauses: Some(EthtoolDeltas::default()),
            offloads_checked: Some(Instant::now()),
        })
    }

    /// Starts with these numbers of sockets.
    pub(crate) fn start_queues(
        &mut self,
        setup: Setup<'_>,
        rx_queues: u16,
        tx_queues: u16,
    ) -> Result<Queues> {
        let port = setup.port;
        self.interface.take_over(setup.handover, port.mtu);
        if let Some(mtu) = port.mtu {
            self.interface.raise_mtu(mtu.into())?;
        }
        self.seen = self.interface.snapshot()?;
        let geometry = |depth| self.options.ring.geometry(port.mtu, self.seen.mtu, depth);
        let (rx_geometry, tx_geometry) = (geometry(port.rx_depth)?, geometry(port.tx_depth)?);

        let index = self.seen.index;
        let egress = Egress::of(&self.interface, &self.seen, self.options.bypass_qdisc);
        let link_state = LinkState::new(&self.interface, &self.seen, port.mtu);
        let ringless = Arc::new(tx::open_socket(index, egress)?);
        let open_sender = |_| {
            let sockets = (tx::open_socket(index, egress)?, &ringless);
            let sender = Sender::new(sockets, tx_geometry, &link_state, egress)?;
            Ok(Box::new(sender) as Box<dyn Transmit>)
        };
        let tx = (0..tx_queues).map(open_sender).collect::<Result<_>>()?;

        if rx_queues > 0 {
            self.turn_off_undescribed_offloads();
        }
        let open_receiver = |_| {
            let offloads = self.segmented.offloads(Mtu(port.mtu));
            Receiver::open(rx_geometry, setup.pool, offloads, self.options.see_outgoing)
        };
        let receivers = (0..rx_queues).map(open_receiver).collect::<Result<Vec<_>>>()?;
        let rings = (receivers.iter())
            .map(|receiver| Ring {
                socket: Arc::clone(&receiver.socket),
                stalls: StallDetector::new(Instant::now()),
            })
            .collect();
        let name = self.interface.name();
        let rx = self
            .bind_dropping_all(&receivers)
            .and_then(|()| restart::take_over(receivers, index, (setup.handover, setup.pool)))
            .or_cannot(format!("listen on `{name}`"))
            .map_err(|error| {
                // Some kernels let a socket join a fanout group only while the interface is up.
                let remedy = format!("run `ip link set {name} up`");
                if self.seen.enabled { error } else { error.with_remedy(remedy) }
            })?;
        self.card_drops.read(|| self.interface.rx_missed(), rx_queues > 0);
        let watches_for_qdisc =
            tx_queues > 0 && self.options.bypass_qdisc.is_none() && !egress.bypasses_qdisc;
        self.running = Some(Running {
            index,
            ringless,
            watches_for_qdisc,
            port_mtu: port.mtu,
            rx_geometry,
            rings,
            link_state,
        });
        Ok(Queues { rx, tx })
    }

    fn bind_dropping_all(&self, receivers: &[Receiver]) -> io::Result<()> {
        let mut group = None;
        for Receiver { socket, .. } in receivers {
            // Between binding and joining the group, a socket would get a copy of every frame.
            socket.set_drop_all(true)?;
            socket.bind(self.seen.index, Direction::Receive)?;
            if receivers.len() > 1 {
                group = Some(socket.join_fanout(self.options.fanout, group)?);
            }
        }
        Ok(())
    }

    fn turn_off_undescribed_offloads(&mut self) {
        let outcome =
            self.interface.turn_off(&gro::undescribed_offloads(&self.seen, &self.options));
        if let (Err(error), Some(_)) = (&outcome, self.offloads_checked) {
            logging::warn!("packets that the kernel merges may be missed: {error}");
        }
        self.offloads_checked = outcome.ok().map(|()| Instant::now());
    }

    /// Frames that are longer than a slot wait in the socket's buffer. So a larger MTU takes new rings only if that
    /// buffer holds fewer such frames than a ring does.
    fn is_outgrown(&self, Running { rx_geometry, rings, port_mtu, .. }: &Running) -> bool {
        let needed =
            self.options.ring.geometry(*port_mtu, self.seen.mtu, Some(rx_geometry.slots()));
        let Ok(needed) = needed else { return false };
        let is_small = |ring: &Ring| {
            socket_recv_buffer_size(&ring.socket).is_ok_and(|size| size < needed.bytes())
        };
        needed.slot_size > rx_geometry.slot_size && rings.iter().any(is_small)
    }

    /// Reading resets the kernel's count, which has only 32 bits, so it is added up here and often.
    fn collect_drops(&mut self) {
        for ring in self.running.iter_mut().flat_map(|running| &mut running.rings) {
            let (is_empty, counts) =
                (!ring.socket.has_unread(), ring.socket.take_statistics().ok());
            self.missed = self.missed.zip(counts).map(|(total, now)| total + u64::from(now.missed));
            counts.into_iter().for_each(|counts| ring.stalls.observe(is_empty, counts));
        }
    }
}

impl Device for Link {
    fn status(&mut self) -> Status {
        let status = Status { node: self.node, ..self.seen.status() };
        self.running.as_ref().map_or(status, |running| running.link_state.correct(status))
    }

    fn card(&mut self) -> Option<String> {
        self.interface.card()
    }

    fn start(&mut self, setup: Setup<'_>) -> Result<Queues> {
        self.start_queues(setup, setup.needs.rx_queues, setup.needs.tx_queues)
    }

    fn set_filter(&mut self, filter: &MacFilter) -> Result<FilterBy> {
        self.interface_filter.admit(&self.interface, filter).map(|()| FilterBy::Software)
    }

    fn stop(&mut self) {
        self.collect_drops();
        self.card_drops.read(|| self.interface.rx_missed(), false);
        self.running = None;
        self.interface_filter.invalidate();
        self.interface.hand_over();
    }

    fn flow_control(&mut self) -> Option<FlowControl> {
        self.interface.ethtool().flow_control()
    }

    fn set_flow_control(&mut self, wanted: FlowControl) -> Result<()> {
        self.interface.set_flow_control(wanted)
    }

    fn counters(&mut self) -> DeviceCounters {
        self.collect_drops();
        let pauses = self
            .pauses
            .as_mut()
            .map(|deltas| deltas.read(Some(&self.interface), &["pause", "xoff"]))
            .unwrap_or_default();
        self.pauses.take_if(|_| pauses.is_empty());
        let is_receiving = self.running.as_ref().is_some_and(|running| !running.rings.is_empty());
        let by_card = self.card_drops.read(|| self.interface.rx_missed(), is_receiving);
        let missed = self.missed.map(|by_sockets| by_sockets + by_card);
        DeviceCounters { missed, extra: [self.segmented.counters(), pauses].concat() }
    }

    /// Follows the interface as it goes down and up, changes its name or MTU, or goes and comes back.
    fn service(&mut self) -> Result<Health> {
        self.collect_drops();
        let seen = self.interface.snapshot().ok();
        self.seen = seen.unwrap_or(self.seen.gone());
        let Some(running) = &self.running else { return Ok(Health::Good) };
        running.link_state.publish(&self.seen);
        running.rings.iter().for_each(|ring| ring.socket.clear_error());
        let has_returned = seen.is_some() && !running.ringless.is_bound();
        let is_stuck = running.rings.iter().any(|ring| ring.stalls.has_stalled(Instant::now()));
        let is_outdated =
            self.is_outgrown(running) || running.watches_for_qdisc && self.interface.has_qdisc();
        if has_returned || is_stuck || is_outdated || self.seen.index != running.index {
            return Ok(Health::Restart);
        }
        if !running.rings.is_empty()
            && self.offloads_checked.is_some_and(|checked| checked.elapsed() > OFFLOAD_PERIOD)
        {
            self.turn_off_undescribed_offloads();
        }
        Ok(Health::Good)
    }
}
