//! Drivers against other processes: `dpdk-testpmd`, ourselves, the kernel's TCP, and QEMU.

mod af_xdp;
mod cards;
mod guest;
mod memif;
mod tap;
mod vhost;

use std::path::Path;

use pollmode_testbed::frames::mixed;
use pollmode_testbed::host::ResourceUsage;
use pollmode_testbed::test_port::TestPort;
use pollmode_testbed::{eventually, extra};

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

/// Repeatedly kills a reflecting `peer` under traffic. Each time the link must come back, with nothing leaked.
fn survives_killed_peer(folder: &Folder, peer: &Path, kills: u64, ours: &str, theirs: &str) {
    let mut port = TestPort::new(ours);
    let (alone, frames) = (ResourceUsage::now(), mixed(200, 1514));
    for _ in 0..kills {
        let peer = folder.reflector(peer, theirs, "");
        port.until_link(true);
        port.poll();
        port.expect_echo(&frames, 100);
        assert_ne!(ResourceUsage::now(), alone);
        port.send(0, &frames);
        drop(peer);
        eventually("all of the link is gone", || {
            port.offer(0, &frames[0]);
            assert!(port.poll().iter().all(|frame| frames.contains(frame)));
            !port.port.info().link_up && ResourceUsage::now() == alone
        });
    }
    assert_eq!([extra(&port.port, "connections"), extra(&port.port, "peer_faults")], [kills, 0]);
    port.finish();
}
