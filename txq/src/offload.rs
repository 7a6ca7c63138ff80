//! A device's transmit queue, with the offloads that it lacks done in software.

use std::sync::Arc;

use pollmode_mbuf::capture_tap::{CaptureTaps, Interest};
use pollmode_mbuf::header::{Layout, ether_type};
use pollmode_mbuf::{Burst, Caches, DropReason, Flags, Ledger, Mbuf, Pool, checksum};

use crate::{CutAt, EgressRules, EgressState, Segmenter, Transmit};

/// The most packets that software holds on their way to one queue of a device.
pub const STAGED_BURST: usize = 64;

/// A device's transmit queue that honours every offload request.
pub struct OffloadQueue {
    queue: Box<dyn Transmit>,
    /// The requests that are left to software.
    in_software: Flags,
    /// Whether `staging` holds packets, which must leave before any other.
    backlogged: bool,
    egress: Arc<EgressRules>,
    staging: Box<Staging>,
}

struct Staging {
    finished: Burst,
    cutting: Option<(Mbuf, Segmenter)>,
    /// Where the pieces of a segmented packet come from.
    pool: Pool,
}

impl OffloadQueue {
    /// Wraps `queue`. Segmentation takes its buffers from `pool`.
    pub fn new(queue: Box<dyn Transmit>, pool: Pool) -> Self {
        Self {
            in_software: (Flags::OFFLOADS | Flags::TRUNCATED) - queue.offloads(),
            queue,
            backlogged: false,
            egress: Arc::default(),
            staging: Box::new(Staging { finished: Burst::new(STAGED_BURST), cutting: None, pool }),
        }
    }

    /// Its egress rules, of which it begins with none.
    pub fn egress_rules(&self) -> Arc<EgressRules> {
        Arc::clone(&self.egress)
    }

    #[inline]
    pub(crate) fn send(&mut self, burst: &mut Burst, caches: &mut Caches, ledger: &Ledger) {
        // One branch for all three.
        let is_unusual = self.backlogged
            | self.egress.is_active()
            | CaptureTaps::of(ledger).wants(Interest::PASSED);
        if is_unusual || burst.tally().flags.intersects(self.in_software) {
            self.send_slowly(burst, caches, ledger);
        } else {
            self.queue.transmit(burst, caches, ledger);
        }
    }

    #[inline(never)]
    fn send_slowly(&mut self, burst: &mut Burst, caches: &mut Caches, ledger: &Ledger) {
        if self.backlogged
            || self.egress.is_active()
            || burst.tally().flags.intersects(self.in_software)
        {
            self.send_through_staging(Some(burst), caches, ledger);
        } else {
            CaptureTaps::of(ledger)
                .around_send(burst, |burst| self.queue.transmit(burst, caches, ledger));
        }
    }

    #[inline]
    pub(crate) fn reap(&mut self, caches: &mut Caches, ledger: &Ledger) -> bool {
        if self.backlogged {
            self.send_through_staging(None, caches, ledger);
        }
        self.queue.reap(caches, ledger) || self.backlogged
    }

    pub(crate) fn awaits_peer(&mut self) -> bool {
        self.queue.awaits_peer()
    }

    pub(crate) fn refusal_reason(&mut self) -> DropReason {
        if self.queue.is_link_down() { DropReason::LinkDown } else { DropReason::QueueFull }
    }

    pub(crate) fn outlasts_sender(&self) -> bool {
        self.queue.outlasts_sender()
    }

    pub(crate) fn spooled(&mut self) -> u64 {
        self.queue.spooled()
    }

    pub(crate) fn drain(&mut self, ledger: &Ledger) {
        self.queue.drain(ledger);
    }

    pub(crate) fn close(&mut self, ledger: &Ledger) {
        let uncut = self.staging.cutting.as_ref().map_or(0, |(_, segmenter)| segmenter.remaining());
        ledger.dropped(DropReason::Stopped, self.staging.finished.len() + uncut);
        self.queue.close(ledger);
    }

    #[inline(never)]
    fn send_through_staging(
        &mut self,
        mut burst: Option<&mut Burst>,
        caches: &mut Caches,
        ledger: &Ledger,
    ) {
        let staging = &mut *self.staging;
        loop {
            // Take no new packet while an old one waits, so that back-pressure reaches the caller.
            if staging.finished.is_empty() {
                let mut rules = self.egress.is_active().then(|| self.egress.hold());
                // Rules see each frame as it will be on the wire, so nothing is left to the device.
                let requests = if rules.is_some() {
                    self.in_software | Flags::OFFLOADS
                } else {
                    self.in_software
                };
                let device = rules.is_none().then_some(&*self.queue);
                staging.fill(
                    burst.as_deref_mut(),
                    (device, requests),
                    rules.as_deref_mut(),
                    caches,
                    ledger,
                );
            }
            if staging.finished.is_empty() {
                break;
            }
            CaptureTaps::of(ledger).around_send(&mut staging.finished, |burst| {
                self.queue.transmit(burst, caches, ledger);
            });
            if !staging.finished.is_empty() {
                break;
            }
        }
        self.backlogged = !staging.finished.is_empty() || staging.cutting.is_some();
    }
}

