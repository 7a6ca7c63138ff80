//! Several forwards on one port: who gets each packet, in what form, and how it is counted.

use std::collections::HashMap;

use pollmode_testbed::frames::{self, Frame, sequence};
use pollmode_testbed::host::program;
use pollmode_testbed::tunnels::{inner, wrapped};
use pollmode_testbed::{capture, eventually, require};
use serde_json::{Value, json};

use super::Cables;
use crate::process::Folder;

const FILES: &str = "ports.in = { driver = 'pcap', rx_pcap = 'in.pcap' }
    ports.a = { driver = 'pcap', tx_pcap = 'a.pcap' }
    ports.b = { driver = 'pcap', tx_pcap = 'b.pcap' }";

fn udp(from: u16, to: u16, len: usize) -> Frame {
    let mut frame = Vec::new();
    let headers = frames::ethernet().ipv4([10, 0, 0, 1], [10, 0, 0, 2], 64).udp(from, to);
    headers.write(&mut frame, &vec![7; len - 42]).unwrap();
    frame
}

fn reply(frame: &Frame) -> Frame {
    let mut frame = frame.clone();
    frame[26..34].rotate_left(4);
    frame[34..38].rotate_left(2);
    frame
}

/// Has the forwards, one on each line, read `frames`. Returns the statistics once all are counted.
fn forward(frames: &[Frame], forwards: &str, handled: usize) -> (Folder, Value) {
    let folder = Folder::with_input(frames);
    let tables: Vec<_> = forwards
        .lines()
        .enumerate()
        .map(|(nth, keys)| format!("{{ name = 'f{nth}', from = 'in', {keys} }}"))
        .collect();
    let running = folder.deploy(&format!("{FILES}\nforward = [{}]", tables.join(",")));
    let mut stats = Value::Null;
    eventually("all is counted", || {
        stats = folder.stats();
        let ended =
            ["sent", "dropped", "consumed"].iter().flat_map(|key| column(&stats, key)).sum::<u64>();
        ended + stats["ports"][0]["unmatched"].as_u64().unwrap() == handled as u64
    });
    running.terminate();
    (folder, stats)
}

fn column(stats: &Value, key: &str) -> Vec<u64> {
    stats["forwards"]
        .as_array()
        .unwrap()
        .iter()
        .map(|forward| forward[key].as_u64().unwrap())
        .collect()
}

#[test]
fn the_first_match_takes_a_packet_and_a_copy_leaves_it_to_the_next() {
    let frames: Vec<_> = (0..1000).map(|nth| udp(nth, 1 + nth % 5, 60)).collect();
    let forwards = "match = 'udp dst portrange 1-2', copy = true, to = 'a'
        match = 'eth / ipv4 / udp dst is 2', to = 'b'
        match = 'udp dst port 4', mode = 'rxonly'
        match = 'udp dst portrange 2-4', to = 'b'";
    let (folder, stats) = forward(&frames, forwards, 1200);
    let to = |ports: &[u8]| {
        frames.iter().filter(|frame| ports.contains(&frame[37])).cloned().collect::<Vec<_>>()
    };
    assert!(folder.frames("a.pcap") == to(&[1, 2]));
    assert!(folder.frames("b.pcap") == to(&[2, 3]), "two forwards to one output keep the order");
    assert_eq!(
        [column(&stats, "received"), column(&stats, "sent")],
        [[400, 200, 200, 200], [400, 200, 0, 200]]
    );
    assert_eq!(stats["ports"][0]["unmatched"], 200);
    assert_eq!(
        stats["forwards"][3]["outputs"],
        json!([{ "port": "b", "state": "active", "sent": 200, "dropped": 0 }])
    );
    folder.pollmode("check main.toml").wait().printed(&[
        "f0: copies `udp dst portrange 1-2`",
        "counted as unmatched",
        "-> b:0 (io, for `f1`; `f3`)",
    ]);
}

