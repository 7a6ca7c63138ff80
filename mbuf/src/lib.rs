//! Memory and packets: hugepage regions, pools, buffers, bursts, headers and checksums.
//!
//! This is an inner package of pollmode. Depend on `pollmode`, which exports the stable part.

#[cfg(not(target_os = "linux"))]
compile_error!("pollmode runs on Linux only");

mod buffer;
pub mod capture_tap;
pub mod checksum;
mod clock;
pub mod header;
mod ledger;
mod memory;
pub mod meter;
pub mod quota;
pub mod sync;

pub use buffer::{
    Burst, Cache, Caches, Dealer, DeviceAccess, Flags, MAX_BUFFERS, MAX_BURST, Mbuf, NoRoom, Pool,
    PoolConfig, PoolError, Tally, device, packed, ring, thread_counts,
};
pub use clock::{Clock, cycles};
pub use ledger::{Counter, Counts, DropReason, Ledger};
pub use memory::{
    Backing, HugeArray, Hugepages, MemoryError, Pages, Placement, Region, available_memory,
    barrier, prefetch, prefetch_for_write,
};
