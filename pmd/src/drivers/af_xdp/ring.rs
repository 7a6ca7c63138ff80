//! The rings that a socket shares with the kernel.
//!
//! Whatever we put in one comes back through another. Callers keep no more entries out than a ring has
//! slots, so a producer never needs the kernel's index.

use std::io;
use std::os::fd::BorrowedFd;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};

use rustix::net::xdp::XdpRingOffset;
use zerocopy::transmute;

use crate::driver::shared::{Memory, Window};

const NEEDS_WAKEUP: u32 = 1;
const CONTINUES: u32 = 1;

/// A `struct xdp_desc`: one fragment of a frame.
#[derive(Clone, Copy)]
pub(super) struct Descriptor {
    /// From the start of the pool.
    pub(super) address: u64,
    pub(super) len: u32,
    pub(super) has_more: bool,
}

/// A ring of addresses has one word in each slot, and a ring of descriptors two.
pub(super) struct Ring<const WORDS: usize> {
    producer: Window<AtomicU32>,
    consumer: Window<AtomicU32>,
    flags: Window<AtomicU32>,
    slots: Window<[AtomicU64; WORDS]>,
    next: u32,
}

impl<const WORDS: usize> Ring<WORDS> {
    pub(super) fn map(
        socket: BorrowedFd<'_>,
        place: u64,
        offsets: XdpRingOffset,
        size: u32,
    ) -> io::Result<Self> {
        let (start, size) = (offsets.desc as usize, size as usize);
        let memory = Memory::map(socket, place, start + size * WORDS * 8)?;
        let word = |offset: u64| memory.window(offset as usize, 1);
        let ring = || {
            Some(Self {
                producer: word(offsets.producer)?,
                consumer: word(offsets.consumer)?,
                flags: word(offsets.flags?)?,
                slots: memory.window(start, size)?,
                next: 0,
            })
        };
        ring().ok_or_else(|| io::ErrorKind::Unsupported.into())
    }

    pub(super) fn size(&self) -> usize {
        self.slots.len()
    }

    #[inline(always)]
    fn next_slot(&mut self) -> &[AtomicU64; WORDS] {
        let position = self.next as usize & (self.slots.len() - 1);
        self.next = self.next.wrapping_add(1);
        &self.slots[position]
    }

    /// What a consumer can take.
    #[inline(always)]
    pub(super) fn waiting(&self) -> usize {
        self.producer[0].load(Acquire).wrapping_sub(self.next) as usize
    }

    /// Frees the slots that a consumer has taken.
    #[inline(always)]
    pub(super) fn release(&self) {
        self.consumer[0].store(self.next, Release);
    }

    /// Hands over what a producer has put.
    #[inline(always)]
    pub(super) fn submit(&self) {
        self.producer[0].store(self.next, Release);
    }

    /// Whether the kernel has yet to take some of what a producer has put.
    #[inline(always)]
    pub(super) fn has_untaken(&self) -> bool {
        self.consumer[0].load(Relaxed) != self.next
    }

    #[inline(always)]
    pub(super) fn needs_wakeup(&self) -> bool {
        self.flags[0].load(Relaxed) & NEEDS_WAKEUP != 0
    }
}

impl Ring<1> {
    #[inline(always)]
    pub(super) fn put(&mut self, address: u64) {
        self.next_slot()[0].store(address, Relaxed);
    }

    /// The `nth` of those that are waiting.
    pub(super) fn peek(&self, nth: usize) -> u64 {
        self.slots[(self.next as usize + nth) & (self.slots.len() - 1)][0].load(Relaxed)
    }

    #[inline(always)]
    pub(super) fn take(&mut self) -> u64 {
        self.next_slot()[0].load(Relaxed)
    }
}

impl Ring<2> {
    #[inline(always)]
    pub(super) fn put(&mut self, Descriptor { address, len, has_more }: Descriptor) {
        let [first, second] = self.next_slot();
        first.store(address, Relaxed);
        second.store(transmute!([len, if has_more { CONTINUES } else { 0 }]), Relaxed);
    }

    #[inline(always)]
    pub(super) fn take(&mut self) -> Descriptor {
        let [address, rest] = self.next_slot().each_ref().map(|word| word.load(Relaxed));
        let [len, options]: [u32; 2] = transmute!(rest);
        Descriptor { address, len, has_more: options & CONTINUES != 0 }
    }
}
