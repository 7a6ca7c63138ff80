//! Hashing packets by their connections, with each fragment under that of its datagram.
//!
//! Only a datagram's first fragment has the ports, so the others get the hash that it got. One that comes before its
//! first, and not in the same burst, goes by its addresses. The rest then follow it, so that the datagram stays whole.

use std::collections::VecDeque;
use std::hash::{BuildHasher, RandomState};
use std::time::Duration;

use pollmode_lookup::FlowTable;
use pollmode_mbuf::Mbuf;
use pollmode_mbuf::header::{Encapsulation, FlowKey, Fragment, IpVersion, Layout, Network};

use crate::soft_rss::{PLAIN_ADDRESSES, key_at, ports_to_hash};
use crate::symmetric::SymmetricHash;
use crate::{Block, RssFields, SoftRss};

/// How many fragmented datagrams are remembered. No clock is involved, so a file is always split alike.
const DATAGRAMS: usize = 4096;

/// The hashes of the latest fragmented datagrams.
pub struct Connections {
    is_inner: bool,
    known: FlowTable<u64, Datagram>,
    /// The oldest first.
    order: VecDeque<u64>,
    ids: RandomState,
    /// The positions of a burst's fragments that were seen before their first ones.
    early: Vec<u16>,
}

#[derive(Clone, Copy)]
struct Datagram {
    hash: Option<u64>,
    awaits_first: bool,
}

/// A packet's hash, and whether it is a fragment.
type Hashed = (Option<u64>, bool);

impl Connections {
    /// If it `is_inner`, a tunnel's packets belong to the innermost connection.
    pub fn new(is_inner: bool) -> Self {
        Self {
            is_inner,
            known: FlowTable::new(DATAGRAMS, Duration::MAX)
                .expect("there is memory for a small table"),
            order: VecDeque::with_capacity(DATAGRAMS),
            ids: RandomState::new(),
            early: Vec::with_capacity(pollmode_mbuf::MAX_BURST),
        }
    }

    /// Gives each of `packets`, whose headers have been gathered, a hash that is the same in both directions and in every
    /// process. A frame that is not IP has none.
    pub fn hash(&mut self, packets: &[Mbuf], hashes: &mut [Option<u64>]) {
        let hash_of = |key: &FlowKey| {
            Some(SymmetricHash::UNKEYED.of(key, ports_to_hash(RssFields::all(), key)?))
        };
        for (nth, (packet, hash)) in (0..).zip(packets.iter().zip(&mut *hashes)) {
            *hash = match self.plain(packet.data()) {
                Some(block) => Some(SymmetricHash::UNKEYED.of_ipv4(block)),
                None => self.hash_or_defer(nth, packet.data(), &hash_of).and_then(|(hash, _)| hash),
            };
        }
        for nth in 0..self.early.len() {
            let position = usize::from(self.early[nth]);
            hashes[position] =
                self.follow(packets[position].data(), &hash_of, false).and_then(|(hash, _)| hash);
        }
        self.early.clear();
    }

    /// Changes the hash of each fragment among `packets` to the one that `rss` gives its connection.
    pub fn rehash_fragments(&mut self, packets: &mut [Mbuf], rss: &SoftRss) {
        let hash_of = |key: &FlowKey| rss.hash_of_key(*key).map(u64::from);
        let set = |packet: &mut Mbuf, hashed| {
            if let Some((Some(hash), true)) = hashed {
                packet.set_hash(hash as u32);
            }
        };
        for (nth, packet) in (0..).zip(&mut *packets) {
            if self.plain(packet.data()).is_none() {
                let hashed = self.hash_or_defer(nth, packet.data(), &hash_of);
                set(packet, hashed);
            }
        }
        for nth in 0..self.early.len() {
            let packet = &mut packets[usize::from(self.early[nth])];
            let hashed = self.follow(packet.data(), &hash_of, false);
            set(packet, hashed);
        }
        self.early.clear();
    }

    /// The addresses and ports of whole TCP or UDP in untagged IPv4, if they are what is hashed.
    #[inline(always)]
    fn plain<'a>(&self, frame: &'a [u8]) -> Option<&'a Block> {
        Layout::plain_ipv4(frame).filter(|_| !self.is_inner)?[PLAIN_ADDRESSES..].first_chunk()
    }

    #[inline(never)]
    fn hash_or_defer(
        &mut self,
        position: u16,
        frame: &[u8],
        hash_of: &impl Fn(&FlowKey) -> Option<u64>,
    ) -> Option<Hashed> {
        let hashed = self.follow(frame, hash_of, true);
        self.early.extend(hashed.is_none().then_some(position));
        hashed
    }

    /// Goes in through the IP headers of `frame`. If it `may_wait`, a fragment whose first is unknown gives `None`.
    fn follow(
        &mut self,
        frame: &[u8],
        hash_of: &impl Fn(&FlowKey) -> Option<u64>,
        may_wait: bool,
    ) -> Option<Hashed> {
        let next = |layout: &Layout| layout.encapsulation_of_datagram(frame)?.inner;
        let layouts =
            std::iter::successors(Layout::parse(frame), next).take(Encapsulation::MAX_DEPTH + 1);
        let networks = layouts.filter_map(|layout| layout.network).take(if self.is_inner {
            usize::MAX
        } else {
            1
        });
        // The datagrams of which this is the first fragment: a tunnel's, and the one in that.
        let (mut firsts, mut last, mut inherited) =
            ([None; Encapsulation::MAX_DEPTH + 1], None, None);
        for (network, first) in networks.zip(&mut firsts) {
            last = Some(network);
            let Some(id) = self.id_of(frame, &network) else { continue };
            let known = self.known.peek(&id, Duration::ZERO).copied();
            inherited = if network.fragment == Fragment::First {
                *first = Some(id);
                known.filter(|datagram| datagram.awaits_first)
            } else if known.is_some() {
                known
            } else if may_wait {
                return None;
            } else {
                let datagram =
                    Datagram { hash: hash_of(&key_at(frame, network)), awaits_first: true };
                self.remember(id, datagram);
                Some(datagram)
            };
            if inherited.is_some() {
                break;
            }
        }
        let own = || {
            let mut network = last?;
            network.fragment = Fragment::Whole;
            hash_of(&key_at(frame, network))
        };
        let hash = inherited.map_or_else(own, |datagram| datagram.hash);
        firsts
            .into_iter()
            .flatten()
            .for_each(|id| self.remember(id, Datagram { hash, awaits_first: false }));
        Some((hash, inherited.is_some() || firsts.iter().any(Option::is_some)))
    }

    /// What the fragments of one datagram have in common. In IPv6 only the first tells the protocol.
    fn id_of(&self, frame: &[u8], network: &Network) -> Option<u64> {
        let id = network.datagram_id(frame)?;
        let protocol = (network.version == IpVersion::V4).then_some(network.protocol);
        Some(self.ids.hash_one((&frame[network.addresses()], id, protocol)))
    }

    fn remember(&mut self, id: u64, datagram: Datagram) {
        if self.known.peek(&id, Duration::ZERO).is_none() {
            if let Some(oldest) =
                (self.order.len() == DATAGRAMS).then(|| self.order.pop_front()).flatten()
            {
                self.known.remove(&oldest, Duration::ZERO);
            }
            self.order.push_back(id);
        }
        // If that fails, the later fragments go by their addresses.
        let _ = self.known.insert(id, datagram, Duration::ZERO);
    }
}
