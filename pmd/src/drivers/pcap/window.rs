//! A sliding window over a capture's bytes, whether from a file or a pipe, plain or gzip.

use std::fs::{File, OpenOptions};
use std::io::{self, Chain, Cursor, Read, Seek};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::OpenOptionsExt;
use std::sync::Arc;

use flate2::read::MultiGzDecoder;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

/// Room for the longest packet record. The window grows only for a longer block of another kind.
const USUAL_SIZE: usize = 288 << 10;
/// The longest block that capture tools accept.
pub(super) const MAX_SIZE: usize = 16 << 20;
const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];

/// Decompresses the bytes that showed the magic, and then the rest.
type Gunzip = MultiGzDecoder<Chain<Cursor<Vec<u8>>, Source>>;

pub(super) struct Window {
    source: Source,
    gzip: Option<Box<Gunzip>>,
    /// Whether the first bytes have been looked at for the gzip magic.
    sniffed: bool,
    bytes: Vec<u8>,
    start: usize,
    end: usize,
    /// The place in the capture, after decompression, of `bytes[0]`.
    origin: u64,
    at_end: bool,
}

/// A file that never blocks.
#[derive(Clone)]
struct Source {
    file: Arc<File>,
    is_pipe: bool,
}

impl Read for Source {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        // A pipe that has had no writer yet reads as if it had ended, but does not poll as ready.
        if self.is_pipe
            && poll(&mut [PollFd::new(&self.file, PollFlags::IN)], Some(&Timespec::default()))? == 0
        {
            return Err(io::ErrorKind::WouldBlock.into());
        }
        self.file.read(into)
    }
}

impl Window {
    /// A file that `is_replayed` is held whole, if it is not too long.
    pub(super) fn open(path: &str, is_replayed: bool) -> io::Result<Self> {
        let file = OpenOptions::new().read(true).custom_flags(libc::O_NONBLOCK).open(path)?;
        let metadata = file.metadata()?;
        let whole =
            (is_replayed && metadata.len() < MAX_SIZE as u64).then(|| metadata.len() as usize + 1);
        let source = Source { is_pipe: !metadata.is_file(), file: Arc::new(file) };
        Ok(Self {
            source,
            gzip: None,
            sniffed: false,
            bytes: vec![0; whole.unwrap_or(0).max(USUAL_SIZE)],
            start: 0,
            end: 0,
            origin: 0,
            at_end: false,
        })
    }

    /// The descriptor to wait on for more bytes, unless this is a file, which always has them.
    pub(super) fn pipe(&self) -> Option<BorrowedFd<'_>> {
        self.source.is_pipe.then(|| self.source.file.as_fd())
    }

    /// The bytes that have been read and not yet consumed.
    #[inline]
    pub(super) fn bytes(&self) -> &[u8] {
        &self.bytes[self.start..self.end]
    }

    #[inline]
    pub(super) fn consume(&mut self, count: usize) {
        self.start += count;
    }

    /// The place in the capture of the first byte that is not yet consumed.
    pub(super) fn position(&self) -> u64 {
        self.origin + self.start as u64
    }

    /// Reads more. Returns `false` at the end of the capture.
    pub(super) fn extend(&mut self) -> io::Result<bool> {
        if self.at_end {
            return Ok(false);
        }
        self.make_room();
        let space = &mut self.bytes[self.end..];
        let count = match &mut self.gzip {
            Some(gzip) => gzip.read(space)?,
            None => self.source.read(space)?,
        };
        self.end += count;
        self.at_end = count == 0;
        if !self.sniffed && self.end >= GZIP_MAGIC.len() {
            self.sniffed = true;
            if self.bytes.starts_with(&GZIP_MAGIC) {
                let read_so_far = Cursor::new(self.bytes[..std::mem::take(&mut self.end)].to_vec());
                self.gzip =
                    Some(Box::new(MultiGzDecoder::new(read_so_far.chain(self.source.clone()))));
            }
        }
        Ok(!self.at_end)
    }

    fn make_room(&mut self) {
        if self.end < self.bytes.len() {
            return;
        }
        if self.start == 0 {
            self.bytes.resize(2 * self.bytes.len(), 0);
        }
        self.bytes.copy_within(self.start..self.end, 0);
        (self.origin, self.end, self.start) = (self.position(), self.end - self.start, 0);
    }

    /// Goes back to the beginning. A capture that fits the window is not read again.
    pub(super) fn rewind(&mut self) -> io::Result<()> {
        self.start = 0;
        if self.origin > 0 {
            self.source.file.rewind()?;
            (self.gzip, self.sniffed, self.origin, self.end, self.at_end) =
                (None, false, 0, 0, false);
        }
        Ok(())
    }
}
