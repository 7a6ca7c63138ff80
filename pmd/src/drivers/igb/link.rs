//! The link, which a virtual function sees as its physical one does.

use std::sync::atomic::Ordering::Relaxed;

use super::registers::{STATUS, STATUS_FD, STATUS_LU, STATUS_SPEED_SHIFT};
use crate::driver::{Duplex, Status};
use crate::drivers::common::card::{Registers, Shared};
use crate::header::MacAddr;

/// Reads the link, and tells the `running` queues. A card without those has none.
pub(super) fn read(registers: &Registers, running: Option<&Shared>, mac: MacAddr) -> Status {
    let status = registers.read(STATUS);
    let removed = status == u32::MAX;
    let link_up = running.is_some() && !removed && status & STATUS_LU != 0;
    running.inspect(|shared| shared.is_link_up.store(link_up, Relaxed));
    let speed = [10, 100, 1000, 1000][(status >> STATUS_SPEED_SHIFT) as usize % 4];
    let duplex = if status & STATUS_FD == 0 { Duplex::Half } else { Duplex::Full };
    Status {
        link_up,
        link_speed: link_up.then_some(speed),
        link_duplex: link_up.then_some(duplex),
        removed,
        ..Status::up(mac)
    }
}
