//! The array in which packets travel together.
#![expect(unsafe_code, reason = "an inline array that is only partly initialised")]

use std::mem::MaybeUninit;
use std::ops::{Deref, DerefMut, Range};
use std::{fmt, ptr, slice};

use super::{Flags, Mbuf};
use crate::header::ParseResults;

/// The most packets that a burst can hold.
pub const MAX_BURST: usize = 512;

/// Per-packet loops follow this many pointers before they store anything. A load can stall until the addresses of
/// all earlier stores are known, so taken one by one, each packet would wait for the one before.
pub(super) const GROUP: usize = 4;

/// What a burst's packets add up to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tally {
    /// The sum of their lengths.
    pub bytes: usize,
    /// The union of their flags.
    pub flags: Flags,
}

/// A reusable queue of packets: receiving appends to it, and sending takes from its front.
///
/// It dereferences to a slice of [`Mbuf`].
///
/// ```
/// # use pollmode_mbuf::{Burst, Caches, Pool, PoolConfig};
/// let (pool, mut caches) = (Pool::new(PoolConfig::new(64))?, Caches::default());
/// let mut burst = Burst::new(32);
/// caches.of(&pool).alloc_burst(&mut burst, 60);
/// burst.edit_headers(|frame| frame.fill(0xff));
/// assert!(burst.len() == 32 && burst[0].data() == [0xff; 60]);
/// caches.free(&mut burst);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[repr(C, align(64))]
pub struct Burst {
    /// `slots[start..end]` are initialised.
    slots: [MaybeUninit<Mbuf>; MAX_BURST],
    start: usize,
    end: usize,
    /// Cached until a packet may have changed, so that counting bytes, looking for offloads and
    /// freeing share one pass over the metadata.
    tally: Tally,
    limit: usize,
    /// How many packets, from the first on, still are as `parse_results` describes them.
    parsed: usize,
    parse_results: Option<Box<ParseResults>>,
    /// Hints for prefetching: whether its frames were read since a driver last asked, and whether that has fetched these.
    pub(super) were_frames_read: bool,
    pub(super) are_frames_prefetched: bool,
}

impl Burst {
    /// An empty burst that takes up to `limit` packets, clamped to 1 to [`MAX_BURST`].
    pub fn new(limit: usize) -> Self {
        Self {
            slots: [const { MaybeUninit::uninit() }; MAX_BURST],
            start: 0,
            end: 0,
            limit: limit.clamp(1, MAX_BURST),
            tally: Tally::default(),
            parsed: 0,
            parse_results: None,
            were_frames_read: false,
            are_frames_prefetched: false,
        }
    }

    /// The same, with room for what [`parse`](Self::parse) finds, so that a poll loop need not allocate it.
    #[doc(hidden)]
    pub fn for_receiving(limit: usize) -> Self {
        let mut burst = Self::new(limit);
        burst.parse_results = Some(ParseResults::new());
        burst
    }

    /// Changes how many packets the burst takes. Those already in it stay.
    #[inline]
    pub fn set_limit(&mut self, limit: usize) {
        self.limit = limit.clamp(1, MAX_BURST);
    }

    /// How many more packets fit.
    #[inline]
    pub fn room(&self) -> usize {
        self.limit.saturating_sub(self.len())
    }

    /// Appends a packet, or gives it back if there is no room.
    #[inline]
    pub fn push(&mut self, packet: Mbuf) -> Result<(), Mbuf> {
        let added = Tally { bytes: packet.len(), flags: packet.flags() };
        let Some(slot) = self.spare(1).first_mut() else { return Err(packet) };
        slot.write(packet);
        // SAFETY: the slot was just written.
        unsafe { self.commit(1, added) };
        Ok(())
    }

    /// Appends a packet without reading it, or gives it back if the array ends here. It ignores the limit.
    #[doc(hidden)]
    #[inline(always)]
    pub fn push_unread(&mut self, packet: Mbuf) -> Result<(), Mbuf> {
        let Some(slot) = self.slots.get_mut(self.end) else { return Err(packet) };
        slot.write(packet);
        (self.end, self.tally.flags) = (self.end + 1, Tally::UNKNOWN.flags);
        Ok(())
    }

    /// Takes the first packet.
    #[inline]
    pub fn pop_front(&mut self) -> Option<Mbuf> {
        // SAFETY: the slot is forgotten right after it is read.
        let packet = unsafe { ptr::read(self.first()?) };
        self.forget_front(1);
        Some(packet)
    }

    /// Takes the packets one by one, from the front. Those that are not taken stay.
    #[inline]
    pub fn drain(&mut self) -> impl Iterator<Item = Mbuf> {
        self.drain_beside_results().0
    }

