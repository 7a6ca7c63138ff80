//! How testpmd waits with a file's packets, and how a run with `--exit-on-eof` ends.

use std::fs::{self, File};
use std::io::Write;
use std::thread::sleep;
use std::time::Duration;

use pollmode_testbed::capture::{self, Dialect};
use pollmode_testbed::frames::{Frame, numbered, queue_of, sequence, serial};
use pollmode_testbed::host::run;
use pollmode_testbed::network::{isolate, veth};
use pollmode_testbed::{eventually, require};
use serde_json::Value;

use crate::process::{FILE_TO_FILE, Folder, Running};

const TO_INTERFACE: &str = "--vdev net_pcap0,rx_pcap=in.pcap --vdev net_af_packet1,iface=near";

fn sorted(mut frames: Vec<Frame>) -> Vec<Frame> {
    frames.sort_by_key(|frame| serial(frame));
    frames
}

/// What the streams that send on `port` say that they sent and dropped, which must be what the port says.
#[track_caller]
fn sent_and_dropped(stats: &Value, port: usize) -> [u64; 2] {
    let streams = stats["streams"].as_array().unwrap().iter();
    let streams = streams.filter(|stream| stream["tx"]["port"] == port);
    let sum = |key| streams.clone().map(|stream| stream[key].as_u64().unwrap()).sum::<u64>();
    let by_port =
        ["packets", "dropped"].map(|key| stats["ports"][port]["tx"][key].as_u64().unwrap());
    assert_eq!([sum("sent"), sum("dropped")], by_port, "{stats:#}");
    by_port
}

fn count(running: &mut Running, label: &str) -> u64 {
    let text = running.ask("show port stats 0");
    text.split_once(label).unwrap().1.split_whitespace().next().unwrap().parse().unwrap()
}

#[test]
fn a_pipe_with_a_reader_is_waited_for_beyond_the_limit() {
    let frames = sequence(20_000, 200);
    let folder = Folder::with_input(&frames);
    run(&format!("mkfifo {}", folder.path("out.pcap").display()));
    let running = folder.spawn(&format!("{FILE_TO_FILE} -- --exit-on-eof"));
    let mut pipe = File::open(folder.path("out.pcap")).unwrap();
    sleep(Duration::from_secs(7));
    let mut file = Vec::new();
    std::io::Read::read_to_end(&mut pipe, &mut file).unwrap();
    running.wait().succeeded();
    assert!(capture::decode(&file).into_iter().map(|(_, frame)| frame).eq(frames));
}

#[test]
fn every_receive_queue_is_polled_however_few_transmit_queues_there_are() {
    let frames = sequence(5000, 60);
    let folder = Folder::with_input(&frames);
    for flags in ["--rxq=4", "--rxq=4 --txq=1 --forward-mode=csum", "--rxq=5 --txq=2"] {
        let ended = folder.forward(FILE_TO_FILE, &format!("{flags} --json=stats.json"));
        assert!(
            ended.stderr.is_empty() && ended.stdout.contains("in software, on ip\n"),
            "{ended:?}"
        );
        assert_eq!(sent_and_dropped(&folder.json("stats.json"), 0), [5000, 0], "{flags}");
        assert_eq!(folder.frames("out.pcap").len(), 5000);
    }
    assert!(sorted(folder.frames("out.pcap")) == frames);
    let ended = folder.forward(FILE_TO_FILE, "--rxq=4 --forward-mode=rxonly");
    assert_eq!((ended.last("RX-total:"), ended.last("RX-dropped:")), (5000, 0));
}

