//! The flows that carry out an application's rules.

use std::sync::Arc;

use pollmode_verbs::{Context, Flow, FlowAction, FlowKind, Match, NetworkMatch, QueuePair};

use super::card::Card;
use super::flow_type::FlowType;
use super::parents::{HashQpSettings, RxQueueSet};
use super::patterns::{self, need};
use super::priority::{self, Purpose};
use super::rewrites::Rewrites;
use crate::driver::{FlowHandle, FlowTable, WeakMap};
use crate::flow::{Action, REWRITTEN_MARK, Rule};
use crate::{Error, Result, RssConfig};

const _: () = assert!(REWRITTEN_MARK <= FlowAction::MAX_MARK);

/// IP's two bits of ECN, each as a value and a mask.
const CONGESTED: (u8, u8) = (3, 3);
const UNCONGESTED: [(u8, u8); 2] = [(0, 2), (2, 3)];

pub(super) struct Rules {
    pub(super) rx_queues: RxQueueSet,
    context: Arc<Context>,
    /// Whether the receive queues pass a flow's mark on.
    has_marks: bool,
    parents: WeakMap<HashQpSettings, QueuePair>,
    /// Two flows that are the same would each get a copy of the frame.
    admissions: WeakMap<FlowKind, Flow>,
}

impl Rules {
    pub(super) fn new(rx_queues: RxQueueSet, card: &Card, has_marks: bool) -> Self {
        let context = Arc::clone(&card.context);
        Self {
            rx_queues,
            context,
            has_marks,
            parents: WeakMap::default(),
            admissions: WeakMap::default(),
        }
    }

    fn flows(&self, rule: &Rule) -> Result<Vec<(FlowKind, HashQpSettings, Rewrites)>> {
        let (action, is_mlx4) = (self.action(rule)?, self.rx_queues.is_mlx4());
        let mut flows = Vec::new();
        for pattern in patterns::of(rule, is_mlx4)? {
            need(pattern.ether_type.1 == 0, "an ether type in untagged frames alone")?;
            // With SR-IOV, Linux gives all of mlx4's bare multicast flows one priority too.
            need(
                (is_mlx4 && pattern.network.is_some()) || !patterns::is_multicast_only(&pattern),
                "multicast ahead of other flows",
            )?;
            let rewrites = if action == FlowAction::Drop {
                Rewrites::default()
            } else {
                Rewrites::of(rule, pattern)?
            };
            for (pattern, kind, settings) in
                self.targets(rule, &Match { action, ..pattern }, rewrites.decapsulates)?
            {
                let at = |pattern| self.at(&pattern, Purpose::Rule(rule.priority), kind);
                if !rewrites.decapsulates {
                    flows.push((at(pattern)?, settings, rewrites.clone()));
                    continue;
                }
                // No source says that the card passes a mark of congestion inwards, so it leaves those frames to
                // software, on the queue of their flow.
                if rewrites.change_flow() && matches!(rule.fate(), Some(Action::Rss { .. })) {
                    return Err(Error::config(
                        "the device cannot spread what it both decapsulates and readdresses",
                    ));
                }
                let with_ecn = |ecn| Match {
                    network: pattern.network.map(|ip| NetworkMatch { ecn, ..ip }),
                    ..pattern
                };
                for ecn in UNCONGESTED {
                    flows.push((at(with_ecn(ecn))?, settings.clone(), rewrites.clone()));
                }
                let congested = Match { action: FlowAction::Deliver, ..with_ecn(CONGESTED) };
                flows.push((at(congested)?, settings.inner(), Rewrites::default()));
            }
        }
        Ok(flows)
    }

    /// The part of `pattern` for each kind of frame that the rule treats differently, with that kind and its parent.
    fn targets(
        &self,
        rule: &Rule,
        &pattern: &Match,
        decapsulates: bool,
    ) -> Result<Vec<(Match, FlowType, HashQpSettings)>> {
        let (fields, named, options) = match rule.fate() {
            Some(Action::Rss { fields, queues, options, .. }) => (*fields, queues, options),
            Some(Action::Queue(queue)) => {
                return Ok(vec![(pattern, FlowType::ANY, self.rx_queues.only(*queue))]);
            }
            _ => return Ok(vec![(pattern, FlowType::ANY, self.rx_queues.only(0))]),
        };
        let queues =
            if named.is_empty() { (0..self.rx_queues.queues()).collect() } else { named.clone() };
        let spread = |over: Match| {
            let kinds: Vec<_> =
                FlowType::ALL.into_iter().filter(|kind| kind.occurs_in(&over)).collect();
            self.rx_queues.spreading(&RssConfig::new(fields), &queues, &kinds)
        };
        if !options.inner && !decapsulates {
            let narrowed =
                |(kind, settings): (FlowType, _)| Some((kind.narrow(pattern)?, kind, settings));
            return Ok(spread(pattern)?.into_iter().filter_map(narrowed).collect());
        }
        let Some(inner) = patterns::inner(&pattern).filter(|_| !(options.inner && decapsulates))
        else {
            return Err(Error::config(
                "the device hashes only inside the VXLAN or GRE that the pattern names",
            ));
        };
        let outer = spread(pattern)?.pop().map(|(_, settings)| settings);
        let narrowed = |(kind, settings): (FlowType, HashQpSettings)| {
            let settings = match kind {
                _ if decapsulates => settings,
                // As in software, a tunnel that carries no IP goes by its own headers.
                FlowType::ANY => outer.clone()?,
                _ => settings.inner(),
            };
            Some((kind.narrow_inner(pattern)?, kind, settings))
        };
        Ok(spread(inner)?.into_iter().filter_map(narrowed).collect())
    }

