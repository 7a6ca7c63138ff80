//! Where entries are kept: a cuckoo table, in which each key has two buckets of eight slots.
//!
//! The tags are apart from the entries, and small enough to stay in the cache. So a hit waits for memory once, and a
//! miss not at all.

use std::num::NonZeroU64;

use pollmode_mbuf::{HugeArray, MemoryError, prefetch};

use super::deadlines::{Deadlines, GROUP, NEVER};
use super::tags::{FREE, Tags, WAYS, matches};

/// The most entries that move to make room for one. That searches over a thousand buckets, of which at least one
/// in 16 has room.
const MOST_MOVES: usize = 3;
/// A small table fills less evenly than a large one.
const SPARE_SLOTS: usize = 256;

/// The alignment puts a `FlowKey` and a small value in one cache line.
#[repr(align(16))]
pub(super) struct Entry<K, V> {
    pub(super) key: K,
    /// In nanoseconds. From then on the entry is expired.
    pub(super) deadline: NonZeroU64,
    pub(super) value: V,
}

/// Where a key may be.
#[derive(Clone, Copy)]
pub(super) struct Place {
    buckets: [u32; 2],
    tag: u16,
}

impl Place {
    /// The slot for the lowest bit of what [`matches`] gave.
    #[inline(always)]
    fn slot(self, matches: u32) -> usize {
        let bit = matches.trailing_zeros() as usize;
        let bucket = std::hint::select_unpredictable(bit < WAYS, self.buckets[0], self.buckets[1]);
        bucket as usize * WAYS + bit % WAYS
    }
}

pub(super) struct Cuckoo<K, V> {
    tags: HugeArray<Tags>,
    slots: HugeArray<Option<Entry<K, V>>>,
    deadlines: Deadlines,
    len: usize,
}

impl<K: Eq, V> Cuckoo<K, V> {
    pub(super) fn new(capacity: usize) -> Result<Self, MemoryError> {
        let slots = (capacity + capacity / 15 + SPARE_SLOTS).next_multiple_of(GROUP);
        // The largest comes first, so that a shortage shows at once.
        Ok(Self {
            slots: HugeArray::new(slots, |_| None)?,
            tags: HugeArray::new(slots / WAYS, |_| Tags([FREE; WAYS]))?,
            deadlines: Deadlines::new(slots)?,
            len: 0,
        })
    }

    #[inline(always)]
    pub(super) fn place(&self, hash: u64) -> Place {
        let bucket = (((hash >> 32) * self.tags.len() as u64) >> 32) as u32;
        let tag = ((hash >> 16) as u16).max(FREE + 1);
        Place { buckets: [bucket, self.other_bucket(bucket, tag)], tag }
    }

    /// The two add up to a number that the tag gives, so either leads to the other without the key. That number is
    /// odd and the number of buckets even, so they differ.
    #[inline(always)]
    fn other_bucket(&self, bucket: u32, tag: u16) -> u32 {
        let sum = ((u64::from(tag) * self.tags.len() as u64) >> 16) as u32 | 1;
        let other = sum.wrapping_sub(bucket);
        other.min(other.wrapping_add(self.tags.len() as u32))
    }

    #[inline(always)]
    fn matches(&self, place: Place, tag: u16) -> u32 {
        let [first, second] = place.buckets;
        matches([&self.tags[first as usize], &self.tags[second as usize]], tag)
    }

    #[inline(always)]
    pub(super) fn prefetch_tags(&self, place: Place) {
        for bucket in place.buckets {
            prefetch(self.tags.as_ptr().wrapping_add(bucket as usize));
        }
    }

    /// Starts fetching the slot that most likely has the key, and returns it. With no such slot, that is the first.
    #[inline(always)]
    pub(super) fn prefetch_slot(&self, place: Place) -> usize {
        let matches = self.matches(place, place.tag);
        let slot = std::hint::select_unpredictable(matches == 0, 0, place.slot(matches));
        let start = self.slots.as_ptr().wrapping_add(slot);
        prefetch(start);
        if !64_usize.is_multiple_of(size_of::<Option<Entry<K, V>>>()) {
            prefetch(start.wrapping_add(1).wrapping_byte_sub(1));
        }
        slot
    }

    #[inline(always)]
    pub(super) fn holds(&self, slot: usize, key: &K) -> bool {
        self.entry(slot).is_some_and(|entry| entry.key == *key)
    }

    /// The slot that has `key`, expired or not.
    #[inline]
    pub(super) fn find(&self, place: Place, key: &K) -> Option<usize> {
        let mut matches = self.matches(place, place.tag);
        while matches != 0 {
            if self.holds(place.slot(matches), key) {
                return Some(place.slot(matches));
            }
            matches &= matches - 1;
        }
        None
    }

    #[inline(always)]
    pub(super) fn entry(&self, slot: usize) -> Option<&Entry<K, V>> {
        self.slots.get(slot)?.as_ref()
    }

    /// Its deadline may only be put off. [`set_deadline`](Self::set_deadline) can also bring it forward.
    #[inline(always)]
    pub(super) fn entry_mut(&mut self, slot: usize) -> Option<&mut Entry<K, V>> {
        self.slots.get_mut(slot)?.as_mut()
    }

