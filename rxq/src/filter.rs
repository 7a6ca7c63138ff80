//! Which destinations a port listens to.

use std::collections::BTreeSet;

use pollmode_mbuf::Mbuf;
use pollmode_mbuf::header::{Ethernet, Header, MacAddr};

/// The frames that a port admits. Those for the port's own address always pass, as does broadcast.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct MacFilter {
    /// Admit everything.
    pub promiscuous: bool,
    /// Admit every multicast group.
    pub all_multicast: bool,
    /// More unicast addresses, and multicast groups.
    pub addresses: BTreeSet<MacAddr>,
    /// If not empty, a tagged frame must have one of these VLAN ids, or id 0.
    pub vlans: BTreeSet<u16>,
}

impl MacFilter {
    /// A filter that admits everything.
    pub fn promiscuous() -> Self {
        Self { promiscuous: true, ..Self::default() }
    }

    /// Whether `packet` passes on a port whose address is `own`.
    pub fn admits(&self, own: MacAddr, packet: &Mbuf) -> bool {
        if self.promiscuous {
            return true;
        }
        let Some(&Ethernet { destination, .. }) = Ethernet::at(packet.data(), 0) else {
            return false;
        };
        let addressed = destination == own
            || destination == MacAddr::BROADCAST
            || (self.all_multicast && destination.is_multicast())
            || self.addresses.contains(&destination);
        let in_vlan = |id| id == 0 || self.vlans.contains(&id);
        addressed && (self.vlans.is_empty() || packet.vlan().is_none_or(|tag| in_vlan(tag.id())))
    }
}
