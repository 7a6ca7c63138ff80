//! `net_af_xdp`, `net_tap` and `net_memif` against other processes: `dpdk-testpmd`, ourselves, and the kernel's TCP.

mod af_xdp;
mod memif;
mod tap;

use std::path::Path;

use crate::against_dpdk::eal;
use crate::process::{Folder, Running};

impl Folder {
    /// Starts a testpmd, DPDK's or ours, that sends back whatever `device` receives.
    #[track_caller]
    fn reflector(&self, program: &Path, device: &str, flags: &str) -> Running {
        // DPDK holds its output back unless that goes to a terminal.
        let line = format!(
            "-oL {} {} --vdev {device} -- --no-flush-rx --total-num-mbufs=16384 {flags}",
            program.display(),
            eal(self)
        );
        self.spawn_program("stdbuf", &line).until_it_prints("Press enter")
    }
}
