//! DPDK's own iavf driver on the software virtual function, as the model's witness and as ours.

use std::fs;

use pollmode_testbed::frames;
use pollmode_testbed::host::{Requirement, program, run};
use pollmode_testbed::network::{isolate, veth};
use pollmode_testbed::{eventually, require, softvf};

use crate::against_dpdk::{dpdk, eal};
use crate::process::{Folder, Running, TESTPMD};
use crate::witness::{
    CHAINED, UNCHAINED, described, every_kind, far_end, tcp, traffic, with_commands,
};

const DPDK: &str = "dpdk-testpmd";
const KEY_LEN: usize = 52;

fn cable() -> Requirement {
    dpdk().and(program("tcpreplay")).and(isolate())?;
    veth("w0", "far");
    ["w0", "far"].into_iter().for_each(|end| drop(run(&format!("ip link set dev {end} mtu 9000"))));
    Ok(())
}

/// The model hides the real PCI bus. `series` is the driver of its physical function.
fn start(folder: &Folder, (program, series): (&str, &str), devices: &str, flags: &str) -> Running {
    let eal = eal(folder).replace("--no-pci", "-a 18:01.0 --iova-mode=va");
    let log = if program == DPDK { "--log-level=pmd.net.iavf.driver:debug" } else { "" };
    let mut command = std::process::Command::new(softvf::RUN);
    command.args(["--wire", "w0", "--do", &format!("{series};address 0 02:50:4d:00:00:00"), "--"]);
    let line = format!(
        "stdbuf -oL {program} {eal} {log} {devices} -- --no-flush-rx --total-num-mbufs=16384 {flags}"
    );
    folder.spawn_command(command.args(line.split_whitespace())).until_it_prints("Press enter")
}

/// Checks that the program ends well, and that DPDK has used its vector code in these `directions`. Returns what it printed.
fn finish(mut running: Running, program: &str, directions: &[&str]) -> String {
    running.type_enter();
    let ended = running.wait().succeeded();
    let said = ended.stderr;
    assert!(!said.contains("softvf:"), "{said}");
    let is_vectorised = |direction| {
        said.lines().any(|line| {
            line.contains(&format!("set_{direction}_function")) && line.contains("Vector")
        })
    };
    assert!(program != DPDK || directions.iter().all(is_vectorised), "{said}");
    ended.stdout
}

#[test]
fn dpdk_and_pollmode_deliver_the_same_frames_on_the_same_queues() {
    require!(cable());
    let sent = traffic();
    let folder = with_commands(&sent, KEY_LEN, "port config all rss all");
    let outputs = "--vdev net_pcap0,tx_pcap=0.pcap,tx_pcap=1.pcap,tx_pcap=2.pcap,tx_pcap=3.pcap";
    let flags = format!("--rxq=4 --txq=4 --rxd=1024 --cmdline-file=commands {UNCHAINED}");
    for program in [DPDK, TESTPMD] {
        let running = start(&folder, (program, "ice"), outputs, &flags);
        run(&format!("tcpreplay --topspeed -i far {}", folder.path("in.pcap").display()));
        let size = |queue| {
            fs::metadata(folder.path(&format!("{queue}.pcap"))).unwrap().len().saturating_sub(24)
        };
        eventually("all is written", || {
            (0..4).map(size).sum::<u64>()
                == sent.iter().map(|frame| 16 + frame.len() as u64).sum::<u64>()
        });
        finish(running, program, &["rx"]);
        for queue in 0..4 {
            let expected = sent.iter().filter(|frame| frames::queue_of(frame, 4) == queue);
            assert!(folder.frames(&format!("{queue}.pcap")).iter().eq(expected), "{program}");
        }
    }
}

