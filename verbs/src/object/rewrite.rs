//! mlx5's flow actions that change a frame before it is hashed and delivered.

use std::ffi::{c_uint, c_void};
use std::sync::Arc;

use rdma_sys::{ibv_context, ibv_flow_action};

use super::raw::{Owned, extended};
use super::vendor::{self, MLX5};
use crate::{Context, Result};

/// `MLX5DV_FLOW_TABLE_TYPE_NIC_RX`.
const RECEIVE_TABLE: c_uint = 0;
/// `MLX5DV_FLOW_ACTION_PACKET_REFORMAT_TYPE_L2_TUNNEL_TO_L2`.
const TO_INNER_FRAME: c_uint = 0;
/// `MLX5_ACTION_TYPE_SET`.
const SET: u32 = 1;

/// A field of the outer headers, by the number of its first word in Linux's `mlx5_ifc.h`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "the names say it")]
pub enum HeaderField {
    SourceMac = 0x01,
    DestinationMac = 0x04,
    Dscp = 0x06,
    TcpSource = 0x08,
    TcpDestination = 0x09,
    Ttl = 0x0a,
    UdpSource = 0x0b,
    UdpDestination = 0x0c,
    SourceIpv6 = 0x0d,
    DestinationIpv6 = 0x11,
    SourceIpv4 = 0x15,
    DestinationIpv4 = 0x16,
    HopLimit = 0x47,
}

/// An action that flows can be attached with. The card keeps checksums right.
pub struct FlowRewrite {
    pub(super) raw: Owned<ibv_flow_action>,
    _context: Arc<Context>,
}

impl FlowRewrite {
    /// Sets each field to its bytes, which are in the order of the wire.
    pub fn set_fields(context: &Arc<Context>, fields: &[(HeaderField, Vec<u8>)]) -> Result<Self> {
        type Create =
            unsafe extern "C" fn(*mut ibv_context, usize, *mut u64, c_uint) -> *mut ibv_flow_action;
        const STEP: &str = "mlx5dv_create_flow_action_modify_header";
        let mut commands: Vec<_> =
            fields.iter().flat_map(|(field, bytes)| set_commands(*field, bytes)).collect();
        let destroy = extended!(context, destroy_flow_action, STEP)?;
        // SAFETY: this is its declaration, and the size is that of the commands. A flow keeps its actions alive.
        let raw = unsafe {
            let create =
                vendor::function::<Create>(MLX5, c"mlx5dv_create_flow_action_modify_header")?;
            let size = size_of_val(&commands[..]);
            Owned::new(
                STEP,
                create(context.raw(), size, commands.as_mut_ptr(), RECEIVE_TABLE),
                destroy,
            )?
        };
        Ok(Self { raw, _context: Arc::clone(context) })
    }

    /// Leaves the Ethernet frame that a tunnel carries. The card does this before it sets any field.
    pub fn decapsulate(context: &Arc<Context>) -> Result<Self> {
        type Create = unsafe extern "C" fn(
            *mut ibv_context,
            usize,
            *mut c_void,
            c_uint,
            c_uint,
        ) -> *mut ibv_flow_action;
        const STEP: &str = "mlx5dv_create_flow_action_packet_reformat";
        let destroy = extended!(context, destroy_flow_action, STEP)?;
        // SAFETY: this is its declaration, and this type takes no data. A flow keeps its actions alive.
        let raw = unsafe {
            let create =
                vendor::function::<Create>(MLX5, c"mlx5dv_create_flow_action_packet_reformat")?;
            let made =
                create(context.raw(), 0, std::ptr::null_mut(), TO_INNER_FRAME, RECEIVE_TABLE);
            Owned::new(STEP, made, destroy)?
        };
        Ok(Self { raw, _context: Arc::clone(context) })
    }
}

/// A `set_action_in` for each 32 bits of a field, whose numbers follow one another. A length of 32 is written as 0.
fn set_commands(field: HeaderField, bytes: &[u8]) -> impl Iterator<Item = u64> {
    (field as u32..).zip(bytes.chunks(4)).map(move |(number, part)| {
        let bits = if field == HeaderField::Dscp { 6 } else { 8 * part.len() as u32 % 32 };
        let value = part.iter().fold(0, |all, &byte| all << 8 | u64::from(byte));
        (u64::from(SET << 28 | number << 16 | bits) << 32 | value).to_be()
    })
}
