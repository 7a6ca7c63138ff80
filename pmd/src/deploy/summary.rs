//! A deployment's plan, in words.

use std::collections::{BTreeMap, HashMap};
use std::fmt::{self, Display};

use super::{Deployment, printable};
use crate::driver::{Arg, ArgKind, Args, Driver};
use crate::flow::Filter;
use crate::plan::{Branch, PortPlan, Spread};
use crate::service::{ForwardEntry, Outline};
use crate::{Hugepages, Idle, PoolConfig, PortConfig};

const HUGEPAGE: usize = 2 << 20;
/// The resident code and data of an idle `pollmode run`, as measured.
const PROGRAM: usize = 8 << 20;
/// A rule's text, its parsed form, and its entries in both matchers, as measured.
const RULE: usize = 3100;

impl Display for Deployment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "Ports")?;
        for (entry, port) in self.outline.ports.iter().zip(&self.outline.plan.ports) {
            writeln!(
                f,
                "  {}: {}",
                printable(&entry.name),
                printable(&device(&*port.driver, &port.args))
            )?;
            for member in &port.args.members {
                let device = device(&*member.driver, &member.args);
                writeln!(f, "    {}", printable(&format!("member {}: {device}", member.name)))?;
            }
            writeln!(f, "    {}", settings(port, entry.rules.len()).join("; "))?;
        }
        self.write_matches(f)?;
        self.write_workers(f)?;
        self.write_memory(f)?;
        let Some(address) = self.outline.metrics else { return Ok(()) };
        writeln!(f, "Metrics\n  http://{address}/metrics")
    }
}

impl Deployment {
    fn write_workers(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let config = self.outline.plan.config();
        let idle = if config.idle == Idle::Sleep { "sleep" } else { "keep polling" };
        writeln!(f, "Workers, which {idle} when idle")?;
        for (index, worker) in config.workers.iter().enumerate() {
            let cpus: Vec<_> = worker.cpus.iter().map(usize::to_string).collect();
            writeln!(f, "  worker {index} on CPU {}", cpus.join(","))?;
            let mut positions = HashMap::new();
            for (stream, ForwardEntry { mode, .. }) in self.outline.streams(index) {
                let [from, to] = [stream.rx, stream.tx].map(|end| {
                    end.map_or("none".to_owned(), |queue| self.outline.queue_name(queue))
                });
                let position =
                    *positions.entry(stream.rx).and_modify(|position| *position += 1).or_insert(0);
                let branches =
                    stream.leg.map_or(&[][..], |leg| &config.fan_outs[leg.fan_out].branches);
                let spread = match branches {
                    [] => String::new(),
                    [only] if only.is_plain() => share(only, position).unwrap_or_default(),
                    _ => {
                        let of = |branch: &Branch| {
                            Some(format!(
                                "`{}`{}",
                                self.outline.forwards[branch.forward].name,
                                share(branch, position)?
                            ))
                        };
                        format!(
                            ", for {}",
                            branches.iter().filter_map(of).collect::<Vec<_>>().join("; ")
                        )
                    }
                };
                writeln!(f, "    {}", printable(&format!("{from} -> {to} ({mode}{spread})")))?;
            }
        }
        Ok(())
    }

    /// For each port whose forwards choose or change packets, what each does, in order.
    fn write_matches(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (plan, name) =
            (&self.outline.plan, |port: usize| printable(&self.outline.ports[port].name));
        let inputs: BTreeMap<_, _> = plan
            .streams()
            .filter_map(|stream| Some((stream.rx?.port, stream.leg?.fan_out)))
            .collect();
        for (port, fan_out) in inputs {
            let branches = &plan.config().fan_outs[fan_out].branches;
            if branches.iter().all(Branch::is_plain) {
                continue;
            }
            writeln!(f, "Matches of {}, in order", name(port))?;
            for branch in branches {
                let line = format!(
                    "{}: {}",
                    self.outline.forwards[branch.forward].name,
                    steps(branch).join("; ")
                );
                writeln!(f, "  {}", printable(&line))?;
            }
            if branches.iter().all(|branch| branch.filter.is_some()) {
                writeln!(f, "  the rest is dropped, and counted as unmatched")?;
            }
        }
        Ok(())
    }

