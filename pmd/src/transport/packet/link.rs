//! All the packet sockets of one port on one interface.

use std::ffi::c_int;
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use pollmode_mbuf::Counter;

use super::geometry::{Geometry, RingSize};
use super::rx::{Receiver, Tap};
use super::slots::{RxSlots, TxSlots};
use super::socket::{Direction, Fanout, Membership, Socket};
use super::tx::{Conditions, Sender};
use crate::driver::{DeviceCounters, Health, Queues, Receive, Setup, Status, Transmit};
use crate::error::Attempt;
use crate::transport::growth::Watch;
use crate::transport::interface::{Interface, Snapshot};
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
    /// Holds promiscuous mode and the like. The kernel undoes them when it closes, even after SIGKILL.
    memberships: Socket,
    /// The interface and the filter that `memberships` is for.
    admitted: (c_int, MacFilter),
    running: Option<Running>,
    totals: Totals,
    /// `None` once the interface is known to count no pause frames.
    pauses: Option<Watch>,
}

struct Running {
    index: c_int,
    port_mtu: Option<u16>,
    slot_size: u32,
    taps: Vec<Arc<Tap>>,
    conditions: Arc<Conditions>,
}

/// Counts that outlive the sockets.
struct Totals {
    missed: Option<u64>,
    cut_packets: u64,
    cut_pieces: u64,
}

impl Link {
    /// Finds the interface, and makes sure that we may open packet sockets.
    pub(crate) fn open(name: &str, options: Options) -> Result<Self> {
        let (interface, seen) = Interface::find(name)?;
        let memberships = Socket::open()?;
        if !seen.enabled {
            log::warn!("`{name}` is down, so nothing passes until `ip link set {name} up`");
        }
        Ok(Self {
            node: interface.node(),
            interface,
            options,
            seen,
            memberships,
            admitted: (seen.index, MacFilter::default()),
            running: None,
            totals: Totals { missed: Some(0), cut_packets: 0, cut_pieces: 0 },
            pauses: Some(Watch::default()),
        })
    }

    /// A socket that is bound to nothing sees nothing.
    pub(crate) fn check_privilege() -> Result<()> {
        Socket::open().map(drop)
    }

    pub(crate) fn status(&self) -> Status {
        let mtu = Some(u16::try_from(self.seen.mtu).unwrap_or(u16::MAX));
        Status { mtu, link_up: self.seen.running, node: self.node, ..Status::up(self.seen.mac) }
    }

    /// Has the interface let in at least what `filter` admits.
    pub(crate) fn admit(&mut self, filter: &MacFilter) -> Result<()> {
        let wanted = (self.interface.snapshot()?.index, filter.clone());
        if wanted == self.admitted {
            return Ok(());
        }
        // The new set is complete before the old one goes, so a failure changes nothing.
        let socket = Socket::open()?;
        let modes = [
            (filter.admits_everything(), Membership::Everything),
            (filter.all_multicast, Membership::AllMulticast),
        ];
        let modes = modes.into_iter().filter_map(|(on, membership)| on.then_some(membership));
        let addresses = filter.addresses.iter().chain(&filter.own);
        for membership in modes.chain(addresses.copied().map(Membership::Address)) {
            socket
                .add_membership(wanted.0, membership)
                .or_cannot(format!("set the filter of `{}`", self.interface.name()))?;
        }
        (self.memberships, self.admitted) = (socket, wanted);
        Ok(())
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

        let conditions = Arc::<Conditions>::default();
        let tx = (0..tx_queues)
            .map(|_| self.open_sender(tx_geometry, &conditions))
            .collect::<Result<_>>()?;
        let (taps, rx): (Vec<_>, _) = (0..rx_queues)
            .map(|_| self.open_receiver(rx_geometry, setup))
            .collect::<Result<_>>()?;
        self.listen(&taps).or_cannot(format!("listen on `{}`", self.interface.name()))?;

        let running = Running {
            index: self.seen.index,
            port_mtu: port.mtu,
            slot_size: tx_geometry.slot_size,
            taps,
            conditions,
        };
        running.publish(&self.seen);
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
        Ok(Box::new(Sender { slots, socket, conditions: Arc::clone(conditions) }))
    }

