//! The frames that a virtual function has asked for (`igbvf/vf.c`). It cannot ask for every station's, or every VLAN's.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::filter::hash_of;
use super::mailbox::{Kind, Mailbox, WORDS};
use crate::drivers::common::card::{bit, vf};
use crate::header::MacAddr;
use crate::{Error, MacFilter, Result};

/// The details of [`Kind::Address`].
const SET_OWN: u8 = 0;
const CLEAR_OTHERS: u8 = 1;
const ADD_OTHER: u8 = 2;
/// The PF demands a valid one even for clearing (`igb_set_vf_mac_filter`).
const ANY_ADDRESS: [u32; 2] = [2, 0];
/// The detail of [`Kind::Promiscuous`].
const ALL_MULTICAST: u8 = 2;
const MOST_GROUPS: usize = 2 * (WORDS - 1);

pub(super) struct Granted {
    own: Option<MacAddr>,
    others: BTreeSet<MacAddr>,
    vlans: BTreeSet<u16>,
    /// Whether it has asked for any VLAN since the greeting.
    pub(super) has_own_vlans: Arc<AtomicBool>,
}

impl Granted {
    /// What a function has that has just greeted its PF, and been given the address `own`.
    pub(super) fn new(mailbox: &mut Mailbox, own: Option<MacAddr>) -> Result<Self> {
        // A process that was killed may have left some.
        mailbox.ask(Kind::Address, CLEAR_OTHERS, &ANY_ADDRESS)?;
        Ok(Self {
            own,
            others: BTreeSet::new(),
            vlans: BTreeSet::new(),
            has_own_vlans: Arc::default(),
        })
    }

    /// Gives up the further addresses, which a reset would leave in the card's switch.
    pub(super) fn withdraw(&self, mailbox: &mut Mailbox) {
        if !self.others.is_empty() {
            let _ = mailbox.ask(Kind::Address, CLEAR_OTHERS, &ANY_ADDRESS);
        }
    }

    /// Asks for as much of `filter` as a function can have.
    pub(super) fn admit(
        &mut self,
        mailbox: &mut Mailbox,
        filter: &MacFilter,
        own: MacAddr,
    ) -> Result<()> {
        let mut ask = |detail, mac @ MacAddr([a, b, c, d, e, f])| {
            let words = [u32::from_le_bytes([a, b, c, d]), u32::from_le_bytes([e, f, 0, 0])];
            let is_granted = mailbox.ask(Kind::Address, detail, &words)?;
            is_granted.then_some(()).ok_or_else(|| vf::address_refused(mac))
        };
        let own = filter.mac.unwrap_or(own);
        if self.own != Some(own) {
            ask(SET_OWN, own)?;
            self.own = Some(own);
        }
        let (groups, mut others): (BTreeSet<MacAddr>, BTreeSet<_>) =
            filter.macs.iter().partition(|mac| mac.is_multicast());
        others.remove(&own);
        // The PF removes only all at once.
        if !self.others.is_subset(&others) {
            ask(CLEAR_OTHERS, own)?;
            self.others.clear();
        }
        vf::follow(&mut self.others, &others, |mac, _| ask(ADD_OTHER, mac))?;

        let hashes: Vec<_> = groups.iter().copied().map(hash_of).take(MOST_GROUPS).collect();
        let words =
            hashes.chunks(2).map(|pair| u32::from(pair[0]) | u32::from(pair[pair.len() - 1]) << 16);
        mailbox.ask(Kind::Groups, hashes.len() as u8, &words.collect::<Vec<_>>())?;
        let wants_all = filter.promiscuous || filter.all_multicast || groups.len() > MOST_GROUPS;
        mailbox.ask(Kind::Promiscuous, bit(ALL_MULTICAST, wants_all), &[])?;

        vf::follow(&mut self.vlans, &(&filter.vlans - &[0].into()), |vlan, is_on| {
            self.has_own_vlans.store(true, Ordering::Relaxed);
            mailbox.ask(Kind::Vlan, is_on.into(), &[vlan.into()])?.then_some(()).ok_or_else(|| {
                Error::runtime(format!("its physical function refuses it VLAN {vlan}")).with_remedy(
                    "clear its port VLAN with `ip link set PF vf N vlan 0`, or ask for fewer",
                )
            })
        })
    }
}
