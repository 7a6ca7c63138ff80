//! Joining the queues that a device has to those that its port offers.

use std::sync::Arc;

use pollmode_rss::Spreader;
use pollmode_rxq::{Policy, Receive, Silence, Source, spread};
use pollmode_txq::{Discard, Outlet, Sink, Transmit, funnel};

use crate::Pool;
use crate::driver::FilterBy;
use crate::header::MacAddr;
use crate::plan::PortPlan;
use crate::queue::{RxSlot, TxSlot};

/// A source for each of the port's receive queues.
pub(super) fn sources(
    plan: &PortPlan,
    queues: Vec<Box<dyn Receive>>,
    slots: &[RxSlot],
) -> Vec<Source> {
    let states = slots[..plan.config.rx_queues.into()].iter().map(|slot| Arc::clone(&slot.state));
    if plan.has_software_parent() {
        return spread(queues, &states.collect::<Vec<_>>(), plan.child_depth());
    }
    let queues = queues.into_iter().chain(std::iter::repeat_with(|| Box::new(Silence) as _));
    queues.zip(states).map(|(queue, state)| Source::direct(queue, state)).collect()
}

/// A sink for each of the port's transmit queues.
pub(super) fn sinks(
    plan: &PortPlan,
    queues: Vec<Box<dyn Transmit>>,
    slots: &[TxSlot],
    pool: &Pool,
) -> Vec<Sink> {
    let ledgers: Vec<_> =
        slots[..plan.config.tx_queues.into()].iter().map(|slot| Arc::clone(&slot.taken)).collect();
    // Each of the device's queues serves a run of the port's, and the runs are as even as can be.
    let runs = if plan.has_funnel() { queues.len() } else { ledgers.len() };
    let queues = queues.into_iter().chain(std::iter::repeat_with(|| Box::new(Discard) as _));
    let sinks_of = |(run, queue)| {
        let outlet = Outlet::new(queue, pool.clone());
        match &ledgers[run * ledgers.len() / runs..(run + 1) * ledgers.len() / runs] {
            [only] => vec![Sink::direct(outlet, Arc::clone(only))],
            several => funnel(outlet, several, plan.funnel_depth()),
        }
    };
    (0..runs).zip(queues).flat_map(sinks_of).collect()
}

/// The receive-side work that the device leaves to software.
pub(super) fn policy(plan: &PortPlan, mac: MacAddr, filter_by: FilterBy) -> Arc<Policy> {
    let config = &plan.config;
    let rss = config.toeplitz().filter(|_| plan.hashes_in_software());
    Arc::new(Policy {
        filter: (filter_by == FilterBy::Software && !config.filter.admits_everything())
            .then(|| (mac, config.filter.clone())),
        device_annotates: plan.needs.annotates,
        strip_vlan: config.strip_vlan,
        verify_checksums: config.verify_checksums,
        spreader: rss
            .map(|rss| Spreader::new(&rss, config.rx_queues).expect("the plan checked the table")),
    })
}
