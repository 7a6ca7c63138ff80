//! What can be refused, and what to do about it.

use std::ffi::c_int;
use std::io;

use crate::mlx5::command::status_name;
use crate::{Fault, State};

/// The result of an RDMA operation.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why an RDMA operation was not done.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A call into the library failed.
    #[error("{step} failed: {}{}", io::Error::from_raw_os_error(*.errno), remedy(.step, *.errno))]
    Call {
        /// The name of the call.
        step: &'static str,
        /// The system's reason.
        errno: c_int,
    },
    /// More was asked for than the device has.
    #[error("the device's limit on {what} is {limit}, and {asked} was asked for; {instead}")]
    #[non_exhaustive]
    Limit {
        /// What is limited.
        what: &'static str,
        /// How much was asked for.
        asked: usize,
        /// How much there is.
        limit: usize,
        /// What to do instead.
        instead: &'static str,
    },
    /// A size is not one that the device can express.
    #[error("{what} must be a power of two from {least} up, and {asked} is not")]
    #[non_exhaustive]
    NotPowerOfTwo {
        /// What the size is of.
        what: &'static str,
        /// The size that was asked for.
        asked: usize,
        /// The least that it can be.
        least: usize,
    },
    /// The device's firmware refused a command.
    #[error("the firmware refused {command}: {} (status {status:#x}, syndrome {syndrome:#x})", status_name(*.status))]
    #[non_exhaustive]
    Firmware {
        /// The name of the command.
        command: &'static str,
        /// The kind of refusal.
        status: u8,
        /// A number that only the vendor can explain.
        syndrome: u32,
    },
    /// The device cannot do this at all.
    #[error("{what}; {instead}")]
    #[non_exhaustive]
    Unsupported {
        /// What it lacks.
        what: &'static str,
        /// What to do instead.
        instead: &'static str,
    },
    /// The port has no address with this index, or none at all.
    #[error(
        "the port has no GID{}; `ibv_devinfo -v` lists them, and on RoCE each IP address of the interface gives one",
        .0.map(|index| format!(" with index {index}")).unwrap_or_default()
    )]
    NoGid(Option<u8>),
    /// No transition leads from the one state to the other.
    #[error("an endpoint cannot go from {from:?} to {to:?}")]
    #[non_exhaustive]
    Transition {
        /// The state that it is in, and stays in.
        from: State,
        /// The state that was asked for.
        to: State,
    },
    /// The endpoint is in this state, which does not allow that.
    #[error("the endpoint is not ready for this: its state is {0:?}")]
    NotReady(State),
    /// The send queue has no room now.
    #[error("the send queue is full")]
    Full,
    /// The endpoint has failed for good.
    #[error("{0}; make a new endpoint")]
    Failed(Fault),
}

impl Error {
    /// For a call that has just failed, leaving its reason in `errno`.
    pub(crate) fn last(step: &'static str) -> Self {
        Self::Call { step, errno: io::Error::last_os_error().raw_os_error().unwrap_or(libc::EIO) }
    }

    /// For a call that returns 0, a reason, or -1 with the reason in `errno`.
    #[inline]
    pub(crate) fn check(step: &'static str, status: c_int) -> Result<()> {
        match status {
            0 => Ok(()),
            -1 => Err(Self::last(step)),
            errno => Err(Self::Call { step, errno: errno.abs() }),
        }
    }

    /// Refuses `asked` if it is over `limit`.
    pub(crate) fn at_most(
        what: &'static str,
        asked: usize,
        limit: usize,
        instead: &'static str,
    ) -> Result<()> {
        if asked <= limit { Ok(()) } else { Err(Self::Limit { what, asked, limit, instead }) }
    }
}

fn remedy(step: &str, errno: c_int) -> &'static str {
    match (step, errno) {
        (_, libc::ELIBACC) => "; install ibverbs-providers, which has libmlx4, libmlx5 and libefa",
        ("ibv_create_qp" | "ibv_create_qp_ex" | "ibv_create_flow", libc::EPERM) => {
            "; raw Ethernet needs CAP_NET_RAW: run as root, or grant it with `setcap cap_net_raw+ep PROGRAM`"
        }
        (
            "ibv_reg_mr"
            | "mlx5dv_devx_umem_reg"
            | "ibv_create_cq"
            | "ibv_create_qp"
            | "ibv_create_wq",
            libc::ENOMEM | libc::EPERM,
        ) => {
            "; the locked-memory limit may be too low: raise it with `ulimit -l unlimited` or `LimitMEMLOCK=infinity`, or grant CAP_IPC_LOCK"
        }
        ("ibv_open_device", libc::EACCES | libc::EPERM | libc::ENOENT) => {
            "; see that this user may read and write /dev/infiniband/uverbs*"
        }
        ("ibv_create_qp" | "ibv_create_qp_ex" | "ibv_create_wq", libc::EOPNOTSUPP) => {
            "; the device has no queues of this kind: for raw Ethernet, use its interface with `--vdev net_af_packet0,iface=NAME`"
        }
        ("mlx5dv_open_device", _) => {
            "; DevX is disabled or missing: it needs Linux 4.19 and recent firmware, with `mstconfig -d BDF set UCTX_EN=1` and a reboot"
        }
        ("ibv_open_device", libc::ENODEV) => "; `ibv_devices` lists the devices",
        _ => "",
    }
}
