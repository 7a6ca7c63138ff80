//! What the fragments of one datagram have in common.

use std::hash::{Hash, Hasher};

use crate::PortId;
use crate::header::{Ethernet, Header, Headers, Storage};

/// The addresses, and the identification, IPv4's protocol, the port and the VLANs: a fragment from one
/// network must not become part of another's datagram. Whole words are quick to write, hash and compare.
#[derive(Clone, Copy, Default, Eq)]
pub(super) struct DatagramKey([u64; 6]);

impl DatagramKey {
    /// `stripped` is the tag that the port took off.
    #[inline(always)]
    pub(super) fn of<B: Storage>(
        fragment: &Headers<B>,
        id: u32,
        input: PortId,
        stripped: Option<u16>,
    ) -> Option<Self> {
        let link = (input as u64) << 32 | u64::from(id);
        let tags =
            fragment.bytes().get(Ethernet::LEN..fragment.layout().link_len)?.as_chunks::<4>().0;
        let vlans =
            tags.iter().fold(with_vlan(0, stripped.unwrap_or(0)), |vlans, &[high, low, ..]| {
                with_vlan(vlans, u16::from_be_bytes([high, low]))
            });
        let word = |bytes: &[u8], nth: usize| u64::from_ne_bytes(bytes.as_chunks().0[nth]);
        if let Some(ip) = fragment.ipv4() {
            let addresses = word([ip.source, ip.destination].as_flattened(), 0);
            return Some(Self([addresses, ip.protocol.into(), 0, 0, link | 1 << 63, vlans]));
        }
        // In IPv6 only the first fragment tells the protocol.
        let (source, destination) = fragment.ipv6().map(|ip| (&ip.source, &ip.destination))?;
        Some(Self([
            word(source, 0),
            word(source, 1),
            word(destination, 0),
            word(destination, 1),
            link,
            vlans,
        ]))
    }
}

#[inline(always)]
fn with_vlan(vlans: u64, tci: u16) -> u64 {
    vlans << 12 | u64::from(tci & 0xfff)
}

impl PartialEq for DatagramKey {
    #[inline(always)]
    fn eq(&self, other: &Self) -> bool {
        self.0.iter().zip(other.0).fold(0, |differences, (own, other)| differences | own ^ other)
            == 0
    }
}

impl Hash for DatagramKey {
    #[inline(always)]
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        self.0.iter().for_each(|&word| hasher.write_u64(word));
    }
}
