//! The options that say what frames look like, and who sends them.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::path::PathBuf;

use clap::{Args, ValueEnum, value_parser};
use pollmode::header::MacAddr;
use pollmode::{Error, Result};

use super::destinations::{Destinations, List, Order, Range};
use super::frames::{ADDRESSES, Endpoints, PORTS};
use crate::values::{self, Numbers};

/// From the ranges that RFC 2544 and RFC 5180 set aside for benchmarks.
const IPV4_DEFAULTS: [Ipv4Addr; 2] = [Ipv4Addr::new(198, 18, 0, 2), Ipv4Addr::new(198, 19, 0, 2)];
const IPV6_DEFAULTS: [Ipv6Addr; 2] =
    [Ipv6Addr::new(0x2001, 2, 0, 0, 0, 0, 0, 2), Ipv6Addr::new(0x2001, 2, 0, 1, 0, 0, 0, 2)];

const DEFAULT_SEED: u64 = 1;

#[derive(Clone, Copy, Debug, ValueEnum)]
enum OrderName {
    /// Each address in turn, then the next port, then the next source
    Sequential,
    /// Any entry of each list, and any value in it
    Random,
}

#[derive(Debug, Args)]
#[command(next_help_heading = "Frames")]
pub struct FlowOptions {
    /// How many UDP flows. They differ in source port, and in source address unless that is given
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u32).range(1..=i64::from(PORTS * ADDRESSES)))]
    pub flows: u32,

    /// [default: the port's]
    #[arg(long, value_name = "MAC")]
    pub src_mac: Option<MacAddr>,

    /// [default: the gateway's, or the receiving port's, or 02:00:00:00:00:00]
    #[arg(long, value_name = "MAC", conflicts_with = "gateway")]
    pub dst_mac: Option<MacAddr>,

    /// [default: 198.18.0.2, or `2001:2::2`]
    #[arg(long, value_name = "IP")]
    pub src_ip: Option<IpAddr>,

    /// Addresses, ranges and prefixes, such as 10.0.0.1-10.0.0.9,10.1.0.0/16 [default: 198.19.0.2, or `2001:2:0:1::2`]
    #[arg(long, value_name = "IP", value_parser = List::of_addresses)]
    dst_ip: Option<List>,

    /// The same, one on each line
    #[arg(long, value_name = "FILE", conflicts_with = "dst_ip")]
    dst_ip_file: Option<PathBuf>,

    /// The first flow's
    #[arg(long, value_name = "PORT", default_value_t = 49184)]
    pub src_port: u16,

    /// Ports and ranges, such as 53,1024-2047
    #[arg(long, value_name = "PORT", default_value = "7", value_parser = List::of_ports)]
    dst_port: List,

    /// The same, one on each line
    #[arg(long, value_name = "FILE", conflicts_with = "dst_port")]
    dst_port_file: Option<PathBuf>,

    /// How each frame's destination is chosen [default: sequential]
    #[arg(long, value_name = "KIND")]
    order: Option<OrderName>,

    /// Choose at random, from this seed [default: 1]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,

    /// Send to this router, found by ARP or neighbour discovery
    #[arg(long, value_name = "IP")]
    pub gateway: Option<IpAddr>,

    /// Tag the frames
    #[arg(long, value_name = "ID", value_parser = value_parser!(u16).range(..4096))]
    pub vlan: Option<u16>,

    /// Use IPv6, as any IPv6 address does too
    #[arg(long)]
    pub ipv6: bool,
}

impl FlowOptions {
    /// The files that it reads, which no output may overwrite.
    pub fn files(&self) -> Vec<PathBuf> {
        self.dst_ip_file.iter().chain(&self.dst_port_file).cloned().collect()
    }

