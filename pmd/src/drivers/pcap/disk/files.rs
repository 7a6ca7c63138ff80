//! Putting records into the file that is open, and going on to the next one of a series.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::sync::Arc;
use std::time::Duration;

use super::encoding::Encoding;
use super::finisher::{Finisher, Job};
use super::series::Member;
use super::spool::{Lens, Records};
use super::writer::Report;
use super::{Series, Settings, zstd};
use crate::Clock;
use crate::base::output_file::{FileKind, OldContents, OutputFile};
use crate::driver::FileSeries;

/// A file that is valid after each call: it has a header and whole records, or nothing.
struct OpenFile {
    output: OutputFile,
    encoding: Encoding,
    snaplen: u32,
    /// Its header, if that is not the usual one.
    header: Option<Vec<u8>>,
    len: u64,
    has_packets: bool,
    /// Whether its zstd frame lacks an end. Even overwriting a byte can fail on a full disk.
    is_open_ended: bool,
    /// The length of what last did not fit, for which there must be room before writing goes on.
    refused_len: u64,
    /// In a series, its name, and the steady time at which it was begun.
    place: Option<(Member, Duration)>,
}

impl OpenFile {
    fn new(
        output: OutputFile,
        encoding: Encoding,
        snaplen: u32,
        place: Option<(Member, Duration)>,
    ) -> Self {
        Self {
            output,
            encoding,
            snaplen,
            header: None,
            len: 0,
            has_packets: false,
            is_open_ended: false,
            refused_len: 0,
            place,
        }
    }

    fn write_header_once(&mut self) -> io::Result<()> {
        if self.len > 0 {
            return Ok(());
        }
        let usual = self.encoding.format.header(self.snaplen)?;
        let header = self.encoding.begin(self.header.as_ref().unwrap_or(&usual));
        self.append(&header, |_| (0, header.len()))
    }

    /// Appends `bytes`, which are the encoded `records`, and counts in `written` those that are in the file.
    fn write(&mut self, bytes: &[u8], records: Records<'_>, written: &mut usize) -> io::Result<()> {
        let (encoding, mut whole) = (self.encoding, 0);
        let outcome = if encoding.is_zstd {
            self.extend_frame(bytes)
        } else {
            self.append(bytes, |taken| {
                whole = encoding.fitting(records, taken as u64);
                let len_of =
                    |count| encoding.encode(records.split_at(count).0, &mut Vec::new()).len();
                (len_of(whole), len_of(whole + 1) - len_of(whole))
            })
        };
        if outcome.is_ok() {
            whole = records.len();
        }
        *written += whole;
        self.has_packets |= whole > 0;
        outcome
    }

    fn extend_frame(&mut self, piece: &[u8]) -> io::Result<()> {
        // Writing a byte into a file that was emptied would fill it up with zeros.
        if self.output.file().metadata()?.len() != self.len {
            return Err(io::Error::new(io::ErrorKind::StorageFull, "something has shortened it"));
        }
        zstd::mark_end(self.output.file(), self.len, false)?;
        let outcome = self.append(piece, |_| (0, piece.len()));
        self.is_open_ended =
            outcome.is_err() && zstd::mark_end(self.output.file(), self.len, true).is_err();
        outcome
    }

    /// If only some of the `bytes` are taken, `cut` says how many of those to keep, and how long the next piece is.
    fn append(
        &mut self,
        bytes: &[u8],
        cut: impl FnOnce(usize) -> (usize, usize),
    ) -> io::Result<()> {
        let mut taken = 0;
        while taken < bytes.len() {
            let error = match self.output.file().write(&bytes[taken..]) {
                Ok(0) => io::ErrorKind::WriteZero.into(),
                Ok(count) => {
                    taken += count;
                    continue;
                }
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                Err(error) => error,
            };
            let (kept, next) = cut(taken);
            (self.len, self.refused_len) = (self.len + kept as u64, next as u64);
            // If this fails, the file is no longer intact, and is not written again.
            let _ = self.output.cut_to(self.len);
            return Err(error);
        }
        self.len += taken as u64;
        Ok(())
    }
}

