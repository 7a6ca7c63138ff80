//! The cache line that describes a buffer, and what it says about the packet.

use std::ptr::NonNull;
use std::time::Duration;

use super::Mbuf;
use super::store::Store;

bitflags::bitflags! {
    /// What is known about a packet, and what remains to be done to it.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    #[repr(transparent)]
    pub struct Flags: u16 {
        /// The packet has more than one segment.
        const CHAINED = 1 << 0;
        /// [`Mbuf::hash`] has a value.
        const HASH = 1 << 1;
        /// [`Mbuf::mark`] has a value.
        const MARK = 1 << 2;
        /// [`Mbuf::time`] has a value.
        const TIME = 1 << 3;
        /// [`Mbuf::user`] was set.
        const USER = 1 << 4;
        /// [`Mbuf::stripped_vlan`] has a value.
        const VLAN_STRIPPED = 1 << 5;
        /// The IPv4 header checksum was checked and is right.
        const IP_CHECKSUM_GOOD = 1 << 6;
        /// The IPv4 header checksum was checked and is wrong.
        const IP_CHECKSUM_BAD = 1 << 7;
        /// The TCP, UDP or SCTP checksum was checked and is right.
        const L4_CHECKSUM_GOOD = 1 << 8;
        /// The TCP, UDP or SCTP checksum was checked and is wrong.
        const L4_CHECKSUM_BAD = 1 << 9;
        /// Fill in the IPv4 header checksum when sending.
        const FILL_IP_CHECKSUM = 1 << 10;
        /// Fill in the TCP or UDP checksum when sending.
        const FILL_L4_CHECKSUM = 1 << 11;
        /// Cut the packet into pieces of [`Mbuf::segment_size`] when sending.
        const SEGMENT = 1 << 12;
        /// A capture kept only the start of the packet, which had [`Mbuf::wire_len`] bytes. A port that would put
        /// it on a wire drops it.
        const TRUNCATED = 1 << 13;
        /// Insert the 802.1Q tag [`Mbuf::vlan_to_insert`] when sending.
        const INSERT_VLAN = 1 << 14;
    }
}

impl Flags {
    /// What checking the checksums found.
    pub const VERDICTS: Self = Self::IP_CHECKSUM_GOOD
        .union(Self::IP_CHECKSUM_BAD)
        .union(Self::L4_CHECKSUM_GOOD)
        .union(Self::L4_CHECKSUM_BAD);

    /// The checksums that are left for the sending port.
    pub const FILL_CHECKSUMS: Self = Self::FILL_IP_CHECKSUM.union(Self::FILL_L4_CHECKSUM);

    /// Work that is left for the sending port.
    pub const OFFLOADS: Self = Self::FILL_CHECKSUMS.union(Self::SEGMENT).union(Self::INSERT_VLAN);

    /// What was worked out from the packet's bytes, and so may not outlive a change to them.
    pub(crate) const FROM_BYTES: Self = Self::VERDICTS.union(Self::HASH);

    /// Flags that stand for a value, and so are raised only by setting that value.
    const DERIVED: Self = Self::CHAINED
        .union(Self::HASH)
        .union(Self::MARK)
        .union(Self::TIME)
        .union(Self::USER)
        .union(Self::VLAN_STRIPPED)
        .union(Self::SEGMENT)
        .union(Self::INSERT_VLAN)
        .union(Self::TRUNCATED);
}

/// The bits of `Meta::time_nanos` that hold the time, which is enough until the year 2116.
const TIME_BITS: u32 = 62;
pub(super) const MAX_NANOS: u64 = (1 << TIME_BITS) - 1;
/// The most bytes that a truncated packet can be known to lack.
const MAX_MISSING: usize = (1 << (u16::BITS + u64::BITS - TIME_BITS)) - 1;

/// All that must be reset to reuse a buffer: one eight-byte store. Flags guard the other fields.
#[derive(Clone, Copy)]
#[repr(C, align(8))]
pub(super) struct State {
    pub(super) len: u16,
    pub(super) offset: u16,
    pub(super) flags: Flags,
    vlan_tci: u16,
}

