//! A send queue, and the packets that are in flight on it.

use std::mem::{self, ManuallyDrop};
use std::ops::RangeInclusive;
use std::ptr;
use std::sync::Arc;

use pollmode_mbuf::{Burst, Caches, DropReason, Flags, Ledger, MAX_BURST, Mbuf, ring};
use rdma_sys::ibv_wc_status::IBV_WC_SUCCESS;
use rdma_sys::{
    ibv_post_send, ibv_qp_cap, ibv_send_flags, ibv_send_wr, ibv_sge, ibv_wc, ibv_wr_opcode,
};

use crate::completion::{CompletionQueue, has_let_go};
use crate::queue_pair::State;
use crate::raw::Zeroed;
use crate::{MemoryRegion, ObjectId, QueuePair, Result};

const SIGNALED: u32 = ibv_send_flags::IBV_SEND_SIGNALED.0;
const INLINE: u32 = ibv_send_flags::IBV_SEND_INLINE.0;
const CHECKSUM: u32 = ibv_send_flags::IBV_SEND_IP_CSUM.0;
/// Within a long burst, so that slots come back before all of it has gone.
const SIGNAL_EVERY: usize = 64;

/// The size of a send queue.
#[derive(Clone, Copy, Debug)]
pub struct SenderShape {
    /// The packets that it has room for.
    pub requests: usize,
    /// The most segments in one.
    pub segments: usize,
    /// A frame of up to this many bytes travels in its request, which saves the device a read.
    pub inline: usize,
}

/// Why the packet that is now first in a burst was not posted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Obstacle {
    /// The queue is full, or has failed.
    Full,
    /// Its length is out of range.
    Length,
    /// The device [cannot reach](Sender::can_reach) it.
    Unreachable,
    /// The device refused it.
    Refused,
}

/// A raw Ethernet send queue. It owns each packet until the device is done with it.
pub struct Sender {
    pair: QueuePair,
    completions: Arc<CompletionQueue>,
    /// Scratch for one burst. Each links to the next, and to its run of `entries`.
    requests: Vec<ibv_send_wr>,
    entries: Vec<ibv_sge>,
    shape: SenderShape,
    /// The packets in flight, oldest first. Leaked if the device will not let go of them.
    in_flight: ManuallyDrop<(ring::Producer, ring::Consumer)>,
    /// Packets are numbered as they are posted; a request's id is its packet's number.
    posted: u64,
    retired: u64,
    polled: [ibv_wc; 8],
    batch: Box<Burst>,
    failed: bool,
    region: Arc<MemoryRegion>,
}

// SAFETY: the raw pointers lead only into the sender's own vectors.
unsafe impl Send for Sender {}

impl Sender {
    /// Makes a queue on `port` that is ready to send.
    pub fn new(region: &Arc<MemoryRegion>, port: u8, shape: SenderShape) -> Result<Self> {
        assert!(shape.requests > 0 && shape.segments > 0, "a queue has room for something");
        let completions = CompletionQueue::new(&region.domain.context, shape.requests, false)?;
        let mut limits = ibv_qp_cap {
            max_send_wr: shape.requests as u32,
            max_send_sge: shape.segments as u32,
            max_inline_data: shape.inline as u32,
            max_recv_wr: 0,
            max_recv_sge: 0,
        };
        let pair = QueuePair::plain(&region.domain, port, &completions, &mut limits)?;
        pair.go_through(&[State::Init, State::Receiving, State::Sending])?;

        let scratch = shape.requests.min(MAX_BURST);
        let mut entries =
            vec![ibv_sge { addr: 0, length: 0, lkey: region.key }; scratch * shape.segments];
        let mut requests: Vec<ibv_send_wr> = (0..scratch).map(|_| Zeroed::zeroed()).collect();
        let (first_request, first_entry) = (requests.as_mut_ptr(), entries.as_mut_ptr());
        for (index, request) in requests.iter_mut().enumerate() {
            (request.next, request.sg_list) = (
                first_request.wrapping_add(index + 1),
                first_entry.wrapping_add(index * shape.segments),
            );
            request.opcode = ibv_wr_opcode::IBV_WR_SEND;
        }
        Ok(Self {
            pair,
            completions,
            requests,
            entries,
            shape: SenderShape {
                inline: shape.inline.min(limits.max_inline_data as usize),
                ..shape
            },
            in_flight: ManuallyDrop::new(ring::new(shape.requests)),
            posted: 0,
            retired: 0,
            polled: std::array::from_fn(|_| Zeroed::zeroed()),
            batch: Box::new(Burst::new(MAX_BURST)),
            failed: false,
            region: Arc::clone(region),
        })
    }

