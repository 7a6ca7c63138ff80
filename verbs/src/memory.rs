//! Protection domains, and pools that a device may reach.

use std::ops::Range;
use std::sync::Arc;

use pollmode_mbuf::Pool;
use rdma_sys::{
    ibv_access_flags, ibv_alloc_pd, ibv_dealloc_pd, ibv_dereg_mr, ibv_mr, ibv_pd, ibv_reg_mr,
};

use crate::raw::Raw;
use crate::{Context, Result};

/// The set of queues and memory that may be used together.
pub struct ProtectionDomain {
    pub(crate) raw: Raw<ibv_pd>,
    pub(crate) context: Arc<Context>,
}

impl ProtectionDomain {
    /// Makes one on `context`.
    pub fn new(context: &Arc<Context>) -> Result<Arc<Self>> {
        // SAFETY: the context is alive.
        let raw = Raw::new("ibv_alloc_pd", unsafe { ibv_alloc_pd(context.raw()) })?;
        Ok(Arc::new(Self { raw, context: Arc::clone(context) }))
    }
}

impl Drop for ProtectionDomain {
    fn drop(&mut self) {
        // SAFETY: all that was made in the domain held it, and so is gone.
        unsafe { ibv_dealloc_pd(self.raw.get()) };
    }
}

/// A pool that the local device may read and write, and no remote one.
pub struct MemoryRegion {
    raw: Raw<ibv_mr>,
    pub(crate) key: u32,
    pub(crate) addresses: Range<usize>,
    pub(crate) pool: Pool,
    pub(crate) domain: Arc<ProtectionDomain>,
}

impl MemoryRegion {
    /// Pins all of `pool`, which counts against the locked-memory limit.
    pub fn new(domain: &Arc<ProtectionDomain>, pool: &Pool) -> Result<Arc<Self>> {
        let (base, size) = (pool.region().base().as_ptr(), pool.region().size());
        let access = ibv_access_flags::IBV_ACCESS_LOCAL_WRITE.0.cast_signed();
        // SAFETY: the region keeps the pool mapped. The device touches only buffers that are posted.
        let raw = Raw::new("ibv_reg_mr", unsafe {
            ibv_reg_mr(domain.raw.get(), base.cast(), size, access)
        })?;
        // SAFETY: the region is alive, and its key never changes.
        let key = unsafe { (*raw.get()).lkey };
        let start = base.expose_provenance();
        Ok(Arc::new(Self {
            raw,
            key,
            addresses: start..start + size,
            pool: pool.clone(),
            domain: Arc::clone(domain),
        }))
    }

    /// The pool.
    pub fn pool(&self) -> &Pool {
        &self.pool
    }
}

impl Drop for MemoryRegion {
    fn drop(&mut self) {
        // SAFETY: every queue that used the key held the region, and so is gone.
        unsafe { ibv_dereg_mr(self.raw.get()) };
    }
}
