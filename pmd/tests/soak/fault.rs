//! The faults. Each is injected while frames are in flight, and then cleared.

use std::time::{Duration, Instant};

use pollmode::{PortConfig, Rss, RssConfig, RssFields};
use pollmode_testbed::host::run;
use pollmode_testbed::{extra, softnic, softvf};

use crate::link::{End, Link};
use crate::{blocked_log, child_sender, shrinking_peer};

const MOST_QUEUES: u16 = 4;

#[derive(Clone, Copy, Debug)]
pub enum Fault {
    /// The receiver is not polled until the rings overflow.
    Flood,
    EmptyPool(End),
    StoppedQueue(End),
    Restart(End),
    /// The port is closed, and another takes its place.
    Replace(End),
    /// Another process takes the sender's place, and gets SIGKILL.
    Kill,
    /// The link goes down and up. The function sets its state.
    Flap(fn(&str)),
    /// The software device is given this command.
    Device(&'static str),
    /// The model of a virtual function is given this command, which resets that end.
    Reset(End, &'static str),
    /// Both ports get other queues, depths, RSS and rules.
    Reconfigure,
    /// The deployment between them gets another file.
    Reload,
    /// The receiver, or the deployment, is given other queues while another thread goes on sending.
    RestartUnderTraffic,
    /// The receiver's interface gets a jumbo MTU, for which its port may restart itself.
    LargerMtu,
    /// This interface has another name for a while.
    Rename(&'static str),
    /// A peer takes the place of this end, which owns the shared memory, and shrinks that.
    Shrink(End),
    /// The sender's disk fills. It is freed by emptying the capture, or else gets more room.
    FullDisk {
        is_emptied: bool,
    },
    /// Another fault is injected, and must heal, while the logger is blocked.
    BlockedLog,
}

/// Injects each of the scenario's faults once, in random order. Returns how many there were.
pub fn round(link: &mut Link) -> usize {
    let mut faults = link.scenario.faults.clone();
    link.rng.shuffle(&mut faults);
    for fault in &faults {
        // The harness shows this only if the test fails.
        println!("{fault:?}");
        link.send_traffic();
        fault.inject(link);
        link.await_links();
        link.send_traffic();
        link.settle();
    }
    // Restore the first configuration, so that rounds can be compared. A port keeps state for every queue that it
    // has had, so go to the maximum first.
    reconfigure(link, |_| with_queues(PortConfig::default(), MOST_QUEUES, MOST_QUEUES));
    link.settle();
    reconfigure(link, |_| PortConfig::default());
    link.scenario.relay.iter().for_each(|relay| relay.reload(None));
    link.settle();
    faults.len()
}

impl Fault {
    fn inject(self, link: &mut Link) {
        match self {
            Self::Flood => (0..link.scenario.bursts).for_each(|_| _ = link.offer(64)),
            Self::EmptyPool(end) => {
                let mut held = Vec::new();
                for _ in 0..link.scenario.bursts / 4 {
                    held.extend(link.exhaust_pool(end));
                    link.offer(32);
                    link.poll(32);
                }
            }
            Self::StoppedQueue(end) => {
                let port = link.port(end);
                let set = |is_stopped| match end {
                    End::Receiver => port.set_rx_queue_stopped(0, is_stopped),
                    End::Sender => port.set_tx_queue_stopped(0, is_stopped),
                };
                set(true).unwrap();
                link.send_traffic();
                set(false).unwrap();
            }
            Self::Restart(end) => {
                link.pause();
                link.port(end).stop();
                send_without(link, end);
                link.port(end).start().unwrap();
            }
            Self::Replace(end) => {
                link.pause();
                let description = link.close(end);
                send_without(link, end);
                link.open(description);
            }
            Self::Kill => link.with_external_sender(|link| {
                let description = link.close(End::Sender);
                child_sender::run_and_kill(link);
                link.open(description);
            }),
            Self::Flap(set) => {
                link.pause();
                set("down");
                link.poll_until("the sender notices", |link| {
                    !link.port(End::Sender).info().link_up
                });
                link.send_traffic();
                set("up");
            }
            Self::Device(command) => softnic::command(command),
            Self::Reset(end, command) => reset_function(link, end, command),
            Self::Reconfigure => {
                let mut rng = link.rng.fork();
                let agreed = link.scenario.has_equal_ends.then(|| rng.u16(1..=MOST_QUEUES));
                let most_rx = if link.scenario.has_one_rx_queue { 1 } else { MOST_QUEUES };
                reconfigure(link, |port| {
                    let mut port = port.clone();
                    // Sometimes keep the queues, so that the other settings change without a restart.
                    if agreed.is_some() || rng.bool() {
                        let [rx, tx] =
                            [(); 2].map(|()| agreed.unwrap_or_else(|| rng.u16(1..=MOST_QUEUES)));
                        port = with_queues(port, rx.min(most_rx), tx);
                        (port.rx_depth, port.tx_depth) =
                            (Some(64 << rng.u8(..4)), Some(64 << rng.u8(..4)));
                    }
                    port.rss = Rss::Toeplitz(RssConfig::new(
                        rng.choice([RssFields::IP, RssFields::all()]).unwrap(),
                    ));
                    port.verify_checksums = rng.bool();
                    port
                });
                let rule = format!(
                    "ingress pattern eth / ipv4 / udp src is {} / end actions count / queue index 0 / end",
                    rng.u16(1000..1250)
                );
                link.port(End::Receiver).set_rules([rule.parse().unwrap()]).unwrap();
            }
            Self::Reload => link.scenario.relay.as_ref().unwrap().reload(Some(&mut link.rng)),
            Self::RestartUnderTraffic => link.while_sending(restart_receiver),
            Self::LargerMtu => {
                for mtu in [9000, 1500] {
                    run(&format!("ip link set dev b mtu {mtu}"));
                    send_until_noticed(link);
                }
            }
            Self::Rename(name) => {
                run(&format!("ip link set dev {name} name renamed"));
                send_until_noticed(link);
                link.settle();
                run(&format!("ip link set dev renamed name {name}"));
            }
            Self::Shrink(end) => shrinking_peer::replace_and_shrink(link, end),
            Self::FullDisk { is_emptied } => fill_and_free_disk(link, is_emptied),
            Self::BlockedLog => {
                let others =
                    link.scenario.faults.iter().filter(|it| !matches!(it, Self::BlockedLog));
                let other = link.rng.choice(others.copied().collect::<Vec<_>>()).unwrap();
                println!("with {other:?}");
                blocked_log::during(|| {
                    other.inject(link);
                    link.settle();
                });
            }
        }
    }
}

fn reset_function(link: &mut Link, end: End, command: &str) {
    // A reset clears the card's counts, and a cable with no receiver loses frames.
    link.settle();
    let faults = |link: &mut Link| extra(&link.port(end), "device_faults");
    let before = faults(link);
    softvf::command(command);
    send_without(link, end);
    link.poll_until("the port notices", |link| faults(link) > before);
}

fn restart_receiver(link: &mut Link) {
    if let Some(relay) = &link.scenario.relay {
        return (0..3).for_each(|_| relay.reload(Some(&mut link.rng)));
    }
    let mut config = link.runtime.config();
    let depth = &mut config.ports[0].1.rx_depth;
    *depth = Some(if *depth == Some(128) { 256 } else { 128 });
    link.runtime.reconfigure(config).unwrap();
}

fn fill_and_free_disk(link: &mut Link, is_emptied: bool) {
    link.scenario.disk.as_ref().unwrap().fill();
    link.poll_until("the disk is full", |link| {
        link.offer(64);
        !link.port(End::Sender).info().link_up
    });
    link.send_traffic();
    if is_emptied {
        link.poll_until("the capture is read", |link| {
            !link.scenario.disk.as_mut().unwrap().copy_to_pipe()
        });
        link.scenario.disk.as_mut().unwrap().empty_capture();
        link.await_links();
    }
    link.scenario.disk.as_ref().unwrap().make_room();
}

/// Sends traffic until the control thread has checked the interface again, which takes a second for a TAP.
fn send_until_noticed(link: &mut Link) {
    let start = Instant::now();
    while start.elapsed() < Duration::from_millis(1200) {
        link.send_traffic();
        std::thread::sleep(Duration::from_millis(100));
    }
}

/// Sends traffic while `gone` is away, unless nothing would count the frames, as on a cable with no receiver.
fn send_without(link: &mut Link, gone: End) {
    if gone == End::Sender || link.scenario.has_peers {
        link.send_traffic();
    }
}

fn reconfigure(link: &mut Link, mut change: impl FnMut(&PortConfig) -> PortConfig) {
    link.pause();
    link.port(End::Receiver).clear_rules();
    let mut config = link.runtime.config();
    config.ports.iter_mut().for_each(|(_, port)| *port = change(port));
    link.runtime.reconfigure(config).unwrap();
    link.take_queues();
}

fn with_queues(mut port: PortConfig, rx: u16, tx: u16) -> PortConfig {
    (port.rx_queues, port.tx_queues) = (rx, tx);
    port
}
