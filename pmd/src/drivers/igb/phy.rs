//! Waking the copper PHY, which Linux powers down when it lets go of a card.

use super::model::Model;
use super::registers::{STATUS, STATUS_FUNCTION_SHIFT, STATUS_LU};
use crate::Result;
use crate::drivers::common::card::{Registers, failure, retry};

const MDIC: usize = 0x0020;
const MDIC_INTERNAL_PHY: u32 = 1 << 21;
const MDIC_WRITE: u32 = 1 << 26;
const MDIC_READ: u32 = 1 << 27;
const MDIC_READY: u32 = 1 << 28;
const MDIC_ERROR: u32 = 1 << 30;
const POWER_MANAGEMENT: usize = 0x0e14;
const GO_LINK_DOWN: u32 = 1 << 5;

const SWSM: usize = 0x5b50;
const SWSM_SMBI: u32 = 1 << 0;
const SWSM_SWESMBI: u32 = 1 << 1;
const SW_FW_SYNC: usize = 0x5b5c;
/// Software's bit for the PHY of each function. The firmware's is 16 places higher.
const PHY_OWNER: [u32; 4] = [0x02, 0x04, 0x20, 0x40];

/// Registers of IEEE 802.3, clause 22, and their bits.
const CONTROL: u32 = 0;
const RESTART_NEGOTIATION: u32 = 1 << 9;
const POWER_DOWN: u32 = 1 << 11;
const NEGOTIATE: u32 = 1 << 12;
/// Each register, the bits that say what the PHY offers, and our offer: every speed, and no pause frames.
const ADVERTISEMENTS: [(u32, u32, u32); 2] = [(4, 0x0de0, 0x01e0), (9, 0x0300, 0x0200)];

/// Powers the PHY up and has it negotiate. One whose link was negotiated as we would keeps it.
pub(super) fn power_up(registers: &Registers, model: Model) -> Result<()> {
    if model != Model::I82576 {
        // `igb_setup_copper_link_82575`
        registers.update(POWER_MANAGEMENT, GO_LINK_DOWN, 0);
    }
    let ours = PHY_OWNER[(registers.read(STATUS) >> STATUS_FUNCTION_SHIFT) as usize % 4];
    // `igb_acquire_swfw_sync_82575`
    let claim = |owners: u32| (owners & ours << 16 == 0).then_some(owners | ours);
    retry("hand over its PHY", || change_owners(registers, claim))?;
    let outcome = negotiate(registers);
    retry("take its PHY back", || change_owners(registers, |owners| Some(owners & !ours)))
        .and(outcome)
}

fn negotiate(registers: &Registers) -> Result<()> {
    let control = access(registers, CONTROL, MDIC_READ)?;
    let mut must_restart =
        control & (POWER_DOWN | NEGOTIATE) != NEGOTIATE || registers.read(STATUS) & STATUS_LU == 0;
    for (register, mask, offer) in ADVERTISEMENTS {
        let old = access(registers, register, MDIC_READ)?;
        must_restart |= old & mask != offer;
        access(registers, register, MDIC_WRITE | old & !mask | offer)?;
    }
    if must_restart {
        access(
            registers,
            CONTROL,
            MDIC_WRITE | control & !POWER_DOWN | NEGOTIATE | RESTART_NEGOTIATION,
        )?;
    }
    Ok(())
}

/// Applies `change` to the list of owners, if the firmware lets us have the semaphore for that (`igb_get_hw_semaphore`).
fn change_owners(registers: &Registers, change: impl Fn(u32) -> Option<u32>) -> Option<()> {
    // The read that finds this bit clear also sets it. If it stays set, a driver died holding it, and we take over.
    let _ = registers.wait(SWSM, (SWSM_SMBI, 0), "free its semaphore");
    registers.update(SWSM, SWSM_SWESMBI, SWSM_SWESMBI);
    let is_granted = registers.read(SWSM) & SWSM_SWESMBI != 0;
    let changed = is_granted.then(|| change(registers.read(SW_FW_SYNC))).flatten();
    let outcome = changed.map(|owners| registers.write(SW_FW_SYNC, owners));
    registers.update(SWSM, SWSM_SMBI | SWSM_SWESMBI, 0);
    outcome
}

/// Reads or writes one of the PHY's registers (`igb_read_phy_reg_mdic`).
fn access(registers: &Registers, register: u32, operation: u32) -> Result<u32> {
    registers.write(MDIC, MDIC_INTERNAL_PHY | register << 16 | operation);
    let answer = registers.wait(MDIC, (MDIC_READY, MDIC_READY), "reach its PHY")?;
    if answer & MDIC_ERROR != 0 {
        return Err(failure("get an answer from its PHY"));
    }
    Ok(answer & 0xffff)
}