    fn action(&self, rule: &Rule) -> Result<FlowAction> {
        let lack = |what: &str| Err(Error::config(format!("the device {what}")));
        let mut effect = FlowAction::Deliver;
        for action in &rule.actions {
            match action {
                Action::Rss { options, uses_port_table, .. }
                    if *uses_port_table
                        || (options.only, options.function) != Default::default() =>
                {
                    return lack(
                        "spreads a rule's frames only by plain Toeplitz, over queues that it names",
                    );
                }
                Action::Queue(_) | Action::Rss { .. } => {}
                // Nobody sees the mark or the bytes of a frame that is dropped.
                Action::Mark(_) | Action::Rewrite(_) if rule.fate() == Some(&Action::Drop) => {}
                Action::Rewrite(_) if self.rx_queues.is_mlx4() => return lack("cannot rewrite"),
                // Software knows a rewritten frame by its mark.
                Action::Rewrite(_) if !self.has_marks => {
                    return lack("rewrites only with `datapath=direct`");
                }
                Action::Rewrite(_) => effect = FlowAction::Mark(REWRITTEN_MARK),
                Action::Mark(_) if rule.rewrites().next().is_some() => {
                    return lack("cannot both mark and rewrite");
                }
                Action::Mark(_) if self.rx_queues.is_mlx4() => return lack("has no marks"),
                Action::Mark(_) if !self.has_marks => {
                    return lack("passes marks on only with `datapath=direct`");
                }
                Action::Mark(mark @ ..REWRITTEN_MARK) => effect = FlowAction::Mark(*mark),
                Action::Mark(_) => return lack("has marks of 24 bits"),
                Action::Drop if !self.rx_queues.is_mlx4() => effect = FlowAction::Drop,
                other => return lack(&format!("cannot {}", other.name())),
            }
        }
        if rule.fate().is_none() || self.rx_queues.queues() == 0 {
            lack("needs a queue to lead to")
        } else {
            Ok(effect)
        }
    }

    fn admissions(&self, rule: &Rule) -> Result<Vec<FlowKind>> {
        let admission = |pattern| self.at(&pattern, Purpose::Admission, FlowType::ANY);
        let patterns = need(self.rx_queues.queues() > 0, "without a receive queue")
            .and_then(|()| patterns::of(rule, self.rx_queues.is_mlx4()));
        patterns.and_then(|patterns| patterns.into_iter().map(admission).collect()).map_err(|error| {
            error.with_remedy("an isolated port must leave all other frames to the kernel, so change the pattern or end the isolation")
        })
    }

    fn at(&self, &pattern: &Match, purpose: Purpose, kind: FlowType) -> Result<FlowKind> {
        let is_mlx4 = self.rx_queues.is_mlx4();
        let priority = priority::of(purpose, kind, is_mlx4);
        let has_udp_port =
            pattern.transport.is_some_and(|ports| !ports.is_tcp && ports.destination.1 != 0);
        need(
            !(is_mlx4 && has_udp_port && priority > 0),
            "a UDP destination port except in a rule of its own, at priority 0",
        )?;
        Ok(FlowKind::Matching(pattern, priority))
    }

    fn parent(&mut self, settings: HashQpSettings) -> Result<Arc<QueuePair>> {
        self.parents.get(settings, |settings| self.rx_queues.make(settings))
    }
}

impl FlowTable for Rules {
    fn level(&self, rule: &Rule) -> Result<u32> {
        self.flows(rule)?;
        Ok(priority::of(Purpose::Rule(rule.priority), FlowType::ANY, self.rx_queues.is_mlx4())
            .into())
    }

    fn attach(&mut self, rule: &Rule) -> Result<FlowHandle> {
        let flows = self.flows(rule)?;
        let attach = |(kind, settings, rewrites): (_, _, Rewrites)| {
            Ok(Flow::attach_rewriting(
                &self.parent(settings)?,
                kind,
                rewrites.make(&self.context)?,
            )?)
        };
        let mut flows = flows.into_iter().map(attach).collect::<Result<Vec<_>>>()?;
        // The widest go first, so that they never get the frames of the narrower ones.
        flows.reverse();
        Ok(Box::new(flows))
    }

    fn check_admission(&self, rule: &Rule) -> Result<()> {
        self.admissions(rule).map(drop)
    }

    fn admit(&mut self, rule: &Rule) -> Result<FlowHandle> {
        let kinds = self.admissions(rule)?;
        let parent = self.parent(self.rx_queues.only(0))?;
        let attach =
            |kind| self.admissions.get(kind, |&kind| Ok(Arc::new(Flow::attach(&parent, kind)?)));
        Ok(Box::new(kinds.into_iter().map(attach).collect::<Result<Vec<_>>>()?))
    }
}
