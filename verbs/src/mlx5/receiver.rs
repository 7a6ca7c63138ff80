//! A receive ring that is written directly.
#![expect(unsafe_code, reason = "lends buffers to the device, through a ring that it reads")]

use std::mem;
use std::sync::Arc;
use std::time::Duration;

use pollmode_mbuf::device::{self, Blank, Geometry};
use pollmode_mbuf::{Burst, Cache, Caches, Flags, Ledger, MAX_BURST, Mbuf};

use super::completions::CompletionRing;
use super::dv::{DeviceClock, Ring};
use super::kernels::{self, Kernels, Lending, Scalar};
use super::layout::{Cqe, NO_MORE_BUFFERS, Reading, Unit, data_segment};
use super::order;
use crate::object::completion::has_let_go;
use crate::queue::{Owner, chain_backwards, count_failed_receive, stop};
use crate::{Armed, Error, Fault, MemoryRegion, ReceiveRing, Result, RingShape, State};

/// Where a receive ring is.
pub(super) struct ReceiveMemory {
    pub(super) ring: Ring,
    pub(super) record: *mut u32,
    /// Keeps both alive, and can make the device let go of the buffers.
    pub(super) owner: Box<dyn Owner>,
}

/// A receive ring of mlx5, and the buffers that are posted to it. Requests complete in order.
pub struct DirectReceiver {
    memory: ReceiveMemory,
    completions: CompletionRing,
    /// A run of `segments` for each request. From `head` to `posted` they are all there, and the device's.
    buffers: Box<[Option<Blank>]>,
    shape: RingShape,
    /// Counts of requests since the last reset.
    head: usize,
    posted: usize,
    /// Whether the kernels can do the work: one buffer for each packet, and packed completions.
    is_simple: bool,
    has_vectors: bool,
    reading: Reading,
    lending: Lending,
    clock: Option<DeviceClock>,
    fault: Option<Fault>,
    region: Arc<MemoryRegion>,
}

// SAFETY: the pointers lead into memory that its owner keeps alive, and that nothing else writes.
unsafe impl Send for DirectReceiver {}

impl DirectReceiver {
    /// An empty ring. Of what its completions say, the `believed` flags reach the packets.
    ///
    /// # Safety
    /// `memory` is true, and its ring completes in `completions`, which has room for `shape.requests`.
    pub(super) unsafe fn new(
        memory: ReceiveMemory,
        completions: CompletionRing,
        region: &Arc<MemoryRegion>,
        shape: RingShape,
        believed: Flags,
        clock: Option<DeviceClock>,
    ) -> Result<Self> {
        let (count, units) =
            (memory.ring.count as usize, memory.ring.stride as usize / size_of::<Unit>());
        if !count.is_power_of_two()
            || count < shape.requests
            || units != shape.segments.next_power_of_two()
        {
            return Err(Error::Unsupported {
                what: "libmlx5 made a receive ring of another shape than was asked for",
                instead: "unset MLX5_QP_SIGNATURE and MLX5_RWQ_SIGNATURE, or use `datapath=verbs`",
            });
        }
        let (pool, key) = (region.pool.config(), region.key);
        Ok(Self {
            is_simple: shape.segments == 1 && completions.is_packed(),
            has_vectors: kernels::has_vectors(),
            memory,
            completions,
            buffers: (0..count * shape.segments).map(|_| None).collect(),
            shape,
            head: 0,
            posted: 0,
            reading: Reading::new(pool.headroom, pool.data_room() as u16, believed),
            lending: Lending {
                geometry: Geometry::of(&region.pool),
                headroom: pool.headroom.into(),
                room: pool.data_room(),
                key,
            },
            clock,
            fault: None,
            region: Arc::clone(region),
        })
    }

    /// How many requests it has posted since it was last started.
    #[inline]
    pub fn posted(&self) -> usize {
        self.posted
    }

    /// Whether a completion is waiting.
    pub fn has_backlog(&self) -> bool {
        self.completions.peek().is_some()
    }

    /// A count's place in the ring, and how many places are left before the end.
    #[inline(always)]
    fn place(&self, count: usize) -> (usize, usize) {
        let len = self.memory.ring.count as usize;
        (count & (len - 1), len - (count & (len - 1)))
    }

