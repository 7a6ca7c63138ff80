//! A series for `pollmode capture`, which makes its own pcapng blocks, and may wait for the disk.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::encoding::{Encoding, Format};
use super::files::Files;
use super::settings::{Retention, Rotation, check_series_name};
use super::spool::{COMPRESSED_DELAY_MS, Lens, Records};
use super::writer::Report;
use super::{Series, Settings};
use crate::base::output_file::cannot_write;
use crate::drivers::pcap::record_format::LONGEST_RECORD;
use crate::{Clock, Error, Result};

/// What each file leaves free for its last block.
const TRAILER_ROOM: u64 = 128;

/// The limits of a [`Recorder`], which mean what the arguments of `net_pcap` do.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct RecorderLimits {
    pub rotate_size: Option<u64>,
    pub rotate_interval: Option<Duration>,
    pub max_files: Option<u64>,
    pub max_total_size: Option<u64>,
}

/// Rotating pcapng files that only their owner can read.
pub struct Recorder {
    name: PathBuf,
    files: Files,
    report: Arc<Report>,
    /// The blocks that have yet to be written.
    bytes: Vec<u8>,
    lens: Vec<Lens>,
    /// The least time between two writes, and when the last was.
    delay: Duration,
    written_at: Instant,
    packets: u64,
}

impl Recorder {
    /// Takes over the series `name`. Each file begins with the blocks in `header`.
    pub fn open(name: &Path, limits: RecorderLimits, header: Vec<u8>) -> Result<Self> {
        let text = name.to_string_lossy();
        check_series_name(&text, "-w ", "-C and -G")?;
        let size = limits.rotate_size.or(limits.max_total_size);
        let encoding = Encoding { format: Format::Pcapng, ..Encoding::split(&text).1 };
        let settings = Settings {
            encoding,
            rotation: Rotation {
                size: size.map(|size| size.saturating_sub(TRAILER_ROOM)),
                interval: limits.rotate_interval,
            },
            retention: Retention { files: limits.max_files, bytes: limits.max_total_size },
            snaplen: 0,
            keep_time: true,
        };
        let report = Arc::default();
        let files = Files::series(Series::new(name), settings, Clock::system())
            .map(|files| files.for_capture(header))
            .and_then(|mut files| files.begin(&report).map(|()| files));
        Ok(Self {
            name: name.to_owned(),
            files: files.map_err(|error| cannot_write(name, error))?,
            report,
            bytes: Vec::new(),
            lens: Vec::new(),
            delay: Duration::from_millis(
                if encoding.is_zstd { COMPRESSED_DELAY_MS } else { 0 }.into(),
            ),
            written_at: Instant::now(),
            packets: 0,
        })
    }

    /// Adds the block of a packet.
    pub fn add(&mut self, block: &[u8]) -> Result<()> {
        if self.bytes.len() + block.len() > LONGEST_RECORD {
            self.write()?;
        }
        self.bytes.extend_from_slice(block);
        self.lens.push(Lens { record: block.len() as u32, packet: 0 });
        Ok(())
    }

    /// Sets the block with which files end from now on.
    pub fn set_trailer(&mut self, block: Vec<u8>) {
        self.files.trailer = block;
    }

    /// Writes what is due, and finishes a file whose time is up. Call it often.
    pub fn flush(&mut self) -> Result<()> {
        let is_up = |files: &Files| files.time_left() == Some(Duration::ZERO);
        if is_up(&self.files) || self.written_at.elapsed() >= self.delay {
            self.write()?;
        }
        if is_up(&self.files) {
            self.files.finish();
        }
        self.report.check()
    }

    /// After a failure, what was not written is dropped.
    fn write(&mut self) -> Result<()> {
        let mut rest =
            Records { bytes: &self.bytes, lens: &self.lens, snaplen: 0, are_blocks: true };
        let mut outcome: io::Result<()> = Ok(());
        while rest.len() > 0 && outcome.is_ok() {
            let mut count = 0;
            outcome = self.files.write(rest, &mut count);
            (rest, self.packets) = (rest.split_at(count).1, self.packets + count as u64);
            self.written_at = Instant::now();
        }
        self.bytes.clear();
        self.lens.clear();
        outcome.map_err(|error| cannot_write(&self.name, error))
    }

    /// Finishes the last file. Returns how many packets were written, and any failure.
    pub fn close(mut self) -> (u64, Option<Error>) {
        let outcome = self.write();
        self.files.finish();
        drop(self.files);
        (self.packets, outcome.and(self.report.check()).err())
    }
}
