//! The transmit queue of a file: it copies packets into blocks of pcap records, which go round between the worker
//! and the writer thread.
//!
//! A packet counts as sent when its whole record has been written. A ledger has one writer, so the thread only
//! publishes its totals, and the queue enters them.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use pollmode_mbuf::sync::{Biased, Owner};
use rtrb::{Consumer, Producer, RingBuffer};

use super::Settings;
use crate::driver::{Handover, Ledger, Predecessor, Transmit};
use crate::drivers::pcap::record_format::{LONGEST_RECORD, RECORD_HEADER, RecordFormat};
use crate::{Burst, Caches, Clock, DropReason, Error, Flags, Mbuf, Result};

/// The least time between two blocks that are not full, so that waking the thread costs little.
const PLAIN_DELAY_MS: u32 = 1;
/// Likewise when each is compressed by itself, and small ones would not shrink.
pub(super) const COMPRESSED_DELAY_MS: u32 = 100;

/// Only runts make a block full by their number.
const MOST_RECORDS: usize = LONGEST_RECORD / 64;
const BLOCK_SIZE: usize = LONGEST_RECORD + MOST_RECORDS * size_of::<Lens>();

#[derive(Clone, Copy)]
pub(super) struct Lens {
    pub(super) record: u32,
    pub(super) packet: u32,
}

/// Neither of its lists ever grows.
pub(super) struct Block {
    bytes: Vec<u8>,
    lens: Vec<Lens>,
    snaplen: u32,
}

/// Some consecutive records of a block.
#[derive(Clone, Copy)]
pub(super) struct Records<'a> {
    pub(super) bytes: &'a [u8],
    pub(super) lens: &'a [Lens],
    pub(super) snaplen: u32,
    /// Whether they are pcapng's blocks, and not pcap's records.
    pub(super) are_blocks: bool,
}

impl Block {
    fn new() -> Option<Self> {
        let mut block = Self { bytes: Vec::new(), lens: Vec::new(), snaplen: 0 };
        block.bytes.try_reserve_exact(LONGEST_RECORD).ok()?;
        block.lens.try_reserve_exact(MOST_RECORDS).ok()?;
        // Touched now, since a page fault may wait for the very disk that is slow.
        block.bytes.resize(LONGEST_RECORD, 1);
        block.lens.resize(block.lens.capacity(), Lens { record: 1, packet: 1 });
        Some(block)
    }

    pub(super) fn records(&self) -> Records<'_> {
        Records { bytes: &self.bytes, lens: &self.lens, snaplen: self.snaplen, are_blocks: false }
    }

    fn append(&mut self, packet: &Mbuf, format: &RecordFormat, now: Duration) -> bool {
        self.lens.len() < self.lens.capacity()
            && format.append(packet, now, &mut self.bytes).is_some_and(|record| {
                self.lens.push(Lens { record: record as u32, packet: packet.len() as u32 });
                true
            })
    }
}

impl<'a> Records<'a> {
    pub(super) fn len(self) -> usize {
        self.lens.len()
    }

    pub(super) fn split_at(self, count: usize) -> (Self, Self) {
        let lens = self.lens.split_at(count);
        let bytes = self.bytes.split_at(lens.0.iter().map(|len| len.record as usize).sum());
        (
            Self { bytes: bytes.0, lens: lens.0, ..self },
            Self { bytes: bytes.1, lens: lens.1, ..self },
        )
    }

    /// The words of each record's header, and its packet.
    pub(super) fn iter(mut self) -> impl Iterator<Item = ([u32; 4], &'a [u8])> {
        self.lens.iter().filter_map(move |len| {
            let (header, packet) =
                self.bytes.split_off(..len.record as usize)?.split_at(RECORD_HEADER);
            Some((std::array::from_fn(|nth| u32::from_ne_bytes(header.as_chunks().0[nth])), packet))
        })
    }
}

/// What the worker, the writer thread and the control thread tell each other without a lock.
#[derive(Default)]
pub(super) struct Shared {
    pub(super) is_down: AtomicBool,
    pub(super) has_failed: AtomicBool,
    /// Whether the thread is to drop the records that it cannot write now.
    pub(super) is_draining: AtomicBool,
    pub(super) packets: AtomicU64,
    pub(super) bytes: AtomicU64,
    /// Packets that were dropped before the file was begun, and because it could not be written.
    pub(super) stopped: AtomicU64,
    pub(super) unwritable: AtomicU64,
    snaplen: AtomicU32,
    keep_time: AtomicBool,
    delay_ms: AtomicU32,
}

