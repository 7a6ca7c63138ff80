//! The thread that writes a spool's blocks, and waits for room when the disk is full.

use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread;
use std::time::Duration;

use crossbeam::channel::{Receiver, Sender, TryRecvError};

use super::Settings;
use super::files::Files;
use super::spool::{Rings, Shared};
use crate::base::lock::lock;
use crate::base::output_file::cannot_write;
use crate::{Error, Result, logging};

/// How often a full disk is tried, and the clock is read while a file waits for its time.
const TICK: Duration = Duration::from_millis(50);

/// What an output's threads have to tell.
#[derive(Default)]
pub(super) struct Report {
    pub(super) shared: Arc<Shared>,
    pub(super) files_written: AtomicU64,
    pub(super) files_deleted: AtomicU64,
    /// The last write failure, even if it has healed since.
    pub(super) outage: Mutex<Option<Error>>,
    pub(super) failure: OnceLock<Error>,
}

impl Report {
    /// Fails if the output can never be written again.
    pub(super) fn check(&self) -> Result<()> {
        self.failure.get().cloned().map_or(Ok(()), Err)
    }

    /// Fails the output for good.
    pub(super) fn fail(&self, error: Error) {
        self.failure.get_or_init(|| error);
        self.shared.has_failed.store(true, Ordering::Relaxed);
        self.shared.is_down.store(true, Ordering::Relaxed);
    }
}

/// The thread ends when their sender is dropped.
pub(super) enum Command {
    /// The sender is dropped when it is done.
    Begin(Sender<()>),
    Adjust(Settings),
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    /// The file still has its old contents, so packets wait.
    NotBegun,
    Writing,
    Full,
}

pub(super) struct Writer {
    /// As the user gave it.
    name: PathBuf,
    files: Files,
    rings: Rings,
    /// How many records of the first block are written.
    written: usize,
    state: State,
    report: Arc<Report>,
}

impl Writer {
    pub(super) fn new(name: PathBuf, files: Files, rings: Rings, report: Arc<Report>) -> Self {
        Self { name, files, rings, written: 0, state: State::NotBegun, report }
    }

    pub(super) fn run(mut self, commands: &Receiver<Command>) {
        loop {
            match commands.try_recv() {
                Ok(Command::Begin(_done)) => {
                    self.state = State::Writing;
                    self.attempt(|writer| writer.files.begin(&writer.report));
                }
                Ok(Command::Adjust(settings)) => self.files.adjust(settings),
                Err(TryRecvError::Disconnected) => return self.files.finish(),
                Err(TryRecvError::Empty) => self.turn(),
            }
        }
    }

    /// Deals with one block, or sleeps.
    fn turn(&mut self) {
        let has_block = !self.rings.incoming.is_empty();
        // Read between the two, so that it is about this block, and the block gets a last attempt.
        let is_draining = self.report.shared.is_draining.load(Ordering::Relaxed);
        let may_write = self.state != State::NotBegun && self.report.failure.get().is_none();
        let is_written = may_write && self.attempt(|writer| writer.write(has_block));
        if has_block && (is_written || is_draining || self.report.failure.get().is_some()) {
            return self.return_block();
        }
        let retry = (self.state == State::Full).then_some(TICK);
        match self.files.time_left().or(retry).filter(|_| may_write) {
            Some(wait) => thread::park_timeout(wait.min(TICK)),
            None => thread::park(),
        }
    }

    fn write(&mut self, has_block: bool) -> io::Result<()> {
        if self.files.time_left() == Some(Duration::ZERO) {
            self.files.finish();
        }
        if self.state == State::Full {
            self.files.retry()?;
        }
        let Some(block) = self.rings.incoming.peek().ok().filter(|_| has_block) else {
            return Ok(());
        };
        let (mut rest, shared) = (block.records().split_at(self.written).1, &self.report.shared);
        while rest.len() > 0 {
            let mut count = 0;
            let outcome = self.files.write(rest, &mut count);
            let written;
            (written, rest) = rest.split_at(count);
            self.written += count;
            shared.bytes.fetch_add(
                written.lens.iter().map(|len| u64::from(len.packet)).sum(),
                Ordering::Relaxed,
            );
            shared.packets.fetch_add(count as u64, Ordering::Relaxed);
            outcome?;
        }
        Ok(())
    }

    /// Counts what is left of the first block as dropped.
    fn return_block(&mut self) {
        let Ok(block) = self.rings.incoming.pop() else { return };
        let (shared, left) =
            (&self.report.shared, block.records().len() - std::mem::take(&mut self.written));
        let dropped =
            if self.state == State::NotBegun { &shared.stopped } else { &shared.unwritable };
        dropped.fetch_add(left as u64, Ordering::Relaxed);
        // The ring has room for every block.
        let _ = self.rings.outgoing.push(block);
    }

    /// Takes the link down or up as `work` turns out, and returns whether it succeeded.
    fn attempt(&mut self, work: impl FnOnce(&mut Self) -> io::Result<()>) -> bool {
        // A queue that closes waits for its blocks, so the thread must outlive a panic.
        let outcome = catch_unwind(AssertUnwindSafe(|| work(self)));
        let outcome = outcome.unwrap_or_else(|_| Err(io::Error::other("its writer panicked")));
        let succeeded = outcome.is_ok();
        match (outcome, self.state) {
            (Err(error), _) if !self.files.kind().lacks_room(&error) => {
                self.report.fail(cannot_write(&self.name, error));
            }
            (Err(error), State::Writing) => {
                let outage = cannot_write(&self.name, error);
                *lock(&self.report.outage) = Some(outage.clone());
                self.set_state(State::Full);
                logging::warn!("{}; waiting for room", outage.parts().0);
            }
            (Ok(()), State::Full) => {
                self.set_state(State::Writing);
                logging::info!("`{}` is being written again", self.name.display());
            }
            _ => {}
        }
        succeeded
    }

    fn set_state(&mut self, state: State) {
        self.state = state;
        let is_down = state == State::Full || self.report.failure.get().is_some();
        self.report.shared.is_down.store(is_down, Ordering::Relaxed);
    }
}
