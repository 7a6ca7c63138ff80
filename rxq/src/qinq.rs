//! Frames with two VLAN tags.

use pollmode_mbuf::Mbuf;
use pollmode_mbuf::header::{Ethernet, Header, Vlan, ether_type};

/// How a port treats a service provider's outer tag. Software does all of this.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Qinq {
    /// The type by which an outer tag is known: by default 0x88a8.
    pub outer_type: u16,
    /// Have the VLAN filter and VLAN stripping pass over an outer tag, and work on the next.
    pub extend: bool,
    /// Take an outer tag off. It is the packet's stripped tag, unless the next is stripped too.
    pub strip: bool,
}

impl Default for Qinq {
    fn default() -> Self {
        Self { outer_type: ether_type::QINQ, extend: false, strip: false }
    }
}

impl Qinq {
    /// Whether outer tags are told from others at all.
    #[doc(hidden)]
    pub fn is_on(self) -> bool {
        self.extend || self.strip
    }

    fn has_outer_tag(self, packet: &Mbuf) -> bool {
        Ethernet::at(packet.data(), 0)
            .is_some_and(|header| header.ether_type.get() == self.outer_type)
    }

    /// The VLAN by which `packet` is filtered. `stripped` is the tag that the device took off.
    pub(crate) fn vlan_of(self, packet: &Mbuf, stripped: Option<u16>) -> u16 {
        let Some(tag) = packet.vlan().filter(|_| stripped.is_none()) else {
            return stripped.map_or(0, |tci| tci & 0x0fff);
        };
        if !(self.extend && self.has_outer_tag(packet)) {
            return tag.id();
        }
        let next = Vlan::at(packet.data(), Ethernet::LEN + Vlan::LEN);
        next.filter(|_| ether_type::is_vlan(tag.ether_type.get())).map_or(0, Vlan::id)
    }

    /// Strips the outer tag if it is to, and the next if the port `strips_vlan`.
    pub(crate) fn strip_tags(self, packet: &mut Mbuf, strips_vlan: bool) {
        let outer = self.has_outer_tag(packet).then(|| packet.pop_vlan()).flatten();
        let inner = strips_vlan.then(|| packet.pop_vlan()).flatten();
        if let Some(tci) = outer.filter(|_| !self.strip) {
            let pushed = packet.push_vlan(self.outer_type, tci);
            debug_assert!(pushed.is_ok(), "taking it off has made room");
        }
        inner
            .or(outer.filter(|_| self.strip))
            .into_iter()
            .for_each(|tci| packet.set_stripped_vlan(tci));
    }
}
