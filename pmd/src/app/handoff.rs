//! Packets that one worker hands to another of its stage.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

use crossbeam::utils::CachePadded;
use pollmode_mbuf::sync::TryLock;
use pollmode_rxq::Waker;
use rtrb::{Consumer, Producer, RingBuffer};

use super::output::Origin;
use crate::base::error::OrCannot;
use crate::worker::Wait;
use crate::{Burst, MAX_BURST, Mbuf, Result, Sleeper};

/// How many live packets can be on their way to one worker.
const DEPTH: usize = 1024;
/// The same, and then how many that can wait.
pub(super) const DEPTHS: [usize; 2] = [DEPTH, 256];

struct Handed {
    packet: Mbuf,
    target: u16,
    input: u16,
    wait: Wait,
    /// A ring that a file may feed has `Wait::Forever` even while its traffic is all live.
    is_of_file: bool,
}

impl Handed {
    /// Packets that can wait have a ring of their own, so that they hold up no live ones.
    fn ring(&self) -> usize {
        usize::from(self.wait != Wait::Never)
    }
}

/// The way to one worker. Senders hold the lock for one copy of a burst's pointers.
struct Inbox {
    back: TryLock<Back>,
    waker: Waker,
}

struct Back {
    rings: [Producer<Handed>; 2],
    /// How many packets of files were ever put in.
    of_files: u64,
    /// Whether the worker has stopped.
    is_closed: bool,
}

/// One worker's end.
pub(super) struct Handoff {
    inboxes: Arc<[Inbox]>,
    /// Whether any worker of the stage has handed on a packet. Until then a round skips the rings.
    is_used: Arc<CachePadded<AtomicBool>>,
    pub(super) index: usize,
    /// The mutex is never locked. It only lets a `Worker` be `Sync`.
    fronts: Mutex<[Consumer<Handed>; 2]>,
    /// What this call has handed on, and what still waits for room.
    outbox: Vec<Handed>,
    /// How many of those are for each ring of each worker.
    counts: Vec<[usize; 2]>,
    pub(super) taken: u64,
    pub(super) taken_of_files: u64,
    pub(super) given: u64,
}

#[inline(always)]
fn fronts<T>(fronts: &mut Mutex<T>) -> &mut T {
    fronts.get_mut().unwrap_or_else(PoisonError::into_inner)
}

impl Handoff {
    /// The end of each of a stage's `workers`.
    pub(super) fn for_stage(workers: usize) -> Result<Vec<Self>> {
        let inbox = |_| {
            let [(live, live_front), (waiting, waiting_front)] = DEPTHS.map(RingBuffer::new);
            let back = TryLock::new(Back { rings: [live, waiting], of_files: 0, is_closed: false });
            Ok((
                Inbox { back, waker: Waker::new().or_cannot("make a worker")? },
                [live_front, waiting_front],
            ))
        };
        let (inboxes, fronts): (Vec<_>, Vec<_>) = (0..workers).map(inbox).collect::<Result<_>>()?;
        let (inboxes, is_used) = (Arc::from(inboxes), Arc::default());
        let end = |(index, fronts)| Self {
            inboxes: Arc::clone(&inboxes),
            is_used: Arc::clone(&is_used),
            index,
            fronts: Mutex::new(fronts),
            outbox: Vec::with_capacity(DEPTH + 4 * MAX_BURST),
            counts: vec![[0; 2]; workers],
            taken: 0,
            taken_of_files: 0,
            given: 0,
        };
        Ok(fronts.into_iter().enumerate().map(end).collect())
    }

    #[inline]
    pub(super) fn workers(&self) -> usize {
        self.counts.len()
    }

    #[inline]
    pub(super) fn stage(
        &mut self,
        target: usize,
        packet: Mbuf,
        input: usize,
        wait: Wait,
        is_of_file: bool,
    ) {
        let handed =
            Handed { packet, target: target as u16, input: input as u16, wait, is_of_file };
        self.counts[target][handed.ring()] += 1;
        self.outbox.push(handed);
    }

    #[inline(always)]
    pub(super) fn has_unsent(&self) -> bool {
        !self.outbox.is_empty()
    }

