//! Sending through a packet socket.
//!
//! No request is left in the ring between calls. A packet leaves the burst only once the kernel has
//! taken or refused it, so the counts are exact, and nothing can be stranded behind a bad frame.

use std::ffi::c_int;
use std::mem::offset_of;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::net::{SendFlags, send};

use super::egress::Egress;
use super::geometry::Geometry;
use super::slots::{STATUS_LEN, TxSlots};
use super::socket::{Direction, Socket};
use crate::base::error::OrCannot;
use crate::driver::{Ledger, Transmit};
use crate::drivers::common::link_state::LinkState;
use crate::drivers::common::vnet_header::HEADER_LEN as VNET_HEADER_LEN;
use crate::header::{Ethernet, Header};
use crate::limits::MAX_FRAME;
use crate::{Burst, Caches, DropReason, Mbuf, Result};

const LEN_FIELD: usize = offset_of!(libc::tpacket2_hdr, tp_len) - STATUS_LEN;
const VNET_HEADER: usize = size_of::<libc::tpacket2_hdr>() - STATUS_LEN;
const FRAME: usize = VNET_HEADER + VNET_HEADER_LEN;

/// A card that takes nothing for so long, and holds nothing of ours, is refusing the frame: an egress filter does that.
const LONGEST_BUSY: Duration = Duration::from_secs(1);
/// For a while after that, a frame waits only briefly, so that those which the filter drops do not stall the others.
const FILTER_MEMORY: Duration = Duration::from_mins(1);
const BUSY_BESIDE_FILTER: Duration = Duration::from_micros(200);

pub(super) struct Sender {
    slots: TxSlots,
    socket: Socket,
    /// For frames that are longer than a slot, since a socket with a ring sends nothing else.
    ringless: Arc<Socket>,
    /// Holds such a frame in one piece.
    flat: Box<[u8]>,
    link_state: Arc<LinkState>,
    /// Without a carrier, a queueing discipline drops frames and reports success.
    has_qdisc: bool,
    /// Whether the last attempt found the link down.
    was_link_down: bool,
    /// For how long `ENOBUFS` means a full queue.
    patience: Duration,
    /// When a frame last outlasted that.
    last_refusal: Option<Instant>,
    /// When the kernel began to answer `ENOBUFS`, if it has taken no frame since.
    refused_since: Option<Instant>,
}

/// Opens a socket that sends on `interface`.
pub(super) fn open_socket(interface: c_int, egress: Egress) -> Result<Socket> {
    let socket = Socket::open()?;
    let set_up = || {
        if egress.bypasses_qdisc {
            socket.switch_on(libc::PACKET_QDISC_BYPASS)?;
        }
        socket.request_buffer(Direction::Transmit, egress.buffer)?;
        socket.bind(interface, Direction::Transmit)
    };
    set_up().or_cannot("bind a packet socket to the interface").map(|()| socket)
}

impl Transmit for Sender {
    fn transmit(&mut self, burst: &mut Burst, caches: &mut Caches, ledger: &Ledger) {
        self.was_link_down =
            !self.link_state.is_link_up() || self.has_qdisc && !self.link_state.is_running_now();
        while let Some(first) = burst.first().filter(|_| !self.was_link_down) {
            let outcome = match self.drop_reason(first) {
                Some(reason) => Err(Some(reason)),
                None if self.fits_slot(first) => self.send_run(burst, caches, ledger),
                None => self.send_long(burst, caches, ledger),
            };
            match outcome {
                Ok(()) => {}
                Err(None) => return,
                Err(Some(reason)) => {
                    ledger.dropped_packet(reason, &burst[0]);
                    caches.free_front(burst, 1);
                }
            }
        }
    }

    fn reap(&mut self, _: &mut Caches, _: &Ledger) -> bool {
        self.slots.is_sending()
    }

    fn is_link_down(&mut self) -> bool {
        self.was_link_down || !self.link_state.is_link_up()
    }
}

impl Sender {
    pub(super) fn new(
        (socket, ringless): (Socket, &Arc<Socket>),
        geometry: Geometry,
        link_state: &Arc<LinkState>,
        egress: Egress,
    ) -> Result<Self> {
        Ok(Self {
            slots: TxSlots::map(&socket, geometry)
                .or_cannot(format!("make a transmit ring of {} bytes", geometry.bytes()))?,
            socket,
            ringless: Arc::clone(ringless),
            flat: vec![0; MAX_FRAME].into(),
            link_state: Arc::clone(link_state),
            has_qdisc: !egress.bypasses_qdisc,
            was_link_down: false,
            patience: if egress.can_be_busy { LONGEST_BUSY } else { Duration::ZERO },
            refused_since: None,
            last_refusal: None,
        })
    }

