//! One front end's memory and rings, as its requests have set them up.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::AtomicU32;

use super::Options;
use super::queue::{Progress, Queue};
use super::reader::{Reader, Staged};
use super::writer::Writer;
use crate::Pool;
use crate::driver::Lender;
use crate::driver::interrupt::{Interrupt, Interrupts};
use crate::driver::shared::{Memory, Sealing, Window};
use crate::drivers::common::frame::Mtu;
use crate::drivers::common::offload::SegmentTotals;
use crate::drivers::common::peer::{Alarm, Disconnect, Either};
use crate::drivers::common::vhost_user::{MOST_PAIRS, Protocol, RegionLayout, Request};
use crate::drivers::common::virtio::{
    DeviceRing, Features, LARGEST_RING, MemoryMap, Notifiers, PackedDevice, Region, SplitDevice,
    VringConfig,
};

/// More than any guest has, and little of our address space.
const MOST_MEMORY: u64 = 4 << 40;
const MUST_RESET: &str = "its packed rings lost their position when their last back end went; reset the card, \
                          as unbinding and binding its driver in the guest does, or use split rings";

pub(super) type Inbound = Either<Reader<SplitDevice>, Reader<PackedDevice>>;
pub(super) type Outbound = Either<Writer<SplitDevice>, Writer<PackedDevice>>;

#[derive(Default)]
pub(super) struct Session {
    pub(super) features: Features,
    memory: MemoryMap,
    /// The even ones are those that the front end receives on.
    rings: BTreeMap<u32, Ring>,
    alarm: Alarm,
    /// The first ring's eventfd for errors.
    error: Option<Interrupt>,
    has_checked_position: bool,
    pub(super) unsealed_regions: u64,
}

#[derive(Default)]
struct Ring {
    size: u16,
    areas: [u64; 3],
    kick: Option<Interrupt>,
    call: Option<Interrupt>,
    is_started: bool,
    is_enabled: bool,
    progress: Lender<Progress>,
}

/// What a request does to the queues that are running.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Effect {
    None,
    /// They must be made again, and can run until then.
    Outdates,
    /// They must be detached first.
    NeedsDetach,
}

impl Effect {
    pub(super) fn of<F>(request: &Request<F>) -> Self {
        match request {
            Request::GetFeatures
            | Request::GetProtocol
            | Request::GetPairs
            | Request::SetOwner
            | Request::SetProtocol(_)
            | Request::SetError { .. } => Self::None,
            Request::GetBase { .. } | Request::SetBase { .. } | Request::ResetOwner => {
                Self::NeedsDetach
            }
            _ => Self::Outdates,
        }
    }
}

impl Session {
    pub(super) fn new(alarm: Alarm) -> Self {
        Self { alarm, ..Self::default() }
    }

    /// Does what is asked. Returns the answer, if the request has one.
    pub(super) fn handle(
        &mut self,
        request: Request<OwnedFd>,
        options: &Options,
        interrupts: &mut Interrupts,
    ) -> Result<Option<u64>, Disconnect> {
        // DPDK sets up rings that were not offered. It polls, so we serve them without keeping their eventfds.
        let mut adopt = |ring: u32, event: Option<OwnedFd>| {
            let event = event.filter(|_| ring / 2 < options.pairs.into());
            event.map(|event| interrupts.adopt(event)).transpose()
        };
        let not_offered = |kind, bits: u64| {
            Err(Disconnect::Refused(format!("it asks for {kind} that were not offered: {bits:#x}")))
        };
        match request {
            Request::GetFeatures => return Ok(Some(options.features.bits())),
            Request::GetProtocol => return Ok(Some(Protocol::all().bits())),
            Request::GetPairs => return Ok(Some(options.pairs.into())),
            Request::GetBase { ring } => return self.stop(ring).map(Some),
            Request::SetFeatures(bits) => match bits & !options.features.bits() {
                0 => self.features = Features::from_bits_truncate(bits),
                unknown => return not_offered("features", unknown),
            },
            Request::SetProtocol(bits) => match bits & !Protocol::all().bits() {
                0 => {}
                unknown => return not_offered("protocol features", unknown),
            },
            Request::SetError { ring: 0, event } => self.error = adopt(0, event)?,
            Request::SetOwner | Request::SetError { .. } => {}
            Request::ResetOwner => self.rings.clear(),
            Request::SetMemory(regions) => self.map(&regions, options)?,
            Request::SetSize { ring, size } => {
                let size =
                    u16::try_from(size).ok().filter(|size| (1..=LARGEST_RING).contains(size));
                self.ring(ring)?.size = size.ok_or("a ring's size is out of range")?;
            }
            Request::SetAreas { ring, areas } => {
                self.ring(ring)?.areas = areas;
                if ring == 0 && !std::mem::replace(&mut self.has_checked_position, true) {
                    self.check_position()?;
                }
            }
            Request::SetBase { ring, base } => {
                *self.ring(ring)?.progress.lend()? =
                    Progress { base: base as u16, staged: None, written: 0 };
            }
            Request::SetKick { ring, event } => {
                let kick = adopt(ring, event)?;
                let ring = self.ring(ring)?;
                (ring.kick, ring.is_started) = (kick, true);
            }
            Request::SetCall { ring, event } => {
                self.ring(ring)?.call = adopt(ring, event)?;
            }
            Request::Enable { ring, is_on } => self.ring(ring)?.is_enabled = is_on,
        }
        Ok(None)
    }

