//! The checksum fields of IPv4, TCP, UDP, SCTP and GRE.

use std::mem::offset_of;

use super::Sum;
use crate::header::{
    Header, IpVersion, Ipv4, Layout, Network, Sctp, Tcp, Transport, Udp, gre, protocol,
};
use crate::{Flags, Mbuf};

const SCTP_CHECKSUM: usize = 8;

/// Recomputes the header checksum of an IPv4 packet. IPv6 has none.
#[inline]
pub fn fill_ip(frame: &mut [u8], network: &Network) {
    if let Some(header) = ipv4_header(frame, network) {
        let field = offset_of!(Ipv4, checksum);
        let checksum = Sum::of(&header[..field]).and(&header[field + 2..]).checksum();
        frame[network.offset + field..][..2].copy_from_slice(&checksum.to_be_bytes());
    }
}

/// Recomputes the TCP or UDP checksum, over all segments.
///
/// Returns `false`, changing nothing, where it cannot be known: for other protocols, fragments,
/// cut-off packets and those that are still being source routed.
#[inline]
pub fn fill_transport(packet: &mut Mbuf, network: &Network) -> bool {
    let Some((transport, field)) = transport_field(packet, network) else { return false };
    let write = |packet: &mut Mbuf, checksum: u16| {
        let others = Flags::HASH | Flags::IP_CHECKSUM_GOOD | Flags::IP_CHECKSUM_BAD;
        packet.keeping(others, |packet| packet.write_at(field, &checksum.to_be_bytes()))
    };
    let zeroed = write(packet, 0);
    let checksum = match transport_sum(packet, network, transport).checksum() {
        // To UDP, zero means that there is no checksum.
        0 if transport.protocol == protocol::UDP => 0xffff,
        checksum => checksum,
    };
    zeroed.and(write(packet, checksum)).is_ok()
}

/// Recomputes the CRC of SCTP. Returns `false`, changing nothing, unless the packet is a whole one of that.
pub fn fill_sctp(packet: &mut Mbuf, network: &Network) -> bool {
    sctp_checksum(packet, network).is_some_and(|(field, crc)| packet.write_at(field, &crc).is_ok())
}

/// Recomputes the checksum of GRE. Returns `false`, changing nothing, unless the packet is a whole one that has it.
#[doc(hidden)]
pub fn fill_gre(packet: &mut Mbuf, network: &Network) -> bool {
    let Some(Transport { protocol: protocol::GRE, offset }) = network.whole_transport() else {
        return false;
    };
    let (field, rest) = (offset + 4, offset + 6);
    if !(rest..=packet.len()).contains(&network.end)
        || packet.data().get(offset).is_none_or(|flags| flags & gre::HAS_CHECKSUM == 0)
    {
        return false;
    }
    let sum = packet
        .range(offset, 4)
        .chain(packet.range(rest, network.end - rest))
        .fold(Sum::default(), Sum::and);
    packet.write_at(field, &sum.checksum().to_be_bytes()).is_ok()
}

/// Where the CRC of SCTP is, and what it should be.
fn sctp_checksum(packet: &Mbuf, network: &Network) -> Option<(usize, [u8; 4])> {
    let start = network.whole_transport().filter(|it| it.protocol == protocol::SCTP)?.offset;
    let (field, chunks) = (start + SCTP_CHECKSUM, start + Sctp::LEN);
    let chunks_len = network.end.checked_sub(chunks).filter(|_| network.end <= packet.len())?;
    let bytes = packet
        .range(start, SCTP_CHECKSUM)
        .chain([&[0; 4][..]])
        .chain(packet.range(chunks, chunks_len));
    Some((field, bytes.fold(0, crc32c::crc32c_append).to_le_bytes()))
}

/// Whether [`fill_transport`] would succeed.
#[inline]
pub fn can_fill_transport(packet: &Mbuf, network: &Network) -> bool {
    transport_field(packet, network).is_some()
}

/// Finishes a checksum that the sender left for a device to do, as Linux and virtio describe one:
/// it covers all from `start` on, and its field, `field` bytes in, holds the pseudo-header's sum.
///
/// Returns `false` if the field is outside the packet.
#[doc(hidden)]
pub fn fill_partial(packet: &mut Mbuf, start: usize, field: usize) -> bool {
    let sctp = Some(Transport { protocol: protocol::SCTP, offset: start });
    if field == SCTP_CHECKSUM
        && Layout::parse(packet.data()).and_then(|layout| layout.network?.transport) == sctp
    {
        let crc = packet.range(start, usize::MAX).fold(0, crc32c::crc32c_append);
        return packet.write_at(start + field, &crc.to_le_bytes()).is_ok();
    }
    let checksum = match packet.range(start, usize::MAX).fold(Sum::default(), Sum::and).checksum() {
        0 if field == offset_of!(Udp, checksum) => 0xffff,
        checksum => checksum,
    };
    packet.write_at(start + field, &checksum.to_be_bytes()).is_ok()
}

/// Checks the checksums that can be checked, and returns the verdicts.
pub fn verify(packet: &Mbuf, network: &Network) -> Flags {
    let verdict = |sum: Sum, good, bad| if sum.checksum() == 0 { good } else { bad };
    let mut flags = Flags::empty();
    if let Some(header) = ipv4_header(packet.data(), network) {
        flags |= verdict(Sum::of(header), Flags::IP_CHECKSUM_GOOD, Flags::IP_CHECKSUM_BAD);
    }
    if let Some((transport, field)) = transport_field(packet, network) {
        let absent = transport.protocol == protocol::UDP
            && packet.range(field, 2).flatten().all(|&byte| byte == 0);
        if !absent {
            let sum = transport_sum(packet, network, transport);
            flags |= verdict(sum, Flags::L4_CHECKSUM_GOOD, Flags::L4_CHECKSUM_BAD);
        }
    } else if let Some((field, crc)) = sctp_checksum(packet, network) {
        let is_right = packet.range(field, crc.len()).flatten().eq(&crc);
        flags |= if is_right { Flags::L4_CHECKSUM_GOOD } else { Flags::L4_CHECKSUM_BAD };
    }
    flags
}

#[inline]
fn ipv4_header<'a>(frame: &'a [u8], network: &Network) -> Option<&'a [u8]> {
    let len =
        Ipv4::at(frame, network.offset).filter(|_| network.version == IpVersion::V4)?.header_len();
    frame.get(network.offset..network.offset + len.max(Ipv4::LEN))
}

/// The transport header and its checksum's offset, if all that the checksum covers is at hand.
#[inline]
fn transport_field(packet: &Mbuf, network: &Network) -> Option<(Transport, usize)> {
    let transport = network.whole_transport().filter(|_| !network.source_routed)?;
    let (header_len, field) = match transport.protocol {
        protocol::TCP => (Tcp::LEN, offset_of!(Tcp, checksum)),
        protocol::UDP => (Udp::LEN, offset_of!(Udp, checksum)),
        _ => return None,
    };
    let complete = (transport.offset + header_len..=packet.len()).contains(&network.end);
    complete.then_some((transport, transport.offset + field))
}

#[inline]
fn transport_sum(packet: &Mbuf, network: &Network, transport: Transport) -> Sum {
    let len = network.end - transport.offset;
    let [high, low] = (len as u16).to_be_bytes();
    let addresses = packet.data().get(network.addresses()).unwrap_or_default();
    let pseudo_header = Sum::of(addresses).and(&[0, transport.protocol, high, low]);
    packet.range(transport.offset, len).fold(pseudo_header, Sum::and)
}
