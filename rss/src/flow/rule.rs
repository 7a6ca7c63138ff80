//! A rule, and what can be wrong with one.

use std::time::Duration;

use pollmode_mbuf::meter::Profile;

use super::{Condition, Masked, Rewrite};
use crate::{RssFields, RssOptions};

/// The most rules that a port can have.
pub const MAX_RULES: usize = 250_000;
/// The most prefixes that one rule's ranges may split into.
pub(super) const MAX_ALTERNATIVES: usize = 1024;
/// The most prefixes of all a port's rules together.
pub(super) const MAX_ENTRIES: usize = 1_000_000;
/// The most different masks that are not prefixes. They may have so little in common that each needs a lookup.
pub(super) const MAX_MASKS: usize = 4096;
/// The most actions of a rule.
const MAX_ACTIONS: usize = 32;
/// The most queues that an RSS action can name.
pub(super) const MAX_SPREAD: usize = 512;

/// What to do with the frames that match a pattern. It can also be parsed from testpmd's words.
///
/// Each frame meets the rules of group 0. Of those that match, only the one with the lowest priority
/// number acts, or the oldest of several.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Rule {
    /// Any group but 0 is reached only by a [jump](Action::Jump).
    pub group: u32,
    /// The lower number wins.
    pub priority: u32,
    /// A frame must meet them all.
    pub pattern: Vec<Condition>,
    /// Any number of rewrites, which are made in order. At most one of each other kind, and one that decides where the frame goes.
    pub actions: Vec<Action>,
    /// Whether it is for the frames that the port sends. Those rules have groups of their own.
    pub egress: bool,
}

/// What a rule does. A frame that no action sends anywhere meets the port's filter and RSS.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Action {
    /// Count the frame and its bytes.
    Count,
    /// Give it this mark.
    Mark(u32),
    /// Give it the mark [`Action::FLAG_MARK`].
    Flag,
    /// Have the port list the rule as aged once no frame has matched it for so long. It goes on working.
    Age(Duration),
    /// Meter the frames' bytes, on all queues together, and drop the red ones. Yellow ones get the DSCP, if one is given.
    Meter(Profile, Option<u8>),
    /// Change it. The rules of any group that it jumps to see the change.
    Rewrite(Rewrite),
    /// Drop it. A first fragment is dropped if its whole datagram would be.
    Drop,
    /// Deliver it to this receive queue.
    Queue(u16),
    /// Spread such frames, by default by Toeplitz with the default key and table. [`Action::rss`] makes one.
    #[non_exhaustive]
    Rss {
        /// What is hashed.
        fields: RssFields,
        /// The queues to choose from; with none listed, all. A frame with no hash goes to the first.
        queues: Vec<u16>,
        /// Other ways to hash.
        options: RssOptions,
        /// Whether the port's own table chooses the queue.
        uses_port_table: bool,
    },
    /// Go on with the rules of this group, which has a higher number.
    Jump(u32),
    /// Send it on the port with this id, on transmit queue 0. The application never sees it.
    Port(u16),
}

impl Action {
    /// The mark of a frame that is only flagged.
    pub const FLAG_MARK: u32 = u32::MAX;

    /// Spreads frames over `queues` by their `fields`.
    pub fn rss(fields: RssFields, queues: impl IntoIterator<Item = u16>) -> Self {
        let (queues, options) = (queues.into_iter().collect(), RssOptions::default());
        Self::Rss { fields, queues, options, uses_port_table: false }
    }

    /// Its name in a rule's text.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Count => "count",
            Self::Mark(_) => "mark",
            Self::Flag => "flag",
            Self::Age(_) => "age",
            Self::Meter(..) => "meter",
            Self::Rewrite(rewrite) => rewrite.name(),
            Self::Drop => "drop",
            Self::Queue(_) => "queue",
            Self::Rss { .. } => "rss",
            Self::Jump(_) => "jump",
            Self::Port(_) => "port_id",
        }
    }

    fn is_fate(&self) -> bool {
        matches!(
            self,
            Self::Drop | Self::Queue(_) | Self::Rss { .. } | Self::Jump(_) | Self::Port(_)
        )
    }

    /// Whether one rule cannot have both.
    pub(super) fn excludes(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Rewrite(_), _) => false,
            (Self::Mark(_) | Self::Flag, Self::Mark(_) | Self::Flag) => true,
            _ => self.name() == other.name() || (self.is_fate() && other.is_fate()),
        }
    }
}

impl Rule {
    /// A rule of group 0 and priority 0.
    pub fn new(
        pattern: impl IntoIterator<Item = Condition>,
        actions: impl IntoIterator<Item = Action>,
    ) -> Self {
        Self {
            group: 0,
            priority: 0,
            pattern: Vec::from_iter(pattern),
            actions: Vec::from_iter(actions),
            egress: false,
        }
    }

    /// The action that decides where a frame goes, if there is one.
    #[doc(hidden)]
    pub fn fate(&self) -> Option<&Action> {
        self.actions.iter().find(|action| action.is_fate())
    }

    /// Whether it drops frames, or jumps to rules that may.
    #[doc(hidden)]
    pub fn may_drop(&self) -> bool {
        matches!(self.fate(), Some(Action::Drop | Action::Jump(_)))
    }

