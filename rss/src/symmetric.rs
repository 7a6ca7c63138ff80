//! The hash that software uses to give both directions of a connection one value.
//!
//! Toeplitz is symmetric only with a key that repeats every 16 bits. That folds the input into 16 bits, in which
//! addresses and ports that count up together cancel. This hash mixes each end by itself, and adds the two.

use pollmode_mbuf::header::FlowKey;

use crate::{Block, RssKey};

#[derive(Clone, Copy, Debug)]
pub(crate) struct SymmetricHash {
    seed: u64,
}

impl SymmetricHash {
    pub(crate) const UNKEYED: Self = Self { seed: 0x243f_6a88_85a3_08d3 };

    pub(crate) fn new(key: &RssKey) -> Self {
        Self { seed: key.0.as_chunks().0.iter().fold(Self::UNKEYED.seed, mix) }
    }

    /// The hash of the addresses of `key`, and of the source's port and then the destination's.
    #[inline]
    pub(crate) fn of(self, key: &FlowKey, [a, b, c, d]: [u8; 4]) -> u64 {
        let end = |address: &[u8; 16], port| {
            let [first, rest @ ..]: &[[u8; 4]; 4] = zerocopy::transmute_ref!(address);
            let start = mix(self.seed, first);
            mix(
                if key.family == FlowKey::IPV4 { start } else { rest.iter().fold(start, mix) },
                &port,
            )
        };
        end(&key.source, [a, b, 0, 0]).wrapping_add(end(&key.destination, [c, d, 0, 0]))
    }

    /// The same for IPv4's addresses and ports, as they are on the wire.
    #[inline]
    pub(crate) fn of_ipv4(self, block: &Block) -> u64 {
        let [source, destination, ports]: [[u8; 4]; 3] = zerocopy::transmute!(*block);
        let mut key = FlowKey::default();
        key.source[..4].copy_from_slice(&source);
        key.destination[..4].copy_from_slice(&destination);
        key.family = FlowKey::IPV4;
        self.of(&key, ports)
    }
}

#[inline]
#[expect(clippy::trivially_copy_pass_by_ref, reason = "it folds over a slice")]
fn mix(state: u64, word: &[u8; 4]) -> u64 {
    let product = u128::from(state ^ u64::from(u32::from_le_bytes(*word))) * 0x9e37_79b9_7f4a_7c15;
    product as u64 ^ (product >> 64) as u64
}
