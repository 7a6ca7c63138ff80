//! The control thread's side of a `tx_pcap` that the worker itself writes: beginning it, and healing it.

use std::fs::File;
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use pollmode_mbuf::sync::Biased;

use super::is_transient;
use super::reader_watch::{self, ReaderWatch};
use super::record_format::RecordFormat;
use super::writer::{State, Unwritten, WriteQueue, Writer};
use crate::base::output_file::{FileKind, OldContents, OutputFile, cannot_write};
use crate::driver::Handover;
use crate::{Error, Result, logging};

pub(super) struct DirectOutput {
    /// As the user gave it.
    name: PathBuf,
    path: PathBuf,
    kind: FileKind,
    watch: Option<ReaderWatch>,
    writer: Arc<Biased<Writer>>,
    is_down: Arc<AtomicBool>,
    is_begun: bool,
    /// The last write failure, even if it has healed since.
    outage: Option<Error>,
    is_outage_logged: bool,
    failure: Option<Error>,
    unread: u64,
}

impl DirectOutput {
    pub(super) fn new(file: OutputFile, name: &Path, record_format: RecordFormat) -> Result<Self> {
        let is_down = Arc::<AtomicBool>::default();
        Ok(Self {
            name: name.to_owned(),
            path: std::path::absolute(name).map_err(|error| cannot_write(name, error))?,
            kind: file.kind(),
            watch: None,
            writer: Biased::new(Writer::new(file, record_format, Arc::clone(&is_down))),
            is_down,
            is_begun: false,
            outage: None,
            is_outage_logged: false,
            failure: None,
            unread: 0,
        })
    }

    pub(super) fn queue(&mut self, handover: &Handover) -> Result<WriteQueue> {
        // A device has no contents to preserve, so it is begun now, and one that cannot be written fails the start.
        if self.kind == FileKind::Device {
            self.begin().and(self.service())?;
        }
        let writer = self.writer.own();
        handover.take(|left: &Unwritten| Arc::ptr_eq(&left.0, &self.writer));
        Ok(WriteQueue {
            unwritten: Unwritten(Arc::clone(&self.writer)),
            handover: handover.clone(),
            writer: writer
                .ok_or_else(|| Error::runtime("a queue from the last start is still open"))?,
            is_down: Arc::clone(&self.is_down),
        })
    }

    /// Empties the file or sets it aside, the first time. A restarted port goes on writing.
    pub(super) fn begin(&mut self) -> Result<()> {
        if std::mem::replace(&mut self.is_begun, true) {
            return Ok(());
        }
        self.attempt(Writer::begin);
        self.service()
    }

    pub(super) fn is_down(&self) -> bool {
        self.is_down.load(Ordering::Relaxed)
    }

    /// The packets that a pipe's readers left in it.
    pub(super) fn unread(&self) -> u64 {
        self.unread
    }

    /// Resumes an interrupted output if it can be written again. Fails if the error is permanent.
    pub(super) fn service(&mut self) -> Result<()> {
        if self.is_down() && self.failure.is_none() {
            if self.kind == FileKind::Regular && self.is_outage_logged {
                self.attempt(Writer::retry_file);
            }
            self.examine();
            if self.kind == FileKind::NamedPipe && self.failure.is_none() {
                self.reopen_pipe();
            }
            // A pipe's new reader may have left already, which is an outage of its own.
            let has_resumed = !self.is_down() || self.watch.is_some();
            if has_resumed && std::mem::take(&mut self.is_outage_logged) {
                logging::info!("`{}` is being written again", self.name.display());
            }
        }
        self.failure.clone().map_or(Ok(()), Err)
    }

    /// Finds out why the writer has stopped, and whether that is for good.
    fn examine(&mut self) {
        self.watch = None;
        let kind = self.kind;
        let (stop, unread) = self.writer.visit(|writer| {
            let State::Interrupted(error) = &writer.state else { return (None, writer.unread) };
            let error = error.raw_os_error().map_or_else(
                || io::Error::new(error.kind(), error.to_string()),
                io::Error::from_raw_os_error,
            );
            if error.kind() == io::ErrorKind::BrokenPipe || is_transient(&error) {
                writer.close_pipe();
            }
            let heals = may_heal(kind, &error);
            if !heals {
                writer.set_state(State::Failed);
            }
            (Some((error, heals)), writer.unread)
        });
        self.unread = unread;
        let Some((error, heals)) = stop else { return };
        if !heals {
            self.failure = Some(cannot_write(&self.name, error));
        } else if !std::mem::replace(&mut self.is_outage_logged, true) {
            let (error, awaited) = match kind {
                FileKind::NamedPipe => (io::Error::other("its reader has left"), "another"),
                _ => (error, "room"),
            };
            let outage = cannot_write(&self.name, error);
            logging::warn!("{}; waiting for {awaited}", outage.parts().0);
            self.outage = Some(outage);
        }
    }

    /// Opening fails for as long as the pipe has no reader.
    fn reopen_pipe(&mut self) {
        let opened = OutputFile::open_with(&self.path, &mut nonblocking(), OldContents::Overwrite);
        if let Some(pipe) = opened.ok().filter(|file| file.kind() == FileKind::NamedPipe) {
            self.attempt(|writer| {
                writer.output = Some(pipe);
                writer.begin()
            });
        }
    }

    /// Resumes writing if `prepare` succeeds.
    fn attempt(&mut self, prepare: impl FnOnce(&mut Writer) -> io::Result<()>) {
        let (watched, is_watched) = (Arc::clone(&self.writer), self.kind == FileKind::NamedPipe);
        let start_watch = |writer: &Writer| {
            let pipe = writer.output.as_ref().filter(|_| is_watched);
            pipe.map(|pipe| {
                ReaderWatch::spawn(pipe.file(), move || watched.visit(Writer::close_pipe))
            })
            .transpose()
        };
        self.watch = self.writer.visit(|writer| {
            let (watch, state) = match prepare(writer).and_then(|()| start_watch(writer)) {
                Ok(watch) => (watch, State::Writing),
                Err(error) => (None, State::Interrupted(error)),
            };
            writer.set_state(state);
            watch
        });
    }

    /// Counts what is left in a pipe that has no reader, once the port has stopped.
    pub(super) fn close(&mut self) {
        self.watch = None;
        let kind = self.kind;
        self.unread = self.writer.visit(|writer| {
            let is_deserted = |pipe: &OutputFile| reader_watch::has_no_reader(pipe.file());
            if kind != FileKind::Regular && writer.output.as_ref().is_some_and(is_deserted) {
                writer.close_pipe();
            }
            writer.unread
        });
    }

    /// The last write failure, even if it has healed since.
    pub(super) fn outage(&self) -> Option<Error> {
        let left = || cannot_write(&self.name, io::Error::other("its reader has left"));
        self.outage.clone().or_else(|| (self.unread > 0).then(left))
    }
}

pub(super) fn nonblocking() -> std::fs::OpenOptions {
    let mut options = File::options();
    options.custom_flags(libc::O_NONBLOCK);
    options
}

fn may_heal(kind: FileKind, error: &io::Error) -> bool {
    let lacks_reader =
        matches!(error.kind(), io::ErrorKind::BrokenPipe | io::ErrorKind::WouldBlock);
    kind.lacks_room(error) || kind == FileKind::NamedPipe && lacks_reader
}
