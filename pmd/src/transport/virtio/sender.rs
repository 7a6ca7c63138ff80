//! A driver's transmit queue. The device reads the pool's own buffers, with a header in their headroom.

use pollmode_mbuf::device;

use super::bed::TABLE_LEN;
use super::loans::{Loans, linked};
use super::ring::{SLOT_LEN, Slot};
use super::{Buffer, DriverRing, Front, HEADER_LEN};
use crate::driver::Ledger;
use crate::transport::frame::{Mtu, PlainLengths};
use crate::transport::plug::{Fault, Writer};
use crate::transport::shared::{BusAddresses, Window};
use crate::{Burst, Caches, DropReason, Mbuf, Pool};

/// More segments than this are joined first. Back ends take 256, or 1024.
const LONGEST_CHAIN: usize = 128;

/// What became of a packet that needed a closer look.
enum Outcome {
    Sent,
    Dropped(DropReason),
    NoRoom,
    NoBuffer,
}

/// Where the device finds the pool's buffers.
struct Locator {
    pool: Pool,
    addresses: BusAddresses,
}

impl Locator {
    /// The descriptor of `bytes`, and of `lead` more in front, if they are in the pool.
    #[inline(always)]
    fn describe(&self, bytes: &[u8], lead: usize) -> Option<Buffer> {
        let offset = device::offset_in(&self.pool, bytes)?.checked_sub(lead)?;
        Some(Buffer {
            address: self.addresses.of(offset),
            len: (lead + bytes.len()) as u32,
            flags: 0,
        })
    }

    fn describe_all<'a>(&'a self, packet: &'a Mbuf) -> impl Iterator<Item = Option<Buffer>> {
        let rest = packet.segments().skip(1).filter(|segment| !segment.is_empty());
        std::iter::once(self.describe(packet.data(), HEADER_LEN))
            .chain(rest.map(|segment| self.describe(segment, 0)))
    }
}

pub(crate) struct Sender<R> {
    loans: Loans<R>,
    /// By id: the packet, until it comes back, and the ids that it takes.
    packets: Box<[(Option<Mbuf>, u16)]>,
    /// Ids are taken and freed in the ring's order, however they come back. These count them.
    taken: u16,
    freed: u16,
    /// The indirect tables and their address, if the device can follow them.
    tables: Option<(Window<[Slot; TABLE_LEN]>, u64)>,
    locator: Locator,
    mtu: Mtu,
    plain: PlainLengths,
}

impl<R: DriverRing> Sender<R> {
    pub(super) fn new(
        ring: R,
        tables: Option<(Window<[Slot; TABLE_LEN]>, usize)>,
        front: &Front<'_>,
    ) -> Self {
        Self {
            packets: (0..ring.size()).map(|_| (None, 0)).collect(),
            loans: Loans::new(ring, front.features),
            taken: 0,
            freed: 0,
            tables: tables.map(|(tables, offset)| (tables, front.bed_addresses.of(offset))),
            locator: Locator { pool: front.pool.clone(), addresses: front.pool_addresses.clone() },
            mtu: front.mtu,
            plain: front.mtu.plain(u16::MAX.into()),
        }
    }

    #[inline(always)]
    fn id(&self, count: u16) -> u16 {
        count & (self.loans.ring.size() - 1)
    }

    #[inline(always)]
    fn room(&self) -> usize {
        (self.loans.ring.size() - self.taken.wrapping_sub(self.freed)).into()
    }

    #[inline(always)]
    fn keep(&mut self, packet: Option<Mbuf>, width: u16) {
        self.packets[usize::from(self.id(self.taken))] = (packet, width);
        self.taken = self.taken.wrapping_add(width);
    }

    /// Sends those at the front that are one buffer of the pool. Returns their number and their bytes.
    #[inline(always)]
    fn send_plain(&mut self, burst: &mut Burst) -> (usize, usize) {
        let (mut count, mut bytes) = (0, 0);
        for packet in burst.iter_mut().take(self.room()) {
            let len = packet.data().len();
            let Some(buffer) = self.locator.describe(packet.data(), HEADER_LEN) else { break };
            if packet.is_chained() || !self.plain.contains(len) || !clear_header(packet) {
                break;
            }
            self.loans.lend(self.id(self.taken.wrapping_add(count)), [buffer]);
            (count, bytes) = (count + 1, bytes + len);
        }
        device::take_front(burst, count.into(), |packet| self.keep(Some(packet), 1));
        (count.into(), bytes)
    }

