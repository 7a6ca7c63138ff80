//! The flags after the `--`: what to forward, and how.

use std::net::Ipv4Addr;
use std::path::PathBuf;
use std::time::Duration;

use clap::{Parser, ValueEnum, value_parser};
use pollmode::header::MacAddr;

use crate::modes::Mode;
use crate::values::{self, Numbers};

/// Which port forwards to which.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Topology {
    /// The first with the second, the third with the fourth, and so on
    Paired,
    /// Each to the next, and the last to the first
    Chained,
    /// Each to itself
    Loop,
}

#[derive(Debug, Parser)]
#[expect(clippy::struct_excessive_bools, reason = "one for each switch")]
pub struct AppFlags {
    /// Take commands at a prompt
    #[arg(short, long, conflicts_with_all = ["tx_first", "exit_on_eof"])]
    pub interactive: bool,

    /// With a prompt, start forwarding at once
    #[arg(short, long)]
    pub auto_start: bool,

    /// Run the commands in a file once the ports are started; repeats
    // The aliases keep the prefixes that were unambiguous until `--cmdline-file-noecho` came.
    #[arg(long, value_name = "FILE", aliases = ["cm", "cmd", "cmdl", "cmdli", "cmdlin", "cmdline"])]
    pub cmdline_file: Vec<PathBuf>,

    /// Likewise, without showing them, and after those
    #[arg(long, value_name = "FILE")]
    pub cmdline_file_noecho: Vec<PathBuf>,

    /// What to do with each packet [default: io]
    #[arg(long, value_name = "MODE")]
    pub forward_mode: Option<Mode>,

    /// End after this long, such as 3s
    #[arg(long, value_name = "TIME", value_parser = values::duration)]
    pub duration: Option<Duration>,

    /// End once all input files are forwarded
    #[arg(long, conflicts_with = "disable_device_start")]
    pub exit_on_eof: bool,

    /// How long to go on after that, for replies [default: 1s with a live port, or else 0s]
    #[arg(long, value_name = "TIME", requires = "exit_on_eof", value_parser = values::duration_or_zero)]
    pub eof_linger: Option<Duration>,

    /// Write the final statistics to a file
    #[arg(long, value_name = "FILE")]
    pub json: Option<PathBuf>,

    /// Print the TOML file for `pollmode run` that does the same, and end
    #[arg(long)]
    pub dump_config: bool,

    /// Show rates every so many seconds, until a signal
    #[arg(long, value_name = "SECONDS", default_value_t = 0, hide_default_value = true)]
    pub stats_period: u16,

