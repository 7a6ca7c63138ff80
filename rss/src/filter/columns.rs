//! The values that filters read from a batch, each as a column with a word for each packet, and the tests of them.

use pollmode_mbuf::Mbuf;
use wide::{i32x4, i32x8};

use super::bpf::{Comparison, Operation};
use super::graph::{Id, Test, Value};
use super::set::{BATCH, bits};

type Words = [u32; BATCH];

/// A window has so many words of each frame. The first begins where the fields of IP are aligned, and ends after the
/// ports of IPv4.
const WINDOW_WORDS: usize = 8;
const WINDOW_LEN: usize = 4 * WINDOW_WORDS;
const FIRST_WINDOW: usize = 10;

/// What was worked out for the batch whose number is `round`. For any other it is stale.
#[derive(Clone)]
pub(super) struct Columns {
    by_id: Vec<Column>,
    windows: Box<[Window; 2]>,
    pub(super) round: u64,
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

/// A part of each frame, transposed, so that a field of all the packets takes a few vector instructions.
#[derive(Clone, Default)]
#[repr(C, align(64))]
struct Window {
    /// The bytes of each word are in the frame's order, from the lowest.
    words: [Words; WINDOW_WORDS],
    /// The packets that have all of it.
    present: u32,
    round: u64,
}

/// The batch, and the values that are known by their ids.
pub(super) struct Batch<'a> {
    pub(super) packets: &'a [Mbuf],
    pub(super) values: &'a [Value],
}

impl Columns {
    pub(super) fn new(values: &[Value]) -> Self {
        let column = |value: &Value| match *value {
            Value::Constant(number) => {
                Column { words: [number; BATCH], present: u32::MAX, round: u64::MAX }
            }
            _ => Column::default(),
        };
        Self { by_id: values.iter().map(column).collect(), windows: Box::default(), round: 0 }
    }

    /// The packets for which a test fails, and those for which it holds. `lead` is one that has come to it.
    #[inline(never)]
    pub(super) fn test(&mut self, batch: &Batch<'_>, test: Test, lead: usize) -> [u32; 2] {
        let (comparison, left, right) = test;
        self.need(batch, left, lead);
        self.need(batch, right, lead);
        let (left, right) = (&self.by_id[usize::from(left)], &self.by_id[usize::from(right)]);
        let vectors = |nth| [left, right].map(|column| vector(&column.words, nth));
        // With its top bit flipped, an unsigned number has the order of a signed one.
        let flipped = |nth| vectors(nth).map(|words| words ^ i32x8::splat(i32::MIN));
        let holds = match comparison {
            Comparison::Equal => set_of(vectors, i32x8::simd_eq),
            Comparison::Greater => set_of(flipped, i32x8::simd_gt),
            Comparison::AtLeast => !set_of(flipped, i32x8::simd_lt),
            Comparison::SharesBits => {
                !set_of(vectors, |left, right| (left & right).simd_eq(i32x8::ZERO))
            }
        };
        [!holds, holds].map(|packets| packets & left.present & right.present)
    }

    #[inline(always)]
    fn need(&mut self, batch: &Batch<'_>, value: Id, lead: usize) {
        if self.by_id[usize::from(value)].round < self.round {
            self.work_out(batch, value, lead);
        }
    }

