//! Matching a burst, and carrying out the rules that win.

use pollmode_lookup::tuple_merge::{BATCH, Winners};
use pollmode_mbuf::header::{Header, Layout, ParseResults, Vlan};
use pollmode_mbuf::{Burst, Flags, Mbuf};

use super::group::Group;
use super::prepared::{EGRESS, Effect, Fate, GroupId};
use super::{Hits, Matcher, REWRITTEN_MARK, Verdict};
use crate::batch::fill_from;
use crate::flow::deep::DeepKey;
use crate::flow::key::{Key, NARROW, WIDE};
use crate::flow::rewrite::restore_tag;

/// In place of a winner's slot: the packet needs more than its batch's lookup, as a first fragment does.
const ONE_BY_ONE: u32 = Winners::NONE - 1;

/// What most rules do, with no choice to make. It has the size of [`Hits`], so one offset finds both.
#[derive(Clone, Copy, Default)]
#[repr(u64)]
pub(super) enum Shortcut {
    Counted(Verdict),
    Uncounted(Verdict),
    /// The rule marks, meters, rewrites or jumps.
    #[default]
    None,
}

impl Shortcut {
    pub(super) fn of(effect: &Effect, slot: u32) -> Self {
        match effect.verdict(slot).ok().filter(|_| effect.mark.is_none() && !effect.alters()) {
            Some(verdict) if effect.counts => Self::Counted(verdict),
            Some(verdict) => Self::Uncounted(verdict),
            None => Self::None,
        }
    }
}

/// How a batch of packets arrived.
#[derive(Clone, Copy)]
struct Arrivals<'a> {
    /// Plain IPv4 needs no parse.
    parsed: Option<&'a ParseResults>,
    first_row: usize,
    /// Whether the device has taken a tag off any of them.
    has_stripped: bool,
}

impl Arrivals<'_> {
    #[inline(always)]
    fn stripped(&self, packet: &Mbuf) -> Option<u16> {
        if self.has_stripped { packet.stripped_vlan() } else { None }
    }

    #[inline(always)]
    fn wire_len(&self, packet: &Mbuf) -> usize {
        packet.len() + self.stripped(packet).map_or(0, |_| Vlan::LEN)
    }

    /// Sets `key` to that of the `nth` packet, and says whether it has one.
    #[inline(always)]
    fn read_key(&self, nth: usize, packet: &Mbuf, key: &mut Key) -> bool {
        let stripped = self.stripped(packet);
        match self.parsed {
            Some(parsed) => key.read_parsed(packet, parsed.layout(self.first_row + nth), stripped),
            None => key.read(packet.data(), stripped),
        }
    }
}

/// What one packet is looked up by.
struct Keys {
    key: Key,
    /// Only if a rule needs it.
    deep: Option<DeepKey>,
}

impl Matcher {
    /// Applies the rules to the packets from position `from` on, and appends a verdict for each. If the
    /// `device_annotates`, a packet's stripped tag was on the wire, and its mark is the device's. `hits` has a place for each slot.
    #[inline(always)]
    pub fn classify(
        &self,
        burst: &mut Burst,
        from: usize,
        device_annotates: bool,
        hits: &mut [Hits],
        verdicts: &mut Vec<Verdict>,
    ) {
        let mut has_acted = false;
        for first_row in (from..burst.len()).step_by(BATCH) {
            let rows = first_row..burst.len().min(first_row + BATCH);
            let has_stripped = device_annotates
                && burst[rows.clone()].iter().any(|packet| packet.stripped_vlan().is_some());
            let mut slots = [Winners::NONE; BATCH];
            if self.deep_rules > 0 {
                burst.parse();
                slots = [ONE_BY_ONE; BATCH];
            } else if has_stripped || !self.search_plain_ipv4(&burst[rows.clone()], &mut slots) {
                let (packets, parsed) = burst.parse().view();
                let arrivals = Arrivals { parsed: Some(parsed), first_row, has_stripped };
                slots = self.search_frames(&packets[rows.clone()], arrivals);
            }
            let start = verdicts.len();
            verdicts.resize(start + rows.len(), Verdict::Pass);
            let verdicts = &mut verdicts[start..];
            let mut rewritten = 0;
            if device_annotates && burst.tally().flags.contains(Flags::MARK) {
                let batch = &mut burst.split_if_parsed().0[rows.clone()];
                rewritten = skip_rewritten(batch, &mut slots, verdicts);
            }
            let batch = &burst[rows];
            let mut left = if has_stripped {
                u32::MAX >> (BATCH - batch.len()) & !rewritten
            } else {
                take_shortcuts(&self.shortcuts, batch, &slots, hits, verdicts)
            };
            while left != 0 {
                let nth = left.trailing_zeros() as usize;
                left &= left - 1;
                let (packets, parsed) = burst.split_if_parsed();
                let (packet, arrivals) =
                    (&mut packets[first_row + nth], Arrivals { parsed, first_row, has_stripped });
                verdicts[nth] = self.act(packet, nth, slots[nth], arrivals, hits);
                has_acted = true;
            }
        }
        if has_acted && self.rewriting_rules > 0 {
            burst.forget_parse();
        }
    }

