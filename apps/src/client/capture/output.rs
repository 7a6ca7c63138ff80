//! Where a capture's blocks go: one file, standard output, or rotating files.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use pollmode::{Error, OutputFile, Recorder, Result};

pub trait Output {
    /// Adds the block of a packet.
    fn add(&mut self, block: &[u8]) -> Result<()>;

    /// Sets the block that ends a file.
    fn set_trailer(&mut self, block: Vec<u8>);

    fn flush(&mut self) -> Result<()>;

    /// Returns how many packets were written, and how it ends, if the copying ended with `outcome`.
    fn close(self: Box<Self>, outcome: Result<()>) -> (u64, Result<()>);
}

impl Output for Recorder {
    fn add(&mut self, block: &[u8]) -> Result<()> {
        self.add(block)
    }

    fn set_trailer(&mut self, block: Vec<u8>) {
        self.set_trailer(block);
    }

    fn flush(&mut self) -> Result<()> {
        self.flush()
    }

    fn close(self: Box<Self>, outcome: Result<()>) -> (u64, Result<()>) {
        let (packets, failure) = (*self).close();
        (packets, outcome.and(failure.map_or(Ok(()), Err)))
    }
}

pub struct Single {
    name: PathBuf,
    /// Standard output has none.
    file: Option<OutputFile>,
    out: BufWriter<File>,
    /// The packets and the bytes so far, at the last flush and after each block since.
    block_ends: Vec<(u64, u64)>,
    trailer: Vec<u8>,
    failure: Option<io::ErrorKind>,
}

impl Single {
    pub fn open(name: &Path, header: &[u8]) -> Result<Self> {
        let mut file = (name != "-").then(|| OutputFile::open(name, 0o600)).transpose()?;
        let out = match &mut file {
            Some(file) => file.begin().and_then(|()| file.file().try_clone()),
            None => io::stdout().as_fd().try_clone_to_owned().map(File::from),
        };
        let mut single = Self {
            name: name.to_owned(),
            file,
            out: BufWriter::with_capacity(1 << 18, out.map_err(|error| unwritable(name, &error))?),
            block_ends: vec![(0, 0)],
            trailer: Vec::new(),
            failure: None,
        };
        single.write(header, 0).map(|()| single)
    }

    fn end(&self) -> (u64, u64) {
        self.block_ends.last().copied().unwrap_or_default()
    }

    fn write(&mut self, block: &[u8], packets: u64) -> Result<()> {
        self.out.write_all(block).map_err(|error| self.fail(&error))?;
        let (before, len) = self.end();
        self.block_ends.push((before + packets, len + block.len() as u64));
        Ok(())
    }

    fn fail(&mut self, error: &io::Error) -> Error {
        self.failure = Some(error.kind());
        unwritable(&self.name, error)
    }

    /// Cuts off the half block that a full disk leaves. Returns how many packets are left.
    fn keep_whole_blocks(self) -> Option<u64> {
        // What is still in the buffer must not follow the cut.
        drop(self.out.into_parts());
        let mut output = self.file?;
        let file = output.file().metadata().ok()?;
        let whole = self.block_ends.iter().rfind(|&&(_, end)| !file.is_file() || end <= file.len());
        let (packets, len) = whole.copied().unwrap_or_default();
        // The first error is the one to report.
        let _ = output.cut_to(len);
        Some(packets)
    }
}

impl Output for Single {
    fn add(&mut self, block: &[u8]) -> Result<()> {
        self.write(block, 1)
    }

    fn set_trailer(&mut self, block: Vec<u8>) {
        self.trailer = block;
    }

    fn flush(&mut self) -> Result<()> {
        self.out.flush().map_err(|error| self.fail(&error))?;
        self.block_ends = vec![self.end()];
        Ok(())
    }

    fn close(mut self: Box<Self>, mut outcome: Result<()>) -> (u64, Result<()>) {
        if self.failure.is_none() {
            let trailer = std::mem::take(&mut self.trailer);
            outcome = self.write(&trailer, 0).and_then(|()| self.flush()).and(outcome);
        }
        let (packets, _) = self.end();
        match self.failure {
            None => (packets, outcome),
            // The reader closed the pipe, which is a normal end.
            Some(io::ErrorKind::BrokenPipe) => (packets, Ok(())),
            Some(_) => (self.keep_whole_blocks().unwrap_or(packets), outcome),
        }
    }
}

fn unwritable(name: &Path, error: &io::Error) -> Error {
    Error::runtime(format!("cannot write `{}`: {error}", name.display()))
        .with_remedy("give -w another path")
}
