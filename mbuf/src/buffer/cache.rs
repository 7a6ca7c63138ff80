//! A thread's private cache of free buffers.
#![expect(unsafe_code, reason = "moves whole runs of pointers between a stack and a burst")]

use std::ops::Range;
use std::ptr;

use super::burst::GROUP;
use super::meta::{Meta, State};
use super::store::CHUNK;
use super::{Burst, Flags, MAX_BURST, Mbuf, Pool, Tally, thread_counts};

/// One thread's free buffers of one pool: a stack, so that the warmest buffer is used next.
pub struct Cache {
    /// Holds at most `limit` between calls, and has room for a burst and a chunk above that.
    stack: Vec<Mbuf>,
    limit: usize,
    addresses: Range<usize>,
    headroom: u16,
    data_room: u16,
    /// Whether this cache has told the pool that its buffers get written.
    has_written: bool,
    pool: Pool,
}

impl Cache {
    fn new(pool: &Pool) -> Self {
        let config = pool.config();
        Self {
            stack: Vec::with_capacity(config.cache_limit() + MAX_BURST + CHUNK),
            limit: config.cache_limit(),
            addresses: pool.store().addresses(),
            headroom: config.headroom,
            data_room: config.data_room() as u16,
            has_written: false,
            pool: pool.clone(),
        }
    }

    /// The longest packet that fits one new buffer.
    #[inline]
    pub fn data_room(&self) -> usize {
        self.data_room.into()
    }

    #[inline]
    pub(super) fn headroom(&self) -> u16 {
        self.headroom
    }

    /// A packet of `len` zeros, chained if need be, or `None` if the pool has too few buffers.
    #[inline]
    pub fn alloc(&mut self, len: usize) -> Option<Mbuf> {
        let mut packet = self.alloc_unzeroed(len)?;
        zero(&mut packet);
        Some(packet)
    }

    /// Like [`alloc`](Self::alloc), for a caller that overwrites every byte: until then the bytes are those of
    /// earlier packets.
    #[doc(hidden)]
    #[inline]
    pub fn alloc_unzeroed(&mut self, len: usize) -> Option<Mbuf> {
        self.note_writing();
        if len <= self.data_room() { self.alloc_segment(len) } else { self.alloc_chain(len) }
    }

    /// A packet that holds a copy of `bytes`, or `None` if the pool has too few buffers.
    #[inline]
    pub fn alloc_copy(&mut self, bytes: &[u8]) -> Option<Mbuf> {
        self.alloc_joined(&[bytes])
    }

    /// A packet that holds a copy of `parts`, end to end.
    #[inline]
    #[doc(hidden)]
    pub fn alloc_joined(&mut self, parts: &[&[u8]]) -> Option<Mbuf> {
        let mut packet = self.alloc_unzeroed(parts.iter().map(|part| part.len()).sum())?;
        let mut offset = 0;
        for part in parts {
            if packet.is_chained() {
                packet.write_at(offset, part).ok()?;
            } else {
                packet.split_first_mut().0[offset..][..part.len()].copy_from_slice(part);
            }
            offset += part.len();
        }
        Some(packet)
    }

    /// A copy of `packet`, with its flags and all that they stand for.
    #[inline]
    pub fn alloc_clone(&mut self, packet: &Mbuf) -> Option<Mbuf> {
        let mut copy = if packet.is_chained() || packet.data().len() > self.data_room() {
            self.copy_segments(packet)?
        } else {
            self.note_writing();
            let mut copy = self.alloc_segment(packet.data().len())?;
            copy_bytes(copy.split_first_mut().0, packet.data());
            copy
        };
        copy.describe_like(packet);
        Some(copy)
    }

