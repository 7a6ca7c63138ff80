//! Several filters, run over a batch of packets at once.
//!
//! A set of packets is a bit for each. A field is read once for all the filters, a test is made for the whole batch with
//! vector instructions, and no branch depends on a single packet.

use std::sync::Arc;

use pollmode_mbuf::Mbuf;
use wide::i32x4;

use super::bpf::{Comparison, Operation};
use super::graph::{Builder, Graph, Id, REFUSED, SELECTED, Test, Value};
use super::{Filter, Test as Kind};
use crate::flow::key::Key;

/// The most packets that a [`FilterSet`] takes at a time.
pub const BATCH: usize = u32::BITS as usize;

type Words = [u32; BATCH];

/// Filters that are applied to the same packets. A clone shares what was compiled.
#[derive(Clone)]
pub struct FilterSet {
    compiled: Arc<Compiled>,
    columns: Vec<Column>,
    outcomes: Vec<Outcome>,
    /// For each node of the graph that is being run, the packets that have reached it. It is all zeros in between.
    arrived: Vec<u32>,
    /// The number of the batch. What was worked out for an earlier one is stale.
    round: u64,
    keys: Box<[Option<Key>; BATCH]>,
}

struct Compiled {
    /// A filter without a graph is run for each packet.
    filters: Vec<(Filter, Option<Graph>)>,
    values: Vec<Value>,
    tests: Vec<Test>,
}

/// One value of each packet.
#[derive(Clone, Default)]
#[repr(C, align(64))]
struct Column {
    words: Words,
    /// The packets that have it.
    present: u32,
    round: u64,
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
    frames: [&'a [u8]; BATCH],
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
        let column = |value: &Value| match *value {
            Value::Constant(number) => {
                Column { words: [number; BATCH], present: u32::MAX, round: u64::MAX }
            }
            _ => Column::default(),
        };
        let nodes = filters.iter().filter_map(|(_, graph)| Some(graph.as_ref()?.nodes.len())).max();
        Self {
            columns: values.iter().map(column).collect(),
            outcomes: vec![Outcome::default(); tests.len()],
            arrived: vec![0; usize::from(SELECTED) + 1 + nodes.unwrap_or(0)],
            round: 0,
            keys: Box::new([None; BATCH]),
            compiled: Arc::new(Compiled { filters, values, tests }),
        }
    }

    /// Begins with up to [`BATCH`] `packets`, whose headers have been gathered.
    #[inline]
    pub fn on<'a>(&'a mut self, packets: &'a [Mbuf]) -> Selector<'a> {
        self.round += 1;
        // Lanes beyond the batch repeat its first frame, so that they take the branches that a packet does.
        let (mut frames, mut chained) = ([packets.first().map_or(&[][..], Mbuf::data); BATCH], 0);
        for (nth, packet) in (0..BATCH).zip(packets) {
            frames[nth] = packet.data();
            chained |= u32::from(packet.is_chained()) << nth;
        }
        Selector { set: self, packets, frames, chained, keyed: 0 }
    }
}

impl Selector<'_> {
    /// Those of the packets `among` that the `nth` filter selects.
    pub fn select(&mut self, nth: usize, among: u32) -> u32 {
        let FilterSet { compiled, columns, outcomes, arrived, round, keys } = &mut *self.set;
        let (filter, graph) = &compiled.filters[nth];
        let Some(graph) = graph else {
            let Kind::Pattern(pattern) = &filter.test else {
                return retain(among, |nth| filter.passes(&self.packets[nth]));
            };
            for nth in bits(among & !self.keyed) {
                let mut key = Key::default();
                keys[nth] = key.read(self.frames[nth], None).then_some(key);
            }
            self.keyed |= among;
            return retain(among, |nth| {
                keys[nth].as_ref().is_some_and(|key| pattern.passes_key(key, self.frames[nth]))
            });
        };
        let mut reader = Reader {
            values: &compiled.values,
            columns,
            round: *round,
            packets: self.packets,
            frames: &self.frames,
        };
        arrived[usize::from(graph.start)] = among & !self.chained;
        for node in &graph.nodes {
            let here = std::mem::take(&mut arrived[usize::from(node.id)]);
            if here == 0 {
                continue;
            }
            let outcome = &mut outcomes[usize::from(node.test)];
            if outcome.round != *round {
                *outcome = Outcome {
                    packets: reader.test(compiled.tests[usize::from(node.test)]),
                    round: *round,
                };
            }
            for (next, packets) in node.next.into_iter().zip(outcome.packets) {
                arrived[usize::from(next)] |= here & packets;
            }
        }
        arrived[usize::from(REFUSED)] = 0;
        std::mem::take(&mut arrived[usize::from(SELECTED)])
            | retain(among & self.chained, |nth| filter.passes(&self.packets[nth]))
    }
}

