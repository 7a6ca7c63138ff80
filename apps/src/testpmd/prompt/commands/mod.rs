//! Finding a line's command, and running it.

mod bonding;
mod control;
mod filters;
mod flow;
mod flow_control;
mod forwarding;
mod offloads;
mod ports;
mod queues;
mod rss;
mod show;
mod table;

use std::fmt::Display;
use std::ops::Range;

use itertools::Itertools;
use pollmode::{Phase, Port};
use table::{COMMANDS, Command};

use super::error::{CommandError, CommandResult};
use super::syntax::{Arguments, Mismatch, next_word};
use super::unsupported;
use crate::console;
use crate::testpmd::bonds;
use crate::testpmd::session::Session;

/// A line that has a command's syntax.
pub struct Parsed<'a> {
    command: &'static Command,
    pub args: Arguments<'a>,
}

impl Parsed<'_> {
    pub fn run(&self, session: &mut Session<'_>) -> CommandResult {
        (self.command.run)(session, &self.args)
    }
}

pub fn parse(line: &str) -> Result<Parsed<'_>, CommandError> {
    let (mut mismatches, first) = (Vec::new(), next_word(line, 0));
    for command in COMMANDS.iter().filter(|command| has_verb(command.syntax, &line[first.clone()]))
    {
        match Arguments::parse(command.syntax, line) {
            Ok(args) => return Ok(Parsed { command, args }),
            Err(mismatch) => mismatches.push(mismatch),
        }
    }
    Err(reject(line, first, &mismatches))
}

fn has_verb(syntax: &str, word: &str) -> bool {
    syntax.split(' ').take(1).flat_map(|verbs| verbs.split('|')).any(|verb| verb == word)
}

/// The error for a line that matches no command. It points at the word where the closest matches failed.
fn reject(line: &str, first: Range<usize>, mismatches: &[Mismatch]) -> CommandError {
    let furthest = mismatches.iter().max_by_key(|mismatch| mismatch.span.start);
    let (headline, span) =
        furthest.map_or(("Command not found", first), |at| ("Bad arguments", at.span.clone()));
    let word = &line[span.clone()];
    let lacking = unsupported::name_of(line)
        .or(furthest.filter(|at| at.is_unsupported).map(|_| word.to_owned()));
    let there = mismatches.iter().filter(|mismatch| mismatch.span.start == span.start);
    let expected = if furthest.is_some() {
        there.flat_map(|at| at.expected.clone()).unique().collect()
    } else {
        continuations("")
    };
    let expected =
        if expected.is_empty() { "the end of the line".to_owned() } else { expected.join(", ") };
    let lacking = lacking.map(|name| format!("`{name}` is not supported; ")).unwrap_or_default();
    // A word that was pasted from a document can look right.
    let stray = word.chars().find(|c| !c.is_ascii_graphic()).map(|c| match c {
        '\0' => "this has a NUL, as UTF-16 does, so save the text as UTF-8; ".to_owned(),
        _ => {
            format!("this has U+{:04X}, which is not plain ASCII, so type it again; ", u32::from(c))
        }
    });
    let stray = stray.unwrap_or_default();
    CommandError::new(headline, format!("{stray}{lacking}expected: {expected}")).at(span)
}

/// The words that may follow `line`. A kind of value is in angle brackets.
pub fn continuations(line: &str) -> Vec<String> {
    let words = COMMANDS.iter().flat_map(|command| Arguments::continuations(command.syntax, line));
    words.unique().collect()
}

/// The reply of a command that has succeeded.
#[expect(clippy::unnecessary_wraps, reason = "it ends a command")]
fn reply(text: impl Display) -> CommandResult {
    console::print(text);
    Ok(())
}

fn port_by_id(session: &Session<'_>, id: u64, span: Range<usize>) -> Result<Port, CommandError> {
    let port = usize::try_from(id).ok().and_then(|id| session.runtime.ports().get(id));
    let port = port.filter(|port| port.info().phase != Phase::Closed);
    if port.is_some_and(|port| bonds::is_holder(&port.info().name)) {
        let headline = format!("Please remove port {id} from bonding device.");
        return Err(CommandError::new(headline, "it is a member; name its bond").at(span));
    }
    port.cloned().ok_or_else(|| {
        let valid = session.ports().iter().map(|port| format!("{} ", port.id())).join("");
        let advice = format!("The valid ports array is [ {valid}]");
        CommandError::new(format!("Invalid port {id}"), advice).at(span)
    })
}

