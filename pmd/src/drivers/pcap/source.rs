//! The file, pipe or standard input that a capture comes from.

use std::fs::File;
use std::io::{self, IsTerminal, Read, Seek, SeekFrom};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::sync::atomic::{AtomicU64, Ordering};

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::base::paths::STANDARD_STREAM;

/// A file whose reads never block.
pub(super) struct Source {
    file: File,
    /// Where the capture starts, and its length; `None` for a pipe.
    extent: Option<(u64, u64)>,
    /// How far a [second reader](Self::second_reader) has come.
    own_offset: Option<AtomicU64>,
}

impl Source {
    pub(super) fn open(path: &str) -> io::Result<Self> {
        let mut file = if path == STANDARD_STREAM {
            // Its flags are shared with other processes, so it stays blocking.
            File::from(io::stdin().as_fd().try_clone_to_owned()?)
        } else {
            File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)?
        };
        if file.is_terminal() {
            return Err(io::Error::other("it is a terminal; name a file, or pipe a capture in"));
        }
        let metadata = file.metadata()?;
        if !metadata.is_file() {
            return Ok(Self { file, extent: None, own_offset: None });
        }
        // This keeps our outputs from overwriting it. One that is being written can be read all the same.
        let _ = file.try_lock_shared();
        let start = file.stream_position()?;
        let extent = Some((start, metadata.len().saturating_sub(start)));
        Ok(Self { file, extent, own_offset: None })
    }

    /// The same file, for one pass that leaves this reader where it is. A pipe has none.
    pub(super) fn second_reader(&self) -> Option<Self> {
        let own_offset = Some(self.extent?.0.into());
        Some(Self { file: self.file.try_clone().ok()?, extent: self.extent, own_offset })
    }

    /// `None` for a pipe.
    pub(super) fn len(&self) -> Option<u64> {
        self.extent.map(|(_, len)| len)
    }

    pub(super) fn is_pipe(&self) -> bool {
        self.extent.is_none()
    }

    pub(super) fn rewind(&self) -> io::Result<()> {
        (&self.file).seek(SeekFrom::Start(self.extent.map_or(0, |(start, _)| start))).map(drop)
    }
}

impl AsFd for Source {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

impl Read for &Source {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        if let Some(offset) = &self.own_offset {
            let count = self.file.read_at(into, offset.load(Ordering::Relaxed))?;
            offset.fetch_add(count as u64, Ordering::Relaxed);
            return Ok(count);
        }
        // A pipe that has had no writer yet reads as if it had ended, but does not poll as ready.
        if self.is_pipe()
            && poll(&mut [PollFd::new(&self.file, PollFlags::IN)], Some(&Timespec::default()))? == 0
        {
            return Err(io::ErrorKind::WouldBlock.into());
        }
        (&self.file).read(into)
    }
}

impl Drop for Source {
    fn drop(&mut self) {
        // Closing would not unlock it while another process has a copy of the descriptor.
        if self.own_offset.is_none() {
            let _ = self.file.unlock();
        }
    }
}
