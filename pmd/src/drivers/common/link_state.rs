//! An interface's MTU and link, for the queues that send on it.
//!
//! The control thread keeps them up to date, but only some 50 ms late. So before a queue gives up on a packet, it
//! asks the kernel itself.

use std::ffi::c_int;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};

use super::frame::exceeds_mtu;
use super::ifreq::Netdevice;
use super::interface::{Interface, Snapshot};
use super::netlink;
use crate::Mbuf;
use crate::driver::Status;
use crate::header::{Ethernet, Header};

pub(crate) struct LinkState {
    mtu: AtomicU32,
    link_up: AtomicBool,
    port_mtu: u32,
    socket: Arc<OwnedFd>,
    index: c_int,
}

impl LinkState {
    pub(crate) fn new(interface: &Interface, seen: &Snapshot, port_mtu: Option<u16>) -> Arc<Self> {
        let link_state = Self {
            mtu: AtomicU32::default(),
            link_up: AtomicBool::default(),
            port_mtu: port_mtu.map_or(u32::MAX, u32::from),
            socket: interface.socket(),
            index: seen.index,
        };
        link_state.publish(seen);
        Arc::new(link_state)
    }

    pub(crate) fn publish(&self, seen: &Snapshot) {
        self.mtu.store(seen.mtu.min(self.port_mtu), Ordering::Relaxed);
        if !seen.running || seen.index != self.index {
            self.link_up.store(false, Ordering::Relaxed);
        } else if !self.link_up.load(Ordering::Relaxed) {
            // The flag outlasts the carrier, which a card loses when its MTU or its XDP program changes.
            self.has_carrier_now();
        }
    }

    /// `status`, with the link down if the carrier was found missing.
    pub(crate) fn correct(&self, status: Status) -> Status {
        Status { link_up: status.link_up && self.is_link_up(), ..status }
    }

    /// Whether `packet` is too long for the port, or for the interface.
    #[inline(always)]
    pub(crate) fn is_oversize(&self, packet: &Mbuf) -> bool {
        let mtu = self.mtu.load(Ordering::Relaxed);
        packet.len() > Ethernet::LEN + mtu as usize && self.is_long_frame_oversize(packet, mtu)
    }

    #[inline(never)]
    fn is_long_frame_oversize(&self, packet: &Mbuf, last_known_mtu: u32) -> bool {
        let exceeds = |mtu: u32| exceeds_mtu(packet.data(), packet.len(), mtu as usize);
        exceeds(last_known_mtu)
            && (exceeds(self.port_mtu)
                || self.netdevice().and_then(Netdevice::mtu).map_or(true, exceeds))
    }

    /// Whether the link is up. It may have gone down since the control thread looked.
    #[inline]
    pub(crate) fn is_link_up(&self) -> bool {
        self.link_up.load(Ordering::Relaxed) || self.is_running_now() && self.has_carrier_now()
    }

    /// Whether the kernel takes the link to be up. This costs two system calls, which never wait.
    #[inline(never)]
    pub(crate) fn is_running_now(&self) -> bool {
        self.netdevice()
            .and_then(Netdevice::flags)
            .is_ok_and(|flags| flags & libc::IFF_RUNNING != 0)
    }

    /// Whether the interface's driver reports a carrier, which it does up to a second before the kernel's flag
    /// follows. Ask it when the interface has refused a frame.
    #[cold]
    pub(crate) fn has_carrier_now(&self) -> bool {
        let is_up = netlink::has_carrier(self.socket.as_fd(), self.index);
        self.link_up.store(is_up, Ordering::Relaxed);
        is_up
    }

    fn netdevice(&self) -> io::Result<Netdevice<'_>> {
        Netdevice::with_index(self.socket.as_fd(), self.index)
    }
}
