//! Why a flow table could not be made, or could not take a flow.

use std::io;

use pollmode_mbuf::MemoryError;

/// The greatest capacity of a [`FlowTable`](super::FlowTable), whose slots are numbered in 32 bits.
pub const MAX_FLOWS: usize = 1 << 30;

/// Why a [`FlowTable`](super::FlowTable) could not be made.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum FlowTableError {
    /// The capacity is out of range.
    #[error("a flow table cannot have a capacity of {0}; give one from 1 to {MAX_FLOWS}")]
    Capacity(usize),
    /// The timeout is zero.
    #[error(
        "a flow table with a timeout of 0 would keep nothing; give a longer one, or `Duration::MAX` for none"
    )]
    ZeroTimeout,
    /// The host has too little memory.
    #[error(
        "a flow table for {capacity} flows does not fit in memory: {cause}; give it a smaller capacity"
    )]
    #[non_exhaustive]
    Memory {
        /// The flows that were asked for.
        capacity: usize,
        /// What was lacking.
        cause: io::Error,
    },
}

impl FlowTableError {
    /// A `MemoryError`'s own remedy is for pools.
    pub(super) fn memory(capacity: usize, error: MemoryError) -> Self {
        let cause = match error {
            MemoryError::Map(cause) => cause,
            MemoryError::Shortage { needed, available, .. } => io::Error::other(format!(
                "{} MiB are needed and {} MiB are available",
                needed >> 20,
                available >> 20
            )),
            _ => io::ErrorKind::OutOfMemory.into(),
        };
        Self::Memory { capacity, cause }
    }
}

/// A [`FlowTable`](super::FlowTable) has no room for another flow. In a closure that gives a reason for dropping a
/// packet, `?` makes it `table_full`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the flow table is full; give it a larger capacity or a shorter timeout")]
pub struct FlowTableFull;

impl From<FlowTableFull> for &'static str {
    #[inline]
    fn from(_: FlowTableFull) -> Self {
        "table_full"
    }
}
