//! The request for one packet of any kind: chained, inline, tagged or to be segmented.

use pollmode_mbuf::header::{Header, Vlan, ether_type};
use pollmode_mbuf::{Flags, Mbuf};
use pollmode_txq::tso::Tso;

use super::layout::{
    Framing, HEADER, HEADER_LEN, INSERT_VLAN, L2_HEADER, MOST_UNITS, OPCODE, SEGMENT, SEGMENT_SIZE,
    SIZE, Unit, data_segment,
};

/// A tag goes after a frame's two addresses.
const ADDRESSES: usize = 12;

/// How one queue's requests are made.
pub(super) struct RequestFormat {
    /// `Connection` or `Ethernet`.
    pub(super) framing: Framing,
    pub(super) pair: u32,
    pub(super) key: u32,
    /// The bytes of every packet that are in its request.
    pub(super) inline_header: usize,
    /// The longest packet that is wholly in its request.
    pub(super) inline_whole: usize,
    /// The requests that the queue honours, besides those for checksums.
    pub(super) offloads: Flags,
    /// Whether the device takes a tag from the Ethernet segment.
    pub(super) inserts_vlan: bool,
}

/// A request, and what the device adds to its packet on the wire.
pub(super) struct Request<'a> {
    pub(super) units: &'a [Unit],
    pub(super) added_frames: usize,
    pub(super) added_bytes: usize,
}

impl RequestFormat {
    /// The units before the data segments, with so many bytes inline.
    pub(super) fn units_before_data(&self, inlined: usize) -> usize {
        if inlined == 0 {
            self.framing.units()
        } else {
            (HEADER + inlined).div_ceil(size_of::<Unit>())
        }
    }

    /// Makes in `units` the request at block `position`, for a packet that the queue admits.
    pub(super) fn make<'a>(
        &self,
        packet: &Mbuf,
        position: usize,
        units: &'a mut [Unit; MOST_UNITS],
    ) -> Option<Request<'a>> {
        let asked = packet.flags() & self.offloads;
        let tag = packet.vlan_to_insert().filter(|_| asked.contains(Flags::INSERT_VLAN));
        let tso = if asked.contains(Flags::SEGMENT) { Some(Tso::of(packet)?) } else { None };
        let copied = match tso {
            Some(tso) => tso.header_len,
            None if packet.len() <= self.inline_whole => packet.len(),
            None if tag.is_some() && !self.inserts_vlan => {
                self.inline_header.max(L2_HEADER - Vlan::LEN).min(packet.len())
            }
            None => self.inline_header.min(packet.len()),
        };
        let sums = tso.is_some() || packet.flags().contains(Flags::FILL_L4_CHECKSUM);
        units[..4].copy_from_slice(&self.framing.begin(self.pair, position, 0, &[0; _], sums).0);

        let (bytes, tag_len) = (units.as_flattened_mut(), tag.map_or(0, |_| Vlan::LEN));
        let mut put = |offset, word: u16| bytes[offset..][..2].copy_from_slice(&word.to_be_bytes());
        let inlined = if copied == 0 { 0 } else { copied + tag_len };
        put(HEADER_LEN, inlined as u16);
        put(SEGMENT_SIZE, tso.map_or(0, |tso| tso.segment_size));
        match tag {
            Some(tci) if copied == 0 => {
                put(HEADER_LEN, INSERT_VLAN);
                put(HEADER, tci);
            }
            Some(tci) => {
                put(HEADER + ADDRESSES, ether_type::VLAN);
                put(HEADER + ADDRESSES + 2, tci);
                let header = bytes.get_mut(HEADER..HEADER + inlined)?;
                packet.read_at(0, &mut header[..ADDRESSES]).ok()?;
                packet.read_at(ADDRESSES, &mut header[ADDRESSES + Vlan::LEN..]).ok()?;
            }
            None => packet.read_at(0, bytes.get_mut(HEADER..HEADER + inlined)?).ok()?,
        }

        let mut count = self.units_before_data(inlined);
        for bytes in packet.range(copied, packet.len() - copied).filter(|bytes| !bytes.is_empty()) {
            *units.get_mut(count)? =
                data_segment(bytes.as_ptr().expose_provenance(), bytes.len(), self.key);
            count += 1;
        }
        units[0][SIZE] = count as u8;
        if tso.is_some() {
            units[0][OPCODE] = SEGMENT;
        }
        let added_frames = tso.map_or(0, |tso| tso.frames - 1);
        Some(Request {
            units: &units[..count],
            added_frames,
            added_bytes: tag_len + added_frames * inlined,
        })
    }
}
