//! The test parameters: RFC 2544's, except where the options change them.

use std::time::Duration;

use humantime::format_duration;
use pollmode::{Error, Result};

use super::options::{Options, Suite};
use super::results::Subject;
use super::stamp::Stamp;
use crate::traffic::{Endpoints, Rate, Size};

const SIZES: [u16; 7] = [64, 128, 256, 512, 1024, 1280, 1518];
const TRIAL: Duration = Duration::from_mins(1);
const LATENCY_TRIAL: Duration = Duration::from_mins(2);
const BURST_TRIAL: Duration = Duration::from_secs(2);
/// The wait after the learning frames, and for a trial's last frames.
const WAIT: Duration = Duration::from_secs(2);
const REST: Duration = Duration::from_secs(5);
const LATENCY_REPEATS: u32 = 20;
const BURST_REPEATS: u32 = 50;

#[derive(Clone, Debug)]
pub struct Method {
    pub suite: Suite,
    pub sizes: Vec<Size>,
    /// The shortest frame that has room for a stamp.
    pub least_size: usize,
    pub trial: Duration,
    pub latency_trial: Duration,
    /// How long the longest burst lasts.
    pub burst_trial: Duration,
    pub learn: Duration,
    pub wait: Duration,
    pub rest: Duration,
    pub latency_repeats: u32,
    pub burst_repeats: u32,
    pub latency_rate: Option<Rate>,
    pub max_rate: Rate,
    /// These two are fractions.
    pub tolerance: f64,
    pub resolution: f64,
    /// The name of each way that frames are sent.
    pub directions: &'static [&'static str],
}

impl Method {
    pub fn new(options: &Options, endpoints: &Endpoints) -> Result<Self> {
        let least_size = endpoints.size_with(Stamp::LEN);
        if let Some(size) = options.sizes.iter().find(|size| size.cycle(least_size)[0] < least_size)
        {
            let small = Error::config(format!(
                "a frame of {size} bytes has no room for its headers and a stamp"
            ));
            return Err(small.with_remedy(format!("use at least {least_size}")));
        }
        let has_latency = matches!(options.suite, Suite::Latency | Suite::Rfc2544);
        let has_repeats = has_latency || options.suite == Suite::BackToBack;
        let refuse = |cause, remedy| Err(Error::config(cause).with_remedy(remedy));
        if options.rate.is_some() && !has_latency {
            return refuse("--rate is for latency", "bound the other tests with --max-rate");
        }
        if options.outputs.hdr_log.is_some() && !has_latency {
            return refuse("--hdr-log is for latency", "leave it out");
        }
        if options.repeat.is_some() && !has_repeats {
            return refuse("--repeat is for latency and back-to-back", "leave it out");
        }
        let directions: &[_] = match (options.is_round_trip(), options.bidirectional) {
            (false, false) => &["forward"],
            (false, true) => &["forward", "reverse"],
            (true, false) => &["round trip"],
            (true, true) => {
                return refuse("a round trip goes both ways already", "leave --bidirectional out");
            }
        };
        let mut sizes = options.sizes.clone();
        if sizes.is_empty() {
            sizes.extend(SIZES.map(|size| Size::Bytes(size.max(least_size as u16))));
        }
        // A short `--trial` scales the other waits and the repeats down too.
        let trial = options.trial.unwrap_or(TRIAL);
        let scale = trial.div_duration_f64(TRIAL).min(1.0);
        let scaled = |time: Duration| Duration::from_millis(time.mul_f64(scale).as_millis() as u64);
        let repeats = |count: u32| {
            let least = (1..=count).find(|&fewer| f64::from(fewer) >= f64::from(count) * scale);
            options.repeat.or(least).unwrap_or(count)
        };
        Ok(Self {
            suite: options.suite,
            sizes,
            least_size,
            trial,
            latency_trial: options.trial.unwrap_or(LATENCY_TRIAL),
            burst_trial: trial.min(BURST_TRIAL),
            learn: scaled(WAIT).max(Duration::from_millis(10)),
            wait: options.wait.unwrap_or(scaled(WAIT).max(Duration::from_millis(200))),
            rest: options.rest.unwrap_or(scaled(REST)),
            latency_repeats: repeats(LATENCY_REPEATS),
            burst_repeats: repeats(BURST_REPEATS),
            latency_rate: options.rate,
            max_rate: options.max_rate.unwrap_or(Rate::Max),
            tolerance: options.loss_tolerance,
            resolution: options.resolution,
            directions,
        })
    }

