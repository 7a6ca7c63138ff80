//! Packets of several segments.

use std::iter;

use super::{Cache, Flags, Mbuf, NoRoom, thread_counts};

/// Headers that [`Mbuf::gather_headers`] makes contiguous: room for stacked tags, IPv6 with
/// extensions, and TCP with options.
const HEADER_SPAN: usize = 256;
/// The Ethernet addresses, which no hash or checksum covers.
const MAC_SPAN: usize = 12;

impl Mbuf {
    /// Whether the packet has more than one segment.
    #[inline]
    pub fn is_chained(&self) -> bool {
        self.flags().contains(Flags::CHAINED)
    }

    /// The bytes of each segment, in order.
    #[inline]
    pub fn segments(&self) -> impl Iterator<Item = &[u8]> + Clone {
        iter::successors(Some(self), |segment| segment.next_segment()).map(Self::data)
    }

    #[inline]
    pub(crate) fn next_segment(&self) -> Option<&Self> {
        self.meta().next.as_ref()
    }

    /// The bytes of each segment, to change. This drops the hash and the checksum verdicts.
    #[inline]
    pub fn segments_mut(&mut self) -> impl Iterator<Item = &mut [u8]> {
        self.remove_flags(Flags::FROM_BYTES);
        self.split_all_mut()
    }

    #[inline]
    fn split_all_mut(&mut self) -> impl Iterator<Item = &mut [u8]> {
        let mut rest = Some(self);
        iter::from_fn(move || {
            let (bytes, next) = rest.take()?.split_first_mut();
            rest = next;
            Some(bytes)
        })
    }

    /// The pieces that hold `len` bytes from `offset` on, or as many as the packet has.
    pub fn range(&self, mut offset: usize, mut len: usize) -> impl Iterator<Item = &[u8]> {
        self.segments().map(move |bytes| &bytes[overlap(bytes.len(), &mut offset, &mut len)])
    }

    /// Copies bytes from `offset` on into `out`, across segments.
    #[inline]
    pub fn read_at(&self, offset: usize, mut out: &mut [u8]) -> Result<(), NoRoom> {
        self.check_range(offset, out.len())?;
        if !self.is_chained() {
            out.copy_from_slice(&self.data()[offset..offset + out.len()]);
            return Ok(());
        }
        for piece in self.range(offset, out.len()) {
            let (filled, rest) = out.split_at_mut(piece.len());
            filled.copy_from_slice(piece);
            out = rest;
        }
        Ok(())
    }

    /// Overwrites the packet from `offset` on with `bytes`, across segments. Past the Ethernet addresses, this
    /// drops the hash and the checksum verdicts.
    #[inline]
    pub fn write_at(&mut self, mut offset: usize, mut bytes: &[u8]) -> Result<(), NoRoom> {
        self.check_range(offset, bytes.len())?;
        if offset + bytes.len() > MAC_SPAN {
            self.remove_flags(Flags::FROM_BYTES);
        }
        if !self.is_chained() {
            self.split_first_mut().0[offset..offset + bytes.len()].copy_from_slice(bytes);
            return Ok(());
        }
        let mut len = bytes.len();
        for segment in self.split_all_mut() {
            let piece = overlap(segment.len(), &mut offset, &mut len);
            let (now, later) = bytes.split_at(piece.len());
            segment[piece].copy_from_slice(now);
            bytes = later;
        }
        Ok(())
    }

    /// A copy of the whole packet. This allocates, so keep it out of the poll loop.
    pub fn to_vec(&self) -> Vec<u8> {
        self.segments().collect::<Vec<_>>().concat()
    }

    /// Appends `bytes` to the last segment.
    pub fn extend(&mut self, bytes: &[u8]) -> Result<(), NoRoom> {
        self.last_after_growing(0).extend_first(bytes)?;
        self.last_after_growing(bytes.len() as u32);
        Ok(())
    }

    /// Makes `tail` the end of this packet. Gives it back if the packet would exceed 2 GiB.
    #[inline]
    pub fn chain(&mut self, tail: Self) -> Result<(), Self> {
        if self.len() + tail.len() > i32::MAX as usize {
            return Err(tail);
        }
        self.last_after_growing(tail.len() as u32).link(tail);
        thread_counts::count_join();
        Ok(())
    }

