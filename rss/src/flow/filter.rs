//! Matching one pattern, outside any set of rules.

use super::deep::DeepKey;
use super::key::Key;
use super::{Condition, Masked, RuleError};

/// Tells which frames match a pattern.
#[derive(Clone, Debug)]
pub struct PatternFilter {
    ways: Vec<Masked>,
    has_first_fragments: bool,
}

impl PatternFilter {
    /// Fails as a rule with this pattern would.
    pub fn new(pattern: &[Condition]) -> Result<Self, RuleError> {
        Masked::all_of(pattern).map(|ways| Self { ways, has_first_fragments: false })
    }

    /// The same, but a first fragment's ports match too.
    #[must_use]
    pub fn with_first_fragments(self) -> Self {
        Self {
            ways: self.ways.into_iter().map(Masked::with_first_fragments).collect(),
            has_first_fragments: true,
        }
    }

    /// Whether `frame` matches.
    pub fn passes(&self, frame: &[u8]) -> bool {
        let mut key = Key::default();
        key.read(frame, None) && self.passes_key(&key, frame)
    }

    /// The same, given the `key` that was read from it.
    #[inline]
    pub(crate) fn passes_key(&self, key: &Key, frame: &[u8]) -> bool {
        self.ways
            .iter()
            .any(|way| way.matches(key, || DeepKey::of(frame, self.has_first_fragments)))
    }
}