    /// What events call it.
    pub fn id(&self) -> ObjectId {
        self.pair.raw.id()
    }

    /// Whether it has seen an error, and sends nothing until it [recovers](Self::recover).
    #[inline]
    pub fn has_failed(&self) -> bool {
        self.failed
    }

    /// How many packets the device still has.
    #[inline]
    pub fn in_flight(&self) -> usize {
        (self.posted - self.retired) as usize
    }

    /// Whether all of `packet` is in the registered pool, in few enough segments, none of them empty.
    pub fn can_reach(&self, packet: &Mbuf) -> bool {
        let is_registered = |bytes: &[u8]| {
            !bytes.is_empty() && self.region.addresses.contains(&bytes.as_ptr().addr())
        };
        packet.segments().count() <= self.shape.segments && packet.segments().all(is_registered)
    }

    /// Posts packets from the front of `burst` with one doorbell, and says what stopped it short.
    /// [`Flags::FILL_L4_CHECKSUM`] has the device fill in both checksums.
    #[inline]
    pub fn post(&mut self, burst: &mut Burst, lengths: &RangeInclusive<usize>) -> Option<Obstacle> {
        let room =
            if self.failed { 0 } else { (self.shape.requests - self.in_flight()).min(burst.len()) };
        let plain = !burst.tally().flags.intersects(Flags::CHAINED | Flags::FILL_L4_CHECKSUM);
        let described = if plain {
            self.describe_plain(&burst[..room], lengths)
        } else {
            self.describe_any(&burst[..room], lengths)
        };
        let accepted = if described > 0 { self.ring_doorbell(described) } else { 0 };

        self.posted += accepted as u64;
        let whole = accepted == burst.len();
        if !whole {
            self.batch.set_limit(MAX_BURST);
            self.batch.take_from(burst, accepted);
        }
        let kept = self.in_flight.0.send(if whole { burst } else { &mut self.batch });
        assert_eq!(kept, accepted, "the ring is as long as the queue");

        let next = burst.first()?;
        Some(match described {
            _ if accepted < described => Obstacle::Refused,
            _ if described == room => Obstacle::Full,
            _ if lengths.contains(&next.len()) => Obstacle::Unreachable,
            _ => Obstacle::Length,
        })
    }

    /// Writes a request for each packet until one cannot be sent as it is. Returns how many.
    #[inline]
    fn describe_plain(&mut self, packets: &[Mbuf], lengths: &RangeInclusive<usize>) -> usize {
        let (addresses, shortest, longest) =
            (self.region.addresses.clone(), *lengths.start().max(&1), *lengths.end());
        let (first_id, inline) = (self.posted, self.shape.inline);
        for (nth, (packet, request)) in packets.iter().zip(&mut self.requests).enumerate() {
            let (address, len) = (packet.data().as_ptr().expose_provenance(), packet.data().len());
            if len < shortest || len > longest || !addresses.contains(&address) {
                return nth;
            }
            // SAFETY: every request points at an entry of ours, and nothing else borrows those.
            unsafe {
                ((*request.sg_list).addr, (*request.sg_list).length) = (address as u64, len as u32);
            };
            (request.wr_id, request.num_sge) = (first_id + nth as u64, 1);
            request.send_flags = if len <= inline { INLINE } else { 0 };
        }
        packets.len()
    }