    /// Leaves the first `at` bytes, and returns the rest as a packet of its own.
    ///
    /// Between two segments nothing is copied. Otherwise the rest of that one segment is, into a buffer of `cache`. It
    /// fails, changing nothing, if there is none, or if either part would be empty.
    pub fn split_off(&mut self, at: usize, cache: &mut Cache) -> Result<Self, NoRoom> {
        if at == 0 || at >= self.len() {
            return Err(NoRoom);
        }
        let cut_segment =
            self.range(at, usize::MAX).zip(self.segments()).find(|(rest, _)| !rest.is_empty());
        let copy = match cut_segment.filter(|(rest, whole)| rest.len() < whole.len()) {
            Some((rest, _)) => Some(cache.alloc_copy(rest).ok_or(NoRoom)?),
            None => None,
        };
        self.remove_flags(Flags::FROM_BYTES);
        match (copy, self.cut_chain(at)) {
            (Some(mut copy), Some(rest)) => {
                copy.last_after_growing(rest.len() as u32).link(rest);
                Ok(copy)
            }
            (Some(copy), None) => Ok(copy),
            (None, rest) => rest.ok_or(NoRoom).map(|mut rest| {
                // The segment may once have been a packet.
                rest.remove_flags(Flags::all());
                thread_counts::count_made(1);
                rest
            }),
        }
    }

    /// Moves the first `len` bytes into the first segment, unless they are there, and returns them. It fails, changing
    /// nothing, if the packet or its first buffer is too short. The headroom is used up last.
    pub fn make_contiguous(&mut self, len: usize) -> Result<&[u8], NoRoom> {
        let own = self.data().len();
        self.check_range(0, len)?;
        let lacking = len.saturating_sub(own + self.tailroom());
        if lacking > 0 {
            self.keeping(Flags::FROM_BYTES, |packet| {
                packet.prepend(lacking)?;
                packet.data_mut().copy_within(lacking.., 0);
                packet.meta_mut().state.len = own as u16;
                Ok(())
            })?;
        }
        if own < len {
            self.pull_up(len);
        }
        Ok(&self.data()[..len])
    }

    /// Shortens the packet to `len` bytes, freeing the segments that are no longer needed.
    #[inline]
    pub fn truncate(&mut self, len: usize) {
        if len >= self.len() {
            return;
        }
        self.remove_flags(Flags::FROM_BYTES);
        if self.is_chained() {
            return drop(self.cut_chain(len));
        }
        self.meta_mut().state.len = len as u16;
    }

    /// Shortens the packet to `len` bytes, and returns the segments that lie wholly behind those.
    #[inline(never)]
    fn cut_chain(&mut self, mut len: usize) -> Option<Self> {
        let mut rest = Some(self);
        while let Some(segment) = rest.filter(|segment| len < segment.len()) {
            let own = segment.data().len();
            if len <= own {
                segment.meta_mut().state.len = len as u16;
                return segment.unlink();
            }
            len -= own;
            segment.meta_mut().tail_len = len as u32;
            rest = segment.meta_mut().next.as_mut();
        }
        None
    }

    /// Moves bytes forward so that the headers are all in [`data`](Self::data), room permitting.
    #[inline]
    pub fn gather_headers(&mut self) {
        if self.is_chained() {
            self.pull_up(HEADER_SPAN.min(self.data().len() + self.tailroom()));
        }
    }

    #[cold]
    fn pull_up(&mut self, wanted: usize) {
        while self.data().len() < wanted {
            let Some(mut next) = self.unlink() else { return };
            let count = (wanted - self.data().len()).min(next.data().len());
            let moved = self.extend_first(&next.data()[..count]).and_then(|()| next.advance(count));
            debug_assert!(moved.is_ok(), "`wanted` fits the buffer");
            let rest = if next.data().is_empty() { next.unlink() } else { Some(next) };
            if let Some(rest) = rest {
                self.link(rest);
            }
        }
    }

    /// Makes `next` follow this segment, which must be the last.
    #[inline]
    pub(super) fn link(&mut self, next: Self) {
        let meta = self.meta_mut();
        meta.state.flags |= Flags::CHAINED;
        meta.tail_len = next.len() as u32;
        meta.next = Some(next);
    }

    /// Detaches all that follows this segment.
    #[inline]
    pub(super) fn unlink(&mut self) -> Option<Self> {
        let meta = self.meta_mut();
        let next = meta.next.take()?;
        meta.state.flags -= Flags::CHAINED;
        meta.tail_len = 0;
        Some(next)
    }

    /// Walks to the last segment, telling those before it that `added` more bytes follow.
    #[inline]
    fn last_after_growing(&mut self, added: u32) -> &mut Self {
        let mut segment = self;
        while segment.meta().next.is_some() {
            let meta = segment.meta_mut();
            meta.tail_len += added;
            segment = meta.next.as_mut().expect("checked by the loop");
        }
        segment
    }

    #[inline]
    fn check_range(&self, offset: usize, len: usize) -> Result<(), NoRoom> {
        offset.checked_add(len).is_some_and(|end| end <= self.len()).then_some(()).ok_or(NoRoom)
    }
}

/// The part of a segment that a range covers; moves the range past that segment.
#[inline]
fn overlap(segment_len: usize, offset: &mut usize, len: &mut usize) -> std::ops::Range<usize> {
    let start = segment_len.min(*offset);
    let count = (segment_len - start).min(*len);
    *offset -= start;
    *len -= count;
    start..start + count
}
