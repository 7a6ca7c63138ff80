//! The `pollmode` command.
#![forbid(unsafe_code)]

fn main() -> std::process::ExitCode {
    pollmode_cli::pollmode(&std::env::args_os().collect::<Vec<_>>())
}
