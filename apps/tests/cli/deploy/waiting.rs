//! A file waits for each of its outputs, through reloads too.

use std::fs::File;
use std::io::Read;
use std::thread::sleep;
use std::time::Duration;

use pollmode_testbed::frames::{Frame, sequence, serial};
use pollmode_testbed::host::run;
use pollmode_testbed::network::{isolate, veth};
use pollmode_testbed::{capture, eventually, require};

use crate::process::Folder;

const PORTS: &str = "
    ports.file = { driver = 'pcap', rx_pcap = 'in.pcap' }
    ports.slow = { driver = 'pcap', tx_pcap = 'slow.pcap' }
    ports.fast = { driver = 'pcap', tx_pcap = 'fast.pcap' }
";

fn copying(root: &str) -> String {
    format!("{root}{PORTS}forward = [{{ from = 'file', to = ['slow', 'fast'], spread = 'copy' }}]")
}

/// A folder with `frames` as its input, and the reading end of the pipe `slow.pcap`.
fn with_pipe(frames: &[Frame]) -> (Folder, File) {
    let folder = Folder::with_input(frames);
    run(&format!("mkfifo {}", folder.path("slow.pcap").display()));
    let flags = rustix::fs::OFlags::NONBLOCK;
    let pipe =
        rustix::fs::open(folder.path("slow.pcap"), flags, rustix::fs::Mode::empty()).unwrap();
    rustix::fs::fcntl_setfl(&pipe, rustix::fs::OFlags::empty()).unwrap();
    (folder, pipe.into())
}

fn read_all(mut pipe: File) -> Vec<Frame> {
    let mut file = Vec::new();
    pipe.read_to_end(&mut file).unwrap();
    capture::decode(&file).into_iter().map(|(_, frame)| frame).collect()
}

#[test]
fn one_of_several_outputs_may_pause_beyond_every_limit() {
    let frames = sequence(20_000, 200);
    let (folder, pipe) = with_pipe(&frames);
    let running = folder.deploy(&copying("exit_on_eof = true"));
    sleep(Duration::from_secs(12));
    assert!(read_all(pipe) == frames);
    running.wait().printed(&[]);
    assert!(folder.frames("fast.pcap") == frames);
}

#[test]
fn a_reload_keeps_the_packets_that_wait() {
    let frames = sequence(20_000, 200);
    let (folder, pipe) = with_pipe(&frames);
    let running = folder.deploy(&copying("exit_on_eof = true"));
    for burst in [64, 8, 32] {
        eventually("some wait", || {
            folder.count("/ports/0/rx/packets") > folder.count("/ports/1/tx/packets")
        });
        folder
            .reload(&copying(&format!("exit_on_eof = true\nworkers.burst = {burst}")))
            .printed(&["the workers have restarted"]);
    }
    assert!(read_all(pipe) == frames);
    running.wait().printed(&[]);
    assert!(folder.frames("fast.pcap") == frames);
}

#[test]
fn a_reload_that_restarts_every_port_keeps_what_is_in_a_ring() {
    let frames = sequence(20_000, 200);
    let (folder, pipe) = with_pipe(&frames);
    let file = |buffers| {
        format!(
            "exit_on_eof = true
            memory.buffers = {buffers}
            ports.file = {{ driver = 'pcap', rx_pcap = 'in.pcap' }}
            ports.ring = {{ driver = 'ring' }}
            ports.slow = {{ driver = 'pcap', tx_pcap = 'slow.pcap' }}
            forward = [{{ from = 'file', to = 'ring' }}, {{ from = 'ring', to = 'slow' }}]"
        )
    };
    let running = folder.deploy(&file(4000));
    eventually("the ring is full", || {
        folder.count("/ports/1/tx/packets") == folder.count("/ports/1/rx/packets") + 1024
    });
    folder.reload(&file(5000)).printed(&["port `ring` has restarted"]);
    assert!(read_all(pipe) == frames);
    running.wait().printed(&[]);
}

#[test]
fn a_reload_that_replaces_a_dead_output_sends_the_waiting_packets_to_the_new_one() {
    require!(isolate());
    veth("near", "far");
    run("ip link set far down");
    let frames = sequence(5000, 60);
    let folder = Folder::with_input(&frames);
    let file = |queues, output: &str, keys: &str| {
        format!(
            "ports.file = {{ driver = 'pcap', rx_pcap = 'in.pcap', queues = {queues} }}
            ports.{output} = {{ {keys} }}
            forward = [{{ name = 'all', from = 'file', to = '{output}' }}]"
        )
    };
    let running = folder.deploy(&file(4, "dead", "driver = 'af_packet', iface = 'near'"));
    eventually("some wait", || folder.count("/forwards/0/received") > 0);
    folder.reload(&file(2, "disk", "driver = 'pcap', tx_pcap = 'out.pcap'")).printed(&[]);
    eventually("all are sent", || folder.count("/forwards/0/sent") == 5000);
    assert_eq!(folder.count("/forwards/0/received"), 5000);
    running.terminate();
    let mut written = folder.frames("out.pcap");
    written.sort_by_key(|frame| serial(frame));
    assert!(written == frames);
}

