//! The flows that carry out a port's MAC filter.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use pollmode_verbs::{Flow, FlowKind, Match};

use super::card::Card;
use super::parents::Parent;
use super::patterns::is_multicast_only;
use super::priority::{self, Purpose};
use crate::base::busy_retry::BusyRetry;
use crate::driver::FilterBy;
use crate::header::MacAddr;
use crate::{Error, MacFilter, Result, logging};

/// There is a flow for each address in each VLAN, on each parent.
const MAX_VLANS: usize = 127;
const REGISTRATION_TIMEOUT: Duration = Duration::from_millis(500);

const GROUP_BIT: MacAddr = MacAddr([1, 0, 0, 0, 0, 0]);
const LAST_BIT: MacAddr = MacAddr([0, 0, 0, 0, 0, 1]);
const NO_BIT: MacAddr = MacAddr([0; 6]);
const EVERY_BIT: MacAddr = MacAddr::BROADCAST;

pub(super) struct Flows {
    /// By the index of the parent, and what the flow takes.
    attached: BTreeMap<(usize, FlowKind), Flow>,
    parents: Vec<Parent>,
    own: MacAddr,
    is_mlx4: bool,
    is_vf: bool,
    /// Whether the flows are in their temporary form, which can be attached beside the usual one without a frame
    /// matching both.
    is_in_transit: bool,
}

/// Refuses a filter that is too large. Returns whether the device or software applies it exactly. The flows admit
/// at least what it does.
pub(super) fn check(filter: &MacFilter, is_mlx4: bool) -> Result<FilterBy> {
    if filter.promiscuous && !filter.isolated && !filter.vlans.is_empty() {
        return Ok(FilterBy::Software);
    }
    if filter.vlans.len() > MAX_VLANS {
        let large = Error::config(format!("the filter has over {MAX_VLANS} VLANs"));
        return Err(large.with_remedy("make the port promiscuous, and software filters them"));
    }
    // No flow can ask for "no tag", and mlx4's catch-all for multicast cannot ask for a VLAN.
    let inexact =
        filter.vlans.contains(&0) || (is_mlx4 && filter.all_multicast && !filter.vlans.is_empty());
    Ok(if inexact { FilterBy::Software } else { FilterBy::Device })
}

impl Flows {
    pub(super) fn new(parents: Vec<Parent>, card: &Card) -> Self {
        let (own, is_mlx4, is_vf) = (card.mac, card.capabilities.is_mlx4(), card.is_vf);
        Self { attached: BTreeMap::new(), parents, own, is_mlx4, is_vf, is_in_transit: false }
    }

    /// Leads the frames to `parents` from now on. None is lost or duplicated, because the new flows
    /// are attached at another priority before the old ones go.
    pub(super) fn move_to(&mut self, parents: &[Parent], filter: &MacFilter) -> Result<()> {
        self.change_form(parents, filter)?;
        if self.is_in_transit
            && let Err(error) = self.change_form(parents, filter)
        {
            logging::debug!("the flows stay at their priority of transit: {error}");
        }
        Ok(())
    }

    fn change_form(&mut self, parents: &[Parent], filter: &MacFilter) -> Result<()> {
        let mut next = Self {
            attached: BTreeMap::new(),
            parents: parents.to_vec(),
            is_in_transit: !self.is_in_transit,
            ..*self
        };
        next.apply(filter)?;
        // The widest go first, so that they never get the frames of the narrower ones.
        while self.attached.pop_last().is_some() {}
        *self = next;
        Ok(())
    }

