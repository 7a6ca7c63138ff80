//! The prompt's commands, through a pipe, and what they do to packets.

use etherparse::SlicedPacket;
use pollmode_testbed::eventually;
use pollmode_testbed::frames::{self, Frame, addressed, ethernet, numbered, sequence, tagged};

use crate::process::{FILE_TO_FILE, Folder, Running};

pub const SILENT: &str = "--no-huge --vdev net_null0,no-rx=1 --vdev net_null1,no-rx=1";

fn number_after(text: &str, label: &str) -> u64 {
    let rest = text.split(label).nth(1).unwrap_or_else(|| panic!("no {label} in {text}"));
    rest.split_whitespace().next().unwrap().parse().unwrap()
}

/// Runs `commands`, forwards until port 0 has received or dropped `count` frames, and stops.
fn forward(running: &mut Running, commands: &str, count: usize) -> String {
    let mut replies: String = commands.lines().map(|command| running.ask(command.trim())).collect();
    assert!(!replies.contains('^') && !replies.contains("Error"), "{replies}");
    replies += &running.ask("start");
    eventually("the input is read", || {
        let stats = running.ask("show port xstats 0");
        replies += &stats;
        ["rx_good_packets:", "rx_drop_rule:", "rx_drop_filtered:"]
            .map(|label| number_after(&stats, label))
            .iter()
            .sum::<u64>()
            >= count as u64
    });
    replies + &running.ask("stop")
}

/// What comes out when `input` is forwarded after `commands`, and all that was printed.
pub fn through(input: &[Frame], flags: &str, commands: &str) -> (Vec<Frame>, String) {
    let folder = Folder::with_input(input);
    let mut running = folder.prompt(&format!("--no-huge {FILE_TO_FILE} -- -i {flags}"));
    forward(&mut running, commands, input.len());
    let printed = running.close_stdin().wait().succeeded().stdout;
    (folder.frames("out.pcap"), printed)
}

#[test]
fn a_rule_drops_exactly_its_frames_and_counts_them() {
    let mut kinds = Vec::new();
    for (source, destination) in [(1000, 53), (53, 1000), (1000, 53 << 8)] {
        let (v4, v6) =
            (|| ethernet().ipv4([1; 4], [2; 4], 9), || ethernet().ipv6([1; 16], [2; 16], 9));
        let [mut udp, mut tcp, mut udp6] = [Vec::new(), Vec::new(), Vec::new()];
        v4().udp(source, destination).write(&mut udp, &[7; 30]).unwrap();
        v4().tcp(source, destination, 0, 0).write(&mut tcp, &[7; 30]).unwrap();
        v6().udp(source, destination).write(&mut udp6, &[7; 30]).unwrap();
        let (mut later_fragment, mut with_options) = (udp.clone(), udp.clone());
        later_fragment[21] = 9;
        (with_options[14], with_options[17]) = (0x46, with_options[17] + 4);
        with_options.splice(34..34, [1; 4]);
        let is_dns = destination == 53;
        kinds.extend([
            (tagged(&udp, 0x8100, 5), is_dns),
            (with_options, is_dns),
            (udp[..36].to_vec(), false),
        ]);
        kinds.extend([(udp, is_dns), (tcp, false), (udp6, false), (later_fragment, false)]);
    }
    let input: Vec<_> = kinds.iter().cycle().take(1000).cloned().collect();
    let folder =
        Folder::with_input(&input.iter().map(|(frame, _)| frame.clone()).collect::<Vec<_>>());
    let mut running = folder.prompt(&format!("--no-huge {FILE_TO_FILE} -- -i"));
    let created = running.ask(
        "flow create 0 ingress pattern eth / ipv4 / udp dst is 53 / end actions count / drop / end",
    );
    assert_eq!(created, "Flow rule #0 created\n");
    let stats = forward(&mut running, "", 1000);

    let (dropped, passed): (Vec<_>, Vec<_>) = input.into_iter().partition(|(_, is_dns)| *is_dns);
    let (hits, bytes) =
        (dropped.len(), dropped.iter().map(|(frame, _)| frame.len()).sum::<usize>());
    assert_eq!(
        running.ask("flow query 0 0 count"),
        format!("COUNT:\n hits_set: 1\n bytes_set: 1\n hits: {hits}\n bytes: {bytes}\n")
    );
    assert_eq!(
        running.ask("flow list 0"),
        "ID\tGroup\tPrio\tAttr\tRule\n0\t0\t0\ti--\tETH IPV4 UDP => COUNT DROP\t(software)\n"
    );
    assert_eq!(running.ask("flow destroy 0 rule 0"), "Flow rule #0 destroyed\n");
    assert_eq!(number_after(&stats, "RX-dropped:"), 0, "a rule's drop is not a miss");
    assert!(
        running
            .close_stdin()
            .wait()
            .succeeded()
            .stdout
            .contains(&format!("Port 0 drops: rx_rule={hits}\n"))
    );
    assert!(folder.frames("out.pcap").into_iter().eq(passed.into_iter().map(|(frame, _)| frame)));
}

