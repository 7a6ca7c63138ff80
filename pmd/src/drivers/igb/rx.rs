//! A receive ring of advanced descriptors (`union e1000_adv_rx_desc`), and its interrupt.
#![expect(unsafe_code, reason = "says what the card has written")]

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use pollmode_mbuf::device::RxMetadata;

use super::queues;
use super::registers::{EICR, EIMC, EIMS, queue, rx_queue};
use crate::driver::vfio::{MsixVector, Register};
use crate::drivers::common::card::{DESCRIPTOR_LEN, Registers, RxRing, WriteBack, bit};
use crate::{DropReason, Flags, Sleeper};

/// The bits of the second half of a descriptor that the card has written back.
const TAG_STRIPPED: u64 = 1 << 3;
const L4_CHECKED: u64 = 1 << 5;
const IP_CHECKED: u64 = 1 << 6;
const FROM_OTHER_FUNCTION: u64 = 1 << 18;
const L4_ERROR: u64 = 1 << 29;
const IP_ERROR: u64 = 1 << 30;
const FRAME_ERROR: u64 = 1 << 31;
/// In the first half, these say which fields were hashed.
const HASH_TYPE: u64 = 0xf;

/// What becomes of a VLAN tag that the card has stripped.
#[derive(Clone)]
pub(super) enum Tags {
    Report,
    /// A virtual function has no say in stripping. Its PF turns that on for the first VLAN that it asks for.
    Restore {
        /// Until then a tag can only be the port VLAN, which the host keeps from its guest.
        has_own_vlans: Arc<AtomicBool>,
        /// An I350 swaps the bytes of a tag that another function sent (`igbvf_receive_skb`).
        swaps_local: bool,
    },
}

pub(super) struct Ring {
    registers: Registers,
    number: usize,
    tail: Register<u32>,
    /// It has the queue's number, and is masked unless the worker sleeps.
    vector: Option<MsixVector>,
    tags: Tags,
}

impl Ring {
    /// Takes over an enabled queue.
    pub(super) fn new(
        registers: &Registers,
        number: usize,
        vector: Option<MsixVector>,
        tags: Tags,
    ) -> Self {
        let tail = registers.at(rx_queue(number) + queue::TAIL);
        Self { registers: registers.clone(), number, tail, vector, tags }
    }
}

// SAFETY: it has no code of its own for runs.
unsafe impl RxRing for Ring {
    const DESCRIPTOR_LEN: usize = DESCRIPTOR_LEN;

    /// Software looks at any checksum that the card does not call good.
    #[inline(always)]
    fn decode(&self, [hash, status]: [u64; 2]) -> WriteBack {
        let (has_tag, tci) = (status & TAG_STRIPPED != 0, (status >> 48) as u16);
        let (reports, restores, is_swapped) = match &self.tags {
            Tags::Report => (has_tag, false, false),
            Tags::Restore { has_own_vlans, swaps_local } => (
                false,
                has_tag && has_own_vlans.load(Ordering::Relaxed),
                *swaps_local && status & FROM_OTHER_FUNCTION != 0,
            ),
        };
        let flags = bit(Flags::HASH, hash & HASH_TYPE != 0)
            | bit(Flags::VLAN_STRIPPED, reports)
            | bit(Flags::IP_CHECKSUM_GOOD, status & (IP_CHECKED | IP_ERROR) == IP_CHECKED)
            | bit(Flags::L4_CHECKSUM_GOOD, status & (L4_CHECKED | L4_ERROR) == L4_CHECKED);
        WriteBack {
            metadata: RxMetadata {
                len: (status >> 32) as u16,
                flags,
                vlan: if is_swapped { tci.swap_bytes() } else { tci },
                hash: (hash >> 32) as u32,
                ..RxMetadata::default()
            },
            damage: (status & FRAME_ERROR != 0).then_some(DropReason::DeviceError),
            must_restore_tag: restores,
        }
    }

    #[inline(always)]
    fn publish(&mut self, tail: u32) {
        self.tail.write(tail);
    }

    fn unmask(&mut self, sleeper: &mut Sleeper) -> bool {
        let Some(vector) = &self.vector else { return false };
        self.registers.write(EICR, 1 << self.number);
        vector.arm(sleeper);
        self.registers.write(EIMS, 1 << self.number);
        // This read waits for those writes, and for any descriptor that the card wrote before them.
        self.registers.read(EIMS);
        true
    }

    fn mask(&mut self) {
        self.registers.write(EIMC, 1 << self.number);
    }

    fn halt(&mut self) {
        queues::disable(&self.registers, rx_queue(self.number));
    }
}
