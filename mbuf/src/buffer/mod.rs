//! Buffers, and the containers that move them.
//!
//! The `unsafe` code here rests on three rules, which no safe code outside this folder can break:
//!
//! 1. Each buffer has exactly one [`Mbuf`], wherever that is: with a user, in a chain, a burst, a
//!    ring or a cache, or in the pool's store. The store is unmapped only after all have come back.
//! 2. `offset + len` never exceeds the pool's buffer size.
//! 3. A free buffer has no next segment.

mod burst;
mod cache;
mod chain;
pub mod device;
mod mbuf;
mod meta;
mod pool;
pub mod ring;
mod store;

pub use burst::{Burst, MAX_BURST, Tally};
pub use cache::{Cache, Caches};
pub use mbuf::{Mbuf, NoRoom};
pub use meta::Flags;
pub use pool::{Pool, PoolConfig, PoolError};
