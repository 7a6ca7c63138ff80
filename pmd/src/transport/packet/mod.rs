//! Packet sockets with mapped rings in both directions, for `net_af_packet` and for `net_pcap`.

mod arrival;
mod geometry;
mod link;
mod rx;
mod slots;
mod socket;
mod tx;

pub(crate) use geometry::RingSize;
pub(crate) use link::{Link, Options};
pub(crate) use socket::Fanout;

use crate::header::{Ethernet, Header, Layout};

/// The longest frame that is received: the loopback's MTU, or a whole offloaded packet, with headers.
pub(crate) const LONGEST_FRAME: usize = (1 << 16) + 128;

/// Whether a frame of `len` bytes that begins with `start` has more than `mtu` after its tags.
#[inline]
fn exceeds_mtu(start: &[u8], len: usize, mtu: usize) -> bool {
    len > Ethernet::LEN + mtu
        && Layout::parse(start).is_none_or(|layout| len > layout.link_len + mtu)
}
