//! Sending. A packet of our pool is lent to the kernel as it is, and is counted when it comes back.

use std::sync::Arc;

use rustix::io::Errno;

use super::ring::{Descriptor, Ring};
use super::socket::Socket;
use crate::driver::{Ledger, Transmit, TxBuffers};
use crate::drivers::common::link_state::LinkState;
use crate::header::{Ethernet, Header};
use crate::{Burst, Caches, DropReason, Mbuf};

/// The most fragments that an `sk_buff` can have.
const MAX_FRAGMENTS: usize = 17;
/// What the kernel copies in one call.
const KERNEL_BATCH: usize = 32;
/// A packet that completes late holds up the queue only after so many rings of others.
const REORDER_RINGS: usize = 4;

pub(super) struct Sender {
    tx: Ring<2>,
    completion: Ring<1>,
    buffers: TxBuffers,
    /// By UMEM chunk, the position of the packet whose last fragment is there.
    slots: Box<[Option<u32>]>,
    chunk_shift: u32,
    descriptors_out: usize,
    link_state: Arc<LinkState>,
    socket: Arc<Socket>,
}

impl Sender {
    pub(super) fn new(
        socket: Arc<Socket>,
        (tx, completion): (Ring<2>, Ring<1>),
        link_state: Arc<LinkState>,
    ) -> Self {
        let pool = &socket.umem.pool;
        Self {
            buffers: TxBuffers::new(REORDER_RINGS * tx.size(), pool, &socket.access),
            slots: vec![None; pool.config().buffers as usize].into(),
            chunk_shift: pool.config().stride().ilog2(),
            tx,
            completion,
            descriptors_out: 0,
            link_state,
            socket,
        }
    }

    /// How many fragments `packet` takes, or why it can never be sent.
    #[inline(always)]
    fn measure(&self, packet: &Mbuf) -> Result<usize, DropReason> {
        let (len, umem) = (packet.len(), &self.socket.umem);
        let room = umem.pool.config().data_room();
        let fragments = if len <= room { 1 } else { len.div_ceil(room) };
        if len < Ethernet::LEN {
            Err(DropReason::Malformed)
        } else if self.link_state.is_oversize(packet)
            || fragments > if umem.takes_fragments { MAX_FRAGMENTS } else { 1 }
        {
            Err(DropReason::Oversize)
        } else {
            Ok(fragments)
        }
    }

    /// Whether the kernel can take `packet` as it is. Cards take only a few fragments, so a chain's buffers must be
    /// nearly full.
    #[inline(always)]
    fn can_lend(&self, packet: &Mbuf, fragments: usize) -> bool {
        let is_ours = |bytes: &[u8]| !bytes.is_empty() && self.buffers.offset_of(bytes).is_some();
        if packet.is_chained() {
            packet.data().len() >= Ethernet::LEN
                && packet.segments().count() <= fragments
                && packet.segments().all(is_ours)
        } else {
            is_ours(packet.data())
        }
    }

    /// Writes the descriptors of a `packet` that will be at `position` in the buffers.
    #[inline(always)]
    fn describe(&mut self, packet: &Mbuf, position: usize) {
        let (mut left, mut address) = (packet.len(), 0);
        for bytes in packet.segments() {
            left -= bytes.len();
            address = self.buffers.offset_of(bytes).unwrap_or_default() as u64;
            self.tx.put(Descriptor { address, len: bytes.len() as u32, has_more: left > 0 });
            self.descriptors_out += 1;
        }
        self.slots[(address >> self.chunk_shift) as usize] = Some(position as u32);
    }

    /// Posts the packets at the front that the kernel can take as they are.
    #[inline(always)]
    fn post_run(&mut self, burst: &mut Burst) {
        let mut count = 0;
        for packet in burst.iter().take(self.buffers.room()) {
            let fits = |fragments| {
                self.descriptors_out + fragments <= self.tx.size()
                    && self.can_lend(packet, fragments)
            };
            if !self.measure(packet).is_ok_and(fits) {
                break;
            }
            self.describe(packet, self.buffers.posted() + count);
            count += 1;
        }
        self.buffers.push_burst(burst, count);
    }

    /// Puts packets in the ring until it is full. Returns whether there were any.
    #[inline(always)]
    fn post(&mut self, burst: &mut Burst, caches: &mut Caches, ledger: &Ledger) -> bool {
        let before = self.descriptors_out;
        loop {
            self.post_run(burst);
            let Some(packet) = burst.first().filter(|_| self.buffers.room() > 0) else { break };
            match self.measure(packet) {
                Err(reason) => {
                    ledger.dropped_packet(reason, packet);
                    caches.free_front(burst, 1);
                }
                Ok(fragments) if self.descriptors_out + fragments > self.tx.size() => break,
                Ok(_) => {
                    if !self.buffers.copy_to_pool(&mut burst[0], caches) {
                        ledger.alloc_failed();
                        break;
                    }
                    self.describe(&burst[0], self.buffers.posted());
                    self.buffers.push(burst.pop_front());
                }
            }
        }
        self.descriptors_out > before
    }

