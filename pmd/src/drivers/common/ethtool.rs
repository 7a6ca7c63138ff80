//! What `ethtool` says of an interface, and its offloads.
#![expect(unsafe_code, reason = "the ethtool ioctl has no safe wrapper")]

use std::io;

use super::ifreq::Netdevice;
use crate::driver::{Duplex, FlowControl};

const GET_SETTINGS: u32 = 0x01;
const GET_DRIVER: u32 = 0x03;
const GET_RINGS: u32 = 0x10;
const GET_PAUSE: u32 = 0x12;
const SET_PAUSE: u32 = 0x13;
const GET_TX_CHECKSUM: u32 = 0x16;
const GET_STRINGS: u32 = 0x1b;
const GET_STATS: u32 = 0x1d;
const GET_FLAGS: u32 = 0x25;
const GET_SET_INFO: u32 = 0x37;
const GET_FEATURES: u32 = 0x3a;
const SET_FEATURES: u32 = 0x3b;
const GET_CHANNELS: u32 = 0x3c;
const FLAG_TX_VLAN: u32 = 1 << 7;
const STATS_SET: u32 = 1;
const FEATURES_SET: u32 = 4;
const NAME_LEN: usize = 32;
/// More than any command but those for counters writes.
const SMALL_REPLY: usize = 256;
/// The kernel writes as many counters as the driver has at that moment, whatever room it is told of.
/// Adding queues adds some between two calls, so there is room for far more than any driver has.
const MAX_COUNTERS: usize = 1 << 16;

/// An interface's receive queues.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Channels {
    pub(crate) count: u32,
    pub(crate) most: u32,
    /// What `ethtool -L` calls them.
    pub(crate) kind: &'static str,
}

/// The speed in Mbit/s and the duplex mode of a link. `None` is unknown.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct LinkMode {
    pub(crate) speed: Option<u32>,
    pub(crate) duplex: Option<Duplex>,
}

impl LinkMode {
    /// From ethtool's encoding, which virtio uses too.
    pub(crate) fn decode(speed: u32, duplex: u8) -> Self {
        Self {
            speed: Some(speed).filter(|speed| speed.cast_signed() > 0),
            duplex: [Duplex::Half, Duplex::Full].get(usize::from(duplex)).copied(),
        }
    }
}