/// What only a series has.
struct Rotor {
    series: Series,
    /// The time in the latest name.
    newest: Duration,
    /// The permissions of a new file.
    mode: u32,
    finisher: Option<Finisher>,
    /// Declared last, so that it is held until every file is finished.
    _lock: Lock,
}

/// Keeps other writers out of a series, whose files they would take for those of a run that was killed.
struct Lock {
    path: std::path::PathBuf,
    file: OutputFile,
}

impl Drop for Lock {
    fn drop(&mut self) {
        // One that holds anything is somebody else's.
        if self.file.is_intact(0) {
            // An empty file that stays does no harm.
            let _ = fs::remove_file(&self.path);
        }
    }
}

pub(super) struct Files {
    /// A series has none until a packet comes, so that it makes no empty files.
    open: Option<OpenFile>,
    rotor: Option<Rotor>,
    settings: Settings,
    /// What each file begins with in place of the usual header.
    header: Option<Vec<u8>>,
    /// A pcapng block that each file ends with, or nothing.
    pub(super) trailer: Vec<u8>,
    scratch: Vec<u8>,
    clock: Clock,
}

impl Files {
    fn new(open: Option<OpenFile>, rotor: Option<Rotor>, settings: Settings, clock: Clock) -> Self {
        Self {
            open,
            rotor,
            settings,
            header: None,
            trailer: Vec::new(),
            scratch: Vec::new(),
            clock,
        }
    }

    pub(super) fn single(output: OutputFile, settings: Settings, clock: Clock) -> Self {
        let open = Some(OpenFile::new(output, settings.encoding, settings.snaplen, None));
        Self::new(open, None, settings, clock)
    }

    /// Locks the series, and changes none of its files.
    pub(super) fn series(series: Series, settings: Settings, clock: Clock) -> io::Result<Self> {
        let path = series.lock_path();
        let file =
            OutputFile::open_with(&path, File::options().create(true), OldContents::Overwrite)?;
        let lock = Lock { path, file };
        // A folder that cannot be listed fails the start, and not the first rotation.
        series.members()?;
        let rotor =
            Rotor { series, newest: Duration::ZERO, mode: 0o666, finisher: None, _lock: lock };
        Ok(Self::new(None, Some(rotor), settings, clock))
    }

    /// A series whose files are their owner's alone, and begin with `header`.
    pub(super) fn for_capture(mut self, header: Vec<u8>) -> Self {
        self.rotor.iter_mut().for_each(|rotor| rotor.mode = 0o600);
        Self { header: Some(header), ..self }
    }

    /// What kind of file it writes.
    pub(super) fn kind(&self) -> FileKind {
        self.open.as_ref().map_or(FileKind::Regular, |file| file.output.kind())
    }

    /// Empties a single file or sets it aside, or takes over what earlier runs have left of a series.
    pub(super) fn begin(&mut self, report: &Arc<Report>) -> io::Result<()> {
        if let Some(rotor) = &mut self.rotor {
            let mut members = rotor.series.members()?;
            rotor.newest = members.last().map_or(Duration::ZERO, |member| member.time);
            members.retain(|member| !member.is_finished);
            let (series, retention) = (rotor.series.clone(), self.settings.retention);
            rotor.finisher = Some(Finisher::spawn(series, retention, members, Arc::clone(report))?);
        }
        self.open
            .iter_mut()
            .try_for_each(|file| file.output.begin().and_then(|()| file.write_header_once()))
    }

    /// The open file of a series keeps its encoding, and is finished if that is not the new one.
    pub(super) fn adjust(&mut self, settings: Settings) {
        let old = std::mem::replace(&mut self.settings, settings);
        if old.retention != settings.retention {
            self.hand_over(Job::Retain(settings.retention));
        }
        if old.encoding != settings.encoding {
            self.finish();
        }
    }

