use std::array::from_fn;

use fastrand::Rng;

use super::simd::Level;
use super::{BATCH, Pattern, TupleMerge, Winners, and};

#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Masked([u32; 2], [u32; 2]);

impl Pattern<2> for Masked {
    fn mask(&self) -> [u32; 2] {
        self.1
    }

    fn value(&self) -> [u32; 2] {
        self.0
    }

    fn matches(&self, key: &[u32; 2]) -> bool {
        and(key, &self.1) == self.0
    }
}

fn masked(dice: &mut Rng, mask: [u32; 2]) -> Masked {
    Masked(and(&from_fn(|_| dice.u32(..)), &mask), mask)
}

#[test]
fn every_instruction_set_agrees_with_a_scan_for_any_masks() {
    for seed in 0..24 {
        let mut dice = Rng::with_seed(seed);
        // Few bits make rules overlap and repeat, and few masks make few tables.
        let bits = [0xf, 0x3ff, u32::MAX][seed as usize % 3];
        let masks: Vec<_> =
            (0..[1, 5, 900][seed as usize / 8]).map(|_| from_fn(|_| dice.u32(..) & bits)).collect();
        let (mut set, mut rules) = (TupleMerge::default(), Vec::<(Masked, u64, u32)>::new());
        for id in 0..2000 {
            if !rules.is_empty() && dice.u8(..10) < if id < 1200 { 2 } else { 9 } {
                let (pattern, rank, _) = rules.swap_remove(dice.usize(..rules.len()));
                set.remove(pattern, rank);
            } else {
                let mask = masks[dice.usize(..masks.len())];
                let rule = (masked(&mut dice, mask), dice.u64(..4) << 32 | u64::from(id), id);
                set.insert(rule.0, rule.1, rule.2);
                rules.push(rule);
            }
            if id % 23 == 0 {
                check(&mut set, &rules, &mut dice);
            }
        }
    }
}

fn check(set: &mut TupleMerge<Masked, 2>, rules: &[(Masked, u64, u32)], dice: &mut Rng) {
    let keys: [_; BATCH] = from_fn(|_| {
        let Masked(value, mask) =
            rules.get(dice.usize(..=rules.len())).map_or_else(Masked::default, |rule| rule.0);
        from_fn(|word| value[word] | dice.u32(..) & !mask[word])
    });
    let best = keys.map(|key| {
        rules.iter().filter(|rule| rule.0.matches(&key)).map(|&(_, rank, id)| (rank, id)).min()
    });
    assert_eq!(keys.map(|key| set.find(&key)), best);
    let len = dice.usize(..=2 * BATCH).min(BATCH);
    let ids = from_fn(|row| best[row].filter(|_| row < len).map_or(Winners::NONE, |(_, id)| id));
    for level in Level::available() {
        set.level = level;
        let mut winners = Winners::default();
        set.search(&keys, len, &mut winners);
        assert_eq!(winners.ids(), ids, "{level:?}");
        let mut alone = [Winners::NONE; BATCH];
        set.search_alone(&keys, len, &mut alone);
        assert_eq!(alone, ids, "{level:?}");
    }
}

#[test]
fn prefixes_of_many_lengths_share_a_few_tables() {
    let (mut dice, mut set) = (Rng::with_seed(0), TupleMerge::default());
    for id in 0..5000 {
        let mask = from_fn(|_| u32::MAX << dice.u32(..=24));
        set.insert(masked(&mut dice, mask), id.into(), id);
        assert!(set.tables() <= 12, "{} tables for {id} rules", set.tables());
    }
}
