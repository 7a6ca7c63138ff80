//! For drivers whose device writes straight into buffers. `pollmode` does not export this.
#![expect(unsafe_code, reason = "sets a buffer's extent without checking it, on the driver's word")]

use std::{ptr, slice};

use super::meta::State;
use super::{Burst, Cache, Flags, Mbuf, Tally};

/// A free buffer, to lend to a device. Its metadata is not written until it has been filled.
#[repr(transparent)]
pub struct Blank(Mbuf);

impl Blank {
    /// Takes one from `cache`.
    #[inline]
    pub fn take(cache: &mut Cache) -> Option<Self> {
        cache.stock(1).pop().map(Self)
    }

    /// The address of its first byte, where the headroom begins.
    #[inline]
    pub fn address(&self) -> usize {
        self.0.meta().buffer.as_ptr().expose_provenance()
    }

    /// The packet that the device has put at `offset`.
    ///
    /// # Safety
    /// `offset + len` is at most the size of the buffer, and the device has let go of it.
    #[inline]
    pub unsafe fn filled(mut self, offset: u16, len: u16) -> Mbuf {
        self.0.meta_mut().state = State::new(offset, len);
        self.0
    }
}

/// Gives `swap` each of `items` with a blank, and appends the packets that it returns. Does nothing, and
/// returns false, unless the cache has that many and the burst has room.
#[inline(always)]
pub fn exchange<T>(
    cache: &mut Cache,
    burst: &mut Burst,
    items: impl ExactSizeIterator<Item = T>,
    mut swap: impl FnMut(T, Blank) -> Mbuf,
) -> bool {
    let count = items.len();
    let (stack, spare) = (cache.stock(count), burst.spare(count));
    if stack.len() < count || spare.len() != count {
        return false;
    }
    let (kept, mut added, mut done) = (stack.len() - count, Tally::default(), 0);
    // SAFETY: the stack forgets its top `count` buffers first, so each is read once or leaks.
    // The spare slots that are committed have been written.
    unsafe {
        stack.set_len(kept);
        let blanks = slice::from_raw_parts(stack.as_ptr().add(kept).cast::<Blank>(), count);
        for ((slot, blank), item) in spare.iter_mut().zip(blanks).zip(items) {
            let packet = swap(item, ptr::read(blank));
            added.bytes += packet.data().len();
            added.flags |= packet.flags();
            slot.write(packet);
            done += 1;
        }
        burst.commit(
            done,
            if added.flags.contains(Flags::CHAINED) { Tally::UNKNOWN } else { added },
        );
    }
    true
}

/// Appends `packets`, as many as fit.
#[inline]
pub fn extend(burst: &mut Burst, packets: impl Iterator<Item = Mbuf>) {
    let count = burst
        .spare(usize::MAX)
        .iter_mut()
        .zip(packets)
        .map(|(slot, packet)| slot.write(packet))
        .count();
    // SAFETY: that many slots were written.
    unsafe { burst.commit(count, Tally::UNKNOWN) };
}

/// Gives `take` each of the first `count` packets.
#[inline]
pub fn take_front(burst: &mut Burst, count: usize, mut take: impl FnMut(Mbuf)) {
    // SAFETY: the burst has given up these packets, and each is read once.
    burst.give_up_front(count).iter().for_each(|slot| take(unsafe { slot.assume_init_read() }));
}

/// Frees all of `burst`, without checking whose the buffers are.
///
/// # Safety
/// They are all of the pool of `cache`.
#[inline]
pub unsafe fn free_own(cache: &mut Cache, burst: &mut Burst) {
    if burst.tally().flags.contains(Flags::CHAINED) {
        std::hint::cold_path();
        return std::iter::from_fn(|| burst.pop_front())
            .for_each(|packet| cache.free_chain(packet));
    }
    cache.free_run(burst, burst.len());
}

/// The bytes before the packet, where a device may have left a header of its own.
pub fn headroom(packet: &Mbuf) -> &[u8] {
    // SAFETY: they are the start of the buffer, which is initialised and which the packet owns.
    unsafe { slice::from_raw_parts(packet.meta().buffer.as_ptr(), packet.headroom()) }
}