    /// Takes up to `most` packets from the front, and no more than 32, to be moved to other bursts a set at a time.
    #[doc(hidden)]
    #[inline]
    pub fn deal(&mut self, most: usize) -> Dealer<'_> {
        let (start, count) = (self.start, self.len().min(most).min(Dealer::MOST));
        // The slots keep their contents, and nothing can write to them while they are borrowed.
        self.forget_front(count);
        Dealer { slots: &self.slots[start..start + count], left: ((1_u64 << count) - 1) as u32 }
    }

    #[inline(always)]
    fn drain_beside_results(&mut self) -> (Drain<'_>, Option<&ParseResults>) {
        let Self { slots, start, end, tally, parsed, parse_results, .. } = self;
        // The burst is empty meanwhile, so that forgetting the iterator only leaks.
        let rest = std::mem::take(start)..std::mem::take(end);
        (*tally, *parsed) = (Tally::default(), 0);
        (Drain { slots, rest, extent: (start, end), tally }, parse_results.as_deref())
    }

    #[inline(always)]
    pub(crate) fn drain_parsed(&mut self) -> (impl Iterator<Item = Mbuf>, &ParseResults) {
        let (packets, results) = self.drain_beside_results();
        (packets, results.expect("it was parsed"))
    }

    /// Runs `work`, in which [`parse`](Self::parse) does not allocate: a burst with no room for the results borrows `spare`.
    #[doc(hidden)]
    #[inline(always)]
    pub fn with_parse_room(
        &mut self,
        spare: &mut Option<Box<ParseResults>>,
        work: impl FnOnce(&mut Self),
    ) {
        let borrows = self.parse_results.is_none();
        if borrows {
            (self.parse_results, self.parsed) = (spare.take(), 0);
        }
        work(self);
        if borrows {
            (*spare, self.parsed) = (self.parse_results.take(), 0);
        }
    }

    /// Parses the packets that have come or changed since the last call.
    #[inline]
    pub(crate) fn parse_new_packets(&mut self) {
        if self.parsed < self.len() || self.parse_results.is_none() {
            // Gathering a chain's headers may leave it in one piece.
            if self.tally.flags.contains(Flags::CHAINED) {
                self.tally = Tally::UNKNOWN;
            }
            let mut results = self.parse_results.take().unwrap_or_else(ParseResults::new);
            let first = self.parsed;
            self.were_frames_read = true;
            results.fill(first, &mut self.packets_mut()[first..]);
            (self.parsed, self.parse_results) = (self.len(), Some(results));
        }
    }

    #[inline(always)]
    pub(crate) fn parse_results(&self) -> &ParseResults {
        self.parse_results.as_deref().expect("it was parsed")
    }

    /// For a caller of [`split_if_parsed`](Self::split_if_parsed) that has changed their bytes after all.
    #[doc(hidden)]
    #[inline]
    pub fn forget_parse(&mut self) {
        self.parsed = 0;
    }

    /// The packets, for a caller that changes only their metadata, and their parse if they all have one.
    #[doc(hidden)]
    #[inline(always)]
    pub fn split_if_parsed(&mut self) -> (&mut [Mbuf], Option<&ParseResults>) {
        self.tally = Tally::UNKNOWN;
        // SAFETY: `slots[start..end]` are initialised.
        let packets = unsafe { self.slots[self.start..self.end].assume_init_mut() };
        let is_parsed = self.parsed >= packets.len();
        (packets, self.parse_results.as_deref().filter(|_| is_parsed))
    }

    /// Gives the packets from position `from` on these hashes, as far as there are both. The parse is kept.
    #[doc(hidden)]
    #[inline(always)]
    pub fn set_hashes<const N: usize>(&mut self, from: usize, hashes: &[u32; N]) {
        let packets = &mut self.packets_mut()[from..];
        let set = |(packet, &hash): (&mut Mbuf, &u32)| packet.set_hash(hash);
        match packets.first_chunk_mut::<N>() {
            Some(all) => all.iter_mut().zip(hashes).for_each(set),
            None => packets.iter_mut().zip(hashes).for_each(set),
        }
        self.tally.flags |= Flags::HASH;
    }

    /// Moves up to `count` packets from the front of `other` to the back of this burst.
    #[inline]
    pub fn take_from(&mut self, other: &mut Self, count: usize) {
        let spare = self.spare(count.min(other.len()));
        let count = spare.len();
        // SAFETY: both sides have `count` slots; the packets are committed here and forgotten there.
        unsafe {
            ptr::copy_nonoverlapping(other.as_ptr(), spare.as_mut_ptr().cast(), count);
            self.commit(count, Tally::UNKNOWN);
        }
        other.forget_front(count);
    }

    /// Passes each packet from position `from` on through `keep`, which returns those that stay.
    #[inline]
    pub fn filter_from(&mut self, from: usize, mut keep: impl FnMut(Mbuf) -> Option<Mbuf>) {
        /// Closes the gap before the packets that were not visited, should `keep` panic.
        struct CloseGap<'a> {
            burst: &'a mut Burst,
            unvisited: Range<usize>,
        }
        impl Drop for CloseGap<'_> {
            #[inline]
            fn drop(&mut self) {
                for index in self.unvisited.clone() {
                    self.burst.slots.swap(self.burst.end, index);
                    self.burst.end += 1;
                }
            }
        }

        let unvisited = self.start + from.min(self.len())..self.end;
        (self.end, self.tally) = (unvisited.start, Tally::UNKNOWN);
        self.parsed = self.parsed.min(from);
        let CloseGap { burst, unvisited } = &mut CloseGap { burst: self, unvisited };
        for index in unvisited {
            // SAFETY: the slot was initialised, is now beyond `end`, and is read once.
            if let Some(packet) = keep(unsafe { burst.slots[index].assume_init_read() }) {
                burst.slots[burst.end].write(packet);
                burst.end += 1;
            }
        }
    }

    /// Calls `edit` with each packet's first segment, after gathering any split headers into it.
    ///
    /// This is the fastest way to rewrite headers, because no length can change. It drops each packet's hash and
    /// checksum verdicts.
    #[inline(always)]
    pub fn edit_headers(&mut self, mut edit: impl FnMut(&mut [u8])) {
        if self.tally().flags.intersects(Flags::CHAINED | Flags::FROM_BYTES) {
            self.prepare_for_editing();
        }
        (self.parsed, self.were_frames_read) = (0, true);
        let (groups, rest) = self.packets_mut().as_chunks_mut::<GROUP>();
        for group in groups {
            for frame in group.each_mut().map(|packet| packet.split_first_mut().0) {
                edit(frame);
            }
        }
        for packet in rest {
            edit(packet.split_first_mut().0);
        }
    }

    #[inline(never)]
    fn prepare_for_editing(&mut self) {
        let are_prefetched = std::mem::take(&mut self.are_frames_prefetched);
        let prepare = |packet: &mut Mbuf| packet.remove_flags(Flags::FROM_BYTES);
        if are_prefetched {
            self.packets_mut().iter_mut().for_each(prepare);
        } else {
            for packet in self.packets_mut() {
                prepare(packet);
                // It is mostly a card that sets those flags, and then no core has seen the bytes yet.
                crate::prefetch_for_write::<1>(packet.data().as_ptr());
            }
        }
        self.tally.flags -= Flags::FROM_BYTES;
        if self.tally.flags.contains(Flags::CHAINED) {
            self.iter_mut().for_each(Mbuf::gather_headers);
        }
    }

    /// The packets' total length and the union of their flags.
    #[inline]
    pub fn tally(&mut self) -> Tally {
        if self.tally.flags.intersects(Tally::UNKNOWN.flags) {
            self.tally = Tally::of(self);
        }
        self.tally
    }

    /// The same, or else [`Tally::UNKNOWN`]'s flag, without reading the packets.
    #[inline]
    pub(super) fn tally_if_known(&self) -> Tally {
        self.tally
    }

    /// Uninitialised slots for up to `wanted` more packets, as the limit allows.
    #[inline]
    pub(super) fn spare(&mut self, wanted: usize) -> &mut [MaybeUninit<Mbuf>] {
        let count = wanted.min(self.room());
        if self.end + count > MAX_BURST {
            self.move_to_front();
        }
        &mut self.slots[self.end..self.end + count]
    }

    /// The first of `count` uninitialised slots, for a caller that knows there is room for them.
    #[inline(always)]
    pub(super) fn spare_unchecked(&mut self, count: usize) -> *mut Mbuf {
        debug_assert!(count <= self.room());
        if self.end + count > MAX_BURST {
            self.move_to_front();
        }
        self.slots.as_mut_ptr().wrapping_add(self.end).cast()
    }

    /// Appends the first `count` spare slots, whose tally is `added`, which may be unknown.
    ///
    /// # Safety
    /// That many slots of the last `spare` were written.
    #[inline]
    pub(super) unsafe fn commit(&mut self, count: usize, added: Tally) {
        self.end += count;
        self.tally.bytes += added.bytes;
        self.tally.flags |= added.flags;
    }

    /// Gives up the first `count` packets without dropping them; the caller has moved them away.
    #[inline]
    pub(super) fn forget_front(&mut self, count: usize) {
        self.parsed = 0;
        if count >= self.len() {
            (self.start, self.end, self.tally) = (0, 0, Tally::default());
        } else {
            self.start += count;
            self.tally = Tally::UNKNOWN;
        }
    }

    #[cold]
    fn move_to_front(&mut self) {
        self.slots[..self.end].rotate_left(self.start);
        (self.start, self.end) = (0, self.end - self.start);
    }

    /// The packets, for changes that leave the tally right.
    #[inline]
    pub(super) fn packets_mut(&mut self) -> &mut [Mbuf] {
        let len = self.len();
        // SAFETY: `slots[start..end]` are initialised.
        unsafe { slice::from_raw_parts_mut(self.slots.as_mut_ptr().add(self.start).cast(), len) }
    }
}

