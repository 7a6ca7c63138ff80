//! The four RFC 2544 tests, and how each derives its results from trials.

use std::time::Duration;

use super::back_to_back;
use super::method::Method;
use super::options::Suite;
use super::results::{Entry, Figures, Percentiles, Spread};
use super::throughput::{Bounds, Search};
use super::trial::{
    Amount, DirectionStats, Offer, Purpose, Stop, Tester, TesterFault, Trial, Verdict,
};
use crate::traffic::{Rate, Scaled, Size};

/// The most attempts at a trial that the tester may have made invalid.
const ATTEMPTS: usize = 3;
/// How long the generator's own highest rate is measured for, at most.
const MAX_RATE_TRIAL: Duration = Duration::from_secs(1);
/// A throughput is valid if the device is known to fail within this factor of it.
const WIDEST_BOUNDS: f64 = 1.1;

/// Runs a trial, and repeats it if the tester made it unclear or `must_repeat` says so.
pub fn with_retries(
    tester: &mut dyn Tester,
    offer: &Offer,
    must_repeat: fn(&Trial) -> bool,
) -> Result<Trial, Stop> {
    let mut trial = tester.run(offer)?;
    for attempts in 1..ATTEMPTS {
        let is_far_short = offer.rate.is_finite() && trial.offered_rate() < offer.rate * 0.8;
        let is_unclear = matches!(trial.verdict(0.0), Verdict::Unclear(_)) || must_repeat(&trial);
        // Falling far short twice is the generator's limit, not a passing stall.
        if !is_unclear || (is_far_short && attempts > 1) {
            break;
        }
        trial = tester.run(offer)?;
    }
    Ok(trial)
}

/// The tests of one frame size. Each adds its entries, even when it is stopped early.
pub struct Procedure<'a> {
    method: &'a Method,
    size: Size,
    max_rate: Option<f64>,
    throughput: Option<f64>,
    pub entries: Vec<Entry>,
}

impl<'a> Procedure<'a> {
    pub fn new(method: &'a Method, size: Size) -> Self {
        let max_rate = Some(method.max_rate.frames_per_second(method.mean_size(size)))
            .filter(|rate| rate.is_finite());
        Self { method, size, max_rate, throughput: None, entries: Vec::new() }
    }

    pub fn run(&mut self, test: Suite, tester: &mut dyn Tester) -> Result<(), Stop> {
        let first = self.entries.len();
        let outcome = match test {
            Suite::Throughput => self.throughput(tester),
            Suite::Latency => self.latency(tester),
            Suite::Loss => self.loss(tester),
            Suite::BackToBack | Suite::Rfc2544 => self.back_to_back(tester),
        };
        for entry in self.entries[first..].iter_mut().filter(|_| outcome.is_err()) {
            // Each load of the loss test stands by itself.
            (entry.partial, entry.valid) = (true, entry.valid && test == Suite::Loss);
            entry.notes.push("the test was cut short".to_owned());
        }
        outcome
    }

    /// The highest rate to try. If none was given, the generator's own is measured once.
    fn max_rate(&mut self, tester: &mut dyn Tester) -> Result<f64, Stop> {
        if let Some(rate) = self.max_rate {
            return Ok(rate);
        }
        let offer = Offer::timed(self.size, f64::INFINITY, self.method.trial.min(MAX_RATE_TRIAL));
        Ok(*self.max_rate.insert(tester.run(&offer)?.offered_rate().max(1.0)))
    }

    /// Adds an entry for each direction. It is valid if there are no `problems`.
    fn add(
        &mut self,
        test: Suite,
        per_direction: &[DirectionStats],
        problems: &[String],
        remarks: &[String],
        figures: impl Fn(&DirectionStats) -> Figures,
    ) {
        for (subject, stats) in self.method.subjects(test, self.size).zip(per_direction) {
            let anomalies = [
                (stats.duplicates, "came twice"),
                (stats.reordered, "came out of order"),
                (stats.stragglers, "of an earlier trial came late; raise --wait"),
            ];
            let anomalies = anomalies
                .into_iter()
                .filter(|(count, _)| *count > 0)
                .map(|(count, what)| format!("{count} frames {what}"));
            self.entries.push(Entry {
                subject,
                valid: problems.is_empty(),
                partial: false,
                lost: stats.lost(),
                figures: Figures {
                    offered_pps: (stats.sent > 0).then(|| stats.offered_rate()),
                    ..figures(stats)
                },
                stats: stats.clone(),
                notes: problems.iter().chain(remarks).cloned().chain(anomalies).collect(),
            });
        }
    }