    /// Sends the first packet, or a copy of it in the pool.
    #[inline(never)]
    fn send_any(&mut self, burst: &mut Burst, caches: &mut Caches) -> Outcome {
        let packet = &mut burst[0];
        if let Some(reason) = self.mtu.objection(packet.data(), packet.len()) {
            return Outcome::Dropped(reason);
        }
        let longest = LONGEST_CHAIN.min(self.loans.ring.size().into());
        let count = |packet: &Mbuf| {
            self.locator.describe_all(packet).try_fold(0, |count, buffer| buffer.map(|_| count + 1))
        };
        if count(packet).is_none_or(|count| count > longest) || !clear_header(packet) {
            let Some(copy) = caches.of(&self.locator.pool).alloc_clone(packet) else {
                return Outcome::NoBuffer;
            };
            caches.free_one(std::mem::replace(packet, copy));
            clear_header(packet);
        }
        let Some(count) = count(packet).filter(|&count| count <= longest) else {
            return Outcome::Dropped(DropReason::Oversize);
        };
        let tables = self.tables.as_ref().filter(|_| (2..=TABLE_LEN).contains(&count));
        let (id, width) = (self.id(self.taken), if tables.is_some() { 1 } else { count });
        if self.room() < width {
            return Outcome::NoRoom;
        }
        let buffers = self.locator.describe_all(packet).flatten();
        if let Some((tables, address)) = tables {
            for ((nth, buffer), slot) in (0..).zip(linked(buffers)).zip(&tables[usize::from(id)]) {
                R::table_entry(nth, buffer).store(slot);
            }
            let address = address + (usize::from(id) * TABLE_LEN * SLOT_LEN) as u64;
            self.loans.lend(
                id,
                [Buffer { address, len: (count * SLOT_LEN) as u32, flags: Buffer::INDIRECT }],
            );
        } else {
            self.loans.lend(id, buffers);
        }
        self.keep(burst.pop_front(), width as u16);
        Outcome::Sent
    }
}

/// Makes the bytes before `packet` a header that asks for nothing, if there is room. They mostly are that
/// already, and then the device's CPU can keep its copy of them.
#[inline(always)]
fn clear_header(packet: &mut Mbuf) -> bool {
    device::headroom(packet).ends_with(&[0; HEADER_LEN])
        || (packet.prepend(HEADER_LEN).is_ok() && packet.advance(HEADER_LEN).is_ok())
}

impl<R: DriverRing> Writer for Sender<R> {
    #[inline(always)]
    fn write(
        &mut self,
        burst: &mut Burst,
        caches: &mut Caches,
        ledger: &Ledger,
    ) -> Result<(), Fault> {
        if self.room() < burst.len() {
            self.reap(caches)?;
        }
        let mut is_cramped = false;
        while !burst.is_empty() && self.room() > 0 && !is_cramped {
            let (count, bytes) = self.send_plain(burst);
            ledger.passed(count, bytes);
            let Some(len) = burst.first().filter(|_| self.room() > 0).map(Mbuf::len) else { break };
            match self.send_any(burst, caches) {
                Outcome::Sent => ledger.passed(1, len),
                Outcome::Dropped(reason) => {
                    ledger.dropped_packet(reason, &burst[0]);
                    caches.free_front(burst, 1);
                }
                Outcome::NoRoom => is_cramped = true,
                Outcome::NoBuffer => {
                    ledger.alloc_failed();
                    is_cramped = true;
                }
            }
        }
        self.loans.ring.publish();
        if is_cramped { self.reap(caches).map(drop) } else { Ok(()) }
    }

    fn reap(&mut self, caches: &mut Caches) -> Result<u16, Fault> {
        while let Some(returned) = self.loans.take_back()? {
            if let Some(packet) = self.packets[usize::from(returned.id)].0.take() {
                caches.free_one(packet);
            }
        }
        while self.freed != self.taken
            && let (None, width) = self.packets[usize::from(self.id(self.freed))]
        {
            self.freed = self.freed.wrapping_add(width);
        }
        Ok(self.taken.wrapping_sub(self.freed))
    }

    fn untaken(&mut self) -> usize {
        let _ = self.reap(&mut Caches::default());
        self.packets.iter().filter(|(packet, _)| packet.is_some()).count()
    }
}
