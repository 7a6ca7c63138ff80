//! DPDK's own mlx5 driver on the software device, as the model's witness and as ours.

use std::fs;

use pollmode_testbed::frames;
use pollmode_testbed::host::{Requirement, program, run};
use pollmode_testbed::network::{isolate, isolate_mounts, veth};
use pollmode_testbed::{eventually, require, softnic};

use crate::against_dpdk::{dpdk, eal};
use crate::process::{Folder, Running, TESTPMD};
use crate::witness::{
    CHAINED, UNCHAINED, described, every_kind, far_end, tcp, traffic, with_commands,
};

/// A program, and how it names the card.
type Driver = (&'static str, &'static str);

const DRIVERS: [Driver; 3] = [
    ("dpdk-testpmd", "-a auxiliary:mlx5_core.sf.0,dv_flow_en=0"),
    (TESTPMD, "--vdev net_verbs0,dev=soft0"),
    (TESTPMD, "--vdev net_verbs0,dev=soft0,datapath=verbs"),
];

/// DPDK finds the card as a sub-function, on the only bus that this thread sees.
fn sub_function() -> Requirement {
    dpdk().and(program("tcpreplay")).and(isolate()).and(isolate_mounts())?;
    veth("w0", "far");
    run("ip link set dev far mtu 9000");
    run("ip link set dev w0 address 02:50:4d:00:00:00");
    run("mount -t tmpfs none /sys/bus");
    let device = "/sys/bus/auxiliary/devices/mlx5_core.sf.0";
    for folder in ["infiniband/soft0", "net/w0"] {
        fs::create_dir_all(format!("{device}/{folder}")).unwrap();
    }
    fs::write(format!("{device}/numa_node"), "0").unwrap();
    Ok(())
}

/// `more` follows the card's name, with its arguments and other devices.
fn start(folder: &Folder, (program, card): Driver, more: &str, flags: &str) -> Running {
    let model = "--model mlx5 --do connectx-5 --do no-devx --do report --wire w0";
    let arguments = format!(
        "{model} -- stdbuf -oL {program} {} {card}{more} -- --no-flush-rx --total-num-mbufs=16384 {flags}",
        eal(folder)
    );
    folder.spawn_program(softnic::RUN, &arguments).until_it_prints("Press enter")
}

/// Checks that the program ends well, and that unless it leaves the rings to verbs it has used these `features` of
/// the card. Returns what it printed.
fn finish(mut running: Running, (program, card): Driver, features: &[&str]) -> String {
    running.type_enter();
    let ended = running.wait().succeeded();
    let said = ended.stderr;
    let has_used = |feature| said.contains(&format!("seen: {feature}"));
    assert!(card.ends_with("verbs") || features.iter().all(has_used), "{said}");
    // DPDK leaves its device open at exit.
    let is_excused = |line: &str| program != TESTPMD && line.ends_with("objects leaked");
    assert!(said.lines().all(|line| !line.starts_with("softnic:") || is_excused(line)), "{said}");
    ended.stdout
}

#[test]
fn dpdk_and_pollmode_deliver_the_same_frames_on_the_same_queues() {
    require!(sub_function());
    let sent = traffic();
    let folder = with_commands(&sent, 40, "");
    let outputs = " --vdev net_pcap0,tx_pcap=0.pcap,tx_pcap=1.pcap,tx_pcap=2.pcap,tx_pcap=3.pcap";
    let flags = format!("--rxq=4 --txq=4 --rxd=512 --rss-udp --cmdline-file=commands {UNCHAINED}");
    for driver in DRIVERS {
        let running = start(&folder, driver, outputs, &flags);
        run(&format!("tcpreplay --topspeed -i far {}", folder.path("in.pcap").display()));
        let size = |queue| {
            fs::metadata(folder.path(&format!("{queue}.pcap"))).unwrap().len().saturating_sub(24)
        };
        eventually("all is written", || {
            (0..4).map(size).sum::<u64>()
                == sent.iter().map(|frame| 16 + frame.len() as u64).sum::<u64>()
        });
        finish(running, driver, &["compressed session"]);
        for queue in 0..4 {
            let expected = sent.iter().filter(|frame| frames::queue_of(frame, 4) == queue);
            assert!(folder.frames(&format!("{queue}.pcap")).iter().eq(expected), "{driver:?}");
        }
    }
}

