//! A port's rules, and where each runs.
//!
//! The device acts first, so it can have a rule only if software has none that wins over it. Software
//! then matches all of them, the device's too, and so knows when one of its own has been beaten.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Instant;

use pollmode_rss::flow::{Matcher, Prepared};
use pollmode_rxq::Targets;

use super::double_buffer::{DoubleBuffer, Edit};
use super::targets::Outputs;
use crate::driver::{FlowHandle, FlowTable};
use crate::flow::{Action, Hits, Place, Rule, RuleError, RuleId, RuleInfo};
use crate::{Clock, Error, Result};

/// Each new rule is compared with all those in the device.
const MAX_IN_DEVICE: usize = 4096;

#[derive(Default)]
pub(crate) struct RuleSet {
    /// Whether the device has ever had a rule that drops. It does not count those packets.
    pub(in crate::port) has_dropped_in_device: bool,
    entries: BTreeMap<RuleId, Entry>,
    in_device: BTreeMap<RuleId, Offloaded>,
    /// The rules in software that choose a queue.
    steering: BTreeSet<RuleId>,
    /// How many are egress rules, all of which are in software.
    egress: usize,
    /// For each rule that ages, the packets that it had counted, and since when.
    last_hits: BTreeMap<RuleId, (u64, Instant)>,
    /// Each port that rules send to, and how many do.
    targets: BTreeMap<u16, usize>,
    outputs: Outputs,
    unconnected: Vec<Arc<Prepared>>,
    free_slots: Vec<u32>,
    matchers: DoubleBuffer,
}

pub(super) struct Entry {
    pub(super) rule: Rule,
    pub(super) slot: usize,
    /// What it counted on queues that are gone.
    pub(super) past_hits: Hits,
    prepared: Arc<Prepared>,
    why_in_software: Option<String>,
    /// What lets its frames into an isolated device, while it runs in software.
    admission: Option<FlowHandle>,
}

impl Entry {
    /// All that it has counted, given what the running queues have.
    pub(super) fn total(&self, by_slot: &[Hits]) -> Hits {
        let mut total = self.past_hits;
        total += by_slot.get(self.slot).copied().unwrap_or_default();
        total
    }
}

pub(super) struct Offloaded {
    prepared: Arc<Prepared>,
    level: u32,
    _flows: FlowHandle,
}

/// Rules that have been moved to software, and whose flows are still in the device.
pub(super) type Demoted = Vec<(RuleId, Offloaded)>;

impl RuleSet {
    pub(in crate::port) fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub(in crate::port) fn has_ingress(&self) -> bool {
        self.entries.len() > self.egress
    }

    pub(in crate::port) fn has_egress(&self) -> bool {
        self.egress > 0
    }

    /// Whether software runs any rule for what is received.
    pub(in crate::port) fn has_any_in_software(&self) -> bool {
        self.entries.len() > self.in_device.len() + self.egress
    }

    pub(super) fn has_aging(&self) -> bool {
        !self.last_hits.is_empty()
    }

    pub(super) fn note_last_hits(&mut self, by_slot: &[Hits]) {
        for (id, last) in &mut self.last_hits {
            let packets = self.entries[id].total(by_slot).packets;
            if packets != last.0 {
                *last = (packets, Instant::now());
            }
        }
    }

    /// The rules that had aged when their counts were last read, at `now`.
    pub(super) fn aged(&self, now: Instant) -> Vec<RuleId> {
        let has_aged = |id, since: &Instant| {
            self.entries[id]
                .rule
                .age()
                .is_some_and(|age| now.saturating_duration_since(*since) >= age)
        };
        self.last_hits
            .iter()
            .filter(|(id, (_, since))| has_aged(*id, since))
            .map(|(id, _)| *id)
            .collect()
    }

    pub(in crate::port) fn steers_in_software(&self) -> bool {
        !self.steering.is_empty()
    }

    pub(in crate::port) fn matcher(&self) -> &Arc<Matcher> {
        self.matchers.newest()
    }

