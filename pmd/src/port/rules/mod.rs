//! Changing a port's flow rules under traffic. A replacement is always in place before the old state is removed.

mod double_buffer;
mod hits;
mod replace;
mod rule_set;
mod targets;

use rule_set::Demoted;
pub(crate) use rule_set::RuleSet;

use super::{Port, State};
use crate::Result;
use crate::driver::FilterBy;
use crate::flow::{Hits, Rule, RuleId, RuleInfo};

impl Port {
    /// Adds a [flow rule](crate::flow). It is applied whole, or refused with the reason.
    pub fn add_rule(&self, rule: Rule) -> Result<RuleId> {
        self.check_target(&rule)?;
        let outputs = self.outputs_of(std::slice::from_ref(&rule))?;
        let state = &mut *self.state();
        state.check_open()?;
        if state.plan.config.filter.isolated {
            state.check_rule(&rule)?;
        }
        let (id, prepared) = state.rules.prepare(&rule, state.plan.config.rx_queues)?;
        state.expect_rewrites(std::slice::from_ref(&rule));
        let had_any_in_software = state.rules.has_any_in_software();
        let slot = state.rules.insert(id, rule, prepared).slot;
        state.rules.connect(&outputs, &state.clock);
        let is_in_device =
            state.device.flow_table().is_some_and(|table| state.rules.offload(table, id));
        let demoted = if is_in_device { Demoted::new() } else { state.rules.demote_after(id) };
        let widens = state.rules.has_any_in_software() && !had_any_in_software;
        if widens {
            state.filter_by = FilterBy::Software;
            state.rebuild_policy();
        }
        state.publish_and(|hits| {
            if let Some(hits) = hits.get_mut(slot) {
                *hits = Hits::default();
            }
        });
        if let Err(error) =
            state.widen_filter(widens, demoted.iter().map(|(id, _)| *id).chain([id]))
        {
            state.rules.restore(demoted);
            state.remove_rule(id)?;
            return Err(error);
        }
        Ok(id)
    }

    /// Fails as [`add_rule`](Self::add_rule) would, and changes nothing.
    pub fn check_rule(&self, rule: &Rule) -> Result<()> {
        self.check_target(rule).and_then(|()| self.state().check_rule(rule))
    }

    /// Removes a rule.
    pub fn remove_rule(&self, id: RuleId) -> Result<()> {
        self.state().remove_rule(id)
    }

    /// Removes every rule.
    pub fn clear_rules(&self) {
        let state = &mut *self.state();
        // Freed at the end, when no queue is waiting for that.
        let mut old = std::mem::take(&mut state.rules);
        state.rules.has_dropped_in_device = old.has_dropped_in_device;
        old.detach_all();
        state.narrow_filter();
        state.publish();
    }

    /// The rule with this id.
    pub fn rule(&self, id: RuleId) -> Option<RuleInfo> {
        self.state().rules.info(id)
    }

    /// All the rules, by id.
    pub fn rules(&self) -> Vec<RuleInfo> {
        let rules = &self.state().rules;
        rules.ids().filter_map(|id| rules.info(id)).collect()
    }
}

impl State {
    fn check_rule(&mut self, rule: &Rule) -> Result<()> {
        self.check_open()?;
        let (_, prepared) = self.rules.prepare(rule, self.plan.config.rx_queues)?;
        let needs_admission = self.plan.config.filter.isolated && rule.meets_arrivals();
        match self.device.flow_table().filter(|_| needs_admission) {
            Some(table) if self.rules.level(table, rule, &prepared).is_err() => {
                table.check_admission(rule)
            }
            _ => Ok(()),
        }
    }

    /// The queues must know of a rule that rewrites before the device can have it.
    fn expect_rewrites(&mut self, rules: &[Rule]) {
        let rewrites = |rule: &Rule| rule.meets_arrivals() && rule.rewrites().next().is_some();
        if !self.has_had_rewrites && rules.iter().any(rewrites) {
            self.has_had_rewrites = true;
            self.publish();
        }
    }

    /// Has the device deliver the frames of the rules `ids`, which now run in software.
    fn widen_filter(
        &mut self,
        is_first: bool,
        mut ids: impl Iterator<Item = RuleId>,
    ) -> Result<()> {
        match self.device.flow_table().filter(|_| self.plan.config.filter.isolated) {
            Some(table) => ids.try_for_each(|id| self.rules.admit(table, id)),
            None if is_first => self.filter_device(&self.plan.config.filter.clone()),
            None => Ok(()),
        }
    }

    fn remove_rule(&mut self, id: RuleId) -> Result<()> {
        self.rules.entry(id)?;
        let had_any_in_software = self.rules.has_any_in_software();
        self.rules.remove(id);
        if had_any_in_software && !self.rules.has_any_in_software() {
            self.narrow_filter();
        }
        self.publish();
        Ok(())
    }

    /// Leaves filtering to the device again. If it refuses, software goes on with it.
    fn narrow_filter(&mut self) {
        if self.filter_device(&self.plan.config.filter.clone()).is_ok() {
            self.rebuild_policy();
        }
    }
}
