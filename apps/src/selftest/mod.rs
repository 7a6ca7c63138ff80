//! `pollmode selftest`: the conformance suite on the user's own cards, with a report for a bug.

mod cable;
mod guard;
mod report;
mod warnings;

use std::io::{self, Write};
use std::panic::{self, AssertUnwindSafe};
use std::path::PathBuf;
use std::sync::mpsc;
use std::time::Instant;

use clap::{Args, ValueEnum};
use pollmode::driver::Drivers;
use pollmode::testkit::conformance::{Ability, CHECKS, Rig};
use pollmode::{DeviceSpec, Error, Result};
use report::Report;

use crate::host::Host;
use crate::signals::{CHECK_INTERVAL, Interruption};

/// Within every card's default rings, for a cable that has no flow control.
const WINDOW: u64 = 256;

#[derive(Args)]
pub struct Options {
    /// The port that sends: a PCI address, or a device as testpmd's --vdev takes it
    #[arg(value_name = "DEVICE")]
    sender: DeviceSpec,
    /// The port at the other end of its cable [default: the same one, with a loopback plug]
    #[arg(value_name = "DEVICE")]
    receiver: Option<DeviceSpec>,
    /// Where to write the report
    #[arg(long, value_name = "FILE", default_value = "pollmode-selftest.txt")]
    report: PathBuf,
    /// What the ports are known to lack; several go between commas
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    without: Vec<Lack>,
    /// Even if the host is using an interface
    #[arg(long)]
    force: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
enum Lack {
    /// An MTU of 9000, which must then be refused
    JumboFrames,
    /// Isolated ports, likewise
    Isolation,
    /// Filling up within 6,000 frames
    Overload,
    /// Receiving other stations' frames, as an untrusted virtual function cannot
    Promiscuity,
    /// Counting the frames that there is no room for
    DropCounts,
}

impl Lack {
    fn ability(self) -> Ability {
        match self {
            Self::JumboFrames => Ability::JumboFrames,
            Self::Isolation => Ability::Isolation,
            Self::Overload => Ability::Overload,
            Self::Promiscuity => Ability::Promiscuity,
            Self::DropCounts => Ability::DropCounts,
        }
    }
}

pub fn run(options: &Options) -> Result<()> {
    let (host, interruption) = (Host("/".into()), Interruption::catch()?);
    let rig = rig(options, &host)?;
    let mut report = Report::new(&host, options)?;
    acknowledge(interruption.clone());
    let outcome = cable::check(&rig, &interruption, &mut report)
        .and_then(|()| run_checks(&rig, &interruption, &mut report));
    let outcome = report.finish(outcome);
    let _ = writeln!(io::stderr(), "The report is in {}.", options.report.display());
    outcome
}

/// Answers Ctrl-C at once, since a check cannot be interrupted.
fn acknowledge(interruption: Interruption) {
    std::thread::spawn(move || {
        while !interruption.is_requested() {
            std::thread::sleep(CHECK_INTERVAL);
        }
        let _ = writeln!(
            io::stderr(),
            "Ending after this check. A second signal ends it now, and may leave an MTU raised."
        );
    });
}

fn rig(options: &Options, host: &Host) -> Result<Rig> {
    let mut names = options.receiver.iter().chain([&options.sender]).map(DeviceSpec::name);
    if let Some(name) = names.find(|name| host.link(format!("sys/class/net/{name}")).is_some()) {
        return Err(Error::config(format!("`{name}` is an interface, and not a device"))
            .with_remedy(format!("give it a driver, as in `net_af_packet0,iface={name}`")));
    }
    let port_of = |device: &DeviceSpec| match <[_; 1]>::try_from(
        Drivers::default().ports_of(device.clone())?,
    ) {
        Ok([port]) if options.force => Ok(port),
        Ok([port]) => guard::check(host, &port).map(|()| port),
        Err(ports) => {
            Err(Error::config(format!("`{}` stands for {} ports", device.name(), ports.len()))
                .with_remedy("name one, by its interface"))
        }
    };
    let sender = port_of(&options.sender)?;
    let receiver = options.receiver.as_ref().map_or_else(|| Ok(sender.clone()), port_of)?;
    let rig = Rig::of(sender, receiver).with_window(WINDOW).ignoring_allocations();
    Ok(options.without.iter().map(|lack| lack.ability()).fold(rig, Rig::without))
}

fn run_checks(rig: &Rig, interruption: &Interruption, report: &mut Report) -> Result<()> {
    // A check fails by panicking. Unwinding then closes its ports, which undoes what they changed.
    let (sender, panics) = mpsc::channel();
    panic::set_hook(Box::new(move |panic| drop(sender.send(panic.to_string()))));
    let mut failures = 0;
    for (name, check) in CHECKS {
        if interruption.is_requested() {
            return Err(Error::runtime("it was interrupted"));
        }
        let start = Instant::now();
        let has_returned = panic::catch_unwind(AssertUnwindSafe(|| check(rig))).is_ok();
        let faults: Vec<_> = panics.try_iter().collect();
        let has_passed = has_returned && faults.is_empty();
        failures += usize::from(!has_passed);
        report.add_check(name, has_passed, start.elapsed(), &faults);
    }
    if failures == 0 {
        return Ok(());
    }
    Err(Error::runtime(format!("{failures} of {} checks failed", CHECKS.len()))
        .with_remedy("see that nothing else sends on the cable, and attach the report to a bug"))
}