#[test]
fn the_longest_burst_can_go_to_one_output_many_times() {
    let (frames, folder) = (sequence(3000, 60), Folder::with_input(&sequence(3000, 60)));
    let copies: Vec<_> = (0..9)
        .map(|nth| format!("{{ name = 'f{nth}', from = 'in', to = 'a', copy = true }}"))
        .collect();
    let (ports, _) = FILES.rsplit_once('\n').unwrap();
    folder.write(
        "main.toml",
        format!(
            "exit_on_eof = true\nworkers.burst = 512\n{ports}\nforward = [{}]",
            copies.join(",")
        ),
    );
    folder.pollmode("run main.toml").wait().printed(&[]);
    assert!(folder.frames("a.pcap").iter().eq(frames.iter().flat_map(|frame| [frame; 9])));
}

#[test]
fn sampling_keeps_whole_connections_and_spreads_them_evenly() {
    let frames: Vec<_> = (0..4000)
        .map(|nth| udp(1000 + nth, 80, 60))
        .flat_map(|frame| [reply(&frame), frame])
        .collect();
    let (folder, stats) = forward(&frames, "sample = 10, to = ['a', 'b']", 8000);
    let parts = ["a.pcap", "b.pcap"].map(|name| folder.frames(name));
    for part in &parts {
        assert!(
            part.len().abs_diff(400) < 90 && part.chunks(2).all(|pair| pair[0] == reply(&pair[1]))
        );
    }
    assert_eq!(
        stats["forwards"][0]["discards"],
        json!({ "not_sampled": 8000 - parts.concat().len() })
    );
}

#[test]
fn each_forward_changes_only_its_own_packets() {
    let (bare, long) = (inner(7, &[3; 30]), udp(1, 2, 5000));
    let tagged = |frame: &Frame, id| [&frame[..12], &[0x81, 0, 0, id], &frame[12..]].concat();
    let frames = [
        wrapped("vxlan", &tagged(&bare, 5)),
        wrapped("gre", &bare),
        tagged(&bare, 6),
        long.clone(),
    ];
    let forwards = "copy = true, truncate = 100, to = 'a'
        decapsulate = true, pop_vlan = true, push_vlan = 9, to = 'b'";
    let (folder, _) = forward(&frames, forwards, 8);
    assert!(folder.frames("b.pcap") == [&bare, &bare, &bare, &long].map(|frame| tagged(frame, 9)));
    assert!(
        folder
            .frames("a.pcap")
            .iter()
            .eq(frames.iter().map(|frame| &frame[..frame.len().min(100)]))
    );
    let file = std::fs::read(folder.path("a.pcap")).unwrap();
    assert_eq!(
        file[file.len() - 104..][..4],
        5000_u32.to_ne_bytes(),
        "the file has the length on the wire"
    );
}

#[test]
fn decapsulated_packets_are_spread_by_their_own_connections() {
    let frames: Vec<_> = (0..500).map(|port| wrapped("gtp", &inner(port, &[0; 10]))).collect();
    let (folder, _) = forward(&frames, "decapsulate = true, to = ['a', 'b']", 500);
    assert!(folder.frames("a.pcap").len().abs_diff(250) < 50);
}

#[test]
fn forwards_that_share_a_full_output_count_their_own_drops() {
    let folder = Folder::new();
    let running = folder.deploy(
        "ports.in = { driver = 'null' }
         ports.out = { driver = 'ring' }
         forward = [{ name = 'never', from = 'in', match = 'tcp', to = 'out' }, { name = 'all', from = 'in', to = 'out' }]",
    );
    eventually("the ring is full", || folder.count("/forwards/1/dropped") > 10_000);
    let stats = folder.stats();
    let [received, sent, dropped] = ["received", "sent", "dropped"].map(|key| column(&stats, key));
    assert_eq!([received[0], sent[0], dropped[0]], [0; 3]);
    assert_eq!([received[1], sent[1]], [sent[1] + dropped[1], folder.count("/ports/1/tx/packets")]);
    running.terminate();
}

