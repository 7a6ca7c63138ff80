//! Why a queue stopped working.

use rdma_sys::ibv_wc_status::{
    self, IBV_WC_LOC_LEN_ERR, IBV_WC_REM_ACCESS_ERR, IBV_WC_REM_INV_REQ_ERR,
    IBV_WC_RESP_TIMEOUT_ERR, IBV_WC_RETRY_EXC_ERR, IBV_WC_RNR_RETRY_EXC_ERR, IBV_WC_WR_FLUSH_ERR,
};

/// Why a queue stopped working.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Fault {
    /// The device gave no reason. A peer's invalid request does this too.
    #[error("the queue pair went into error")]
    Flushed,
    /// Every retry timed out.
    #[error("the peer does not answer")]
    PeerSilent,
    /// Every retry found the peer without a buffer.
    #[error("the peer has no buffer")]
    PeerNotReady,
    /// A read or a write was outside what the peer exposes.
    #[error("the peer does not expose that memory")]
    AccessDenied,
    /// The message was too long for the peer, or its endpoint does not allow reads or writes.
    #[error("the peer rejected a request")]
    Rejected,
    /// A message arrived that does not fit.
    #[error("a message was too long for its buffers")]
    TooLong,
    /// The device would not take a request.
    #[error("the device refused a request")]
    Refused,
    /// A completion queue overran.
    #[error("a completion queue overran")]
    Overrun,
    /// The device failed, or was removed.
    #[error("the device has failed or was removed")]
    DeviceLost,
    /// Any other completion, with its `ibv_wc_status`.
    #[error("a request completed with status {0}")]
    Other(u8),
}

impl Fault {
    pub(crate) fn of(status: ibv_wc_status::Type) -> Self {
        match status {
            IBV_WC_WR_FLUSH_ERR => Self::Flushed,
            IBV_WC_RETRY_EXC_ERR | IBV_WC_RESP_TIMEOUT_ERR => Self::PeerSilent,
            IBV_WC_RNR_RETRY_EXC_ERR => Self::PeerNotReady,
            IBV_WC_REM_ACCESS_ERR => Self::AccessDenied,
            IBV_WC_REM_INV_REQ_ERR => Self::Rejected,
            IBV_WC_LOC_LEN_ERR => Self::TooLong,
            other => Self::Other(other as u8),
        }
    }

    /// Records this in `known`, unless that has a better explanation: flushes only follow the cause.
    pub(crate) fn note(self, known: &mut Option<Self>) {
        if matches!(known, None | Some(Self::Flushed)) {
            *known = Some(self);
        }
    }
}
