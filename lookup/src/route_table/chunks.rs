//! Memory that grows while it is read, and in which any position can be read without a check.
#![expect(unsafe_code, reason = "unchecked and vector loads make lookups a third faster")]

use std::sync::Mutex;
use std::sync::atomic::{AtomicPtr, Ordering};

use pollmode_mbuf::sync::atomic::AtomicU32;
use pollmode_mbuf::{HugeArray, MemoryError};
use wide::u8x16;

use super::node::LINE;

/// One hugepage. Loom tracks each word, so it has fewer.
pub(super) const CHUNK_WORDS: usize = if cfg!(pollmode_loom) { 1 << 11 } else { 1 << 19 };
pub(super) const MAX_CHUNKS: usize = 2048;
const CHUNK_LINES: usize = CHUNK_WORDS / LINE;

pub(super) type Line = [AtomicU32; LINE];
type Chunk = [Line; CHUNK_LINES];

/// A position is the number of a word, counted through all the chunks.
pub(super) struct Chunks {
    /// Each points into `owned`. The first chunk stands in for those that are yet to be added.
    starts: [AtomicPtr<Chunk>; MAX_CHUNKS],
    owned: Mutex<Vec<HugeArray<Line>>>,
}

impl Chunks {
    /// One chunk of zeros.
    pub(super) fn new() -> Result<Self, MemoryError> {
        let first = zeros()?;
        let starts = std::array::from_fn(|_| AtomicPtr::new(start_of(&first)));
        Ok(Self { starts, owned: Mutex::new(vec![first]) })
    }

    /// Adds another, of up to [`MAX_CHUNKS`].
    pub(super) fn grow(&self) -> Result<(), MemoryError> {
        let mut owned = self.owned.lock().expect("there are no more than the most");
        let (start, chunk) = (&self.starts[owned.len()], zeros()?);
        start.store(start_of(owned.push_mut(chunk)), Ordering::Release);
        Ok(())
    }

    #[inline(always)]
    pub(super) fn chunk(&self, index: usize) -> &Chunk {
        // SAFETY: it points to a whole chunk, which stays in place for as long as `self` lives and is only ever shared.
        unsafe { &*self.starts[index % MAX_CHUNKS].load(Ordering::Acquire) }
    }

    /// The line that has the word at `position`.
    #[inline(always)]
    pub(super) fn line(&self, position: usize) -> &Line {
        &self.chunk(position / CHUNK_WORDS)[position / LINE % CHUNK_LINES]
    }
}

/// What four loads that acquire would give.
#[cfg(all(target_arch = "x86_64", not(pollmode_loom)))]
#[inline(always)]
pub(super) fn first_bytes(line: &Line) -> u8x16 {
    let vector: std::arch::x86_64::__m128i;
    // SAFETY: the line has those bytes. Every load acquires on x86-64, and reads each aligned word whole, so this does
    // what the portable code does. The compiler would move each atomic through a general register.
    unsafe {
        std::arch::asm!("movdqu {}, [{}]", out(xmm_reg) vector, in(reg) line, options(nostack, preserves_flags));
    }
    u8x16::from_array(zerocopy::transmute!(vector))
}

#[cfg(any(not(target_arch = "x86_64"), pollmode_loom))]
#[inline(always)]
pub(super) fn first_bytes(line: &Line) -> u8x16 {
    let words: [u32; 4] = std::array::from_fn(|nth| line[nth].load(Ordering::Acquire));
    u8x16::from_array(zerocopy::transmute!(words))
}

fn zeros() -> Result<HugeArray<Line>, MemoryError> {
    HugeArray::new(CHUNK_LINES, |_| std::array::from_fn(|_| AtomicU32::new(0)))
}

fn start_of(chunk: &[Line]) -> *mut Chunk {
    chunk.as_ptr().cast_mut().cast()
}
