//! Missing no frame while a port restarts.
//!
//! A queue has room for one XDP socket, so between the old one and the new its frames go to the kernel's stack.
//! A packet socket listens there for that long.

use std::ops::Range;
use std::sync::{Arc, Once};

use crate::Pool;
use crate::driver::{Handover, Ledger, Predecessor, Receive, Setup};
use crate::drivers::common::frame::Mtu;
use crate::drivers::common::interface::Interface;
use crate::drivers::common::packet::Listener;
use crate::drivers::common::restart_queue::RestartQueue;
use crate::logging;

/// What the receive queues of one start need when they are closed for a restart.
pub(super) struct Restart {
    pub(super) handover: Handover,
    interface: i32,
    /// How the stack numbers the port's queues; `None` if somebody else's program chooses the frames.
    queue_mappings: Option<Range<u32>>,
    depth: u32,
    pool: Pool,
    mtu: Mtu,
    listening: Once,
}

/// What was in one socket's ring.
struct Unread {
    interface: i32,
    backlog: RestartQueue,
}

impl Predecessor for Unread {
    fn names_interface(&self) -> bool {
        true
    }

    fn abandon(&mut self, ledger: &Ledger) {
        self.backlog.abandon(ledger);
    }
}

impl Restart {
    pub(super) fn new(
        setup: Setup<'_>,
        interface: i32,
        queue_mappings: Option<Range<u32>>,
    ) -> Arc<Self> {
        Arc::new(Self {
            handover: setup.handover.clone(),
            interface,
            queue_mappings,
            depth: super::depth(setup.port.rx_depth),
            pool: setup.pool.clone(),
            mtu: Mtu(setup.port.mtu),
            listening: Once::new(),
        })
    }

    /// Call it before the queues are given back to the kernel.
    pub(super) fn listen(&self) {
        let Some(mappings) = self.queue_mappings.clone() else { return };
        self.listening.call_once(|| {
            match Listener::open(self.interface, mappings, self.depth, (&self.pool, self.mtu)) {
                Ok(listener) => self.handover.leave(listener),
                // As a rule the interface is gone, and then nothing arrives.
                Err(error) => logging::debug!("{error}"),
            }
        });
    }

    pub(super) fn leave_unread(&self, queue: &mut dyn Receive) {
        let mut backlog = RestartQueue::default();
        backlog.read_from(queue);
        self.handover.leave(Unread { interface: self.interface, backlog });
    }

    /// Gives each of `queues`, whose sockets are in the map, what arrived for it during the restart.
    pub(super) fn resume(&self, queues: Vec<impl Receive + 'static>) -> Vec<Box<dyn Receive>> {
        let mut backlogs: Vec<_> = queues.iter().map(|_| RestartQueue::default()).collect();
        let is_wanted = |interface| interface == self.interface && !queues.is_empty();
        for (queue, unread) in
            self.handover.take(|it: &Unread| is_wanted(it.interface)).iter().enumerate()
        {
            backlogs[queue % queues.len()].append(&unread.backlog);
        }
        for listener in self.handover.take(|it: &Listener| is_wanted(it.interface())) {
            let mut received = RestartQueue::default();
            listener.finish(&mut received);
            // A packet socket does not say which queue a frame came on, and a flow must not change queues.
            if queues.len() > 1 {
                received.abandon(&backlogs[0].losses);
            }
            backlogs[0].append(&received);
        }
        backlogs
            .into_iter()
            .zip(queues)
            .map(|(backlog, queue)| backlog.ahead_of(queue, &self.pool))
            .collect()
    }
}

/// The values of `queue_mapping` that the frames of `queues` have in the kernel's stack.
pub(super) fn queue_mappings(
    interface: &Interface,
    queues: &Range<u32>,
    is_native_veth: bool,
) -> Range<u32> {
    // A driver records one more than the queue, since 0 means none. A veth leaves the sender's number.
    let offset = u32::from(!is_native_veth);
    let has_last = interface.ethtool().channels().is_none_or(|all| all.count <= queues.end);
    let start = if queues.start == 0 { 0 } else { queues.start + offset };
    start..if has_last { u32::MAX } else { queues.end + offset }
}
