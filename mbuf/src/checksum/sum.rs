//! Ones' complement addition.

use super::vector;

/// A running ones' complement sum over bytes that may come in pieces of any length.
#[derive(Clone, Copy, Debug, Default)]
pub struct Sum {
    /// In native byte order, which gives the same sum with its bytes swapped.
    total: u64,
    odd: bool,
}

impl Sum {
    /// The sum of `bytes`.
    #[inline]
    pub fn of(bytes: &[u8]) -> Self {
        Self::default().and(bytes)
    }

    /// The sum with `bytes` appended.
    #[inline]
    #[must_use]
    pub fn and(self, bytes: &[u8]) -> Self {
        let piece = fold(if bytes.len() < vector::MIN_VECTOR_LEN {
            scalar(bytes)
        } else {
            vector::sum(bytes)
        });
        // A piece that starts at an odd offset has every byte in the other half of its word.
        let piece = if self.odd { piece.swap_bytes() } else { piece };
        Self { total: self.total + u64::from(piece), odd: self.odd ^ (bytes.len() % 2 == 1) }
    }

    /// The sum with a zero appended if its length is odd, so that what is added next starts a word.
    #[inline]
    pub(crate) fn padded(self) -> Self {
        Self { odd: false, ..self }
    }

    /// The value for a checksum field. It is 0 if the bytes included a right checksum.
    #[inline]
    pub fn checksum(self) -> u16 {
        !u16::from_be(fold(self.total))
    }
}

/// The new value of `checksum` after a 16-bit field changes from `old` to `new` (RFC 1624).
#[inline]
pub fn update(checksum: u16, old: u16, new: u16) -> u16 {
    let add = |one: u16, other| {
        let (sum, carry) = one.overflowing_add(other);
        sum + u16::from(carry)
    };
    !add(!checksum, add(!old, new))
}

/// Likewise for a field of any even length.
#[inline]
pub(crate) fn adjust(checksum: u16, old: &[u8], new: &[u8]) -> u16 {
    update(checksum, !Sum::of(old).checksum(), !Sum::of(new).checksum())
}

/// What changes to fields at even offsets add to a sum.
#[derive(Clone, Copy)]
pub(crate) struct Change(u64);

impl Change {
    pub(crate) const NONE: Self = Self(0);

    #[inline(always)]
    pub(crate) fn of<const N: usize>(old: [u8; N], new: [u8; N]) -> Self {
        Self(scalar(&old.map(|byte| !byte)) + scalar(&new))
    }

    #[inline(always)]
    pub(crate) fn and(self, other: Self) -> Self {
        Self(self.0 + other.0)
    }

    /// The new value of `checksum`.
    #[inline(always)]
    pub(crate) fn apply(self, checksum: u16) -> u16 {
        !u16::from_be(fold(self.0 + u64::from((!checksum).to_be())))
    }
}

/// A number that folds to the sum of `bytes`.
#[inline]
pub(super) fn scalar(bytes: &[u8]) -> u64 {
    let (words, rest) = bytes.as_chunks::<4>();
    let (pairs, last) = rest.as_chunks::<2>();
    words.iter().map(|&word| u64::from(u32::from_ne_bytes(word))).sum::<u64>()
        + pairs.first().map_or(0, |&pair| u64::from(u16::from_ne_bytes(pair)))
        + last.first().map_or(0, |&byte| u64::from(u16::from_ne_bytes([byte, 0])))
}

#[inline]
pub(super) fn fold(sum: u64) -> u16 {
    // Adding a number to its own rotation leaves the sum of its halves, with carry, in the top half.
    let half = (sum.wrapping_add(sum.rotate_left(32)) >> 32) as u32;
    (half.wrapping_add(half.rotate_left(16)) >> 16) as u16
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn word_by_word(bytes: &[u8]) -> u16 {
        let mut sum = 0_u32;
        for pair in bytes.chunks(2) {
            sum += u32::from(pair[0]) << 8 | u32::from(*pair.get(1).unwrap_or(&0));
            sum = (sum & 0xffff) + (sum >> 16);
        }
        !(sum as u16)
    }

    #[test]
    fn gives_the_results_in_the_rfcs() {
        assert_eq!(Sum::of(&[0x00, 0x01, 0xf2, 0x03, 0xf4, 0xf5, 0xf6, 0xf7]).checksum(), !0xddf2);
        assert_eq!(update(0xdd2f, 0x5555, 0x3285), 0x0000);
    }

    proptest! {
        #[test]
        fn pieces_add_up_to_the_whole(
            pieces in prop::collection::vec(prop::collection::vec(any::<u8>(), 0..400), 0..6),
        ) {
            let sum = pieces.iter().fold(Sum::default(), |sum, piece| sum.and(piece));
            prop_assert_eq!(sum.checksum(), word_by_word(&pieces.concat()));
        }
    }
}
