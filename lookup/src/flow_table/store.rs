//! The rules of capacity and expiry, which single keys and bursts share.

use std::collections::VecDeque;
use std::num::NonZeroU64;
use std::time::Duration;

use pollmode_mbuf::MemoryError;

use super::cuckoo::{Cuckoo, Entry, Place};
use super::deadlines::NEVER;
use super::{FlowTableFull, MOST_KEYS};

/// The most groups of slots that one call of `expire` reads.
const EXPIRY_STEPS: usize = 128;
/// The most that an insertion into a full table reads.
const INSERTION_STEPS: usize = 16;

/// A moment, in nanoseconds.
#[derive(Clone, Copy)]
pub(super) struct Time {
    now: u64,
    /// That of an entry which is refreshed now.
    deadline: NonZeroU64,
}

impl Time {
    #[inline]
    pub(super) fn new(now: Duration, timeout: Duration) -> Self {
        let time = Self { now: nanoseconds(now).min(NEVER - 1), deadline: NonZeroU64::MAX };
        Self { deadline: time.after(timeout), ..time }
    }

    #[inline]
    pub(super) fn after(self, timeout: Duration) -> NonZeroU64 {
        NonZeroU64::new(self.now.saturating_add(nanoseconds(timeout))).unwrap_or(NonZeroU64::MIN)
    }

    #[inline(always)]
    pub(super) fn is_live<K, V>(self, entry: &Entry<K, V>) -> bool {
        self.now < entry.deadline.get()
    }
}

#[inline]
fn nanoseconds(time: Duration) -> u64 {
    time.as_nanos().try_into().unwrap_or(NEVER)
}

pub(super) struct Store<K, V> {
    pub(super) cuckoo: Cuckoo<K, V>,
    pub(super) capacity: usize,
    /// The expired entries that gave way to new ones, until `expire` reports them.
    evicted: VecDeque<(K, V)>,
}

impl<K: Copy + Eq, V> Store<K, V> {
    pub(super) fn new(capacity: usize) -> Result<Self, MemoryError> {
        Ok(Self {
            cuckoo: Cuckoo::new(capacity)?,
            capacity,
            evicted: VecDeque::with_capacity(MOST_KEYS),
        })
    }

    #[inline(always)]
    pub(super) fn peek(&self, slot: usize, time: Time) -> Option<&V> {
        self.cuckoo.entry(slot).filter(|entry| time.is_live(entry)).map(|entry| &entry.value)
    }

    #[inline(always)]
    pub(super) fn refresh(&mut self, slot: usize, time: Time) -> Option<&mut V> {
        let entry = self.cuckoo.entry_mut(slot).filter(|entry| time.is_live(entry))?;
        entry.deadline = entry.deadline.max(time.deadline);
        Some(&mut entry.value)
    }

    /// `slot` is the one that has `key`, if any does.
    #[inline(always)]
    pub(super) fn get_or_insert_with(
        &mut self,
        slot: Option<usize>,
        place: Place,
        key: &K,
        time: Time,
        value: impl FnOnce() -> V,
    ) -> Result<&mut V, FlowTableFull> {
        if let Some(slot) = slot.filter(|&slot| self.peek(slot, time).is_some()) {
            return self.refresh(slot, time).ok_or(FlowTableFull);
        }
        let slot = self.make_room(slot, place, time).ok_or(FlowTableFull)?;
        Ok(self.cuckoo.put(
            slot,
            place,
            Entry { key: *key, deadline: time.deadline, value: value() },
        ))
    }

    #[inline(always)]
    pub(super) fn insert(
        &mut self,
        slot: Option<usize>,
        place: Place,
        key: &K,
        time: Time,
        value: V,
    ) -> Result<Option<V>, FlowTableFull> {
        if let Some(old) = slot.and_then(|slot| self.refresh(slot, time)) {
            return Ok(Some(std::mem::replace(old, value)));
        }
        self.get_or_insert_with(slot, place, key, time, || value).map(|_| None)
    }

    /// A free slot for a key, which may still have an `expired` entry.
    #[inline]
    fn make_room(&mut self, expired: Option<usize>, place: Place, time: Time) -> Option<usize> {
        let is_full = self.cuckoo.len() == self.capacity;
        if expired.is_some() || is_full || !self.cuckoo.has_room(place) {
            // A sweep frees whole buckets and leaves the others full, so an entry of the key's own goes first.
            let expired = expired.or_else(|| self.cuckoo.find_expired(place, time.now));
            if expired.is_some() || is_full {
                self.evict(expired, time)?;
            }
        }
        self.cuckoo.make_room(place, time.now)
    }

    /// Evicts the entry in `slot`, or else any that has expired.
    #[inline(never)]
    fn evict(&mut self, slot: Option<usize>, time: Time) -> Option<()> {
        let Entry { key, value, .. } = match slot {
            Some(slot) => self.cuckoo.take_unswept(slot),
            None => self.cuckoo.take_expired(time.now, &mut { INSERTION_STEPS }),
        }?;
        if self.evicted.len() == MOST_KEYS {
            self.evicted.pop_front();
        }
        self.evicted.push_back((key, value));
        Some(())
    }

    /// An entry that has expired stays, for `expire` to report.
    #[inline]
    pub(super) fn remove(&mut self, slot: usize, time: Time) -> Option<V> {
        self.peek(slot, time)?;
        self.cuckoo.take(slot).map(|entry| entry.value)
    }

    #[inline]
    pub(super) fn expire(&mut self, time: Time) -> impl Iterator<Item = (K, V)> {
        let mut steps = EXPIRY_STEPS;
        std::iter::from_fn(move || {
            self.evicted.pop_front().or_else(|| {
                self.cuckoo.take_expired(time.now, &mut steps).map(|entry| (entry.key, entry.value))
            })
        })
    }

    pub(super) fn clear(&mut self) {
        self.cuckoo.clear();
        self.evicted.clear();
    }

    pub(super) fn memory(&self) -> usize {
        self.cuckoo.memory() + self.evicted.capacity() * size_of::<(K, V)>()
    }
}
