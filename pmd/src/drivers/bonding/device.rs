//! The open bond: starting its members, watching them, and giving each its role.

use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use super::member::Member;
use super::options::{Mode, Options};
use super::queues::BondQueues;
use super::roles::{Roles, SharedRoles, each, set_of};
use super::{frames, lacp, needs, selection};
use crate::base::busy_retry::BusyRetry;
use crate::base::lock::lock;
use crate::driver::{
    Args, BondStatus, Capabilities, Device, DeviceCounters, FilterBy, Handover, Health, Host,
    Input, Ledger, MemberPlan, MemberStatus, Needs, Queues, Setup, Status, WeakMap,
};
use crate::header::MacAddr;
use crate::{Counts, Error, MacFilter, Pool, PortConfig, Result, logging};

/// How long a partner has to stop sending to a member that leaves. LACP's rate limit can delay each side by a second.
const LEAVE_TIMEOUT: Duration = Duration::from_secs(2);

pub(super) struct Bond {
    options: Options,
    members: Vec<Arc<Mutex<Member>>>,
    /// Its address, unless the port has another.
    mac: MacAddr,
    own: Arc<Addresses>,
    /// The members under the names that this bond has for them.
    plans: Vec<MemberPlan>,
    filter: MacFilter,
    roles: Arc<SharedRoles>,
    running: Option<Running>,
    /// The frames that the control thread read for an unpolled queue, and had no room for.
    missed: u64,
    /// Whether the port received when it was last started.
    receives: bool,
}

/// What a bond has from its first member. A bond that replaces it keeps that, since its neighbours know it so.
struct Addresses {
    mac: MacAddr,
    /// For LACP. Another process gives out the same spare addresses, so for one of those this is random.
    system: MacAddr,
}

struct Running {
    queues: BondQueues,
    /// What a member is started with, but for the filter.
    config: PortConfig,
    pool: Pool,
    annotates: bool,
    handover: Handover,
}

fn lock_all(members: &[Arc<Mutex<Member>>]) -> Vec<MutexGuard<'_, Member>> {
    members.iter().map(|member| lock(member)).collect()
}

impl Bond {
    pub(super) fn open(options: Options, plans: &[MemberPlan], host: &mut Host) -> Result<Self> {
        let members = Member::open_all(plans, host)?;
        let (port, spare) = (host.port, host.spare_mac());
        let addresses = |mac| {
            let random =
                MacAddr(std::array::from_fn(|nth| if nth == 0 { 2 } else { fastrand::u8(..) }));
            Arc::new(Addresses { mac, system: if mac == spare { random } else { mac } })
        };
        let own = match members.first() {
            Some(first) => {
                host.shared::<WeakMap<_, _>>().get(port, |_| Ok(addresses(lock(first).own_mac)))?
            }
            None => addresses(spare),
        };
        Ok(Self {
            options,
            members,
            mac: options.mac.unwrap_or(own.mac),
            own,
            plans: plans.to_vec(),
            filter: MacFilter::default(),
            roles: Arc::default(),
            running: None,
            missed: 0,
            receives: true,
        })
    }

    fn address(&self) -> MacAddr {
        self.filter.mac.unwrap_or(self.mac)
    }

    /// What the members must admit for a port that has `filter`.
    fn member_filter(&self, filter: &MacFilter) -> MacFilter {
        let mut admitted = if self.receives { filter.clone() } else { MacFilter::default() };
        admitted.mac = Some(filter.mac.unwrap_or(self.mac));
        if self.options.mode == Mode::Lacp {
            admitted.isolated = false;
            admitted.macs.insert(lacp::SLOW_PROTOCOLS_GROUP);
            if !admitted.vlans.is_empty() {
                admitted.vlans.insert(0);
            }
        }
        admitted
    }

    /// Unless every member reports the tag that it strips, software strips for all.
    fn member_config(&self, port: &PortConfig, annotates: bool) -> PortConfig {
        let config = needs::member_config(&self.options, port);
        let filter = self.member_filter(&self.filter);
        PortConfig { strip_vlan: port.strip_vlan && annotates, filter, ..config }
    }

