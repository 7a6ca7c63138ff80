//! The records of a pcap or pcapng file.

use std::ops::Range;
use std::time::Duration;

use pcap_file::Endianness;
use pcap_file::pcap::{PcapParseError, PcapParser, PcapTsResolution};
use pcap_file::pcapng::PcapNgParseError;
use pcap_file::pcapng::blocks::{ENHANCED_PACKET_BLOCK, PACKET_BLOCK, SIMPLE_PACKET_BLOCK};
use pcap_file::pcapng::{PcapNgParser, PcapNgState};

use super::link_type::LinkType;

const PCAPNG_MAGIC: [u8; 4] = [0x0a, 0x0d, 0x0d, 0x0a];
const PCAP_RECORD_HEADER: usize = 16;
/// A pcapng block's type and length.
const BLOCK_HEADER: usize = 8;

#[derive(Default)]
pub(super) enum Format {
    #[default]
    Undetected,
    Pcap(PcapParser),
    PcapNg(PcapNgParser),
}

/// One packet of a capture.
#[derive(Clone, Debug)]
pub(super) struct Packet {
    /// Where its captured bytes are, from the start of its record.
    pub(super) bytes: Range<usize>,
    pub(super) original_len: usize,
    pub(super) time: Option<Duration>,
    pub(super) link: LinkType,
}

#[derive(Debug)]
pub(super) enum Unreadable {
    /// The record needs at least this many bytes.
    Incomplete(usize),
    NotACapture,
    Damaged,
}

impl Format {
    /// Reads the record at the start of `bytes`. Returns its length, and its packet if it has one.
    #[inline]
    pub(super) fn next_record(
        &mut self,
        bytes: &[u8],
    ) -> Result<(usize, Option<Packet>), Unreadable> {
        let (rest, packet) = match self {
            Self::Undetected => (self.detect(bytes)?, None),
            Self::Pcap(parser) => {
                let (header, (rest, record)) = (parser.header(), parser.next_raw_packet(bytes)?);
                let unit =
                    if header.ts_resolution == PcapTsResolution::MicroSecond { 1000 } else { 1 };
                let packet = Packet {
                    bytes: PCAP_RECORD_HEADER..PCAP_RECORD_HEADER + record.data.len(),
                    original_len: record.orig_len as usize,
                    time: Some(Duration::from_nanos(
                        u64::from(record.ts_sec) * 1_000_000_000 + u64::from(record.ts_frac) * unit,
                    )),
                    link: header.datalink.into(),
                };
                (rest, Some(packet))
            }
            Self::PcapNg(parser) => {
                // Raw, because decoding a packet's options would allocate.
                let (rest, block) = parser.next_raw_block(bytes)?;
                let has_packet = matches!(
                    block.type_,
                    ENHANCED_PACKET_BLOCK | PACKET_BLOCK | SIMPLE_PACKET_BLOCK
                );
                let packet = has_packet.then(|| {
                    packet_block(parser.state(), block.type_, &block.body)
                        .ok_or(Unreadable::Damaged)
                });
                (rest, packet.transpose()?)
            }
        };
        Ok((bytes.len() - rest.len(), packet))
    }

    fn detect<'a>(&mut self, bytes: &'a [u8]) -> Result<&'a [u8], Unreadable> {
        let rest;
        (rest, *self) = if bytes.starts_with(&PCAPNG_MAGIC) {
            PcapNgParser::new(bytes).map(|(rest, parser)| (rest, Self::PcapNg(parser)))?
        } else {
            PcapParser::new(bytes).map(|(rest, parser)| (rest, Self::Pcap(parser)))?
        };
        Ok(rest)
    }

    /// The link type of all that is to come, if the format fixes one.
    pub(super) fn only_link(&self) -> Option<LinkType> {
        match self {
            Self::Pcap(parser) => Some(parser.header().datalink.into()),
            Self::Undetected | Self::PcapNg(_) => None,
        }
    }

    /// The link types of the interfaces that a pcapng section has described so far.
    pub(super) fn links(&self) -> impl Iterator<Item = LinkType> {
        let interfaces = if let Self::PcapNg(parser) = self { parser.interfaces() } else { &[] };
        interfaces.iter().map(|interface| interface.linktype.into())
    }
}

fn packet_block(state: &PcapNgState, kind: u32, body: &[u8]) -> Option<Packet> {
    let big_endian = state.endianness() == Endianness::Big;
    let word = |index: usize| {
        let bytes = *body.as_chunks().0.get(index)?;
        Some(if big_endian { u32::from_be_bytes(bytes) } else { u32::from_le_bytes(bytes) })
    };
    let interface_id = match kind {
        ENHANCED_PACKET_BLOCK => word(0)?,
        // The obsolete block has a 16-bit id, and then a drop count.
        PACKET_BLOCK => word(0)? >> if big_endian { 16 } else { 0 } & 0xffff,
        _ => 0,
    };
    let interface = state.interfaces().get(interface_id as usize)?;
    let (start, captured_len, original_len, time) = if kind == SIMPLE_PACKET_BLOCK {
        let limit = Some(interface.snaplen).filter(|&limit| limit > 0).unwrap_or(u32::MAX);
        (4, word(0)?.min(limit), word(0)?, None)
    } else {
        (20, word(3)?, word(4)?, state.decode_timestamp(interface_id, word(1)?, word(2)?).ok())
    };
    let end = Some(start + captured_len as usize).filter(|&end| end <= body.len())?;
    let bytes = BLOCK_HEADER + start..BLOCK_HEADER + end;
    Some(Packet {
        bytes,
        original_len: original_len as usize,
        time,
        link: interface.linktype.into(),
    })
}

impl From<PcapParseError> for Unreadable {
    fn from(error: PcapParseError) -> Self {
        match error {
            PcapParseError::IncompleteBuffer(needed, _) => Self::Incomplete(needed),
            // Raw records are not validated, so only the file's header can be invalid.
            PcapParseError::Validation(_) => Self::NotACapture,
        }
    }
}

impl From<PcapNgParseError> for Unreadable {
    fn from(error: PcapNgParseError) -> Self {
        match error {
            PcapNgParseError::IncompleteBuffer(needed, _) => Self::Incomplete(needed),
            _ => Self::Damaged,
        }
    }
}
