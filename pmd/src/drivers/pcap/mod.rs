//! `net_pcap`: capture files, and interfaces under the keys that DPDK's pcap driver gives them.

mod classic;
mod compression;
mod decompressor;
mod device;
mod direct;
mod disk;
mod format;
mod input;
mod link_type;
mod other_formats;
mod output;
mod pcapng;
mod playback;
mod preload;
mod progress;
mod reader;
mod reader_watch;
mod record;
mod record_format;
mod source;
mod window;
mod writer;

use std::io;
use std::path::Path;

use device::PcapDevice;
use disk::Series;
pub use disk::{Recorder, RecorderLimits};
use input::InputFile;
use reader::Replay;

use crate::driver::{Arg, ArgKind, Args, Device, Driver, FileSeries, Host, Needs};
use crate::drivers::common::packet::RingSize;
use crate::header::MacAddr;
use crate::{Error, PortConfig, Result};

/// The longest packet that capture tools accept.
const LONGEST_PACKET: usize = crate::limits::MAX_CAPTURED as usize;

const INTERFACE: ArgKind = ArgKind::Text("NAME");
const RX_PCAP: Arg = Arg::new(
    "rx_pcap",
    ArgKind::InputFile,
    "receive from a pcap or pcapng file, plain or compressed; `-` is standard input",
)
.repeated();
const TX_PCAP: Arg = Arg::new(
    "tx_pcap",
    ArgKind::OutputFile,
    "send into a new pcap file, or a pipe; `-` is standard output",
)
.repeated();
const RX_IFACE: Arg =
    Arg::new("rx_iface", INTERFACE, "receive what an interface receives and sends").repeated();
const RX_IFACE_IN: Arg =
    Arg::new("rx_iface_in", INTERFACE, "receive what an interface receives").repeated();
const TX_IFACE: Arg = Arg::new("tx_iface", INTERFACE, "send on an interface").repeated();
const IFACE: Arg = Arg::new("iface", INTERFACE, "both `rx_iface_in` and `tx_iface`");
const INFINITE_RX: Arg = Arg::flag("infinite_rx", "replay the files for ever");
const PRELOAD_MIB: Arg = Arg::new(
    "preload_mib",
    ArgKind::Number(0, 1 << 20),
    "with `infinite_rx`, replay a file of up to so many MiB from memory",
)
.or("512");
const PHY_MAC: Arg = Arg::flag("phy_mac", "use the address of `iface` as the port's");
const EOF: Arg = Arg::flag("eof", "take the link down when the files end");
const SNAPLEN: Arg = Arg::new(
    "snaplen",
    ArgKind::Number(1, LONGEST_PACKET as u32),
    "write at most this much of a packet",
)
.or("262144");
const KEEP_TIME: Arg = Arg::new(
    "keep_time",
    ArgKind::Switch,
    "write the time at which each packet was recorded or received, not the time of sending",
)
.or("1");
const ADD_ETHERNET: Arg =
    Arg::flag("add_ethernet", "give cooked and raw-IP packets an Ethernet header");
const ROTATE_SIZE: Arg = Arg::new(
    "rotate_size",
    ArgKind::Text("500MB"),
    "begin a new file, named after the time, before one passes this size",
);
const ROTATE_INTERVAL: Arg = Arg::new(
    "rotate_interval",
    ArgKind::Text("15min"),
    "finish each file this long after its first packet",
);
const MAX_FILES: Arg = Arg::new(
    "max_files",
    ArgKind::Number(1, u32::MAX),
    "keep at most this many finished files, and delete the oldest",
);
const MAX_TOTAL_SIZE: Arg = Arg::new(
    "max_total_size",
    ArgKind::Text("100GB"),
    "keep at most this much in finished files, and delete the oldest",
);
const FORMAT: Arg = Arg::new(
    "format",
    ArgKind::Choice(&["pcap", "pcapng"]),
    "the format to write; by default pcap, or what the name of rotating files says",
);
const COMPRESSION: Arg = Arg::new(
    "compression",
    ArgKind::Choice(&["none", "zstd"]),
    "how to compress it; by default none, or what the name of rotating files says",
);
const BUFFER_MIB: Arg = Arg::new(
    "buffer_mib",
    ArgKind::Number(1, 1 << 16),
    "write from a thread, for which this many MiB may wait; 64 if files rotate or have a format",
);

