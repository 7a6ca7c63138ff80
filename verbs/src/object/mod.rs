//! One owner for each kind of libibverbs object.
#![expect(unsafe_code, reason = "each file calls libibverbs for one kind of object")]

pub(crate) mod address;
pub(crate) mod completion;
pub(crate) mod context;
pub(crate) mod device;
pub(crate) mod efa;
pub(crate) mod events;
pub(crate) mod exposed;
pub(crate) mod flow;
pub(crate) mod memory;
pub(crate) mod queue_pair;
pub(crate) mod raw;
pub(crate) mod rewrite;
pub(crate) mod rss;
pub(crate) mod vendor;
