//! What a started card's queues share with its device.

use std::ops::{Deref, DerefMut};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Arc, Mutex};

use crate::Pool;
use crate::base::lock::lock;
use crate::driver::vfio::{DmaMapping, DmaMemory};
use crate::driver::{Alarm, DeviceAccess, Fault};

/// The device keeps this until the card has stopped, so nothing that the card can reach is freed before that.
pub(crate) struct Shared {
    pub(crate) pool: Pool,
    pub(crate) mapping: DmaMapping,
    pub(crate) access: DeviceAccess,
    pub(crate) is_link_up: AtomicBool,
    /// How often the device has been serviced with its link up. The queues use it as a clock.
    pub(super) ticks: AtomicU32,
    alarm: Alarm,
    /// The rings of queues that were dropped.
    returned: Mutex<Vec<DmaMemory>>,
}

impl Shared {
    pub(crate) fn new(pool: &Pool, mapping: DmaMapping) -> Arc<Self> {
        let (access, is_link_up, ticks, alarm, returned) = Default::default();
        Arc::new(Self { pool: pool.clone(), mapping, access, is_link_up, ticks, alarm, returned })
    }

    /// Call it from [`Device::service`](crate::driver::Device::service). It returns any fault that a queue has found.
    pub(crate) fn service(&self) -> Option<Fault> {
        self.ticks.fetch_add(self.is_link_up.load(Relaxed).into(), Relaxed);
        self.alarm.fault()
    }

    #[cold]
    pub(super) fn report_hang(&self) {
        self.alarm.raise("a transmit queue has hung");
    }

    #[cold]
    pub(crate) fn report_bad_descriptor(&self) {
        self.alarm.raise("it wrote a descriptor that makes no sense");
    }

    pub(crate) fn lend(self: &Arc<Self>, ring: DmaMemory) -> Lent {
        Lent { ring: Some(ring), owner: Arc::clone(self) }
    }
}

/// A ring that a queue uses, and that outlives it.
pub(crate) struct Lent {
    ring: Option<DmaMemory>,
    owner: Arc<Shared>,
}

impl Deref for Lent {
    type Target = DmaMemory;

    #[inline(always)]
    fn deref(&self) -> &DmaMemory {
        self.ring.as_ref().expect("it is there until the drop")
    }
}

impl DerefMut for Lent {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut DmaMemory {
        self.ring.as_mut().expect("it is there until the drop")
    }
}

impl Drop for Lent {
    fn drop(&mut self) {
        lock(&self.owner.returned).extend(self.ring.take());
    }
}
