//! A fixed set of equal buffers.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::store::{CHUNK, Open, Store};
use crate::{MemoryError, Placement, Region};

/// The most buffers in a pool.
pub const MAX_BUFFERS: u32 = 1 << 28;

/// The shape of a pool.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PoolConfig {
    /// How many buffers.
    pub buffers: u32,
    /// The bytes in each, headroom included.
    pub buffer_size: u16,
    /// The bytes left free before a new packet.
    pub headroom: u16,
    /// The distance between buffers, for a device that dictates it.
    pub stride: Option<u32>,
    /// How many free buffers each [`Cache`](super::Cache) keeps to itself.
    pub cache_size: u32,
    /// Where the memory comes from.
    pub placement: Placement,
}

impl PoolConfig {
    /// The fewest bytes that a buffer must have after its headroom: a minimal Ethernet frame.
    pub(crate) const MIN_DATA_ROOM: u16 = 64;

    /// That many buffers, each with 2048 bytes after 128 of headroom.
    pub fn new(buffers: u32) -> Self {
        Self {
            buffers,
            buffer_size: 2176,
            headroom: 128,
            stride: None,
            cache_size: 256,
            placement: Placement::default(),
        }
    }

    /// The bytes that a new buffer can hold.
    pub fn data_room(&self) -> usize {
        self.buffer_size.saturating_sub(self.headroom).into()
    }

    /// The distance between buffers. By default it is an odd number of cache lines, so that packet
    /// headers spread over all the sets of the CPU's caches.
    #[doc(hidden)]
    pub fn stride(&self) -> usize {
        let line = crate::memory::cache_line_size();
        let odd_lines = usize::from(self.buffer_size).div_ceil(line) | 1;
        self.stride.map_or(odd_lines * line, |stride| stride as usize)
    }

    /// The most buffers that one cache can keep from the others.
    #[doc(hidden)]
    pub fn cache_limit(&self) -> usize {
        (self.cache_size.min(self.buffers) as usize).max(2 * CHUNK)
    }

    /// Checks the shape without mapping anything.
    pub fn check(&self) -> Result<(), PoolError> {
        if !(1..=MAX_BUFFERS).contains(&self.buffers) {
            Err(PoolError::Buffers(self.buffers))
        } else if self.data_room() < Self::MIN_DATA_ROOM.into() {
            Err(PoolError::BufferSize { size: self.buffer_size, headroom: self.headroom })
        } else if self.stride() < self.buffer_size.into() {
            Err(PoolError::Stride { stride: self.stride(), size: self.buffer_size })
        } else {
            Ok(())
        }
    }
}

/// Why a pool could not be made.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum PoolError {
    /// There cannot be so many buffers, or so few.
    #[error("a pool cannot have {0} buffers; ask for 1 to {max}", max = MAX_BUFFERS)]
    Buffers(u32),
    /// A buffer has no room for a frame.
    #[error(
        "buffers of {size} bytes are too small; they need {headroom} bytes of headroom and at least {min} more",
        min = PoolConfig::MIN_DATA_ROOM
    )]
    #[non_exhaustive]
    BufferSize {
        /// Its size.
        size: u16,
        /// Its headroom.
        headroom: u16,
    },
    /// The buffers would overlap.
    #[error("buffers of {size} bytes would overlap at a stride of {stride}; raise the stride")]
    #[non_exhaustive]
    Stride {
        /// Their distance.
        stride: usize,
        /// Their size.
        size: u16,
    },
    /// The memory could not be mapped.
    #[error(transparent)]
    Memory(#[from] MemoryError),
}

/// A fixed set of equal buffers. Clones are handles to the same pool.
///
/// Buffers are taken through a [`Cache`](super::Cache). The memory is unmapped when the last handle
/// is gone and the last buffer is back, in whichever order that happens.
#[derive(Clone)]
pub struct Pool(Arc<Shared>);

struct Shared {
    store: Open,
    config: PoolConfig,
    /// Relaxed: whatever hands a written buffer to another thread orders this too.
    is_written: AtomicBool,
}

impl Pool {
    /// Maps the pool and faults it in, so that a shortage shows here and not under traffic.
    pub fn new(config: PoolConfig) -> Result<Self, PoolError> {
        config.check()?;
        Ok(Self(Arc::new(Shared { store: Open::new(&config)?, config, is_written: false.into() })))
    }

    /// The pool's shape.
    pub fn config(&self) -> &PoolConfig {
        &self.0.config
    }

    /// The free buffers that no cache holds. With every cache and packet gone, that is all of them.
    pub fn available(&self) -> usize {
        self.store().available()
    }

    /// The memory that holds the packets' bytes, for a driver to register or share.
    pub fn region(&self) -> &Region {
        &self.store().data
    }

    /// Whether a packet has been allocated to be written, so that a free buffer may hold its bytes.
    #[inline]
    pub(super) fn is_written(&self) -> bool {
        self.0.is_written.load(Ordering::Relaxed)
    }

    pub(super) fn set_written(&self) {
        self.0.is_written.store(true, Ordering::Relaxed);
    }

    pub(super) fn store(&self) -> &Store {
        &self.0.store
    }
}

impl PartialEq for Pool {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Pool {}

impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pool")
            .field("config", self.config())
            .field("available", &self.available())
            .finish()
    }
}
