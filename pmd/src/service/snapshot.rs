//! What a service says about itself. As JSON, by `serde` and the feature `config`, this is `pollmode stats --json`.
//!
//! Users keep that JSON: keys may be added, but none is renamed or removed.

use std::collections::BTreeMap;

use crate::{Counts, DropReason};

/// Everything, at about one moment. Counts are since the start, and go on across reloads.
#[derive(Clone, Debug, Default, PartialEq)]
#[cfg_attr(feature = "config", derive(serde::Serialize, serde::Deserialize), serde(default))]
#[non_exhaustive]
pub struct Snapshot {
    /// The version of this format: 1.
    pub version: u32,
    /// The process.
    pub pid: u32,
    /// The deployment's file. That of an app is empty.
    pub file: String,
    /// The time since it started.
    pub seconds: f64,
    /// In the order in which they were declared.
    pub ports: Vec<Port>,
    /// Likewise.
    pub forwards: Vec<Forward>,
    /// By number.
    pub workers: Vec<Worker>,
    /// The pools that the ports use.
    pub pools: Vec<Pool>,
    /// An app's channels.
    pub channels: Vec<Channel>,
    /// How reloads have gone.
    pub reloads: Reloads,
    /// The lines that the process could not [log](crate::logging).
    pub log_lines_lost: u64,
}

impl Snapshot {
    /// The sum of the application's counters of this name.
    pub fn counter(&self, name: &str) -> u64 {
        self.forwards.iter().filter_map(|each| each.counters.get(name)).sum()
    }

    /// The packets that were dropped under this name, by the application or by a port.
    pub fn dropped(&self, reason: &str) -> u64 {
        let sides = self.ports.iter().flat_map(|port| [&port.rx, &port.tx]);
        let by_ports = sides.filter_map(|side| side.drops.get(reason)?.as_ref());
        self.forwards.iter().filter_map(|each| each.discards.get(reason)).chain(by_ports).sum()
    }
}

/// One port.
#[derive(Clone, Debug, Default, PartialEq)]
#[cfg_attr(feature = "config", derive(serde::Serialize, serde::Deserialize), serde(default))]
#[non_exhaustive]
pub struct Port {
    /// Its name in the file or, in an app, that of its device or ring.
    pub name: String,
    /// Its driver.
    pub driver: String,
    /// The way that its device moves packets.
    pub datapath: String,
    /// Who spreads packets over its receive queues: `device`, `software` or `device_and_rules`.
    pub steering: String,
    /// Its own address.
    pub mac: String,
    /// Whether it is started and its link is up; once the service has stopped, whether it was then.
    pub link_up: bool,
    /// The speed of its link in Mbit/s, if that is known.
    pub link_speed_mbps: Option<u32>,
    /// `full` or `half`, if that is known.
    pub link_duplex: Option<String>,
    /// Why it has failed for good, if it has.
    pub error: Option<String>,
    /// The times that its link went down or came up.
    pub link_changes: u64,
    /// The times that it was started, for any reason.
    pub starts: u64,
    /// Those of them that followed a fault.
    pub recoveries: u64,
    /// All that it received, with what the device missed before it chose a queue.
    pub rx: Totals,
    /// All that it sent.
    pub tx: Totals,
    /// Each receive queue that it has had.
    pub rx_queues: Vec<Totals>,
    /// Each transmit queue that it has had.
    pub tx_queues: Vec<Totals>,
    /// Its rules that have the action `count`.
    pub rules: Vec<Rule>,
    /// How many of all its rules run in the device.
    pub rules_in_device: usize,
    /// How many run in software.
    pub rules_in_software: usize,
    /// The packets that it received and that no forward's `match` wanted.
    pub unmatched: u64,
    /// The device's own counters.
    pub extra: BTreeMap<String, u64>,
    /// Its members, if it is a bond.
    pub members: Vec<Member>,
}

/// One member of a bond. Its counts are since it joined, and have LACPDUs and copies in them.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "config", derive(serde::Serialize, serde::Deserialize), serde(default))]
#[non_exhaustive]
pub struct Member {
    /// Its name.
    pub name: String,
    /// Its driver.
    pub driver: String,
    /// `active`, `standby`, `returning`, `negotiating`, `down` or `failed`.
    pub state: String,
    /// Why it has failed for good, if it has.
    pub error: Option<String>,
    /// The address of the system that answers its LACPDUs.
    pub partner: Option<String>,
    /// The times that its link went down or came up.
    pub link_changes: u64,
    /// Packets that it received.
    pub rx_packets: u64,
    /// Their bytes.
    pub rx_bytes: u64,
    /// Packets that it lost, or that were dropped because it did not collect.
    pub rx_dropped: u64,
    /// Packets that it sent.
    pub tx_packets: u64,
    /// Their bytes.
    pub tx_bytes: u64,
    /// Packets that it took and lost, and copies that it missed.
    pub tx_dropped: u64,
}

