//! What a port's rules have counted, and which of them have aged.

use std::time::{Duration, Instant};

use crate::Result;
use crate::base::error::refuse;
use crate::flow::{Action, Hits, RuleId, RuleInfo};
use crate::port::queue::RxSlot;
use crate::port::{Port, State};

/// How often the counts of rules that age are read. That pauses the queues for a moment.
const AGING_PERIOD: Duration = Duration::from_millis(500);

impl Port {
    /// What a rule with the action [`Count`](crate::flow::Action::Count) has counted.
    pub fn rule_hits(&self, id: RuleId) -> Result<Hits> {
        let state = &mut *self.state();
        let entry = state.rules.entry(id)?;
        if !entry.rule.actions.contains(&Action::Count) {
            return refuse(format!("rule {id} does not count"), "give it the action `count`");
        }
        let (mut total, slot) = (entry.past_hits, entry.slot);
        state.visit_hits(|hits| total += hits.get(slot).copied().unwrap_or_default());
        Ok(total)
    }

    /// The rules with the action [`Age`](crate::flow::Action::Age) that no frame has matched for their time. One may be
    /// listed up to a second late.
    pub fn aged_rules(&self) -> Vec<RuleId> {
        let state = &mut *self.state();
        state.age_rules();
        state.rules.aged(state.aged_at)
    }
}

impl State {
    /// Gives `visit` each queue's hits, by slot.
    fn visit_hits(&mut self, mut visit: impl FnMut(&[Hits])) {
        RxSlot::change_all(&mut self.rx, |sources| {
            sources
                .iter_mut()
                .filter_map(|source| source.as_mut())
                .for_each(|source| visit(source.hits()));
        });
        self.egress.iter().for_each(|rules| visit(&rules.hold().hits));
    }

    fn hits_by_slot(&mut self) -> Vec<Hits> {
        let mut totals = vec![Hits::default(); self.rules.matcher().slots()];
        self.visit_hits(|hits| {
            totals.iter_mut().zip(hits).for_each(|(total, hits)| *total += *hits);
        });
        totals
    }

    /// Every rule with what it has counted, pausing the queues only once.
    pub(crate) fn rules_with_hits(&mut self) -> Vec<(RuleInfo, Hits)> {
        if self.rules.is_empty() {
            return Vec::new();
        }
        let by_slot = self.hits_by_slot();
        let tally = |id| Some((self.rules.info(id)?, self.rules.entry(id).ok()?.total(&by_slot)));
        self.rules.ids().filter_map(tally).collect()
    }

    pub(in crate::port) fn age_rules(&mut self) {
        if self.rules.has_aging() && self.aged_at.elapsed() >= AGING_PERIOD {
            let by_slot = self.hits_by_slot();
            self.rules.note_last_hits(&by_slot);
            self.aged_at = Instant::now();
        }
    }
}
