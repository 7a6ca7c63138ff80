//! Choosing the tables' masks. A mask with few bits suits many rules, but leaves long chains.
//!
//! Tables are made one by one. Each gets the mask that takes the most of the remaining rules for what it adds to a
//! lookup, as far as a random search on a sample can tell.

use fastrand::Rng;

use super::table::{hash, slot_of};
use super::{Entry, MAX_COLLISIONS, Pattern, and, covers};

/// What a table costs a key whose slot is empty, in comparisons with a rule.
const PROBE_COST: f32 = 1.5;
const SAMPLE: usize = 4096;
/// The keys with which a mask's chains are measured.
const TRIAL_KEYS: usize = 512;
/// The masks that are tried for each table.
const TRIALS: usize = 96;
/// How often a rule may be passed over, on average. Masks that have too little in common then keep a table each.
const MAX_PASSES: usize = 48;

#[derive(Clone, Copy)]
struct Rule<const N: usize> {
    value: [u32; N],
    mask: [u32; N],
    index: u32,
}

impl<const N: usize> Rule<N> {
    fn of<P: Pattern<N>>(entries: &[Entry<P>], index: u32) -> Self {
        let pattern = &entries[index as usize].pattern;
        Self { value: pattern.value(), mask: pattern.mask(), index }
    }
}

/// Shares out the entries at `indices`, and returns each table's mask and members.
pub(super) fn partition<P: Pattern<N>, const N: usize>(
    entries: &[Entry<P>],
    indices: Vec<u32>,
) -> Vec<([u32; N], Vec<u32>)> {
    let mut dice = Rng::with_seed(1);
    let mut rules: Vec<_> = indices.into_iter().map(|index| Rule::of(entries, index)).collect();
    dice.shuffle(&mut rules);
    // Traffic is taken to hit all rules alike.
    let keys = (0..TRIAL_KEYS.min(4 * rules.len())).map(|_| {
        let Rule { value, mask, index } = Rule::of(entries, dice.u32(1..entries.len() as u32));
        let value = std::array::from_fn(|word| value[word] ^ dice.u32(..) & !mask[word]);
        Rule { value, mask, index }
    });
    let keys = keys.collect();
    let mut planner = Planner { dice, keys, census: Census::default() };
    let (mut tables, mut sample) = (Vec::new(), SAMPLE);
    let mut budget = MAX_PASSES * rules.len();
    while (1..=budget).contains(&rules.len()) {
        budget -= rules.len();
        let (mask, expected) = planner.choose(&rules, sample.min(rules.len()));
        planner.census.count(&rules, &mask);
        let taken = rules.iter().filter(|rule| planner.census.admits(rule, &mask, 1.0)).count();
        if (2 * taken) as f32 <= expected && sample < rules.len() {
            // The sample was too thin to show the collisions.
            sample *= 4;
            continue;
        }
        let members = rules.extract_if(.., |rule| planner.census.admits(rule, &mask, 1.0));
        let mut shared = [u32::MAX; N];
        let members = members.inspect(|rule| shared = and(&shared, &rule.mask));
        let members = members.map(|rule| rule.index).collect();
        tables.push((shared, members));
    }
    rules.sort_unstable_by_key(|rule| rule.mask);
    let by_mask = rules.chunk_by(|one, other| one.mask == other.mask);
    tables.extend(by_mask.map(|same| (same[0].mask, same.iter().map(|rule| rule.index).collect())));
    tables
}

struct Planner<const N: usize> {
    dice: Rng,
    /// Each is a key that the rule at its `index` matches.
    keys: Vec<Rule<N>>,
    census: Census,
}

impl<const N: usize> Planner<N> {
    /// A mask for the next table, by the first `sample` of `rules`, and how many of them all it should take.
    fn choose(&mut self, rules: &[Rule<N>], sample: usize) -> ([u32; N], f32) {
        let (scale, rules) = (rules.len() as f32 / sample as f32, &rules[..sample]);
        let mut sampled: Vec<_> = rules.iter().map(|rule| rule.index).collect();
        sampled.sort_unstable();
        let is_sampled: Vec<_> =
            self.keys.iter().map(|key| sampled.binary_search(&key.index).is_ok()).collect();
        let (mut best, mut best_score, mut best_taken) = (rules[0].mask, 0.0, 0.0);
        let mut tried = Vec::new();
        for trial in 0..(4 * TRIALS).min(8 * sample) {
            let other = rules[self.dice.usize(..sample)].mask;
            let mask = if trial < 4 { other } else { self.blend(best, &other) };
            if tried.len() == TRIALS || tried.contains(&mask) {
                continue;
            }
            tried.push(mask);
            self.census.count(rules, &mask);
            let taken = rules.iter().filter(|rule| self.census.admits(rule, &mask, scale)).count();
            let score = taken as f32 / (PROBE_COST + self.wasted(&mask, &is_sampled, scale));
            if score > best_score {
                (best, best_score, best_taken) = (mask, score, taken as f32 * scale);
            }
        }
        (best, best_taken)
    }

    /// A mask near `mask`: with only the bits that `other` has too, or with a part of `other`.
    fn blend(&mut self, mut mask: [u32; N], other: &[u32; N]) -> [u32; N] {
        let differing = (0..N).filter(|&word| mask[word] != other[word]).collect::<Vec<_>>();
        match self.dice.choice(differing) {
            Some(word) if self.dice.u8(..3) > 0 => {
                let part = [u32::MAX, u32::MAX, 0xffff, 0xffff_0000][self.dice.usize(..4)];
                mask[word] = mask[word] & !part | other[word] & part;
                mask
            }
            _ => and(&mask, other),
        }
    }

    /// With how many rules besides its own the table that was last counted would compare a key, on average.
    fn wasted(&self, mask: &[u32; N], is_sampled: &[bool], scale: f32) -> f32 {
        let each = self.keys.iter().zip(is_sampled).map(|(key, &is_sampled)| {
            let is_own = is_sampled && covers(&key.mask, mask);
            let others = self.census.at(&key.value, mask).saturating_sub(is_own.into());
            // A larger group is left to later tables.
            Some(f32::from(others) * scale)
                .filter(|&all| all <= MAX_COLLISIONS as f32)
                .unwrap_or(0.0)
        });
        each.sum::<f32>() / self.keys.len() as f32
    }
}

/// How many rules have each value under a mask. Values that share a hash are counted together.
#[derive(Default)]
struct Census(Vec<u8>);

impl Census {
    fn count<const N: usize>(&mut self, rules: &[Rule<N>], mask: &[u32; N]) {
        self.0.clear();
        self.0.resize(8 * rules.len(), 0);
        for rule in rules.iter().filter(|rule| covers(&rule.mask, mask)) {
            let place = self.place(&rule.value, mask);
            self.0[place] = self.0[place].saturating_add(1);
        }
    }

    #[inline]
    fn place<const N: usize>(&self, value: &[u32; N], mask: &[u32; N]) -> usize {
        slot_of(hash(0, value, mask), self.0.len()) as usize
    }

    #[inline]
    fn at<const N: usize>(&self, value: &[u32; N], mask: &[u32; N]) -> u8 {
        self.0[self.place(value, mask)]
    }

    /// Whether a table with `mask` takes `rule`, if each other rule that was counted stands for `scale` of them.
    #[inline]
    fn admits<const N: usize>(&self, rule: &Rule<N>, mask: &[u32; N], scale: f32) -> bool {
        covers(&rule.mask, mask)
            && (covers(mask, &rule.mask)
                || f32::from(self.at(&rule.value, mask) - 1) * scale < MAX_COLLISIONS as f32)
    }
}
