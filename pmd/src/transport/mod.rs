//! What several drivers share.

pub(crate) mod interface;
pub(crate) mod packet;
