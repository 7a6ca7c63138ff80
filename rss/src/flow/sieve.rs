//! Matching one pattern, outside any set of rules.

use super::key::Key;
use super::{Condition, Masked, RuleError};

/// Tells which frames match a pattern.
#[derive(Clone, Debug)]
pub struct Sieve(Vec<Masked>);

impl Sieve {
    /// Fails as a rule with this pattern would.
    pub fn new(pattern: &[Condition]) -> Result<Self, RuleError> {
        Masked::all_of(pattern).map(Self)
    }

    /// Whether `frame` matches.
    pub fn passes(&self, frame: &[u8]) -> bool {
        let mut key = Key::default();
        key.read(frame, None) && self.0.iter().any(|way| way.matches(&key))
    }
}
