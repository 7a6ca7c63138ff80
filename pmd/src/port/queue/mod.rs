//! Queue handles: stable shells around queues that a port may stop or replace at any time.

mod file_output;
mod redirect;
mod rx;
mod tx;

pub(crate) use file_output::FileOutput;
use redirect::RuleTarget;
pub use rx::RxQueue;
pub(crate) use rx::RxSlot;
pub use tx::TxQueue;
pub(crate) use tx::TxSlot;