    fn write_memory(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Outline { plan, ports, .. } = &*self.outline;
        let name = |port: usize| printable(&ports[port].name);
        let (mut parts, mut pages) = (Vec::new(), 0);
        for pool in &plan.pools {
            let names: Vec<_> = pool.ports.iter().map(|&port| name(port)).collect();
            let PoolConfig { buffers, buffer_size, .. } = pool.config;
            let what = format!("{}: {buffers} buffers of {buffer_size} bytes", names.join(", "));
            parts.push((pool.mappings().iter().sum(), what));
            pages += pool.mappings().iter().map(|len| len.div_ceil(HUGEPAGE)).sum::<usize>();
        }
        for (id, port) in plan.ports.iter().enumerate() {
            let peer =
                if port.needs.maps_peer_memory { ", besides what its peer shares" } else { "" };
            parts.push((port.memory(), format!("the queues of {}{peer}", name(id))));
            for (bytes, file) in port.driver.preloads(&port.args, &port.needs) {
                parts.push((bytes, format!("{}, which {} preloads", printable(&file), name(id))));
            }
        }
        let rules: usize = ports.iter().map(|port| port.rules.len()).sum();
        parts.extend((rules > 0).then(|| (rules * RULE, counted(rules, "rule"))));
        parts.push((PROGRAM + plan.workers_memory(), "the program and its workers".to_owned()));

        let mebibytes = |bytes: usize| bytes as f64 / f64::from(1 << 20);
        let total = parts.iter().map(|(bytes, _)| bytes).sum();
        writeln!(f, "Memory: {:.0} MiB", mebibytes(total).ceil())?;
        for (bytes, what) in parts {
            writeln!(f, "  {:.1} MiB for {what}", mebibytes(bytes))?;
        }
        let pages = counted(pages, "hugepage");
        match plan.config().memory.hugepages {
            Hugepages::Never => writeln!(f, "  buffers on ordinary pages"),
            Hugepages::Require => writeln!(f, "  buffers on up to {pages} of 2 MiB"),
            _ => writeln!(f, "  buffers on up to {pages} of 2 MiB, or else on ordinary pages"),
        }
    }
}

/// What the stream at `position` gets of the packets of `branch`, if it gets any.
fn share(branch: &Branch, position: usize) -> Option<String> {
    let (_, share) = branch.outputs.iter().find(|output| output.0 == position)?;
    Some(match branch.spread {
        _ if branch.outputs.len() == 1 => String::new(),
        Spread::Copy => ", a copy".into(),
        _ if share.is_standby => ", a standby".into(),
        _ if share.weight == 1 => ", its share by hash".into(),
        _ => format!(", its share by hash, of weight {}", share.weight),
    })
}

/// A phrase for each thing that `branch` does.
fn steps(Branch { filter, is_copy, sample, edits, .. }: &Branch) -> Vec<String> {
    let on_one_line = |filter: &Filter| {
        format!("`{}`", filter.to_string().split_whitespace().collect::<Vec<_>>().join(" "))
    };
    let packets = filter.as_ref().map_or("all that is left".to_owned(), on_one_line);
    let phrases = [
        Some(format!("{} {packets}", if *is_copy { "copies" } else { "takes" })),
        sample.map(|one_in| format!("keeps 1 in {one_in} connections")),
        edits.decapsulates.then(|| "decapsulates".to_owned()),
        edits.pops_vlan.then(|| "pops a VLAN".to_owned()),
        edits.pushed_vlan.map(|id| format!("pushes VLAN {id}")),
        edits.snaplen.map(|len| format!("truncates to {len} bytes")),
    ];
    phrases.into_iter().flatten().collect()
}

fn device(driver: &dyn Driver, args: &Args) -> String {
    let shown = args.given().filter(|(arg, _)| !arg.counts_queues && **arg != Arg::MEMBER);
    let arguments = shown.map(|(arg, value)| {
        format!(" {}={}", arg.key(), if arg.kind == ArgKind::Secret { "…" } else { value })
    });
    driver.name().to_owned() + &arguments.collect::<String>()
}

/// A phrase for each of the port's settings that is worth a mention.
fn settings(port: &PortPlan, rules: usize) -> Vec<String> {
    let PortConfig { rx_queues, tx_queues, ref filter, .. } = port.config;
    let fed = if port.has_software_parent() { ", fed by software" } else { "" };
    let merged = if port.shares_tx() { ", merged in software" } else { "" };
    let addresses: Vec<_> = filter.macs.iter().map(ToString::to_string).collect();
    let phrases = [
        (rx_queues > 0).then(|| counted(rx_queues.into(), "receive queue") + fed),
        (tx_queues > 0).then(|| counted(tx_queues.into(), "transmit queue") + merged),
        filter.mac.map(|own| format!("address {own}")),
        (!addresses.is_empty()).then(|| format!("admits {}", addresses.join(", "))),
        (rules > 0).then(|| counted(rules, "rule")),
    ];
    phrases.into_iter().flatten().collect()
}

pub(super) fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