    /// Writes at least one of `records`, or fails. Counts in `written` those that are in a file.
    pub(super) fn write(&mut self, records: Records<'_>, written: &mut usize) -> io::Result<()> {
        if self.open.as_ref().is_some_and(|file| file.snaplen != records.snaplen) {
            self.finish();
        }
        let (encoding, limit) =
            (self.settings.encoding, self.settings.rotation.size.unwrap_or(u64::MAX));
        let file = self.open_file(records.snaplen)?;
        // How long a compressed piece is shows only afterwards, so it is made to fit in a new file at its worst.
        let used = if encoding.is_zstd { 256 } else { file.len };
        let (len, has_packets) = (file.len, file.has_packets);
        let records =
            records.split_at(encoding.fitting(records, limit.saturating_sub(used)).max(1)).0;
        let mut scratch = std::mem::take(&mut self.scratch);
        let bytes = encoding.encode(records, &mut scratch);
        if has_packets && len + bytes.len() as u64 > limit {
            self.finish();
        }
        let outcome =
            self.open_file(records.snaplen).and_then(|file| file.write(bytes, records, written));
        self.scratch = scratch;
        outcome
    }

    fn open_file(&mut self, snaplen: u32) -> io::Result<&mut OpenFile> {
        if self.open.is_none()
            && let Some(rotor) = &mut self.rotor
        {
            let encoding = self.settings.encoding;
            let (output, member) = rotor.create(encoding, self.clock.now())?;
            let file =
                OpenFile::new(output, encoding, snaplen, Some((member, self.clock.steady())));
            self.open = Some(OpenFile { header: self.header.clone(), ..file });
        }
        let file = self.open.as_mut().ok_or(io::ErrorKind::NotFound)?;
        file.write_header_once().map(|()| file)
    }

    /// Tries whether there is room again.
    pub(super) fn retry(&mut self) -> io::Result<()> {
        let Some(file) = &mut self.open else { return Ok(()) };
        // The quickest way to free a disk is to remove or empty the capture that filled it.
        if !file.output.is_intact(file.len) {
            if let Some((member, _)) = file.place {
                self.open = None;
                self.hand_over(Job::Repair(member));
                return Ok(());
            }
            file.output.begin_again()?;
            file.len = 0;
        }
        if file.len > 0 {
            file.output.reserve(file.len + file.refused_len)?;
        }
        file.write_header_once()
    }

    /// How long it is until the open file is to be finished.
    pub(super) fn time_left(&self) -> Option<Duration> {
        let (_, begun) = self.open.as_ref()?.place?;
        Some(
            self.settings
                .rotation
                .interval?
                .saturating_sub(self.clock.steady().saturating_sub(begun)),
        )
    }

    /// Finishes the open file, if it is one of a series.
    pub(super) fn finish(&mut self) {
        let Some(mut file) = self.open.take_if(|file| file.place.is_some()) else { return };
        let Some((member, _)) = file.place else { return };
        if file.has_packets && !self.trailer.is_empty() && file.output.is_intact(file.len) {
            let lens = &[Lens { record: self.trailer.len() as u32, packet: 0 }];
            let block = Records { bytes: &self.trailer, lens, snaplen: 0, are_blocks: true };
            // The file is whole without it.
            let _ = file.write(file.encoding.encode(block, &mut self.scratch), block, &mut 0);
        }
        if file.has_packets && !file.is_open_ended && file.output.is_intact(file.len) {
            self.hand_over(Job::Finish(member, file.output));
        } else {
            drop(file);
            self.hand_over(Job::Repair(member));
        }
    }

    fn hand_over(&self, job: Job) {
        if let Some(finisher) = self.rotor.as_ref().and_then(|rotor| rotor.finisher.as_ref()) {
            finisher.give(job);
        }
    }
}

impl Rotor {
    fn create(&mut self, encoding: Encoding, now: Duration) -> io::Result<(OutputFile, Member)> {
        loop {
            let member = Member::after(self.newest, now, encoding)?;
            self.newest = member.time;
            if self.series.path(member.finished()).symlink_metadata().is_ok() {
                continue;
            }
            let path = self.series.path(member);
            match OutputFile::open_with(
                &path,
                File::options().create_new(true).mode(self.mode),
                OldContents::Overwrite,
            ) {
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
                opened => {
                    return opened.and_then(|mut output| output.begin().map(|()| (output, member)));
                }
            }
        }
    }
}