#[test]
fn dpdk_and_pollmode_give_the_same_hashes_and_flags() {
    require!(cable());
    let sent = every_kind();
    let folder = with_commands(&sent, KEY_LEN, "port config all rss all\nset verbose 1");
    let flags = "--rxq=2 --txq=2 --forward-mode=rxonly --enable-rx-cksum --enable-hw-vlan-strip --cmdline-file=commands";
    let [theirs, ours] = [DPDK, TESTPMD].map(|program| {
        let running = start(&folder, (program, "ice"), "", flags);
        run(&format!("tcpreplay --topspeed -i far {}", folder.path("in.pcap").display()));
        eventually("all are described", || {
            running.stdout().matches("ol_flags").count() == sent.len()
        });
        let mut packets = described(&finish(running, program, &["rx"]));
        packets.sort();
        packets
    });
    assert_eq!((ours.len(), theirs.len()), (sent.len(), sent.len()));
    for (ours, mut theirs) in ours.iter().zip(theirs) {
        // DPDK calls the checksums good that a frame does not have.
        if theirs.contains("type=0x88b5") {
            theirs = theirs.replace("IP_CKSUM_GOOD", "IP_CKSUM_UNKNOWN");
            theirs = theirs.replace("L4_CKSUM_GOOD", "L4_CKSUM_UNKNOWN");
        }
        // Behind a bad header it gives no verdict, where software gives ours.
        if theirs.contains("IP_CKSUM_BAD") {
            theirs = theirs.replace("RX_L4_CKSUM_UNKNOWN", "RX_L4_CKSUM_GOOD");
        }
        let words = |packet: &str| {
            packet.split([' ', ',']).map(str::to_owned).collect::<std::collections::BTreeSet<_>>()
        };
        assert_eq!(words(ours), words(&theirs));
    }
    for expected in
        ["RSS hash=0x", "VLAN tci=0xa005", "L4_CKSUM_GOOD", "L4_CKSUM_BAD", "IP_CKSUM_BAD"]
    {
        assert!(ours.iter().any(|packet| packet.contains(expected)), "{expected}: {ours:?}");
    }
}

#[test]
fn dpdk_and_pollmode_cut_and_tag_alike() {
    require!(cable());
    let mut far = far_end();
    let sent: Vec<_> = (0..40).map(|nth| tcp(nth % 2 == 1, 10 + nth * 200)).collect();
    let pieces: usize = (0..40_usize).map(|nth| (10 + nth * 200).div_ceil(800)).sum();
    for (mode, commands, count) in [
        ("csum", "csum set ip hw 0\ncsum set tcp hw 0\ntso set 800 0", pieces),
        ("mac", "tx_vlan set 0 77", sent.len()),
    ] {
        let folder =
            with_commands(&sent, KEY_LEN, &format!("set eth-peer 0 02:00:00:00:00:09\n{commands}"));
        let flags = format!(
            "--rxq=2 --txq=2 --rxd=1024 --forward-mode={mode} --cmdline-file=commands {CHAINED}"
        );
        let [theirs, ours] = [DPDK, TESTPMD].map(|program| {
            let running = start(&folder, (program, "ice"), "", &flags);
            far.send(0, &sent);
            let mut arrived = far.receive(count);
            finish(running, program, &[]);
            arrived.sort();
            arrived
        });
        assert_eq!(ours.len(), theirs.len());
        ours.iter().zip(&theirs).for_each(|(ours, theirs)| assert_eq!(ours, theirs, "{mode}"));
    }
}

#[test]
fn dpdk_and_pollmode_forward_alike_on_both_series_while_their_rings_wrap() {
    require!(cable());
    let (mut far, folder) = (far_end(), Folder::new());
    for (series, sent, window, flags, directions) in [
        ("i40e", frames::mixed(20_000, 200), 701, "", &["rx", "tx"][..]),
        ("ice", frames::mixed(1000, 9014), 100, CHAINED, &["rx"]),
    ] {
        for program in [DPDK, TESTPMD] {
            let running =
                start(&folder, (program, series), "", &format!("--rxd=1024 --txd=2048 {flags}"));
            far.expect_echo(&sent, window);
            finish(running, program, directions);
        }
    }
}
