//! A sender in a process of its own, so that it can be killed. It is the same test, run again.

use std::process::{Command, Stdio};
use std::time::Duration;

use pollmode_testbed::hand::Hand;

use crate::audit::frame;
use crate::link::Link;

const ORDERS: &str = "POLLMODE_STAND_IN";
const MOST_FRAMES: u32 = 100_000;

/// In the stand-in, this does not return.
pub fn serve_if_asked() {
    let Ok(orders) = std::env::var(ORDERS) else { return };
    let [device, first, longest] = orders.split(' ').collect::<Vec<_>>()[..] else {
        panic!("{orders}")
    };
    let (mut hand, first): (_, u32) = (Hand::new(device), first.parse().unwrap());
    hand.until_link(true);
    for serial in first..first + MOST_FRAMES {
        hand.offer(0, &frame(serial, longest.parse().unwrap()));
        if serial.is_multiple_of(16) {
            std::thread::sleep(Duration::from_millis(1));
        }
    }
    std::process::exit(0);
}

pub fn run_and_kill(link: &mut Link) {
    let (first, enough) =
        (link.audit.reserve(MOST_FRAMES), link.audit.arrivals + link.dice.u64(1..500));
    let mut child = Command::new(std::env::current_exe().unwrap())
        .args(["--exact", std::thread::current().name().unwrap()])
        .env(ORDERS, format!("{} {first} {}", link.terrain.devices[1], link.terrain.longest))
        .stdout(Stdio::null())
        .spawn()
        .unwrap();
    link.poll_until("the stand-in sends", |link| link.audit.arrivals >= enough);
    child.kill().and_then(|()| child.wait()).unwrap();
}
