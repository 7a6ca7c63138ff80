//! How the packets of one receive queue are dealt to several streams of its worker.

use std::time::Duration;

use crate::MAX_BURST;
use crate::flow::Filter;

/// The forwards that receive from one port, in the order in which they see its packets. A full output loses only its own
/// share, and a file waits for all of them.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct FanOutPlan {
    pub(crate) branches: Vec<Branch>,
}

/// One direction of one forward.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Branch {
    /// The index of the forward that it counts under.
    pub(crate) forward: usize,
    pub(crate) filter: Option<Filter>,
    /// Whether the later branches see its packets too.
    pub(crate) is_copy: bool,
    /// It keeps one in so many connections.
    pub(crate) sample: Option<u32>,
    pub(crate) edits: Edits,
    pub(crate) spread: Spread,
    /// Each one's position among the streams of the receive queue. There is at least one.
    pub(crate) outputs: Vec<(usize, Share)>,
}

/// What a branch does to its packets, in this order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Edits {
    pub(crate) decapsulates: bool,
    pub(crate) pops_vlan: bool,
    pub(crate) pushed_vlan: Option<u16>,
    pub(crate) snaplen: Option<u32>,
}

/// What decides which connections an output gets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Share {
    pub(crate) name_hash: u64,
    pub(crate) weight: u16,
    /// Whether it gets only those of outputs that have no link.
    pub(crate) is_standby: bool,
    /// How long it must have its link again before they come back to it.
    pub(crate) return_after: Duration,
}

/// How the outputs of a branch share its packets.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Spread {
    /// Each gets some of the connections, both directions of each. The first with a link gets all that is not IP.
    #[default]
    Hash,
    /// Likewise, by the innermost connection of a tunnel.
    InnerHash,
    /// Each gets every packet.
    Copy,
}

/// A stream's part in a fan-out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Leg {
    /// An index in the configuration's `fan_outs`.
    pub(crate) fan_out: usize,
    /// Whether any packet of the input would do for it, as for the other outputs of one hash.
    pub(crate) takes_any: bool,
    pub(crate) is_standby: bool,
}

impl Branch {
    /// Whether it does no more than choose outputs.
    pub(crate) fn is_plain(&self) -> bool {
        self.filter.is_none()
            && !self.is_copy
            && self.sample.is_none()
            && self.edits == Edits::default()
    }

    /// Whether its outputs share connections.
    pub(crate) fn shares(&self) -> bool {
        self.spread != Spread::Copy && self.outputs.len() > 1
    }

    /// Whether a tunnel's packets belong to the connections inside it.
    pub(crate) fn hashes_inner(&self) -> bool {
        self.spread == Spread::InnerHash || self.edits.decapsulates
    }
}

impl FanOutPlan {
    /// The most times that the stream at `position` gets one packet.
    pub(crate) fn repeats(&self, position: usize) -> usize {
        let senders = self
            .branches
            .iter()
            .filter(|branch| branch.outputs.iter().any(|output| output.0 == position));
        let copies = senders.clone().filter(|branch| branch.is_copy).count();
        copies + usize::from(senders.count() > copies)
    }

    /// How many packets to receive at a time, so that each stream's share fits in a burst.
    pub(crate) fn burst(&self, wanted: usize) -> usize {
        let outputs = self.branches.iter().flat_map(|branch| &branch.outputs);
        outputs.map(|&(position, _)| MAX_BURST / self.repeats(position)).fold(wanted, usize::min)
    }
}