    fn throughput(&mut self, tester: &mut dyn Tester) -> Result<(), Stop> {
        let mut search = Search::new(self.method, self.size, self.max_rate(tester)?);
        let outcome = search.run(tester);
        let (strict, tolerant) = (search.bounds(0.0), search.bounds(self.method.tolerance));
        let Some(reference) = strict.passed.or(search.trials.last()) else { return outcome };
        let rate = |bounds: Bounds<'_>| bounds.passed.map(Trial::proven_rate);
        let (mut problems, mut remarks) = (Vec::new(), Vec::new());
        for (bounds, name) in
            [(strict, "zero-loss"), (tolerant, "tolerated")].into_iter().filter(|_| outcome.is_ok())
        {
            match (rate(bounds), bounds.failed, bounds.tester_fault) {
                (None, _, None) => problems
                    .push(format!("there is no {name} rate: the device lost frames at every rate")),
                (None, _, Some(fault)) => {
                    problems.push(format!("there is no {name} rate: {fault}"));
                }
                (Some(passed), Some(failed), Some(fault)) if failed <= passed * WIDEST_BOUNDS => {
                    remarks.push(format!(
                        "the bounds of the {name} rate are wide: between them {fault}"
                    ));
                }
                (Some(_), _, Some(fault)) => problems
                    .push(format!("the {name} rate is only a lower bound: above it {fault}")),
                (Some(_), None, None) if self.method.max_rate == Rate::Max => {
                    problems.push(format!(
                        "the {name} rate is only a lower bound: the generator could not offer more"
                    ));
                }
                (Some(_), None, None) => remarks.push(format!(
                    "the {name} rate is --max-rate or the link's, so the device may do more"
                )),
                (Some(_), Some(_), None) => {}
            }
        }
        let figures = Figures {
            throughput_pps: rate(strict),
            throughput_upper_pps: strict.failed,
            tolerated_pps: rate(tolerant),
            tolerated_upper_pps: tolerant.failed,
            ..Figures::default()
        };
        self.throughput = figures.throughput_pps;
        self.add(Suite::Throughput, &reference.per_direction, &problems, &remarks, |_| {
            figures.clone()
        });
        outcome
    }

    /// The tester's own faults in a trial that is not part of a search.
    fn problems(trial: &Trial) -> Vec<String> {
        let short = trial.per_direction.iter().any(|stats| stats.is_short_of(&trial.offer));
        let own_drops: u64 =
            trial.per_direction.iter().map(|stats| stats.own_drops.min(stats.lost())).sum();
        let (offered, wanted) = (Scaled(trial.offered_rate()), Scaled(trial.offer.rate));
        let problems = [
            short.then(|| format!("{}: {offered}pps of {wanted}pps", TesterFault::Generator)),
            (own_drops > 0)
                .then(|| format!("{}: up to {own_drops} of those lost", TesterFault::Receiver)),
            trial.has_stall_loss().then(|| TesterFault::Stalled.to_string()),
        ];
        problems.into_iter().flatten().collect()
    }

