//! Writing a TAP, a system call for each packet. The kernel is left to finish those that it can.

use std::io::IoSlice;
use std::sync::Arc;

use pollmode_txq::Segmenter;
use rustix::io::{Errno, writev};

use super::tun::{Tun, TunState};
use crate::driver::{Ledger, Transmit};
use crate::drivers::common::frame::Mtu;
use crate::drivers::common::vnet_header::{self, HEADER_LEN};
use crate::header::{Layout, Network, protocol};
use crate::limits::MAX_FRAME;
use crate::{Burst, Caches, DropReason, Flags, Mbuf, checksum};

/// The most datagrams that every kernel makes of one packet.
const MAX_UDP_SEGMENTS: usize = 64;

pub(super) struct Sender {
    tun: Arc<Tun>,
    mtu: Mtu,
    /// Whether the kernel can segment UDP, as well as TCP.
    segments_udp: bool,
    /// Holds a chain in one piece.
    flat: Box<[u8]>,
}

impl Sender {
    pub(super) fn new(tun: Arc<Tun>, mtu: Mtu, segments_udp: bool) -> Self {
        Self { tun, mtu, segments_udp, flat: vec![0; MAX_FRAME].into() }
    }

    /// Sends `packet`, and counts it. Fails with the reason to drop it, or with none if it should wait.
    fn send(&mut self, packet: &mut Mbuf, ledger: &Ledger) -> Result<(), Option<DropReason>> {
        let (size, mut header) = (packet.segment_size(), [0; HEADER_LEN]);
        let mut delegates = size.is_some() || packet.flags().contains(Flags::FILL_L4_CHECKSUM);
        let mut plan = None;
        if delegates {
            packet.gather_headers();
            let network = Layout::parse(packet.data())
                .and_then(|layout| layout.network)
                .ok_or(DropReason::Malformed)?;
            if let Some(size) = size {
                packet.truncate(network.end);
                let pieces = Segmenter::new(packet.data(), packet.len(), size)
                    .ok_or(DropReason::Malformed)?;
                if !kernel_can_segment(&network, packet.len(), &pieces) {
                    return self.send_segments(packet, pieces, ledger);
                }
                plan = Some(pieces);
            } else if !vnet_header::can_delegate(&network, packet.len()) {
                delegates = false;
                checksum::fill_transport(packet, &network)
                    .then_some(())
                    .ok_or(DropReason::Malformed)?;
            }
        }
        let frame = if packet.is_chained() {
            let flat = self.flat.get_mut(..packet.len()).ok_or(DropReason::Oversize)?;
            packet.read_at(0, flat).or(Err(DropReason::Malformed))?;
            flat
        } else {
            packet.data_mut()
        };
        let (longest, frames, bytes) = plan.map_or((frame.len(), 1, frame.len()), |plan| {
            (plan.longest_piece(), plan.remaining(), plan.total_len())
        });
        self.mtu.drop_reason(frame, longest).map_or(Ok(()), Err)?;
        if delegates {
            header = vnet_header::delegate(frame, size).ok_or(DropReason::Malformed)?;
        }
        write(&self.tun, header, frame).map(|()| ledger.passed(frames, bytes))
    }

    /// Likewise for a packet that is segmented here. It can wait only until its first segment has left.
    #[inline(never)]
    fn send_segments(
        &mut self,
        packet: &Mbuf,
        mut pieces: Segmenter,
        ledger: &Ledger,
    ) -> Result<(), Option<DropReason>> {
        self.mtu.drop_reason(packet.data(), pieces.longest_piece()).map_or(Ok(()), Err)?;
        let mut has_begun = false;
        while let Some(piece) = pieces.copy_next(packet, &mut self.flat) {
            match write(&self.tun, [0; HEADER_LEN], piece) {
                Ok(()) => ledger.passed(1, piece.len()),
                Err(reason) if !has_begun => return Err(reason),
                Err(reason) => ledger.dropped_frame(reason.unwrap_or(DropReason::LinkDown), piece),
            }
            has_begun = true;
        }
        Ok(())
    }
}

fn kernel_can_segment(network: &Network, len: usize, pieces: &Segmenter) -> bool {
    vnet_header::can_delegate(network, len)
        && (network.protocol != protocol::UDP || pieces.remaining() <= MAX_UDP_SEGMENTS)
}

fn write(tun: &Tun, header: [u8; HEADER_LEN], frame: &[u8]) -> Result<(), Option<DropReason>> {
    match writev(tun, &[IoSlice::new(&header), IoSlice::new(frame)]) {
        Ok(_) => Ok(()),
        // The last two say that the interface is down, and that it is gone.
        Err(Errno::AGAIN | Errno::INTR | Errno::NOMEM | Errno::IO | Errno::BADFD) => Err(None),
        Err(Errno::INVAL) => Err(Some(DropReason::Malformed)),
        Err(_) => Err(Some(DropReason::DeviceError)),
    }
}

impl Transmit for Sender {
    fn transmit(&mut self, burst: &mut Burst, caches: &mut Caches, ledger: &Ledger) {
        let mut taken = 0;
        for packet in burst.iter_mut() {
            match self.send(packet, ledger) {
                Ok(()) => {}
                Err(None) => break,
                Err(Some(reason)) => ledger.dropped_packet(reason, packet),
            }
            taken += 1;
        }
        caches.free_front(burst, taken);
    }

    fn is_link_down(&mut self) -> bool {
        self.tun.state() != TunState::Up
    }

    fn offloads(&self) -> Flags {
        Flags::FILL_L4_CHECKSUM
    }

    fn can_segment(&self, _: &Mbuf) -> bool {
        self.segments_udp
    }
}
