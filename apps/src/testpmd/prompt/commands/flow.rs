//! Flow rules.

use std::ops::Range;

use pollmode::flow::{Place, RuleId};
use pollmode::{Error, Port};

use super::{port, reply};
use crate::console;
use crate::testpmd::display;
use crate::testpmd::prompt::refusal::{Outcome, Refusal};
use crate::testpmd::prompt::syntax::Words;
use crate::testpmd::session::Session;

fn complaint(error: Error) -> Refusal {
    Refusal::new("Caught PMD error", error)
}

pub fn create(session: &mut Session<'_>, words: &Words<'_>) -> Outcome {
    let port = port(session, words)?;
    let id = port.add_rule(words.rule()).map_err(complaint)?;
    if let Some(Place::Software(Some(reason))) = port.rule(id).map(|info| info.place) {
        log::info!("rule {id} runs in software: {reason}");
    }
    reply(format_args!("Flow rule #{id} created\n"))
}

pub fn validate(session: &mut Session<'_>, words: &Words<'_>) -> Outcome {
    port(session, words)?.check_rule(&words.rule()).map_err(complaint)?;
    reply("Flow rule validated\n")
}

fn existing(port: &Port, id: u64, span: Range<usize>) -> Result<RuleId, Refusal> {
    port.rule(id as RuleId).map(|info| info.id).ok_or_else(|| {
        Refusal::new(
            format!("Flow rule #{id} not found"),
            format!("`flow list {}` lists the rules", port.id()),
        )
        .at(span)
    })
}

pub fn destroy(session: &mut Session<'_>, words: &Words<'_>) -> Outcome {
    let port = port(session, words)?;
    // As in DPDK, one that does not exist does not keep the others.
    let mut outcome = Ok(());
    for (id, span) in words.numbers("ID").zip(words.spans("ID")) {
        let removed =
            existing(&port, id, span).and_then(|id| port.remove_rule(id).map_err(complaint));
        if removed.is_ok() {
            console::print(format_args!("Flow rule #{id} destroyed\n"));
        }
        outcome = outcome.and(removed);
    }
    outcome
}

pub fn flush(session: &mut Session<'_>, words: &Words<'_>) -> Outcome {
    port(session, words)?.clear_rules();
    Ok(())
}

pub fn list(session: &mut Session<'_>, words: &Words<'_>) -> Outcome {
    let (mut rules, groups): (_, Vec<_>) =
        (port(session, words)?.rules(), words.numbers("ID").collect());
    rules.retain(|info| groups.is_empty() || groups.contains(&info.rule.group.into()));
    reply(display::rules(&mut rules))
}

pub fn query(session: &mut Session<'_>, words: &Words<'_>) -> Outcome {
    let port = port(session, words)?;
    let hits = port.rule_hits(existing(&port, words.number("ID"), words.span("ID"))?);
    reply(display::rule_hits(hits.map_err(|error| complaint(error).at(words.span("ID")))?))
}

pub fn isolate(session: &mut Session<'_>, words: &Words<'_>) -> Outcome {
    let (port, isolated) = (port(session, words)?, words.has("1") || words.has("true"));
    let id = port.id();
    session.configure(&[port], |port| port.filter.isolated = isolated).map_err(complaint)?;
    let state = if isolated { "now restricted" } else { "not restricted anymore" };
    reply(format_args!("Ingress traffic on port {id} is {state} to the defined flow rules\n"))
}
