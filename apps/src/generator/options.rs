//! The command line of `pollmode gen`.

use std::time::Duration;

use clap::{Args, ValueEnum, value_parser};
use pollmode::flow::Filter;
use pollmode::{DeviceSpec, Error, Result};

use crate::traffic::{CoreOptions, Endpoints, FlowOptions, Rate, Size};
use crate::values;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Spacing {
    /// Even gaps
    Constant,
    /// Random gaps, as between independent arrivals
    Poisson,
}

#[derive(Debug, Args)]
pub struct Options {
    /// The device to send on, such as `net_af_packet0,iface=eth1`
    #[arg(long, value_name = "DEV")]
    pub tx: DeviceSpec,

    /// Such as 100kpps, 2.5Gbps (counting preamble and gap) or max [default: max, or a capture's timing]
    #[arg(long)]
    rate: Option<Rate>,

    /// End after so many frames
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..))]
    pub count: Option<u64>,

    /// End after this long, such as 3s
    #[arg(long, value_name = "TIME", value_parser = values::duration)]
    pub duration: Option<Duration>,

    /// The bytes in a frame, with its FCS, or imix [default: 64, or the least that the headers need]
    #[arg(long)]
    size: Option<Size>,

    /// The gaps between frames
    #[arg(long, value_name = "KIND", default_value = "constant", requires = "rate")]
    pub spacing: Spacing,

    /// Send the frames of a capture; `-` is standard input
    #[arg(long, value_name = "FILE", conflicts_with_all = ["size", "flows", "src_ip", "dst_ip", "dst_ip_file", "src_port", "dst_port", "dst_port_file", "order", "seed", "gateway", "vlan", "ipv6"])]
    pub replay: Option<String>,

    /// Replay only what a filter of tcpdump's or a flow pattern selects, such as "udp port 53"
    #[arg(long, value_name = "PATTERN", requires = "replay")]
    pub filter: Option<Filter>,

    /// Replay so many times as fast as it was recorded
    #[arg(long, value_name = "FACTOR", default_value_t = 1.0, value_parser = factor, requires = "replay", conflicts_with = "rate")]
    pub speed: f64,

    /// Replay again and again
    #[arg(long = "loop", requires = "replay")]
    pub repeats: bool,

    #[command(flatten)]
    pub flow: FlowOptions,

    #[command(flatten)]
    pub cores: CoreOptions,
}

fn factor(text: &str) -> Result<f64, &'static str> {
    let factor =
        text.trim_end_matches('x').parse().ok().filter(|factor| (1e-6..1e9).contains(factor));
    factor.ok_or("expected a number above zero, such as 2 or 0.5")
}

impl Options {
    /// The rate, or `None` to keep a capture's own timing.
    pub fn rate(&self) -> Option<Rate> {
        self.rate.or(self.replay.is_none().then_some(Rate::Max))
    }

    /// Whether the frames go into files or pipes.
    pub fn writes_capture(&self) -> bool {
        self.tx.args().any(|(key, _)| key == "tx_pcap")
    }

    pub fn sizes(&self, endpoints: &Endpoints) -> Result<Vec<usize>> {
        let least = endpoints.size_with(0);
        let sizes = self.size.unwrap_or(Size::Bytes(least.max(64) as u16)).cycle(least);
        if sizes[0] < least {
            let small =
                Error::config(format!("a frame of {} bytes has no room for its headers", sizes[0]));
            return Err(small.with_remedy(format!("use at least {least}")));
        }
        Ok(sizes)
    }

    pub fn queues(&self, workers: usize) -> Result<u16> {
        let queues = self.cores.queues.unwrap_or(workers as u16);
        if usize::from(queues) < workers {
            let few = Error::config(format!("{workers} cores cannot share {queues} queues"));
            return Err(few.with_remedy("give each at least one"));
        }
        if queues > 1 && self.replay.is_some() {
            return Err(Error::config("several queues would lose a capture's order")
                .with_remedy("replay on one queue and one core"));
        }
        Ok(queues)
    }
}
