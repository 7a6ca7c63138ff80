//! Flow rules.

use std::ops::Range;

use pollmode::flow::{Place, RuleId};
use pollmode::{Error, Port};

use super::{Arguments, CommandError, CommandResult, Session, port, reply};
use crate::console;
use crate::testpmd::display;

fn pmd_error(error: Error) -> CommandError {
    CommandError::new("Caught PMD error", error)
}

pub fn create(session: &mut Session<'_>, args: &Arguments<'_>) -> CommandResult {
    let port = port(session, args)?;
    let id = port.add_rule(args.rule(&session.stored_headers)).map_err(pmd_error)?;
    if let Some(Place::Software(Some(reason))) = port.rule(id).map(|info| info.place) {
        log::info!("rule {id} runs in software: {reason}");
    }
    reply(format_args!("Flow rule #{id} created\n"))
}

pub fn validate(session: &mut Session<'_>, args: &Arguments<'_>) -> CommandResult {
    port(session, args)?.check_rule(&args.rule(&session.stored_headers)).map_err(pmd_error)?;
    reply("Flow rule validated\n")
}

fn existing(port: &Port, id: u64, span: Range<usize>) -> Result<RuleId, CommandError> {
    port.rule(id as RuleId).map(|info| info.id).ok_or_else(|| {
        CommandError::new(
            format!("Flow rule #{id} not found"),
            format!("`flow list {}` lists the rules", port.id()),
        )
        .at(span)
    })
}

pub fn destroy(session: &mut Session<'_>, args: &Arguments<'_>) -> CommandResult {
    let port = port(session, args)?;
    // As in DPDK, the other rules are still destroyed if one does not exist.
    let mut outcome = Ok(());
    for (id, span) in args.numbers("ID").zip(args.spans("ID")) {
        let removed =
            existing(&port, id, span).and_then(|id| port.remove_rule(id).map_err(pmd_error));
        if removed.is_ok() {
            console::print(format_args!("Flow rule #{id} destroyed\n"));
        }
        outcome = outcome.and(removed);
    }
    outcome
}

pub fn flush(session: &mut Session<'_>, args: &Arguments<'_>) -> CommandResult {
    port(session, args)?.clear_rules();
    Ok(())
}

pub fn list(session: &mut Session<'_>, args: &Arguments<'_>) -> CommandResult {
    let (mut rules, groups): (_, Vec<_>) =
        (port(session, args)?.rules(), args.numbers("ID").collect());
    rules.retain(|info| groups.is_empty() || groups.contains(&info.rule.group.into()));
    reply(display::rules(&mut rules))
}

pub fn query(session: &mut Session<'_>, args: &Arguments<'_>) -> CommandResult {
    let port = port(session, args)?;
    let hits = port.rule_hits(existing(&port, args.number("ID"), args.span("ID"))?);
    reply(display::rule_hits(hits.map_err(|error| pmd_error(error).at(args.span("ID")))?))
}

pub fn aged(session: &mut Session<'_>, args: &Arguments<'_>) -> CommandResult {
    let port = port(session, args)?;
    let rules: Vec<_> = port.aged_rules().into_iter().filter_map(|id| port.rule(id)).collect();
    console::print(display::aged_rules(port.id(), &rules));
    if !args.has("destroy") {
        return Ok(());
    }
    for info in &rules {
        port.remove_rule(info.id).map_err(pmd_error)?;
        console::print(format_args!("Flow rule #{} destroyed\n", info.id));
    }
    reply(format_args!("\n{} flows destroyed\n", rules.len()))
}

pub fn store_headers(session: &mut Session<'_>, args: &Arguments<'_>) -> CommandResult {
    session.stored_headers.set(args.text("HEADERS")).map_err(|error| args.wrong("HEADERS", error))
}

pub fn isolate(session: &mut Session<'_>, args: &Arguments<'_>) -> CommandResult {
    let (port, isolated) = (port(session, args)?, args.has("1") || args.has("true"));
    let id = port.id();
    session.configure(&[port], |port| port.filter.isolated = isolated).map_err(pmd_error)?;
    let state = if isolated { "now restricted" } else { "not restricted anymore" };
    reply(format_args!("Ingress traffic on port {id} is {state} to the defined flow rules\n"))
}
