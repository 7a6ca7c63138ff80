//! An XDP socket, bound to one queue of an interface, with a pool as its memory.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::xdp::{
    SocketAddrXdp, SocketAddrXdpFlags as BindFlags, SocketAddrXdpWithSharedUmem, XDP_PGOFF_RX_RING,
    XDP_PGOFF_TX_RING, XDP_UMEM_PGOFF_COMPLETION_RING, XDP_UMEM_PGOFF_FILL_RING, XdpOptionsFlags,
    XdpUmemReg, XdpUmemRegFlags,
};
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, sockopt};

use super::diagnostics;
use super::ring::Ring;
use crate::base::busy_retry::BusyRetry;
use crate::base::error::OrCannot;
use crate::driver::DeviceAccess;
use crate::drivers::common::interface::Interface;
use crate::drivers::common::socket_option;
use crate::{Pool, Result, logging};

const BUSY_POLL_MICROSECONDS: i32 = 20;
const ZERO_COPY_BUSY_BUDGET: u16 = 64;

pub(super) const COUNTERS: [&str; 5] = [
    "xsk_rx_dropped",
    "xsk_rx_ring_full",
    "xsk_rx_fill_ring_empty",
    "xsk_rx_invalid",
    "xsk_tx_invalid",
];

pub(super) fn open() -> Result<OwnedFd> {
    net::socket_with(AddressFamily::XDP, SocketType::RAW, SocketFlags::CLOEXEC, None)
        .map_err(diagnostics::no_socket)
}

/// What the sockets that share a registration have in common.
#[derive(Clone, PartialEq, Eq)]
pub(super) struct Umem {
    pub(super) pool: Pool,
    pub(super) force_copy: bool,
    pub(super) takes_fragments: bool,
}

/// The queue that a socket binds to, and the depths of its rings.
#[derive(Clone, Copy)]
pub(super) struct SocketSettings<'a> {
    pub(super) interface: &'a Interface,
    pub(super) index: u32,
    pub(super) queue: u32,
    pub(super) fill_depth: u32,
    pub(super) rx_depth: u32,
    pub(super) tx_depth: u32,
    pub(super) busy_budget: Option<u16>,
    pub(super) busy_retry: BusyRetry,
}

pub(super) struct Rings {
    pub(super) fill: Ring<1>,
    pub(super) rx: Ring<2>,
    pub(super) tx: Ring<2>,
    pub(super) completion: Ring<1>,
}

pub(super) struct Socket {
    descriptor: OwnedFd,
    pub(super) umem: Umem,
    pub(super) is_zero_copy: bool,
    pub(super) busy_polls: bool,
    /// The kernel may use the buffers until the descriptor is closed, and a card for a little longer.
    pub(super) access: DeviceAccess,
}

impl Socket {
    /// Registers the pool, unless `sibling` has done that.
    pub(super) fn bind(
        settings: SocketSettings<'_>,
        umem: &Umem,
        sibling: Option<&Self>,
    ) -> Result<(Self, Rings)> {
        let descriptor = open()?;
        if sibling.is_none() {
            register(&descriptor, &umem.pool, settings.busy_retry)?;
        }
        let rings =
            map_rings(descriptor.as_fd(), settings).or_cannot("make the rings of an XDP socket")?;
        let address = |flags| SocketAddrXdp::new(flags, settings.index, settings.queue);
        // Without `XDP_COPY`, the kernel tries zero-copy first.
        let mut flags = BindFlags::XDP_USE_NEED_WAKEUP;
        flags.set(BindFlags::XDP_COPY, umem.force_copy);
        flags.set(BindFlags::XDP_USE_SG, umem.takes_fragments);
        settings
            .busy_retry
            .on_errno(&[Errno::BUSY], || match sibling.map(AsFd::as_fd) {
                Some(shared_umem_fd) => {
                    let addr = address(BindFlags::XDP_SHARED_UMEM);
                    net::bind(&descriptor, &SocketAddrXdpWithSharedUmem { addr, shared_umem_fd })
                }
                None => net::bind(&descriptor, &address(flags)),
            })
            .map_err(|error| {
                diagnostics::cannot_bind(
                    settings.interface,
                    settings.queue,
                    error,
                    umem.takes_fragments,
                )
            })?;

        let options = sockopt::xdp_options(&descriptor).or_cannot("query an XDP socket")?;
        let is_zero_copy = options.contains(XdpOptionsFlags::XDP_OPTIONS_ZEROCOPY);
        // Where the kernel copies, a busy poll only contends with the interrupt for the queue.
        let budget =
            settings.busy_budget.unwrap_or(if is_zero_copy { ZERO_COPY_BUSY_BUDGET } else { 0 });
        let socket = Self {
            is_zero_copy,
            busy_polls: budget > 0 && prefer_busy_polling(descriptor.as_fd(), budget),
            descriptor,
            umem: umem.clone(),
            access: DeviceAccess::default(),
        };
        Ok((socket, rings))
    }

