//! Random operations, on a table and on a naive map.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{Hash, Hasher};
use std::time::Duration;

use fastrand::Rng;
use pollmode_lookup::{FlowTable, FlowTableFull};

use crate::{START, TIMEOUT};

/// Each two share a hash, so that equal tags in a bucket are common.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Key(usize);

impl Hash for Key {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        hasher.write_usize(self.0 / 2);
    }
}

#[derive(Default)]
struct Naive {
    capacity: usize,
    now: Duration,
    /// Each value, with its deadline.
    live: BTreeMap<Key, (u64, Duration)>,
    unreported: BTreeSet<(Key, u64)>,
}

impl Naive {
    fn advance(&mut self, by: Duration) {
        self.now += by;
        let expired = self.live.extract_if(.., |_, (_, deadline)| *deadline <= self.now);
        self.unreported.extend(expired.map(|(key, (value, _))| (key, value)));
    }

    fn peek(&self, key: Key) -> Option<u64> {
        self.live.get(&key).map(|&(value, _)| value)
    }

    fn refresh(&mut self, key: Key) -> Option<u64> {
        let (value, deadline) = self.live.get_mut(&key)?;
        *deadline = (self.now + TIMEOUT).max(*deadline);
        Some(*value)
    }

    fn insert(&mut self, key: Key, value: u64) -> Result<Option<u64>, FlowTableFull> {
        let old = self.refresh(key);
        if old.is_none() && self.live.len() == self.capacity {
            return Err(FlowTableFull);
        }
        self.live.entry(key).or_insert((value, self.now + TIMEOUT)).0 = value;
        Ok(old)
    }

    fn remove(&mut self, key: Key) -> Option<u64> {
        self.live.remove(&key).map(|(value, _)| value)
    }
}

fn use_a_burst(table: &mut FlowTable<Key, u64>, naive: &mut Naive, keys: &[Key], random: &mut Rng) {
    let mut found = table.lookup(keys.iter().copied(), naive.now);
    for _ in 0..2 * keys.len() {
        let (position, value) = (random.usize(..keys.len()), random.u64(..));
        let key = keys[position];
        match random.u8(..9) {
            0 => assert_eq!(found.peek(position).copied(), naive.peek(key)),
            1 => assert_eq!(found.get_mut(position).copied(), naive.refresh(key)),
            2 => assert_eq!(found.remove(position), naive.remove(key)),
            3 => {
                let timeout = TIMEOUT * random.u32(1..8) / 4;
                found.expire_after(position, timeout);
                naive.live.entry(key).and_modify(|entry| entry.1 = naive.now + timeout);
            }
            4..7 => assert_eq!(found.insert(position, value), naive.insert(key, value)),
            _ => {
                let kept = naive.peek(key).unwrap_or(value);
                let expected = naive.insert(key, kept).map(|_| kept);
                assert_eq!(found.get_or_insert(position, value).copied(), expected);
            }
        }
    }
}

fn use_one_key(table: &mut FlowTable<Key, u64>, naive: &mut Naive, key: Key, random: &mut Rng) {
    let (now, value) = (naive.now, random.u64(..));
    match random.u8(..4) {
        0 => assert_eq!(table.peek(&key, now).copied(), naive.peek(key)),
        1 => assert_eq!(table.get_mut(&key, now).copied(), naive.refresh(key)),
        2 => assert_eq!(table.remove(&key, now), naive.remove(key)),
        _ => assert_eq!(table.insert(key, value, now), naive.insert(key, value)),
    }
}

/// Returns in how many rounds the table was full.
fn run(seed: u64, capacity: usize) -> usize {
    println!("seed {seed}, capacity {capacity}");
    let (mut random, mut times_full) = (Rng::with_seed(seed), 0);
    let mut table = FlowTable::new(capacity, TIMEOUT).unwrap();
    let mut naive = Naive { capacity, now: START, ..Naive::default() };
    for round in 1..=1000 {
        let keys: Vec<_> =
            (0..random.usize(1..64)).map(|_| Key(random.usize(..3 * capacity))).collect();
        use_a_burst(&mut table, &mut naive, &keys, &mut random);
        use_one_key(&mut table, &mut naive, keys[0], &mut random);
        times_full += usize::from(naive.live.len() == capacity);

        let step = if random.u8(..200) == 0 { TIMEOUT } else { TIMEOUT / 200 * random.u32(..3) };
        naive.advance(step);
        // A small table is searched whole by each insertion, so its answers are exact even if it is seldom swept.
        let (calls, is_swept) = (capacity / 100 + 2, capacity > 150 || round % 8 == 0);
        for _ in (0..calls).filter(|_| is_swept) {
            table.expire(naive.now).for_each(|flow| assert!(naive.unreported.remove(&flow)));
        }
        assert!(!is_swept || naive.unreported.is_empty() && table.len() == naive.live.len());

        if round % 50 == 0 {
            table.iter_mut(naive.now).for_each(|(_, value)| *value ^= 1);
            naive.live.values_mut().for_each(|(value, _)| *value ^= 1);
            let mut flows: Vec<_> =
                table.iter(naive.now).map(|(&key, &value)| (key, value)).collect();
            flows.sort_unstable();
            assert!(
                flows.into_iter().eq(naive.live.iter().map(|(&key, &(value, _))| (key, value)))
            );
        }
        if round == 500 {
            table.clear();
            naive = Naive { capacity, now: naive.now, ..Naive::default() };
        }
    }
    times_full
}

#[test]
fn it_answers_as_a_naive_map_does() {
    for capacity in [1, 2, 17, 150, 600, 2000] {
        assert!((0..8).map(|seed| run(seed, capacity)).sum::<usize>() > 100);
    }
}