    #[inline(always)]
    pub(super) fn has_arrivals(&mut self) -> bool {
        self.is_used.load(Ordering::Relaxed)
            && !fronts(&mut self.fronts).iter().all(Consumer::is_empty)
    }

    /// Passes on what there is room for, and gives `discard` the packets that cannot wait. Returns whether any of a file does.
    pub(super) fn flush(&mut self, mut discard: impl FnMut(Mbuf, &'static str)) -> bool {
        if !self.is_used.load(Ordering::Relaxed) {
            self.is_used.store(true, Ordering::Relaxed);
        }
        let Self { inboxes, outbox, counts, given, .. } = self;
        for (nth, count) in
            counts.as_flattened_mut().iter_mut().enumerate().filter(|(_, count)| **count > 0)
        {
            let (target, ring) = (nth / 2, nth % 2);
            let packets = outbox
                .extract_if(.., |handed| (handed.target.into(), handed.ring()) == (target, ring));
            let mut back = inboxes[target].back.take();
            let Back { rings, of_files, is_closed } = &mut *back;
            let ring = &mut rings[ring];
            if *is_closed {
                packets.for_each(|handed| discard(handed.packet, "stopped"));
                *count = 0;
            } else if let Ok(room) = ring.write_chunk_uninit(ring.slots().min(*count)) {
                let moved = room.fill_from_iter(
                    packets.inspect(|handed| *of_files += u64::from(handed.wait == Wait::Forever)),
                );
                (*count, *given) = (*count - moved, *given + moved as u64);
                drop(back);
                inboxes[target].waker.wake();
            }
        }
        let (mut kept, mut has_file) = (0, false);
        let cannot_wait = |handed: &mut Handed| {
            // Nothing pauses a ring of live traffic, so that would fill the pool.
            let is_of_file = handed.is_of_file;
            let waits = is_of_file || (handed.wait != Wait::Never && kept < DEPTH);
            (kept, has_file) = (kept + usize::from(waits), has_file || is_of_file);
            !waits
        };
        for handed in outbox.extract_if(.., cannot_wait) {
            counts[usize::from(handed.target)][handed.ring()] -= 1;
            discard(handed.packet, "worker_busy");
        }
        has_file
    }

    /// Where the next packet of a ring came from.
    pub(super) fn next_origin(&mut self, ring: usize) -> Option<Origin> {
        fronts(&mut self.fronts)[ring]
            .peek()
            .ok()
            .map(|handed| Origin { holder: handed.input.into(), wait: handed.wait })
    }

    /// Fills `burst` with the next packets, as far as they have this `origin`.
    pub(super) fn receive(&mut self, ring: usize, origin: Origin, burst: &mut Burst) {
        while burst.room() > 0
            && self.next_origin(ring) == Some(origin)
            && let Ok(Handed { packet, .. }) = fronts(&mut self.fronts)[ring].pop()
        {
            pollmode_mbuf::prefetch(packet.data().as_ptr());
            let pushed = burst.push(packet);
            debug_assert!(pushed.is_ok(), "there was room");
        }
        self.taken += burst.len() as u64;
        self.taken_of_files += if origin.wait == Wait::Forever { burst.len() as u64 } else { 0 };
    }

    /// Whether a file's packets are on their way to this worker, or wait to leave it.
    pub(super) fn has_file_packets(&self) -> bool {
        self.inboxes[self.index].back.take().of_files > self.taken_of_files
            || self.outbox.iter().any(|handed| handed.wait == Wait::Forever)
    }

    pub(super) fn arm(&self, sleeper: &mut Sleeper) {
        self.inboxes[self.index].waker.arm(sleeper);
    }

    /// Takes no more, and returns all that is left in either direction.
    pub(super) fn close(&mut self) -> impl Iterator<Item = Mbuf> {
        self.inboxes[self.index].back.take().is_closed = true;
        self.taken += fronts(&mut self.fronts).iter().map(Consumer::slots).sum::<usize>() as u64;
        self.counts.fill([0; 2]);
        let arrived = fronts(&mut self.fronts)
            .iter_mut()
            .flat_map(|front| std::iter::from_fn(|| front.pop().ok()));
        arrived.chain(self.outbox.drain(..)).map(|handed| handed.packet)
    }
}