    pub(super) fn entry(&self, id: RuleId) -> Result<&Entry> {
        self.entries.get(&id).ok_or_else(|| Error::config(format!("there is no rule {id}")))
    }

    pub(super) fn info(&self, id: RuleId) -> Option<RuleInfo> {
        let Entry { rule, why_in_software, .. } = self.entries.get(&id)?;
        let place = if self.in_device.contains_key(&id) {
            Place::Device
        } else {
            Place::Software(why_in_software.clone())
        };
        Some(RuleInfo { id, rule: rule.clone(), place })
    }

    pub(super) fn ids(&self) -> impl Iterator<Item = RuleId> {
        self.entries.keys().copied()
    }

    /// Checks that `rule` can be the next, on a port with `queues` receive queues.
    pub(super) fn prepare(&self, rule: &Rule, queues: u16) -> Result<(RuleId, Prepared)> {
        let id = self.entries.last_key_value().map_or(Some(0), |(last, _)| last.checked_add(1));
        let id = id.ok_or(RuleError::TooManyRules)?;
        let prepared = Prepared::new(rule, id, queues)?;
        self.matcher().check_room(&prepared)?;
        Ok((id, prepared))
    }

    /// Adds a rule, in software.
    pub(super) fn insert(&mut self, id: RuleId, rule: Rule, prepared: Prepared) -> &mut Entry {
        let (slot, prepared) =
            (self.free_slots.pop().unwrap_or(self.entries.len() as u32), Arc::new(prepared));
        self.matchers.edit(Edit::Insert(slot, Arc::clone(&prepared)));
        self.steering.extend(prepared.steers().then_some(id));
        self.egress += usize::from(rule.egress);
        self.unconnected.push(Arc::clone(&prepared));
        rule.target().into_iter().for_each(|port| *self.targets.entry(port).or_default() += 1);
        self.last_hits.extend(rule.age().map(|_| (id, (0, Instant::now()))));
        let (slot, past_hits) = (slot as usize, Hits::default());
        self.entries.entry(id).or_insert(Entry {
            rule,
            slot,
            past_hits,
            prepared,
            why_in_software: None,
            admission: None,
        })
    }

    /// Gives the rules that were just inserted their `outputs`, and the time.
    pub(super) fn connect(&mut self, outputs: &Outputs, clock: &Clock) {
        self.outputs.extend(outputs.clone());
        self.unconnected.drain(..).for_each(|prepared| prepared.set_clock(clock));
    }

    pub(in crate::port) fn targets(&self) -> Targets {
        self.outputs.clone().into_iter().collect()
    }

    pub(super) fn remove(&mut self, id: RuleId) {
        self.in_device.remove(&id);
        self.steering.remove(&id);
        self.last_hits.remove(&id);
        if let Some(Entry { slot, prepared, rule, .. }) = self.entries.remove(&id) {
            self.egress -= usize::from(rule.egress);
            if let Some(port) = rule.target() {
                self.targets.entry(port).and_modify(|rules| *rules -= 1);
                self.targets.retain(|_, rules| *rules > 0);
                self.outputs.retain(|port, _| self.targets.contains_key(port));
            }
            self.matchers.edit(Edit::Remove(slot as u32, prepared));
            self.free_slots.push(slot as u32);
        }
    }

    /// The same rules for a stopped port that is to have `queues` receive queues.
    pub(in crate::port) fn for_queues(&self, queues: u16, clock: &Clock) -> Result<Self> {
        let mut set = Self { has_dropped_in_device: self.has_dropped_in_device, ..Self::default() };
        for (&id, Entry { rule, past_hits, .. }) in &self.entries {
            let prepared = Prepared::new(rule, id, queues)
                .map_err(|error| Error::from(error).about(format!("rule {id}")))?;
            set.insert(id, rule.clone(), prepared).past_hits = *past_hits;
        }
        set.connect(&self.outputs, clock);
        Ok(set)
    }

