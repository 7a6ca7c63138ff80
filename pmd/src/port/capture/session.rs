//! The reader's side of a capture: a ring from each of the port's ledgers.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use pollmode_mbuf::Ledger;
use pollmode_mbuf::capture_tap::{CaptureTaps, Interest};
use pollmode_rss::flow::PatternFilter;
use rtrb::{Consumer, RingBuffer};

use super::copier::Copier;
use super::{Captured, Direction, Selection, record};
use crate::Result;
use crate::base::error::refuse;
use crate::base::lock::lock;
use crate::limits;

/// The bytes that a capture's rings share, within the bounds for each.
const ALL_RINGS: usize = 64 << 20;
const SMALLEST_RING: usize = 2 * limits::MAX_CAPTURED as usize;
const LARGEST_RING: usize = 8 << 20;

/// A ledger of a port, to which a capture can add a tap.
pub(crate) struct CapturePoint {
    pub(crate) ledger: Arc<dyn AsRef<Ledger> + Send + Sync>,
    pub(crate) direction: Direction,
    pub(crate) queue: u16,
    pub(crate) visible: Interest,
}

impl CapturePoint {
    fn taps(&self) -> &CaptureTaps {
        CaptureTaps::of((*self.ledger).as_ref())
    }
}

pub(crate) struct Session {
    pub(super) selection: Selection,
    pub(super) pattern: Option<PatternFilter>,
    pub(super) lost: Arc<AtomicU64>,
    readers: Mutex<Vec<Reader>>,
}

/// The reading end of one tap's ring.
struct Reader {
    point: CapturePoint,
    missed_before: u64,
    ring: Consumer<u8>,
}

impl Session {
    pub(crate) fn new(selection: &Selection) -> Result<Arc<Self>> {
        if !(1..=limits::MAX_CAPTURED).contains(&selection.snaplen) {
            let cause = format!("a capture cannot keep {} bytes of a packet", selection.snaplen);
            return refuse(cause, format!("ask for 1 to {}", limits::MAX_CAPTURED));
        }
        let pattern = &selection.pattern;
        let filter = (!pattern.is_empty()).then(|| PatternFilter::new(pattern)).transpose()?;
        Ok(Arc::new(Self {
            selection: selection.clone(),
            pattern: filter.map(PatternFilter::with_first_fragments),
            lost: Arc::default(),
            readers: Mutex::default(),
        }))
    }

    fn id(&self) -> usize {
        std::ptr::from_ref(self).addr()
    }

    /// Adds a tap to each of `points` that has none of this capture's yet.
    pub(crate) fn attach(&self, points: Vec<CapturePoint>) {
        let size = (ALL_RINGS / points.len().max(1)).clamp(SMALLEST_RING, LARGEST_RING);
        let mut readers = lock(&self.readers);
        for point in points {
            let Selection { received, sent, dropped, .. } = self.selection;
            let mut interest = point.visible;
            interest.set(Interest::DROPPED, dropped);
            if !(if point.direction == Direction::Rx { received } else { sent }) {
                interest -= Interest::PASSED;
            }
            if interest.is_empty()
                || readers.iter().any(|reader| std::ptr::eq(reader.point.taps(), point.taps()))
            {
                continue;
            }
            let (producer, ring) = RingBuffer::new(size);
            let copier = Copier::new(self, &point, interest, producer);
            point.taps().add(self.id(), interest, Box::new(copier));
            readers.push(Reader { missed_before: point.taps().missed(), point, ring });
        }
    }

    pub(crate) fn detach(&self) {
        lock(&self.readers).iter().for_each(|reader| reader.point.taps().remove(self.id()));
    }

    pub(super) fn read(&self) -> Vec<Captured> {
        let mut packets = Vec::new();
        for Reader { ring, .. } in lock(&self.readers).iter_mut() {
            // Only what is there now, so that a flood cannot keep the reader. Records are pushed whole.
            let waiting = ring.slots() as u64;
            let mut records = std::io::Read::take(ring, waiting);
            packets.extend(std::iter::from_fn(|| record::read(&mut records).ok()));
        }
        packets.sort_by_key(|packet| packet.time);
        packets
    }

    pub(super) fn lost(&self) -> u64 {
        let missed = |reader: &Reader| reader.point.taps().missed() - reader.missed_before;
        let missed: u64 = lock(&self.readers).iter().map(missed).sum();
        self.lost.load(Ordering::Relaxed) + missed
    }
}
