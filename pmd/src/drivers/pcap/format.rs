//! The records of a pcap or pcapng file.

use std::ops::Range;
use std::time::Duration;

use pcap_file::pcap::{PcapParseError, PcapParser, PcapTsResolution};

use super::link_type::LinkType;
use super::pcapng::{self, Section};

const PCAP_RECORD_HEADER: usize = 16;

#[derive(Default)]
pub(super) enum Format {
    #[default]
    Undetected,
    Pcap(PcapParser),
    PcapNg(Section),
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
        match self {
            Self::Undetected if bytes.starts_with(&pcapng::MAGIC) => {
                *self = Self::PcapNg(Section::new());
                Ok((0, None))
            }
            Self::Undetected => {
                let (rest, parser) = PcapParser::new(bytes)?;
                *self = Self::Pcap(parser);
                Ok((bytes.len() - rest.len(), None))
            }
            Self::Pcap(parser) => {
                record(parser, bytes).map(|packet| (packet.bytes.end, Some(packet)))
            }
            Self::PcapNg(section) => section.next_block(bytes),
        }
    }

    /// The whole record at the start of `bytes`, in a format where looking changes nothing. It ends with its packet.
    #[inline(always)]
    pub(super) fn peek(&self, bytes: &[u8]) -> Option<Packet> {
        let Self::Pcap(parser) = self else { return None };
        record(parser, bytes).ok()
    }

    /// Prepares for the file's first bytes again. To pcapng, those are just another section.
    pub(super) fn rewind(&mut self) {
        if let Self::Pcap(_) = self {
            *self = Self::Undetected;
        }
    }

    /// The link type of all that is to come, if the format fixes one.
    pub(super) fn only_link(&self) -> Option<LinkType> {
        match self {
            Self::Pcap(parser) => Some(u32::from(parser.header().datalink).into()),
            Self::Undetected | Self::PcapNg(_) => None,
        }
    }

    /// The link type of the interface that a pcapng section described last.
    pub(super) fn newest_link(&self) -> Option<LinkType> {
        match self {
            Self::PcapNg(section) => section.newest_link(),
            Self::Undetected | Self::Pcap(_) => None,
        }
    }
}

#[inline(always)]
fn record(parser: &PcapParser, bytes: &[u8]) -> Result<Packet, Unreadable> {
    let (header, (_, record)) = (parser.header(), parser.next_raw_packet(bytes)?);
    let unit = if header.ts_resolution == PcapTsResolution::MicroSecond { 1000 } else { 1 };
    let nanos = u64::from(record.ts_sec) * 1_000_000_000 + u64::from(record.ts_frac) * unit;
    let packet = Packet {
        bytes: PCAP_RECORD_HEADER..PCAP_RECORD_HEADER + record.data.len(),
        original_len: record.orig_len as usize,
        time: Some(Duration::from_nanos(nanos)),
        link: u32::from(header.datalink).into(),
    };
    Ok(packet)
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzz_captures() {
        let words =
            |words: &[u32]| words.iter().flat_map(|word| word.to_le_bytes()).collect::<Vec<_>>();
        let block = |kind, body: &[u32]| {
            let len = 12 + 4 * body.len() as u32;
            words(&[&[kind, len], body, &[len]].concat())
        };
        let old = words(&[0xa1b2_c3d4, 0x4_0002, 0, 0, 65535, 1, 1, 2, 8, 8, 7, 7]);
        let new = [
            block(0x0a0d_0d0a, &[0x1a2b_3c4d, 1, !0, !0]),
            // With a resolution, an offset and an FCS length.
            block(1, &[1, 65535, 0x1_0009, 9, 0x8_000e, 5, 0, 0x1_000d, 4, 0]),
            block(6, &[0, 1, 2, 8, 8, 7, 7, 0x4_0002, 1, 0]),
            block(3, &[8, 7, 7]),
            block(2, &[0, 1, 2, 8, 8, 7, 7]),
        ];
        pollmode_fuzz::bytes(20_000, [old, new.concat()], |mut bytes| {
            let mut format = Format::default();
            loop {
                match format.next_record(bytes) {
                    Ok((len, packet)) => {
                        assert!(
                            packet.is_none_or(|packet| bytes[..len].get(packet.bytes).is_some())
                        );
                        bytes = &bytes[len..];
                    }
                    Err(Unreadable::Incomplete(needed)) => break assert!(needed > 0),
                    Err(_) => break,
                }
            }
        });
    }
}
