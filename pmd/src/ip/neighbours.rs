//! The cache of neighbours' Ethernet addresses, after RFC 4861 for both versions of IP.

use std::collections::VecDeque;
use std::net::IpAddr;
use std::time::Duration;

use crate::header::{MacAddr, NeighbourMessage};
use crate::limits::MAX_NEIGHBOURS;
use crate::lookup::FlowTable;
use crate::{Mbuf, PortId};

const REQUESTS: u8 = 3;
const RETRY: Duration = Duration::from_secs(1);
/// How long an answer is believed, before a neighbour that is in use is asked again.
const REACHABLE: Duration = Duration::from_secs(30);
/// How long after that one which is not in use is forgotten.
const STALE: Duration = Duration::from_mins(1);
/// The buffers that can wait for one neighbour.
const BUFFERS_FOR_ONE: usize = 256;

/// What [`Neighbours`] needs done.
#[derive(Debug)]
#[non_exhaustive]
pub enum NeighbourAction {
    /// Send a [request](crate::header::Frame::neighbour_request) on the port for the address, to the Ethernet address if there is one.
    Ask(PortId, IpAddr, Option<MacAddr>),
    /// Send this packet, which has waited, on the port to the address.
    Send(PortId, MacAddr, Mbuf),
    /// The neighbour of this packet, which came from the port, does not answer.
    Unreachable(PortId, Mbuf),
    /// There is no room for this packet to wait.
    Overflow(Mbuf),
}

/// Ethernet addresses by port and IP address, and the packets that wait for one. It sends nothing itself, so it fits any loop. In an app, use a [`Host`](super::Host).
///
/// A neighbour is asked three times, a second apart. One that is in use is asked again every 30 s, and forgotten if
/// it has stopped answering; one that is not is forgotten after 90 s. A clone has the same entries, and no packets.
pub struct Neighbours {
    entries: Vec<Entry>,
    free: Vec<u32>,
    index: FlowTable<(u32, IpAddr), u32>,
    /// The oldest first.
    waiting: VecDeque<Waiting>,
    waiting_buffers: usize,
    /// Where the search for an entry to evict goes on.
    next_to_evict: usize,
}

#[derive(Clone, Copy)]
struct Entry {
    mac: Option<MacAddr>,
    /// Whether a packet has gone to it since it last answered.
    is_used: bool,
    kind: Kind,
    /// The requests that it has yet to answer.
    requests: u8,
    waiting_buffers: usize,
    /// When to ask it next.
    due: Duration,
    port: PortId,
    address: IpAddr,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Free,
    Learnt,
    /// It keeps its place, by which next hops know it.
    Gateway,
    Static,
}

struct Waiting {
    place: u32,
    input: PortId,
    buffers: usize,
    packet: Mbuf,
}

impl Default for Neighbours {
    fn default() -> Self {
        Self::new()
    }
}

impl Neighbours {
    /// The most buffers that wait, for all neighbours together; for one it is 256. The oldest packet gives way to a new one.
    pub const MAX_WAITING: usize = 1024;

    /// One that knows nobody.
    pub fn new() -> Self {
        Self {
            entries: Vec::with_capacity(MAX_NEIGHBOURS),
            free: Vec::with_capacity(MAX_NEIGHBOURS),
            index: super::index(MAX_NEIGHBOURS),
            waiting: VecDeque::with_capacity(Self::MAX_WAITING),
            waiting_buffers: 0,
            next_to_evict: 0,
        }
    }

    /// The Ethernet address of a neighbour, which counts as in use from now on.
    #[inline]
    pub fn find(&mut self, port: PortId, address: IpAddr) -> Option<MacAddr> {
        self.find_at(self.place_of(port, address)?)
    }

    #[inline(always)]
    pub(super) fn find_at(&mut self, place: u32) -> Option<MacAddr> {
        let entry = self.entries.get_mut(place as usize)?;
        entry.is_used = true;
        entry.mac
    }

    pub(super) fn address_at(&self, place: u32) -> Option<IpAddr> {
        self.entries.get(place as usize).map(|entry| entry.address)
    }

