//! Matching in software: one hash table for each mask, so that the cost of a packet follows the number
//! of masks and not that of rules.

mod prepared;
mod table;

use pollmode_mbuf::Mbuf;
use pollmode_mbuf::header::{Header, Vlan};
pub use prepared::Prepared;
use prepared::{Effect, Fate};
use table::{Candidate, Table};

use super::RuleError;
use super::key::Key;
use super::rule::{MAX_ENTRIES, MAX_MASKS, MAX_RULES};
use crate::{RssConfig, RssFields, SoftRss};

/// Packets that are matched in one go.
const BATCH: usize = 16;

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
    /// It goes where the rule in this slot spreads it.
    Spread(u32),
}

/// A set of rules. The caller gives each a slot: a small number, by which its hits are kept.
#[derive(Default)]
pub struct Matcher {
    /// Sorted by group, and then by `min_rank`, so that a search can stop at the first that cannot win.
    tables: Vec<Table>,
    /// By slot.
    effects: Vec<Effect>,
    rules: usize,
    entries: usize,
    spreading_rules: usize,
    /// The rules that look at a port, and drop or jump.
    port_drop_rules: usize,
    /// The rules that drop.
    drop_rules: usize,
    /// Made for the first rule that spreads.
    hasher: Option<SoftRss>,
}

impl Matcher {
    /// Fails if adding `rule` would pass a limit.
    pub fn check_room(&self, rule: &Prepared) -> Result<(), RuleError> {
        let mut new_masks: Vec<_> = rule.alternatives.iter().map(|way| way.mask).collect();
        new_masks.sort_unstable();
        new_masks.dedup();
        new_masks.retain(|mask| self.position(rule.group, mask).is_none());
        if self.rules == MAX_RULES {
            Err(RuleError::TooManyRules)
        } else if self.entries + rule.alternatives.len() > MAX_ENTRIES {
            Err(RuleError::TooManyEntries)
        } else if self.tables.len() + new_masks.len() > MAX_MASKS {
            Err(RuleError::TooManyMasks)
        } else {
            Ok(())
        }
    }

    /// Adds `rule` in a free slot.
    pub fn insert(&mut self, slot: u32, rule: &Prepared) {
        let mut is_sorted = true;
        for way in &rule.alternatives {
            let table = match self.position(rule.group, &way.mask) {
                Some(position) => &mut self.tables[position],
                None => self.tables.push_mut(Table::new(rule.group, way.mask)),
            };
            is_sorted &= table.min_rank <= rule.rank && !table.is_empty();
            table.insert(way.value, Candidate { rank: rule.rank, slot });
        }
        if !is_sorted {
            self.tables.sort_by_key(|table| (table.group, table.min_rank));
        }
        self.effects.resize_with(self.effects.len().max(slot as usize + 1), Effect::default);
        self.effects[slot as usize] = rule.effect.clone();
        (self.rules, self.entries) = (self.rules + 1, self.entries + rule.alternatives.len());
        self.port_drop_rules += usize::from(rule.may_drop_by_port);
        self.drop_rules += usize::from(matches!(rule.effect.fate, Fate::Drop));
        if let Fate::Spread(_) = rule.effect.fate {
            self.spreading_rules += 1;
            self.hasher.get_or_insert_with(|| {
                SoftRss::new(&RssConfig::new(RssFields::empty()), 1).expect("it has no table")
            });
        }
    }