    /// Applies the egress rules to `packet`, and returns whether it may be sent.
    pub fn admit_egress(&self, packet: &mut Mbuf, hits: &mut [Hits]) -> bool {
        let arrivals = Arrivals { parsed: None, first_row: 0, has_stripped: false };
        packet.gather_headers();
        self.match_alone(packet, 0, EGRESS, arrivals, hits) != Verdict::Drop
    }

    /// Finds the slots of the winners of group 0, if all of `batch` is plain IPv4 and the rules need only its narrow
    /// keys. Those cost little more to read from the frames than from a parse.
    #[inline(never)]
    fn search_plain_ipv4(&self, batch: &[Mbuf], slots: &mut [u32; BATCH]) -> bool {
        let (Group { narrow, wide, .. }, mut keys) = (&self.first_group, [[0; NARROW]; BATCH]);
        let read = |packet: &Mbuf, key: &mut [u32; NARROW]| {
            let headers = Layout::plain_ipv4(packet.data());
            headers.map(|headers| Key::fill_plain_narrow(key, headers)).is_some()
        };
        if !wide.is_empty() || !fill_from(batch, &mut keys, read) {
            return false;
        }
        narrow.search_alone(&keys, batch.len(), slots);
        true
    }

    /// The same for any packets and rules.
    #[inline(never)]
    fn search_frames(&self, batch: &[Mbuf], arrivals: Arrivals<'_>) -> [u32; BATCH] {
        let (mut narrow_keys, mut wide_keys) = ([[0; NARROW]; BATCH], [[0; WIDE]; BATCH]);
        let mut exceptions = [None; BATCH];
        for (nth, packet) in (0..BATCH).zip(batch) {
            let mut key = Key::default();
            if !arrivals.read_key(nth, packet, &mut key) {
                exceptions[nth] = Some(Winners::NONE);
            } else if key.is_first_fragment() {
                exceptions[nth] = Some(ONE_BY_ONE);
            }
            (narrow_keys[nth], wide_keys[nth]) = (key.narrow(), key.wide());
        }
        let (Group { narrow, wide, .. }, mut winners) = (&self.first_group, Winners::default());
        narrow.search(&narrow_keys, batch.len(), &mut winners);
        wide.search(&wide_keys, batch.len(), &mut winners);
        let slots = winners.ids();
        std::array::from_fn(|nth| exceptions[nth].unwrap_or(slots[nth]))
    }

    /// Carries out the rule in `slot` on the `nth` packet, and any rule that it leads to.
    #[inline(always)]
    fn act(
        &self,
        packet: &mut Mbuf,
        nth: usize,
        slot: u32,
        arrivals: Arrivals<'_>,
        hits: &mut [Hits],
    ) -> Verdict {
        let group = match slot {
            Winners::NONE => return Verdict::Pass,
            ONE_BY_ONE => 0,
            _ => match self.apply(slot, packet, arrivals, hits) {
                Ok(verdict) => return verdict,
                Err(group) => group,
            },
        };
        let is_rewritten =
            self.effects.get(slot as usize).is_some_and(|it| !it.rewrites.is_empty());
        let parsed = arrivals.parsed.filter(|_| !is_rewritten);
        self.match_alone(packet, nth, group, Arrivals { parsed, ..arrivals }, hits)
    }

