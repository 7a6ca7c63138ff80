//! A driver's receive queue. The device writes into the pool's own buffers, its header into their headroom.
//!
//! Each buffer that comes back is replaced at once under the same id, so the ring is always full.

use pollmode_mbuf::device::{self, Blank};

use super::loans::{Loans, Returned};
use super::{Buffer, DriverRing, Features, Front, HEADER_LEN};
use crate::driver::Ledger;
use crate::transport::frame::{LONGEST_FRAME, Mtu};
use crate::transport::plug::{Fault, Reader};
use crate::transport::shared::{self, BusAddresses};
use crate::{Burst, Cache, Caches, Mbuf, Pool, Sleeper};

pub(crate) struct Receiver<R> {
    loans: Loans<R>,
    /// By id. Until the pool has had enough for all, nothing is taken back.
    blanks: Vec<Blank>,
    /// A frame that goes on in so many more buffers.
    partial: Option<(Mbuf, u16)>,
    is_mergeable: bool,
    pool: Pool,
    addresses: BusAddresses,
    /// Where in a buffer the device's part begins, and how long that is.
    start: usize,
    capacity: usize,
    mtu: Mtu,
}

impl<R: DriverRing> Receiver<R> {
    pub(super) fn new(ring: R, front: &Front<'_>) -> Self {
        let mut receiver = Self {
            blanks: Vec::with_capacity(ring.size().into()),
            loans: Loans::new(ring, front.features),
            partial: None,
            is_mergeable: front.features.contains(Features::MRG_RXBUF),
            pool: front.pool.clone(),
            addresses: front.pool_addresses.clone(),
            start: usize::from(front.pool.config().headroom) - HEADER_LEN,
            capacity: HEADER_LEN + front.pool.config().data_room(),
            mtu: front.mtu,
        };
        receiver.fill(Caches::default().of(front.pool));
        receiver
    }

    #[inline(always)]
    fn is_full(&self) -> bool {
        self.blanks.len() == usize::from(self.loans.ring.size())
    }

    #[cold]
    fn fill(&mut self, cache: &mut Cache) {
        while !self.is_full()
            && let Some(blank) = Blank::take(cache)
        {
            self.lend(self.blanks.len() as u16, &blank);
            self.blanks.push(blank);
        }
        self.loans.ring.publish();
    }

    #[inline(always)]
    fn lend(&mut self, id: u16, blank: &Blank) {
        let offset = blank.address() - self.pool.region().base().addr().get() + self.start;
        let buffer = Buffer {
            address: self.addresses.of(offset),
            len: self.capacity as u32,
            flags: Buffer::WRITE,
        };
        self.loans.lend(id, [buffer]);
    }

    /// How many buffers the frame has that begins with `len` bytes of `first`.
    #[inline(always)]
    fn count_buffers(&self, first: &Mbuf, len: usize) -> Result<u16, Fault> {
        // All but the last must be filled, so a short one needs no look at its header.
        if !self.is_mergeable || len < self.capacity {
            return Ok(1);
        }
        let count =
            device::headroom(first).last_chunk().map_or(0, |&count| u16::from_le_bytes(count));
        let most = (HEADER_LEN + LONGEST_FRAME).div_ceil(self.capacity);
        (1..=most)
            .contains(&count.into())
            .then_some(count)
            .ok_or("a frame claims no buffers, or too many")
    }

    /// Adds what the device wrote into `filled` to its frame. Returns the frame if that is all of it.
    #[inline(always)]
    fn assemble(&mut self, filled: Blank, len: Option<u32>) -> Result<Option<Mbuf>, Fault> {
        const OVERRUN: Fault = "a used length is more than the buffer has";
        let len = len.map_or(self.capacity, |len| len as usize);
        if len > self.capacity {
            return Err(OVERRUN);
        }
        let (packet, left) = if let Some((mut packet, left)) = self.partial.take() {
            packet.chain(filled.holding(self.start, len)).map_err(|_| OVERRUN)?;
            (packet, left - 1)
        } else {
            let first = filled.holding(self.start + HEADER_LEN, len.saturating_sub(HEADER_LEN));
            let count = self.count_buffers(&first, len)?;
            (first, count - 1)
        };
        if left > 0 {
            self.partial = Some((packet, left));
            return Ok(None);
        }
        Ok(Some(packet))
    }

    #[inline(always)]
    fn take_all(
        &mut self,
        burst: &mut Burst,
        cache: &mut Cache,
        ledger: &Ledger,
    ) -> Result<(), Fault> {
        // Nothing is published meanwhile, so at most a ring's worth can come back.
        while burst.room() > 0 && self.loans.has_news() {
            let Some(fresh) = Blank::take(cache) else {
                ledger.alloc_failed();
                break;
            };
            let Some(Returned { id, len }) = self.loans.take_back()? else { break };
            self.lend(id, &fresh);
            let filled = std::mem::replace(&mut self.blanks[usize::from(id)], fresh);
            let Some(packet) = self.assemble(filled, len)? else { continue };
            shared::prefetch(packet.data());
            match self.mtu.objection(packet.data(), packet.len()) {
                None => drop(burst.push(packet)),
                Some(reason) => ledger.dropped_packet(reason, &packet),
            }
        }
        Ok(())
    }
}

impl<R: DriverRing> Reader for Receiver<R> {
    #[inline(always)]
    fn read(
        &mut self,
        burst: &mut Burst,
        caches: &mut Caches,
        ledger: &Ledger,
    ) -> Result<(), Fault> {
        if !self.is_full() {
            self.fill(caches.of(&self.pool));
            if !self.is_full() {
                ledger.alloc_failed();
                return Ok(());
            }
        }
        if self.loans.has_news() {
            self.loans.ring.stop_listening();
            self.take_all(burst, caches.of(&self.pool), ledger)?;
            self.loans.ring.publish();
        }
        Ok(())
    }

    fn arm(&mut self, sleeper: &mut Sleeper) {
        self.loans.ring.listen(sleeper);
        if !self.is_full() {
            sleeper.back_off();
        } else if self.loans.has_news() {
            sleeper.stay_awake();
        }
    }

    fn has_unread(&mut self) -> bool {
        self.loans.has_news()
    }

    fn abandon(&mut self) -> usize {
        let (mut frames, mut left) = self.partial.take().map_or((0, 0), |(_, left)| (1, left));
        while let Ok(Some(Returned { id, len })) = self.loans.take_back() {
            if left == 0 {
                // The buffer stays ours to free, once the device has let go of the others.
                let is_filled =
                    self.is_mergeable && len.is_none_or(|len| len as usize >= self.capacity);
                let count = self.blanks[usize::from(id)]
                    .bytes()
                    .get(self.start + HEADER_LEN - 2..)
                    .and_then(<[u8]>::first_chunk);
                left = count
                    .filter(|_| is_filled)
                    .map_or(1, |&count| u16::from_le_bytes(count).max(1));
                frames += 1;
            }
            left -= 1;
        }
        frames
    }
}