    #[inline(always)]
    fn requests(&self) -> *mut Unit {
        self.memory.ring.start.cast()
    }

    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx2,movbe")]
    fn receive_with_vectors(
        &mut self,
        burst: &mut Burst,
        caches: &mut Caches,
        ledger: &Ledger,
    ) -> usize {
        // SAFETY: this function has the features.
        unsafe { self.receive_with::<kernels::Avx2>(burst, caches, ledger) }
    }

    #[inline(never)]
    fn receive_without_vectors(
        &mut self,
        burst: &mut Burst,
        caches: &mut Caches,
        ledger: &Ledger,
    ) -> usize {
        // SAFETY: these need no feature.
        unsafe { self.receive_with::<Scalar>(burst, caches, ledger) }
    }

    /// # Safety
    /// The CPU has the features that `K` needs.
    #[inline(always)]
    unsafe fn receive_with<K: Kernels>(
        &mut self,
        burst: &mut Burst,
        caches: &mut Caches,
        ledger: &Ledger,
    ) -> usize {
        let (room, (index, before_end)) = (burst.room(), self.place(self.head));
        let most =
            if self.is_simple { room.min(before_end).min(self.posted - self.head) } else { 0 };
        let arrived = self.completions.peek_received(most);
        let mut count = arrived.len();
        if count > 0 {
            let (requests, posted) = (
                self.requests().wrapping_add(index),
                self.buffers.as_mut_ptr().wrapping_add(index),
            );
            // SAFETY: these requests were posted and have completed, and the kernel describes each buffer
            // within its bounds and moves it into the burst, which has room.
            unsafe {
                device::append(
                    burst,
                    count,
                    #[inline(always)]
                    |out| {
                        K::describe(
                            &self.reading,
                            arrived.as_ptr(),
                            requests,
                            posted.cast(),
                            out,
                            count,
                        )
                    },
                );
            };
            if let Some(clock) = &mut self.clock {
                stamp(burst, arrived, clock);
            }
            self.head += count;
            self.completions.consume(count);
        }
        if count < room && self.completions.peek().is_some() {
            count += self.receive_any(burst, ledger);
        }
        if self.is_short() {
            // SAFETY: the caller's promise.
            unsafe { self.refill::<K>(caches.of(&self.region.pool)) };
            if self.is_short() {
                ledger.alloc_failed();
            }
        }
        count
    }

    /// One completion at a time, whatever it is.
    #[inline(never)]
    fn receive_any(&mut self, burst: &mut Burst, ledger: &Ledger) -> usize {
        let (before, clock) = (burst.len(), self.clock.as_mut().map(DeviceClock::read));
        while let Some(&entry) = self.completions.peek().filter(|_| burst.room() > 0) {
            self.completions.consume(1);
            let is_expected = self.head < self.posted;
            if entry.is(Cqe::RECEIVED) && is_expected {
                let mut packet = self.assemble(&entry);
                if let Some(clock) = &clock {
                    packet.set_time(Duration::from_nanos(clock.nanos_at(entry.timestamp())));
                }
                let pushed = burst.push(packet);
                debug_assert!(pushed.is_ok(), "there was room");
            } else {
                let fault = self.completions.blame(&entry);
                fault.note(&mut self.fault);
                count_failed_receive(fault, ledger);
            }
            self.head += usize::from(is_expected);
        }
        burst.len() - before
    }

    /// Chains the buffers that the request at the head used. The others stay in their places.
    fn assemble(&mut self, entry: &Cqe) -> Mbuf {
        let (Reading { headroom, room, .. }, len) = (self.reading, entry.byte_count());
        let (first, description) =
            (self.place(self.head).0 * self.shape.segments, entry.describe(&self.reading));
        let used = (len.div_ceil(room.into()) as usize).clamp(1, self.shape.segments);
        chain_backwards(self.buffers[first..first + used].iter_mut().enumerate().filter_map(
            |(nth, buffer)| {
                let rest = (len - nth as u32 * u32::from(room)).min(room.into()) as u16;
                // SAFETY: it came from our pool's cache, its request has completed, and no length is over `room`.
                Some(unsafe {
                    if nth == 0 {
                        buffer.take()?.described(description)
                    } else {
                        buffer.take()?.filled(headroom, rest)
                    }
                })
            },
        ))
    }