    /// Its rewrites, in order.
    #[doc(hidden)]
    pub fn rewrites(&self) -> impl Iterator<Item = &Rewrite> {
        self.actions.iter().filter_map(|action| {
            if let Action::Rewrite(rewrite) = action { Some(rewrite) } else { None }
        })
    }

    /// The port that it sends frames on, if any.
    #[doc(hidden)]
    pub fn target(&self) -> Option<u16> {
        if let Some(&Action::Port(port)) = self.fate() { Some(port) } else { None }
    }

    /// Its timeout, if it ages.
    #[doc(hidden)]
    pub fn age(&self) -> Option<Duration> {
        self.actions.iter().find_map(|action| {
            if let Action::Age(timeout) = action { Some(*timeout) } else { None }
        })
    }

    /// Whether each frame that the port receives meets it, before any jump.
    #[doc(hidden)]
    pub fn meets_arrivals(&self) -> bool {
        self.group == 0 && !self.egress
    }

    /// All the ways to match the pattern, for a driver to give its device. No frame matches two.
    #[doc(hidden)]
    pub fn alternatives(&self) -> Result<Vec<Masked>, RuleError> {
        Masked::all_of(&self.pattern)
    }

    pub(super) fn check_actions(&self, queues: u16) -> Result<(), RuleError> {
        if self.actions.len() > MAX_ACTIONS {
            return Err(RuleError::TooManyActions);
        }
        for (nth, action) in self.actions.iter().enumerate() {
            let fault = match action {
                Action::Rewrite(rewrite) => rewrite.fault(),
                Action::Meter(profile, dscp) => super::meter::fault(*profile, *dscp),
                Action::Age(Duration::ZERO) => Some("its timeout is 0"),
                Action::Queue(_)
                | Action::Rss { .. }
                | Action::Port(_)
                | Action::Mark(_)
                | Action::Flag
                    if self.egress =>
                {
                    Some("it means nothing to a frame that is sent")
                }
                _ => None,
            };
            if let Some(fault) = fault {
                return Err(RuleError::BadAction(action.name(), fault));
            }
            if let Some(earlier) = self.actions[..nth].iter().find(|other| other.excludes(action)) {
                return Err(RuleError::Clash(earlier.name(), action.name()));
            }
        }
        let named = match self.fate() {
            Some(Action::Jump(target)) if *target <= self.group => {
                return Err(RuleError::JumpBack(self.group, *target));
            }
            Some(Action::Rss { queues: named, .. }) if named.len() > MAX_SPREAD => {
                return Err(RuleError::TooManyQueues);
            }
            Some(Action::Rss { queues: named, .. }) if !named.is_empty() => named,
            Some(Action::Rss { .. }) => &[0][..],
            Some(Action::Queue(queue)) => std::slice::from_ref(queue),
            _ => &[],
        };
        let missing = named.iter().find(|&&queue| queue >= queues);
        missing.map_or(Ok(()), |&queue| Err(RuleError::NoSuchQueue(queue, queues)))
    }
}

/// Why a rule cannot be used.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum RuleError {
    /// No frame can match it.
    #[error(
        "no frame can match the pattern; look for conditions that exclude each other, or a range that runs backwards"
    )]
    Contradiction,
    /// A value does not fit its field: the layer, the field and the field's bits.
    #[error("`{0} {1}` has {2} bits, and the value or mask has more")]
    TooWide(&'static str, &'static str, u32),
    /// Its ranges need too many prefixes.
    #[error(
        "the ranges split into over {MAX_ALTERNATIVES} prefixes; use fewer ranges, or align them to powers of two"
    )]
    RangesTooRagged,
    /// It has these two actions, which exclude each other.
    #[error("a rule cannot have both `{0}` and `{1}`; keep one")]
    Clash(&'static str, &'static str),
    /// This action cannot be carried out, for this reason.
    #[error("`{0}` cannot be used: {1}")]
    BadAction(&'static str, &'static str),
    /// It has too many actions.
    #[error("a rule can have {MAX_ACTIONS} actions; jump to another group for more")]
    TooManyActions,
    /// It looks for a tunnel inside another.
    #[error("a pattern sees into one tunnel; take the outer one off, and jump to another group")]
    NestedTunnel,
    /// It jumps from the first group to the second, which is no higher.
    #[error("a rule of group {0} cannot jump to group {1}; jump to a higher one")]
    JumpBack(u32, u32),
    /// It names a queue that does not exist: that queue, and how many the port has.
    #[error("the rule names queue {0}, but the port has {1}; queues count from 0")]
    NoSuchQueue(u16, u16),
    /// It spreads over too many queues.
    #[error("the rule spreads over more than {MAX_SPREAD} queues; name fewer")]
    TooManyQueues,
    /// The port has all the rules that it can.
    #[error("a port can have {MAX_RULES} rules; destroy some first")]
    TooManyRules,
    /// The port's rules have all the prefixes that they can.
    #[error("a port's rules can split into {MAX_ENTRIES} prefixes; use fewer ranges")]
    TooManyEntries,
    /// The port's rules have all the masks that they can, other than prefixes.
    #[error(
        "a port's rules can have {MAX_MASKS} different masks that are not prefixes; use prefixes, or let more of them look at the same bits"
    )]
    TooManyMasks,
}