    /// Appends a copy of each of `packets` to `burst`, as far as it has room and the pool allows. Returns how many.
    #[doc(hidden)]
    #[inline]
    pub fn clone_burst(&mut self, packets: &[Mbuf], burst: &mut Burst) -> usize {
        let (before, room) = (burst.len(), burst.room());
        let packets = &packets[..packets.len().min(room)];
        let (mut added, mut longest) = (Tally::default(), 0);
        for packet in packets {
            let len = packet.data().len();
            (added.bytes, added.flags) = (added.bytes + len, added.flags | packet.flags());
            longest = longest.max(len);
        }
        let are_plain = !added.flags.contains(Flags::CHAINED) && longest <= self.data_room();
        if packets.is_empty() || !are_plain || self.stack_with(packets.len()).len() < packets.len()
        {
            let push = |packet| burst.push(self.alloc_clone(packet)?).ok();
            return packets.iter().map_while(push).count();
        }
        burst.set_limit(before + packets.len());
        self.alloc_burst_unzeroed(burst, longest);
        burst.set_limit(before + room);
        // Flags guard all else that describes a packet.
        if added.bytes != longest * packets.len() || !added.flags.is_empty() {
            for (copy, packet) in burst[before..].iter_mut().zip(packets) {
                copy.meta_mut().state.len = packet.data().len() as u16;
                copy.describe_like(packet);
            }
        }
        let copies = burst.packets_mut()[before..].as_chunks_mut::<GROUP>();
        let originals = packets.as_chunks::<GROUP>();
        for (group, originals) in copies.0.iter_mut().zip(originals.0) {
            let to = group.each_mut().map(|copy| copy.split_first_mut().0);
            let from = originals.each_ref().map(Mbuf::data);
            to.into_iter().zip(from).for_each(|(to, from)| copy_bytes(to, from));
        }
        for (copy, packet) in copies.1.iter_mut().zip(originals.1) {
            copy_bytes(copy.split_first_mut().0, packet.data());
        }
        packets.len()
    }

    #[inline(never)]
    fn copy_segments(&mut self, packet: &Mbuf) -> Option<Mbuf> {
        let (mut copy, mut offset) = (self.alloc_unzeroed(packet.len())?, 0);
        for segment in packet.segments() {
            copy.write_at(offset, segment).ok()?;
            offset += segment.len();
        }
        Some(copy)
    }

    /// Fills `burst` with packets of `len` zeros, as far as the pool allows. Returns how many.
    #[inline]
    pub fn alloc_burst(&mut self, burst: &mut Burst, len: usize) -> usize {
        let count = self.alloc_burst_unzeroed(burst, len);
        zero_last(burst, count);
        count
    }

    /// Like [`alloc_burst`](Self::alloc_burst), for a caller that overwrites every byte.
    #[doc(hidden)]
    #[inline]
    pub fn alloc_burst_unzeroed(&mut self, burst: &mut Burst, len: usize) -> usize {
        self.note_writing();
        self.alloc_burst_keeping(burst, len, Flags::empty())
    }

    /// Like [`alloc_burst`](Self::alloc_burst), but it does not zero a pool from which nothing else has allocated,
    /// unless `must_zero` says so. It is called once the buffers are taken, and must be true if a device may have
    /// written them.
    #[doc(hidden)]
    #[inline]
    pub fn recycle_burst(
        &mut self,
        burst: &mut Burst,
        len: usize,
        must_zero: impl FnOnce() -> bool,
    ) {
        let count = self.alloc_burst_keeping(burst, len, Flags::empty());
        if self.pool.is_written() || must_zero() {
            zero_last(burst, count);
        }
    }

    /// Like [`alloc_burst_unzeroed`](Self::alloc_burst_unzeroed), but a buffer may keep the [user word](Mbuf::user) that it was
    /// freed with, if nothing has had it since. A generator can thus recognise its own frames, and write only what
    /// differs.
    #[doc(hidden)]
    #[inline]
    pub fn reclaim_burst(&mut self, burst: &mut Burst, len: usize) -> usize {
        self.note_writing();
        self.alloc_burst_keeping(burst, len, Flags::USER)
    }

    #[inline]
    fn note_writing(&mut self) {
        if !self.has_written {
            std::hint::cold_path();
            self.has_written = true;
            self.pool.set_written();
        }
    }

    #[inline(always)]
    fn alloc_burst_keeping(&mut self, burst: &mut Burst, len: usize, keep: Flags) -> usize {
        if len > self.data_room() {
            return self.alloc_chains(burst, len);
        }
        if self.stack.len() < burst.room() {
            self.refill(burst.room());
        }
        let spare = burst.spare(self.stack.len());
        let count = spare.len();
        let kept = self.stack.len() - count;
        let fresh = State::new(self.headroom, len as u16);
        let mut flags = Flags::empty();
        let mut renew = |meta: &mut Meta| {
            let mut state = fresh;
            state.flags = meta.state.flags & keep;
            flags |= state.flags;
            meta.state = state;
        };
        let (groups, rest) = self.stack[kept..].as_chunks_mut::<{ 2 * GROUP }>();
        for group in groups {
            group.each_mut().map(Mbuf::meta_mut).into_iter().for_each(&mut renew);
        }
        rest.iter_mut().map(Mbuf::meta_mut).for_each(renew);
        // SAFETY: the top `count` buffers move into as many spare slots, and the stack forgets them.
        unsafe {
            ptr::copy_nonoverlapping(
                self.stack.as_ptr().add(kept),
                spare.as_mut_ptr().cast(),
                count,
            );
            self.stack.set_len(kept);
            burst.commit(count, Tally { bytes: count * len, flags });
        }
        thread_counts::count_made(count);
        count
    }

