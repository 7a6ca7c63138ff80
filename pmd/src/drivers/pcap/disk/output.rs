//! The control thread's side of a file or a series: starting its thread, telling it of changes, and ending it.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::thread::{self, JoinHandle};

use crossbeam::channel::{self, Sender};
use pollmode_mbuf::sync::Biased;

use super::files::Files;
use super::settings::buffer_size;
use super::spool::{self, Spool, SpoolQueue};
use super::writer::{Command, Report, Writer};
use super::{Series, Settings};
use crate::base::error::{OrCannot, refuse};
use crate::base::lock::lock;
use crate::base::output_file::{FileKind, OutputFile, cannot_write};
use crate::base::paths;
use crate::driver::{Args, Handover};
use crate::{Clock, Error, Result};

pub(crate) struct DiskOutput {
    spool: Arc<Biased<Spool>>,
    report: Arc<Report>,
    writer: Option<(Sender<Command>, JoinHandle<()>)>,
    settings: Settings,
    is_series: bool,
    is_begun: bool,
}

impl DiskOutput {
    pub(crate) fn single(file: OutputFile, name: &str, args: &Args, clock: &Clock) -> Result<Self> {
        let settings = Settings::new(args, name)?;
        if settings.encoding.is_zstd && file.kind() != FileKind::Regular {
            return refuse("a compressed capture cannot be appended to a file", "write a new file");
        }
        Self::spawn(Files::single(file, settings, clock.clone()), name, settings, args, clock)
    }

    pub(crate) fn series(series: Series, name: &str, args: &Args, clock: &Clock) -> Result<Self> {
        let settings = Settings::new(args, name)?;
        let files = Files::series(series, settings, clock.clone())
            .map_err(|error| cannot_write(name.as_ref(), error))?;
        Self::spawn(files, name, settings, args, clock)
    }

    fn spawn(
        files: Files,
        name: &str,
        settings: Settings,
        args: &Args,
        clock: &Clock,
    ) -> Result<Self> {
        let (blocks, ours, theirs) = spool::allocate(buffer_size(args))?;
        let (report, (commands, received)) = (Arc::<Report>::default(), channel::unbounded());
        report.shared.set(&settings);
        let path = paths::output_path(Path::new(name)).to_owned();
        let writer = Writer::new(path, files, theirs, Arc::clone(&report));
        let thread = thread::Builder::new().name("pollmode-write".into());
        let thread = thread
            .spawn(move || writer.run(&received))
            .or_cannot(format!("start a thread to write `{name}`"))?;
        let spool = Spool::new(
            blocks,
            ours,
            Arc::clone(&report.shared),
            thread.thread().clone(),
            clock.clone(),
        );
        Ok(Self {
            spool: Biased::new(spool),
            report,
            writer: Some((commands, thread)),
            settings,
            is_series: Series::of(args, name.as_ref()).is_some(),
            is_begun: false,
        })
    }

    pub(crate) fn queue(&self, handover: &Handover) -> Result<SpoolQueue> {
        SpoolQueue::new(&self.spool, &self.report.shared, handover)
    }

    fn tell(&self, command: Command) {
        if let Some((commands, thread)) = &self.writer
            && commands.send(command).is_ok()
        {
            thread.thread().unpark();
        }
    }

    /// Empties the file or sets it aside, the first time. A restarted port goes on writing.
    pub(crate) fn begin(&mut self) -> Result<()> {
        if std::mem::replace(&mut self.is_begun, true) {
            return Ok(());
        }
        let (done, is_done) = channel::bounded(0);
        self.tell(Command::Begin(done));
        // It answers by hanging up.
        let _ = is_done.recv();
        self.check()
    }

    /// Follows other settings, under traffic.
    pub(crate) fn adjust(&mut self, settings: Settings) {
        if std::mem::replace(&mut self.settings, settings) != settings {
            self.tell(Command::Adjust(settings));
            self.report.shared.set(&settings);
        }
    }

    pub(crate) fn is_down(&self) -> bool {
        self.report.shared.is_down.load(Ordering::Relaxed)
    }

    /// Fails if it can never be written again.
    pub(crate) fn check(&self) -> Result<()> {
        self.report.check()
    }

    /// The last write failure, even if it has healed since.
    pub(crate) fn outage(&self) -> Option<Error> {
        lock(&self.report.outage).clone()
    }

    pub(crate) fn counters(&self) -> Vec<(&'static str, u64)> {
        let Report { files_written, files_deleted, .. } = &*self.report;
        let counters = [("tx_files_written", files_written), ("tx_files_deleted", files_deleted)];
        let counters = counters.into_iter().filter(|_| self.is_series);
        counters.map(|(name, count)| (name, count.load(Ordering::Relaxed))).collect()
    }

    /// Finishes the last file, and waits for that. Its queue has been closed.
    pub(crate) fn close(&mut self) {
        if let Some((commands, thread)) = self.writer.take() {
            drop(commands);
            thread.thread().unpark();
            if thread.join().is_err() {
                self.report.fail(Error::runtime("the writer of a capture panicked"));
            }
        }
    }
}

impl Drop for DiskOutput {
    fn drop(&mut self) {
        self.close();
    }
}
