//! The bytes of a file: pcap or pcapng, plain or zstd.

use std::io;

use pcap_file::DataLink;
use pcap_file::pcapng::PcapNgWriter;
use pcap_file::pcapng::blocks::ENHANCED_PACKET_BLOCK;
use pcap_file::pcapng::blocks::interface_description::{
    InterfaceDescriptionBlock, InterfaceDescriptionOption, InterfaceTsResolution,
};

use super::spool::Records;
use super::zstd;
use crate::drivers::pcap::record_format::{RECORD_HEADER, file_header};

/// An enhanced packet block, without its packet.
const BLOCK_OVERHEAD: usize = 32;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Format {
    #[default]
    Pcap,
    Pcapng,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Encoding {
    pub(super) format: Format,
    pub(super) is_zstd: bool,
}

impl Encoding {
    /// `name` without the extensions that name an encoding, and that encoding.
    pub(super) fn split(name: &str) -> (&str, Self) {
        let (name, is_zstd) = name.strip_suffix(".zst").map_or((name, false), |rest| (rest, true));
        let (stem, format) = match name.strip_suffix(".pcapng") {
            Some(stem) => (stem, Format::Pcapng),
            None => (name.strip_suffix(".pcap").unwrap_or(name), Format::Pcap),
        };
        (stem, Self { format, is_zstd })
    }

    pub(super) fn extension(self) -> &'static str {
        match (self.format, self.is_zstd) {
            (Format::Pcap, false) => ".pcap",
            (Format::Pcap, true) => ".pcap.zst",
            (Format::Pcapng, false) => ".pcapng",
            (Format::Pcapng, true) => ".pcapng.zst",
        }
    }

    /// The bytes of a file that has only `header`.
    pub(super) fn begin(self, header: &[u8]) -> Vec<u8> {
        if self.is_zstd { zstd::first_piece(header) } else { header.to_vec() }
    }

    /// How many of the first `records` fit in `room` bytes, before compression.
    pub(super) fn fitting(self, records: Records<'_>, mut room: u64) -> usize {
        let is_as_long = self.keeps(records);
        if is_as_long && records.bytes.len() as u64 <= room {
            return records.len();
        }
        let lens = records.lens.iter().map(|len| len.record as usize);
        lens.map(|len| if is_as_long { len } else { block_len(len - RECORD_HEADER) })
            .take_while(|&len| room.checked_sub(len as u64).map(|left| room = left).is_some())
            .count()
    }

    /// Whether `records` are in its format already.
    fn keeps(self, records: Records<'_>) -> bool {
        self.format == Format::Pcap || records.are_blocks
    }

    /// The bytes of `records` in a file. They are made in `scratch`, unless they are as they should be.
    pub(super) fn encode<'a>(self, records: Records<'a>, scratch: &'a mut Vec<u8>) -> &'a [u8] {
        match (self.keeps(records), self.is_zstd) {
            (true, false) => return records.bytes,
            (true, true) => *scratch = zstd::piece(records.bytes),
            (false, is_zstd) => {
                scratch.clear();
                records.iter().for_each(|(header, packet)| add_block(header, packet, scratch));
                if is_zstd {
                    *scratch = zstd::piece(scratch);
                }
            }
        }
        scratch
    }
}

impl Format {
    pub(super) fn header(self, snaplen: u32) -> io::Result<Vec<u8>> {
        if self == Self::Pcap {
            return file_header(snaplen);
        }
        let options = vec![InterfaceDescriptionOption::IfTsResol(InterfaceTsResolution::NANO)];
        let interface =
            InterfaceDescriptionBlock { linktype: DataLink::ETHERNET, snaplen, options };
        let mut section = PcapNgWriter::new(Vec::new()).map_err(io::Error::other)?;
        section.write_pcapng_block(interface).map_err(io::Error::other)?;
        Ok(section.into_inner())
    }
}

fn block_len(captured: usize) -> usize {
    BLOCK_OVERHEAD + captured.next_multiple_of(4)
}

/// `pcap-file` writes blocks only through the writer that made the section's header, which outlives no file here.
fn add_block(
    [seconds, nanoseconds, captured, wire_len]: [u32; 4],
    packet: &[u8],
    to: &mut Vec<u8>,
) {
    let time = u64::from(seconds) * 1_000_000_000 + u64::from(nanoseconds);
    let (len, interface) = (block_len(packet.len()) as u32, 0);
    let header = [
        ENHANCED_PACKET_BLOCK,
        len,
        interface,
        (time >> 32) as u32,
        time as u32,
        captured,
        wire_len,
    ];
    to.extend_from_slice(header.map(u32::to_ne_bytes).as_flattened());
    to.extend_from_slice(packet);
    to.resize(to.len().next_multiple_of(4), 0);
    to.extend_from_slice(&len.to_ne_bytes());
}
