//! Packets as the records of a pcap file, with nanosecond stamps.

use std::io;
use std::time::Duration;

use pcap_file::Endianness;
use pcap_file::pcap::{PcapHeader, PcapTsResolution};

use super::LONGEST_PACKET;
use crate::{Clock, Mbuf};

pub(super) const RECORD_HEADER: usize = 16;
pub(super) const LONGEST_RECORD: usize = RECORD_HEADER + LONGEST_PACKET;

#[derive(Clone)]
pub(super) struct RecordFormat {
    pub(super) snaplen: u32,
    /// Write the time that a packet carries, where it has one, and not the time of sending.
    pub(super) keep_time: bool,
    pub(super) clock: Clock,
}

impl RecordFormat {
    /// Adds a record to `buffer` and returns its length, unless that would pass [`LONGEST_RECORD`].
    #[inline]
    pub(super) fn append(
        &self,
        packet: &Mbuf,
        now: Duration,
        buffer: &mut Vec<u8>,
    ) -> Option<usize> {
        let captured = packet.len().min(self.snaplen as usize);
        if buffer.len() + RECORD_HEADER + captured > LONGEST_RECORD {
            return None;
        }
        let time = packet.time().filter(|_| self.keep_time).unwrap_or(now);
        let seconds = u32::try_from(time.as_secs()).unwrap_or(u32::MAX);
        let header = [seconds, time.subsec_nanos(), captured as u32, packet.wire_len() as u32]
            .map(u32::to_ne_bytes);
        buffer.extend_from_slice(header.as_flattened());
        packet.range(0, captured).for_each(|bytes| buffer.extend_from_slice(bytes));
        Some(RECORD_HEADER + captured)
    }
}

pub(super) fn file_header(snaplen: u32) -> io::Result<Vec<u8>> {
    let header = PcapHeader {
        snaplen,
        ts_resolution: PcapTsResolution::NanoSecond,
        endianness: Endianness::native(),
        ..PcapHeader::default()
    };
    let mut bytes = Vec::new();
    header.write_to(&mut bytes).map_err(io::Error::other)?;
    Ok(bytes)
}