    /// The stack, refilled to `wanted` buffers, at most a burst, if the pool has them.
    #[inline]
    pub(super) fn stack_with(&mut self, wanted: usize) -> &mut Vec<Mbuf> {
        if self.stack.len() < wanted {
            self.refill(wanted.min(MAX_BURST));
        }
        &mut self.stack
    }

    #[inline]
    fn alloc_segment(&mut self, len: usize) -> Option<Mbuf> {
        let mut segment = self.stack_with(1).pop()?;
        segment.meta_mut().state = State::new(self.headroom, len as u16);
        thread_counts::count_made(1);
        Some(segment)
    }

    #[cold]
    fn alloc_chain(&mut self, len: usize) -> Option<Mbuf> {
        i32::try_from(len).ok()?;
        // Built from the back, so that linking never walks.
        let full_segments = (len - 1) / self.data_room();
        let mut chain = self.alloc_segment(len - full_segments * self.data_room())?;
        for _ in 0..full_segments {
            let mut head = self.alloc_segment(self.data_room())?;
            head.link(chain);
            thread_counts::count_join();
            chain = head;
        }
        Some(chain)
    }

    #[cold]
    fn alloc_chains(&mut self, burst: &mut Burst, len: usize) -> usize {
        (0..burst.room()).map_while(|_| burst.push(self.alloc_chain(len)?).ok()).count()
    }

    /// Takes the first `count` packets of `burst`, none of them chained, if all are of this pool.
    #[inline]
    fn try_free_run(&mut self, burst: &mut Burst, count: usize) -> bool {
        let (first, last) = (self.addresses.start, self.addresses.end - 1);
        // A difference wraps, setting the top bit, exactly when the address is out of range.
        // Without a branch, the loop becomes vector code.
        let outside = burst[..count].iter().map(Mbuf::address).fold(0, |outside, address| {
            outside | address.wrapping_sub(first) | last.wrapping_sub(address)
        });
        if outside.cast_signed() < 0 {
            return false;
        }
        self.free_run(burst, count);
        true
    }

    /// Takes the first `count` packets of `burst`, which are of this pool and not chained.
    #[inline]
    fn free_run(&mut self, burst: &mut Burst, count: usize) {
        let packets = burst[..count].as_ptr();
        // SAFETY: `count` packets move out, and the burst forgets them.
        unsafe {
            self.take_run(count, |out| {
                ptr::copy_nonoverlapping(packets, out, count);
                burst.forget_front(count);
            });
        }
    }

    /// # Safety
    /// `fill` writes `count` buffers, at most a burst, which are of this pool and not chained.
    #[inline]
    pub(super) unsafe fn take_run(&mut self, count: usize, fill: impl FnOnce(*mut Mbuf)) {
        fill(self.stack.spare_capacity_mut()[..count].as_mut_ptr().cast());
        // SAFETY: those slots were just written.
        unsafe { self.stack.set_len(self.stack.len() + count) };
        self.spill_if_over_limit();
    }

    #[inline]
    fn spill_if_over_limit(&mut self) {
        if self.stack.len() > self.limit {
            self.spill(self.limit / 2);
        }
    }

    /// Gives the coldest buffers to the store, in whole chunks, keeping at least `keep`.
    #[cold]
    fn spill(&mut self, keep: usize) {
        let chunks = self.stack.len().saturating_sub(keep) / CHUNK;
        let mut coldest = self.stack.drain(..chunks * CHUNK);
        for _ in 0..chunks {
            let chunk = std::array::from_fn(|_| coldest.next().expect("whole chunks were drained"));
            self.pool.store().put_chunk(chunk);
        }
    }

