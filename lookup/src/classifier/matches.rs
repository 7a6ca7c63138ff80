//! A classifier's answers for one burst.

use std::fmt;

use pollmode_mbuf::MAX_BURST;

/// For each key that was [looked up](super::Classifier::lookup), the value of the rule that won.
pub struct Matches<'a, T> {
    pub(super) values: &'a [Option<T>],
    pub(super) len: usize,
    /// Each winner's place in `values`, or a place beyond them.
    pub(super) ids: [u32; MAX_BURST],
}

impl<'a, T> Matches<'a, T> {
    /// The answer for the key at `position`, or `None` if no rule matches it or there is no such key.
    #[inline]
    pub fn get(&self, position: usize) -> Option<&'a T> {
        self.value(*self.ids[..self.len].get(position)?)
    }

    /// The answers, in the order of the keys.
    #[inline]
    pub fn iter(&self) -> impl ExactSizeIterator<Item = Option<&'a T>> {
        self.ids[..self.len].iter().map(|&id| self.value(id))
    }

    #[inline]
    fn value(&self, id: u32) -> Option<&'a T> {
        self.values.get(id as usize)?.as_ref()
    }
}

impl<T: fmt::Debug> fmt::Debug for Matches<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.iter()).finish()
    }
}
