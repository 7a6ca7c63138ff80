//! Joining the queues that a device has to those that its port offers.

use std::sync::Arc;

use pollmode_rxq::{Fragments, Policy, Receive, Silence, Source, regroup, spread};
use pollmode_txq::{Discard, EgressRules, OffloadQueue, Sink, Transmit, share_device};

use super::State;
use crate::driver::FilterBy;
use crate::flow::Hits;
use crate::plan::PortPlan;
use crate::port::queue::{RxSlot, TxSlot};
use crate::{DropReason, Mbuf, Pool, RssConfig, RssFields, Steering};

impl State {
    /// Gives each receive queue its source, which first delivers what is `unread` there.
    pub(super) fn install(&mut self, queues: Vec<Box<dyn Receive>>, unread: Vec<Vec<Mbuf>>) {
        let states =
            self.rx[..self.plan.config.rx_queues.into()].iter().map(|slot| Arc::clone(&slot.state));
        self.has_parent = self.needs_parent();
        let mut sources = if self.has_parent {
            spread(queues, &states.collect::<Vec<_>>(), |queue| self.plan.child_depth_of(queue))
        } else {
            let queues =
                queues.into_iter().chain(std::iter::repeat_with(|| Box::new(Silence) as _));
            queues.zip(states).map(|(queue, state)| Source::direct(queue, state)).collect()
        };
        self.has_requeued = !unread.is_empty();
        // In reverse, since each batch is put in front. The packets of a removed queue go to another.
        for (queue, unread) in unread.into_iter().enumerate().rev() {
            match queue.checked_rem(sources.len()) {
                Some(target) => sources[target].put_back(unread),
                None => self.rx[queue].state.ledger.dropped(DropReason::Stopped, unread.len()),
            }
        }
        self.rebuild_policy();
        sources.iter_mut().zip(0..).for_each(self.source_configurator());
        RxSlot::change_all(&mut self.rx, |empty| {
            empty.iter_mut().zip(sources).for_each(|(empty, source)| **empty = Some(source));
        });
    }

    /// Gives all the receive queues the policy and the rules at one moment, and a parent if they need one.
    pub(super) fn publish(&mut self) {
        self.publish_and(|_| ());
    }

    /// As [`publish`](Self::publish), and runs `also` on each queue's hits before that queue goes on.
    pub(super) fn publish_and(&mut self, mut also: impl FnMut(&mut [Hits])) {
        if !self.is_started() {
            return;
        }
        let (configure, needs_parent) = (self.source_configurator(), self.needs_parent());
        let regroups = std::mem::replace(&mut self.has_parent, needs_parent) != needs_parent;
        self.has_requeued |= regroups;
        let depths: Option<Vec<_>> = (regroups && needs_parent)
            .then(|| (0..self.rx.len()).map(|queue| self.plan.child_depth_of(queue)).collect());
        RxSlot::change_all(&mut self.rx, |places| {
            let mut sources: Vec<_> =
                places.iter_mut().filter_map(|place| place.as_mut()).collect();
            if regroups {
                regroup(&mut sources, depths.as_deref());
            }
            for (source, queue) in sources.into_iter().zip(0..) {
                configure((source, queue));
                also(source.hits());
            }
        });
        self.publish_egress(also);
    }

    pub(super) fn publish_egress(&self, mut also: impl FnMut(&mut [Hits])) {
        let matcher = self.rules.has_egress().then(|| self.rules.matcher());
        self.egress.iter().for_each(|rules| rules.set(matcher, &mut also));
    }

    /// Returns the queues that have delivered their requeued packets to the fast path.
    pub(super) fn settle(&mut self) {
        if self.has_requeued {
            self.has_requeued = RxSlot::change_all(&mut self.rx, |places| {
                let sources = places.iter_mut().filter_map(|place| place.as_mut());
                sources.fold(false, |waiting, source| !source.settle() | waiting)
            });
        }
    }

