//! A receive queue that is kept full of a pool's buffers.

use std::mem;
use std::os::fd::BorrowedFd;
use std::ptr;
use std::sync::Arc;

use pollmode_mbuf::{Burst, Cache, Caches, DropReason, Ledger, MAX_BURST, Mbuf};
use rdma_sys::ibv_wc_status::{IBV_WC_LOC_LEN_ERR, IBV_WC_SUCCESS, IBV_WC_WR_FLUSH_ERR};
use rdma_sys::ibv_wq_state::{IBV_WQS_ERR, IBV_WQS_RDY, IBV_WQS_RESET};
use rdma_sys::{ibv_post_recv, ibv_post_wq_recv, ibv_qp_cap, ibv_recv_wr, ibv_sge, ibv_wc};

use crate::completion::{CompletionQueue, has_let_go};
use crate::queue_pair::State;
use crate::raw::Zeroed;
use crate::{Error, MemoryRegion, ObjectId, QueuePair, Result, WorkQueue};

/// The size of a receive queue.
#[derive(Clone, Copy, Debug)]
pub struct RingShape {
    /// The frames that it has room for.
    pub requests: usize,
    /// The buffers over which each may be scattered.
    pub segments: usize,
}

/// Where a [`Receiver`]'s frames enter.
#[derive(Clone)]
pub enum Inlet {
    /// A queue pair of its own, to attach flows to.
    Plain(Arc<QueuePair>),
    /// A work queue, to put in a table.
    Child(Arc<WorkQueue>),
}

/// A receive queue, and the buffers that are posted to it.
///
/// Requests complete in order, and each is posted again as soon as it has, so they form a ring.
pub struct Receiver {
    inlet: Inlet,
    completions: Arc<CompletionQueue>,
    /// Each links to the next, and to its run of `entries`.
    requests: Vec<ibv_recv_wr>,
    entries: Vec<ibv_sge>,
    /// The buffer behind each entry, at its full length. The device's until its request completes.
    buffers: Vec<Mbuf>,
    segments: usize,
    /// The request that completes next.
    head: usize,
    polled: Vec<ibv_wc>,
    /// Whether `polled[0]` was taken while arming, and is yet to be handled.
    peeked: bool,
    spares: Box<Burst>,
    failed: bool,
    region: Arc<MemoryRegion>,
}

// SAFETY: the raw pointers lead only into the receiver's own vectors.
unsafe impl Send for Receiver {}

impl Receiver {
    /// Makes a filled queue on `port` with a queue pair of its own.
    pub fn plain(region: &Arc<MemoryRegion>, port: u8, shape: RingShape) -> Result<Self> {
        Self::new(region, shape, |completions| {
            let (max_recv_wr, max_recv_sge) = (shape.requests as u32, shape.segments as u32);
            let mut limits = ibv_qp_cap {
                max_send_wr: 0,
                max_recv_wr,
                max_send_sge: 0,
                max_recv_sge,
                max_inline_data: 0,
            };
            Ok(Inlet::Plain(Arc::new(QueuePair::plain(
                &region.domain,
                port,
                completions,
                &mut limits,
            )?)))
        })
    }

    /// Makes a filled queue that can be the child of an RSS parent.
    pub fn child(region: &Arc<MemoryRegion>, shape: RingShape) -> Result<Self> {
        Self::new(region, shape, |completions| {
            Ok(Inlet::Child(Arc::new(WorkQueue::new(
                &region.domain,
                completions,
                shape.requests as u32,
                shape.segments as u32,
            )?)))
        })
    }

    fn new(
        region: &Arc<MemoryRegion>,
        shape: RingShape,
        inlet: impl FnOnce(&Arc<CompletionQueue>) -> Result<Inlet>,
    ) -> Result<Self> {
        let RingShape { requests, segments } = shape;
        assert!(requests > 0 && segments > 0, "a ring has room for something");
        let (mut caches, room) = (Caches::default(), region.pool.config().data_room());
        let buffers: Option<Vec<_>> =
            (0..requests * segments).map(|_| caches.of(&region.pool).alloc(room)).collect();
        let mut buffers =
            buffers.ok_or(Error { step: "taking buffers from the pool", errno: libc::ENOBUFS })?;
        let entry = |buffer: &mut Mbuf| ibv_sge {
            addr: address_of(buffer),
            length: room as u32,
            lkey: region.key,
        };
        let completions = CompletionQueue::new(&region.domain.context, requests, true)?;
        let mut receiver = Self {
            inlet: inlet(&completions)?,
            completions,
            requests: (0..requests).map(|_| Zeroed::zeroed()).collect(),
            entries: buffers.iter_mut().map(entry).collect(),
            buffers,
            segments,
            head: 0,
            polled: (0..MAX_BURST.min(requests)).map(|_| Zeroed::zeroed()).collect(),
            peeked: false,
            spares: Box::new(Burst::new(1)),
            failed: false,
            region: Arc::clone(region),
        };
        let (first_request, first_entry) =
            (receiver.requests.as_mut_ptr(), receiver.entries.as_mut_ptr());
        for (index, request) in receiver.requests.iter_mut().enumerate() {
            request.next = first_request.wrapping_add((index + 1) % requests);
            (request.sg_list, request.num_sge) =
                (first_entry.wrapping_add(index * segments), (segments as u32).cast_signed());
        }
        receiver.start().map(|()| receiver)
    }