/// The counts of a port or a queue, in one direction.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "config", derive(serde::Serialize, serde::Deserialize), serde(default))]
#[non_exhaustive]
pub struct Totals {
    /// Packets that passed.
    pub packets: u64,
    /// Their bytes, without FCS, preamble or gap.
    pub bytes: u64,
    /// Packets lost for any reason.
    pub dropped: u64,
    /// The same by reason. `None` is a count that cannot be read.
    pub drops: BTreeMap<String, Option<u64>>,
    /// Times that the pool had no buffer to give.
    pub alloc_failures: u64,
}

impl Totals {
    /// Those of `counts`, in which the drops for some reasons are `unknown`.
    #[doc(hidden)]
    pub fn new(counts: Counts, unknown: impl IntoIterator<Item = DropReason>) -> Self {
        let unknown = Vec::from_iter(unknown);
        let known = |reason| !unknown.contains(&reason);
        Self {
            packets: counts.packets,
            bytes: counts.bytes,
            dropped: counts.total_dropped(),
            drops: counts
                .drops()
                .map(|(reason, count)| (reason.name().to_owned(), known(reason).then_some(count)))
                .collect(),
            alloc_failures: counts.alloc_failures,
        }
    }
}

/// A rule that counts.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "config", derive(serde::Serialize, serde::Deserialize), serde(default))]
#[non_exhaustive]
pub struct Rule {
    /// Its name, or else its position.
    pub name: String,
    /// The frames that it acted on.
    pub packets: u64,
    /// Their bytes.
    pub bytes: u64,
}

/// One `[[forward]]`, or one stage of an app. A packet that is copied counts once for each output.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "config", derive(serde::Serialize, serde::Deserialize), serde(default))]
#[non_exhaustive]
pub struct Forward {
    /// Its name.
    pub name: String,
    /// Its mode. That of a stage is `app`.
    pub mode: String,
    /// Its `match`, if it has one.
    #[cfg_attr(feature = "config", serde(rename = "match"))]
    pub filter: Option<String>,
    /// The packets that its `match` selected, each counted once. It is 0 without one.
    pub matched: u64,
    /// The ports that it sends on. A stage lists none.
    pub outputs: Vec<Output>,
    /// Packets from its inputs.
    pub received: u64,
    /// Packets that its mode made.
    pub generated: u64,
    /// Packets that its outputs took.
    pub sent: u64,
    /// Packets that they had no room for.
    pub dropped: u64,
    /// Packets that ended in its mode.
    pub consumed: u64,
    /// The reasons that the application gave for discarding some of those.
    pub discards: BTreeMap<String, u64>,
    /// The application's own counters.
    pub counters: BTreeMap<String, u64>,
}

/// One output of a forward.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "config", derive(serde::Serialize, serde::Deserialize), serde(default))]
#[non_exhaustive]
pub struct Output {
    /// The port's name.
    pub port: String,
    /// `active`, `standby`, `down`, or `returning` while it has its link again and waits out its delay.
    pub state: String,
    /// The forward's packets that it took.
    pub sent: u64,
    /// Those that it had no room for, or dropped.
    pub dropped: u64,
}

/// One [channel](crate::channel).
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "config", derive(serde::Serialize, serde::Deserialize), serde(default))]
#[non_exhaustive]
pub struct Channel {
    /// Its name.
    pub name: String,
    /// The messages that it can hold.
    pub capacity: u64,
    /// Those that it refused because it was full.
    pub overflows: u64,
}

/// One worker, since it was last started.
#[derive(Clone, Debug, Default, PartialEq)]
#[cfg_attr(feature = "config", derive(serde::Serialize, serde::Deserialize), serde(default))]
#[non_exhaustive]
pub struct Worker {
    /// The CPUs that it may run on.
    pub cpus: Vec<usize>,
    /// The queues that it polls, as `PORT:QUEUE`.
    pub queues: Vec<String>,
    /// Whether it has not answered for a second. Its figures are then those of its last answer.
    pub stalled: bool,
    /// The time that it has run.
    pub seconds: f64,
    /// The part of that in which it moved packets.
    pub busy_seconds: f64,
}

/// One pool.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "config", derive(serde::Serialize, serde::Deserialize), serde(default))]
#[non_exhaustive]
pub struct Pool {
    /// The ports that receive into it.
    pub ports: Vec<String>,
    /// All its buffers.
    pub buffers: u64,
    /// Those that are in no packet, queue or worker's cache.
    pub free: u64,
    /// Its size.
    pub bytes: u64,
    /// Whether it is on hugepages.
    pub hugepages: bool,
}

/// How reloads have gone.
#[derive(Clone, Debug, Default, PartialEq)]
#[cfg_attr(feature = "config", derive(serde::Serialize, serde::Deserialize), serde(default))]
#[non_exhaustive]
pub struct Reloads {
    /// Those that took effect.
    pub applied: u64,
    /// Those that left the old configuration running.
    pub refused: u64,
    /// When the last one was, in seconds since the Unix epoch.
    pub last_timestamp_seconds: Option<f64>,
    /// Why the last one was refused, if it was.
    pub last_error: Option<String>,
}
