//! The members of a bond: as a plan has them, and as the bond reports them.

use std::sync::Arc;

use super::{Arg, ArgKind, Args, Driver};
use crate::header::MacAddr;
use crate::{DeviceSpec, Error};

impl Arg {
    /// The argument that names a member. A plan finds the member's driver, and checks its arguments.
    #[doc(hidden)]
    pub const MEMBER: Self =
        Self::new(DeviceSpec::MEMBER, ArgKind::Text("DEVICE"), "a device of the bond").repeated();
}

/// A member's driver, and its checked arguments.
#[derive(Clone)]
pub(crate) struct MemberPlan {
    /// What the user calls it: a device's name, a PCI address, or the name of its table in a deployment.
    pub(crate) name: String,
    pub(crate) device: DeviceSpec,
    pub(crate) driver: Arc<dyn Driver>,
    pub(crate) args: Args,
}

impl MemberPlan {
    /// Its driver's name and its arguments, whatever it is called.
    pub(crate) fn key(&self) -> (&'static str, Vec<(&'static str, String)>) {
        let args = self.args.given().map(|(arg, value)| (arg.name, value.to_owned()));
        (self.driver.name(), args.collect())
    }

    /// Whether the two are one device, perhaps with other settings.
    pub(crate) fn is_device_of(&self, other: &Self) -> bool {
        self.driver.name() == other.driver.name()
            && (self.key() == other.key() || self.args.names_device_of(&other.args, &*self.driver))
    }

    /// Whether it is a capture file, and has no link to lose.
    pub(crate) fn has_files(&self) -> bool {
        self.args.has_files()
    }
}

/// What a bond is like now.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct BondStatus {
    /// `round-robin`, `active-backup`, `balance`, `broadcast` or `802.3ad`.
    pub mode: &'static str,
    /// The value of `xmit_policy`.
    pub xmit_policy: &'static str,
    /// The value of `agg_mode`.
    pub agg_mode: &'static str,
    /// The position of the member that `primary` names.
    pub primary: Option<usize>,
    /// In the order in which they were given.
    pub members: Vec<MemberStatus>,
}

/// What a member of a bond is like now.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemberStatus {
    /// Its name.
    pub name: String,
    /// Its driver's name.
    pub driver: &'static str,
    /// What it does for the bond.
    pub state: MemberState,
    /// The times that its link went down or came up.
    pub link_changes: u64,
    /// Why it has failed for good, if it has.
    pub failure: Option<Error>,
    /// The system that answers its LACPDUs.
    pub partner: Option<MacAddr>,
    /// What it received, LACPDUs too.
    pub rx: MemberCounts,
    /// What it sent, LACPDUs and copies too.
    pub tx: MemberCounts,
}

/// A member's counts in one direction, since it joined the bond.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemberCounts {
    /// Packets that passed.
    pub packets: u64,
    /// Their bytes.
    pub bytes: u64,
    /// Packets lost for any reason.
    pub dropped: u64,
}

/// What a member does for its bond.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum MemberState {
    /// It carries traffic.
    Active,
    /// It could, but another member or another aggregate does.
    Standby,
    /// It has its link again, and waits out `up_delay`.
    Returning,
    /// It has a link, and no agreement with an LACP partner.
    Negotiating,
    /// It has a link, but has taken no packet for a second.
    Stalled,
    /// It has no link, or is not started.
    Down,
    /// Its device has failed for good.
    Failed,
}

impl MemberState {
    /// Every state.
    #[doc(hidden)]
    pub const ALL: &[Self] = &[
        Self::Active,
        Self::Standby,
        Self::Returning,
        Self::Negotiating,
        Self::Stalled,
        Self::Down,
        Self::Failed,
    ];

    /// The state as statistics spell it.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Active => "active",
            Self::Standby => "standby",
            Self::Returning => "returning",
            Self::Negotiating => "negotiating",
            Self::Stalled => "stalled",
            Self::Down => "down",
            Self::Failed => "failed",
        }
    }
}
