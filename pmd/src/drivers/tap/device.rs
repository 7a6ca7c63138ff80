//! A TAP port's interface, which outlasts the port's restarts so that it keeps its addresses and routes.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::home;
use super::queues::{Receiver, Sender};
use super::tun::{self, Condition, Target, Tun};
use crate::driver::{Device, DeviceCounters, Health, Queues, Setup, Status};
use crate::error::Attempt;
use crate::header::MacAddr;
use crate::release::Patience;
use crate::transport::frame::Mtu;
use crate::transport::growth::Growth;
use crate::transport::interface::{Setting, Snapshot};
use crate::transport::netlink::Details;
use crate::transport::offload::CutTotals;
use crate::{Error, PortConfig, Result};

const SURVEY_PERIOD: Duration = Duration::from_secs(1);

pub(super) struct TapDevice {
    name: String,
    mac: Option<MacAddr>,
    persists: bool,
    tap: Attachment,
    is_started: bool,
    seen: Snapshot,
    surveyed: Instant,
    /// What the kernel had no room for, and whether that could be read last time.
    missed: (Growth, bool),
    cuts: CutTotals,
}

/// Our hold on an interface.
struct Attachment {
    /// Never empty.
    queues: Vec<Arc<Tun>>,
    target: Target,
    /// What puts back the settings of an interface that was there before.
    undo: Vec<Setting>,
}

impl Attachment {
    fn new(name: &str, target: Target, mac: Option<MacAddr>) -> Result<Self> {
        let mut tap =
            Self { queues: vec![Arc::new(Tun::open(name, target)?)], target, undo: Vec::new() };
        tap.first().set_carrier(false);
        let seen = tap.survey()?.0;
        if let Some(mac) = mac.filter(|&mac| mac != seen.mac) {
            tap.set(Setting::Address(mac), Setting::Address(seen.mac))?;
        }
        if !seen.enabled {
            tap.set(Setting::Enabled(true), Setting::Enabled(false))?;
        }
        Ok(tap)
    }

    /// How to open `name`, which exists and has these `details`.
    fn target_of(name: &str, details: &Details) -> Result<Target> {
        match details.tap().filter(|tap| tap.is_persistent).map(|tap| tap.queues) {
            Some(Some(0)) => Ok(Target::WithQueues),
            Some(None) => Ok(Target::WithOneQueue),
            _ => Err(tun::in_use(name)),
        }
    }

    fn first(&self) -> &Tun {
        &self.queues[0]
    }

    fn set(&mut self, setting: Setting, before: Setting) -> Result<()> {
        home::visit(self.first(), |interface, _| interface.set(setting))?;
        self.undo.extend((self.target != Target::New).then_some(before));
        Ok(())
    }

