//! Packed rings: one list of descriptors, which the device overwrites as it uses them (section 2.8).
//!
//! The first descriptor of a batch is written last, so the peer sees all of the batch or none.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use super::notification::{EventSuppression, SuppressionFields};
use super::ring::{
    AvailDesc, Buffer, Chain, DeviceRing, DriverRing, Head, Ring, Slot, Used, VringConfig, Words,
};
use super::{Features, MemoryMap};
use crate::driver::shared::Window;
use crate::drivers::common::peer::Fault;

const DRIVER: usize = 1;
const DEVICE: usize = 2;

const AVAILABLE: u16 = 1 << 7;
const USED: u16 = 1 << 15;
const MARKS: u16 = AVAILABLE | USED;
/// Beside an index, it says that the wrap counter is 1, as it is on the first lap.
const WRAP_BIT: u16 = 1 << 15;
/// In the device's event area, it says that only a back end knows the ring's position. A reset clears it.
const POSITION_HELD: u16 = u16::MAX;

/// The positions of a ring of this size, which need not be a power of two. They count through two laps.
#[derive(Clone, Copy)]
pub(super) struct WrapCounter(u16);

impl WrapCounter {
    #[inline(always)]
    fn index(self, position: u16) -> u16 {
        if position < self.0 { position } else { position - self.0 }
    }

    /// `steps` is at most a lap.
    #[inline(always)]
    fn after(self, position: u16, steps: u16) -> u16 {
        let (sum, both) = (u32::from(position) + u32::from(steps), 2 * u32::from(self.0));
        (if sum < both { sum } else { sum - both }) as u16
    }

    pub(super) fn distance(self, from: u16, to: u16) -> u16 {
        to.wrapping_sub(from).wrapping_add(if to < from { self.0.wrapping_mul(2) } else { 0 })
    }

    /// The marks with which `side` hands over the descriptor at `position`.
    #[inline(always)]
    fn marks(self, side: usize, position: u16) -> u16 {
        let first = if side == DRIVER { AVAILABLE } else { MARKS };
        if position < self.0 { first } else { first ^ MARKS }
    }

    pub(super) fn decode(self, code: u16) -> Option<u16> {
        let index = code & !WRAP_BIT;
        (index < self.0).then(|| if code & WRAP_BIT == 0 { index + self.0 } else { index })
    }

    fn encode(self, position: u16) -> u16 {
        if position < self.0 { position | WRAP_BIT } else { position - self.0 }
    }
}

/// One side of a packed ring, which writes the area `SIDE`.
pub(crate) struct Packed<const SIDE: usize> {
    slots: Window<Slot>,
    events: EventSuppression,
    wrap: WrapCounter,
    is_in_order: bool,
    /// The positions that we read next, write next and have published.
    next: u16,
    own: u16,
    published: u16,
    /// What will go at the position `published`.
    first: Words,
}

pub(crate) type PackedDriver = Packed<DRIVER>;
pub(crate) type PackedDevice = Packed<DEVICE>;

impl<const SIDE: usize> Packed<SIDE> {
    fn at(
        VringConfig { areas, size, features, notifiers }: VringConfig<'_>,
        base: u16,
    ) -> Option<Self> {
        let (wrap, request) =
            (WrapCounter(size), |side: usize| areas[side].0.window(areas[side].1, 1));
        let fields = SuppressionFields::Packed {
            own: request(SIDE)?,
            peer: request(DRIVER + DEVICE - SIDE)?,
            wrap,
            filler: if SIDE == DEVICE { POSITION_HELD } else { 0 },
        };
        let start = wrap.decode(base)?;
        Some(Self {
            slots: areas[0].0.window(areas[0].1, size.into())?,
            events: EventSuppression::new(fields, notifiers, start),
            wrap,
            is_in_order: features.contains(Features::IN_ORDER),
            next: start,
            own: start,
            published: start,
            first: Words { address: 0, len: 0, halves: [0; 2] },
        })
    }

    #[inline(always)]
    fn slot(&self, position: u16) -> &Slot {
        &self.slots[usize::from(self.wrap.index(position))]
    }

    /// The descriptor at `position` with its id, if the peer has handed it over.
    #[inline(always)]
    fn handed_over(&self, position: u16) -> Option<(Buffer, u16)> {
        let words = Words::load(self.slot(position));
        (words.halves[1] & MARKS == self.wrap.marks(DRIVER + DEVICE - SIDE, position))
            .then(|| decode(words))
    }

    #[inline(always)]
    fn store(words: Words, slot: &Slot) {
        if SIDE == DRIVER {
            words.store(slot);
        } else {
            words.store_without_address(slot);
        }
    }

    /// Writes descriptors from our own position on. Each comes with its id, and how far the next one is.
    #[inline(always)]
    fn hand_over(&mut self, mut descriptors: impl Iterator<Item = (Buffer, u16, u16)>) {
        let (slots, wrap, mut position) = (&*self.slots, self.wrap, self.own);
        let mut advance = |(buffer, id, width): (Buffer, u16, u16)| {
            let (index, flags) =
                (usize::from(wrap.index(position)), buffer.flags | wrap.marks(SIDE, position));
            position = wrap.after(position, width);
            (encode(Buffer { flags, ..buffer }, id), index)
        };
        if self.own == self.published
            && let Some(first) = descriptors.next()
        {
            self.first = advance(first).0;
        }
        descriptors.map(advance).for_each(|(words, index)| Self::store(words, &slots[index]));
        self.own = position;
    }
}

