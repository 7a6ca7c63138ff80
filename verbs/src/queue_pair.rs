//! Raw Ethernet queue pairs: plain ones, and hash ones, which are RSS parents.

use std::sync::Arc;

use rdma_sys::ibv_qp_state::{
    self, IBV_QPS_ERR, IBV_QPS_INIT, IBV_QPS_RESET, IBV_QPS_RTR, IBV_QPS_RTS,
};
use rdma_sys::{
    ibv_create_qp, ibv_destroy_qp, ibv_modify_qp, ibv_qp, ibv_qp_attr, ibv_qp_attr_mask,
    ibv_qp_cap, ibv_qp_init_attr, ibv_qp_init_attr_ex, ibv_qp_init_attr_mask, ibv_qp_type,
    ibv_rx_hash_function_flags,
};

use crate::completion::CompletionQueue;
use crate::raw::{Raw, Zeroed, extended};
use crate::{Error, HashFields, IndirectionTable, ProtectionDomain, Result};

/// A raw Ethernet queue pair, to which [flows](crate::Flow) can be attached.
pub struct QueuePair {
    pub(crate) raw: Raw<ibv_qp>,
    pub(crate) port: u8,
    _feeds: Feeds,
    pub(crate) domain: Arc<ProtectionDomain>,
}

#[expect(dead_code, reason = "held so that they outlive the queue pair")]
enum Feeds {
    Completions(Arc<CompletionQueue>),
    Table(Arc<IndirectionTable>),
}

#[derive(Clone, Copy)]
#[repr(u32)]
pub(crate) enum State {
    Reset = IBV_QPS_RESET,
    Init = IBV_QPS_INIT,
    Receiving = IBV_QPS_RTR,
    Sending = IBV_QPS_RTS,
    Error = IBV_QPS_ERR,
}

impl QueuePair {
    /// Makes one with queues of its own, in the reset state. `limits` becomes what was granted.
    pub(crate) fn plain(
        domain: &Arc<ProtectionDomain>,
        port: u8,
        completions: &Arc<CompletionQueue>,
        limits: &mut ibv_qp_cap,
    ) -> Result<Self> {
        let mut request = ibv_qp_init_attr {
            send_cq: completions.raw.get(),
            recv_cq: completions.raw.get(),
            cap: *limits,
            qp_type: ibv_qp_type::IBV_QPT_RAW_PACKET,
            ..Zeroed::zeroed()
        };
        // SAFETY: the domain and the completion queue are alive, and the pair keeps them so.
        let raw = Raw::new("ibv_create_qp", unsafe {
            ibv_create_qp(domain.raw.get(), &raw mut request)
        })?;
        *limits = request.cap;
        Ok(Self {
            raw,
            port,
            _feeds: Feeds::Completions(Arc::clone(completions)),
            domain: Arc::clone(domain),
        })
    }

    /// Makes one that spreads its frames over `table`, by Toeplitz over `fields`.
    pub fn hash(
        table: &Arc<IndirectionTable>,
        port: u8,
        mut key: [u8; 40],
        fields: HashFields,
    ) -> Result<Arc<Self>> {
        const STEP: &str = "ibv_create_qp_ex";
        use ibv_qp_init_attr_mask as Mask;
        let domain = &table.domain;
        let mut request = ibv_qp_init_attr_ex {
            qp_type: ibv_qp_type::IBV_QPT_RAW_PACKET,
            comp_mask: (Mask::IBV_QP_INIT_ATTR_PD
                | Mask::IBV_QP_INIT_ATTR_IND_TABLE
                | Mask::IBV_QP_INIT_ATTR_RX_HASH)
                .0,
            pd: domain.raw.get(),
            rwq_ind_tbl: table.raw.get(),
            ..Zeroed::zeroed()
        };
        let hash = &mut request.rx_hash_conf;
        hash.rx_hash_function = ibv_rx_hash_function_flags::IBV_RX_HASH_FUNC_TOEPLITZ.0 as u8;
        (hash.rx_hash_key_len, hash.rx_hash_key, hash.rx_hash_fields_mask) =
            (key.len() as u8, key.as_mut_ptr(), fields.bits());
        let create = extended!(domain.context, create_qp_ex, STEP)?;
        // SAFETY: the domain and the table are alive, and the pair keeps them so. The key is copied.
        let raw = Raw::new(STEP, unsafe { create(domain.context.raw(), &raw mut request) })?;
        let pair =
            Self { raw, port, _feeds: Feeds::Table(Arc::clone(table)), domain: Arc::clone(domain) };
        // On mlx4 it must be started. On mlx5 it is live already, and refuses to be.
        if domain.context.capabilities()?.is_mlx4() {
            pair.go_through(&[State::Init, State::Receiving])?;
        }
        Ok(Arc::new(pair))
    }

    pub(crate) fn go_through(&self, states: &[State]) -> Result<()> {
        states.iter().try_for_each(|&state| {
            let mut change = ibv_qp_attr {
                qp_state: state as ibv_qp_state::Type,
                port_num: self.port,
                ..Zeroed::zeroed()
            };
            // A raw pair refuses any attribute that the transition does not need.
            let port =
                if matches!(state, State::Init) { ibv_qp_attr_mask::IBV_QP_PORT.0 } else { 0 };
            let mask = (ibv_qp_attr_mask::IBV_QP_STATE.0 | port).cast_signed();
            // SAFETY: the pair is alive, and no state makes it touch a buffer that is not posted.
            Error::check("ibv_modify_qp", unsafe {
                ibv_modify_qp(self.raw.get(), &raw mut change, mask)
            })
        })
    }
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        // SAFETY: its flows held it, and so are gone.
        unsafe { ibv_destroy_qp(self.raw.get()) };
    }
}
