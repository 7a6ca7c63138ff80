//! The keyed hash. It is universal: keys that were chosen without its secrets are unlikely to collide.

#[cfg(target_arch = "x86_64")]
mod aes;
mod nh;

use std::hash::{BuildHasher, Hash, Hasher, RandomState};

const BLOCK: usize = 16;
/// The bounds hold for keys of this many bytes. A longer one is hashed in pieces, each beginning with the last hash.
const PIECE: usize = 128;

type Block = [u8; BLOCK];

/// A hash with secrets of its own.
pub struct KeyedHash {
    /// This is faster, where the CPU has it.
    #[cfg(target_arch = "x86_64")]
    aes: Option<Box<aes::Aes>>,
    nh: nh::Nh,
}

fn secret() -> u128 {
    // This is SipHash, under a key from the operating system that differs for each call.
    let source = RandomState::new();
    u128::from(source.hash_one(0)) << 64 | u128::from(source.hash_one(1))
}

impl KeyedHash {
    /// One with new secrets.
    pub fn random() -> Self {
        Self {
            #[cfg(target_arch = "x86_64")]
            aes: aes::Aes::random().map(Box::new),
            nh: nh::Nh::random(),
        }
    }

    /// The hash of `key`. Its high bits are the best.
    #[inline(always)]
    pub fn of(&self, key: &impl Hash) -> u64 {
        let mut message = Message { hash: self, bytes: [0; PIECE], len: 0 };
        key.hash(&mut message);
        message.finish()
    }
}

/// The bytes of a key. For one of a fixed size, the compiler keeps them in registers.
struct Message<'a> {
    hash: &'a KeyedHash,
    bytes: [u8; PIECE],
    len: usize,
}

impl Message<'_> {
    #[cold]
    fn write_in_pieces(&mut self, bytes: &[u8]) {
        for &byte in bytes {
            if self.len == PIECE {
                let so_far = self.finish().to_le_bytes();
                (self.bytes, self.len) = ([0; PIECE], so_far.len());
                self.bytes[..self.len].copy_from_slice(&so_far);
            }
            self.bytes[self.len] = byte;
            self.len += 1;
        }
    }
}

impl Hasher for Message<'_> {
    #[inline(always)]
    fn write(&mut self, bytes: &[u8]) {
        match self.bytes.get_mut(self.len..self.len + bytes.len()) {
            Some(room) => {
                room.copy_from_slice(bytes);
                self.len += bytes.len();
            }
            None => self.write_in_pieces(bytes),
        }
    }

    #[inline(always)]
    fn finish(&self) -> u64 {
        let blocks = &self.bytes.as_chunks().0[..self.len.div_ceil(BLOCK)];
        #[cfg(target_arch = "x86_64")]
        if let Some(aes) = &self.hash.aes {
            return mixed(aes.of(blocks, self.len));
        }
        mixed(self.hash.nh.of(blocks, self.len))
    }
}

/// A fixed permutation. Both hashes are linear over a key's blocks, so keys in a grid would get buckets in a grid.
#[inline(always)]
fn mixed(hash: u64) -> u64 {
    // The multiplier is 2⁶⁴ over the golden ratio.
    (hash ^ hash >> 32).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;
    use std::net::{IpAddr, Ipv6Addr};

    use pollmode_mbuf::header::{FiveTuple, FlowKey, MacAddr};

    use super::*;

    const KEYS: u16 = 1 << 14;

    /// No two hashes are equal, and the bits that choose the bucket and the tag are as even as random ones.
    #[track_caller]
    fn assert_spread_by<K: Hash>(hash: &KeyedHash, key: impl Fn(u16) -> K) {
        let hashes: HashSet<_> = (0..KEYS).map(|number| hash.of(&key(number))).collect();
        assert_eq!(hashes.len(), KEYS.into());
        for shift in [54, 44, 22, 16] {
            let mut counts = [0; 1024];
            hashes.iter().for_each(|hash| counts[(hash >> shift) as usize % 1024] += 1);
            let chi_squared =
                counts.iter().map(|count| (count - 16) * (count - 16)).sum::<i32>() / 16;
            // Its mean is 1023, and its standard deviation 45.
            assert!((700..1400).contains(&chi_squared), "{chi_squared} from bit {shift}");
        }
    }

    #[track_caller]
    fn assert_spread<K: Hash>(key: impl Fn(u16) -> K) {
        assert_spread_by(&KeyedHash::random(), &key);
        #[cfg(target_arch = "x86_64")]
        assert_spread_by(&KeyedHash { aes: None, nh: nh::Nh::random() }, &key);
    }

    #[test]
    fn keys_that_count_up_at_any_bit_are_spread() {
        for word in 0..5 {
            for shift in 0..=50 {
                assert_spread(|number| {
                    let mut words = [0; 5];
                    words[word] = u64::from(number) << shift;
                    <[u64; 5] as Into<(_, _, _, _, _)>>::into(words)
                });
            }
        }
    }

    #[test]
    fn five_tuples_whose_fields_move_together_are_spread() {
        let v4 = |number| IpAddr::from((0x0a00_0000 | u32::from(number)).to_be_bytes());
        let v6 = |number| IpAddr::from(Ipv6Addr::from([number; 8]));
        let flow = |source: (IpAddr, u16), destination: (IpAddr, u16)| {
            FlowKey::from(FiveTuple {
                source: source.into(),
                destination: destination.into(),
                protocol: 6,
            })
        };
        assert_spread(|number| flow((v4(1), number), (v4(2), 80)));
        assert_spread(|number| flow((v4(number), number), (v4(number), number)));
        assert_spread(|number| flow((v4(number), number), (v4(KEYS - number), KEYS - number)));
        assert_spread(|number| flow((v4(number >> 7), 1), (v4(number & 127), 1)));
        assert_spread(|number| flow((v6(number), 1), (v6(!number), 1)));
    }

    #[test]
    fn keys_of_other_shapes_and_lengths_are_spread() {
        assert_spread(|number| MacAddr([2, 0, 0, 0, (number >> 8) as u8, number as u8]));
        // Only the top bits of words differ, which a product loses if it is cut to 64 bits.
        assert_spread(|number| {
            std::array::from_fn::<_, 14, _>(|bit| u64::from(number >> bit) << 63)
        });
        assert_spread(|number| {
            ("\0".repeat(usize::from(number >> 7)), "\0".repeat(usize::from(number & 127)))
        });
        assert_spread(|number| (number >> 7, [0_u8; 300], number & 127));
    }

    #[test]
    fn keys_that_share_a_bucket_in_one_table_are_spread_in_another() {
        let hash = KeyedHash::random();
        let keys: Vec<_> =
            (0_u32..).filter(|key| hash.of(key) >> 58 == 0).take(KEYS.into()).collect();
        assert_spread(|number| keys[usize::from(number)]);
    }
}
