//! Reading and writing a TAP, a system call for each packet. Each has a virtio-net header in front, so one
//! call can stand for 64 KiB of TCP.

use std::io::IoSlice;
use std::os::fd::AsFd;
use std::sync::Arc;

use pollmode_txq::Segmenter;
use rustix::io::{Errno, read, writev};

use super::tun::Tun;
use crate::driver::{Ledger, Receive, Transmit};
use crate::header::Layout;
use crate::limits;
use crate::limits::MAX_FRAME;
use crate::transport::frame::Mtu;
use crate::transport::net_header::{self, HEADER_LEN, Unfinished};
use crate::transport::offload::{Finisher, Setback};
use crate::{Burst, Caches, DropReason, Flags, Mbuf, Pool, Sleeper, checksum};

pub(super) struct Receiver {
    tun: Arc<Tun>,
    pool: Pool,
    /// A byte longer than it need be, which shows if the kernel has cut a packet short.
    arrival: Box<[u8]>,
    /// The length of what `arrival` has yet to deliver.
    held: Option<usize>,
    finisher: Finisher,
}

impl Receiver {
    pub(super) fn new(tun: Arc<Tun>, pool: Pool, finisher: Finisher) -> Self {
        Self {
            tun,
            pool,
            arrival: vec![0; HEADER_LEN + MAX_FRAME + 1].into(),
            held: None,
            finisher,
        }
    }

    fn fetch(&mut self) -> Option<usize> {
        match read(&self.tun, &mut self.arrival[..]) {
            Ok(len) => Some(len.min(self.arrival.len())),
            // The kernel could not describe a packet, and has dropped it.
            Err(Errno::INVAL) => Some(0),
            Err(_) => None,
        }
    }
}

impl Receive for Receiver {
    fn receive(&mut self, burst: &mut Burst, caches: &mut Caches, ledger: &Ledger) {
        for _ in 0..burst.room() {
            if burst.room() == 0 {
                return;
            }
            self.held = self.held.or_else(|| self.fetch());
            let Some(len) = self.held else { return };
            let (header, frame) =
                self.arrival[..len].split_first_chunk().unwrap_or((&[0; HEADER_LEN], &[]));
            let outcome = if frame.len() > MAX_FRAME {
                Err(Setback::Lost(DropReason::Oversize))
            } else {
                self.finisher.deliver(
                    (frame, Unfinished::read(header)),
                    burst,
                    caches.of(&self.pool),
                    |_| Ok(()),
                )
            };
            match outcome {
                Ok(()) => {}
                Err(Setback::Lost(reason)) => ledger.dropped_frame(reason, frame),
                Err(Setback::NoBuffer) => return ledger.alloc_failed(),
                Err(Setback::NoRoom) => return,
            }
            self.held = None;
        }
    }

    fn arm(&mut self, sleeper: &mut Sleeper) {
        sleeper.watch(self.tun.as_fd());
        if self.held.is_some() {
            sleeper.back_off();
        }
    }

    fn close(&mut self, ledger: &Ledger) {
        self.tun.set_carrier(false);
        let held = self.held.take().map_or(0, |_| self.finisher.abandon());
        let queued = (0..limits::MAX_DEPTH).map_while(|_| self.fetch()).count();
        ledger.dropped(DropReason::Stopped, held + queued);
    }
}

pub(super) struct Sender {
    tun: Arc<Tun>,
    mtu: Mtu,
    offloads: Flags,
    /// Holds a chain in one piece.
    flat: Box<[u8]>,
}

/// A packet as it goes to the kernel, and the frames and bytes that it would be on a wire.
struct Departure<'a> {
    header: [u8; HEADER_LEN],
    frame: &'a [u8],
    on_a_wire: (usize, usize),
}

impl Sender {
    pub(super) fn new(tun: Arc<Tun>, mtu: Mtu, cuts_udp: bool) -> Self {
        let offloads =
            Flags::FILL_L4_CHECKSUM | if cuts_udp { Flags::SEGMENT } else { Flags::empty() };
        Self { tun, mtu, offloads, flat: vec![0; MAX_FRAME].into() }
    }

    /// Returns what was sent, or nothing if the packet must wait.
    fn send(&mut self, packet: &mut Mbuf) -> Result<Option<(usize, usize)>, DropReason> {
        let Departure { header, frame, on_a_wire } = prepare(packet, &mut self.flat, self.mtu)?;
        match writev(&self.tun, &[IoSlice::new(&header), IoSlice::new(frame)]) {
            Ok(_) => Ok(Some(on_a_wire)),
            Err(Errno::AGAIN | Errno::INTR) => Ok(None),
            Err(Errno::IO | Errno::BADFD) => Err(DropReason::LinkDown),
            Err(Errno::INVAL) => Err(DropReason::Malformed),
            Err(_) => Err(DropReason::DeviceError),
        }
    }
}

fn prepare<'a>(
    packet: &'a mut Mbuf,
    flat: &'a mut [u8],
    mtu: Mtu,
) -> Result<Departure<'a>, DropReason> {
    let (size, mut header) = (packet.segment_size(), [0; HEADER_LEN]);
    let mut delegates = size.is_some() || packet.flags().contains(Flags::FILL_L4_CHECKSUM);
    if delegates {
        packet.gather_headers();
        let network = Layout::parse(packet.data())
            .and_then(|layout| layout.network)
            .ok_or(DropReason::Malformed)?;
        if size.is_some() {
            packet.truncate(network.end);
        } else if !net_header::can_delegate(&network, packet.len()) {
            delegates = false;
            checksum::fill_transport(packet, &network)
                .then_some(())
                .ok_or(DropReason::Malformed)?;
        }
    }
    let frame = if packet.is_chained() {
        let flat = flat.get_mut(..packet.len()).ok_or(DropReason::Oversize)?;
        packet.read_at(0, flat).map_err(|_| DropReason::Malformed)?;
        flat
    } else {
        packet.data_mut()
    };
    let (longest, on_a_wire) = match size.map(|size| Segmenter::new(frame, frame.len(), size)) {
        Some(Some(plan)) => (plan.longest_piece(), (plan.remaining(), plan.total_len())),
        Some(None) => return Err(DropReason::Malformed),
        None => (frame.len(), (1, frame.len())),
    };
    mtu.objection(frame, longest).map_or(Ok(()), Err)?;
    if delegates {
        header = net_header::delegate(frame, size).ok_or(DropReason::Malformed)?;
    }
    Ok(Departure { header, frame, on_a_wire })
}

impl Transmit for Sender {
    fn transmit(&mut self, burst: &mut Burst, caches: &mut Caches, ledger: &Ledger) {
        let mut taken = 0;
        for packet in burst.iter_mut() {
            match self.send(packet) {
                Ok(Some((frames, bytes))) => ledger.passed(frames, bytes),
                Ok(None) => break,
                Err(reason) => ledger.dropped_packet(reason, packet),
            }
            taken += 1;
        }
        caches.free_front(burst, taken);
    }

    fn offloads(&self) -> Flags {
        self.offloads
    }
}
