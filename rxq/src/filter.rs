//! The MAC and VLAN filter.

use std::collections::BTreeSet;

use pollmode_mbuf::Mbuf;
use pollmode_mbuf::header::{Ethernet, Header, MacAddr};

/// The most addresses in a filter, besides the port's own.
pub const MAX_MACS: usize = 126;

/// The frames that a port admits. Those for the port's own address pass, as does broadcast.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct MacFilter {
    /// The port's own address, in place of its device's.
    pub mac: Option<MacAddr>,
    /// Admit nothing but what a flow rule sends to a queue, whatever the rest says. On a port that the
    /// kernel shares, leave it all that no rule matches.
    pub isolated: bool,
    /// Admit every address. [`vlans`](Self::vlans) still applies.
    pub promiscuous: bool,
    /// Admit every multicast group.
    pub all_multicast: bool,
    /// More unicast addresses, and multicast groups.
    pub macs: BTreeSet<MacAddr>,
    /// If not empty, a frame must be in one of these VLANs. One with no tag is in VLAN 0.
    pub vlans: BTreeSet<u16>,
}

impl MacFilter {
    /// A filter that admits everything.
    pub fn promiscuous() -> Self {
        Self { promiscuous: true, ..Self::default() }
    }

    /// Whether there is nothing to check.
    #[doc(hidden)]
    pub fn admits_everything(&self) -> bool {
        self.promiscuous && !self.isolated && self.vlans.is_empty()
    }

    /// Whether `packet` passes on a port whose address is `own`. `vlan` gives the VLAN that it is in.
    pub(crate) fn admits(&self, own: MacAddr, packet: &Mbuf, vlan: impl FnOnce() -> u16) -> bool {
        if self.isolated || self.admits_everything() {
            return !self.isolated;
        }
        let Some(&Ethernet { destination, .. }) = Ethernet::at(packet.data(), 0) else {
            return false;
        };
        let addressed = self.promiscuous
            || destination == own
            || destination == MacAddr::BROADCAST
            || (self.all_multicast && destination.is_multicast())
            || self.macs.contains(&destination);
        addressed && (self.vlans.is_empty() || self.vlans.contains(&vlan()))
    }
}
