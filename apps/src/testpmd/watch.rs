//! Waiting for the end of a run, and reporting meanwhile.

use std::io::{self, IsTerminal};
use std::time::{Duration, Instant};

use pollmode::{DrainWatch, Event, Result, Runtime, Workers};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;

use super::display::Rates;
use super::setup::Setup;
use crate::console;
use crate::signals::Interruption;

/// How long no packet may move before `--exit-on-eof` gives up.
const STALL: Duration = Duration::from_secs(5);
/// How often to look for signals, failures and events, and for the end of the files.
const TICK: Duration = Duration::from_millis(50);
const EOF_TICK: Duration = Duration::from_millis(2);
/// How long links get to come up before forwarding starts without them.
const LINK_PATIENCE: Duration = Duration::from_secs(3);

/// Gives links a moment to come up, so that the first packets are not lost to a link that is about to.
pub fn wait_for_links(runtime: &Runtime, interruption: &Interruption) {
    let start = Instant::now();
    // A file's link is down only when it has been read, which nothing will change.
    let is_settled =
        |info: pollmode::PortInfo| info.link_up || info.input != pollmode::driver::Input::Live;
    while !runtime.ports().iter().all(|port| is_settled(port.info()))
        && start.elapsed() < LINK_PATIENCE
        && !interruption.is_requested()
    {
        std::thread::sleep(TICK);
    }
}

/// What ends a run.
pub struct Watch<'a> {
    setup: &'a Setup,
    runtime: &'a Runtime,
    interruption: &'a Interruption,
    drain: Option<DrainWatch>,
}

impl<'a> Watch<'a> {
    pub fn new(
        setup: &'a Setup,
        runtime: &'a Runtime,
        interruption: &'a Interruption,
    ) -> Result<Self> {
        let drain = setup.flags.exit_on_eof.then(|| DrainWatch::new(runtime, STALL)).transpose()?;
        Ok(Self { setup, runtime, interruption, drain })
    }

    /// Returns when the run should end, or with the failure that ends it.
    pub fn wait(&mut self, workers: Option<&Workers>) -> Result<()> {
        let flags = &self.setup.flags;
        let period =
            Some(Duration::from_secs(flags.stats_period.into())).filter(|period| !period.is_zero());
        let ends_by_itself = flags.duration.is_some() || flags.exit_on_eof;
        let heeds_stdin = period.is_none() && !ends_by_itself;
        if heeds_stdin {
            console::print("Press enter to exit\n");
        }
        let (start, mut rates, mut next_display) =
            (Instant::now(), Rates::default(), Duration::ZERO);
        loop {
            if let Some(period) = period.filter(|_| start.elapsed() >= next_display) {
                // Displays that were missed, as by a stopped process, are not made up for.
                next_display = period * (start.elapsed().as_secs() / period.as_secs() + 1) as u32;
                if !self.display(&mut rates) && !ends_by_itself {
                    return Ok(());
                }
            }
            self.report_events();
            self.runtime.check()?;
            let remaining = flags.duration.map(|duration| duration.saturating_sub(start.elapsed()));
            if self.interruption.is_requested()
                || remaining == Some(Duration::ZERO)
                || self.is_done(workers)?
            {
                return Ok(());
            }
            let tick = if self.drain.is_some() { EOF_TICK } else { TICK };
            let until_display = period.map(|_| next_display.saturating_sub(start.elapsed()));
            let nap = remaining.into_iter().chain(until_display).fold(tick, Duration::min);
            if !heeds_stdin {
                std::thread::sleep(nap);
            } else if stdin_speaks(nap) {
                return Ok(());
            }
        }
    }

    fn is_done(&mut self, workers: Option<&Workers>) -> Result<bool> {
        match (workers, &mut self.drain) {
            (Some(workers), _) if workers.have_failed() => Ok(true),
            (Some(workers), Some(drain)) => drain.is_drained(workers),
            _ => Ok(false),
        }
    }

    /// Shows each forwarding port's statistics. Returns whether anybody is reading them.
    fn display(&self, rates: &mut Rates) -> bool {
        let clear_screen = if io::stdout().is_terminal() { "\x1b[2J\x1b[1;1H" } else { "" };
        let blocks: String =
            self.setup.ports.iter().map(|&port| rates.block(&self.runtime.ports()[port])).collect();
        console::print(format_args!(
            "{clear_screen}\nPort statistics ===================================={blocks}"
        ))
    }

    fn report_events(&self) {
        while let Some(event) = self.runtime.next_event() {
            let (port, what) = match event {
                Event::LinkUp(port) | Event::LinkDown(port)
                    if !self.setup.flags.no_lsc_interrupt =>
                {
                    (port, "link state change")
                }
                Event::Removed(port) if !self.setup.flags.no_rmv_interrupt => {
                    (port, "device removal")
                }
                _ => continue,
            };
            console::print(format_args!("\nPort {port}: {what} event\n"));
        }
    }
}

/// Waits up to `nap` for a byte on standard input, or for its end.
fn stdin_speaks(nap: Duration) -> bool {
    let stdin = rustix::stdio::stdin();
    let ready =
        poll(&mut [PollFd::new(&stdin, PollFlags::IN)], Timespec::try_from(nap).ok().as_ref());
    ready.is_ok_and(|count| count > 0)
        && !matches!(rustix::io::read(stdin, &mut [0]), Err(Errno::INTR | Errno::AGAIN))
}
