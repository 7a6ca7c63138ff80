//! A transmit ring, and the ring in which the card completes its packets (`vmxnet3_tq_xmit`).
#![expect(unsafe_code, reason = "says when the card has finished with a packet")]

use std::sync::Arc;

use super::completions::Completions;
use super::generation;
use crate::Flags;
use crate::driver::barrier;
use crate::driver::vfio::Register;
use crate::drivers::common::card::{DESCRIPTOR_LEN, Lent, Offload, Shared, TxRing};
use crate::header::{Ethernet, Header};

/// The bits of the second half of a descriptor. The low 14 have its length.
const GENERATION_SHIFT: u32 = 14;
const FIELD_OR_SEGMENT_SHIFT: u32 = 18;
const HEADER_SHIFT: u32 = 32;
const FILL_TRANSPORT: u64 = 2 << 42;
const SEGMENT: u64 = 3 << 42;
/// It ends a packet, and asks for a completion.
const END_OF_PACKET: u64 = 3 << 44;
const INSERT_TAG: u64 = 1 << 47;
const TAG_SHIFT: u32 = 48;

pub(super) struct Ring {
    pub(super) shared: Arc<Shared>,
    pub(super) memory: Lent,
    pub(super) size: usize,
    pub(super) completions: Completions,
    pub(super) producer: Register<u32>,
    /// How many descriptors the card has been given, and how many it has finished.
    pub(super) published: usize,
    pub(super) done: usize,
}

// SAFETY: the card completes packets in order, each by its last descriptor, which is checked to be one that it has.
unsafe impl TxRing for Ring {
    const SHORTEST_FRAME: usize = Ethernet::LEN;
    const MOST_PARTS: usize = 16;
    const IS_EMULATED: bool = true;

    fn offloads(&self) -> Flags {
        Flags::FILL_L4_CHECKSUM | Flags::INSERT_VLAN
    }

    #[inline(always)]
    fn describe(&mut self, position: usize, parts: &[(u64, usize)], _: usize, offload: &Offload) {
        let mut requests = offload.tag.map_or(0, |tci| INSERT_TAG | u64::from(tci) << TAG_SHIFT);
        if let Some(checksums) = offload.checksums.filter(|checksums| checksums.fills_transport) {
            let (mode, header_len, value) = match checksums.tso {
                Some(tso) => (SEGMENT, tso.header_len, tso.segment_size.into()),
                None => (FILL_TRANSPORT, checksums.transport_start, checksums.transport_field()),
            };
            requests |= mode
                | (header_len as u64) << HEADER_SHIFT
                | (value as u64) << FIELD_OR_SEGMENT_SHIFT;
        }
        // The card may be polling, and a descriptor's generation hands it over. So the first goes last.
        for (nth, &(address, len)) in parts.iter().enumerate().rev() {
            let offset = ((position + nth) & (self.size - 1)) * DESCRIPTOR_LEN;
            let own = if nth == 0 { requests } else { 0 }
                | if nth + 1 == parts.len() { END_OF_PACKET } else { 0 };
            self.memory.write(offset, address);
            barrier::to_device();
            self.memory.write(
                offset + 8,
                own | generation(position + nth, self.size) << GENERATION_SHIFT | len as u64,
            );
        }
    }

    #[inline]
    fn publish(&mut self, end: usize) {
        self.published = end;
        barrier::to_device();
        self.producer.write((end & (self.size - 1)) as u32);
    }

    #[inline]
    fn is_done(&mut self, end: usize) -> bool {
        while self.done < end
            && let Some([last, _]) = self.completions.peek()
        {
            let count = 1 + ((last as usize & 0xfff).wrapping_sub(self.done) & (self.size - 1));
            if self.done + count > self.published {
                self.shared.report_bad_descriptor();
                break;
            }
            self.done += count;
            self.completions.advance();
        }
        self.done >= end
    }
}
