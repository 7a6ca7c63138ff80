//! Preparing a packet's headers for a card that fills in checksums, or segments it.

use std::mem::offset_of;

use pollmode_txq::tso::Tso;

use crate::checksum::{self, Sum};
use crate::header::{Header, IpVersion, Ipv4, Ipv6, Layout, Network, Tcp, Udp, Vlan, protocol};
use crate::{Flags, Mbuf};

/// What every card's descriptors have room for: the length of the link's header, and that of IP's.
const LONGEST_HEADERS: (usize, usize) = (0x7f, 0x1ff);

/// What the card is to do to one packet.
#[derive(Clone, Copy, Default)]
pub(crate) struct Offload {
    pub(crate) tag: Option<u16>,
    pub(crate) checksums: Option<Checksums>,
}

/// The checksums to fill in. IP's is zero, and the transport's has the sum of the pseudo-header.
#[derive(Clone, Copy)]
#[expect(clippy::struct_excessive_bools, reason = "each is a bit of a descriptor")]
pub(crate) struct Checksums {
    pub(crate) ip_start: usize,
    pub(crate) transport_start: usize,
    pub(crate) is_ipv4: bool,
    pub(crate) is_tcp: bool,
    pub(crate) fills_ip: bool,
    pub(crate) fills_transport: bool,
    /// With this, the pseudo-header's sum leaves the length out.
    pub(crate) tso: Option<Tso>,
}

impl Offload {
    /// Gives `None` if the headers of `packet`, which are in its first buffer, do not allow what it asks for.
    #[inline(never)]
    pub(super) fn prepare(packet: &mut Mbuf) -> Option<Self> {
        let mut offload = Self { tag: packet.vlan_to_insert(), checksums: None };
        if !packet.flags().intersects(Flags::FILL_CHECKSUMS | Flags::SEGMENT) {
            return Some(offload);
        }
        let network = Layout::parse(packet.data())?.network?;
        let tso =
            if packet.flags().contains(Flags::SEGMENT) { Some(Tso::of(packet)?) } else { None };
        let [wants_ip, fills_transport] = [Flags::FILL_IP_CHECKSUM, Flags::FILL_L4_CHECKSUM]
            .map(|it| tso.is_some() || packet.flags().contains(it));
        if fills_transport && !checksum::can_fill_transport(packet, &network) {
            return None;
        }
        let Some(transport_start) = plain_transport(packet, &network) else {
            if fills_transport {
                checksum::fill_transport(packet, &network);
            }
            if wants_ip {
                checksum::fill_ip(packet.data_mut(), &network);
            }
            return Some(offload);
        };
        let (is_ipv4, is_tcp) =
            (network.version == IpVersion::V4, network.protocol == protocol::TCP);
        let fills_ip = wants_ip && is_ipv4;
        let checksums = Checksums {
            ip_start: network.offset,
            transport_start,
            is_ipv4,
            is_tcp,
            fills_ip,
            fills_transport,
            tso,
        };
        if fills_transport {
            let len = if tso.is_some() { 0 } else { network.end - transport_start };
            let [high, low] = (len as u16).to_be_bytes();
            let sum = Sum::of(packet.data().get(network.addresses())?).and(&[
                0,
                network.protocol,
                high,
                low,
            ]);
            packet.write_at(checksums.transport_field(), &(!sum.checksum()).to_be_bytes()).ok()?;
        }
        if fills_ip {
            packet.write_at(network.offset + offset_of!(Ipv4, checksum), &[0; 2]).ok()?;
        }
        offload.checksums = Some(checksums);
        Some(offload)
    }

    /// The frames and the bytes that the card adds.
    #[inline(always)]
    pub(super) fn added(&self) -> (usize, usize) {
        let tso = self.checksums.and_then(|checksums| checksums.tso);
        let (frames, header_len) = tso.map_or((1, 0), |tso| (tso.frames, tso.header_len));
        (frames - 1, (frames - 1) * header_len + self.tag.map_or(0, |_| frames * Vlan::LEN))
    }
}

impl Checksums {
    /// Zeroes the length in the IP header of `packet`, for a card that adds each frame's length to that.
    pub(crate) fn clear_ip_length(&self, packet: &mut Mbuf) {
        let field =
            if self.is_ipv4 { offset_of!(Ipv4, total_len) } else { offset_of!(Ipv6, payload_len) };
        packet.data_mut()[self.ip_start + field..][..2].fill(0);
    }

    /// Where in the packet the transport's checksum is.
    pub(crate) fn transport_field(&self) -> usize {
        self.transport_start
            + if self.is_tcp { offset_of!(Tcp, checksum) } else { offset_of!(Udp, checksum) }
    }
}

/// Where the transport's header begins, if a card can be told that. It would sum any padding too.
fn plain_transport(packet: &Mbuf, network: &Network) -> Option<usize> {
    let start = network.whole_transport()?.offset;
    let fits = network.offset <= LONGEST_HEADERS.0 && start - network.offset <= LONGEST_HEADERS.1;
    (fits && network.end == packet.len()).then_some(start)
}
