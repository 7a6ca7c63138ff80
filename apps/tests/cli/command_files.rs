//! `--cmdline-file`: a run does all that its file says, or fails before it forwards.

use std::fs;

use pollmode_testbed::frames::sequence;

use crate::process::{FILE_TO_FILE, Folder, TESTPMD};

const DROP_FIRST: &str = "flow create 0 ingress pattern udp src is 1000 / end actions drop / end";

#[test]
fn a_fault_in_any_file_is_found_before_a_device_is_opened() {
    let folder = Folder::with_input(&sequence(10, 60));
    let mistyped = DROP_FIRST.replace("src", "scr");
    folder.write("inner", format!("\n\n{mistyped}\n"));
    (0..20).for_each(|nth| folder.write(&nth.to_string(), format!("load {}", nth + 1)));
    folder.write("20", "");
    for (commands, message) in [
        (format!("start\n{mistyped}"), &["rules, line 2", "scr", "^^^"][..]),
        ("quit\nstrat".into(), &["rules, line 2", "Command not found"]),
        ("bpf-unload rx 0 0".into(), &["`bpf-unload` is not supported"]),
        ("load inner".into(), &["inner, line 3", "scr"]),
        ("load missing".into(), &["rules, line 1", "No such file"]),
        ("load rules".into(), &["would load itself"]),
        ("load 0".into(), &["16 deep"]),
        ("load 10\nload 0".into(), &["16 deep"]),
        (format!("start{}now", " ".repeat(70_000)), &["rules, line 1", "65536 bytes"]),
    ] {
        folder.write("rules", &commands);
        for flags in ["--exit-on-eof --cmdline-file", "-i --cmdline-file-noecho"] {
            // Opening the second device would fail with status 1.
            let devices = format!("{FILE_TO_FILE} --vdev net_pcap1,rx_pcap=missing.pcap");
            let ended = folder.run(&format!("{devices} -- {flags}=rules")).failed(2, message);
            assert!(ended.stdout.is_empty() && !folder.path("out.pcap").exists(), "{ended:?}");
        }
    }
}

#[test]
fn without_a_prompt_a_refused_line_ends_the_run_with_nothing_forwarded() {
    let folder = Folder::with_input(&sequence(10, 60));
    // Time enough for workers that had started to forward the file.
    let delay = "flow validate 0 ingress pattern end actions drop / end\n".repeat(2000);
    let no_such_port = DROP_FIRST.replace("create 0", "create 7");
    folder.write("inner", &no_such_port);
    for (commands, message) in [
        (no_such_port.clone(), &["rules, line 1", "Invalid port 7"][..]),
        (format!("start\n{delay}{no_such_port}"), &["rules, line 2002", "Invalid port 7"]),
        (format!("start\n{delay}stop\nload inner"), &["inner, line 1", "Invalid port 7"]),
        (format!("start tx_first\n{delay}stop\nload inner"), &["inner, line 1"]),
        ("start\nport stop all".into(), &["rules, line 2", "remove port 0 from forwarding"]),
        ("port close all".into(), &["Cannot close started device"]),
    ] {
        folder.write("rules", commands);
        let flags = "--duration=100ms --cmdline-file-noecho=rules --json=out.json";
        folder.run(&format!("{FILE_TO_FILE} -- {flags}")).failed(1, message);
        let report = folder.json("out.json");
        assert!(
            report["ports"][0]["rx"]["packets"] == 0 && report["error"].is_string(),
            "{report:#}"
        );
    }
    folder.write("rules", "port stop all");
    folder
        .run(&format!("{FILE_TO_FILE} -- --duration=100ms --cmdline-file=rules"))
        .failed(2, &["nothing would be forwarded", "port start all"]);

    folder.write("rules", format!("{no_such_port}\nset fwd mac"));
    folder
        .run_with_input(&format!("{FILE_TO_FILE} -- -i --cmdline-file=rules"), "")
        .printed(&["Invalid port 7", "Set mac packet forwarding mode"]);
}

#[test]
fn a_rule_after_start_applies_from_the_first_packet_and_the_mode_does_not() {
    let (folder, input) = (Folder::with_input(&sequence(10, 60)), sequence(10, 60));
    let delay = "set verbose 0\n".repeat(2000);
    folder.write("rules", format!("start\n{delay}set fwd rxonly\n{DROP_FIRST}"));
    folder.forward(FILE_TO_FILE, "--cmdline-file=rules");
    assert!(folder.frames("out.pcap") == input[1..]);
}

#[test]
fn first_bursts_are_sent_by_a_start_that_the_file_stops_again() {
    let folder = Folder::new();
    folder.write("rules", "start tx_first 2\nstop\nstart");
    folder.run("--vdev net_pcap0,tx_pcap=out.pcap -- --cmdline-file=rules").succeeded();
    assert_eq!(folder.frames("out.pcap").len(), 64);
}

#[test]
fn a_pipe_that_is_loaded_is_both_checked_and_run() {
    let (folder, input) = (Folder::with_input(&sequence(10, 60)), sequence(10, 60));
    folder.write("rules", "load /dev/stdin");
    folder.run_with_input(
        &format!("{FILE_TO_FILE} -- --exit-on-eof --cmdline-file=rules"),
        DROP_FIRST,
    );
    assert!(folder.frames("out.pcap") == input[1..]);
}

#[test]
fn files_that_load_each_other_many_times_are_checked_once() {
    let folder = Folder::new();
    (0..15)
        .for_each(|nth| folder.write(&nth.to_string(), format!("load {}\n", nth + 1).repeat(50)));
    folder.write("15", "quit");
    folder.run("--vdev net_null0 -- --cmdline-file=0").succeeded();
}

#[test]
fn characters_that_only_look_right_are_named() {
    let folder = Folder::new();
    let without_a_mark: Vec<_> = "start".encode_utf16().flat_map(u16::to_le_bytes).collect();
    for (commands, cause) in [
        ("set portlist 0\u{2013}1".as_bytes(), "U+2013"),
        ("set fwd \u{201c}mac\u{201d}".as_bytes(), "U+201C"),
        ("set fwd mac\u{200b}".as_bytes(), "U+200B"),
        (b"set\xa0fwd mac", "not UTF-8"),
        (&without_a_mark, "UTF-16"),
    ] {
        folder.write("rules", commands);
        folder.run("--vdev net_null0 -- --cmdline-file=rules").failed(2, &["line 1", cause]);
    }
    folder.write("rules", b"# caf\xe9\n\tset\xc2\xa0fwd \t mac \xc2\xa0");
    folder.run("--vdev net_null0 -- --cmdline-file=rules").printed(&["Set mac packet"]);
}

#[test]
fn a_port_that_fails_as_the_prompt_closes_it_fails_the_run() {
    let folder = Folder::new();
    let commands = "set fwd txonly\nstart tx_first 100\nstop\nport stop all\nport close all\n";
    fs::write(folder.path("rules"), commands).unwrap();
    let script = format!(
        "ulimit -f 64; exec {TESTPMD} --vdev net_pcap0,tx_pcap=out.pcap -- -i --cmdline-file=rules"
    );
    folder.write("run.sh", script);
    folder.spawn_program("sh", "run.sh").close_stdin().wait().failed(1, &["out.pcap"]);
}
