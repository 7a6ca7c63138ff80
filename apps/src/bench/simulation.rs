//! The RFC 2544 tests against simulated devices with known results. Frames are paced and counted by the real code,
//! on a virtual clock.

use std::collections::VecDeque;

use clap::Parser;
use pollmode::pace::Pacer;

use super::method::Method;
use super::options::Options;
use super::procedure::Procedure;
use super::results::Entry;
use super::rx_counter::RxCounter;
use super::stall::StallDetector;
use super::stamp::Stamp;
use super::trial::{Amount, DirectionStats, Offer, Purpose, Stop, Tester, Trial};

#[derive(Clone)]
struct Simulation {
    /// The device: frames a second, how many it can hold, and nanoseconds after its queue.
    capacity: f64,
    buffer: usize,
    delay: u64,
    /// It loses every so many frames of a trial, whatever the load.
    loses_every: u64,
    /// Our own limits, in frames a second.
    generator: f64,
    receiver: f64,
    /// The generator stops for so many nanoseconds, so far into each trial.
    stall: u64,
    stall_at: u64,
    trials_left: u32,
    seconds_sent: f64,
}

const DEVICE: Simulation = Simulation {
    capacity: 50_000.0,
    buffer: 20,
    delay: 0,
    loses_every: u64::MAX,
    generator: 1e6,
    receiver: 1e9,
    stall: 0,
    stall_at: 50_000_000,
    trials_left: u32::MAX,
    seconds_sent: 0.0,
};

/// A queue that is served at a steady rate. It has the times at which its frames will leave.
struct Queue(VecDeque<f64>);

impl Queue {
    fn offer(&mut self, now: f64, rate: f64, room: usize) -> Option<f64> {
        while self.0.pop_front_if(|leaves| *leaves <= now).is_some() {}
        let leaves = self.0.back().unwrap_or(&now) + 1e9 / rate;
        (self.0.len() < room).then(|| self.0.push_back(leaves)).map(|()| leaves)
    }
}

impl Tester for Simulation {
    #[expect(clippy::cast_sign_loss, reason = "times are not negative")]
    fn run(&mut self, offer: &Offer) -> Result<Trial, Stop> {
        self.trials_left = self.trials_left.checked_sub(1).ok_or(Stop::Interrupted)?;
        let (first, pacer) = (
            Stamp { run: 1, trial: 1, stream: 0, sequence: 0, sent: 0 },
            Pacer::constant(0, offer.rate),
        );
        let mut rx_counter =
            RxCounter::new(first, std::slice::from_ref(&pacer), offer.purpose == Purpose::Latency);
        let (mut device, mut ours, mut stats, mut now) =
            (Queue(VecDeque::new()), Queue(VecDeque::new()), DirectionStats::default(), 0.0_f64);
        let mut stalls = StallDetector::default();
        let deadline = if let Amount::Time(time) = offer.amount {
            time.as_secs_f64() * 1.05e9
        } else {
            f64::INFINITY
        };
        while stats.sent < offer.frames() && now < deadline {
            let due = pacer.due_after(stats.sent);
            let resumes = self.stall_at + self.stall;
            now =
                now.max(if (self.stall_at..resumes).contains(&due) { resumes } else { due } as f64);
            stalls.observe(
                pacer.backlog(now as u64).saturating_sub(stats.sent).max(1),
                1,
                offer.rate,
            );
            let stamp = Stamp { sequence: stats.sent as u32, sent: now as u64, ..first };
            stats.sent += 1;
            if let Some(leaves) = device
                .offer(now, self.capacity, self.buffer)
                .filter(|_| stats.sent % self.loses_every != 0)
            {
                stats.own_drops += u64::from(
                    ours.offer(leaves, self.receiver, 8)
                        .map(|_| rx_counter.record(Some(stamp), leaves as u64 + self.delay))
                        .is_none(),
                );
            }
            now += 1e9 / self.generator;
        }
        stats.add(&rx_counter.stats);
        stats.rushed = stalls.frames;
        stats.seconds = now.max(pacer.due_after(stats.sent) as f64) / 1e9;
        self.seconds_sent += stats.seconds;
        Ok(Trial { offer: *offer, per_direction: vec![stats], counters: [].into() })
    }
}

#[derive(Parser)]
struct Line {
    #[command(flatten)]
    options: Options,
}

fn method(arguments: &str) -> Method {
    let options = Line::parse_from(format!("bench --tx a --rx b {arguments}").split(' ')).options;
    Method::new(&options, &options.flow.load(None).unwrap().0).unwrap()
}

