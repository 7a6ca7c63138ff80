//! Runs portable code that is compiled for each set of vector instructions, with the steps that a compiler
//! does not turn into them.

#[cfg(target_arch = "x86_64")]
mod x86;

/// Only what is inlined into `run` gets the instructions.
pub(super) trait Work {
    fn run(self, vectors: impl Vectors);
}

/// A set of instructions. A value of the type shows that the CPU has them.
///
/// Each `N` is a multiple of 16, and all numbers are below 2³¹.
pub(super) trait Vectors: Copy {
    /// Moves those of the first `len` of `items` that are at least `least` to the front, in order, and counts them.
    fn retain_from<const N: usize>(self, least: u32, items: &mut [u32; N], len: usize) -> usize;

    /// Replaces each of `places` with what `table` has there.
    fn gather<const N: usize>(self, table: &[u32], places: &mut [u32; N]);

    /// All ones or zero, without a branch.
    #[inline(always)]
    fn all_bits_if(self, condition: bool) -> u64 {
        u64::from(condition).wrapping_neg()
    }
}

#[derive(Clone, Copy)]
struct Scalar;

impl Vectors for Scalar {
    #[inline(always)]
    fn retain_from<const N: usize>(self, least: u32, items: &mut [u32; N], len: usize) -> usize {
        (0..len.min(N)).fold(0, |kept, position| {
            let item = items[position];
            items[kept % N] = item;
            kept + usize::from(item >= least)
        })
    }

    #[inline(always)]
    fn gather<const N: usize>(self, table: &[u32], places: &mut [u32; N]) {
        places.iter_mut().for_each(|place| *place = table[*place as usize]);
    }
}

/// One of the sets that the CPU has.
#[derive(Clone, Copy, Debug)]
pub(super) enum Level {
    Scalar,
    #[cfg(target_arch = "x86_64")]
    Avx2(x86::Avx2),
    #[cfg(target_arch = "x86_64")]
    Avx512(x86::Avx512),
}

impl Level {
    /// The best first.
    #[inline]
    pub(super) fn available() -> impl Iterator<Item = Self> {
        let levels = [
            #[cfg(target_arch = "x86_64")]
            x86::Avx512::detect().map(Self::Avx512),
            #[cfg(target_arch = "x86_64")]
            x86::Avx2::detect().map(Self::Avx2),
            Some(Self::Scalar),
        ];
        levels.into_iter().flatten()
    }

    pub(super) fn best() -> Self {
        Self::available().next().unwrap_or(Self::Scalar)
    }

    #[inline]
    pub(super) fn run(self, work: impl Work) {
        match self {
            Self::Scalar => work.run(Scalar),
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(vectors) => vectors.run(work),
            #[cfg(target_arch = "x86_64")]
            Self::Avx512(vectors) => vectors.run(work),
        }
    }
}
