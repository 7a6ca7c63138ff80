//! The kernel's TCP across two TAP ports.

use pollmode_testbed::host::{program, run};
use pollmode_testbed::network::{Neighbour, isolate};
use pollmode_testbed::require;

use crate::process::{Folder, TESTPMD};

#[test]
fn tcp_crosses_two_taps_that_have_moved_to_other_namespaces() {
    require!(isolate().and(program("ping")));
    for flags in ["", "--rxq=2 --txq=2 --nb-cores=2"] {
        let folder = Folder::new();
        let bridge = folder
            .spawn(&format!("--vdev net_tap0 --vdev net_tap1 -- --json=stats.json {flags}"))
            .until_it_prints("Press enter");
        let (left, right) = (Neighbour::taking("dtap0", 1), Neighbour::taking("dtap1", 2));
        left.inside(|| run("ping -c 3 -i 0.01 -w 30 -s 1472 -M do 192.0.2.2"));
        left.copy_to(&right, "192.0.2.2", 16 << 20);
        right.copy_to(&left, "2001:db8::1", 4 << 20);
        assert!(!bridge.interrupt().stdout.contains("RX-error:"));
        let cut = &folder.json("stats.json")["ports"][0]["extra"]["rx_offloaded_packets"];
        assert!(cut.as_u64().unwrap() > 0, "the sender never used its offloads");
    }
}

#[test]
fn without_the_privilege_it_names_it_and_can_use_a_tap_that_was_made_for_it() {
    require!(isolate().and(program("setpriv")));
    let folder = Folder::new();
    let start = || {
        folder.spawn_program(
            "setpriv",
            &format!("--bounding-set=-net_admin {TESTPMD} --vdev net_tap0,iface=t"),
        )
    };
    start().wait().failed(1, &["CAP_NET_ADMIN", "ip tuntap add"]);
    run("ip tuntap add name t mode tap multi_queue user root");
    run("ip link set dev t up");
    let running = start().until_it_prints("Press enter");
    pollmode_testbed::network::wait_until_up("t");
    running.interrupt();
}
