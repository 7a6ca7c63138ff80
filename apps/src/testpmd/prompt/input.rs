//! Standard input, read on a thread of its own, so that signals and events are heeded meanwhile.

use std::io::{self, BufRead, IsTerminal, Read};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender, SyncSender};
use std::thread;
use std::time::Duration;

use pollmode::{Error, Result};

use super::PROMPT;
use super::refusal::printable;
use super::terminal::{self, Terminal};
use crate::console;

pub const LONGEST_LINE: usize = 64 << 10;

pub enum Heard {
    Nothing,
    Line(Vec<u8>),
    End,
}

pub struct Input {
    lines: Receiver<Vec<u8>>,
    /// On a terminal, what asks the editor for a line, and what puts the terminal right if it is cut short.
    editor: Option<(Sender<()>, Terminal)>,
    /// Whether to show each line, as a terminal would have.
    echoes: bool,
    is_read: bool,
}

impl Input {
    pub fn open() -> Result<Self> {
        let ((hear, lines), (ask, requests)) = (mpsc::sync_channel(64), mpsc::channel());
        let terminal = Terminal::take();
        let edited = terminal.clone();
        let read = move || match edited {
            Some(terminal) => terminal::edit_lines(terminal, &requests, &hear),
            None => read_lines(&hear),
        };
        thread::Builder::new()
            .name("pollmode-input".into())
            .spawn(read)
            .map_err(|error| Error::runtime(format!("cannot read commands: {error}")))?;
        Ok(Self {
            lines,
            editor: terminal.map(|terminal| (ask, terminal)),
            echoes: !io::stdin().is_terminal(),
            is_read: true,
        })
    }

    pub fn prompt(&mut self) {
        self.is_read = match &self.editor {
            Some((ask, _)) => ask.send(()).is_ok(),
            None => console::print(PROMPT),
        };
    }

    /// The conversation is also over when nobody reads the replies.
    pub fn listen(&self, patience: Duration) -> Heard {
        match self.lines.recv_timeout(patience) {
            Ok(line) if self.is_read => {
                // A terminal's own echo of an empty line can come before the prompt that it should end.
                if self.echoes || (self.editor.is_none() && line.is_empty()) {
                    console::print(
                        printable(
                            String::from_utf8_lossy(line.trim_ascii_end()).chars().take(1024),
                        ) + "\n",
                    );
                }
                Heard::Line(line)
            }
            Err(RecvTimeoutError::Timeout) if self.is_read => Heard::Nothing,
            _ => Heard::End,
        }
    }
}

/// Of a line that is too long, no more is kept than shows that.
fn read_lines(hear: &SyncSender<Vec<u8>>) {
    let mut input = io::stdin().lock();
    loop {
        let mut line = Vec::new();
        if !matches!(
            (&mut input).take(LONGEST_LINE as u64 + 1).read_until(b'\n', &mut line),
            Ok(1..)
        ) {
            return;
        }
        let is_whole = line.pop_if(|last| *last == b'\n').is_some() || line.len() <= LONGEST_LINE;
        if hear.send(line).is_err() || (!is_whole && input.skip_until(b'\n').is_err()) {
            return;
        }
    }
}
