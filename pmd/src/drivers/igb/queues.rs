//! Setting up the rings, which a virtual function does as its physical one does.

use std::sync::Arc;

use super::model::Model;
use super::registers::{EIAC, EIAM, IVAR, IVAR_VALID, queue, rx_queue, tx_queue};
use super::rx::{self, Tags};
use super::tx;
use crate::Result;
use crate::driver::vfio::{MsixVector, PciDevice};
use crate::driver::{Queues, Setup};
use crate::drivers::common::card::{
    self, DEFAULT_MTU, DESCRIPTOR_LEN, Lent, Receiver, Registers, Sender, Shared, bit, ring_size,
};
use crate::drivers::common::frame::Mtu;

/// The card takes the longest frames that it can, so that those over the MTU are counted one by one.
pub(super) const LONGEST_FRAME: u32 = 0x2600;
/// SRRCTL's bits. The low ones have the size of a buffer, in KiB.
const ADVANCED_DESCRIPTORS: u32 = 1 << 25;
const DROP_WHEN_FULL: u32 = 1 << 31;
/// When to fetch descriptors, as Linux has it. Each is written back at once, so no frame waits for a timer.
const RX_THRESHOLDS: u32 = 8 | 8 << 8;
const TX_THRESHOLDS: u32 = 8 | 1 << 8;

/// Enables the queues that `setup` needs.
pub(super) fn start(
    (pci, registers, shared): (&PciDevice, &Registers, &Arc<Shared>),
    model: Model,
    Setup { port, needs, pool, .. }: Setup<'_>,
    tags: &Tags,
) -> Result<Queues> {
    let capacity = card::capacity(pool, 1024, 16 << 10)?;
    let mut vectors = set_up_interrupts(pci, registers, model, needs.rx_queues)?.into_iter();
    let ring = |start, depth, thresholds| -> Result<(Lent, usize)> {
        let size = ring_size(depth);
        let ring = shared.lend(pci.alloc_dma(size * DESCRIPTOR_LEN, 128)?);
        enable(registers, start, ring.address(), size * DESCRIPTOR_LEN, thresholds)?;
        Ok((ring, size))
    };
    let (mut queues, mtu) = (Queues::default(), Mtu(port.mtu.or(Some(DEFAULT_MTU))));
    for number in 0..needs.tx_queues.into() {
        let ring = ring(tx_queue(number), port.tx_depth, TX_THRESHOLDS)?;
        let ring = tx::Ring::new(registers, number, ring);
        queues.tx.push(Box::new(Sender::new(shared, ring, ring_size(port.tx_depth), mtu)));
    }
    for number in 0..needs.rx_queues.into() {
        // Otherwise a full queue would hold up the others, and those of other functions.
        let when_full = bit(DROP_WHEN_FULL, needs.rx_queues > 1 || model.is_virtual());
        let settings = ADVANCED_DESCRIPTORS | when_full | capacity as u32 >> 10;
        registers.write(rx_queue(number) + queue::SRRCTL, settings);
        let memory = ring(rx_queue(number), port.rx_depth, RX_THRESHOLDS)?;
        let ring = rx::Ring::new(registers, number, vectors.next(), tags.clone());
        queues.rx.push(Box::new(Receiver::new(shared, ring, memory, capacity, mtu)));
    }
    Ok(queues)
}

/// Gives each receive queue the vector of its own number, while there are any (`igb_configure_msix`).
fn set_up_interrupts(
    pci: &PciDevice,
    registers: &Registers,
    model: Model,
    rx_queues: u16,
) -> Result<Vec<MsixVector>> {
    let vectors = pci.enable_msix(rx_queues)?;
    for number in 0..vectors.len() {
        let (register, shift) = model.vector_field(number);
        registers.update(IVAR + 4 * register, 0xff << shift, (IVAR_VALID | number as u32) << shift);
    }
    for register in [EIAC, EIAM] {
        registers.write(register, (1 << vectors.len()) - 1);
    }
    Ok(vectors)
}

/// Gives the queue whose registers begin at `start` its ring, and enables it (`igb_configure_rx_ring`).
fn enable(
    registers: &Registers,
    start: usize,
    address: u64,
    len: usize,
    control: u32,
) -> Result<()> {
    registers.write(start + queue::CONTROL, 0);
    registers.write_all(start + queue::BASE, [address as u32, (address >> 32) as u32]);
    registers.write(start + queue::LEN, len as u32);
    registers.write(start + queue::HEAD, 0);
    registers.write(start + queue::TAIL, 0);
    registers.write(start + queue::CONTROL, control | queue::ENABLE);
    registers
        .wait(start + queue::CONTROL, (queue::ENABLE, queue::ENABLE), "enable a queue")
        .map(drop)
}

/// Stops that queue, as far as the card still answers. Its buffers stay lent until the card is reset.
pub(super) fn disable(registers: &Registers, start: usize) {
    registers.write(start + queue::CONTROL, 0);
    let _ = registers.wait(start + queue::CONTROL, (queue::ENABLE, 0), "disable a queue");
}