    /// Gives a neighbour a place for good, and perhaps an address that never changes.
    pub(super) fn pin(
        &mut self,
        port: PortId,
        address: IpAddr,
        mac: Option<MacAddr>,
    ) -> Option<u32> {
        let place = self.place_or_add(port, address)?;
        let entry = &mut self.entries[place as usize];
        if mac.is_some() {
            (entry.kind, entry.mac, entry.due) = (Kind::Static, mac, Duration::MAX);
        } else if entry.kind != Kind::Static {
            entry.kind = Kind::Gateway;
        }
        Some(place)
    }

    /// Begins to ask for a neighbour, unless it is known or is being asked. Returns `false` if the cache is full.
    pub fn seek(
        &mut self,
        port: PortId,
        address: IpAddr,
        now: Duration,
        act: impl FnOnce(NeighbourAction),
    ) -> bool {
        let Some(place) = self.place_or_add(port, address) else { return false };
        let entry = &mut self.entries[place as usize];
        if entry.mac.is_none() && entry.requests == 0 {
            act(entry.ask(now));
        }
        true
    }

    /// [Seeks](Self::seek) a neighbour that was not [found](Self::find), and has `packet`, which came from `input`, wait for it.
    pub fn hold(
        &mut self,
        (port, address): (PortId, IpAddr),
        (input, packet): (PortId, Mbuf),
        now: Duration,
        mut act: impl FnMut(NeighbourAction),
    ) {
        self.seek(port, address, now, &mut act);
        let buffers = packet.segments().count();
        let Some(place) = self.place_of(port, address) else {
            return act(NeighbourAction::Overflow(packet));
        };
        while self.entries[place as usize].waiting_buffers + buffers > BUFFERS_FOR_ONE
            && let Some(nth) = self.waiting.iter().position(|waiting| waiting.place == place)
            && let Some(oldest) = self.take_waiting(nth)
        {
            act(NeighbourAction::Overflow(oldest.packet));
        }
        while self.waiting_buffers + buffers > Self::MAX_WAITING
            && let Some(oldest) = self.take_waiting(0)
        {
            act(NeighbourAction::Overflow(oldest.packet));
        }
        self.put_back(Waiting { place, input, buffers, packet });
    }

    /// Learns from a `message` that came from `port`, and lets go of the packets that waited for it.
    ///
    /// It adds a neighbour only if it `may_add`, as for a request for one of our addresses, and then only to half its limit.
    pub fn hear(
        &mut self,
        port: PortId,
        message: &NeighbourMessage,
        may_add: bool,
        now: Duration,
        act: impl FnMut(NeighbourAction),
    ) {
        let adds = may_add && message.mac.is_some() && self.index.len() < MAX_NEIGHBOURS / 2;
        let place = if adds {
            self.place_or_add(port, message.address)
        } else {
            self.place_of(port, message.address)
        };
        let Some(entry) = place.map(|place| &mut self.entries[place as usize]) else { return };
        let mac = message.mac.or(entry.mac);
        let is_news = mac != entry.mac;
        if entry.kind == Kind::Static
            || mac.is_none()
            || (is_news && entry.mac.is_some() && !message.overrides)
        {
            return;
        }
        if is_news || message.is_solicited {
            (entry.mac, entry.requests, entry.is_used) = (mac, 0, false);
            entry.due = now + if message.is_solicited { REACHABLE } else { RETRY };
        }
        if entry.waiting_buffers > 0 {
            self.release(act);
        }
    }

    /// Repeats requests, gives up on neighbours, and ages them. Call it [several times a second](super::TICK).
    pub fn tick(&mut self, now: Duration, mut act: impl FnMut(NeighbourAction)) {
        for entry in self.entries.iter_mut().filter(|entry| entry.due <= now) {
            if entry.requests == REQUESTS {
                (entry.mac, entry.requests, entry.due) = (None, 0, Duration::MAX);
            } else if entry.requests > 0 || entry.is_used {
                act(entry.ask(now));
            } else if entry.due + STALE <= now && entry.kind == Kind::Learnt {
                entry.mac = None;
            }
        }
        self.release(act);
        for place in 0..self.entries.len() {
            if matches!(
                self.entries[place],
                Entry { kind: Kind::Learnt, mac: None, requests: 0, .. }
            ) {
                self.forget(place);
            }
        }
    }

