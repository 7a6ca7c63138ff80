//! Reading a looped capture into memory, packed for copying.

use std::time::Duration;

use pollmode_mbuf::packed::{Line, Timestamp};
use pollmode_mbuf::{HugeArray, MemoryError, available_memory};
use zerocopy::{FromZeros, IntoBytes};

use super::reader::{Item, Reader};
use super::record::Record;
use crate::{DropReason, Hugepages, Placement, logging};

/// A capture is repeated up to so many bytes, because a burst that spans its end is copied in pieces.
const SHORTEST: usize = 16 << 10;

/// A capture's items, in order.
pub(super) struct Preloaded {
    /// The length of each plain frame. An item that is the next of `exceptions` has 0.
    pub(super) lens: HugeArray<u16>,
    pub(super) times: HugeArray<Timestamp>,
    /// Each frame begins a line, and zeros fill its last.
    pub(super) lines: HugeArray<Line>,
    pub(super) exceptions: HugeArray<Exception>,
}

/// An item that a length and a time do not describe.
#[derive(Clone, Copy)]
pub(super) enum Exception {
    Record { len: u32, missing: u32, has_time: bool, drop_reason: Option<DropReason> },
    OtherLinks(usize),
}

impl Exception {
    fn of(item: &Item<'_>) -> Option<Self> {
        match *item {
            Item::OtherLinks(count) => Some(Self::OtherLinks(count)),
            Item::Record(ref record @ Record { time, missing, drop_reason, .. }) => {
                let (len, has_time) = (record.len() as u32, time.is_some());
                let is_plain = (1..=u16::MAX.into()).contains(&len)
                    && (missing, has_time, drop_reason) == (0, true, None);
                (!is_plain).then_some(Self::Record { len, missing, has_time, drop_reason })
            }
        }
    }
}

/// A place in the arrays of a [`Preloaded`]. That of their end is its size.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Position {
    pub(super) item: usize,
    pub(super) line: usize,
    pub(super) exception: usize,
}

impl Position {
    fn after(self, item: &Item<'_>) -> Self {
        let len = if let Item::Record(record) = item { record.len() } else { 0 };
        Self {
            item: self.item + 1,
            line: self.line + len.div_ceil(Line::LEN),
            exception: self.exception + usize::from(Exception::of(item).is_some()),
        }
    }

    /// The bytes before it.
    pub(super) fn bytes(self) -> usize {
        self.item * (size_of::<u16>() + size_of::<Timestamp>())
            + self.line * Line::LEN
            + self.exception * size_of::<Exception>()
    }
}

/// The size of `reader`'s capture in memory, if it loops, and is within `limit` bytes both there and in its file.
pub(super) fn measure(reader: &Reader, limit: usize) -> Option<Position> {
    let mut end = Position::default();
    let loops = reader.scan(limit, |item| {
        end = end.after(item);
        (end.bytes() <= limit).then_some(())
    });
    loops.then_some(end)
}

impl Preloaded {
    /// `None` if the capture must be streamed. The memory is placed like that of `pool`.
    pub(super) fn load(reader: &Reader, limit: usize, pool: Placement) -> Option<Self> {
        let (end, path) = (measure(reader, limit)?, &reader.progress().path);
        let Some(mut capture) = Self::allocate(end, pool) else {
            let needed = end.bytes().div_ceil(1 << 20);
            logging::warn!(
                "`{path}` is streamed, which is slower, because the host cannot spare {needed} MiB to preload it"
            );
            return None;
        };
        let mut at = Position::default();
        let loops = reader.scan(limit, |item| capture.put(at, item).map(|next| at = next));
        // The file may have changed since it was measured.
        (loops && at == end).then(|| capture.repeated(SHORTEST / end.bytes()))
    }

    /// The same items, `laps` times over if there is room.
    fn repeated(self, laps: usize) -> Self {
        fn repeat<T: Copy>(lap: &[T], laps: usize) -> Option<HugeArray<T>> {
            HugeArray::new(lap.len() * laps, |at| lap[at % lap.len()]).ok()
        }
        let longer = || {
            Some(Self {
                lens: repeat(&self.lens, laps)?,
                times: repeat(&self.times, laps)?,
                lines: repeat(&self.lines, laps)?,
                exceptions: repeat(&self.exceptions, laps)?,
            })
        };
        (laps > 1).then(longer).flatten().unwrap_or(self)
    }

    fn allocate(end: Position, pool: Placement) -> Option<Self> {
        // The rest of the program has yet to get some of its memory, and cannot do without.
        let is_short = available_memory().is_some_and(|available| available / 2 < end.bytes());
        let hugepages = match (pool.hugepages, is_short) {
            (Hugepages::Never, true) => return None,
            (Hugepages::Never, false) => Hugepages::Never,
            (_, true) => Hugepages::Require,
            (_, false) => Hugepages::Prefer,
        };
        let mut placement = Placement::default().on(pool.node);
        placement.hugepages = hugepages;
        Self::zeroed(end, placement).ok()
    }

    fn zeroed(end: Position, placement: Placement) -> Result<Self, MemoryError> {
        Ok(Self {
            lines: HugeArray::placed(end.line, placement, |_| Line::new_zeroed())?,
            lens: HugeArray::placed(end.item, placement, |_| 0)?,
            times: HugeArray::placed(end.item, placement, |_| Timestamp::default())?,
            exceptions: HugeArray::placed(end.exception, placement, |_| Exception::OtherLinks(0))?,
        })
    }

    /// Returns the position after `item`, if it fits.
    fn put(&mut self, at: Position, item: &Item<'_>) -> Option<Position> {
        let (next, exception) = (at.after(item), Exception::of(item));
        if let Some(exception) = exception {
            *self.exceptions.get_mut(at.exception)? = exception;
        }
        if let Item::Record(record @ Record { parts: [header, rest], time, .. }) = item {
            *self.lens.get_mut(at.item)? = exception.map_or(record.len() as u16, |_| 0);
            self.times[at.item] = time.unwrap_or(Duration::ZERO).into();
            let frame = &mut self.lines.get_mut(at.line..next.line)?.as_mut_bytes()[..record.len()];
            frame[..header.len()].copy_from_slice(header);
            frame[header.len()..].copy_from_slice(rest);
        }
        Some(next)
    }

    /// The item at `at`, and the position after it.
    #[inline]
    pub(super) fn get(&self, at: Position) -> (Item<'_>, Position) {
        let mut next = Position { item: at.item + 1, ..at };
        let (len, missing, has_time, drop_reason) = match self.lens[at.item] {
            0 => {
                next.exception += 1;
                match self.exceptions[at.exception] {
                    Exception::OtherLinks(count) => return (Item::OtherLinks(count), next),
                    Exception::Record { len, missing, has_time, drop_reason } => {
                        (len as usize, missing, has_time, drop_reason)
                    }
                }
            }
            len => (len.into(), 0, true, None),
        };
        next.line += len.div_ceil(Line::LEN);
        let parts = [&[][..], &self.lines[at.line..].as_bytes()[..len]];
        let time = has_time.then(|| self.times[at.item].into());
        (Item::Record(Record { parts, time, missing, drop_reason }), next)
    }
}
