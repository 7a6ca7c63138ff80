//! `pollmode capture`, as tshark reads it.

use std::process::Command;

use pollmode_testbed::frames::{addressed, numbered, sequence};
use pollmode_testbed::host::{program, run};
use pollmode_testbed::{eventually, require};
use rustix::process::Signal;

use super::{Cables, NULLS, bridge};
use crate::process::{Folder, POLLMODE, Running};

fn capture(folder: &Folder, arguments: &str, filter: &str) -> Running {
    let mut command = Command::new(POLLMODE);
    command.arg("capture").args(arguments.split(' ')).args(["--filter", filter]);
    folder.spawn_command(&mut command).until_it_logs("capturing")
}

fn fields(folder: &Folder, file: &str, fields: &str) -> Vec<String> {
    let fields: String = fields.split(' ').flat_map(|field| [" -e ", field]).collect();
    run(&format!("tshark -r {} -T fields{fields}", folder.path(file).display()))
        .lines()
        .map(|line| line.replace('\t', " ").trim().to_owned())
        .collect()
}

#[test]
fn each_packet_is_shown_once_with_its_direction_or_its_reason() {
    require!(program("tshark"));
    let mut cables = require!(Cables::new(&["left", "right"]));
    run("ip link set right mtu 1000");
    let (folder, rule) = (
        Folder::new(),
        "rules = ['ingress pattern eth / ipv4 / udp src is 1001 / end actions drop / end']",
    );
    let running = folder.deploy(&bridge(&format!("{rule}\nmacs = ['02:bb:00:00:00:02']"), "", ""));
    let left = capture(&folder, "--port left -w left.pcapng", "");
    let right = capture(&folder, "--port right -w right.pcapng --snaplen 50", "ip and not tcp");
    let drops = capture(
        &folder,
        "--port left -w - --direction drop --count 1",
        "eth / ipv4 / udp src is 1002 / end",
    );
    let piped = folder.last_stdout();

    let sent = [
        numbered(0, 100),
        numbered(1, 101),
        addressed(&numbered(2, 102), [2; 6]),
        numbered(3, 1400),
        numbered(4, 104),
    ];
    cables.send(0, &sent);
    assert_eq!(cables.receive(1, 2), [sent[0].clone(), sent[4].clone()]);
    left.signal(Signal::INT);
    left.wait().failed(0, &["5 packets captured, 0 copies lost"]);
    // A capture gets the last packets, and ends with its instance.
    running.terminate();
    right.wait().failed(0, &["3 packets captured"]);
    drop(drops.until_it_logs("1 packets captured"));

    let read = |file| {
        let mut lines = fields(
            &folder,
            file,
            "udp.srcport frame.len frame.cap_len frame.packet_flags_direction frame.comment",
        );
        lines.sort();
        lines.join("\n").replace("0x00000001", "in").replace("0x00000002", "out")
    };
    let filtered = "1002 102 102 in dropped: filtered, queue 0";
    assert_eq!(
        read("left.pcapng"),
        format!(
            "1000 100 100 in\n1001 101 101 in dropped: rule, queue 0\n{filtered}\n1003 1400 1400 in\n1004 104 104 in"
        )
    );
    assert_eq!(
        read("right.pcapng"),
        "1000 100 50 out\n1003 1400 50 out dropped: oversize, queue 0\n1004 104 50 out"
    );
    assert_eq!(read(piped.to_str().unwrap()), filtered);
}

#[test]
fn a_capture_is_exact_and_follows_its_port_through_a_restart() {
    require!(program("tshark"));
    let mut cables = require!(Cables::new(&["left", "right"]));
    let (folder, sent) = (Folder::new(), sequence(200, 1514));
    let _running = folder.deploy(&bridge("", "", ""));
    let capturing = capture(&folder, "--port left --direction rx --count 200 -w out.pcapng", "");
    for (frames, keys) in sent.chunks(100).zip(["", "queues = 4"]) {
        folder.reload(&bridge(keys, "", "")).printed(&[]);
        cables.send(0, frames);
        cables.receive(1, 100);
    }
    capturing.wait().printed(&[]);
    run(&format!(
        "tshark -r {} -F nsecpcap -w {}",
        folder.path("out.pcapng").display(),
        folder.path("out.pcap").display()
    ));
    let mut frames = folder.frames("out.pcap");
    frames.sort_by_key(|frame| pollmode_testbed::frames::serial(frame));
    assert!(frames == sent);
}

#[test]
fn a_reader_that_stops_loses_copies_and_forwarding_goes_on() {
    let folder = Folder::new();
    let _running = folder.deploy(NULLS);
    let capturing = capture(&folder, "--port b -w /dev/null", "");
    capturing.signal(Signal::STOP);
    let before = folder.count("/ports/1/tx/packets");
    eventually("more are sent than any buffer holds", || {
        folder.count("/ports/1/tx/packets") > before + 3_000_000
    });
    capturing.signal(Signal::INT);
    capturing.signal(Signal::CONT);
    let ended = capturing.wait().printed(&[]);
    let lost: u64 = ended
        .stderr
        .split("captured, ")
        .nth(1)
        .unwrap()
        .split(' ')
        .next()
        .unwrap()
        .parse()
        .unwrap();
    assert!(lost > 1_000_000 && folder.count("/ports/1/tx/dropped") == 0, "{ended:?}");
}

#[test]
fn a_wrong_capture_overwrites_nothing() {
    let folder = Folder::new();
    let _running = folder.deploy(&NULLS.replace("'a'", "'wan'").replace("ports.a", "ports.wan"));
    folder.write("kept", "kept");
    for (arguments, status, expected) in [
        ("--port wna -w kept", 2, "did you mean `wan`?"),
        ("--port wan -w kept --filter ipv5", 2, "`ipv5` cannot stand there"),
        ("--port wan -w kept --snaplen 0", 2, "--snaplen"),
        ("--port wan -w kept --instance other", 1, "no instance is named `other`"),
        ("--port wan -w absent/out", 1, "cannot write `absent/out`"),
        ("--port wan -w /dev/full", 1, "No space left"),
    ] {
        folder.pollmode(&format!("capture {arguments}")).wait().failed(status, &[expected]);
    }
    assert_eq!(std::fs::read(folder.path("kept")).unwrap(), b"kept");
}
