//! The card's registers, under the names in `e1000_regs.h` and `e1000_defines.h`.

pub(super) const CTRL: usize = 0x0000;
pub(super) const CTRL_GIO_MASTER_DISABLE: u32 = 1 << 2;
pub(super) const CTRL_SLU: u32 = 1 << 6;
pub(super) const CTRL_FORCED: u32 = 1 << 11 | 1 << 12;
pub(super) const CTRL_RST: u32 = 1 << 26;
pub(super) const CTRL_FLOW_CONTROL: u32 = 1 << 27 | 1 << 28;
pub(super) const CTRL_VME: u32 = 1 << 30;

pub(super) const STATUS: usize = 0x0008;
pub(super) const STATUS_FD: u32 = 1 << 0;
pub(super) const STATUS_LU: u32 = 1 << 1;
pub(super) const STATUS_FUNCTION_SHIFT: u32 = 2;
pub(super) const STATUS_SPEED_SHIFT: u32 = 6;
pub(super) const STATUS_GIO_MASTER_ENABLE: u32 = 1 << 19;

pub(super) const EECD: usize = 0x0010;
pub(super) const EECD_AUTO_RD: u32 = 1 << 9;
pub(super) const CTRL_EXT: usize = 0x0018;
pub(super) const CTRL_EXT_LINK_MODE: u32 = 3 << 22;
pub(super) const CTRL_EXT_DRV_LOAD: u32 = 1 << 28;
pub(super) const IMC: usize = 0x00d8;

pub(super) const RCTL: usize = 0x0100;
pub(super) const RCTL_EN: u32 = 1 << 1;
pub(super) const RCTL_UPE: u32 = 1 << 3;
pub(super) const RCTL_MPE: u32 = 1 << 4;
pub(super) const RCTL_LPE: u32 = 1 << 5;
pub(super) const RCTL_BAM: u32 = 1 << 15;
pub(super) const RCTL_VFE: u32 = 1 << 18;
pub(super) const RCTL_SECRC: u32 = 1 << 26;

pub(super) const TCTL: usize = 0x0400;
pub(super) const TCTL_EN: u32 = 1 << 1;
pub(super) const TCTL_PSP: u32 = 1 << 3;

pub(super) const GPIE: usize = 0x1514;
/// A vector for each cause, which masks itself when it fires.
pub(super) const GPIE_MSIX: u32 = 1 << 0 | 1 << 4 | 1 << 30 | 1 << 31;
pub(super) const EIMS: usize = 0x1524;
pub(super) const EIMC: usize = 0x1528;
pub(super) const EIAC: usize = 0x152c;
pub(super) const EIAM: usize = 0x1530;
pub(super) const EICR: usize = 0x1580;
pub(super) const IVAR: usize = 0x1700;
pub(super) const IVAR_VALID: u32 = 0x80;

pub(super) const CRCERRS: usize = 0x4000;
pub(super) const MPC: usize = 0x4010;
pub(super) const RUC: usize = 0x40a4;
pub(super) const ROC: usize = 0x40ac;

pub(super) const RXCSUM: usize = 0x5000;
/// Check both checksums, and report the RSS hash.
pub(super) const RXCSUM_ALL: u32 = 1 << 8 | 1 << 9 | 1 << 13;
pub(super) const RLPML: usize = 0x5004;
pub(super) const RFCTL: usize = 0x5008;
pub(super) const RFCTL_IPV6_EX_DIS: u32 = 1 << 16;
pub(super) const MTA: usize = 0x5200;
pub(super) const RA: usize = 0x5400;
pub(super) const RAH_AV: u32 = 1 << 31;
pub(super) const VFTA: usize = 0x5600;
pub(super) const MRQC: usize = 0x5818;
pub(super) const RETA: usize = 0x5c00;
pub(super) const RSSRK: usize = 0x5c80;

/// Offsets from the start of a queue's registers.
pub(super) mod queue {
    pub(in super::super) const BASE: usize = 0x00;
    pub(in super::super) const LEN: usize = 0x08;
    pub(in super::super) const SRRCTL: usize = 0x0c;
    pub(in super::super) const HEAD: usize = 0x10;
    pub(in super::super) const TAIL: usize = 0x18;
    pub(in super::super) const CONTROL: usize = 0x28;
    pub(in super::super) const ENABLE: u32 = 1 << 25;
    pub(in super::super) const DROPS: usize = 0x30;
}

pub(super) fn rx_queue(number: usize) -> usize {
    if number < 4 { 0x2800 + number * 0x100 } else { 0xc000 + number * 0x40 }
}

pub(super) fn tx_queue(number: usize) -> usize {
    if number < 4 { 0x3800 + number * 0x100 } else { 0xe000 + number * 0x40 }
}

/// Every register above is below this. A virtual function has a few of them, at the same places.
pub(super) const END: usize = 0x1_0000;
