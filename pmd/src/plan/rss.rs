//! Who hashes and spreads the packets of a port: its device, or software. Nothing else decides that.

use std::collections::{BTreeMap, BTreeSet};

use pollmode_rss::SoftRss;

use super::PortPlan;
use crate::{Config, PortConfig, Result, Rss, RssFields, RssOptions};

/// Who spreads packets over a port's receive queues.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Steering {
    /// The queues are the device's own.
    Device,
    /// The device chooses, and the software parent then moves the packets that a rule steers.
    DeviceAndRules,
    /// The software parent does, by Toeplitz over these fields. With none, all go to queue 0.
    Software(RssFields),
}

impl PortPlan {
    /// Whether the device's receive queues feed the software parent.
    pub(crate) fn has_software_parent(&self) -> bool {
        let (wanted, own) = (self.config.rx_queues, self.needs.rx_queues);
        let must_respread = wanted > 1
            && matches!(&self.config.rss, Rss::Toeplitz(rss)
                if !self.needs.follows_rss || rss.options != RssOptions::default() || (rss.symmetric && self.symmetric_in_software));
        wanted > 0 && own > 0 && (own != wanted || must_respread)
    }

    /// Whether software hashes the packets.
    fn hashes_in_software(&self) -> bool {
        let device_hashes =
            self.needs.annotates && !self.needs.omits_hash && self.needs.rx_queues > 1;
        self.has_software_parent() || (self.config.hash_packets && !device_hashes)
    }

    /// Whether negotiation may yet leave its receive queues to the software parent.
    pub(crate) fn may_get_parent(&self) -> bool {
        self.needs.negotiates && self.config.rx_queues > 1
    }

    /// Who spreads the packets, given whether any flow rule that runs in software chooses a queue.
    pub(crate) fn steering(&self, software_rules_steer: bool) -> Steering {
        if self.has_software_parent() {
            Steering::Software(self.config.toeplitz().map_or(RssFields::empty(), |rss| rss.fields))
        } else if software_rules_steer && self.config.rx_queues > 1 && self.needs.rx_queues > 0 {
            Steering::DeviceAndRules
        } else {
            Steering::Device
        }
    }

    /// The hash that software computes, if it does.
    pub(crate) fn soft_rss(&self) -> Option<SoftRss> {
        let rss = self.config.toeplitz().filter(|_| self.hashes_in_software())?;
        Some(SoftRss::new(&rss, self.config.rx_queues).expect("the plan checked the table"))
    }

    /// For RSS settings that the user did not choose. A device that has the right number of queues but cannot
    /// follow the settings spreads in its own way, which is faster than the software parent.
    pub(crate) fn prefer_device_rss(self) -> Result<Self> {
        if self.has_software_parent() && self.needs.rx_queues == self.config.rx_queues {
            return self.with_config(PortConfig { rss: Rss::Any, ..self.config.clone() });
        }
        Ok(self)
    }
}

/// Gives the symmetric ports that serve the same connections one hash function. A device's symmetric hash differs
/// from software's, so a mixture would send a connection's two directions to different queues.
///
/// Software hashes for a whole group if it does for one port, or if the devices reach different numbers of queues.
pub(super) fn unify_symmetric(config: &Config, ports: &mut [PortPlan]) {
    let is_symmetric = |port: &PortPlan| {
        !port.is_closed
            && port.config.rx_queues > 0
            && matches!(&port.config.rss, Rss::Toeplitz(rss) if rss.symmetric)
    };
    let groups = groups(config);
    let (mut in_software, mut first_reach) = (BTreeSet::new(), BTreeMap::new());
    for (port, group) in ports.iter().zip(&groups).filter(|(port, _)| is_symmetric(port)) {
        let reach = port.needs.symmetric_queues;
        if port.hashes_in_software()
            || port.may_get_parent()
            || *first_reach.entry(group).or_insert(reach) != reach
        {
            in_software.insert(group);
        }
    }
    for (port, group) in ports.iter_mut().zip(&groups) {
        port.symmetric_in_software = in_software.contains(group);
    }
}

/// The group of each port. Ports that streams connect, directly or not, are in one group.
///
/// The application can join any ports that it receives from, so it counts as one more port. Without workers,
/// it receives from all.
fn groups(config: &Config) -> Vec<usize> {
    let application = config.ports.len();
    if config.workers.is_empty() {
        return vec![application; application];
    }
    let mut groups: Vec<_> = (0..=application).collect();
    for stream in config.workers.iter().flat_map(|worker| &worker.streams) {
        let Some(rx) = stream.rx else { continue };
        let (from, to) = (groups[rx.port], groups[stream.tx.map_or(application, |tx| tx.port)]);
        if from != to {
            groups.iter_mut().filter(|group| **group == from).for_each(|group| *group = to);
        }
    }
    groups
}
