//! Finding the best of many rules with prefixes, ranges and priorities.

mod matches;
mod ranges;
mod rule;
pub mod tuple_merge;

use std::fmt;

pub use matches::Matches;
use pollmode_mbuf::MAX_BURST;
use pollmode_mbuf::header::FlowKey;
use ranges::{IPV4_WORDS, IPV6_WORDS, Ranges};
pub use rule::{ClassifierError, ClassifierRule, MAX_CLASSIFIER_RULES};
use tuple_merge::{BATCH, TupleMerge, Winners};

/// Rules with address prefixes, port ranges, a protocol and a priority, each with a value: an access control list.
///
/// ```
/// # use pollmode_lookup::{Classifier, ClassifierRule};
/// # use pollmode_mbuf::{Burst, Caches, Pool, PoolConfig, header::{Frame, protocol}};
/// # let (pool, mut caches, mut burst) = (Pool::new(PoolConfig::new(64))?, Caches::default(), Burst::new(32));
/// # let frame = Frame::udp("192.0.2.1:5000".parse()?, "10.0.0.2:53".parse()?, b"query");
/// # burst.push(caches.of(&pool).alloc_frame(&frame).ok_or("the pool is empty")?).unwrap();
/// let inbound = ClassifierRule::default().destination("10.0.0.0/8".parse()?);
/// let classifier = Classifier::new([
///     (inbound.clone().protocol(protocol::UDP).destination_ports(53..=53), "allow"),
///     (inbound.priority(1), "deny"),
/// ])?;
///
/// let matches = classifier.lookup(burst.parse().keys());
/// for packet in burst.parse().drain() {
///     assert_eq!(matches.get(packet.position()), Some(&"allow"));
/// }
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// Workers share one through a `Table`. To change it under traffic, publish a new one, or a changed clone.
///
/// Memory follows the number of rules, whatever they are. A key is looked up in a few hash tables, and compared with a
/// few rules in each. The exception is rules that differ only in overlapping port ranges, which are compared one by one.
#[derive(Clone)]
pub struct Classifier<T> {
    ipv4: TupleMerge<Ranges<IPV4_WORDS>, IPV4_WORDS>,
    ipv6: TupleMerge<Ranges<IPV6_WORDS>, IPV6_WORDS>,
    /// By id. They are apart from the rules, which a lookup does not read.
    values: Vec<Option<T>>,
    /// By id, with their ages.
    rules: Vec<(ClassifierRule, u32)>,
    free_ids: Vec<u32>,
    next_age: u32,
}

/// Names a rule of a [`Classifier`], and of the clones that are made while it has the rule.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RuleHandle {
    id: u32,
    age: u32,
}

impl<T> Default for Classifier<T> {
    fn default() -> Self {
        Self {
            ipv4: TupleMerge::default(),
            ipv6: TupleMerge::default(),
            values: Vec::new(),
            rules: Vec::new(),
            free_ids: Vec::new(),
            next_age: 0,
        }
    }
}

impl<T> Classifier<T> {
    /// A classifier of `rules`, the oldest first. This is faster than inserting them.
    pub fn new(
        rules: impl IntoIterator<Item = (ClassifierRule, T)>,
    ) -> Result<Self, ClassifierError> {
        let mut classifier = Self::default();
        for (position, (rule, value)) in rules.into_iter().enumerate() {
            let in_rule = |error| ClassifierError::InRule(position, Box::new(error));
            classifier.store(rule, value).map_err(in_rule)?;
        }
        classifier.rules.shrink_to_fit();
        classifier.values.shrink_to_fit();
        (classifier.ipv4, classifier.ipv6) = (classifier.build(), classifier.build());
        Ok(classifier)
    }

    /// Adds a rule, which loses to those of its priority that are there.
    pub fn insert(
        &mut self,
        rule: ClassifierRule,
        value: T,
    ) -> Result<RuleHandle, ClassifierError> {
        let handle @ RuleHandle { id, age } = self.store(rule, value)?;
        let rule = &self.rules[id as usize].0;
        Ranges::of(rule).into_iter().for_each(|v4| self.ipv4.insert(v4, rank(rule, age), id));
        Ranges::of(rule).into_iter().for_each(|v6| self.ipv6.insert(v6, rank(rule, age), id));
        Ok(handle)
    }

