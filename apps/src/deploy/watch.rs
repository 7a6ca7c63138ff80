//! Noticing that a deployment's file has changed.
//!
//! It polls, because Kubernetes updates a `ConfigMap` by swapping a link above the file, which inotify on the file misses.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

/// A change counts once it has stood for this long, so that a file is not read while it is being written.
const INTERVAL: Duration = Duration::from_millis(500);

/// A file's device, inode, length, and time of last change.
type Version = (u64, u64, u64, (i64, i64));

pub struct Watch {
    path: PathBuf,
    loaded: Option<Version>,
    seen: Option<Version>,
    checked: Instant,
}

impl Watch {
    /// Make it before loading the file, so that no change falls between the two.
    pub fn new(path: &Path) -> Self {
        let version = version_of(path);
        Self { path: path.to_owned(), loaded: version, seen: version, checked: Instant::now() }
    }

    /// Whether the file should be loaded again. It says so once for each change, and never while the file is missing.
    pub fn take_change(&mut self) -> bool {
        if self.checked.elapsed() < INTERVAL {
            return false;
        }
        let before = std::mem::replace(&mut self.seen, version_of(&self.path));
        self.checked = Instant::now();
        self.seen.is_some()
            && self.seen == before
            && std::mem::replace(&mut self.loaded, before) != before
    }
}

fn version_of(path: &Path) -> Option<Version> {
    let file = path.metadata().ok()?;
    Some((file.dev(), file.ino(), file.len(), (file.ctime(), file.ctime_nsec())))
}
