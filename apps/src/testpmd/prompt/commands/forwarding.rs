//! How to forward. Except for the verbose level, this takes effect at the next `start`.

use std::time::Duration;

use clap::ValueEnum;
use pollmode::{Config, Plan, Retry};

use super::{
    Arguments, CommandError, CommandResult, Session, port, port_by_id, reply, stopped_port,
};
use crate::modes::Mode;
use crate::testpmd::settings::{Selection, Settings};

fn change(
    session: &mut Session<'_>,
    text: impl std::fmt::Display,
    change: impl FnOnce(&mut Settings),
) -> CommandResult {
    change(&mut session.settings);
    note_delay(session);
    reply(text)
}

pub fn note_delay(session: &Session<'_>) {
    if session.started().is_some() {
        log::info!("this takes effect at the next `start`");
    }
}

pub fn mode(session: &mut Session<'_>, args: &Arguments<'_>) -> CommandResult {
    let mode =
        Mode::from_str(args.text("MODE"), false).map_err(|error| args.wrong("MODE", error))?;
    let retries = args.has("retry");
    let text =
        format!("Set {mode} packet forwarding mode{}\n", if retries { " with retry" } else { "" });
    change(session, text, |settings| (settings.mode, settings.retries) = (mode, retries))
}

pub fn burst(session: &mut Session<'_>, args: &Arguments<'_>) -> CommandResult {
    let burst = args.number("BURST") as usize;
    change(session, format_args!("Number of packets per burst set to {burst}\n"), |settings| {
        settings.burst = burst;
    })
}

pub fn retry(session: &mut Session<'_>, args: &Arguments<'_>) -> CommandResult {
    let retry =
        Retry::new(args.number("TIMES") as u32, Duration::from_micros(args.number("MICROSECONDS")));
    let mut trial = Config::default();
    trial.retry = retry;
    Plan::new(trial).map_err(|error| args.wrong("TIMES", error))?;
    change(session, "", |settings| settings.retry = retry)
}

fn count(
    args: &Arguments<'_>,
    what: &str,
    listed: usize,
    advice: &str,
) -> Result<usize, CommandError> {
    let count = args.number("N") as usize;
    if (1..=listed).contains(&count) {
        return Ok(count);
    }
    let headline = format!("nb fwd {what} {count} is not within 1 to {listed} - ignored");
    Err(CommandError::new(headline, advice).at(args.span("N")))
}

pub fn core_count(session: &mut Session<'_>, args: &Arguments<'_>) -> CommandResult {
    let advice =
        "list more with `set corelist`, or at the start with `--lcores`, where they may share CPUs";
    let count = count(args, "cores", session.settings.lcores.listed.len(), advice)?;
    change(session, format_args!("Number of forwarding cores set to {count}\n"), |settings| {
        settings.lcores.count = count;
    })
}

pub fn port_count(session: &mut Session<'_>, args: &Arguments<'_>) -> CommandResult {
    let count =
        count(args, "ports", session.settings.ports.listed.len(), "list more with `set portlist`")?;
    change(session, format_args!("Number of forwarding ports set to {count}\n"), |settings| {
        settings.ports.count = count;
    })
}

fn list_span(args: &Arguments<'_>) -> std::ops::Range<usize> {
    args.span(if args.has("LIST") { "LIST" } else { "MASK" })
}

/// DPDK's message for when a new list changes the number of forwarding cores or ports.
fn recount(what: &str, before: usize, now: usize) -> String {
    if before == now {
        return String::new();
    }
    format!(
        "previous number of forwarding {what} {before} - changed to number of configured {what} {now}\n"
    )
}

pub fn cores(session: &mut Session<'_>, args: &Arguments<'_>) -> CommandResult {
    let all = &session.settings.all_lcores;
    let lcore = |id| {
        all.iter().find(|lcore| lcore.id == id).cloned().ok_or_else(|| {
            let ids: Vec<_> = all.iter().map(|lcore| lcore.id).collect();
            CommandError::new(
                format!("lcore {id} not enabled"),
                format!("those that can forward are {ids:?}"),
            )
            .at(list_span(args))
        })
    };
    let lcores = args.list().into_iter().map(lcore).collect::<Result<Vec<_>, _>>()?;
    let text = recount("cores", session.settings.lcores.count, lcores.len());
    change(session, text, |settings| settings.lcores = Selection::all(lcores))
}

pub fn ports(session: &mut Session<'_>, args: &Arguments<'_>) -> CommandResult {
    let ports = args.list();
    ports.iter().try_for_each(|&id| port_by_id(session, id as u64, list_span(args)).map(drop))?;
    let text = recount("ports", session.settings.ports.count, ports.len());
    change(session, text, |settings| settings.ports = Selection::all(ports))
}

pub fn peer(session: &mut Session<'_>, args: &Arguments<'_>) -> CommandResult {
    let (id, peer) = (port(session, args)?.id(), args.value("MAC")?);
    change(session, "", |settings| settings.outputs.entry(id).or_default().peer = Some(peer))
}

pub fn lengths(session: &mut Session<'_>, args: &Arguments<'_>) -> CommandResult {
    let mut trial = session.settings.clone();
    trial.frames.segments = args.list();
    trial.check_frames().map_err(|error| args.wrong("LENGTHS", error))?;
    change(session, "", |settings| *settings = trial)
}

pub fn record(session: &mut Session<'_>, args: &Arguments<'_>) -> CommandResult {
    change(session, "", |settings| {
        let cycles = args.has("record-core-cycles");
        *(if cycles { &mut settings.record_cycles } else { &mut settings.record_bursts }) =
            args.has("on");
    })
}

pub fn flush(session: &mut Session<'_>, args: &Arguments<'_>) -> CommandResult {
    session.flushes_rx = args.has("on");
    reply("")
}

pub fn verbose(session: &mut Session<'_>, args: &Arguments<'_>) -> CommandResult {
    let level = args.number("LEVEL") as u8;
    reply(format_args!("Change verbose level from {} to {level}\n", session.verbosity.set(level)))
}

pub fn insert_vlan(session: &mut Session<'_>, args: &Arguments<'_>) -> CommandResult {
    let (vlan, id) = (super::vlan_id(args)?, stopped_port(session, args)?.id());
    change(session, "", |settings| {
        let output = settings.outputs.entry(id).or_default();
        (output.vlan, output.outer_vlan) = (vlan, args.numbers("VLAN").nth(1).map(|id| id as u16));
    })
}
