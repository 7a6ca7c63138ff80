//! A rule that has been checked against its port, in the form that the matcher takes.

use super::Verdict;
use crate::RssFields;
use crate::config::default_table;
use crate::flow::key::Key;
use crate::flow::{Action, Condition, Masked, Rule, RuleError};

/// A checked rule.
#[derive(Clone, Debug)]
pub struct Prepared {
    pub(super) group: u32,
    /// The priority, and then the age.
    pub(super) rank: u64,
    pub(super) alternatives: Vec<Masked>,
    pub(super) effect: Effect,
    /// Whether it looks at a port, and drops or jumps.
    pub(super) may_drop_by_port: bool,
    has_only_prefixes: bool,
    hull: Masked,
}

/// A rule's actions.
#[derive(Clone, Debug, Default)]
pub(super) struct Effect {
    pub(super) fate: Fate,
    pub(super) mark: Option<u32>,
    pub(super) counts: bool,
}

impl Effect {
    /// The verdict of the rule in `slot`, or else the group to go on with.
    pub(super) fn verdict(&self, slot: u32) -> Result<Verdict, u32> {
        match self.fate {
            Fate::None => Ok(Verdict::Pass),
            Fate::Drop => Ok(Verdict::Drop),
            Fate::Queue(queue) => Ok(Verdict::Queue(queue)),
            Fate::Spread(_) => Ok(Verdict::Spread(slot)),
            Fate::Jump(group) => Err(group),
        }
    }
}

#[derive(Clone, Debug, Default)]
pub(super) enum Fate {
    #[default]
    None,
    Drop,
    Queue(u16),
    Spread(Box<Spread>),
    Jump(u32),
}

#[derive(Clone, Debug)]
pub(super) struct Spread {
    pub(super) fields: RssFields,
    pub(super) table: Vec<u16>,
}

impl Prepared {
    /// Checks `rule` for a port with `queues` receive queues. Of two rules, the older has the lower `id`.
    pub fn new(rule: &Rule, id: u32, queues: u16) -> Result<Self, RuleError> {
        rule.check_actions(queues)?;
        let (alternatives, mut effect) = (rule.alternatives()?, Effect::default());
        for action in &rule.actions {
            match action {
                Action::Count => effect.counts = true,
                Action::Mark(mark) => effect.mark = Some(*mark),
                Action::Drop => effect.fate = Fate::Drop,
                Action::Queue(queue) => effect.fate = Fate::Queue(*queue),
                Action::Jump(group) => effect.fate = Fate::Jump(*group),
                Action::Rss { fields, queues: named, .. } => {
                    let table = if named.is_empty() {
                        default_table(queues)
                    } else {
                        let entries = default_table(named.len() as u16).into_iter();
                        entries.map(|nth| named[usize::from(nth)]).collect()
                    };
                    effect.fate = Fate::Spread(Box::new(Spread { fields: *fields, table }));
                }
            }
        }
        Ok(Self {
            group: rule.group,
            rank: u64::from(rule.priority) << 32 | u64::from(id),
            hull: alternatives.iter().copied().reduce(Masked::hull).unwrap_or_default(),
            may_drop_by_port: rule.may_drop() && alternatives.iter().any(Masked::needs_ports),
            has_only_prefixes: rule.pattern.iter().all(Condition::is_prefix),
            alternatives,
            effect,
        })
    }

    /// Its group with each of its masks, unless they are prefixes.
    pub(super) fn irregular_masks(&self) -> impl Iterator<Item = (u32, Key)> {
        let ways = if self.has_only_prefixes { &[] } else { &self.alternatives[..] };
        ways.iter().map(|way| (self.group, way.mask))
    }

    /// Orders the rules of a group: the least wins.
    pub fn rank(&self) -> u64 {
        self.rank
    }

    /// Whether the two may compete for a frame. With ranges it can say so when they do not.
    pub fn overlaps(&self, other: &Self) -> bool {
        self.group == other.group && self.hull.overlaps(&other.hull)
    }

    /// Whether it chooses a queue.
    pub fn steers(&self) -> bool {
        matches!(self.effect.fate, Fate::Queue(_) | Fate::Spread(_))
    }
}
