//! The flows of one burst.

use std::hash::Hash;
use std::time::Duration;

use super::FlowTableFull;
use super::cuckoo::Place;
use super::store::{Store, Time};

/// A key that has been looked up.
pub(super) struct Probe<K> {
    pub(super) key: K,
    pub(super) place: Place,
    /// Only a guess, which is checked at each use, since entries come, go and move during a burst.
    pub(super) slot: u32,
}

/// What [`FlowTable::lookup`](super::FlowTable::lookup) gives: the flow of each key, by the key's position.
///
/// Every answer takes in the changes that were made before it, so a key may be at several positions.
///
/// # Panics
/// Each method panics if there was no key at `position`.
#[must_use = "a lookup alone refreshes nothing"]
pub struct Found<'a, K, V> {
    pub(super) store: &'a mut Store<K, V>,
    pub(super) probes: &'a [Probe<K>],
    pub(super) time: Time,
}

impl<K: Copy + Eq + Hash, V> Found<'_, K, V> {
    #[inline(always)]
    fn slot(&self, position: usize) -> Option<usize> {
        let Probe { key, place, slot } = &self.probes[position];
        if self.store.cuckoo.holds(*slot as usize, key) {
            return Some(*slot as usize);
        }
        std::hint::cold_path();
        self.store.cuckoo.find(*place, key)
    }

    /// The flow's value. This does not refresh it.
    #[inline(always)]
    pub fn peek(&self, position: usize) -> Option<&V> {
        self.store.peek(self.slot(position)?, self.time)
    }

    /// Refreshes the flow, and gives its value.
    #[inline(always)]
    pub fn get_mut(&mut self, position: usize) -> Option<&mut V> {
        self.store.refresh(self.slot(position)?, self.time)
    }

    /// Refreshes the flow, or adds it with `value`.
    #[inline(always)]
    pub fn get_or_insert(&mut self, position: usize, value: V) -> Result<&mut V, FlowTableFull> {
        self.get_or_insert_with(position, || value)
    }

    /// The same, but makes the value only if the flow is new and there is room for it.
    #[inline(always)]
    pub fn get_or_insert_with(
        &mut self,
        position: usize,
        value: impl FnOnce() -> V,
    ) -> Result<&mut V, FlowTableFull> {
        let (slot, probe) = (self.slot(position), &self.probes[position]);
        self.store.get_or_insert_with(slot, probe.place, &probe.key, self.time, value)
    }

    /// Sets the flow's value, and refreshes or adds it. Returns the value that it had.
    #[inline(always)]
    pub fn insert(&mut self, position: usize, value: V) -> Result<Option<V>, FlowTableFull> {
        let (slot, probe) = (self.slot(position), &self.probes[position]);
        self.store.insert(slot, probe.place, &probe.key, self.time, value)
    }

    /// Removes the flow, and returns its value.
    #[inline]
    pub fn remove(&mut self, position: usize) -> Option<V> {
        self.store.remove(self.slot(position)?, self.time)
    }

    /// Has the flow, if there is one, expire after `timeout`: sooner than others for a connection that is closing, or
    /// later for one that is established. A refresh still gives it at least the table's timeout.
    #[inline]
    pub fn expire_after(&mut self, position: usize, timeout: Duration) {
        if let Some(slot) =
            self.slot(position).filter(|&slot| self.store.peek(slot, self.time).is_some())
        {
            self.store.cuckoo.set_deadline(slot, self.time.after(timeout));
        }
    }
}

impl<K: std::fmt::Debug, V> std::fmt::Debug for Found<'_, K, V> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_list().entries(self.probes.iter().map(|probe| &probe.key)).finish()
    }
}
