//! Buffers, and the containers that move them.
//!
//! The `unsafe` code here rests on four rules, which no safe code that uses `pollmode` can break:
//!
//! 1. Each buffer has exactly one [`Mbuf`], wherever that is: with a user, in a chain, a burst, a
//!    ring or a cache, or in the pool's store. The store is unmapped only after all have come back.
//! 2. `offset + len` never exceeds the pool's buffer size.
//! 3. A free buffer has no next segment.
//! 4. Only a buffer's owner writes its bytes, or the device that it is lent to. A device, and a peer that was given
//!    the pool's memory, are trusted with that. No bound in `unsafe` code comes from those bytes.

mod access;
mod burst;
mod cache;
mod chain;
pub mod device;
mod mbuf;
mod meta;
pub mod packed;
mod pool;
pub mod ring;
mod store;
pub mod thread_counts;

pub use access::DeviceAccess;
pub use burst::{Burst, Dealer, MAX_BURST, Tally};
pub use cache::{Cache, Caches};
pub use mbuf::{Mbuf, NoRoom};
pub use meta::Flags;
pub use pool::{MAX_BUFFERS, Pool, PoolConfig, PoolError};
