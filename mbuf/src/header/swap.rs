//! Swapping a frame's Ethernet addresses, which every reflector and every reply does.

use super::{Ethernet, Header};

impl Ethernet {
    /// Swaps the source and the destination of `frame`, unless it is shorter than this header.
    #[inline(always)]
    pub fn swap_addresses(frame: &mut [u8]) {
        #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
        if let Some(start) = frame.first_chunk_mut() {
            return swap_in_one_register(start);
        }
        #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
        std::hint::cold_path();
        if let Some(header) = Self::at_mut(frame, 0) {
            std::mem::swap(&mut header.destination, &mut header.source);
        }
    }
}

/// One load and one store, where swapping the fields takes four of each.
#[cfg(target_arch = "x86_64")]
#[expect(unsafe_code, reason = "vector instructions")]
#[inline(always)]
fn swap_in_one_register(start: &mut [u8; 16]) {
    use std::arch::x86_64::{
        _mm_loadu_si128, _mm_shuffle_epi32, _mm_shufflelo_epi16, _mm_storeu_si128,
    };

    // SAFETY: every x86-64 CPU has SSE2, and `start` is 16 bytes long.
    unsafe {
        // The 16-bit words go from 01234567 through 30124567 and 30451267 to 34501267.
        let words = _mm_shufflelo_epi16::<0b10_01_00_11>(_mm_loadu_si128(start.as_ptr().cast()));
        let words = _mm_shufflelo_epi16::<0b01_11_10_00>(_mm_shuffle_epi32::<0b11_01_10_00>(words));
        _mm_storeu_si128(start.as_mut_ptr().cast(), words);
    }
}

#[cfg(target_arch = "aarch64")]
#[expect(unsafe_code, reason = "vector instructions")]
#[inline(always)]
fn swap_in_one_register(start: &mut [u8; 16]) {
    use zerocopy::transmute;

    const ORDER: [u8; 16] = [6, 7, 8, 9, 10, 11, 0, 1, 2, 3, 4, 5, 12, 13, 14, 15];
    // SAFETY: every aarch64 CPU that runs Linux has NEON.
    let swapped = unsafe { std::arch::aarch64::vqtbl1q_u8(transmute!(*start), transmute!(ORDER)) };
    *start = transmute!(swapped);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_addresses_move_whatever_the_length() {
        for len in 0..20 {
            let mut frame: Vec<u8> = (0..len).collect();
            let mut expected = frame.clone();
            if len >= 14 {
                expected[..12].rotate_left(6);
            }
            Ethernet::swap_addresses(&mut frame);
            assert_eq!(frame, expected);
        }
    }
}
