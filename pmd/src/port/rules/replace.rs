//! Replacing all of a port's rules. Software takes on the new ones at one moment. Then the device gives up
//! the old ones, and only then is it offered the new, since two flows at one level may both deliver.

use super::RuleSet;
use crate::Result;
use crate::driver::FilterBy;
use crate::flow::{Hits, Rule};
use crate::logging;
use crate::port::{Port, State};

impl Port {
    /// Replaces all the rules at one moment, or fails and keeps the old ones. Their ids are their positions.
    ///
    /// A rule that was there before keeps its count, and stays in the device if it can.
    pub fn set_rules(&self, rules: impl IntoIterator<Item = Rule>) -> Result<()> {
        let rules = Vec::from_iter(rules);
        let outputs = self.outputs_of(&rules)?;
        let state = &mut *self.state();
        state.check_open()?;
        state.expect_rewrites(&rules);
        let queues = state.plan.config.rx_queues;
        let mut set =
            RuleSet::of(rules, queues).map_err(|(id, error)| error.about(format!("rule {id}")))?;
        set.connect(&outputs, &state.clock);
        let clock = state.clock.clone();
        let mut old = state.switch_to(set);
        state.take_over_from(&mut old).inspect_err(|_| {
            let undo = |set| {
                let mut refused = state.switch_to(set);
                state.take_over_from(&mut refused)
            };
            if let Err(error) = old.for_queues(queues, &clock).and_then(undo) {
                logging::warn!("{}: cannot undo a change of rules: {error}", state.plan.name);
            }
        })
    }
}

impl State {
    /// Has the queues match the rules of `set`, and returns the old one.
    fn switch_to(&mut self, mut set: RuleSet) -> RuleSet {
        let pairs = set.inherit(&mut self.rules);
        let (mut old, mut counted) = (std::mem::replace(&mut self.rules, set), Vec::new());
        if self.rules.has_any_in_software() {
            self.filter_by = FilterBy::Software;
            self.rebuild_policy();
        }
        self.publish_and(|hits| {
            counted.push(hits.to_vec());
            hits.fill(Hits::default());
        });
        counted.iter().for_each(|hits| old.add_past_hits(hits));
        self.rules.inherit_hits(&old, &pairs);
        old
    }

    /// Takes the flows of `old` out of the device, and puts ours in. It takes them out even if it fails.
    fn take_over_from(&mut self, old: &mut RuleSet) -> Result<()> {
        let (pending, isolated) = (self.rules.in_software(), self.plan.config.filter.isolated);
        let widened = match self.device.flow_table().filter(|_| isolated) {
            Some(table) => {
                // A rule whose frames cannot be let in may yet go into the device.
                pending.iter().for_each(|&id| drop(self.rules.admit(table, id)));
                Ok(())
            }
            None => self.widen_filter(self.rules.has_any_in_software(), std::iter::empty()),
        };
        old.detach_all();
        widened?;
        for id in pending {
            let Some(table) = self.device.flow_table() else { break };
            if !self.rules.offload(table, id) {
                let demoted = self.rules.demote_after(id);
                if !demoted.is_empty() {
                    self.publish();
                }
                self.widen_filter(false, demoted.iter().map(|(id, _)| *id).chain([id]))
                    .map_err(|error| error.about(format!("rule {id}")))?;
            }
        }
        if !self.rules.has_any_in_software() {
            self.narrow_filter();
        }
        self.publish();
        Ok(())
    }
}
