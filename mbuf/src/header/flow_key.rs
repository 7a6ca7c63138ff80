//! A five-tuple in the form that tables look up.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::net::IpAddr;

use zerocopy::{FromBytes, Immutable, IntoBytes, transmute};

use super::{FiveTuple, IpVersion};

/// A packet's addresses, ports and protocol, in 40 bytes that are quick to hash and compare.
/// [`Burst::parse`](crate::Burst::parse) gives one for each packet.
///
/// The ports are 0 for protocols that have none, and in later fragments. A frame that is not IP, or is malformed,
/// has the default key, which has no [version](Self::version).
#[derive(Clone, Copy, Default, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C, align(8))]
pub struct FlowKey {
    /// An IPv4 address takes the first four bytes, and the rest are zero.
    #[doc(hidden)]
    pub source: [u8; 16],
    #[doc(hidden)]
    pub destination: [u8; 16],
    /// As on the wire.
    #[doc(hidden)]
    pub ports: [u8; 4],
    #[doc(hidden)]
    pub protocol: u8,
    /// 0, or one of the two constants.
    #[doc(hidden)]
    pub family: u8,
    pub(super) zero: [u8; 2],
}

impl FlowKey {
    #[doc(hidden)]
    pub const IPV4: u8 = 1;
    #[doc(hidden)]
    pub const IPV6: u8 = 2;

    /// Which IP the packet has, if any.
    #[inline]
    pub fn version(&self) -> Option<IpVersion> {
        match self.family {
            Self::IPV4 => Some(IpVersion::V4),
            Self::IPV6 => Some(IpVersion::V6),
            _ => None,
        }
    }

    /// One of [`protocol`](super::protocol).
    #[inline]
    pub fn protocol(&self) -> u8 {
        self.protocol
    }

    /// The key of the opposite direction.
    #[inline]
    #[must_use]
    pub fn reversed(&self) -> Self {
        let ports = u32::from_ne_bytes(self.ports).rotate_left(16).to_ne_bytes();
        Self { source: self.destination, destination: self.source, ports, ..*self }
    }

    /// The same as socket addresses, if the packet is IP.
    #[inline]
    pub fn five_tuple(&self) -> Option<FiveTuple> {
        let (version, [a, b, c, d]) = (self.version()?, self.ports);
        let tuple = |source: IpAddr, destination: IpAddr| FiveTuple {
            source: (source, u16::from_be_bytes([a, b])).into(),
            destination: (destination, u16::from_be_bytes([c, d])).into(),
            protocol: self.protocol,
        };
        let first = |bytes: &[u8; 16]| IpAddr::from(bytes.as_chunks::<4>().0[0]);
        // With one branch for both addresses, a caller that wants one version pays for no other.
        Some(match version {
            IpVersion::V4 => tuple(first(&self.source), first(&self.destination)),
            IpVersion::V6 => tuple(self.source.into(), self.destination.into()),
        })
    }

    /// The family of `address`, and its bytes as a key holds them.
    #[doc(hidden)]
    #[inline]
    pub fn address(address: IpAddr) -> (u8, [u8; 16]) {
        match address {
            IpAddr::V4(v4) => (Self::IPV4, (u128::from(v4.to_bits()) << 96).to_be_bytes()),
            IpAddr::V6(v6) => (Self::IPV6, v6.octets()),
        }
    }
}

impl From<FiveTuple> for FlowKey {
    /// A five-tuple whose addresses are of two versions is no packet's, and gets the default key.
    #[inline]
    fn from(flow: FiveTuple) -> Self {
        let (family, source) = Self::address(flow.source.ip());
        let (other_family, destination) = Self::address(flow.destination.ip());
        if family != other_family {
            return Self::default();
        }
        let ports = u32::from(flow.source.port()) << 16 | u32::from(flow.destination.port());
        let (ports, protocol) = (ports.to_be_bytes(), flow.protocol);
        Self { source, destination, ports, protocol, family, zero: [0; 2] }
    }
}

impl PartialEq for FlowKey {
    /// One branch, where a derived one has six.
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        let (own, other): ([u64; 5], [u64; 5]) = (transmute!(*self), transmute!(*other));
        own.iter().zip(other).fold(0, |differences, (own, other)| differences | own ^ other) == 0
    }
}

impl Hash for FlowKey {
    #[inline]
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        hasher.write(self.as_bytes());
    }
}

impl fmt::Debug for FlowKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("FlowKey").field(&self.five_tuple()).finish()
    }
}
