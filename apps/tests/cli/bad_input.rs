//! Wrong command lines: each ends with status 1 or 2, the cause, and the fix.

use pollmode_testbed::host::{program, root};
use pollmode_testbed::{network, require};

use crate::process::{Folder, TESTPMD};

#[test]
fn wrong_flags_are_named() {
    let folder = Folder::new();
    for (flags, message) in [
        ("--forward-mode=macswp", &["macswp", "similar value exists: 'macswap'"][..]),
        ("--forwrd-mode=io", &["--forwrd-mode", "'--forward-mode'"]),
        ("--port-topology=chaned", &["'chained'"]),
        ("--vdev net_null1", &["'--vdev' belongs before the '--'"]),
        ("--rx=1", &["--rx"]),
        ("--rxq=two", &["'two'", "--rxq"]),
        ("--rxq -1", &["'-1'", "--rxq"]),
        ("--rxq=600", &["600 queues", "1 to 512"]),
        ("--rxq=0", &["--rxq=0", "io"]),
        ("--rxd=99999999", &["99999999", "1 to 65536"]),
        ("--burst=513", &["'513'", "512"]),
        ("--nb-cores=0", &["'0'", "--nb-cores"]),
        ("--duration=soon", &["'soon'", "3s"]),
        ("--stats-period=1x", &["'1x'"]),
        ("--portmask=0", &["selects nothing"]),
        ("--portmask=4", &["--portmask names port 2"]),
        ("--portlist=0,1", &["--portlist names port 1"]),
        ("--nb-ports=2", &["--nb-ports=2"]),
        ("--coremask=0x100000000000", &["lcore 44"]),
        ("--eth-peer=0,02:00", &["PORT,MAC"]),
        ("--eth-peer=3,02:00:00:00:00:01", &["--eth-peer names port 3"]),
        ("--tx-ip=10.0.0.1", &["SOURCE,DESTINATION"]),
        ("--tx-udp=70000", &["65535"]),
        ("--txpkts=41", &["41 bytes", "42 to"]),
        ("--txpkts=44 --forward-mode=flowgen", &["46 to"]),
        ("--txpkts=1400 --mbuf-size=1024", &["1400", "896"]),
        ("--mbuf-size=1024 --txpkts=1400", &["1400", "896"]),
        ("--mbuf-size=100", &["--mbuf-size", "headroom"]),
        ("--total-num-mbufs=100", &["250 in caches + 32 in bursts + 0 for receiving = 282"]),
        ("--tx-offloads=0x2000", &["--tx-offloads", "bit 13"]),
        ("--exit-on-eof", &["no input file"]),
        ("--exit-on-eof --disable-device-start", &["cannot be used with"]),
        ("--hairpinq=2", &["--hairpinq", "does not have"]),
        ("-i --tx-first", &["--interactive", "cannot be used with"]),
    ] {
        folder.run(&format!("--vdev net_null0 -- {flags}")).failed(2, message);
    }
}

