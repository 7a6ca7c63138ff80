//! What the two binaries share. This is not a library to depend on; that is `pollmode`.
#![forbid(unsafe_code)]

mod bench;
mod client;
mod console;
mod deploy;
mod devices;
mod doctor;
#[cfg(test)]
mod fuzz;
mod generator;
mod host;
mod manual;
mod modes;
mod result_file;
mod selftest;
mod signals;
#[cfg(test)]
mod surface;
mod testpmd;
mod text;
mod traffic;
mod values;

use std::ffi::OsString;
use std::io::{self, Write};
use std::process::ExitCode;

use clap::Parser;
use log::LevelFilter;
use pollmode::ErrorKind;

/// Moves packets in user space, with pinned polling threads and hugepage buffers
#[derive(Parser)]
#[command(name = "pollmode", version, disable_help_subcommand = true)]
enum Command {
    /// Forward or generate packets, with DPDK testpmd's command line
    Testpmd,
    /// Send paced traffic, made up or replayed
    Gen(Box<generator::Options>),
    /// Measure a device's latency, throughput and loss, as RFC 2544 does
    Bench(Box<bench::Options>),
    /// Run the forwarder that a TOML file describes
    Run(deploy::RunOptions),
    /// Check such a file without touching a device, and print its plan
    Check(deploy::CheckOptions),
    /// Have a running instance load its file again
    Reload(client::InstanceOptions),
    /// Print a running instance's counts
    Stats(client::stats::Options),
    /// Watch a running instance
    Top(client::top::Options),
    /// Write a running port's packets as pcapng
    Capture(client::capture::Options),
    /// List the network cards, or hand one to vfio-pci and back
    Devices(devices::Options),
    /// Run the drivers' conformance suite on cabled ports, and write a report
    Selftest(selftest::Options),
    /// Say what this host can do, and what to change
    Doctor,
    /// Print a script that completes these commands
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
    /// Write the man pages, for a package
    #[command(hide = true)]
    ManPages { folder: std::path::PathBuf },
}

/// Runs `pollmode`, given its whole command line.
#[doc(hidden)]
pub fn pollmode(command_line: &[OsString]) -> ExitCode {
    raise_descriptor_limit();
    // testpmd's command line has two halves, which its own parser must see untouched.
    if let [_, command, rest @ ..] = command_line
        && command == "testpmd"
    {
        return testpmd(rest);
    }
    let outcome = match Command::try_parse_from(command_line) {
        Err(error) => return usage(&testpmd::cli::without_secrets(error)),
        Ok(Command::Testpmd) => return testpmd(&[]),
        Ok(Command::Gen(options)) => with_log(|| generator::run(&options)),
        Ok(Command::Bench(options)) => with_log(|| bench::run(&options)),
        Ok(Command::Run(options)) => with_log(|| deploy::run(&options)),
        Ok(Command::Check(options)) => with_log(|| deploy::check(&options)),
        Ok(Command::Reload(target)) => client::reload(&target),
        Ok(Command::Stats(options)) => client::stats::run(&options),
        Ok(Command::Top(options)) => client::top::run(&options),
        Ok(Command::Capture(options)) => with_log(|| client::capture::run(&options)),
        Ok(Command::Completions { shell }) => manual::completions(shell),
        Ok(Command::ManPages { folder }) => manual::man_pages(&folder),
        Ok(Command::Devices(options)) => devices::run(&options),
        Ok(Command::Selftest(options)) => selftest::run(&options),
        Ok(Command::Doctor) => {
            doctor::run();
            Ok(())
        }
    };
    exit_status(outcome)
}

fn with_log<T>(run: impl FnOnce() -> T) -> T {
    pollmode::logging::to_stderr(LevelFilter::Info);
    let outcome = run();
    pollmode::logging::flush();
    outcome
}

/// Runs `pollmode testpmd`, given the arguments after that.
#[doc(hidden)]
pub fn testpmd(arguments: &[OsString]) -> ExitCode {
    raise_descriptor_limit();
    let interruption = signals::Interruption::catch();
    match testpmd::cli::parse(arguments) {
        Ok((eal, flags)) => exit_status(with_log(|| testpmd::run(&eal, flags, &interruption?))),
        Err(error) => usage(&error),
    }
}

/// The soft limit is low only for the sake of `select`, and each ring of a peer takes descriptors.
fn raise_descriptor_limit() {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

    let Rlimit { maximum, .. } = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
}

/// Ends a command line that is wrong, or that asked only for help.
fn usage(error: &clap::Error) -> ExitCode {
    let printed = error.print();
    if error.use_stderr() {
        // If it was not printed, the exit status still reports the error.
        return ExitCode::from(2);
    }
    printed.unwrap_or_else(console::record_failure);
    exit_status(Ok(()))
}

fn exit_status(outcome: pollmode::Result<()>) -> ExitCode {
    let Err(error) = outcome.and_then(|()| console::check_output()) else {
        return ExitCode::SUCCESS;
    };
    // If this fails, the exit status still reports the error.
    let _ = writeln!(io::stderr(), "error: {error}");
    ExitCode::from(if error.kind() == ErrorKind::Config { 2 } else { 1 })
}
