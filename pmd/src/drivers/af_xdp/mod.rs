//! `net_af_xdp`: any card with a Linux driver, whose frames an XDP program redirects straight into our pool.
//!
//! Each queue of the card has a `socket` with four `ring`s. The `redirect` holds the map of the sockets and
//! the link to the `program`, which is put together at run time.

mod assembler;
mod bpf;
mod checksums;
mod device;
mod diagnostics;
mod program;
mod queue_set;
mod redirect;
mod restart;
mod ring;
mod rx;
mod sizing;
mod socket;
mod tx;

use std::ops::Range;
use std::path::PathBuf;

use crate::driver::{Arg, ArgKind, Args, BufferNeeds, Device, Driver, Host, Needs};
use crate::drivers::common::interface::{self, Interface};
use crate::{Error, PortConfig, Result};
use bpf::Mode;
use device::XdpDevice;

const DEFAULT_DEPTH: u32 = 2048;
/// Room for the longest chain, and for a driver's batch.
const MIN_DEPTH: u32 = 64;
const QUEUE_LIMIT: u32 = 1024;
const MOST_SOCKETS: u16 = 256;

const IFACE: Arg = Arg::new("iface", ArgKind::Text("NAME"), "the interface").required();
const START_QUEUE: Arg = Arg::new(
    "start_queue",
    ArgKind::Number(0, QUEUE_LIMIT - 1),
    "the first of its queues to take; by default 0",
);
const QUEUE_COUNT: Arg = Arg::new(
    "queue_count",
    ArgKind::Number(1, MOST_SOCKETS as u32),
    "how many to take; by default all, or one with `start_queue` or a pinned map",
)
.counting_queues_beside(&[START_QUEUE.name, USE_PINNED_MAP.name]);
const SHARED_UMEM: Arg =
    Arg::flag("shared_umem", "register a pool once for all the ports that say so");
const BUSY_BUDGET: Arg = Arg::new(
    "busy_budget",
    ArgKind::Number(0, 65535),
    "packets for each busy poll; 0 leaves it to interrupts; by default 64 with zero-copy, else 0",
);
const FORCE_COPY: Arg = Arg::flag("force_copy", "do not try zero-copy");
const MODE: Arg = Arg::new(
    "mode",
    ArgKind::Choice(&["drv", "skb", "hw"]),
    "native or generic XDP; by default, the first that works",
);
const USE_PINNED_MAP: Arg =
    Arg::flag("use_pinned_map", "join the map of a program that is there already");
const DP_PATH: Arg =
    Arg::new("dp_path", ArgKind::Text("PATH"), "that map; by default /tmp/afxdp_dp/IFACE/xsks_map");
const XDP_PROG: Arg = Arg::new(
    "xdp_prog",
    ArgKind::Refused(
        "load it with `bpftool` or `xdp-loader`, pin its map, and give `use_pinned_map=1,dp_path=PATH`",
    ),
    "",
);
const USE_CNI: Arg = Arg::new(
    "use_cni",
    ArgKind::Refused("turn on the plugin's `bpfMapPinningEnable`, and give `use_pinned_map=1`"),
    "",
);

pub(super) struct AfXdp;

