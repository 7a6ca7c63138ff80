//! A TAP port's interface, which outlasts the port's restarts so that it keeps its addresses and routes.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::netns;
use super::rx::{Receiver, Unread};
use super::tun::{self, Target, Tun, TunState};
use super::tx::Sender;
use crate::base::busy_retry::BusyRetry;
use crate::base::error::OrCannot;
use crate::driver::{Device, DeviceCounters, Handover, Health, Queues, Setup, Status};
use crate::drivers::common::counter_delta::CounterDelta;
use crate::drivers::common::frame::Mtu;
use crate::drivers::common::ifreq::Setting;
use crate::drivers::common::interface::{Snapshot, main_name};
use crate::drivers::common::netlink::LinkInfo;
use crate::drivers::common::offload::SegmentTotals;
use crate::drivers::common::restart_queue::RestartQueue;
use crate::header::MacAddr;
use crate::{Error, PortConfig, Result, logging};

const QUERY_PERIOD: Duration = Duration::from_secs(1);

pub(super) struct TapDevice {
    /// The name under which it is made again.
    name: String,
    persists: bool,
    /// The port's address, if that is not the interface's.
    pub(super) own_mac: Option<MacAddr>,
    tap: TapInterface,
    /// The port's handover, while the port is started.
    handover: Option<Handover>,
    was_deleted: bool,
    seen: Snapshot,
    queried: Instant,
    /// What the kernel had no room for, and whether that could be read last time.
    missed: (CounterDelta, bool),
    segmented: SegmentTotals,
}

/// An open TAP interface.
struct TapInterface {
    /// Never empty.
    queues: Vec<Arc<Tun>>,
    target: Target,
    /// The settings to restore on an interface that existed before.
    undo: Vec<Setting>,
}

impl TapInterface {
    fn new(name: &str, target: Target, mac: Option<MacAddr>) -> Result<Self> {
        let mut tap =
            Self { queues: vec![Arc::new(Tun::open(name, target)?)], target, undo: Vec::new() };
        tap.first().set_carrier(false);
        let seen = tap.query()?.0;
        if let Some(mac) = mac.filter(|&mac| mac != seen.mac) {
            tap.set(Setting::Address(mac), Setting::Address(seen.mac))?;
        }
        if !seen.enabled {
            tap.set(Setting::Enabled(true), Setting::Enabled(false))?;
        }
        Ok(tap)
    }

    /// Opens the TAP that has `name`, which may be an alternative one, or makes it.
    fn open(name: &str, mac: Option<MacAddr>) -> Result<Self> {
        let Ok(details) = LinkInfo::of(name) else {
            super::check_name(name, libc::IFNAMSIZ - 1)?;
            return Self::new(name, Target::New, mac);
        };
        let target = match details.tap().filter(|tap| tap.is_persistent).map(|tap| tap.queues) {
            Some(Some(0)) => Target::WithQueues,
            Some(None) => Target::WithOneQueue,
            _ => return Err(tun::in_use(name)),
        };
        Self::new(&details.name().ok_or_else(|| tun::in_use(name))?, target, mac)
    }

    /// Likewise, and retries while the TAP is in use, as it can be just after it was closed.
    fn open_when_free(name: &str, mac: Option<MacAddr>) -> Result<Self> {
        let is_tap = LinkInfo::of(name).is_ok_and(|details| details.tap().is_some());
        let in_use = [tun::in_use(name), tun::in_use(&main_name(name))];
        let is_busy =
            |tap: &Result<_>| is_tap && tap.as_ref().is_err_and(|error| in_use.contains(error));
        BusyRetry::On.run(|| Self::open(name, mac), is_busy)
    }

    fn first(&self) -> &Tun {
        &self.queues[0]
    }

    fn set(&mut self, setting: Setting, before: Setting) -> Result<()> {
        netns::with_interface(self.first(), |interface, _| interface.set(setting))?;
        self.undo.extend((self.target != Target::New).then_some(before));
        Ok(())
    }

