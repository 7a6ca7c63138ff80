//! One open member. It outlasts its bond when a reload replaces that, and so keeps its link, its partner and its counts.

use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use super::counts::SideCounts;
use super::link::Link;
use super::{lacp, needs};
use crate::base::busy_retry::BusyRetry;
use crate::base::lock::lock;
use crate::base::panics;
use crate::driver::{
    GuardedDevice, Handover, Host, Input, Ledger, MemberCounts, MemberPlan, Needs, Queues, Setup,
    Status,
};
use crate::header::MacAddr;
use crate::{Burst, Caches, Error, MacFilter, Pool, PortConfig, PortId, Result, Rss, logging};

/// How long the last LACPDU may take to leave.
const LINGER: Duration = Duration::from_millis(100);

#[expect(clippy::struct_excessive_bools, reason = "they are independent")]
pub(super) struct Member {
    pub(super) plan: MemberPlan,
    pub(super) device: GuardedDevice,
    /// Its address before the bond gave it one.
    pub(super) own_mac: MacAddr,
    /// Its own, since a driver takes from a handover whatever is of its type.
    pub(super) handover: Handover,
    /// What its queues were last made for.
    pub(super) needs: Option<Needs>,
    pub(super) is_started: bool,
    pub(super) failure: Option<Error>,
    pub(super) link: Link,
    pub(super) speed: Option<u32>,
    /// Whether it was the one that active-backup last used.
    pub(super) was_active: bool,
    /// Whether it has a link and takes no packets, as last seen.
    pub(super) is_stalled: bool,
    /// Whether the next bond lacks it, so that its partner is being told.
    pub(super) is_leaving: bool,
    pub(super) received: SideCounts,
    pub(super) sent: SideCounts,
    pub(super) lacp: lacp::Port,
    pub(super) inbox: lacp::Inbox,
    /// Whether it has had an LACPDU from its own system.
    pub(super) hears_itself: bool,
    /// What its device had missed at the last look.
    missed: Option<u64>,
    /// What the device had missed before it was opened with its present arguments.
    missed_before: u64,
    /// The same device with other arguments, which runs until this one starts.
    predecessor: Weak<Mutex<Self>>,
    /// Its last settings and pool, for its last LACPDU.
    last_setup: Option<(PortConfig, Pool)>,
}

/// The members that the ports of a runtime have open.
#[derive(Default)]
struct Open {
    members: Vec<(PortId, Weak<Mutex<Member>>)>,
    /// For LACP's port numbers, which must not change when another member leaves.
    count: u16,
}

impl Member {
    /// Opens those of `plans` that this port's present bond does not have open, under any name.
    pub(super) fn open_all(plans: &[MemberPlan], host: &mut Host) -> Result<Vec<Arc<Mutex<Self>>>> {
        let port = host.port;
        let open = &mut host.shared::<Open>().members;
        open.retain(|(_, member)| member.strong_count() > 0);
        let own = open.iter().filter(|(owner, _)| *owner == port);
        let mut old: Vec<_> = own.filter_map(|(_, member)| member.upgrade()).collect();
        let mut claim = |is_wanted: &dyn Fn(&MemberPlan) -> bool| {
            old.iter().position(|member| is_wanted(&lock(member).plan)).map(|nth| old.remove(nth))
        };
        let kept: Vec<_> = plans.iter().map(|plan| claim(&|old| old.key() == plan.key())).collect();
        let open = |(plan, kept): (&MemberPlan, Option<_>)| {
            kept.map_or_else(|| Self::open(plan, claim(&|old| old.is_device_of(plan)), host), Ok)
        };
        plans.iter().zip(kept).map(open).collect()
    }

    /// The `old` member is the same device with other arguments.
    fn open(
        plan: &MemberPlan,
        old: Option<Arc<Mutex<Self>>>,
        host: &mut Host,
    ) -> Result<Arc<Mutex<Self>>> {
        let device = panics::catch(&plan.name, || plan.driver.open(&plan.args, host)).flatten();
        let device =
            GuardedDevice::new(&plan.name, device.map_err(|error| error.about(&plan.name))?);
        let (port, open) = (host.port, host.shared::<Open>());
        open.count = open.count % u16::MAX + 1;
        let mut member = Self::new(plan, device, open.count);
        if let Some(old) = old {
            (member.own_mac, member.predecessor) = (lock(&old).own_mac, Arc::downgrade(&old));
        }
        let member = Arc::new(Mutex::new(member));
        open.members.push((port, Arc::downgrade(&member)));
        Ok(member)
    }

    /// Takes over the partner and the counts of its predecessor, which has stopped, and what that one's queues left.
    pub(super) fn take_over(&mut self) {
        let Some(old) = std::mem::take(&mut self.predecessor).upgrade() else { return };
        let old = &mut *lock(&old);
        std::mem::swap(&mut self.lacp, &mut old.lacp);
        std::mem::swap(&mut self.link, &mut old.link);
        self.was_active = old.was_active;
        (self.handover, self.inbox) = (old.handover.clone(), old.inbox.clone());
        (self.received, self.sent) = (old.received.clone(), old.sent.clone());
        self.missed_before = old.device_missed();
    }

