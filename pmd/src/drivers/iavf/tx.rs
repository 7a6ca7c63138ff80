//! A transmit ring (`iavf_tx_map`, `iavf_tx_enable_csum` and `iavf_tso`).
//!
//! The card takes a descriptor that breaks one of its limits for an attack, and stops the function.
#![expect(unsafe_code, reason = "says when the card has finished with a packet")]

use std::sync::{Arc, Mutex};

use pollmode_txq::tso::Tso;

#[cfg(target_arch = "x86_64")]
use super::avx2::{self, TxLanes};
use super::channel::Channel;
use super::vector::Vector;
use super::virtchnl::Operation;
use crate::base::lock::lock;
use crate::driver::barrier;
use crate::driver::vfio::Register;
use crate::drivers::common::card::{Checksums, Offload, TxDescriptors, TxRing, bit};
use crate::header::{Header, Tcp, Udp};
use crate::{Flags, Mbuf};

/// The second word of a descriptor begins with its type, which is 0 for data.
const CONTEXT: u64 = 0x1;
const DONE: u64 = 0xf;
/// The other bits of a data descriptor.
pub(super) const END_OF_PACKET: u64 = 1 << 4;
const REPORT_STATUS: u64 = 1 << 5;
pub(super) const ADD_CRC: u64 = 1 << 6;
const INSERT_TAG: u64 = 1 << 7;
const IPV6: u64 = 1 << 9;
const IPV4: u64 = 2 << 9;
const FILL_IPV4: u64 = 3 << 9;
const FILL_TCP: u64 = 1 << 12;
const FILL_UDP: u64 = 3 << 12;
/// The link's header is counted in pairs of bytes, and the others in fours.
const HEADER_SHIFTS: [u32; 3] = [16, 23, 30];
pub(super) const LEN_SHIFT: u32 = 34;
const TAG_SHIFT: u32 = 48;
/// Those of a context descriptor.
const SEGMENT: u64 = 1 << 4;
const PAYLOAD_SHIFT: u32 = 30;
const SEGMENT_SIZE_SHIFT: u32 = 50;

/// The card gathers a frame from at most eight parts (`__iavf_chk_linearize`).
const PARTS_IN_FRAME: usize = 8;
/// So a segment that any five parts can fill is safe: it touches six, and the headers are one more.
const PARTS_IN_SEGMENT: usize = 5;

pub(super) struct Ring {
    pub(super) channel: Arc<Mutex<Channel>>,
    pub(super) number: usize,
    pub(super) descriptors: TxDescriptors,
    pub(super) tail: Register<u32>,
    pub(super) vector: Vector,
    pub(super) inserts_tags: bool,
    #[cfg(target_arch = "x86_64")]
    pub(super) lanes: Option<TxLanes>,
}

fn checksum_commands(checksums: &Checksums) -> u64 {
    let &Checksums { ip_start, transport_start, is_ipv4, is_tcp, fills_ip, .. } = checksums;
    let network = if fills_ip {
        FILL_IPV4
    } else if is_ipv4 {
        IPV4
    } else {
        IPV6
    };
    let (transport, transport_len) = match checksums.tso {
        _ if !checksums.fills_transport => (0, 0),
        Some(tso) => (FILL_TCP, tso.header_len - transport_start),
        None if is_tcp => (FILL_TCP, Tcp::LEN),
        None => (FILL_UDP, Udp::LEN),
    };
    let lens = [ip_start / 2, (transport_start - ip_start) / 4, transport_len / 4];
    let placed = lens.into_iter().zip(HEADER_SHIFTS).map(|(len, shift)| (len as u64) << shift);
    placed.fold(network | transport, |all, len| all | len)
}

// SAFETY: the card finishes descriptors in order, and marks the last that was published when it has.
unsafe impl TxRing for Ring {
    const SHORTEST_FRAME: usize = 17;
    /// That leaves room in the smallest ring.
    const MOST_PARTS: usize = 40;
    const IS_EMULATED: bool = false;

    fn offloads(&self) -> Flags {
        Flags::FILL_CHECKSUMS | bit(Flags::INSERT_VLAN, self.inserts_tags)
    }

    /// The range is DPDK's (`IAVF_MIN_TSO_MSS`).
    fn can_segment(segment_size: usize, room: usize) -> bool {
        (256..=(PARTS_IN_SEGMENT * room).min(9668)).contains(&segment_size)
    }

    fn can_gather(packet: &Mbuf, parts: &[(u64, usize)]) -> bool {
        let Some(size) = packet.segment_size() else { return parts.len() <= PARTS_IN_FRAME };
        let fills =
            |parts: &[(u64, usize)]| parts.iter().map(|(_, len)| len).sum::<usize>() >= size.into();
        // A segment cannot go on beyond the last part.
        parts.len() < PARTS_IN_FRAME
            || parts[1..parts.len() - 1].windows(PARTS_IN_SEGMENT).all(fills)
    }

    #[cfg(target_arch = "x86_64")]
    #[inline(always)]
    fn describe_run(&mut self, position: usize, packets: &[Mbuf]) -> usize {
        let Some(lanes) = &self.lanes else { return 0 };
        let (descriptors, most) = self.descriptors.run(position);
        // SAFETY: there are lanes only if the CPU has AVX2, and that many descriptors end within the ring.
        unsafe { avx2::send(lanes, &packets[..packets.len().min(most)], descriptors) }
    }

    fn prepare(&mut self, position: usize, packet: &mut Mbuf, offload: &Offload) -> bool {
        let Some(checksums @ Checksums { tso: Some(Tso { header_len, segment_size, .. }), .. }) =
            offload.checksums
        else {
            return false;
        };
        checksums.clear_ip_length(packet);
        let sizes = ((packet.len() - header_len) as u64) << PAYLOAD_SHIFT
            | u64::from(segment_size) << SEGMENT_SIZE_SHIFT;
        self.descriptors.write(position, [0, CONTEXT | SEGMENT | sizes]);
        true
    }

    #[inline(always)]
    fn describe(&mut self, position: usize, parts: &[(u64, usize)], _: usize, offload: &Offload) {
        let commands = ADD_CRC
            | offload.tag.map_or(0, |tci| INSERT_TAG | u64::from(tci) << TAG_SHIFT)
            | offload.checksums.as_ref().map_or(0, checksum_commands);
        for (nth, &(address, len)) in parts.iter().enumerate() {
            let own = bit(END_OF_PACKET, nth + 1 == parts.len()) | (len as u64) << LEN_SHIFT;
            self.descriptors.write(position + nth, [address, commands | own]);
        }
    }

    #[inline(always)]
    fn publish(&mut self, end: usize) {
        self.descriptors.add_to_last_word(end, REPORT_STATUS);
        barrier::to_device();
        self.tail.write(self.descriptors.slot(end) as u32);
    }

    #[inline(always)]
    fn is_done(&mut self, end: usize) -> bool {
        let is_done = self.descriptors.last_word(end) & DONE == DONE;
        self.vector.note_poll(is_done);
        is_done
    }

    #[inline(always)]
    fn prefetch(&mut self, next: usize, oldest_end: usize) {
        self.descriptors.prefetch(next, oldest_end);
    }

    fn halt(&mut self) {
        let _ = lock(&self.channel).switch_queues(Operation::DisableQueues, 0, 1 << self.number);
    }
}