    /// A set of `rules`, all in software. An error says which is at fault, by its position.
    pub(crate) fn of(
        rules: impl IntoIterator<Item = Rule>,
        queues: u16,
    ) -> Result<Self, (usize, Error)> {
        let mut set = Self::default();
        for (position, rule) in rules.into_iter().enumerate() {
            let (id, prepared) = set.prepare(&rule, queues).map_err(|error| (position, error))?;
            set.insert(id, rule, prepared);
        }
        Ok(set)
    }

    /// Takes over what `old` has in the device for the rules that are in both. Returns their ids, ours first.
    pub(super) fn inherit(&mut self, old: &mut Self) -> Vec<(RuleId, RuleId)> {
        self.has_dropped_in_device |= old.has_dropped_in_device;
        let mut unmatched: HashMap<_, Vec<_>> = HashMap::new();
        for (&id, entry) in old.entries.iter().rev() {
            unmatched.entry(&entry.rule).or_default().push(id);
        }
        let pair = |(&id, entry): (_, &Entry)| Some((id, unmatched.get_mut(&entry.rule)?.pop()?));
        let pairs: Vec<_> = self.entries.iter().filter_map(pair).collect();
        for &(id, old_id) in &pairs {
            let admission = old.entries.get_mut(&old_id).and_then(|entry| entry.admission.take());
            self.entries.entry(id).and_modify(|entry| entry.admission = admission);
            if let Some(offloaded) = old.in_device.remove(&old_id) {
                let prepared = Arc::clone(&self.entries[&id].prepared);
                self.restore(vec![(id, Offloaded { prepared, ..offloaded })]);
            }
        }
        pairs
    }

    /// Takes over the counts of the rules that [`inherit`](Self::inherit) paired.
    pub(super) fn inherit_hits(&mut self, old: &Self, pairs: &[(RuleId, RuleId)]) {
        for (id, old_id) in pairs {
            self.entries
                .entry(*id)
                .and_modify(|entry| entry.past_hits = old.entries[old_id].past_hits);
            self.last_hits.extend(old.last_hits.get(old_id).map(|last| (*id, *last)));
        }
    }

    /// The rules that are in software, the highest priority first.
    pub(super) fn in_software(&self) -> Vec<RuleId> {
        let mut ids: Vec<_> = self.ids().filter(|id| !self.in_device.contains_key(id)).collect();
        ids.sort_by_key(|id| self.entries[id].prepared.rank());
        ids
    }

    /// Keeps the hits of a queue that is being removed or reset.
    pub(in crate::port) fn add_past_hits(&mut self, hits: &[Hits]) {
        for entry in self.entries.values_mut() {
            entry.past_hits += hits.get(entry.slot).copied().unwrap_or_default();
        }
    }

    /// The level at which the device can run a rule, beside the others as they are, or why it cannot.
    pub(super) fn level(
        &self,
        table: &dyn FlowTable,
        rule: &Rule,
        prepared: &Prepared,
    ) -> Result<u32> {
        let refuse = |reason: String| Err(Error::config(reason));
        if rule.egress {
            return refuse("the device has no egress rules".to_owned());
        } else if rule.group != 0 {
            return refuse("the device has no groups".to_owned());
        }
        let level = table.level(rule)?;
        if self.in_device.len() == MAX_IN_DEVICE {
            return refuse(format!("the device is given at most {MAX_IN_DEVICE} rules"));
        }
        let ties = |(_, other): &(_, &Offloaded)| {
            other.level == level && other.prepared.overlaps(prepared)
        };
        if let Some((id, _)) = self.in_device.iter().find(ties) {
            return refuse(format!("the device cannot rank it against rule {id}"));
        }
        if let Some((id, _)) =
            self.in_device.iter().find(|(_, it)| it.prepared.hides_fragments(prepared))
        {
            return refuse(format!(
                "beside rule {id}, software must see fragments as they arrived"
            ));
        }
        let wins = |&(id, other): &(&RuleId, &Entry)| {
            wins_over(&other.prepared, prepared) && !self.in_device.contains_key(id)
        };
        match self.has_any_in_software().then(|| self.entries.iter().find(wins)).flatten() {
            Some((id, _)) => refuse(format!("rule {id} comes first, and is in software")),
            None => Ok(level),
        }
    }

