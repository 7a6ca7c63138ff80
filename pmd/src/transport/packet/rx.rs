//! Receiving from a packet socket.
//!
//! The application gets frames as they would be on a wire. What a veth or GRO leaves undone is done
//! here: checksums are finished, oversized packets are cut up, and VLAN tags are put back.

use std::os::fd::AsFd;
use std::sync::Arc;

use pollmode_txq::Segmenter;
use rustix::net::{RecvFlags, recv};

use super::arrival::{Arrival, Unfinished, VNET_HEADER_LEN};
use super::slots::RxSlots;
use super::socket::Socket;
use super::{LONGEST_FRAME, exceeds_mtu};
use crate::driver::{Ledger, Receive};
use crate::{Burst, Cache, Caches, DropReason, Mbuf, Pool, Sleeper, checksum};

/// A receiving socket, shared with the control thread, which reads its counts.
pub(super) struct Tap {
    pub(super) socket: Socket,
    /// Oversized packets that were cut up, and the frames that they became.
    pub(super) cut_packets: pollmode_mbuf::Counter,
    pub(super) cut_pieces: pollmode_mbuf::Counter,
}

pub(super) struct Receiver {
    slots: RxSlots,
    pool: Pool,
    /// Holds a frame that was too long for its slot. The kernel queues those on the socket, whole.
    overflow: Box<[u8]>,
    /// Whether the frame of the slot in turn has been fetched into `overflow`, and at what length.
    fetched: Option<usize>,
    see_outgoing: bool,
    finisher: Finisher,
}

/// Turns one arrival into frames, over as many bursts as it takes.
struct Finisher {
    tap: Arc<Tap>,
    mtu: Option<u16>,
    cutting: Option<Segmenter>,
}

/// Why an arrival was not delivered.
enum Setback {
    /// It stays in its slot until there is room in the burst.
    NoRoom,
    /// It stays in its slot until the pool has buffers.
    NoBuffer,
    Lost(DropReason),
}

impl Receiver {
    pub(super) fn new(
        tap: Arc<Tap>,
        slots: RxSlots,
        pool: Pool,
        mtu: Option<u16>,
        see_outgoing: bool,
    ) -> Self {
        let overflow = vec![0; VNET_HEADER_LEN + LONGEST_FRAME].into();
        Self {
            slots,
            pool,
            overflow,
            fetched: None,
            see_outgoing,
            finisher: Finisher { tap, mtu, cutting: None },
        }
    }
}

impl Receive for Receiver {
    fn receive(&mut self, burst: &mut Burst, caches: &mut Caches, ledger: &Ledger) {
        let cache = caches.of(&self.pool);
        // Bounded by slots as well as by room, so that a flood of unusable frames cannot hold the worker.
        for _ in 0..burst.room() {
            let Some((status, body)) = self.slots.peek().filter(|_| burst.room() > 0) else {
                return;
            };
            let mut frame = &[][..];
            let outcome = Arrival::read(status, body)
                .ok_or(Setback::Lost(DropReason::DeviceError))
                .and_then(|mut arrival| {
                    if arrival.is_queued {
                        let len = *self.fetched.get_or_insert_with(|| {
                            fetch(&self.finisher.tap.socket, &mut self.overflow)
                        });
                        arrival.bytes = self.overflow.get(VNET_HEADER_LEN..len).unwrap_or_default();
                    }
                    frame = arrival.bytes;
                    if arrival.is_outgoing && !self.see_outgoing {
                        Ok(())
                    } else {
                        self.finisher.deliver(&arrival, burst, cache)
                    }
                });
            match outcome {
                Ok(()) => {}
                Err(Setback::Lost(reason)) => ledger.dropped_frame(reason, frame),
                Err(Setback::NoBuffer) => return ledger.alloc_failed(),
                Err(Setback::NoRoom) => return,
            }
            self.fetched = None;
            self.slots.release();
        }
    }

    fn arm(&mut self, sleeper: &mut Sleeper) {
        // Readiness is a level: a slot that is filled already ends the sleep at once.
        sleeper.watch(self.finisher.tap.socket.as_fd());
    }

