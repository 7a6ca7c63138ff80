//! A receive ring of 32-byte descriptors, in the format that both series have (`union iavf_32byte_rx_desc`).
#![expect(unsafe_code, reason = "says what the card has written")]

use std::sync::{Arc, Mutex};

#[cfg(target_arch = "x86_64")]
use pollmode_mbuf::Tally;
use pollmode_mbuf::device::RxMetadata;

#[cfg(target_arch = "x86_64")]
use super::avx2::{self, RxLanes};
use super::channel::Channel;
use super::vector::Vector;
use super::virtchnl::Operation;
use crate::base::lock::lock;
use crate::driver::vfio::{MsixVector, Register};
#[cfg(target_arch = "x86_64")]
use crate::drivers::common::card::rx_run::{self, Handle, RxParams, RxRun};
use crate::drivers::common::card::{RxRing, WriteBack, bit};
use crate::{DropReason, Flags, Sleeper};

/// The bits of the second word of a descriptor that the card has written back.
pub(super) const TAG_STRIPPED: u32 = 1 << 2;
pub(super) const CHECKED: u32 = 1 << 3;
pub(super) const HASHED: u32 = 3 << 12;
const IPV6_ROUTED: u32 = 1 << 15;
pub(super) const FRAME_ERROR: u32 = 1 << 19;
const IP_ERROR: u32 = 1 << 22;
const L4_ERROR: u32 = 1 << 23;
const OUTER_IP_ERROR: u32 = 1 << 24;
pub(super) const OVERSIZE: u32 = 1 << 25;
const UNPARSED: u32 = 1 << 26;
pub(super) const TYPE_SHIFT: u32 = 30;
pub(super) const LEN_SHIFT: u32 = 38;
pub(super) const LEN_MASK: u32 = 0x3fff;
/// A checksum is good if only [`CHECKED`] is set of these (`iavf_rx_checksum`).
pub(super) const IP_BITS: u32 = CHECKED | IP_ERROR | OUTER_IP_ERROR;
pub(super) const L4_BITS: u32 = IP_BITS | L4_ERROR | IPV6_ROUTED | UNPARSED;
/// The types of packet that are no tunnels (`libie_rx_pt_lut`). TCP's is UDP's and 2.
pub(super) const IPV4_TYPES: [u8; 2] = [22, 28];
pub(super) const UDP_TYPES: [u8; 2] = [24, 90];

/// Software looks at any checksum that the card does not call good, such as a tunnel's.
#[inline(always)]
pub(super) fn decode([first, second]: [u64; 2]) -> WriteBack {
    let (status, kind) = (second as u32, (second >> TYPE_SHIFT) as u8);
    let is_ipv4 = (IPV4_TYPES[0]..=IPV4_TYPES[1]).contains(&kind);
    let has_ports = UDP_TYPES.iter().any(|&udp| kind.wrapping_sub(udp) | 2 == 2);
    let flags = bit(Flags::HASH, status & HASHED == HASHED)
        | bit(Flags::VLAN_STRIPPED, status & TAG_STRIPPED != 0)
        | bit(Flags::IP_CHECKSUM_GOOD, is_ipv4 && status & IP_BITS == CHECKED)
        | bit(Flags::L4_CHECKSUM_GOOD, has_ports && status & L4_BITS == CHECKED);
    let damage =
        if status & OVERSIZE == 0 { DropReason::DeviceError } else { DropReason::Oversize };
    WriteBack {
        metadata: RxMetadata {
            len: ((second >> LEN_SHIFT) as u32 & LEN_MASK) as u16,
            flags,
            vlan: (first >> 16) as u16,
            hash: (first >> 32) as u32,
            ..RxMetadata::default()
        },
        damage: (status & (FRAME_ERROR | OVERSIZE) != 0).then_some(damage),
        must_restore_tag: false,
    }
}

pub(super) struct Ring {
    pub(super) channel: Arc<Mutex<Channel>>,
    pub(super) number: usize,
    pub(super) tail: Register<u32>,
    pub(super) vector: Vector,
    /// `None` if another receive queue has the same vector, and could mask it.
    pub(super) interrupt: Option<MsixVector>,
    #[cfg(target_arch = "x86_64")]
    pub(super) lanes: Option<RxLanes>,
}

// SAFETY: the vector code does what the scalar code does, to which a test holds it.
unsafe impl RxRing for Ring {
    const DESCRIPTOR_LEN: usize = 32;

    #[inline(always)]
    fn decode(&self, descriptor: [u64; 2]) -> WriteBack {
        decode(descriptor)
    }

    #[cfg(target_arch = "x86_64")]
    #[inline(always)]
    unsafe fn describe_run(&self, params: &RxParams, run: RxRun, most: usize) -> (usize, Tally) {
        // SAFETY: the caller's promise, and there are lanes only if the CPU has AVX2.
        unsafe {
            let first = self.lanes.as_ref().map(|lanes| avx2::describe(lanes, run, most));
            let (count, tally) = first.unwrap_or_default();
            let (more, rest) =
                rx_run::describe(self, params, run.skip::<Self>(count), most - count);
            (
                count + more,
                Tally { bytes: tally.bytes + rest.bytes, flags: tally.flags | rest.flags },
            )
        }
    }

    #[cfg(target_arch = "x86_64")]
    #[inline(always)]
    unsafe fn post_run(&self, params: &RxParams, run: RxRun, fresh: *const Handle, count: usize) {
        // SAFETY: as above.
        unsafe {
            let done = self.lanes.as_ref().map_or(0, |lanes| avx2::post(lanes, run, fresh, count));
            rx_run::post::<Self>(params, run.skip::<Self>(done), fresh.add(done), count - done);
        }
    }

    #[inline(always)]
    fn publish(&mut self, tail: u32) {
        self.tail.write(tail);
    }

    fn unmask(&mut self, sleeper: &mut Sleeper) -> bool {
        let Some(interrupt) = &self.interrupt else {
            self.vector.resume_polling();
            return false;
        };
        interrupt.arm(sleeper);
        self.vector.unmask();
        true
    }

    fn mask(&mut self) {
        self.vector.resume_polling();
    }

    #[inline(always)]
    fn note_poll(&mut self, has_found: bool) {
        self.vector.note_poll(has_found);
    }

    fn halt(&mut self) {
        let _ = lock(&self.channel).switch_queues(Operation::DisableQueues, 1 << self.number, 0);
    }
}
