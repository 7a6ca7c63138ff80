//! A rule that has been checked against its port, in the form that the matcher takes.

use std::sync::Arc;

use pollmode_mbuf::Clock;

use super::Verdict;
use crate::config::default_table;
use crate::flow::deep;
use crate::flow::key::Key;
use crate::flow::meter::Policer;
use crate::flow::{Action, Condition, Masked, Rewrite, Rule, RuleError};
use crate::soft_rss::Hashing;

/// A group's number, or with this bit, that of a group of egress rules.
pub(super) type GroupId = u64;
pub(super) const EGRESS: GroupId = 1 << 32;
/// A group, and a mask of it over a key and any deep key.
pub(super) type GroupMask = (GroupId, Key, Option<Box<[u8; deep::LEN]>>);

/// A checked rule.
#[derive(Clone, Debug)]
pub struct Prepared {
    pub(super) group: GroupId,
    /// The priority, and then the age.
    pub(super) rank: u64,
    pub(super) alternatives: Vec<Masked>,
    pub(super) effect: Effect,
    /// Whether it looks at a port or a rarer field of what is received, and drops or jumps.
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
    pub(super) meter: Option<Arc<Policer>>,
    pub(super) rewrites: Box<[Rewrite]>,
}

impl Effect {
    /// Whether it may change the frame, or drop it whatever its fate.
    pub(super) fn alters(&self) -> bool {
        self.meter.is_some() || !self.rewrites.is_empty()
    }

    /// The verdict of the rule in `slot`, or else the group to go on with.
    pub(super) fn verdict(&self, slot: u32) -> Result<Verdict, GroupId> {
        match self.fate {
            Fate::None => Ok(Verdict::Pass),
            Fate::Drop => Ok(Verdict::Drop),
            Fate::Queue(queue) => Ok(Verdict::Queue(queue)),
            Fate::Port(port) => Ok(Verdict::Port(port)),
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
    Port(u16),
    Spread(Box<Spread>),
    Jump(GroupId),
}

#[derive(Clone, Debug)]
pub(super) struct Spread {
    pub(super) hashing: Hashing,
    /// `None` for the port's.
    pub(super) table: Option<Vec<u16>>,
}

impl Prepared {
    /// Checks `rule` for a port with `queues` receive queues. Of two rules, the older has the lower `id`.
    pub fn new(rule: &Rule, id: u32, queues: u16) -> Result<Self, RuleError> {
        rule.check_actions(queues)?;
        let (alternatives, mut effect) = (rule.alternatives()?, Effect::default());
        let (direction, mut rewrites) = (if rule.egress { EGRESS } else { 0 }, Vec::new());
        for action in &rule.actions {
            match action {
                Action::Count | Action::Age(_) => effect.counts = true,
                Action::Meter(profile, dscp) => {
                    effect.meter = Some(Arc::new(Policer::new(*profile, *dscp)));
                }
                Action::Flag => effect.mark = Some(Action::FLAG_MARK),
                Action::Rewrite(rewrite) => rewrites.push(rewrite.clone()),
                Action::Mark(mark) => effect.mark = Some(*mark),
                Action::Drop => effect.fate = Fate::Drop,
                Action::Queue(queue) => effect.fate = Fate::Queue(*queue),
                Action::Port(port) => effect.fate = Fate::Port(*port),
                Action::Jump(group) => effect.fate = Fate::Jump(direction | GroupId::from(*group)),
                &Action::Rss { fields, queues: ref named, options, uses_port_table } => {
                    let table = if named.is_empty() {
                        default_table(queues)
                    } else {
                        let entries = default_table(named.len() as u16).into_iter();
                        entries.map(|nth| named[usize::from(nth)]).collect()
                    };
                    let hashing = Hashing { fields, is_symmetric: false, options };
                    effect.fate = Fate::Spread(Box::new(Spread {
                        hashing,
                        table: (!uses_port_table).then_some(table),
                    }));
                }
            }
        }
        effect.rewrites = rewrites.into();
        let looks_past_ip = |way: &Masked| way.needs_ports() || way.is_deep();
        Ok(Self {
            group: direction | GroupId::from(rule.group),
            rank: u64::from(rule.priority) << 32 | u64::from(id),
            hull: alternatives[1..].iter().fold(alternatives[0].clone(), Masked::hull),
            may_drop_by_port: !rule.egress
                && rule.may_drop()
                && alternatives.iter().any(looks_past_ip),
            has_only_prefixes: rule.pattern.iter().all(Condition::is_prefix),
            alternatives,
            effect,
        })
    }

    /// Its group with each of its masks, unless they are prefixes.
    pub(super) fn irregular_masks(&self) -> impl Iterator<Item = GroupMask> {
        let ways = if self.has_only_prefixes { &[] } else { &self.alternatives[..] };
        ways.iter()
            .map(|way| (self.group, way.mask, way.deep.as_ref().map(|deep| Box::new(deep[1]))))
    }

    pub(super) fn is_deep(&self) -> bool {
        self.alternatives.iter().any(Masked::is_deep)
    }

    /// Gives its meter, if it has one, the time.
    pub fn set_clock(&self, clock: &Clock) {
        self.effect.meter.iter().for_each(|meter| drop(meter.clock.set(clock.clone())));
    }

    /// Orders the rules of a group: the least wins.
    pub fn rank(&self) -> u64 {
        self.rank
    }

    /// Whether the two may compete for a frame. With ranges it can say so when they do not.
    pub fn overlaps(&self, other: &Self) -> bool {
        self.group == other.group && self.hull.overlaps(&other.hull)
    }

    /// Whether one of the two rewrites frames, and the other has software look for first fragments among them.
    pub fn hides_fragments(&self, other: &Self) -> bool {
        let hides =
            |one: &Self, other: &Self| !one.effect.rewrites.is_empty() && other.may_drop_by_port;
        self.overlaps(other) && (hides(self, other) || hides(other, self))
    }

    /// Whether it chooses a queue.
    pub fn steers(&self) -> bool {
        matches!(self.effect.fate, Fate::Queue(_) | Fate::Spread(_))
    }
}
