//! Running a test in the QEMU guest, which has Linux's own Soft-RoCE.

use std::process::Command;

use crate::host::{self, Requirement, Unmet};

const FOLDER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../guest");

/// A process of the test's own in the guest, where `rxe0` is on the interface `v0`.
pub fn inside() -> Requirement {
    if std::env::var_os("POLLMODE_GUEST").is_some() {
        return Ok(());
    }
    host::program("rdma")?;
    let prepared = Command::new(format!("{FOLDER}/prepare")).output().unwrap();
    if !prepared.status.success() {
        return Err(
            format!("the guest ({})", String::from_utf8_lossy(&prepared.stderr).trim()).into()
        );
    }
    host::run_again_under(Command::new(format!("{FOLDER}/run")));
    Err(Unmet::PassedElsewhere)
}