    /// Carries out one rule, and returns its verdict, or else the group to go on with.
    #[inline(always)]
    fn apply(
        &self,
        slot: u32,
        packet: &mut Mbuf,
        arrivals: Arrivals<'_>,
        hits: &mut [Hits],
    ) -> Result<Verdict, GroupId> {
        let effect = &self.effects[slot as usize];
        if effect.counts {
            hits[slot as usize] += Hits { packets: 1, bytes: arrivals.wire_len(packet) as u64 };
        }
        if let Some(meter) = &effect.meter {
            let len = arrivals.wire_len(packet);
            if !meter.admits(packet, len) {
                return Ok(Verdict::Drop);
            }
        }
        if let Some(mark) = effect.mark {
            packet.set_mark(mark);
        }
        if !effect.rewrites.is_empty()
            && rewrite(effect, arrivals.stripped(packet), packet).is_none()
        {
            return Ok(Verdict::Drop);
        }
        effect.verdict(slot)
    }

    fn keys_of(&self, packet: &Mbuf, nth: usize, arrivals: Arrivals<'_>) -> Option<Keys> {
        let mut key = Key::default();
        let deep = (self.deep_rules > 0).then(|| DeepKey::of_packet(packet, false));
        arrivals.read_key(nth, packet, &mut key).then_some(Keys { key, deep })
    }

    /// Looks the `nth` packet up by itself from `group` on, and afresh after each rule that rewrites it.
    #[inline(never)]
    fn match_alone(
        &self,
        packet: &mut Mbuf,
        nth: usize,
        mut group: GroupId,
        mut arrivals: Arrivals<'_>,
        hits: &mut [Hits],
    ) -> Verdict {
        while let Some(keys) = self.keys_of(packet, nth, arrivals) {
            let is_first = keys.key.is_first_fragment()
                || keys.deep.is_some_and(|deep| deep.has_first_fragment);
            if is_first && self.drops_first_fragment(packet, group, &keys, arrivals, hits) {
                return Verdict::Drop;
            }
            match self.jump(group, packet, &keys, arrivals, hits) {
                Ok(verdict) => return verdict,
                Err(next) => (group, arrivals.parsed) = (next, None),
            }
        }
        Verdict::Pass
    }

    /// Carries out the best rule of `group`, and any that it leads to. After one that rewrites and jumps, it returns the
    /// group to go on with.
    fn jump(
        &self,
        mut group: GroupId,
        packet: &mut Mbuf,
        keys: &Keys,
        arrivals: Arrivals<'_>,
        hits: &mut [Hits],
    ) -> Result<Verdict, GroupId> {
        // A jump always goes to a higher group, so this ends.
        while let Some(slot) = self.winner_in(group, keys) {
            match self.apply(slot, packet, arrivals, hits) {
                Err(next) if !self.effects[slot as usize].alters() => group = next,
                outcome => return outcome,
            }
        }
        Ok(Verdict::Pass)
    }

