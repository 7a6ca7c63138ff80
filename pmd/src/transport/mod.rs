//! What several drivers share.

#[cfg(feature = "verbs")]
mod ethtool;
pub(crate) mod interface;
pub(crate) mod packet;
pub(crate) mod rdma;
