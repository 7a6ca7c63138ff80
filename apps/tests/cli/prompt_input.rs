//! Bad lines, and files of commands.

use std::fs;

use pollmode_testbed::frames::{noise, sequence};
use pollmode_testbed::host;

use crate::process::{FILE_TO_FILE, Folder};
use crate::prompt::SILENT;

#[test]
fn an_error_points_at_the_wrong_word_and_says_what_is_expected() {
    let folder = Folder::new();
    let mut running = folder.prompt(&format!("{SILENT} -- -i"));
    let huge = "9".repeat(30);
    for (line, headline, wrong, advice) in [
        ("strat", "Command not found", "strat", "expected: start, stop, quit"),
        ("show port stat 0", "Bad arguments", "stat", "stats, xstats, info, summary, <a port>"),
        ("show port stats 2", "Invalid port 2", "2", "[ 0 1 ]"),
        ("show port stats -1", "Bad arguments", "-1", "<a port>, all"),
        ("set portlist 0,5", "Invalid port 5", "0,5", "[ 0 1 ]"),
        (
            "port 0 rxq 65536 stop",
            "Invalid RX queue 65536 (must be < nb_rxq=1)",
            "65536",
            "the port has 1",
        ),
        (&format!("set burst {huge}"), "Bad arguments", &huge, "<1 to 512>, tx"),
        (
            "set burst tx delay 1000 retry 4294967295",
            "Bad arguments",
            "4294967295",
            "within a second",
        ),
        ("start tx_first 4294967295", "Bad arguments", "4294967295", "<0 to 65535>"),
        ("set txpkts 20", "Bad arguments", "20", "42 to 65535"),
        ("rx_vlan add 4096 0", "Invalid vlan_id 4096 (must be < 4096)", "4096", "<0 to 4095>"),
        ("mac_addr add 0 02:00", "Bad arguments", "02:00", "<a MAC address>"),
        ("tx_vlan set 1 5", "Please stop port 1 first", "1", "`port stop 1`"),
        ("stop now", "Bad arguments", "now", "the end of the line"),
        (
            "flow create 0 ingress pattern eth / ipv4 dts is 1.1.1.1",
            "Bad arguments",
            "dts",
            "src, dst, proto, tos, ttl, /",
        ),
        (
            "flow create 0 ingress pattern end actions meter mtr_id 1 / end",
            "Bad arguments",
            "mtr_id",
            "`mtr_id` is not supported; expected: cir",
        ),
        ("flow query 0 3 count", "Flow rule #3 not found", "3", "`flow list 0`"),
        ("set pfc_ctrl rx on 0", "Bad arguments", "pfc_ctrl", "`set pfc_ctrl` is not supported"),
        ("set fwd noisy", "Bad arguments", "noisy", "`set fwd noisy` is not supported"),
        ("port config 0 loopback 1", "Bad arguments", "loopback", "loopback` is not supported"),
        ("bpf-unload rx 0 0", "Command not found", "bpf-unload", "`bpf-unload` is not supported"),
    ] {
        let reply = running.ask(line);
        let [first, shown, pointer] = reply.lines().collect::<Vec<_>>()[..] else {
            panic!("{reply}")
        };
        let carets = pointer.find('^').unwrap()..=pointer.rfind('^').unwrap();
        assert!(
            first == headline && &shown[carets] == wrong && pointer.contains(advice),
            "{reply}"
        );
    }
    assert!(running.ask("show port").ends_with(
        "  show port\n            ^ expected: stats, xstats, info, summary, <a port>\n"
    ));
    assert_eq!([running.ask(""), running.ask("  # only a comment")], ["", ""]);
}

#[test]
fn a_huge_or_binary_line_is_rejected_and_the_prompt_goes_on() {
    let lines: [&[u8]; 6] = [
        &b"x".repeat(1 << 20),
        &b"flow ".repeat(12_000),
        b"set fwd \xff\xfe",
        b"set \0\x1b[2J\x07 mac",
        "set fwd \u{202e}é漢".as_bytes(),
        b"set fwd mac",
    ];
    let stdout =
        Folder::new().run_with_input(&format!("{SILENT} -- -i"), lines.join(&b'\n')).stdout;
    assert!(stdout.len() < 8000 && !stdout.contains(['\0', '\x1b']), "{stdout}");
    assert_eq!(stdout.matches("Bad arguments").count(), 5);
    for part in ["a line can have 65536 bytes", "not UTF-8", "Set mac packet forwarding mode"] {
        assert!(stdout.contains(part), "{stdout}");
    }
}