    /// Where its frames enter.
    pub fn inlet(&self) -> &Inlet {
        &self.inlet
    }

    /// What events call it.
    pub fn id(&self) -> ObjectId {
        match &self.inlet {
            Inlet::Plain(pair) => pair.raw.id(),
            Inlet::Child(queue) => queue.raw.id(),
        }
    }

    /// Whether it has seen an error, and receives nothing until it [recovers](Self::recover).
    #[inline]
    pub fn has_failed(&self) -> bool {
        self.failed
    }

    /// Appends the frames that have arrived to `burst`, and posts as many buffers, in one call.
    /// A frame whose buffers cannot be replaced is dropped, so that the queue is always full.
    #[inline]
    pub fn receive(&mut self, burst: &mut Burst, caches: &mut Caches, ledger: &Ledger) {
        let room = burst.room().min(self.polled.len());
        if room == 0 || self.failed {
            return;
        }
        let count = if mem::take(&mut self.peeked) {
            1
        } else {
            self.completions.poll(&mut self.polled[..room])
        };
        if count == 0 {
            return;
        }
        let good = self.polled[..count]
            .iter()
            .take_while(|completion| completion.status == IBV_WC_SUCCESS)
            .count();
        let cache = caches.of(&self.region.pool);
        let delivered = if self.segments == 1 {
            self.swap_whole(good, burst, cache)
        } else {
            self.swap_scattered(good, burst, cache)
        };
        if delivered < good {
            ledger.alloc_failed();
            ledger.dropped(DropReason::NoBuffer, good - delivered);
        }
        if good < count {
            count_lost(&self.polled[good..count], DropReason::DeviceError, ledger);
            self.failed = true;
        } else {
            self.failed = self.post(count).is_err();
        }
    }

    /// Hands up the first `count` frames, each in one buffer, as far as there are replacements.
    #[inline]
    fn swap_whole(&mut self, count: usize, burst: &mut Burst, cache: &mut Cache) -> usize {
        if count == 0 {
            return 0;
        }
        self.spares.set_limit(count);
        let count = cache.alloc_burst(&mut self.spares, cache.data_room());
        let before_wrap = count.min(self.buffers.len() - self.head);
        for (slot, run) in [(self.head, 0..before_wrap), (0, before_wrap..count)] {
            let slots = self.buffers[slot..].iter_mut().zip(&mut self.entries[slot..]);
            for ((spare, completion), (buffer, entry)) in
                self.spares[run.clone()].iter_mut().zip(&self.polled[run]).zip(slots)
            {
                entry.addr = address_of(spare);
                mem::swap(spare, buffer);
                spare.truncate(completion.byte_len as usize);
            }
        }
        burst.take_from(&mut self.spares, count);
        count
    }

    /// The same for frames that may span buffers. Only those that a frame used are replaced.
    #[inline(never)]
    fn swap_scattered(&mut self, count: usize, burst: &mut Burst, cache: &mut Cache) -> usize {
        let (before, room) = (burst.len(), cache.data_room());
        for (nth, completion) in self.polled[..count].iter().enumerate() {
            let (len, first) = (
                completion.byte_len as usize,
                (self.head + nth) % self.requests.len() * self.segments,
            );
            let used = len.div_ceil(room).clamp(1, self.segments);
            self.spares.set_limit(used);
            cache.alloc_burst(&mut self.spares, room);
            if self.spares.len() < used {
                // Those that were found wait for the next frame.
                continue;
            }
            let slots =
                self.buffers[first..first + used].iter_mut().zip(&mut self.entries[first..]).rev();
            let filled = slots.zip(std::iter::from_fn(|| self.spares.pop_front())).map(
                |((buffer, entry), mut spare)| {
                    entry.addr = address_of(&mut spare);
                    mem::replace(buffer, spare)
                },
            );
            let frame = filled.reduce(|tail, mut head| {
                let chained = head.chain(tail);
                debug_assert!(chained.is_ok(), "a frame is far below the limit");
                head
            });
            if let Some(mut frame) = frame {
                frame.truncate(len);
                let pushed = burst.push(frame);
                debug_assert!(pushed.is_ok(), "no more were polled than fit");
            }
        }
        burst.len() - before
    }

