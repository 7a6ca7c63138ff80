//! `pollmode selftest`.

use std::fs;

use pollmode_testbed::conformance::CHECKS;
use pollmode_testbed::host::run;
use pollmode_testbed::network::{isolate, isolate_mounts, veth};
use pollmode_testbed::test_port::TestPort;
use pollmode_testbed::{eventually, require, softvf};
use rustix::process::Signal;

use crate::process::{Folder, POLLMODE};

const PAIR: &str = "selftest net_af_packet0,iface=a net_af_packet1,iface=b";

fn report(folder: &Folder) -> String {
    fs::read_to_string(folder.path("pollmode-selftest.txt")).unwrap()
}

#[test]
fn two_cards_pass_and_the_report_names_them() {
    require!(softvf::cable());
    let (folder, line) =
        (Folder::new(), format!("--wire a --wire b -- {POLLMODE} selftest 18:01.0 18:01.1"));
    let ended = folder.spawn_program(softvf::RUN, &line).wait().printed(&["Every check passed"]);
    let report = report(&folder);
    assert_eq!((report.matches("\nok ").count(), &report), (CHECKS.len(), &ended.stdout));
    assert_eq!(report.matches("trust on").count(), 2, "each port warns once: {report}");
    for fact in
        ["Linux ", "(8086:1889)", "Intel adaptive virtual function at 0000:18:01.1", "25000 Mbit/s"]
    {
        assert!(report.contains(fact), "{fact}: {report}");
    }
}

#[test]
fn one_port_that_hears_itself_passes() {
    let folder = Folder::new();
    folder.pollmode("selftest net_ring0").wait().printed(&["Every check passed"]);
}

#[test]
fn a_check_that_fails_is_reported_and_the_rest_run() {
    // The port takes a jumbo MTU, which it is said to refuse.
    let folder = Folder::new();
    let ended = folder.pollmode("selftest net_ring0 --without jumbo-frames").wait();
    ended.failed(1, &["1 of 16 checks failed"]);
    let report = report(&folder);
    let failure =
        report.lines().skip_while(|line| !line.starts_with("FAILED")).take(2).collect::<String>();
    assert!(
        failure.contains("long frames are chained") && failure.contains("checks.rs"),
        "{report}"
    );
    assert!(
        report.contains("Not tested: jumbo-frames") && report.contains("nothing leaks"),
        "{report}"
    );
}

#[test]
fn ports_that_are_not_cabled_together_are_named_at_once() {
    require!(isolate().and(isolate_mounts()));
    veth("a", "far-a");
    veth("b", "far-b");
    let folder = Folder::new();
    folder.pollmode(PAIR).wait().failed(1, &["no frame crosses", "cable them"]);
    assert!(report(&folder).contains("error: no frame crosses"));
}

#[test]
fn an_interface_that_the_host_uses_is_refused_unless_forced() {
    require!(isolate().and(isolate_mounts()));
    veth("a", "b");
    run("ip link property add dev b altname other");
    run("ip link add name bridge0 type bridge");
    let folder = Folder::new();
    for (make, undo, says) in [
        ("link set dev b master bridge0", "link set dev b nomaster", "b belongs to bridge0"),
        ("link add link b name on-b type macvlan", "link delete on-b", "on-b is on top of b"),
        (
            "address add 198.51.100.1/24 dev b",
            "link set dev b up",
            "b has the address 198.51.100.1",
        ),
    ] {
        run(&format!("ip {make}"));
        for line in
            [PAIR, "selftest net_af_xdp0,iface=other", "selftest net_pcap0,tx_iface=b net_null0"]
        {
            folder.pollmode(line).wait().failed(1, &[says, "--force"]);
        }
        run(&format!("ip {undo}"));
    }
    assert!(!folder.path("pollmode-selftest.txt").exists());
    let before = run("ip -d link show dev b");
    folder.pollmode(&format!("{PAIR} --force")).wait().printed(&["Every check passed"]);
    assert_eq!(run("ip -d link show dev b"), before);
}

#[test]
fn a_foreign_frame_is_named_and_a_report_outlives_a_kill() {
    require!(isolate().and(isolate_mounts()));
    veth("a", "b");
    let (folder, mut other) = (Folder::new(), TestPort::new("net_af_packet,iface=a"));
    folder.pollmode("selftest a b").wait().failed(2, &["net_af_packet0,iface="]);
    let running = folder.pollmode(PAIR);
    let lldp = [&[0xff; 6][..], &[2; 6], &[0x88, 0xcc], &[0; 46]].concat();
    eventually("a check fails", || {
        other.offer(0, &lldp);
        running.stdout().contains("has its link up, ")
    });
    running.signal(Signal::INT);
    drop(running.until_it_logs("Ending after this check"));
    assert!(report(&folder).contains("is another station's, of type 88cc"), "{}", report(&folder));
}