    pub(super) fn set_deadline(&mut self, slot: usize, deadline: NonZeroU64) {
        if let Some(entry) = self.entry_mut(slot) {
            entry.deadline = deadline;
            self.deadlines.note(slot, deadline.get());
        }
    }

    #[inline]
    pub(super) fn has_room(&self, place: Place) -> bool {
        self.matches(place, FREE) != 0
    }

    /// A slot in `place` whose entry has expired.
    pub(super) fn find_expired(&self, place: Place, now: u64) -> Option<usize> {
        let firsts = place.buckets.into_iter().map(|bucket| bucket as usize * WAYS);
        let due = firsts.filter(|&first| self.deadlines.is_due(first, now));
        due.flat_map(|first| first..first + WAYS).find(|&slot| self.deadline(slot) <= now)
    }

    /// A free slot in `place`, for which other entries may have moved.
    #[inline]
    pub(super) fn make_room(&mut self, place: Place, now: u64) -> Option<usize> {
        let free = self.matches(place, FREE);
        if free == 0 {
            // The shortest way is found first, and that passes no bucket twice.
            return (1..=MOST_MOVES).find_map(|moves| {
                place.buckets.into_iter().find_map(|bucket| self.vacate(bucket, moves, now))
            });
        }
        // Buckets fill from their first slot, so the one whose free slot is earlier is likely the emptier.
        let (first, second) = (free & 0xff, free >> WAYS);
        let is_first = first.trailing_zeros() <= second.trailing_zeros();
        Some(place.slot(std::hint::select_unpredictable(is_first, first, second << WAYS)))
    }

    /// Frees a slot of a full `bucket` by moving so many entries, each to its other bucket.
    fn vacate(&mut self, bucket: u32, moves: usize, now: u64) -> Option<usize> {
        (0..WAYS).find_map(|way| {
            let tag = self.tags[bucket as usize].0[way];
            let other = self.other_bucket(bucket, tag);
            let to = if moves == 1 {
                let place = Place { buckets: [other; 2], tag };
                Some(self.matches(place, FREE))
                    .filter(|&free| free != 0)
                    .map(|free| place.slot(free))?
            } else {
                self.vacate(other, moves - 1, now)?
            };
            let from = bucket as usize * WAYS + way;
            let is_expired = self.deadline(from) <= now;
            let entry = if is_expired { self.take_unswept(from) } else { self.take(from) }?;
            self.put(to, Place { buckets: [other, bucket], tag }, entry);
            Some(from)
        })
    }

    /// Fills a free `slot` of `place`.
    #[inline]
    pub(super) fn put(&mut self, slot: usize, place: Place, entry: Entry<K, V>) -> &mut V {
        self.tags[slot / WAYS].0[slot % WAYS] = place.tag;
        self.deadlines.note(slot, entry.deadline.get());
        self.len += 1;
        &mut self.slots[slot].insert(entry).value
    }

    #[inline]
    pub(super) fn take(&mut self, slot: usize) -> Option<Entry<K, V>> {
        let entry = self.slots[slot].take()?;
        self.tags[slot / WAYS].0[slot % WAYS] = FREE;
        self.len -= 1;
        Some(entry)
    }

    /// Takes an expired entry ahead of the sweep, which would otherwise spend a step on the group that it has left.
    pub(super) fn take_unswept(&mut self, slot: usize) -> Option<Entry<K, V>> {
        let entry = self.take(slot);
        self.review_group(slot);
        entry
    }

    /// Takes an entry that has expired. Each group that it reads costs one of the `steps`.
    #[inline]
    pub(super) fn take_expired(&mut self, now: u64, steps: &mut usize) -> Option<Entry<K, V>> {
        while *steps > 0 {
            *steps -= 1;
            let group = self.deadlines.due(now)?;
            if let Some(slot) = group.clone().find(|&slot| self.deadline(slot) <= now) {
                return self.take(slot);
            }
            self.review_group(group.start);
        }
        None
    }

    #[inline]
    fn deadline(&self, slot: usize) -> u64 {
        self.entry(slot).map_or(NEVER, |entry| entry.deadline.get())
    }

    /// Notes when the group of `slot` is really due.
    fn review_group(&mut self, slot: usize) {
        let first = slot - slot % GROUP;
        let earliest = (first..first + GROUP).map(|slot| self.deadline(slot)).fold(NEVER, u64::min);
        self.deadlines.postpone(slot, earliest);
    }

    pub(super) fn entries(&self) -> impl Iterator<Item = &Entry<K, V>> {
        self.slots.iter().flatten()
    }

    pub(super) fn entries_mut(&mut self) -> impl Iterator<Item = &mut Entry<K, V>> {
        self.slots.iter_mut().flatten()
    }

    pub(super) fn clear(&mut self) {
        (0..self.slots.len()).for_each(|slot| drop(self.take(slot)));
        self.deadlines.clear();
    }

    #[inline]
    pub(super) fn len(&self) -> usize {
        self.len
    }

    pub(super) fn memory(&self) -> usize {
        self.tags.memory() + self.slots.memory() + self.deadlines.memory()
    }
}