    /// A member that has worked before may fail to start, and is then tried again while the others work.
    fn start_members(&self, running: &mut Running, busy_retry: BusyRetry) -> Result<()> {
        let mut errors = Vec::new();
        for (position, mut member) in lock_all(&self.members).into_iter().enumerate() {
            if self.options.mode != Mode::Lacp {
                member.leave_aggregate();
            }
            running.handover.pass_interfaces_to(&member.handover);
            let started = member.start(&running.config, &running.pool, busy_retry);
            member.handover.pass_interfaces_to(&running.handover);
            match started {
                Ok(queues) => {
                    let fits = running.queues.can_take(&queues);
                    running.queues.insert(position, &mut member, queues);
                    if !fits {
                        let few = Error::runtime("it was granted too few transmit queues");
                        return Err(few.about(&member.plan.name).with_remedy("ask for fewer"));
                    }
                }
                Err(error) if member.needs.is_none() => return Err(error),
                Err(error) => errors.push(error),
            }
        }
        if !errors.is_empty() && errors.len() == self.members.len() {
            return Err(errors.remove(0));
        }
        errors.iter().for_each(|error| logging::warn!("the bond starts without {error}"));
        Ok(())
    }

    fn stop_members(&self, running: Running) {
        let Running { queues, handover, .. } = running;
        queues.close();
        self.roles.set(Roles::default());
        for mut member in lock_all(&self.members) {
            member.stop();
            (member.is_leaving, member.is_stalled) = (false, false);
            if handover.is_restarting() {
                handover.include(&member.handover);
            } else {
                member.handover.end(&Ledger::default(), &Ledger::default());
                member.link.forget();
                member.leave_aggregate();
            }
        }
    }

    /// Services each member, and restarts one that asks while the others go on. Only if it comes back with less
    /// must the whole port restart.
    fn service_members(&mut self) -> Result<Health> {
        let (filter, mut health) = (self.member_filter(&self.filter), Health::Good);
        let mut members = lock_all(&self.members);
        for (position, member) in members.iter_mut().enumerate() {
            if member.failure.is_some() {
                continue;
            }
            let asked = member.device.service().map_err(|error| error.about(&member.plan.name));
            if let Err(error) = &asked {
                logging::warn!("the bond has lost {error}");
                member.failure = Some(error.clone());
            }
            let Some(Running { queues, config, pool, .. }) = &mut self.running else { continue };
            if asked != Ok(Health::Good) && member.is_started {
                self.roles.take_out(position);
                member.handover.begin();
                queues.remove(position);
                member.stop();
            }
            if member.failure.is_some() {
                queues.end_handover(&member.handover);
            } else if !member.is_started {
                let before = member.needs.clone();
                config.filter.clone_from(&filter);
                match member.start(config, pool, BusyRetry::Off) {
                    Ok(own) => {
                        logging::info!("{}: restarted", member.plan.name);
                        if member.needs != before || !queues.can_take(&own) {
                            health = Health::Restart;
                        }
                        queues.insert(position, member, own);
                        queues.end_handover(&member.handover);
                    }
                    Err(error) => logging::debug!("{error}"),
                }
            }
        }
        // A file that cannot be read or written loses packets that no other member has.
        let are_all_lost = members.iter().all(|member| member.failure.is_some());
        let mut fatal = members.iter().filter(|member| are_all_lost || member.plan.has_files());
        fatal.find_map(|member| member.failure.clone()).map_or(Ok(health), Err)
    }

    /// Follows the links and the partners, and sends what the protocol has to say.
    fn assign_roles(&mut self) {
        let (now, address) = (Instant::now(), self.address());
        let system = if address == self.own.mac { self.own.system } else { address };
        let Some(Running { queues, .. }) = &mut self.running else { return };
        let mut members = lock_all(&self.members);
        selection::follow_links(&mut members, &self.options, now);
        let mut own_frames = Vec::new();
        if self.options.mode == Mode::Lacp {
            let (missed, has_unread) = queues.drain_unpolled(now);
            self.missed += missed;
            own_frames = selection::run_lacp(&mut members, &self.options, system, has_unread, now);
        }
        let had_active = members.iter().position(|member| member.was_active);
        let roles = selection::roles(&mut members, &self.options, self.roles.get());
        self.roles.set(roles);
        let active = members.iter().position(|member| member.was_active);
        if let (Some(old), Some(new)) = (had_active, active)
            && old != new
        {
            logging::info!("{} takes over from {}", members[new].plan.name, members[old].plan.name);
            if self.receives && !members[new].plan.has_files() {
                own_frames.push((new, frames::announcement(address)));
            }
        }
        queues.send_own(&own_frames);
        let standbys = roles.ready & !roles.distributing;
        let stalled = standbys & set_of(members.iter().map(|member| member.is_stalled));
        if stalled != 0 {
            queues.probe(stalled, &frames::probe());
        }
    }
}

