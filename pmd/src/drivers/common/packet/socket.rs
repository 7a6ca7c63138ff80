//! A packet socket and its options, as `packet(7)` describes them.
#![expect(unsafe_code, reason = "packet socket options have no safe wrapper")]

use std::ffi::c_int;
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with, sockopt};

use super::geometry::Geometry;
use crate::base::error::OrCannot;
use crate::drivers::common::{os_result, socket_option};
use crate::header::MacAddr;
use crate::{Error, Result};

/// Room for a full TCP window of offloaded packets, or for a ring of frames on their way out.
pub(super) const LARGE_BUFFER: c_int = 8 << 20;
const FANOUT_IGNORE_OUTGOING: u32 = 0x4000;

/// How the kernel spreads packets over several sockets.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Fanout(u32);

impl Fanout {
    /// In the order of the kernel's `PACKET_FANOUT_*` numbers.
    pub(crate) const NAMES: [&str; 6] = ["hash", "lb", "cpu", "rollover", "rnd", "qm"];

    pub(crate) fn named(name: &str) -> Option<Self> {
        (0..).zip(Self::NAMES).find_map(|(number, known)| (known == name).then_some(Self(number)))
    }
}

/// What an interface is asked to let in, for as long as the socket that asked is open.
#[derive(Clone, Copy)]
pub(super) enum Membership {
    Everything,
    AllMulticast,
    Address(MacAddr),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Direction {
    Receive,
    Transmit,
}

/// A receive ring's `PACKET_STATISTICS`.
#[derive(Clone, Copy)]
pub(super) struct Statistics {
    pub(super) entered: u32,
    /// It had no slot for these, or the kernel could not describe them.
    pub(super) missed: u32,
}

pub(super) struct Socket(OwnedFd);

impl Socket {
    /// Opens with protocol 0, so that the socket receives nothing until it is bound.
    pub(super) fn open() -> Result<Self> {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        match socket_with(AddressFamily::PACKET, SocketType::RAW, flags, None) {
            Err(Errno::PERM | Errno::ACCESS) => {
                Err(Error::runtime("a packet socket needs the CAP_NET_RAW privilege")
                    .with_remedy("run as root, or grant it with `setcap cap_net_raw+ep PROGRAM`"))
            }
            result => result.map(Self).or_cannot("open a packet socket"),
        }
    }

    /// Asks for a ring whose slots have a version 2 header and then a virtio-net header.
    pub(super) fn request_ring(&self, direction: Direction, geometry: Geometry) -> io::Result<()> {
        let version = libc::tpacket_versions::TPACKET_V2 as c_int;
        self.set(libc::SOL_PACKET, libc::PACKET_VERSION, &version)?;
        self.switch_on(libc::PACKET_VNET_HDR)?;
        let request = libc::tpacket_req {
            tp_block_size: geometry.block_size,
            tp_block_nr: geometry.blocks,
            tp_frame_size: geometry.slot_size,
            tp_frame_nr: geometry.slots(),
        };
        let ring = match direction {
            Direction::Receive => libc::PACKET_RX_RING,
            Direction::Transmit => libc::PACKET_TX_RING,
        };
        self.set(libc::SOL_PACKET, ring, &request)
    }

    /// Turns on one of the `PACKET_*` options that take a flag.
    pub(super) fn switch_on(&self, option: c_int) -> io::Result<()> {
        self.set(libc::SOL_PACKET, option, &1)
    }

    /// Sizes the socket's buffer. Without `CAP_NET_ADMIN`, the system's limit applies.
    pub(super) fn request_buffer(&self, direction: Direction, bytes: c_int) -> io::Result<()> {
        let (forced, limited) = match direction {
            Direction::Receive => (libc::SO_RCVBUFFORCE, libc::SO_RCVBUF),
            Direction::Transmit => (libc::SO_SNDBUFFORCE, libc::SO_SNDBUF),
        };
        self.set(libc::SOL_SOCKET, forced, &bytes)
            .or_else(|_| self.set(libc::SOL_SOCKET, limited, &bytes))
    }

    /// Binds to an interface. A socket that only transmits receives nothing.
    pub(super) fn bind(&self, interface: c_int, direction: Direction) -> io::Result<()> {
        let protocol = if direction == Direction::Receive { libc::ETH_P_ALL as u16 } else { 0 };
        let address = libc::sockaddr_ll {
            sll_family: libc::AF_PACKET as u16,
            sll_protocol: protocol.to_be(),
            sll_ifindex: interface,
            sll_hatype: 0,
            sll_pkttype: 0,
            sll_halen: 0,
            sll_addr: [0; 8],
        };
        let (start, len) = ((&raw const address).cast(), size_of_val(&address) as u32);
        // SAFETY: the pointer and the length describe `address`.
        os_result(unsafe { libc::bind(self.0.as_raw_fd(), start, len) }).map(drop)
    }

