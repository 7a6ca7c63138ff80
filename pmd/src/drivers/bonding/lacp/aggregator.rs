//! The selection logic (5.4.14): of the aggregates that the members could form, a bond uses one.

use super::pdu::Identity;
use super::port::Port;
use crate::drivers::bonding::options::AggMode;

/// Selects the members of the best aggregate. Each port comes with its speed, if that is known.
pub(crate) fn select(ports: &mut [(Option<u32>, &mut Port)], mode: AggMode) {
    let merit = |aggregate: &Identity| {
        let is_own = |port: &Port| port.aggregate() == Some(*aggregate) && !port.is_refused();
        let own = || ports.iter().filter(|(_, port)| is_own(port));
        let is_in_use = own().any(|(_, port)| port.is_selected());
        let bandwidth: u64 = own().map(|(speed, _)| u64::from(speed.unwrap_or(1))).sum();
        let count = own().count() as u64;
        match mode {
            AggMode::Stable => [is_in_use.into(), bandwidth, count],
            AggMode::Bandwidth => [bandwidth, is_in_use.into(), count],
            AggMode::Count => [count, is_in_use.into(), bandwidth],
        }
    };
    // Of equals this takes the last, and so the first member's.
    let best = ports.iter().rev().filter_map(|(_, port)| port.aggregate()).max_by_key(merit);
    for (_, port) in ports {
        port.set_selected(best.is_some() && port.aggregate() == best);
    }
}
