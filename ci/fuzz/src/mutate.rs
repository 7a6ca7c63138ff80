//! Random changes that suit both text and binary formats.

use std::ops::Range;

use fastrand::Rng;

/// Numbers at the edges of their types, and characters that are awkward.
pub(crate) const EDGES: &[&str] = &[
    "",
    "0",
    "1",
    "-1",
    "255",
    "256",
    "65535",
    "65536",
    "4294967295",
    "4294967296",
    "18446744073709551615",
    "18446744073709551616",
    "0x",
    "0xffffffffffffffff",
    "1e308",
    "nan",
    "0-4294967295",
    "é",
    "\u{2028}",
    "\0",
];

pub(crate) fn is_gap(byte: u8) -> bool {
    b" \n,=\":[]".contains(&byte)
}

pub(crate) fn any_of(examples: &[Vec<u8>], dice: &mut Rng) -> Vec<u8> {
    let mut bytes = examples[dice.usize(..examples.len())].clone();
    for _ in 0..=dice.u8(..8).saturating_sub(4) {
        let other = &examples[dice.usize(..examples.len())];
        let at = dice.usize(..=bytes.len());
        let (one, len) = (at..bytes.len().min(at + 1), bytes.len());
        let (place, new) = match dice.u8(..8) {
            0 => (one, vec![dice.u8(..)]),
            1 => (one, vec![[0, 1, 0x7f, 0x80, 0xff][dice.usize(..5)]]),
            2 => (one.clone(), bytes[one].iter().map(|byte| byte ^ 1 << dice.u8(..8)).collect()),
            3 => (at..dice.usize(at..=len), Vec::new()),
            4 => (at..len, other[dice.usize(..=other.len())..].to_vec()),
            5 => (word_at(&bytes, at), EDGES[dice.usize(..EDGES.len())].into()),
            _ => (word_at(&bytes, at), other[word_at(other, dice.usize(..=other.len()))].to_vec()),
        };
        bytes.splice(place, new);
    }
    bytes
}

fn word_at(bytes: &[u8], at: usize) -> Range<usize> {
    let within = |byte: &&u8| !is_gap(**byte);
    at - bytes[..at].iter().rev().take_while(within).count()
        ..at + bytes[at..].iter().take_while(within).count()
}
