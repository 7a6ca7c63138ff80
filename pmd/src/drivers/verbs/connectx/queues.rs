//! The poll loop's side. A queue that fails recovers in place, on its own thread, while the others run.

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use pollmode_mbuf::Counter;
use pollmode_verbs::{Obstacle, Receiver, Sender};

use crate::driver::{Ledger, Receive, Transmit};
use crate::header::Layout;
use crate::{Burst, Cache, Caches, DropReason, Flags, Mbuf, Pool, Sleeper, checksum};

/// What a queue and the control thread tell each other.
#[derive(Default)]
pub(super) struct Vitals {
    pub(super) recoveries: Counter,
    /// The control thread wants at least this many, because the device reported a failure.
    pub(super) recoveries_due: AtomicU64,
    /// Recovery failed, so the port must be restarted.
    pub(super) broken: AtomicBool,
}

impl Vitals {
    /// Runs `recover` if the queue has seen a failure, or the control thread has heard of one.
    #[inline]
    fn heal(&self, has_failed: bool, recover: impl FnOnce() -> pollmode_verbs::Result<()>) {
        if has_failed || self.recoveries.get() < self.recoveries_due.load(Ordering::Relaxed) {
            std::hint::cold_path();
            if !self.broken.load(Ordering::Relaxed) {
                self.broken.store(recover().is_err(), Ordering::Relaxed);
                self.recoveries.add(1);
            }
        }
    }
}

pub(super) struct RxQueue {
    pub(super) receiver: Receiver,
    pub(super) vitals: Arc<Vitals>,
}

impl Receive for RxQueue {
    fn receive(&mut self, burst: &mut Burst, caches: &mut Caches, ledger: &Ledger) {
        self.receiver.receive(burst, caches, ledger);
        self.vitals.heal(self.receiver.has_failed(), || self.receiver.recover(ledger));
    }

    fn arm(&mut self, sleeper: &mut Sleeper) {
        match self.receiver.arm() {
            Some(channel) => sleeper.watch(channel),
            None if self.vitals.broken.load(Ordering::Relaxed) => sleeper.back_off(),
            None => sleeper.stay_awake(),
        }
    }

    fn close(&mut self, ledger: &Ledger) {
        self.receiver.halt(DropReason::Stopped, ledger);
    }
}

pub(super) struct TxQueue {
    pub(super) sender: Sender,
    pub(super) vitals: Arc<Vitals>,
    /// The registered pool, into which a packet of any other is copied.
    pub(super) pool: Pool,
    pub(super) lengths: RangeInclusive<usize>,
    pub(super) fills_checksums: bool,
}

impl Transmit for TxQueue {
    fn transmit(&mut self, burst: &mut Burst, caches: &mut Caches, ledger: &Ledger) {
        self.reap(caches, ledger);
        if burst.tally().flags.intersects(Flags::OFFLOADS) {
            prepare_checksums(burst, caches, ledger);
        }
        while let Some(obstacle) = self.sender.post(burst, &self.lengths) {
            let reason = match obstacle {
                Obstacle::Full => return,
                Obstacle::Length if burst[0].len() < *self.lengths.start() => DropReason::Malformed,
                Obstacle::Length => DropReason::Oversize,
                Obstacle::Refused => DropReason::DeviceError,
                Obstacle::Unreachable if self.bring_within_reach(burst, caches) => continue,
                Obstacle::Unreachable => return ledger.alloc_failed(),
            };
            ledger.dropped(reason, 1);
            caches.free_front(burst, 1);
        }
    }

    #[inline]
    fn reap(&mut self, caches: &mut Caches, ledger: &Ledger) -> bool {
        self.sender.reap(caches, ledger);
        self.vitals.heal(self.sender.has_failed(), || self.sender.recover(caches, ledger));
        self.sender.in_flight() > 0
    }

    fn offloads(&self) -> Flags {
        if self.fills_checksums {
            Flags::FILL_IP_CHECKSUM | Flags::FILL_L4_CHECKSUM
        } else {
            Flags::empty()
        }
    }

    fn close(&mut self, ledger: &Ledger) {
        if self.sender.halt(DropReason::Stopped, &mut Caches::default(), ledger).is_err() {
            ledger.dropped(DropReason::Stopped, self.sender.in_flight());
        }
    }
}

impl TxQueue {
    /// Copies every packet that the device cannot reach, so that the rest of the burst takes one
    /// doorbell. Returns whether the first can now be sent.
    #[cold]
    fn bring_within_reach(&self, burst: &mut Burst, caches: &mut Caches) -> bool {
        for packet in burst
            .iter_mut()
            .filter(|packet| self.lengths.contains(&packet.len()) && !self.sender.can_reach(packet))
        {
            let Some(copy) = copy_of(packet, caches.of(&self.pool)) else { break };
            caches.free_one(std::mem::replace(packet, copy));
        }
        self.sender.can_reach(&burst[0])
    }
}

fn copy_of(packet: &Mbuf, cache: &mut Cache) -> Option<Mbuf> {
    let (mut copy, mut copied) = (cache.alloc(packet.len())?, 0);
    for bytes in packet.segments() {
        copy.write_at(copied, bytes).ok()?;
        copied += bytes.len();
    }
    copy.insert_flags(packet.flags());
    Some(copy)
}

/// The device fills in both checksums or neither, and says nothing when it cannot. So a request for the
/// IP one alone is done here, and an impossible one is an error here, as on any other port.
#[inline(never)]
fn prepare_checksums(burst: &mut Burst, caches: &mut Caches, ledger: &Ledger) {
    burst.filter_from(0, |mut packet| {
        if !packet.flags().intersects(Flags::OFFLOADS) {
            return Some(packet);
        }
        packet.gather_headers();
        match Layout::parse(packet.data()).and_then(|layout| layout.network) {
            Some(network) if !packet.flags().contains(Flags::FILL_L4_CHECKSUM) => {
                checksum::fill_ip(packet.data_mut(), &network);
                packet.remove_flags(Flags::FILL_IP_CHECKSUM);
            }
            Some(network) if checksum::can_fill_transport(&packet, &network) => {}
            _ => {
                ledger.dropped(DropReason::Malformed, 1);
                caches.free_one(packet);
                return None;
            }
        }
        Some(packet)
    });
}
