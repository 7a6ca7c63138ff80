//! `pollmode gen`: paced traffic, synthetic or replayed.

mod capture_clock;
mod options;
mod replay;
mod sender;
mod source;

use std::thread;
use std::time::{Duration, Instant};

use indicatif::ProgressBar;
pub use options::Options;
use pollmode::pace::Timer;
use pollmode::{Config, Counts, DeviceSpec, DropReason, Error, Port, PortConfig, Result, Runtime};
use replay::Replay;
use sender::{Sender, Sent};
use source::{Source, Synthetic};

use crate::console;
use crate::signals::Interruption;
use crate::text::format::drops;
use crate::traffic::{self, FCS, Frames, IpHost, Rate, with_bits};

/// How often to look for signals and failures.
const TICK: Duration = Duration::from_millis(20);
/// Time for the workers to start before the first frame is due, in nanoseconds.
const START_DELAY: u64 = 5_000_000;
/// Seconds. Lateness below this gets no warning, since one preemption can cause it.
const MIN_WARNING_LATENESS: f64 = 0.001;
/// Seconds. Lateness below this never fails the run, since a busy host can cause it at any rate.
const MIN_FAILING_LATENESS: f64 = 1.0;

pub fn run(options: &Options) -> Result<()> {
    let interruption = Interruption::catch()?;
    let ((mut endpoints, destinations), cpus) = (options.flow.load(None)?, options.cores.cpus(1)?);
    let (sizes, queues) = (options.sizes(&endpoints)?, options.queues(cpus.len())?);
    let longest = sizes.iter().copied().max().unwrap_or_default();

    let mut output = PortConfig::default();
    (output.rx_queues, output.tx_queues) = (options.flow.gateway.is_some().into(), queues);
    let capture = options.replay.as_ref().map(|path| {
        DeviceSpec::new("net_pcap_replay")
            .with("rx_pcap", path)
            .with("add_ethernet", 1)
            .with("infinite_rx", u8::from(options.repeats))
    });
    let mut devices = vec![(&options.tx, output)];
    devices.extend(capture.iter().map(|capture| (capture, PortConfig::default())));
    let mut config = Config::default();
    config.input_files = options.flow.files();
    let runtime = traffic::open(&devices, longest, &endpoints, config)?;
    let port = runtime.ports()[0].clone();
    traffic::check_fit(&port, longest, &endpoints)?;
    traffic::start(&runtime, &interruption)?;

    endpoints.macs[0] = options.flow.src_mac.unwrap_or(port.info().mac);
    let mut tx = (0..queues).map(|queue| port.tx_queue(queue)).collect::<Result<Vec<_>>>()?;
    let mut listener = None;
    if let Some(gateway) = options.flow.gateway {
        let (host, mut rx) = (IpHost(endpoints), [port.rx_queue(0)?]);
        endpoints.macs[1] =
            host.resolve(gateway, &mut rx, &mut tx[0], &port.pool(), &interruption)?;
        let [rx] = rx;
        listener = Some((IpHost(endpoints), rx));
    }

    let timer = Timer::calibrate();
    let (start, before) = (timer.now() + START_DELAY, port.stats().tx);
    let end = options.duration.map_or(u64::MAX, |duration| {
        start.saturating_add(duration.as_nanos().try_into().unwrap_or(u64::MAX))
    });
    let mut workers: Vec<_> = cpus.iter().map(|_| Vec::new()).collect();
    for (nth, tx) in (0..).zip(tx) {
        let source = if let Some(capture) = runtime.ports().get(1) {
            let replay = Replay::new(options, capture.rx_queue(0)?, port.info().mtu, start);
            Source::Replay(Box::new(replay))
        } else {
            let queue = (nth, queues.into());
            let frames = Frames::new(&endpoints, destinations.as_ref(), &sizes, queue);
            Source::Synthetic(Synthetic::new(options, frames, queue, start))
        };
        let share =
            options.count.map_or(u64::MAX, |count| traffic::queue_share(count, nth, queues.into()));
        let sender = Sender::new(tx, port.pool(), source, listener.take(), share, end, options);
        workers[nth as usize % cpus.len()].push(sender);
    }
    let (sent, result) = supervise(options, &runtime, &cpus, workers, timer, &interruption);
    let skipped = runtime.ports().get(1).map_or(Ok(()), check_skipped);
    // Closing waits for frames in flight, and counts those that are never sent.
    let result = runtime.close().and(result);
    let counts = port.stats().tx.since(&before);
    let on_schedule = report(options, &counts, &sent, (start, end), interruption.is_requested());
    result.and(check_losses(&port)).and(skipped).and(on_schedule)
}

