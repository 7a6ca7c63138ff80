//! Keeping a port's captures on all of its queues.

use std::sync::Arc;

use pollmode_mbuf::witness::Interest;

use super::State;
use crate::capture::{Direction, Post, Session};

impl State {
    pub(super) fn begin_capture(&mut self, session: &Arc<Session>) {
        self.captures.push(Arc::clone(session));
        self.extend_captures();
        self.publish();
    }

    pub(crate) fn end_capture(&mut self, session: &Arc<Session>) {
        self.captures.retain(|other| !Arc::ptr_eq(other, session));
        session.leave();
        self.publish();
    }

    /// Call it after making a ledger.
    pub(super) fn extend_captures(&self) {
        self.captures.iter().for_each(|session| session.occupy(self.posts()));
    }

    fn posts(&self) -> Vec<Post> {
        let mut posts = Vec::new();
        for (queue, slot) in (0..).zip(&self.rx) {
            posts.push(Post {
                ledger: slot.state.clone(),
                direction: Direction::Rx,
                queue,
                shows: Interest::all(),
            });
        }
        for (queue, slot) in (0..).zip(&self.tx) {
            let refused = slot.refused.iter().map(|ledger| (ledger, Interest::DROPPED));
            for (ledger, shows) in refused.chain([(&slot.taken, Interest::all())]) {
                posts.push(Post { ledger: ledger.clone(), direction: Direction::Tx, queue, shows });
            }
        }
        posts
    }
}
