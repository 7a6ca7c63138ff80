//! A file for results. It is opened and locked before the run, so that a bad path does not waste the run.

use std::fs;
use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use pollmode::{Error, Result};

/// Old contents are kept until `write`. If that is never called, a newly created file is removed.
pub struct ResultFile {
    path: PathBuf,
    flag: &'static str,
    target: Target,
    has_begun: bool,
}

enum Target {
    File(pollmode::OutputFile),
    /// Standard output or error, which may be a log that must not be emptied.
    Stream(fs::File),
}

impl ResultFile {
    pub fn open(path: &Path, flag: &'static str) -> Result<Self> {
        let stream =
            same_file(io::stdout().as_fd(), path).or(same_file(io::stderr().as_fd(), path));
        let target = match stream {
            Some(stream) => Target::Stream(stream),
            None => Target::File(
                pollmode::OutputFile::open(path, 0o666).map_err(|error| error.about(flag))?,
            ),
        };
        Ok(Self { path: path.to_owned(), flag, target, has_begun: false })
    }

    pub fn write(mut self, contents: io::Result<Vec<u8>>) -> Result<()> {
        let outcome = contents.and_then(|contents| self.write_all(&contents));
        self.explain(outcome)
    }

    /// Adds `contents`, for results that must outlive a kill. The first call replaces any old ones.
    pub fn append(&mut self, contents: &[u8]) -> Result<()> {
        let outcome = self.write_all(contents);
        self.explain(outcome)
    }

    fn write_all(&mut self, contents: &[u8]) -> io::Result<()> {
        match &mut self.target {
            Target::Stream(stream) => stream.write_all(contents),
            Target::File(output) => {
                if !self.has_begun {
                    // Older results stay if the disk has no room for these.
                    output.reserve(contents.len() as u64)?;
                    output.begin()?;
                    self.has_begun = true;
                }
                output.file().write_all(contents)
            }
        }
    }

    fn explain(&self, outcome: io::Result<()>) -> Result<()> {
        outcome.map_err(|error| {
            Error::runtime(format!("cannot write `{}`: {error}", self.path.display()))
                .with_remedy(format!("give {} another path", self.flag))
        })
    }
}

/// A copy of `stream`, if that is the file at `path`.
fn same_file(stream: BorrowedFd<'_>, path: &Path) -> Option<fs::File> {
    let stream = fs::File::from(stream.try_clone_to_owned().ok()?);
    let [one, other] = [stream.metadata().ok()?, fs::metadata(path).ok()?];
    ((one.dev(), one.ino()) == (other.dev(), other.ino())).then_some(stream)
}
