//! One trial: what is offered, what became of it, and whose fault that is.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use serde::Serialize;

use super::rx_counter::Latencies;
use crate::traffic::Size;

/// The generator has offered a rate if it comes this close.
const CLOSE_ENOUGH: f64 = 0.99;

/// What runs trials: real ports, or in tests a simulation.
pub trait Tester {
    fn run(&mut self, offer: &Offer) -> Result<Trial, Stop>;
}

/// Why there will be no more trials.
#[derive(Debug)]
pub enum Stop {
    Interrupted,
    Failed(pollmode::Error),
}

impl From<pollmode::Error> for Stop {
    fn from(error: pollmode::Error) -> Self {
        Self::Failed(error)
    }
}

/// The load to offer in each direction.
#[derive(Clone, Copy, Debug)]
pub struct Offer {
    pub size: Size,
    /// Frames a second. It may be infinite.
    pub rate: f64,
    pub amount: Amount,
    pub purpose: Purpose,
}

#[derive(Clone, Copy, Debug)]
pub enum Amount {
    Time(Duration),
    Frames(u64),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    Count,
    Latency,
    /// To check that frames get through at all.
    Probe,
}

impl Offer {
    /// Frames to be counted, at `rate` for `length`.
    pub fn timed(size: Size, rate: f64, length: Duration) -> Self {
        Self { size, rate, amount: Amount::Time(length), purpose: Purpose::Count }
    }

    /// How many frames. For a time at an infinite rate, there is no limit.
    #[expect(clippy::cast_sign_loss, reason = "a rate is not negative")]
    pub fn frames(&self) -> u64 {
        match self.amount {
            Amount::Time(time) => ((self.rate * time.as_secs_f64()).round() as u64).max(1),
            Amount::Frames(frames) => frames,
        }
    }
}

#[derive(Clone, Debug)]
pub struct Trial {
    pub offer: Offer,
    /// One for each direction.
    pub per_direction: Vec<DirectionStats>,
    /// How our ports' own counters changed, where they did.
    pub counters: BTreeMap<String, u64>,
}

/// What became of the frames of one direction.
#[derive(Clone, Debug, Default, Serialize)]
pub struct DirectionStats {
    /// How long sending took, with the last frame's gap.
    pub seconds: f64,
    pub sent: u64,
    /// Without duplicates.
    pub received: u64,
    pub duplicates: u64,
    pub reordered: u64,
    /// Frames of an earlier trial.
    pub stragglers: u64,
    pub foreign: u64,
    /// What our receiving port dropped.
    pub own_drops: u64,
    /// Frames that were sent back to back, to catch up after a generator stall.
    pub rushed: u64,
    #[serde(skip)]
    pub latencies: Option<Box<Latencies>>,
}

/// A fault of the tester that makes a trial say nothing about the device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum TesterFault {
    Stalled,
    Receiver,
    Generator,
}

impl fmt::Display for TesterFault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Stalled => {
                "the generator stalled, and its catch-up burst may have caused the loss"
            }
            Self::Receiver => "our own receive side dropped frames",
            Self::Generator => "the generator could not offer the rate",
        })
    }
}

/// A trial's verdict is the greatest of its directions'.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Verdict {
    Passed,
    Unclear(TesterFault),
    /// The device lost more than all that the tester can be blamed for.
    Failed,
}

impl DirectionStats {
    pub fn lost(&self) -> u64 {
        self.sent.saturating_sub(self.received)
    }

    /// The lost frames that our own receiving port does not account for.
    pub fn lost_elsewhere(&self) -> u64 {
        self.lost().saturating_sub(self.own_drops)
    }

    pub fn offered_rate(&self) -> f64 {
        self.sent as f64 / self.seconds.max(1e-9)
    }

    /// Adds another queue's or trial's counts. Its time is left to the caller.
    pub fn add(&mut self, other: &Self) {
        self.sent += other.sent;
        self.received += other.received;
        self.duplicates += other.duplicates;
        self.reordered += other.reordered;
        self.stragglers += other.stragglers;
        self.foreign += other.foreign;
        self.own_drops += other.own_drops;
        self.rushed += other.rushed;
        if let Some(latencies) = &other.latencies {
            self.latencies.get_or_insert_default().add(latencies);
        }
    }

    pub fn is_short_of(&self, offer: &Offer) -> bool {
        let is_slow = offer.rate.is_finite() && self.offered_rate() < offer.rate * CLOSE_ENOUGH;
        is_slow || matches!(offer.amount, Amount::Frames(frames) if self.sent < frames)
    }

    fn verdict(&self, offer: &Offer, tolerance: f64) -> Verdict {
        let is_tolerated = |lost: u64| lost as f64 <= self.sent as f64 * tolerance;
        if !is_tolerated(self.lost_elsewhere().saturating_sub(self.rushed)) {
            Verdict::Failed
        } else if self.is_short_of(offer) {
            Verdict::Unclear(TesterFault::Generator)
        } else if is_tolerated(self.lost()) {
            Verdict::Passed
        } else if is_tolerated(self.lost_elsewhere()) {
            Verdict::Unclear(TesterFault::Receiver)
        } else {
            Verdict::Unclear(TesterFault::Stalled)
        }
    }
}

impl Trial {
    /// Whether the device lost no more than that fraction, each way.
    pub fn verdict(&self, tolerance: f64) -> Verdict {
        let verdicts = self.per_direction.iter().map(|stats| stats.verdict(&self.offer, tolerance));
        verdicts.max().unwrap_or(Verdict::Passed)
    }

    /// Whether a stall of ours could account for over a tenth of the loss.
    pub fn has_stall_loss(&self) -> bool {
        let mut ways = self.per_direction.iter();
        ways.any(|stats| (1..10 * stats.rushed).contains(&stats.lost_elsewhere()))
    }

    /// The rate that the trial proves: the wanted one, unless the generator was measurably slower.
    pub fn proven_rate(&self) -> f64 {
        if self.offered_rate() < self.offer.rate * 0.9995 {
            self.offered_rate()
        } else {
            self.offer.rate
        }
    }

    /// The rate at which frames got through, in the slower direction.
    pub fn delivered_rate(&self) -> f64 {
        self.per_direction
            .iter()
            .map(|stats| stats.received as f64 / stats.seconds.max(1e-9))
            .fold(f64::INFINITY, f64::min)
    }

    pub fn offered_rate(&self) -> f64 {
        self.per_direction.iter().map(DirectionStats::offered_rate).fold(f64::INFINITY, f64::min)
    }

    pub fn has_pause_frames(&self) -> bool {
        self.counters.keys().any(|name| counts_pause_frames(name))
    }
}

fn counts_pause_frames(counter: &str) -> bool {
    counter.contains("pause") || counter.contains("xoff")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pause_frames_are_known_by_each_drivers_name_for_them() {
        // Those of mlx5, igb and ice.
        for name in ["rx_pause_ctrl_phy", "rx_flow_control_xoff", "ethtool_link_xoff_rx.nic"] {
            assert!(counts_pause_frames(name), "{name}");
        }
        assert!(!counts_pause_frames("rx_packets"));
    }
}