    /// Refuses packed rings that an earlier connection left running. QEMU offers the base that they started from, and
    /// going on from there would corrupt them. The first ring stands for all, since QEMU overwrites some others' areas.
    fn check_position(&mut self) -> Result<(), Disconnect> {
        if self.packed_events(0).is_some_and(|events| PackedDevice::is_position_held(&events[0])) {
            self.rings.values_mut().for_each(|ring| ring.is_started = false);
            return Err(MUST_RESET.into());
        }
        Ok(())
    }

    /// The device's event area of a packed ring, once that is known.
    fn packed_events(&self, number: u32) -> Option<Window<AtomicU32>> {
        let is_packed = self.features.contains(Features::RING_PACKED);
        let ring = self.rings.get(&number).filter(|ring| is_packed && ring.areas != [0; 3])?;
        let (memory, offset) = self.memory.locate(ring.areas[2])?;
        memory.window(offset, 1)
    }

    /// Tells the front end that we cannot serve its rings. QEMU logs that.
    pub(super) fn signal_error(&self) {
        self.error.iter().for_each(Interrupt::raise);
    }

    fn ring(&mut self, number: u32) -> Result<&mut Ring, Disconnect> {
        if number >= 2 * u32::from(MOST_PAIRS) {
            return Err("a ring's number is out of range".into());
        }
        Ok(self.rings.entry(number).or_default())
    }

    /// Returns the ring's number and its base, as the front end reads them.
    fn stop(&mut self, number: u32) -> Result<u64, Disconnect> {
        let is_packed = self.features.contains(Features::RING_PACKED);
        // The areas of a ring that is not running may be the guest's to use for anything.
        if self.rings.get(&number).is_some_and(|ring| ring.is_started)
            && let Some(events) = self.packed_events(number)
        {
            PackedDevice::release_position(&events[0]);
        }
        let ring = self.ring(number)?;
        (ring.is_started, ring.kick) = (false, None);
        let mut progress = ring.progress.lend()?;
        progress.staged = None;
        // A packed ring's base has the used position too, which is the same since we hold no chain.
        let base = u32::from(progress.base) * if is_packed { 0x1_0001 } else { 1 };
        Ok(zerocopy::transmute!([number, base]))
    }

    fn map(
        &mut self,
        layouts: &[(RegionLayout, OwnedFd)],
        options: &Options,
    ) -> Result<(), Disconnect> {
        if layouts.iter().fold(0, |total, (layout, _)| layout.len.saturating_add(total))
            > MOST_MEMORY
        {
            return Err("its regions are too large".into());
        }
        let mut regions = Vec::new();
        for &(RegionLayout { guest_address, len, user_address, file_offset }, ref file) in layouts {
            let (memory, sealing) = Memory::of_peer(file.as_fd(), file_offset, len, &self.alarm)?;
            sealing.check(options.require_sealed)?;
            self.unsealed_regions += u64::from(sealing == Sealing::Unsealed);
            regions.push(Region { guest_address, user_address, memory });
        }
        self.memory = MemoryMap::new(regions);
        Ok(())
    }

