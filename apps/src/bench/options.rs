//! The command line of `pollmode bench`.

use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, ValueEnum, value_parser};
use pollmode::DeviceSpec;
use serde::Serialize;

use crate::traffic::{CoreOptions, FlowOptions, Rate, Size};
use crate::values;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Suite {
    /// The delay, at --rate or else at the throughput
    Latency,
    /// The highest rate with no loss, and with the tolerated loss
    Throughput,
    /// The loss at 100%, 90%, ... of the highest rate
    Loss,
    /// The longest burst with no loss
    BackToBack,
    /// All four
    Rfc2544,
}

#[derive(Debug, Args)]
pub struct Options {
    /// What to measure
    #[arg(value_name = "TEST")]
    pub suite: Suite,

    /// The device to send on, such as `net_af_packet0,iface=eth1`
    #[arg(long, value_name = "DEV")]
    pub tx: DeviceSpec,

    /// The device to receive on. The same one, or just its name, measures a round trip
    #[arg(long, value_name = "DEV")]
    pub rx: DeviceSpec,

    /// Send both ways at once. Rates are for each way
    #[arg(long)]
    pub bidirectional: bool,

    /// The router for frames from the receiving device
    #[arg(long, value_name = "IP", requires = "bidirectional")]
    pub rx_gateway: Option<IpAddr>,

    /// Frame sizes, with the FCS [default: 64,128,256,512,1024,1280,1518]
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    pub sizes: Vec<Size>,

    /// The length of a full trial. A shorter one shortens the defaults below too [default: 60s; 120s for latency]
    #[arg(long, value_name = "TIME", value_parser = duration)]
    pub trial: Option<Duration>,

    /// How long to wait for a trial's last frames [default: 2s]
    #[arg(long, value_name = "TIME", value_parser = duration)]
    pub wait: Option<Duration>,

    /// How long the device rests between trials [default: 5s]
    #[arg(long, value_name = "TIME", value_parser = duration)]
    pub rest: Option<Duration>,

    /// How often to repeat [default: 20 for latency, 50 for back-to-back]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=10_000))]
    pub repeat: Option<u32>,

    /// The rate to measure latency at, such as 100kpps or 1Gbps (counting preamble and gap)
    #[arg(long)]
    pub rate: Option<Rate>,

    /// The highest rate to try, such as 10Gbps [default: a card's link speed, or else all that the generator can]
    #[arg(long, value_name = "RATE")]
    pub max_rate: Option<Rate>,

    /// The loss that the second throughput figure allows
    #[arg(long, value_name = "PERCENT", default_value = "0.5%", value_parser = |text: &str| percent(text, 0.0))]
    pub loss_tolerance: f64,

    /// How close a search brings its bounds
    #[arg(long, value_name = "PERCENT", default_value = "0.5%", value_parser = |text: &str| percent(text, 0.001))]
    pub resolution: f64,

    #[command(flatten)]
    pub outputs: OutputOptions,

    #[command(flatten)]
    pub flow: FlowOptions,

    #[command(flatten)]
    pub cores: CoreOptions,
}

impl Options {
    /// Whether one device both sends and receives.
    pub fn is_round_trip(&self) -> bool {
        self.rx == self.tx || self.rx == DeviceSpec::new(self.tx.name())
    }
}

#[derive(Debug, Args)]
#[command(next_help_heading = "Results")]
pub struct OutputOptions {
    /// What the reports call the device under test
    #[arg(long, value_name = "TEXT")]
    pub label: Option<String>,

    /// Write the results and every trial
    #[arg(long, value_name = "FILE")]
    pub json: Option<PathBuf>,

    /// Write the results, one in each row
    #[arg(long, value_name = "FILE")]
    pub csv: Option<PathBuf>,

    /// Write the latencies as a log of HDR histograms
    #[arg(long, value_name = "FILE")]
    pub hdr_log: Option<PathBuf>,

    /// Write a page with plots
    #[arg(long, value_name = "FILE.html")]
    pub report: Option<PathBuf>,
}

fn duration(text: &str) -> Result<Duration, String> {
    let sensible = Duration::from_millis(1)..=Duration::from_hours(24);
    let time = Some(values::duration(text)?).filter(|time| sensible.contains(time));
    time.ok_or_else(|| "expected 1ms to 24h".to_owned())
}

/// A percentage, as a fraction.
fn percent(text: &str, least: f64) -> Result<f64, String> {
    match text.trim_end_matches('%').trim().parse::<f64>() {
        Ok(number) if (least..=50.0).contains(&number) => Ok(number / 100.0),
        _ => Err(format!("expected {least}% to 50%, such as 0.5%")),
    }
}