    /// The kernel unbinds a socket for good when its interface leaves the namespace.
    pub(super) fn is_bound(&self) -> bool {
        const INDEX: usize =
            std::mem::offset_of!(libc::sockaddr_ll, sll_ifindex) / size_of::<c_int>();
        let mut address = [0_i32; size_of::<libc::sockaddr_storage>() / size_of::<c_int>()];
        let mut len = size_of_val(&address) as libc::socklen_t;
        // SAFETY: the pointer and the length describe `address`.
        let result = unsafe {
            libc::getsockname(self.0.as_raw_fd(), address.as_mut_ptr().cast(), &raw mut len)
        };
        result == 0 && address[INDEX] > 0
    }

    /// Makes the socket refuse every packet, uncounted, or stop doing so.
    pub(super) fn set_drop_all(&self, drop_all: bool) -> io::Result<()> {
        if !drop_all {
            return self.set(libc::SOL_SOCKET, libc::SO_DETACH_FILTER, &0);
        }
        self.attach_filter(&mut [instruction(libc::BPF_RET, 0, [0, 0])])
    }

    /// Makes the socket refuse, uncounted, every packet whose `queue_mapping` is outside `mappings`.
    pub(super) fn keep_queues(&self, mappings: Range<u32>) -> io::Result<()> {
        let queue = (libc::SKF_AD_OFF + libc::SKF_AD_QUEUE).cast_unsigned();
        self.attach_filter(&mut [
            instruction(libc::BPF_LD | libc::BPF_ABS, queue, [0, 0]),
            instruction(libc::BPF_JMP | libc::BPF_JGE, mappings.start, [0, 2]),
            instruction(libc::BPF_JMP | libc::BPF_JGE, mappings.end, [1, 0]),
            instruction(libc::BPF_RET, u32::MAX, [0, 0]),
            instruction(libc::BPF_RET, 0, [0, 0]),
        ])
    }

    fn attach_filter(&self, program: &mut [libc::sock_filter]) -> io::Result<()> {
        let program = libc::sock_fprog { len: program.len() as u16, filter: program.as_mut_ptr() };
        self.set(libc::SOL_SOCKET, libc::SO_ATTACH_FILTER, &program)
    }

    /// Joins the fanout `group`, or founds one that nobody else has. Returns the group.
    pub(super) fn join_fanout(&self, mode: Fanout, group: Option<u16>) -> io::Result<u16> {
        let unique = if group.is_none() { libc::PACKET_FANOUT_FLAG_UNIQUEID } else { 0 };
        let request =
            (mode.0 | unique | FANOUT_IGNORE_OUTGOING) << 16 | u32::from(group.unwrap_or(0));
        self.set(libc::SOL_PACKET, libc::PACKET_FANOUT, &request)?;
        self.get::<1>(libc::PACKET_FANOUT).map(|[joined]| joined as u16)
    }

    pub(super) fn set_membership(
        &self,
        interface: c_int,
        membership: Membership,
        is_on: bool,
    ) -> io::Result<()> {
        let mut request =
            libc::packet_mreq { mr_ifindex: interface, mr_type: 0, mr_alen: 0, mr_address: [0; 8] };
        request.mr_type = match membership {
            Membership::Everything => libc::PACKET_MR_PROMISC,
            Membership::AllMulticast => libc::PACKET_MR_ALLMULTI,
            Membership::Address(mac) => {
                request.mr_alen = 6;
                request.mr_address[..6].copy_from_slice(&mac.0);
                if mac.is_multicast() { libc::PACKET_MR_MULTICAST } else { libc::PACKET_MR_UNICAST }
            }
        }
        .cast_unsigned() as u16;
        let option = if is_on { libc::PACKET_ADD_MEMBERSHIP } else { libc::PACKET_DROP_MEMBERSHIP };
        self.set(libc::SOL_PACKET, option, &request)
    }

    /// The counts since this was last asked.
    pub(super) fn take_statistics(&self) -> io::Result<Statistics> {
        self.get(libc::PACKET_STATISTICS)
            .map(|[all, missed]| Statistics { entered: all.wrapping_sub(missed), missed })
    }

    pub(super) fn has_unread(&self) -> bool {
        let mut watched = [PollFd::new(self, PollFlags::IN)];
        poll(&mut watched, Some(&Timespec::default())).is_ok_and(|ready| ready > 0)
    }

    /// Forgets that the interface went down. Until then, the socket polls as ready.
    pub(super) fn clear_error(&self) {
        let _ = sockopt::socket_error(self);
    }

    fn set<T>(&self, level: c_int, option: c_int, value: &T) -> io::Result<()> {
        socket_option::set(self.as_fd(), level, option, value)
    }

    fn get<const WORDS: usize>(&self, option: c_int) -> io::Result<[u32; WORDS]> {
        let mut words = [0; WORDS];
        let (value, mut len) = (words.as_mut_ptr().cast(), size_of_val(&words) as u32);
        // SAFETY: the pointer and the length describe `words`, for which any bits will do.
        os_result(unsafe {
            libc::getsockopt(self.0.as_raw_fd(), libc::SOL_PACKET, option, value, &raw mut len)
        })?;
        Ok(words)
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// A classic BPF instruction, with the jump offsets for a true and a false test.
fn instruction(code: u32, k: u32, [jt, jf]: [u8; 2]) -> libc::sock_filter {
    libc::sock_filter { code: code as u16, jt, jf, k }
}