    /// Removes `rule`, which is in `slot`.
    pub fn remove(&mut self, slot: u32, rule: &Prepared) {
        for way in &rule.alternatives {
            let position = self.position(rule.group, &way.mask).expect("the rule was inserted");
            self.tables[position].remove(way.value, Candidate { rank: rule.rank, slot });
            if self.tables[position].is_empty() {
                self.tables.remove(position);
            }
        }
        let effect = std::mem::take(&mut self.effects[slot as usize]);
        self.spreading_rules -= usize::from(matches!(effect.fate, Fate::Spread(_)));
        self.port_drop_rules -= usize::from(rule.may_drop_by_port);
        self.drop_rules -= usize::from(matches!(effect.fate, Fate::Drop));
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

    /// Applies the rules to `packets`, and appends a verdict for each. `stripped` gives the tag that the
    /// device took off a packet, and `hits` has a place for each slot.
    #[inline(always)]
    pub fn classify(
        &self,
        packets: &mut [Mbuf],
        stripped: impl Fn(&Mbuf) -> Option<u16>,
        hits: &mut [Hits],
        verdicts: &mut Vec<Verdict>,
    ) {
        // Each step is a short loop of its own, so that the cache misses of many packets overlap.
        let mut keys = [Key::default(); BATCH];
        for batch in packets.chunks_mut(BATCH) {
            let (mut has_key, mut slots) = ([false; BATCH], [None; BATCH]);
            for ((packet, key), has_key) in batch.iter_mut().zip(&mut keys).zip(&mut has_key) {
                *has_key = if packet.is_chained() {
                    key.read_chain(packet, stripped(packet))
                } else {
                    key.read(packet.data(), stripped(packet))
                };
            }
            for ((slot, key), has_key) in slots[..batch.len()].iter_mut().zip(&keys).zip(has_key) {
                *slot = winner(&self.tables, 0, key).filter(|_| has_key);
            }
            verdicts.extend(batch.iter_mut().zip(&keys).zip(slots).map(|((packet, key), slot)| {
                let hidden = if stripped(packet).is_some() { Vlan::LEN } else { 0 };
                if key.is_first_fragment() && self.drops_first_fragment(packet, key, hidden, hits) {
                    return Verdict::Drop;
                }
                self.act(packet, key, slot, hidden, hits)
            }));
        }
    }

    /// Carries out the rules that the whole datagram would meet, if they drop it. Otherwise the ports must
    /// not count, so that all its fragments go one way.
    #[cold]
    fn drops_first_fragment(
        &self,
        packet: &mut Mbuf,
        key: &Key,
        hidden: usize,
        hits: &mut [Hits],
    ) -> bool {
        let Some(whole) = key.reassembled() else {
            // Such a fragment serves only to get past a filter (RFC 1858, RFC 7112).
            return self.drops_by_port();
        };
        let fate = |slot: u32| &self.effects[slot as usize].fate;
        let first = winner(&self.tables, 0, &whole);
        let last = std::iter::successors(first, |&slot| match fate(slot) {
            Fate::Jump(group) => self.winner_in(*group, &whole),
            _ => None,
        })
        .last();
        last.is_some_and(|slot| matches!(fate(slot), Fate::Drop))
            && self.act(packet, &whole, first, hidden, hits) == Verdict::Drop
    }

    /// Carries out the rule in slot `next`, and any that it leads to. On the wire, `packet` had `hidden` more bytes.
    #[inline(always)]
    fn act(
        &self,
        packet: &mut Mbuf,
        key: &Key,
        mut next: Option<u32>,
        hidden: usize,
        hits: &mut [Hits],
    ) -> Verdict {
        // A jump always goes to a higher group, so this ends.
        while let Some(slot) = next {
            let effect = &self.effects[slot as usize];
            if effect.counts {
                hits[slot as usize] += Hits { packets: 1, bytes: (packet.len() + hidden) as u64 };
            }
            if let Some(mark) = effect.mark {
                packet.set_mark(mark);
            }
            match effect.fate {
                Fate::None => break,
                Fate::Drop => return Verdict::Drop,
                Fate::Queue(queue) => return Verdict::Queue(queue),
                Fate::Spread(_) => return Verdict::Spread(slot),
                Fate::Jump(group) => next = self.winner_in(group, key),
            }
        }
        Verdict::Pass
    }

    #[inline(never)]
    fn winner_in(&self, group: u32, key: &Key) -> Option<u32> {
        winner(&self.tables[self.tables.partition_point(|table| table.group < group)..], group, key)
    }

    /// Hashes the packets that a rule spreads, and turns their verdicts into queues.
    pub fn spread(&self, burst: &mut pollmode_mbuf::Burst, from: usize, verdicts: &mut [Verdict]) {
        let Some(hasher) = self.hasher.as_ref().filter(|_| self.spreading_rules > 0) else {
            return;
        };
        let spread = |verdict| match verdict {
            Verdict::Spread(slot) => match &self.effects[slot as usize].fate {
                Fate::Spread(spread) => Some(spread),
                _ => None,
            },
            _ => None,
        };
        hasher.set_hashes_over(burst, from, |index| Some(spread(verdicts[index])?.fields));
        for (packet, verdict) in burst[from..].iter().zip(verdicts) {
            if let Some(table) = spread(*verdict).map(|spread| &spread.table) {
                *verdict =
                    Verdict::Queue(table[packet.hash().unwrap_or(0) as usize & (table.len() - 1)]);
            }
        }
    }

    fn position(&self, group: u32, mask: &Key) -> Option<usize> {
        self.tables.iter().position(|table| table.group == group && table.mask == *mask)
    }
}

/// The slot of the best rule of `group` that matches. No earlier group is among `tables`.
#[inline(always)]
fn winner(tables: &[Table], group: u32, key: &Key) -> Option<u32> {
    let mut best = None::<Candidate>;
    for table in tables {
        if table.group != group || best.is_some_and(|best| best.rank < table.min_rank) {
            break;
        }
        if let Some(candidate) = table.find(key)
            && best.is_none_or(|best| candidate.rank < best.rank)
        {
            best = Some(candidate);
        }
    }
    best.map(|candidate| candidate.slot)
}
