//! Tables that are looked up a burst at a time, so that the cache misses of its packets overlap.

mod classifier;
mod flow_table;
mod route_table;

#[doc(hidden)]
pub use classifier::tuple_merge;
pub use classifier::{
    Classifier, ClassifierError, ClassifierRule, MAX_CLASSIFIER_RULES, Matches, RuleHandle,
};
pub use flow_table::{FlowTable, FlowTableError, FlowTableFull, Found};
pub use ipnet::IpNet;
pub use route_table::{MAX_NEXT_HOP, MAX_ROUTES, RouteError, RouteTable};
