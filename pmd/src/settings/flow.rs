//! Flow rules, which work on every port.
//!
//! A rule runs in the device if that can honour all of it, and otherwise in software. Rules can be added
//! and removed under traffic, and outlive a stop of their port.
//!
//! ```
//! use pollmode::flow::{Action, Field, Layer, Rule};
//! use pollmode::{Config, Plan, PortConfig, Runtime};
//!
//! let mut config = Config::default();
//! let id = config.add_port("net_ring0".parse()?, PortConfig::default());
//! let runtime = Runtime::start(Plan::new(config)?)?;
//! let port = &runtime.ports()[id];
//!
//! let no_dns = port.add_rule(Rule::new([Layer::Ipv4.into(), Field::UDP_DST.is(53)], [Action::Count, Action::Drop]))?;
//! port.add_rule("priority 1 ingress pattern eth / ipv6 / end actions mark id 6 / end".parse()?)?;
//! assert_eq!(port.rule_hits(no_dns)?.packets, 0);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

pub use pollmode_rss::filter::{Filter, FilterError};
pub(crate) use pollmode_rss::flow::Masked;
#[cfg(feature = "verbs")]
pub(crate) use pollmode_rss::flow::REWRITTEN_MARK;
#[doc(hidden)]
pub use pollmode_rss::flow::StoredHeaders;
pub use pollmode_rss::flow::{
    Action, Condition, Field, FieldValue, Hits, Layer, ParseRuleError, Rewrite, Rule, RuleError,
    parse_pattern,
};

use crate::Error;

/// A rule's number on its port: one more than the highest in use when it was added, from 0.
pub type RuleId = u32;

/// A rule that a port has.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct RuleInfo {
    /// Its number.
    pub id: RuleId,
    /// What it says.
    pub rule: Rule,
    /// Where it runs now. A rule that is added later can move it to software.
    pub place: Place,
}

/// Where a rule runs.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Place {
    /// In the device. What it drops there is not counted.
    Device,
    /// In software. If the device can run rules, this says why it does not run this one.
    Software(Option<String>),
}

impl From<RuleError> for Error {
    fn from(error: RuleError) -> Self {
        Self::config(error)
    }
}