    /// Moves a rule into the device if it can be there, and otherwise notes why not. Returns whether it is there.
    pub(super) fn offload(&mut self, table: &mut dyn FlowTable, id: RuleId) -> bool {
        let Entry { rule, prepared, .. } = &self.entries[&id];
        let level = self.level(table, rule, prepared);
        let attach = |level| {
            Ok(Offloaded { prepared: Arc::clone(prepared), level, _flows: table.attach(rule)? })
        };
        match level.and_then(attach) {
            Ok(offloaded) => {
                self.has_dropped_in_device |= rule.fate() == Some(&Action::Drop);
                self.restore(vec![(id, offloaded)]);
            }
            Err(reason) => self.note(id, reason.to_string()),
        }
        self.in_device.contains_key(&id)
    }

    /// Tries to offload every rule to a device that has just started, the highest priority first.
    pub(in crate::port) fn offload_all(&mut self, table: &mut dyn FlowTable) {
        for id in self.in_software() {
            self.offload(table, id);
        }
    }

    /// Rule `id` is in software, so the device's rules that it outranks must move there, and so on transitively.
    pub(super) fn demote_after(&mut self, id: RuleId) -> Demoted {
        let (mut demoted, mut winners) = (Vec::new(), vec![id]);
        while let Some(winner) = winners.pop() {
            let prepared = Arc::clone(&self.entries[&winner].prepared);
            let losers: Vec<_> = self
                .in_device
                .extract_if(.., |_, other| wins_over(&prepared, &other.prepared))
                .collect();
            for (loser, offloaded) in &losers {
                self.note(*loser, format!("rule {winner} comes first, and is in software"));
                self.steering.extend(offloaded.prepared.steers().then_some(*loser));
                winners.push(*loser);
            }
            demoted.extend(losers);
        }
        demoted
    }

    /// Records that these rules are in the device.
    pub(super) fn restore(&mut self, rules: Demoted) {
        for (id, offloaded) in rules {
            self.steering.remove(&id);
            self.in_device.insert(id, offloaded);
            self.entries.entry(id).and_modify(|entry| entry.admission = None);
        }
    }

    /// Records why a rule is in software.
    fn note(&mut self, id: RuleId, why: String) {
        self.entries.entry(id).and_modify(|entry| entry.why_in_software = Some(why));
    }

    /// Lets the frames of a rule into an isolated device, if software runs it.
    pub(super) fn admit(&mut self, table: &mut dyn FlowTable, id: RuleId) -> Result<()> {
        if let Some(Entry { rule, admission: admission @ None, .. }) = self.entries.get_mut(&id)
            && rule.meets_arrivals()
            && !self.in_device.contains_key(&id)
        {
            *admission = Some(table.admit(rule)?);
        }
        Ok(())
    }

    /// [Admits](Self::admit) the frames of every rule. On failure it admits none.
    pub(in crate::port) fn admit_all(&mut self, table: &mut dyn FlowTable) -> Result<()> {
        let ids: Vec<_> = self.ids().collect();
        let admit = |id| self.admit(table, id).map_err(|error| error.about(format!("rule {id}")));
        ids.into_iter().try_for_each(admit).inspect_err(|_| self.admit_none())
    }

    pub(in crate::port) fn admit_none(&mut self) {
        self.entries.values_mut().for_each(|entry| entry.admission = None);
    }

    /// Takes everything out of the device.
    pub(in crate::port) fn detach_all(&mut self) {
        self.admit_none();
        for (id, offloaded) in std::mem::take(&mut self.in_device) {
            self.steering.extend(offloaded.prepared.steers().then_some(id));
            self.note(id, "the port is stopped".to_owned());
        }
    }
}

fn wins_over(one: &Prepared, other: &Prepared) -> bool {
    one.rank() < other.rank() && one.overlaps(other)
}
