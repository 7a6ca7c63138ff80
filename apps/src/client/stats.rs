//! `pollmode stats`.

use clap::Args;
use itertools::Itertools;
use pollmode::service::printable;
use pollmode::service::snapshot::{Forward, Member, Port, Snapshot, Totals};
use pollmode::{Error, Result};

use super::InstanceOptions;
use crate::console;
use crate::text::format::{duration, json, list, percent};
use crate::text::table::{Table, page};

#[derive(Args)]
pub struct Options {
    #[command(flatten)]
    target: InstanceOptions,

    /// As JSON, whose keys later versions keep
    #[arg(long)]
    json: bool,
}

pub fn run(options: &Options) -> Result<()> {
    let client = options.target.find()?;
    let snapshot = client.snapshot()?;
    if options.json {
        return console::print_result(json(&snapshot).map_err(Error::runtime)?);
    }
    let title = title(client.name(), &snapshot);
    let alerts: String = alerts(&snapshot).into_iter().map(|alert| alert + "\n").collect();
    let resources = page(&[workers(&snapshot), pools(&snapshot)]);
    console::print_result(format_args!("{title}\n{alerts}\n{}\n{resources}", traffic(&snapshot)))
}

pub(super) fn title(name: &str, Snapshot { pid, seconds, reloads, .. }: &Snapshot) -> String {
    format!(
        "{name}: pid {pid}, up {}, reloads {} applied, {} refused",
        duration(*seconds),
        reloads.applied,
        reloads.refused
    )
}

/// What is wrong, a line for each.
pub(super) fn alerts(snapshot: &Snapshot) -> Vec<String> {
    let stalled = snapshot.workers.iter().enumerate().filter(|(_, worker)| worker.stalled);
    let mut alerts: Vec<_> = stalled.map(|(nth, _)| format!("worker {nth} is stalled")).collect();
    alerts.extend(snapshot.reloads.last_error.iter().map(|error| {
        format!("the last reload was refused: {}", error.lines().next().unwrap_or_default())
    }));
    alerts.extend(snapshot.ports.iter().filter_map(|port| {
        port.error.clone().or_else(|| (!port.link_up).then(|| format!("link down: {}", port.name)))
    }));
    for port in &snapshot.ports {
        alerts.extend(port.members.iter().filter_map(|Member { name, state, error, .. }| {
            let is_out = matches!(state.as_str(), "down" | "negotiating" | "stalled");
            error
                .clone()
                .or_else(|| is_out.then(|| format!("member {state}: {name} of {}", port.name)))
        }));
    }
    if snapshot.log_lines_lost > 0 {
        alerts.push(format!("{} log lines were lost", snapshot.log_lines_lost));
    }
    alerts.iter().map(|alert| printable(alert)).collect()
}

pub(super) fn link(port: &Port) -> &'static str {
    match (&port.error, port.link_up) {
        (Some(_), _) => "failed",
        (None, true) => "up",
        (None, false) => "down",
    }
}

/// Each queue's number and counts, if the port has several in either direction.
pub(super) fn queues(
    port: &Port,
) -> impl Iterator<Item = (usize, Option<&Totals>, Option<&Totals>)> {
    let count = port.rx_queues.len().max(port.tx_queues.len());
    (0..if count > 1 { count } else { 0 })
        .map(|queue| (queue, port.rx_queues.get(queue), port.tx_queues.get(queue)))
}

/// Each port, direction and reason that has lost packets, with how many.
pub(super) fn drops(snapshot: &Snapshot) -> impl Iterator<Item = ((&str, &str, &str), u64)> {
    let sides = snapshot.ports.iter().flat_map(|port| {
        [(port.name.as_str(), "rx", &port.rx), (port.name.as_str(), "tx", &port.tx)]
    });
    sides.flat_map(|(port, side, totals)| {
        totals.drops.iter().filter_map(move |(reason, count)| {
            Some(((port, side, reason.as_str()), count.filter(|&count| count > 0)?))
        })
    })
}

