//! Files of commands.

use std::path::Path;

use pollmode::{Error, Result};

use super::error::sanitize;
use super::{LONGEST_LINE, Line};
use crate::console;
use crate::testpmd::session::Session;
use crate::text::file::{self, Identity};

/// How deep files may load each other.
const DEEPEST_LOAD: usize = 16;

pub struct Script {
    name: String,
    pub identity: Identity,
    text: Vec<u8>,
}

impl Script {
    pub fn read(path: &Path) -> Result<Self> {
        let name = sanitize(path.to_string_lossy().chars().take(256));
        let (identity, text) = file::read(path).map_err(|error| {
            Error::config(format!("cannot read commands from `{name}`: {error}"))
                .with_remedy("name a file of text")
        })?;
        Ok(Self { name, identity, text })
    }

    /// The lines that are not blank, each with its number.
    pub fn lines(&self) -> impl Iterator<Item = (usize, &[u8])> {
        file::lines(&self.text)
    }

    /// The place of a line, for a message.
    pub fn origin(&self, number: usize) -> String {
        format!("{}, line {number}", self.name)
    }

    /// Gives `run` each line and its number, until that fails or the session ends.
    pub fn for_each_line(
        &self,
        session: &mut Session<'_>,
        echoes: bool,
        mut run: impl FnMut(&mut Session<'_>, usize, &Line) -> Result<()>,
    ) -> Result<()> {
        for (number, line) in self.lines() {
            if session.should_end() {
                break;
            }
            if echoes && line.len() <= LONGEST_LINE {
                console::print(format_args!(
                    "[{}] {}\n",
                    self.name,
                    sanitize(String::from_utf8_lossy(line).chars())
                ));
            }
            run(session, number, &Line::new(line))?;
        }
        console::print(format_args!("Read CLI commands from {}\n", self.name));
        Ok(())
    }
}

/// Fails if loading `script` from the files in `loading` would recurse or nest too deep. `depth` counts its own
/// loads.
pub fn check_nesting(loading: &[Identity], script: &Script, depth: usize) -> Result<()> {
    if loading.contains(&script.identity) {
        Err(Error::config("this file is being loaded already, so it would load itself for ever"))
    } else if loading.len() + depth > DEEPEST_LOAD {
        Err(Error::config(format!("files can load each other {DEEPEST_LOAD} deep")))
    } else {
        Ok(())
    }
}
