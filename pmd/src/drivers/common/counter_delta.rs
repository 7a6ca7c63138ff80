//! Device counters run from boot. A port reports how much they have grown since it first read them.

use std::collections::BTreeMap;

use super::interface::Interface;

/// How much a count has grown, even if it was reset on the way.
#[derive(Clone, Copy)]
pub(crate) struct CounterDelta {
    pub(crate) last: u64,
    pub(crate) total: u64,
}

impl CounterDelta {
    pub(crate) fn from(last: u64) -> Self {
        Self { last, total: 0 }
    }

    pub(crate) fn observe(&mut self, now: u64) -> u64 {
        self.total += now.checked_sub(self.last).unwrap_or(now);
        self.last = now;
        self.total
    }
}

/// The deltas of an interface's `ethtool -S` counters.
#[derive(Default)]
pub(crate) struct EthtoolDeltas(BTreeMap<String, CounterDelta>);

impl EthtoolDeltas {
    /// Reads the counters whose names contain one of `parts`.
    pub(crate) fn read(
        &mut self,
        interface: Option<&Interface>,
        parts: &[&str],
    ) -> Vec<(String, u64)> {
        let counts = interface.and_then(|interface| interface.ethtool().statistics().ok());
        for (name, now) in counts.unwrap_or_default() {
            if parts.iter().any(|part| name.contains(part)) {
                self.0.entry(name).or_insert(CounterDelta::from(now)).observe(now);
            }
        }
        self.0.iter().map(|(name, delta)| (name.clone(), delta.total)).collect()
    }
}

/// The frames that an interface's card has had no room for while a port received from it.
#[derive(Default)]
pub(crate) struct CardDrops {
    /// `None` while the port does not receive.
    last: Option<u64>,
    total: u64,
}

impl CardDrops {
    /// The total so far, given a way to read the card's count. What is dropped from now on counts only if the port
    /// `is_receiving`.
    pub(crate) fn read(&mut self, count: impl FnOnce() -> Option<u64>, is_receiving: bool) -> u64 {
        if self.last.is_some() || is_receiving {
            let now = count().or(self.last);
            self.total +=
                self.last.zip(now).map_or(0, |(last, now)| CounterDelta::from(last).observe(now));
            self.last = now.filter(|_| is_receiving);
        }
        self.total
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cards_drops_count_only_while_the_port_receives() {
        let mut drops = CardDrops::default();
        let readings = [
            ("the count from before the start", Some(100), true, 0),
            ("drops", Some(105), true, 5),
            ("a failed reading", None, true, 5),
            ("drops up to a stop", Some(107), false, 7),
            ("drops while stopped", Some(200), false, 7),
            ("a start", Some(300), true, 7),
            ("a reset of the card", Some(3), true, 10),
        ];
        for (event, count, is_receiving, total) in readings {
            assert_eq!(drops.read(|| count, is_receiving), total, "after {event}");
        }
    }
}
