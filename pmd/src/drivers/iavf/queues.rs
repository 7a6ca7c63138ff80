//! Describing the rings to the PF, which enables them (`iavf_configure_queues`, `iavf_map_queues`).

use std::sync::{Arc, Mutex};

use zerocopy::little_endian::U16;

#[cfg(target_arch = "x86_64")]
use super::avx2::{RxLanes, TxLanes};
use super::channel::Channel;
use super::registers::{RX_TAILS, TX_TAILS};
use super::vector::Vector;
use super::virtchnl::{Features, Operation, QueuePair, Resources, VectorMap, list};
use super::{MAX_MTU, rx, tx};
use crate::base::lock::lock;
use crate::driver::vfio::PciDevice;
use crate::driver::{Queues, Setup};
#[cfg(target_arch = "x86_64")]
use crate::drivers::common::card::rx_run::RxParams;
use crate::drivers::common::card::{
    self, DEFAULT_MTU, DESCRIPTOR_LEN, Lent, Receiver, Registers, RxRing, Sender, Shared,
    TxDescriptors, ring_size,
};
use crate::drivers::common::frame::Mtu;
use crate::{Error, Result};

const RING_ALIGN: usize = 4096;
/// The card counts a buffer's length in these, and spreads a frame over at most so many buffers.
const BUFFER_UNIT: usize = 128;
const LARGEST_BUFFER: usize = (16 << 10) - BUFFER_UNIT;
const BUFFERS_IN_FRAME: usize = 5;
/// A header, a CRC and two tags.
const OVERHEAD: usize = 26;
const SMALLEST_RING: u32 = 64;

/// Enables the queues that `setup` needs.
pub(super) fn start(
    (pci, registers, shared): (&PciDevice, &Registers, &Arc<Shared>),
    channel: &Arc<Mutex<Channel>>,
    Setup { port, needs, pool, .. }: Setup<'_>,
) -> Result<Queues> {
    let (resources, mtu) = (lock(channel).resources, port.mtu.unwrap_or(DEFAULT_MTU));
    let capacity = card::capacity(pool, BUFFER_UNIT, LARGEST_BUFFER)?;
    let longest_frame = longest_frame(&resources, capacity, mtu)?;
    let (rx_queues, tx_queues) = (usize::from(needs.rx_queues), usize::from(needs.tx_queues));
    // i40e takes only whole pairs, so a queue that has no partner gets a small one, which stays disabled.
    let pairs = rx_queues.max(tx_queues);
    let rings = |used: usize, depth, descriptor_len: usize| -> Result<Vec<(Lent, usize)>> {
        let sizes =
            (0..pairs).map(|nth| ring_size(if nth < used { depth } else { Some(SMALLEST_RING) }));
        sizes
            .map(|size| Ok((shared.lend(pci.alloc_dma(size * descriptor_len, RING_ALIGN)?), size)))
            .collect()
    };
    let rx_rings = rings(rx_queues, port.rx_depth, rx::Ring::DESCRIPTOR_LEN)?;
    let tx_rings = rings(tx_queues, port.tx_depth, DESCRIPTOR_LEN)?;
    let (mut queues, mtu) = (Queues::default(), Mtu(Some(mtu)));
    if pairs == 0 {
        return Ok(queues);
    }

    let vsi = resources.vsi;
    let described = (0..).zip(rx_rings.iter().zip(&tx_rings)).map(|(number, (rx, tx))| QueuePair {
        tx_vsi: vsi,
        tx_number: U16::new(number),
        tx_size: U16::new(tx.1 as u16),
        tx_address: tx.0.address().into(),
        rx_vsi: vsi,
        rx_number: U16::new(number),
        rx_size: (rx.1 as u32).into(),
        buffer_len: (capacity as u32).into(),
        longest_frame: (longest_frame as u32).into(),
        rx_address: rx.0.address().into(),
        ..QueuePair::default()
    });
    let header = [vsi, U16::new(pairs as u16), U16::ZERO, U16::ZERO];
    lock(channel)
        .request(Operation::ConfigureQueues, &list(&header, &described.collect::<Vec<_>>()))?;

    let vectors = pairs.min(usize::from(resources.vectors.get()).saturating_sub(1)).max(1);
    map_vectors(&mut lock(channel), vectors, rx_queues, tx_queues)?;
    let interrupts = pci.enable_msix(1 + vectors as u16)?;
    let has_masked_timer = resources.has(Features::WB_ON_ITR);
    let vector = |number: usize| Vector::new(registers, 1 + number % vectors, has_masked_timer);

    for (number, memory) in rx_rings.into_iter().take(rx_queues).enumerate() {
        let ring = rx::Ring {
            channel: Arc::clone(channel),
            number,
            tail: registers.at(RX_TAILS + 4 * number),
            vector: vector(number),
            interrupt: interrupts.get(1 + number).filter(|_| rx_queues <= vectors).cloned(),
            #[cfg(target_arch = "x86_64")]
            lanes: RxLanes::new(&RxParams::new(shared, capacity, mtu)),
        };
        queues.rx.push(Box::new(Receiver::new(shared, ring, memory, capacity, mtu)));
    }
    for (number, (memory, size)) in tx_rings.into_iter().take(tx_queues).enumerate() {
        let ring = tx::Ring {
            channel: Arc::clone(channel),
            number,
            descriptors: TxDescriptors::new((memory, size)),
            tail: registers.at(TX_TAILS + 4 * number),
            vector: vector(number),
            inserts_tags: resources.has(Features::VLAN),
            #[cfg(target_arch = "x86_64")]
            lanes: TxLanes::new(pool, &shared.mapping.addresses, mtu),
        };
        queues.tx.push(Box::new(Sender::new(shared, ring, size, mtu)));
    }
    let [rx, tx] = [rx_queues, tx_queues].map(|count| (1 << count) - 1);
    lock(channel).switch_queues(Operation::EnableQueues, rx, tx).map(|()| queues)
}

/// The card takes the longest frames that it can, so that those over the `mtu` are counted one by one.
fn longest_frame(resources: &Resources, capacity: usize, mtu: u16) -> Result<usize> {
    let granted = match resources.longest_frame.get() {
        0 => usize::from(MAX_MTU) + OVERHEAD,
        granted => granted.into(),
    };
    let (longest, needed) = (granted.min(BUFFERS_IN_FRAME * capacity), usize::from(mtu) + OVERHEAD);
    if needed <= longest {
        return Ok(longest);
    }
    let remedy = if granted < needed {
        "raise its physical function's MTU"
    } else {
        "make the pool's buffers larger"
    };
    Err(Error::config(format!("the card cannot carry an MTU of {mtu}"))
        .with_remedy(format!("give it at most {}, or {remedy}", longest.saturating_sub(OVERHEAD))))
}

/// Gives queue N of each kind the vector after N, modulo their number.
fn map_vectors(
    channel: &mut Channel,
    vectors: usize,
    rx_queues: usize,
    tx_queues: usize,
) -> Result<()> {
    let map = |nth: usize| {
        let bits =
            |count| (nth..count).step_by(vectors).map(|queue| 1 << queue).sum::<u16>().into();
        VectorMap {
            vsi: channel.resources.vsi,
            vector: U16::new(1 + nth as u16),
            rx_queues: bits(rx_queues),
            tx_queues: bits(tx_queues),
            ..VectorMap::default()
        }
    };
    let maps: Vec<_> = (0..vectors).map(map).collect();
    channel.request(Operation::MapVectors, &list(&[U16::new(vectors as u16)], &maps)).map(drop)
}
