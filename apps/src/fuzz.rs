//! Fuzzing the command line.

use std::ffi::OsString;

use clap::{CommandFactory, Parser};

use crate::Command;
use crate::testpmd::{self, cli};

/// Each flag with a value that it may take, between `before` and `after`.
fn each_flag(command: &clap::Command, before: &str, after: &str) -> Vec<String> {
    let example = |arg: &clap::Arg| {
        let default = arg.get_default_values().first().map(|value| value.display().to_string());
        let choice = arg.get_possible_values().last().map(|value| value.get_name().to_owned());
        let value = choice.or(default).unwrap_or_else(|| "1".into());
        let value =
            if arg.get_action().takes_values() { format!("={value}") } else { String::new() };
        Some(format!("{before} --{}{value} {after}", arg.get_long()?))
    };
    command.get_arguments().filter_map(example).collect()
}

#[test]
fn fuzz_flags() {
    let ([eal, app], ports) = (cli::halves(), "testpmd --vdev net_null0 --vdev net_ring1");
    let mut examples =
        [each_flag(&eal, ports, "--"), each_flag(&app, &format!("{ports} --"), "")].concat();
    examples.extend([
        format!("{ports} --lcores 0@0,(1,2)@(0-1),3 -- --nb-cores=2 --rxq=2 --txq=2 --portlist=0,1 --coremask=0x6"),
        format!("{ports} -l 0-1 -- --forward-mode=txonly --txpkts=64,128 --tx-ip=10.0.0.1,10.0.0.2 --tx-udp=1,2"),
        format!("{ports} -c 0x3 -- --eth-peer=0,02:00:00:00:00:01 --rx-offloads=0x80001 --max-pkt-len=9000 --duration=1s"),
        "gen --tx net_null0 --rate 1.5Mpps --size 64-1518 --flows 9 --duration 1s --cpus 0-1".into(),
        "gen --tx net_null0 --rate 10% --size imix --count 5".into(),
        "gen --tx net_null0 --dst-ip 10.0.0.0/8,11.0.0.1-11.0.0.9 --dst-port 53,80-90".into(),
        "gen --tx net_null0 --dst-ip ::/0,2001:db8::1-2001:db8::9 --seed 1".into(),
        "bench rfc2544 --tx net_ring0 --rx net_ring1 --sizes 64,128 --line-rate 10Gbps --trial 1s".into(),
    ]);
    for command in Command::command().get_subcommands() {
        examples.extend(each_flag(command, command.get_name(), ""));
    }
    pollmode_fuzz::text(1000, examples, |line| {
        let words: Vec<_> = line.split_whitespace().map(OsString::from).collect();
        match words.split_first() {
            Some((first, rest)) if first == "testpmd" => testpmd::fuzz::plan(rest),
            _ => drop(
                Command::try_parse_from(["pollmode".into()].into_iter().chain(words))
                    .map_err(|error| error.to_string()),
            ),
        }
    });
}