impl State {
    pub(super) const fn new(offset: u16, len: u16) -> Self {
        Self { len, offset, flags: Flags::empty(), vlan_tci: 0 }
    }
}

#[repr(C, align(64))]
pub(super) struct Meta {
    // These four are the `device::Head` that drivers read and write.
    pub(super) buffer: NonNull<u8>,
    pub(super) state: State,
    pub(super) hash: u32,
    pub(super) mark: u32,
    pub(super) store: NonNull<Store>,
    pub(super) next: Option<Mbuf>,
    /// The bytes in all following segments.
    pub(super) tail_len: u32,
    pub(super) buffer_size: u16,
    /// A truncated packet cannot be segmented, so there this counts the bytes that it lacks. The cache line is
    /// full, so the two highest bits of that count are those of `time_nanos`.
    segment_size: u16,
    pub(super) time_nanos: u64,
    /// The application's word; on the return list, the link to the next buffer.
    pub(super) user: u64,
}

const _: () = assert!(size_of::<Meta>() == 64);

impl Meta {
    pub(super) fn new(buffer: NonNull<u8>, buffer_size: u16, store: NonNull<Store>) -> Self {
        Self {
            state: State::new(0, 0),
            buffer,
            store,
            next: None,
            tail_len: 0,
            buffer_size,
            segment_size: 0,
            hash: 0,
            mark: 0,
            time_nanos: 0,
            user: 0,
        }
    }
}

impl Mbuf {
    /// What is known about the packet, and what remains to be done to it.
    #[inline]
    pub fn flags(&self) -> Flags {
        self.meta().state.flags
    }

    /// Raises checksum verdicts and requests. A flag that stands for a value is left as it is.
    #[inline]
    pub fn insert_flags(&mut self, flags: Flags) {
        self.raise(flags & (Flags::all() - Flags::DERIVED));
    }

    /// Lowers flags, forgetting any value that they stand for. [`Flags::CHAINED`] is left as it is.
    #[inline]
    pub fn remove_flags(&mut self, flags: Flags) {
        self.meta_mut().state.flags -= flags - Flags::CHAINED;
    }

    /// Runs `change`, which is known to leave the flags `kept` true.
    #[inline]
    pub(crate) fn keeping<R>(&mut self, kept: Flags, change: impl FnOnce(&mut Self) -> R) -> R {
        let kept = self.flags() & kept & Flags::FROM_BYTES;
        let result = change(self);
        self.raise(kept);
        result
    }

    /// The RSS hash, if one was computed and the addresses and ports cannot have changed since.
    #[inline]
    pub fn hash(&self) -> Option<u32> {
        self.guarded(Flags::HASH, self.meta().hash)
    }

    /// Sets the RSS hash.
    #[inline]
    pub fn set_hash(&mut self, hash: u32) {
        self.raise(Flags::HASH).hash = hash;
    }

    /// The mark that a flow rule or the application gave the packet.
    #[inline]
    pub fn mark(&self) -> Option<u32> {
        self.guarded(Flags::MARK, self.meta().mark)
    }

    /// Sets the mark.
    #[inline]
    pub fn set_mark(&mut self, mark: u32) {
        self.raise(Flags::MARK).mark = mark;
    }

    /// When the packet was received or recorded, since the Unix epoch, if its port knows.
    #[inline]
    pub fn time(&self) -> Option<Duration> {
        self.guarded(Flags::TIME, self.meta().time_nanos & MAX_NANOS).map(Duration::from_nanos)
    }

    /// Sets the receive time.
    #[inline]
    pub fn set_time(&mut self, time: Duration) {
        let others = self.guarded(Flags::TRUNCATED, self.meta().time_nanos & !MAX_NANOS);
        let nanos = time.as_nanos().min(MAX_NANOS.into()) as u64;
        self.raise(Flags::TIME).time_nanos = others.unwrap_or(0) | nanos;
    }