fn measure(simulation: &mut Simulation, arguments: &str) -> Vec<Entry> {
    let method = method(&format!("--sizes 64 {arguments}"));
    let mut procedure = Procedure::new(&method, method.sizes[0]);
    let outcome = method.tests().into_iter().try_for_each(|test| procedure.run(test, simulation));
    assert_eq!(outcome.is_err(), simulation.trials_left == 0);
    procedure.entries
}

#[track_caller]
fn assert_brackets(truth: f64, lower: Option<f64>, upper: Option<f64>, resolution: f64) {
    let (lower, upper) = (lower.unwrap(), upper.unwrap());
    // A trial has a whole number of frames.
    assert!(
        lower - 1.0 <= truth && truth <= upper + 1.0 && upper <= lower * (1.0 + resolution),
        "{truth} in {lower} to {upper}"
    );
}

#[test]
fn both_throughputs_are_within_the_resolution() {
    for (capacity, buffer) in [(50_000.0, 20), (1_234.0, 5), (199_000.0, 500), (20_000.0, 8_000)] {
        for (flags, resolution) in
            [("--max-rate 300kpps", 0.005), ("--resolution 0.1%", 0.001), ("--resolution 5", 0.05)]
        {
            let mut device = Simulation { capacity, buffer, ..DEVICE };
            let entries =
                measure(&mut device, &format!("throughput --trial 2s --loss-tolerance 2% {flags}"));
            let (entry, figures) = (&entries[0], &entries[0].figures);
            // In a trial it passes on what it can serve, and then what it holds.
            let truth = capacity + (buffer - 1) as f64 / 2.0;
            assert_brackets(
                truth,
                figures.throughput_pps,
                figures.throughput_upper_pps,
                resolution,
            );
            assert_brackets(
                truth / 0.98,
                figures.tolerated_pps,
                figures.tolerated_upper_pps,
                resolution,
            );
            assert!(
                entry.valid && entry.lost == 0 && entry.stats.seconds > 1.99,
                "only a full trial confirms"
            );
        }
    }
}

#[test]
fn short_trials_do_most_of_the_search() {
    let mut device = Simulation { capacity: 2000.0, buffer: 3, ..DEVICE };
    measure(&mut device, "throughput --max-rate 100kpps");
    assert!(device.seconds_sent < 6.0 * 60.0, "{} s", device.seconds_sent);
}

#[test]
fn steady_loss_separates_the_two_rates() {
    let lossy = |loses_every| {
        measure(&mut Simulation { loses_every, ..DEVICE }, "throughput --trial 1s").remove(0)
    };
    let figures = lossy(1000).figures;
    assert_brackets(999.5, figures.throughput_pps, figures.throughput_upper_pps, 0.005);
    assert_brackets(
        50_019.0 * 0.999 / 0.995,
        figures.tolerated_pps,
        figures.tolerated_upper_pps,
        0.005,
    );
    let hopeless = lossy(2);
    assert!(
        !hopeless.valid
            && hopeless.figures.throughput_pps.is_none()
            && hopeless.notes[0].contains("every rate")
    );
}

#[test]
fn the_device_is_never_blamed_for_the_tester() {
    for (mut simulation, limit, reason) in [
        (Simulation { generator: 20_000.0, ..DEVICE }, 20_000.0, "could not offer"),
        (Simulation { receiver: 20_000.0, ..DEVICE }, 20_000.0, "our own receive side"),
        (Simulation { stall: 20_000_000, ..DEVICE }, 1000.0, "stalled"),
    ] {
        let entries = measure(&mut simulation, "rfc2544 --trial 1s --max-rate 40kpps");
        let (entry, figures) = (&entries[0], &entries[0].figures);
        assert!(
            !entry.valid
                && entry.notes[0].contains(reason)
                && figures.throughput_upper_pps.is_none(),
            "{:?}",
            entry.notes
        );
        assert!(
            (figures.throughput_pps.unwrap() / limit - 1.0).abs() < 0.1,
            "{:?}",
            figures.throughput_pps
        );
        let blamed = |entry: &Entry| {
            entry.valid && (entry.lost > 0 || entry.figures.loss_percent > Some(0.0))
        };
        assert!(
            !entries.iter().any(blamed) && !entries[2].valid && !entries[entries.len() - 1].valid
        );
    }
    let capped = measure(&mut DEVICE.clone(), "throughput --trial 1s --max-rate 10kpps").remove(0);
    assert!(
        capped.valid
            && capped.figures.throughput_pps == Some(10_000.0)
            && capped.notes[0].contains("--max-rate")
    );
    assert!(
        !measure(&mut Simulation { generator: 20_000.0, ..DEVICE }, "throughput --trial 1s")[0]
            .valid
    );
}