/// Takes a burst's packets, and gives it back those that are left.
struct Drain<'a> {
    slots: &'a [MaybeUninit<Mbuf>; MAX_BURST],
    /// These slots are initialised.
    rest: Range<usize>,
    extent: (&'a mut usize, &'a mut usize),
    tally: &'a mut Tally,
}

impl Iterator for Drain<'_> {
    type Item = Mbuf;

    #[inline(always)]
    fn next(&mut self) -> Option<Mbuf> {
        // SAFETY: each index of `rest` is that of an initialised slot, and comes once.
        self.rest.next().map(|index| unsafe { self.slots.get_unchecked(index).assume_init_read() })
    }

    #[inline(always)]
    fn size_hint(&self) -> (usize, Option<usize>) {
        self.rest.size_hint()
    }
}

impl Drop for Drain<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        if !self.rest.is_empty() {
            (*self.extent.0, *self.extent.1) = (self.rest.start, self.rest.end);
            *self.tally = Tally::UNKNOWN;
        }
    }
}

/// The packets of [`Burst::deal`]. A set of them is a bit for each position. Iterating takes those that are left.
#[doc(hidden)]
pub struct Dealer<'a> {
    slots: &'a [MaybeUninit<Mbuf>],
    /// These slots are initialised.
    left: u32,
}

