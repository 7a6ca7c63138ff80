//! Hashing packets by their connections, with each fragment under that of its datagram.
//!
//! Only a datagram's first fragment has the ports, so the others get the hash that it got. One that comes before its
//! first, and not in the same batch, goes by its addresses. The rest then follow it, so that the datagram stays whole.

use std::collections::VecDeque;
use std::hash::{BuildHasher, RandomState};
use std::time::Duration;
use std::vec::Drain;

use pollmode_lookup::FlowTable;
use pollmode_mbuf::Mbuf;
use pollmode_mbuf::header::{
    Encapsulation, FlowKey, Fragment, FragmentHeader, IpVersion, Layout, Network,
};

use crate::soft_rss::{PLAIN_ADDRESSES, key_at, ports_to_hash};
use crate::symmetric::SymmetricHash;
use crate::{Block, RssFields, SoftRss};

/// How many fragmented datagrams are remembered. No clock is involved, so a file is always split alike.
const DATAGRAMS: usize = 4096;
/// How much of a fragment's payload tells it from others at its offset. In a first one that has the ports.
const FINGERPRINTED: usize = 16;

/// The hashes of the latest fragmented datagrams.
pub struct Connections {
    is_inner: bool,
    known: FlowTable<u64, Datagram>,
    /// The oldest first.
    order: VecDeque<u64>,
    ids: RandomState,
    /// The positions of a batch's fragments that were seen before their first ones, each with its datagram.
    early: Vec<(u16, u64)>,
    /// What has been worked out for the batch's packets that are not plain.
    hashed: Vec<(u16, Hashed)>,
}

#[derive(Clone, Copy)]
struct Datagram {
    hash: Option<u64>,
    has_first: bool,
    /// The bytes that its fragments have had, and its length once the last has told that.
    seen: u32,
    len: Option<u32>,
    /// The fingerprint of its latest fragment. A mirror port may deliver each twice.
    latest: u64,
}

/// What matters of one fragment.
#[derive(Clone, Copy)]
struct Piece {
    datagram: u64,
    fingerprint: u64,
    is_first: bool,
    len: u32,
    datagram_len: Option<u32>,
}

impl Datagram {
    fn new(hash: Option<u64>) -> Self {
        Self { hash, has_first: false, seen: 0, len: None, latest: 0 }
    }

    fn with(self, piece: &Piece) -> Self {
        Self {
            has_first: self.has_first || piece.is_first,
            seen: self.seen.saturating_add(piece.len),
            len: self.len.or(piece.datagram_len),
            latest: piece.fingerprint,
            ..self
        }
    }

    /// If it is, another fragment with its id belongs to a new datagram.
    fn is_complete(&self) -> bool {
        self.has_first && self.len.is_some_and(|len| self.seen >= len)
    }
}

/// A packet's hash, and whether it is a fragment.
type Hashed = (Option<u64>, bool);

/// The datagrams of which a packet is the first fragment, a tunnel's and the one in that, with what came of them before.
type Firsts = [Option<(Piece, Option<Datagram>)>; Encapsulation::MAX_DEPTH + 1];

trait HashOf: Fn(&FlowKey) -> Option<u64> {}

