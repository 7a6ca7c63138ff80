//! Copying bytes that a peer may write at the same time.
//!
//! Such a race is undefined behaviour for `ptr::copy`, and Rust has no atomic `memcpy`. So every access here is made by
//! machine code that the compiler cannot see into: inline assembly, or `memcpy` behind an opaque pointer. To the memory
//! model, that code makes relaxed atomic accesses to single bytes, and a race gives arbitrary but fixed values.
#![expect(unsafe_code, reason = "copies bytes that may not be referred to")]

use std::ffi::c_void;

#[cfg(any(test, target_arch = "x86_64"))]
const LINE: usize = 64;

type Copier = unsafe fn(*const u8, *mut u8, usize);

/// Calls the C library's `memcpy`.
///
/// # Safety
/// Both ranges of `len` bytes are mapped, and they do not overlap. Only one of them is shared with a peer.
#[inline(always)]
unsafe fn opaque_memcpy(from: *const u8, to: *mut u8, len: usize) {
    static MEMCPY: unsafe extern "C" fn(*mut c_void, *const c_void, usize) -> *mut c_void =
        libc::memcpy;
    // SAFETY: the caller's promise. The volatile load keeps the compiler from knowing which function this calls.
    unsafe { (&raw const MEMCPY).read_volatile()(to.cast(), from.cast(), len) };
}

/// Copies the first and the last 32 of `len` bytes.
///
/// # Safety
/// As for [`opaque_memcpy`], and `len` is at least 32.
#[inline(always)]
unsafe fn copy_ends(from: *const u8, to: *mut u8, len: usize) {
    // SAFETY: the caller's promise. Every access is within `len`, and needs no alignment.
    unsafe {
        #[cfg(all(target_arch = "x86_64", not(target_feature = "avx")))]
        std::arch::asm!(
            "movups {a}, [{from}]",
            "movups {b}, [{from} + 16]",
            "movups [{to}], {a}",
            "movups [{to} + 16], {b}",
            "movups {a}, [{from} + {len} - 32]",
            "movups {b}, [{from} + {len} - 16]",
            "movups [{to} + {len} - 32], {a}",
            "movups [{to} + {len} - 16], {b}",
            from = in(reg) from, to = in(reg) to, len = in(reg) len,
            a = out(xmm_reg) _, b = out(xmm_reg) _,
            options(nostack, preserves_flags),
        );
        #[cfg(all(target_arch = "x86_64", target_feature = "avx"))]
        std::arch::asm!(
            "vmovups {a}, [{from}]",
            "vmovups [{to}], {a}",
            "vmovups {a}, [{from} + {len} - 32]",
            "vmovups [{to} + {len} - 32], {a}",
            from = in(reg) from, to = in(reg) to, len = in(reg) len, a = out(ymm_reg) _,
            options(nostack, preserves_flags),
        );
        #[cfg(target_arch = "aarch64")]
        for offset in [0, len - 32] {
            std::arch::asm!(
                "ldp {a:q}, {b:q}, [{from}]",
                "stp {a:q}, {b:q}, [{to}]",
                from = in(reg) from.add(offset), to = in(reg) to.add(offset),
                a = out(vreg) _, b = out(vreg) _,
                options(nostack, preserves_flags),
            );
        }
        #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
        opaque_memcpy(from, to, len);
    }
}

/// Loads the 12 bytes of a virtio-net header into registers.
///
/// # Safety
/// They are mapped.
#[inline(always)]
pub(super) unsafe fn load_header(from: *const u8) -> [u8; 12] {
    let mut bytes = [0; 12];
    #[cfg(target_arch = "x86_64")]
    {
        let (low, high): (u64, u64);
        // SAFETY: the caller's promise. The loads need no alignment, and the second clears the upper half.
        unsafe {
            std::arch::asm!(
                "mov {low}, [{from}]",
                "mov {high:e}, [{from} + 8]",
                from = in(reg) from, low = out(reg) low, high = lateout(reg) high,
                options(nostack, preserves_flags, readonly),
            );
            std::hint::assert_unchecked(high >> 32 == 0);
        }
        bytes[..8].copy_from_slice(&low.to_ne_bytes());
        bytes[8..].copy_from_slice(&(high as u32).to_ne_bytes());
    }
    #[cfg(not(target_arch = "x86_64"))]
    // SAFETY: the caller's promise, and `bytes` is ours.
    unsafe {
        opaque_memcpy(from, bytes.as_mut_ptr(), bytes.len());
    }
    bytes
}

/// Copies the shortest frames, for which a call costs more than the copy, and leaves the rest to `other`.
///
/// # Safety
/// As for [`opaque_memcpy`], and `other` must ask for no more.
#[inline(always)]
unsafe fn short_or(other: Copier, from: *const u8, to: *mut u8, len: usize) {
    // SAFETY: the caller's promise.
    unsafe {
        if (32..=64).contains(&len) {
            copy_ends(from, to, len);
        } else {
            other(from, to, len);
        }
    }
}

/// # Safety
/// As for [`opaque_memcpy`].
#[inline(always)]
pub(super) unsafe fn plain(from: *const u8, to: *mut u8, len: usize) {
    // SAFETY: the caller's promise.
    unsafe { short_or(opaque_memcpy, from, to, len) };
}

