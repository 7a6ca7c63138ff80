//! `net_af_xdp` against DPDK's, under TCP, and on hosts that stand in its way.

use pollmode_testbed::frames::{mixed, sequence};
use pollmode_testbed::host::{program, run};
use pollmode_testbed::network::{Neighbour, isolate, isolate_mounts, veth, veth_with_queues};
use pollmode_testbed::test_port::TestPort;
use pollmode_testbed::{eventually, require};

use crate::against_dpdk::dpdk;
use crate::process::{Folder, TESTPMD};

#[test]
fn frames_cross_to_dpdk_and_back() {
    let dpdk = require!(isolate().and_then(|()| isolate_mounts()).and(dpdk()));
    veth("a", "b");
    let (folder, mut port) = (Folder::new(), TestPort::new("net_af_xdp,iface=a"));
    let _peer = folder.reflector(&dpdk, "net_af_xdp0,iface=b", "");
    port.expect_echo(&mixed(5000, 1514), 100);
    assert_eq!(port.port.stats().rx.total_dropped(), 0);
}

#[test]
fn tcp_crosses_two_ports_with_the_veths_offloads_left_on() {
    require!(isolate().and(program("ethtool")));
    let (left, right, folder) =
        (Neighbour::new("left", 1), Neighbour::new("right", 2), Folder::new());
    let bridge =
        folder.spawn("--vdev net_af_xdp0,iface=left --vdev net_af_xdp1,iface=right -- -i -a");
    let mut bridge = bridge.until_it_prints("testpmd> ");
    assert!(left.inside(|| run("ethtool -k eth0")).contains("tx-checksumming: on"));
    left.copy_to(&right, "192.0.2.2", 16 << 20);
    right.copy_to(&left, "2001:db8::1", 4 << 20);
    let xstats = bridge.ask("show port xstats 0");
    let redirected =
        xstats.split_once("ethtool_rx_queue_0_xdp_redirect: ").unwrap().1.lines().next().unwrap();
    assert!(redirected.parse::<u32>().unwrap() > 10_000);
    assert!(bridge.ask("show port info 0").contains("Datapath: native"));
}

#[test]
fn each_obstacle_has_a_message_with_the_fix() {
    require!(isolate().and(program("setpriv")).and(program("ethtool")));
    veth_with_queues("a", "b", 4);
    let (folder, device) = (Folder::new(), "--vdev net_af_xdp0,iface=a");
    for (restriction, says) in [
        ("-net_raw", ["CAP_NET_RAW", "setcap"]),
        ("-cap_39,-sys_admin", ["CAP_BPF", "setcap"]),
        ("-net_admin,-sys_admin", ["CAP_NET_ADMIN", "setcap"]),
        ("-ipc_lock prlimit --memlock=65536", ["may lock 64 KiB", "ulimit -l"]),
    ] {
        folder
            .spawn_program("setpriv", &format!("--bounding-set={restriction} {TESTPMD} {device}"))
            .wait()
            .failed(1, &says);
    }

    let first = folder.spawn(&format!("{device},queue_count=1")).until_it_prints("Press enter");
    for says in [
        "4 receive queues and the port takes 1",
        "`ethtool -L a rx 1`",
        "`ethtool -K b tx off txvlan off`",
    ] {
        assert!(first.stderr().contains(says), "{}", first.stderr());
    }
    folder
        .run(&format!("{device},start_queue=1"))
        .failed(1, &["somebody else's XDP program, with id", "use_pinned_map"]);
    drop(first);
    eventually("SIGKILL leaves nothing", || !run("ip -d link show dev a").contains("xdp"));
    assert!(run("ip -d link show dev a").contains("promiscuity 0"));

    run("ethtool -K b tx off txvlan off");
    let quiet = folder.spawn(device).until_it_prints("Press enter").interrupt();
    assert!(!quiet.stderr.contains("ethtool"), "{}", quiet.stderr);
}

#[test]
fn a_pinned_map_is_joined_and_its_program_left_alone() {
    require!(isolate().and_then(|()| isolate_mounts()).and(program("bpftool")));
    veth_with_queues("a", "b", 2);
    let folder = Folder::new();
    let owner =
        folder.spawn("--vdev net_af_xdp0,iface=a,start_queue=1").until_it_prints("Press enter");
    let descriptions = std::fs::read_dir(format!("/proc/{}/fdinfo", owner.id())).unwrap();
    let text: String =
        descriptions.filter_map(|file| std::fs::read_to_string(file.ok()?.path()).ok()).collect();
    let id = |label: &str| text.split_once(label).unwrap().1.split_whitespace().next().unwrap();
    run(&format!("bpftool map pin id {} /sys/fs/bpf/map", id("map_id:")));
    run(&format!("bpftool prog pin id {} /sys/fs/bpf/program", id("prog_id:")));

    let device =
        |rest: &str| format!("net_af_xdp,iface=a,use_pinned_map=1,dp_path=/sys/fs/bpf/{rest}");
    let mut far = TestPort::new("net_af_xdp,iface=b");
    far.expect_to_reach(&mut TestPort::new(&device("map")), &sequence(50, 60), 10);
    assert!(TestPort::error_of(&device("program")).contains("not a map of XDP sockets"));
    assert!(TestPort::error_of(&device("map,start_queue=1")).contains("queue 1 of `a` is in use"));
    let isolated =
        TestPort::with(&device("map"), |port| port.filter.isolated = true).err().unwrap();
    assert!(
        isolated.to_string().contains("cannot isolate")
            && run("ip link show dev a").contains("xdp")
    );
}
