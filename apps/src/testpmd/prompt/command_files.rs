//! The files of `--cmdline-file`. They and the files that they load are checked whole before any line runs.

use std::collections::HashMap;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::rc::Rc;

use pollmode::{Error, Result};

use super::Line;
use super::error::CommandError;
use super::script::{Script, check_nesting};
use crate::console;
use crate::testpmd::cli::AppFlags;
use crate::testpmd::session::Session;
use crate::text::file::Identity;

/// Each file, and whether its lines are shown.
pub struct CommandFiles(Vec<(Rc<CheckedFile>, bool)>);

/// A file is kept in memory from its check to its run, since a pipe can be read only once.
struct CheckedFile {
    script: Script,
    /// The files that it loads, by line number.
    loads: HashMap<usize, Rc<Self>>,
    /// How deep its loads go, counting itself.
    depth: usize,
}

impl CommandFiles {
    pub fn read(flags: &AppFlags) -> Result<Self> {
        let echoed = flags.cmdline_file.iter().map(|path| (path, true));
        let quiet = flags.cmdline_file_noecho.iter().map(|path| (path, false));
        let mut checker = Checker::default();
        let check = |(path, echoes): (&std::path::PathBuf, _)| Ok((checker.check(path)?, echoes));
        echoed.chain(quiet).map(check).collect::<Result<_>>().map(Self)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Without a prompt, a failing line ends the run. So `start` is deferred until every line has succeeded.
    pub fn run(&self, session: &mut Session<'_>) -> Result<()> {
        session.defers_start = !session.flags.interactive;
        let outcome = self.0.iter().try_for_each(|(file, echoes)| file.run(session, *echoes));
        session.defers_start = false;
        if outcome.is_err() || session.interruption.is_requested() {
            session.deferred_start = None;
        }
        outcome.and_then(|()| session.launch_deferred())
    }
}

impl CheckedFile {
    fn run(&self, session: &mut Session<'_>, echoes: bool) -> Result<()> {
        self.script.for_each_line(session, echoes, |session, number, line| {
            if let Some(loaded) = self.loads.get(&number) {
                return loaded.run(session, true);
            }
            let Err(error) = line.run(session) else { return Ok(()) };
            let origin = self.script.origin(number);
            if session.flags.interactive {
                console::print(error.explain(&line.text, Some(&origin)));
                return Ok(());
            }
            Err(Error::runtime(error.message(&line.text, &origin)))
        })
    }
}

#[derive(Default)]
struct Checker {
    /// Each file is read once, however often it is loaded.
    checked: HashMap<Identity, Rc<CheckedFile>>,
    /// The files that are being checked, each of which loads the next.
    loading: Vec<Identity>,
}

impl Checker {
    fn check(&mut self, path: &Path) -> Result<Rc<CheckedFile>> {
        match self.find(path) {
            Some(file) => Ok(file),
            None => self.check_lines(Script::read(path)?),
        }
    }

    fn find(&self, path: &Path) -> Option<Rc<CheckedFile>> {
        let metadata = path.metadata().ok()?;
        self.checked.get(&(metadata.dev(), metadata.ino())).cloned()
    }

    fn check_lines(&mut self, script: Script) -> Result<Rc<CheckedFile>> {
        self.loading.push(script.identity);
        let mut loads = HashMap::new();
        for (number, bytes) in script.lines() {
            let line = Line::new(bytes);
            let wrong = |error: CommandError| {
                Error::config(error.message(&line.text, &script.origin(number)))
            };
            let Some(command) = line.parse().map_err(wrong)? else { continue };
            if !command.args.has("load") {
                continue;
            }
            let path = Path::new(command.args.text("FILE"));
            let unloadable = |error| wrong(CommandError::cannot_load(error, &command.args));
            let file = if let Some(file) = self.find(path) {
                check_nesting(&self.loading, &file.script, file.depth).map_err(unloadable)?;
                file
            } else {
                let loaded = Script::read(path).map_err(unloadable)?;
                check_nesting(&self.loading, &loaded, 1).map_err(unloadable)?;
                self.check_lines(loaded)?
            };
            loads.insert(number, file);
        }
        self.loading.pop();
        let depth = 1 + loads.values().map(|file| file.depth).max().unwrap_or(0);
        let file = Rc::new(CheckedFile { script, loads, depth });
        self.checked.insert(file.script.identity, Rc::clone(&file));
        Ok(file)
    }
}
