//! A send queue, which owns each packet until the device is done with it.
#![expect(unsafe_code, reason = "lends packets to the device")]

use std::mem::{self, ManuallyDrop};
use std::ptr;
use std::sync::Arc;

use pollmode_mbuf::{Burst, Cache, Caches, DropReason, Flags, Ledger, MAX_BURST, Mbuf};
use rdma_sys::ibv_wr_opcode::{
    IBV_WR_RDMA_READ, IBV_WR_RDMA_WRITE, IBV_WR_SEND, IBV_WR_SEND_WITH_IMM,
};
use rdma_sys::{
    ibv_post_send, ibv_send_flags, ibv_send_wr, ibv_sge, ibv_wc, ibv_wc_status, rdma_t, ud_t,
};

use super::await_flush;
use super::in_flight::{InFlight, Settle};
use crate::object::completion::{CompletionQueue, has_let_go};
use crate::object::queue_pair::Kind;
use crate::object::raw::Zeroed;
use crate::{Fault, MemoryRegion, ObjectId, QueuePair, Remote, Result, Route, State};

const INLINE: u32 = ibv_send_flags::IBV_SEND_INLINE.0;
const CHECKSUM: u32 = ibv_send_flags::IBV_SEND_IP_CSUM.0;

/// The size of a send queue, and of what it sends.
#[derive(Clone, Copy, Debug)]
pub struct SenderShape {
    /// The packets that it has room for.
    pub requests: usize,
    /// The most segments in one.
    pub segments: usize,
    /// A packet of up to this many bytes travels in its request, which saves the device a read.
    pub inline: usize,
    /// The length of the shortest packet.
    pub shortest: usize,
    /// The length of the longest.
    pub longest: usize,
}

