//! The prompt. Replies, refusals included, go to standard output, so that they stay in order.

mod commands;
mod input;
mod refusal;
mod script;
mod syntax;
mod terminal;
mod unsupported;

use std::time::Instant;

#[cfg(test)]
pub use commands::examples;
use input::{Heard, Input, LONGEST_LINE};
use pollmode::Result;
use refusal::Refusal;
pub use script::Script;

use super::session::{Session, TICK};
use crate::console;

const PROMPT: &str = "testpmd> ";

/// Takes commands until one of them, a signal or the end of the input ends the run, or a port fails.
pub fn converse(session: &mut Session<'_>) -> Result<()> {
    let (mut input, start) = (Input::open()?, Instant::now());
    let (mut is_prompting, mut looked) = (false, start);
    while !session.should_end()
        && session.flags.duration.is_none_or(|limit| start.elapsed() < limit)
    {
        if looked.elapsed() >= TICK {
            session.look_around()?;
            looked = Instant::now();
        }
        if !std::mem::replace(&mut is_prompting, true) {
            input.prompt();
        }
        match input.listen(TICK) {
            Heard::Nothing => {}
            Heard::Line(line) => {
                execute(session, &line, None);
                is_prompting = false;
            }
            Heard::End => break,
        }
    }
    Ok(())
}

/// Carries out one line, or says why not. `origin` is its place in a file.
pub fn execute(session: &mut Session<'_>, line: &[u8], origin: Option<&dyn std::fmt::Display>) {
    let text = String::from_utf8_lossy(line);
    let text = text.trim_start_matches('\u{feff}');
    // As in a shell, a comment starts where a word could.
    let is_comment = |&(index, _): &(usize, _)| {
        text[..index].chars().next_back().is_none_or(char::is_whitespace)
    };
    let command =
        &text[..text.match_indices('#').find(is_comment).map_or(text.len(), |(index, _)| index)];
    let outcome = if line.len() > LONGEST_LINE {
        Err(Refusal::bad_arguments(
            0..0,
            format!(
                "a line can have {LONGEST_LINE} bytes, or {} on a terminal",
                terminal::LONGEST_EDITED_LINE
            ),
        ))
    } else if let Some((index, found)) = command.match_indices(char::REPLACEMENT_CHARACTER).next() {
        Err(Refusal::bad_arguments(
            index..index + found.len(),
            "this is not UTF-8; save the text in that encoding",
        ))
    } else if command.trim().is_empty() {
        Ok(())
    } else {
        commands::run(session, command)
    };
    if let Err(refusal) = outcome {
        console::print(refusal.explain(command, origin));
    }
}
