//! Changes that keep the checksums right, by adjusting them for the difference (RFC 1624).

use std::mem::{offset_of, swap};
use std::net::{IpAddr, SocketAddr};

use super::{
    Ethernet, Header, Headers, Icmp, IpVersion, Ipv4, Ipv6, Network, StorageMut, Tcp, Udp, protocol,
};
use crate::Flags;
use crate::checksum::{adjust, update};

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
        self.set_ip(End::Source, address)
    }

    /// Likewise the destination address.
    #[inline]
    #[must_use]
    pub fn set_destination_ip(&mut self, address: IpAddr) -> bool {
        self.set_ip(End::Destination, address)
    }

    /// Changes the source port. Returns `false` if there is no TCP or UDP header.
    #[inline]
    #[must_use]
    pub fn set_source_port(&mut self, port: u16) -> bool {
        self.set_port(End::Source, port)
    }

    /// Likewise the destination port.
    #[inline]
    #[must_use]
    pub fn set_destination_port(&mut self, port: u16) -> bool {
        self.set_port(End::Destination, port)
    }

    /// Changes the source address and port, both or neither. Returns whether they changed.
    #[inline]
    #[must_use]
    pub fn set_source(&mut self, source: SocketAddr) -> bool {
        self.has_ports() && self.set_source_ip(source.ip()) && self.set_source_port(source.port())
    }

    /// Likewise the destination.
    #[inline]
    #[must_use]
    pub fn set_destination(&mut self, destination: SocketAddr) -> bool {
        self.has_ports()
            && self.set_destination_ip(destination.ip())
            && self.set_destination_port(destination.port())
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

    #[inline]
    fn has_ports(&self) -> bool {
        self.layout.network.is_some_and(|network| network.ports().is_some())
    }

    #[inline]
    fn set_ip(&mut self, end: End, address: IpAddr) -> bool {
        let Some(network) = self.layout.network else { return false };
        match (network.version, address) {
            (IpVersion::V4, IpAddr::V4(address)) => {
                let old = self.replace_address(&network, end, address.octets());
                if let Some(Ipv4 { checksum, .. }) = self.ip_to_adjust(IpVersion::V4) {
                    checksum.set(adjust(checksum.get(), &old, &address.octets()));
                }
            }
            (IpVersion::V6, IpAddr::V6(address)) => {
                self.replace_address(&network, end, address.octets());
            }
            _ => return false,
        }
        true
    }

    /// Returns the old one.
    #[inline]
    fn replace_address<const N: usize>(
        &mut self,
        network: &Network,
        end: End,
        new: [u8; N],
    ) -> [u8; N] {
        let old = self.replace(network.addresses().start + end as usize * N, new);
        // The pseudo-header has the final destination, which is then in the routing header.
        if !(network.source_routed && end == End::Destination) {
            self.adjust_transport(network, &old, &new);
        }
        old
    }

    #[inline]
    fn set_port(&mut self, end: End, port: u16) -> bool {
        let Some(network) = self.layout.network else { return false };
        let Some(ports) = network.ports() else { return false };
        let old = self.replace(ports.start + end as usize * 2, port.to_be_bytes());
        self.adjust_transport(&network, &old, &port.to_be_bytes());
        true
    }

    #[inline]
    fn replace<const N: usize>(&mut self, offset: usize, new: [u8; N]) -> [u8; N] {
        let field =
            self.bytes.head_mut(Flags::HASH)[offset..].first_chunk_mut().expect("it was parsed");
        std::mem::replace(field, new)
    }

    /// Adjusts a checksum that covers the pseudo-header.
    #[inline]
    fn adjust_transport(&mut self, network: &Network, old: &[u8], new: &[u8]) {
        let Some(transport) = network.transport else { return };
        let field = transport.offset
            + match (transport.protocol, network.version) {
                (protocol::TCP, _) => offset_of!(Tcp, checksum),
                (protocol::UDP, _) => offset_of!(Udp, checksum),
                (protocol::ICMPV6, IpVersion::V6) => offset_of!(Icmp, checksum),
                _ => return,
            };
        // What an ICMP error quotes may end before the field.
        if field + 2 > self.bytes().len() {
            return;
        }
        let is_udp = transport.protocol == protocol::UDP;
        let checksum = u16::from_be_bytes(self.replace(field, [0; 2]));
        // To UDP, zero means that there is no checksum.
        let adjusted = match adjust(checksum, old, new) {
            _ if is_udp && checksum == 0 => 0,
            0 if is_udp => 0xffff,
            adjusted => adjusted,
        };
        self.replace(field, adjusted.to_be_bytes());
    }
}