impl Staging {
    /// Finishes packets until there is no more room, no more input or no more buffers. The `requests` are
    /// software's, but for any segmentation that `device` can do.
    fn fill(
        &mut self,
        mut burst: Option<&mut Burst>,
        (device, requests): (Option<&dyn Transmit>, Flags),
        mut rules: Option<&mut EgressState>,
        caches: &mut Caches,
        ledger: &Ledger,
    ) {
        while self.finished.room() > 0 {
            let mut finished = if let Some((whole, segmenter)) = &mut self.cutting {
                let Some(piece) = segmenter.next_piece(whole, caches.of(&self.pool)) else {
                    return ledger.alloc_failed();
                };
                if let Some((whole, _)) =
                    self.cutting.take_if(|(_, segmenter)| segmenter.remaining() == 0)
                {
                    caches.free_one(whole);
                }
                piece
            } else {
                let Some(packet) = burst.as_mut().and_then(|burst| burst.pop_front()) else {
                    return;
                };
                match self.begin(packet, device, requests) {
                    Ok(Some(packet)) => packet,
                    Ok(None) => continue,
                    Err(packet) => {
                        let reason = if packet.flags().contains(Flags::TRUNCATED) {
                            DropReason::Truncated
                        } else {
                            DropReason::Malformed
                        };
                        ledger.dropped_packet(reason, &packet);
                        caches.free_one(packet);
                        continue;
                    }
                }
            };
            if let Some(EgressState { matcher: Some(matcher), hits }) = rules.as_deref_mut()
                && !matcher.admit_egress(&mut finished, hits)
            {
                ledger.dropped_packet(DropReason::Rule, &finished);
                caches.free_one(finished);
                continue;
            }
            let pushed = self.finished.push(finished);
            debug_assert!(pushed.is_ok(), "there was room");
        }
    }

    /// Returns the finished packet, or nothing if it is now being cut. It is an error to ask for
    /// what the headers do not allow.
    fn begin(
        &mut self,
        mut packet: Mbuf,
        device: Option<&dyn Transmit>,
        requests: Flags,
    ) -> Result<Option<Mbuf>, Mbuf> {
        let mut requests = requests & packet.flags();
        if requests.is_empty() {
            return Ok(Some(packet));
        }
        if requests.contains(Flags::TRUNCATED) {
            return Err(packet);
        }
        packet.gather_headers();
        if requests.contains(Flags::SEGMENT) {
            if device.is_some_and(|device| device.can_segment(&packet))
                && !packet.is_cut_inside_tunnel()
            {
                requests -= Flags::SEGMENT | Flags::FILL_CHECKSUMS;
            } else {
                // The pieces carry no requests.
                requests |= Flags::INSERT_VLAN;
            }
        }
        if let Some(tci) = packet.vlan_to_insert().filter(|_| requests.contains(Flags::INSERT_VLAN))
        {
            if packet.push_vlan(ether_type::VLAN, tci).is_err() {
                return Err(packet);
            }
            packet.remove_flags(Flags::INSERT_VLAN);
        }
        if let Some(size) = packet.segment_size().filter(|_| requests.contains(Flags::SEGMENT)) {
            let place =
                if packet.is_cut_inside_tunnel() { CutAt::Inside } else { CutAt::Outermost };
            let Some(segmenter) = Segmenter::at(place, packet.data(), packet.len(), size) else {
                return Err(packet);
            };
            self.cutting = Some((packet, segmenter));
            return Ok(None);
        }
        if !requests.intersects(Flags::FILL_CHECKSUMS) {
            return Ok(Some(packet));
        }
        let Some(network) = Layout::parse(packet.data()).and_then(|layout| layout.network) else {
            return Err(packet);
        };
        if requests.contains(Flags::FILL_L4_CHECKSUM)
            && !checksum::fill_transport(&mut packet, &network)
        {
            return Err(packet);
        }
        if requests.contains(Flags::FILL_IP_CHECKSUM) {
            checksum::fill_ip(packet.data_mut(), &network);
        }
        packet.remove_flags(requests);
        Ok(Some(packet))
    }
}