    /// The first frame's endpoints, and the destinations if there are more than its own. MAC addresses that depend
    /// on the ports are left at their defaults.
    pub fn load(&self, other_gateway: Option<IpAddr>) -> Result<(Endpoints, Option<Destinations>)> {
        let order = match (self.order, self.seed) {
            (Some(OrderName::Sequential), Some(_)) => {
                return Err(
                    Error::config("--seed is for --order random").with_remedy("leave one out")
                );
            }
            (Some(OrderName::Sequential) | None, None) => Order::Sequential,
            (_, seed) => Order::Random { seed: seed.unwrap_or(DEFAULT_SEED) },
        };
        let addresses = match &self.dst_ip_file {
            Some(path) => Some(List::read(path, Range::of_addresses)?),
            None => self.dst_ip.clone(),
        };
        let ports = match &self.dst_port_file {
            Some(path) => List::read(path, Range::of_ports)?,
            None => self.dst_port.clone(),
        };
        let dst_ip = addresses.as_ref().map(|list| list.kind.address(list.first()));
        let endpoints = self.endpoints(dst_ip, ports.first() as u16, other_gateway)?;
        let by_default = || List::of_addresses(&endpoints.addresses[1].to_string());
        let addresses = addresses.map_or_else(by_default, Ok).map_err(Error::config)?;
        let are_many = addresses.count > 1 || ports.count > 1;
        let (addresses, ports) = (addresses.into(), ports.into());
        Ok((endpoints, are_many.then_some(Destinations { addresses, ports, order })))
    }

    fn endpoints(
        &self,
        dst_ip: Option<IpAddr>,
        dst_port: u16,
        other_gateway: Option<IpAddr>,
    ) -> Result<Endpoints> {
        let given = [self.src_ip, dst_ip, self.gateway, other_gateway];
        let is_ipv6 = self.ipv6 || given.iter().flatten().any(IpAddr::is_ipv6);
        if let Some(address) = given.iter().flatten().find(|address| address.is_ipv6() != is_ipv6) {
            return Err(Error::config(format!("{address} is IPv4, and the frames are IPv6"))
                .with_remedy("give all addresses in one version"));
        }
        let varies = [self.src_ip.is_none(), dst_ip.is_none()];
        if self.flows > PORTS && varies != [true; 2] {
            let many = Error::config(format!(
                "an address that is given has ports for {PORTS} flows, not {}",
                self.flows
            ));
            return Err(many.with_remedy("ask for fewer, or leave the addresses out"));
        }
        let [source, destination] =
            if is_ipv6 { IPV6_DEFAULTS.map(IpAddr::V6) } else { IPV4_DEFAULTS.map(IpAddr::V4) };
        Ok(Endpoints {
            macs: [
                self.src_mac.unwrap_or_default(),
                self.dst_mac.unwrap_or(MacAddr([2, 0, 0, 0, 0, 0])),
            ],
            addresses: [self.src_ip.unwrap_or(source), dst_ip.unwrap_or(destination)],
            varies,
            ports: [self.src_port, dst_port],
            vlan: self.vlan,
            flows: self.flows,
        })
    }
}

#[derive(Debug, Args)]
#[command(next_help_heading = "Queues and cores")]
pub struct CoreOptions {
    /// Queues on each port, which share the rate [default: one for each core that sends]
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(1..=32))]
    pub queues: Option<u16>,

    /// How many workers, each on a CPU of its own
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(1..=64), conflicts_with = "cpus")]
    pub cores: Option<u16>,

    /// Their CPUs, such as 2-3
    #[arg(long, value_name = "LIST", value_parser = values::list)]
    pub cpus: Option<Numbers>,
}

impl CoreOptions {
    /// A CPU for each worker. By default they are the last ones, since the first tends to take the interrupts.
    pub fn cpus(&self, by_default: usize) -> Result<Vec<usize>> {
        let (allowed, count) =
            (pollmode::allowed_cpus(), self.cores.map_or(by_default, usize::from));
        let cpus = self.cpus.as_ref().map_or_else(
            || allowed.iter().copied().rev().take(count).collect(),
            |cpus| cpus.0.clone(),
        );
        let cause = match cpus.iter().find(|cpu| !allowed.contains(cpu)) {
            Some(cpu) => format!("CPU {cpu} is not one that this process may use"),
            None if self.cpus.is_none() && cpus.len() < count => {
                format!("there are not {count} CPUs")
            }
            None => return Ok(cpus),
        };
        Err(Error::config(cause).with_remedy(format!("choose from {allowed:?}")))
    }
}
