//! The cards, and how they differ.

use crate::driver::pci::Function;

const INTEL: u16 = 0x8086;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Model {
    I82576,
    I350,
    I210,
    I211,
}

impl Model {
    /// The IDs are those for copper in `e1000_hw.h`. Fibre needs a `SerDes` link, which is not set up.
    pub(super) fn of(function: &Function) -> Option<Self> {
        match (function.vendor()?, function.device()?) {
            (INTEL, 0x10c9 | 0x10e8 | 0x150a | 0x1526) => Some(Self::I82576),
            (INTEL, 0x1521) => Some(Self::I350),
            (INTEL, 0x1533 | 0x157b) => Some(Self::I210),
            (INTEL, 0x1539) => Some(Self::I211),
            _ => None,
        }
    }

    pub(super) fn name(self) -> &'static str {
        match self {
            Self::I82576 => "82576",
            Self::I350 => "I350",
            Self::I210 => "I210",
            Self::I211 => "I211",
        }
    }

    /// In each direction.
    pub(super) fn queues(self) -> u16 {
        match self {
            Self::I82576 => 16,
            Self::I350 => 8,
            Self::I210 => 4,
            Self::I211 => 2,
        }
    }

    /// Which IVAR register names a receive queue's vector, and at which bit (`igb_assign_vector`).
    pub(super) fn vector_field(self, queue: usize) -> (usize, usize) {
        if self == Self::I82576 { (queue % 8, queue / 8 * 16) } else { (queue / 2, queue % 2 * 16) }
    }

    /// Whether reading a queue's count of drops clears it (`igb_update_stats`).
    pub(super) fn clears_queue_drops(self) -> bool {
        matches!(self, Self::I82576 | Self::I350)
    }
}