    /// Without the protocol's extensions, no message can enable a ring.
    fn running(&self) -> impl Iterator<Item = (u32, &Ring)> {
        let is_always_enabled = !self.features.contains(Features::PROTOCOL_FEATURES);
        let rings = self.rings.iter().map(|(&number, ring)| (number, ring));
        // A front end may send the eventfd before it says where the ring is.
        let rings = rings.filter(|(_, ring)| ring.size > 0 && ring.areas != [0; 3]);
        rings.filter(move |(_, ring)| ring.is_started && (ring.is_enabled || is_always_enabled))
    }

    /// Gives up the frames that wait in the started rings that `is_selected` picks, enabled or not. Returns how many.
    pub(super) fn abandon(&self, is_selected: impl Fn(u32) -> bool) -> usize {
        let abandon = |ring| {
            if self.features.contains(Features::RING_PACKED) {
                self.queue::<PackedDevice>(ring).map(|mut queue| queue.abandon())
            } else {
                self.queue::<SplitDevice>(ring).map(|mut queue| queue.abandon())
            }
        };
        self.started(|number| number % 2 == 1 && is_selected(number)).flat_map(abandon).sum()
    }

    /// At most how many of our frames are unread in those rings.
    pub(super) fn untaken(&self, is_selected: impl Fn(u32) -> bool) -> u64 {
        let untaken = |ring| {
            if self.features.contains(Features::RING_PACKED) {
                self.queue::<PackedDevice>(ring).map(|mut queue| queue.untaken())
            } else {
                self.queue::<SplitDevice>(ring).map(|mut queue| queue.untaken())
            }
        };
        self.started(|number| number % 2 == 0 && is_selected(number)).flat_map(untaken).sum()
    }

    fn started(&self, is_selected: impl Fn(u32) -> bool) -> impl Iterator<Item = &Ring> {
        let rings = self.rings.iter();
        rings.filter_map(move |(&number, ring)| {
            (ring.is_started && is_selected(number)).then_some(ring)
        })
    }

    /// Whether frames can go both ways.
    pub(super) fn is_up(&self) -> bool {
        [0, 1].iter().all(|&direction| self.running().any(|(number, _)| number % 2 == direction))
    }

    /// Makes readers and writers for the running rings. The previous ones must have been dropped.
    pub(super) fn rings(
        &self,
        pool: &Pool,
        mtu: Mtu,
        segmented: &mut SegmentTotals,
    ) -> Result<(Vec<Inbound>, Vec<Outbound>), Disconnect> {
        let (mut readers, mut writers) = (Vec::new(), Vec::new());
        let is_packed = self.features.contains(Features::RING_PACKED);
        for (number, ring) in self.running() {
            if number % 2 == 0 {
                writers.push(if is_packed {
                    Either::Second(Writer::new(self.queue(ring)?, mtu))
                } else {
                    Either::First(Writer::new(self.queue(ring)?, mtu))
                });
                continue;
            }
            let mut progress = ring.progress.lend()?;
            progress.staged = (self.features.contains(Features::CSUM)).then(|| {
                progress.staged.take().unwrap_or_else(|| Staged::new(segmented.offloads(mtu)))
            });
            drop(progress);
            readers.push(if is_packed {
                Either::Second(Reader::new(self.queue(ring)?, pool, mtu))
            } else {
                Either::First(Reader::new(self.queue(ring)?, pool, mtu))
            });
        }
        Ok((readers, writers))
    }

    fn queue<R: DeviceRing>(&self, ring: &Ring) -> Result<Queue<R>, Disconnect> {
        let [Some(descriptors), Some(driver), Some(device)] =
            ring.areas.map(|address| self.memory.locate(address))
        else {
            return Err("a ring is outside the shared memory".into());
        };
        let progress = ring.progress.lend()?;
        let config = VringConfig {
            areas: [descriptors, driver, device],
            size: ring.size,
            features: self.features,
            notifiers: Notifiers::of_events(ring.call.clone(), ring.kick.clone()),
        };
        let ring = R::new(config, progress.base)
            .ok_or("a ring has a wrong size, base or alignment, or overruns its region")?;
        Ok(Queue::new(ring, &self.memory, self.features, progress))
    }
}
