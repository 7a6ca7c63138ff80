//! A table of flows that one worker owns.

mod cuckoo;
mod deadlines;
mod error;
mod found;
mod hash;
mod store;
mod tags;

use std::hash::Hash;
use std::time::Duration;

pub use error::{FlowTableError, FlowTableFull, MAX_FLOWS};
pub use found::Found;
use found::Probe;
pub use hash::KeyedHash;
use pollmode_mbuf::MAX_BURST;
use store::{Store, Time};

/// Two for each packet of the largest burst, such as its source and its destination.
const MOST_KEYS: usize = 2 * MAX_BURST;

/// A map of a fixed capacity, whose entries expire when they are idle. One worker owns it, and
/// [looks up](Self::lookup) a burst at a time.
///
/// ```
/// # use pollmode_lookup::FlowTable;
/// use std::net::Ipv4Addr;
/// use std::time::Duration;
///
/// let mut packets = FlowTable::<Ipv4Addr, u64>::new(100_000, Duration::from_secs(30))?;
/// let sources = [[192, 0, 2, 1], [192, 0, 2, 2], [192, 0, 2, 1]].map(Ipv4Addr::from);
///
/// let now = Duration::ZERO; // In a stage, `worker.now()`.
/// let mut found = packets.lookup(sources, now);
/// for position in 0..sources.len() {
///     *found.get_or_insert(position, 0)? += 1;
/// }
/// assert_eq!(packets.peek(&sources[0], now), Some(&2));
///
/// let later = now + Duration::from_secs(30);
/// assert_eq!(packets.peek(&sources[0], later), None);
/// assert_eq!(packets.expire(later).map(|(_, count)| count).sum::<u64>(), 3);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// A key is any small `Copy` type: a [`FlowKey`](pollmode_mbuf::header::FlowKey), an address, a tuple. The hash is a
/// universal one, with a secret for each table, so a sender cannot choose keys that collide. That needs a [`Hash`] that
/// takes in the whole key, as a derived one does. A lookup reads two buckets, whatever the keys are.
///
/// A flow expires once it has not been inserted or refreshed for the timeout. From that moment it is not found, and a
/// new flow can have its room. Neither depends on [`expire`](Self::expire), so a worker may sleep for any time.
/// `now` is the time since any fixed moment, and should not go back.
///
/// All its memory is taken at the start, on hugepages if the table is large and the host has them.
pub struct FlowTable<K, V> {
    hash: KeyedHash,
    store: Store<K, V>,
    timeout: Duration,
    /// The keys of the last lookup.
    probes: Vec<Probe<K>>,
}

impl<K: Copy + Eq + Hash, V> FlowTable<K, V> {
    /// A table for `capacity` flows, which expire when idle for `timeout`. With [`Duration::MAX`] they never do.
    pub fn new(capacity: usize, timeout: Duration) -> Result<Self, FlowTableError> {
        if !(1..=MAX_FLOWS).contains(&capacity) {
            return Err(FlowTableError::Capacity(capacity));
        }
        if timeout.is_zero() {
            return Err(FlowTableError::ZeroTimeout);
        }
        let store =
            Store::new(capacity).map_err(|error| FlowTableError::memory(capacity, error))?;
        Ok(Self {
            hash: KeyedHash::random(),
            store,
            timeout,
            probes: Vec::with_capacity(MOST_KEYS),
        })
    }

