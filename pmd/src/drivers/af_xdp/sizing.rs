//! How large and how many the buffers must be for a card's driver.

use crate::PortConfig;
use crate::drivers::common::ifreq::Netdevice;
use crate::drivers::common::interface::{Interface, Snapshot};
use crate::header::{Ethernet, Header, Vlan};

/// What the kernel leaves free at the start of each chunk.
pub(super) const HEADROOM: u16 = 256;
const SMALL: u32 = 2048;
const LARGE: u32 = 4096;
/// These drivers give the card a buffer's size in whole KiB, and deliver the rest of a longer frame as another frame.
const ROUNDING_DRIVERS: [&str; 3] = ["igb", "igc", "ixgbe"];

/// The longest frame that an interface lets in.
pub(super) fn longest_frame(seen: &Snapshot) -> usize {
    seen.mtu as usize + Ethernet::LEN + 2 * Vlan::LEN
}

/// How much of a chunk of `size` bytes the interface's card can fill.
pub(super) fn room_for_card(interface: &Interface, size: usize) -> usize {
    let room = size - usize::from(HEADROOM);
    let rounds =
        interface.ethtool().driver().is_some_and(|name| ROUNDING_DRIVERS.contains(&&*name));
    if rounds { room / 1024 * 1024 } else { room }
}

/// The smaller size if that holds any frame. A card's own MTU counts, since few cards chain buffers with zero-copy.
pub(super) fn chunk_size(port: &PortConfig, found: Option<&(Interface, Snapshot)>) -> u32 {
    let card = found.filter(|(interface, _)| interface.card().is_some());
    let longest = card.map_or(0, |(_, seen)| longest_frame(seen)).max(port.longest_frame());
    let room = card.map_or((SMALL - u32::from(HEADROOM)) as usize, |(interface, _)| {
        room_for_card(interface, SMALL as usize)
    });
    if longest <= room { SMALL } else { LARGE }
}

/// The buffers to keep posted for a receive ring of `rx_depth`. igb's driver delivers stale descriptors again if it
/// runs out of them, so it gets enough for the card's ring too.
pub(super) fn fill_depth(interface: Option<&Interface>, rx_depth: u32) -> u32 {
    let igb =
        interface.map(Interface::ethtool).filter(|card| card.driver().as_deref() == Some("igb"));
    (rx_depth + igb.and_then(Netdevice::rx_ring_size).unwrap_or(0)).next_power_of_two()
}
