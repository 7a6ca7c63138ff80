//! One packet of a parsed burst.

use std::ops::{Deref, DerefMut};

use super::{PackedLayout, ParseResults};
use crate::header::{FlowKey, Headers, Malformed, PacketBytes};
use crate::{MAX_BURST, Mbuf};

/// A packet, with what [`Burst::parse`](crate::Burst::parse) found in it. It dereferences to its [`Mbuf`].
pub struct ParsedPacket<'a> {
    packet: Mbuf,
    position: usize,
    results: &'a ParseResults,
    /// Whether the packet has been lent out for changes, which may have moved its headers.
    is_changed: bool,
}

impl<'a> ParsedPacket<'a> {
    #[inline(always)]
    pub(super) fn new(packet: Mbuf, position: usize, results: &'a ParseResults) -> Self {
        Self { packet, position, results, is_changed: false }
    }

    /// Its place in the burst, from 0, which is also that of its answer from a table.
    #[inline(always)]
    pub fn position(&self) -> usize {
        self.position
    }

    /// The key that it had when the burst was parsed.
    #[inline(always)]
    pub fn key(&self) -> &'a FlowKey {
        &self.results.keys[self.position % MAX_BURST]
    }

    /// Whether it then had an IPv4 header whose checksum is wrong. A card's word that it is right is taken.
    #[inline(always)]
    pub fn has_bad_checksum(&self) -> bool {
        self.results.layout(self.position).has(PackedLayout::BAD_CHECKSUM)
    }

    /// What [`Mbuf::parse`] gives. The first call does not parse again, unless the packet has been changed.
    #[inline(always)]
    pub fn headers(&mut self) -> Result<Headers<PacketBytes<'_>>, Malformed> {
        let layout = if std::mem::replace(&mut self.is_changed, true) {
            PackedLayout::of(&mut self.packet).0
        } else {
            self.results.layout(self.position)
        };
        Ok(Headers { layout: layout.unpack()?, bytes: self.packet.borrow_bytes() })
    }

    /// The packet alone, to send or to keep.
    #[inline(always)]
    pub fn into_mbuf(self) -> Mbuf {
        self.packet
    }
}

impl Deref for ParsedPacket<'_> {
    type Target = Mbuf;

    #[inline(always)]
    fn deref(&self) -> &Mbuf {
        &self.packet
    }
}

impl DerefMut for ParsedPacket<'_> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Mbuf {
        self.is_changed = true;
        &mut self.packet
    }
}

impl std::fmt::Debug for ParsedPacket<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.packet.fmt(f)
    }
}
