//! What a port tells the workers of itself. They read it without a lock.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use pollmode_rss::SoftRss;

use super::{Port, State};
use crate::driver::Status;
use crate::header::{FiveTuple, MacAddr};
use crate::{PortConfig, Rss, Table};

/// Each clone is a reader of its own.
#[derive(Clone, Default)]
pub(crate) struct LiveStatus {
    link: Arc<Link>,
    queues: Table<QueueMap>,
}

#[derive(Default)]
struct Link {
    /// The address, and above it the MTU.
    word: AtomicU64,
    is_up: AtomicBool,
}

/// Which receive queue a flow arrives on.
#[derive(Default)]
enum QueueMap {
    #[default]
    First,
    Hashed(Box<SoftRss>),
    /// The device spreads in a way of its own.
    Unknown,
}

impl LiveStatus {
    #[inline(always)]
    pub(crate) fn mac(&self) -> MacAddr {
        let [mac @ .., _, _] = self.link.word.load(Ordering::Relaxed).to_le_bytes();
        MacAddr(mac)
    }

    #[inline(always)]
    pub(crate) fn mtu(&self) -> u16 {
        (self.link.word.load(Ordering::Relaxed) >> 48) as u16
    }

    #[inline]
    pub(crate) fn is_up(&self) -> bool {
        self.link.is_up.load(Ordering::Relaxed)
    }

    pub(crate) fn queue_of(&mut self, flow: FiveTuple) -> Option<u16> {
        match self.queues.get() {
            QueueMap::First => Some(0),
            QueueMap::Hashed(rss) => Some(rss.queue_of(flow.into())),
            QueueMap::Unknown => None,
        }
    }
}

impl Port {
    pub(crate) fn live_status(&self) -> LiveStatus {
        self.state().live.clone()
    }
}

impl State {
    /// The MTU in force.
    pub(super) fn mtu(&self, status: &Status) -> u16 {
        self.plan.config.mtu.into_iter().chain(status.mtu).min().unwrap_or(PortConfig::DEFAULT_MTU)
    }

    pub(super) fn publish_link(&self, status: &Status) {
        let (Link { word, is_up }, mut bytes) = (&*self.live.link, [0; 8]);
        bytes[..6].copy_from_slice(&status.mac.0);
        word.store(
            u64::from_le_bytes(bytes) | u64::from(self.mtu(status)) << 48,
            Ordering::Relaxed,
        );
        is_up.store(status.link_up && self.is_started(), Ordering::Relaxed);
    }

    pub(super) fn publish_queue_map(&self, status: &Status) {
        let (plan, queues) = (&self.plan, self.plan.config.rx_queues);
        let follows =
            plan.needs.follows_rss && status.active_rx_queues.is_none_or(|active| active == queues);
        self.live.queues.publish(match &plan.config.rss {
            _ if queues <= 1 => QueueMap::First,
            _ if plan.has_software_parent() => {
                plan.soft_rss().map_or(QueueMap::First, |rss| QueueMap::Hashed(rss.into()))
            }
            Rss::Toeplitz(rss) if follows => {
                // A device is symmetric by its key alone.
                let mut plain = rss.clone();
                (plain.key, plain.symmetric) = (rss.effective_key(), false);
                SoftRss::new(&plain, queues)
                    .map_or(QueueMap::Unknown, |rss| QueueMap::Hashed(rss.into()))
            }
            _ => QueueMap::Unknown,
        });
    }
}