#[test]
fn isolation_delivers_only_what_a_rule_sends_to_a_queue() {
    let (input, rule) = (
        sequence(502, 60),
        "flow create 0 ingress pattern udp src is 1007 / end actions mark id 9 / queue index 1 / end",
    );
    let (output, printed) =
        through(&input, "--rxq=2 --txq=2", &format!("flow isolate 0 1\n{rule}\nset verbose 1"));
    assert!(output == [input[7].clone(), input[258].clone()]);
    assert_eq!(printed.matches("FDIR matched ID=0x9").count(), 2);
    assert!(
        printed.contains("port 0/queue 1: received")
            && !printed.contains("port 0/queue 0: received")
    );
}

#[test]
fn addresses_and_vlans_filter_strip_and_tag() {
    let to = |last, group: u8| addressed(&numbered(0, 60), [2 + group, 0, 0, 0, 0, last]);
    let input = [
        to(1, 0),
        to(2, 0),
        to(3, 0),
        to(4, 1),
        to(5, 1),
        tagged(&to(1, 0), 0x8100, 5),
        tagged(&to(1, 0), 0x8100, 6),
    ];
    let commands = "set promisc 0 off
        mac_addr set 0 02:00:00:00:00:01
        mac_addr add 0 02:00:00:00:00:02
        mac_addr add 0 02:00:00:00:00:03
        mac_addr remove 0 02:00:00:00:00:03
        mcast_addr add 0 03:00:00:00:00:04
        vlan set filter on 0
        rx_vlan add 5 0
        rx_vlan add 6 0
        rx_vlan rm 6 0
        vlan set filter off 0
        vlan set filter on 0";
    assert!(through(&input, "", commands).0 == [0, 1, 3, 5].map(|nth| input[nth].clone()));
    let (stripped, printed) = through(
        &input,
        "",
        &format!("{commands}\nset allmulti 0 on\nvlan set strip on 0\nset verbose 1"),
    );
    assert!(
        stripped == [0, 1, 3, 4, 0].map(|nth| input[nth].clone())
            && printed.contains("VLAN tci=0x5")
    );

    let commands = "set fwd mac\nset eth-peer 0 02:00:00:00:00:09\nport stop 0\ntx_vlan set 0 77\nport start 0";
    let readdressed = [&[2, 0, 0, 0, 0, 9, 2, b'p', b'c', b'a', b'p', 0], &input[0][12..]].concat();
    assert!(through(&input[..1], "", commands).0 == [tagged(&readdressed, 0x8100, 77)]);
}

#[test]
fn checksums_are_the_same_whoever_computes_them() {
    let good = sequence(20, 100);
    let spoil =
        |frame: &Frame| [&frame[..24], &[1, 2], &frame[26..40], &[3, 4], &frame[42..]].concat();
    let input: Vec<_> = good.iter().map(spoil).collect();
    for (how, flag) in [("sw", "L4_NO_CKSUM"), ("hw", "TX_IP_CKSUM RTE_MBUF_F_TX_UDP_CKSUM")] {
        let commands = format!(
            "set fwd csum\nport stop 0\ncsum set ip {how} 0\ncsum set udp {how} 0\ncsum mac-swap off 0\nport start 0\nset verbose 2"
        );
        let (output, printed) = through(&input, "", &commands);
        assert!(output == good && printed.matches(flag).count() == 20, "{printed}");
    }
}