    /// Removes a rule, and returns its value if it was still there.
    pub fn remove(&mut self, RuleHandle { id, age }: RuleHandle) -> Option<T> {
        let (rule, _) = self.rules.get(id as usize).filter(|(_, stored)| *stored == age)?;
        let value = self.values[id as usize].take()?;
        Ranges::of(rule).into_iter().for_each(|v4| self.ipv4.remove(v4, rank(rule, age)));
        Ranges::of(rule).into_iter().for_each(|v6| self.ipv6.remove(v6, rank(rule, age)));
        self.free_ids.push(id);
        Some(value)
    }

    /// Finds the best rule for each of a burst's `keys`. No rule matches a frame that is not IP, or is malformed.
    ///
    /// # Panics
    /// If there are more keys than a burst can have, which is `MAX_BURST`.
    #[inline]
    pub fn lookup(&self, keys: &[FlowKey]) -> Matches<'_, T> {
        assert!(keys.len() <= MAX_BURST, "look up at most {MAX_BURST} keys at a time");
        let mut matches = Matches { values: &self.values, len: keys.len(), ids: [0; MAX_BURST] };
        for (keys, ids) in keys.chunks(BATCH).zip(matches.ids.as_chunks_mut().0) {
            let mut winners = Winners::default();
            search(&self.ipv4, FlowKey::IPV4, keys, &mut winners);
            search(&self.ipv6, FlowKey::IPV6, keys, &mut winners);
            *ids = winners.ids();
        }
        matches
    }

    /// Every rule with its handle and its value, in no particular order.
    pub fn iter(&self) -> impl Iterator<Item = (RuleHandle, &ClassifierRule, &T)> {
        (0..).zip(&self.rules).zip(&self.values).filter_map(|((id, (rule, age)), value)| {
            Some((RuleHandle { id, age: *age }, rule, value.as_ref()?))
        })
    }

    /// How many rules it has.
    pub fn len(&self) -> usize {
        self.rules.len() - self.free_ids.len()
    }

    /// Whether it has none.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The bytes that it has allocated, without any that its values own.
    pub fn memory(&self) -> usize {
        self.ipv4.memory()
            + self.ipv6.memory()
            + self.values.capacity() * size_of::<Option<T>>()
            + self.rules.capacity() * size_of::<(ClassifierRule, u32)>()
            + self.free_ids.capacity() * size_of::<u32>()
    }

    fn store(&mut self, rule: ClassifierRule, value: T) -> Result<RuleHandle, ClassifierError> {
        rule.check()?;
        if self.len() == MAX_CLASSIFIER_RULES {
            return Err(ClassifierError::Full);
        }
        let age = self.next_age;
        self.next_age = age.checked_add(1).ok_or(ClassifierError::TooManyInserts)?;
        let id = self.free_ids.pop().unwrap_or_else(|| {
            self.rules.push(Default::default());
            self.values.push(None);
            self.rules.len() as u32 - 1
        });
        (self.rules[id as usize], self.values[id as usize]) = ((rule, age), Some(value));
        Ok(RuleHandle { id, age })
    }

    fn build<const N: usize>(&self) -> TupleMerge<Ranges<N>, N> {
        let rules = self.iter().filter_map(|(RuleHandle { id, age }, rule, _)| {
            Some((Ranges::of(rule)?, rank(rule, age), id))
        });
        TupleMerge::new(rules.collect())
    }
}

fn rank(rule: &ClassifierRule, age: u32) -> u64 {
    u64::from(rule.priority) << 32 | u64::from(age)
}

#[inline]
fn search<'a, const N: usize>(
    rules: &'a TupleMerge<Ranges<N>, N>,
    family: u8,
    keys: &[FlowKey],
    winners: &mut Winners<'a>,
) {
    if !rules.is_empty() && keys.iter().any(|key| key.family == family) {
        let mut words = [[0; N]; BATCH];
        words.iter_mut().zip(keys).for_each(|(words, key)| *words = ranges::words(key));
        rules.search(&words, keys.len(), winners);
    }
}

impl<T> fmt::Debug for Classifier<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Classifier")
            .field("rules", &self.len())
            .field("ipv4_tables", &self.ipv4.tables())
            .field("ipv6_tables", &self.ipv6.tables())
            .finish_non_exhaustive()
    }
}