    /// The tests to run for each size, in order.
    pub fn tests(&self) -> Vec<Suite> {
        match self.suite {
            Suite::Rfc2544 => {
                vec![Suite::Throughput, Suite::Latency, Suite::Loss, Suite::BackToBack]
            }
            Suite::Latency if self.latency_rate.is_none() => {
                vec![Suite::Throughput, Suite::Latency]
            }
            one => vec![one],
        }
    }

    pub fn mean_size(&self, size: Size) -> f64 {
        let cycle = size.cycle(self.least_size);
        cycle.iter().sum::<usize>() as f64 / cycle.len() as f64
    }

    /// The subject of a result, for each direction.
    pub fn subjects(&self, test: Suite, frame_size: Size) -> impl Iterator<Item = Subject> {
        let mean_frame_size = self.mean_size(frame_size);
        let subject = move |&direction| Subject { test, direction, frame_size, mean_frame_size };
        self.directions.iter().map(subject)
    }

    /// Each way in which this is not what RFC 2544 asks for.
    pub fn departures(&self) -> Vec<String> {
        let runs = |test| self.tests().contains(&test);
        let (latency, bursts) = (runs(Suite::Latency), runs(Suite::BackToBack));
        let rates = runs(Suite::Throughput) || runs(Suite::Loss);
        let times = [
            (rates, "Trials last", self.trial, TRIAL),
            (latency, "Latency trials last", self.latency_trial, LATENCY_TRIAL),
            (bursts, "The longest burst lasts", self.burst_trial, BURST_TRIAL),
            (true, "The wait after the learning frames is", self.learn, WAIT),
            (true, "The wait for a trial's last frames is", self.wait, WAIT),
            (true, "The rest between trials is", self.rest, REST),
        ];
        let times =
            times.into_iter().filter(|&(applies, _, ours, theirs)| applies && ours < theirs);
        let times = times.map(|(_, what, ours, theirs)| {
            format!("{what} {}, not {} s.", format_duration(ours), theirs.as_secs())
        });
        let counts = [
            (latency, "Latency trials", self.latency_repeats, LATENCY_REPEATS),
            (bursts, "Back-to-back searches", self.burst_repeats, BURST_REPEATS),
        ];
        let counts =
            counts.into_iter().filter(|&(applies, _, ours, theirs)| applies && ours < theirs);
        let counts = counts.map(|(_, what, ours, theirs)| format!("{what}: {ours}, not {theirs}."));
        let others = [
            (
                SIZES.iter().any(|&size| !self.sizes.contains(&Size::Bytes(size))),
                "Not all of the seven standard frame sizes are tested.",
            ),
            (self.suite == Suite::Rfc2544, "System recovery and reset are not tested."),
            (self.directions.len() == 1, "Frames are sent one way only."),
            (
                (rates || bursts) && self.max_rate == Rate::Max,
                "The highest rate is the generator's, not the medium's.",
            ),
            (
                latency && self.latency_rate.is_some(),
                "Latency is measured at a given rate, not at the throughput.",
            ),
            (
                latency,
                "Latency is timed in software and on every frame, not on the wire and on one.",
            ),
        ];
        let others = others.into_iter().filter(|(applies, _)| *applies);
        times.chain(counts).chain(others.map(|(_, text)| text.to_owned())).collect()
    }
}
