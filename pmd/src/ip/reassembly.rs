//! Putting the fragments of IPv4 and IPv6 together, as a chain of their buffers.

use std::time::Duration;

use pollmode_lookup::KeyedHash;

use super::datagram::DatagramKey;
use crate::base::error::refuse;
use crate::checksum::Sum;
use crate::header::{FragmentHeader, IpVersion, Layout};
use crate::limits::{MAX_FRAGMENTS, MAX_REASSEMBLY_BUFFERS};
use crate::{App, Burst, Mbuf, PortId, Result, Worker};

const BUFFERS: usize = 1024;
/// RFC 791's. A longer time would let more identifications come round again.
const TIMEOUT: Duration = Duration::from_secs(15);
/// The end of a list.
const NONE: u32 = u32::MAX;

/// Holds fragments until their datagram is whole. They may come in any order, and no payload is copied.
///
/// When it is full, the oldest datagram gives way, so a flood of fragments that never end holds up no other. What it
/// drops is discarded under one of these reasons. A clone has the same limits, and no packets.
///
/// | Reason | The fragment |
/// | --- | --- |
/// | `fragment_overlap` | Or another of its datagram overlaps a third. All are dropped (RFC 5722) |
/// | `fragment_duplicate` | Has the very place of an earlier one, which stays |
/// | `bad_fragment` | Or another has a wrong length or a second end, or they are too long for IP, or more than 128 |
/// | `fragment_timeout` | Has waited too long |
/// | `fragment_evicted` | Gave way to a newer datagram |
/// | `bad_checksum` | Has a damaged IPv4 header |
///
/// RSS gives all fragments of a datagram to one worker, but perhaps not to that of their connection.
pub struct Reassembler {
    hash: KeyedHash,
    /// The first datagram of each chain. A flow table would take longer to add to and remove from.
    buckets: Box<[u32]>,
    datagrams: Slots<Datagram>,
    pieces: Slots<Piece>,
    oldest: u32,
    newest: u32,
    buffers: usize,
    most_buffers: usize,
    timeout: Duration,
}

#[derive(Default)]
struct Datagram {
    key: DatagramKey,
    bucket: u32,
    next_in_bucket: u32,
    deadline: Duration,
    /// Its pieces are listed from the last, so that those which come in order are added and joined with no search.
    last_piece: u32,
    pieces: u32,
    bytes: u32,
    /// Known from the last fragment.
    len: Option<u32>,
    is_congested: bool,
    older: u32,
    newer: u32,
}

#[derive(Default)]
struct Piece {
    packet: Option<Mbuf>,
    start: u32,
    end: u32,
    /// Where those bytes begin in the packet.
    headers: u32,
    buffers: u32,
    before: u32,
}

/// What became of a fragment.
enum Arrival {
    Kept,
    Completes,
    Duplicate(Mbuf),
    /// Its whole datagram is to be dropped.
    Wrong(Mbuf, &'static str),
}

impl Reassembler {
    /// One that holds up to 1,024 buffers, each datagram's for 15 s. It makes room for those of each worker in the pools of `app`.
    pub fn new(app: &mut App) -> Self {
        app.reserved_per_worker += BUFFERS as u32;
        Self::unchecked(BUFFERS, TIMEOUT)
    }

    /// One with other limits. [Reserve](App::reserve) the `buffers` for each worker yourself.
    pub fn with_limits(buffers: usize, timeout: Duration) -> Result<Self> {
        if !(1..=MAX_REASSEMBLY_BUFFERS).contains(&buffers) {
            return refuse(
                format!("a reassembler cannot hold {buffers} buffers"),
                format!("ask for 1 to {MAX_REASSEMBLY_BUFFERS}"),
            );
        }
        Ok(Self::unchecked(buffers, timeout))
    }

    /// The limit is enforced after each fragment, so there is room for one more.
    fn unchecked(buffers: usize, timeout: Duration) -> Self {
        Self {
            hash: KeyedHash::random(),
            buckets: vec![NONE; (4 * buffers).next_power_of_two()].into(),
            datagrams: Slots::new(buffers + 1),
            pieces: Slots::new(buffers + 1),
            oldest: NONE,
            newest: NONE,
            buffers: 0,
            most_buffers: buffers,
            timeout,
        }
    }

    /// Takes the fragments out of `burst`. A datagram that is whole takes the place of the fragment that made it so,
    /// and may be fragmented again, in other sizes, whether or not its fragments forbade that.
    #[inline]
    pub fn reassemble(&mut self, burst: &mut Burst, worker: &mut Worker) {
        let (packets, parsed) = burst.parse().view();
        if (0..packets.len()).any(|row| parsed.layout(row).is_fragment()) {
            self.reassemble_at(burst, worker.input(), worker.now(), |packet, reason| {
                worker.discard(packet, reason);
            });
        }
    }

