//! The flows that carry out a port's MAC filter.

use std::collections::{BTreeMap, BTreeSet};

use pollmode_verbs::{Flow, FlowKind, Match};

use super::parents::Parent;
use crate::driver::FilterBy;
use crate::header::MacAddr;
use crate::{Error, MacFilter, Result};

/// The least urgent priority of each family, which leaves the others to the application's rules.
const MLX4_PRIORITY: u16 = 0xfff;
const MLX5_PRIORITY: u16 = 15;

/// There is a flow for each address in each VLAN, on each parent.
const MAX_ADDRESSES: usize = 126;
const MAX_VLANS: usize = 127;

const GROUP_BIT: MacAddr = MacAddr([1, 0, 0, 0, 0, 0]);
const EVERY_BIT: MacAddr = MacAddr::BROADCAST;

pub(super) struct Flows {
    /// By the index of the parent, and what the flow takes.
    attached: BTreeMap<(usize, FlowKind), Flow>,
    parents: Vec<Parent>,
    own: MacAddr,
    is_mlx4: bool,
}

/// Refuses a filter that is too large. Says who applies it exactly; the flows admit no less.
pub(super) fn check(filter: &MacFilter, is_mlx4: bool) -> Result<FilterBy> {
    if filter.addresses.len() > MAX_ADDRESSES || filter.vlans.len() > MAX_VLANS {
        let large = Error::config(format!(
            "the filter has over {MAX_ADDRESSES} addresses or {MAX_VLANS} VLANs"
        ));
        return Err(large.with_remedy("use all-multicast or promiscuous mode instead"));
    }
    // No flow can ask for "no tag", and mlx4's catch-all for multicast cannot ask for a VLAN.
    let inexact =
        filter.vlans.contains(&0) || (is_mlx4 && filter.all_multicast && !filter.vlans.is_empty());
    Ok(if inexact { FilterBy::Software } else { FilterBy::Device })
}

impl Flows {
    pub(super) fn new(parents: Vec<Parent>, own: MacAddr, is_mlx4: bool) -> Self {
        Self { attached: BTreeMap::new(), parents, own, is_mlx4 }
    }

    /// Attaches what is new before it detaches what is old, so that no wanted frame is lost, and a
    /// failure leaves the old filter in force. The more specific parents come first: mlx5 gives all
    /// multicast flows one priority, and then only their order can decide.
    pub(super) fn apply(&mut self, filter: &MacFilter) -> Result<()> {
        let wanted: BTreeSet<_> = self
            .parents
            .iter()
            .enumerate()
            .flat_map(|(index, parent)| {
                self.kinds(filter, parent).into_iter().map(move |kind| (index, kind))
            })
            .collect();
        let attach = |&(index, kind): &(usize, FlowKind)| {
            Ok(((index, kind), Flow::attach(&self.parents[index].pair, kind)?))
        };
        let added = wanted
            .iter()
            .filter(|key| !self.attached.contains_key(key))
            .map(attach)
            .collect::<Result<Vec<_>>>()?;
        self.attached.retain(|key, _| wanted.contains(key));
        self.attached.extend(added);
        Ok(())
    }

    fn kinds(&self, filter: &MacFilter, parent: &Parent) -> Vec<FlowKind> {
        if filter.isolated {
            return Vec::new();
        }
        let mut destinations = vec![(self.own, EVERY_BIT), (MacAddr::BROADCAST, EVERY_BIT)];
        destinations.extend(filter.addresses.iter().map(|&address| (address, EVERY_BIT)));
        let mut kinds = Vec::new();
        match (filter.promiscuous, filter.all_multicast, self.is_mlx4) {
            // These take only what nobody else does, so the port's own addresses still need their flows.
            (true, _, true) => kinds.push(FlowKind::Leftovers),
            (false, true, true) => kinds.push(FlowKind::MulticastLeftovers),
            (true, _, false) => destinations = vec![(MacAddr::default(), MacAddr::default())],
            (false, true, false) => destinations.push((GROUP_BIT, GROUP_BIT)),
            (false, false, _) => {}
        }
        let any_vlan = filter.promiscuous || filter.vlans.is_empty() || filter.vlans.contains(&0);
        let vlans: Vec<_> =
            if any_vlan { vec![None] } else { filter.vlans.iter().copied().map(Some).collect() };
        let priority = if self.is_mlx4 { MLX4_PRIORITY } else { MLX5_PRIORITY }
            - parent.protocols.len() as u16;
        for (destination, destination_mask) in destinations {
            let pattern = |&vlan| Match {
                destination,
                destination_mask,
                vlan,
                protocols: parent.protocols,
                mark: None,
            };
            kinds.extend(vlans.iter().map(|vlan| FlowKind::Matching(pattern(vlan), priority)));
        }
        kinds
    }
}
