//! The calls of `efadv.h`, for Amazon's Elastic Fabric Adapter.

use std::ffi::{CStr, c_int};

use rdma_sys::{ibv_context, ibv_qp, ibv_qp_init_attr_ex};

use super::raw::Raw;
use super::vendor;
use crate::{Capabilities, Context, Error, Result};

const LIBRARY: &CStr = c"libefa.so.1";
const CAN_RETRY_RNR: u32 = 1 << 1;

/// `struct efadv_device_attr`.
#[derive(Default)]
#[repr(C)]
struct DeviceAttributes {
    mask: u64,
    max_sq_wr: u32,
    max_rq_wr: u32,
    max_sq_sge: u16,
    max_rq_sge: u16,
    inline_buf_size: u16,
    reserved: u16,
    device_caps: u32,
    max_rdma_size: u32,
}

/// `struct efadv_qp_init_attr`. All zeros asks for SRD.
type SrdAttributes = [u64; 2];

/// Replaces the limits that the common query can give only as the lesser of both directions.
pub(super) fn refine(context: &Context, capabilities: &mut Capabilities) -> Result<()> {
    type Query = unsafe extern "C" fn(*mut ibv_context, *mut DeviceAttributes, u32) -> c_int;
    let mut own = DeviceAttributes::default();
    // SAFETY: this is its declaration, the context is alive, and it writes no more than it is told.
    Error::check("efadv_query_device", unsafe {
        let query = vendor::function::<Query>(LIBRARY, c"efadv_query_device")?;
        query(context.raw(), &raw mut own, size_of::<DeviceAttributes>() as u32)
    })?;
    let Capabilities { send, receive, max_inline, srd_retries, .. } = capabilities;
    (send.requests, send.segments) = (own.max_sq_wr as usize, own.max_sq_sge.into());
    (receive.requests, receive.segments) = (own.max_rq_wr as usize, own.max_rq_sge.into());
    (*max_inline, *srd_retries) =
        (Some(own.inline_buf_size.into()), own.device_caps & CAN_RETRY_RNR != 0);
    Ok(())
}

/// # Safety
/// The domain and the completion queues in `request` are alive, and outlive the queue pair.
pub(super) unsafe fn create_srd(
    context: &Context,
    request: &mut ibv_qp_init_attr_ex,
) -> Result<Raw<ibv_qp>> {
    type Create = unsafe extern "C" fn(
        *mut ibv_context,
        *mut ibv_qp_init_attr_ex,
        *mut SrdAttributes,
        u32,
    ) -> *mut ibv_qp;
    let mut own = SrdAttributes::default();
    // SAFETY: this is its declaration, and the caller vouches for the rest.
    Raw::new("efadv_create_qp_ex", unsafe {
        let create = vendor::function::<Create>(LIBRARY, c"efadv_create_qp_ex")?;
        create(context.raw(), request, &raw mut own, size_of::<SrdAttributes>() as u32)
    })
}