impl Shared {
    /// The queue follows `settings` from its next block.
    pub(super) fn set(&self, settings: &Settings) {
        let delay = if settings.encoding.is_zstd { COMPRESSED_DELAY_MS } else { PLAIN_DELAY_MS };
        self.delay_ms.store(delay, Ordering::Relaxed);
        self.snaplen.store(settings.snaplen, Ordering::Relaxed);
        self.keep_time.store(settings.keep_time, Ordering::Relaxed);
    }
}

/// One side's ends of the two rings. Each has room for all the blocks.
pub(super) struct Rings {
    pub(super) outgoing: Producer<Block>,
    pub(super) incoming: Consumer<Block>,
}

/// The blocks for `size` bytes, the worker's rings and the thread's.
pub(super) fn allocate(size: usize) -> Result<(Vec<Block>, Rings, Rings)> {
    let count = size / BLOCK_SIZE;
    let blocks = (0..count).map(|_| Block::new()).collect::<Option<_>>().ok_or_else(|| {
        Error::runtime(format!("there is no memory for a buffer of {} MiB", size >> 20))
            .with_remedy("lower `buffer_mib`")
    })?;
    let (full, empty) = (RingBuffer::new(count), RingBuffer::new(count));
    Ok((
        blocks,
        Rings { outgoing: full.0, incoming: empty.1 },
        Rings { outgoing: empty.0, incoming: full.1 },
    ))
}

/// The worker's side. It outlasts a restart of its port, with all that it holds.
pub(super) struct Spool {
    filling: Option<Block>,
    /// A stack, so that the blocks in use stay in the cache.
    free: Vec<Block>,
    rings: Rings,
    /// How many blocks the thread has.
    lent: usize,
    lent_at: Instant,
    format: RecordFormat,
    /// The packets that it has taken, and that are in no ledger yet.
    uncounted: usize,
    /// The thread's totals that are in a ledger already.
    counted: [u64; 4],
    shared: Arc<Shared>,
    writer: Thread,
}

impl Spool {
    pub(super) fn new(
        free: Vec<Block>,
        rings: Rings,
        shared: Arc<Shared>,
        writer: Thread,
        clock: Clock,
    ) -> Self {
        let format = RecordFormat { snaplen: 0, keep_time: false, clock };
        Self {
            filling: None,
            free,
            rings,
            lent: 0,
            lent_at: Instant::now(),
            format,
            uncounted: 0,
            counted: [0; 4],
            shared,
            writer,
        }
    }

    fn transmit(&mut self, burst: &mut Burst, caches: &mut Caches, ledger: &Ledger) {
        self.collect(ledger);
        if self.shared.has_failed.load(Ordering::Relaxed) {
            ledger.dropped_packets(DropReason::DeviceError, burst);
            caches.free(burst);
        } else if !self.shared.is_down.load(Ordering::Relaxed) {
            let (now, mut taken) = (self.format.clock.now(), 0);
            while taken < burst.len() {
                self.begin_block();
                let Some(block) = &mut self.filling else { break };
                let rest = burst[taken..].iter();
                taken += rest.take_while(|packet| block.append(packet, &self.format, now)).count();
                if taken < burst.len() {
                    self.lend();
                }
            }
            self.uncounted += taken;
            caches.free_front(burst, taken);
        }
        self.lend_if_due();
    }

    fn begin_block(&mut self) {
        if self.filling.is_none()
            && let Some(mut block) = self.free.pop()
        {
            self.format.snaplen = self.shared.snaplen.load(Ordering::Relaxed);
            self.format.keep_time = self.shared.keep_time.load(Ordering::Relaxed);
            block.bytes.clear();
            block.lens.clear();
            block.snaplen = self.format.snaplen;
            self.filling = Some(block);
        }
    }

    /// While the thread is busy the block goes on filling, so a slow disk has the whole buffer to catch up in.
    fn lend_if_due(&mut self) {
        let delay = || Duration::from_millis(self.shared.delay_ms.load(Ordering::Relaxed).into());
        if self.lent == 0 && self.filling.is_some() && self.lent_at.elapsed() >= delay() {
            self.lend();
        }
    }