    fn open_receiver(
        &self,
        geometry: Geometry,
        setup: Setup<'_>,
    ) -> Result<(Arc<Tap>, Box<dyn Receive>)> {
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
        let tap = Arc::new(Tap {
            socket,
            cut_packets: Counter::default(),
            cut_pieces: Counter::default(),
        });
        Ok((
            Arc::clone(&tap),
            Box::new(Receiver::new(tap, slots, setup.pool.clone(), setup.port.mtu, see_outgoing)),
        ))
    }

    fn listen(&self, taps: &[Arc<Tap>]) -> io::Result<()> {
        let mut group = None;
        for Tap { socket, .. } in taps.iter().map(Arc::as_ref) {
            // Between binding and joining the group, a socket would get a copy of every frame.
            socket.set_deaf(true)?;
            socket.bind(self.seen.index, Direction::Receive)?;
            if taps.len() > 1 {
                group = Some(socket.join_fanout(self.options.fanout, group)?);
            }
        }
        taps.iter().try_for_each(|tap| tap.socket.set_deaf(false))
    }

    pub(crate) fn stop(&mut self) {
        self.collect_drops();
        (self.totals.cut_packets, self.totals.cut_pieces) = self.cut_counts();
        self.running = None;
    }

    pub(crate) fn counters(&mut self) -> DeviceCounters {
        self.collect_drops();
        let (packets, pieces) = self.cut_counts();
        let extra = [("rx_offloaded_packets", packets), ("rx_offloaded_pieces", pieces)];
        let pauses = self
            .pauses
            .as_mut()
            .map(|watch| watch.read(Some(&self.interface), &["pause"]))
            .unwrap_or_default();
        self.pauses.take_if(|_| pauses.is_empty());
        DeviceCounters {
            missed: self.totals.missed,
            extra: extra
                .map(|(name, count)| (name.to_owned(), count))
                .into_iter()
                .chain(pauses)
                .collect(),
        }
    }

    /// Follows the interface as it goes down and up, changes its MTU, or is deleted and made anew.
    pub(crate) fn service(&mut self) -> Health {
        self.collect_drops();
        self.seen = self.interface.snapshot().unwrap_or_else(|_| self.seen.gone());
        let Some(running) = &self.running else { return Health::Good };
        running.publish(&self.seen);
        running.taps.iter().for_each(|tap| tap.socket.clear_error());
        let needed = self.options.ring.geometry(running.port_mtu, self.seen.mtu, None);
        let outgrown = needed.is_ok_and(|needed| needed.slot_size > running.slot_size);
        if outgrown || self.seen.index != running.index { Health::Restart } else { Health::Good }
    }

    /// Reading resets the kernel's count, which has only 32 bits, so it is added up here and often.
    fn collect_drops(&mut self) {
        for tap in self.running.iter().flat_map(|running| &running.taps) {
            let drops = tap.socket.take_drops().ok();
            self.totals.missed =
                self.totals.missed.zip(drops).map(|(total, drops)| total + u64::from(drops));
        }
    }

    fn cut_counts(&self) -> (u64, u64) {
        let taps = self.running.iter().flat_map(|running| &running.taps);
        taps.fold((self.totals.cut_packets, self.totals.cut_pieces), |(packets, pieces), tap| {
            (packets + tap.cut_packets.get(), pieces + tap.cut_pieces.get())
        })
    }
}

impl Running {
    fn publish(&self, seen: &Snapshot) {
        self.conditions.mtu.store(
            self.port_mtu.map_or(seen.mtu, |mtu| seen.mtu.min(mtu.into())),
            Ordering::Relaxed,
        );
        self.conditions.link_up.store(seen.running, Ordering::Relaxed);
    }
}
