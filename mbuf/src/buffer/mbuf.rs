//! The owning pointer to a buffer, and the bytes of its first segment.
#![expect(unsafe_code, reason = "turns pool memory into references")]

use std::ptr::NonNull;
use std::{fmt, slice};

use super::meta::{Flags, Meta};
use super::store::Store;
use super::thread_counts;
use crate::header::PacketBytes;

/// A packet: one buffer, or a chain of them.
///
/// It is a single owning pointer. Sending moves it, and dropping it on any thread returns it to its
/// pool, although [`Caches::free`](super::Caches::free) does that faster.
///
/// A call that can change any byte, or that moves the packet's start or cuts off its end, drops the
/// [hash](Self::hash) and the [checksum verdicts](Flags::VERDICTS). Changes through [`parse`](Self::parse) keep
/// those that stay true.
///
/// ```
/// # use pollmode_mbuf::{Caches, Pool, PoolConfig, header::ether_type};
/// let (pool, mut caches) = (Pool::new(PoolConfig::new(64))?, Caches::default());
/// let mut packet = caches.of(&pool).alloc_copy(&[0; 60]).ok_or("the pool is empty")?;
/// packet.push_vlan(ether_type::VLAN, 7)?;
/// assert_eq!((packet.len(), packet.headroom()), (64, 124));
/// assert_eq!(packet.parse()?.vlan().map(|tag| tag.id()), Some(7));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[repr(transparent)]
pub struct Mbuf(NonNull<Meta>);

// SAFETY: an `Mbuf` is the only way to its metadata and bytes, and its store is `Sync`.
unsafe impl Send for Mbuf {}
// SAFETY: a shared `Mbuf` only reads.
unsafe impl Sync for Mbuf {}

/// The buffer has too little room, or the packet too few bytes, for the change.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the change does not fit the packet's buffer")]
pub struct NoRoom;

impl Mbuf {
    /// # Safety
    /// `meta` is an initialised entry of a live store, and no other `Mbuf` owns it.
    #[inline]
    pub(super) unsafe fn from_raw(meta: NonNull<Meta>) -> Self {
        Self(meta)
    }

    /// Tells this packet from every other that exists now.
    #[doc(hidden)]
    #[inline]
    pub fn address(&self) -> usize {
        self.0.addr().get()
    }

    #[inline]
    pub(super) fn meta(&self) -> &Meta {
        // SAFETY: `self` owns the entry, and the store stays mapped while any buffer is out.
        unsafe { self.0.as_ref() }
    }

    #[inline]
    pub(super) fn meta_mut(&mut self) -> &mut Meta {
        // SAFETY: as in `meta`, and `self` is borrowed exclusively.
        unsafe { self.0.as_mut() }
    }

    #[inline]
    fn start(&self) -> *mut u8 {
        let meta = self.meta();
        // SAFETY: the offset is inside the buffer.
        unsafe { meta.buffer.add(meta.state.offset.into()).as_ptr() }
    }

    /// The length of the packet, in all segments.
    #[inline]
    pub fn len(&self) -> usize {
        usize::from(self.meta().state.len) + self.meta().tail_len as usize
    }

    /// Whether the packet has no bytes.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The bytes of the first segment: the whole packet, unless it [is chained](Self::is_chained).
    #[inline]
    pub fn data(&self) -> &[u8] {
        // SAFETY: `offset + len` is inside the buffer, which is initialised and which `self` owns.
        unsafe { slice::from_raw_parts(self.start(), self.meta().state.len.into()) }
    }

    /// The `N` bytes of the buffer from the packet's start on, whether or not the packet is that long.
    #[cfg(target_arch = "x86_64")]
    #[inline]
    pub(crate) fn buffer_from_start<const N: usize>(&self) -> Option<&[u8; N]> {
        let fits = self.headroom() + N <= self.meta().buffer_size.into();
        // SAFETY: they are inside the buffer, which is initialised and which `self` owns.
        fits.then(|| unsafe { &*self.start().cast() })
    }

    /// The bytes of the first segment, to change. This drops the hash and the checksum verdicts.
    #[inline]
    pub fn data_mut(&mut self) -> &mut [u8] {
        self.remove_flags(Flags::FROM_BYTES);
        self.split_first_mut().0
    }

    /// All that parsed headers need of the packet.
    #[inline]
    pub(crate) fn borrow_bytes(&mut self) -> PacketBytes<'_> {
        let (first, meta) = self.split_mut();
        PacketBytes { first, rest: meta.next.as_ref(), flags: &mut meta.state.flags }
    }

    /// The first segment's bytes, and the rest of the chain.
    #[inline]
    pub(super) fn split_first_mut(&mut self) -> (&mut [u8], Option<&mut Self>) {
        let (bytes, meta) = self.split_mut();
        (bytes, meta.next.as_mut())
    }

    #[inline]
    fn split_mut(&mut self) -> (&mut [u8], &mut Meta) {
        // SAFETY: as in `data`, and `self` is borrowed exclusively. Bytes and metadata are disjoint.
        let bytes =
            unsafe { slice::from_raw_parts_mut(self.start(), self.meta().state.len.into()) };
        (bytes, self.meta_mut())
    }

    /// The free bytes before the packet.
    #[inline]
    pub fn headroom(&self) -> usize {
        self.meta().state.offset.into()
    }

    /// The free bytes after the first segment.
    #[inline]
    pub fn tailroom(&self) -> usize {
        let meta = self.meta();
        (meta.buffer_size - meta.state.offset - meta.state.len).into()
    }

    /// Grows the packet into the headroom, and returns the new bytes, zeroed.
    #[inline]
    pub fn prepend(&mut self, count: usize) -> Result<&mut [u8], NoRoom> {
        if count > self.headroom() {
            return Err(NoRoom);
        }
        let state = &mut self.meta_mut().state;
        state.offset -= count as u16;
        state.len += count as u16;
        let added = &mut self.data_mut()[..count];
        added.fill(0);
        Ok(added)
    }

    /// Takes `count` bytes off the front of the first segment; they become headroom.
    #[inline]
    pub fn advance(&mut self, count: usize) -> Result<(), NoRoom> {
        let state = &mut self.meta_mut().state;
        if count > state.len.into() {
            return Err(NoRoom);
        }
        state.offset += count as u16;
        state.len -= count as u16;
        state.flags -= Flags::FROM_BYTES;
        Ok(())
    }

    /// Appends `bytes` to the first segment alone.
    #[inline]
    pub(super) fn extend_first(&mut self, bytes: &[u8]) -> Result<(), NoRoom> {
        if bytes.len() > self.tailroom() {
            return Err(NoRoom);
        }
        let old_len = self.data().len();
        self.meta_mut().state.len += bytes.len() as u16;
        self.split_first_mut().0[old_len..].copy_from_slice(bytes);
        Ok(())
    }
}

impl Drop for Mbuf {
    fn drop(&mut self) {
        // A loop, so that a long chain cannot overflow the stack.
        let mut rest = self.unlink();
        while let Some(mut segment) = rest {
            rest = segment.unlink();
            thread_counts::drop_uncounted(segment);
        }
        thread_counts::count_drop();
        // SAFETY: `self` owned the buffer, which is now unchained, and is never used again.
        unsafe { Store::take_back(self.0) };
    }
}

impl fmt::Debug for Mbuf {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Mbuf(")?;
        crate::header::summary::of_frame(self.data(), self.len(), f)?;
        self.flags().iter_names().try_for_each(|(name, _)| write!(f, ", {name}"))?;
        f.write_str(")")
    }
}
