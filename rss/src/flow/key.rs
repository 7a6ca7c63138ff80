//! A frame's fields, gathered at fixed places, so that any pattern is a mask over them.

use pollmode_mbuf::Mbuf;
use pollmode_mbuf::header::{
    Fragment, IpVersion, Layout, Network, PackedLayout, ether_type, protocol,
};
use zerocopy::IntoBytes;

use super::Masked;

/// The length of a key.
pub const LEN: usize = 8 * WORDS;
pub(super) const WORDS: usize = 8;
/// How many 32-bit words the engine takes a key for, and its [narrow](Key::narrow) part.
pub(super) const WIDE: usize = LEN / 4;
pub(super) const NARROW: usize = 4;
const NARROW_START: usize = at::PORTS / 4;
const PLAIN_IPV4: u8 = has::IPV4 | has::PORTS | has::ANY_PORTS;
/// IPv6's extension headers can fill a payload of 64 KiB. The rest is for its header and the link's.
const LONGEST_HEADERS: usize = (1 << 16) + 256;
const LONGEST_IPV4_HEADER: usize = 60;

/// The key that a frame must have to match `pattern`, and the mask of the bits that count.
pub fn value_and_mask(pattern: &Masked) -> [[u8; LEN]; 2] {
    [pattern.value, pattern.mask].map(Key::to_bytes)
}

/// Where each field starts, in network order. An IPv4 five-tuple takes just two words.
#[expect(missing_docs, reason = "the fields' names say it")]
pub mod at {
    pub const ETH_DST: usize = 0;
    pub const ETH_SRC: usize = 6;
    pub const ETH_TYPE: usize = 12;
    pub const TAG: usize = 14;
    pub const TAG_TYPE: usize = 16;
    pub const INNER_TAG: usize = 18;
    pub const INNER_TAG_TYPE: usize = 20;
    pub const PORTS: usize = 24;
    pub const DST_PORT: usize = 26;
    pub const PROTOCOL: usize = 28;
    pub const TOS: usize = 29;
    pub const TTL: usize = 30;
    /// The bits of [`has`](super::has).
    pub const HAS: usize = 31;
    pub const ADDRESSES: usize = 32;
    pub const IPV4_DST: usize = 36;
    pub const IPV6_DST: usize = 48;
}

/// Which parts a frame has. The fields of the others are zero.
#[expect(missing_docs, reason = "likewise")]
pub mod has {
    pub const TAG: u8 = 1 << 0;
    pub const INNER_TAG: u8 = 1 << 1;
    pub const IPV4: u8 = 1 << 2;
    pub const IPV6: u8 = 1 << 3;
    /// Ports, in a whole datagram.
    pub const PORTS: u8 = 1 << 4;
    /// Ports, in a whole datagram or in a first fragment.
    pub const ANY_PORTS: u8 = 1 << 5;
    /// It is a first fragment of TCP or UDP, or one that ends too soon to tell.
    pub const FIRST_FRAGMENT: u8 = 1 << 6;
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Key(pub(super) [u64; WORDS]);

impl Key {
    pub(super) fn from_bytes(bytes: &[u8; 8 * WORDS]) -> Self {
        Self(std::array::from_fn(|index| u64::from_le_bytes(bytes.as_chunks().0[index])))
    }

    pub(super) fn to_bytes(self) -> [u8; 8 * WORDS] {
        std::array::from_fn(|index| self.0[index / 8].to_le_bytes()[index % 8])
    }

    #[inline(always)]
    pub(super) fn wide(&self) -> [u32; WIDE] {
        std::array::from_fn(|half| (self.0[half / 2] >> (32 * (half % 2))) as u32)
    }

    /// The part from the ports to IPv4's addresses.
    #[inline(always)]
    pub(super) fn narrow(&self) -> [u32; NARROW] {
        std::array::from_fn(|nth| self.wide()[NARROW_START + nth])
    }

    /// Whether it has only bits that [`fill_plain_narrow`](Self::fill_plain_narrow) gives.
    pub(super) fn is_narrow(&self) -> bool {
        let narrow = NARROW_START..NARROW_START + NARROW;
        (0..WIDE).all(|word| self.wide()[word] == 0 || narrow.contains(&word))
            && self.to_bytes()[at::TOS..=at::TTL] == [0; 2]
    }

