//! `pollmode testpmd` without the subcommand, to put in the place of `dpdk-testpmd`.
#![forbid(unsafe_code)]

fn main() -> std::process::ExitCode {
    pollmode_cli::testpmd(&std::env::args_os().skip(1).collect::<Vec<_>>())
}
