//! Several filters, run over a batch of packets at once.
//!
//! A set of packets is a bit for each. A field is read once for all the filters, a test is made for the whole batch with
//! vector instructions, and no branch depends on a single packet.

use std::sync::Arc;

use pollmode_mbuf::{Flags, Mbuf};

use super::columns::{Batch, Columns};
use super::graph::{Builder, Graph, Id, REFUSED, SELECTED, Test, Value};
use super::{Filter, Test as Kind};
use crate::flow::key::Key;

/// The most packets that a [`FilterSet`] takes at a time.
pub const BATCH: usize = u32::BITS as usize;

/// Filters that are applied to the same packets. A clone shares what was compiled.
#[derive(Clone)]
pub struct FilterSet {
    compiled: Arc<Compiled>,
    columns: Columns,
    outcomes: Vec<Outcome>,
    /// The packets that a test has parted from the others, with the node at which they go on.
    waiting: [(Id, u32); BATCH],
    keys: Box<[Option<Key>; BATCH]>,
}

struct Compiled {
    /// A filter without a graph is run for each packet.
    filters: Vec<(Filter, Option<Graph>)>,
    values: Vec<Value>,
    tests: Vec<Test>,
}

#[derive(Clone, Copy, Default)]
struct Outcome {
    /// The packets for which a test fails, and those for which it holds.
    packets: [u32; 2],
    round: u64,
}

/// A [`FilterSet`] at work on one batch.
pub struct Selector<'a> {
    set: &'a mut FilterSet,
    packets: &'a [Mbuf],
    chained: u32,
    /// The packets whose keys have been read.
    keyed: u32,
}

impl FilterSet {
    /// A set of `filters`, which are then known by their positions.
    pub fn new(filters: impl IntoIterator<Item = Filter>) -> Self {
        let mut builder = Builder::default();
        let with_graph = |filter: Filter| match &filter.test {
            Kind::Program(program) => (filter.clone(), builder.add(program)),
            Kind::Pattern(_) => (filter, None),
        };
        let filters: Vec<_> = filters.into_iter().map(with_graph).collect();
        let (values, tests) = (builder.values.items, builder.tests.items);
        Self {
            columns: Columns::new(&values),
            outcomes: vec![Outcome::default(); tests.len()],
            waiting: [(REFUSED, 0); BATCH],
            keys: Box::new([None; BATCH]),
            compiled: Arc::new(Compiled { filters, values, tests }),
        }
    }

    /// Begins with up to [`BATCH`] `packets`, whose headers have been gathered.
    #[inline]
    pub fn on<'a>(&'a mut self, packets: &'a [Mbuf]) -> Selector<'a> {
        self.columns.round += 1;
        let flags = packets.iter().fold(Flags::empty(), |all, packet| all | packet.flags());
        let all =
            if flags.contains(Flags::CHAINED) { ((1_u64 << packets.len()) - 1) as u32 } else { 0 };
        let chained = retain(all, |nth| packets[nth].is_chained());
        Selector { set: self, packets, chained, keyed: 0 }
    }
}

impl Selector<'_> {
    /// Those of the packets `among` that the `nth` filter selects.
    pub fn select(&mut self, nth: usize, among: u32) -> u32 {
        let FilterSet { compiled, columns, outcomes, waiting, keys } = &mut *self.set;
        let (filter, graph) = &compiled.filters[nth];
        let Some(graph) = graph else {
            let Kind::Pattern(pattern) = &filter.test else {
                return retain(among, |nth| filter.passes(&self.packets[nth]));
            };
            for nth in bits(among & !self.keyed) {
                let mut key = Key::default();
                keys[nth] = key.read(self.packets[nth].data(), None).then_some(key);
            }
            self.keyed |= among;
            return retain(among, |nth| {
                keys[nth]
                    .as_ref()
                    .is_some_and(|key| pattern.passes_key(key, self.packets[nth].data()))
            });
        };
        let (batch, round) =
            (Batch { packets: self.packets, values: &compiled.values }, columns.round);
        // The packets go through the graph together until a test parts them.
        let (mut selected, mut parted) = (0, 0);
        let (mut id, mut here) = (graph.start, among & !self.chained);
        loop {
            while here != 0 && id > SELECTED {
                let node = graph.nodes[usize::from(id)];
                let outcome = &mut outcomes[usize::from(node.test)];
                if outcome.round != round {
                    let (test, lead) =
                        (compiled.tests[usize::from(node.test)], here.trailing_zeros());
                    let packets = columns.test(&batch, test, lead as usize);
                    *outcome = Outcome { packets, round };
                }
                let [failed, passed] = outcome.packets.map(|packets| packets & here);
                // The packets that reach an end need no turn of their own.
                match node.next {
                    [end @ (REFUSED | SELECTED), next] => {
                        selected |= if end == SELECTED { failed } else { 0 };
                        (id, here) = (next, passed);
                    }
                    [next, end @ (REFUSED | SELECTED)] => {
                        selected |= if end == SELECTED { passed } else { 0 };
                        (id, here) = (next, failed);
                    }
                    [next, _] if passed == 0 => (id, here) = (next, failed),
                    [later, next] => {
                        waiting[parted % BATCH] = (later, failed);
                        parted += usize::from(failed != 0);
                        (id, here) = (next, passed);
                    }
                }
            }
            selected |= if id == SELECTED { here } else { 0 };
            let Some(last) = parted.checked_sub(1) else { break };
            ((id, here), parted) = (waiting[last % BATCH], last);
        }
        selected | retain(among & self.chained, |nth| filter.passes(&self.packets[nth]))
    }
}

/// The positions of the bits that are set.
#[inline(always)]
pub fn bits(mut set: u32) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lowest = (set != 0).then(|| set.trailing_zeros() as usize % BATCH);
        set &= set.wrapping_sub(1);
        lowest
    })
}

#[inline]
fn retain(among: u32, passes: impl Fn(usize) -> bool) -> u32 {
    bits(among).fold(0, |kept, nth| kept | u32::from(passes(nth)) << nth)
}
