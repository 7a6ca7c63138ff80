//! Where frames come from, and when each is due.

use std::time::Duration;

use pollmode::pace::Pacer;
use pollmode::{Burst, Caches, Mbuf, Pool, RxQueue};

use super::options::{Options, Spacing};
use crate::traffic::{BURST, Ends, FCS, Frames, Rate, WIRE_OVERHEAD};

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
            Self::Replay(replay) => return replay.fill(burst, most, now, caches),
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
struct Schedule {
    rate: Rate,
    pacer: Pacer,
}

impl Schedule {
    fn new(rate: Rate, spacing: Spacing, (nth, queues): (u64, u64), start: u64) -> Self {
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

    fn units(&self, size: usize) -> u64 {
        if matches!(self.rate, Rate::Bits(_)) { 8 * (size + WIRE_OVERHEAD) as u64 } else { 1 }
    }
}

pub struct Synthetic {
    frames: Frames,
    schedule: Schedule,
}

impl Synthetic {
    /// The source of the nth of so many queues.
    pub fn new(
        options: &Options,
        ends: &Ends,
        sizes: &[usize],
        (nth, queues): (u64, u64),
        start: u64,
    ) -> Self {
        let rate = options.rate().unwrap_or(Rate::Max);
        // The queues take turns, so that their frames are evenly spaced together too.
        let gap = Pacer::constant(start, rate.frames_per_second(sizes[0] as f64));
        Self {
            frames: Frames::new(ends, sizes).staggered(nth, queues),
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
                self.schedule.pacer.advance(self.schedule.units(packet.len() + FCS));
            });
        }
    }
}

pub struct Replay {
    capture: RxQueue,
    read: Burst,
    /// With none, the recorded gaps are divided by `speed`.
    schedule: Option<Schedule>,
    speed: f64,
    start: u64,
    /// The recorded time of the first frame in `read`, and how much recorded time has led up to it.
    recorded: Option<(Duration, Duration)>,
    due: u64,
}

impl Replay {
    pub fn new(options: &Options, capture: RxQueue, start: u64) -> Self {
        let schedule =
            options.rate().map(|rate| Schedule::new(rate, options.spacing, (0, 1), start));
        Self {
            capture,
            read: Burst::new(BURST),
            schedule,
            speed: options.speed,
            start,
            recorded: None,
            due: start,
        }
    }

    fn fill(&mut self, burst: &mut Burst, most: usize, now: u64, caches: &mut Caches) -> bool {
        burst.set_limit(most);
        while burst.room() > 0 {
            if self.read.is_empty() && self.capture.receive(&mut self.read, caches) == 0 {
                return self.capture.has_backlog();
            }
            if self.schedule.is_none() {
                self.follow(self.read.first().and_then(Mbuf::time));
            }
            if self.due > now {
                break;
            }
            if let Some(schedule) = &mut self.schedule {
                schedule.pacer.advance(schedule.units(self.read[0].len() + FCS));
                self.due = schedule.pacer.due();
            }
            burst.take_from(&mut self.read, 1);
        }
        true
    }

    /// Time that runs backwards, as when the capture starts again, is no gap.
    fn follow(&mut self, time: Option<Duration>) {
        let Some(time) = time else { return };
        let (last, elapsed) = self.recorded.unwrap_or((time, Duration::ZERO));
        let elapsed = elapsed.saturating_add(time.saturating_sub(last));
        self.recorded = Some((time, elapsed));
        self.due = Pacer::constant(self.start, self.speed * 1e9)
            .due_after(elapsed.as_nanos().try_into().unwrap_or(u64::MAX));
    }
}
