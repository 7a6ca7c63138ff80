//! The loops over a run of receive descriptors, as scalar code. A driver may have vector code for them too.
#![expect(unsafe_code, reason = "reads and writes a ring and buffers' metadata through pointers")]

use pollmode_mbuf::Tally;
use pollmode_mbuf::device::{Geometry, Head, RxMetadata};

use super::Shared;
use super::receiver::{DONE, END_OF_PACKET, RxRing};
use crate::driver::barrier;
use crate::driver::shared::BusAddresses;
use crate::drivers::common::frame::{Mtu, PlainLengths};

/// What an `Mbuf` is inside. Copying one moves the buffer.
pub(crate) type Handle = *mut Head;

/// How one queue's buffers are posted, and described afterwards.
pub(crate) struct RxParams {
    pub(crate) geometry: Geometry,
    pub(crate) addresses: BusAddresses,
    pub(crate) headroom: u16,
    /// The bytes that the card may write into a buffer.
    pub(crate) capacity: usize,
    pub(crate) plain: PlainLengths,
}

impl RxParams {
    pub(crate) fn new(Shared { pool, mapping, .. }: &Shared, capacity: usize, mtu: Mtu) -> Self {
        assert!(capacity <= pool.config().data_room());
        Self {
            geometry: Geometry::of(pool),
            addresses: mapping.addresses.clone(),
            headroom: pool.config().headroom,
            capacity,
            plain: mtu.plain(capacity),
        }
    }

    /// Where the card puts a frame in the buffer that begins at `address`.
    #[inline(always)]
    pub(crate) fn bus_address(&self, address: usize) -> u64 {
        self.addresses.of(address - self.geometry.buffers + usize::from(self.headroom))
    }
}

/// Descriptors that lie side by side, and their buffers.
#[derive(Clone, Copy)]
pub(crate) struct RxRun {
    pub(crate) descriptors: *mut u8,
    pub(crate) posted: *mut Handle,
}

impl RxRun {
    #[inline(always)]
    pub(crate) fn skip<R: RxRing>(self, count: usize) -> Self {
        Self {
            descriptors: self.descriptors.wrapping_add(count * R::DESCRIPTOR_LEN),
            posted: self.posted.wrapping_add(count),
        }
    }

    #[inline(always)]
    #[expect(clippy::cast_ptr_alignment, reason = "a descriptor is aligned")]
    pub(crate) fn word(self, nth: usize) -> *mut u64 {
        self.descriptors.cast::<u64>().wrapping_add(nth)
    }
}

/// Describes the frames at the start of `run` in their buffers, for as long as each is whole, sound and of a plain length.
/// Returns their number and their tally.
///
/// # Safety
/// The run has `most` descriptors, each with a buffer.
#[inline(always)]
pub(crate) unsafe fn describe<R: RxRing>(
    ring: &R,
    params: &RxParams,
    mut run: RxRun,
    most: usize,
) -> (usize, Tally) {
    const WHOLE: u64 = DONE | END_OF_PACKET;
    let mut tally = Tally::default();
    for count in 0..most {
        // SAFETY: the caller's promise.
        let read = |nth| u64::from_le(unsafe { run.word(nth).read_volatile() });
        let status = read(1);
        barrier::from_device();
        let said = ring.decode([read(0), status]);
        let len = said.metadata.len.into();
        let is_sound = said.damage.is_none() && !said.must_restore_tag;
        if status & WHOLE != WHOLE || !is_sound || !params.plain.contains(len) {
            return (count, tally);
        }
        (tally.bytes, tally.flags) = (tally.bytes + len, tally.flags | said.metadata.flags);
        // SAFETY: the buffer is the ring's, and a plain length ends within it.
        unsafe {
            (**run.posted).description = RxMetadata { offset: params.headroom, ..said.metadata };
        }
        run = run.skip::<R>(1);
    }
    (most, tally)
}

/// Moves `count` buffers from `fresh` into `run`, and writes their descriptors.
///
/// # Safety
/// Both have that many. The new buffers are of the queue's pool, and the old ones have been moved out.
#[inline(always)]
pub(crate) unsafe fn post<R: RxRing>(
    params: &RxParams,
    run: RxRun,
    fresh: *const Handle,
    count: usize,
) {
    for nth in 0..count {
        let run = run.skip::<R>(nth);
        // SAFETY: the caller's promise.
        unsafe {
            let buffer = fresh.add(nth).read();
            run.posted.write(buffer);
            // From its index, so that its metadata stays out of the cache until it is filled.
            let address = params.bus_address(params.geometry.buffer_of(buffer));
            run.word(0).write_volatile(address.to_le());
            run.word(1).write_volatile(0);
        }
    }
}
