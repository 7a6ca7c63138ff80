//! Running a test on software virtual functions of Intel's 700 or 800 series, and making things go wrong there.
#![expect(unsafe_code, reason = "calls the preloaded model")]

use std::ffi::{CString, c_char, c_int};
use std::process::Command;

use crate::host::{self, Requirement, Unmet};
use crate::network::{isolate, veth};
use crate::softnic::exported;

/// The script that preloads the functions.
pub const RUN: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../softvf/run");

/// Makes the veth pair `a` and `b` in a namespace of this thread's own, with room for any frame.
pub fn cable() -> Requirement {
    host::program("unshare").and_then(|_| isolate())?;
    veth("a", "b");
    for end in ["a", "b"] {
        host::run(&format!("ip link set dev {end} mtu 9800"));
    }
    Ok(())
}

/// A process in which functions 0 and 1 are cabled together as `a` and `b`, and have had `commands`.
pub fn cabled(commands: &str) -> Requirement {
    if std::env::var_os("SOFTVF_WIRES").is_some() {
        return Ok(());
    }
    cable()?;
    let mut launcher = Command::new(RUN);
    launcher.args(["--wire", "a", "--wire", "b", "--do", commands, "--"]);
    assert!(!host::run_again_under(launcher).contains("softvf:"), "the model complained");
    Err(Unmet::PassedElsewhere)
}

/// The device that drives a function.
pub fn device(nth: usize) -> String {
    format!("net_iavf{nth},dev=0000:18:01.{nth}")
}

/// Gives the model a command, such as `reset 0 100`.
#[track_caller]
pub fn command(text: &str) {
    let text = CString::new(text).unwrap();
    // SAFETY: this is its declaration in `control.c`.
    let done = unsafe {
        exported::<extern "C" fn(*const c_char) -> bool>(c"softvf_command")(text.as_ptr())
    };
    assert!(done, "the model cannot do {text:?}");
}

/// The pairs of queues that the PF has given a function.
pub fn pairs(nth: c_int) -> c_int {
    // SAFETY: this is its declaration in `control.c`.
    unsafe { exported::<extern "C" fn(c_int) -> c_int>(c"softvf_pairs")(nth) }
}
