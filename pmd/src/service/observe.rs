//! The snapshots and health checks of a service. Nothing here waits for a reload.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use super::snapshot::{self, Snapshot, Totals};
use super::worker_set::{Answer, ForwardTotals, add_streams};
use super::{Outline, PortEntry, Shared, outputs, printable};
use crate::base::lock::lock;
use crate::driver::MemberStatus;
use crate::flow::{Action, Place};
use crate::{Counts, Error, Pages, Pool, Port, Result, Steering, WorkerConfig};

const VERSION: u32 = 1;

impl Shared {
    pub(crate) fn snapshot(&self) -> Snapshot {
        let workers = self.workers();
        let (outline, ports, answers) =
            (Arc::clone(&workers.outline), workers.ports.clone(), workers.ask());
        let (past, last_links) = (workers.past.clone(), workers.last_links.clone());
        let last_bonds = workers.last_bonds.clone();
        drop(workers);
        let mut snapshot = describe(&outline, &ports, answers, past, &last_links);
        for (port, was_up) in snapshot.ports.iter_mut().zip(last_links) {
            port.link_up = was_up;
        }
        for (port, bond) in snapshot.ports.iter_mut().zip(last_bonds) {
            for (member, was) in
                port.members.iter_mut().zip(bond.into_iter().flat_map(|it| it.members))
            {
                was.state.name().clone_into(&mut member.state);
            }
        }
        Snapshot {
            seconds: self.started.elapsed().as_secs_f64(),
            reloads: lock(&self.reloads).clone(),
            log_lines_lost: crate::logging::lost_lines(),
            ..snapshot
        }
    }

    pub(crate) fn check_health(&self) -> Result<()> {
        let workers = self.workers();
        match workers.ask().iter().position(|(is_stalled, _)| *is_stalled) {
            Some(index) => Err(Error::runtime(format!("worker {index} is stalled"))),
            None if workers.get().is_none() => Err(Error::runtime("the workers have ended")),
            None => Ok(()),
        }
    }

    pub(crate) fn check_readiness(&self) -> Result<()> {
        if self.is_stopping.load(Ordering::Relaxed) {
            return Err(Error::runtime("it is stopping"));
        }
        let (outline, ports) = self.ports();
        for (info, entry) in ports.iter().map(Port::info).zip(&outline.ports) {
            let down = (!info.link_up).then(|| {
                Error::runtime(format!("the link of port `{}` is down", printable(&entry.name)))
            });
            info.failure.or(down).map_or(Ok(()), Err)?;
        }
        self.check_health()
    }

    pub(crate) fn port_named(&self, name: &str) -> Result<Port> {
        let (outline, mut ports) = self.ports();
        let names: Vec<_> = outline.ports.iter().map(|port| printable(&port.name)).collect();
        let position = outline.ports.iter().position(|port| port.name == name);
        position.map(|position| ports.swap_remove(position)).ok_or_else(|| {
            Error::config(format!("unknown port `{}`", printable(name)))
                .with_choices(name, names.iter().map(String::as_str))
        })
    }

    pub(crate) fn has_stopped(&self) -> bool {
        self.has_stopped.load(Ordering::Acquire)
    }

    pub(crate) fn ports(&self) -> (Arc<Outline>, Vec<Port>) {
        let workers = self.workers();
        (Arc::clone(&workers.outline), workers.ports.clone())
    }
}

/// A snapshot without its age and its reloads. `totals` has the counts of earlier workers, and `last_links` the links
/// of a service that has stopped.
pub(crate) fn describe(
    outline: &Outline,
    ports: &[Port],
    answers: Vec<Answer>,
    mut totals: ForwardTotals,
    last_links: &[bool],
) -> Snapshot {
    let now = outline.plan.config().clock.steady();
    let up_for = |(nth, port): (usize, &Port)| match last_links.get(nth) {
        Some(was_up) => was_up.then_some(Duration::MAX),
        None => port.live_status().up_for(|| now),
    };
    let links: Vec<_> = ports.iter().enumerate().map(up_for).collect();
    for (worker, (_, report)) in answers.iter().enumerate() {
        if let Some(report) = report {
            add_streams(&mut totals, outline, worker, &report.streams);
        }
    }
    let forwards = outline.forwards.iter().map(|forward| {
        let total = totals.forwards.remove(&forward.name).unwrap_or_default();
        let outputs = forward
            .directions
            .iter()
            .flat_map(|direction| outputs::describe(outline, &links, direction, &total.outputs));
        let (name, mode, filter) =
            (forward.name.clone(), forward.mode.clone(), forward.filter.clone());
        let matched = if filter.is_some() { total.matched } else { 0 };
        snapshot::Forward { name, mode, filter, matched, outputs: outputs.collect(), ..total }
    });
    let workers = outline.plan.config().workers.iter().zip(answers);
    let channels = outline.channels.iter().map(|channel| snapshot::Channel {
        name: channel.name.clone(),
        capacity: channel.capacity as u64,
        overflows: channel.overflows(),
    });
    Snapshot {
        version: VERSION,
        pid: std::process::id(),
        file: outline.path.to_string_lossy().into_owned(),
        forwards: forwards.collect(),
        workers: workers.map(|(config, answer)| worker(outline, config, answer)).collect(),
        pools: pools(outline, ports),
        ports: ports
            .iter()
            .zip(&outline.ports)
            .map(|(each, entry)| snapshot::Port {
                unmatched: totals.unmatched.get(&entry.name).copied().unwrap_or(0),
                ..port(each, entry, ports)
            })
            .collect(),
        channels: channels.collect(),
        ..Snapshot::default()
    }
}

