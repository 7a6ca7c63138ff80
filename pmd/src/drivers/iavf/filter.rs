//! The frames that the function has asked its PF for, and whether their tags are stripped.

use std::collections::BTreeSet;

use zerocopy::IntoBytes;
use zerocopy::little_endian::U16;

use super::channel::Channel;
use super::virtchnl::{Features, Operation, list};
use crate::driver::FilterBy;
use crate::drivers::common::card::{bit, vf};
use crate::header::MacAddr;
use crate::{MacFilter, Result};

/// ice ignores more from a function that it does not trust, and answers that all is well (`ice_vf_has_max_vlans`).
const MOST_VLANS: usize = 7;
/// The kinds of address.
const OWN: u8 = 1;
const OTHER: u8 = 2;
const ALL_STATIONS: u16 = 1;
const ALL_GROUPS: u16 = 2;

/// Who applies `filter` exactly. The card passes frames with no tag, and keeps an address that the host has set.
pub(super) fn applied_by(filter: &MacFilter) -> FilterBy {
    if filter.vlans.is_empty() && filter.mac.is_none() && !filter.isolated {
        FilterBy::Device
    } else {
        FilterBy::Software
    }
}

#[derive(Default)]
pub(super) struct Granted {
    macs: BTreeSet<MacAddr>,
    vlans: BTreeSet<u16>,
    modes: u16,
    strips: bool,
}

impl Granted {
    /// Asks for at least what `filter` admits. The PF adds broadcast.
    pub(super) fn admit(
        &mut self,
        channel: &mut Channel,
        filter: &MacFilter,
        own: MacAddr,
    ) -> Result<()> {
        let modes = bit(ALL_STATIONS, filter.promiscuous)
            | bit(ALL_GROUPS, filter.promiscuous || filter.all_multicast);
        // A frame that both the old filter and the new admit must pass meanwhile.
        self.set_modes(channel, self.modes | modes)?;
        let (own, header) = (filter.mac.unwrap_or(own), [channel.resources.vsi, U16::new(1)]);
        let macs = &(&filter.macs | &[own].into()) - &[MacAddr::BROADCAST].into();
        // One at a time, since a PF that refuses a list may have taken a part.
        vf::follow(&mut self.macs, &macs, |mac @ MacAddr([a, b, c, d, e, f]), is_on| {
            let operation = if is_on { Operation::AddAddress } else { Operation::RemoveAddress };
            let entry = [a, b, c, d, e, f, if mac == own { OWN } else { OTHER }, 0];
            let status = channel.exchange(operation, &list(&header, &[entry]))?.status;
            if is_on && status != 0 { Err(vf::address_refused(mac)) } else { Ok(()) }
        })?;
        self.admit_vlans(channel, filter)?;
        self.set_modes(channel, modes)
    }

    fn set_modes(&mut self, channel: &mut Channel, modes: u16) -> Result<()> {
        if modes != self.modes {
            channel.request(
                Operation::SetPromiscuous,
                [channel.resources.vsi, modes.into()].as_bytes(),
            )?;
            self.modes = modes;
        }
        Ok(())
    }

    /// With no VLAN of its own, the function gets them all.
    fn admit_vlans(&mut self, channel: &mut Channel, filter: &MacFilter) -> Result<()> {
        let mut vlans = &filter.vlans - &[0].into();
        if vlans.len() > MOST_VLANS || !channel.resources.has(Features::VLAN) {
            vlans.clear();
        }
        if vlans == self.vlans {
            return Ok(());
        }
        // So that the old and the new together are never too many.
        let kept = &self.vlans & &vlans;
        for step in [&kept, &vlans] {
            let vsi = channel.resources.vsi;
            let (operation, changed) = if step.len() < self.vlans.len() {
                (Operation::RemoveVlan, &self.vlans - step)
            } else {
                (Operation::AddVlan, step - &self.vlans)
            };
            let ids: Vec<_> = changed.into_iter().map(U16::new).collect();
            if !ids.is_empty() {
                channel.request(operation, &list(&[vsi, U16::new(ids.len() as u16)], &ids))?;
                self.vlans.clone_from(step);
            }
        }
        // Adding one has turned stripping on (`i40e_vc_add_vlan_msg`).
        self.set_stripping(channel, self.strips)
    }

    pub(super) fn set_stripping(&mut self, channel: &mut Channel, strips: bool) -> Result<()> {
        if channel.resources.has(Features::VLAN) {
            let operation =
                if strips { Operation::EnableStripping } else { Operation::DisableStripping };
            channel.request(operation, &[])?;
        }
        self.strips = strips;
        Ok(())
    }
}