#[test]
fn a_file_waits_for_a_stopped_queue_and_through_a_stop_and_a_start() {
    let frames = sequence(10_000, 60);
    let for_queue_0 = frames.iter().filter(|frame| queue_of(frame, 2) == 0).count() as u64;
    for side in ["rxq", "txq"] {
        let folder = Folder::with_input(&frames);
        let mut running = folder.prompt(&format!("{FILE_TO_FILE} -- -i --rxq=2 --txq=2"));
        running.ask(&format!("port 0 {side} 1 stop"));
        for _ in 0..2 {
            running.ask("start");
            eventually("the other queue moves", || count(&mut running, "TX-packets:") > 0);
            sleep(Duration::from_millis(300));
            running.ask("stop");
        }
        assert!(count(&mut running, "TX-packets:") < for_queue_0);
        running.ask(&format!("port 0 {side} 1 start"));
        running.ask("start");
        eventually("all is forwarded", || count(&mut running, "TX-packets:") == 10_000);
        running.close_stdin().wait().succeeded();
        assert!(sorted(folder.frames("out.pcap")) == frames, "{side}");
    }
}

#[test]
fn what_is_sent_to_a_stopped_queue_counts_as_stopped() {
    let folder = Folder::new();
    let mut running = folder.prompt("--vdev net_null0 -- -i --json=stats.json");
    // A stream whose queue is stopped before `start` does not run, as in DPDK.
    running.ask("start");
    running.ask("port 0 txq 0 stop");
    let sent = count(&mut running, "TX-packets:");
    eventually("more are received", || count(&mut running, "RX-packets:") > sent + 1000);
    running.close_stdin().wait().succeeded();
    let port = &folder.json("stats.json")["ports"][0];
    assert_eq!(port["tx"]["packets"], sent);
    assert_eq!(port["tx"]["drops"]["stopped"], port["rx"]["packets"].as_u64().unwrap() - sent);
    assert_eq!(port["tx"]["drops"]["queue_full"], 0);
}

#[test]
fn a_queue_that_stays_stopped_fails_the_run() {
    let folder = Folder::with_input(&sequence(100, 60));
    folder.write("commands", "port 0 rxq 1 stop\n");
    folder
        .run(&format!("{FILE_TO_FILE} -- --rxq=2 --txq=2 --exit-on-eof --cmdline-file=commands"))
        .failed(1, &["receive queue 1 of port 0 is started"]);
}

#[test]
fn a_link_that_stays_down_loses_its_share_and_fails_the_run() {
    require!(isolate());
    veth("near", "far");
    run("ip link set far down");
    let folder = Folder::with_input(&sequence(1000, 60));
    let flags = "--exit-on-eof --eof-linger=0 --disable-link-check --json=stats.json --rxq=2";
    folder
        .run(&format!("{TO_INTERFACE} -- {flags}"))
        .failed(1, &["net_af_packet1 could not send 1000 of the input's packets (link_down)"]);
    assert_eq!(sent_and_dropped(&folder.json("stats.json"), 1), [0, 1000]);

    folder
        .run(&format!("{TO_INTERFACE} -- {flags} --duration=500ms"))
        .failed(1, &["net_af_packet1 could not send"]);
}

#[test]
fn a_link_that_comes_up_in_time_loses_nothing() {
    require!(isolate());
    veth("near", "far");
    run("ip link set far down");
    let folder = Folder::with_input(&sequence(1000, 60));
    let flags = "--exit-on-eof --eof-linger=0 --disable-link-check --json=stats.json";
    let running =
        folder.spawn(&format!("{TO_INTERFACE} -- {flags}")).until_it_prints("packet forwarding -");
    sleep(Duration::from_millis(1200));
    run("ip link set far up");
    running.wait().succeeded();
    assert_eq!(sent_and_dropped(&folder.json("stats.json"), 1), [1000, 0]);
}

#[test]
fn a_pipe_is_not_read_for_ever_once_its_only_output_is_given_up() {
    require!(isolate());
    veth("near", "far");
    run("ip link set far down");
    let folder = Folder::new();
    run(&format!("mkfifo {}", folder.path("in.pcap").display()));
    let running = folder.spawn(&format!("{TO_INTERFACE} -- --exit-on-eof --disable-link-check"));
    let mut pipe = File::create(folder.path("in.pcap")).unwrap();
    pipe.write_all(&Dialect::USUAL.encode(&sequence(10, 60))).unwrap();
    running.wait().failed(1, &["could not send 10 of the input's packets"]);
}