    /// The length that the packet had on the wire, without its FCS. That is more than [`len`](Self::len) if it is
    /// [truncated](Flags::TRUNCATED).
    #[inline]
    pub fn wire_len(&self) -> usize {
        let meta = self.meta();
        let high = (meta.time_nanos >> TIME_BITS) as usize;
        let missing = high << u16::BITS | usize::from(meta.segment_size);
        self.len() + self.guarded(Flags::TRUNCATED, missing).unwrap_or(0)
    }

    /// Says that these bytes are the start of a packet of `len`. Up to 262,143 bytes can be missing.
    pub fn set_wire_len(&mut self, len: usize) {
        let missing = len.saturating_sub(self.len()).min(MAX_MISSING);
        if missing == 0 {
            return self.remove_flags(Flags::TRUNCATED);
        }
        self.remove_flags(Flags::SEGMENT);
        let meta = self.raise(Flags::TRUNCATED);
        meta.segment_size = missing as u16;
        meta.time_nanos = (missing as u64 >> u16::BITS) << TIME_BITS | meta.time_nanos & MAX_NANOS;
    }

    /// A word for the application's own use. It is 0 in a new buffer.
    #[inline]
    pub fn user(&self) -> u64 {
        self.guarded(Flags::USER, self.meta().user).unwrap_or(0)
    }

    /// Sets the application's word.
    #[inline]
    pub fn set_user(&mut self, user: u64) {
        self.raise(Flags::USER).user = user;
    }

    /// The priority and id of the VLAN tag that the port took off.
    #[inline]
    pub fn stripped_vlan(&self) -> Option<u16> {
        self.guarded(Flags::VLAN_STRIPPED, self.meta().state.vlan_tci)
    }

    /// Records a VLAN tag that was taken off. It takes the place of a [tag to insert](Self::vlan_to_insert).
    #[inline]
    pub fn set_stripped_vlan(&mut self, tci: u16) {
        self.remove_flags(Flags::INSERT_VLAN);
        self.raise(Flags::VLAN_STRIPPED).state.vlan_tci = tci;
    }

    /// The priority and id of the VLAN tag that the sending port is to insert.
    #[inline]
    pub fn vlan_to_insert(&self) -> Option<u16> {
        self.guarded(Flags::INSERT_VLAN, self.meta().state.vlan_tci)
    }

    /// Asks that the packet be sent with this outermost 802.1Q tag. It takes the place of a
    /// [stripped tag](Self::stripped_vlan).
    #[inline]
    pub fn set_vlan_to_insert(&mut self, tci: u16) {
        self.remove_flags(Flags::VLAN_STRIPPED);
        self.raise(Flags::INSERT_VLAN).state.vlan_tci = tci;
    }

    /// The payload bytes in each piece, if the packet is to be segmented when sent.
    #[inline]
    pub fn segment_size(&self) -> Option<u16> {
        self.guarded(Flags::SEGMENT, self.meta().segment_size)
    }

    /// Asks that this TCP or UDP packet be sent as pieces with `size` bytes of payload each. If it is a tunnel
    /// with TCP inside, or is [put into one](crate::header::OuterHeaders::push) later, what is inside is cut. A truncated packet stays as it is.
    #[inline]
    pub fn set_segment_size(&mut self, size: u16) {
        if !self.flags().contains(Flags::TRUNCATED) {
            self.raise(Flags::SEGMENT).segment_size = size;
        }
    }

    /// Copies the metadata of `other`, except its lengths and chaining.
    pub(crate) fn describe_like(&mut self, other: &Self) {
        let (own, other) = (self.raise(other.flags() - Flags::CHAINED), other.meta());
        (own.hash, own.mark, own.user) = (other.hash, other.mark, other.user);
        (own.time_nanos, own.segment_size) = (other.time_nanos, other.segment_size);
        own.state.vlan_tci = other.state.vlan_tci;
    }

    #[inline]
    fn guarded<T>(&self, flag: Flags, value: T) -> Option<T> {
        self.flags().contains(flag).then_some(value)
    }

    #[inline]
    fn raise(&mut self, flags: Flags) -> &mut Meta {
        let meta = self.meta_mut();
        meta.state.flags |= flags;
        meta
    }
}