/// The keys that each add a queue.
const INPUTS: [Arg; 4] = [RX_PCAP, RX_IFACE, RX_IFACE_IN, IFACE];
const OUTPUTS: [Arg; 3] = [TX_PCAP, TX_IFACE, IFACE];

/// Whether the same read or write may succeed in a moment.
fn is_transient(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted)
}

/// The most bytes of each file to hold in memory, if the files loop.
fn preload_limit(args: &Args) -> Option<usize> {
    let mebibytes = args.number(&PRELOAD_MIB).filter(|_| args.is_on(&INFINITE_RX))?;
    Some((mebibytes as usize).saturating_mul(1 << 20))
}

pub(super) struct Pcap;

impl Driver for Pcap {
    fn name(&self) -> &'static str {
        "pcap"
    }

    fn arguments(&self) -> &'static [Arg] {
        &[
            RX_PCAP,
            TX_PCAP,
            RX_IFACE,
            RX_IFACE_IN,
            TX_IFACE,
            IFACE,
            INFINITE_RX,
            PRELOAD_MIB,
            PHY_MAC,
            EOF,
            SNAPLEN,
            KEEP_TIME,
            ADD_ETHERNET,
            ROTATE_SIZE,
            ROTATE_INTERVAL,
            MAX_FILES,
            MAX_TOTAL_SIZE,
            FORMAT,
            COMPRESSION,
            BUFFER_MIB,
        ]
    }

    fn needs(&self, args: &Args, port: &PortConfig) -> Result<Needs> {
        let count = |keys: &[Arg]| {
            let given = args.given().filter(|(arg, _)| keys.contains(arg));
            given.count().try_into().unwrap_or(u16::MAX)
        };
        let (inputs, outputs) = (count(&INPUTS), count(&OUTPUTS));
        if inputs == 0 && outputs == 0 {
            let idle = Error::config("it has neither an input nor an output");
            return Err(idle.with_remedy("add `,rx_pcap=FILE`, `,tx_pcap=FILE` or `,iface=NAME`"));
        }
        if args.is_on(&INFINITE_RX) && args.is_on(&EOF) {
            return Err(Error::config("`infinite_rx` and `eof` exclude each other")
                .with_remedy("leave one out"));
        }
        disk::Settings::check(args)?;
        let queues = Needs::queues(if port.rx_queues == 0 { 0 } else { inputs }, outputs);
        Ok(Needs { longest_frame: LONGEST_PACKET + 128, ..queues })
    }

    fn memory(&self, args: &Args, port: &PortConfig, needs: &Needs) -> usize {
        let each = |(arg, value): (&Arg, &str)| {
            if *arg == RX_PCAP {
                window::USUAL_SIZE
            } else if *arg == TX_PCAP {
                disk::memory(args, value)
            } else if INPUTS.contains(arg) || OUTPUTS.contains(arg) {
                let sockets = [INPUTS.contains(arg) && needs.rx_queues > 0, OUTPUTS.contains(arg)];
                RingSize::default().memory(value, port, sockets.map(u16::from))
            } else {
                0
            }
        };
        args.given().map(each).sum()
    }

    fn preloads(&self, args: &Args, needs: &Needs) -> Vec<(usize, String)> {
        let limit = preload_limit(args).filter(|_| needs.rx_queues > 0);
        let replay = Replay::new(args, MacAddr::default());
        let files = args.given().filter(|(arg, _)| **arg == RX_PCAP);
        let each = |(_, path): (_, &str)| {
            Some((InputFile::preloaded_size(path, replay, limit?)?, path.to_owned()))
        };
        files.filter_map(each).collect()
    }

    fn open(&self, args: &Args, host: &mut Host) -> Result<Box<dyn Device>> {
        Ok(Box::new(PcapDevice::open(args, host)?))
    }

    fn series(&self, args: &Args, output: &Path) -> Option<Box<dyn FileSeries>> {
        Some(Box::new(Series::of(args, output)?))
    }

    fn can_follow(&self, old: &Args, new: &Args) -> bool {
        disk::have_same_series(old, new)
    }

    fn follows_interface(&self) -> bool {
        true
    }
}
