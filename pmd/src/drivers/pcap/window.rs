//! A sliding window over a capture's bytes, whether from a file or a pipe, plain or compressed.

use std::io::{self, Read};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use super::compression::{self, Magic};
use super::decompressor::Decompressor;
use super::source::Source;

/// Room for the longest packet record. The window grows only for a longer block of another kind.
pub(super) const USUAL_SIZE: usize = 288 << 10;
/// The longest block that capture tools accept.
pub(super) const MAX_SIZE: usize = 16 << 20;

pub(super) struct Window {
    source: Arc<Source>,
    /// A pipe always has a decompressor, since its first bytes come in the poll loop, which cannot start a thread.
    decompressor: Option<Decompressor>,
    /// `None` until the first bytes have been read.
    is_compressed: Option<bool>,
    bytes: Vec<u8>,
    start: usize,
    end: usize,
    /// The place in the capture, after decompression, of `bytes[0]`.
    origin: u64,
    at_end: bool,
}

impl Window {
    pub(super) fn new(source: Source) -> io::Result<Self> {
        let source = Arc::new(source);
        Ok(Self {
            decompressor: source.is_pipe().then(|| Decompressor::spawn(&source)).transpose()?,
            source,
            is_compressed: None,
            bytes: vec![0; USUAL_SIZE],
            start: 0,
            end: 0,
            origin: 0,
            at_end: false,
        })
    }

    pub(super) fn source(&self) -> &Source {
        &self.source
    }

    pub(super) fn is_pipe(&self) -> bool {
        self.source.is_pipe()
    }

    /// What to wait on when [`extend`](Self::extend) would block.
    pub(super) fn descriptor(&self) -> BorrowedFd<'_> {
        match &self.decompressor {
            Some(decompressor) if self.is_compressed == Some(true) => decompressor.as_fd(),
            _ => self.source.as_fd(),
        }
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
        let count = match (self.is_compressed, &mut self.decompressor) {
            (None, _) => (&*self.source).read(&mut self.bytes[self.end..size_of::<Magic>()]),
            (Some(true), Some(decompressor)) => decompressor.read(&mut self.bytes[self.end..]),
            (Some(_), _) => (&*self.source).read(&mut self.bytes[self.end..]),
        };
        self.at_end = count.as_ref().map_or_else(|error| !super::is_transient(error), |&n| n == 0);
        self.end += count?;
        if let (None, Ok(magic)) = (self.is_compressed, Magic::try_from(self.bytes())) {
            self.choose_decoder(magic)?;
        }
        Ok(!self.at_end)
    }

    #[cold]
    fn choose_decoder(&mut self, magic: Magic) -> io::Result<()> {
        if *self.is_compressed.insert(compression::is_compressed(magic)) {
            self.end = 0;
            let decompressor =
                self.decompressor.take().map_or_else(|| Decompressor::spawn(&self.source), Ok)?;
            self.decompressor.insert(decompressor).begin(magic)?;
        }
        Ok(())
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
            self.source.rewind()?;
            (self.is_compressed, self.origin, self.end, self.at_end) = (None, 0, 0, false);
        }
        Ok(())
    }
}
