//! Receive offloads in software, for devices that lack them.

use std::ops::Range;
use std::sync::Arc;

use pollmode_mbuf::header::{Layout, MacAddr};
use pollmode_mbuf::sync::TryLock;
use pollmode_mbuf::{Burst, Caches, DropReason, Flags, Ledger, Mbuf, Pool, checksum};
use pollmode_rss::{Connections, SoftRss};

use crate::{MacFilter, Qinq};

/// The receive-side work that a port leaves to software. The default is none.
#[derive(Clone, Debug, Default)]
#[expect(clippy::struct_excessive_bools, reason = "each is a switch of its own")]
pub struct Policy {
    /// The port's address, and what else it admits.
    pub filter: Option<(MacAddr, MacFilter)>,
    /// Move the outermost VLAN tag into the packet's metadata.
    pub strip_vlan: bool,
    /// How to treat an outer tag. If this is on, the device strips none.
    pub qinq: Qinq,
    /// Check checksums, and raise the verdict flags.
    pub verify_checksums: bool,
    /// The device has done some of this already, and the packet's flags say which.
    pub device_annotates: bool,
    /// The device has chosen each packet's queue, so a parent moves only those that a rule steers.
    pub device_spreads: bool,
    /// Hash each packet.
    pub soft_rss: Option<SoftRss>,
    /// With it, a software parent gives each fragment the queue of its connection.
    pub fragments: Option<Fragments>,
    /// The port's redirection table, for the rules that use it.
    pub table: Vec<u16>,
    /// The parts of each frame to deliver, and the pool of their buffers.
    pub split: Option<(Vec<Range<usize>>, Pool)>,
}

/// What a port's software parent knows of fragmented datagrams.
#[derive(Clone)]
pub struct Fragments(Arc<TryLock<Connections>>);

impl Fragments {
    /// `None` unless `rss` keeps connections together. Any other hashes a fragment as a card does.
    pub fn of(rss: &SoftRss) -> Option<Self> {
        rss.follows_fragments()
            .map(|is_inner| Self(Arc::new(TryLock::new(Connections::new(is_inner)))))
    }
}

impl std::fmt::Debug for Fragments {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Fragments")
    }
}

impl Policy {
    /// Only the holder of the parent's lock calls this, so it always gets that of the fragments.
    #[inline]
    pub(crate) fn rehash_fragments(&self, burst: &mut Burst) {
        if let (Some(Fragments(known)), Some(rss)) = (&self.fragments, &self.soft_rss)
            && let Some(mut known) = known.try_take()
        {
            known.rehash_fragments(burst, rss);
        }
    }

    /// Whether there is anything to do.
    pub fn is_active(&self) -> bool {
        self.has_per_packet_work() || self.soft_rss.is_some() || self.split.is_some()
    }

    pub(crate) fn has_per_packet_work(&self) -> bool {
        self.filter.is_some() || self.strip_vlan || self.qinq.strip || self.verify_checksums
    }

    /// Does the work on the packets from position `from` on.
    pub(crate) fn apply(
        &self,
        burst: &mut Burst,
        from: usize,
        caches: &mut Caches,
        ledger: &Ledger,
    ) {
        if self.has_per_packet_work() {
            burst.filter_from(from, |mut packet| {
                packet.gather_headers();
                if !self.admits(&packet) {
                    ledger.dropped_packet(DropReason::Filtered, &packet);
                    caches.free_one(packet);
                    return None;
                }
                self.annotate(&mut packet);
                Some(packet)
            });
        }
        self.hash(burst, from);
    }

    /// The tag that this port's device took off.
    #[inline]
    pub(crate) fn stripped(&self, packet: &Mbuf) -> Option<u16> {
        packet.stripped_vlan().filter(|_| self.device_annotates)
    }

    pub(crate) fn admits(&self, packet: &Mbuf) -> bool {
        self.filter.as_ref().is_none_or(|(own, filter)| {
            filter.admits(*own, packet, || self.qinq.vlan_of(packet, self.stripped(packet)))
        })
    }

    pub(crate) fn hash(&self, burst: &mut Burst, from: usize) {
        if let Some(soft_rss) = &self.soft_rss {
            soft_rss.set_hashes(burst, from);
        }
    }

    pub(crate) fn annotate(&self, packet: &mut Mbuf) {
        let done = if self.device_annotates { packet.flags() } else { Flags::empty() };
        if self.qinq.is_on() {
            self.qinq.strip_tags(packet, self.strip_vlan);
        } else if self.strip_vlan
            && !done.contains(Flags::VLAN_STRIPPED)
            && let Some(tci) = packet.pop_vlan()
        {
            packet.set_stripped_vlan(tci);
        }
        // A device reports only good checksums, so check the others here.
        if self.verify_checksums
            && !done.contains(Flags::IP_CHECKSUM_GOOD | Flags::L4_CHECKSUM_GOOD)
        {
            packet.remove_flags(Flags::VERDICTS);
            if let Some(network) = Layout::parse(packet.data()).and_then(|layout| layout.network) {
                packet.insert_flags(checksum::verify(packet, &network));
            }
        }
    }
}