fn port(port: &Port, entry: &PortEntry, all: &[Port]) -> snapshot::Port {
    let (info, history) = (port.info(), port.history());
    let rules = port.state().rules_with_hits();
    let (stats, in_device) =
        (port.stats(), rules.iter().filter(|(rule, _)| rule.place == Place::Device).count());
    let each =
        |queues: Vec<Counts>| queues.into_iter().map(|counts| Totals::new(counts, [])).collect();
    // During a reload the port may have the next file's rules already.
    let named = rules
        .iter()
        .zip(entry.rules_among(all).into_iter().zip(&entry.rule_names))
        .filter(|((info, _), (rule, _))| info.rule == *rule);
    let counting = named.filter(|(_, (rule, _))| rule.actions.contains(&Action::Count));
    snapshot::Port {
        name: entry.name.clone(),
        driver: info.driver.to_owned(),
        datapath: info.datapath.to_owned(),
        steering: match info.steering {
            Steering::Device => "device",
            Steering::DeviceAndRules => "device_and_rules",
            Steering::Software(_) => "software",
        }
        .to_owned(),
        mac: info.mac.to_string(),
        link_up: info.link_up,
        link_speed_mbps: info.link_speed,
        link_duplex: info.link_duplex.map(|duplex| duplex.name().to_owned()),
        error: info.failure.map(|failure| failure.to_string()),
        link_changes: history.link_changes,
        starts: history.starts,
        recoveries: history.recoveries,
        rx: Totals::new(stats.rx, stats.unknown_drops()),
        tx: Totals::new(stats.tx, []),
        rx_queues: each(stats.rx_queues),
        tx_queues: each(stats.tx_queues),
        rules: counting
            .map(|((_, hits), (_, name))| snapshot::Rule {
                name: name.clone(),
                packets: hits.packets,
                bytes: hits.bytes,
            })
            .collect(),
        unmatched: 0,
        rules_in_device: in_device,
        rules_in_software: rules.len() - in_device,
        extra: stats.extra.into_iter().collect(),
        members: port.bond().into_iter().flat_map(|bond| bond.members).map(member).collect(),
    }
}

fn member(status: MemberStatus) -> snapshot::Member {
    let MemberStatus { name, driver, state, link_changes, failure, partner, rx, tx } = status;
    snapshot::Member {
        name,
        driver: driver.to_owned(),
        state: state.name().to_owned(),
        error: failure.map(|failure| failure.to_string()),
        partner: partner.map(|partner| partner.to_string()),
        link_changes,
        rx_packets: rx.packets,
        rx_bytes: rx.bytes,
        rx_dropped: rx.dropped,
        tx_packets: tx.packets,
        tx_bytes: tx.bytes,
        tx_dropped: tx.dropped,
    }
}

fn worker(outline: &Outline, config: &WorkerConfig, (stalled, report): Answer) -> snapshot::Worker {
    let inputs = config.streams.iter().filter_map(|stream| stream.rx);
    let mut queues: Vec<_> = inputs.map(|rx| outline.queue_name(rx)).collect();
    queues.dedup();
    let (seconds, busy_seconds) = report.map_or((0.0, 0.0), |report| {
        let busy = report.cycles.saturating_sub(report.idle_cycles);
        let seconds = report.elapsed.as_secs_f64();
        (seconds, seconds * (busy as f64 / report.cycles.max(1) as f64))
    });
    snapshot::Worker { cpus: config.cpus.clone(), queues, stalled, seconds, busy_seconds }
}

fn pools(outline: &Outline, ports: &[Port]) -> Vec<snapshot::Pool> {
    let mut users: Vec<(Pool, Vec<String>)> = Vec::new();
    for (pool, entry) in ports.iter().map(Port::pool).zip(&outline.ports) {
        match users.iter_mut().find(|(known, _)| *known == pool) {
            Some((_, names)) => names.push(entry.name.clone()),
            None => users.push((pool, vec![entry.name.clone()])),
        }
    }
    let describe = |(pool, ports): (Pool, _)| snapshot::Pool {
        ports,
        buffers: pool.config().buffers.into(),
        free: pool.available() as u64,
        bytes: pool.region().size() as u64,
        hugepages: pool.region().pages() != Pages::Ordinary,
    };
    users.into_iter().map(describe).collect()
}
