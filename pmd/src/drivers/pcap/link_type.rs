//! The kinds of link that a capture can be of, and how to make Ethernet of some.

use std::fmt;

use pcap_file::DataLink;

use crate::header::{Be16, Ethernet, MacAddr, ether_type};

/// The source of a frame whose capture does not say who sent it.
const UNKNOWN_SENDER: MacAddr = MacAddr([2, 0, 0, 0, 0, 0]);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum LinkType {
    Ethernet,
    /// What `tcpdump -i any` writes, in its two versions.
    Cooked,
    CookedV2,
    RawIp,
    /// BSD's loopback: an address family, then IP.
    Loopback,
    Other(u16),
}

impl From<u32> for LinkType {
    fn from(number: u32) -> Self {
        // The upper half may describe a frame check sequence.
        match number as u16 {
            1 => Self::Ethernet,
            113 => Self::Cooked,
            276 => Self::CookedV2,
            12 | 14 | 101 | 228 | 229 => Self::RawIp,
            0 | 108 => Self::Loopback,
            number => Self::Other(number),
        }
    }
}

impl LinkType {
    /// Whether [`as_ethernet`](Self::as_ethernet) knows this link.
    pub(super) fn is_convertible(self) -> bool {
        !matches!(self, Self::Ethernet | Self::Other(_))
    }

    /// An Ethernet header for `packet`, and the payload to put after it.
    pub(super) fn as_ethernet(
        self,
        packet: &[u8],
        destination: MacAddr,
    ) -> Option<(Ethernet, &[u8])> {
        let sender = |len: u8, address: &[u8]| {
            address.first_chunk().filter(|_| len == 6).copied().map_or(UNKNOWN_SENDER, MacAddr)
        };
        let (source, protocol, payload) = match self {
            Self::Cooked => {
                let (header, payload) = packet.split_first_chunk::<16>()?;
                (
                    sender(header[5], &header[6..]),
                    type_field([header[2], header[3]], [header[14], header[15]], payload)?,
                    payload,
                )
            }
            Self::CookedV2 => {
                let (header, payload) = packet.split_first_chunk::<20>()?;
                (
                    sender(header[11], &header[12..]),
                    type_field([header[8], header[9]], [header[0], header[1]], payload)?,
                    payload,
                )
            }
            Self::RawIp => match packet.first()? >> 4 {
                4 => (UNKNOWN_SENDER, ether_type::IPV4, packet),
                6 => (UNKNOWN_SENDER, ether_type::IPV6, packet),
                _ => return None,
            },
            Self::Loopback => return Self::RawIp.as_ethernet(packet.get(4..)?, destination),
            Self::Ethernet | Self::Other(_) => return None,
        };
        Some((Ethernet { destination, source, ether_type: Be16::new(protocol) }, payload))
    }
}

/// What follows the addresses in an Ethernet header, for a cooked packet that can have one.
fn type_field(hardware: [u8; 2], protocol: [u8; 2], payload: &[u8]) -> Option<u16> {
    const NETLINK: u16 = 824;
    const RAW_802_3: u16 = 1;
    const LLC: u16 = 4;
    match [hardware, protocol].map(u16::from_be_bytes) {
        [NETLINK, _] => None,
        [_, RAW_802_3 | LLC] => (payload.len() <= 1500).then_some(payload.len() as u16),
        [_, protocol] => (protocol >= 0x600).then_some(protocol),
    }
}

impl fmt::Display for LinkType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Ethernet => f.write_str("Ethernet"),
            Self::Cooked | Self::CookedV2 => f.write_str("Linux cooked (`tcpdump -i any`)"),
            Self::RawIp => f.write_str("raw IP"),
            Self::Loopback => f.write_str("BSD loopback"),
            Self::Other(number) => {
                write!(f, "{:?} (link type {number})", DataLink::from(u32::from(number)))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cooked_protocol_that_is_no_ether_type_becomes_a_length_or_nothing() {
        for (hardware, protocol, field) in
            [(1_u16, 0x800_u16, Some(0x800)), (1, 4, Some(38)), (280, 12, None), (824, 4, None)]
        {
            let ([hardware, protocol], payload) =
                ([hardware, protocol].map(u16::to_be_bytes), [0; 38]);
            let old = [&[0; 2][..], &hardware, &[0; 10], &protocol, &payload].concat();
            let new = [&protocol[..], &[0; 6], &hardware, &[0; 10], &payload].concat();
            for (link, packet) in [(LinkType::Cooked, old), (LinkType::CookedV2, new)] {
                let header = link.as_ethernet(&packet, UNKNOWN_SENDER);
                assert_eq!(header.map(|(header, _)| header.ether_type.get()), field);
            }
        }
    }
}
