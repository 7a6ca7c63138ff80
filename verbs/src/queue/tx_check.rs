//! Which packets a send queue can post as they are, and what becomes of the others.

use std::sync::Arc;

use pollmode_mbuf::{Burst, Caches, DropReason, Flags, Ledger, Mbuf};
use pollmode_txq::TxBuffers;
use pollmode_txq::tso::{self, Tso};

use crate::MemoryRegion;

/// With this many buffers and the longest headers, a request to segment still has room.
pub(crate) const MOST_TSO_SEGMENTS: usize = 48;

/// The size of a send queue, and of what it sends.
#[derive(Clone, Copy, Debug)]
pub struct SenderShape {
    /// The packets that it has room for.
    pub requests: usize,
    /// The most segments in one.
    pub segments: usize,
    /// A packet of up to this many bytes may travel in its request, which saves the device a read.
    pub inline: usize,
    /// The length of the shortest packet.
    pub shortest: usize,
    /// The length of the longest.
    pub longest: usize,
}

pub(crate) struct TxCheck {
    pub(crate) shape: SenderShape,
    pub(crate) region: Arc<MemoryRegion>,
    /// The requests for a VLAN tag and for segmentation that the queue honours. It ignores the others.
    pub(crate) offloads: Flags,
}

impl TxCheck {
    pub(crate) fn new(region: &Arc<MemoryRegion>, shape: SenderShape) -> Self {
        assert!(shape.requests > 0 && shape.segments > 0, "a queue has room for something");
        // To the device, a length of 0 means 2 GiB.
        Self {
            shape: SenderShape { shortest: shape.shortest.max(1), ..shape },
            region: Arc::clone(region),
            offloads: Flags::empty(),
        }
    }

    pub(crate) fn admits(&self, packet: &Mbuf) -> bool {
        self.fits(packet) && self.can_reach(packet)
    }

    fn asks_for(&self, packet: &Mbuf, request: Flags) -> bool {
        (packet.flags() & self.offloads).contains(request)
    }

    /// Whether each frame that `packet` gives has a length that can be sent.
    fn fits(&self, packet: &Mbuf) -> bool {
        let tag = if self.asks_for(packet, Flags::INSERT_VLAN) { tso::tag_len(packet) } else { 0 };
        let longest = if self.asks_for(packet, Flags::SEGMENT) {
            Tso::of(packet).map(|tso| tso.longest_frame(packet))
        } else {
            Some(packet.len())
        };
        longest.is_some_and(|len| (self.shape.shortest..=self.shape.longest).contains(&(len + tag)))
    }

    /// Whether all of `packet` is in the registered pool, in few enough segments, none of them empty.
    fn can_reach(&self, packet: &Mbuf) -> bool {
        let is_registered = |bytes: &[u8]| {
            !bytes.is_empty() && self.region.addresses.contains(&bytes.as_ptr().addr())
        };
        let most = if self.asks_for(packet, Flags::SEGMENT) {
            MOST_TSO_SEGMENTS
        } else {
            self.shape.segments
        };
        packet.segments().count() <= most && packet.segments().all(is_registered)
    }

    /// Deals with the first packet of `burst`, which was not posted: it is counted and freed if it can
    /// never be sent, and copied if the device cannot reach it. Returns whether to try again.
    #[cold]
    pub(crate) fn drop_or_copy(
        &self,
        buffers: &TxBuffers,
        burst: &mut Burst,
        caches: &mut Caches,
        ledger: &Ledger,
    ) -> bool {
        let Some(first) = burst.first().filter(|first| !self.admits(first)) else { return false };
        if !self.fits(first) {
            let is_short = first.len() < self.shape.shortest;
            ledger.dropped_packet(
                if is_short { DropReason::Malformed } else { DropReason::Oversize },
                first,
            );
            caches.free_front(burst, 1);
            return true;
        }
        // All of them now, so that the rest of the burst takes one doorbell.
        let _ = (burst.iter_mut().filter(|packet| self.fits(packet) && !self.can_reach(packet)))
            .all(|packet| buffers.copy_to_pool(packet, caches));
        let is_copied = self.can_reach(&burst[0]);
        if !is_copied {
            ledger.alloc_failed();
        }
        is_copied
    }
}