    fn needs_parent(&self) -> bool {
        self.plan.steering(self.rules.steers_in_software()) != Steering::Device
    }

    fn source_configurator(&self) -> impl Fn((&mut Source, u16)) + use<> {
        let device_rewrites = self.has_had_rewrites && self.policy.device_annotates;
        // A policy must not undo what a rule in the device has done, so then software matches those too.
        // It also rewrites what the device has left: frames from before a rule was there, and congested ones.
        let matches = self.rules.has_any_in_software()
            || (self.rules.has_ingress() && (self.policy.is_active() || device_rewrites))
            || self.rules.matcher().drops_by_port();
        let (policy, rules) =
            (Arc::clone(&self.policy), matches.then(|| Arc::clone(self.rules.matcher())));
        let (targets, offloads) =
            (self.rules.targets(), self.plan.config.rx_queue_offloads.clone());
        move |(source, queue)| {
            let own = offloads.get(&queue).copied().unwrap_or_default();
            source.set_policy(&policy);
            source.set_own_policy(Policy {
                strip_vlan: own.strip_vlan && !policy.strip_vlan,
                verify_checksums: own.verify_checksums && !policy.verify_checksums,
                ..Policy::default()
            });
            source.set_device_rewrites(device_rewrites);
            source.set_rules(rules.as_ref(), &targets);
        }
    }

    /// Works out the receive-side work that the device leaves to software.
    pub(super) fn rebuild_policy(&mut self) {
        let status = self.status();
        self.publish_queue_map(&status);
        let (mac, plan) = (status.mac, &self.plan);
        let (config, soft_rss) = (&plan.config, plan.soft_rss());
        self.policy = Arc::new(Policy {
            filter: (self.filter_by == FilterBy::Software && !config.filter.admits_everything())
                .then(|| (mac, config.filter.clone())),
            device_annotates: plan.needs.annotates,
            device_spreads: !plan.has_software_parent(),
            strip_vlan: config.strip_vlan,
            qinq: config.qinq,
            table: config
                .toeplitz()
                .and_then(|rss| rss.effective_table(config.rx_queues).ok())
                .or_else(|| RssConfig::new(RssFields::IP).effective_table(config.rx_queues).ok())
                .unwrap_or_default(),
            split: (!config.split.is_empty()).then(|| (config.split.clone(), self.pool.clone())),
            verify_checksums: config.verify_checksums,
            fragments: soft_rss
                .as_ref()
                .filter(|_| plan.has_software_parent())
                .and_then(Fragments::of),
            soft_rss,
        });
    }
}

/// A sink for each of the port's transmit queues, and the egress rules of each of the device's.
pub(super) fn sinks(
    plan: &PortPlan,
    queues: Vec<Box<dyn Transmit>>,
    slots: &[TxSlot],
    pool: &Pool,
) -> (Vec<Sink>, Vec<Arc<EgressRules>>) {
    let ledgers: Vec<_> =
        slots[..plan.config.tx_queues.into()].iter().map(|slot| Arc::clone(&slot.taken)).collect();
    // Each of the device's queues serves a run of the port's, and the runs are as even as can be.
    let runs = if plan.shares_tx() { queues.len() } else { ledgers.len() };
    let queues = queues.into_iter().chain(std::iter::repeat_with(|| Box::new(Discard) as _));
    let mut egress = Vec::new();
    let sinks_of = |(run, queue)| {
        let device = OffloadQueue::new(queue, pool.clone());
        let first = run * ledgers.len() / runs;
        egress.push(device.egress_rules());
        match &ledgers[first..(run + 1) * ledgers.len() / runs] {
            [only] => vec![Sink::direct(device, Arc::clone(only))],
            several => share_device(device, several, |nth| plan.shared_tx_depth_of(first + nth)),
        }
    };
    let sinks = (0..runs).zip(queues).flat_map(sinks_of).collect();
    (sinks, egress)
}
