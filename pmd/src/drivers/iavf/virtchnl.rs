//! The messages between a VF and its PF, in version 1.1 (`include/linux/avf/virtchnl.h`).

use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

pub(super) const VERSION: [U32; 2] = [U32::new(1), U32::new(1)];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Operation {
    Version = 1,
    Reset = 2,
    GetResources = 3,
    ConfigureQueues = 6,
    MapVectors = 7,
    EnableQueues = 8,
    DisableQueues = 9,
    AddAddress = 10,
    RemoveAddress = 11,
    AddVlan = 12,
    RemoveVlan = 13,
    SetPromiscuous = 14,
    GetStats = 15,
    Event = 17,
    SetRssKey = 23,
    SetRssTable = 24,
    GetRssKinds = 25,
    SetRssKinds = 26,
    EnableStripping = 27,
    DisableStripping = 28,
    RequestQueues = 29,
}

bitflags::bitflags! {
    /// Those that we ask for.
    #[derive(Clone, Copy, Default)]
    pub(super) struct Features: u32 {
        const L2 = 1 << 0;
        /// The card writes descriptors back on a timer even while their interrupt is masked.
        const WB_ON_ITR = 1 << 5;
        const REQUEST_QUEUES = 1 << 6;
        const SPEED_IN_MBPS = 1 << 7;
        /// A function with a port VLAN lacks this, and so may one under ice (`ice_vc_get_vlan_caps`).
        const VLAN = 1 << 16;
        const RSS_KINDS_V2 = 1 << 18;
        const RSS_BY_PF = 1 << 19;
    }
}

/// `virtchnl_vf_resource`, with its one VSI: the function's port on the card's switch.
#[derive(Clone, Copy, Default, FromBytes)]
#[repr(C)]
pub(super) struct Resources {
    _vsis: U16,
    _all_pairs: U16,
    pub(super) vectors: U16,
    /// With its CRC. An old PF leaves it 0.
    pub(super) longest_frame: U16,
    features: U32,
    pub(super) rss_key_len: U32,
    pub(super) rss_table_len: U32,
    pub(super) vsi: U16,
    pub(super) pairs: U16,
    _kind_and_handle: [u8; 6],
    pub(super) mac: [u8; 6],
}

impl Resources {
    pub(super) fn has(&self, features: Features) -> bool {
        Features::from_bits_truncate(self.features.get()).contains(features)
    }
}

/// `virtchnl_queue_pair_info`. A ring of size 0 is left out.
#[derive(Clone, Copy, Default, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct QueuePair {
    pub(super) tx_vsi: U16,
    pub(super) tx_number: U16,
    pub(super) tx_size: U16,
    pub(super) head_write_back: U16,
    pub(super) tx_address: U64,
    pub(super) head_address: U64,
    pub(super) rx_vsi: U16,
    pub(super) rx_number: U16,
    pub(super) rx_size: U32,
    pub(super) header_split: U32,
    pub(super) buffer_len: U32,
    pub(super) longest_frame: U32,
    pub(super) rx_options: U32,
    pub(super) rx_address: U64,
    pub(super) split_place: U64,
}

/// `virtchnl_vector_map`. Both kinds of queue use the vector's first timer.
#[derive(Clone, Copy, Default, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct VectorMap {
    pub(super) vsi: U16,
    pub(super) vector: U16,
    pub(super) rx_queues: U16,
    pub(super) tx_queues: U16,
    pub(super) timers: [U16; 2],
}

/// `virtchnl_queue_select`, with a bit for each queue.
#[derive(Clone, Copy, Default, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Selection {
    vsi: U16,
    padding: U16,
    rx_queues: U32,
    tx_queues: U32,
}

impl Selection {
    pub(super) fn new(vsi: U16, rx_queues: u32, tx_queues: u32) -> Self {
        Self { vsi, padding: U16::ZERO, rx_queues: rx_queues.into(), tx_queues: tx_queues.into() }
    }
}

/// `virtchnl_pf_event`.
#[derive(Clone, Copy, FromBytes)]
#[repr(C)]
pub(super) struct Event {
    pub(super) kind: U32,
    pub(super) speed: U32,
    pub(super) is_link_up: u8,
}

impl Event {
    pub(super) const LINK: u32 = 1;
    pub(super) const RESET_IMPENDING: u32 = 2;
    pub(super) const PF_CLOSING: u32 = 3;
    /// The Mbit/s of each bit of the speed, from a PF that lacks [`Features::SPEED_IN_MBPS`].
    pub(super) const SPEEDS: [u32; 8] = [2500, 100, 1000, 10_000, 40_000, 20_000, 25_000, 5000];
}

/// `virtchnl_eth_stats`.
#[derive(Clone, Copy, FromBytes)]
#[repr(C)]
pub(super) struct Stats {
    _received: [U64; 4],
    pub(super) rx_discards: U64,
    _unknown_and_sent: [U64; 5],
    pub(super) tx_discards: U64,
    pub(super) tx_errors: U64,
}

/// A message that ends in a list. The PF demands the length that C gave it, with one item too many.
pub(super) fn list<T: IntoBytes + Immutable>(header: &[U16], items: &[T]) -> Vec<u8> {
    [header.as_bytes(), items.as_bytes(), &vec![0; size_of::<T>()]].concat()
}

const _: () = assert!(
    size_of::<Resources>() == 36
        && size_of::<QueuePair>() == 64
        && size_of::<VectorMap>() == 12
        && size_of::<Selection>() == 12
        && size_of::<Stats>() == 96
);
