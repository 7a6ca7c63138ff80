//! A port's rules in software.

mod classify;
mod group;
mod prepared;

use std::collections::{BTreeMap, BTreeSet};

use classify::Shortcut;
use group::Group;
pub use prepared::Prepared;
use prepared::{Effect, Fate, GroupId, GroupMask};

use super::RuleError;
use super::rule::{MAX_ENTRIES, MAX_MASKS, MAX_RULES};
use crate::{RssConfig, RssFields, SoftRss};

/// The mark that a device gives the frames that one of its rules has rewritten. Software must not match those again,
/// since they are no longer as they arrived.
pub const REWRITTEN_MARK: u32 = 0xff_fffe;

/// What a rule has counted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Hits {
    /// The frames that it acted on.
    pub packets: u64,
    /// Their bytes, as they were on the wire, without the FCS.
    pub bytes: u64,
}

impl std::ops::AddAssign for Hits {
    fn add_assign(&mut self, other: Self) {
        self.packets += other.packets;
        self.bytes += other.bytes;
    }
}

/// What the rules decide for a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// No rule decides, so the port's filter and RSS do.
    Pass,
    /// It is to be dropped.
    Drop,
    /// It goes to this queue.
    Queue(u16),
    /// It is sent on this port.
    Port(u16),
    /// It goes where the rule in this slot spreads it.
    Spread(u32),
    /// The device has carried out its rule, and chosen its queue.
    Placed,
}

/// A set of rules. The caller gives each a slot: a small number, by which its hits are kept.
#[derive(Default)]
pub struct Matcher {
    /// Group 0, which every frame meets.
    first_group: Group,
    later_groups: BTreeMap<GroupId, Group>,
    /// By slot.
    effects: Vec<Effect>,
    /// Likewise.
    shortcuts: Vec<Shortcut>,
    rules: usize,
    entries: usize,
    /// How many entries have each mask that is not of prefixes, by group.
    irregular_masks: BTreeMap<GroupMask, usize>,
    spreading_rules: usize,
    /// The rules that look at a port, and drop or jump.
    port_drop_rules: usize,
    /// The rules that drop.
    drop_rules: usize,
    /// The rules that need a deep key.
    deep_rules: usize,
    /// The rules that rewrite or meter.
    rewriting_rules: usize,
    /// Made for the first rule that spreads.
    hasher: Option<SoftRss>,
}

impl Matcher {
    /// Fails if adding `rule` would pass a limit.
    pub fn check_room(&self, rule: &Prepared) -> Result<(), RuleError> {
        let is_new = |mask: &_| !self.irregular_masks.contains_key(mask);
        let new_masks: BTreeSet<_> = rule.irregular_masks().filter(is_new).collect();
        if self.rules == MAX_RULES {
            Err(RuleError::TooManyRules)
        } else if self.entries + rule.alternatives.len() > MAX_ENTRIES {
            Err(RuleError::TooManyEntries)
        } else if self.irregular_masks.len() + new_masks.len() > MAX_MASKS {
            Err(RuleError::TooManyMasks)
        } else {
            Ok(())
        }
    }

    /// Adds `rule` in a free slot.
    pub fn insert(&mut self, slot: u32, rule: &Prepared) {
        let group = self.group_mut(rule.group);
        rule.alternatives.iter().for_each(|way| group.insert(way, rule.rank, slot));
        rule.irregular_masks().for_each(|mask| *self.irregular_masks.entry(mask).or_default() += 1);
        self.effects.resize_with(self.effects.len().max(slot as usize + 1), Effect::default);
        self.effects[slot as usize] = rule.effect.clone();
        self.shortcuts.resize(self.effects.len(), Shortcut::default());
        self.shortcuts[slot as usize] = Shortcut::of(&rule.effect, slot);
        (self.rules, self.entries) = (self.rules + 1, self.entries + rule.alternatives.len());
        self.port_drop_rules += usize::from(rule.may_drop_by_port);
        self.drop_rules += usize::from(matches!(rule.effect.fate, Fate::Drop));
        self.deep_rules += usize::from(rule.is_deep());
        self.rewriting_rules += usize::from(rule.effect.alters());
        if let Fate::Spread(_) = rule.effect.fate {
            self.spreading_rules += 1;
            self.hasher.get_or_insert_with(|| {
                SoftRss::new(&RssConfig::new(RssFields::empty()), 1).expect("it has no table")
            });
        }
    }

    /// Removes `rule`, which is in `slot`.
    pub fn remove(&mut self, slot: u32, rule: &Prepared) {
        let group = self.group_mut(rule.group);
        rule.alternatives.iter().for_each(|way| group.remove(way, rule.rank));
        if group.is_empty() {
            self.later_groups.remove(&rule.group);
        }
        for mask in rule.irregular_masks() {
            if let Some(count @ 2..) = self.irregular_masks.remove(&mask) {
                self.irregular_masks.insert(mask, count - 1);
            }
        }
        let effect = std::mem::take(&mut self.effects[slot as usize]);
        self.spreading_rules -= usize::from(matches!(effect.fate, Fate::Spread(_)));
        self.port_drop_rules -= usize::from(rule.may_drop_by_port);
        self.drop_rules -= usize::from(matches!(rule.effect.fate, Fate::Drop));
        self.deep_rules -= usize::from(rule.is_deep());
        self.rewriting_rules -= usize::from(rule.effect.alters());
        (self.rules, self.entries) = (self.rules - 1, self.entries - rule.alternatives.len());
    }

    /// One more than the highest slot that has been used.
    pub fn slots(&self) -> usize {
        self.effects.len()
    }

    /// Whether a TCP or UDP port can decide that a frame is dropped. Software must then see first fragments,
    /// since a device may not match their ports.
    pub fn drops_by_port(&self) -> bool {
        self.port_drop_rules > 0 && self.drop_rules > 0
    }

    /// Whether any verdict can be to drop, as it is when a rewrite fails.
    pub fn drops(&self) -> bool {
        self.drop_rules + self.rewriting_rules > 0
    }

    fn group_mut(&mut self, group: GroupId) -> &mut Group {
        if group == 0 { &mut self.first_group } else { self.later_groups.entry(group).or_default() }
    }
}