    fn new(plan: &MemberPlan, mut device: GuardedDevice, number: u16) -> Self {
        Self {
            plan: plan.clone(),
            own_mac: device.status().mac,
            device,
            handover: Handover::default(),
            needs: None,
            is_started: false,
            failure: None,
            link: Link::default(),
            speed: None,
            was_active: false,
            is_stalled: false,
            is_leaving: false,
            received: SideCounts::default(),
            sent: SideCounts::default(),
            lacp: lacp::Port::new(number),
            inbox: lacp::Inbox::default(),
            hears_itself: false,
            missed: None,
            missed_before: 0,
            predecessor: Weak::new(),
            last_setup: None,
        }
    }

    /// Its device's. A file that has been read to its end can still be written, so its link counts as up.
    pub(super) fn status(&mut self) -> Status {
        let status = self.device.status();
        let link_up = (status.link_up || status.input == Input::Ended) && self.failure.is_none();
        Status { link_up, ..status }
    }

    /// What it has received, with what its device had no room for.
    pub(super) fn rx_counts(&mut self) -> MemberCounts {
        let counts = self.received.total();
        MemberCounts { dropped: counts.dropped + self.device_missed(), ..counts }
    }

    fn device_missed(&mut self) -> u64 {
        self.missed_before + self.device.counters().missed.unwrap_or(0)
    }

    /// Whether its device has had no room for frames since the last call.
    pub(super) fn has_missed_more(&mut self) -> bool {
        let missed = self.device.counters().missed;
        missed > std::mem::replace(&mut self.missed, missed)
    }

    /// Has it admit what `filter` does. That has the bond's address.
    pub(super) fn set_filter(&mut self, filter: &MacFilter) -> Result<()> {
        let set = self.device.set_filter(&self.own_filter(filter));
        set.map(drop).map_err(|error| error.about(&self.plan.name))
    }

    fn own_filter(&self, filter: &MacFilter) -> MacFilter {
        let mut own = filter.clone();
        own.mac.take_if(|mac| *mac == self.own_mac);
        own
    }

    pub(super) fn start(
        &mut self,
        config: &PortConfig,
        pool: &Pool,
        busy_retry: BusyRetry,
    ) -> Result<Queues> {
        self.failure.clone().map_or(Ok(()), Err)?;
        self.set_filter(&config.filter)?;
        let config = PortConfig { filter: self.own_filter(&config.filter), ..config.clone() };
        let (needs, queues) =
            self.start_device(&config, pool, busy_retry, &self.handover.clone())?;
        (self.needs, self.is_started) = (Some(needs), true);
        self.last_setup = Some((config, pool.clone()));
        Ok(queues)
    }

    fn start_device(
        &mut self,
        port: &PortConfig,
        pool: &Pool,
        busy_retry: BusyRetry,
        handover: &Handover,
    ) -> Result<(Needs, Queues)> {
        let mut needs = needs::of_member(&self.plan, port)?;
        let about = |error: Error| error.about(&self.plan.name);
        if needs.negotiates {
            needs = self.device.capabilities(&needs).map_err(about)?.limit(&needs);
        }
        let queues = self.device.start(Setup { port, needs: &needs, pool, busy_retry, handover });
        Ok((needs, queues.map_err(about)?))
    }

    /// Its queues have been closed and dropped.
    pub(super) fn stop(&mut self) {
        if std::mem::take(&mut self.is_started) {
            self.device.stop();
        }
    }

    /// Tells the partner of a stopped member to send it no more. The link may stay up, and the partner would then
    /// lose traffic until its timeout, which is 90 seconds by default.
    pub(super) fn leave_aggregate(&mut self) {
        let farewell = self.lacp.leave(self.own_mac).zip(self.last_setup.take());
        let Some((frame, (config, pool))) = farewell.filter(|_| self.failure.is_none()) else {
            return;
        };
        let config = PortConfig { rx_queues: 0, tx_queues: 1, rss: Rss::Off, ..config };
        let queues = match self.start_device(&config, &pool, BusyRetry::Off, &Handover::default()) {
            Ok((_, queues)) => queues,
            Err(error) => return logging::debug!("cannot send a last LACPDU: {error}"),
        };
        let send = |Queues { mut rx, mut tx }| {
            let (mut burst, mut caches) = (Burst::new(1), Caches::default());
            let (ledger, deadline) = (Ledger::default(), Instant::now() + LINGER);
            caches.of(&pool).alloc_copy(&frame).into_iter().for_each(|it| drop(burst.push(it)));
            for queue in tx.iter_mut().take(1) {
                queue.transmit(&mut burst, &mut caches, &ledger);
                while queue.reap(&mut caches, &ledger) && Instant::now() < deadline {
                    std::thread::sleep(Duration::from_millis(1));
                }
            }
            tx.iter_mut().for_each(|queue| queue.close(&ledger));
            rx.iter_mut().for_each(|queue| queue.close(&ledger));
        };
        // The guard logs a panic, and the member's next service returns it.
        let _ = self.device.guard().run(|| send(queues));
        self.device.stop();
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        self.leave_aggregate();
    }
}
