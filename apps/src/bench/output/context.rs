//! The host and the settings, without which a figure cannot be compared or repeated.

use std::time::SystemTime;

use humantime::{format_duration, format_rfc3339_seconds};
use pollmode::Port;

use crate::bench::options::Options;
use crate::bench::results::{Report, VERSION};
use crate::bench::setup::Setup;
use crate::text::format::list;

pub fn blank_report(options: &Options, setup: &Setup<'_>, ports: &[Port]) -> Report {
    let Setup { method, endpoints, destinations, cpus, queues, timer, .. } = setup;
    let (system, processors) =
        (rustix::system::uname(), std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default());
    let processor = processors
        .lines()
        .find_map(|line| Some(line.strip_prefix("model name")?.split_once(": ")?.1));
    let host = [
        ("name", system.nodename().to_string_lossy().into_owned()),
        ("kernel", system.release().to_string_lossy().into_owned()),
        ("cpu", processor.unwrap_or(std::env::consts::ARCH).to_owned()),
        ("clock", if timer.uses_tsc() { "TSC" } else { "monotonic" }.to_owned()),
        ("pollmode", env!("CARGO_PKG_VERSION").to_owned()),
    ];
    let percent = |fraction: f64| format!("{}%", (fraction * 1e8).round() / 1e6);
    let card = |port: Option<&Port>| {
        let (card, speed) = (port?.card()?, port?.info().link_speed);
        Some(card + &speed.map_or(String::new(), |speed| format!(", {speed} Mbit/s")))
    };
    let given = [
        ("tx_card", card(ports.first())),
        ("rx_card", card(ports.last())),
        ("vlan", endpoints.vlan.map(|vlan| vlan.to_string())),
        ("gateway", options.flow.gateway.map(|gateway| gateway.to_string())),
        ("rate", method.latency_rate.map(|rate| rate.to_string())),
    ];
    let [source, destination] = endpoints.addresses;
    let others = if destinations.is_some() { " and others" } else { "" };
    let settings = [
        ("tx", format!("{:?}", options.tx)),
        ("rx", format!("{:?}", options.rx)),
        ("sizes", list(&method.sizes)),
        ("trial", format_duration(method.trial).to_string()),
        ("max_rate", method.max_rate.to_string()),
        ("loss_tolerance", percent(method.tolerance)),
        ("resolution", percent(method.resolution)),
        ("flows", format!("{} of UDP, from {source} to {destination}{others}", endpoints.flows)),
        ("queues", queues.to_string()),
        ("cpus", list(cpus)),
    ];
    Report {
        version: VERSION,
        partial: false,
        error: None,
        label: options.outputs.label.clone(),
        started: format_rfc3339_seconds(SystemTime::now()).to_string(),
        host: host.into(),
        settings: settings
            .into_iter()
            .chain(given.into_iter().filter_map(|(name, value)| Some((name, value?))))
            .chain(destinations.iter().flat_map(|lists| lists.settings()))
            .collect(),
        departures: method.departures(),
        warnings: Vec::new(),
        floor_ns: None,
        results: Vec::new(),
        trials: Vec::new(),
    }
}