    /// How many lcores forward [default: 1]
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(1..))]
    pub nb_cores: Option<u16>,

    /// Which lcores forward
    #[arg(long, value_name = "HEX", value_parser = values::mask)]
    pub coremask: Option<Numbers>,

    /// Which port forwards to which
    #[arg(long, value_name = "KIND", default_value = "paired")]
    pub port_topology: Topology,

    /// The ports that forward, as a mask
    #[arg(long, value_name = "HEX", value_parser = values::mask, overrides_with = "portlist")]
    pub portmask: Option<Numbers>,

    /// The ports that forward, in order, such as 0,2-3
    #[arg(long, value_name = "LIST", value_parser = values::list)]
    pub portlist: Option<Numbers>,

    /// Forward on only this many of them
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(1..))]
    pub nb_ports: Option<u16>,

    /// The destination of what a port sends; repeats [default: 02:00:00:00:00:PORT]
    #[arg(long, value_name = "PORT,MAC", value_parser = values::peer)]
    pub eth_peer: Vec<(usize, MacAddr)>,

    /// Receive queues on each port
    #[arg(long, value_name = "N", default_value_t = 1)]
    pub rxq: u16,

    /// Transmit queues on each port
    #[arg(long, value_name = "N", default_value_t = 1)]
    pub txq: u16,

    /// The depth of a receive queue; 0 lets the driver choose
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub rxd: u32,

    /// The depth of a transmit queue; 0 lets the driver choose
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub txd: u32,

    /// Packets in a burst; 0 means the default
    #[arg(long, value_name = "N", default_value_t = 32, value_parser = value_parser!(u16).range(..=512))]
    pub burst: u16,

    /// Spread packets by Toeplitz over their IP addresses
    #[arg(long, overrides_with_all = ["rss_udp", "disable_rss"])]
    pub rss_ip: bool,

    /// Spread packets by Toeplitz over their IP addresses and UDP ports
    #[arg(long, overrides_with = "disable_rss")]
    pub rss_udp: bool,

    /// Spread packets by their addresses and TCP or UDP ports, and give both directions one queue
    #[arg(long, conflicts_with_all = ["rss_ip", "disable_rss"])]
    pub rss_symmetric: bool,

    /// Hash the innermost IP packet of a tunnel
    #[arg(long, overrides_with = "rss_level_outer", conflicts_with = "disable_rss")]
    pub rss_level_inner: bool,

    /// Hash packets even with one queue
    #[arg(long, conflicts_with = "disable_rss")]
    pub enable_rss: bool,

    /// Do not spread packets by hash
    #[arg(long)]
    pub disable_rss: bool,

    /// Receive only what flow rules ask for; on a ConnectX, leave the rest to the kernel
    #[arg(long)]
    pub flow_isolate_all: bool,

    /// Keep a port's flow rules when it is stopped
    #[arg(long)]
    pub disable_flow_flush: bool,

    /// The longest frame, with its FCS [default: the device's own, or 1518]
    #[arg(long, value_name = "BYTES", value_parser = value_parser!(u16).range(64..))]
    pub max_pkt_len: Option<u16>,

    /// Buffers in the pool [default: enough for the configuration]
    #[arg(long, value_name = "N")]
    pub total_num_mbufs: Option<u32>,

    /// Bytes in a buffer, with 128 of headroom; or for each segment of --rxpkts, where 0 discards it
    #[arg(long, value_name = "BYTES[,BYTES]", default_value = "2176", value_parser = values::sizes)]
    pub mbuf_size: Numbers,

    /// The lengths of the segments that received frames are split into, with the offload 0x100000
    #[arg(long, value_name = "LEN[,LEN]", value_parser = values::sizes)]
    pub rxpkts: Option<Numbers>,

    /// Free buffers that each lcore keeps to itself
    #[arg(long, value_name = "N", default_value_t = 250)]
    pub mbcache: u16,

    /// Send a burst of txonly frames on each stream first
    #[arg(long)]
    pub tx_first: bool,

    /// The length of a generated frame without its FCS, or those of its segments
    #[arg(long, value_name = "LEN[,LEN]", default_value = "64", value_parser = values::lengths)]
    pub txpkts: Numbers,

    /// The addresses of txonly's frames
    #[arg(long, value_name = "SRC,DST", default_value = "198.18.0.1,198.18.0.2", value_parser = values::addresses)]
    pub tx_ip: (Ipv4Addr, Ipv4Addr),

    /// The UDP ports of txonly's frames
    #[arg(long, value_name = "SRC[,DST]", default_value = "9", value_parser = values::ports)]
    pub tx_udp: (u16, u16),

    /// Have txonly vary its UDP source port
    // The alias keeps the prefixes that were unambiguous until `--txonly-flows` came.
    #[arg(long, aliases = ["txo", "txon", "txonl", "txonly"])]
    pub txonly_multi_flow: bool,

    /// Over how many values
    #[arg(long, value_name = "N", default_value_t = 64, value_parser = value_parser!(u8).range(1..=64))]
    pub txonly_flows: u8,

    /// How many flows flowgen cycles through
    #[arg(long, value_name = "N", default_value_t = 1024, value_parser = value_parser!(u32).range(1..))]
    pub flowgen_flows: u32,

    /// Check the checksums of received packets; csum reports the bad ones
    #[arg(long)]
    pub enable_rx_cksum: bool,

    /// Take the outer VLAN tag off received packets
    #[arg(long)]
    pub enable_hw_vlan_strip: bool,

    /// Admit only untagged frames and the VLANs of `rx_vlan add`
    #[arg(long)]
    pub enable_hw_vlan_filter: bool,

    /// Have the VLAN filter and stripping pass over an outer tag of type 0x88a8
    #[arg(long)]
    pub enable_hw_vlan_extend: bool,

    /// Take such an outer tag off received packets
    #[arg(long)]
    pub enable_hw_qinq_strip: bool,

    /// Strip, filter and extend VLANs, and strip outer tags
    #[arg(long)]
    pub enable_hw_vlan: bool,

    /// Receive offloads, as DPDK's bits
    #[arg(long, value_name = "HEX", value_parser = values::bits)]
    pub rx_offloads: Option<Numbers>,

    /// Transmit offloads, as DPDK's bits
    #[arg(long, value_name = "HEX", value_parser = values::bits)]
    pub tx_offloads: Option<Numbers>,

    /// Report the CPU cycles spent on each packet
    #[arg(long)]
    pub record_core_cycles: bool,

    /// Report the commonest sizes of burst
    #[arg(long)]
    pub record_burst_stats: bool,

    /// Do not wait for links to come up
    #[arg(long)]
    pub disable_link_check: bool,

    /// Do not report changes of a link
    #[arg(long)]
    pub no_lsc_interrupt: bool,

    /// Do not report the removal of a device
    #[arg(long)]
    pub no_rmv_interrupt: bool,

    /// Do not report an event, such as `intr_lsc`, `intr_rmv`, `flow_aged` or `all`; repeats
    #[arg(long, value_name = "EVENT", value_parser = EVENTS, hide_possible_values = true)]
    pub mask_event: Vec<String>,

    /// Report one all the same; repeats
    #[arg(long, value_name = "EVENT", value_parser = EVENTS, hide_possible_values = true)]
    pub print_event: Vec<String>,

    /// Open the ports, but do not start them
    #[arg(long)]
    pub disable_device_start: bool,

    /// Do not place buffers on the ports' NUMA node
    #[arg(long, overrides_with = "numa")]
    pub no_numa: bool,

    /// Do not lock buffers in memory
    #[arg(long, overrides_with = "mlockall")]
    pub no_mlockall: bool,

    #[arg(long, hide = true)]
    numa: bool,
    #[arg(long, hide = true)]
    mlockall: bool,
    #[arg(long, hide = true)]
    rss_level_outer: bool,
}

/// DPDK's. Only the first three ever happen here.
const EVENTS: [&str; 14] = [
    "intr_lsc",
    "intr_rmv",
    "flow_aged",
    "unknown",
    "queue_state",
    "intr_reset",
    "vf_mbox",
    "macsec",
    "dev_probed",
    "dev_released",
    "err_recovering",
    "recovery_success",
    "recovery_failed",
    "all",
];

impl AppFlags {
    pub fn reports(&self, event: &str) -> bool {
        let has = |names: &[String], wanted| names.iter().any(|name| name == wanted);
        // What names the event wins over `all`.
        [event, "all"]
            .into_iter()
            .find_map(|name| {
                has(&self.print_event, name)
                    .then_some(true)
                    .or(has(&self.mask_event, name).then_some(false))
            })
            .unwrap_or(true)
    }
}
