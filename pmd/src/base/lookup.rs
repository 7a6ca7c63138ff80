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

pub use pollmode_lookup::{
    Classifier, ClassifierError, ClassifierRule, FlowTable, FlowTableError, FlowTableFull, Found,
    IpNet, Ipv4Net, Ipv6Net, Matches, RouteError, RouteTable, RuleHandle,
};
