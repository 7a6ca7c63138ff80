//! Parsing a burst at once. A vector pass takes the common shapes, and the general parser the rest.

#[cfg(target_arch = "x86_64")]
mod avx2;
mod packed;
mod packet;

pub use packed::PackedLayout;
pub use packet::ParsedPacket;

use super::FlowKey;
use crate::{Burst, MAX_BURST, Mbuf};

/// The vector pass writes whole groups of this many rows, so it may write past the last packet's.
const LANES: usize = 8;
const ROWS: usize = MAX_BURST + LANES;

/// What parsing has found, with a row for each packet of a burst.
#[doc(hidden)]
pub struct ParseResults {
    keys: [FlowKey; ROWS],
    // The words of each `PackedLayout`.
    links: [u32; ROWS],
    networks: [u32; ROWS],
    ends: [u32; ROWS],
}

impl ParseResults {
    /// Room for a burst's results.
    #[cold]
    pub fn new() -> Box<Self> {
        let keys = [FlowKey::default(); ROWS];
        Box::new(Self { keys, links: [0; ROWS], networks: [0; ROWS], ends: [0; ROWS] })
    }

    /// Fills in the rows from `first` on.
    #[inline(never)]
    pub(crate) fn fill(&mut self, first: usize, packets: &mut [Mbuf]) {
        #[cfg(target_arch = "x86_64")]
        if avx2::fill(self, first, packets) {
            return;
        }
        (first..).zip(packets).for_each(|(row, packet)| self.fill_row(row, packet));
    }

    #[inline(never)]
    fn fill_row(&mut self, row: usize, packet: &mut Mbuf) {
        let (PackedLayout { link, network, end }, key) = PackedLayout::of(packet);
        (self.links[row], self.networks[row], self.ends[row]) = (link, network, end);
        self.keys[row] = key;
    }

    /// The key of each row. Those past the burst's last packet mean nothing.
    #[inline(always)]
    pub fn keys(&self) -> &[FlowKey] {
        &self.keys
    }

    /// The layout of the packet at `row`.
    #[inline(always)]
    pub fn layout(&self, row: usize) -> PackedLayout {
        let row = row % MAX_BURST;
        PackedLayout { link: self.links[row], network: self.networks[row], end: self.ends[row] }
    }
}

/// A burst whose packets have been parsed. [`Burst::parse`] gives one.
pub struct ParsedBurst<'a>(&'a mut Burst);

impl Burst {
    /// Finds each packet's headers and [key](FlowKey), and checks their lengths and IPv4's checksum.
    ///
    /// The burst remembers the result until its packets are changed or taken, so a second call is free, as is one
    /// after flow rules that parsed it and left it whole. A burst of your own allocates room for the result the first time.
    ///
    /// ```
    /// # use pollmode_mbuf::{Burst, Caches, Pool, PoolConfig, header::Frame};
    /// # let (pool, mut caches, mut burst) = (Pool::new(PoolConfig::new(64))?, Caches::default(), Burst::new(32));
    /// let frame = Frame::udp("192.0.2.1:5000".parse()?, "192.0.2.2:53".parse()?, b"query");
    /// burst.push(caches.of(&pool).alloc_frame(&frame).ok_or("the pool is empty")?).unwrap();
    /// assert_eq!(burst.parse().keys()[0].five_tuple().map(|flow| flow.destination.port()), Some(53));
    /// for mut packet in burst.parse().drain() {
    ///     assert!(!packet.has_bad_checksum() && packet.headers()?.take_hop());
    /// #   packet.headers()?.ipv4_mut().unwrap().protocol = 47;
    /// #   assert!(packet.headers()?.udp().is_none());
    /// }
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    #[inline]
    pub fn parse(&mut self) -> ParsedBurst<'_> {
        self.parse_new_packets();
        ParsedBurst(self)
    }
}

impl<'a> ParsedBurst<'a> {
    /// The key of each packet, to look up in a table.
    #[inline]
    pub fn keys(self) -> &'a [FlowKey] {
        let len = self.0.len();
        &self.0.parse_results().keys[..len]
    }

    /// Takes the packets one by one, from the front. Those that are not taken stay.
    #[inline]
    pub fn drain(self) -> impl Iterator<Item = ParsedPacket<'a>> {
        let (packets, results) = self.0.drain_parsed();
        packets.enumerate().map(|(row, packet)| ParsedPacket::new(packet, row, results))
    }

    /// The packets and what was found in them.
    #[doc(hidden)]
    #[inline]
    pub fn view(self) -> (&'a [Mbuf], &'a ParseResults) {
        (self.0, self.0.parse_results())
    }
}

impl std::fmt::Debug for ParsedBurst<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.fmt(f)
    }
}
