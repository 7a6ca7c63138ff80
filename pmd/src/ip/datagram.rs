//! What the fragments of one datagram have in common.

use std::hash::{Hash, Hasher};

use crate::PortId;
use crate::header::{FlowKey, Vlan};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct DatagramKey {
    /// The identification is in the place of the ports.
    ends: FlowKey,
    /// The port and the VLAN. A fragment from one network must not become part of another's datagram.
    link: u32,
}

impl DatagramKey {
    #[inline(always)]
    pub(super) fn new(mut ends: FlowKey, id: u32, input: PortId, tag: Option<&Vlan>) -> Self {
        ends.ports = id.to_ne_bytes();
        // In IPv6 only the first fragment tells the protocol.
        if ends.family == FlowKey::IPV6 {
            ends.protocol = 0;
        }
        Self { ends, link: (input as u32) << 16 | u32::from(tag.map_or(0, Vlan::id)) }
    }
}

impl Hash for DatagramKey {
    #[inline(always)]
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        self.ends.hash(hasher);
        hasher.write_u32(self.link);
    }
}
