//! A bounded queue of packets from one thread to another, moved a burst at a time.
#![expect(unsafe_code, reason = "copies runs of pointers through memory that two threads share")]

use std::cell::UnsafeCell;
use std::mem::MaybeUninit;
use std::ptr;
use std::sync::Arc;

use crossbeam::utils::CachePadded;

use super::{Burst, Flags, Mbuf, Tally};
use crate::prefetch;
use crate::sync::atomic::{AtomicUsize, Ordering};

/// There is one [`BurstTally`] for this many slots.
const SLOTS_PER_TALLY: usize = 8;

const SLOTS_PER_LINE: usize = 64 / size_of::<Mbuf>();

/// With this many more waiting, packets are taken to be cold.
const DEEP_BACKLOG: usize = 64;

/// What to prefetch of a burst that is soon to be received. Each step reads what the one before it has fetched.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Prefetch {
    /// The pointers to its packets.
    Slots,
    /// Their metadata.
    Metadata,
    /// Their first bytes.
    Headers,
}

/// Makes a ring that holds `capacity` packets, rounded up to a power of two.
pub fn new(capacity: usize) -> (Producer, Consumer) {
    starting_at(capacity, 0)
}

fn starting_at(capacity: usize, position: usize) -> (Producer, Consumer) {
    let ring = Arc::new(Ring {
        produced: AtomicUsize::new(position).into(),
        consumed: AtomicUsize::new(position).into(),
        slots: (0..capacity.next_power_of_two())
            .map(|_| UnsafeCell::new(MaybeUninit::uninit()))
            .collect(),
        tallies: (0..capacity.next_power_of_two().div_ceil(SLOTS_PER_TALLY))
            .map(|_| UnsafeCell::default())
            .collect(),
    });
    (
        Producer { ring: Arc::clone(&ring), produced: position, consumed: position },
        Consumer { ring, produced: position, consumed: position, is_prefetched: false },
    )
}

/// Positions count up for ever and wrap. The slots from `consumed` to `produced` are initialised
/// and are the consumer's; the rest are the producer's.
struct Ring {
    produced: CachePadded<AtomicUsize>,
    consumed: CachePadded<AtomicUsize>,
    slots: Box<[UnsafeCell<MaybeUninit<Mbuf>>]>,
    /// A record belongs to whoever has all the slots that it spans.
    tallies: Box<[UnsafeCell<BurstTally>]>,
}

/// A record of a burst that was enqueued whole. If it is dequeued whole too, as most are, its bytes are counted
/// without reading the packets, which are in another CPU's cache.
#[derive(Clone, Copy, Default)]
struct BurstTally {
    position: usize,
    count: u32,
    flags: Flags,
    bytes: usize,
}

// SAFETY: each slot belongs to one end at a time, and changes hands by release and acquire.
unsafe impl Sync for Ring {}

impl Ring {
    #[inline]
    fn slot(&self, position: usize) -> *mut Mbuf {
        let index = position & (self.slots.len() - 1);
        UnsafeCell::raw_get(self.slots.as_ptr().wrapping_add(index)).cast()
    }

    /// A record that lies wholly within `count` slots from `position` on, if `count` is large enough always to
    /// contain one.
    #[inline]
    fn tally_slot(&self, position: usize, count: usize) -> Option<*mut BurstTally> {
        let index =
            (position.wrapping_add(SLOTS_PER_TALLY - 1) & (self.slots.len() - 1)) / SLOTS_PER_TALLY;
        (count >= 2 * SLOTS_PER_TALLY)
            .then(|| UnsafeCell::raw_get(self.tallies.as_ptr().wrapping_add(index)))
    }

    /// How many of `count` slots from `position` on come before the array's end.
    #[inline]
    fn before_wrap(&self, position: usize, count: usize) -> usize {
        count.min(self.slots.len() - (position & (self.slots.len() - 1)))
    }
}

impl Drop for Ring {
    fn drop(&mut self) {
        let [produced, consumed] =
            [&self.produced, &self.consumed].map(|at| at.load(Ordering::Relaxed));
        for nth in 0..produced.wrapping_sub(consumed) {
            // SAFETY: these slots are initialised, and both ends are gone.
            unsafe { self.slot(consumed.wrapping_add(nth)).drop_in_place() };
        }
    }
}

/// The end that packets go into.
pub struct Producer {
    ring: Arc<Ring>,
    produced: usize,
    /// The last value seen; reloaded only when it leaves too little room.
    consumed: usize,
}

