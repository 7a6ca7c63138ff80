//! `run`, `check`, and the commands that talk to a running instance.

mod bad_files;
mod blocked_log;
mod bonds;
mod capture;
mod dump;
mod encodings;
mod examples;
mod filters;
mod forwarding;
mod fragments;
mod host;
mod leaks;
mod link_speed;
mod matches;
mod memory;
mod overwriting;
mod reload;
mod rotation;
mod sockets;
mod spreading;
mod surface;
mod vlans;
mod waiting;

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};

use pollmode::{Burst, Caches, Config, Plan, PortConfig, Runtime, RxQueue, TxQueue};
use pollmode_testbed::frames::Frame;
use pollmode_testbed::host::{Requirement, run};
use pollmode_testbed::network::{isolate, veth};
use pollmode_testbed::{TIMEOUT, eventually};
use rustix::process::Signal;
use serde_json::Value;

use crate::process::{Ended, Folder, Running};

const CONFIGS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../configs");
const METRICS: &str = "\n[metrics]\nlisten = '127.0.0.1:0'\n";
const NULLS: &str = "ports.a = { driver = 'null' }\nports.b = { driver = 'null' }\nforward = [{ from = 'a', to = 'b' }]\n";

impl Folder {
    /// Runs `text` as `main.toml`.
    #[track_caller]
    pub fn deploy(&self, text: &str) -> Running {
        self.write("main.toml", text);
        self.pollmode("run main.toml").until_it_prints("Forwarding")
    }

    fn reload(&self, text: &str) -> Ended {
        self.write("main.toml", text);
        self.pollmode("reload").wait()
    }

    #[track_caller]
    pub fn stats(&self) -> Value {
        serde_json::from_str(&self.pollmode("stats --json").wait().printed(&[]).stdout).unwrap()
    }

    /// The number at a JSON pointer into the statistics.
    #[track_caller]
    fn count(&self, pointer: &str) -> u64 {
        self.stats().pointer(pointer).and_then(Value::as_u64).unwrap()
    }
}

impl Running {
    #[track_caller]
    pub fn terminate(self) -> Ended {
        self.signal(Signal::TERM);
        self.wait().printed(&["RX PACKETS"])
    }

    fn metrics_address(&self) -> SocketAddr {
        self.stderr().rsplit("http://").next().unwrap().split('/').next().unwrap().parse().unwrap()
    }

    /// The status and the body.
    fn get(&self, path: &str) -> (u16, String) {
        let (mut stream, mut reply) =
            (TcpStream::connect(self.metrics_address()).unwrap(), String::new());
        stream.set_read_timeout(Some(TIMEOUT)).unwrap();
        write!(stream, "GET {path} HTTP/1.1\r\nHost: test\r\n\r\n").unwrap();
        stream.read_to_string(&mut reply).unwrap();
        (reply[9..12].parse().unwrap(), reply.split_once("\r\n\r\n").unwrap().1.to_owned())
    }

    #[track_caller]
    fn metric(&self, series: &str) -> u64 {
        let (_, page) = self.get("/metrics");
        let value = page.lines().find_map(|line| {
            line.strip_prefix("pollmode_")?.strip_prefix(series)?.trim().parse().ok()
        });
        value.unwrap_or_else(|| panic!("no {series} in {page}"))
    }
}

/// The far ends of veth pairs, in a namespace of the test's own.
struct Cables {
    rx: Vec<RxQueue>,
    tx: Vec<TxQueue>,
    caches: Caches,
    runtime: Runtime,
}

impl Cables {
    /// Makes an interface with each of `names`, and holds its far end, `far0` and so on.
    fn new(names: &[&str]) -> Requirement<Self> {
        isolate()?;
        run("ip link set lo up");
        for (nth, name) in names.iter().enumerate() {
            veth(name, &format!("far{nth}"));
        }
        Ok(Self::open((0..names.len()).map(|nth| format!("net_af_packet{nth},iface=far{nth}"))))
    }

    fn open(devices: impl IntoIterator<Item = String>) -> Self {
        let mut config = Config::default();
        for device in devices {
            config.add_port(device.parse().unwrap(), PortConfig::default());
        }
        let runtime = Runtime::start(Plan::new(config).unwrap()).unwrap();
        let (rx, tx) = runtime
            .ports()
            .iter()
            .map(|port| (port.rx_queue(0).unwrap(), port.tx_queue(0).unwrap()))
            .unzip();
        Self { rx, tx, caches: runtime.caches(), runtime }
    }

    fn send(&mut self, cable: usize, frames: &[Frame]) {
        let (pool, mut burst) = (self.runtime.ports()[cable].pool(), Burst::new(1));
        for frame in frames {
            burst.push(self.caches.of(&pool).alloc_copy(frame).unwrap()).unwrap();
            eventually("it is sent", || self.tx[cable].send(&mut burst, &mut self.caches) == 1);
        }
    }

    fn poll(&mut self, cable: usize) -> Vec<Frame> {
        let mut burst = Burst::new(512);
        self.tx[cable].reap(&mut self.caches);
        self.rx[cable].receive(&mut burst, &mut self.caches);
        burst.iter().map(pollmode::Mbuf::to_vec).collect()
    }

    #[track_caller]
    fn receive(&mut self, cable: usize, count: usize) -> Vec<Frame> {
        let mut frames = Vec::new();
        eventually("all have come", || {
            frames.extend(self.poll(cable));
            frames.len() >= count
        });
        frames
    }
}

/// A bridge between the interfaces `left` and `right`, with more keys for each port and for the forward.
fn bridge(left: &str, right: &str, forward: &str) -> String {
    let port =
        |name, keys| format!("[ports.{name}]\ndriver = 'af_packet'\niface = '{name}'\n{keys}\n");
    format!(
        "{}{}[[forward]]\nfrom = 'left'\nto = 'right'\nbidirectional = true\n{forward}\n",
        port("left", left),
        port("right", right)
    )
}
