//! A receive queue that loops over a preloaded capture.

use std::sync::Arc;

use pollmode_mbuf::packed::{Copier, Frames};

use super::preload::{Position, Preloaded};
use super::progress::Progress;
use super::reader::Item;
use super::record::RECORDS_PER_POLL;
use crate::driver::{Lease, Ledger, Receive};
use crate::{Burst, Cache, Caches, DropReason, Pool, Sleeper};

/// A larger capture would only push the application's tables out of the caches.
const CACHED_BYTES: usize = 16 << 20;

/// What a restart keeps.
pub(super) struct Playback {
    capture: Preloaded,
    /// Always that of an item.
    next: Position,
    copier: Copier,
    progress: Arc<Progress>,
}

impl Playback {
    pub(super) fn new(capture: Preloaded, progress: Arc<Progress>) -> Self {
        Self { capture, next: Position::default(), copier: Copier::default(), progress }
    }

    #[inline(always)]
    fn move_to(&mut self, next: Position) {
        self.next = if next.item < self.capture.lens.len() { next } else { Position::default() };
    }

    /// Takes the plain frames that come next. Returns whether there were any.
    #[inline(always)]
    fn take_plain(&mut self, burst: &mut Burst, cache: &mut Cache) -> bool {
        let (Preloaded { lens, times, lines, .. }, at) = (&self.capture, self.next);
        let frames = Frames {
            lens: &lens[at.item..],
            times: &times[at.item..],
            lines: &lines[at.line..],
            outgrow_caches: size_of_val(&lines[..]) > CACHED_BYTES,
        };
        let (items, lines) = self.copier.copy(&frames, cache, burst);
        self.move_to(Position { item: at.item + items, line: at.line + lines, ..at });
        items > 0
    }

    /// Takes any items until the burst is full, and then counts the packets of other links that follow, as a
    /// streamed capture does.
    #[inline(never)]
    fn take_any(&mut self, burst: &mut Burst, cache: &mut Cache, ledger: &Ledger) {
        for _ in 0..RECORDS_PER_POLL {
            if self.capture.lens[self.next.item] > 0 && self.take_plain(burst, cache) {
                continue;
            }
            let (item, next) = self.capture.get(self.next);
            match item {
                Item::OtherLinks(count) => ledger.dropped(DropReason::OtherLinkType, count),
                Item::Record(record) => {
                    if burst.room() == 0 || !record.deliver(burst, cache, ledger, &self.progress) {
                        return;
                    }
                }
            }
            self.move_to(next);
        }
    }
}

pub(super) struct PlaybackQueue {
    pub(super) playback: Lease<Playback>,
    pub(super) pool: Pool,
}

impl Receive for PlaybackQueue {
    fn receive(&mut self, burst: &mut Burst, caches: &mut Caches, ledger: &Ledger) {
        let (playback, cache) = (&mut *self.playback, caches.of(&self.pool));
        playback.take_plain(burst, cache);
        if burst.room() > 0 || playback.capture.lens[playback.next.item] == 0 {
            playback.take_any(burst, cache, ledger);
        }
    }

    fn arm(&mut self, sleeper: &mut Sleeper) {
        sleeper.stay_awake();
    }

    fn is_patient(&self) -> bool {
        true
    }

    fn has_backlog(&self) -> bool {
        true
    }
}
