//! The report, which is printed as it grows. It has no name or address of the host.

use std::fmt::Display;
use std::time::Duration;

use clap::ValueEnum;
use itertools::Itertools;
use pollmode::service::printable;
use pollmode::{Port, Result};

use super::Options;
use crate::console;
use crate::host::Host;

/// A failed comparison can hold whole frames.
const LONGEST_FAULT: usize = 2000;

pub struct Report(String);

impl Report {
    pub fn new(host: &Host, options: &Options) -> Self {
        let mut report = Self(String::new());
        report.add(concat!("pollmode ", env!("CARGO_PKG_VERSION"), " selftest"));
        let (kernel, page) = (host.text("proc/sys/kernel/osrelease"), rustix::param::page_size());
        report.add(format_args!(
            "Linux {kernel} on {}, with pages of {page} bytes",
            std::env::consts::ARCH
        ));
        if let Some(cpu) = host.field("proc/cpuinfo", "model name") {
            report.add(format_args!("CPU: {cpu}"));
        }
        let receiver = options.receiver.as_ref().unwrap_or(&options.sender);
        report.add(format_args!("From {:?} to {receiver:?}", options.sender));
        if !options.without.is_empty() {
            let lacks = options.without.iter().filter_map(ValueEnum::to_possible_value);
            report.add(format_args!(
                "Not tested: {}",
                lacks.map(|it| it.get_name().to_owned()).join(", ")
            ));
        }
        report
    }

    fn add(&mut self, line: impl Display) {
        let line = format!("{}\n", printable(&line.to_string()));
        console::print(&line);
        self.0 += &line;
    }

    pub fn add_port(&mut self, port: &Port) {
        let info = port.info();
        let link = match (info.link_up, info.link_speed.filter(|_| port.card().is_some())) {
            (false, _) => "link down".to_owned(),
            (true, None) => "link up".to_owned(),
            (true, Some(speed)) => format!("link up at {speed} Mbit/s"),
        };
        let facts = [port.card(), Some(info.datapath.to_owned()), Some(link)];
        self.add(format_args!("{}: {}", info.name, facts.into_iter().flatten().join("; ")));
    }

    pub fn add_check(&mut self, name: &str, has_passed: bool, time: Duration, faults: &[String]) {
        let verdict = if has_passed { "ok    " } else { "FAILED" };
        self.add(format_args!(
            "{verdict} {:5.1} s  {}",
            time.as_secs_f64(),
            name.replace('_', " ")
        ));
        for line in faults.iter().flat_map(|fault| fault.lines()) {
            self.add(format_args!("    {line:.LONGEST_FAULT$}"));
        }
    }

    /// The whole text. The caller prints any error.
    pub fn finish(mut self, outcome: &Result<()>) -> String {
        match outcome {
            Ok(()) => self.add("Every check passed."),
            Err(error) => self.0.extend(["error: ", &printable(&error.to_string()), "\n"]),
        }
        self.0
    }
}