/// What to do with packets. It must suit the kind of queue pair.
#[derive(Clone, Copy)]
pub enum Action<'a> {
    /// Send them as frames, or over the connection.
    /// On a raw queue, [`Flags::FILL_L4_CHECKSUM`] has the device fill in both checksums.
    Send,
    /// Send them as datagrams.
    SendTo(&'a Route),
    /// Likewise, each with the low bits of its number among the queue's packets as immediate data.
    SendNumberedTo(&'a Route),
    /// Write the first into the peer's memory.
    Write(Remote),
    /// Fill the first from the peer's memory.
    Read(Remote),
}

/// Why the packet that is now first in a burst was not posted.
enum Obstacle {
    /// The queue is full, or has failed.
    Full,
    /// It is not in the registered pool, or has too many segments.
    Unreachable,
    /// It can never be sent.
    Unsendable(DropReason),
}

/// A send queue. It owns each packet until the device is done with it.
pub struct Sender {
    pub(super) pair: Arc<QueuePair>,
    completions: Arc<CompletionQueue>,
    /// Scratch for one burst. Each links to the next, and to its run of `entries`.
    requests: Vec<ibv_send_wr>,
    entries: Vec<ibv_sge>,
    shape: SenderShape,
    /// The most packets that may be in flight.
    limit: usize,
    /// Leaked if the device will not let go of the packets.
    in_flight: ManuallyDrop<InFlight>,
    polled: Vec<ibv_wc>,
    fault: Option<Fault>,
    region: Arc<MemoryRegion>,
}

// SAFETY: the raw pointers lead only into the sender's own vectors.
unsafe impl Send for Sender {}

impl Sender {
    /// `pair` was granted `shape`, and nothing else posts sends to it or polls `completions`.
    pub(crate) fn new(
        pair: Arc<QueuePair>,
        completions: Arc<CompletionQueue>,
        region: &Arc<MemoryRegion>,
        shape: SenderShape,
        in_order: bool,
    ) -> Self {
        let scratch = shape.requests.min(MAX_BURST);
        let mut entries =
            vec![ibv_sge { addr: 0, length: 0, lkey: region.key }; scratch * shape.segments.max(1)];
        let mut requests: Vec<ibv_send_wr> = (0..scratch).map(|_| Zeroed::zeroed()).collect();
        let (first_request, first_entry) = (requests.as_mut_ptr(), entries.as_mut_ptr());
        for (index, request) in requests.iter_mut().enumerate() {
            request.next = first_request.wrapping_add(index + 1);
            request.sg_list = first_entry.wrapping_add(index * shape.segments);
            request.opcode = IBV_WR_SEND;
        }
        Self {
            pair,
            completions,
            requests,
            entries,
            // To the device, a length of 0 means 2 GiB.
            shape: SenderShape { shortest: shape.shortest.max(1), ..shape },
            limit: shape.requests,
            in_flight: ManuallyDrop::new(InFlight::new(shape.requests, in_order)),
            polled: (0..32).map(|_| Zeroed::zeroed()).collect(),
            fault: None,
            region: Arc::clone(region),
        }
    }

    /// What events call it.
    pub fn id(&self) -> ObjectId {
        self.pair.raw.id()
    }

    /// Why it has stopped sending, if it has.
    #[inline]
    pub fn fault(&self) -> Option<Fault> {
        self.fault
    }

    /// How many packets the device still has.
    #[inline]
    pub fn in_flight(&self) -> usize {
        self.in_flight.len()
    }

    /// How many packets it has finished without an error.
    #[inline]
    pub fn confirmed(&self) -> u64 {
        self.in_flight.confirmed
    }

    /// Its size, and that of what it sends.
    pub fn shape(&self) -> SenderShape {
        self.shape
    }

    /// Allows fewer packets in flight than there is room for.
    pub(crate) fn set_limit(&mut self, limit: usize) {
        self.limit = limit.min(self.shape.requests);
    }

    /// Narrows the lengths that it sends.
    #[inline]
    pub fn restrict_lengths(&mut self, shortest: usize, longest: usize) {
        self.shape.shortest = self.shape.shortest.max(shortest);
        self.shape.longest = self.shape.longest.min(longest);
    }

    /// Takes packets from the front of `burst`, and posts them with one doorbell. One that the device
    /// cannot reach is copied first, and one that can never be sent is counted and freed.
    #[inline]
    pub fn send(
        &mut self,
        burst: &mut Burst,
        action: Action<'_>,
        caches: &mut Caches,
        ledger: &Ledger,
    ) {
        while let Some(obstacle) = self.post(burst, action) {
            match obstacle {
                Obstacle::Full => return,
                Obstacle::Unreachable if self.bring_within_reach(burst, caches) => {}
                Obstacle::Unreachable => return ledger.alloc_failed(),
                Obstacle::Unsendable(reason) => {
                    ledger.dropped(reason, 1);
                    caches.free_front(burst, 1);
                }
            }
        }
    }

    fn fits(&self, packet: &Mbuf) -> bool {
        (self.shape.shortest..=self.shape.longest).contains(&packet.len())
    }

    /// Whether all of `packet` is in the registered pool, in few enough segments, none of them empty.
    fn can_reach(&self, packet: &Mbuf) -> bool {
        let is_registered = |bytes: &[u8]| {
            !bytes.is_empty() && self.region.addresses.contains(&bytes.as_ptr().addr())
        };
        packet.segments().count() <= self.shape.segments && packet.segments().all(is_registered)
    }

    /// Copies every packet that the device cannot reach, so that the rest of the burst takes one
    /// doorbell. Returns whether the first can now be sent.
    #[cold]
    fn bring_within_reach(&self, burst: &mut Burst, caches: &mut Caches) -> bool {
        for packet in burst.iter_mut().filter(|packet| self.fits(packet) && !self.can_reach(packet))
        {
            let Some(copy) = copy_of(packet, caches.of(&self.region.pool)) else { break };
            caches.free_one(mem::replace(packet, copy));
        }
        self.can_reach(&burst[0])
    }

    #[inline]
    fn post(&mut self, burst: &mut Burst, action: Action<'_>) -> Option<Obstacle> {
        let room = if self.fault.is_some() {
            0
        } else {
            self.limit.saturating_sub(self.in_flight()).min(burst.len())
        };
        let plain = !burst.tally().flags.intersects(Flags::CHAINED | Flags::FILL_L4_CHECKSUM);
        let described = if plain {
            self.describe_plain(&burst[..room])
        } else {
            self.describe_any(&burst[..room])
        };
        let accepted = if described > 0 { self.ring_doorbell(described, action) } else { 0 };
        self.in_flight.keep(burst, accepted);

        let next = burst.first()?;
        Some(match described {
            _ if accepted < described => Obstacle::Unsendable(DropReason::DeviceError),
            _ if described == room => Obstacle::Full,
            _ if next.len() < self.shape.shortest => Obstacle::Unsendable(DropReason::Malformed),
            _ if next.len() > self.shape.longest => Obstacle::Unsendable(DropReason::Oversize),
            _ => Obstacle::Unreachable,
        })
    }

    /// Writes a request for each packet until one cannot be sent as it is. Returns how many.
    #[inline]
    fn describe_plain(&mut self, packets: &[Mbuf]) -> usize {
        let SenderShape { inline, shortest, longest, .. } = self.shape;
        let Some(spread) = longest.checked_sub(shortest) else { return 0 };
        let (base, size) = (self.region.addresses.start, self.region.addresses.len());
        let first_id = self.in_flight.posted;
        for (nth, (packet, request)) in packets.iter().zip(&mut self.requests).enumerate() {
            let (address, len) = (packet.data().as_ptr().expose_provenance(), packet.data().len());
            if len.wrapping_sub(shortest) > spread || address.wrapping_sub(base) >= size {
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
    fn describe_any(&mut self, packets: &[Mbuf]) -> usize {
        for (nth, packet) in packets.iter().enumerate() {
            if !self.fits(packet) || !self.can_reach(packet) {
                return nth;
            }
            let request = &mut self.requests[nth];
            (request.wr_id, request.num_sge) = (self.in_flight.posted + nth as u64, 0);
            for (bytes, entry) in
                packet.segments().zip(&mut self.entries[nth * self.shape.segments..])
            {
                (entry.addr, entry.length) =
                    (bytes.as_ptr().expose_provenance() as u64, bytes.len() as u32);
                request.num_sge += 1;
            }
            let fills = self.pair.kind == Kind::Ethernet
                && packet.flags().contains(Flags::FILL_L4_CHECKSUM);
            request.send_flags = if fills { CHECKSUM } else { 0 }
                | if packet.len() <= self.shape.inline { INLINE } else { 0 };
        }
        packets.len()
    }

    /// Says in the first `count` requests what to do with their bytes.
    #[inline]
    fn direct(&mut self, count: usize, action: Action<'_>) {
        let requests = &mut self.requests[..count];
        let is_datagram = matches!(self.pair.kind, Kind::Ud | Kind::Srd);
        match action {
            Action::Send => {
                assert!(!is_datagram, "a datagram needs a route");
                requests[0].opcode = IBV_WR_SEND;
            }
            Action::SendTo(Route { handle, peer })
            | Action::SendNumberedTo(Route { handle, peer }) => {
                assert!(
                    is_datagram && Arc::ptr_eq(&handle.domain, &self.pair.domain),
                    "the route is for this adapter"
                );
                let opcode = if matches!(action, Action::SendTo(_)) {
                    IBV_WR_SEND
                } else {
                    IBV_WR_SEND_WITH_IMM
                };
                let to = ud_t {
                    ah: handle.raw.get(),
                    remote_qpn: peer.queue_pair,
                    remote_qkey: peer.q_key,
                };
                for request in requests {
                    (request.opcode, request.wr.ud) = (opcode, to);
                    request.imm_data_invalidated_rkey_union.imm_data =
                        (request.wr_id as u32).to_be();
                }
            }
            Action::Write(remote) | Action::Read(remote) => {
                assert!(
                    self.pair.kind == Kind::Rc && count == 1,
                    "a connection reads or writes one packet at a time"
                );
                let request = &mut requests[0];
                request.opcode = if matches!(action, Action::Read(_)) {
                    IBV_WR_RDMA_READ
                } else {
                    IBV_WR_RDMA_WRITE
                };
                request.wr.rdma = rdma_t { remote_addr: remote.address, rkey: remote.key };
                request.send_flags = 0;
            }
        }
    }

    /// Posts the first `count` requests, at least one. Returns how many the device accepted.
    #[inline]
    fn ring_doorbell(&mut self, count: usize, action: Action<'_>) -> usize {
        self.direct(count, action);
        self.in_flight.label(&mut self.requests[..count]);
        let (first, mut refused) = (self.requests.as_mut_ptr(), ptr::null_mut());
        // SAFETY: the list is cut after `count` requests, for the length of the call. Their entries
        // describe registered bytes, and `post` keeps the packets that are accepted until they complete.
        // A datagram's handle is borrowed, and is of this domain.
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
        Fault::Refused.note(&mut self.fault);
        self.requests[..count].iter().position(|request| ptr::eq(request, refused)).unwrap_or(count)
    }

    /// Frees the packets that the device is done with, and counts them.
    #[inline]
    pub fn reap(&mut self, caches: &mut Caches, ledger: &Ledger) {
        self.reap_with(&mut self.counting(DropReason::DeviceError, caches, ledger));
    }

    /// What a connection lost may have arrived all the same. For the others, it was lost for `reason`.
    #[inline]
    fn counting<'a>(
        &self,
        reason: DropReason,
        caches: &'a mut Caches,
        ledger: &'a Ledger,
    ) -> impl Settle + use<'a> {
        let reason = if matches!(self.pair.kind, Kind::Rc | Kind::Srd) {
            DropReason::Unconfirmed
        } else {
            reason
        };
        move |outcome: Result<(), Fault>, packets: &mut Burst| {
            match outcome {
                Ok(()) => ledger.passed(packets.len(), packets.tally().bytes),
                Err(_) => ledger.dropped(reason, packets.len()),
            }
            caches.free(packets);
        }
    }

    #[inline]
    pub(crate) fn reap_with(&mut self, settle: &mut impl Settle) {
        while self.in_flight() > 0 {
            let count = self.completions.poll(&mut self.polled);
            for completion in &self.polled[..count] {
                let status = completion.status;
                if status != ibv_wc_status::IBV_WC_SUCCESS
                    && (self.in_flight.is_in_order() || is_local(status))
                {
                    Fault::of(status).note(&mut self.fault);
                }
            }
            self.in_flight.finish(&self.polled[..count], settle);
            if count < self.polled.len() {
                return;
            }
        }
    }

    /// Puts the queue pair in error, and counts what is not known to have left as lost for `reason`.
    pub(crate) fn halt(&mut self, reason: DropReason, caches: &mut Caches, ledger: &Ledger) {
        self.halt_with(&mut self.counting(reason, caches, ledger));
    }

    /// Halts it for good, and counts every packet that it still has.
    pub fn close(&mut self, ledger: &Ledger) {
        self.halt(DropReason::Stopped, &mut Caches::default(), ledger);
        ledger.dropped(DropReason::Stopped, self.in_flight());
    }

    /// Afterwards nothing is in flight, unless the device will not let go.
    pub(crate) fn halt_with(&mut self, settle: &mut impl Settle) {
        Fault::Flushed.note(&mut self.fault);
        self.reap_with(settle);
        // Not a reset, if that can be helped: it discards the receive queue's completions too.
        let is_flushed = self.pair.move_to(State::Error).is_ok()
            && await_flush(|| {
                self.reap_with(settle);
                self.in_flight() == 0
            });
        if !is_flushed && has_let_go(&self.pair.move_to(State::Reset)) {
            self.in_flight.abandon(settle);
        }
    }

    /// Forgets the fault. The queue pair has been reset since.
    pub(crate) fn restart(&mut self) {
        self.completions.clear();
        self.fault = None;
    }
}

impl Drop for Sender {
    fn drop(&mut self) {
        if self.in_flight() == 0 || has_let_go(&self.pair.move_to(State::Reset)) {
            // SAFETY: it is not used again.
            unsafe { ManuallyDrop::drop(&mut self.in_flight) };
        }
    }
}

/// On EFA, a failure at the far end fails that request alone.
fn is_local(status: ibv_wc_status::Type) -> bool {
    use ibv_wc_status::{
        IBV_WC_LOC_LEN_ERR, IBV_WC_LOC_PROT_ERR, IBV_WC_LOC_QP_OP_ERR, IBV_WC_WR_FLUSH_ERR,
    };
    matches!(
        status,
        IBV_WC_LOC_LEN_ERR | IBV_WC_LOC_PROT_ERR | IBV_WC_LOC_QP_OP_ERR | IBV_WC_WR_FLUSH_ERR
    )
}

fn copy_of(packet: &Mbuf, cache: &mut Cache) -> Option<Mbuf> {
    let (mut copy, mut copied) = (cache.alloc(packet.len())?, 0);
    for bytes in packet.segments() {
        copy.write_at(copied, bytes).ok()?;
        copied += bytes.len();
    }
    copy.insert_flags(packet.flags());
    Some(copy)
}
