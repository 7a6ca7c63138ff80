//! All the packet sockets of one port on one interface.

use std::ffi::c_int;
use std::io;
use std::sync::Arc;

use super::Admission;
use super::geometry::{Geometry, RingSize};
use super::rx::Receiver;
use super::slots::{RxSlots, TxSlots};
use super::socket::{Direction, Fanout, Socket};
use super::tx::Sender;
use crate::driver::{DeviceCounters, Health, Queues, Receive, Setup, Status, Transmit};
use crate::error::Attempt;
use crate::transport::frame::Mtu;
use crate::transport::growth::Watch;
use crate::transport::interface::{Conditions, Interface, Snapshot};
use crate::transport::offload::CutTotals;
use crate::{MacFilter, Result};

/// Room for a full TCP window of offloaded packets, or for a ring of frames on their way out.
const SOCKET_BUFFER: c_int = 8 << 20;

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Options {
    pub(crate) ring: RingSize,
    pub(crate) bypass_qdisc: bool,
    pub(crate) fanout: Fanout,
    /// Also receive what the host sends.
    pub(crate) see_outgoing: bool,
}

pub(crate) struct Link {
    interface: Interface,
    options: Options,
    seen: Snapshot,
    node: Option<u32>,
    admission: Admission,
    running: Option<Running>,
    missed: Option<u64>,
    cuts: CutTotals,
    /// `None` once the interface is known to count no pause frames.
    pauses: Option<Watch>,
}

struct Running {
    index: c_int,
    /// It carries nothing, and shares the fate of the others.
    canary: Socket,
    port_mtu: Option<u16>,
    slot_size: u32,
    receivers: Vec<Arc<Socket>>,
    conditions: Arc<Conditions>,
}

impl Link {
    /// Finds the interface, and makes sure that we may open packet sockets.
    pub(crate) fn open(name: &str, options: Options) -> Result<Self> {
        let (interface, seen) = Interface::open(name)?;
        let admission = Admission::new()?;
        Ok(Self {
            node: interface.node(),
            interface,
            options,
            seen,
            admission,
            running: None,
            missed: Some(0),
            cuts: CutTotals::default(),
            pauses: Some(Watch::default()),
        })
    }

    pub(crate) fn status(&self) -> Status {
        Status { node: self.node, ..self.seen.status() }
    }

    /// Has the interface let in at least what `filter` admits.
    pub(crate) fn admit(&mut self, filter: &MacFilter) -> Result<()> {
        self.admission.admit(&self.interface, filter)
    }

    pub(crate) fn start(
        &mut self,
        setup: Setup<'_>,
        rx_queues: u16,
        tx_queues: u16,
    ) -> Result<Queues> {
        let port = setup.port;
        if let Some(mtu) = port.mtu {
            self.interface.raise_mtu(mtu.into())?;
        }
        self.seen = self.interface.snapshot()?;
        let geometry = |depth| self.options.ring.geometry(port.mtu, self.seen.mtu, depth);
        let (rx_geometry, tx_geometry) = (geometry(port.rx_depth)?, geometry(port.tx_depth)?);

        let (conditions, canary) = (Arc::<Conditions>::default(), Socket::open()?);
        canary
            .bind(self.seen.index, Direction::Transmit)
            .or_cannot(format!("bind to `{}`", self.interface.name()))?;
        let tx = (0..tx_queues)
            .map(|_| self.open_sender(tx_geometry, &conditions))
            .collect::<Result<_>>()?;
        let (receivers, rx): (Vec<_>, _) = (0..rx_queues)
            .map(|_| self.open_receiver(rx_geometry, setup))
            .collect::<Result<_>>()?;
        let name = self.interface.name();
        self.listen(&receivers).or_cannot(format!("listen on `{name}`")).map_err(|error| {
            // Some kernels let a socket join a group only then.
            if self.seen.enabled {
                error
            } else {
                error.with_remedy(format!("run `ip link set {name} up`"))
            }
        })?;

        let running = Running {
            index: self.seen.index,
            canary,
            port_mtu: port.mtu,
            slot_size: tx_geometry.slot_size,
            receivers,
            conditions,
        };
        running.conditions.publish(&self.seen, running.port_mtu);
        self.running = Some(running);
        Ok(Queues { rx, tx })
    }