    fn close(&mut self, ledger: &Ledger) {
        // What comes from here on was never offered to the port. Failing to say so changes only that.
        let _ = self.finisher.tap.socket.set_deaf(true);
        for _ in 0..self.slots.count() {
            let Some((status, body)) = self.slots.peek() else { return };
            if self.see_outgoing
                || Arrival::read(status, body).is_none_or(|arrival| !arrival.is_outgoing)
            {
                ledger.dropped(
                    DropReason::Stopped,
                    self.finisher.cutting.take().map_or(1, |rest| rest.remaining()),
                );
            }
            self.slots.release();
        }
    }
}

/// Reads the next frame in the socket's queue. Returns the bytes read, which are 0 on failure.
#[cold]
fn fetch(socket: &Socket, overflow: &mut [u8]) -> usize {
    // The first call may only report that the interface went down earlier.
    (0..2)
        .find_map(|_| recv(socket, &mut *overflow, RecvFlags::DONTWAIT).ok())
        .map_or(0, |(len, _)| len)
}

impl Finisher {
    #[inline]
    fn deliver(
        &mut self,
        arrival: &Arrival<'_>,
        burst: &mut Burst,
        cache: &mut Cache,
    ) -> Result<(), Setback> {
        if arrival.bytes.len() < arrival.len {
            // Unless we had no room for it, the socket's queue had none.
            let reason =
                if arrival.len > LONGEST_FRAME { DropReason::Oversize } else { DropReason::Missed };
            return Err(Setback::Lost(reason));
        }
        let partial_checksum = match arrival.unfinished {
            Unfinished::Nothing => None,
            Unfinished::Checksum { start, field } => Some((start, field)),
            Unfinished::Segmentation { start, size } => {
                return self.cut(arrival, start, size, burst, cache);
            }
            Unfinished::Unknown => return Err(Setback::Lost(DropReason::Malformed)),
        };
        self.check_mtu(arrival.bytes, arrival.len)?;
        let mut packet = cache.alloc_copy(arrival.bytes).ok_or(Setback::NoBuffer)?;
        if partial_checksum
            .is_some_and(|(start, field)| !checksum::fill_partial(&mut packet, start, field))
        {
            return Err(Setback::Lost(DropReason::Malformed));
        }
        append(packet, arrival, burst)
    }

    #[inline(never)]
    fn cut(
        &mut self,
        arrival: &Arrival<'_>,
        start: Option<usize>,
        size: u16,
        burst: &mut Burst,
        cache: &mut Cache,
    ) -> Result<(), Setback> {
        if self.cutting.is_none() {
            // In a tunnel, the header to cut at is not the outermost one.
            let segmenter = Segmenter::new(arrival.bytes, arrival.len, size)
                .filter(|segmenter| start.is_none_or(|start| start == segmenter.transport_offset()))
                .ok_or(Setback::Lost(DropReason::Malformed))?;
            self.check_mtu(arrival.bytes, segmenter.longest_piece())?;
            self.tap.cut_packets.add(1);
            self.tap.cut_pieces.add(segmenter.remaining() as u64);
            self.cutting = Some(segmenter);
        }
        while let Some(segmenter) =
            self.cutting.as_mut().filter(|segmenter| segmenter.remaining() > 0)
        {
            if burst.room() == 0 {
                return Err(Setback::NoRoom);
            }
            let piece = segmenter.next_piece(arrival.bytes, cache).ok_or(Setback::NoBuffer)?;
            append(piece, arrival, burst).inspect_err(|_| self.cutting = None)?;
        }
        self.cutting = None;
        Ok(())
    }

    #[inline]
    fn check_mtu(&self, frame: &[u8], len: usize) -> Result<(), Setback> {
        match self.mtu {
            Some(mtu) if exceeds_mtu(frame, len, mtu.into()) => {
                Err(Setback::Lost(DropReason::Oversize))
            }
            _ => Ok(()),
        }
    }
}

#[inline]
fn append(mut packet: Mbuf, arrival: &Arrival<'_>, burst: &mut Burst) -> Result<(), Setback> {
    if let Some((tag_type, tci)) = arrival.tag {
        packet.push_vlan(tag_type, tci).map_err(|_| Setback::Lost(DropReason::Malformed))?;
    }
    packet.set_time(arrival.time);
    burst.push(packet).map_err(|_| Setback::NoRoom)
}
