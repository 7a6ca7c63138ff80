//! Line editing, history and completion.

use std::io::{self, ErrorKind, IsTerminal};
use std::sync::mpsc::{Receiver, SyncSender};

use rustix::termios::{OptionalActions, Termios, tcgetattr, tcsetattr};
use rustyline::completion::{Completer, FilenameCompleter, Pair};
use rustyline::config::Configurer;
use rustyline::error::ReadlineError;
use rustyline::history::MemHistory;
use rustyline::{CompletionType, Config, Context, Editor};

use super::{PROMPT, commands};
use crate::console;

/// The terminal's settings, which are put back on drop: a signal can end the run in the middle of a line.
pub struct Terminal(Termios);

impl Terminal {
    /// There is one if both standard input and output are a terminal.
    pub fn take() -> Option<Self> {
        tcgetattr(io::stdin()).ok().filter(|_| io::stdout().is_terminal()).map(Self)
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        // It may have hung up.
        let _ = tcsetattr(io::stdin(), OptionalActions::Now, &self.0);
    }
}

/// Reads a line for each request, until the input ends. As in DPDK, Ctrl-C and Ctrl-D end it too.
pub fn edit_lines(requests: &Receiver<()>, hear: &SyncSender<Vec<u8>>) {
    // Scripts read this terminal too, so it gets no escape sequence that it can do without.
    let config = Config::builder()
        .completion_type(CompletionType::List)
        .auto_add_history(true)
        .bracketed_paste(false)
        .build();
    let Ok(mut editor) = Editor::with_history(config.clone(), MemHistory::with_config(&config))
    else {
        return;
    };
    editor.enable_synchronized_output(false);
    editor.set_helper(Some(Completion(FilenameCompleter::new())));
    while requests.recv().is_ok() {
        let line = match editor.readline(PROMPT) {
            Ok(line) => line,
            Err(ReadlineError::Io(error)) if error.kind() == ErrorKind::InvalidData => {
                char::REPLACEMENT_CHARACTER.into()
            }
            Err(_) => return,
        };
        // DTS waits for a line that ends with the prompt, and the editor's ends with a cursor movement.
        if line.is_empty() {
            console::print(format_args!("\x1b[A{PROMPT}\n"));
        }
        if hear.send(line.into_bytes()).is_err() {
            return;
        }
    }
}

struct Completion(FilenameCompleter);

impl Completer for Completion {
    type Candidate = Pair;

    fn complete(
        &self,
        line: &str,
        cursor: usize,
        _: &Context<'_>,
    ) -> rustyline::Result<(usize, Vec<Pair>)> {
        let start = line[..cursor].trim_end_matches(|c: char| !c.is_whitespace()).len();
        let (expected, typed) = (commands::continuations(&line[..start]), &line[start..cursor]);
        if expected == ["<a file>"] {
            return self.0.complete_path(line, cursor);
        }
        let mut candidates: Vec<_> = (expected.into_iter().filter(|word| word.starts_with(typed)))
            .map(|word| Pair {
                replacement: if word.starts_with('<') { String::new() } else { format!("{word} ") },
                display: word,
            })
            .collect();
        // A lone candidate is taken and never shown, which is no use for a kind of value.
        if matches!(&candidates[..], [only] if only.replacement.is_empty()) {
            candidates.push(Pair { display: String::new(), replacement: String::new() });
        }
        Ok((start, candidates))
    }
}

impl rustyline::Helper for Completion {}
impl rustyline::highlight::Highlighter for Completion {}
impl rustyline::validate::Validator for Completion {}
impl rustyline::hint::Hinter for Completion {
    type Hint = String;
}
