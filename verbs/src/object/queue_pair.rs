//! Queue pairs of every kind, hash ones included, which are RSS parents.

use std::sync::Arc;

use pollmode_mbuf::DeviceAccess;
use rdma_sys::ibv_qp_state::{
    IBV_QPS_ERR, IBV_QPS_INIT, IBV_QPS_RESET, IBV_QPS_RTR, IBV_QPS_RTS, IBV_QPS_SQD,
};
use rdma_sys::{
    ibv_create_qp, ibv_destroy_qp, ibv_modify_qp, ibv_qp, ibv_qp_attr, ibv_qp_attr_mask,
    ibv_qp_cap, ibv_qp_create_flags, ibv_qp_init_attr, ibv_qp_init_attr_ex, ibv_qp_init_attr_mask,
    ibv_qp_type, ibv_query_qp, ibv_rx_hash_function_flags,
};

use super::completion::{CompletionQueue, has_released_buffers};
use super::efa;
use super::raw::{Raw, Zeroed, extended};
use super::vendor;
use crate::{Error, HashFields, IndirectionTable, ProtectionDomain, Result};

/// A queue pair. [Flows](crate::Flow) can be attached to an Ethernet one.
pub struct QueuePair {
    pub(crate) raw: Raw<ibv_qp>,
    pub(crate) kind: Kind,
    pub(crate) port: u8,
    /// EFA is not known to flush before the pair is destroyed, and its provider mixes up the requests
    /// of one that is reset with some outstanding. So it is never reset.
    pub(crate) is_efa: bool,
    /// It ends when the pair is destroyed.
    pub(crate) access: DeviceAccess,
    /// Its completion queues or its indirection table, which must outlive it.
    _dependencies: Box<dyn Send + Sync>,
    pub(crate) domain: Arc<ProtectionDomain>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    Ethernet,
    /// One that takes the VLAN tag off each frame that it receives.
    StrippedEthernet,
    Rc,
    Ud,
    Srd,
}

/// The state of a queue pair.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum State {
    /// The device has none.
    Unallocated,
    /// It has no settings and no buffers.
    Reset,
    /// It has buffers, and no peer.
    Init,
    /// It receives (RTR).
    ReadyToReceive,
    /// It receives and sends (RTS).
    ReadyToSend,
    /// It has failed, or was disconnected.
    Error,
}

impl QueuePair {
    /// Makes one with queues of its own, in the reset state. `completions` are for sending and for
    /// receiving, and `limits` becomes what was granted.
    pub(crate) fn new(
        domain: &Arc<ProtectionDomain>,
        port: u8,
        kind: Kind,
        completions: [&Arc<CompletionQueue>; 2],
        limits: &mut ibv_qp_cap,
    ) -> Result<Arc<Self>> {
        let asked = *limits;
        let create = |limits: &mut _| Self::create(domain, port, kind, completions, limits);
        let error = match create(limits) {
            Err(error @ Error::Call { errno: libc::EINVAL, .. }) => error,
            outcome => return outcome,
        };
        // mlx5 limits a send queue by its bytes, and no query says how many a request takes.
        let halves = (0..=asked.max_send_wr.max(1).ilog2()).rev().map(|exponent| 1 << exponent);
        let works = |&max_send_wr: &u32| create(&mut ibv_qp_cap { max_send_wr, ..asked }).is_ok();
        let limit = halves.filter(|&depth| depth < asked.max_send_wr).find(works).ok_or(error)?;
        Err(Error::Limit {
            what: "the send depth",
            asked: asked.max_send_wr as usize,
            limit: limit as usize,
            instead: "ask for no more than that, and use more queues if it is too little",
        })
    }

