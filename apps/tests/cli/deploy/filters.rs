//! Filters select what tcpdump does, over generated expressions and captures.

use std::fmt::Write;
use std::process::Command;

use fastrand::Rng;
use pollmode::flow::Filter;
use pollmode_testbed::frames::{self, Frame};
use pollmode_testbed::host::program;
use pollmode_testbed::tunnels::{KINDS, inner, wrapped};
use pollmode_testbed::{capture, require};

use crate::process::Folder;

const PORTS: [u16; 5] = [53, 80, 443, 4789, 50_000];
const PRIMITIVES: &str = "ip; ip6; arp; tcp; udp; icmp; icmp6; sctp; esp; vlan; vlan N; mpls; mpls 42; pppoes; geneve; broadcast; multicast; \
    ip multicast; ip broadcast; port P; tcp port P; udp dst port P; src portrange 50-P; host 10.0.0.N; src host 10.0.0.N; dst net 10.0.0.0/30; \
    ip6 host 2001:db8::N; net 2001:db8::/126; ether src 02:00:00:00:00:0N; ether proto 0x806; less 1N0; greater 1N0; len / 2 > 4N; \
    ip proto 47; ip6 protochain 17; ip protochain 6; tcp[tcpflags] & tcp-syn != 0; ip[6:2] & 0x1fff != 0; ip[0] & 15 > 5; ether[0:4] >= 0x80000000; \
    udp[8 + N:2] % 3 = 1; tcp[((tcp[12] & 0xf0) >> 2):4] > 0x7fffffff; ip[2:2] - (ip[0] & 15) * 4 > udp[4:2]; ether[len - 1] ^ N < 100; \
    100 / (ip[8] & 3) > 40; -ether[20] & 0xff > 200; 1 << ether[40] > 1000; ether[3000] | 1 = 1; ether[2170:4] > 0x40000000";

fn expression(dice: &mut Rng, depth: u8) -> String {
    if depth == 0 || dice.u8(..4) == 0 {
        let primitive = dice.choice(PRIMITIVES.split("; ").collect::<Vec<_>>()).unwrap();
        return primitive
            .replace('N', &dice.u8(1..5).to_string())
            .replace('P', &dice.choice(PORTS).unwrap().to_string());
    }
    let joint = dice.choice(["and", "or", "or", "and not", "or not"]).unwrap();
    format!("({}) {joint} ({})", expression(dice, depth - 1), expression(dice, depth - 1))
}

/// A frame of any kind. Some have a changed header, end early, or take two buffers.
fn frame(dice: &mut Rng) -> Frame {
    let (mut frame, mut payload) =
        (Vec::new(), vec![0; if dice.u8(..30) == 0 { 4000 } else { dice.usize(..120) }]);
    dice.fill(&mut payload);
    let ([from, to], [one, other]) =
        ([0; 2].map(|_| dice.choice(PORTS).unwrap()), [0; 2].map(|_| dice.u8(1..5)));
    let six = |last: u8| (0x2001_0db8_u128 << 96 | u128::from(last)).to_be_bytes();
    let ip = if dice.u8(..3) == 0 {
        frames::ethernet().ipv6(six(one), six(other), 9)
    } else {
        frames::ethernet().ipv4([10, 0, 0, one], [10, 0, 0, other], dice.u8(..))
    };
    match dice.u8(..6) {
        0 | 1 => ip.udp(from, to).write(&mut frame, &payload).unwrap(),
        2 => ip.tcp(from, to, 1, 1).syn().write(&mut frame, &payload).unwrap(),
        3 => ip.tcp(from, to, 1, 1).write(&mut frame, &payload).unwrap(),
        4 => {
            ip.write(&mut frame, 1.into(), &payload).unwrap();
            let protocol = if frame[14] >> 4 == 6 { 20 } else { 23 };
            frame[protocol] = dice.choice([0, 1, 44, 50, 58, 132]).unwrap();
        }
        _ => frame = wrapped(dice.choice(KINDS).unwrap().0, &inner(from, &payload)),
    }
    for _ in 0..dice.u8(..8).saturating_sub(4) {
        let (at, bytes): (usize, &[u8]) = dice
            .choice([
                (0, &[0xff; 6][..]),
                (12, &[8, 6]),
                (14, &[0x47]),
                (20, &[0x20, 0]),
                (20, &[0, 9]),
                (30, &[224]),
            ])
            .unwrap();
        frame[at..at + bytes.len()].copy_from_slice(bytes);
    }
    for _ in 0..dice.u8(..8).saturating_sub(5) {
        frame.splice(12..12, [0x81, 0, 0, dice.u8(1..5)]);
    }
    frame.truncate(if dice.u8(..8) == 0 { dice.usize(14..70) } else { usize::MAX });
    frame
}

/// What tcpdump selects of `in.pcap`, unless it refuses the filter.
fn tcpdump(folder: &Folder, filter: &str) -> Option<Vec<Frame>> {
    let input = std::fs::File::open(folder.path("in.pcap")).unwrap();
    let output = Command::new("tcpdump")
        .args(["--nano", "-r", "-", "-w", "-", "--", filter])
        .stdin(input)
        .output()
        .unwrap();
    output
        .status
        .success()
        .then(|| capture::decode(&output.stdout).into_iter().map(|(_, frame)| frame).collect())
}