#[test]
fn dpdk_and_pollmode_give_the_same_hashes_and_flags() {
    require!(sub_function());
    let sent = every_kind();
    let folder = with_commands(&sent, 40, "set verbose 1");
    let flags = "--rxq=2 --txq=2 --rss-udp --forward-mode=rxonly --enable-rx-cksum --enable-hw-vlan-strip --cmdline-file=commands";
    let [theirs, ours] = [DRIVERS[0], DRIVERS[1]].map(|driver| {
        // DPDK's vector code gives a hash of 0 to a frame that has none.
        let running =
            start(&folder, driver, if driver == DRIVERS[0] { ",rx_vec_en=0" } else { "" }, flags);
        run(&format!("tcpreplay --topspeed -i far {}", folder.path("in.pcap").display()));
        eventually("all are described", || {
            running.stdout().matches("ol_flags").count() == sent.len()
        });
        let printed = finish(running, driver, &[]);
        // The card reports only good checksums, and DPDK leaves it at that.
        let mut packets = described(&printed.replace("CKSUM_BAD", "CKSUM_UNKNOWN"));
        // DPDK calls the header checksum of IPv6 good, though there is none.
        for packet in packets.iter_mut().filter(|packet| packet.contains("type=0x86dd")) {
            *packet = packet.replace("IP_CKSUM_GOOD", "IP_CKSUM_UNKNOWN");
        }
        packets.sort();
        packets
    });
    assert_eq!((ours.len(), theirs.len()), (sent.len(), sent.len()));
    ours.iter().zip(&theirs).for_each(|(ours, theirs)| assert_eq!(ours, theirs));
    for expected in ["RSS hash=0x", "VLAN tci=0xa005", "L4_CKSUM_GOOD", "L4_CKSUM_UNKNOWN"] {
        assert!(ours.iter().any(|packet| packet.contains(expected)), "{expected}: {ours:?}");
    }
}

#[test]
fn dpdk_and_pollmode_put_the_same_frames_on_the_wire() {
    require!(sub_function());
    let (sent, mut far) = (traffic(), far_end());
    let folder = Folder::with_input(&sent);
    for driver in DRIVERS {
        for (arguments, features) in
            [("", &["multi-packet request"][..]), (",txqs_min_inline=0", &["inline bytes"])]
        {
            let more = format!("{arguments} --vdev net_pcap0,rx_pcap=in.pcap,tx_pcap=out.pcap");
            let running = start(&folder, driver, &more, &format!("--txd=2048 {UNCHAINED}"));
            let arrived = far.receive(sent.len());
            finish(running, driver, features);
            assert!(arrived == sent, "{driver:?}{arguments}");
        }
    }
}

#[test]
fn dpdk_and_pollmode_cut_and_tag_alike() {
    require!(sub_function());
    let mut far = far_end();
    let sent: Vec<_> = (0..40).map(|nth| tcp(nth % 2 == 1, 1 + nth * 200)).collect();
    let pieces: usize = (0..40_usize).map(|nth| (1 + nth * 200).div_ceil(800)).sum();
    for (mode, commands, count, features) in [
        ("csum", "csum set ip hw 0\ncsum set tcp hw 0\ntso set 800 0", pieces, &["TSO"][..]),
        ("mac", "tx_vlan set 0 77", sent.len(), &[]),
    ] {
        let folder =
            with_commands(&sent, 40, &format!("set eth-peer 0 02:00:00:00:00:09\n{commands}"));
        let flags = format!(
            "--rxq=2 --txq=2 --rxd=1024 --forward-mode={mode} --cmdline-file=commands {CHAINED}"
        );
        let [theirs, direct, through_verbs] = DRIVERS.map(|driver| {
            let running = start(&folder, driver, "", &flags);
            far.send(0, &sent);
            let mut arrived = far.receive(count);
            finish(running, driver, features);
            arrived.sort();
            arrived
        });
        for ours in [direct, through_verbs] {
            assert_eq!(ours.len(), theirs.len());
            ours.iter().zip(&theirs).for_each(|(ours, theirs)| assert_eq!(ours, theirs, "{mode}"));
        }
    }
}

/// The rings go round dozens of times, and their 16-bit counters wrap.
#[test]
fn dpdk_and_pollmode_forward_alike_while_their_rings_wrap() {
    require!(sub_function());
    let (sent, mut far, folder) = (frames::mixed(70_000, 200), far_end(), Folder::new());
    for driver in &DRIVERS[..2] {
        let running = start(&folder, *driver, "", "--rxd=1024 --txd=2048");
        far.expect_echo(&sent, 701);
        finish(running, *driver, &["compressed session", "multi-packet request"]);
    }
}

#[test]
fn dpdk_and_pollmode_forward_chains_alike() {
    require!(sub_function());
    let (sent, mut far, folder) = (frames::mixed(1000, 9014), far_end(), Folder::new());
    for driver in DRIVERS {
        let running = start(&folder, driver, "", &format!("--rxd=2048 --txd=2048 {CHAINED}"));
        far.expect_echo(&sent, 100);
        finish(running, driver, &["compressed session"]);
    }
}
