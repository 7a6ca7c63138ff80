//! The memory in which the driver describes the card's rings and settings, and the card its events and counts.

use std::sync::Arc;

use super::rss;
use crate::driver::vfio::{DmaMemory, PciDevice};
use crate::drivers::common::card::bit;
use crate::{MacFilter, Result};

/// The card demands a ring for copied headers, with entries of this size. It stays unused.
pub(super) const DATA_LEN: usize = 128;

/// Offsets in `Vmxnet3_DriverShared`.
mod settings {
    pub(super) const LEN: usize = 800;
    pub(super) const DRIVER_INFO: usize = 8;
    pub(super) const FEATURES: usize = 24;
    pub(super) const QUEUES_ADDRESS: usize = 40;
    pub(super) const QUEUES_LEN: usize = 52;
    pub(super) const MTU: usize = 56;
    pub(super) const MOST_RX_PARTS: usize = 60;
    pub(super) const QUEUE_COUNTS: usize = 62;
    pub(super) const VECTORS: usize = 81;
    pub(super) const EVENT_VECTOR: usize = 82;
    pub(super) const RX_MODE: usize = 120;
    pub(super) const VLAN_TABLE: usize = 136;
    /// A version, a length and an address.
    pub(super) const RSS: usize = 648;
    pub(super) const EVENTS: usize = 696;
}

/// Offsets in `Vmxnet3_TxQueueDesc` and `Vmxnet3_RxQueueDesc`, which are alike this far.
mod queue {
    pub(super) const LEN: usize = 256;
    pub(super) const WANTS_RX_PRODUCER: usize = 0;
    pub(super) const RING_ADDRESSES: usize = 16;
    pub(super) const RING_SIZES: usize = 56;
    pub(super) const VECTOR: usize = 72;
    /// Receiving counts frames that found no buffer, and then errors. Sending counts errors, and then discards.
    pub(super) const LOSSES: usize = 152;
}

const MAGIC: u32 = 0xbabe_fee1;
/// A version, a 64-bit Linux guest, and the revisions of the two interfaces.
const DRIVER_INFO: [u32; 4] = [0x0101_3000, 2 | 1 << 2, 1, 1];
const CHECK_CHECKSUMS: u64 = 1;
const SPREAD: u64 = 2;
const STRIP_TAGS: u64 = 4;
const UNICAST_AND_BROADCAST: u32 = 0x01 | 0x04;
const ALL_MULTICAST: u32 = 0x08;
const PROMISCUOUS: u32 = 0x10;

/// A queue's two rings and its completion ring, each by address and size.
pub(super) type Rings = [(u64, usize); 3];

pub(super) struct Config {
    settings: DmaMemory,
    rss: Option<DmaMemory>,
    pub(super) queues: QueueTable,
}

/// The transmit queues' descriptions, and then the receive queues'.
#[derive(Clone)]
pub(super) struct QueueTable {
    memory: Arc<DmaMemory>,
    tx_queues: usize,
    pub(super) rx_queues: usize,
}

