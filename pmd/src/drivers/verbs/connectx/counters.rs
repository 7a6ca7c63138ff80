//! The card's own counters. They cover the whole port and run from boot, so each is taken from where
//! it stood when the port was opened.

use std::collections::BTreeMap;

use super::card::Card;
use crate::driver::DeviceCounters;
use crate::transport::rdma::read;

/// The ethtool counters whose names have one of these tell of loss or back-pressure.
const OF_INTEREST: [&str; 6] = ["discard", "drop", "crc", "pause", "err", "out_of_buffer"];

#[derive(Default)]
pub(super) struct Counters {
    missed: Option<Growth>,
    ethtool: BTreeMap<String, Growth>,
}

/// How much a count has grown, even if it was reset on the way.
#[derive(Clone, Copy)]
struct Growth {
    last: u64,
    total: u64,
}

impl Growth {
    fn from(last: u64) -> Self {
        Self { last, total: 0 }
    }

    fn observe(&mut self, now: u64) -> u64 {
        self.total += now.checked_sub(self.last).unwrap_or(now);
        self.last = now;
        self.total
    }
}

impl Counters {
    /// Reads what the card has missed. On mlx5 that has 32 bits, so it must be read before it wraps twice.
    pub(super) fn sample(&mut self, card: &Card) {
        let Some(now) = read(&card.missed_file) else { return };
        let growth = self.missed.get_or_insert(Growth::from(now));
        if !card.capabilities.is_mlx4() && now < growth.last {
            growth.observe(1 << 32);
            growth.last = 0;
        }
        growth.observe(now);
    }

    /// Takes `card`, which was opened anew, to have missed nothing so far.
    pub(super) fn rebase(&mut self, card: &Card) {
        if let Some(growth) = &mut self.missed {
            growth.last = read(&card.missed_file).unwrap_or(0);
        }
    }

    pub(super) fn read(&mut self, card: &Card) -> DeviceCounters {
        let statistics = card
            .interface
            .as_ref()
            .and_then(|interface| interface.statistics().ok())
            .unwrap_or_default();
        for (name, now) in statistics {
            if OF_INTEREST.iter().any(|part| name.contains(part)) {
                self.ethtool.entry(name).or_insert(Growth::from(now)).observe(now);
            }
        }
        DeviceCounters {
            // A card that is gone has missed no more than it had.
            missed: self.missed.map(|growth| growth.total),
            extra: self.ethtool.iter().map(|(name, growth)| (name.clone(), growth.total)).collect(),
        }
    }
}
