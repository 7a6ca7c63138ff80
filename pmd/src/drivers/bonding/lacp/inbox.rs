//! The way of a member's LACPDUs from the poll loop to the control thread.

use std::sync::Arc;

use crossbeam::queue::ArrayQueue;

use super::pdu::Message;
use crate::{Burst, Caches, Mbuf};

/// A partner may send ten slow-protocol frames a second. Of a flood, the newest are kept.
const CAPACITY: usize = 16;

#[derive(Clone)]
pub(crate) struct Inbox(Arc<ArrayQueue<Message>>);

impl Default for Inbox {
    fn default() -> Self {
        Self(Arc::new(ArrayQueue::new(CAPACITY)))
    }
}

/// One that came with a tag is somebody else's, on its way through.
#[inline(always)]
fn is_for_bond(packet: &Mbuf) -> bool {
    Message::is_in(packet.data()) && packet.stripped_vlan().is_none()
}

impl Inbox {
    /// Takes the LACPDUs and markers out of `burst`, from position `from` on.
    #[inline]
    pub(crate) fn take_from(&self, burst: &mut Burst, from: usize, caches: &mut Caches) {
        if !burst.iter().skip(from).any(is_for_bond) {
            return;
        }
        std::hint::cold_path();
        burst.filter_from(from, |mut packet| {
            if !is_for_bond(&packet) {
                return Some(packet);
            }
            packet.gather_headers();
            self.0.force_push(Message::parse(packet.data()));
            caches.free_one(packet);
            None
        });
    }

    pub(crate) fn pop(&self) -> Option<Message> {
        self.0.pop()
    }
}