    /// Posts `count` requests, at least one, from the head on, and moves the head past them.
    #[inline]
    fn post(&mut self, count: usize) -> Result<()> {
        let (ring, len) = (self.requests.as_mut_ptr(), self.requests.len());
        let wrap = |index: usize| index.checked_sub(len).unwrap_or(index);
        let (first, last) =
            (ring.wrapping_add(self.head), ring.wrapping_add(wrap(self.head + count - 1)));
        self.head = wrap(self.head + count);
        let mut refused = ptr::null_mut();
        // SAFETY: the ring is cut after `count` requests, for the length of the call. Their entries
        // describe registered buffers that we own, and keep until they complete or the queue is reset.
        let status = unsafe {
            let next = mem::replace(&mut (*last).next, ptr::null_mut());
            let status = match &self.inlet {
                Inlet::Plain(pair) => ibv_post_recv(pair.raw.get(), first, &raw mut refused),
                Inlet::Child(queue) => ibv_post_wq_recv(queue.raw.get(), first, &raw mut refused),
            };
            (*last).next = next;
            status
        };
        Error::check("ibv_post_recv", status)
    }

    /// Returns a descriptor to sleep on, or `None` if there is work already.
    pub fn arm(&mut self) -> Option<BorrowedFd<'_>> {
        let descriptor = self.completions.arm()?;
        self.peeked = self.peeked || self.completions.poll(&mut self.polled[..1]) > 0;
        (!self.peeked && !self.failed).then_some(descriptor)
    }

    /// Takes the queue through error and reset back to work, with the same buffers.
    #[cold]
    pub fn recover(&mut self, ledger: &Ledger) -> Result<()> {
        self.halt(DropReason::DeviceError, ledger);
        self.reset().and_then(|()| self.start())
    }

    /// Stops the queue, and counts the frames that had arrived as lost for `reason`.
    pub fn halt(&mut self, reason: DropReason, ledger: &Ledger) {
        self.failed = true;
        // It may be in error already, and if it cannot be put there, resetting will fail too.
        let _ = match &self.inlet {
            Inlet::Plain(pair) => pair.go_through(&[State::Error]),
            Inlet::Child(queue) => queue.move_to(IBV_WQS_ERR),
        };
        count_lost(&self.polled[..mem::take(&mut self.peeked).into()], reason, ledger);
        while let count @ 1.. = self.completions.poll(&mut self.polled) {
            count_lost(&self.polled[..count], reason, ledger);
        }
    }

    fn reset(&self) -> Result<()> {
        match &self.inlet {
            Inlet::Plain(pair) => pair.go_through(&[State::Reset]),
            Inlet::Child(queue) => queue.move_to(IBV_WQS_RESET),
        }
    }

    /// From the reset state, in which nothing is posted.
    fn start(&mut self) -> Result<()> {
        // A completion from before the reset would be taken for that of a buffer which is now posted.
        while self.completions.poll(&mut self.polled) > 0 {}
        match &self.inlet {
            Inlet::Plain(pair) => pair.go_through(&[State::Init])?,
            // Not after posting: mlx5 clears the ring on the way here.
            Inlet::Child(queue) => queue.move_to(IBV_WQS_RDY)?,
        }
        self.post(self.requests.len())?;
        if let Inlet::Plain(pair) = &self.inlet {
            pair.go_through(&[State::Receiving])?;
        }
        self.failed = false;
        Ok(())
    }
}

impl Drop for Receiver {
    /// A table or a flow may keep the queue itself for longer, so it must first let go of the buffers.
    fn drop(&mut self) {
        if !has_let_go(self.reset()) {
            self.buffers.drain(..).for_each(mem::forget);
        }
    }
}

#[inline]
fn address_of(buffer: &mut Mbuf) -> u64 {
    buffer.data_mut().as_mut_ptr().expose_provenance() as u64
}

#[cold]
fn count_lost(completions: &[ibv_wc], reason: DropReason, ledger: &Ledger) {
    for completion in completions {
        match completion.status {
            // The buffer came back empty.
            IBV_WC_WR_FLUSH_ERR => {}
            IBV_WC_SUCCESS => ledger.dropped(reason, 1),
            IBV_WC_LOC_LEN_ERR => ledger.dropped(DropReason::Oversize, 1),
            _ => ledger.dropped(DropReason::DeviceError, 1),
        }
    }
}