/// The tables of ports, drops, rules, forwards and application counters.
pub fn traffic(snapshot: &Snapshot) -> String {
    let mut ports = Table::new(&[
        "PORT",
        "PATH",
        "LINK",
        ">RX PACKETS",
        ">RX BYTES",
        ">RX DROPS",
        ">TX PACKETS",
        ">TX BYTES",
        ">TX DROPS",
    ]);
    let mut rules = Table::new(&["PORT", "RULE", ">PACKETS", ">BYTES"]);
    for port in &snapshot.ports {
        let mut add = |names: [&dyn ToString; 3], sides: [Option<&Totals>; 2]| {
            let [rx, tx] = sides.map(|side| {
                side.map_or([""; 3].map(String::from), |side| {
                    [side.packets, side.bytes, side.dropped].map(|count| count.to_string())
                })
            });
            ports.add_texts([names.map(ToString::to_string), rx, tx].concat());
        };
        add([&port.name, &port.datapath, &link(port)], [Some(&port.rx), Some(&port.tx)]);
        queues(port)
            .for_each(|(queue, rx, tx)| add([&format!("  queue {queue}"), &"", &""], [rx, tx]));
        port.rules
            .iter()
            .for_each(|rule| rules.add(&[&port.name, &rule.name, &rule.packets, &rule.bytes]));
    }
    let mut lost = Table::new(&["PORT", "SIDE", "DROPPED AS", ">PACKETS"]);
    drops(snapshot)
        .for_each(|((port, side, reason), count)| lost.add(&[&port, &side, &reason, &count]));
    for port in &snapshot.ports {
        for (reason, _) in port.rx.drops.iter().filter(|(_, count)| count.is_none()) {
            lost.add(&[&port.name, &"rx", reason, &"unknown"]);
        }
    }
    let mut forwards = Table::new(&[
        "FORWARD",
        "MODE",
        ">RECEIVED",
        ">GENERATED",
        ">SENT",
        ">DROPPED",
        ">CONSUMED",
    ]);
    for Forward { name, mode, received, generated, sent, dropped, consumed, .. } in
        &snapshot.forwards
    {
        forwards.add(&[name, mode, received, generated, sent, dropped, consumed]);
    }
    page(&[
        ports,
        members(snapshot),
        lost,
        rules,
        forwards,
        matches(snapshot),
        outputs(snapshot),
        recordings(snapshot),
        application(snapshot),
    ])
}

/// The members of the bonds.
pub fn members(snapshot: &Snapshot) -> Table {
    let mut table = Table::new(&[
        "BOND",
        "MEMBER",
        "STATE",
        ">RX PACKETS",
        ">RX DROPS",
        ">TX PACKETS",
        ">TX DROPS",
    ]);
    for port in &snapshot.ports {
        for Member { name, state, rx_packets, rx_dropped, tx_packets, tx_dropped, .. } in
            &port.members
        {
            table.add(&[&port.name, name, state, rx_packets, rx_dropped, tx_packets, tx_dropped]);
        }
    }
    table
}

/// What each match has taken, and what none has.
pub fn matches(snapshot: &Snapshot) -> Table {
    let mut table = Table::new(&["FORWARD", ">MATCHED", "MATCH"]);
    for Forward { name, filter, matched, .. } in &snapshot.forwards {
        filter
            .iter()
            .for_each(|filter| table.add(&[name, matched, &filter.split_whitespace().join(" ")]));
    }
    for port in snapshot.ports.iter().filter(|port| port.unmatched > 0) {
        table.add(&[&"", &port.unmatched, &format!("nothing, from {}", port.name)]);
    }
    table
}

/// The outputs of the forwards that have several.
pub fn outputs(snapshot: &Snapshot) -> Table {
    let mut table = Table::new(&["FORWARD", "OUTPUT", "STATE", ">SENT", ">DROPPED"]);
    for forward in snapshot.forwards.iter().filter(|forward| forward.outputs.len() > 1) {
        for output in &forward.outputs {
            table.add(&[&forward.name, &output.port, &output.state, &output.sent, &output.dropped]);
        }
    }
    table
}

/// The ports whose files rotate.
pub fn recordings(snapshot: &Snapshot) -> Table {
    let mut table = Table::new(&["RECORDING", "LINK", ">FILES WRITTEN", ">FILES DELETED"]);
    for port in &snapshot.ports {
        if let [Some(written), Some(deleted)] =
            ["tx_files_written", "tx_files_deleted"].map(|name| port.extra.get(name))
        {
            table.add(&[&port.name, &link(port), written, deleted]);
        }
    }
    table
}

/// An application's own counters.
fn application(snapshot: &Snapshot) -> Table {
    let mut table = Table::new(&["OWNER", "KIND", "NAME", ">COUNT"]);
    for each in &snapshot.forwards {
        for (kind, counts) in [("discarded", &each.discards), ("counter", &each.counters)] {
            counts.iter().for_each(|(name, count)| table.add(&[&each.name, &kind, name, count]));
        }
    }
    for channel in &snapshot.channels {
        table.add(&[&channel.name, &"channel", &"overflows", &channel.overflows]);
    }
    table
}

fn workers(snapshot: &Snapshot) -> Table {
    let mut table = Table::new(&["WORKER", "CPU", ">BUSY", "POLLS"]);
    for (index, worker) in snapshot.workers.iter().enumerate() {
        let busy = percent(worker.busy_seconds, worker.seconds);
        table.add(&[&index, &list(&worker.cpus), &busy, &list(&worker.queues)]);
    }
    table
}

pub(super) fn pools(snapshot: &Snapshot) -> Table {
    let mut table = Table::new(&["POOL", ">IN USE", ">BUFFERS", ">MiB", "PAGES", "PORTS"]);
    for (index, pool) in snapshot.pools.iter().enumerate() {
        let used = percent(pool.buffers.saturating_sub(pool.free) as f64, pool.buffers as f64);
        let pages = if pool.hugepages { "huge" } else { "ordinary" };
        let mebibytes = pool.bytes.div_ceil(1 << 20);
        table.add(&[&index, &used, &pool.buffers, &mebibytes, &pages, &list(&pool.ports)]);
    }
    table
}