    fn create(
        domain: &Arc<ProtectionDomain>,
        port: u8,
        kind: Kind,
        completions: [&Arc<CompletionQueue>; 2],
        limits: &mut ibv_qp_cap,
    ) -> Result<Arc<Self>> {
        let [send_cq, recv_cq] = completions.map(|queue| queue.raw.get());
        let qp_type = match kind {
            Kind::Ethernet | Kind::StrippedEthernet => ibv_qp_type::IBV_QPT_RAW_PACKET,
            Kind::Rc => ibv_qp_type::IBV_QPT_RC,
            Kind::Ud => ibv_qp_type::IBV_QPT_UD,
            Kind::Srd => ibv_qp_type::IBV_QPT_DRIVER,
        };
        let (cap, pd) = (*limits, domain.raw.get());
        let mut basic = ibv_qp_init_attr { send_cq, recv_cq, cap, qp_type, ..Zeroed::zeroed() };
        let mut full =
            ibv_qp_init_attr_ex { send_cq, recv_cq, cap, qp_type, pd, ..Zeroed::zeroed() };
        full.comp_mask = ibv_qp_init_attr_mask::IBV_QP_INIT_ATTR_PD.0;
        // SAFETY: the domain and the completion queues are alive, and the pair keeps them so.
        let (raw, granted) = unsafe {
            match kind {
                Kind::Srd => (efa::create_srd(&domain.context, &mut full)?, full.cap),
                Kind::StrippedEthernet => {
                    full.comp_mask |= ibv_qp_init_attr_mask::IBV_QP_INIT_ATTR_CREATE_FLAGS.0;
                    full.create_flags = ibv_qp_create_flags::IBV_QP_CREATE_CVLAN_STRIPPING.0;
                    let create = extended!(domain.context, create_qp_ex, "ibv_create_qp_ex")?;
                    let pair = create(domain.context.raw(), &raw mut full);
                    (Raw::new("ibv_create_qp_ex", pair)?, full.cap)
                }
                _ => (Raw::new("ibv_create_qp", ibv_create_qp(pd, &raw mut basic))?, basic.cap),
            }
        };
        *limits = granted;
        Ok(Arc::new(Self {
            raw,
            kind,
            port,
            is_efa: domain.context.is_efa(),
            access: DeviceAccess::default(),
            _dependencies: Box::new(completions.map(Arc::clone)),
            domain: Arc::clone(domain),
        }))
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
        // SAFETY: the domain and the table are alive, and the pair keeps them so. The key is copied. `CreateMlx5` is
        // that function's declaration, and it reads no attribute that the mask does not name.
        let raw = Raw::new(STEP, unsafe {
            if fields.contains(HashFields::INNER) {
                let create = vendor::function::<CreateMlx5>(vendor::MLX5, c"mlx5dv_create_qp")?;
                create(domain.context.raw(), &raw mut request, &WITH_TUNNEL_OFFLOADS)
            } else {
                create(domain.context.raw(), &raw mut request)
            }
        })?;
        let pair = Self {
            raw,
            kind: Kind::Ethernet,
            port,
            is_efa: false,
            access: DeviceAccess::default(),
            _dependencies: Box::new(Arc::clone(table)),
            domain: Arc::clone(domain),
        };
        // On mlx4 it must be started. On mlx5 it is live already, and refuses to be.
        if domain.context.capabilities()?.is_mlx4() {
            pair.move_to(State::Init)?;
            pair.move_to(State::ReadyToReceive)?;
        }
        Ok(Arc::new(pair))
    }

    pub(crate) fn number(&self) -> u32 {
        // SAFETY: the pair is alive, and its number never changes.
        unsafe { (*self.raw.get()).qp_num }
    }

    /// Its state, and the number of its peer.
    pub(crate) fn query(&self) -> Result<(State, u32)> {
        let (mut now, mut at_first) = (ibv_qp_attr::zeroed(), ibv_qp_init_attr::zeroed());
        let peer = if self.kind == Kind::Rc { ibv_qp_attr_mask::IBV_QP_DEST_QPN.0 } else { 0 };
        let mask = (ibv_qp_attr_mask::IBV_QP_STATE.0 | peer).cast_signed();
        // SAFETY: the pair is alive, and the call writes one of each struct.
        Error::check("ibv_query_qp", unsafe {
            ibv_query_qp(self.raw.get(), &raw mut now, mask, &raw mut at_first)
        })?;
        let state = match now.qp_state {
            IBV_QPS_RESET => State::Reset,
            IBV_QPS_INIT => State::Init,
            IBV_QPS_RTR => State::ReadyToReceive,
            IBV_QPS_RTS | IBV_QPS_SQD => State::ReadyToSend,
            _ => State::Error,
        };
        Ok((state, now.dest_qp_num))
    }

    /// A transition that takes no attributes.
    pub(crate) fn move_to(&self, state: State) -> Result<()> {
        self.modify(state, Zeroed::zeroed(), ibv_qp_attr_mask(0))
    }

    /// `mask` names the `attributes` that count, besides the state and the port. A device refuses
    /// any that the transition does not need.
    pub(crate) fn modify(
        &self,
        state: State,
        mut attributes: ibv_qp_attr,
        mut mask: ibv_qp_attr_mask,
    ) -> Result<()> {
        attributes.qp_state = match state {
            State::Unallocated | State::Reset => IBV_QPS_RESET,
            State::Init => IBV_QPS_INIT,
            State::ReadyToReceive => IBV_QPS_RTR,
            State::ReadyToSend => IBV_QPS_RTS,
            State::Error => IBV_QPS_ERR,
        };
        mask |= ibv_qp_attr_mask::IBV_QP_STATE;
        if state == State::Init {
            attributes.port_num = self.port;
            mask |= ibv_qp_attr_mask::IBV_QP_PORT;
        }
        // SAFETY: the pair is alive, and no state makes it touch a buffer that is neither posted nor exposed.
        let status =
            unsafe { ibv_modify_qp(self.raw.get(), &raw mut attributes, mask.0.cast_signed()) };
        self.domain.context.disambiguate_eio(Error::check("ibv_modify_qp", status))
    }
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        // SAFETY: its flows held it, and so are gone.
        let result = Error::check("ibv_destroy_qp", unsafe { ibv_destroy_qp(self.raw.get()) });
        if has_released_buffers(&self.domain.context.disambiguate_eio(result)) {
            // SAFETY: the device has destroyed the pair, or is gone.
            unsafe { self.access.end() };
        }
    }
}

/// `struct mlx5dv_qp_init_attr`.
#[repr(C)]
struct Mlx5Attributes {
    mask: u64,
    flags: u32,
    unused: [u64; 3],
}

type CreateMlx5 = unsafe extern "C" fn(
    *mut rdma_sys::ibv_context,
    *mut ibv_qp_init_attr_ex,
    &Mlx5Attributes,
) -> *mut rdma_sys::ibv_qp;

/// The kernel lets only such a pair hash inner headers.
const WITH_TUNNEL_OFFLOADS: Mlx5Attributes = Mlx5Attributes { mask: 1, flags: 1, unused: [0; 3] };
