//! The seven flow types that RSS tells apart.

use pollmode_verbs::{HashFields, Match, NetworkMatch, TransportMatch};

use super::patterns;
use crate::RssFields;
use crate::header::{IpVersion, protocol};

/// An IP version and a transport protocol. `None` is a wildcard, and the most specific match wins.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct FlowType(Option<IpVersion>, Option<u8>);

impl FlowType {
    pub(super) const ANY: Self = Self(None, None);

    /// The narrowest first.
    pub(super) const ALL: [Self; 7] = [
        Self(Some(IpVersion::V4), Some(protocol::TCP)),
        Self(Some(IpVersion::V4), Some(protocol::UDP)),
        Self(Some(IpVersion::V6), Some(protocol::TCP)),
        Self(Some(IpVersion::V6), Some(protocol::UDP)),
        Self(Some(IpVersion::V4), None),
        Self(Some(IpVersion::V6), None),
        Self::ANY,
    ];

    /// How many priorities it takes to put each kind before the wider ones.
    pub(super) const DEPTHS: u16 = 3;

    /// Its priority among those, from 0.
    pub(super) fn depth(self) -> u16 {
        u16::from(self.0.is_none()) + u16::from(self.1.is_none())
    }

    /// What is hashed of its frames, if `fields` are asked for.
    pub(super) fn hash_fields(self, fields: RssFields) -> HashFields {
        let Some(version) = self.0 else { return HashFields::empty() };
        let fields = fields.over(version);
        let addresses = if version == IpVersion::V4 { HashFields::IPV4 } else { HashFields::IPV6 };
        match self.1 {
            Some(protocol::TCP) if fields.intersects(RssFields::TCP) => addresses | HashFields::TCP,
            Some(protocol::UDP) if fields.intersects(RssFields::UDP) => addresses | HashFields::UDP,
            _ if fields.intersects(RssFields::IP) => addresses,
            _ => HashFields::empty(),
        }
    }

    /// `pattern`, for frames of this kind alone. There is none if it matches no such frame.
    pub(super) fn narrow(self, mut pattern: Match) -> Option<Match> {
        let Some(version) = self.0 else { return Some(pattern) };
        let is_ipv6 = version == IpVersion::V6;
        let network =
            pattern.network.get_or_insert(NetworkMatch { is_ipv6, ..NetworkMatch::default() });
        let mut fits = network.is_ipv6 == is_ipv6;
        if let Some(protocol) = self.1 {
            let ((value, mask), is_tcp) =
                (std::mem::take(&mut network.protocol), protocol == protocol::TCP);
            let transport = pattern
                .transport
                .get_or_insert(TransportMatch { is_tcp, ..TransportMatch::default() });
            fits &= protocol & mask == value && transport.is_tcp == is_tcp;
        }
        fits.then_some(pattern)
    }

    /// `pattern`, for the frames whose tunnel carries this kind.
    pub(super) fn narrow_inner(self, mut pattern: Match) -> Option<Match> {
        let Match { network, transport, .. } = self.narrow(patterns::inner(&pattern)?)?;
        let (_, inner) = pattern.tunnel.as_mut()?;
        (inner.network, inner.transport) = (network, transport);
        Some(pattern)
    }

    /// Whether `pattern` matches frames of this kind that are of no narrower one.
    pub(super) fn occurs_in(self, pattern: &Match) -> bool {
        let is_too_wide = (pattern.network.is_some() && self.0.is_none())
            || (pattern.transport.is_some() && self.1.is_none());
        !is_too_wide && self.narrow(*pattern).is_some()
    }
}