    /// Writes the [narrow](Self::narrow) key of a plain IPv4 frame, but for its type of service and time to live. Small
    /// stores are cheaper than shifts here, since the key is read only after the rest of its batch.
    #[inline(always)]
    pub(super) fn fill_plain_narrow(narrow: &mut [u32; NARROW], headers: &[u8; 38]) {
        let mut copy = |place: usize, field: &[u8]| {
            narrow.as_mut_bytes()[place - at::PORTS..][..field.len()].copy_from_slice(field);
        };
        copy(at::PORTS, &headers[34..]);
        copy(at::PROTOCOL, &headers[23..24]);
        copy(at::HAS, &[PLAIN_IPV4]);
        copy(at::ADDRESSES, &headers[26..34]);
    }

    /// The bits of [`has`].
    #[inline(always)]
    pub(super) fn parts(&self) -> u8 {
        self.0[at::HAS / 8].to_le_bytes()[at::HAS % 8]
    }

    /// Whether the frame is a first fragment that has ports, or is cut off before them.
    #[inline(always)]
    pub(super) fn is_first_fragment(&self) -> bool {
        self.parts() & has::FIRST_FRAGMENT != 0
    }

    /// The key of a first fragment's whole datagram, unless the fragment ends before its ports.
    pub(super) fn reassembled(mut self) -> Option<Self> {
        self.0[at::HAS / 8] |= u64::from(has::PORTS) << (8 * (at::HAS % 8));
        (self.parts() & has::ANY_PORTS != 0).then_some(self)
    }

    /// Sets this to the key of `frame` as it was on the wire, with the `stripped` VLAN tag put back. A frame
    /// that is shorter than an Ethernet header has none. This works in place, since copying a key that
    /// has just been written would stall.
    #[inline(always)]
    pub(crate) fn read(&mut self, frame: &[u8], stripped: Option<u16>) -> bool {
        match Layout::plain_ipv4(frame) {
            Some(headers) if stripped.is_none() => {
                *self = Self::of_plain_ipv4(headers);
                true
            }
            _ => self.set(
                Layout::parse(frame).and_then(|layout| Self::of_any(frame, &layout, stripped)),
            ),
        }
    }

    /// Like [`read`](Self::read), for a packet whose burst has been parsed. That gives up on a malformed one, of
    /// which rules still match what is there.
    #[inline(always)]
    pub(super) fn read_parsed(
        &mut self,
        packet: &Mbuf,
        layout: PackedLayout,
        stripped: Option<u16>,
    ) -> bool {
        match packet.data().first_chunk() {
            Some(headers) if stripped.is_none() && layout.is_plain_ipv4() => {
                *self = Self::of_plain_ipv4(headers);
                true
            }
            _ => self.read_unusual(packet, layout, stripped),
        }
    }

    #[inline(never)]
    fn read_unusual(&mut self, packet: &Mbuf, layout: PackedLayout, stripped: Option<u16>) -> bool {
        match layout.unpack() {
            Ok(layout) => self.set(Self::of_any(packet.data(), &layout, stripped)),
            Err(_) if packet.is_chained() => self.read_chain(packet, stripped),
            Err(_) => self.read(packet.data(), stripped),
        }
    }

    #[inline(always)]
    fn set(&mut self, key: Option<Self>) -> bool {
        *self = key.unwrap_or_default();
        key.is_some()
    }

    /// Like [`read`](Self::read), for a chain, whose headers may go on past its first segment.
    #[inline(never)]
    fn read_chain(&mut self, packet: &Mbuf, stripped: Option<u16>) -> bool {
        let has_key = self.read(packet.data(), stripped);
        if self.parts() & has::ANY_PORTS == 0 && may_end_before_ports(packet.data()) {
            return self.read_copy(packet, stripped);
        }
        has_key
    }

    #[cold]
    #[inline(never)]
    #[expect(clippy::large_stack_arrays, reason = "the poll loop may not allocate")]
    fn read_copy(&mut self, packet: &Mbuf, stripped: Option<u16>) -> bool {
        let mut copy = [0; LONGEST_HEADERS];
        let copy = &mut copy[..packet.len().min(LONGEST_HEADERS)];
        packet.read_at(0, copy).is_ok() && self.read(copy, stripped)
    }

