//! A file for results. It is opened before the run, so that a bad path costs none.

use std::fs::{self, File, OpenOptions};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use pollmode::{Error, Result};

/// What was there is kept until it is written. If it never is, one that was made for it is removed.
pub struct OutputFile {
    path: PathBuf,
    flag: &'static str,
    file: File,
    is_new: bool,
}

impl OutputFile {
    pub fn open(path: &Path, flag: &'static str) -> Result<Self> {
        let is_new = fs::symlink_metadata(path).is_err();
        let file = OpenOptions::new().write(true).create(true).truncate(false).open(path);
        Ok(Self {
            file: file.map_err(|error| cannot_write(path, flag, &error))?,
            path: path.to_owned(),
            flag,
            is_new,
        })
    }

    pub fn write(mut self, contents: io::Result<Vec<u8>>) -> Result<()> {
        let write = |contents: Vec<u8>| {
            if self.file.metadata()?.is_file() {
                self.file.set_len(0)?;
            }
            self.file.write_all(&contents)
        };
        contents.and_then(write).map_err(|error| cannot_write(&self.path, self.flag, &error))?;
        self.is_new = false;
        Ok(())
    }
}

impl Drop for OutputFile {
    fn drop(&mut self) {
        if self.is_new {
            // An empty file that stays does no harm.
            let _ = fs::remove_file(&self.path);
        }
    }
}

fn cannot_write(path: &Path, flag: &str, error: &io::Error) -> Error {
    Error::runtime(format!("cannot write `{}`: {error}", path.display()))
        .with_remedy(format!("give {flag} another path"))
}
