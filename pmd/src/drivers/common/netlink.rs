//! `RTM_GETLINK`, for the attributes of an interface that no ioctl gives.

use std::ffi::c_int;
use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};

use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};

/// The most bytes in an alternative name.
pub(crate) const LONGEST_NAME: usize = 127;

const HEADER_LEN: usize = size_of::<libc::nlmsghdr>();
const LINK_LEN: usize = 16;
const LONGEST_REPLY: usize = 1 << 15;
/// Places in `struct rtnl_link_stats64`.
const RX_DROPPED: usize = 6;
const TX_DROPPED: usize = 7;
const RX_OVER_ERRORS: usize = 11;
const RX_FIFO_ERRORS: usize = 14;
const RX_MISSED_ERRORS: usize = 15;

const TUN_TYPE: u16 = 3;
const TUN_PERSIST: u16 = 6;
const TUN_MULTI_QUEUE: u16 = 7;
const TUN_NUM_QUEUES: u16 = 8;
const XDP_ATTACHED: u16 = 2;
const XDP_ATTACHED_GENERIC: u64 = 2;
const XDP_PROGRAM: u16 = 4;

/// A socket in this thread's namespace.
pub(super) fn open() -> io::Result<OwnedFd> {
    Ok(net::socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, None)?)
}

/// Asks about the interface with this index, and returns the length of as much of the reply as fits. Threads may share
/// `socket`, and then get each other's replies. This does not allocate.
fn ask_by_index(socket: BorrowedFd<'_>, index: c_int, reply: &mut [u8]) -> Option<usize> {
    let mut request = [0; HEADER_LEN + LINK_LEN];
    request[..4].copy_from_slice(&((HEADER_LEN + LINK_LEN) as u32).to_ne_bytes());
    request[4..6].copy_from_slice(&libc::RTM_GETLINK.to_ne_bytes());
    request[6..8].copy_from_slice(&(libc::NLM_F_REQUEST as u16).to_ne_bytes());
    request[HEADER_LEN + 4..][..4].copy_from_slice(&index.to_ne_bytes());
    net::send(socket, &request, SendFlags::empty()).ok()?;
    let (len, _) = net::recv(socket, &mut *reply, RecvFlags::DONTWAIT).ok()?;
    let is_answer = len >= request.len()
        && reply[4..6] == libc::RTM_NEWLINK.to_ne_bytes()
        && reply[HEADER_LEN + 4..][..4] == index.to_ne_bytes();
    is_answer.then_some(len)
}

/// Whether the interface is up and its driver has reported a carrier. ethtool would ask the card, which has a link
/// before its driver takes frames.
pub(super) fn has_carrier(socket: BorrowedFd<'_>, index: c_int) -> bool {
    let mut reply = [0; HEADER_LEN + LINK_LEN];
    ask_by_index(socket, index, &mut reply).is_some()
        && number(&reply[HEADER_LEN + 8..][..4]) & libc::IFF_LOWER_UP as u64 != 0
}

/// The kernel's description of an interface.
pub(crate) struct LinkInfo(Vec<u8>);

/// The attributes that only a TAP has.
pub(crate) struct TapInfo {
    pub(crate) is_persistent: bool,
    /// How many are open, if it can have several.
    pub(crate) queues: Option<u64>,
}

impl LinkInfo {
    /// Asks about the interface of this thread's namespace that has `name`, which may be an alternative one.
    pub(crate) fn of(name: &str) -> io::Result<Self> {
        if name.len() > LONGEST_NAME || name.contains('\0') {
            return Err(io::Error::from_raw_os_error(libc::ENODEV));
        }
        let kind =
            if name.len() < libc::IFNAMSIZ { libc::IFLA_IFNAME } else { libc::IFLA_ALT_IFNAME };
        let len = 4 + name.len() + 1;
        let total = HEADER_LEN + LINK_LEN + len.next_multiple_of(4);
        let mut request = [
            &(total as u32).to_ne_bytes()[..],
            &libc::RTM_GETLINK.to_ne_bytes(),
            &(libc::NLM_F_REQUEST as u16).to_ne_bytes(),
            &[0; 8 + LINK_LEN],
            &(len as u16).to_ne_bytes(),
            &kind.to_ne_bytes(),
            name.as_bytes(),
        ]
        .concat();
        request.resize(total, 0);

        let socket = open()?;
        net::send(&socket, &request, SendFlags::empty())?;
        let mut reply = vec![0; LONGEST_REPLY];
        let (len, _) = net::recv(&socket, &mut reply[..], RecvFlags::DONTWAIT)?;
        reply.truncate(len);
        match (reply.get(4..6).map(number), reply.get(HEADER_LEN..HEADER_LEN + 4).map(number)) {
            (Some(kind), _)
                if kind == u64::from(libc::RTM_NEWLINK) && len >= HEADER_LEN + LINK_LEN =>
            {
                Ok(Self(reply.split_off(HEADER_LEN + LINK_LEN)))
            }
            (_, Some(error)) => Err(io::Error::from_raw_os_error((error as i32).wrapping_neg())),
            _ => Err(io::ErrorKind::InvalidData.into()),
        }
    }

    /// Asks about the interface with this index in the namespace of `socket`.
    pub(super) fn with_index(socket: BorrowedFd<'_>, index: c_int) -> Option<Self> {
        let mut reply = vec![0; LONGEST_REPLY];
        let len = ask_by_index(socket, index, &mut reply)?;
        Some(Self(reply[HEADER_LEN + LINK_LEN..len].to_vec()))
    }