    /// Has the kernel send what is in the ring.
    #[inline]
    pub(super) fn wake_tx(&self) -> Result<(), Errno> {
        net::send(self, &[], SendFlags::DONTWAIT).map(drop)
    }

    /// Has the driver look for frames, and for buffers to put them in.
    #[inline]
    pub(super) fn wake_rx(&self) {
        if self.busy_polls {
            // If the interface is down there is nothing to find.
            let _ = net::recv(self, &mut [0_u8; 0], RecvFlags::DONTWAIT);
        } else {
            self.wake_driver();
        }
    }

    /// Schedules the driver's NAPI for each direction that asks for it. `recv` cannot before Linux 5.11, and neither
    /// that nor `send` does for a socket that busy polls.
    #[inline(never)]
    pub(super) fn wake_driver(&self) {
        let _ = poll(&mut [PollFd::new(self, PollFlags::empty())], Some(&Timespec::default()));
    }

    /// In the order of [`COUNTERS`].
    pub(super) fn counters(&self) -> Option<[u64; 5]> {
        let all = sockopt::xdp_statistics(self).ok()?;
        Some([
            all.rx_dropped,
            all.rx_ring_full?,
            all.rx_fill_ring_empty_descs?,
            all.rx_invalid_descs,
            all.tx_invalid_descs,
        ])
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.descriptor.as_fd()
    }
}

fn register(socket: &OwnedFd, pool: &Pool, busy_retry: BusyRetry) -> Result<()> {
    let region = pool.region();
    let umem = XdpUmemReg {
        addr: region.base().as_ptr().expose_provenance() as u64,
        len: region.size() as u64,
        chunk_size: pool.config().stride() as u32,
        headroom: 0,
        flags: XdpUmemRegFlags::empty(),
        tx_metadata_len: 0,
    };
    // The memory of a closed socket counts as locked for a while.
    match busy_retry.on_errno(&[Errno::NOBUFS], || sockopt::set_xdp_umem_reg(socket, umem)) {
        Err(Errno::NOBUFS) => Err(diagnostics::locked_memory(region.size())),
        result => result.or_cannot("register the pool with an XDP socket"),
    }
}

fn map_rings(
    socket: BorrowedFd<'_>,
    SocketSettings { fill_depth, rx_depth, tx_depth, .. }: SocketSettings<'_>,
) -> std::io::Result<Rings> {
    sockopt::set_xdp_umem_fill_ring_size(socket, fill_depth)?;
    sockopt::set_xdp_rx_ring_size(socket, rx_depth)?;
    sockopt::set_xdp_tx_ring_size(socket, tx_depth)?;
    sockopt::set_xdp_umem_completion_ring_size(socket, tx_depth)?;
    let offsets = sockopt::xdp_mmap_offsets(socket)?;
    Ok(Rings {
        fill: Ring::map(socket, XDP_UMEM_PGOFF_FILL_RING, offsets.fr, fill_depth)?,
        rx: Ring::map(socket, XDP_PGOFF_RX_RING, offsets.rx, rx_depth)?,
        tx: Ring::map(socket, XDP_PGOFF_TX_RING, offsets.tx, tx_depth)?,
        completion: Ring::map(socket, XDP_UMEM_PGOFF_COMPLETION_RING, offsets.cr, tx_depth)?,
    })
}

/// Returns whether the kernel agreed. That takes Linux 5.11 and `CAP_NET_ADMIN`.
fn prefer_busy_polling(socket: BorrowedFd<'_>, budget: u16) -> bool {
    let options = [
        (libc::SO_BUSY_POLL_BUDGET, budget.into()),
        (libc::SO_PREFER_BUSY_POLL, 1),
        (libc::SO_BUSY_POLL, BUSY_POLL_MICROSECONDS),
    ];
    let outcome = options.iter().try_for_each(|(option, value)| {
        socket_option::set(socket, libc::SOL_SOCKET, *option, value)
    });
    outcome.inspect_err(|error| logging::info!("AF_XDP goes without busy polling: {error}")).is_ok()
}
