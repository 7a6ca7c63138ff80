//! A bond's arguments, which are DPDK's.

use std::time::Duration;

use crate::base::error::refuse;
use crate::driver::{Arg, ArgKind, Args, MemberPlan};
use crate::header::MacAddr;
use crate::limits::MAX_MEMBERS;
use crate::{DeviceSpec, Error, Result};

/// The names, and then the numbers that DPDK and Linux give the same modes.
const MODES: &[&str] =
    &["round-robin", "active-backup", "balance", "broadcast", "802.3ad", "0", "1", "2", "3", "4"];
const POLICIES: &[&str] = &["l2", "l23", "l34"];
const AGG_MODES: &[&str] = &["stable", "bandwidth", "count"];
const DELAY: ArgKind = ArgKind::Number(0, 3_600_000);

const MODE: Arg =
    Arg::new("mode", ArgKind::Choice(MODES), "how the members share the traffic").or(MODES[1]);
const PRIMARY: Arg =
    Arg::new("primary", ArgKind::Text("DEVICE"), "the member that active-backup returns to");
const XMIT_POLICY: Arg =
    Arg::new("xmit_policy", ArgKind::Choice(POLICIES), "the headers that choose a member")
        .or(POLICIES[0]);
const AGG_MODE: Arg =
    Arg::new("agg_mode", ArgKind::Choice(AGG_MODES), "how 802.3ad chooses among partners")
        .or(AGG_MODES[0]);
const LACP_RATE: Arg = Arg::new(
    "lacp_rate",
    ArgKind::Choice(&["slow", "fast"]),
    "ask the partner for an LACPDU every 30 seconds, or every second",
)
.or("slow");
const MAC: Arg =
    Arg::new("mac", ArgKind::Text("MAC"), "its address, in place of the first member's");
const UP_DELAY: Arg =
    Arg::new("up_delay", DELAY, "the milliseconds until a link that returns is used").or("0");
const DOWN_DELAY: Arg =
    Arg::new("down_delay", DELAY, "the milliseconds until a lost link is given up").or("0");

pub(super) const ARGUMENTS: &[Arg] = &[
    Arg::MEMBER,
    MODE,
    PRIMARY,
    XMIT_POLICY,
    AGG_MODE,
    LACP_RATE,
    MAC,
    UP_DELAY,
    DOWN_DELAY,
    Arg::new("socket_id", ArgKind::Ignored, ""),
    Arg::new("lsc_poll_period_ms", ArgKind::Ignored, ""),
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Mode {
    RoundRobin,
    ActiveBackup,
    Balance,
    Broadcast,
    Lacp,
}

/// The headers whose hash chooses a member.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Policy {
    L2,
    L23,
    L34,
}

/// Which aggregate is used when the members lead to several partners.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum AggMode {
    Stable,
    Bandwidth,
    Count,
}

#[derive(Clone, Copy)]
pub(super) struct Options {
    pub(super) mode: Mode,
    pub(super) policy: Policy,
    pub(super) agg_mode: AggMode,
    pub(super) is_lacp_fast: bool,
    pub(super) primary: Option<usize>,
    pub(super) mac: Option<MacAddr>,
    pub(super) up_delay: Duration,
    pub(super) down_delay: Duration,
}

impl Options {
    pub(super) fn new(args: &Args) -> Result<Self> {
        use Mode::{ActiveBackup, Balance, Broadcast, Lacp, RoundRobin};
        if args.members.len() > MAX_MEMBERS {
            let cause = format!("a bond cannot have {} members", args.members.len());
            return refuse(cause, format!("give it at most {MAX_MEMBERS}"));
        }
        let choice = |arg: &Arg, words: &[&str]| {
            words.iter().position(|word| Some(*word) == args.text(arg)).unwrap_or_default()
        };
        let delay = |arg| Duration::from_millis(args.number(arg).unwrap_or_default().into());
        let modes = [RoundRobin, ActiveBackup, Balance, Broadcast, Lacp];
        Ok(Self {
            mode: modes[choice(&MODE, MODES) % modes.len()],
            policy: [Policy::L2, Policy::L23, Policy::L34][choice(&XMIT_POLICY, POLICIES)],
            agg_mode: [AggMode::Stable, AggMode::Bandwidth, AggMode::Count]
                [choice(&AGG_MODE, AGG_MODES)],
            is_lacp_fast: args.text(&LACP_RATE) == Some("fast"),
            primary: args
                .text(&PRIMARY)
                .map(|name| position_of(name, &args.members))
                .transpose()?,
            mac: args.mac(&MAC)?,
            up_delay: delay(&UP_DELAY),
            down_delay: delay(&DOWN_DELAY),
        })
    }

    /// The names of its mode, its policy and its aggregator mode.
    pub(super) fn names(&self) -> [&'static str; 3] {
        [
            MODES[self.mode as usize],
            POLICIES[self.policy as usize],
            AGG_MODES[self.agg_mode as usize],
        ]
    }
}

fn position_of(name: &str, members: &[MemberPlan]) -> Result<usize> {
    let full = |name: &str| DeviceSpec::new(name).pci_address().unwrap_or_else(|| name.to_owned());
    members.iter().position(|member| full(&member.name) == full(name)).ok_or_else(|| {
        Error::config(format!("the primary `{name}` is not a member"))
            .with_choices(name, members.iter().map(|member| member.name.as_str()))
    })
}