/// Copies into cache lines that the peer's CPU holds.
///
/// # Safety
/// As for [`opaque_memcpy`].
#[inline(always)]
pub(super) unsafe fn for_peer(from: *const u8, to: *mut u8, len: usize) {
    // SAFETY: the caller's promise.
    unsafe { short_or(long_for_peer, from, to, len) };
}

/// Copies out of cache lines that the peer will overwrite before they are read again.
///
/// # Safety
/// As for [`opaque_memcpy`].
#[inline(always)]
pub(super) unsafe fn once(from: *const u8, to: *mut u8, len: usize) {
    // SAFETY: the caller's promise.
    unsafe { short_or(long_once, from, to, len) };
}

// These two are out of line, or they would take registers from the loop over short frames.

/// # Safety
/// As for [`opaque_memcpy`].
#[inline(never)]
unsafe fn long_for_peer(from: *const u8, to: *mut u8, len: usize) {
    #[cfg(target_arch = "x86_64")]
    if len >= x86::LONG {
        match x86::Cpu::this() {
            // A string move is slow unless both sides are aligned alike.
            x86::Cpu::Zen if (from.addr() ^ to.addr()).is_multiple_of(LINE) => {
                // SAFETY: the caller's promise.
                return unsafe { x86::move_string(from, to, len) };
            }
            x86::Cpu::Zen | x86::Cpu::EarlyZen => {}
            x86::Cpu::Other => x86::lines(to, len).for_each(claim),
        }
    }
    // SAFETY: the caller's promise.
    unsafe { opaque_memcpy(from, to, len) };
}

/// # Safety
/// As for [`opaque_memcpy`].
#[inline(never)]
unsafe fn long_once(from: *const u8, to: *mut u8, len: usize) {
    #[cfg(target_arch = "x86_64")]
    if len >= x86::LONG && x86::Cpu::this() == x86::Cpu::EarlyZen {
        x86::lines(from, len).for_each(x86::fetch_without_keeping);
    }
    // SAFETY: the caller's promise.
    unsafe { opaque_memcpy(from, to, len) };
}

/// Starts taking a cache line from whoever read it last, to be written.
#[inline(always)]
pub(super) fn claim(line: *const u8) {
    // The intrinsic asks only for a shared copy of the line, unless the build is for a particular CPU.
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch has no effect that a program can see. A CPU without the instruction ignores it.
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) line, options(nostack, preserves_flags, readonly));
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = line;
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::{__cpuid, _MM_HINT_NTA, _mm_prefetch};
    use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

    use super::LINE;

    /// Shorter copies gain nothing from any of this.
    pub(super) const LONG: usize = 8 * LINE;

    #[derive(Clone, Copy, PartialEq)]
    pub(super) enum Cpu {
        /// AMD's with ERMS, where a string move overwrites lines without fetching them.
        Zen = 1,
        /// AMD's without. Lines that the reader keeps are slow for the writer to take back.
        EarlyZen,
        Other,
    }

    impl Cpu {
        #[inline(always)]
        pub(super) fn this() -> Self {
            // Not a `LazyLock`, on which one worker could wait for another.
            static KNOWN: AtomicU8 = AtomicU8::new(0);
            let known = KNOWN.load(Relaxed);
            let all = [Self::Zen, Self::EarlyZen, Self::Other];
            all.into_iter().find(|cpu| *cpu as u8 == known).unwrap_or_else(|| {
                let cpu = Self::detect();
                KNOWN.store(cpu as u8, Relaxed);
                cpu
            })
        }

        #[cold]
        fn detect() -> Self {
            let vendor = __cpuid(0);
            let name = [vendor.ebx, vendor.edx, vendor.ecx].map(u32::to_le_bytes);
            match name.as_flattened() {
                b"AuthenticAMD" if is_x86_feature_detected!("ermsb") => Self::Zen,
                b"AuthenticAMD" => Self::EarlyZen,
                _ => Self::Other,
            }
        }
    }

    #[inline(always)]
    pub(super) fn lines(start: *const u8, len: usize) -> impl Iterator<Item = *const u8> {
        (0..len).step_by(LINE).map(move |offset| start.wrapping_add(offset))
    }

    #[inline(always)]
    pub(super) fn fetch_without_keeping(line: *const u8) {
        // SAFETY: every x86-64 CPU has SSE, and a prefetch has no effect that a program can see.
        unsafe { _mm_prefetch::<_MM_HINT_NTA>(line.cast()) };
    }

    /// # Safety
    /// As for [`super::opaque_memcpy`].
    #[inline(always)]
    pub(super) unsafe fn move_string(from: *const u8, to: *mut u8, len: usize) {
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
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_way_copies_exactly_the_bytes_asked_for() {
        let source: Vec<u8> = (1..=251).cycle().take(2048).collect();
        let ways: &[Copier] = &[
            plain,
            for_peer,
            once,
            #[cfg(target_arch = "x86_64")]
            x86::move_string,
        ];
        for copy in ways {
            for len in [0, 1, 31, 32, 33, 64, 65, 511, 512, 1500] {
                // At one of these, the two sides are aligned alike.
                for start in 0..LINE {
                    let (mut found, mut expected) = ([0; 2048], [0; 2048]);
                    expected[start..start + len].copy_from_slice(&source[..len]);
                    // SAFETY: both have `len` bytes there, and are separate.
                    unsafe { copy(source.as_ptr(), found[start..].as_mut_ptr(), len) };
                    assert_eq!(found, expected);
                }
            }
        }
    }
}
