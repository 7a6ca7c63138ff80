//! Telling when the generator has stalled. What it missed then leaves in a rush, which a device may lose.

use crate::traffic::BURST;

/// A shorter hiccup, in nanoseconds, is the jitter that any software has, unless it piles up two bursts.
const STALL: f64 = 1e6;

#[derive(Clone, Copy, Default)]
pub struct Rush {
    /// The frames that have piled up in stalls.
    pub frames: u64,
    /// How many were still due after the last turn. A generator that is steadily behind never rushes.
    backlog: u64,
}

impl Rush {
    /// Notes a turn in which `due` frames were due at `rate` a second, and `taken` left.
    #[inline]
    pub fn observe(&mut self, due: u64, taken: u64, rate: f64) {
        let piled_up = due.saturating_sub(std::mem::replace(&mut self.backlog, due - taken));
        let is_stall =
            piled_up > 2 * BURST as u64 || (piled_up > 2 && piled_up as f64 * 1e9 > STALL * rate);
        if is_stall && rate.is_finite() {
            self.frames += piled_up;
        }
    }
}
