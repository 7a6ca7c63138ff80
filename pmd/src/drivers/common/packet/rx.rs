//! Receiving from a packet socket.
//!
//! The application gets frames as they would be on a wire. What a veth or GRO leaves undone is done
//! here: checksums are finished, oversized packets are cut up, and VLAN tags are put back.

use std::os::fd::AsFd;
use std::sync::Arc;

use rustix::net::{RecvFlags, recv};

use super::geometry::Geometry;
use super::rx_frame::RxFrame;
use super::slots::RxSlots;
use super::socket::{Direction, LARGE_BUFFER, Socket};
use crate::base::error::OrCannot;
use crate::driver::{Ledger, Receive};
use crate::drivers::common::offload::{MAX_OFFLOADED, RxError, SoftwareOffloads};
use crate::drivers::common::vnet_header::HEADER_LEN as VNET_HEADER_LEN;
use crate::{Burst, Cache, Caches, DropReason, Pool, Result, Sleeper};

pub(super) struct Receiver {
    /// Shared with the control thread, which reads its counts.
    pub(super) socket: Arc<Socket>,
    slots: RxSlots,
    pool: Pool,
    /// Holds a frame that was too long for its slot. The kernel queues those on the socket, whole.
    overflow: Box<[u8]>,
    /// Whether the frame of the slot in turn has been fetched into `overflow`, and at what length.
    fetched: Option<usize>,
    pub(super) see_outgoing: bool,
    offloads: SoftwareOffloads,
}

impl Receiver {
    /// Opens a socket with a ring. It is not bound yet.
    pub(super) fn open(
        geometry: Geometry,
        pool: &Pool,
        offloads: SoftwareOffloads,
        see_outgoing: bool,
    ) -> Result<Self> {
        let socket = Socket::open()?;
        let set_up = || {
            if !see_outgoing {
                // This only saves work, and old kernels lack it. The receiver checks each frame anyway.
                let _ = socket.switch_on(libc::PACKET_IGNORE_OUTGOING);
            }
            socket.switch_on(libc::PACKET_COPY_THRESH)?;
            socket.request_buffer(Direction::Receive, LARGE_BUFFER)?;
            RxSlots::map(&socket, geometry)
        };
        Ok(Self {
            slots: set_up()
                .or_cannot(format!("make a receive ring of {} bytes", geometry.bytes()))?,
            socket: Arc::new(socket),
            pool: pool.clone(),
            overflow: vec![0; VNET_HEADER_LEN + MAX_OFFLOADED].into(),
            fetched: None,
            see_outgoing,
            offloads,
        })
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
            let outcome = RxFrame::read(status, body)
                .ok_or(RxError::Lost(DropReason::DeviceError))
                .and_then(|mut rx_frame| {
                    if rx_frame.is_queued {
                        let len = *self
                            .fetched
                            .get_or_insert_with(|| fetch(&self.socket, &mut self.overflow));
                        rx_frame.bytes =
                            self.overflow.get(VNET_HEADER_LEN..len).unwrap_or_default();
                    }
                    frame = rx_frame.bytes;
                    if rx_frame.is_outgoing && !self.see_outgoing {
                        Ok(())
                    } else {
                        deliver(&mut self.offloads, &rx_frame, burst, cache)
                    }
                });
            match outcome {
                Ok(()) => {}
                Err(RxError::Lost(reason)) => ledger.dropped_frame(reason, frame),
                Err(RxError::NoBuffer) => return ledger.alloc_failed(),
                Err(RxError::NoRoom) => return,
            }
            self.fetched = None;
            self.slots.release();
        }
    }

    fn arm(&mut self, sleeper: &mut Sleeper) {
        // The socket is level-triggered: a slot that is filled already ends the sleep at once.
        sleeper.watch(self.socket.as_fd());
    }

    fn close(&mut self, ledger: &Ledger) {
        // Later frames were never offered to the port. If this fails, they are merely counted as lost too.
        let _ = self.socket.set_drop_all(true);
        for _ in 0..self.slots.count() {
            let Some((status, body)) = self.slots.peek() else { return };
            if self.see_outgoing
                || RxFrame::read(status, body).is_none_or(|rx_frame| !rx_frame.is_outgoing)
            {
                ledger.dropped(DropReason::Stopped, self.offloads.abandon());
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

#[inline]
fn deliver(
    offloads: &mut SoftwareOffloads,
    rx_frame: &RxFrame<'_>,
    burst: &mut Burst,
    cache: &mut Cache,
) -> Result<(), RxError> {
    if rx_frame.bytes.len() < rx_frame.len {
        // The frame was cut short: either it is too long for us, or the socket's queue was full.
        let reason =
            if rx_frame.len > MAX_OFFLOADED { DropReason::Oversize } else { DropReason::Missed };
        return Err(RxError::Lost(reason));
    }
    offloads.deliver((rx_frame.bytes, rx_frame.unfinished), burst, cache, |packet| {
        if let Some((tag_type, tci)) = rx_frame.tag {
            packet.push_vlan(tag_type, tci).map_err(|_| RxError::Lost(DropReason::Malformed))?;
        }
        packet.set_time(rx_frame.time);
        Ok(())
    })
}
