//! For drivers whose device writes straight into buffers. `pollmode` does not export this.
#![expect(
    unsafe_code,
    reason = "sets a buffer's extent without checking it, as the driver reports it"
)]

use std::mem::offset_of;
use std::{ptr, slice};

use super::meta::{Meta, State};
use super::{Burst, Cache, Flags, Mbuf, Pool, Tally};

/// What a receive sets in a buffer's metadata. A value counts only if its flag is raised.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
#[expect(missing_docs, reason = "`Mbuf` has a method for each")]
pub struct RxMetadata {
    pub len: u16,
    pub offset: u16,
    pub flags: Flags,
    pub vlan: u16,
    pub hash: u32,
    pub mark: u32,
}

/// The start of a buffer's metadata. An [`Mbuf`] and a [`RawMbuf`] are each one pointer to this, and an
/// `Option` of either is that or null.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Head {
    /// The buffer's first byte.
    pub buffer: *mut u8,
    /// The packet in it.
    pub description: RxMetadata,
}

const _: () = assert!(
    offset_of!(Meta, buffer) == offset_of!(Head, buffer)
        && offset_of!(Meta, state) == offset_of!(Head, description)
        && offset_of!(Meta, hash) == offset_of!(Head, description.hash)
        && offset_of!(Meta, mark) == offset_of!(Head, description.mark)
        && size_of::<Meta>() == 1 << Geometry::HEAD_SHIFT
);

/// How a pool's metadata and its buffers are related by index.
#[derive(Clone, Copy, Debug)]
pub struct Geometry {
    /// The address of the first [`Head`].
    pub heads: usize,
    /// The address of the first buffer.
    pub buffers: usize,
    /// The distance between buffers. It has 32 bits.
    pub stride: usize,
}

impl Geometry {
    /// The distance between heads is 2 to this power.
    pub const HEAD_SHIFT: i32 = 6;

    /// That of `pool`.
    pub fn of(pool: &Pool) -> Self {
        Self {
            heads: pool.store().addresses().start,
            buffers: pool.region().base().as_ptr().expose_provenance(),
            stride: pool.config().stride(),
        }
    }

    /// The address of the buffer that `head` describes, without reading it.
    #[inline(always)]
    pub fn buffer_of(&self, head: *const Head) -> usize {
        self.buffers + ((head.addr() - self.heads) >> Self::HEAD_SHIFT) * self.stride
    }
}

/// A free buffer, to lend to a device. Its metadata is not written until it has been filled.
#[repr(transparent)]
pub struct RawMbuf(Mbuf);

impl RawMbuf {
    /// Takes one from `cache`.
    #[inline]
    pub fn take(cache: &mut Cache) -> Option<Self> {
        cache.stack_with(1).pop().map(Self)
    }

    /// Whether `cache` has one, or can get one.
    #[inline]
    pub fn is_available(cache: &mut Cache) -> bool {
        !cache.stack_with(1).is_empty()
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

    /// The buffer, to be freed.
    pub fn into_free(self) -> Mbuf {
        self.0
    }

    /// As [`filled`](Self::filled), with all that the device said about it.
    ///
    /// # Safety
    /// As for [`filled`](Self::filled), and the description does not say that it is chained.
    #[inline]
    pub unsafe fn described(mut self, description: RxMetadata) -> Mbuf {
        // SAFETY: the metadata begins with a `Head`.
        unsafe { (*ptr::from_mut(self.0.meta_mut()).cast::<Head>()).description = description };
        self.0
    }
}

/// Gives `swap` the address of `count` raw mbufs, and of as many places at the end of `burst`. It returns
/// the tally of what it put there. Does nothing, and returns false, unless the cache has that many.
///
/// # Safety
/// The burst has room. `swap` takes over each raw mbuf, and fills each place with a valid packet.
#[inline(always)]
pub unsafe fn exchange_runs(
    cache: &mut Cache,
    burst: &mut Burst,
    count: usize,
    swap: impl FnOnce(*const *mut Head, *mut *mut Head) -> Tally,
) -> bool {
    let stack = cache.stack_with(count);
    let Some(kept) = stack.len().checked_sub(count) else { return false };
    // SAFETY: the stack gives up those above `kept`, and the caller vouches for the rest.
    unsafe {
        stack.set_len(kept);
        let added = swap(stack.as_ptr().add(kept).cast(), burst.spare_unchecked(count).cast());
        burst.commit(count, added);
    }
    true
}

/// Notes whether the frames just received `are_prefetched`. Returns whether the application read those before them,
/// so that the next are worth prefetching.
#[inline(always)]
pub fn note_prefetch(burst: &mut Burst, are_prefetched: bool) -> bool {
    burst.are_frames_prefetched = are_prefetched;
    std::mem::take(&mut burst.were_frames_read)
}

/// Gives up the first `count` packets without freeing them, because they have been moved.
#[inline(always)]
pub fn forget_front(burst: &mut Burst, count: usize) {
    burst.forget_front(count);
}

/// Frees `count` packets, at most a burst.
///
/// # Safety
/// Their owner gives them up, and each is one buffer of the pool of `cache`.
#[inline(always)]
pub unsafe fn free_run(cache: &mut Cache, packets: *const Mbuf, count: usize) {
    // SAFETY: the caller's promise.
    unsafe { cache.take_run(count, |out| out.copy_from_nonoverlapping(packets, count)) };
}

/// Gives `swap` each of `items` with a raw mbuf, and appends the packets that it returns. Does nothing, and
/// returns false, unless the cache has that many and the burst has room.
#[inline(always)]
pub fn exchange<T>(
    cache: &mut Cache,
    burst: &mut Burst,
    items: impl ExactSizeIterator<Item = T>,
    mut swap: impl FnMut(T, RawMbuf) -> Mbuf,
) -> bool {
    let count = items.len();
    let (stack, spare) = (cache.stack_with(count), burst.spare(count));
    if stack.len() < count || spare.len() != count {
        return false;
    }
    let (kept, mut added, mut done) = (stack.len() - count, Tally::default(), 0);
    // SAFETY: the stack forgets its top `count` buffers first, so each is read once or leaks.
    // The spare slots that are committed have been written.
    unsafe {
        stack.set_len(kept);
        let fresh = slice::from_raw_parts(stack.as_ptr().add(kept).cast::<RawMbuf>(), count);
        for ((slot, raw), item) in spare.iter_mut().zip(fresh).zip(items) {
            let packet = swap(item, ptr::read(raw));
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

/// Appends a packet for each of `items`, of its length or as much as a buffer takes, whose bytes `fill`
/// writes. Does nothing, and returns false, unless the cache has that many and the burst has room.
#[inline(always)]
pub fn fill_each<T>(
    cache: &mut Cache,
    burst: &mut Burst,
    items: impl ExactSizeIterator<Item = (usize, T)>,
    mut fill: impl FnMut(T, &mut Mbuf),
) -> bool {
    let (headroom, room) = (cache.headroom(), cache.data_room());
    exchange(cache, burst, items, |(len, item), raw| {
        // SAFETY: the headroom and the data room make up a buffer.
        let mut packet = unsafe { raw.filled(headroom, len.min(room) as u16) };
        fill(item, &mut packet);
        packet
    })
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

/// The bytes before the packet, where a device may have left a header of its own.
pub fn headroom(packet: &Mbuf) -> &[u8] {
    // SAFETY: they are the start of the buffer, which is initialised and which the packet owns.
    unsafe { slice::from_raw_parts(packet.meta().buffer.as_ptr(), packet.headroom()) }
}
