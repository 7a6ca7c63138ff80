//! Where frames come from, and when each is due.

use pollmode::pace::Pacer;
use pollmode::{Burst, Caches, Pool};

use super::options::{Options, Spacing};
use super::replay::Replay;
use crate::traffic::{FCS, Frames, Rate, WIRE_OVERHEAD};

pub enum Source {
    Synthetic(Synthetic),
    Replay(Box<Replay>),
}

impl Source {
    /// Puts up to `most` frames that are due by `now` in the empty `burst`. Returns whether there may be more.
    #[inline]
    pub fn fill(
        &mut self,
        burst: &mut Burst,
        most: usize,
        now: u64,
        pool: &Pool,
        caches: &mut Caches,
    ) -> bool {
        match self {
            Self::Synthetic(synthetic) => synthetic.fill(burst, most, now, pool, caches),
            Self::Replay(replay) => return replay.fill(burst, most, now, pool, caches),
        }
        true
    }

    pub fn is_unpaced(&self) -> bool {
        match self {
            Self::Synthetic(Synthetic { schedule, .. }) => schedule.rate == Rate::Max,
            Self::Replay(replay) => {
                replay.schedule.as_ref().is_some_and(|schedule| schedule.rate == Rate::Max)
            }
        }
    }

    /// When the next frame is due.
    #[inline]
    pub fn due(&self) -> u64 {
        match self {
            Self::Synthetic(Synthetic { schedule, .. }) => schedule.pacer.due(),
            Self::Replay(replay) => replay.due,
        }
    }
}

/// A rate, for one of the queues that share it.
pub(super) struct Schedule {
    rate: Rate,
    pacer: Pacer,
}

impl Schedule {
    pub(super) fn new(rate: Rate, spacing: Spacing, (nth, queues): (u64, u64), start: u64) -> Self {
        let total = match rate {
            Rate::Frames(units) | Rate::Bits(units) => units,
            Rate::Max => f64::INFINITY,
        };
        let pacer = match spacing {
            Spacing::Constant => Pacer::constant(start, total / queues as f64),
            Spacing::Poisson => {
                Pacer::poisson(start, total / queues as f64, start.wrapping_add(nth))
            }
        };
        Self { rate, pacer }
    }

    /// Accounts for a frame of `size` bytes, and returns when the next is due.
    pub(super) fn advance(&mut self, size: usize) -> u64 {
        self.pacer.advance(self.units(size));
        self.pacer.due()
    }

    fn units(&self, size: usize) -> u64 {
        if matches!(self.rate, Rate::Bits(_)) { 8 * (size + WIRE_OVERHEAD) as u64 } else { 1 }
    }
}

pub struct Synthetic {
    frames: Frames,
    schedule: Schedule,
}

impl Synthetic {
    /// The source for queue `nth` of `queues`.
    pub fn new(options: &Options, frames: Frames, (nth, queues): (u64, u64), start: u64) -> Self {
        let rate = options.rate().unwrap_or(Rate::Max);
        // Offset each queue by one gap, so that the combined traffic is evenly spaced too.
        let gap = Pacer::constant(start, rate.frames_per_second(frames.size_after(0) as f64));
        Self {
            frames,
            schedule: Schedule::new(rate, options.spacing, (nth, queues), gap.due_after(nth)),
        }
    }

    #[inline]
    fn fill(&mut self, burst: &mut Burst, most: usize, now: u64, pool: &Pool, caches: &mut Caches) {
        if self.schedule.rate == Rate::Max {
            let count = if self.schedule.pacer.due() <= now { most } else { 0 };
            return self.frames.fill(burst, caches.of(pool), count, || []);
        }
        let (mut ahead, mut count) = (self.schedule.pacer.clone(), 0);
        while count < most && ahead.due() <= now {
            ahead.advance(self.schedule.units(self.frames.size_after(count)));
            count += 1;
        }
        self.frames.fill(burst, caches.of(pool), count, || []);
        if burst.len() == count {
            self.schedule.pacer = ahead;
        } else {
            // The pool ran short, so the others are still due.
            burst.iter().for_each(|packet| {
                self.schedule.advance(packet.len() + FCS);
            });
        }
    }
}
