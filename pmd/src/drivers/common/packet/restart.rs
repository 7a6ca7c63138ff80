//! Receiving without a gap while a port restarts.
//!
//! The old sockets stay open until the new ones receive. For a moment both do, and a frame that both got is
//! delivered once.

use std::ffi::c_int;
use std::io;
use std::ops::Range;

use super::geometry::RingSize;
use super::rx::Receiver;
use super::socket::Direction;
use crate::base::error::OrCannot;
use crate::driver::{Handover, Ledger, Predecessor, Receive};
use crate::drivers::common::frame::Mtu;
use crate::drivers::common::offload::SegmentTotals;
use crate::drivers::common::restart_queue::{RestartQueue, wait_for_frames_in_flight};
use crate::{Burst, Caches, DropReason, Pool, Result, Sleeper};

/// A socket that receives from an interface while its port has no queues.
pub(crate) struct Listener {
    receiver: Receiver,
    interface: c_int,
    queue: usize,
}

impl Listener {
    /// Opens one for what reaches the kernel's stack with a `queue_mapping` in this range.
    pub(crate) fn open(
        interface: c_int,
        queue_mappings: Range<u32>,
        depth: u32,
        (pool, mtu): (&Pool, Mtu),
    ) -> Result<Self> {
        let geometry = RingSize::default().geometry(None, 0, Some(depth))?;
        let receiver =
            Receiver::open(geometry, pool, SegmentTotals::default().offloads(mtu), false)?;
        let socket = &receiver.socket;
        socket
            .keep_queues(queue_mappings)
            .and_then(|()| socket.bind(interface, Direction::Receive))
            .or_cannot("listen during a restart")?;
        Ok(Self { receiver, interface, queue: 0 })
    }

    pub(crate) fn interface(&self) -> c_int {
        self.interface
    }

    /// Stops listening, and moves all that it has into `backlog`.
    pub(crate) fn finish(mut self, backlog: &mut RestartQueue) {
        // Failing to stop it loses only what comes after the port has taken over.
        let _ = self.receiver.socket.set_drop_all(true);
        wait_for_frames_in_flight();
        self.drain(backlog);
    }

    fn drain(&mut self, backlog: &mut RestartQueue) {
        backlog.read_from(&mut self.receiver);
        self.abandon(&backlog.losses);
    }
}

impl Predecessor for Listener {
    fn names_interface(&self) -> bool {
        true
    }

    fn abandon(&mut self, ledger: &Ledger) {
        self.receiver.close(ledger);
        let missed = self.receiver.socket.take_statistics().map_or(0, |counts| counts.missed);
        ledger.dropped(DropReason::Missed, missed as usize);
    }
}

/// A port's receive queue, whose socket outlives it in a restart.
struct Queue {
    listener: Option<Listener>,
    handover: Handover,
}

impl Receive for Queue {
    fn receive(&mut self, burst: &mut Burst, caches: &mut Caches, ledger: &Ledger) {
        if let Some(listener) = &mut self.listener {
            listener.receiver.receive(burst, caches, ledger);
        }
    }

    fn arm(&mut self, sleeper: &mut Sleeper) {
        self.listener.iter_mut().for_each(|listener| listener.receiver.arm(sleeper));
    }

    fn close(&mut self, ledger: &Ledger) {
        match self.listener.take() {
            Some(listener) if self.handover.is_restarting() => self.handover.leave(listener),
            Some(mut listener) => listener.receiver.close(ledger),
            None => {}
        }
    }
}

/// Has `receivers`, which are bound and still drop everything, take over from the sockets that were left listening
/// on `interface`.
pub(super) fn take_over(
    mut receivers: Vec<Receiver>,
    interface: c_int,
    (handover, pool): (&Handover, &Pool),
) -> io::Result<Vec<Box<dyn Receive>>> {
    let Some(see_outgoing) = receivers.first().map(|receiver| receiver.see_outgoing) else {
        return Ok(Vec::new());
    };
    let mut old = handover.take(|old: &Listener| {
        (old.interface, old.receiver.see_outgoing) == (interface, see_outgoing)
    });
    let count = receivers.len();
    let mut backlogs: Vec<_> = receivers.iter().map(|_| RestartQueue::default()).collect();
    // An old ring that is full would count as missed what a new one delivers.
    for old in &mut old {
        backlogs[old.queue % count].read_from(&mut old.receiver);
    }
    receivers.iter().try_for_each(|new| new.socket.set_drop_all(false))?;
    if !old.is_empty() {
        old.iter().try_for_each(|old| old.receiver.socket.set_drop_all(true))?;
        wait_for_frames_in_flight();
        let mut heads: Vec<_> = receivers.iter().map(|_| RestartQueue::default()).collect();
        heads.iter_mut().zip(&mut receivers).for_each(|(head, new)| head.read_from(new));
        for old in &mut old {
            let mut tail = RestartQueue::default();
            old.drain(&mut tail);
            // The kernel serves the socket that was bound last first, so the old one's stamp is never the earlier.
            heads.iter().for_each(|head| tail.remove_copies_of(head));
            backlogs[old.queue % count].append(&tail);
        }
        backlogs.iter_mut().zip(&heads).for_each(|(backlog, head)| backlog.append(head));
    }
    let queues = receivers.into_iter().enumerate().map(|(queue, receiver)| Queue {
        listener: Some(Listener { receiver, interface, queue }),
        handover: handover.clone(),
    });
    Ok(backlogs
        .into_iter()
        .zip(queues)
        .map(|(backlog, queue)| backlog.ahead_of(queue, pool))
        .collect())
}