    fn open_sender(
        &self,
        geometry: Geometry,
        conditions: &Arc<Conditions>,
    ) -> Result<Box<dyn Transmit>> {
        let socket = Socket::open()?;
        let set_up = || {
            if self.options.bypass_qdisc {
                socket.switch_on(libc::PACKET_QDISC_BYPASS)?;
            }
            socket.request_buffer(Direction::Transmit, SOCKET_BUFFER)?;
            socket.bind(self.seen.index, Direction::Transmit)?;
            TxSlots::map(&socket, geometry)
        };
        let slots =
            set_up().or_cannot(format!("make a transmit ring of {} bytes", geometry.bytes()))?;
        Ok(Box::new(Sender {
            slots,
            socket,
            conditions: Arc::clone(conditions),
            has_qdisc: !self.options.bypass_qdisc,
        }))
    }

    fn open_receiver(
        &mut self,
        geometry: Geometry,
        setup: Setup<'_>,
    ) -> Result<(Arc<Socket>, Box<dyn Receive>)> {
        let (socket, see_outgoing) = (Socket::open()?, self.options.see_outgoing);
        let set_up = || {
            if !see_outgoing {
                // This only saves work, and old kernels lack it. The receiver checks each frame anyway.
                let _ = socket.switch_on(libc::PACKET_IGNORE_OUTGOING);
            }
            socket.switch_on(libc::PACKET_COPY_THRESH)?;
            socket.request_buffer(Direction::Receive, SOCKET_BUFFER)?;
            RxSlots::map(&socket, geometry)
        };
        let slots =
            set_up().or_cannot(format!("make a receive ring of {} bytes", geometry.bytes()))?;
        let (socket, finisher) = (Arc::new(socket), self.cuts.finisher(Mtu(setup.port.mtu)));
        let receiver =
            Receiver::new(Arc::clone(&socket), slots, setup.pool.clone(), finisher, see_outgoing);
        Ok((socket, Box::new(receiver)))
    }

    fn listen(&self, sockets: &[Arc<Socket>]) -> io::Result<()> {
        let mut group = None;
        for socket in sockets {
            // Between binding and joining the group, a socket would get a copy of every frame.
            socket.set_deaf(true)?;
            socket.bind(self.seen.index, Direction::Receive)?;
            if sockets.len() > 1 {
                group = Some(socket.join_fanout(self.options.fanout, group)?);
            }
        }
        sockets.iter().try_for_each(|socket| socket.set_deaf(false))
    }

    pub(crate) fn stop(&mut self) {
        self.collect_drops();
        self.running = None;
        self.admission.doubt();
    }

    pub(crate) fn counters(&mut self) -> DeviceCounters {
        self.collect_drops();
        let pauses = self
            .pauses
            .as_mut()
            .map(|watch| watch.read(Some(&self.interface), &["pause"]))
            .unwrap_or_default();
        self.pauses.take_if(|_| pauses.is_empty());
        DeviceCounters { missed: self.missed, extra: [self.cuts.counters(), pauses].concat() }
    }

    /// Follows the interface as it goes down and up, changes its MTU, or goes and comes back.
    pub(crate) fn service(&mut self) -> Health {
        self.collect_drops();
        let seen = self.interface.snapshot().ok();
        self.seen = seen.unwrap_or(self.seen.gone());
        let Some(running) = &self.running else { return Health::Good };
        running.conditions.publish(&self.seen, running.port_mtu);
        running.receivers.iter().for_each(|socket| socket.clear_error());
        let needed = self.options.ring.geometry(running.port_mtu, self.seen.mtu, None);
        let outgrown = needed.is_ok_and(|needed| needed.slot_size > running.slot_size);
        let has_returned = seen.is_some() && !running.canary.is_bound();
        if outgrown || has_returned || self.seen.index != running.index {
            Health::Restart
        } else {
            Health::Good
        }
    }

    /// Reading resets the kernel's count, which has only 32 bits, so it is added up here and often.
    fn collect_drops(&mut self) {
        for socket in self.running.iter().flat_map(|running| &running.receivers) {
            let drops = socket.take_drops().ok();
            self.missed = self.missed.zip(drops).map(|(total, drops)| total + u64::from(drops));
        }
    }
}