impl<const SIDE: usize> Ring for Packed<SIDE> {
    #[inline(always)]
    fn size(&self) -> u16 {
        self.wrap.0
    }

    #[inline(always)]
    fn next(&self) -> u16 {
        self.next
    }

    #[inline(always)]
    fn publish(&mut self) {
        if self.published != self.own {
            Self::store(self.first, self.slot(self.published));
            self.events
                .notify_if_wanted(std::mem::replace(&mut self.published, self.own), self.own);
        }
    }

    #[inline(always)]
    fn events(&mut self) -> &mut EventSuppression {
        &mut self.events
    }
}

#[inline(always)]
fn encode(buffer: Buffer, id: u16) -> Words {
    Words { address: buffer.address, len: buffer.len, halves: [id, buffer.flags] }
}

#[inline(always)]
fn decode(Words { address, len, halves: [id, flags] }: Words) -> (Buffer, u16) {
    (Buffer { address, len, flags: flags & Buffer::FLAGS }, id)
}

impl DriverRing for PackedDriver {
    fn new(config: VringConfig<'_>) -> Option<Self> {
        Self::at(config, WRAP_BIT)
    }

    #[inline(always)]
    fn offer(&mut self, descriptors: impl Iterator<Item = AvailDesc>) {
        self.hand_over(descriptors.map(|AvailDesc { id, buffer, .. }| (buffer, id, 1)));
    }

    fn table_entry(_: u16, buffer: Buffer) -> Words {
        encode(Buffer { flags: buffer.flags & Buffer::WRITE, ..buffer }, 0)
    }

    #[inline(always)]
    fn used(&mut self, ahead: u16) -> Result<Option<Used>, Fault> {
        Ok(self
            .handed_over(self.wrap.after(self.next, ahead))
            .map(|(buffer, id)| Used { id: id.into(), len: buffer.len }))
    }

    #[inline(always)]
    fn pass(&mut self, _: u16, width: u16) -> Result<(), Fault> {
        if self.wrap.distance(self.next, self.published) < width {
            return Err("more was used than was offered");
        }
        self.next = self.wrap.after(self.next, width);
        Ok(())
    }
}

impl PackedDevice {
    /// Whether a back end has served the ring with this event area, and has not given its position back.
    pub(crate) fn is_position_held(events: &AtomicU32) -> bool {
        u32::from_le(events.load(Relaxed)) as u16 == POSITION_HELD
    }

    /// Records that the front end has the position again.
    pub(crate) fn release_position(events: &AtomicU32) {
        events.store(0, Relaxed);
    }
}

impl DeviceRing for PackedDevice {
    fn new(config: VringConfig<'_>, base: u16) -> Option<Self> {
        Self::at(config, base)
    }

    fn base(&self) -> u16 {
        self.wrap.encode(self.next)
    }

    #[inline(always)]
    fn head(&mut self, position: u16) -> Result<Option<Head>, Fault> {
        Ok(self.handed_over(position).map(|(buffer, id)| Head { buffer, id, link: 0 }))
    }

    #[inline(always)]
    fn after(&self, position: u16, width: u16) -> u16 {
        self.wrap.after(position, width)
    }

    fn walk(
        &self,
        (position, Head { mut buffer, mut id, .. }): (u16, Head),
        memory: &MemoryMap,
        mut visit: impl FnMut(Buffer) -> Result<(), Fault>,
    ) -> Result<Chain, Fault> {
        for width in 1..=self.size() {
            if buffer.has(Buffer::INDIRECT) {
                for index in 0..buffer.entries()? {
                    visit(decode(Words::in_table(buffer, index, memory)?).0.unless_nested()?)?;
                }
            } else {
                visit(buffer)?;
            }
            if !buffer.has(Buffer::NEXT) {
                return Ok(Chain { id, width });
            }
            (buffer, id) = decode(Words::load(self.slot(self.wrap.after(position, width))));
        }
        Err("a chain of descriptors loops")
    }

    #[inline(always)]
    fn complete_written(&mut self, chains: impl Iterator<Item = (Chain, u32)>) {
        let used = |len| Buffer { address: 0, len, flags: if len > 0 { Buffer::WRITE } else { 0 } };
        self.hand_over(chains.map(|(Chain { id, width }, len)| (used(len), id, width)));
        self.next = self.own;
    }

    /// In order, the last id stands for all before it, which saves taking their cache lines from the driver.
    #[inline(always)]
    fn complete_read(&mut self, chains: impl Iterator<Item = Chain>) {
        if self.is_in_order {
            let whole = chains
                .reduce(|before, last| Chain { id: last.id, width: before.width + last.width });
            self.complete_written(whole.into_iter().map(|chain| (chain, 0)));
        } else {
            self.complete_written(chains.map(|chain| (chain, 0)));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn positions_run_through_two_laps_of_any_size() {
        for size in [1, 3, 256, 1000, 1 << 15] {
            let (wrap, mut position) = (WrapCounter(size), 0);
            for step in 0..4 * u32::from(size) {
                let (lap, index) = (step / u32::from(size), (step % u32::from(size)) as u16);
                assert_eq!(wrap.encode(position), index | if lap % 2 == 0 { WRAP_BIT } else { 0 });
                assert_eq!(
                    (wrap.index(position), wrap.decode(wrap.encode(position))),
                    (index, Some(position))
                );
                assert_eq!(wrap.distance(position, wrap.after(position, size)), size);
                position = wrap.after(position, 1);
            }
        }
        assert_eq!(WrapCounter(256).decode(256), None);
    }
}
