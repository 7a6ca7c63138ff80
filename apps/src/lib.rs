//! What the two binaries share. This is not a library to depend on; that is `pollmode`.
#![forbid(unsafe_code)]

mod console;
mod modes;
mod signals;
mod testpmd;

use std::ffi::OsString;
use std::process::ExitCode;

use clap::Command;
use pollmode::ErrorKind;

/// Runs `pollmode`, given its whole command line.
#[doc(hidden)]
pub fn pollmode(command_line: &[OsString]) -> ExitCode {
    match command_line {
        // testpmd's command line has two halves, which its own parser must see untouched.
        [_, command, rest @ ..] if command == "testpmd" => testpmd(rest),
        _ => {
            let command = Command::new("pollmode")
                .version(env!("CARGO_PKG_VERSION"))
                .about(
                    "Moves packets in user space, with pinned polling threads and hugepage buffers",
                )
                .subcommand(
                    Command::new("testpmd")
                        .about("Forward or generate packets, with DPDK testpmd's command line"),
                )
                .disable_help_subcommand(true)
                .arg_required_else_help(true);
            let parsed = command.try_get_matches_from(command_line);
            parsed.map_or_else(|error| exit_status(Err(error.into())), |_| testpmd(&[]))
        }
    }
}

/// Runs `pollmode testpmd`, given the arguments after that.
#[doc(hidden)]
pub fn testpmd(arguments: &[OsString]) -> ExitCode {
    exit_status(testpmd::run(arguments))
}

/// Why a command ended early.
enum Failure {
    /// The command line is wrong, or asked only for help.
    Usage(clap::Error),
    Other(pollmode::Error),
}

impl From<clap::Error> for Failure {
    fn from(error: clap::Error) -> Self {
        Self::Usage(error)
    }
}

impl From<pollmode::Error> for Failure {
    fn from(error: pollmode::Error) -> Self {
        Self::Other(error)
    }
}

fn exit_status(outcome: Result<(), Failure>) -> ExitCode {
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(Failure::Usage(error)) => {
            // With nowhere to print, the status still tells.
            let _ = error.print();
            ExitCode::from(if error.use_stderr() { 2 } else { 0 })
        }
        Err(Failure::Other(error)) => {
            console::error(&error);
            ExitCode::from(if error.kind() == ErrorKind::Config { 2 } else { 1 })
        }
    }
}