#[test]
fn matches_reload_under_traffic_and_a_wire_gets_truncated_frames() {
    let (mut cables, folder) = (require!(Cables::new(&["in", "a", "b"])), Folder::new());
    let text = |limit: u16| {
        let ports = ["in", "a", "b"]
            .map(|name| format!("ports.{name} = {{ driver = 'af_packet', iface = '{name}' }}\n"));
        format!(
            "{}forward = [{{ from = 'in', to = 'a', truncate = 64, match = 'udp[2:2] < {limit}' }}, {{ from = 'in', to = 'b' }}]",
            ports.concat()
        )
    };
    let running = folder.deploy(&text(0x100));
    let (mut sent, mut outputs) = (0, HashMap::new());
    for limit in 1..20 {
        folder.write("main.toml", text(limit));
        let mut reload = folder.pollmode("reload");
        let mut has_reloaded = false;
        while !has_reloaded {
            has_reloaded = reload.has_ended();
            cables.send(0, &(0..20).map(|port| udp(1, port, 200)).collect::<Vec<_>>());
            sent += 20;
            outputs.clear();
            eventually("all have come", || {
                for (output, len) in [(1, 64), (2, 200)] {
                    for frame in cables.poll(output) {
                        assert!(
                            frame.len() == len
                                && outputs.insert(u16::from(frame[37]), output).is_none()
                        );
                    }
                }
                outputs.len() == 20
            });
        }
        reload.wait().printed(&[]);
        assert!(outputs.iter().all(|(&port, &output)| (port < limit) == (output == 1)), "{limit}");
    }
    assert_eq!(column(&folder.stats(), "sent").iter().sum::<u64>(), sent);
    running.terminate();
}

#[test]
fn keys_that_cannot_work_are_refused() {
    let folder = Folder::new();
    let many: Vec<_> = (0..251)
        .map(|nth| format!("{{ name = 'f{nth}', from = 'a', to = 'b', copy = true }}"))
        .collect();
    for (forwards, message) in [
        (
            "{ from = 'a', to = 'b', sample = 2 }, { from = 'a', to = 'a' }",
            "an earlier forward takes all",
        ),
        (
            "{ from = 'a', to = 'b', bidirectional = true, push_vlan = 2 }",
            "a forward for each direction",
        ),
        ("{ from = 'a', to = ['a', 'b'], bidirectional = true, match = 'tcp' }", "both directions"),
        (
            "{ from = 'a', to = 'a' }, { to = 'b', mode = 'txonly', match = 'tcp' }",
            "receives nothing",
        ),
        ("{ from = 'a', to = 'b', truncate = 13 }", "14 to"),
        (&many.join(","), "of 250 forwards"),
    ] {
        folder.write(
            "main.toml",
            format!("ports.a.driver = 'null'\nports.b.driver = 'null'\nforward = [{forwards}]"),
        );
        folder.pollmode("check main.toml").wait().failed(2, &[message]);
    }
}

#[test]
fn a_match_counts_a_packet_once_however_many_outputs_get_it() {
    let (_, stats) = forward(
        &vec![udp(1, 53, 60); 80],
        "match = 'port 53', to = ['a', 'b'], spread = 'copy'",
        160,
    );
    assert_eq!([column(&stats, "matched"), column(&stats, "received")], [[80], [160]]);
}

#[test]
fn a_packet_on_which_libpcaps_protochain_stands_still_does_not_hang_the_worker() {
    let mut endless = udp(0x3303, 0, 76);
    endless[23] = 51;
    endless[36..].fill(0);
    let (folder, _) =
        forward(&[endless, udp(1, 2, 60)], "match = 'ip protochain 17', to = 'a'\nto = 'b'", 2);
    assert!(folder.frames("a.pcap") == [udp(1, 2, 60)]);
}

#[test]
fn a_tunnel_is_taken_off_a_packet_that_a_capture_has_truncated() {
    require!(program("tshark"));
    let (inner, folder) = (inner(9, &[5; 200]), Folder::new());
    capture::write(folder.path("whole.pcap"), &[wrapped("vxlan", &inner)]);
    folder.spawn_program("editcap", "-F pcap -s 128 whole.pcap in.pcap").wait().printed(&[]);
    let forward =
        "forward = [{ from = 'in', to = ['a', 'b'], spread = 'copy', decapsulate = true }]";
    folder.write("main.toml", format!("exit_on_eof = true\n{FILES}\n{forward}"));
    folder.pollmode("run main.toml").wait().printed(&[]);
    let lengths = folder.spawn_program(
        "tshark",
        "-r a.pcap -T fields -e frame.len -e frame.cap_len -e tcp.srcport",
    );
    assert_eq!(lengths.wait().stdout, format!("{}\t78\t9\n", inner.len()));
}