    /// Attaches what is new before it detaches what is old, so that no wanted frame is lost, and a
    /// failure leaves the old filter in force. The more specific parents come first: mlx5 gives all
    /// multicast flows one priority, and then only their order can decide.
    pub(super) fn apply(&mut self, filter: &MacFilter) -> Result<()> {
        let mut wanted = BTreeSet::new();
        for (index, parent) in self.parents.iter().enumerate() {
            wanted.extend(self.kinds(filter, parent).into_iter().map(|kind| (index, kind)));
        }
        let mut added = Vec::new();
        for &(index, kind) in wanted.iter().filter(|key| !self.attached.contains_key(key)) {
            added.extend(
                self.attach(&self.parents[index], &kind)?.map(|flow| ((index, kind), flow)),
            );
        }
        self.attached.retain(|key, _| wanted.contains(key));
        self.attached.extend(added);
        Ok(())
    }

    /// Gives `None` for a flow that the port must do without.
    fn attach(&self, parent: &Parent, &kind: &FlowKind) -> Result<Option<Flow>> {
        let attach = || Flow::attach(&parent.pair, kind);
        if !(self.is_mlx4 && self.is_vf) {
            return Ok(Some(attach()?));
        }
        // No card has been asked for this mask, and a refusal must not keep the port from starting.
        if matches!(kind, FlowKind::Matching(pattern, _) if pattern.destination.1 == GROUP_BIT) {
            let warn = |error: &_| {
                logging::warn!("the port gets only the groups that are added to it: {error}");
            };
            return Ok(attach().inspect_err(warn).ok());
        }
        // The kernel registers a new address later (`mlx4_en_set_rx_mode`), and until then refuses its flow.
        Ok(Some(BusyRetry::On.run_for(REGISTRATION_TIMEOUT, attach, Result::is_err)?))
    }

    fn kinds(&self, filter: &MacFilter, parent: &Parent) -> Vec<FlowKind> {
        if filter.isolated {
            return Vec::new();
        }
        let mut destinations =
            vec![(filter.mac.unwrap_or(self.own), EVERY_BIT), (MacAddr::BROADCAST, EVERY_BIT)];
        destinations.extend(filter.macs.iter().map(|&address| (address, EVERY_BIT)));
        let mut kinds = Vec::new();
        // A default flow gets only what no other flow takes, so the port's own addresses still need their flows. It
        // has no priority, so it cannot serve in transit.
        match (filter.promiscuous, filter.all_multicast, self.is_mlx4 && !self.is_in_transit) {
            // An mlx4 VF is refused default flows, and those for unicast addresses that are not its own.
            (true, ..) | (_, true, _) if self.is_mlx4 && self.is_vf => {
                destinations.push((GROUP_BIT, GROUP_BIT));
            }
            (true, _, true) => kinds.push(FlowKind::AllDefault),
            (false, true, true) => kinds.push(FlowKind::MulticastDefault),
            (true, _, false) => destinations = vec![(NO_BIT, NO_BIT)],
            (false, true, false) => destinations.push((GROUP_BIT, GROUP_BIT)),
            (false, false, _) => {}
        }
        let any_vlan = filter.promiscuous || filter.vlans.is_empty() || filter.vlans.contains(&0);
        let tags = if any_vlan {
            vec![(0, 0)]
        } else {
            filter.vlans.iter().map(|&id| (id, 0x0fff)).collect()
        };
        let purpose = if self.is_in_transit { Purpose::Transit } else { Purpose::Filter };
        let priority = priority::of(purpose, parent.kind, self.is_mlx4);
        for (destination, &tag) in
            destinations.into_iter().flat_map(|mac| tags.iter().map(move |tag| (mac, tag)))
        {
            let pattern = Match { destination, tag, ..Match::default() };
            // Where priorities do not count, two halves stand in for a flow, since an equal one would get copies.
            let is_split = self.is_in_transit && !self.is_mlx4 && is_multicast_only(&pattern);
            let sources: &[_] = if is_split {
                &[(NO_BIT, LAST_BIT), (LAST_BIT, LAST_BIT)]
            } else {
                &[(NO_BIT, NO_BIT)]
            };
            let narrowed = sources
                .iter()
                .filter_map(|&source| parent.kind.narrow(Match { source, ..pattern }));
            kinds.extend(narrowed.map(|pattern| FlowKind::Matching(pattern, priority)));
        }
        kinds
    }
}
