//! A transmit ring of advanced descriptors (`igb_tx_map`, `igb_tx_csum` and `igb_tso`).
#![expect(unsafe_code, reason = "says when the card has finished with a packet")]

use super::queues;
use super::registers::{self, queue};
use crate::driver::barrier;
use crate::driver::vfio::Register;
use crate::drivers::common::card::{
    Checksums, Lent, Offload, Registers, TxDescriptors, TxRing, bit,
};
use crate::{Flags, Mbuf};

/// The bits of the second half of a data descriptor. The first of them has the type, and asks for an FCS.
const DATA: u64 = 3 << 20 | 1 << 25 | 1 << 29;
const END_OF_PACKET: u64 = 1 << 24;
const REPORT_STATUS: u64 = 1 << 27;
const INSERT_TAG: u64 = 1 << 30;
const SEGMENT: u64 = 1 << 31;
const DONE: u64 = 1 << 32;
const FILL_IP: u64 = 1 << 40;
const FILL_TRANSPORT: u64 = 1 << 41;
const PAYLOAD_SHIFT: u32 = 46;
/// Those of the second half of a context descriptor.
const CONTEXT: u64 = 2 << 20 | 1 << 29;
const IPV4: u64 = 1 << 10;
const TCP: u64 = 1 << 11;

pub(super) struct Ring {
    registers: Registers,
    number: usize,
    descriptors: TxDescriptors,
    /// The context that the card has for this queue.
    context: [u64; 2],
    tail: Register<u32>,
}

impl Ring {
    /// Takes over an enabled queue.
    pub(super) fn new(registers: &Registers, number: usize, memory: (Lent, usize)) -> Self {
        let tail = registers.at(registers::tx_queue(number) + queue::TAIL);
        let descriptors = TxDescriptors::new(memory);
        Self { registers: registers.clone(), number, descriptors, context: [0; 2], tail }
    }
}

// SAFETY: the card finishes descriptors in order, and marks the last that was published when it has.
unsafe impl TxRing for Ring {
    /// The card pads short frames, but only from this length on (`igb_xmit_frame`).
    const SHORTEST_FRAME: usize = 17;
    /// That leaves room in the smallest ring.
    const MOST_PARTS: usize = 40;
    const IS_EMULATED: bool = true;

    fn offloads(&self) -> Flags {
        Flags::FILL_CHECKSUMS | Flags::INSERT_VLAN
    }

    fn prepare(&mut self, position: usize, packet: &mut Mbuf, offload: &Offload) -> bool {
        let mut context = [u64::from(offload.tag.unwrap_or(0)) << 16, CONTEXT];
        if let Some(checksums @ Checksums { ip_start, transport_start, is_ipv4, is_tcp, tso, .. }) =
            offload.checksums
        {
            context[0] |= ((ip_start << 9) | (transport_start - ip_start)) as u64;
            context[1] |= bit(IPV4, is_ipv4) | bit(TCP, is_tcp);
            if let Some(tso) = tso {
                context[1] |= ((tso.header_len - transport_start) as u64) << 40
                    | u64::from(tso.segment_size) << 48;
                checksums.clear_ip_length(packet);
            }
        }
        let is_new = std::mem::replace(&mut self.context, context) != context;
        if is_new {
            self.descriptors.write(position, context);
        }
        is_new
    }

    #[inline(always)]
    fn describe(
        &mut self,
        position: usize,
        parts: &[(u64, usize)],
        mut len: usize,
        offload: &Offload,
    ) {
        let mut commands = DATA | bit(INSERT_TAG, offload.tag.is_some());
        if let Some(Checksums { fills_ip, fills_transport, tso, .. }) = offload.checksums {
            commands |= bit(FILL_IP, fills_ip)
                | bit(FILL_TRANSPORT, fills_transport)
                | bit(SEGMENT, tso.is_some());
            len -= tso.map_or(0, |tso| tso.header_len);
        }
        commands |= (len as u64) << PAYLOAD_SHIFT;
        for (nth, &(address, len)) in parts.iter().enumerate() {
            self.descriptors.write(
                position + nth,
                [address, commands | bit(END_OF_PACKET, nth + 1 == parts.len()) | len as u64],
            );
        }
    }

    #[inline]
    fn publish(&mut self, end: usize) {
        self.descriptors.add_to_last_word(end, REPORT_STATUS);
        barrier::to_device();
        self.tail.write(self.descriptors.slot(end) as u32);
    }

    #[inline]
    fn is_done(&mut self, end: usize) -> bool {
        self.descriptors.last_word(end) & DONE != 0
    }

    #[inline(always)]
    fn prefetch(&mut self, next: usize, oldest_end: usize) {
        self.descriptors.prefetch(next, oldest_end);
    }

    fn halt(&mut self) {
        queues::disable(&self.registers, registers::tx_queue(self.number));
    }
}