    /// Tries to have `wanted` buffers, at most a burst, in the stack.
    #[cold]
    fn refill(&mut self, wanted: usize) {
        let store = self.pool.store();
        // The return list comes first, so that it stays short.
        for buffer in store.take_returned() {
            self.stack.push(buffer);
            if self.stack.len() > self.limit {
                store.put_chunk(std::array::from_fn(|_| {
                    self.stack.pop().expect("the limit exceeds a chunk")
                }));
            }
        }
        while self.stack.len() < wanted {
            let Some(chunk) = store.take_chunk() else { return };
            self.stack.extend(chunk);
        }
    }
}

/// For the shortest frames, two moves of this many bytes are far faster than a call to `memcpy` or `memset`.
const HALF: usize = 32;

#[inline(always)]
fn copy_bytes(to: &mut [u8], from: &[u8]) {
    let len = from.len();
    if (HALF..=2 * HALF).contains(&len) && to.len() == len {
        to[..HALF].copy_from_slice(&from[..HALF]);
        to[len - HALF..][..HALF].copy_from_slice(&from[len - HALF..][..HALF]);
    } else {
        to.copy_from_slice(from);
    }
}

#[inline]
fn zero(packet: &mut Mbuf) {
    packet.segments_mut().for_each(|bytes| bytes.fill(0));
}

/// The last `count` packets of `burst` are new, and so of one length.
#[inline(never)]
fn zero_last(burst: &mut Burst, count: usize) {
    let first = burst.len() - count;
    let mut packets = &mut burst.packets_mut()[first..];
    if packets.first().is_some_and(|packet| !packet.is_chained() && packet.len() <= 2 * HALF) {
        let groups;
        (groups, packets) = packets.as_chunks_mut::<GROUP>();
        for group in groups {
            for bytes in group.each_mut().map(|packet| packet.split_first_mut().0) {
                copy_bytes(bytes, &[0; 2 * HALF][..bytes.len()]);
            }
        }
    }
    packets.iter_mut().for_each(zero);
}

impl Drop for Cache {
    fn drop(&mut self) {
        self.spill(0);
        thread_counts::drop_uncounted(std::mem::take(&mut self.stack));
    }
}

/// One thread's caches, one for each pool that it uses. Receiving and sending borrow them.
#[derive(Default)]
pub struct Caches(Vec<Cache>);

impl Caches {
    /// Caches for `pools`, made now so that the poll loop need not.
    pub fn new<'a>(pools: impl IntoIterator<Item = &'a Pool>) -> Self {
        let mut caches = Self::default();
        for pool in pools {
            caches.of(pool);
        }
        caches
    }

    /// The cache for `pool`, which is made on first use.
    #[inline]
    pub fn of(&mut self, pool: &Pool) -> &mut Cache {
        let index =
            self.0.iter().position(|cache| cache.pool == *pool).unwrap_or_else(|| self.add(pool));
        &mut self.0[index]
    }

    /// Frees every packet in `burst`.
    #[inline(always)]
    pub fn free(&mut self, burst: &mut Burst) {
        self.free_front(burst, burst.len());
    }

    /// Frees the first `count` packets in `burst`.
    #[inline(always)]
    pub fn free_front(&mut self, burst: &mut Burst, count: usize) {
        let count = count.min(burst.len());
        if count == 0 {
            return;
        }
        let plain = !burst.tally().flags.contains(Flags::CHAINED);
        if !(plain
            && self.cache_of(&burst[0]).is_some_and(|cache| cache.try_free_run(burst, count)))
        {
            self.free_one_by_one(burst, count);
        }
    }

    /// Frees one packet. Buffers of a pool that has no cache here go straight back to that pool.
    #[inline]
    pub fn free_one(&mut self, packet: Mbuf) {
        let mut rest = Some(packet);
        while let Some(mut segment) = rest {
            rest = segment.unlink();
            if let Some(cache) = self.cache_of(&segment) {
                cache.stack.push(segment);
                cache.spill_if_over_limit();
            }
        }
    }

    #[cold]
    fn free_one_by_one(&mut self, burst: &mut Burst, count: usize) {
        for packet in std::iter::from_fn(|| burst.pop_front()).take(count) {
            self.free_one(packet);
        }
    }

    #[inline]
    fn cache_of(&mut self, buffer: &Mbuf) -> Option<&mut Cache> {
        self.0.iter_mut().find(|cache| cache.addresses.contains(&buffer.address()))
    }

    #[cold]
    fn add(&mut self, pool: &Pool) -> usize {
        self.0.push(Cache::new(pool));
        self.0.len() - 1
    }
}
