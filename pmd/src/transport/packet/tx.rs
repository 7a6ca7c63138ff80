//! Sending through a packet socket.
//!
//! No request is left in the ring between calls. A packet leaves the burst only once the kernel has
//! taken or refused it, so the counts are exact, and nothing can be stranded behind a bad frame.

use std::mem::offset_of;
use std::sync::Arc;

use rustix::io::Errno;
use rustix::net::{SendFlags, send};

use super::slots::{STATUS_LEN, TxSlots};
use super::socket::Socket;
use crate::driver::{Ledger, Transmit};
use crate::header::{Ethernet, Header};
use crate::transport::frame::exceeds_mtu;
use crate::transport::interface::Conditions;
use crate::transport::net_header::HEADER_LEN as VNET_HEADER_LEN;
use crate::{Burst, Caches, DropReason, Mbuf};

const LEN_FIELD: usize = offset_of!(libc::tpacket2_hdr, tp_len) - STATUS_LEN;
const VNET_HEADER: usize = size_of::<libc::tpacket2_hdr>() - STATUS_LEN;
const FRAME: usize = VNET_HEADER + VNET_HEADER_LEN;

pub(super) struct Sender {
    pub(super) slots: TxSlots,
    pub(super) socket: Socket,
    pub(super) conditions: Arc<Conditions>,
    /// Without a carrier, a queueing discipline drops frames and reports success.
    pub(super) has_qdisc: bool,
}

impl Transmit for Sender {
    fn transmit(&mut self, burst: &mut Burst, caches: &mut Caches, ledger: &Ledger) {
        while let Some(first) = burst.first() {
            let reason = match self.objection(first) {
                Some(reason) => reason,
                None => match self.send_run(burst, caches, ledger) {
                    Ok(()) => continue,
                    Err(Some(reason)) => reason,
                    Err(None) => return,
                },
            };
            ledger.dropped_packet(reason, &burst[0]);
            caches.free_front(burst, 1);
        }
    }

    fn reap(&mut self, _: &mut Caches, _: &Ledger) -> bool {
        self.slots.is_sending()
    }
}

impl Sender {
    /// Why `packet` can never be sent.
    #[inline]
    fn objection(&self, packet: &Mbuf) -> Option<DropReason> {
        let (len, mtu) = (packet.len(), self.conditions.mtu());
        if len < Ethernet::LEN {
            Some(DropReason::Malformed)
        } else if FRAME + len > self.slots.body_len() || exceeds_mtu(packet.data(), len, mtu) {
            Some(DropReason::Oversize)
        } else if self.has_qdisc && !self.conditions.is_link_up() {
            Some(DropReason::LinkDown)
        } else {
            None
        }
    }

    /// Sends the sendable packets at the front of `burst`. Fails with the reason to drop the one that
    /// is then first, or with none if it should wait.
    fn send_run(
        &mut self,
        burst: &mut Burst,
        caches: &mut Caches,
        ledger: &Ledger,
    ) -> Result<(), Option<DropReason>> {
        let mut requested = 0;
        for packet in burst.iter() {
            if self.objection(packet).is_some() || !self.slots.request(|slot| write(packet, slot)) {
                break;
            }
            requested += 1;
        }
        if requested == 0 {
            return Err(None);
        }
        let result = send(&self.socket, &[], SendFlags::DONTWAIT);
        let taken = self.slots.settle();
        ledger.passed(taken, burst[..taken].iter().map(Mbuf::len).sum());
        caches.free_front(burst, taken);
        match result {
            _ if taken == requested => Ok(()),
            Ok(_) | Err(Errno::AGAIN | Errno::INTR | Errno::NOMEM) => Err(None),
            // The interface says the same for "busy" and for "never". It is busy if it has frames of ours.
            Err(Errno::NOBUFS) if self.slots.is_sending() => Err(None),
            Err(Errno::NETDOWN | Errno::NXIO | Errno::NODEV) => Err(Some(DropReason::LinkDown)),
            Err(_) if !self.conditions.is_link_up() => Err(Some(DropReason::LinkDown)),
            Err(Errno::MSGSIZE) => Err(Some(DropReason::Oversize)),
            Err(_) => Err(Some(DropReason::DeviceError)),
        }
    }
}

#[inline]
fn write(packet: &Mbuf, slot: &mut [u8]) {
    let len = packet.len();
    slot[LEN_FIELD..LEN_FIELD + 4].copy_from_slice(&((VNET_HEADER_LEN + len) as u32).to_ne_bytes());
    // No offloads, but a header length that covers the whole frame. The kernel then copies it into
    // one linear buffer, which is far cheaper than lending out the ring's page.
    let [low, high] = u16::try_from(len).unwrap_or(u16::MAX).to_ne_bytes();
    slot[VNET_HEADER..FRAME].copy_from_slice(&[0, 0, low, high, 0, 0, 0, 0, 0, 0]);
    let copied = packet.read_at(0, &mut slot[FRAME..FRAME + len]);
    debug_assert!(copied.is_ok(), "`len` is the packet's own");
}