/// Every command, in every state that the others leave, with likely and unlikely values.
#[test]
fn no_run_of_commands_crashes_or_hangs() {
    let folder = Folder::new();
    let help = folder.run_with_input(&format!("{SILENT} -- -i"), "help\n").stdout;
    let lines: Vec<_> = help.lines().collect();
    let syntaxes = lines.windows(2).filter(|pair| pair[1].starts_with("    ")).map(|pair| pair[0]);
    let syntaxes: Vec<_> =
        syntaxes.filter(|syntax| !["quit", "help [TOPIC]"].contains(syntax)).collect();
    assert!(syntaxes.len() > 50);
    let key = "6d".repeat(40);
    let values = |name: &str| match name {
        "PORT" | "QUEUE" | "ID" => "0;0;0;1;1;2;18446744073709551615",
        "N" | "BURST" | "TIMES" | "MICROSECONDS" | "VLAN" => "0;1;1;2;3;128;512;65535",
        "LENGTH" | "LENGTHS" => "64;46;9000;65535;20,20,20",
        "LEVEL" => "0",
        "MODE" => "io;mac;txonly;rxonly;flowgen;csum;icmpecho;5tswap",
        "TYPE" => "ip;udp;ipv6-tcp",
        "MAC" => "02:00:00:00:00:01;01:00:5e:00:00:01;00:00:00:00:00:00",
        "LIST" | "MASK" => "0;1;0-1;1,0;3;0-4095",
        "ENTRIES" | "MASKS" => "(0,0);(127,1);(128,0);(18446744073709551615,1)",
        "KEY" => &key,
        "FILE" => ".;/dev/null;missing",
        "DEVICE" => "net_ring2;net_null3,no-rx=1;net_pcap4;net_nothing;,;net_null5,size=0",
        "RULE" => {
            "ingress pattern end actions count / queue index 1 / end;ingress pattern udp / end actions rss / end;\
             ingress pattern end actions count / jump group 1 / end;group 1 ingress pattern end actions drop / end"
        }
        _ => "",
    };
    for seed in 0..8 {
        let mut rng = noise(seed, 1 << 16).into_iter().map(usize::from);
        let mut pick = |choices: Vec<&str>| choices[rng.next().unwrap() % choices.len()].to_owned();
        let mut script = String::new();
        for nth in 0..1500 {
            let syntax = pick(if nth % 6 == 0 {
                vec!["stop", "port stop all", "port start all", "start"]
            } else {
                syntaxes.clone()
            });
            for place in syntax.split(' ') {
                let choice = pick(place.trim_matches(['[', ']', '.']).split('|').collect());
                script += &(if values(&choice).is_empty() {
                    choice
                } else {
                    pick(values(&choice).split(';').collect())
                } + " ");
            }
            script += "\n";
        }
        let flags = "-i --total-num-mbufs=8192 --disable-link-check";
        let ended = folder.run_with_input(
            &format!("--no-huge --vdev net_ring0 --vdev net_null1 -- {flags}"),
            script,
        );
        assert!(
            ended.stdout.matches("testpmd> ").count() == 1501 && !ended.stderr.contains("panicked"),
            "seed {seed}"
        );
    }
}

#[test]
fn files_may_be_as_editors_leave_them() {
    let (folder, input) = (Folder::with_input(&sequence(10, 60)), sequence(10, 60));
    let lines = [
        "# Drop one flow.",
        "",
        " \t",
        "flow create 0 ingress pattern udp src is 1000 / end actions drop / end  # this",
    ];
    let utf8: fn(&str) -> Vec<u8> = |text| text.into();
    for (mark, between, end, encode) in [
        ("", "\n", "", utf8),
        ("\u{feff}", "\r\n", "\r\n", utf8),
        ("", "\r", "", utf8),
        ("\u{feff}", "\r\n", "", |text| text.encode_utf16().flat_map(u16::to_le_bytes).collect()),
        ("\u{feff}", "\r\n", "", |text| text.encode_utf16().flat_map(u16::to_be_bytes).collect()),
    ] {
        let text = |last| encode(&format!("{mark}{}{between}{last}{end}", lines.join(between)));
        fs::write(folder.path("rules"), text("set verbose 0")).unwrap();
        let stdout = folder.forward(FILE_TO_FILE, "--cmdline-file=rules").stdout;
        assert!(folder.frames("out.pcap") == input[1..]);
        fs::write(folder.path("wrong"), text("oops")).unwrap();
        folder
            .run(&format!("{FILE_TO_FILE} -- --cmdline-file=wrong"))
            .failed(2, &["Command not found", "  in wrong, line 5\n"]);
        assert!(
            stdout.contains("[rules] set verbose 0\nChange verbose level")
                && stdout.contains("Read CLI commands from rules")
        );
    }
    assert!(
        !folder.forward(FILE_TO_FILE, "--cmdline-file-noecho=rules").stdout.contains("[rules]")
    );
    folder
        .run(&format!("{FILE_TO_FILE} -- --cmdline-file=missing"))
        .failed(2, &["`missing`", "No such file"]);
    assert!(folder.frames("out.pcap") == input[1..], "nothing was overwritten");
}

#[test]
fn no_file_can_keep_load_from_returning() {
    let folder = Folder::new();
    fs::write(folder.path("one"), "load the other\nset fwd mac\n").unwrap();
    fs::write(folder.path("the other"), "load link\nload ./the other\n").unwrap();
    std::os::unix::fs::symlink("one", folder.path("link")).unwrap();
    (0..30).for_each(|nth| {
        fs::write(folder.path(&nth.to_string()), format!("load {}", nth + 1)).unwrap();
    });
    fs::write(folder.path("end"), "quit\nset fwd rxonly\n").unwrap();
    host::run(&format!("mkfifo {}", folder.path("silent").display()));
    let commands =
        "load one\nload 0\nload /dev/zero\nload silent\nload .\nload end\nset fwd rxonly\n";
    let stdout = folder.run_with_input(&format!("{SILENT} -- -i"), commands).stdout;
    assert_eq!(stdout.matches("would load itself").count(), 2, "{stdout}");
    for part in
        ["Set mac packet", "16 deep", "over 128 MiB", "not ended after 5s", "Is a directory"]
    {
        assert!(stdout.contains(part), "{part}: {stdout}");
    }
    assert!(!stdout.contains("rxonly"));
}

#[test]
fn first_bursts_that_cannot_leave_do_not_hold_up_a_stop() {
    let commands = "set burst tx delay 1000 retry 100\nport attach net_ring2\nport start 2\nset portlist 2\n\
                    set fwd txonly retry\nstart tx_first 65535\nstop\n";
    assert!(
        Folder::new().run_with_input(&format!("{SILENT} -- -i"), commands).last("TX-dropped:") > 0
    );
}
