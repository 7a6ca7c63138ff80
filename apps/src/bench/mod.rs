//! `pollmode bench`: latency, throughput, loss and bursts, after RFC 2544.

mod back_to_back;
mod method;
mod options;
mod output;
mod procedure;
mod progress;
mod results;
mod rx_counter;
mod setup;
#[cfg(test)]
mod simulation;
mod stall;
mod stamp;
mod tester;
mod throughput;
mod trial;

use method::Method;
pub use options::Options;
use options::Suite;
use output::Outputs;
use pollmode::pace::Timer;
use pollmode::{Config, Error, Port, Result};
use procedure::Procedure;
use progress::Progress;
use results::{Entry, Report, TrialRecord};
use setup::Setup;
use tester::PortTester;
use trial::{DirectionStats, Offer, Stop, Tester, Trial};

use crate::signals::Interruption;
use crate::traffic::Rate;

pub fn run(options: &Options) -> Result<()> {
    let interruption = Interruption::catch()?;
    let (endpoints, destinations) = options.flow.load(options.rx_gateway)?;
    let method = Method::new(options, &endpoints)?;
    // A sender and a receiver, unless that would leave no CPU for the system or for a device that is a program.
    let cpus = options.cores.cpus(if pollmode::allowed_cpus().len() > 2 { 2 } else { 1 })?;
    let queues =
        options.cores.queues.unwrap_or(cpus.len().div_ceil(2 * method.directions.len()) as u16);
    let setup = Setup {
        method: &method,
        endpoints,
        destinations: destinations.as_ref(),
        cpus: &cpus,
        queues,
        timer: Timer::calibrate(),
        interruption: &interruption,
    };

    let mut config = Config::default();
    config.input_files = options.flow.files();
    config.reserved_files = Outputs::paths(&options.outputs);
    let ports = if options.is_round_trip() { 1 } else { 2 };
    let runtime = setup.open(&[&options.tx, &options.rx][..ports], config)?;
    let outputs = Outputs::open(&options.outputs)?;
    let mut tester = setup.connect(runtime, options)?;
    // A link knows its speed only once it is up.
    let max_rate =
        options.max_rate.or_else(|| line_rate(tester.runtime.ports())).unwrap_or(Rate::Max);
    let method = Method { max_rate, ..method.clone() };
    tester.setup.method = &method;
    let mut report = output::blank_report(options, &tester.setup, tester.runtime.ports());
    let outcome = measure(tester, &mut report);

    report.partial = outcome.is_err();
    let failure = if let Err(Stop::Failed(error)) = outcome { Some(error) } else { None };
    report.error = failure.as_ref().map(Error::to_string);
    // If no trial finished, keep the old result files.
    let written = if report.trials.is_empty() { Ok(()) } else { outputs.write(&report) };
    failure.map_or(written, Err)
}

/// The speed of the slowest card. That of a veth or a TAP is invented.
fn line_rate(ports: &[Port]) -> Option<Rate> {
    let cards = ports.iter().filter(|port| port.card().is_some());
    let megabits = cards.filter_map(|port| port.info().link_speed).min()?;
    Some(Rate::Bits(f64::from(megabits) * 1e6))
}

fn measure(mut tester: PortTester<'_>, report: &mut Report) -> Result<(), Stop> {
    let method = tester.setup.method;
    setup::probe(&mut tester, &method.sizes, false)?;
    if tester.sides.iter().any(|side| side.port.stats().missed_is_unknown) {
        report.warnings.push(
            "Our port cannot say what it missed, so some of the loss may be ours.".to_owned(),
        );
    }
    if method.tests().contains(&Suite::Latency) {
        report.floor_ns = tester.setup.floor()?;
    }
    let mut recorder =
        Recorder { tester, test: method.suite, progress: Progress::new(method), report };
    for &size in &method.sizes {
        let mut procedure = Procedure::new(method, size);
        let outcome = method.tests().into_iter().try_for_each(|test| {
            recorder.test = test;
            recorder.progress.begin(test, size, method);
            procedure.run(test, &mut recorder)
        });
        recorder.report.results.extend(procedure.entries);
        outcome?;
    }
    // Loss at every rate is a valid result, but a latency test with no figures is a failure.
    let is_unmeasured =
        |entry: &&Entry| entry.subject.test == Suite::Latency && entry.figures.latency_ns.is_none();
    recorder.report.results.iter().find(is_unmeasured).map_or(Ok(()), |entry| {
        let (size, notes) = (entry.subject.frame_size, entry.notes.join("; "));
        Err(Error::runtime(format!("the latency of {size}-byte frames was not measured: {notes}"))
            .into())
    })
}

/// Wraps the tester to show each trial's progress and record it in the report.
struct Recorder<'a, 'b> {
    tester: PortTester<'a>,
    test: Suite,
    progress: Progress,
    report: &'b mut Report,
}

impl Tester for Recorder<'_, '_> {
    fn run(&mut self, offer: &Offer) -> Result<Trial, Stop> {
        self.progress.show(offer);
        let trial = self.tester.run(offer)?;
        // Nothing arrived, so check that the device still forwards, and is not merely overloaded.
        if trial.per_direction.iter().any(|stats| stats.received == 0) {
            setup::probe(&mut self.tester, &[offer.size], true)?;
        }
        let paused = "Pause frames flowed, so flow control may have hidden loss; turn it off with `ethtool -A`.".to_owned();
        if trial.has_pause_frames() && !self.report.warnings.contains(&paused) {
            self.report.warnings.push(paused);
        }
        let subjects = self.tester.setup.method.subjects(self.test, offer.size);
        for (subject, stats) in subjects.zip(&trial.per_direction) {
            self.report.trials.push(TrialRecord {
                subject,
                wanted_pps: Some(offer.rate).filter(|rate| rate.is_finite()),
                offered_pps: stats.offered_rate(),
                stats: DirectionStats { latencies: None, ..stats.clone() },
                lost: stats.lost(),
                counters: trial.counters.clone(),
            });
        }
        Ok(trial)
    }
}
