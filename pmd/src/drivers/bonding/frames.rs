//! The frames that a bond makes, other than LACP's.

use crate::header::MacAddr;

/// A RARP request, as hypervisors send when a guest moves. From it switches learn where `mac` is now; until then
/// they would send to the backup, whose frames are dropped.
pub(super) fn announcement(MacAddr(mac): MacAddr) -> Vec<u8> {
    const RARP_REQUEST: [u8; 10] = [0x80, 0x35, 0, 1, 0x08, 0, 6, 4, 0, 3];
    [&MacAddr::BROADCAST.0[..], &mac, &RARP_REQUEST, &mac, &[0; 4], &mac, &[0; 22]].concat()
}

/// An Ethernet loopback frame to its own source, which a switch discards. From the bond's address it would draw
/// the bond's traffic to a standby.
pub(super) fn probe() -> Vec<u8> {
    const ADDRESS: [u8; 6] = *b"\x02probe";
    const LOOPBACK_REPLY: [u8; 6] = [0x90, 0, 0, 0, 1, 0];
    [&ADDRESS[..], &ADDRESS, &LOOPBACK_REPLY, &[0; 42]].concat()
}
