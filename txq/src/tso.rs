//! Which packets a card can segment, and what it makes of them.

use pollmode_mbuf::Mbuf;
use pollmode_mbuf::header::{Ethernet, Header, IpVersion, Ipv6, Layout, Tcp, Vlan, protocol};

/// Cards have 14 bits or more for the segment size.
const LARGEST_SEGMENT: u16 = 0x3fff;

/// How a packet is cut.
#[derive(Clone, Copy)]
pub struct Tso {
    /// The packet's headers, which are repeated in each frame.
    pub header_len: usize,
    /// The most payload in a frame.
    pub segment_size: u16,
    /// How many frames it gives.
    pub frames: usize,
}

impl Tso {
    /// Gives `None` unless `packet` asks to be cut, and is plain TCP with payload and a true IP length.
    pub fn of(packet: &Mbuf) -> Option<Self> {
        let segment_size =
            packet.segment_size().filter(|size| (1..=LARGEST_SEGMENT).contains(size))?;
        let network = Layout::parse(packet.data())?.network?;
        let transport = network.whole_transport().filter(|it| it.protocol == protocol::TCP)?;
        let tcp_len = Tcp::at(packet.data(), transport.offset)?.header_len();
        let header_len = transport.offset + tcp_len;
        let is_plain = network.offset + tag_len(packet) <= Ethernet::LEN + 2 * Vlan::LEN
            && (network.version == IpVersion::V4 || transport.offset == network.offset + Ipv6::LEN)
            && !network.source_routed
            && network.end == packet.len()
            && tcp_len >= Tcp::LEN
            && header_len <= packet.data().len()
            && header_len < packet.len();
        is_plain.then(|| Self {
            header_len,
            segment_size,
            frames: (packet.len() - header_len).div_ceil(segment_size.into()),
        })
    }

    /// The longest frame that the `packet` gives, without a tag that is inserted.
    pub fn longest_frame(self, packet: &Mbuf) -> usize {
        packet.len().min(self.header_len + usize::from(self.segment_size))
    }
}

/// The bytes that `packet` asks to have inserted.
pub fn tag_len(packet: &Mbuf) -> usize {
    packet.vlan_to_insert().map_or(0, |_| Vlan::LEN)
}
