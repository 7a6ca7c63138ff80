//! A deployment's plan, in words.

use std::fmt::{self, Display};

use super::{Deployment, printable};
use crate::driver::ArgKind;
use crate::plan::PortPlan;
use crate::service::{ForwardEntry, Outline};
use crate::{Hugepages, Idle, PoolConfig, PortConfig, Spread};

const HUGEPAGE: usize = 2 << 20;
/// The resident code and data of an idle `pollmode run`, as measured.
const PROGRAM: usize = 8 << 20;
/// A rule's text, its parsed form, and its entries in both matchers, as measured.
const RULE: usize = 3100;

impl Display for Deployment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "Ports")?;
        for (entry, port) in self.outline.ports.iter().zip(&self.outline.plan.ports) {
            writeln!(f, "  {}: {}", printable(&entry.name), printable(&device(port)))?;
            writeln!(f, "    {}", settings(port, entry.rules.len()).join("; "))?;
        }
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
            for (stream, ForwardEntry { mode, .. }) in self.outline.streams(index) {
                let [from, to] = [stream.rx, stream.tx].map(|end| {
                    end.map_or("none".to_owned(), |queue| self.outline.queue_name(queue))
                });
                let spread = match stream.spread.zip(stream.share) {
                    None => String::new(),
                    Some((Spread::Copy, _)) => ", a copy".into(),
                    Some((_, share)) if share.is_standby => ", a standby".into(),
                    Some((_, share)) if share.weight == 1 => ", its share by hash".into(),
                    Some((_, share)) => format!(", its share by hash, of weight {}", share.weight),
                };
                writeln!(f, "    {}", printable(&format!("{from} -> {to} ({mode}{spread})")))?;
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

fn device(port: &PortPlan) -> String {
    let arguments = port.args.given().filter(|(arg, _)| !arg.counts_queues).map(|(arg, value)| {
        format!(" {}={}", arg.key(), if arg.kind == ArgKind::Secret { "…" } else { value })
    });
    port.driver.name().to_owned() + &arguments.collect::<String>()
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