/// Works out the values of one batch, each when it is first needed.
struct Reader<'a> {
    values: &'a [Value],
    columns: &'a mut [Column],
    round: u64,
    packets: &'a [Mbuf],
    frames: &'a [&'a [u8]; BATCH],
}

impl Reader<'_> {
    #[inline(never)]
    fn test(&mut self, (comparison, left, right): Test) -> [u32; 2] {
        self.need(left);
        self.need(right);
        let (left, right) = (&self.columns[usize::from(left)], &self.columns[usize::from(right)]);
        // With its top bit flipped, an unsigned number has the order of a signed one.
        let flip = |words: i32x4| words ^ i32x4::splat(i32::MIN);
        let holds = match comparison {
            Comparison::Equal => compare(left, right, i32x4::simd_eq),
            Comparison::Greater => {
                compare(left, right, |left, right| flip(left).simd_gt(flip(right)))
            }
            Comparison::AtLeast => {
                !compare(left, right, |left, right| flip(right).simd_gt(flip(left)))
            }
            Comparison::SharesBits => {
                !compare(left, right, |left, right| (left & right).simd_eq(i32x4::ZERO))
            }
        };
        [!holds, holds].map(|packets| packets & left.present & right.present)
    }

    #[inline(always)]
    fn need(&mut self, value: Id) {
        if self.columns[usize::from(value)].round < self.round {
            self.work_out(value);
        }
    }

    #[inline(never)]
    fn work_out(&mut self, id: Id) {
        let value = self.values[usize::from(id)];
        value.operands().for_each(|operand| self.need(operand));
        // A value comes after those that it is made from.
        let (earlier, [column, ..]) = self.columns.split_at_mut(id.into()) else { return };
        let (words, frames) = (&mut column.words, self.frames);
        column.round = self.round;
        column.present = match value {
            Value::Constant(_) => u32::MAX,
            Value::Length => {
                words
                    .iter_mut()
                    .zip(self.packets)
                    .for_each(|(word, packet)| *word = packet.wire_len() as u32);
                u32::MAX
            }
            Value::Load { size, base: None, offset } => {
                load(words, frames, size, |_| offset as usize)
            }
            Value::Load { size, base: Some(base), offset } => {
                let base = &earlier[usize::from(base)];
                base.present
                    & load(words, frames, size, |nth| base.words[nth] as usize + offset as usize)
            }
            Value::Computed(operation, left, right) => {
                let shift = if let Value::Constant(count @ ..32) = self.values[usize::from(right)] {
                    Some(count)
                } else {
                    None
                };
                let (left, right) = (&earlier[usize::from(left)], &earlier[usize::from(right)]);
                // The usual operations have loops of their own, which the compiler turns into vector code.
                let present = match (operation, shift) {
                    (Operation::And, _) => {
                        fill(words, |nth| Some(left.words[nth] & right.words[nth]))
                    }
                    (Operation::ShiftLeft, Some(count)) => {
                        fill(words, |nth| Some(left.words[nth] << count))
                    }
                    _ => fill(words, |nth| operation.apply(left.words[nth], right.words[nth])),
                };
                present & left.present & right.present
            }
        };
    }
}

/// Returns the packets that have the bytes.
#[inline(always)]
fn load(
    words: &mut Words,
    frames: &[&[u8]; BATCH],
    size: u8,
    offset: impl Fn(usize) -> usize,
) -> u32 {
    fn at<const N: usize>(frame: &[u8], offset: usize) -> Option<[u8; N]> {
        frame.get(offset..offset + N)?.try_into().ok()
    }
    match size {
        1 => fill(words, |nth| frames[nth].get(offset(nth)).map(|&byte| byte.into())),
        2 => fill(words, |nth| {
            at(frames[nth], offset(nth)).map(|bytes| u16::from_be_bytes(bytes).into())
        }),
        _ => fill(words, |nth| at(frames[nth], offset(nth)).map(u32::from_be_bytes)),
    }
}

/// Returns the packets for which `word_of` has a word.
#[inline(always)]
fn fill(words: &mut Words, word_of: impl Fn(usize) -> Option<u32>) -> u32 {
    let mut present = u32::MAX;
    for (nth, word) in words.iter_mut().enumerate() {
        if let Some(found) = word_of(nth) {
            *word = found;
        } else {
            std::hint::cold_path();
            present &= !(1 << nth);
        }
    }
    present
}

#[inline(always)]
fn compare(left: &Column, right: &Column, holds: impl Fn(i32x4, i32x4) -> i32x4) -> u32 {
    let vector = |column: &Column, nth: usize| {
        i32x4::from_array(column.words.as_chunks().0[nth].map(u32::cast_signed))
    };
    (0..BATCH / 4).fold(0, |all, nth| {
        all | holds(vector(left, nth), vector(right, nth)).to_bitmask() << (4 * nth)
    })
}

/// The positions of the bits that are set.
fn bits(mut set: u32) -> impl Iterator<Item = usize> {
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
