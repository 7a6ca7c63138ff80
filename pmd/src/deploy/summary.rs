//! A deployment's plan, in words.

use std::fmt::{self, Display};

use super::{Deployment, printable};
use crate::driver::ArgKind;
use crate::plan::PortPlan;
use crate::{Hugepages, Idle, Spread};

const HUGEPAGE: usize = 2 << 20;
/// Of each buffer, in a mapping of its own.
const METADATA: usize = 64;

impl Display for Deployment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "Ports")?;
        for (entry, port) in self.outline.ports.iter().zip(&self.outline.plan.ports) {
            writeln!(f, "  {}: {}", printable(&entry.name), printable(&device(port)))?;
            let rules = (!entry.rules.is_empty()).then(|| counted(entry.rules.len(), "rule"));
            let filter = &port.config.filter;
            let own = filter.mac.map(|own| format!("address {own}"));
            let addresses: Vec<_> = filter.macs.iter().map(ToString::to_string).collect();
            let others =
                (!addresses.is_empty()).then(|| format!("admits {}", addresses.join(", ")));
            writeln!(
                f,
                "    {}",
                queues(port)
                    .into_iter()
                    .chain(own)
                    .chain(others)
                    .chain(rules)
                    .collect::<Vec<_>>()
                    .join("; ")
            )?;
        }
        self.write_workers(f)?;
        self.write_memory(f)?;
        self.outline
            .metrics
            .iter()
            .try_for_each(|address| writeln!(f, "Metrics\n  http://{address}/metrics"))
    }
}

impl Deployment {
    fn write_workers(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let config = self.outline.plan.config();
        writeln!(
            f,
            "Workers, which {} when idle",
            if config.idle == Idle::Sleep { "sleep" } else { "keep polling" }
        )?;
        for (index, (worker, owners)) in config.workers.iter().zip(&self.outline.owners).enumerate()
        {
            let cpus: Vec<_> = worker.cpus.iter().map(usize::to_string).collect();
            writeln!(f, "  worker {index} on CPU {}", cpus.join(","))?;
            for (stream, &owner) in worker.streams.iter().zip(owners) {
                let [from, to] = [stream.rx, stream.tx].map(|end| {
                    end.map_or("none".to_owned(), |queue| self.outline.queue_name(queue))
                });
                let spread = match stream.spread {
                    None => "",
                    Some(Spread::Hash) => ", its share by hash",
                    Some(Spread::Copy) => ", a copy",
                };
                writeln!(
                    f,
                    "    {}",
                    printable(&format!(
                        "{from} -> {to} ({}{spread})",
                        self.outline.forwards[owner].mode
                    ))
                )?;
            }
        }
        Ok(())
    }

    fn write_memory(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "Memory")?;
        let mut pages = 0;
        for pool in &self.outline.plan.pools {
            let (count, stride) = (pool.config.buffers as usize, pool.config.stride());
            let names: Vec<_> =
                pool.ports.iter().map(|&port| printable(&self.outline.ports[port].name)).collect();
            let mebibytes = (count * (stride + METADATA)) as f64 / f64::from(1 << 20);
            writeln!(
                f,
                "  {mebibytes:.1} MiB for {}: {count} buffers of {} bytes",
                names.join(", "),
                pool.config.buffer_size
            )?;
            pages += (count * stride).div_ceil(HUGEPAGE) + (count * METADATA).div_ceil(HUGEPAGE);
        }
        let pages = counted(pages, "hugepage");
        match self.outline.plan.config().memory.hugepages {
            Hugepages::Never => writeln!(f, "  on ordinary pages"),
            Hugepages::Require => writeln!(f, "  on up to {pages} of 2 MiB"),
            _ => writeln!(f, "  on up to {pages} of 2 MiB, or else on ordinary pages"),
        }
    }
}

fn device(port: &PortPlan) -> String {
    let arguments = port.args.given().filter(|(arg, _)| !arg.counts_queues).map(|(arg, value)| {
        format!(" {}={}", arg.key(), if arg.kind == ArgKind::Secret { "…" } else { value })
    });
    port.driver.name().to_owned() + &arguments.collect::<String>()
}

fn queues(port: &PortPlan) -> Vec<String> {
    let side = |count: u16, noun, remark: Option<&str>| {
        (count > 0).then(|| counted(count.into(), noun) + remark.unwrap_or_default())
    };
    let rx = side(
        port.config.rx_queues,
        "receive queue",
        port.has_software_parent().then_some(", fed by software"),
    );
    let tx = side(
        port.config.tx_queues,
        "transmit queue",
        port.has_funnel().then_some(", merged in software"),
    );
    rx.into_iter().chain(tx).collect()
}

pub(super) fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
