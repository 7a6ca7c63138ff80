//! Tables that are looked up a burst at a time, so that the cache misses of its packets overlap.
//!
//! | Table | Finds | Shared by workers |
//! | --- | --- | --- |
//! | [`RouteTable`] | The longest prefix that holds an address | Yes, and changed under traffic |
//! | [`FlowTable`] | An exact key, until it has been idle too long | No: each has its own |
//! | [`Classifier`] | The best rule, by prefixes, ranges and priority | Yes, through a `Table` |
//!
//! Parse the burst, look all its keys up, and then take each packet's answer by its position. In an app,
//! `Worker::dispatch` does the last step.

mod classifier;
mod flow_table;
mod route_table;

#[doc(hidden)]
pub use classifier::tuple_merge;
pub use classifier::{
    Classifier, ClassifierError, ClassifierRule, MAX_CLASSIFIER_RULES, Matches, RuleHandle,
};
#[doc(hidden)]
pub use flow_table::KeyedHash;
pub use flow_table::{FlowTable, FlowTableError, FlowTableFull, Found, MAX_FLOWS};
pub use ipnet::{IpNet, Ipv4Net, Ipv6Net};
pub use route_table::{MAX_NEXT_HOP, MAX_ROUTES, RouteError, RouteTable};