    /// Its main name.
    pub(crate) fn name(&self) -> Option<String> {
        String::from_utf8(self.get(&[libc::IFLA_IFNAME])?.strip_suffix(&[0])?.to_vec()).ok()
    }

    /// Whether it is of this virtual kind, such as `veth`.
    pub(crate) fn is(&self, kind: &str) -> bool {
        let name = self.get(&[libc::IFLA_LINKINFO, libc::IFLA_INFO_KIND]);
        name.and_then(|name| name.strip_suffix(&[0])) == Some(kind.as_bytes())
    }

    /// Whether software makes it up, as a veth, a TAP or a bond.
    pub(super) fn is_virtual(&self) -> bool {
        self.get(&[libc::IFLA_LINKINFO, libc::IFLA_INFO_KIND]).is_some()
    }

    /// Whether what is sent goes through a queueing discipline. One that has never been up counts, as it may get one.
    pub(crate) fn has_qdisc(&self) -> bool {
        self.get(&[libc::IFLA_QDISC]) != Some(b"noqueue\0")
    }

    /// The index of a veth's other end, if that is in the same namespace.
    pub(crate) fn peer(&self) -> Option<u32> {
        let index = self.number(&[libc::IFLA_LINK])?;
        self.get(&[libc::IFLA_LINK_NETNSID]).is_none().then_some(index as u32)
    }

    pub(crate) fn tap(&self) -> Option<TapInfo> {
        let get = |kind| self.number(&[libc::IFLA_LINKINFO, libc::IFLA_INFO_DATA, kind]);
        (self.is("tun") && get(TUN_TYPE)? == libc::IFF_TAP as u64).then(|| TapInfo {
            is_persistent: get(TUN_PERSIST) == Some(1),
            queues: get(TUN_NUM_QUEUES).filter(|_| get(TUN_MULTI_QUEUE) == Some(1)),
        })
    }

    pub(crate) fn queue_length(&self) -> Option<u32> {
        self.number(&[libc::IFLA_TXQLEN]).map(|packets| packets as u32)
    }

    pub(crate) fn tx_dropped(&self) -> Option<u64> {
        self.count(TX_DROPPED)
    }

    /// The frames for which the card had no room. Drivers choose among three counters, and igb uses two at once.
    pub(super) fn rx_missed(&self) -> Option<u64> {
        [RX_OVER_ERRORS, RX_FIFO_ERRORS, RX_MISSED_ERRORS]
            .map(|at| self.count(at))
            .into_iter()
            .max()?
    }

    /// For most drivers this has frames that the stack did not want.
    pub(super) fn rx_dropped(&self) -> Option<u64> {
        self.count(RX_DROPPED)
    }

    fn count(&self, place: usize) -> Option<u64> {
        let (counts, _) = self.get(&[libc::IFLA_STATS64])?.as_chunks();
        counts.get(place).copied().map(u64::from_ne_bytes)
    }

    /// The id of the XDP program that is attached, and whether it runs in generic mode.
    pub(crate) fn xdp_program(&self) -> Option<(u64, bool)> {
        let is_generic = self.number(&[libc::IFLA_XDP, XDP_ATTACHED])? == XDP_ATTACHED_GENERIC;
        Some((self.number(&[libc::IFLA_XDP, XDP_PROGRAM])?, is_generic))
    }

    fn number(&self, path: &[u16]) -> Option<u64> {
        self.get(path).map(number)
    }

    fn get(&self, path: &[u16]) -> Option<&[u8]> {
        path.iter().try_fold(&self.0[..], |attributes, &kind| find(attributes, kind))
    }
}

fn find(mut attributes: &[u8], wanted: u16) -> Option<&[u8]> {
    loop {
        let (len, kind) =
            (number(attributes.get(..2)?) as usize, number(attributes.get(2..4)?) as u16);
        let value = attributes.get(4..len)?;
        if kind & libc::NLA_TYPE_MASK.cast_unsigned() as u16 == wanted {
            return Some(value);
        }
        attributes = attributes.get(len.next_multiple_of(4)..)?;
    }
}

fn number(bytes: &[u8]) -> u64 {
    match *bytes {
        [byte] => byte.into(),
        [a, b] => u16::from_ne_bytes([a, b]).into(),
        [a, b, c, d] => u32::from_ne_bytes([a, b, c, d]).into(),
        _ => 0,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The first members of `struct rtnl_link_stats64`, from `linux/if_link.h`.
    const MEMBERS: &str = "rx_packets tx_packets rx_bytes tx_bytes rx_errors tx_errors rx_dropped tx_dropped multicast \
        collisions rx_length_errors rx_over_errors rx_crc_errors rx_frame_errors rx_fifo_errors rx_missed_errors";

    /// An interface whose driver has counted 7 in each of these members.
    fn with_counts(members: &[&str]) -> LinkInfo {
        let counts = MEMBERS.split(' ').map(|name| if members.contains(&name) { 7_u64 } else { 0 });
        let value: Vec<_> = counts.flat_map(u64::to_ne_bytes).collect();
        let header = [4 + value.len() as u16, libc::IFLA_STATS64].map(u16::to_ne_bytes);
        LinkInfo([header.as_flattened(), &value].concat())
    }

    #[test]
    fn a_frame_without_room_is_missed_once_whichever_counters_have_it() {
        let overruns = ["rx_over_errors", "rx_fifo_errors", "rx_missed_errors"];
        for member in MEMBERS.split(' ') {
            let expected = if overruns.contains(&member) { 7 } else { 0 };
            assert_eq!(with_counts(&[member]).rx_missed(), Some(expected), "{member}");
        }
        assert_eq!(with_counts(&overruns).rx_missed(), Some(7));
    }
}
