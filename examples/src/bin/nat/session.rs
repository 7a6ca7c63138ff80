//! A session, and how long it may be idle.

use std::net::SocketAddrV4;
use std::time::Duration;

use pollmode::header::Tcp;

/// For UDP, for ICMP, and for TCP while it opens or closes.
pub const TIMEOUT: Duration = Duration::from_mins(5);
pub const ESTABLISHED: Duration = Duration::from_mins(124);

#[derive(Clone, Copy, Debug)]
pub struct Session {
    pub public: SocketAddrV4,
    /// The far end of its first connection.
    pub peer: SocketAddrV4,
    /// TCP's flags so far, inbound and then outbound.
    seen: [u8; 2],
    /// Whether it has had two connections at once, so that the end of one says nothing.
    is_shared: bool,
}

impl Session {
    pub fn new(public: SocketAddrV4, peer: SocketAddrV4) -> Self {
        Self { public, peer, seen: [0; 2], is_shared: false }
    }

    /// Follows a TCP segment to or from `peer`, and returns how long the session may now be idle.
    pub fn track(&mut self, peer: SocketAddrV4, is_outbound: bool, flags: u8) -> Duration {
        if self.is_closed() && flags & Tcp::SYN != 0 {
            (self.peer, self.seen) = (peer, [0; 2]);
        }
        self.is_shared |= peer != self.peer;
        // A reset may be forged, so it counts only until its sender is heard again (RFC 7857).
        let seen = &mut self.seen[usize::from(is_outbound)];
        *seen = *seen & !Tcp::RST | flags;
        let is_open = self.seen.iter().all(|flags| flags & Tcp::ACK != 0) && !self.is_closed();
        if is_open || self.is_shared { ESTABLISHED } else { TIMEOUT }
    }

    fn is_closed(&self) -> bool {
        let [inbound, outbound] = self.seen;
        inbound & outbound & Tcp::FIN != 0 || (inbound | outbound) & Tcp::RST != 0
    }
}
