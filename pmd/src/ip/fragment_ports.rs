//! The ports of later fragments, without reassembly.

use std::collections::VecDeque;
use std::time::Duration;

use super::datagram::DatagramKey;
use crate::PortId;
use crate::header::{FiveTuple, Fragment, Headers, Storage};
use crate::lookup::FlowTable;

const DATAGRAMS: usize = 4096;
const TIMEOUT: Duration = Duration::from_secs(2);

/// Remembers the ports of first fragments, so that a filter or a balancer can treat all of a datagram alike. It holds no packet.
///
/// It knows the last 4,096 datagrams, each for 2 s. A fragment that overtakes its first one is not known, so where all must
/// get through, use a [`Reassembler`](super::Reassembler). It tells VLANs apart only by the tags in the frame. A clone knows none.
pub struct FragmentPorts {
    known: FlowTable<DatagramKey, (FiveTuple, Duration)>,
    /// The oldest first.
    order: VecDeque<DatagramKey>,
}

impl FragmentPorts {
    /// One that knows no datagram.
    pub fn new() -> Self {
        Self { known: super::index(DATAGRAMS), order: VecDeque::with_capacity(DATAGRAMS) }
    }

    /// The five-tuple of a packet from `input`. That of a later fragment is its first one's, if that is known.
    pub fn five_tuple<B: Storage>(
        &mut self,
        packet: &Headers<B>,
        input: PortId,
        now: Duration,
    ) -> Option<FiveTuple> {
        let flow = packet.five_tuple()?;
        let Some(fragment) = packet.fragment() else { return Some(flow) };
        let key = DatagramKey::of(packet, fragment.id, input, None)?;
        if packet.layout().network?.fragment == Fragment::Later {
            return self
                .known
                .peek(&key, Duration::ZERO)
                .filter(|(_, deadline)| now < *deadline)
                .map(|&(flow, _)| flow);
        }
        if self.known.peek(&key, Duration::ZERO).is_none() {
            if self.order.len() == DATAGRAMS {
                self.known.remove(&self.order.pop_front()?, Duration::ZERO);
            }
            self.order.push_back(key);
        }
        // If that fails, the later fragments are not known.
        let _ = self.known.insert(key, (flow, now + TIMEOUT), Duration::ZERO);
        Some(flow)
    }
}

impl Default for FragmentPorts {
    fn default() -> Self {
        Self::new()
    }
}

impl Clone for FragmentPorts {
    fn clone(&self) -> Self {
        Self::new()
    }
}

impl std::fmt::Debug for FragmentPorts {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("FragmentPorts")
            .field("datagrams", &self.order.len())
            .finish_non_exhaustive()
    }
}
