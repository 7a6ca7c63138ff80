//! The work that software does on one queue's arrivals: flow rules first, and then the port's policy.

use std::sync::Arc;

use pollmode_mbuf::capture_tap::CaptureTaps;
use pollmode_mbuf::header::ParseResults;
use pollmode_mbuf::{Burst, Caches, DropReason, Flags, Ledger, MAX_BURST};
use pollmode_rss::SoftRss;
use pollmode_rss::flow::{Hits, Matcher, REWRITTEN_MARK, Verdict};

use crate::Policy;
use crate::redirect::Redirects;
use crate::split::split;

#[derive(Default)]
pub(crate) struct Classifier {
    pub(crate) policy: Arc<Policy>,
    rules: Option<Arc<Matcher>>,
    /// Whether frames may come with [`REWRITTEN_MARK`], which the application must not see.
    pub(crate) device_rewrites: bool,
    /// Only if a rule sends to a port.
    pub(crate) redirects: Option<Box<Redirects>>,
    /// What this queue alone does to the packets that it delivers.
    pub(crate) own_policy: Option<Box<Policy>>,
    /// By the slot of the rule. Each queue counts for itself.
    pub(crate) hits: Vec<Hits>,
    /// For each packet that the last call left, if there are rules.
    verdicts: Vec<Verdict>,
    /// Lent to a caller's burst that has never been parsed, since receiving must not allocate.
    parse_room: Option<Box<ParseResults>>,
}

impl Classifier {
    pub(crate) fn is_needed(&self) -> bool {
        self.policy.is_active()
            || self.rules.is_some()
            || self.own_policy.is_some()
            || self.device_rewrites
    }

    pub(crate) fn set_rules(&mut self, rules: Option<&Arc<Matcher>>) {
        self.verdicts.clear();
        if let Some(rules) = rules {
            self.hits.resize(self.hits.len().max(rules.slots()), Hits::default());
            self.verdicts.reserve(MAX_BURST);
            self.parse_room.get_or_insert_with(ParseResults::new);
        }
        self.rules = rules.cloned();
    }

    /// Does the work on the packets from position `from` on.
    #[inline(never)]
    pub(crate) fn apply(
        &mut self,
        burst: &mut Burst,
        from: usize,
        caches: &mut Caches,
        ledger: &Ledger,
    ) {
        let mut room = self.parse_room.take();
        burst.with_parse_room(&mut room, |burst| self.apply_with_room(burst, from, caches, ledger));
        self.parse_room = room;
        if self.policy.split.is_some() {
            self.split(burst, from, caches, ledger);
        }
    }

    #[inline(never)]
    fn split(&mut self, burst: &mut Burst, from: usize, caches: &mut Caches, ledger: &Ledger) {
        let Some((parts, pool)) = &self.policy.split else { return };
        let mut pending = self.verdicts.iter_mut();
        burst.filter_from(from, |mut packet| {
            let verdict = pending.next();
            let Err(loss) = split(&mut packet, parts, caches.of(pool)) else { return Some(packet) };
            verdict.into_iter().for_each(|verdict| *verdict = Verdict::Drop);
            ledger.dropped_packet(loss, &packet);
            caches.free_one(packet);
            None
        });
        self.verdicts.retain(|&verdict| verdict != Verdict::Drop);
    }

    #[inline(always)]
    fn apply_with_room(
        &mut self,
        burst: &mut Burst,
        from: usize,
        caches: &mut Caches,
        ledger: &Ledger,
    ) {
        let Self { policy, rules, hits, verdicts, redirects, device_rewrites, .. } = self;
        let Some(rules) = rules else {
            if *device_rewrites {
                unmark_rewritten(burst, from);
            }
            return policy.apply(burst, from, caches, ledger);
        };
        verdicts.clear();
        rules.classify(burst, from, policy.device_annotates, hits, verdicts);
        if let Some(redirects) = redirects {
            redirect(redirects, policy, (burst, from), verdicts, caches, ledger);
        }
        if policy.has_per_packet_work() || (rules.drops() && verdicts.contains(&Verdict::Drop)) {
            let mut pending = verdicts.iter_mut();
            burst.filter_from(from, |mut packet| {
                let verdict = pending.next()?;
                let loss = match verdict {
                    Verdict::Drop => DropReason::Rule,
                    Verdict::Pass if !policy.admits(&packet) => DropReason::Filtered,
                    _ => {
                        policy.annotate(&mut packet);
                        return Some(packet);
                    }
                };
                *verdict = Verdict::Drop;
                ledger.dropped_packet(loss, &packet);
                caches.free_one(packet);
                None
            });
            verdicts.retain(|&verdict| verdict != Verdict::Drop);
        }
        policy.hash(burst, from);
        rules.spread(burst, from, &policy.table, verdicts);
    }

    /// The last steps for the packets from position `from` on, which this queue is about to deliver.
    #[inline(always)]
    pub(crate) fn deliver(
        &self,
        burst: &mut Burst,
        from: usize,
        caches: &mut Caches,
        ledger: &Ledger,
    ) {
        if let Some(own) = &self.own_policy {
            own.apply(burst, from, caches, ledger);
        }
        CaptureTaps::of(ledger).on_receive(&burst[from..]);
    }

    /// Software's RSS, if that alone chooses each packet's queue.
    pub(crate) fn sole_rss(&self) -> Option<&SoftRss> {
        self.policy
            .soft_rss
            .as_ref()
            .filter(|_| self.rules.is_none() && !self.policy.device_spreads)
    }

    /// The queue for the `nth` packet that the last call left, which came from the device's queue `input`.
    #[inline]
    pub(crate) fn queue(&self, nth: usize, hash: Option<u32>, input: usize) -> usize {
        match (self.verdicts.get(nth), &self.policy.soft_rss) {
            (Some(&Verdict::Queue(queue)), _) => queue.into(),
            (Some(Verdict::Placed), _) => input,
            _ if self.policy.device_spreads => input,
            (_, soft_rss) => soft_rss.as_ref().map_or(0, |soft_rss| soft_rss.queue(hash).into()),
        }
    }
}

#[inline(never)]
fn unmark_rewritten(burst: &mut Burst, from: usize) {
    if burst.tally().flags.contains(Flags::MARK) {
        let rewritten = burst[from..].iter_mut().filter(|it| it.mark() == Some(REWRITTEN_MARK));
        rewritten.for_each(|packet| packet.remove_flags(Flags::MARK));
    }
}

/// Sends off the packets from position `from` on whose verdict is a port, and forgets those verdicts.
#[inline(never)]
fn redirect(
    redirects: &mut Redirects,
    policy: &Policy,
    (burst, from): (&mut Burst, usize),
    verdicts: &mut Vec<Verdict>,
    caches: &mut Caches,
    ledger: &Ledger,
) {
    let mut pending = verdicts.iter();
    burst.filter_from(from, |mut packet| {
        let Some(&Verdict::Port(port)) = pending.next() else { return Some(packet) };
        if let Some(tci) = policy.stripped(&packet) {
            packet.set_vlan_to_insert(tci);
        }
        redirects.stage(port, packet, caches, ledger);
        None
    });
    redirects.send(caches, ledger);
    verdicts.retain(|verdict| !matches!(verdict, Verdict::Port(_)));
}