impl<F: Fn(&FlowKey) -> Option<u64>> HashOf for F {}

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
            hashed: Vec::with_capacity(pollmode_mbuf::MAX_BURST),
        }
    }

    /// Gives each of `packets`, whose headers have been gathered, a hash that is the same in both directions and in every
    /// process. A frame that is not IP has none.
    pub fn hash(&mut self, packets: &[Mbuf], hashes: &mut [Option<u64>]) {
        let hash_of = |key: &FlowKey| {
            Some(SymmetricHash::UNKEYED.of(key, ports_to_hash(RssFields::all(), key)?))
        };
        for (nth, (packet, hash)) in (0..).zip(packets.iter().zip(&mut *hashes)) {
            match self.plain(packet.data()) {
                Some(block) => *hash = Some(SymmetricHash::UNKEYED.of_ipv4(block)),
                None => self.hash_or_defer(packets, nth, &hash_of),
            }
        }
        for (position, (hash, _)) in self.finish(packets, &hash_of) {
            hashes[usize::from(position)] = hash;
        }
    }

    /// Changes the hash of each fragment among `packets` to the one that `rss` gives its connection.
    pub fn rehash_fragments(&mut self, packets: &mut [Mbuf], rss: &SoftRss) {
        let hash_of = |key: &FlowKey| rss.hash_of_key(*key).map(u64::from);
        for (nth, packet) in (0..).zip(&*packets) {
            if self.plain(packet.data()).is_none() {
                self.hash_or_defer(packets, nth, &hash_of);
            }
        }
        for (position, hashed) in self.finish(packets, &hash_of) {
            if let (Some(hash), true) = hashed {
                packets[usize::from(position)].set_hash(hash as u32);
            }
        }
    }

    /// The addresses and ports of whole TCP or UDP in untagged IPv4, if they are what is hashed.
    #[inline(always)]
    fn plain<'a>(&self, frame: &'a [u8]) -> Option<&'a Block> {
        Layout::plain_ipv4(frame).filter(|_| !self.is_inner)?[PLAIN_ADDRESSES..].first_chunk()
    }

    #[inline(never)]
    fn hash_or_defer(&mut self, packets: &[Mbuf], position: u16, hash_of: &impl HashOf) {
        let mut begun = Firsts::default();
        match self.follow(packets[usize::from(position)].data(), hash_of, true, &mut begun) {
            Ok(hashed) => self.hashed.push((position, hashed)),
            Err(datagram) => return self.early.push((position, datagram)),
        }
        // Its early fragments must join a datagram now, since its id may come again in this batch.
        for (Piece { datagram, .. }, _) in begun.into_iter().flatten() {
            while let Some(nth) = self.early.iter().position(|early| early.1 == datagram) {
                let (position, _) = self.early.remove(nth);
                self.hash_now(packets, position, hash_of);
            }
        }
    }

    fn hash_now(&mut self, packets: &[Mbuf], position: u16, hash_of: &impl HashOf) {
        let frame = packets[usize::from(position)].data();
        let hashed = self.follow(frame, hash_of, false, &mut Firsts::default());
        self.hashed.push((position, hashed.unwrap_or_default()));
    }

    /// Ends the batch, and returns the hashes of its packets that are not plain.
    #[inline]
    fn finish(&mut self, packets: &[Mbuf], hash_of: &impl HashOf) -> Drain<'_, (u16, Hashed)> {
        for nth in 0..self.early.len() {
            self.hash_now(packets, self.early[nth].0, hash_of);
        }
        self.early.clear();
        self.hashed.drain(..)
    }

    /// Goes in through the IP headers of `frame`. If it `may_wait`, a fragment whose first is unknown gives its
    /// datagram as the error.
    fn follow(
        &mut self,
        frame: &[u8],
        hash_of: &impl HashOf,
        may_wait: bool,
        firsts: &mut Firsts,
    ) -> Result<Hashed, u64> {
        let next = |layout: &Layout| layout.encapsulation_of_datagram(frame)?.inner;
        let layouts =
            std::iter::successors(Layout::parse(frame), next).take(Encapsulation::MAX_DEPTH + 1);
        let networks = layouts.filter_map(|layout| layout.network).take(if self.is_inner {
            usize::MAX
        } else {
            1
        });
        let (mut last, mut inherited) = (None, None);
        for (network, first) in networks.zip(&mut *firsts) {
            last = Some(network);
            let Some(piece) = self.piece_of(frame, &network) else { continue };
            let known = self.known.peek(&piece.datagram, Duration::ZERO).copied();
            let open = known.filter(|datagram| !datagram.is_complete());
            inherited = if known.is_some_and(|datagram| datagram.latest == piece.fingerprint) {
                known
            } else if piece.is_first {
                let begun = known.filter(|datagram| !datagram.has_first);
                *first = Some((piece, begun));
                begun
            } else if open.is_none() && may_wait {
                return Err(piece.datagram);
            } else {
                // Beside a complete datagram it may be a late copy, so the new one gets the same hash.
                let hash = || known.map_or_else(|| hash_of(&key_at(frame, network)), |it| it.hash);
                let datagram = open.unwrap_or_else(|| Datagram::new(hash())).with(&piece);
                self.remember(piece.datagram, datagram);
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
        for &(piece, begun) in firsts.iter().flatten() {
            let datagram = Datagram { hash, ..begun.unwrap_or(Datagram::new(hash)) };
            self.remember(piece.datagram, datagram.with(&piece));
        }
        Ok((hash, inherited.is_some() || firsts.iter().any(Option::is_some)))
    }

    fn piece_of(&self, frame: &[u8], network: &Network) -> Option<Piece> {
        let FragmentHeader { id, offset, has_more, payload, .. } =
            network.fragment_header(frame)?;
        // In IPv6 only the first fragment tells the protocol.
        let protocol = (network.version == IpVersion::V4).then_some(network.protocol);
        let start = frame.get(payload.start..frame.len().min(payload.start + FINGERPRINTED));
        Some(Piece {
            datagram: self.ids.hash_one((&frame[network.addresses()], id, protocol)),
            fingerprint: self.ids.hash_one((offset, payload.len(), start)),
            is_first: network.fragment == Fragment::First,
            len: payload.len() as u32,
            datagram_len: (!has_more).then_some(offset.saturating_add(payload.len()) as u32),
        })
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