/// The port that the line names.
fn port(session: &Session<'_>, args: &Arguments<'_>) -> Result<Port, CommandError> {
    port_by_id(session, args.number("PORT"), args.span("PORT"))
}

/// The port that the line names, or all ports if it names none.
fn ports(session: &Session<'_>, args: &Arguments<'_>) -> Result<Vec<Port>, CommandError> {
    if args.has("PORT") { Ok(vec![port(session, args)?]) } else { Ok(session.ports()) }
}

/// The port that the line names, which must be stopped.
fn stopped_port(session: &Session<'_>, args: &Arguments<'_>) -> Result<Port, CommandError> {
    let port = port(session, args)?;
    let (id, phase) = (port.id(), port.info().phase);
    let started =
        CommandError::new(format!("Please stop port {id} first"), format!("type `port stop {id}`"));
    if phase == Phase::Stopped { Ok(port) } else { Err(started.at(args.span("PORT"))) }
}

/// The queue of `port` that the line names, after `rxq` or `txq`.
fn queue(port: &Port, args: &Arguments<'_>) -> Result<u16, CommandError> {
    let (config, queue) = (port.info().config, args.number("QUEUE"));
    let (side, name, count) = if args.has("rxq") {
        ("RX", "rxq", config.rx_queues)
    } else {
        ("TX", "txq", config.tx_queues)
    };
    u16::try_from(queue).ok().filter(|&queue| queue < count).ok_or_else(|| {
        let headline = format!("Invalid {side} queue {queue} (must be < nb_{name}={count})");
        CommandError::new(headline, format!("the port has {count}, and they count from 0"))
            .at(args.span("QUEUE"))
    })
}

/// The VLAN that the line names, if it does.
fn vlan_id(args: &Arguments<'_>) -> Result<Option<u16>, CommandError> {
    match args.numbers("VLAN").find(|&id| id > 4095).or(args.numbers("VLAN").next()) {
        Some(id @ 4096..) => Err(CommandError::new(
            format!("Invalid vlan_id {id} (must be < 4096)"),
            "expected: <0 to 4095>",
        )
        .at(args.span("VLAN"))),
        id => Ok(id.map(|id| id as u16)),
    }
}

/// A line for each command.
#[cfg(test)]
pub fn examples() -> Vec<String> {
    let word = |token: &'static str| match token
        .trim_matches(['[', ']', '.'])
        .rsplit('|')
        .next()
        .unwrap()
    {
        "PORT" | "QUEUE" | "ID" | "LIST" => "0".to_owned(),
        "LENGTH" | "LENGTHS" => "100".into(),
        "MODE" => "txonly".into(),
        "RX_OFFLOAD" | "TX_OFFLOAD" => "udp_cksum".into(),
        "HEADERS" => "eth / end_set".into(),
        "TYPE" => "udp".into(),
        "MAC" => "02:00:00:00:00:09".into(),
        "KEY" => "6d".repeat(40),
        "ENTRIES" => "(0,1),(1,0)".into(),
        "MASKS" => "(0xff,0xff)".into(),
        "RULE" => {
            "ingress pattern eth / ipv4 / udp dst is 9 / end actions count / queue index 1 / end"
                .into()
        }
        value if value.chars().all(|letter| letter.is_ascii_uppercase()) => "1".into(),
        keyword => keyword.into(),
    };
    COMMANDS
        .iter()
        .map(|command| command.syntax.split(' ').map(word).collect::<Vec<_>>().join(" "))
        .collect()
}

#[test]
fn every_command_stays() {
    let spellings = |syntax: &str| {
        syntax.split(' ').fold(vec![String::new()], |lines, token| {
            let words = token.trim_matches(['[', ']']).split('|');
            let longer = words.flat_map(|word| {
                lines.iter().map(move |line| format!("{line} {word}").trim().to_owned())
            });
            longer.chain(lines.iter().filter(|_| token.starts_with('[')).cloned()).collect()
        })
    };
    pollmode_testbed::surface::check(
        "commands",
        "prompt",
        COMMANDS.iter().flat_map(|command| spellings(command.syntax)),
    );
}
