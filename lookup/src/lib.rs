//! The route table, the flow table and the classifier. `pollmode::lookup` exports what is for users.

mod classifier;
mod flow_table;
mod route_table;

pub use classifier::tuple_merge;
pub use classifier::{
    Classifier, ClassifierError, ClassifierRule, MAX_CLASSIFIER_RULES, Matches, RuleHandle,
};
pub use flow_table::KeyedHash;
pub use flow_table::{FlowTable, FlowTableError, FlowTableFull, Found, MAX_FLOWS};
pub use ipnet::{IpNet, Ipv4Net, Ipv6Net};
pub use route_table::{MAX_NEXT_HOP, MAX_ROUTES, RouteError, RouteTable};
