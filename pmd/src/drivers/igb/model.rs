//! The cards, and how they differ.

use crate::driver::pci::Function;

const INTEL: u16 = 0x8086;
/// The IDs for copper in `e1000_hw.h`. Fibre needs a `SerDes` link, which is not set up.
const MODELS: [(Model, &[u16]); 6] = [
    (Model::I82576, &[0x10c9, 0x10e8, 0x150a, 0x1526]),
    (Model::I350, &[0x1521]),
    (Model::I210, &[0x1533, 0x157b]),
    (Model::I211, &[0x1539]),
    (Model::I82576Vf, &[0x10ca]),
    (Model::I350Vf, &[0x1520]),
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Model {
    I82576,
    I350,
    I210,
    I211,
    I82576Vf,
    I350Vf,
}

impl Model {
    pub(super) fn ids() -> impl Iterator<Item = ((u16, u16), Self)> {
        MODELS.into_iter().flat_map(|(model, ids)| ids.iter().map(move |&id| ((INTEL, id), model)))
    }

    pub(super) fn of(function: &Function) -> Option<Self> {
        let own = function.ids()?;
        Self::ids().find_map(|(ids, model)| (ids == own).then_some(model))
    }

    pub(super) fn name(self) -> &'static str {
        match self {
            Self::I82576 => "82576",
            Self::I350 => "I350",
            Self::I210 => "I210",
            Self::I211 => "I211",
            Self::I82576Vf => "82576 virtual function",
            Self::I350Vf => "I350 virtual function",
        }
    }

    pub(super) fn is_virtual(self) -> bool {
        matches!(self, Self::I82576Vf | Self::I350Vf)
    }

    /// In each direction.
    pub(super) fn queues(self) -> u16 {
        match self {
            Self::I82576 => 16,
            Self::I350 => 8,
            Self::I210 => 4,
            Self::I211 => 2,
            // Linux's driver for their physical function gives them no RSS (`igb_set_vmolr`).
            Self::I82576Vf | Self::I350Vf => 1,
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
