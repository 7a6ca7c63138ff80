//! Flow rules: what they say, how they are written, and how software matches them.

mod deep;
mod field;
mod filter;
mod grammar;
pub mod key;
mod layer;
mod masked;
mod matcher;
mod meter;
mod rewrite;
mod rule;

pub use field::{Condition, Field, FieldValue};
pub use filter::PatternFilter;
pub use grammar::{ParseRuleError, StoredHeaders, parse_pattern};
pub use layer::Layer;
pub use masked::{Masked, MaskedTunnel};
pub use matcher::{Hits, Matcher, Prepared, REWRITTEN_MARK, Verdict};
pub use rewrite::Rewrite;
pub use rule::{Action, MAX_RULES, Rule, RuleError};