#[test]
fn a_short_or_late_stall_is_the_testers_fault_too() {
    for (stall, stall_at) in [(4_000_000, 50_000_000), (57_000_000, 970_000_000)] {
        let entry = measure(
            &mut Simulation { stall, stall_at, ..DEVICE },
            "throughput --trial 1s --max-rate 10kpps",
        )
        .remove(0);
        assert!(
            !entry.valid && entry.figures.throughput_upper_pps.is_none(),
            "{stall}: {:?}",
            entry.notes
        );
    }
    // The device loses 2% by itself, and much more when the generator catches up.
    let mut device = Simulation { capacity: 9800.0, stall: 200_000_000, ..DEVICE };
    let entry = measure(&mut device, "loss --trial 1s --max-rate 10kpps").remove(0);
    assert!(!entry.valid && entry.notes[0].contains("stalled"));
}

#[test]
fn latency_is_the_delay_and_a_stall_shows() {
    let device = Simulation { delay: 480_000, buffer: 1000, ..DEVICE };
    let entry =
        measure(&mut device.clone(), "latency --trial 1s --rate 10kpps --repeat 3").remove(0);
    let latency = entry.figures.latency_ns.unwrap();
    assert!(
        entry.valid
            && entry.stats.received == 30_000
            && [latency.min, latency.max].iter().all(|nanos| nanos.abs_diff(500_000) <= 500)
    );

    let figures = measure(
        &mut Simulation { stall: 30_000_000, capacity: 1e6, ..device },
        "latency --trial 1s --rate 10kpps",
    )
    .remove(0)
    .figures;
    assert!(
        figures.latency_ns.unwrap().max < 490_000
            && figures.latency_since_due_ns.unwrap().max.abs_diff(30_481_000) < 31_000
    );
}

#[test]
fn loss_falls_with_the_load_until_two_loads_lose_nothing() {
    let entries = measure(&mut DEVICE.clone(), "loss --trial 1s --max-rate 80kpps");
    assert!(
        entries
            .iter()
            .map(|entry| entry.figures.load_percent.unwrap())
            .eq([100, 90, 80, 70, 60, 50])
    );
    for Entry { figures, valid, .. } in entries {
        let truth = (100.0 * (1.0 - 50_020.0 / (800.0 * f64::from(figures.load_percent.unwrap()))))
            .max(0.0);
        assert!(valid && (figures.loss_percent.unwrap() - truth).abs() < 0.01, "{truth}");
    }
}

#[test]
fn the_longest_burst_follows_from_the_buffer() {
    for buffer in [2, 20, 777, 9000] {
        let entry = measure(
            &mut Simulation { buffer, ..DEVICE },
            "back-to-back --trial 1s --max-rate 200kpps --repeat 4",
        )
        .remove(0);
        // A quarter of the burst is served while it lasts.
        let (truth, found) = (buffer as f64 / 0.75, entry.figures.burst_frames.unwrap());
        let is_close = |frames: u64| (truth * 0.995 - 2.0..=truth).contains(&(frames as f64));
        assert!(
            entry.valid && is_close(found.min) && is_close(found.max),
            "{truth}: {} to {}",
            found.min,
            found.max
        );
    }
}

#[test]
fn an_interrupted_search_gives_no_figure_that_it_has_not_confirmed() {
    let entry =
        measure(&mut Simulation { trials_left: 5, ..DEVICE }, "throughput --trial 2s").remove(0);
    assert!(
        entry.partial
            && !entry.valid
            && entry.figures.throughput_pps.is_none()
            && entry.figures.throughput_upper_pps.is_some()
    );
}

#[test]
fn each_departure_from_the_rfc_is_named() {
    assert!(method("throughput --bidirectional --max-rate 10Gbps").departures().is_empty());
    let departures = method("rfc2544 --trial 1s --sizes 64 --rate 1kpps").departures().join("\n");
    for part in [
        "Trials last 1s, not 60 s",
        "Latency trials: 1, not 20",
        "searches: 1, not 50",
        "frame sizes",
        "one way",
        "given rate",
        "rest between",
    ] {
        assert!(departures.contains(part), "{part}: {departures}");
    }
}