    /// Looks up all of `keys` together, so that their cache misses overlap. Ask the result for each by its position.
    ///
    /// The keys are copied, which frees the burst that they came from. More than 1,024 of them make it allocate.
    #[inline]
    pub fn lookup(&mut self, keys: impl IntoIterator<Item = K>, now: Duration) -> Found<'_, K, V> {
        let (time, cuckoo) = (self.time(now), &self.store.cuckoo);
        self.probes.clear();
        self.probes.extend(keys.into_iter().map(|key| {
            let place = cuckoo.place(self.hash.of(&key));
            cuckoo.prefetch_tags(place);
            Probe { key, place, slot: 0 }
        }));
        for probe in &mut self.probes {
            probe.slot = cuckoo.prefetch_slot(probe.place) as u32;
        }
        Found { store: &mut self.store, probes: &self.probes, time }
    }

    #[inline]
    fn time(&self, now: Duration) -> Time {
        Time::new(now, self.timeout)
    }

    #[inline]
    fn slot(&self, key: &K) -> Option<usize> {
        self.store.cuckoo.find(self.store.cuckoo.place(self.hash.of(key)), key)
    }

    /// The value of one flow. This does not refresh it.
    #[inline]
    pub fn peek(&self, key: &K, now: Duration) -> Option<&V> {
        self.store.peek(self.slot(key)?, self.time(now))
    }

    /// Refreshes one flow, and gives its value.
    #[inline]
    pub fn get_mut(&mut self, key: &K, now: Duration) -> Option<&mut V> {
        self.store.refresh(self.slot(key)?, self.time(now))
    }

    /// Sets the value of one flow, and refreshes or adds it. Returns the value that it had.
    ///
    /// A full table evicts a flow that has expired, and never a live one. Its search is bounded, so it can miss one
    /// among many that were refreshed, moved or removed since [`expire`](Self::expire) last read them. The next search goes on
    /// from there.
    #[inline]
    pub fn insert(&mut self, key: K, value: V, now: Duration) -> Result<Option<V>, FlowTableFull> {
        let place = self.store.cuckoo.place(self.hash.of(&key));
        self.store.insert(self.store.cuckoo.find(place, &key), place, &key, self.time(now), value)
    }

    /// Removes one flow, and returns its value.
    #[inline]
    pub fn remove(&mut self, key: &K, now: Duration) -> Option<V> {
        self.store.remove(self.slot(key)?, self.time(now))
    }

    /// Takes out flows that have expired. A call reads at most 128 groups of 32 slots and takes at most one flow for
    /// each, whatever the capacity; with nothing due it reads none.
    ///
    /// It first gives the expired flows that were evicted for new ones, whose keys may be in use again. The last 1,024
    /// of those are kept. So to see every flow, call this for each burst, and from a timer for when none comes.
    #[must_use = "flows are taken out only as the iterator gives them"]
    #[inline]
    pub fn expire(&mut self, now: Duration) -> impl Iterator<Item = (K, V)> {
        self.store.expire(self.time(now))
    }

    /// The flows that have not expired, in no order. This reads the whole table. Keep the order from whoever sends the
    /// traffic, since it tells of the hash.
    pub fn iter(&self, now: Duration) -> impl Iterator<Item = (&K, &V)> {
        let time = self.time(now);
        let live = self.store.cuckoo.entries().filter(move |entry| time.is_live(entry));
        live.map(|entry| (&entry.key, &entry.value))
    }

    /// The same, to change the values. This refreshes nothing.
    pub fn iter_mut(&mut self, now: Duration) -> impl Iterator<Item = (&K, &mut V)> {
        let time = self.time(now);
        let live = self.store.cuckoo.entries_mut().filter(move |entry| time.is_live(entry));
        live.map(|entry| (&entry.key, &mut entry.value))
    }

    /// Drops every flow, expired or not. This reads the whole table.
    pub fn clear(&mut self) {
        self.store.clear();
    }

    /// The flows that it holds, with those that have expired and are not yet taken out.
    pub fn len(&self) -> usize {
        self.store.cuckoo.len()
    }

    /// Whether it holds none.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The most flows that it can hold.
    pub fn capacity(&self) -> usize {
        self.store.capacity
    }

    /// The bytes that it takes.
    pub fn memory(&self) -> usize {
        self.store.memory() + self.probes.capacity() * size_of::<Probe<K>>()
    }
}

impl<K: Copy + Eq + Hash, V> std::fmt::Debug for FlowTable<K, V> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("FlowTable")
            .field("len", &self.len())
            .field("capacity", &self.capacity())
            .field("timeout", &self.timeout)
            .finish_non_exhaustive()
    }
}
