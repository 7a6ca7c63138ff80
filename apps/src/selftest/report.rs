//! The report, which is printed and written as it grows. It has no name or address of the host.

use std::collections::HashSet;
use std::fmt::Display;
use std::sync::mpsc::Receiver;
use std::time::Duration;

use clap::ValueEnum;
use itertools::Itertools;
use pollmode::driver::pci::Function;
use pollmode::service::printable;
use pollmode::{DeviceSpec, Error, Port, Result};

use super::{Options, warnings};
use crate::console;
use crate::host::Host;
use crate::result_file::ResultFile;

/// A failed comparison can hold whole frames.
const LONGEST_FAULT: usize = 2000;

pub struct Report {
    file: ResultFile,
    /// The first failure to write that.
    failure: Option<Error>,
    warnings: Receiver<String>,
    /// Every check opens the ports again, and would repeat these.
    seen_warnings: HashSet<String>,
}

impl Report {
    pub fn new(host: &Host, options: &Options) -> Result<Self> {
        let mut report = Self {
            file: ResultFile::open(&options.report, "--report")?,
            failure: None,
            warnings: warnings::collect(),
            seen_warnings: HashSet::new(),
        };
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
        let [from, to] = [&options.sender, receiver]
            .map(|it| format!("{it:?}{}", pci_ids(it).unwrap_or_default()));
        report.add(format_args!("From {from} to {to}"));
        if !options.without.is_empty() {
            let lacks = options.without.iter().filter_map(ValueEnum::to_possible_value);
            report.add(format_args!(
                "Not tested: {}",
                lacks.map(|it| it.get_name().to_owned()).join(", ")
            ));
        }
        report.failure.take().map_or(Ok(report), Err)
    }

    fn add(&mut self, line: impl Display) {
        console::print(format_args!("{}\n", printable(&line.to_string())));
        self.write(line);
    }

    fn write(&mut self, line: impl Display) {
        let outcome = self.file.append(format!("{}\n", printable(&line.to_string())).as_bytes());
        self.failure = self.failure.take().or(outcome.err());
    }

    fn add_warnings(&mut self) {
        pollmode::logging::flush();
        while let Ok(warning) = self.warnings.try_recv() {
            if self.seen_warnings.insert(warning.clone()) {
                self.add(format_args!("    warning: {warning}"));
            }
        }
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
        self.add_warnings();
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
        self.add_warnings();
    }

    /// Ends it with the run's `outcome`. The caller prints any error.
    pub fn finish(mut self, outcome: Result<()>) -> Result<()> {
        self.add_warnings();
        match &outcome {
            Ok(()) => self.add("Every check passed."),
            Err(error) => self.write(format_args!("error: {error}")),
        }
        self.failure.map_or(outcome, Err)
    }
}

/// The vendor and device IDs of the PCI function that `device` names.
fn pci_ids(device: &DeviceSpec) -> Option<String> {
    let named = device.args().find_map(|(key, value)| value.filter(|_| key == "dev"));
    let function = Function::at(named.unwrap_or(device.name())).ok()?;
    Some(format!(" ({:04x}:{:04x})", function.vendor()?, function.device()?))
}
