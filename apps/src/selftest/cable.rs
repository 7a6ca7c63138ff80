//! A first look at the ports. Without it, a loose cable would make every check wait for its time limit.

use std::time::{Duration, Instant};

use pollmode::testkit::conformance::{Rig, Wire, frames};
use pollmode::{Error, Plan, Result, Runtime};

use super::report::Report;
use crate::signals::{CHECK_INTERVAL, Interruption};

/// Copper takes several seconds to negotiate.
const LINK_TIME: Duration = Duration::from_secs(20);
const CROSSING_TIME: Duration = Duration::from_secs(10);

/// Starts the ports, describes them in `report`, and sends frames until one crosses.
pub fn check(rig: &Rig, interruption: &Interruption, report: &mut Report) -> Result<()> {
    let wait = |limit: Duration, condition: &mut dyn FnMut() -> bool| {
        let start = Instant::now();
        while !condition() {
            if interruption.is_requested() {
                return Err(Error::runtime("it was interrupted"));
            } else if start.elapsed() > limit {
                return Ok(false);
            }
            std::thread::sleep(CHECK_INTERVAL);
        }
        Ok(true)
    };
    let runtime = Runtime::start(Plan::new(rig.config(|_| ()))?)?;
    let is_up = wait(LINK_TIME, &mut || runtime.ports().iter().all(|port| port.info().link_up))?;
    runtime.ports().iter().for_each(|port| report.add_port(port));
    if !is_up {
        return Err(Error::runtime(format!("a link is still down after {LINK_TIME:?}"))
            .with_remedy("cable the ports to each other, and bring their interfaces up"));
    }
    let (mut wire, frame) = (Wire::of(runtime), frames::numbered(0, 60));
    let has_crossed = wait(CROSSING_TIME, &mut || {
        let mut burst = wire.burst(std::slice::from_ref(&frame));
        wire.send(&mut burst);
        wire.poll_all(32).contains(&frame)
    })?;
    // Any that are still on their way would reach the first check.
    std::thread::sleep(4 * CHECK_INTERVAL);
    has_crossed.then_some(()).ok_or_else(|| {
        Error::runtime("no frame crosses from the first port to the second").with_remedy(
            "cable them to each other, or give a single port a loopback plug; a virtual function needs `ip link set PF vf N spoofchk off`, and `trust on` or --without promiscuity",
        )
    })
}
