//! Copying packets into and out of shared memory.
#![expect(unsafe_code, reason = "copies bytes that may not be referred to")]

use std::marker::PhantomData;
use std::ptr::{self, NonNull};

use pollmode_mbuf::device;

use crate::{Burst, Cache, Mbuf};

const LINE: usize = 64;

/// Some bytes of shared memory. What is read from them may be any mixture of what was written.
#[derive(Clone, Copy)]
pub(crate) struct Span<'a> {
    start: NonNull<u8>,
    len: usize,
    memory: PhantomData<&'a ()>,
}

impl Span<'_> {
    pub(crate) const EMPTY: Self = Self { start: NonNull::dangling(), len: 0, memory: PhantomData };

    /// # Safety
    /// The bytes stay mapped for the span's lifetime, and nothing but atomics refers to them.
    #[inline(always)]
    pub(super) unsafe fn new(start: NonNull<u8>, len: usize) -> Self {
        Self { start, len, memory: PhantomData }
    }

    pub(super) fn start(self) -> NonNull<u8> {
        self.start
    }

    #[inline(always)]
    pub(crate) fn len(self) -> usize {
        self.len
    }

    /// What is left after `count` bytes.
    #[inline(always)]
    pub(crate) fn skip(self, count: usize) -> Self {
        let count = count.min(self.len);
        // SAFETY: that is at most the end of the span.
        Self { start: unsafe { self.start.add(count) }, len: self.len - count, ..self }
    }

    /// Copies as much as both have, and returns how much that is.
    #[inline(always)]
    pub(crate) fn read(self, out: &mut [u8]) -> usize {
        let len = self.len.min(out.len());
        // SAFETY: both have `len` bytes, and no reference such as `out` is to those of a span.
        unsafe { copy(self.start.as_ptr(), out.as_mut_ptr(), len) };
        len
    }

    /// Its first bytes, if it has that many. They stay in registers, where those that are read go through memory.
    #[inline(always)]
    pub(crate) fn first_chunk<const N: usize>(self) -> Option<[u8; N]> {
        // SAFETY: it has them, and any bytes are an array's.
        (self.len >= N).then(|| unsafe { self.start.cast().read_unaligned() })
    }

    /// Copies in as much as both have, and returns how much that is.
    #[inline(always)]
    pub(crate) fn write(self, bytes: &[u8]) -> usize {
        let len = self.len.min(bytes.len());
        // SAFETY: as in `read`.
        unsafe { copy_for_peer(bytes.as_ptr(), self.start.as_ptr(), len) };
        len
    }

    /// Starts fetching the first cache line, to be read.
    #[inline(always)]
    pub(crate) fn prefetch(self) {
        pollmode_mbuf::prefetch(self.start.as_ptr());
    }

    /// Starts taking the first cache line from whoever read it last, to be written.
    #[inline(always)]
    pub(crate) fn claim(self) {
        #[cfg(target_arch = "x86_64")]
        claim(self.start.as_ptr());
    }
}

/// For the shortest frames, a call to `memcpy` costs more than the copy.
///
/// # Safety
/// As for [`ptr::copy_nonoverlapping`].
#[inline(always)]
unsafe fn copy(from: *const u8, to: *mut u8, len: usize) {
    const HALF: usize = LINE / 2;
    // SAFETY: the caller's promise. The two halves may overlap each other, and stay within `len`.
    unsafe {
        if (HALF..=LINE).contains(&len) {
            ptr::copy_nonoverlapping(from, to, HALF);
            ptr::copy_nonoverlapping(from.add(len - HALF), to.add(len - HALF), HALF);
        } else {
            ptr::copy_nonoverlapping(from, to, len);
        }
    }
}

/// Whether a string move is the quickest way to overwrite cache lines that another CPU has read. On Zen it does
/// not fetch them first. On Skylake it is 30% slower than plain stores.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
fn prefers_string_moves() -> bool {
    use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

    const UNKNOWN: u8 = 2;
    // Not a `LazyLock`, on which one worker could wait for another.
    static ANSWER: AtomicU8 = AtomicU8::new(UNKNOWN);
    if ANSWER.load(Relaxed) == UNKNOWN {
        let vendor = std::arch::x86_64::__cpuid(0);
        let name = [vendor.ebx, vendor.edx, vendor.ecx].map(u32::to_le_bytes);
        let is_amd = name.as_flattened() == b"AuthenticAMD";
        ANSWER.store((is_amd && is_x86_feature_detected!("ermsb")).into(), Relaxed);
    }
    ANSWER.load(Relaxed) == 1
}

/// Copies into cache lines that the peer's CPU holds.
///
/// # Safety
/// As for [`ptr::copy_nonoverlapping`].
#[inline(always)]
unsafe fn copy_for_peer(from: *const u8, to: *mut u8, len: usize) {
    // A string move is slow to start, and slow unless both sides are aligned alike.
    #[cfg(target_arch = "x86_64")]
    if len >= 8 * LINE {
        if !prefers_string_moves() {
            (0..len).step_by(LINE).for_each(|offset| claim(to.wrapping_add(offset)));
        } else if (from.addr() ^ to.addr()).is_multiple_of(LINE) {
            // SAFETY: the caller's promise. The direction flag is always clear in Rust code.
            unsafe {
                std::arch::asm!(
                    "rep movsb",
                    inout("rsi") from => _,
                    inout("rdi") to => _,
                    inout("rcx") len => _,
                    options(nostack, preserves_flags),
                );
            }
            return;
        }
    }
    // SAFETY: the caller's promise.
    unsafe { copy(from, to, len) };
}

/// The intrinsic asks only for a shared copy of the line, unless the build is for a particular CPU.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
fn claim(line: *const u8) {
    // SAFETY: a prefetch has no effect that a program can see. A CPU without the instruction ignores it.
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) line, options(nostack, preserves_flags, readonly));
    }
}

/// Appends a packet for each of `frames`, which fit one buffer each. Does nothing, and returns false,
/// unless the cache has that many and the burst has room.
#[inline(always)]
pub(crate) fn deliver(frames: &[Span<'_>], cache: &mut Cache, burst: &mut Burst) -> bool {
    device::fill_each(
        cache,
        burst,
        frames.iter().map(|frame| (frame.len, *frame)),
        |frame, bytes| {
            frame.read(bytes);
        },
    )
}

/// Fills `packet` from `spans`, end to end.
pub(crate) fn gather<'a>(spans: impl IntoIterator<Item = Span<'a>>, packet: &mut Mbuf) {
    let (mut spans, mut span) = (spans.into_iter(), Span::EMPTY);
    for mut segment in packet.segments_mut() {
        while !segment.is_empty() {
            let copied = span.read(segment);
            (span, segment) = (span.skip(copied), &mut segment[copied..]);
            if !segment.is_empty() {
                let Some(next) = spans.next() else { return };
                span = next;
            }
        }
    }
}

/// Fills `spans` from `pieces`, end to end.
pub(crate) fn scatter<'a, 'b>(
    pieces: impl IntoIterator<Item = &'b [u8]>,
    spans: impl IntoIterator<Item = Span<'a>>,
) {
    let (mut spans, mut span) = (spans.into_iter(), Span::EMPTY);
    for mut piece in pieces {
        while !piece.is_empty() {
            let copied = span.write(piece);
            (span, piece) = (span.skip(copied), &piece[copied..]);
            if !piece.is_empty() {
                let Some(next) = spans.next() else { return };
                span = next;
            }
        }
    }
}