#[test]
fn tso_cuts_tcp_on_any_port_until_it_is_turned_off() {
    let payload = frames::noise(1, 1000);
    let mut input = vec![numbered(0, 1000), Vec::new()];
    ethernet().ipv4([1; 4], [2; 4], 9).tcp(1, 2, 0, 0).write(&mut input[1], &payload).unwrap();
    let set = "set fwd csum\nport stop 0\ncsum mac-swap off 0\ntso set 400 0";
    let shown = "port start 0\ntso show 0\nshow port 0 tx_offload configuration";
    let (output, printed) = through(&input, "", &format!("{set}\n{shown}"));
    assert!(
        output[0] == input[0]
            && output[1..].iter().map(|frame| &frame[54..]).eq(payload.chunks(400))
    );
    assert!(
        printed.matches("non-tunneled packets is 400").count() == 2 && printed.contains("TCP_TSO"),
        "{printed}"
    );

    let (output, printed) = through(&input, "", &format!("{set}\ntso set 0 0\n{shown}"));
    assert!(
        output == input && printed.contains("is disabled") && !printed.contains("TCP_TSO"),
        "{printed}"
    );
}

#[test]
fn queues_cores_and_rss_change_between_starts() {
    let (input, outputs) = (sequence(300, 60), ["0.pcap", "1.pcap", "2.pcap"]);
    let (folder, cpu) = (Folder::with_input(&input), pollmode::allowed_cpus()[0]);
    let device = "net_pcap0,rx_pcap=in.pcap,tx_pcap=0.pcap,tx_pcap=1.pcap,tx_pcap=2.pcap";
    let mut running =
        folder.prompt(&format!("--no-huge --lcores (0-3)@{cpu} --vdev {device} -- -i"));
    let entries: Vec<_> = (0..128).map(|index| format!("({index},{})", 2 - index % 3)).collect();
    let commands = format!(
        "port stop all\nport config all rxq 3\nport config all txq 3\nport start all\nset nbcore 3\nset burst 300
         port config all rss udp\nport config 0 rss reta {}\nset record-core-cycles on\nset record-burst-stats on",
        entries.join(",")
    );
    let printed = forward(&mut running, &commands, 300);
    for part in ["cores=3 - streams=3", "packets/burst=300", "CPU cycles/packet=", "RX-bursts :"] {
        assert!(printed.contains(part), "{part}: {printed}");
    }
    running.close_stdin().wait().succeeded();
    for (queue, name) in outputs.iter().enumerate() {
        assert!(
            folder
                .frames(name)
                .iter()
                .eq(input.iter().filter(|frame| frames::queue_of(frame, 3) == 2 - queue))
        );
    }
}

#[test]
fn the_default_rss_has_the_default_table() {
    let folder = Folder::new();
    let mut running = folder.prompt(&format!("{SILENT} -- -i --rxq=2 --txq=2"));
    running.ask("port config 0 rss reta (0,1)");
    for (kind, queue) in [("udp", 1), ("default", 0)] {
        running.ask(&format!("port config all rss {kind}"));
        assert_eq!(number_after(&running.ask("show port 0 rss reta 128 (1)"), "queue="), queue);
    }
}

#[test]
fn statistics_are_cleared_apart_from_each_other() {
    let folder = Folder::with_input(&sequence(100, 60));
    let mut running =
        folder.prompt(&format!("--no-huge {FILE_TO_FILE} -- -i -a --json=report.json"));
    let mut received = |command: &str| number_after(&running.ask(command), "RX-packets:");
    eventually("all is received", || received("show fwd stats all") == 100);
    running.ask("clear port stats all");
    let mut received = |command: &str| number_after(&running.ask(command), "RX-packets:");
    assert_eq!([received("show port stats 0"), received("show fwd stats all")], [0, 100]);
    running.ask("clear fwd stats all");
    assert_eq!(number_after(&running.ask("stop"), "RX-packets:"), 0);
    running.close_stdin().wait().succeeded();
    assert_eq!(folder.json("report.json")["rx"]["packets"], 100);
}