/// Runs all of `filters` side by side in a deployment, and each by itself. Returns how many selected only some frames.
fn compare(folder: &Folder, frames: &[Frame], filters: Vec<String>) -> usize {
    let mut text =
        "exit_on_eof = true\nports.in = { driver = 'pcap', rx_pcap = 'in.pcap' }\n".to_owned();
    let mut forwards = String::new();
    let mut expected = Vec::new();
    for filter in filters {
        let (theirs, ours) = (tcpdump(folder, &filter), filter.parse::<Filter>());
        // For these, libpcap's program reads memory that it has not set, so tcpdump has no one answer.
        let is_undefined = filter.contains("geneve")
            && ours.as_ref().is_err_and(|error| error.to_string().contains("`geneve or`"));
        assert!(theirs.is_some() == ours.is_ok() || is_undefined, "{filter}: {ours:?}");
        let (Some(theirs), Ok(ours), nth) = (theirs, ours, expected.len()) else { continue };
        assert!(frames.iter().filter(|frame| ours.passes_frame(frame)).eq(&theirs), "{filter}");
        writeln!(text, "ports.out{nth} = {{ driver = 'pcap', tx_pcap = '{nth}.pcap' }}").unwrap();
        writeln!(
            forwards,
            "[[forward]]\nfrom = 'in'\nto = 'out{nth}'\ncopy = true\nmatch = '{filter}'"
        )
        .unwrap();
        expected.push((filter, theirs));
    }
    folder.write("main.toml", text + &forwards);
    folder.pollmode("run main.toml").wait().printed(&[]);
    for (nth, (filter, theirs)) in expected.iter().enumerate() {
        assert!(folder.frames(&format!("{nth}.pcap")) == *theirs, "{filter}");
    }
    expected.iter().filter(|(_, theirs)| (1..frames.len()).contains(&theirs.len())).count()
}

#[test]
fn generated_filters_select_what_tcpdump_does() {
    require!(program("tcpdump"));
    let mut dice =
        Rng::with_seed(std::env::var("POLLMODE_SEED").map_or(26, |seed| seed.parse().unwrap()));
    let mut telling = 0;
    for depth in [0, 0, 0, 1, 1, 2, 2, 3, 3, 4] {
        let frames: Vec<_> = (0..1003).map(|_| frame(&mut dice)).collect();
        let filters = (0..50).map(|_| expression(&mut dice, depth)).collect();
        telling += compare(&Folder::with_input(&frames), &frames, filters);
    }
    assert!(telling > 350, "only {telling} filters told frames apart");
}

#[test]
fn gen_replays_only_what_its_filter_selects() {
    let mut dice = Rng::with_seed(1);
    let mut frames = frames::sequence(200_000, 60);
    let wanted = [inner(7, &[1; 10]), inner(7, &[2; 10])];
    wanted
        .iter()
        .zip([dice.usize(..100), 190_000])
        .for_each(|(frame, at)| frames[at].clone_from(frame));
    let folder = Folder::with_input(&frames);
    for filter in ["tcp src port 7", "eth / ipv4 / tcp src is 7"] {
        let mut command = Command::new(crate::process::POLLMODE);
        command
            .args(
                "gen --tx net_pcap0,tx_pcap=out.pcap --replay in.pcap --rate max --filter"
                    .split(' '),
            )
            .arg(filter);
        folder.spawn_command(&mut command).wait().printed(&["Sent 2 frames"]);
        assert!(folder.frames("out.pcap") == wanted);
    }
    folder
        .pollmode("gen --tx net_null0 --replay in.pcap --filter port")
        .wait()
        .failed(2, &["syntax error"]);
}

#[test]
fn a_filtered_loop_keeps_the_captures_time_and_ends_if_nothing_is_selected() {
    let mut frames = frames::sequence(11, 60);
    frames[4] = inner(7, &[1; 10]);
    let folder = Folder::with_input(&frames);
    let replay = "gen --tx net_pcap0,tx_pcap=out.pcap --replay in.pcap --loop --count 3 --filter";
    // The frames are a second apart, so a lap takes at least 100 ms.
    folder.pollmode(&format!("{replay} tcp --speed 100")).wait().printed(&["Sent 3 frames"]);
    let sent = capture::decode(&std::fs::read(folder.path("out.pcap")).unwrap());
    assert!(sent[2].0 >= sent[0].0 + std::time::Duration::from_millis(100), "{sent:?}");
    for rate in ["", "--rate max"] {
        let ended = folder.pollmode(&format!("{replay} arp {rate}")).wait();
        assert!(
            ended.stdout.contains("Sent 0 frames") && ended.stderr.contains("selects none"),
            "{ended:?}"
        );
    }
}

#[test]
fn check_refuses_a_wrong_filter_at_its_place() {
    let folder = Folder::new();
    for (filter, place, message) in [
        ("tcp prot 80", ":5:10", "syntax error"),
        ("port 99999", ":5:10", "illegal port number"),
        ("tcp and udp", ":5:10", "rejects all packets"),
        ("geneve or arp", ":5:10", "put that part first"),
        ("inbound", ":5:10", "inbound"),
        ("tcp\u{a0}port 80", ":5:10", "U+00A0"),
        ("eth / ipv4 / udp dst iz 53", ":5:31", "`iz` cannot stand there"),
        (" ", ":5:9", "the match is empty"),
    ] {
        folder.write(
            "main.toml",
            format!(
                "ports.a.driver = 'null'\n[[forward]]\nfrom = 'a'\nto = 'a'\nmatch = '{filter}'\n"
            ),
        );
        folder
            .pollmode("check main.toml")
            .wait()
            .failed(2, &[&format!("main.toml{place}"), message]);
    }
}
