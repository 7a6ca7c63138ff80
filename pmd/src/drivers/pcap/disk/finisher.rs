//! The thread that syncs, renames and deletes the files of a series. Each of those can take seconds, in which the
//! writer goes on with the next file.

use std::fs::{self, File};
use std::io;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use crossbeam::channel::{self, Receiver, RecvTimeoutError, Sender};
use rustix::fs::{CWD, RenameFlags, renameat_with};
use rustix::io::Errno;

use super::series::Member;
use super::settings::Retention;
use super::writer::Report;
use super::{Series, repair};
use crate::base::output_file::{OutputFile, cannot_write};
use crate::logging;

/// The files that may wait for it. They are outside the limits of retention, so they are few.
const BACKLOG: usize = 2;
const RETRY_INTERVAL: Duration = Duration::from_secs(1);

pub(super) enum Job {
    Finish(Member, OutputFile),
    /// Finish a file that may not end with a whole record, or have any.
    Repair(Member),
    Retain(Retention),
}

/// Dropping it waits until its jobs are done.
pub(super) struct Finisher(Option<(Sender<Job>, JoinHandle<()>)>);

impl Finisher {
    /// It begins with the files that earlier runs left `unfinished`.
    pub(super) fn spawn(
        series: Series,
        retention: Retention,
        unfinished: Vec<Member>,
        report: Arc<Report>,
    ) -> io::Result<Self> {
        let (jobs, received) = channel::bounded(BACKLOG);
        let keeper = Keeper { series, retention, unnamed: Vec::new(), has_warned: false, report };
        let thread = thread::Builder::new().name("pollmode-finish".into());
        Ok(Self(Some((jobs, thread.spawn(move || keeper.run(&unfinished, &received))?))))
    }

    pub(super) fn give(&self, job: Job) {
        // If the thread is gone, the next start finishes the file.
        let _ = self.0.as_ref().map(|(jobs, _)| jobs.send(job));
        // A send that waits parks the thread, which uses up a wake-up that was meant for the writer's own loop.
        thread::current().unpark();
    }
}

impl Drop for Finisher {
    fn drop(&mut self) {
        if let Some((jobs, thread)) = self.0.take() {
            drop(jobs);
            // The panic hook has reported any panic.
            let _ = thread.join();
        }
    }
}

struct Keeper {
    series: Series,
    retention: Retention,
    /// Whole files that have yet to get their final names, for which a full disk may have no room.
    unnamed: Vec<Member>,
    /// Whether the last attempt to delete failed. The same failure would be logged at every rotation.
    has_warned: bool,
    report: Arc<Report>,
}

impl Keeper {
    fn run(mut self, unfinished: &[Member], jobs: &Receiver<Job>) {
        unfinished.iter().for_each(|&member| self.repair(member));
        self.name_all();
        self.prune(None);
        loop {
            let job = if self.unnamed.is_empty() {
                jobs.recv().map_err(Into::into)
            } else {
                jobs.recv_timeout(RETRY_INTERVAL)
            };
            match job {
                Ok(Job::Finish(member, output)) => self.sync(member, output.file()),
                Ok(Job::Repair(member)) => self.repair(member),
                Ok(Job::Retain(retention)) => {
                    self.retention = retention;
                    self.prune(None);
                }
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => break,
            }
            self.name_all();
        }
        self.name_all();
        for &member in &self.unnamed {
            let path = self.series.path(member);
            logging::warn!(
                "there is no room to rename `{}`; the next start does it",
                path.display()
            );
        }
    }

    /// A file that cannot be synced may lack packets that count as sent, so that fails the port.
    fn sync(&mut self, member: Member, file: &File) {
        match file.sync_data() {
            // Some file systems have nothing to sync.
            Err(error) if error.kind() != io::ErrorKind::InvalidInput => {
                self.report.fail(cannot_write(&self.series.path(member), error));
            }
            _ => self.unnamed.push(member),
        }
    }

    fn repair(&mut self, member: Member) {
        let path = self.series.path(member);
        match repair::cut_to_whole_records(&path, member.encoding) {
            Ok(Some((file, cut))) => {
                let less = if cut > 0 {
                    format!(" less {cut} bytes of an incomplete record")
                } else {
                    String::new()
                };
                logging::info!("`{}` was left unfinished, and is kept{less}", path.display());
                self.sync(member, &file);
            }
            Ok(None) => {}
            Err(error) => logging::warn!("cannot finish `{}`: {error}", path.display()),
        }
    }

    fn name_all(&mut self) {
        while let Some(&member) = self.unnamed.first() {
            let path = self.series.path(member);
            let renamed = path.metadata().and_then(|file| {
                // First, so that the finished files are within their limits at every moment.
                self.prune(Some(file.len()));
                rename_to_new(&path, &self.series.path(member.finished()))
            });
            match renamed {
                Ok(()) => {
                    self.report.files_written.fetch_add(1, Ordering::Relaxed);
                    // If a crash loses the new name, the next start gives it again.
                    let _ = File::open(self.series.folder()).and_then(|folder| folder.sync_all());
                }
                Err(error)
                    if matches!(
                        error.kind(),
                        io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded
                    ) =>
                {
                    return;
                }
                Err(error) => logging::warn!("cannot finish `{}`: {error}", path.display()),
            }
            self.unnamed.remove(0);
        }
    }

    /// Deletes the oldest files until the rest are within the limits, with one of the length `coming`.
    fn prune(&mut self, coming: Option<u64>) {
        if self.retention == Retention::default() {
            return;
        }
        let outcome = self.delete_excess(coming);
        let has_warned = std::mem::replace(&mut self.has_warned, outcome.is_err());
        if let (Err(error), false) = (outcome, has_warned) {
            logging::warn!(
                "cannot delete old captures in `{}`: {error}",
                self.series.folder().display()
            );
        }
    }

    /// The folder is read each time, since finished files may be moved away.
    fn delete_excess(&self, coming: Option<u64>) -> io::Result<()> {
        let (mut files, mut bytes) = coming.map_or((0, 0), |len| (1, len));
        let mut excess = Vec::new();
        for member in self.series.members()?.into_iter().rev().filter(|member| member.is_finished) {
            let path = self.series.path(member);
            files += 1;
            if self.retention.bytes.is_some() {
                bytes += path.metadata().map_or(0, |file| file.len());
            }
            let exceeds = |used, limit: Option<u64>| limit.is_some_and(|limit| used > limit);
            // The newest stays, however long it is.
            if files > 1
                && (exceeds(files, self.retention.files) || exceeds(bytes, self.retention.bytes))
            {
                excess.push(path);
            }
        }
        let mut outcome = Ok(());
        for path in excess.iter().rev() {
            match fs::remove_file(path) {
                Ok(()) => _ = self.report.files_deleted.fetch_add(1, Ordering::Relaxed),
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                Err(error) => outcome = Err(error),
            }
        }
        outcome
    }
}

/// Renames a file, unless that would replace another.
fn rename_to_new(from: &Path, to: &Path) -> io::Result<()> {
    match renameat_with(CWD, from, CWD, to, RenameFlags::NOREPLACE) {
        // NFS lacks the flag.
        Err(Errno::INVAL | Errno::NOSYS) if to.symlink_metadata().is_err() => fs::rename(from, to),
        outcome => Ok(outcome?),
    }
}
