//! A capture that a port receives from, streamed or preloaded.

use std::path::Path;
use std::sync::Arc;

use super::playback::{Playback, PlaybackQueue};
use super::preload::{self, Preloaded};
use super::progress::Progress;
use super::reader::{FileQueue, Reader, Replay};
use crate::base::paths::input_metadata;
use crate::driver::{Lender, Receive};
use crate::{Pool, Result};

pub(super) struct InputFile {
    /// It stays open beside a playback, to keep its lock on the file.
    reader: Lender<Reader>,
    playback: Option<Lender<Playback>>,
    /// The most bytes to preload, until the first start has tried.
    limit: Option<usize>,
    pub(super) progress: Arc<Progress>,
}

impl InputFile {
    pub(super) fn open(path: &str, replay: Replay, limit: Option<usize>) -> Result<Self> {
        let reader = Reader::open(path, replay)?;
        let progress = Arc::clone(reader.progress());
        Ok(Self { reader: Lender::new(reader), playback: None, limit, progress })
    }

    /// The bytes that it would preload. This reads the file, and leaves a pipe alone.
    pub(super) fn preloaded_size(path: &str, replay: Replay, limit: usize) -> Option<usize> {
        input_metadata(Path::new(path)).ok().filter(std::fs::Metadata::is_file)?;
        let reader = Reader::look_at(path, replay)?;
        preload::measure(&reader, limit).map(preload::Position::bytes)
    }

    /// The first call preloads. The pools have their memory by then, so the capture takes none that they need.
    pub(super) fn queue(&mut self, pool: &Pool) -> Result<Box<dyn Receive>> {
        let (reader, pool) = (self.reader.lend()?, pool.clone());
        if let Some(limit) = self.limit.take() {
            self.playback = Preloaded::load(&reader, limit, pool.config().placement)
                .map(|capture| Lender::new(Playback::new(capture, Arc::clone(&self.progress))));
        }
        Ok(match &self.playback {
            Some(playback) => Box::new(PlaybackQueue { playback: playback.lend()?, pool }),
            None => Box::new(FileQueue { reader, pool }),
        })
    }
}
