//! Changing a port's settings. A change that fails leaves them as they were.

use super::{Phase, State};
use crate::driver::{FilterBy, Health};
use crate::plan::PortPlan;
use crate::{Error, Hugepages, MacFilter, Pool, PoolConfig, PortConfig, Result, logging};

impl State {
    pub(super) fn configure(&mut self, config: PortConfig) -> Result<()> {
        self.check_open()?;
        let plan = self.plan.with_config(config)?;
        if self.phase != Phase::Stopped {
            let started = Error::config(format!("{} is started", self.plan.name))
                .with_remedy("stop it first");
            return if self.change_live(&plan)? { Ok(()) } else { Err(started) };
        }
        let (mut alone, mut pool) = (plan.own_pool()?, self.pool.clone());
        // A pool never grows, so a port that outgrows its share gets a pool of its own.
        let share = self.share.max(alone.buffers);
        if alone.buffers > self.share || plan.needs.buffers != self.plan.needs.buffers {
            alone.placement.node = pool.config().placement.node;
            pool = Pool::new(alone).map_err(Error::runtime)?;
        }
        self.change_stopped(&plan, &pool)?;
        self.share = share;
        Ok(())
    }

    /// Changes to `plan` and `pool`, under traffic if possible and otherwise by a restart.
    pub(super) fn change_to(&mut self, plan: &PortPlan, pool: &Pool) -> Result<()> {
        let share = plan.own_pool()?.buffers;
        match self.phase {
            Phase::Closed => {}
            Phase::Stopped => self.change_stopped(plan, pool)?,
            Phase::Started | Phase::Recovering => {
                if *pool != self.pool || !self.change_live(plan)? {
                    self.change_by_restart(plan, pool)?;
                }
            }
        }
        self.share = share;
        Ok(())
    }

    /// Swaps a closed port's pool for the smallest, since handles to the port can live on for long.
    pub(super) fn release_pool(&mut self) {
        let mut smallest = PoolConfig::new(1);
        (smallest.placement.hugepages, smallest.placement.lock) = (Hugepages::Never, false);
        match Pool::new(smallest) {
            Ok(pool) => self.pool = pool,
            Err(error) => logging::warn!("{} keeps its pool: {error}", self.plan.name),
        }
    }

    fn change_stopped(&mut self, plan: &PortPlan, pool: &Pool) -> Result<()> {
        let queues = plan.config.rx_queues;
        let rules = (queues != self.plan.config.rx_queues)
            .then(|| self.rules.for_queues(queues, &self.clock))
            .transpose()?;
        self.add_slots(&plan.config)?;
        if plan.config.filter != self.plan.config.filter {
            self.filter_device(&plan.config.filter)?;
        }
        if let Some(rules) = rules {
            self.rules = rules;
        }
        (self.plan, self.pool) = (plan.clone(), pool.clone());
        Ok(())
    }

    fn change_by_restart(&mut self, plan: &PortPlan, pool: &Pool) -> Result<()> {
        let (old_plan, old_pool) = (self.plan.clone(), self.pool.clone());
        self.stop_for_restart();
        self.change_stopped(plan, pool).and_then(|()| self.start()).inspect_err(|_| {
            if self.change_stopped(&old_plan, &old_pool).and_then(|()| self.start()).is_err() {
                self.phase = Phase::Recovering;
            }
        })
    }

    /// Makes the change under traffic if that is possible, and says whether it was.
    fn change_live(&mut self, plan: &PortPlan) -> Result<bool> {
        let (old, new) = (self.plan.config.clone(), &plan.config);
        if !self.plan.has_queues_of(plan) {
            return Ok(false);
        }
        let device_applies_rss = self.plan.needs.follows_rss || self.plan.needs.annotates;
        let adjusts = device_applies_rss
            && self.is_started()
            && (old.rss != new.rss || old.strip_vlan != new.strip_vlan);
        if adjusts
            && self.device.adjust(&new.for_device()).map_err(|error| error.about(&plan.name))?
                == Health::Restart
        {
            return Ok(false);
        }
        if let Err(error) = self.change_filter(&old.filter, &new.filter) {
            if adjusts && self.device.adjust(&old.for_device()) != Ok(Health::Good) {
                self.recover();
            }
            return Err(error);
        }
        // The device keeps the queues that it negotiated.
        self.plan.needs = std::mem::replace(&mut self.plan, plan.clone()).needs;
        self.rebuild_policy();
        self.publish();
        Ok(true)
    }

    fn change_filter(&mut self, old: &MacFilter, new: &MacFilter) -> Result<()> {
        if old == new {
            return Ok(());
        }
        if let Some(table) = self.device.flow_table().filter(|_| new.isolated && !old.isolated) {
            self.rules.admit_all(table)?;
        }
        let changed = self.filter_device(new);
        if !if changed.is_ok() { new } else { old }.isolated {
            self.rules.admit_none();
        }
        changed
    }

    /// Has the device admit what `filter` does, and all that a rule in software may want.
    pub(super) fn filter_device(&mut self, filter: &MacFilter) -> Result<()> {
        let has_rules = self.is_started() && self.rules.has_any_in_software();
        // On an isolated device each rule's own flow admits its frames, and the kernel keeps the rest.
        let admits_exactly = filter.isolated && self.device.flow_table().is_some();
        let mut admitted = filter.clone();
        if has_rules && !admits_exactly {
            (admitted.promiscuous, admitted.isolated) = (true, false);
        }
        let by = self.give_filter(admitted).map_err(|error| error.about(&self.plan.name))?;
        self.filter_by = if has_rules { FilterBy::Software } else { by };
        Ok(())
    }

    /// A device would filter by the outer tag, so VLANs are left to software if that is to be passed over.
    pub(super) fn give_filter(&mut self, mut filter: MacFilter) -> Result<FilterBy> {
        if !self.plan.config.qinq.extend {
            return self.device.set_filter(&filter);
        }
        filter.vlans.clear();
        self.device.set_filter(&filter).map(|_| FilterBy::Software)
    }
}
