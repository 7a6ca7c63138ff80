//! The Link Aggregation Control Protocol, of IEEE 802.1AX-2008, clause 5.4. It knows nothing of devices.

mod aggregator;
mod inbox;
mod pdu;
mod port;
#[cfg(test)]
mod tests;

pub(super) use aggregator::select;
pub(super) use inbox::Inbox;
pub(super) use pdu::SLOW_PROTOCOLS_GROUP;
pub(super) use port::Port;