impl Dealer<'_> {
    /// The most packets that it has.
    pub const MOST: usize = u32::BITS as usize;

    /// Appends those of `set` to `burst`, in order, as far as there is room. Returns how many.
    #[inline(always)]
    pub fn give(&mut self, set: u32, burst: &mut Burst) -> usize {
        let (mut wanted, mut count) = (Dealer { slots: self.slots, left: self.left & set }, 0);
        self.left &= !set;
        for (slot, packet) in burst.spare(Self::MOST).iter_mut().zip(&mut wanted) {
            slot.write(packet);
            count += 1;
        }
        self.left |= std::mem::take(&mut wanted.left);
        // SAFETY: so many spare slots were just written.
        unsafe { burst.commit(count, Tally::UNKNOWN) };
        count
    }
}

impl Iterator for Dealer<'_> {
    type Item = Mbuf;

    #[inline(always)]
    fn next(&mut self) -> Option<Mbuf> {
        let position = (self.left != 0).then(|| self.left.trailing_zeros() as usize)?;
        self.left &= self.left - 1;
        // SAFETY: each bit of `left` is that of an initialised slot, and was cleared just now.
        Some(unsafe { self.slots.get_unchecked(position).assume_init_read() })
    }
}

impl Drop for Dealer<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.for_each(drop);
    }
}

impl Tally {
    /// A flag that no packet has. It survives a union, so adding to an unknown tally needs no branch.
    pub(super) const UNKNOWN: Self = Self { bytes: 0, flags: Flags::from_bits_retain(1 << 15) };

    #[inline(never)]
    fn of(packets: &[Mbuf]) -> Self {
        let (mut bytes, mut flags) = (0, Flags::empty());
        let mut add = |packet: &Mbuf| {
            bytes += packet.data().len();
            flags |= packet.flags();
        };
        let (groups, rest) = packets.as_chunks::<{ 2 * GROUP }>();
        for group in groups {
            group.iter().for_each(&mut add);
        }
        rest.iter().for_each(add);
        if flags.contains(Flags::CHAINED) {
            std::hint::cold_path();
            bytes = packets.iter().map(Mbuf::len).sum();
        }
        Self { bytes, flags }
    }
}

impl Deref for Burst {
    type Target = [Mbuf];

    #[inline]
    fn deref(&self) -> &[Mbuf] {
        // SAFETY: `slots[start..end]` are initialised.
        unsafe {
            slice::from_raw_parts(self.slots.as_ptr().add(self.start).cast(), self.end - self.start)
        }
    }
}

impl DerefMut for Burst {
    #[inline]
    fn deref_mut(&mut self) -> &mut [Mbuf] {
        (self.tally, self.parsed) = (Tally::UNKNOWN, 0);
        self.packets_mut()
    }
}

impl Drop for Burst {
    fn drop(&mut self) {
        // SAFETY: the burst owns these packets, and is not used again.
        unsafe { ptr::drop_in_place(self.packets_mut()) };
    }
}

impl fmt::Debug for Burst {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.iter()).finish()
    }
}
