//! The time of day, which tests can set, and the CPU's cycle counter.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, SystemTime};

use rustix::time::{ClockId, clock_gettime};

/// A source of the time since the Unix epoch. Clones tell the same time.
#[derive(Clone, Debug, Default)]
pub struct Clock {
    manual_nanos: Option<Arc<AtomicU64>>,
}

impl Clock {
    /// The system's clock.
    pub fn system() -> Self {
        Self::default()
    }

    /// A clock that stands at `now` until it is advanced.
    pub fn manual(now: Duration) -> Self {
        Self { manual_nanos: Some(Arc::new(AtomicU64::new(now.as_nanos() as u64))) }
    }

    /// Moves a manual clock forward. The system's clock ignores this.
    pub fn advance(&self, by: Duration) {
        if let Some(nanos) = &self.manual_nanos {
            nanos.fetch_add(by.as_nanos() as u64, Ordering::Relaxed);
        }
    }

    /// The time since some fixed moment. Unlike the time of day, it is never set back.
    #[inline]
    #[doc(hidden)]
    pub fn steady(&self) -> Duration {
        match &self.manual_nanos {
            Some(_) => self.now(),
            None => clock_gettime(ClockId::Monotonic).try_into().unwrap_or_default(),
        }
    }

    /// The time since the Unix epoch.
    pub fn now(&self) -> Duration {
        match &self.manual_nanos {
            Some(nanos) => Duration::from_nanos(nanos.load(Ordering::Relaxed)),
            None => SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default(),
        }
    }
}

/// The time-stamp counter, Arm's virtual counter, or else nanoseconds. Only differences mean anything.
#[inline]
pub fn cycles() -> u64 {
    #[cfg(target_arch = "x86_64")]
    #[expect(unsafe_code, reason = "the intrinsic has no safe form")]
    // SAFETY: every x86-64 CPU has RDTSC, and it touches no memory.
    unsafe {
        std::arch::x86_64::_rdtsc()
    }
    #[cfg(target_arch = "aarch64")]
    #[expect(unsafe_code, reason = "reads a system register")]
    // SAFETY: Linux lets every process read this counter, which touches no memory.
    unsafe {
        let ticks;
        std::arch::asm!("mrs {}, cntvct_el0", out(reg) ticks, options(nomem, nostack, preserves_flags));
        ticks
    }
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    {
        Clock::system().steady().as_nanos() as u64
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cycle_counter_runs() {
        let before = cycles();
        std::thread::sleep(Duration::from_millis(2));
        assert!(cycles() > before);
    }

    #[test]
    fn a_manual_clock_moves_only_when_told_and_its_clones_follow() {
        let clock = Clock::manual(Duration::from_secs(7));
        let clone = clock.clone();
        assert_eq!(clone.now(), Duration::from_secs(7));
        clock.advance(Duration::from_nanos(5));
        assert_eq!(clone.now(), Duration::new(7, 5));
    }
}