    /// Built in registers: a word that is loaded after narrower stores would have to wait for them.
    #[inline(always)]
    fn of_plain_ipv4(headers: &[u8; 38]) -> Self {
        let word = |offset: usize| u64::from_le_bytes(std::array::from_fn(|n| headers[offset + n]));
        let transport = word(30) >> 32
            | byte(headers[23], at::PROTOCOL)
            | byte(headers[15], at::TOS)
            | byte(headers[22], at::TTL)
            | byte(PLAIN_IPV4, at::HAS);
        Self([word(0), word(8) & (u64::MAX >> 16), 0, transport, word(26), 0, 0, 0])
    }

    #[inline(never)]
    fn of_any(frame: &[u8], layout: &Layout, stripped: Option<u16>) -> Option<Self> {
        let mut key = [0; 8 * WORDS];
        let mut put = |offset: usize, bytes: &[u8]| {
            key[offset..offset + bytes.len()].copy_from_slice(bytes);
        };
        // The key begins as the frame does, as far as its second tag.
        let mut types_start = at::ETH_TYPE;
        put(at::ETH_DST, &frame[..at::ETH_TYPE]);
        if let Some(tci) = stripped {
            put(at::ETH_TYPE, &(u32::from(ether_type::VLAN) << 16 | u32::from(tci)).to_be_bytes());
            types_start = at::TAG_TYPE;
        }
        let types = &frame[at::ETH_TYPE..layout.link_len];
        let end = (types_start + types.len()).min(at::INNER_TAG_TYPE + 2);
        put(types_start, &types[..end - types_start]);
        let mut parts = if end > at::TAG { has::TAG } else { 0 }
            | if end > at::INNER_TAG { has::INNER_TAG } else { 0 };

        if let Some(network) = layout.network {
            parts |= put_network(&mut key, frame, &network)?;
        }
        key[at::HAS] = parts;
        Some(Self::from_bytes(&key))
    }

    /// The key of a packet that has no Ethernet header.
    pub(super) fn of_network(frame: &[u8], network: &Network) -> Option<Self> {
        let mut key = [0; LEN];
        key[at::HAS] = put_network(&mut key, frame, network)?;
        Some(Self::from_bytes(&key))
    }
}

/// Writes the fields of IP and the ports, and returns their bits of [`has`].
#[inline(always)]
fn put_network(key: &mut [u8; LEN], frame: &[u8], network: &Network) -> Option<u8> {
    let mut put =
        |offset: usize, bytes: &[u8]| key[offset..offset + bytes.len()].copy_from_slice(bytes);
    put(at::ADDRESSES, frame.get(network.addresses())?);
    put(at::PROTOCOL, &[network.protocol]);
    let mut parts = has::IPV6;
    if network.version == IpVersion::V4 {
        put(at::TOS, &[frame[network.offset + 1], frame[network.offset + 8]]);
        parts = has::IPV4;
    }
    let is_whole = network.fragment == Fragment::Whole;
    if let Some(ports) = network.ports().and_then(|ports| frame.get(ports)) {
        put(at::PORTS, ports);
        parts |= has::ANY_PORTS | if is_whole { has::PORTS } else { 0 };
    }
    if network.fragment == Fragment::First && may_have_ports(network) {
        parts |= has::FIRST_FRAGMENT;
    }
    Some(parts)
}

/// `value` in its word of a key, where it is at `place`.
#[inline(always)]
fn byte(value: u8, place: usize) -> u64 {
    u64::from(value) << (8 * (place % 8))
}

/// Whether more bytes after `start` could show ports.
fn may_end_before_ports(start: &[u8]) -> bool {
    Layout::parse(start).is_none_or(|layout| match layout.network {
        None => layout.link_len + LONGEST_IPV4_HEADER > start.len(),
        Some(Network { fragment: Fragment::Later, .. }) => false,
        Some(network) => network.transport.is_none_or(|next| next.offset + 4 > start.len()),
    })
}

/// Whether the datagram is TCP or UDP, or the packet ends too soon to tell.
fn may_have_ports(network: &Network) -> bool {
    matches!(network.protocol, protocol::TCP | protocol::UDP)
        || network.transport.is_none_or(|transport| transport.offset > network.end)
}
