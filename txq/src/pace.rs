//! Pacing: when each packet is due.

use std::time::{Duration, Instant};

use pollmode_mbuf::cycles;

/// Long enough to learn the counter's rate to a few parts in a million.
const CALIBRATION: Duration = Duration::from_millis(10);

/// Nanoseconds since it was made, cheap enough for a poll loop. Copies agree, on any CPU.
///
/// It reads the time-stamp counter if that runs at one rate in every power state, and otherwise the
/// system's monotonic clock.
#[derive(Clone, Copy, Debug)]
pub struct Timer {
    origin: Instant,
    /// The counter at the origin, and the nanoseconds in 2³² of its ticks.
    counter: Option<(u64, u64)>,
}

impl Timer {
    /// Makes one, which takes 10 ms.
    pub fn calibrate() -> Self {
        let (origin, first) = read_both();
        let counter = is_counter_steady().then(|| {
            std::thread::sleep(CALIBRATION);
            let (later, last) = read_both();
            (
                first,
                (((later - origin).as_nanos() << 32) / u128::from(last.wrapping_sub(first).max(1)))
                    as u64,
            )
        });
        Self { origin, counter }
    }

    /// The time now.
    #[inline]
    pub fn now(&self) -> u64 {
        match self.counter {
            Some((first, scale)) => {
                ((u128::from(cycles().saturating_sub(first)) * u128::from(scale)) >> 32) as u64
            }
            None => self.origin.elapsed().as_nanos() as u64,
        }
    }

    /// Whether it reads the time-stamp counter.
    pub fn uses_tsc(&self) -> bool {
        self.counter.is_some()
    }
}

/// The clock and the counter at one moment: the closest of several tries, since any may be interrupted.
fn read_both() -> (Instant, u64) {
    let read = |_| {
        let (before, time, after) = (cycles(), Instant::now(), cycles());
        (after.wrapping_sub(before), time, before.midpoint(after))
    };
    (0..16).map(read).min().map(|(_, time, ticks)| (time, ticks)).expect("there were tries")
}

fn is_counter_steady() -> bool {
    let cpus = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    // Arm's counter has a fixed rate by definition.
    cfg!(target_arch = "aarch64")
        || [" constant_tsc", " nonstop_tsc"].iter().all(|flag| cpus.contains(flag))
}

/// A schedule of so many units a second, in the nanoseconds of a [`Timer`]. A unit may be a packet or a bit.
///
/// It never drifts or forgives: after a stall, all that was missed is due at once.
#[derive(Clone, Debug)]
pub struct Pacer {
    start: u64,
    /// Nanoseconds for each unit.
    gap: f64,
    /// The units that have passed.
    position: f64,
    dice: Option<fastrand::Rng>,
}

#[expect(clippy::cast_sign_loss, reason = "times and counts are not negative")]
impl Pacer {
    /// Even gaps, with the first packet due at `start`. At an infinite rate all are due then.
    pub fn constant(start: u64, per_second: f64) -> Self {
        Self { start, gap: 1e9 / per_second, position: 0.0, dice: None }
    }

    /// Random gaps with that mean, as between the events of a Poisson process.
    pub fn poisson(start: u64, per_second: f64, seed: u64) -> Self {
        Self { dice: Some(fastrand::Rng::with_seed(seed)), ..Self::constant(start, per_second) }
    }

    /// When the next packet is due.
    #[inline]
    pub fn due(&self) -> u64 {
        self.due_after(0)
    }

    /// When the packet after `units` more is due, at the mean rate.
    #[inline]
    pub fn due_after(&self, units: u64) -> u64 {
        self.start.saturating_add(((self.position + units as f64) * self.gap) as u64)
    }

    /// How many units are due by `now`, at the mean rate.
    #[inline]
    pub fn backlog(&self, now: u64) -> u64 {
        now.checked_sub(self.start)
            .map_or(0, |elapsed| ((elapsed + 1) as f64 / self.gap - self.position).ceil() as u64)
    }

    /// Moves on by one gap, of `units` on average.
    #[inline]
    pub fn advance(&mut self, units: u64) {
        self.position +=
            units as f64 * self.dice.as_mut().map_or(1.0, |dice| -(1.0 - dice.f64()).ln());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_gap_that_is_no_whole_number_does_not_drift() {
        let mut pacer = Pacer::constant(1000, 14_880_952.0);
        assert_eq!([999, 1000, 1066, 1067].map(|now| pacer.backlog(now)), [0, 1, 1, 2]);
        (0..14_880_952).for_each(|_| pacer.advance(1));
        assert!(pacer.due().abs_diff(1_000_001_000) <= 1 && pacer.backlog(1_000_000_000) == 0);
        assert_eq!([6, 7].map(|now| Pacer::constant(7, f64::INFINITY).backlog(now)), [0, u64::MAX]);
    }

    #[test]
    fn poisson_gaps_are_exponential() {
        let mut pacer = Pacer::poisson(0, 1000.0, 1);
        let mut gap = || {
            let before = pacer.due();
            pacer.advance(1);
            (pacer.due() - before) as f64 / 1e6
        };
        let gaps: Vec<_> = (0..200_000).map(|_| gap()).collect();
        assert!((gaps.iter().sum::<f64>() / 200_000.0 - 1.0).abs() < 0.01);
        for length in [0.1, 1.0, 3.0] {
            let longer = gaps.iter().filter(|&&gap| gap > length).count() as f64 / 200_000.0;
            assert!((longer - (-length).exp()).abs() < 0.005, "{longer} are longer than {length}");
        }
    }

    #[test]
    fn the_timer_keeps_the_systems_time() {
        let timer = Timer::calibrate();
        let (outer, start, inner) = (Instant::now(), timer.now(), Instant::now());
        std::thread::sleep(Duration::from_millis(50));
        let (least, measured, most) =
            (inner.elapsed(), Duration::from_nanos(timer.now() - start), outer.elapsed());
        assert!(
            (least.mul_f64(0.999)..most.mul_f64(1.001)).contains(&measured),
            "{least:?} {measured:?} {most:?}"
        );
    }
}
