//! Longest-prefix match, for IPv4 and IPv6.

mod allocator;
mod chunks;
mod node;
mod trie;
mod update;

use std::net::IpAddr;
use std::sync::{Arc, PoisonError};

use crossbeam::utils::CachePadded;
use ipnet::IpNet;
pub use node::MAX_NEXT_HOP;
use pollmode_mbuf::header::FlowKey;
use pollmode_mbuf::sync::{Mutex, MutexGuard};
use pollmode_mbuf::{MAX_BURST, MemoryError};
use trie::Trie;
use update::Updater;

/// The most routes in a [`RouteTable`].
pub const MAX_ROUTES: usize = 1 << 24;

/// Routes of both IP versions, each from a prefix to a next hop. That is a number of your choosing, such as a port or
/// an index into a list of gateways.
///
/// Clones share the routes, so a closure that captures one gives every worker its own handle. Any thread may add and
/// remove routes under traffic. A lookup takes no lock, and gives each address its answer from before a change or
/// from after it. Changes take turns, and may allocate.
///
/// The table starts at 2 MiB and grows by as much at a time, on hugepages while the host has any. It keeps the memory
/// of routes that were removed, for later ones.
///
/// ```
/// # use pollmode_lookup::RouteTable;
/// let routes = RouteTable::new()?;
/// routes.insert("10.0.0.0/8".parse()?, 1)?;
/// routes.insert("10.1.0.0/16".parse()?, 2)?;
/// assert_eq!(routes.find("10.1.2.3".parse()?), Some(2));
/// routes.remove("10.1.0.0/16".parse()?);
/// assert_eq!(routes.find("10.1.2.3".parse()?), Some(1));
/// assert_eq!(routes.find("2001:db8::1".parse()?), None);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct RouteTable {
    shared: Arc<Shared>,
    /// What the last lookup through this handle found.
    next_hops: Vec<Option<u32>>,
}

struct Shared {
    trie: Trie,
    limit: usize,
    updater: CachePadded<Mutex<Updater>>,
}

/// Why a route could not be added, or a table made. The routes are as they were.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum RouteError {
    /// The prefix's address has bits set past its length.
    #[error("`{0}` has bits set past its length; the prefix that holds it is `{network}`", network = .0.trunc())]
    HostBits(IpNet),
    /// The next hop is above [`MAX_NEXT_HOP`].
    #[error("next hop {0} is above {MAX_NEXT_HOP}; number the next hops from 0")]
    NextHop(u32),
    /// The table has as many routes as its limit allows.
    #[error("the table is full, with its limit of {0} routes; remove some first")]
    Full(usize),
    /// The limit is above [`MAX_ROUTES`].
    #[error("a table cannot have {0} routes; the most is {MAX_ROUTES}")]
    Limit(usize),
    /// The table has grown to 4 GiB.
    #[error(
        "the table has grown to its limit of 4 GiB; remove long prefixes that are far from all others"
    )]
    TooManyNodes,
    /// The host has no more memory.
    #[error(
        "the host has no memory for a route table to grow by 2 MiB; free some, or use fewer routes"
    )]
    Memory(#[source] MemoryError),
}

impl RouteTable {
    /// An empty table for up to [`MAX_ROUTES`].
    pub fn new() -> Result<Self, RouteError> {
        Self::with_limit(MAX_ROUTES)
    }

    /// An empty table that refuses more than `limit` routes.
    pub fn with_limit(limit: usize) -> Result<Self, RouteError> {
        if limit > MAX_ROUTES {
            return Err(RouteError::Limit(limit));
        }
        let trie = Trie::new().map_err(RouteError::Memory)?;
        Ok(Self::handle_of(Arc::new(Shared {
            trie,
            limit,
            updater: Mutex::new(Updater::new()).into(),
        })))
    }

    /// The next hop of the longest prefix that holds each key's destination. A packet that is not IP has none.
    #[inline]
    pub fn lookup(&mut self, keys: &[FlowKey]) -> &[Option<u32>] {
        self.lookup_by(keys, |key| (key.family, &key.destination))
    }

    /// Likewise for each key's source, as a check of the reverse path or a list of blocked networks needs.
    #[inline]
    pub fn lookup_sources(&mut self, keys: &[FlowKey]) -> &[Option<u32>] {
        self.lookup_by(keys, |key| (key.family, &key.source))
    }

    /// Likewise for one address. This waits for each cache miss in turn, so [look up](Self::lookup) packets.
    pub fn find(&self, address: IpAddr) -> Option<u32> {
        let (address, mut next_hop) = ([FlowKey::address(address)], [None]);
        self.shared.trie.lookup(&address, |(family, bytes)| (*family, bytes), &mut next_hop);
        next_hop[0]
    }

    /// Adds a route, or changes its next hop and returns the old one. A worker that finds the route also sees all that
    /// this thread had published before.
    pub fn insert(&self, prefix: IpNet, next_hop: u32) -> Result<Option<u32>, RouteError> {
        let (Shared { trie, limit, .. }, mut updater) = (&*self.shared, self.updater());
        if prefix != prefix.trunc() {
            Err(RouteError::HostBits(prefix))
        } else if next_hop > MAX_NEXT_HOP {
            Err(RouteError::NextHop(next_hop))
        } else if updater.routes.len() == *limit && !updater.routes.contains_key(&prefix) {
            Err(RouteError::Full(*limit))
        } else {
            updater.insert(trie, prefix, next_hop)
        }
    }

    /// Removes the route for just this prefix, and returns its next hop.
    pub fn remove(&self, prefix: IpNet) -> Option<u32> {
        self.updater().remove(&self.shared.trie, prefix)
    }

    /// The next hop of the route for just this prefix. It waits for a change that is under way.
    pub fn get(&self, prefix: IpNet) -> Option<u32> {
        self.updater().routes.get(&prefix).copied()
    }

    /// Every route, in the order of their prefixes.
    pub fn routes(&self) -> Vec<(IpNet, u32)> {
        let mut routes: Vec<_> =
            self.updater().routes.iter().map(|(&net, &hop)| (net, hop)).collect();
        routes.sort_unstable();
        routes
    }

    /// How many routes there are.
    pub fn len(&self) -> usize {
        self.updater().routes.len()
    }

    /// Whether there is no route.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The bytes that it takes.
    pub fn memory(&self) -> usize {
        self.updater().memory()
    }

    #[inline(never)]
    fn lookup_by(
        &mut self,
        keys: &[FlowKey],
        address: impl Fn(&FlowKey) -> (u8, &[u8; 16]),
    ) -> &[Option<u32>] {
        self.next_hops.resize(self.next_hops.len().max(keys.len()), None);
        let next_hops = &mut self.next_hops[..keys.len()];
        self.shared.trie.lookup(keys, address, next_hops);
        next_hops
    }

    fn handle_of(shared: Arc<Shared>) -> Self {
        Self { shared, next_hops: vec![None; MAX_BURST] }
    }

    fn updater(&self) -> MutexGuard<'_, Updater> {
        self.shared.updater.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Clone for RouteTable {
    fn clone(&self) -> Self {
        Self::handle_of(Arc::clone(&self.shared))
    }
}

impl std::fmt::Debug for RouteTable {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("RouteTable").field("routes", &self.len()).finish_non_exhaustive()
    }
}