impl Driver for AfXdp {
    fn name(&self) -> &'static str {
        "af_xdp"
    }

    fn arguments(&self) -> &'static [Arg] {
        &[
            IFACE,
            START_QUEUE,
            QUEUE_COUNT,
            SHARED_UMEM,
            BUSY_BUDGET,
            FORCE_COPY,
            MODE,
            USE_PINNED_MAP,
            DP_PATH,
            XDP_PROG,
            USE_CNI,
        ]
    }

    fn needs(&self, args: &Args, port: &PortConfig) -> Result<Needs> {
        let named = Options::new(args)?.queues;
        let found = Interface::find(args.text(&IFACE).unwrap_or_default()).ok();
        let interface = found.as_ref().map(|(interface, _)| interface);
        let sockets = named.as_ref().map_or_else(|| default_sockets(interface, port), Range::len);
        let tx_queues = port.tx_queues.min(sockets as u16);
        let stride = Some(sizing::chunk_size(port, found.as_ref()));
        Ok(Needs {
            negotiates: named.is_none() && sockets > 1,
            // Some drivers send only if they could receive.
            rx_packets: sockets * sizing::fill_depth(interface, depth(port.rx_depth)) as usize,
            tx_packets: usize::from(tx_queues) * depth(port.tx_depth) as usize,
            buffers: BufferNeeds { stride, headroom: sizing::HEADROOM, ..BufferNeeds::default() },
            ..Needs::queues(if port.rx_queues > 0 { sockets as u16 } else { 0 }, tx_queues)
        })
    }

    fn node(&self, args: &Args) -> Option<u32> {
        interface::node(args.text(&IFACE)?)
    }

    fn check_host(&self) -> Result<()> {
        socket::open().and_then(|_| redirect::load(1, false)).map(drop)
    }

    fn is_exclusive(&self) -> bool {
        true
    }

    fn open(&self, args: &Args, host: &mut Host) -> Result<Box<dyn Device>> {
        let name = args.text(&IFACE).unwrap_or_default();
        Ok(Box::new(XdpDevice::open(name, Options::new(args)?, host)?))
    }

    fn follows_interface(&self) -> bool {
        true
    }
}

fn depth(asked: Option<u32>) -> u32 {
    asked.unwrap_or(DEFAULT_DEPTH).max(MIN_DEPTH).next_power_of_two()
}

/// One for each of the interface's queues, since the card may put a frame on any. A port that only sends needs fewer.
fn default_sockets(interface: Option<&Interface>, port: &PortConfig) -> usize {
    let channels = interface.and_then(|interface| interface.ethtool().channels());
    let wanted = if port.rx_queues > 0 { MOST_SOCKETS } else { port.tx_queues };
    channels.map_or(1, |channels| channels.count.min(wanted.into()).max(1)) as usize
}

struct Options {
    /// `None` unless the user has chosen them.
    queues: Option<Range<u32>>,
    shares_umem: bool,
    busy_budget: Option<u16>,
    force_copy: bool,
    mode: Option<Mode>,
    pinned_map: Option<PathBuf>,
}

impl Options {
    fn new(args: &Args) -> Result<Self> {
        let wrong = |cause: &str, remedy: &str| Err(Error::config(cause).with_remedy(remedy));
        let first = args.number(&START_QUEUE).unwrap_or(0);
        let queues = first..first + args.number(&QUEUE_COUNT).unwrap_or(1);
        if queues.end > QUEUE_LIMIT {
            return wrong(&format!("there is no queue {}", queues.end - 1), "lower `start_queue`");
        }
        let mode = match args.text(&MODE) {
            Some("hw") => {
                return wrong("a program on the card cannot reach a socket", "use `mode=drv`");
            }
            Some("drv") => Some(Mode::Native),
            mode => mode.map(|_| Mode::Generic),
        };
        let pinned_map = match (args.is_on(&USE_PINNED_MAP), args.text(&DP_PATH)) {
            (true, _) if mode.is_some() => {
                return wrong("a pinned map's program has its mode already", "leave out `mode`");
            }
            (true, Some(path)) => Some(path.into()),
            (true, None) => {
                let name = interface::main_name(args.text(&IFACE).unwrap_or_default());
                Some(format!("/tmp/afxdp_dp/{name}/xsks_map").into())
            }
            (false, Some(_)) => {
                return wrong("`dp_path` names a pinned map", "turn `use_pinned_map` on too");
            }
            (false, None) => None,
        };
        let is_chosen = pinned_map.is_some()
            || args.number(&START_QUEUE).or(args.number(&QUEUE_COUNT)).is_some();
        Ok(Self {
            queues: is_chosen.then_some(queues),
            shares_umem: args.is_on(&SHARED_UMEM),
            busy_budget: args.number(&BUSY_BUDGET).map(|budget| budget as u16),
            force_copy: args.is_on(&FORCE_COPY),
            mode,
            pinned_map,
        })
    }
}
