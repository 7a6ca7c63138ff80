//! What several drivers share.

mod ethtool;
pub(crate) mod growth;
pub(crate) mod interface;
pub(crate) mod packet;
pub(crate) mod rdma;
