//! Every flag that `--help` lists, of every command.

use pollmode_testbed::frames::sequence;
use pollmode_testbed::require;

use super::{
    LONGEST_ARGUMENT, attempt, can_cap, find_both_ends, for_each_in_parallel, repeated, words,
};
use crate::process::Folder;

/// Values that have no number in them to vary. Devices have a test of their own.
const NOT_NUMBERS: [&str; 12] = [
    "FILE",
    "FILE.html",
    "DEV",
    "DEVICE",
    "BDF",
    "MAC",
    "IP",
    "NAME",
    "TEXT",
    "PATTERN",
    "MODE",
    "KIND",
];

/// A short run of `command` that works, with `FLAG` where `flag` goes.
fn short_run(command: &str, flag: &str, is_eal: bool) -> String {
    let ring = "--tx net_ring0 --rx net_ring0";
    let line = match (command, flag) {
        ("testpmd", _) if is_eal => "--vdev net_null0 FLAG -- --duration 5ms".into(),
        ("testpmd", "--eof-linger") => {
            "--vdev net_pcap0,rx_pcap=in.pcap --vdev net_null0,no-rx=1 -- --exit-on-eof FLAG".into()
        }
        ("testpmd", _) => {
            let mode = if flag.starts_with("--flowgen") { "flowgen" } else { "txonly" };
            let cpu = pollmode::allowed_cpus()[0];
            // So that a mask of 1 names an lcore that forwards.
            let lcores = if flag == "--coremask" {
                format!("--lcores 0-1@{cpu} --main-lcore 1")
            } else {
                String::new()
            };
            format!(
                "{lcores} --vdev net_null0 --vdev net_null1 -- --duration 5ms --forward-mode {mode} --txonly-multi-flow FLAG"
            )
        }
        ("gen", "--speed") => "--tx net_null0 --replay in.pcap FLAG".into(),
        ("gen", _) => "--tx net_null0 --count 100 FLAG".into(),
        ("bench", "--max-rate" | "--loss-tolerance" | "--resolution") => {
            format!("throughput {ring} --sizes 64 --trial 1ms --max-rate 10kpps FLAG")
        }
        ("bench", "--rate" | "--repeat") => {
            format!("latency {ring} --sizes 64 --trial 1ms --rate 10kpps FLAG")
        }
        ("bench", _) => format!("loss {ring} --sizes 64 --trial 1ms --max-rate 10kpps FLAG"),
        ("capture", "--rotate-size" | "--rotate-interval" | "--max-files" | "--max-total-size") => {
            format!("--port a -w capture{flag} --count 1 --rotate-interval 1h FLAG")
        }
        ("capture", _) => "--port a -w /dev/null --count 1 FLAG".into(),
        _ => "FLAG".into(),
    };
    let mut line = words(&line);
    if let Some(at) = line.iter().position(|word| word == flag) {
        line.drain(at..at + 2);
    }
    format!("{command} {}", line.join(" "))
}

/// The ways to write a value of this name, with `#` for the number, and values that are extreme in another way.
pub fn forms(name: &str, len: usize) -> (&'static [&'static str], Vec<String>) {
    let fixed = |values: &[&str]| values.iter().map(|&value| value.to_owned()).collect();
    let fractions = ["1e308", "1e-308", "0.001", "0.000001", "999999999", "inf", "nan"];
    match name {
        "TIME" => {
            (&["#"], fixed(&["1ns", "1ms", "100ms", "24h", "1e19", "1e-308", "584000000000years"]))
        }
        "RATE" => (&["#pps"], fixed(&["0.001pps", "0.001bps", "999Tpps", "999Tbps", "1e308pps"])),
        "PERCENT" | "FACTOR" => (&["#"], fixed(&fractions)),
        "HEX" | "MASK" => (&["#"], [16, 1023, len].map(|digits| "f".repeat(digits)).into()),
        "LIST" | "LENGTHS" | "LEN[,LEN]" | "SIZES" | "BYTES[,BYTES]" => {
            let items = ["1", "64", "0-4095", "(0-4095)@(0-4095)"];
            let lists = items.iter().map(|item| repeated(item, len));
            (
                &["#"],
                lists.chain(fixed(&["0-4095", "0-4095@0", "0-18446744073709551615"])).collect(),
            )
        }
        "PORT,MAC" => (&["#,02:00:00:00:00:01"], Vec::new()),
        "SRC,DST" => (&[], fixed(&["0.0.0.0,255.255.255.255", "255.255.255.255,0.0.0.0"])),
        "EVENT" => (&[], fixed(&["all"])),
        "DIRECTION" => (&[], vec![repeated("rx", len)]),
        _ => (&["#"], Vec::new()),
    }
}

/// Each command, flag and name of its value, and whether it goes before testpmd's `--`.
fn listed_flags(folder: &Folder) -> Vec<(String, String, String, bool)> {
    let help =
        |command: &str| folder.pollmode(&format!("{command} --help")).wait().printed(&[]).stdout;
    let (overview, mut flags) = (help(""), Vec::new());
    let commands = overview.lines().skip_while(|line| *line != "Commands:").skip(1);
    for command in commands.map_while(|line| line.split_whitespace().next()) {
        let mut is_eal = command == "testpmd";
        for line in help(command).lines() {
            is_eal &= !line.starts_with("Application flags");
            let usage = line.trim_start().split("  ").next().unwrap();
            let Some((names, value)) = usage.split_once('<').filter(|_| usage.starts_with('-'))
            else {
                continue;
            };
            let flag = names[names.find("--").unwrap()..].trim_end_matches([' ', '[', '=']);
            let value = value.split_once('>').unwrap().0;
            if !NOT_NUMBERS.contains(&value) {
                flags.push((command.to_owned(), flag.to_owned(), value.to_owned(), is_eal));
            }
        }
    }
    flags
}

#[test]
fn every_flag_works_or_is_refused_at_both_ends() {
    require!(can_cap());
    let folder = Folder::with_input(&sequence(10, 60));
    folder.write("a.toml", "ports.a = { driver = 'ring' }\nforward = [{ from = 'a', to = 'a' }]");
    let _instance = folder.pollmode("run a.toml").until_it_prints("Forwarding");
    let flags = listed_flags(&folder);
    assert!(flags.len() > 50, "{flags:?}");
    for_each_in_parallel(flags, |(command, flag, name, is_eal)| {
        let line = short_run(&command, &flag, is_eal);
        let run = |value: &str| {
            let given = format!("{flag}={value}");
            attempt(
                &folder,
                "",
                &words(&line.replace("FLAG", &given)),
                &format!("{command} {given}"),
            )
        };
        let (numeric, others) = forms(&name, LONGEST_ARGUMENT);
        // Without a terminal, `top` refuses every value.
        let mut is_understood = command == "top";
        for form in numeric {
            is_understood |= find_both_ends(|number| run(&form.replace('#', &number.to_string())));
        }
        for value in others.iter().map(String::as_str).chain([""]) {
            is_understood |= run(value).status != 2;
        }
        assert!(is_understood, "`{command} {flag}` took no value: teach `forms` about <{name}>");
    });
}
