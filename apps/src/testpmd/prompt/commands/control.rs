//! Starting, stopping, and the prompt itself.

use std::path::Path;

use super::reply;
use super::table::COMMANDS;
use crate::testpmd::prompt::Script;
use crate::testpmd::prompt::refusal::{Outcome, Refusal};
use crate::testpmd::prompt::syntax::Words;
use crate::testpmd::session::Session;

/// How deep files may load each other.
const DEEPEST_LOAD: usize = 16;

pub fn start(session: &mut Session<'_>, words: &Words<'_>) -> Outcome {
    if session.forwarding.is_some() {
        return Err(Refusal::new("Packet forwarding already started", "type `stop` first"));
    }
    if !session.are_all_started() {
        return Err(Refusal::new("Not all ports were started", "type `port start all` first"));
    }
    let first_bursts =
        if words.has("N") { words.number("N") as u32 } else { words.has("tx_first").into() };
    Ok(session.start_forwarding(first_bursts)?)
}

pub fn stop(session: &mut Session<'_>, _: &Words<'_>) -> Outcome {
    if session.forwarding.is_none() {
        return Err(Refusal::new("Packet forwarding not started", "type `start` first"));
    }
    Ok(session.stop_forwarding()?)
}

pub fn quit(session: &mut Session<'_>, _: &Words<'_>) -> Outcome {
    session.has_quit = true;
    reply("")
}

pub fn load(session: &mut Session<'_>, words: &Words<'_>) -> Outcome {
    let headline = "Failed to create file based cmdline context";
    let refuse =
        |reason: &dyn std::fmt::Display| Refusal::new(headline, reason).at(words.span("FILE"));
    let script =
        Script::read(Path::new(words.text("FILE")), true).map_err(|error| refuse(&error))?;
    if session.loading.contains(&script.identity) {
        return Err(refuse(&"this file is being loaded already, so it would load itself for ever"));
    }
    if session.loading.len() == DEEPEST_LOAD {
        return Err(refuse(&format_args!("files can load each other {DEEPEST_LOAD} deep")));
    }
    script.run(session);
    Ok(())
}

pub fn help(_: &mut Session<'_>, words: &Words<'_>) -> Outcome {
    // DPDK's names for its sections are topics too.
    let topic = match words.text("TOPIC") {
        "all" => "",
        "control" => "start",
        "display" => "show",
        "ports" | "devices" => "port",
        "filters" => "flow",
        topic => topic,
    };
    let about = COMMANDS.iter().filter(|command| command.syntax.contains(topic));
    let entries: Vec<_> =
        about.map(|command| format!("{}\n    {}\n", command.syntax, command.help)).collect();
    if entries.is_empty() {
        return Err(words.wrong(
            "TOPIC",
            "no command has this word; try `port`, `show` or `flow`, or nothing for all",
        ));
    }
    let rule = "\nRULE is [group N] [priority N] ingress pattern ITEM / ... / end actions ACTION / ... / end\n";
    let has_rules = entries.iter().any(|entry| entry.contains("RULE"));
    reply(entries.concat() + if has_rules { rule } else { "" })
}