    /// Drops the datagrams that have waited too long. Call it every [`TICK`](super::TICK).
    pub fn tick(&mut self, worker: &mut Worker) {
        self.expire(worker.now(), |packet, reason| worker.discard(packet, reason));
    }

    /// As [`reassemble`](Self::reassemble), in a loop of your own. The burst is from `input`.
    #[inline(never)]
    pub fn reassemble_at(
        &mut self,
        burst: &mut Burst,
        input: PortId,
        now: Duration,
        mut discard: impl FnMut(Mbuf, &'static str),
    ) {
        self.expire(now, &mut discard);
        burst.filter_from(
            0,
            #[inline(always)]
            |packet| {
                let whole = self.take(packet, input, now, &mut discard);
                while self.buffers > self.most_buffers {
                    self.abandon(self.oldest, "fragment_evicted", &mut discard);
                }
                whole
            },
        );
    }

    /// As [`tick`](Self::tick), in a loop of your own.
    pub fn expire(&mut self, now: Duration, mut discard: impl FnMut(Mbuf, &'static str)) {
        while self.datagrams.get(self.oldest).is_some_and(|oldest| oldest.deadline <= now) {
            self.abandon(self.oldest, "fragment_timeout", &mut discard);
        }
    }

    /// The buffers that it holds.
    pub fn buffers(&self) -> usize {
        self.buffers
    }

    /// Returns the packet that goes on, if any.
    #[inline(always)]
    fn take(
        &mut self,
        mut packet: Mbuf,
        input: PortId,
        now: Duration,
        discard: &mut impl FnMut(Mbuf, &'static str),
    ) -> Option<Mbuf> {
        let stripped = packet.stripped_vlan();
        let Ok(headers) = packet.parse() else { return Some(packet) };
        let (Some(fragment), Some(ip)) = (headers.fragment(), headers.layout().network) else {
            return Some(packet);
        };
        if ip.version == IpVersion::V4
            && Sum::of(&headers.bytes()[ip.offset..fragment.payload.start]).checksum() != 0
        {
            discard(packet, "bad_checksum");
            return None;
        }
        let Some(key) = DatagramKey::of(&headers, fragment.id, input, stripped) else {
            return Some(packet);
        };
        let (slot, is_congested) = (self.find_or_add(key, now), headers.is_congested());
        packet.truncate(fragment.payload.end);
        self.datagrams.get_mut(slot)?.is_congested |= is_congested;
        match self.add(slot, packet, &fragment) {
            Arrival::Kept => {}
            Arrival::Completes => {
                return self.join(slot).map_err(|whole| discard(whole, "bad_fragment")).ok();
            }
            Arrival::Duplicate(packet) => discard(packet, "fragment_duplicate"),
            Arrival::Wrong(packet, reason) => {
                discard(packet, reason);
                self.abandon(slot, reason, discard);
            }
        }
        None
    }

    #[inline(always)]
    fn find_or_add(&mut self, key: DatagramKey, now: Duration) -> u32 {
        // A sender's fragments mostly come one after the other.
        if self.datagrams.get(self.newest).is_some_and(|newest| newest.key == key) {
            return self.newest;
        }
        let bucket = (self.hash.of(&key) >> (self.buckets.len().leading_zeros() + 1)) as u32;
        let next_in_bucket = self.buckets[bucket as usize];
        let mut slot = next_in_bucket;
        while let Some(other) = self.datagrams.get(slot) {
            if other.key == key {
                return slot;
            }
            slot = other.next_in_bucket;
        }
        let (deadline, older) = (now.saturating_add(self.timeout), self.newest);
        let (slot, datagram) = self.datagrams.add();
        *datagram = Datagram {
            key,
            bucket,
            next_in_bucket,
            deadline,
            last_piece: NONE,
            pieces: 0,
            bytes: 0,
            len: None,
            is_congested: false,
            older,
            newer: NONE,
        };
        (self.buckets[bucket as usize], self.newest) = (slot, slot);
        *self.datagrams.get_mut(older).map_or(&mut self.oldest, |older| &mut older.newer) = slot;
        slot
    }

    #[inline(always)]
    fn add(&mut self, slot: u32, packet: Mbuf, fragment: &FragmentHeader) -> Arrival {
        let datagram = self.datagrams.get_mut(slot).expect("it is listed");
        let (start, len, has_more) =
            (fragment.offset as u32, fragment.payload.len() as u32, fragment.has_more);
        let end = start + len;
        let highest = self.pieces.get(datagram.last_piece).map_or(0, |last| last.end);
        let fits = match datagram.len {
            _ if has_more => len % 8 == 0 && datagram.len.is_none_or(|last| end < last),
            Some(last) => end == last,
            None => end > highest,
        };
        let (mut after, mut before) = (NONE, datagram.last_piece);
        while let Some(other) = self.pieces.get(before).filter(|other| other.end > start) {
            if (other.start, other.end) == (start, end) {
                return Arrival::Duplicate(packet);
            } else if other.start < end {
                return Arrival::Wrong(packet, "fragment_overlap");
            }
            (after, before) = (before, other.before);
        }
        if !fits || len == 0 || end > u16::MAX.into() || datagram.pieces as usize == MAX_FRAGMENTS {
            return Arrival::Wrong(packet, "bad_fragment");
        }
        datagram.len = if has_more { datagram.len } else { Some(end) };
        (datagram.pieces, datagram.bytes) = (datagram.pieces + 1, datagram.bytes + len);
        let buffers = if packet.is_chained() { packet.segments().count() as u32 } else { 1 };
        self.buffers += buffers as usize;
        let (added, piece) = self.pieces.add();
        (piece.start, piece.end, piece.headers) = (start, end, fragment.payload.start as u32);
        (piece.buffers, piece.before) = (buffers, before);
        // A free slot has no packet, so there is nothing to drop.
        std::mem::forget(piece.packet.replace(packet));
        *self.pieces.get_mut(after).map_or(&mut datagram.last_piece, |after| &mut after.before) =
            added;
        if datagram.len == Some(datagram.bytes) { Arrival::Completes } else { Arrival::Kept }
    }

    /// Makes the datagram in `slot` one packet. That is an error if it is too long for IP.
    #[inline(always)]
    fn join(&mut self, slot: u32) -> Result<Mbuf, Mbuf> {
        let &Datagram { last_piece, is_congested, .. } = self.remove(slot);
        let (mut whole, mut headers, mut before) = self.take_piece(last_piece);
        while before != NONE {
            let (stripped, later) = (whole.advance(headers), whole);
            (whole, headers, before) = self.take_piece(before);
            let joined = whole.chain(later);
            debug_assert!(
                stripped.is_ok() && joined.is_ok(),
                "the headers were parsed, and the lengths checked"
            );
        }
        let network = Layout::parse(whole.data()).and_then(|layout| layout.network);
        if network.and_then(|network| whole.finish_reassembly(&network)).is_none() {
            return Err(whole);
        }
        if is_congested && let Ok(mut headers) = whole.parse() {
            headers.mark_congestion();
        }
        Ok(whole)
    }

    #[inline(never)]
    fn abandon(
        &mut self,
        slot: u32,
        reason: &'static str,
        discard: &mut impl FnMut(Mbuf, &'static str),
    ) {
        let mut next = self.remove(slot).last_piece;
        while next != NONE {
            let (packet, _, before) = self.take_piece(next);
            next = before;
            discard(packet, reason);
        }
    }

    /// Returns the piece's packet, the length of its headers, and the piece before.
    #[inline(always)]
    fn take_piece(&mut self, slot: u32) -> (Mbuf, usize, u32) {
        let piece = self.pieces.free(slot);
        self.buffers -= piece.buffers as usize;
        (piece.packet.take().expect("it is listed"), piece.headers as usize, piece.before)
    }

    #[inline(always)]
    fn remove(&mut self, slot: u32) -> &Datagram {
        let &Datagram { bucket, next_in_bucket, older, newer, .. } =
            self.datagrams.get(slot).expect("it is listed");
        *self.datagrams.get_mut(older).map_or(&mut self.oldest, |older| &mut older.newer) = newer;
        *self.datagrams.get_mut(newer).map_or(&mut self.newest, |newer| &mut newer.older) = older;
        let mut link = &mut self.buckets[bucket as usize];
        while *link != slot {
            let before = *link;
            link = &mut self.datagrams.get_mut(before).expect("it is listed").next_in_bucket;
        }
        *link = next_in_bucket;
        self.datagrams.free(slot)
    }
}

/// Values that keep their numbers. They are written in place, since the copy of a value that was just made stalls.
struct Slots<T> {
    values: Box<[T]>,
    free: Vec<u32>,
}

impl<T: Default> Slots<T> {
    fn new(capacity: usize) -> Self {
        Self {
            values: std::iter::repeat_with(T::default).take(capacity).collect(),
            free: (0..capacity as u32).rev().collect(),
        }
    }

    #[inline(always)]
    fn add(&mut self) -> (u32, &mut T) {
        let slot = self.free.pop().expect("there is a slot for each buffer");
        (slot, &mut self.values[slot as usize])
    }

    #[inline(always)]
    fn free(&mut self, slot: u32) -> &mut T {
        self.free.push(slot);
        &mut self.values[slot as usize]
    }

    #[inline(always)]
    fn get(&self, slot: u32) -> Option<&T> {
        self.values.get(slot as usize)
    }

    #[inline(always)]
    fn get_mut(&mut self, slot: u32) -> Option<&mut T> {
        self.values.get_mut(slot as usize)
    }
}

impl Clone for Reassembler {
    fn clone(&self) -> Self {
        Self::unchecked(self.most_buffers, self.timeout)
    }
}

impl std::fmt::Debug for Reassembler {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Reassembler").field("buffers", &self.buffers).finish_non_exhaustive()
    }
}
