//! A transmit queue that writes a pcap file, with nanosecond stamps.
//!
//! Each burst is written at once, so the file is complete between any two bursts. A packet counts as
//! sent when its whole record has been written.

use std::fs::{File, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use pcap_file::Endianness;
use pcap_file::pcap::{PcapHeader, PcapTsResolution};

use super::LONGEST_PACKET;
use crate::driver::{Lease, Ledger, Transmit};
use crate::error::Attempt;
use crate::{Burst, Caches, Clock, DropReason, Error, Mbuf, Result};

const RECORD_HEADER: usize = 16;
const BUFFER_SIZE: usize = RECORD_HEADER + LONGEST_PACKET;
/// How long to wait for a pipe's reader to come, or to take the end of a record.
const READER_PATIENCE: Duration = Duration::from_secs(3);

#[derive(Clone)]
pub(super) struct Stamping {
    pub(super) snaplen: u32,
    /// Write the time that a packet carries, where it has one, and not the time of sending.
    pub(super) keep_time: bool,
    pub(super) clock: Clock,
}

/// Whether writing has failed.
pub(super) struct Outcome {
    path: String,
    error: OnceLock<io::Error>,
}

impl Outcome {
    pub(super) fn check(&self) -> Result<()> {
        let Some(error) = self.error.get() else { return Ok(()) };
        Err(error
            .raw_os_error()
            .map_or_else(|| io::Error::other(error.to_string()), io::Error::from_raw_os_error))
        .or_cannot(format!("write `{}`", self.path))
    }
}

pub(super) struct Writer {
    file: File,
    stamping: Stamping,
    outcome: Arc<Outcome>,
    /// Records on their way out. It never grows.
    buffer: Vec<u8>,
    /// How much of the buffer has been written, and how much of that is whole records, now counted.
    written: usize,
    counted: usize,
    /// The length of the file's header and whole records; 0 until it is begun.
    whole_len: u64,
}

impl Writer {
    /// Opens or creates the file, but leaves what it holds until [`begin`](Self::begin).
    pub(super) fn open(path: &str, stamping: Stamping) -> Result<(Self, Arc<Outcome>)> {
        let deadline = Instant::now() + READER_PATIENCE;
        let file = loop {
            match OpenOptions::new()
                .write(true)
                .create(true)
                .truncate(false)
                .custom_flags(libc::O_NONBLOCK)
                .open(path)
            {
                Err(error) if error.raw_os_error() != Some(libc::ENXIO) => {
                    break Err(error).or_cannot(format!("create `{path}`"))?;
                }
                Err(_) if Instant::now() < deadline => {
                    std::thread::sleep(Duration::from_millis(10));
                }
                Err(_) => {
                    return Err(Error::runtime(format!("nobody reads `{path}`"))
                        .with_remedy("start the pipe's reader first"));
                }
                Ok(file) => break file,
            }
        };
        let outcome = Arc::new(Outcome { path: path.to_owned(), error: OnceLock::new() });
        let buffer = Vec::with_capacity(BUFFER_SIZE);
        Ok((
            Self {
                file,
                stamping,
                outcome: Arc::clone(&outcome),
                buffer,
                written: 0,
                counted: 0,
                whole_len: 0,
            },
            outcome,
        ))
    }

    /// Empties the file and writes its header, the first time. A restarted port goes on writing.
    pub(super) fn begin(&mut self) -> Result<()> {
        if self.whole_len > 0 {
            return Ok(());
        }
        let header = PcapHeader {
            snaplen: self.stamping.snaplen,
            ts_resolution: PcapTsResolution::NanoSecond,
            endianness: Endianness::native(),
            ..PcapHeader::default()
        };
        let mut begin = || {
            if self.file.metadata()?.is_file() {
                self.file.set_len(0)?;
            }
            let mut bytes = Vec::new();
            header.write_to(&mut bytes).map_err(io::Error::other)?;
            self.file.write_all(&bytes).map(|()| bytes.len() as u64)
        };
        self.whole_len = begin().or_cannot(format!("write `{}`", self.outcome.path))?;
        Ok(())
    }

    /// Adds a record to the buffer, if there is room.
    fn append(&mut self, packet: &Mbuf, now: Duration) -> bool {
        let captured = packet.len().min(self.stamping.snaplen as usize);
        if self.buffer.len() + RECORD_HEADER + captured > BUFFER_SIZE {
            return false;
        }
        let time = packet.time().filter(|_| self.stamping.keep_time).unwrap_or(now);
        let seconds = u32::try_from(time.as_secs()).unwrap_or(u32::MAX);
        let header = [seconds, time.subsec_nanos(), captured as u32, packet.len() as u32]
            .map(u32::to_ne_bytes);
        self.buffer.extend_from_slice(header.as_flattened());
        packet.range(0, captured).for_each(|bytes| self.buffer.extend_from_slice(bytes));
        true
    }

    /// Writes what is in the buffer. Returns `false` if a pipe has no room for it yet.
    fn flush(&mut self, ledger: &Ledger) -> bool {
        while self.written < self.buffer.len() {
            match self.file.write(&self.buffer[self.written..]) {
                Ok(0) => self.fail(io::ErrorKind::WriteZero.into(), ledger),
                Ok(count) => self.count_written(count, ledger),
                Err(error)
                    if matches!(
                        error.kind(),
                        io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted
                    ) =>
                {
                    return false;
                }
                Err(error) => self.fail(error, ledger),
            }
        }
        self.buffer.clear();
        (self.written, self.counted) = (0, 0);
        true
    }

    fn count_written(&mut self, count: usize, ledger: &Ledger) {
        self.written += count;
        for (record_len, packet_len) in records(&self.buffer[self.counted..self.written]) {
            ledger.passed(1, packet_len);
            self.counted += record_len;
            self.whole_len += record_len as u64;
        }
    }

    #[cold]
    fn fail(&mut self, error: io::Error, ledger: &Ledger) {
        ledger.dropped(DropReason::DeviceError, records(&self.buffer[self.counted..]).count());
        self.written = self.buffer.len();
        // Leave no half record behind. A pipe or a device cannot be cut, and need not be.
        let _ = self.file.set_len(self.whole_len);
        self.outcome.error.get_or_init(|| error);
    }
}

/// The length of each whole record in `bytes`, and that of its packet.
fn records(mut bytes: &[u8]) -> impl Iterator<Item = (usize, usize)> {
    std::iter::from_fn(move || {
        let [_, _, captured, original] =
            bytes.as_chunks().0.first_chunk()?.map(|word| u32::from_ne_bytes(word) as usize);
        bytes = bytes.get(RECORD_HEADER + captured..)?;
        Some((RECORD_HEADER + captured, original))
    })
}

impl Transmit for Lease<Writer> {
    fn transmit(&mut self, burst: &mut Burst, caches: &mut Caches, ledger: &Ledger) {
        let writer = &mut **self;
        let now = writer.stamping.clock.now();
        while writer.flush(ledger) && !burst.is_empty() {
            if writer.outcome.error.get().is_some() {
                ledger.dropped_packets(DropReason::DeviceError, burst);
                return caches.free(burst);
            }
            let appended = burst.iter().take_while(|packet| writer.append(packet, now)).count();
            caches.free_front(burst, appended);
        }
    }

    fn reap(&mut self, _: &mut Caches, ledger: &Ledger) -> bool {
        !self.flush(ledger)
    }

    fn close(&mut self, ledger: &Ledger) {
        let writer = &mut **self;
        let mut unsent = records(&writer.buffer[writer.counted..]);
        let begun = if writer.written > writer.counted { unsent.next() } else { None };
        ledger.dropped(DropReason::Stopped, unsent.count());
        writer.buffer.truncate(writer.counted + begun.map_or(0, |(record_len, _)| record_len));

        // A pipe's reader has half a record, and needs the rest.
        let deadline = Instant::now() + READER_PATIENCE;
        while !writer.flush(ledger) {
            if Instant::now() > deadline {
                return writer.fail(
                    io::Error::other("its reader stopped in the middle of a packet"),
                    ledger,
                );
            }
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}