    /// Carries out the rules that the whole datagram would meet from `group` on, if they drop it. Otherwise the ports must
    /// not count, so that all its fragments go one way.
    #[cold]
    fn drops_first_fragment(
        &self,
        packet: &mut Mbuf,
        group: GroupId,
        keys @ Keys { key, deep }: &Keys,
        arrivals: Arrivals<'_>,
        hits: &mut [Hits],
    ) -> bool {
        let whole = if key.is_first_fragment() { key.reassembled() } else { Some(*key) };
        let is_cut_off = whole.is_none() || deep.is_some_and(|deep| deep.is_cut_off);
        // Such a fragment serves only to get past a filter (RFC 1858, RFC 7112).
        if is_cut_off && group & EGRESS == 0 && self.drops_by_port() {
            return true;
        }
        let whole = Keys {
            key: whole.unwrap_or(*key),
            deep: deep.map(|_| DeepKey::of_packet(packet, true)),
        };
        let effect = |slot: u32| &self.effects[slot as usize];
        // The packet must not be changed until its fate is known.
        let last_of = |keys| {
            let next = |&slot: &u32| match effect(slot).fate {
                Fate::Jump(group) if effect(slot).rewrites.is_empty() => {
                    self.winner_in(group, keys)
                }
                _ => None,
            };
            std::iter::successors(self.winner_in(group, keys), next).last()
        };
        let Some(last) = last_of(&whole) else { return false };
        match effect(last).fate {
            Fate::Drop => self.jump(group, packet, &whole, arrivals, hits) == Ok(Verdict::Drop),
            // Only the whole datagram would be rewritten, and what became of it then cannot be told.
            Fate::Jump(_) if !effect(last).rewrites.is_empty() => {
                self.drop_rules > 0 && last_of(keys) != Some(last)
            }
            _ => false,
        }
    }

    fn winner_in(&self, group: GroupId, keys: &Keys) -> Option<u32> {
        let group = if group == 0 { &self.first_group } else { self.later_groups.get(&group)? };
        group.winner(&keys.key, keys.deep.as_ref())
    }

    /// Hashes the packets from position `from` on that a rule spreads, and turns their verdicts into queues.
    pub fn spread(
        &self,
        burst: &mut Burst,
        from: usize,
        port_table: &[u16],
        verdicts: &mut [Verdict],
    ) {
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
        hasher.set_hashes_over(burst, from, |index| Some(spread(verdicts[index])?.hashing));
        for (packet, verdict) in burst[from..].iter().zip(verdicts) {
            if let Some(table) =
                spread(*verdict).map(|spread| spread.table.as_deref().unwrap_or(port_table))
            {
                *verdict = Verdict::Queue(
                    table
                        .get(packet.hash().unwrap_or(0) as usize & table.len().wrapping_sub(1))
                        .copied()
                        .unwrap_or(0),
                );
            }
        }
    }
}

#[inline(never)]
fn rewrite(effect: &Effect, stripped: Option<u16>, packet: &mut Mbuf) -> Option<()> {
    stripped.into_iter().try_for_each(|tci| restore_tag(packet, tci))?;
    effect.rewrites.iter().try_for_each(|rewrite| rewrite.apply(packet))
}

/// Takes the mark off the packets that the device has rewritten, and leaves them no rule. Returns a bit for each.
#[inline(never)]
fn skip_rewritten(batch: &mut [Mbuf], slots: &mut [u32; BATCH], verdicts: &mut [Verdict]) -> u32 {
    let mut rewritten = 0;
    for (nth, packet) in batch.iter_mut().enumerate() {
        if packet.mark() == Some(REWRITTEN_MARK) {
            packet.remove_flags(Flags::MARK);
            (slots[nth], verdicts[nth]) = (Winners::NONE, Verdict::Placed);
            rewritten |= 1 << nth;
        }
    }
    rewritten
}

/// Deals with the packets whose rules have a shortcut, and those that match none. Returns a bit for each of the others.
#[inline(never)]
fn take_shortcuts(
    shortcuts: &[Shortcut],
    batch: &[Mbuf],
    slots: &[u32; BATCH],
    hits: &mut [Hits],
    verdicts: &mut [Verdict],
) -> u32 {
    let (hits, mut left) = (&mut hits[..shortcuts.len()], 0);
    for (nth, ((packet, &slot), place)) in batch.iter().zip(slots).zip(verdicts).enumerate() {
        match shortcuts.get(slot as usize) {
            Some(&Shortcut::Counted(verdict)) => {
                *place = verdict;
                hits[slot as usize] += Hits { packets: 1, bytes: packet.len() as u64 };
            }
            Some(&Shortcut::Uncounted(verdict)) => *place = verdict,
            _ => left |= u32::from(slot != Winners::NONE) << nth,
        }
    }
    left
}