impl Producer {
    /// Moves packets from the front of `burst` into the ring, as many as fit. Returns how many.
    #[inline(always)]
    pub fn send(&mut self, burst: &mut Burst) -> usize {
        let count = self.room_for(burst.len());
        if count == 0 {
            return 0;
        }
        let ring = &*self.ring;
        if let Some(record) = ring.tally_slot(self.produced, count).filter(|_| count == burst.len())
        {
            let Tally { bytes, flags } = burst.tally_if_known();
            // SAFETY: the record lies within slots that are free.
            unsafe {
                record.write(BurstTally {
                    position: self.produced,
                    count: count as u32,
                    flags,
                    bytes,
                });
            };
        }
        let first = ring.before_wrap(self.produced, count);
        // SAFETY: `count` slots from `produced` on are free, and the burst forgets the packets below.
        unsafe {
            ptr::copy_nonoverlapping(burst.as_ptr(), ring.slot(self.produced), first);
            if first < count {
                ptr::copy_nonoverlapping(burst.as_ptr().add(first), ring.slot(0), count - first);
            }
        }
        burst.forget_front(count);
        self.produced = self.produced.wrapping_add(count);
        // Pairs with the acquire in `Consumer::ready_of`.
        ring.produced.store(self.produced, Ordering::Release);
        count
    }

    /// How many of `wanted` packets would fit now.
    #[inline]
    fn room_for(&mut self, wanted: usize) -> usize {
        let room = |consumed| self.ring.slots.len() - self.produced.wrapping_sub(consumed);
        if room(self.consumed) < wanted {
            self.consumed = self.ring.consumed.load(Ordering::Acquire);
        }
        room(self.consumed).min(wanted)
    }

    /// The packets that the consumer has not taken yet.
    pub fn waiting(&self) -> usize {
        self.produced.wrapping_sub(self.ring.consumed.load(Ordering::Acquire))
    }
}

/// The end that packets come out of.
pub struct Consumer {
    ring: Arc<Ring>,
    /// The last value seen; reloaded only when it offers too few packets.
    produced: usize,
    consumed: usize,
    /// Whether the next burst's headers have been asked for.
    is_prefetched: bool,
}

impl Consumer {
    /// Appends waiting packets to `burst`, as many as fit. Returns how many.
    #[inline]
    pub fn receive(&mut self, burst: &mut Burst) -> usize {
        let spare = burst.spare(self.ready_of(burst.room()));
        let (out, count) = (spare.as_mut_ptr().cast::<Mbuf>(), spare.len());
        if count == 0 {
            return 0;
        }
        let tally = self.tally_of(count).unwrap_or(Tally::UNKNOWN);
        // SAFETY: that many are ready, and the burst has as many spare slots.
        unsafe {
            self.move_out(out, count);
            burst.commit(count, tally);
        }
        if self.produced.wrapping_sub(self.consumed) >= DEEP_BACKLOG {
            self.prefetch_backlog(&burst[burst.len() - count..]);
        }
        count
    }

    /// Packets that have waited long are in no cache. Fetches the headers of those just `taken`, and the
    /// metadata of as many after them, so that the misses overlap.
    #[inline(never)]
    fn prefetch_backlog(&mut self, taken: &[Mbuf]) {
        if std::mem::take(&mut self.is_prefetched) {
            return;
        }
        for (nth, packet) in taken.iter().enumerate().take(DEEP_BACKLOG) {
            prefetch(packet.data().as_ptr());
            // SAFETY: at least `DEEP_BACKLOG` slots from `consumed` on are initialised, and ours.
            let next = unsafe { &*self.ring.slot(self.consumed.wrapping_add(nth)) };
            prefetch(ptr::without_provenance::<u8>(next.address()));
        }
    }

    /// Takes a `step` towards having the next `count` packets in the cache, if so many wait that they are cold.
    /// Returns whether they do.
    pub fn prefetch(&mut self, step: Prefetch, count: usize) -> bool {
        let count = count.min(DEEP_BACKLOG);
        if self.ready_of(count + DEEP_BACKLOG) < count + DEEP_BACKLOG {
            return false;
        }
        let (ring, consumed) = (&*self.ring, self.consumed);
        let slot = |nth| ring.slot(consumed.wrapping_add(nth));
        // SAFETY: more than `count` slots from `consumed` on are initialised, and ours.
        let packets = (0..count).map(|nth| unsafe { &*slot(nth) });
        match step {
            Prefetch::Slots => {
                (0..=count).step_by(SLOTS_PER_LINE).for_each(|nth| prefetch(slot(nth)));
                ring.tally_slot(consumed, count).into_iter().for_each(|record| prefetch(record));
            }
            Prefetch::Metadata => {
                packets
                    .for_each(|packet| prefetch(ptr::without_provenance::<u8>(packet.address())));
            }
            Prefetch::Headers => {
                packets.for_each(|packet| prefetch(packet.data().as_ptr()));
                self.is_prefetched = true;
            }
        }
        true
    }

