//! `5tswap`: swapping addresses and ports. No checksum changes, because sums ignore order.

use pollmode::header::{Ethernet, Header, IpVersion, Ipv4, Ipv6, Layout};

#[inline(always)]
pub fn five_tuple(frame: &mut [u8]) {
    if Layout::plain_ipv4(frame).is_some() {
        // Constant offsets, so the loads do not depend on parsing the packet.
        Ethernet::swap_addresses(frame);
        swap_halves::<4>(frame, Ethernet::LEN + 12);
        swap_halves::<2>(frame, Ethernet::LEN + Ipv4::LEN);
    } else {
        any_five_tuple(frame);
    }
}

#[inline(never)]
fn any_five_tuple(frame: &mut [u8]) {
    let network = Layout::parse(frame).and_then(|layout| layout.network);
    Ethernet::swap_addresses(frame);
    let Some(network) = network else { return };
    let addresses = network.addresses().start;
    match network.version {
        IpVersion::V4 => swap_halves::<4>(frame, addresses),
        IpVersion::V6 => swap_halves::<16>(frame, addresses),
    }
    // As in DPDK, ports behind IPv6 extension headers stay as they are.
    let follows_directly = |ports: &std::ops::Range<usize>| {
        network.version == IpVersion::V4 || ports.start == network.offset + Ipv6::LEN
    };
    if let Some(ports) = network.ports().filter(follows_directly) {
        swap_halves::<2>(frame, ports.start);
    }
}

/// Swaps the `N` bytes at `offset` with the next `N`, if the frame has them.
#[inline]
fn swap_halves<const N: usize>(frame: &mut [u8], offset: usize) {
    if let Some(([first, second], _)) =
        frame.get_mut(offset..offset + 2 * N).map(<[u8]>::as_chunks_mut::<N>)
    {
        std::mem::swap(first, second);
    }
}
