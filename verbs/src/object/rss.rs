//! Receive work queues (WQs), and the indirection table that leads to them.

use std::sync::Arc;

use rdma_sys::{
    ibv_rwq_ind_table, ibv_rwq_ind_table_init_attr, ibv_wq, ibv_wq_attr, ibv_wq_attr_mask,
    ibv_wq_flags, ibv_wq_init_attr, ibv_wq_init_attr_mask, ibv_wq_state, ibv_wq_type,
};

use super::completion::CompletionQueue;
use super::raw::{Owned, Zeroed, extended};
use crate::{Error, ProtectionDomain, Result, RingShape};

bitflags::bitflags! {
    /// What a hash covers. Each flag is a source and a destination.
    #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
    pub struct HashFields: u64 {
        /// IPv4 addresses.
        const IPV4 = 0x03;
        /// IPv6 addresses.
        const IPV6 = 0x0c;
        /// TCP ports.
        const TCP = 0x30;
        /// UDP ports.
        const UDP = 0xc0;
        /// Those of the packet inside a tunnel, and not the outer ones.
        const INNER = 1 << 31;
    }
}

/// A receive queue that gets its frames through an [`IndirectionTable`].
pub struct WorkQueue {
    pub(crate) raw: Owned<ibv_wq>,
    _completions: Arc<CompletionQueue>,
    domain: Arc<ProtectionDomain>,
}

impl WorkQueue {
    /// Makes one in the reset state.
    pub(crate) fn new(
        domain: &Arc<ProtectionDomain>,
        completions: &Arc<CompletionQueue>,
        shape: RingShape,
        strips_vlan: bool,
    ) -> Result<Self> {
        const STEP: &str = "ibv_create_wq";
        let mut request = ibv_wq_init_attr {
            wq_type: ibv_wq_type::IBV_WQT_RQ,
            // The mlx4 provider takes these for the sizes of its ring, and masks with them.
            max_wr: shape.requests.next_power_of_two() as u32,
            max_sge: shape.segments.next_power_of_two() as u32,
            pd: domain.raw.get(),
            cq: completions.raw.get(),
            ..Zeroed::zeroed()
        };
        if strips_vlan {
            request.comp_mask = ibv_wq_init_attr_mask::IBV_WQ_INIT_ATTR_FLAGS.0;
            request.create_flags = ibv_wq_flags::IBV_WQ_FLAGS_CVLAN_STRIPPING.0;
        }
        let create = extended!(domain.context, create_wq, STEP)?;
        let destroy = extended!(domain.context, destroy_wq, STEP)?;
        // SAFETY: it keeps the domain and the completion queue alive, and its tables keep it.
        let raw =
            unsafe { Owned::new(STEP, create(domain.context.raw(), &raw mut request), destroy)? };
        // SAFETY: nobody else has the queue yet. `verbs.h` leaves these fields to the caller.
        unsafe {
            let queue = raw.get();
            ((*queue).wq_context, (*queue).events_completed) = (std::ptr::null_mut(), 0);
            libc::pthread_mutex_init((&raw mut (*queue).mutex).cast(), std::ptr::null());
            libc::pthread_cond_init((&raw mut (*queue).cond).cast(), std::ptr::null());
        }
        Ok(Self { raw, _completions: Arc::clone(completions), domain: Arc::clone(domain) })
    }

    pub(crate) fn move_to(&self, state: ibv_wq_state::Type) -> Result<()> {
        const STEP: &str = "ibv_modify_wq";
        // SAFETY: the queue is alive.
        let is_reset = unsafe { (*self.raw.get()).state } == ibv_wq_state::IBV_WQS_RESET;
        // The kernel passes this on to mlx5's firmware, which has no such transition.
        if is_reset && state == ibv_wq_state::IBV_WQS_RESET {
            return Ok(());
        }
        let mut change = ibv_wq_attr {
            attr_mask: ibv_wq_attr_mask::IBV_WQ_ATTR_STATE.0,
            wq_state: state,
            ..Zeroed::zeroed()
        };
        let modify = extended!(self.domain.context, modify_wq, STEP)?;
        // SAFETY: the queue is alive, and no state makes it touch a buffer that is not posted.
        let status = unsafe { modify(self.raw.get(), &raw mut change) };
        self.domain.context.disambiguate_eio(Error::check(STEP, status))
    }
}

/// The work queue for each value of a hash's low bits.
pub struct IndirectionTable {
    pub(crate) raw: Owned<ibv_rwq_ind_table>,
    _entries: Vec<Arc<WorkQueue>>,
    pub(crate) domain: Arc<ProtectionDomain>,
}

impl IndirectionTable {
    /// Makes a table of `entries`: a power of two of queues, all of one domain.
    pub fn new(entries: Vec<Arc<WorkQueue>>) -> Result<Arc<Self>> {
        const STEP: &str = "ibv_create_rwq_ind_table";
        if !entries.len().is_power_of_two()
            || entries.iter().any(|queue| !Arc::ptr_eq(&queue.domain, &entries[0].domain))
        {
            return Err(Error::Call { step: STEP, errno: libc::EINVAL });
        }
        let domain = Arc::clone(&entries[0].domain);
        let mut queues: Vec<_> = entries.iter().map(|queue| queue.raw.get()).collect();
        let mut request = ibv_rwq_ind_table_init_attr {
            log_ind_tbl_size: queues.len().ilog2(),
            ind_tbl: queues.as_mut_ptr(),
            comp_mask: 0,
        };
        let create = extended!(domain.context, create_rwq_ind_table, STEP)?;
        let destroy = extended!(domain.context, destroy_rwq_ind_table, STEP)?;
        // SAFETY: the array has as many queues as the size says. It keeps them alive, and its queue pairs keep it.
        let raw =
            unsafe { Owned::new(STEP, create(domain.context.raw(), &raw mut request), destroy)? };
        Ok(Arc::new(Self { raw, _entries: entries, domain }))
    }
}