    /// The tally of the next `count` packets, which are ready, if they went in as one burst.
    #[inline]
    fn tally_of(&self, count: usize) -> Option<Tally> {
        // SAFETY: the record lies within slots that are ours.
        let record = unsafe { self.ring.tally_slot(self.consumed, count)?.read() };
        ((record.position, record.count) == (self.consumed, count as u32))
            .then_some(Tally { bytes: record.bytes, flags: record.flags })
    }

    /// # Safety
    /// `count` packets are ready, and `out` has room for them and takes them over.
    #[inline]
    unsafe fn move_out(&mut self, out: *mut Mbuf, count: usize) {
        let ring = &*self.ring;
        let first = ring.before_wrap(self.consumed, count);
        // SAFETY: `count` slots from `consumed` on are initialised, and the ring gives them up below.
        unsafe {
            ptr::copy_nonoverlapping(ring.slot(self.consumed), out, first);
            if first < count {
                ptr::copy_nonoverlapping(ring.slot(0), out.add(first), count - first);
            }
        }
        self.consumed = self.consumed.wrapping_add(count);
        // Pairs with the acquire in `Producer::room_for`.
        ring.consumed.store(self.consumed, Ordering::Release);
    }

    /// The packets that are waiting.
    pub fn waiting(&self) -> usize {
        self.ring.produced.load(Ordering::Acquire).wrapping_sub(self.consumed)
    }

    /// Frees the packets that are waiting, and returns how many they were.
    pub fn discard(&mut self) -> usize {
        let (waiting, mut discarded) = (self.waiting(), 0);
        while discarded < waiting {
            discarded += self.receive(&mut Burst::new(waiting - discarded));
        }
        discarded
    }

    #[inline]
    fn ready_of(&mut self, wanted: usize) -> usize {
        if self.produced.wrapping_sub(self.consumed) < wanted {
            self.produced = self.ring.produced.load(Ordering::Acquire);
        }
        self.produced.wrapping_sub(self.consumed).min(wanted)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use proptest::prelude::*;

    use super::*;
    use crate::{Caches, Hugepages, Pool, PoolConfig};

    #[test]
    fn only_a_deep_backlog_is_prefetched_and_none_of_it_is_taken() {
        let mut config = PoolConfig::new(128);
        config.placement.hugepages = Hugepages::Never;
        let (pool, mut caches) = (Pool::new(config).unwrap(), Caches::default());
        let (mut producer, mut consumer) = starting_at(128, usize::MAX - 9);
        for waiting in 1..=128 {
            let mut burst = Burst::new(1);
            caches.of(&pool).alloc_burst(&mut burst, waiting);
            producer.send(&mut burst);
            for step in [Prefetch::Slots, Prefetch::Metadata, Prefetch::Headers] {
                assert_eq!(consumer.prefetch(step, 32), waiting >= 96);
                assert_eq!(consumer.prefetch(step, 512), waiting == 128);
            }
        }
        let mut all = Burst::new(512);
        consumer.receive(&mut all);
        assert!(all.iter().map(Mbuf::len).eq(1..=128));
    }

    proptest! {
        #[test]
        fn behaves_like_a_bounded_queue_across_wrap_around(
            before_overflow in 0..200_usize,
            steps in prop::collection::vec((any::<bool>(), prop_oneof![1..40_usize, 16..18_usize]), 1..60),
        ) {
            let mut config = PoolConfig::new(128);
            config.placement.hugepages = Hugepages::Never;
            let pool = Pool::new(config).unwrap();
            let mut caches = Caches::default();
            let (mut producer, mut consumer) = starting_at(32, usize::MAX - before_overflow);
            let mut model = VecDeque::new();
            let mut serials = 1..;

            for (is_send, size) in steps {
                let mut burst = Burst::new(size);
                if is_send {
                    caches.of(&pool).alloc_burst(&mut burst, size + model.len());
                    burst.iter_mut().zip(&mut serials).for_each(|(packet, serial)| packet.set_user(serial));
                    let fits = size.min(32 - model.len());
                    model.extend(burst[..fits].iter().map(Mbuf::user));
                    prop_assert_eq!(producer.send(&mut burst), fits);
                    prop_assert_eq!(burst.len(), size - fits);
                } else {
                    consumer.receive(&mut burst);
                    prop_assert_eq!(burst.tally().bytes, burst.iter().map(Mbuf::len).sum::<usize>());
                    let expected: Vec<_> = model.drain(..size.min(model.len())).collect();
                    prop_assert_eq!(burst.iter().map(Mbuf::user).collect::<Vec<_>>(), expected);
                }
                prop_assert_eq!((producer.waiting(), consumer.waiting()), (model.len(), model.len()));
            }
            drop((producer, consumer, caches));
            prop_assert_eq!(pool.available(), 128);
        }
    }
}
