//! Changes that keep the checksums right, by adjusting them for the difference (RFC 1624).

use std::mem::{offset_of, swap};
use std::net::{IpAddr, SocketAddr};

use super::{
    Ethernet, Header, Headers, Icmp, IpVersion, Ipv4, Ipv6, Network, StorageMut, Tcp, Udp, protocol,
};
use crate::Flags;
use crate::checksum::{Change, adjust, update};

#[derive(Clone, Copy, PartialEq, Eq)]
enum End {
    Source,
    Destination,
}

impl<B: StorageMut> Headers<B> {
    /// Changes the source address. Returns `false`, changing nothing, unless the packet is of that IP version.
    ///
    /// Addresses in the payload stay as they are, as do those that an ICMP error quotes.
    #[inline]
    #[must_use]
    pub fn set_source_ip(&mut self, address: IpAddr) -> bool {
        self.set(End::Source, Some(address), None)
    }

    /// Likewise the destination address.
    #[inline]
    #[must_use]
    pub fn set_destination_ip(&mut self, address: IpAddr) -> bool {
        self.set(End::Destination, Some(address), None)
    }

    /// Changes the source port. Returns `false` if there is no TCP or UDP header.
    #[inline]
    #[must_use]
    pub fn set_source_port(&mut self, port: u16) -> bool {
        self.set(End::Source, None, Some(port))
    }

    /// Likewise the destination port.
    #[inline]
    #[must_use]
    pub fn set_destination_port(&mut self, port: u16) -> bool {
        self.set(End::Destination, None, Some(port))
    }

    /// Changes the source address and port, both or neither. Returns whether they changed.
    #[inline(always)]
    #[must_use]
    pub fn set_source(&mut self, source: SocketAddr) -> bool {
        self.set(End::Source, Some(source.ip()), Some(source.port()))
    }

    /// Likewise the destination.
    #[inline(always)]
    #[must_use]
    pub fn set_destination(&mut self, destination: SocketAddr) -> bool {
        self.set(End::Destination, Some(destination.ip()), Some(destination.port()))
    }

    /// Counts one hop off the TTL or the hop limit. Returns `false`, changing nothing, if the packet may
    /// go no further or is not IP.
    #[inline]
    #[must_use]
    pub fn take_hop(&mut self) -> bool {
        if let Some(ip) = self.ip_to_adjust::<Ipv4>(IpVersion::V4).filter(|ip| ip.ttl > 1) {
            ip.ttl -= 1;
            ip.checksum.set(update(ip.checksum.get(), 0x0100, 0));
            return true;
        }
        self.ip_to_adjust::<Ipv6>(IpVersion::V6)
            .filter(|ip| ip.hop_limit > 1)
            .map(|ip| ip.hop_limit -= 1)
            .is_some()
    }

    /// Changes the TTL or the hop limit. Returns `false` if the packet is not IP.
    #[must_use]
    pub fn set_ttl(&mut self, ttl: u8) -> bool {
        self.change_ip(|ip| ip.ttl = ttl, |ip| ip.hop_limit = ttl)
    }

    /// Changes the DSCP to the low six bits of `dscp`, and leaves ECN. Returns `false` if the packet is not IP.
    #[must_use]
    pub fn set_dscp(&mut self, dscp: u8) -> bool {
        self.change_ip(
            |ip| ip.tos = dscp << 2 | ip.tos & 3,
            |Ipv6 { version_class_label: word, .. }| {
                word.set(word.get() & !(0x3f << 22) | u32::from(dscp & 0x3f) << 22);
            },
        )
    }

    /// Sets ECN's mark of congestion, if the packet's sender understands that.
    #[doc(hidden)]
    pub fn mark_congestion(&mut self) {
        if self.ecn() != 0 {
            self.change_ip(
                |ip| ip.tos |= 3,
                |Ipv6 { version_class_label: word, .. }| word.set(word.get() | 3 << 20),
            );
        }
    }

