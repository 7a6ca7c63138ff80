//! The Toeplitz hash, by the fastest method that the CPU has.
//!
//! The hash is linear: that of an input is the XOR of those of its parts, each taken at its own place
//! in the key. So every method hashes just one shape, many 12-byte blocks at one place.

#[cfg(target_arch = "x86_64")]
mod clmul;
#[cfg(target_arch = "x86_64")]
mod gfni;
#[cfg(target_arch = "aarch64")]
mod pmull;
mod table;

use std::fmt;
use std::panic::RefUnwindSafe;
use std::sync::Arc;

use crate::RssKey;

/// Twelve bytes of input: all of it for IPv4 with ports, a third for IPv6.
pub type Block = [u8; 12];

/// The key bits that one block meets.
type Window = [u8; 16];

/// One way to hash blocks against one window of the key.
trait Engine: Send + Sync + RefUnwindSafe {
    /// XORs the hash of each block into the matching element of `hashes`, which is as long.
    fn accumulate(&self, blocks: &[Block], hashes: &mut [u32]);
}

/// A way to compute the hash.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Method {
    /// Bit-matrix products with GFNI and AVX-512, eight inputs at a time.
    Gfni,
    /// Carry-less multiplication, with PCLMULQDQ or Arm's PMULL.
    Clmul,
    /// One table look-up for each byte. Any CPU can do this.
    Table,
}

impl Method {
    /// Every method, fastest first.
    pub const ALL: [Self; 3] = [Self::Gfni, Self::Clmul, Self::Table];

    fn engine(self, window: &Window) -> Option<Arc<dyn Engine>> {
        Some(match self {
            #[cfg(target_arch = "x86_64")]
            Self::Gfni => Arc::new(gfni::Multiplier::new(window)?),
            #[cfg(target_arch = "x86_64")]
            Self::Clmul => Arc::new(clmul::Factors::new(window)?),
            #[cfg(target_arch = "aarch64")]
            Self::Clmul => Arc::new(pmull::Factors::new(window)?),
            Self::Table => Arc::new(table::Tables::new(window)),
            #[cfg(not(target_arch = "x86_64"))]
            _ => return None,
        })
    }
}

/// A key, prepared for hashing.
#[derive(Clone)]
pub struct Toeplitz {
    method: Method,
    engines: [Arc<dyn Engine>; Self::BLOCKS],
}

impl Toeplitz {
    /// The blocks in the longest input.
    pub const BLOCKS: usize = 3;

    /// Prepares `key` for the fastest method that works on this CPU.
    pub fn new(key: &RssKey) -> Self {
        Method::ALL
            .into_iter()
            .find_map(|method| Self::with_method(key, method))
            .expect("tables work anywhere")
    }

    /// Prepares `key` for `method`, if the CPU has it and it agrees with the definition.
    pub fn with_method(key: &RssKey, method: Method) -> Option<Self> {
        let engine = |position: usize| {
            let window = key.0[position * size_of::<Block>()..].first_chunk()?;
            method.engine(window).filter(|engine| agrees(engine.as_ref(), window))
        };
        Some(Self { method, engines: [engine(0)?, engine(1)?, engine(2)?] })
    }

    /// The method in use.
    pub fn method(&self) -> Method {
        self.method
    }

    /// XORs into `hashes` the hash of each of `blocks`, taken as block number `position` of an input.
    #[inline]
    pub fn accumulate(&self, position: usize, blocks: &[Block], hashes: &mut [u32]) {
        self.engines[position].accumulate(blocks, &mut hashes[..blocks.len()]);
    }
}

impl fmt::Debug for Toeplitz {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Toeplitz").field(&self.method).finish()
    }
}

/// The definition: each set input bit contributes the 32 key bits that start at its place.
fn bit_by_bit(window: &Window, block: &Block) -> u32 {
    let is_set = |bit: &usize| block[bit / 8] << (bit % 8) & 0x80 != 0;
    (0..96).filter(is_set).fold(0, |hash, bit| hash ^ key_bits(window, bit))
}

/// The 32 bits of `window` that start `bit` bits in.
fn key_bits(window: &Window, bit: usize) -> u32 {
    (u128::from_be_bytes(*window) << bit >> 96) as u32
}

/// What to multiply each word of a block by, without carries: the 64 key bits that it meets, reversed, and shifted so
/// that the word's hash, reversed, is the second 32-bit word of the product.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
fn factors(window: &Window) -> [u64; 3] {
    let key = u128::from_be_bytes(*window);
    std::array::from_fn(|word| ((key << (32 * word) >> 64) as u64).reverse_bits() << 1)
}

/// Whether `engine` gives what the definition does. Not every CPU is at hand for testing.
fn agrees(engine: &dyn Engine, window: &Window) -> bool {
    const ROWS: usize = 19;
    let blocks: [Block; ROWS] = std::array::from_fn(|row| {
        std::array::from_fn(|column| ((row + 3) * (column + 5) * 157 / 4) as u8)
    });
    let mut hashes = [0; ROWS];
    engine.accumulate(&blocks, &mut hashes);
    hashes == blocks.map(|block| bit_by_bit(window, &block))
}