    fn query(&self) -> Result<(Snapshot, LinkInfo)> {
        netns::with_interface(self.first(), |interface, seen| {
            let name = interface.name();
            Ok((seen, LinkInfo::of(&name).or_cannot(format!("query `{name}`"))?))
        })
    }

    fn resize(&mut self, queues: usize) -> Result<()> {
        self.queues.iter().skip(queues).for_each(|surplus| surplus.detach());
        self.queues.truncate(queues);
        let more = queues - self.queues.len();
        if more > 0 && self.target == Target::WithOneQueue {
            let single = Error::runtime("the TAP was made with one queue");
            return Err(single.with_remedy(
                "receive on one, or make it with `ip tuntap add NAME mode tap multi_queue`",
            ));
        } else if more > 0 {
            let open = |name: &str| Tun::open(name, Target::WithQueues).map(Arc::new);
            let added: Vec<_> = netns::with_interface(self.first(), |interface, _| {
                (0..more).map(|_| open(&interface.name())).collect()
            })?;
            self.queues.extend(added);
        }
        Ok(())
    }

    fn configure(&mut self, port: &PortConfig) -> Result<()> {
        self.resize(usize::from(port.rx_queues.clamp(1, super::MAX_QUEUES)))?;
        if port.mtu.is_none() && port.rx_depth.is_none() {
            return Ok(());
        }
        let (seen, details) = self.query()?;
        if let Some(mtu) = port.mtu.map(u32::from).filter(|&mtu| mtu != seen.mtu) {
            self.set(Setting::Mtu(mtu), Setting::Mtu(seen.mtu))?;
        }
        match port.rx_depth.zip(details.queue_length()).filter(|(depth, before)| depth != before) {
            Some((depth, before)) => {
                self.set(Setting::QueueLength(depth), Setting::QueueLength(before))
            }
            None => Ok(()),
        }
    }
}

impl Drop for TapInterface {
    fn drop(&mut self) {
        self.first().decline_offloads();
        for &setting in self.undo.iter().rev().filter(|_| self.first().state() != TunState::Deleted)
        {
            if let Err(error) =
                netns::with_interface(self.first(), |interface, _| interface.set(setting))
            {
                logging::warn!("{error}");
            }
        }
    }
}

impl TapDevice {
    /// With no `name`, the kernel makes one from `template`.
    pub(super) fn open(
        name: Option<&str>,
        template: &str,
        mac: Option<MacAddr>,
        persists: bool,
    ) -> Result<Self> {
        let tap = match name {
            Some(name) => TapInterface::open_when_free(name, mac)?,
            None => TapInterface::new(template, Target::New, mac)?,
        };
        let (seen, details) = tap.query()?;
        Ok(Self {
            name: tap.first().name().or_cannot("find the TAP")?,
            persists,
            own_mac: None,
            tap,
            handover: None,
            was_deleted: false,
            seen,
            queried: Instant::now(),
            missed: (CounterDelta::from(details.tx_dropped().unwrap_or(0)), true),
            segmented: SegmentTotals::default(),
        })
    }

    /// Takes what came during a restart, for each of `queues`. The kernel would discard some of it, uncounted,
    /// when the TAP is given fewer or shorter queues.
    fn take_backlogs(&mut self, setup: Setup<'_>, queues: usize) -> Vec<RestartQueue> {
        let mut backlogs: Vec<_> = (0..queues).map(|_| RestartQueue::default()).collect();
        for (queue, Unread { mut backlog, tun }) in
            setup.handover.take(|_: &Unread| queues > 0).into_iter().enumerate()
        {
            if let Some(tun) = tun.upgrade() {
                let mut receiver = self.receiver(tun, setup);
                backlog.read_from(&mut receiver);
                receiver.abandon_held(&backlog.losses);
            }
            backlogs[queue % queues].append(&backlog);
        }
        backlogs
    }

