//! The settings of one port.

use std::collections::BTreeMap;
use std::ops::Range;

use super::Faults;
use crate::header::{Ethernet, Header, Vlan};
use crate::{MacFilter, Qinq, RssConfig, RssFields};

/// The settings of one port.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PortConfig {
    /// How many receive queues.
    pub rx_queues: u16,
    /// How many transmit queues.
    pub tx_queues: u16,
    /// The packets that a receive queue holds. By default the driver chooses, or else it is 512.
    pub rx_depth: Option<u32>,
    /// The packets that a transmit queue holds, likewise.
    pub tx_depth: Option<u32>,
    /// The depths of single receive queues. Only children of the software parent can differ so.
    pub rx_queue_depths: BTreeMap<u16, u32>,
    /// Those of single transmit queues, which must share the device's.
    pub tx_queue_depths: BTreeMap<u16, u32>,
    /// How packets are spread over the receive queues.
    pub rss: Rss,
    /// Give each packet its hash even where the device does the spreading, or there is one queue.
    pub hash_packets: bool,
    /// The most bytes in a frame after its Ethernet header and tags. As on a card, a frame with no tag may
    /// use the room of one. By default, the device's own.
    pub mtu: Option<u16>,
    /// Which frames the port admits. By default, all.
    pub filter: MacFilter,
    /// Move the outermost VLAN tag of each received packet into its metadata.
    pub strip_vlan: bool,
    /// How to treat the outer one of two tags.
    pub qinq: Qinq,
    /// If not empty, deliver only these bytes of each frame, each range in a buffer of its own. They are in order,
    /// and do not overlap. Software copies all but the first.
    pub split: Vec<Range<usize>>,
    /// Check the checksums of received packets, and raise the verdict flags.
    pub verify_checksums: bool,
    /// What single receive queues do, besides what the whole port does.
    pub rx_queue_offloads: BTreeMap<u16, QueueOffloads>,
    /// Wrap the device in one that misbehaves, for a test.
    pub faults: Option<Faults>,
}

impl Default for PortConfig {
    fn default() -> Self {
        Self {
            rx_queues: 1,
            tx_queues: 1,
            rx_depth: None,
            tx_depth: None,
            rx_queue_depths: BTreeMap::new(),
            tx_queue_depths: BTreeMap::new(),
            rss: Rss::default(),
            hash_packets: false,
            mtu: None,
            filter: MacFilter::promiscuous(),
            strip_vlan: false,
            qinq: Qinq::default(),
            split: Vec::new(),
            verify_checksums: false,
            rx_queue_offloads: BTreeMap::new(),
            faults: None,
        }
    }
}

impl PortConfig {
    /// The depth of a queue when neither the user nor the driver chooses one.
    pub const DEFAULT_DEPTH: u32 = 512;
    /// The MTU of a port when neither the user nor the device has one.
    pub const DEFAULT_MTU: u16 = 1500;

    /// The length of the longest frame that the MTU allows, with two tags and no FCS.
    pub fn longest_frame(&self) -> usize {
        usize::from(self.mtu.unwrap_or(Self::DEFAULT_MTU)) + Ethernet::LEN + 2 * Vlan::LEN
    }

    /// The MTU that allows frames of up to `longest` bytes.
    #[cfg(feature = "verbs")]
    pub(crate) fn mtu_for(longest: usize) -> u16 {
        longest.saturating_sub(Ethernet::LEN + 2 * Vlan::LEN).try_into().unwrap_or(u16::MAX)
    }

    /// The receive depth, for a driver with no default of its own.
    pub(crate) fn effective_rx_depth(&self) -> usize {
        self.rx_depth.unwrap_or(Self::DEFAULT_DEPTH) as usize
    }

    /// The transmit depth, likewise.
    pub(crate) fn effective_tx_depth(&self) -> usize {
        self.tx_depth.unwrap_or(Self::DEFAULT_DEPTH) as usize
    }

    /// What the device is to do. A tag that it stripped would no longer tell its type.
    pub(crate) fn for_device(&self) -> Self {
        Self { strip_vlan: self.strip_vlan && !self.qinq.is_on(), ..self.clone() }
    }

    /// The Toeplitz settings to spread with, or `None` if there is nothing to hash for.
    pub fn toeplitz(&self) -> Option<RssConfig> {
        match &self.rss {
            Rss::Toeplitz(config) => Some(config.clone()),
            Rss::Any if self.rx_queues > 1 || self.hash_packets => {
                Some(RssConfig::new(RssFields::IP))
            }
            Rss::Any | Rss::Off => None,
        }
    }
}

/// The offloads of one receive queue, which software does.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct QueueOffloads {
    /// As [`PortConfig::strip_vlan`].
    pub strip_vlan: bool,
    /// As [`PortConfig::verify_checksums`].
    pub verify_checksums: bool,
}

/// How packets are spread over a port's receive queues.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Rss {
    /// In the device's own way if it has the queues, and otherwise by Toeplitz over the addresses.
    #[default]
    Any,
    /// Exactly so, in software if the device cannot.
    Toeplitz(RssConfig),
    /// Not by hash: a device's own queues stay as they are, and a single one feeds queue 0.
    Off,
}
