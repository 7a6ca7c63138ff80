//! Queue handles: stable shells around queues that a port may stop or replace at any time.

mod rx;
mod tx;

pub use rx::RxQueue;
pub(crate) use rx::RxSlot;
pub use tx::TxQueue;
pub(crate) use tx::TxSlot;