    fn receiver(
        &mut self,
        tun: Arc<Tun>,
        Setup { port, pool, handover, .. }: Setup<'_>,
    ) -> Receiver {
        Receiver::new(tun, pool.clone(), self.segmented.offloads(Mtu(port.mtu)), handover.clone())
    }

    /// Makes the interface fit `port`. Returns whether the kernel can segment UDP.
    fn prepare(&mut self, port: &PortConfig) -> Result<bool> {
        let name = &self.name;
        if self.tap.first().state() == TunState::Deleted {
            self.tap = TapInterface::open(name, Some(self.seen.mac))?;
            self.missed.0.last = self.tap.query()?.1.tx_dropped().unwrap_or(0);
        }
        self.tap.configure(port)?;
        if self.persists {
            self.tap.first().persist().or_cannot(format!("make `{name}` persist"))?;
        }
        self.tap.first().accept_offloads().or_cannot(format!("turn on the offloads of `{name}`"))
    }

    fn query(&mut self) {
        let query = self.tap.query().ok();
        let dropped = query.as_ref().and_then(|(_, details)| details.tx_dropped());
        let is_deleted = self.tap.first().state() == TunState::Deleted;
        self.missed.1 = dropped.map(|now| self.missed.0.observe(now)).is_some() || is_deleted;
        // In a namespace that we may not enter, only the TAP's own state decides the link.
        let presumed = || self.seen.presumed(self.tap.first().mac().ok());
        (self.seen, self.queried) = (query.map_or_else(presumed, |(seen, _)| seen), Instant::now());
    }
}

impl Device for TapDevice {
    fn status(&mut self) -> Status {
        let state = self.tap.first().state();
        Status {
            link_up: self.handover.is_some() && state == TunState::Up && self.seen.running,
            removed: state == TunState::Deleted,
            mac: self.own_mac.unwrap_or(self.seen.mac),
            ..self.seen.status()
        }
    }

    fn start(&mut self, setup: Setup<'_>) -> Result<Queues> {
        let Setup { port, needs, pool, handover, .. } = setup;
        let backlogs = self.take_backlogs(setup, needs.rx_queues.into());
        let segments_udp = match self.prepare(port) {
            Ok(segments_udp) => segments_udp,
            Err(error) => {
                for (backlog, tun) in backlogs.into_iter().zip(self.tap.queues.iter().cycle()) {
                    handover.leave(Unread { backlog, tun: Arc::downgrade(tun) });
                }
                return Err(error);
            }
        };
        let (mut queues, tuns) = (Queues::default(), self.tap.queues.clone());
        for (backlog, tun) in backlogs.into_iter().zip(&tuns) {
            queues.rx.push(backlog.ahead_of(self.receiver(Arc::clone(tun), setup), pool));
        }
        // The kernel sends on every queue that is open, so senders share those that are read.
        for tun in tuns.iter().cycle().take(needs.tx_queues.into()) {
            queues.tx.push(Box::new(Sender::new(Arc::clone(tun), Mtu(port.mtu), segments_udp)));
        }
        self.tap.first().set_carrier(true);
        self.handover = Some(handover.clone());
        self.query();
        Ok(queues)
    }

    fn stop(&mut self) {
        if !self.handover.take().is_some_and(|handover| handover.is_restarting()) {
            self.tap.first().set_carrier(false);
        }
    }

    fn counters(&mut self) -> DeviceCounters {
        self.query();
        DeviceCounters {
            missed: self.missed.1.then_some(self.missed.0.total),
            extra: self.segmented.counters(),
        }
    }

    fn service(&mut self) -> Result<Health> {
        let state = self.tap.first().state();
        let awaits_carrier = self.handover.is_some() && state == TunState::Up && !self.seen.running;
        if awaits_carrier || self.queried.elapsed() > QUERY_PERIOD {
            self.query();
        }
        // It is made again only at the second call, so that its removal is reported in between.
        let is_deleted = state == TunState::Deleted;
        let was_deleted = std::mem::replace(&mut self.was_deleted, is_deleted);
        Ok(if is_deleted && was_deleted { Health::Restart } else { Health::Good })
    }
}
