//! A token bucket, and the three-colour markers of RFC 2697 and RFC 2698.
//!
//! Rates are for each second, and amounts are in any unit: bytes, or packets. `now` is the time since any fixed moment, such as
//! `Worker::now`. Buckets begin full, and no token is lost to rounding.
//!
//! ```
//! # use pollmode_mbuf::meter::{Colour, Marker, Profile};
//! use std::time::Duration;
//!
//! let mut marker = Marker::new(Profile::SingleRate { cir: 1000, cbs: 1500, ebs: 1500 });
//! assert_eq!([0; 3].map(|_| marker.mark(1500, Duration::ZERO)), [Colour::Green, Colour::Yellow, Colour::Red]);
//! assert_eq!(marker.mark(1000, Duration::from_secs(1)), Colour::Green);
//! ```

use std::time::Duration;

/// Tokens are kept in such parts, so that each nanosecond adds a whole number of them.
const PARTS: u128 = 1_000_000_000;

/// Lets through a rate, with bursts up to a size.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TokenBucket {
    rate: u64,
    size: u128,
    level: u128,
    filled_at: Duration,
}

impl TokenBucket {
    /// A bucket that gains `rate` tokens a second, and holds `size`.
    pub fn new(rate: u64, size: u64) -> Self {
        let size = u128::from(size) * PARTS;
        Self { rate, size, level: size, filled_at: Duration::ZERO }
    }

    /// Takes `amount` tokens if it has so many, and returns whether it did.
    #[inline]
    pub fn take(&mut self, amount: u64, now: Duration) -> bool {
        self.fill(now);
        self.spend(amount)
    }

    /// Returns what overflowed.
    #[inline]
    fn fill(&mut self, now: Duration) -> u128 {
        let elapsed = now.saturating_sub(self.filled_at).as_nanos().min(u64::MAX.into());
        self.filled_at = self.filled_at.max(now);
        self.add(elapsed * u128::from(self.rate))
    }

    #[inline]
    fn add(&mut self, parts: u128) -> u128 {
        let taken = parts.min(self.size - self.level);
        self.level += taken;
        parts - taken
    }

    #[inline]
    fn spend(&mut self, amount: u64) -> bool {
        self.level.checked_sub(u128::from(amount) * PARTS).map(|left| self.level = left).is_some()
    }
}

/// How a packet keeps to a [`Profile`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Colour {
    /// It is within the committed rate and burst.
    Green,
    /// It is beyond those, but within the excess burst or the peak rate.
    Yellow,
    /// It is beyond all.
    Red,
}

/// The rates and burst sizes of a [`Marker`], under the RFCs' names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Profile {
    /// RFC 2697. With an `ebs` of 0 it is a plain token bucket.
    SingleRate {
        /// The committed rate.
        cir: u64,
        /// The committed burst.
        cbs: u64,
        /// The excess burst.
        ebs: u64,
    },
    /// RFC 2698.
    TwoRate {
        /// The committed rate.
        cir: u64,
        /// The committed burst.
        cbs: u64,
        /// The peak rate, which should be at least `cir`.
        pir: u64,
        /// The peak burst.
        pbs: u64,
    },
}

/// Gives each packet a colour.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Marker {
    committed: TokenBucket,
    /// The peak bucket, or else the excess one, which gains only what the committed one has no room for.
    second: TokenBucket,
    has_peak: bool,
}

impl Marker {
    /// A marker whose buckets are full.
    pub fn new(profile: Profile) -> Self {
        let (cir, cbs, second, has_peak) = match profile {
            Profile::SingleRate { cir, cbs, ebs } => (cir, cbs, TokenBucket::new(0, ebs), false),
            Profile::TwoRate { cir, cbs, pir, pbs } => (cir, cbs, TokenBucket::new(pir, pbs), true),
        };
        Self { committed: TokenBucket::new(cir, cbs), second, has_peak }
    }

    /// The colour of a packet of this `size`, in the colour-blind mode.
    #[inline]
    pub fn mark(&mut self, size: u64, now: Duration) -> Colour {
        self.mark_aware(Colour::Green, size, now)
    }

    /// Likewise in the colour-aware mode, in which a packet gets no better `colour` than it has.
    #[inline]
    pub fn mark_aware(&mut self, colour: Colour, size: u64, now: Duration) -> Colour {
        let Self { committed, second, has_peak } = self;
        let overflow = committed.fill(now);
        if *has_peak {
            second.fill(now)
        } else {
            second.add(overflow)
        };
        if colour == Colour::Red || (*has_peak && !second.spend(size)) {
            Colour::Red
        } else if colour == Colour::Green && committed.spend(size) {
            Colour::Green
        } else if *has_peak || second.spend(size) {
            Colour::Yellow
        } else {
            Colour::Red
        }
    }
}
