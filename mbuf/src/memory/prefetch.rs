//! Prefetching a cache line.
#![expect(unsafe_code, reason = "CPU instructions")]

/// Starts fetching the cache line at `address`, which need not be valid.
#[inline(always)]
#[cfg_attr(not(any(target_arch = "x86_64", target_arch = "aarch64")), expect(unused_variables))]
pub fn prefetch<T>(address: *const T) {
    // SAFETY: a prefetch has no effect that a program can see.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T0>(address.cast());
    }
    // SAFETY: likewise.
    #[cfg(target_arch = "aarch64")]
    unsafe {
        std::arch::asm!("prfm pldl1keep, [{}]", in(reg) address, options(nostack, preserves_flags, readonly));
    }
}

/// Likewise a line that is read only once, and so should not push others out of the outer caches.
#[inline(always)]
#[cfg_attr(not(any(target_arch = "x86_64", target_arch = "aarch64")), expect(unused_variables))]
pub(crate) fn prefetch_once<T>(address: *const T) {
    // SAFETY: a prefetch has no effect that a program can see.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        use std::arch::x86_64::{_MM_HINT_NTA, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_NTA>(address.cast());
    }
    // SAFETY: likewise.
    #[cfg(target_arch = "aarch64")]
    unsafe {
        std::arch::asm!("prfm pldl1strm, [{}]", in(reg) address, options(nostack, preserves_flags, readonly));
    }
}

/// Starts fetching `LINES` cache lines from `address` on, ready to be written. That saves a second exchange with
/// whatever has read or written them last.
#[inline(always)]
#[cfg_attr(not(any(target_arch = "x86_64", target_arch = "aarch64")), expect(unused_variables))]
pub fn prefetch_for_write<const LINES: usize>(address: *const u8) {
    // SAFETY: a prefetch has no effect that a program can see. An x86-64 CPU without this one takes it for a no-op.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::asm!(
            ".set .Lline, 0",
            ".rept {lines}",
            "prefetchw [{address} + 64 * .Lline]",
            ".set .Lline, .Lline + 1",
            ".endr",
            lines = const LINES,
            address = in(reg) address,
            options(nostack, preserves_flags, readonly),
        );
    }
    #[cfg(target_arch = "aarch64")]
    for line in 0..LINES {
        // SAFETY: likewise.
        unsafe {
            std::arch::asm!("prfm pstl1keep, [{}]", in(reg) address.wrapping_add(64 * line), options(nostack, preserves_flags, readonly));
        }
    }
}