impl Device for Bond {
    fn status(&mut self) -> Status {
        let all: Vec<_> = lock_all(&self.members).iter_mut().map(|it| it.status()).collect();
        let sending: Vec<_> = each(self.roles.get().distributing).map(|nth| all[nth]).collect();
        let speeds: Option<Vec<_>> = sending.iter().map(|status| status.link_speed).collect();
        let link_speed = match self.options.mode {
            Mode::Broadcast => speeds.and_then(|speeds| speeds.into_iter().min()),
            _ => speeds.and_then(|speeds| speeds.into_iter().reduce(u32::saturating_add)),
        };
        Status {
            mtu: all.iter().filter_map(|status| status.mtu).min(),
            link_up: !sending.is_empty(),
            link_speed,
            link_duplex: sending.first().and_then(|status| status.link_duplex),
            removed: !all.is_empty() && all.iter().all(|status| status.removed),
            active_rx_queues: all
                .iter()
                .map(|status| status.active_rx_queues)
                .reduce(|one, other| one.zip(other).map(|(one, other)| one.max(other)))
                .flatten(),
            node: all.iter().find_map(|status| status.node),
            input: all.iter().map(|status| status.input).max().unwrap_or(Input::Live),
            datapath: Some(self.options.names()[0]),
            ..Status::up(self.mac)
        }
    }

    fn card(&mut self) -> Option<String> {
        let cards = lock_all(&self.members).into_iter().map(|mut member| member.device.card());
        cards.collect::<Option<Vec<_>>>()?.into_iter().reduce(|all, card| all + "; " + &card)
    }

    /// A member that cannot say is left out here, and fails when it is started.
    fn capabilities(&mut self, wanted: &Needs) -> Result<Capabilities> {
        let members = lock_all(&self.members).into_iter();
        let each = members.filter_map(|mut member| member.device.capabilities(wanted).ok());
        Ok(each.fold(Capabilities::UNLIMITED, |all, one| {
            Capabilities::new(
                all.max_rx_queues.min(one.max_rx_queues),
                all.max_tx_queues.min(one.max_tx_queues),
                all.has_rss && one.has_rss,
            )
        }))
    }

    fn start(&mut self, setup: Setup<'_>) -> Result<Queues> {
        self.receives = setup.port.rx_queues > 0;
        let mut members = lock_all(&self.members);
        for (member, plan) in members.iter_mut().zip(&self.plans) {
            member.plan = plan.clone();
            member.take_over();
        }
        let queues = BondQueues::new(&self.options, &self.roles, &mut members, setup)?;
        drop(members);
        let mut running = Running {
            queues,
            config: self.member_config(setup.port, setup.needs.annotates),
            pool: setup.pool.clone(),
            annotates: setup.needs.annotates,
            handover: setup.handover.clone(),
        };
        if let Err(error) = self.start_members(&mut running, setup.busy_retry) {
            self.stop_members(running);
            return Err(error);
        }
        let handles = running.queues.handles();
        self.running = Some(running);
        self.assign_roles();
        Ok(handles)
    }

    fn begin_outputs(&mut self) -> Result<()> {
        let mut started = lock_all(&self.members).into_iter().filter(|member| member.is_started);
        started.try_for_each(|mut member| member.device.begin_outputs())
    }

