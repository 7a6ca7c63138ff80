//! What several drivers share.

pub(crate) mod card;
pub(crate) mod counter_delta;
pub(crate) mod ethtool;
pub(crate) mod frame;
pub(crate) mod ifreq;
pub(crate) mod interface;
pub(crate) mod link_state;
pub(crate) mod netlink;
pub(crate) mod offload;
pub(crate) mod packet;
pub(crate) mod peer;
pub(crate) mod rate_limited_log;
pub(crate) mod rdma;
pub(crate) mod restart_queue;
pub(crate) mod socket_option;
pub(crate) mod unix;
pub(crate) mod vhost_user;
pub(crate) mod virtio;
pub(crate) mod vnet_header;

/// The result of a system call that returns -1 on failure.
pub(crate) fn os_result(status: libc::c_int) -> std::io::Result<libc::c_int> {
    if status < 0 { Err(std::io::Error::last_os_error()) } else { Ok(status) }
}