    fn latency(&mut self, tester: &mut dyn Tester) -> Result<(), Stop> {
        let method = self.method;
        let given =
            method.latency_rate.map(|rate| rate.frames_per_second(method.mean_size(self.size)));
        let mut totals = vec![DirectionStats::default(); method.directions.len()];
        let rate = match given.or(self.throughput) {
            Some(rate) if rate.is_finite() => rate,
            Some(_) => self.max_rate(tester)?,
            None => {
                let problem = "there is no throughput to measure it at; give --rate".to_owned();
                self.add(Suite::Latency, &totals, &[problem], &[], |_| Figures::default());
                return Ok(());
            }
        };
        let offer = Offer::timed(self.size, rate, method.latency_trial);
        let (offer, mut problems) = (Offer { purpose: Purpose::Latency, ..offer }, Vec::new());
        // No trial is run again: leaving out those with a stall would hide the worst delays.
        let outcome = (0..method.latency_repeats).try_for_each(|_| {
            let trial = tester.run(&offer)?;
            add_up(&mut totals, &trial);
            if problems.is_empty() {
                problems = Self::problems(&trial);
            }
            Ok(())
        });
        let lost: u64 = totals.iter().map(DirectionStats::lost).sum();
        let remarks = Vec::from_iter(
            (lost > 0).then(|| format!("{lost} frames were lost, and so have no latency")),
        );
        totals.retain(|stats| stats.sent > 0);
        self.add(Suite::Latency, &totals, &problems, &remarks, |stats| {
            let Some(latencies) = &stats.latencies else { return Figures::default() };
            Figures {
                latency_ns: Percentiles::of(&latencies.since_sent),
                latency_since_due_ns: Percentiles::of(&latencies.since_due),
                ..Figures::default()
            }
        });
        outcome
    }

    /// From the highest rate down in steps of a tenth, until two loads in a row lose nothing.
    fn loss(&mut self, tester: &mut dyn Tester) -> Result<(), Stop> {
        let (max_rate, mut clean) = (self.max_rate(tester)?, 0);
        for load in (1..=10).rev().map(|tenths| 10 * tenths) {
            let offer =
                Offer::timed(self.size, max_rate * f64::from(load) / 100.0, self.method.trial);
            let trial = with_retries(tester, &offer, Trial::has_stall_loss)?;
            let figures = |stats: &DirectionStats| Figures {
                load_percent: Some(load),
                loss_percent: Some(
                    100.0 * stats.lost_elsewhere() as f64 / stats.sent.max(1) as f64,
                ),
                ..Figures::default()
            };
            self.add(Suite::Loss, &trial.per_direction, &Self::problems(&trial), &[], figures);
            clean = if trial.verdict(0.0) == Verdict::Passed { clean + 1 } else { 0 };
            if clean == 2 {
                break;
            }
        }
        Ok(())
    }

    fn back_to_back(&mut self, tester: &mut dyn Tester) -> Result<(), Stop> {
        let (method, max_rate) = (self.method, self.max_rate(tester)?);
        let timed = Offer::timed(self.size, max_rate, method.burst_trial);
        let rate = method.max_rate.frames_per_second(method.mean_size(self.size));
        let longest = Offer { rate, amount: Amount::Frames(timed.frames()), ..timed };
        let (mut totals, mut lengths) =
            (vec![DirectionStats::default(); method.directions.len()], Vec::new());
        let (mut problems, mut remarks) = (Vec::new(), Vec::new());
        let outcome = (0..method.burst_repeats).try_for_each(|_| {
            let found = back_to_back::search(tester, longest, method.resolution, lengths.last().copied())?;
            found.passed.iter().for_each(|trial| add_up(&mut totals, trial));
            lengths.push(found.passed.map_or(0, |trial| trial.offer.frames()));
            if let Some(tester_fault) = found.tester_fault {
                problems = vec![format!("the burst is only a lower bound: above it {tester_fault}")];
            } else if found.ceiling.is_none() {
                // At the link's rate this is a valid result. At the generator's own limit it is not.
                let notes = if rate.is_finite() { &mut remarks } else { &mut problems };
                *notes = vec!["the device took the longest burst that was tried, so this is no measure of its buffer".to_owned()];
            }
            Ok(())
        });
        if let (Some(&min), Some(&max)) = (lengths.iter().min(), lengths.iter().max()) {
            let burst_frames = (max > 0).then_some(Spread {
                min,
                mean: lengths.iter().sum::<u64>() as f64 / lengths.len() as f64,
                max,
            });
            problems.extend((max == 0).then(|| "not even one frame got through".to_owned()));
            self.add(Suite::BackToBack, &totals, &problems, &remarks, |_| Figures {
                burst_frames,
                ..Figures::default()
            });
        }
        outcome
    }
}

fn add_up(totals: &mut [DirectionStats], trial: &Trial) {
    for (total, stats) in totals.iter_mut().zip(&trial.per_direction) {
        total.add(stats);
        total.seconds += stats.seconds;
    }
}
