//! A queue's statistics: the packets that passed, and the drops by reason.

use std::iter::Sum;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::Mbuf;
use crate::capture_tap::{CaptureTaps, Frame, Interest};

macro_rules! drop_reasons {
    ($($(#[$doc:meta])* $variant:ident = $name:literal,)*) => {
        /// Why a packet was lost.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum DropReason {
            $($(#[$doc])* $variant,)*
        }

        impl DropReason {
            /// Every reason.
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            /// The reason as statistics spell it.
            pub const fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }
        }
    };
}

drop_reasons! {
    /// The device or the kernel had no room for it, because it was not polled fast enough.
    Missed = "missed",
    /// A transmit queue, or a child queue of the software RSS parent, was full.
    QueueFull = "queue_full",
    /// It hashed to a receive queue that nobody polls.
    Unpolled = "unpolled",
    /// The MAC or VLAN filter did not admit it.
    Filtered = "filtered",
    /// A flow rule dropped it.
    Rule = "rule",
    /// It was longer than the port can carry.
    Oversize = "oversize",
    /// It was too short to be a frame, or asked for an offload that its headers do not allow.
    Malformed = "malformed",
    /// A capture recorded it on a link that is not Ethernet.
    OtherLinkType = "other_link_type",
    /// A capture kept only its start, so it could not go on a wire.
    Truncated = "truncated",
    /// The pool was empty, and the packet could not wait.
    NoBuffer = "no_buffer",
    /// The link was down.
    LinkDown = "link_down",
    /// The device or the file refused it.
    DeviceError = "device_error",
    /// Its connection failed before the peer acknowledged it. It may have arrived all the same.
    Unconfirmed = "unconfirmed",
    /// It was still queued when forwarding or the port stopped.
    Stopped = "stopped",
    /// Its port was told to lose some, for a test.
    Injected = "injected",
}

impl DropReason {
    /// Whether the packet or the device was at fault, as opposed to load or policy.
    pub(crate) const fn is_error(self) -> bool {
        matches!(
            self,
            Self::Oversize
                | Self::Malformed
                | Self::OtherLinkType
                | Self::Truncated
                | Self::LinkDown
                | Self::DeviceError
                | Self::Unconfirmed
        )
    }
}

const REASONS: usize = DropReason::ALL.len();

/// A count with one writer at a time, and any number of readers.
///
/// Adding is a plain load and store, not a locked instruction.
#[derive(Debug, Default)]
pub struct Counter(AtomicU64);

impl Counter {
    /// Adds `amount`. Two threads that add at once lose counts.
    #[inline]
    pub fn add(&self, amount: u64) {
        self.0.store(self.get().wrapping_add(amount), Ordering::Relaxed);
    }

    /// The count so far.
    #[inline]
    pub fn get(&self) -> u64 {
        self.0.load(Ordering::Relaxed)
    }
}

/// The live counters of one queue, on cache lines of their own.
#[derive(Debug, Default)]
#[repr(align(128))]
pub struct Ledger {
    packets: Counter,
    bytes: Counter,
    alloc_failures: Counter,
    left_in_ring: Counter,
    drops: [Counter; REASONS],
    pub(crate) taps: CaptureTaps,
}

impl Ledger {
    /// Records packets that were delivered to the application, or that left through the device.
    #[inline]
    pub fn passed(&self, packets: usize, bytes: usize) {
        self.packets.add(packets as u64);
        self.bytes.add(bytes as u64);
    }

    /// Records lost packets, and gives them to any capture tap.
    #[inline]
    pub fn dropped_packets(&self, reason: DropReason, packets: &[Mbuf]) {
        self.dropped(reason, packets.len());
        if self.taps.wants(Interest::DROPPED) {
            self.taps.on_drop(reason, &packets.iter().map(Frame::Packet));
        }
    }

    /// Likewise for one.
    #[inline]
    pub fn dropped_packet(&self, reason: DropReason, packet: &Mbuf) {
        self.dropped_packets(reason, std::slice::from_ref(packet));
    }

    /// Likewise for a frame that never got a buffer.
    #[inline]
    pub fn dropped_frame(&self, reason: DropReason, frame: &[u8]) {
        self.dropped(reason, 1);
        if self.taps.wants(Interest::DROPPED) {
            self.taps.on_drop(reason, &std::iter::once(Frame::Bytes(frame)));
        }
    }

    /// Records lost packets whose bytes are not at hand.
    #[inline]
    pub fn dropped(&self, reason: DropReason, packets: usize) {
        self.drops[reason as usize].add(packets as u64);
    }

    /// Records that the pool was empty. That alone loses nothing: the packet may be waiting.
    #[inline]
    pub fn alloc_failed(&self) {
        self.alloc_failures.add(1);
    }

    /// Counts the entries that were still in a peer's ring when the link ended. Their packets count as passed.
    #[doc(hidden)]
    pub fn left_in_ring(&self) -> &Counter {
        &self.left_in_ring
    }

    /// Packets lost for any reason.
    #[doc(hidden)]
    #[inline]
    pub fn total_dropped(&self) -> u64 {
        self.drops.iter().map(Counter::get).sum()
    }

    /// The packets that passed, their bytes, and the packets lost.
    #[doc(hidden)]
    #[inline]
    pub fn totals(&self) -> [u64; 3] {
        [self.packets.get(), self.bytes.get(), self.total_dropped()]
    }

    /// Records all that another ledger has counted.
    #[doc(hidden)]
    pub fn add(&self, counts: &Counts) {
        self.packets.add(counts.packets);
        self.bytes.add(counts.bytes);
        self.alloc_failures.add(counts.alloc_failures);
        self.drops.iter().zip(counts.drops).for_each(|(total, count)| total.add(count));
    }

    /// Reads every counter.
    #[doc(hidden)]
    pub fn counts(&self) -> Counts {
        Counts {
            packets: self.packets.get(),
            bytes: self.bytes.get(),
            alloc_failures: self.alloc_failures.get(),
            drops: self.drops.each_ref().map(Counter::get),
        }
    }
}

impl AsRef<Self> for Ledger {
    fn as_ref(&self) -> &Self {
        self
    }
}

/// A reading of one queue's counters, or the sum of several.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counts {
    /// Packets that passed.
    pub packets: u64,
    /// Their bytes, in all segments, without FCS, preamble or gap.
    pub bytes: u64,
    /// Times that the pool had no buffer to give.
    pub alloc_failures: u64,
    drops: [u64; REASONS],
}

impl Counts {
    /// Counts with nothing in them but `packets` lost for `reason`.
    #[doc(hidden)]
    pub fn of_drops(reason: DropReason, packets: u64) -> Self {
        let mut counts = Self::default();
        counts.drops[reason as usize] = packets;
        counts
    }

    /// Packets lost for `reason`.
    pub fn dropped(&self, reason: DropReason) -> u64 {
        self.drops[reason as usize]
    }

    /// Every reason with its count.
    pub fn drops(&self) -> impl Iterator<Item = (DropReason, u64)> + use<> {
        DropReason::ALL.iter().copied().zip(self.drops)
    }

    /// Packets lost for any reason.
    pub fn total_dropped(&self) -> u64 {
        self.drops.iter().sum()
    }

    /// Packets lost for a reason that [is an error](DropReason::is_error).
    pub fn errors(&self) -> u64 {
        self.drops().filter(|(reason, _)| reason.is_error()).map(|(_, count)| count).sum()
    }

    /// What was counted after `earlier` was read.
    #[must_use]
    pub fn since(&self, earlier: &Self) -> Self {
        self.combine(earlier, u64::saturating_sub)
    }

    fn combine(&self, other: &Self, with: fn(u64, u64) -> u64) -> Self {
        Self {
            packets: with(self.packets, other.packets),
            bytes: with(self.bytes, other.bytes),
            alloc_failures: with(self.alloc_failures, other.alloc_failures),
            drops: std::array::from_fn(|reason| with(self.drops[reason], other.drops[reason])),
        }
    }
}

impl Sum for Counts {
    fn sum<I: Iterator<Item = Self>>(counts: I) -> Self {
        counts.fold(Self::default(), |total, next| total.combine(&next, u64::wrapping_add))
    }
}