    #[inline(never)]
    fn describe_any(&mut self, packets: &[Mbuf], lengths: &RangeInclusive<usize>) -> usize {
        for (nth, packet) in packets.iter().enumerate() {
            if !lengths.contains(&packet.len()) || !self.can_reach(packet) {
                return nth;
            }
            let request = &mut self.requests[nth];
            (request.wr_id, request.num_sge) = (self.posted + nth as u64, 0);
            for (bytes, entry) in
                packet.segments().zip(&mut self.entries[nth * self.shape.segments..])
            {
                (entry.addr, entry.length) =
                    (bytes.as_ptr().expose_provenance() as u64, bytes.len() as u32);
                request.num_sge += 1;
            }
            let checksum =
                if packet.flags().contains(Flags::FILL_L4_CHECKSUM) { CHECKSUM } else { 0 };
            request.send_flags =
                checksum | if packet.len() <= self.shape.inline { INLINE } else { 0 };
        }
        packets.len()
    }

    /// Posts the first `count` requests, at least one. Returns how many the device accepted.
    #[inline]
    fn ring_doorbell(&mut self, count: usize) -> usize {
        // The last one always, so that every buffer comes back even if no more is sent.
        for request in self.requests[..count].iter_mut().rev().step_by(SIGNAL_EVERY) {
            request.send_flags |= SIGNALED;
        }
        let (first, mut refused) = (self.requests.as_mut_ptr(), ptr::null_mut());
        // SAFETY: the list is cut after `count` requests, for the length of the call. Their entries
        // describe registered bytes, and `post` keeps the packets that are accepted until they complete.
        let status = unsafe {
            let last = first.add(count - 1);
            let next = mem::replace(&mut (*last).next, ptr::null_mut());
            let status = ibv_post_send(self.pair.raw.get(), first, &raw mut refused);
            (*last).next = next;
            status
        };
        if status == 0 {
            return count;
        }
        // Those before it are on their way, but no completion will say when they are done.
        self.failed = true;
        self.requests[..count].iter().position(|request| ptr::eq(request, refused)).unwrap_or(count)
    }

    /// Frees the packets that the device is done with, and counts them.
    #[inline]
    pub fn reap(&mut self, caches: &mut Caches, ledger: &Ledger) {
        while self.in_flight() > 0 {
            let count = self.completions.poll(&mut self.polled);
            for nth in 0..count {
                let (id, sent) =
                    (self.polled[nth].wr_id, self.polled[nth].status == IBV_WC_SUCCESS);
                // A completion also speaks for the unsignalled requests before it, which succeeded.
                self.retire(id + u64::from(sent), None, caches, ledger);
                if !sent {
                    self.retire(id + 1, Some(DropReason::DeviceError), caches, ledger);
                    self.failed = true;
                }
            }
            if count < self.polled.len() {
                return;
            }
        }
    }

    /// Frees the packets numbered below `end`, as sent or as lost.
    #[inline]
    fn retire(&mut self, end: u64, loss: Option<DropReason>, caches: &mut Caches, ledger: &Ledger) {
        while self.retired < end.min(self.posted) {
            self.batch.set_limit((end - self.retired) as usize);
            let count = self.in_flight.1.receive(&mut self.batch);
            self.retired += count as u64;
            match loss {
                None => ledger.passed(count, self.batch.tally().bytes),
                Some(reason) => ledger.dropped(reason, count),
            }
            caches.free(&mut self.batch);
        }
    }

    /// Takes the queue through error and reset back to work. What was in flight is counted as lost.
    #[cold]
    pub fn recover(&mut self, caches: &mut Caches, ledger: &Ledger) -> Result<()> {
        self.halt(DropReason::DeviceError, caches, ledger)?;
        self.pair.go_through(&[State::Init, State::Receiving, State::Sending])?;
        self.failed = false;
        Ok(())
    }

    /// Resets the queue, and counts what is not known to have left as lost for `reason`.
    pub fn halt(&mut self, reason: DropReason, caches: &mut Caches, ledger: &Ledger) -> Result<()> {
        self.failed = true;
        self.reap(caches, ledger);
        let reset = self.pair.go_through(&[State::Error, State::Reset]);
        if has_let_go(reset) {
            self.retire(self.posted, Some(reason), caches, ledger);
        }
        reset
    }
}

impl Drop for Sender {
    fn drop(&mut self) {
        if self.in_flight() == 0 || has_let_go(self.pair.go_through(&[State::Reset])) {
            // SAFETY: the ring is not used again.
            unsafe { ManuallyDrop::drop(&mut self.in_flight) };
        }
    }
}
