//! What a port tells the workers of itself. They read it without a lock.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use crossbeam::utils::CachePadded;
use pollmode_rss::SoftRss;

use super::{Port, State};
use crate::driver::Status;
use crate::header::{FiveTuple, MacAddr};
use crate::{PortConfig, Rss, Table};

/// How often any port's address or MTU has changed, so that a worker need not ask each port in each round.
static CHANGES: CachePadded<AtomicU64> = CachePadded::new(AtomicU64::new(0));

/// Each clone is a reader of its own.
#[derive(Clone, Default)]
pub(crate) struct LiveStatus {
    /// Workers read this in each round, so it shares its cache line with nothing that one writes.
    link: Arc<CachePadded<Link>>,
    queues: Table<QueueMap>,
}

#[derive(Default)]
struct Link {
    /// The address, and above it the MTU.
    word: AtomicU64,
    is_up: AtomicBool,
    /// When it came back after its last loss, in nanoseconds of the steady clock. It is 0 if it was never lost.
    returned_at: AtomicU64,
    was_ever_up: AtomicBool,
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

/// A port's address and MTU at one moment.
#[derive(Clone, Copy)]
pub(crate) struct MacAndMtu(u64);

impl MacAndMtu {
    #[inline(always)]
    pub(crate) fn mac(self) -> MacAddr {
        let [mac @ .., _, _] = self.0.to_le_bytes();
        MacAddr(mac)
    }

    #[inline(always)]
    pub(crate) fn mtu(self) -> u16 {
        (self.0 >> 48) as u16
    }
}

impl LiveStatus {
    /// A number that grows after each change of a [`MacAndMtu`].
    #[inline(always)]
    pub(crate) fn changes() -> u64 {
        CHANGES.load(Ordering::Acquire)
    }

    #[inline(always)]
    pub(crate) fn mac_and_mtu(&self) -> MacAndMtu {
        MacAndMtu(self.link.word.load(Ordering::Relaxed))
    }

    #[inline]
    pub(crate) fn is_up(&self) -> bool {
        self.link.is_up.load(Ordering::Relaxed)
    }

    /// For how long it has had a link, if it has one. One that was never lost has had it for ever.
    #[inline]
    pub(crate) fn up_for(&self, now: impl FnOnce() -> Duration) -> Option<Duration> {
        self.link.is_up.load(Ordering::Acquire).then(|| {
            match self.link.returned_at.load(Ordering::Relaxed) {
                0 => Duration::MAX,
                nanos => now().saturating_sub(Duration::from_nanos(nanos)),
            }
        })
    }

    /// Has a link that has been back for `delay` count as never lost.
    #[cfg(feature = "reload")]
    pub(crate) fn forget_loss_after(&self, delay: Duration, now: Duration) {
        let is_over = |nanos| now.saturating_sub(Duration::from_nanos(nanos)) >= delay;
        // A link that is still waiting stays as it is.
        let _ = self.link.returned_at.fetch_update(Ordering::Relaxed, Ordering::Relaxed, |nanos| {
            is_over(nanos).then_some(0)
        });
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
        let (Link { word, is_up, returned_at, was_ever_up }, mut bytes) =
            (&**self.live.link, [0; 8]);
        bytes[..6].copy_from_slice(&status.mac.0);
        let new = u64::from_le_bytes(bytes) | u64::from(self.mtu(status)) << 48;
        if word.swap(new, Ordering::Relaxed) != new {
            CHANGES.fetch_add(1, Ordering::Release);
        }
        let has_link = status.link_up && self.is_started();
        if has_link && !is_up.load(Ordering::Relaxed) && was_ever_up.swap(true, Ordering::Relaxed) {
            returned_at.store((self.clock.steady().as_nanos() as u64).max(1), Ordering::Relaxed);
        }
        is_up.store(has_link, Ordering::Release);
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
