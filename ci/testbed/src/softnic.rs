//! Running a test on the software RDMA device, and making things go wrong there.
#![expect(unsafe_code, reason = "calls the preloaded model")]

use std::ffi::{CStr, CString, c_char, c_int};
use std::process::Command;

use crate::host::{self, Requirement, Unmet};
use crate::network::{isolate, veth};

/// The script that preloads the device.
pub const RUN: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../softnic/run");

/// The commands whose failure libmlx5 can do without: its own queries of the firmware, and a further doorbell page.
pub const OPTIONAL_CALLS: [&str; 2] = ["mlx5dv_devx_general_cmd", "mlx5_alloc_dyn_uar"];

/// A process in which `soft0` and `soft1`, of `model`, are cabled together as interfaces `a` and `b`.
pub fn cabled(model: &str) -> Requirement {
    if self::model().is_some() {
        return Ok(());
    }
    isolate()?;
    veth("a", "b");
    if personality().contains("bond") {
        veth("bond0", "bond1");
    }
    run_again_on(model, &["--wire", "a", "--wire", "b"])
}

/// A process that has `soft0`, of `model`, with no wire. This needs no root.
pub fn unplugged(model: &str) -> Requirement {
    if self::model().is_some() { Ok(()) } else { run_again_on(model, &[]) }
}

/// The model that this process runs on.
pub fn model() -> Option<String> {
    std::env::var("SOFTNIC_MODEL").ok()
}

/// Commands for every model that a test starts, such as `connectx-5;vf`.
fn personality() -> String {
    std::env::var("POLLMODE_PERSONALITY").unwrap_or_default()
}

fn run_again_on(model: &str, options: &[&str]) -> Requirement {
    let mut launcher = Command::new(RUN);
    launcher.args(["--do", &personality()]);
    launcher.args(["--model", model]).args(options).arg("--");
    assert!(!host::run_again_under(launcher).contains("softnic:"), "the model complained");
    Err(Unmet::PassedElsewhere)
}

/// # Safety
/// `F` is the type of the function that the model exports as `name`.
pub(crate) unsafe fn exported<F>(name: &CStr) -> F {
    // SAFETY: the name is a C string, and the caller vouches for the type.
    unsafe {
        let symbol = libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr());
        assert!(!symbol.is_null(), "the model is not loaded");
        std::mem::transmute_copy(&symbol)
    }
}

/// Gives the model a command, such as `rx-fatal 0 1`.
#[track_caller]
pub fn command(text: &str) {
    let text = CString::new(text).unwrap();
    // SAFETY: this is its declaration in `control.c`.
    let done = unsafe {
        exported::<extern "C" fn(*const c_char) -> bool>(c"softnic_command")(text.as_ptr())
    };
    assert!(done, "the model cannot do {text:?}");
}

/// The call that the last `fail` command hit, if it hit one.
pub fn failed_call() -> Option<String> {
    // SAFETY: this is its declaration in `control.c`, and it returns a string constant.
    let name = unsafe {
        CStr::from_ptr(exported::<extern "C" fn() -> *const c_char>(c"softnic_failed_call")())
    };
    (!name.is_empty()).then(|| name.to_str().unwrap().to_owned())
}

/// How many of the model's objects exist.
pub fn objects() -> c_int {
    // SAFETY: this is its declaration in `control.c`.
    unsafe { exported::<extern "C" fn() -> c_int>(c"softnic_objects")() }
}

/// How often the model has seen a set-up call, a `doorbell`, a `signalled send` or a grant of `remote access`.
pub fn calls(name: &str) -> u64 {
    let name = CString::new(name).unwrap();
    // SAFETY: this is its declaration in `control.c`.
    unsafe { exported::<extern "C" fn(*const c_char) -> u64>(c"softnic_calls")(name.as_ptr()) }
}