    fn forget(&mut self, place: usize) {
        let entry = &mut self.entries[place];
        (entry.kind, entry.due) = (Kind::Free, Duration::MAX);
        self.index.remove(&(entry.port as u32, entry.address), Duration::ZERO);
        self.free.push(place as u32);
    }

    /// Forgets, in turn, an address that has never answered, so that a scan cannot keep a real neighbour out.
    fn evict(&mut self) {
        // The search is bounded, and the next goes on from where it ended.
        for _ in 0..=Self::MAX_WAITING {
            self.next_to_evict = (self.next_to_evict + 1) % self.entries.len();
            if matches!(
                self.entries[self.next_to_evict],
                Entry { kind: Kind::Learnt, mac: None, waiting_buffers: 0, .. }
            ) {
                return self.forget(self.next_to_evict);
            }
        }
    }

    /// Lets go of the packets whose neighbours have answered, or have been given up.
    fn release(&mut self, mut act: impl FnMut(NeighbourAction)) {
        for _ in 0..self.waiting.len() {
            let Some(waiting) = self.take_waiting(0) else { return };
            match self.entries[waiting.place as usize] {
                Entry { mac: Some(mac), port, .. } => {
                    act(NeighbourAction::Send(port, mac, waiting.packet));
                }
                Entry { requests: 0, .. } => {
                    act(NeighbourAction::Unreachable(waiting.input, waiting.packet));
                }
                _ => self.put_back(waiting),
            }
        }
    }

    fn take_waiting(&mut self, nth: usize) -> Option<Waiting> {
        let taken = self.waiting.remove(nth)?;
        self.waiting_buffers -= taken.buffers;
        self.entries[taken.place as usize].waiting_buffers -= taken.buffers;
        Some(taken)
    }

    fn put_back(&mut self, waiting: Waiting) {
        self.waiting_buffers += waiting.buffers;
        self.entries[waiting.place as usize].waiting_buffers += waiting.buffers;
        self.waiting.push_back(waiting);
    }

    #[inline]
    fn place_of(&self, port: PortId, address: IpAddr) -> Option<u32> {
        self.index.peek(&(port as u32, address), Duration::ZERO).copied()
    }

    fn place_or_add(&mut self, port: PortId, address: IpAddr) -> Option<u32> {
        self.place_of(port, address).or_else(|| {
            if self.index.len() == MAX_NEIGHBOURS {
                self.evict();
            }
            let place = self.free.last().copied().unwrap_or(self.entries.len() as u32);
            self.index.insert((port as u32, address), place, Duration::ZERO).ok()?;
            let entry = Entry {
                mac: None,
                is_used: false,
                kind: Kind::Learnt,
                requests: 0,
                waiting_buffers: 0,
                due: Duration::MAX,
                port,
                address,
            };
            match self.free.pop() {
                Some(_) => self.entries[place as usize] = entry,
                None => self.entries.push(entry),
            }
            Some(place)
        })
    }
}

impl Entry {
    fn ask(&mut self, now: Duration) -> NeighbourAction {
        (self.requests, self.due) = (self.requests + 1, now + RETRY);
        NeighbourAction::Ask(self.port, self.address, self.mac)
    }
}

impl Clone for Neighbours {
    fn clone(&self) -> Self {
        let mut clone = Self::new();
        clone
            .entries
            .extend(self.entries.iter().map(|entry| Entry { waiting_buffers: 0, ..*entry }));
        clone.free.extend(&self.free);
        for (key, place) in self.index.iter(Duration::ZERO) {
            let inserted = clone.index.insert(*key, *place, Duration::ZERO);
            debug_assert!(inserted.is_ok(), "it has the same capacity");
        }
        clone
    }
}

impl std::fmt::Debug for Neighbours {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let entries = self.entries.iter().filter(|entry| entry.kind != Kind::Free);
        f.debug_map()
            .entries(entries.map(|entry| ((entry.port, entry.address), entry.mac)))
            .finish()
    }
}