impl Config {
    /// A receive queue gets the vector of its own number while there are any, and all else the last of `vectors`.
    pub(super) fn new(
        pci: &PciDevice,
        tx: &[Rings],
        rx: &[Rings],
        rss: Option<DmaMemory>,
        mtu: u16,
        vectors: u8,
    ) -> Result<Self> {
        let (len, last_vector) = ((tx.len() + rx.len()) * queue::LEN, vectors - 1);
        let (mut settings, mut table) =
            (pci.alloc_dma(settings::LEN, 8)?, pci.alloc_dma(len, 128)?);
        let rx_vectors = rx.iter().zip((0..).map(|number| last_vector.min(number)));
        let queues = tx.iter().map(|rings| (rings, last_vector)).chain(rx_vectors);
        for (start, (rings, vector)) in (0..).step_by(queue::LEN).zip(queues) {
            for (nth, &(address, size)) in rings.iter().enumerate() {
                table.write(start + queue::RING_ADDRESSES + 8 * nth, address);
                table.write(start + queue::RING_SIZES + 4 * nth, size as u32);
            }
            table.write(start + queue::VECTOR, vector);
        }
        settings.write(0, MAGIC);
        (settings::DRIVER_INFO..)
            .step_by(4)
            .zip(DRIVER_INFO)
            .for_each(|(offset, word)| settings.write(offset, word));
        settings.write(settings::QUEUES_ADDRESS, table.address());
        settings.write(settings::QUEUES_LEN, len as u32);
        settings.write(settings::MTU, u32::from(mtu));
        // As Linux has it.
        settings.write(settings::MOST_RX_PARTS, 18_u16);
        settings
            .write(settings::QUEUE_COUNTS, u16::from_le_bytes([tx.len() as u8, rx.len() as u8]));
        settings.write(settings::VECTORS, vectors);
        settings.write(settings::EVENT_VECTOR, last_vector);
        if let Some(rss) = &rss {
            settings.write(settings::RSS, 1 | (rss::LEN as u64) << 32);
            settings.write(settings::RSS + 8, rss.address());
        }
        let queues =
            QueueTable { memory: Arc::new(table), tx_queues: tx.len(), rx_queues: rx.len() };
        Ok(Self { settings, rss, queues })
    }

    pub(super) fn address(&self) -> u64 {
        self.settings.address()
    }

    pub(super) fn set_stripping(&mut self, strips: bool) {
        let features = CHECK_CHECKSUMS | bit(STRIP_TAGS, strips) | bit(SPREAD, self.rss.is_some());
        self.settings.write(settings::FEATURES, features);
    }

    /// Describes at least what `filter` admits, or with none, nothing. The card has room for one unicast address.
    pub(super) fn set_filter(&mut self, filter: Option<&MacFilter>) {
        let mode = |filter: &MacFilter| {
            let has = |is_group| filter.macs.iter().any(|mac| mac.is_multicast() == is_group);
            let is_promiscuous = filter.promiscuous || has(false);
            UNICAST_AND_BROADCAST
                | bit(PROMISCUOUS, is_promiscuous)
                | bit(ALL_MULTICAST, is_promiscuous || filter.all_multicast || has(true))
        };
        self.settings.write(settings::RX_MODE, filter.map_or(0, mode));
        let vlans = filter.map(|filter| &filter.vlans).filter(|vlans| !vlans.is_empty());
        for word in 0..128 {
            let bit = |bit: u16| {
                u32::from(vlans.is_none_or(|vlans| vlans.contains(&(32 * word + bit)))) << bit
            };
            self.settings
                .write(settings::VLAN_TABLE + 4 * usize::from(word), (0..32).map(bit).sum::<u32>());
        }
    }

    pub(super) fn events(&self) -> u32 {
        self.settings.read(settings::EVENTS)
    }
}

impl QueueTable {
    /// Whether the card must be told of new receive buffers. It mostly finds them by itself.
    #[inline]
    pub(super) fn wants_rx_producer(&self, number: usize) -> bool {
        self.memory.read::<u8>((self.tx_queues + number) * queue::LEN + queue::WANTS_RX_PRODUCER)
            != 0
    }

    /// As of the last request for them: the frames missed, receive errors, transmit errors and transmit discards.
    pub(super) fn losses(&self) -> [u64; 4] {
        let count = |number: usize, nth: usize| {
            self.memory.read::<u64>(number * queue::LEN + queue::LOSSES + 8 * nth)
        };
        let (tx, rx) = (0..self.tx_queues, self.tx_queues..self.tx_queues + self.rx_queues);
        [(&rx, 0), (&rx, 1), (&tx, 0), (&tx, 1)].map(|(queues, nth)| {
            queues.clone().map(|number| count(number, nth)).fold(0, u64::saturating_add)
        })
    }
}
