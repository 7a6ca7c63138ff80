//! A `tx_pcap`: opening it, and choosing who writes it.

use std::io::{self, IsTerminal};
use std::path::Path;
use std::time::{Duration, Instant};

use super::direct::{DirectOutput, nonblocking};
use super::disk::{DiskOutput, Series, Settings, is_buffered};
use super::record_format::RecordFormat;
use super::writer::READER_TIMEOUT;
use super::{KEEP_TIME, SNAPLEN};
use crate::base::output_file::{OldContents, OutputFile, cannot_write};
use crate::base::paths;
use crate::driver::{Args, Handover, Host, Transmit};
use crate::{Counts, DropReason, Error, Result};

pub(super) enum Output {
    /// A thread writes it, so that a slow disk holds up no worker.
    Disk(DiskOutput),
    /// The worker writes it, so that it is complete after each burst. A pipe says when it is full.
    Direct(DirectOutput),
}

impl Output {
    /// Opens or creates the file, and locks it. What it holds stays until [`begin`](Self::begin).
    pub(super) fn open(name: &str, args: &Args, host: &Host) -> Result<Self> {
        if name == paths::STANDARD_STREAM && io::stdout().is_terminal() {
            return Err(Error::config("a capture is not for a terminal")
                .with_remedy("write a file, or pipe it as in `| tshark -r -`"));
        }
        let (path, clock) = (paths::output_path(Path::new(name)), host.clock());
        if let Some(series) = Series::of(args, path) {
            return DiskOutput::series(series, name, args, clock).map(Self::Disk);
        }
        let file = open_file(path, host.old_contents)?;
        let metadata = file.file().metadata().map_err(|error| cannot_write(path, error))?;
        if metadata.is_file() && is_buffered(args) {
            return DiskOutput::single(file, name, args, clock).map(Self::Disk);
        }
        let record_format = RecordFormat {
            snaplen: args.number(&SNAPLEN).unwrap_or_default(),
            keep_time: args.is_on(&KEEP_TIME),
            clock: clock.clone(),
        };
        DirectOutput::new(file, path, record_format).map(Self::Direct)
    }

    pub(super) fn queue(&mut self, handover: &Handover) -> Result<Box<dyn Transmit>> {
        Ok(match self {
            Self::Disk(disk) => Box::new(disk.queue(handover)?),
            Self::Direct(direct) => Box::new(direct.queue(handover)?),
        })
    }

    /// Empties the file or sets it aside, the first time. A restarted port goes on writing.
    pub(super) fn begin(&mut self) -> Result<()> {
        match self {
            Self::Disk(disk) => disk.begin(),
            Self::Direct(direct) => direct.begin(),
        }
    }

    pub(super) fn adjust(&mut self, settings: Settings) {
        if let Self::Disk(disk) = self {
            disk.adjust(settings);
        }
    }

    pub(super) fn is_down(&self) -> bool {
        match self {
            Self::Disk(disk) => disk.is_down(),
            Self::Direct(direct) => direct.is_down(),
        }
    }

    pub(super) fn counters(&self) -> Vec<(&'static str, u64)> {
        match self {
            Self::Disk(disk) => disk.counters(),
            Self::Direct(direct) => vec![("tx_unread_packets", direct.unread())],
        }
    }

    /// Fails if it can never be written again.
    pub(super) fn service(&mut self) -> Result<()> {
        match self {
            Self::Disk(disk) => disk.check(),
            Self::Direct(direct) => direct.service(),
        }
    }

    /// Ends it. Fails if the stopped port, whose transmit queues counted `sent`, lost packets to a fault of this
    /// output.
    pub(super) fn close(&mut self, sent: &Counts) -> Result<()> {
        let stopped = if self.is_down() { sent.dropped(DropReason::Stopped) } else { 0 };
        let (outage, unread) = match self {
            Self::Disk(disk) => {
                disk.close();
                disk.check()?;
                (disk.outage(), 0)
            }
            Self::Direct(direct) => {
                direct.close();
                (direct.outage(), direct.unread())
            }
        };
        let lost = unread
            + stopped
            + sent.dropped(DropReason::LinkDown)
            + sent.dropped(DropReason::DeviceError);
        match outage {
            Some(outage) if lost > 0 => Err(outage.about(format!("{lost} packets were lost"))),
            _ => Ok(()),
        }
    }
}

/// For a named pipe, this waits a while for a reader.
fn open_file(path: &Path, old: OldContents) -> Result<OutputFile> {
    if paths::is_standard_output(path)
        && let Some(stream) =
            OutputFile::standard_output(path).map_err(|error| cannot_write(path, error))?
    {
        return Ok(stream);
    }
    let deadline = Instant::now() + READER_TIMEOUT;
    loop {
        match OutputFile::open_with(path, nonblocking().create(true), old) {
            Err(error) if error.raw_os_error() != Some(libc::ENXIO) => {
                return Err(cannot_write(path, error));
            }
            Err(_) if Instant::now() < deadline => std::thread::sleep(Duration::from_millis(10)),
            Err(_) => {
                return Err(Error::runtime(format!("nobody reads `{}`", path.display()))
                    .with_remedy("start the pipe's reader first"));
            }
            Ok(file) => return Ok(file),
        }
    }
}