#[test]
fn a_packet_that_the_device_refuses_is_a_loss_and_one_that_a_rule_drops_is_none() {
    require!(isolate());
    veth("near", "far");
    let folder = Folder::with_input(&[sequence(99, 60), vec![numbered(99, 3000)]].concat());
    for queues in ["", "--rxq=3"] {
        folder
            .run(&format!(
                "{TO_INTERFACE} -- --exit-on-eof --eof-linger=0 --json=stats.json {queues}"
            ))
            .failed(1, &["could not send 1 of the input's packets (oversize); raise its MTU"]);
        assert_eq!(sent_and_dropped(&folder.json("stats.json"), 1), [99, 1]);
    }
    folder.write("commands", "flow create 0 ingress pattern eth / end actions drop / end\n");
    let ended = folder.forward(TO_INTERFACE, "--eof-linger=0 --cmdline-file=commands");
    assert_eq!(ended.last("rx_rule="), 100);
}

#[test]
fn replies_get_time_to_come_back() {
    require!(isolate());
    veth("near", "far");
    let folder = Folder::with_input(&sequence(1, 60));
    let devices = format!("{FILE_TO_FILE} --vdev net_af_packet1,iface=near");
    // The time that the run must linger for, and how late the reply is.
    for (flag, delay) in [("", 100), ("--eof-linger=4s", 1500)] {
        let mut far = pollmode::App::new();
        far.port("net_af_packet0,iface=far").unwrap();
        far.stage(move |burst, worker| {
            sleep(Duration::from_millis(delay));
            burst.drain().for_each(|packet| worker.reply(packet));
        });
        let _far = far.start().unwrap();
        fs::remove_file(folder.path("out.pcap")).ok();
        folder.forward(&devices, flag);
        assert_eq!(folder.frames("out.pcap"), sequence(1, 60), "{flag}");
    }
    folder.run(&format!("{devices} -- --eof-linger=1s")).failed(2, &["--exit-on-eof"]);
}

#[test]
fn a_peer_that_pauses_is_waited_for_and_one_that_leaves_fails_the_run() {
    let frames = sequence(100, 60);
    let memif = "net_memif0,socket=socket,socket-abstract=no";
    for (ours, theirs) in [
        (memif.to_owned(), format!("{memif},role=server")),
        (format!("{memif},zero-copy=yes"), format!("{memif},role=server")),
        ("net_virtio_user0,path=socket".to_owned(), "net_vhost0,iface=socket".to_owned()),
    ] {
        for stays in [true, false] {
            let folder = Folder::with_input(&frames);
            let mut peer = folder.prompt(&format!(
                "--vdev {theirs} -- -i --forward-mode=rxonly --disable-link-check"
            ));
            let mut running = folder
                .spawn(&format!(
                    "--vdev net_pcap0,rx_pcap=in.pcap --vdev {ours} -- --exit-on-eof --eof-linger=0 --stats-period=1"
                ))
                .until_it_prints("TX-packets: 100");
            sleep(Duration::from_millis(500));
            assert!(!running.has_ended(), "{ours}");
            if stays {
                peer.ask("start");
                running.wait().succeeded();
                eventually("the peer has all", || count(&mut peer, "RX-packets:") == 100);
            } else {
                drop(peer);
                running.wait().failed(1, &["ended before its peer took up to 100 of the input's"]);
            }
        }
    }
}

#[test]
fn a_mode_that_generates_ends_with_its_file() {
    let folder = Folder::with_input(&sequence(100, 60));
    let devices = "--vdev net_pcap0,rx_pcap=in.pcap --vdev net_null1,no-rx=1";
    assert_eq!(folder.forward(devices, "--forward-mode=flowgen").last("RX-total:"), 100);
}