    /// The members that the next bond has taken over are its to check.
    fn check_outputs(&mut self, sent: &Counts) -> Result<()> {
        let own = self.members.iter().filter(|member| Arc::strong_count(member) == 1);
        let files = own.map(|member| lock(member)).filter(|member| member.plan.has_files());
        let verdicts: Vec<_> = files.map(|mut member| member.device.check_outputs(sent)).collect();
        verdicts.into_iter().collect()
    }

    /// A partner goes on sending to a member until it is told, and what came after the member closed would be lost.
    fn prepare_to_yield(&mut self, next: &Args) {
        if self.options.mode != Mode::Lacp || self.running.is_none() {
            return;
        }
        for mut member in lock_all(&self.members) {
            member.is_leaving = !next.members.iter().any(|plan| plan.is_device_of(&member.plan));
        }
        let deadline = Instant::now() + LEAVE_TIMEOUT;
        let is_in_use = |member: &Member| member.is_leaving && member.lacp.may_be_sent_to();
        while lock_all(&self.members).iter().any(|it| is_in_use(it)) && Instant::now() < deadline {
            self.assign_roles();
            std::thread::sleep(Duration::from_millis(5));
        }
    }

    fn stop(&mut self) {
        if let Some(running) = self.running.take() {
            self.stop_members(running);
        }
    }

    fn is_disconnecting(&self) -> bool {
        lock_all(&self.members).iter_mut().any(|member| member.device.is_disconnecting())
    }

    fn set_filter(&mut self, filter: &MacFilter) -> Result<FilterBy> {
        let [new, old] = [filter, &self.filter].map(|filter| self.member_filter(filter));
        let mut started = lock_all(&self.members);
        started.retain(|member| member.is_started);
        if let Err(error) = started.iter_mut().try_for_each(|member| member.set_filter(&new)) {
            let undone = started.iter_mut().filter_map(|member| member.set_filter(&old).err());
            undone.for_each(|error| logging::warn!("cannot undo a change: {error}"));
            return Err(error);
        }
        self.filter = filter.clone();
        Ok(FilterBy::Software)
    }

    fn adjust(&mut self, port: &PortConfig) -> Result<Health> {
        let Some(annotates) = self.running.as_ref().map(|running| running.annotates) else {
            return Ok(Health::Good);
        };
        let new = self.member_config(port, annotates);
        let (Some(running), mut members) = (&mut self.running, lock_all(&self.members)) else {
            return Ok(Health::Good);
        };
        members.retain(|member| {
            member.is_started && member.needs.iter().any(|it| it.follows_rss || it.annotates)
        });
        for nth in 0..members.len() {
            let health = members[nth].device.adjust(&new);
            if health != Ok(Health::Good) {
                let undone = members[..nth].iter_mut().map(|it| it.device.adjust(&running.config));
                let failures = undone.filter_map(Result::err);
                failures.for_each(|error| logging::warn!("cannot undo a change: {error}"));
                return health;
            }
        }
        running.config = new;
        Ok(Health::Good)
    }

    fn bond(&mut self) -> Option<BondStatus> {
        let ([mode, xmit_policy, agg_mode], roles) = (self.options.names(), self.roles.get());
        let describe = |(position, member): (usize, &mut MutexGuard<'_, Member>)| MemberStatus {
            name: member.plan.name.clone(),
            driver: member.plan.driver.name(),
            state: selection::state_of(member, position, &self.options, roles),
            link_changes: member.link.changes,
            failure: member.failure.clone(),
            partner: member.lacp.partner().map(|partner| partner.system),
            rx: member.rx_counts(),
            tx: member.sent.total(),
        };
        let members = lock_all(&self.members).iter_mut().enumerate().map(describe).collect();
        Some(BondStatus { mode, xmit_policy, agg_mode, primary: self.options.primary, members })
    }

    /// A port that only sends misses nothing, although its members receive for LACP.
    fn counters(&mut self) -> DeviceCounters {
        let mut all = DeviceCounters::new(Some(self.missed));
        lock_all(&self.members).iter_mut().for_each(|member| all.add(member.device.counters()));
        DeviceCounters { missed: if self.receives { all.missed } else { Some(0) }, ..all }
    }

    fn service(&mut self) -> Result<Health> {
        let health = self.service_members();
        self.assign_roles();
        health
    }
}