    /// Posts as many requests as the pool allows, and publishes them.
    ///
    /// # Safety
    /// The CPU has the features that `K` needs.
    #[inline(always)]
    unsafe fn refill<K: Kernels>(&mut self, cache: &mut Cache) {
        let (wanted, (index, before_end)) =
            (self.head + self.shape.requests - self.posted, self.place(self.posted));
        let (requests, places) =
            (self.requests().wrapping_add(index), self.buffers.as_mut_ptr().wrapping_add(index));
        let most = if self.is_simple { wanted.min(before_end) } else { 0 };
        // SAFETY: these places are empty and their requests are not posted. The kernel takes over the blanks.
        let count = unsafe {
            device::take_blanks(
                cache,
                most,
                #[inline(always)]
                |blanks, count| K::lend(&self.lending, blanks, places.cast(), requests, count),
            )
        };
        self.posted += count;
        if count < wanted {
            self.refill_any(cache);
        }
        // SAFETY: the record is the ring's, and the requests that it now covers describe our buffers.
        unsafe { order::publish(self.memory.record, (self.posted as u16).into()) };
    }

    #[inline(never)]
    fn refill_any(&mut self, cache: &mut Cache) {
        let (Lending { headroom, room, key, .. }, segments) = (self.lending, self.shape.segments);
        let units = segments.next_power_of_two();
        while self.is_short() {
            let index = self.place(self.posted).0;
            let request = self.requests().wrapping_add(index * units);
            for (nth, buffer) in self.buffers[index * segments..][..segments].iter_mut().enumerate()
            {
                *buffer = buffer.take().or_else(|| Blank::take(cache));
                let Some(buffer) = buffer else { return };
                // SAFETY: the request is within the ring, and is not posted.
                unsafe {
                    request.add(nth).write(data_segment(buffer.address() + headroom, room, key));
                };
            }
            if segments < units {
                // SAFETY: likewise.
                unsafe { request.add(segments).write(NO_MORE_BUFFERS) };
            }
            self.posted += 1;
        }
    }
}

/// Gives the last packets of `burst` the times in their completions.
#[inline(never)]
fn stamp(burst: &mut Burst, completions: &[Cqe], clock: &mut DeviceClock) {
    let clock = clock.read();
    for (packet, entry) in burst.iter_mut().rev().zip(completions.iter().rev()) {
        packet.set_time(Duration::from_nanos(clock.nanos_at(entry.timestamp())));
    }
}

impl ReceiveRing for DirectReceiver {
    #[inline]
    fn receive(&mut self, burst: &mut Burst, caches: &mut Caches, ledger: &Ledger) -> usize {
        #[cfg(target_arch = "x86_64")]
        if self.has_vectors {
            // SAFETY: the CPU has the features.
            return unsafe { self.receive_with_vectors(burst, caches, ledger) };
        }
        self.receive_without_vectors(burst, caches, ledger)
    }

    #[inline]
    fn fault(&self) -> Option<Fault> {
        self.fault
    }

    #[inline(always)]
    fn is_short(&self) -> bool {
        self.posted - self.head < self.shape.requests && self.fault.is_none()
    }

    fn arm(&mut self) -> Armed<'_> {
        self.completions.arm()
    }

    fn halt(&mut self, ledger: &Ledger, mut arrived: impl FnMut(Mbuf)) {
        Fault::Flushed.note(&mut self.fault);
        // The provider no longer cleans this completion queue, so a reset loses nothing that is in it.
        let has_let_go = stop(self.memory.owner.as_ref());
        let mut burst = Burst::new(MAX_BURST);
        while self.has_backlog() {
            self.receive_any(&mut burst, ledger);
            std::iter::from_fn(|| burst.pop_front()).for_each(&mut arrived);
        }
        if has_let_go {
            self.buffers.fill_with(|| None);
            (self.head, self.posted) = (0, 0);
        }
    }

    fn restart(&mut self, caches: &mut Caches) {
        if self.posted == 0 {
            self.fault = None;
            // SAFETY: these kernels need no feature.
            unsafe { self.refill::<Scalar>(caches.of(&self.region.pool)) };
        }
    }
}

impl Drop for DirectReceiver {
    fn drop(&mut self) {
        if self.head < self.posted && !has_let_go(&self.memory.owner.move_to(State::Reset)) {
            mem::forget(mem::take(&mut self.buffers));
        }
    }
}