#[test]
fn wrong_devices_and_eal_flags_are_named() {
    let folder = Folder::with_input(&pollmode_testbed::frames::sequence(1, 60));
    for (arguments, message) in [
        ("--no-pci", &["no ports", "--vdev net_null0"][..]),
        ("--vdev net_nul0", &["net_nul0", "did you mean `net_null`"]),
        ("--vdev pcap0", &["did you mean `net_pcap`"]),
        ("--vdev net_pcap0,rx_pacp=in.pcap", &["net_pcap0", "`rx_pacp`", "did you mean `rx_pcap`"]),
        ("--vdev net_pcap0", &["neither an input nor an output"]),
        ("--vdev net_pcap0,rx_pcap", &["rx_pcap=FILE"]),
        ("--vdev net_pcap0,rx_pcap=in.pcap,infinite_rx=1 -- --exit-on-eof", &["for ever"]),
        ("--vdev net_null0,size=-1", &["size=-1", "1 to 65535"]),
        ("--vdev net_null0,size=64x", &["size=64x"]),
        ("--vdev net_null0,size=64,size=65", &["given twice"]),
        ("--vdev net_null0,copy=2", &["copy=2", "0 or 1"]),
        ("--vdev net_null0,copy=1,no-rx=1", &["exclude each other"]),
        ("--vdev net_null0 --vdev net_null0", &["two devices"]),
        ("--vdev net_af_packet0", &["`iface` is missing"]),
        ("--vdev net_af_packet0,iface=a,fanout_mode=rolover", &["did you mean `rollover`"]),
        ("--vdev net_ring0,nodeaction=r:0:MAKE", &["CREATE|ATTACH"]),
        ("--vdev net_ring0,nodeaction=r:0:ATTACH", &["no rings named `r`"]),
        ("--vdev rx_pcap=in.pcap", &["device's name"]),
        ("--vdev net_null0 --rxq=2", &["'--rxq' belongs after the '--'"]),
        ("--vdev net_null0 --no-hueg", &["'--no-huge'"]),
        ("--vdev net_null0 -l 0,4000", &["CPU 4000"]),
        ("--vdev net_null0 -l zero", &["'zero'"]),
        ("--vdev net_null0 -n four", &["'four'"]),
        ("--vdev net_null0 --main-lcore=4000", &["--main-lcore"]),
        ("--vdev net_null0 --proc-type=secondary", &["secondary is not supported"]),
    ] {
        folder.run(arguments).failed(2, message);
    }
    let cpu = pollmode::allowed_cpus()[0];
    folder
        .run(&format!("--vdev net_null0 --lcores 0@{cpu},1@{cpu} -- --nb-cores=2"))
        .failed(2, &["--nb-cores=2", "only 1"]);
    folder
        .spawn_program(env!("CARGO_BIN_EXE_pollmode"), "testpdm")
        .wait()
        .failed(2, &["'testpmd'"]);
}

#[test]
fn files_that_are_not_captures_are_refused() {
    let folder = Folder::new();
    for contents in ["", "short", "a text that is longer than the header of any capture"] {
        std::fs::write(folder.path("in.pcap"), contents).unwrap();
        folder.run("--vdev net_pcap0,rx_pcap=in.pcap").failed(1, &["`in.pcap` is not a capture"]);
    }
    folder.run("--vdev net_pcap0,rx_pcap=.").failed(1, &["Is a directory"]);
}

#[test]
fn a_missing_interface_or_privilege_is_explained() {
    require!(network::isolate().and(root()).and(program("setpriv")));
    network::veth("uplink0", "far");
    let folder = Folder::new();
    for device in ["net_af_packet0", "net_pcap0"] {
        folder
            .run(&format!("--vdev {device},iface=uplnk0"))
            .failed(1, &["no interface `uplnk0`", "did you mean `uplink0`"]);
        folder.run(&format!("--vdev {device},iface=uplink0:1")).failed(1, &["no interface"]);
    }
    let without = |capability: &str, flags: &str| {
        let arguments = format!(
            "--bounding-set=-{capability} --inh-caps=-all {TESTPMD} --vdev net_af_packet0,iface=uplink0 -- {flags}"
        );
        folder.spawn_program("setpriv", &arguments).close_stdin().wait()
    };
    without("net_raw", "").failed(1, &["CAP_NET_RAW", "setcap"]);
    without("net_admin", "--max-pkt-len=9018").failed(1, &["ip link set uplink0 mtu 9000"]);
    without("net_admin", "").succeeded();
}

#[test]
fn devices_that_we_do_not_drive_get_the_line_to_use_instead() {
    let folder = Folder::new();
    folder.run("-a ffff:ff:1f.7").failed(1, &["no PCI device ffff:ff:1f.7", "lspci"]);
    folder.run("-a eth0").failed(2, &["not a PCI address"]);

    // A PCI bus of the test's own, with one of Intel's cards on it.
    require!(root().and(program("unshare")));
    let script = format!(
        "mount -t tmpfs none /sys/bus && cd /sys/bus && mkdir -p pci/devices/0000:03:00.0/net/ens3 &&
         echo 0x8086 >pci/devices/0000:03:00.0/vendor && exec {TESTPMD} -a 03:00.0"
    );
    std::fs::write(folder.path("run.sh"), script).unwrap();
    let ended = folder.spawn_program("unshare", "--mount sh run.sh").wait();
    ended.failed(2, &["vendor 0x8086", "--vdev net_af_xdp0,iface=ens3"]);
}

#[cfg(not(feature = "verbs"))]
#[test]
fn a_build_without_verbs_says_how_to_get_it() {
    Folder::new()
        .run("--vdev net_verbs0,dev=mlx5_0")
        .failed(2, &["libibverbs-dev", "--features verbs"]);
}