    fn survey(&self) -> Result<(Snapshot, Details)> {
        home::visit(self.first(), |interface, seen| {
            Ok((
                seen,
                Details::of(interface.name()).or_cannot(format!("query `{}`", interface.name()))?,
            ))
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
            let added: Vec<_> = home::visit(self.first(), |interface, _| {
                (0..more).map(|_| open(interface.name())).collect()
            })?;
            self.queues.extend(added);
        }
        Ok(())
    }

    fn follow(&mut self, port: &PortConfig) -> Result<()> {
        self.resize(usize::from(port.rx_queues.clamp(1, super::MOST_QUEUES)))?;
        if port.mtu.is_none() && port.rx_depth.is_none() {
            return Ok(());
        }
        let (seen, details) = self.survey()?;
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

impl Drop for Attachment {
    fn drop(&mut self) {
        self.first().decline_offloads();
        for &setting in
            self.undo.iter().rev().filter(|_| self.first().condition() != Condition::Deleted)
        {
            if let Err(error) = home::visit(self.first(), |interface, _| interface.set(setting)) {
                log::warn!("{error}");
            }
        }
    }
}

impl TapDevice {
    pub(super) fn open(name: Option<&str>, mac: Option<MacAddr>, persists: bool) -> Result<Self> {
        let attempt = || {
            let details = name.and_then(|name| Details::of(name).ok());
            let name = name.unwrap_or("dtap%d");
            let target =
                details.as_ref().map_or(Ok(Target::New), |it| Attachment::target_of(name, it));
            let tap = target.and_then(|target| Attachment::new(name, target, mac));
            let is_taken = tap.is_err() && details.is_some_and(|it| it.tap().is_some());
            (tap, is_taken)
        };
        let tap = Patience::ForChildren.outwait(attempt, |&(_, is_taken)| is_taken).0?;
        let (seen, details) = tap.survey()?;
        Ok(Self {
            name: tap.first().name().or_cannot("find the TAP")?,
            mac,
            persists,
            tap,
            is_started: false,
            seen,
            surveyed: Instant::now(),
            missed: (Growth::from(details.tx_dropped().unwrap_or(0)), true),
            cuts: CutTotals::default(),
        })
    }

    fn survey(&mut self) {
        let survey = self.tap.survey().ok();
        let dropped = survey.as_ref().and_then(|(_, details)| details.tx_dropped());
        let is_deleted = self.tap.first().condition() == Condition::Deleted;
        self.missed.1 = dropped.map(|now| self.missed.0.observe(now)).is_some() || is_deleted;
        // Where we cannot look, whether it is up is all that counts.
        let blind = || self.seen.presumed(self.tap.first().mac().ok());
        (self.seen, self.surveyed) = (survey.map_or_else(blind, |(seen, _)| seen), Instant::now());
    }
}

impl Device for TapDevice {
    fn status(&mut self) -> Status {
        let condition = self.tap.first().condition();
        Status {
            link_up: self.is_started && condition == Condition::Up && self.seen.running,
            removed: condition == Condition::Deleted,
            ..self.seen.status()
        }
    }

    fn start(&mut self, Setup { port, needs, pool, .. }: Setup<'_>) -> Result<Queues> {
        let name = &self.name;
        if self.tap.first().condition() == Condition::Deleted {
            let deleted = Error::runtime(format!("`{name}` was deleted")).with_remedy(format!(
                "make it again with `ip tuntap add {name} mode tap multi_queue`"
            ));
            let details = Details::of(name).map_err(|_| deleted)?;
            self.tap = Attachment::new(name, Attachment::target_of(name, &details)?, self.mac)?;
            self.missed.0.last = self.tap.survey()?.1.tx_dropped().unwrap_or(0);
        }
        self.tap.follow(port)?;
        let cuts_udp = self
            .tap
            .first()
            .accept_offloads()
            .or_cannot(format!("turn on the offloads of `{name}`"))?;
        if self.persists {
            self.tap.first().persist().or_cannot(format!("make `{name}` persist"))?;
        }
        let (mut queues, mtu, tuns) = (Queues::default(), Mtu(port.mtu), &self.tap.queues);
        for tun in tuns.iter().take(needs.rx_queues.into()) {
            queues.rx.push(Box::new(Receiver::new(
                Arc::clone(tun),
                pool.clone(),
                self.cuts.finisher(mtu),
            )));
        }
        // The kernel sends on every queue that is open, so senders share those that are read.
        for tun in tuns.iter().cycle().take(needs.tx_queues.into()) {
            queues.tx.push(Box::new(Sender::new(Arc::clone(tun), mtu, cuts_udp)));
        }
        self.tap.first().set_carrier(true);
        self.is_started = true;
        self.survey();
        Ok(queues)
    }

    fn stop(&mut self) {
        self.is_started = false;
        self.tap.first().set_carrier(false);
    }

    fn counters(&mut self) -> DeviceCounters {
        self.survey();
        DeviceCounters {
            missed: self.missed.1.then_some(self.missed.0.total),
            extra: self.cuts.counters(),
        }
    }

    fn service(&mut self) -> Result<Health> {
        let condition = self.tap.first().condition();
        let awaits_carrier = self.is_started && condition == Condition::Up && !self.seen.running;
        if awaits_carrier || self.surveyed.elapsed() > SURVEY_PERIOD {
            self.survey();
        }
        Ok(if condition == Condition::Deleted { Health::Restart } else { Health::Good })
    }
}