    fn lend(&mut self) {
        if self.filling.take().is_some_and(|block| self.rings.outgoing.push(block).is_ok()) {
            (self.lent, self.lent_at) = (self.lent + 1, Instant::now());
            // A futex, which neither locks nor waits.
            self.writer.unpark();
        }
    }

    /// Takes back the blocks that are done, and counts what has become of their packets.
    fn collect(&mut self, ledger: &Ledger) {
        if self.lent == 0 {
            return;
        }
        while let Ok(block) = self.rings.incoming.pop() {
            self.free.push(block);
            self.lent -= 1;
        }
        // After the blocks, so that the totals include them.
        let Shared { packets, bytes, stopped, unwritable, .. } = &*self.shared;
        let totals =
            [packets, bytes, stopped, unwritable].map(|total| total.load(Ordering::Relaxed));
        if totals != self.counted {
            let [packets, bytes, stopped, unwritable] =
                std::array::from_fn(|nth| (totals[nth] - self.counted[nth]) as usize);
            ledger.passed(packets, bytes);
            ledger.dropped(DropReason::Stopped, stopped);
            ledger.dropped(DropReason::DeviceError, unwritable);
            self.uncounted -= packets + stopped + unwritable;
            self.counted = totals;
        }
    }

    /// Returns whether any packet has yet to be counted.
    fn reap(&mut self, ledger: &Ledger) -> bool {
        self.collect(ledger);
        self.lend_if_due();
        self.lent > 0 || self.filling.is_some()
    }

    /// Waits until every packet is written, or dropped because it cannot be.
    fn drain(&mut self, ledger: &Ledger) {
        self.shared.is_draining.store(true, Ordering::Relaxed);
        self.lend();
        while self.reap(ledger) {
            self.writer.unpark();
            thread::sleep(Duration::from_micros(200));
        }
        self.shared.is_draining.store(false, Ordering::Relaxed);
    }
}

pub(crate) struct SpoolQueue {
    spool: Owner<Spool>,
    unwritten: Unwritten,
    shared: Arc<Shared>,
    handover: Handover,
}

impl SpoolQueue {
    pub(super) fn new(
        spool: &Arc<Biased<Spool>>,
        shared: &Arc<Shared>,
        handover: &Handover,
    ) -> Result<Self> {
        let owner = spool
            .own()
            .ok_or_else(|| Error::runtime("a queue from the last start is still open"))?;
        handover.take(|left: &Unwritten| Arc::ptr_eq(&left.0, spool));
        Ok(Self {
            spool: owner,
            unwritten: Unwritten(Arc::clone(spool)),
            shared: Arc::clone(shared),
            handover: handover.clone(),
        })
    }
}

#[derive(Clone)]
struct Unwritten(Arc<Biased<Spool>>);

impl Predecessor for Unwritten {
    fn is_transmit(&self) -> bool {
        true
    }

    fn abandon(&mut self, ledger: &Ledger) {
        self.0.visit(|spool| spool.drain(ledger));
    }
}

impl Transmit for SpoolQueue {
    fn transmit(&mut self, burst: &mut Burst, caches: &mut Caches, ledger: &Ledger) {
        self.spool.enter(|spool| spool.transmit(burst, caches, ledger));
    }

    fn reap(&mut self, _: &mut Caches, ledger: &Ledger) -> bool {
        // A restart need not wait for the disk, since the next queue takes over.
        self.spool.enter(|spool| spool.reap(ledger)) != Some(false)
            && !self.handover.is_restarting()
    }

    fn is_link_down(&mut self) -> bool {
        self.shared.is_down.load(Ordering::Relaxed)
    }

    fn offloads(&self) -> Flags {
        Flags::TRUNCATED
    }

    fn outlasts_sender(&self) -> bool {
        true
    }

    fn spooled(&mut self) -> u64 {
        self.spool.enter(|spool| spool.uncounted as u64).unwrap_or(0)
    }

    fn drain(&mut self, ledger: &Ledger) {
        self.spool.enter(|spool| spool.drain(ledger));
    }

    fn close(&mut self, ledger: &Ledger) {
        if self.handover.is_restarting() {
            self.handover.leave(self.unwritten.clone());
        } else {
            self.unwritten.abandon(ledger);
        }
    }
}
