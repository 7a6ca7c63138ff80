//! One packet at a time, on any CPU.

use std::ptr;

use pollmode_mbuf::Tally;
use pollmode_mbuf::device::Head;

use super::super::layout::{Block, Cqe, L2_HEADER, Reading, Unit, data_segment};
use super::{Handle, Kernels, Lending, Writing};

pub(in super::super) struct Scalar;

/// Asks for the start of the packet that a receive request was for.
///
/// # Safety
/// `request` is valid.
#[inline(always)]
pub(super) unsafe fn prefetch_packet(request: *const Unit) {
    // SAFETY: the caller's promise.
    let address = u64::from_be_bytes(unsafe { request.cast::<[u8; 8]>().add(1).read() });
    // SAFETY: a prefetch of any address is harmless.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(
            ptr::without_provenance(address as usize),
        );
    }
    // SAFETY: likewise.
    #[cfg(target_arch = "aarch64")]
    unsafe {
        std::arch::asm!("prfm pldl1keep, [{}]", in(reg) address, options(nostack, preserves_flags, readonly));
    }
}

impl Kernels for Scalar {
    #[inline(never)]
    unsafe fn describe(
        reading: &Reading,
        completions: *const Cqe,
        requests: *const Unit,
        posted: *mut Handle,
        out: *mut Handle,
        count: usize,
    ) -> Tally {
        let mut tally = Tally::default();
        for nth in 0..count {
            // SAFETY: the caller's promise.
            unsafe {
                prefetch_packet(requests.add(nth));
                let (buffer, description) = (
                    posted.add(nth).replace(ptr::null_mut()),
                    (*completions.add(nth)).describe(reading),
                );
                (*buffer).description = description;
                out.add(nth).write(buffer);
                tally.bytes += usize::from(description.len);
                tally.flags |= description.flags;
            }
        }
        tally
    }

    #[inline(never)]
    unsafe fn lend(
        lending: &Lending,
        blanks: *const Handle,
        posted: *mut Handle,
        requests: *mut Unit,
        count: usize,
    ) {
        let Lending { geometry, headroom, room, key } = *lending;
        for nth in 0..count {
            // SAFETY: the caller's promise.
            unsafe {
                let blank = blanks.add(nth).read();
                posted.add(nth).write(blank);
                requests.add(nth).write(data_segment(
                    geometry.buffer_of(blank) + headroom,
                    room,
                    key,
                ));
            }
        }
    }

    #[inline(never)]
    unsafe fn write(
        writing: &Writing,
        packets: *const Handle,
        posted: *mut Handle,
        blocks: *mut Block,
        position: usize,
        count: usize,
    ) -> usize {
        let (framing, inlined) = (writing.framing, writing.framing.inlined());
        for nth in 0..count {
            // SAFETY: the caller's promise. The header is read only from a packet that is long enough.
            unsafe {
                let packet = packets.add(nth).read();
                let Head { buffer, description } = *packet;
                let (start, len) =
                    (buffer.wrapping_add(description.offset.into()), usize::from(description.len));
                if !writing.lengths.contains(&len) || !writing.addresses.contains(&start.addr()) {
                    return nth;
                }
                let header = if inlined > 0 {
                    start.cast::<[u8; L2_HEADER]>().read()
                } else {
                    [0; L2_HEADER]
                };
                let mut block = framing.begin(writing.pair, position + nth, 1, &header, false);
                block.0[framing.units()] =
                    data_segment(start.expose_provenance() + inlined, len - inlined, writing.key);
                blocks.add(nth).write(block);
                posted.add(nth).write(packet);
            }
        }
        count
    }
}
