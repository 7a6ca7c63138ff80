//! Starting a device, and the rings and mappings that it uses while it runs.
#![expect(unsafe_code, reason = "the device writes into buffers")]

use super::control::ControlQueue;
use super::registers::Registers;
use crate::Result;
use crate::driver::vfio::{DmaMapping, PciDevice};
use crate::driver::{DeviceAccess, Queues, Setup};
use crate::drivers::common::frame::Mtu;
use crate::drivers::common::peer::{Alarm, PeerQueues, Reader, Writer};
use crate::drivers::common::virtio::{
    self, Features, FrontEnd, Inbound, Notifiers, Outbound, QueueSizes, VringMemory,
};

/// It is filled in step by step, so that after a failure too, nothing is freed before the device is reset.
pub(super) struct Running {
    peer_queues: PeerQueues<Inbound, Outbound>,
    readers: Vec<Inbound>,
    writers: Vec<Outbound>,
    pub(super) alarm: Alarm,
    pub(super) control: Option<ControlQueue>,
    mappings: Vec<DmaMapping>,
    access: DeviceAccess,
}

impl Running {
    pub(super) fn new(Setup { needs, .. }: Setup<'_>) -> Result<(Self, Queues)> {
        let (peer_queues, queues) = PeerQueues::new(needs.rx_queues, needs.tx_queues)?;
        let (readers, writers, alarm, mappings, access) = Default::default();
        Ok((Self { peer_queues, readers, writers, alarm, control: None, mappings, access }, queues))
    }

    pub(super) fn bring_up(
        &mut self,
        pci: &PciDevice,
        registers: &Registers,
        features: Features,
        Setup { port, pool, .. }: Setup<'_>,
    ) -> Result<()> {
        let (max_pairs, QueueSizes { pairs, mut size }) =
            (registers.max_pairs(features), super::sizes(port));
        let pairs = pairs.min(max_pairs);
        for queue in 0..2 * pairs {
            size = size.min(registers.max_ring_size(queue)?);
        }
        virtio::check_buffers(port, pool, features)?;
        let vrings = VringMemory::new(2 * pairs, size, pci.hugepages())?;
        self.mappings = vec![pci.map_memory(vrings.memory())?, pci.map_pool(pool)?];
        let front = FrontEnd {
            vrings: &vrings,
            vring_addresses: self.mappings[0].addresses.clone(),
            pool,
            access: &self.access,
            pool_addresses: self.mappings[1].addresses.clone(),
            features,
            mtu: Mtu(port.mtu.into_iter().chain(registers.mtu(features)).min()),
        };

        let vectors = pci.enable_msix(pairs)?;
        let mut all_notifiers = Vec::new();
        for queue in 0..2 * pairs {
            let vector = vectors.get(usize::from(queue / 2)).filter(|_| queue % 2 == 0);
            let areas = vrings.areas(queue).map(|offset| front.vring_addresses.of(offset));
            let (notify, has_vector) =
                registers.enable(queue, size, areas, vector.map(|_| queue / 2))?;
            all_notifiers.push(Notifiers {
                outgoing: Some(notify),
                incoming: vector.filter(|_| has_vector).map(|vector| vector.0.clone()),
            });
        }
        if features.contains(Features::CTRL_VQ) {
            self.control = Some(ControlQueue::new(pci, registers, 2 * max_pairs, features)?);
        }
        // SAFETY: the rings name only their own memory and buffers that they hold until the device returns them.
        // `self` keeps all of that, and is freed only once the device is reset or DMA is disabled.
        unsafe {
            pci.enable_dma()?;
        }
        registers.set_driver_ok();

        for (queue, notifiers) in (0..).zip(all_notifiers) {
            if queue % 2 == 1 {
                self.writers.push(front.sender(queue, notifiers)?);
            } else if port.rx_queues > 0 {
                self.readers.push(front.receiver(queue, notifiers)?);
            }
        }
        if let Some(control) = self.control.as_mut().filter(|_| pairs > 1) {
            control.set_queue_pairs(pairs)?;
        }
        let rings = (std::mem::take(&mut self.readers), std::mem::take(&mut self.writers));
        self.peer_queues.attach(rings, &self.alarm);
        Ok(())
    }

    /// Returns the frames left in the receive and the transmit rings.
    ///
    /// # Safety
    /// The device is reset, or its DMA is disabled.
    pub(super) unsafe fn free(self) -> [usize; 2] {
        // SAFETY: the caller's promise.
        unsafe { self.access.end() };
        let (mut readers, mut writers) =
            (self.peer_queues.detach_readers(false), self.peer_queues.detach_writers());
        if self.alarm.fault().is_some() {
            return [0; 2];
        }
        [
            readers.iter_mut().map(Reader::abandon).sum(),
            writers.iter_mut().map(Writer::untaken).sum(),
        ]
    }
}
