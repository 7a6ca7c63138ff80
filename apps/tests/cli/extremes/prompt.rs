//! Every value of every command that `help` lists.

use pollmode_testbed::require;

use super::{attempt, can_cap, find_both_ends, flags, for_each_in_parallel, repeated, words};
use crate::process::Folder;

const NOT_NUMBERS: [&str; 7] = ["FILE", "TOPIC", "DEVICE", "MODE", "MAC", "TYPE", "KEY"];
/// Within the 64 KiB of a line.
const LONGEST_VALUE: usize = 65_000;
const RULE: &str = "ingress pattern eth / end actions count / drop / end";

fn is_value(word: &str) -> bool {
    word.chars().all(|letter| letter.is_ascii_uppercase())
}

fn usual(word: &str) -> String {
    match word {
        "PORT" | "QUEUE" | "ID" => "0".into(),
        "N" => "128".into(),
        "MODE" => "txonly".into(),
        "TYPE" => "udp".into(),
        "RX_OFFLOAD" | "TX_OFFLOAD" => "ipv4_cksum".into(),
        "MAC" => "02:00:00:00:00:09".into(),
        "KEY" => "6d".repeat(40),
        "ENTRIES" => "(0,1)".into(),
        "MASKS" => "(1,1)".into(),
        "RULE" => RULE.into(),
        _ if is_value(word) => "1".into(),
        keyword => keyword.into(),
    }
}

fn forms(name: &str) -> (&'static [&'static str], Vec<String>) {
    match name {
        "ENTRIES" => (&["(#,0)", "(0,#)"], vec![repeated("(0,1)", LONGEST_VALUE)]),
        "MASKS" => (&["(#,#)"], vec![format!("({})", repeated("1", LONGEST_VALUE))]),
        "HEADERS" => (&[], vec![format!("{} end_set", "vlan / ".repeat(9000))]),
        "RULE" => (
            &[
                "priority # ingress pattern end actions drop / end",
                "group # ingress pattern end actions drop / end",
                "ingress pattern end actions mark id # / queue index # / end",
                "ingress pattern udp src spec 0 src last # / end actions drop / end",
            ],
            vec![
                format!("ingress pattern {} end actions drop / end", "vlan / ".repeat(9000)),
                format!("ingress pattern end actions rss queues {} end / end", "0 ".repeat(30_000)),
            ],
        ),
        _ => flags::forms(name, LONGEST_VALUE),
    }
}

/// Each command with `VALUE` in the place of one of its values, and the name of that.
fn listed_values() -> Vec<(String, String)> {
    let help = Folder::new().run_with_input("--no-pci -- -i", "help\n").stdout;
    let lines: Vec<_> = help.lines().collect();
    let mut values = Vec::new();
    for pair in lines.windows(2).filter(|pair| pair[1].starts_with("    ")) {
        let places: Vec<Vec<_>> = (pair[0].split(' '))
            .map(|place| place.trim_matches(['[', ']', '.']).split('|').collect())
            .collect();
        for (at, name) in places.iter().map(|place| place[0]).enumerate() {
            if !name.starts_with(char::is_alphabetic)
                || !is_value(name)
                || NOT_NUMBERS.contains(&name)
            {
                continue;
            }
            // A keyword just before the value says what it is, as in `rxq|rxd N`.
            let keywords = if name == "PORT" { &places[at - 1][..1] } else { &places[at - 1] };
            for keyword in keywords {
                let mut line: Vec<_> = places.iter().map(|place| usual(place[0])).collect();
                (line[at - 1], line[at]) = (usual(keyword), "VALUE".into());
                values.push((line.join(" "), name.to_owned()));
            }
        }
    }
    values
}

#[test]
fn every_value_of_a_command_works_or_is_refused_at_both_ends() {
    require!(can_cap());
    let values = listed_values();
    assert!(values.len() > 60, "{values:?}");
    for_each_in_parallel(values, |(line, name)| {
        let folder = Folder::new();
        let flags = "--vdev net_ring0 -- --rxq 2 --txq 2 --rss-ip --forward-mode flowgen --duration 5ms \
             --disable-device-start --cmdline-file-noecho commands";
        let write_commands = |value: &str| {
            let line = line.replace("VALUE", value);
            let needs_started = line.starts_with("start") || line.ends_with(" start");
            let commands =
                if needs_started { ["port start all", &line] } else { [&line, "port start all"] };
            folder.write("commands", format!("flow create 0 {RULE}\n{}", commands.join("\n")));
            line
        };
        if name == "PORT" {
            write_commands(&u64::MAX.to_string());
            // Not `attempt`, which may stop a slow run before it reaches the command.
            folder.run(flags).failed(1, &["Invalid port"]);
            return;
        }
        let arguments = words(&format!("testpmd {flags}"));
        let run = |value: &str| attempt(&folder, "", &arguments, &write_commands(value));
        let (numeric, others) = forms(&name);
        for form in numeric {
            let is_understood =
                find_both_ends(|number| run(&form.replace('#', &number.to_string())));
            assert!(is_understood, "`{line}` took no value: teach `forms` about {name}");
        }
        others.iter().for_each(|value| drop(run(value)));
    });
}