#[test]
fn only_the_output_whose_link_stays_down_loses_its_share() {
    require!(isolate());
    veth("near", "far");
    run("ip link set far down");
    let frames = sequence(3000, 60);
    let folder = Folder::with_input(&frames);
    let dead = "driver = 'af_packet', iface = 'near'";
    let file =
        copying("exit_on_eof = true").replace("driver = 'pcap', tx_pcap = 'slow.pcap'", dead);
    folder
        .deploy(&file)
        .wait()
        .failed(1, &["could not send 3000 of the input's packets (link_down)"]);
    assert!(folder.frames("fast.pcap") == frames);
}

#[test]
fn the_linger_is_a_time_that_goes_with_exit_on_eof() {
    let folder = Folder::with_input(&sequence(10, 60));
    for (root, message) in [
        ("eof_linger = '1s'", "add `exit_on_eof = true`"),
        ("exit_on_eof = true\neof_linger = 'long'", "a time, such as"),
    ] {
        folder.write("main.toml", copying(root));
        folder.pollmode("check main.toml").wait().failed(2, &[message]);
    }
    let running = folder.deploy(&copying("exit_on_eof = true\neof_linger = '1h'"));
    eventually("all are sent", || folder.count("/forwards/0/sent") == 20);
    sleep(Duration::from_millis(500));
    assert_eq!(folder.count("/forwards/0/sent"), 20);
    running.terminate();
}

#[test]
fn a_loss_is_reported_although_a_reload_has_removed_its_port() {
    require!(isolate());
    veth("near", "far");
    let folder = Folder::with_input(&sequence(10, 3000));
    let file = |linger, output: &str, keys: &str| {
        format!(
            "exit_on_eof = true
            eof_linger = '{linger}'
            ports.file = {{ driver = 'pcap', rx_pcap = 'in.pcap' }}
            ports.{output} = {{ {keys} }}
            forward = [{{ from = 'file', to = '{output}' }}]"
        )
    };
    let running = folder.deploy(&file("1h", "small", "driver = 'af_packet', iface = 'near'"));
    eventually("all are dropped", || folder.count("/forwards/0/dropped") == 10);
    folder.reload(&file("1h", "disk", "driver = 'pcap', tx_pcap = 'out.pcap'")).printed(&[]);
    folder.reload(&file("1s", "disk", "driver = 'pcap', tx_pcap = 'out.pcap'"));
    running.wait().failed(1, &["could not send 10 of the input's packets (oversize)"]);
}

#[test]
fn a_ring_that_no_file_feeds_does_not_keep_the_run_going() {
    let frames = sequence(5000, 60);
    let folder = Folder::with_input(&frames);
    folder
        .deploy(
            "exit_on_eof = true
            ports.file = { driver = 'pcap', rx_pcap = 'in.pcap', tx_pcap = 'out.pcap' }
            ports.live = { driver = 'null' }
            ports.ring = { driver = 'ring' }
            ports.first = { driver = 'ring' }
            ports.near = { driver = 'ring', nodeaction = 'cable:0:CREATE' }
            ports.far = { driver = 'ring', nodeaction = 'cable:0:ATTACH' }
            forward = [
                { from = 'file', to = 'first' },
                { from = 'first', to = 'near' },
                { from = 'far', to = 'file' },
                { from = 'live', to = 'ring', bidirectional = true },
            ]",
        )
        .wait()
        .printed(&[]);
    assert!(folder.frames("out.pcap") == frames);
}

#[test]
fn live_traffic_that_keeps_a_files_output_full_does_not_keep_the_run_going() {
    let frames = sequence(10, 100);
    let (folder, mut pipe) = with_pipe(&frames);
    let running = folder.deploy(
        "exit_on_eof = true
        ports.file = { driver = 'pcap', rx_pcap = 'in.pcap' }
        ports.live = { driver = 'null' }
        ports.slow = { driver = 'pcap', tx_pcap = 'slow.pcap' }
        forward = [{ from = 'file', to = 'slow' }, { from = 'live', to = 'slow' }]",
    );
    let mut file = Vec::new();
    while pipe.by_ref().take(1 << 16).read_to_end(&mut file).unwrap() > 0 {
        assert!(file.len() < 200 << 20, "the run does not end");
        sleep(Duration::from_millis(5));
    }
    running.wait().printed(&[]);
    let written = capture::decode(&file).into_iter().map(|(_, frame)| frame);
    assert!(written.filter(|frame| frame.len() == 100).eq(frames));
}

#[test]
fn a_reload_keeps_what_waits_for_one_member_of_a_broadcast() {
    let frames = sequence(20_000, 200);
    for members in [["slow", "fast"], ["fast", "slow"]] {
        let (folder, pipe) = with_pipe(&frames);
        let file = |delay| {
            format!(
                "{PORTS}ports.bond = {{ driver = 'bonding', member = {members:?}, mode = 'broadcast', up_delay = {delay} }}
                 forward = [{{ from = 'file', to = 'bond' }}]"
            )
        };
        let running = folder.deploy(&file(0));
        let sent_by = |name| {
            let nth = members.iter().position(|&member| member == name).unwrap();
            folder.count(&format!("/ports/1/members/{nth}/tx_packets"))
        };
        for delay in [1, 2] {
            eventually("one lags", || sent_by("fast") > sent_by("slow"));
            folder.reload(&file(delay)).printed(&["has restarted"]);
        }
        let reader = std::thread::spawn(|| read_all(pipe));
        eventually("both have all", || members.map(sent_by) == [20_000; 2]);
        assert_eq!(folder.count("/ports/1/tx/packets"), 20_000, "{members:?}");
        running.terminate();
        assert!(reader.join().unwrap() == frames && folder.frames("fast.pcap") == frames);
    }
}