    #[inline(never)]
    fn work_out(&mut self, batch: &Batch<'_>, id: Id, lead: usize) {
        let value = batch.values[usize::from(id)];
        value.operands().for_each(|operand| self.need(batch, operand, lead));
        // A value comes after those that it is made from.
        let (earlier, [column, ..]) = self.by_id.split_at_mut(id.into()) else { return };
        let (words, packets) = (&mut column.words, batch.packets);
        column.round = self.round;
        column.present = match value {
            Value::Constant(_) => u32::MAX,
            Value::Length => {
                words.iter_mut().zip(packets).for_each(|(word, it)| *word = it.wire_len() as u32);
                u32::MAX
            }
            Value::Load { size, base, offset } => {
                let base = base.map(|base| &earlier[usize::from(base)]);
                let at = |nth: usize| base.map_or(0, |it| it.words[nth] as usize) + offset as usize;
                // Nearly always, the packets that come to a test have their headers where the lead has.
                let alike = base.map_or(u32::MAX, |Column { words, .. }| {
                    let lead = i32x8::splat(words[lead % BATCH].cast_signed());
                    set_of(|nth| [vector(words, nth), lead], i32x8::simd_eq)
                });
                let place = (at(lead % BATCH), usize::from(size));
                let read = alike & read_all(&mut self.windows, self.round, packets, place, words);
                let others = !read & ((1_u64 << packets.len()) - 1) as u32;
                let present = bits(others).fold(read, |present, nth| {
                    let field = packets[nth].data().get(at(nth)..at(nth) + usize::from(size));
                    let add = |word, &byte| word << 8 | u32::from(byte);
                    words[nth] = field.unwrap_or_default().iter().fold(0, add);
                    present | u32::from(field.is_some()) << nth
                });
                present & base.map_or(u32::MAX, |base| base.present)
            }
            Value::Computed(operation, left, right) => {
                let shift = match batch.values[usize::from(right)] {
                    Value::Constant(count @ ..32) => Some(count),
                    _ => None,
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

/// Reads a field of all the packets, if it lies within one word of a window. Returns those that it has read.
#[inline(always)]
fn read_all(
    windows: &mut [Window; 2],
    round: u64,
    packets: &[Mbuf],
    (offset, size): (usize, usize),
    words: &mut Words,
) -> u32 {
    let within = offset.wrapping_sub(FIRST_WINDOW);
    let window = windows.get_mut(within / WINDOW_LEN).filter(|_| within % 4 + size <= 4);
    let Some(window) = window else { return 0 };
    if std::mem::replace(&mut window.round, round) != round {
        window.read(packets, offset - within % WINDOW_LEN);
    }
    let (source, shift) = (&window.words[within / 4 % WINDOW_WORDS], 8 * (within % 4));
    match size {
        1 => fill(words, |nth| Some(source[nth] >> shift & 0xff)),
        2 => fill(words, |nth| {
            Some((source[nth] >> shift & 0xff) << 8 | source[nth] >> shift >> 8 & 0xff)
        }),
        _ => fill(words, |nth| Some(source[nth].swap_bytes())),
    };
    window.present
}

impl Window {
    #[inline(never)]
    fn read(&mut self, packets: &[Mbuf], start: usize) {
        let mut present = u32::MAX;
        for first in (0..BATCH).step_by(4) {
            let rows: [&[u8; WINDOW_LEN]; 4] = std::array::from_fn(|nth| {
                let row =
                    packets.get(first + nth).and_then(|it| it.data().get(start..)?.first_chunk());
                row.unwrap_or_else(|| {
                    std::hint::cold_path();
                    present &= !(1 << (first + nth));
                    &[0; WINDOW_LEN]
                })
            });
            for (half, columns) in self.words.as_chunks_mut::<4>().0.iter_mut().enumerate() {
                let word = |row: &[u8; WINDOW_LEN], nth| {
                    i32::from_le_bytes(row.as_chunks().0[4 * half + nth])
                };
                let rows =
                    rows.map(|row| i32x4::from_array(std::array::from_fn(|nth| word(row, nth))));
                for (column, words) in columns.iter_mut().zip(i32x4::transpose(rows)) {
                    column[first..first + 4]
                        .copy_from_slice(&words.to_array().map(i32::cast_unsigned));
                }
            }
        }
        self.present = present;
    }
}

/// Returns the packets for which `word_of` has a word.
#[inline(always)]
fn fill(words: &mut Words, word_of: impl Fn(usize) -> Option<u32>) -> u32 {
    let (mut present, mut found) = (u32::MAX, [0; BATCH]);
    for (nth, word) in found.iter_mut().enumerate() {
        if let Some(own) = word_of(nth) {
            *word = own;
        } else {
            std::hint::cold_path();
            present &= !(1 << nth);
        }
    }
    *words = found;
    present
}

#[inline(always)]
fn vector(words: &Words, nth: usize) -> i32x8 {
    i32x8::from_array(words.as_chunks().0[nth].map(u32::cast_signed))
}

/// The packets for which `holds` does, of the two operands that `vectors` gives for each eight.
#[inline(always)]
fn set_of(vectors: impl Fn(usize) -> [i32x8; 2], holds: impl Fn(i32x8, i32x8) -> i32x8) -> u32 {
    (0..BATCH / 8).fold(0, |set, nth| {
        let [left, right] = vectors(nth);
        set | holds(left, right).to_bitmask() << (8 * nth)
    })
}