    /// For fields that no pseudo-header has.
    fn change_ip(&mut self, old: impl FnOnce(&mut Ipv4), new: impl FnOnce(&mut Ipv6)) -> bool {
        let Some(ip) = self.ip_to_adjust::<Ipv4>(IpVersion::V4) else {
            return self.ip_to_adjust(IpVersion::V6).map(new).is_some();
        };
        let before = *ip;
        old(ip);
        ip.checksum.set(adjust(ip.checksum.get(), before.bytes(), ip.bytes()));
        true
    }

    /// Swaps source and destination in the Ethernet, IP, and TCP or UDP headers, as an answer needs.
    #[inline]
    pub fn turn_around(&mut self) {
        let frame = self.bytes.head_mut(Flags::HASH);
        Ethernet::swap_addresses(frame);
        let Some(network) = self.layout.network else { return };
        for pair in std::iter::once(network.addresses()).chain(network.ports()) {
            let (source, destination) = frame[pair.clone()].split_at_mut(pair.len() / 2);
            source.iter_mut().zip(destination).for_each(|(one, other)| swap(one, other));
        }
    }

    /// The IP header, for a change that leaves the checksum verdicts true.
    #[inline]
    fn ip_to_adjust<H: Header>(&mut self, version: IpVersion) -> Option<&mut H> {
        let network = self.layout.network.filter(|network| network.version == version)?;
        H::at_mut(self.bytes.head_mut(Flags::empty()), network.offset)
    }

    /// Changes what is given of one end, all or nothing, and adjusts each checksum once.
    #[inline(always)]
    fn set(&mut self, end: End, address: Option<IpAddr>, port: Option<u16>) -> bool {
        let Some(network) = self.layout.network else { return false };
        let (ports, is_old) = (network.ports(), network.version == IpVersion::V4);
        if address.is_some_and(|address| address.is_ipv4() != is_old)
            || (port.is_some() && ports.is_none())
        {
            return false;
        }
        let (frame, start, end) =
            (self.bytes.head_mut(Flags::HASH), network.addresses().start, end as usize);
        let mut change = match address {
            Some(IpAddr::V4(address)) => {
                let change = replace(frame, start + end * 4, address.octets());
                if let Some(Ipv4 { checksum, .. }) = Ipv4::at_mut(frame, network.offset) {
                    checksum.set(change.apply(checksum.get()));
                }
                change
            }
            Some(IpAddr::V6(address)) => replace(frame, start + end * 16, address.octets()),
            None => Change::NONE,
        };
        // The pseudo-header has the final destination, which is then in the routing header.
        if network.source_routed && end == End::Destination as usize {
            change = Change::NONE;
        }
        if let Some((port, ports)) = port.zip(ports) {
            change = change.and(replace(frame, ports.start + end * 2, port.to_be_bytes()));
        }
        adjust_transport(frame, &network, change);
        true
    }
}

#[inline(always)]
fn replace<const N: usize>(frame: &mut [u8], offset: usize, new: [u8; N]) -> Change {
    let field = frame[offset..].first_chunk_mut().expect("it was parsed");
    Change::of(std::mem::replace(field, new), new)
}

/// Adjusts a checksum that covers the pseudo-header. What an ICMP error quotes may end before it.
#[inline(always)]
fn adjust_transport(frame: &mut [u8], network: &Network, change: Change) -> Option<()> {
    let transport = network.transport?;
    let offset = match (transport.protocol, network.version) {
        (protocol::TCP, _) => offset_of!(Tcp, checksum),
        (protocol::UDP, _) => offset_of!(Udp, checksum),
        (protocol::ICMPV6, IpVersion::V6) => offset_of!(Icmp, checksum),
        _ => return None,
    };
    let field = frame.get_mut(transport.offset + offset..)?.first_chunk_mut()?;
    let (checksum, is_udp) = (u16::from_be_bytes(*field), transport.protocol == protocol::UDP);
    // To UDP, zero means that there is no checksum.
    let adjusted = match change.apply(checksum) {
        _ if is_udp && checksum == 0 => 0,
        0 if is_udp => 0xffff,
        adjusted => adjusted,
    };
    *field = adjusted.to_be_bytes();
    Some(())
}