    /// Why `packet` can never be sent.
    #[inline]
    fn drop_reason(&self, packet: &Mbuf) -> Option<DropReason> {
        if packet.len() < Ethernet::LEN {
            Some(DropReason::Malformed)
        } else {
            self.link_state.is_oversize(packet).then_some(DropReason::Oversize)
        }
    }

    #[inline]
    fn fits_slot(&self, packet: &Mbuf) -> bool {
        FRAME + packet.len() <= self.slots.body_len()
    }

    /// Sends the sendable packets at the front of `burst`. Fails with the reason to drop the one that
    /// is then first, or with none if it should wait.
    fn send_run(
        &mut self,
        burst: &mut Burst,
        caches: &mut Caches,
        ledger: &Ledger,
    ) -> Result<(), Option<DropReason>> {
        let mut requested = 0;
        for packet in burst.iter() {
            let is_sendable = self.drop_reason(packet).is_none() && self.fits_slot(packet);
            if !is_sendable || !self.slots.request(|slot| write(packet, slot)) {
                break;
            }
            requested += 1;
        }
        if requested == 0 {
            return Err(None);
        }
        let result = send(&self.socket, &[], SendFlags::DONTWAIT);
        let taken = self.slots.finish_send();
        ledger.passed(taken, burst[..taken].iter().map(Mbuf::len).sum());
        caches.free_front(burst, taken);
        self.refused_since.take_if(|_| taken > 0);
        if taken == requested {
            return Ok(());
        }
        Err(result.err().and_then(|error| self.reason_for(error)))
    }

    /// Likewise for the first packet alone, which is longer than a slot.
    #[inline(never)]
    fn send_long(
        &mut self,
        burst: &mut Burst,
        caches: &mut Caches,
        ledger: &Ledger,
    ) -> Result<(), Option<DropReason>> {
        let frame = self.flat.get_mut(..burst[0].len()).ok_or(DropReason::Oversize)?;
        burst[0].read_at(0, frame).or(Err(DropReason::Malformed))?;
        let len = send(&self.ringless, frame, SendFlags::DONTWAIT)
            .map_err(|error| self.reason_for(error))?;
        ledger.passed(1, len);
        self.refused_since = None;
        caches.free_front(burst, 1);
        Ok(())
    }

    /// Whether to offer a frame again after `ENOBUFS`. The queue may have drained since, or hold the host's frames.
    fn may_be_busy(&mut self) -> bool {
        let now = Instant::now();
        let is_filtered = self.last_refusal.is_some_and(|then| now - then < FILTER_MEMORY);
        let patience =
            if is_filtered { self.patience.min(BUSY_BESIDE_FILTER) } else { self.patience };
        let is_busy = now - *self.refused_since.get_or_insert(now) < patience;
        if !is_busy {
            self.last_refusal = Some(now);
        }
        is_busy
    }

    /// Why to drop the frame that the kernel refused with `error`; `None` if it should wait.
    #[cold]
    fn reason_for(&mut self, error: Errno) -> Option<DropReason> {
        match error {
            Errno::AGAIN | Errno::INTR | Errno::NOMEM => None,
            // `ENOBUFS` means either a full queue or a refused frame. The queue is full if it still holds frames of
            // ours.
            Errno::NOBUFS if self.slots.is_sending() => {
                self.refused_since = None;
                None
            }
            Errno::MSGSIZE => Some(DropReason::Oversize),
            _ => {
                self.was_link_down = matches!(error, Errno::NETDOWN | Errno::NXIO | Errno::NODEV)
                    || !self.link_state.has_carrier_now();
                if self.was_link_down {
                    self.refused_since = None;
                    return None;
                }
                let is_busy = error == Errno::NOBUFS && self.may_be_busy();
                (!is_busy).then_some(DropReason::DeviceError)
            }
        }
    }
}

#[inline]
fn write(packet: &Mbuf, slot: &mut [u8]) {
    let len = packet.len();
    slot[LEN_FIELD..LEN_FIELD + 4].copy_from_slice(&((VNET_HEADER_LEN + len) as u32).to_ne_bytes());
    // No offloads, but a header length that covers the whole frame. The kernel then copies it into
    // one linear buffer, which is far cheaper than lending out the ring's page.
    let [low, high] = u16::try_from(len).unwrap_or(u16::MAX).to_ne_bytes();
    slot[VNET_HEADER..FRAME].copy_from_slice(&[0, 0, low, high, 0, 0, 0, 0, 0, 0]);
    let copied = packet.read_at(0, &mut slot[FRAME..FRAME + len]);
    debug_assert!(copied.is_ok(), "`len` is the packet's own");
}