    /// Wakes the kernel until it has looked at all that is in the ring, or can take no more.
    #[inline]
    fn kick_until_drained(&mut self, caches: &mut Caches, ledger: &Ledger) {
        if self.socket.is_zero_copy {
            self.wake_card();
            return self.complete(caches, ledger, false);
        }
        let mut batches = self.descriptors_out / KERNEL_BATCH;
        while self.descriptors_out > 0 {
            let outcome = self.socket.wake_tx();
            let was_refused = outcome == Err(Errno::BUSY);
            let before = self.descriptors_out;
            self.complete(caches, ledger, was_refused);
            match outcome {
                Err(Errno::AGAIN) if batches > 0 => batches -= 1,
                _ if was_refused && self.descriptors_out < before => {}
                _ => return,
            }
        }
    }

    #[inline]
    fn wake_card(&self) {
        if self.descriptors_out > 0 && (self.socket.busy_polls || self.tx.needs_wakeup()) {
            // While the link is down the descriptors wait.
            let _ = self.socket.wake_tx();
            // A busy poll runs only the receive queue's NAPI. virtio_net, and igb at times, send in another.
            if self.socket.busy_polls && self.tx.has_untaken() {
                self.socket.wake_driver();
            }
        }
    }

    /// The position of the frame that the interface has just refused. It completed at once, and no later frame was
    /// offered, but a card may have completed earlier ones after it.
    #[cold]
    fn refused(&self, completed: usize) -> Option<u32> {
        let slot =
            |nth| *self.slots.get((self.completion.peek(nth) >> self.chunk_shift) as usize)?;
        (0..completed)
            .filter_map(slot)
            .max_by_key(|slot| slot.wrapping_sub(self.buffers.freed() as u32))
    }

    /// Frees the completed packets.
    #[inline]
    #[expect(unsafe_code, reason = "takes packets back from the kernel")]
    fn complete(&mut self, caches: &mut Caches, ledger: &Ledger, was_refused: bool) {
        let count = self.completion.waiting().min(self.descriptors_out);
        if count == 0 {
            return;
        }
        // Those that complete in order are freed together.
        let mut end = self.buffers.freed();
        let refused = if was_refused { self.refused(count) } else { None };
        for _ in 0..count {
            let chunk = (self.completion.take() >> self.chunk_shift) as usize;
            let Some(slot) = self.slots.get_mut(chunk).and_then(Option::take) else { continue };
            let is_refused = refused == Some(slot);
            if slot == end as u32 && !is_refused {
                end += 1;
                continue;
            }
            // SAFETY: the kernel has put the last fragment of each of these packets in the completion ring.
            let packet = unsafe {
                self.buffers.complete(end, caches, ledger);
                self.buffers.take(slot as usize)
            };
            end = self.buffers.freed();
            match packet {
                Some(packet) if is_refused => self.retry_or_drop(packet, ledger),
                Some(packet) => {
                    ledger.passed(1, packet.len());
                    caches.free_one(packet);
                }
                None => {}
            }
        }
        // SAFETY: as above, and only packets of the UMEM's pool are posted.
        unsafe { self.buffers.complete_fast(end, caches, ledger) };
        self.descriptors_out -= count;
        self.completion.release();
    }

    /// A frame that was refused because the link has just gone down waits in the ring again.
    #[cold]
    fn retry_or_drop(&mut self, packet: Mbuf, ledger: &Ledger) {
        if self.link_state.has_carrier_now() || self.buffers.room() == 0 {
            ledger.dropped_packet(DropReason::DeviceError, &packet);
        } else {
            self.describe(&packet, self.buffers.posted());
            self.buffers.push(Some(packet));
            self.tx.submit();
        }
    }
}

impl Transmit for Sender {
    fn transmit(&mut self, burst: &mut Burst, caches: &mut Caches, ledger: &Ledger) {
        // Without a carrier, the kernel would drop what is in the ring.
        if !self.link_state.is_link_up() {
            return;
        }
        if self.post(burst, caches, ledger) {
            self.tx.submit();
        }
        self.kick_until_drained(caches, ledger);
    }

    fn reap(&mut self, caches: &mut Caches, ledger: &Ledger) -> bool {
        if self.descriptors_out > 0 && self.link_state.is_link_up() {
            self.kick_until_drained(caches, ledger);
        }
        self.descriptors_out > 0
    }

    fn is_link_down(&mut self) -> bool {
        !self.link_state.is_link_up()
    }

    fn close(&mut self, ledger: &Ledger) {
        self.complete(&mut Caches::default(), ledger, false);
        let reason = if self.is_link_down() { DropReason::LinkDown } else { DropReason::Stopped };
        self.buffers.iter().for_each(|packet| ledger.dropped_packet(reason, packet));
    }
}