impl Netdevice<'_> {
    pub(super) fn link_mode(self) -> LinkMode {
        let Ok(reply) = self.ask(&[GET_SETTINGS], SMALL_REPLY) else { return LinkMode::default() };
        // The offsets of `speed`, `speed_hi` and `duplex` in `struct ethtool_cmd`.
        let half = |offset: usize| u32::from(u16::from_ne_bytes(reply.as_chunks().0[offset / 2]));
        LinkMode::decode(half(12) | half(28) << 16, reply[14])
    }

    pub(crate) fn driver(self) -> Option<String> {
        Some(text(&self.ask(&[GET_DRIVER], SMALL_REPLY).ok()?[4..4 + NAME_LEN]))
    }

    /// Where its device is, such as a PCI address.
    pub(super) fn bus_info(self) -> Option<String> {
        Some(text(&self.ask(&[GET_DRIVER], SMALL_REPLY).ok()?[4 + 3 * NAME_LEN..][..NAME_LEN]))
    }

    pub(crate) fn rx_ring_size(self) -> Option<u32> {
        Some(word(&self.ask(&[GET_RINGS], SMALL_REPLY).ok()?, 5))
    }

    pub(crate) fn flow_control(self) -> Option<FlowControl> {
        let reply = self.ask(&[GET_PAUSE], SMALL_REPLY).ok()?;
        let [autoneg, rx, tx] = [1, 2, 3].map(|index| word(&reply, index) != 0);
        Some(FlowControl { rx, tx, autoneg })
    }

    pub(super) fn set_flow_control(
        self,
        FlowControl { rx, tx, autoneg }: FlowControl,
    ) -> io::Result<()> {
        self.ask(&[SET_PAUSE, autoneg.into(), rx.into(), tx.into()], 0).map(drop)
    }

    pub(crate) fn channels(self) -> Option<Channels> {
        let reply = self.ask(&[GET_CHANNELS], SMALL_REPLY).ok()?;
        let [most_rx, most_combined, rx, combined] = [1, 4, 5, 8].map(|index| word(&reply, index));
        let (most, kind) = if combined > 0 { (most_combined, "combined") } else { (most_rx, "rx") };
        Some(Channels { count: rx + combined, most, kind })
    }

    /// Those of `features` that are on, and can be turned off.
    pub(super) fn changeable_and_on<'n>(self, features: &[&'n str]) -> Vec<&'n str> {
        let names = self.feature_names().unwrap_or_default();
        let blocks = names.len().div_ceil(32);
        let Ok(reply) = self.ask(&[GET_FEATURES, blocks as u32], blocks * 16) else {
            return Vec::new();
        };
        let is_wanted = |bit: usize| {
            let [changeable, on] = [0, 2].map(|field| word(&reply, 2 + bit / 32 * 4 + field));
            (changeable & on) >> (bit % 32) & 1 != 0
        };
        let bit_of = |feature: &str| names.iter().position(|name| name == feature);
        features.iter().copied().filter(|feature| bit_of(feature).is_some_and(is_wanted)).collect()
    }

    pub(super) fn set_features(self, features: &[&str], are_on: bool) -> io::Result<()> {
        let names = self.feature_names()?;
        let mut request = vec![SET_FEATURES, names.len().div_ceil(32) as u32];
        for block in names.chunks(32) {
            let bits = (0..).zip(block).filter(|(_, name)| features.contains(&name.as_str()));
            let changed = bits.fold(0, |changed, (bit, _)| changed | 1 << bit);
            request.extend([changed, if are_on { changed } else { 0 }]);
        }
        self.ask(&request, 0).map(drop)
    }

    /// In the order of their bits. Unlike a driver's counters, their number never changes.
    fn feature_names(self) -> io::Result<Vec<String>> {
        let count = self.count_of(FEATURES_SET)?;
        let names = self.ask(&[GET_STRINGS, FEATURES_SET, count], count as usize * NAME_LEN)?;
        Ok(names[12..].chunks(NAME_LEN).map(text).collect())
    }

    fn count_of(self, set: u32) -> io::Result<u32> {
        let [mask_low, mask_high] =
            if cfg!(target_endian = "little") { [1 << set, 0] } else { [0, 1 << set] };
        Ok(word(&self.ask(&[GET_SET_INFO, 0, mask_low, mask_high], 4)?, 4))
    }

    /// Whether transmit checksum or VLAN offload is on.
    pub(crate) fn finishes_frames(self) -> bool {
        self.value(GET_TX_CHECKSUM) != 0 || self.value(GET_FLAGS) & FLAG_TX_VLAN != 0
    }

    /// The counters of its driver.
    pub(crate) fn statistics(self) -> io::Result<Vec<(String, u64)>> {
        let count = self.count_of(STATS_SET)?;
        if count as usize > MAX_COUNTERS / 2 {
            return Err(io::ErrorKind::InvalidData.into());
        }
        let names = self.ask(&[GET_STRINGS, STATS_SET, count], MAX_COUNTERS * NAME_LEN)?;
        let values = self.ask(&[GET_STATS, count], MAX_COUNTERS * size_of::<u64>())?;
        if (word(&names, 2), word(&values, 1)) != (count, count) {
            return Err(io::ErrorKind::Interrupted.into());
        }
        let names = names[12..].chunks(NAME_LEN).map(text);
        let values = values[8..].as_chunks().0.iter().map(|&value| u64::from_ne_bytes(value));
        Ok(names.zip(values).take(count as usize).collect())
    }

    fn value(self, command: u32) -> u32 {
        self.ask(&[command], SMALL_REPLY).map_or(0, |reply| word(&reply, 1))
    }

    fn ask(self, header: &[u32], room: usize) -> io::Result<Vec<u8>> {
        let mut buffer = vec![0; size_of_val(header) + room];
        for (bytes, word) in buffer.as_chunks_mut().0.iter_mut().zip(header) {
            *bytes = word.to_ne_bytes();
        }
        self.call(&mut buffer).map(|()| buffer)
    }

    /// Setting features succeeds even if some of them are not in effect yet.
    fn call(self, buffer: &mut [u8]) -> io::Result<()> {
        let address = buffer.as_mut_ptr().expose_provenance().to_ne_bytes();
        // SAFETY: each caller gives room for all that its command writes.
        unsafe { self.ioctl_unchecked(libc::SIOCETHTOOL, &address) }.map(drop)
    }
}

fn word(buffer: &[u8], index: usize) -> u32 {
    u32::from_ne_bytes(buffer.as_chunks().0[index])
}

fn text(padded: &[u8]) -> String {
    String::from_utf8_lossy(padded).trim_end_matches('\0').to_owned()
}