#[test]
fn ports_are_attached_and_detached() {
    let (input, folder) = (sequence(50, 60), Folder::with_input(&sequence(50, 60)));
    let mut running = folder.prompt("--no-huge --no-pci -- -i --json=report.json");
    assert!(running.ask("start").contains("no port forwards"));
    for output in ["first.pcap", "second.pcap"] {
        assert!(
            running
                .ask("port attach net_pcap0,rx_pcap=in.pcap")
                .contains("Port 0 is attached. Now total ports is 1")
        );
        assert!(running.ask("port attach net_pcap0").contains("two devices are named"));
        assert!(running.ask("port attach net_pcap1,tx_pcap=in.pcap").contains("would overwrite"));
        assert!(running.ask("port attach net_pcap1,rx_pcap=missing.pcap").contains("missing.pcap"));
        assert!(
            running
                .ask(&format!("port attach net_pcap1,tx_pcap={output}"))
                .contains("Port 1 is attached")
        );
        forward(&mut running, "port start all", 50);
        assert!(running.ask("port detach 1").starts_with("Port not stopped"));
        running.ask("port stop all");
        assert!(
            running.ask("port detach 1").contains("Now total ports is 1")
                && running.ask("port close all").contains("Port 0 is closed")
        );
        assert!(folder.frames(output) == input);
    }
    running.close_stdin().wait().succeeded();
    assert_eq!(folder.json("report.json")["rx"]["packets"], 100, "both ports 0 count");
}

#[test]
fn generated_frames_follow_the_settings_and_a_flush_says_what_it_took() {
    let folder = Folder::new();
    let mut running = folder
        .prompt("--no-huge --vdev net_pcap0,tx_pcap=out.pcap --vdev net_null1 -- -i --portmask=1");
    let commands = [
        "set txpkts 60,40",
        "set burst 5",
        "start tx_first 3",
        "stop",
        "set portlist 1",
        "set flush_rx on",
    ];
    commands.iter().for_each(|command| drop(running.ask(command)));
    assert!(running.ask("start").starts_with("Discarded 512 packets"));
    running.close_stdin().wait().succeeded();
    let output = folder.frames("out.pcap");
    assert!(
        output.len() == 15
            && output
                .iter()
                .all(|frame| frame.len() == 100 && SlicedPacket::from_ethernet(frame).is_ok())
    );
}

#[test]
fn stopping_a_port_destroys_its_rules_unless_told_otherwise() {
    for (flag, is_kept) in [("", false), ("--disable-flow-flush", true)] {
        let commands = "flow create 0 ingress pattern end actions drop / end\nport stop 0\nport start 0\nflow list 0\n";
        assert_eq!(
            Folder::new()
                .run_with_input(&format!("{SILENT} -- -i {flag}"), commands)
                .stdout
                .contains("=> DROP"),
            is_kept
        );
    }
}

#[test]
fn a_failed_change_leaves_every_port_as_it_was() {
    let folder = Folder::new();
    let mut running = folder.prompt(&format!(
        "{SILENT} -- -i --total-num-mbufs=1100 --rxq=2 --txq=2 --disable-flow-flush"
    ));
    running.ask("flow create 1 ingress pattern end actions queue index 1 / end");
    running.ask("port stop all");
    let before = running.ask("show port info all") + &running.ask("show config rxtx");
    for (command, reason) in [
        ("port config all rxq 600", "1 to 512"),
        ("port config all rxq 100", "too small"),
        ("port config all rxq 1", "rule 0: the rule names queue 1"),
        ("port config all burst 512", "too small"),
        ("port config mtu 0 10", "at least 46"),
        ("port config 0 rss reta (0,1),(1,2)", "a queue below 2"),
    ] {
        assert!(running.ask(command).contains(reason), "{command}");
        assert_eq!(
            running.ask("show port info all") + &running.ask("show config rxtx"),
            before,
            "{command}"
        );
    }
    running.ask("port start all");
    assert!(running.ask("start").contains("streams=4"));
}

#[test]
fn a_key_of_52_bytes_is_kept_until_one_of_40_replaces_it() {
    for (first, second) in [(40, 52), (52, 40)] {
        let [old, new] = [(first, "6D"), (second, "5A")].map(|(len, byte)| byte.repeat(len));
        let commands = format!(
            "port config 0 rss-hash-key ipv4 {old}\nport config 0 rss-hash-key ipv4 {new}\n\
             show port 0 rss-hash key\nshow port info 0\n"
        );
        Folder::new().run_with_input("--vdev net_null0 -- -i --rxq=2 --txq=2", commands).printed(
            &[&format!("RSS key:\n{new}\n"), &format!("Hash key size in bytes: {second}\n")],
        );
    }
}
