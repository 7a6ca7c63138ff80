//! The size of a UMEM's chunks.

use crate::PortConfig;
use crate::drivers::common::interface::{Interface, Snapshot};
use crate::header::{Ethernet, Header, Vlan};

/// What the kernel leaves free at the start of each.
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
pub(super) fn size(port: &PortConfig, found: Option<&(Interface, Snapshot)>) -> u32 {
    let card = found.filter(|(interface, _)| interface.card().is_some());
    let longest = card.map_or(0, |(_, seen)| longest_frame(seen)).max(port.longest_frame());
    let room = card.map_or((SMALL - u32::from(HEADROOM)) as usize, |(interface, _)| {
        room_for_card(interface, SMALL as usize)
    });
    if longest <= room { SMALL } else { LARGE }
}