/// Runs the workers until they are done, or a signal or a failure ends them.
fn supervise(
    options: &Options,
    runtime: &Runtime,
    cpus: &[usize],
    workers: Vec<Vec<Sender>>,
    timer: Timer,
    interruption: &Interruption,
) -> (Vec<Sent>, Result<()>) {
    let (progress, start, mut result) = (ProgressBar::new_spinner(), Instant::now(), Ok(()));
    let work = |senders, caches, stop: &_| sender::work(senders, caches, timer, stop);
    let outcomes = traffic::run_workers(runtime, cpus, workers, work, |finished| {
        let mut last_up = Instant::now();
        while result.is_ok() && !interruption.is_requested() && finished() < cpus.len() {
            thread::sleep(TICK);
            let (frames, seconds) =
                (runtime.ports()[0].stats().tx.packets, start.elapsed().as_secs());
            progress.set_message(format!("{frames} frames in {seconds} s"));
            result = runtime.check();
            if !options.writes_capture() || runtime.ports()[0].info().link_up {
                last_up = Instant::now();
            } else if last_up.elapsed() > sender::STALL_TIMEOUT {
                let down =
                    format!("the capture could not be written for {:?}", sender::STALL_TIMEOUT);
                result = result.clone().and(Err(Error::runtime(down)));
            }
        }
    });
    progress.finish_and_clear();
    let sent: Vec<_> = outcomes.iter().flatten().flatten().copied().collect();
    if sent.iter().any(|sent| sent.is_stalled) {
        let stalled =
            Error::runtime(format!("the port has taken no frame for {:?}", sender::STALL_TIMEOUT));
        result = Err(stalled.with_remedy("check its link, and that the far end receives"));
    }
    (sent, outcomes.into_iter().try_for_each(|outcome| outcome.map(drop)).and(result))
}

/// Prints what was sent, and fails if that was far below the rate that was asked for.
fn report(
    options: &Options,
    counts: &Counts,
    sent: &[Sent],
    (start, end): (u64, u64),
    is_interrupted: bool,
) -> Result<()> {
    // The duration includes the gap after the last frame. Otherwise two frames at 1 pps would be reported as 2 pps.
    let next_due = sent.iter().map(|sent| sent.next_due.min(end)).min().filter(|_| !is_interrupted);
    let ran_out = sent.iter().any(|sent| sent.overdue_since.is_some()).then_some(end);
    let finished = sent.iter().map(|sent| sent.last).chain(next_due).chain(ran_out).max();
    let seconds = finished.unwrap_or(start).saturating_sub(start).max(1) as f64 / 1e9;
    let (frames, bytes) = (counts.packets, counts.bytes + counts.packets * FCS as u64);
    let (rate, size) = (frames as f64 / seconds, bytes as f64 / frames.max(1) as f64);
    console::print(format_args!(
        "Sent {frames} frames, {bytes} bytes with their FCS, in {seconds:.3} s\nRate: {}\n",
        with_bits(rate, size)
    ));

    let lateness = |sent: &Sent| {
        sent.overdue_since.map_or(sent.last.saturating_sub(sent.next_due), |since| end - since)
    };
    let behind = sent.iter().map(lateness).max().unwrap_or(0) as f64 / 1e9;
    if options.rate() == Some(Rate::Max) || behind <= (seconds / 100.0).max(MIN_WARNING_LATENESS) {
        return Ok(());
    }
    let late = Error::runtime(format!(
        "the generator could not keep to its schedule, and ended {behind:.3} s behind"
    ))
    .with_remedy("ask for less, use more cores, or see that the far end receives");
    if behind > (seconds / 10.0).max(MIN_FAILING_LATENESS) {
        return Err(late);
    }
    log::warn!("{late}");
    Ok(())
}

/// How many frames were dropped and why, such as `oversize=3 link_down=1`, if any were.
fn losses(counts: &Counts) -> Option<(u64, String)> {
    let reasons: Vec<_> = drops("", counts).collect();
    (counts.total_dropped() > 0).then(|| (counts.total_dropped(), reasons.join(" ")))
}

fn check_skipped(capture: &Port) -> Result<()> {
    let Some((count, reasons)) = losses(&capture.stats().rx) else { return Ok(()) };
    Err(Error::runtime(format!("{count} frames of the capture were not sent: {reasons}"))
        .with_remedy("filter them out first, as with `tshark -Y eth`"))
}

fn check_losses(port: &Port) -> Result<()> {
    let counts = port.stats().tx;
    let Some((count, reasons)) = losses(&counts) else { return Ok(()) };
    let lost = Error::runtime(format!("the port did not send {count} frames: {reasons}"));
    Err(lost.with_remedy(if counts.dropped(DropReason::Truncated) > 0 {
        "the capture has only the start of some; capture them whole, as with `tcpdump -s 0`"
    } else {
        "check its link and its MTU"
    }))
}
