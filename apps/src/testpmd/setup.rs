//! From flags to a plan.

use std::net::SocketAddrV4;

use pollmode::header::MacAddr;
use pollmode::{
    Config, Error, Hugepages, Plan, PoolConfig, PortConfig, PortId, Result, Rss, RssConfig,
    RssFields, Stream, WorkerConfig,
};

use super::cli::{AppFlags, EalFlags, Lcore, Topology};
use super::streams::{self, Route};
use crate::modes::{FrameSettings, Mode};

/// An Ethernet header and an FCS: what `--max-pkt-len` counts and an MTU does not.
const FRAMING: u16 = 18;

/// Bits of DPDK's offload masks.
const RX_VLAN_STRIP: usize = 0;
const RX_CHECKSUMS: [usize; 3] = [1, 2, 3];
const RX_RSS_HASH: usize = 19;
/// VLAN filter (with no list), jumbo frames, scatter and timestamps: allowed without asking.
const RX_ALWAYS: [usize; 4] = [9, 11, 13, 14];
/// Checksums, TCP and UDP segmentation, chains and fast freeing: allowed without asking.
const TX_ALWAYS: [usize; 7] = [1, 2, 3, 5, 6, 15, 16];

/// What a run of testpmd is to do.
pub struct Setup {
    pub flags: AppFlags,
    pub plan: Plan,
    pub main_lcore: Lcore,
    /// The lcores that forward, in the order of the plan's workers, each with its streams.
    pub lcores: Vec<(Lcore, Vec<Route>)>,
    /// The ports that forward.
    pub ports: Vec<PortId>,
    pub frames: FrameSettings,
}

impl Setup {
    pub fn new(eal: &EalFlags, flags: AppFlags) -> Result<Self> {
        eal.check()?;
        let mut config = Config::default();
        add_ports(&mut config, eal, &flags)?;
        let ports = forwarding_ports(&flags, config.ports.len())?;
        let routes =
            streams::routes(&ports, flags.port_topology, flags.mode(), flags.rxq, flags.txq);
        let (main_lcore, lcores) = forwarding_lcores(eal, &flags)?;
        let runs = streams::share(&routes, lcores.len());
        let lcores: Vec<_> = lcores.into_iter().zip(runs).collect();
        config.workers = lcores
            .iter()
            .map(|(lcore, routes)| worker(lcore, routes, &flags))
            .collect::<Result<_>>()?;

        let mut buffer = PoolConfig::new(1);
        buffer.buffer_size = flags.mbuf_size;
        buffer.check().map_err(|error| Error::config(error).about("--mbuf-size"))?;
        let frames = frames(&flags, buffer.data_room())?;

        let memory = &mut config.memory;
        memory.segments = frames.segments.iter().map(|len| len.div_ceil(buffer.data_room())).sum();
        (memory.buffers, memory.buffer_size, memory.cache_size) =
            (flags.total_num_mbufs, flags.mbuf_size, flags.mbcache.into());
        (memory.numa, memory.lock) = (!flags.no_numa, !flags.no_mlockall);
        memory.hugepages = if eal.no_huge { Hugepages::Never } else { Hugepages::Prefer };
        if flags.burst > 0 {
            config.burst = flags.burst.into();
        }
        (config.record_cycles, config.record_bursts) =
            (flags.record_core_cycles, flags.record_burst_stats);
        config.reserved_files.extend(flags.json.clone());
        Ok(Self { plan: Plan::new(config)?, flags, main_lcore, lcores, ports, frames })
    }

    /// The destination of the frames that `port` addresses.
    pub fn peer(&self, port: PortId) -> MacAddr {
        let given = self.flags.eth_peer.iter().rfind(|(of, _)| *of == port);
        given.map_or(MacAddr([2, 0, 0, 0, 0, port as u8]), |(_, mac)| *mac)
    }

    pub fn routes(&self) -> impl Iterator<Item = &Route> {
        self.lcores.iter().flat_map(|(_, routes)| routes)
    }
}

fn add_ports(config: &mut Config, eal: &EalFlags, flags: &AppFlags) -> Result<()> {
    if let Some(device) = eal.allow.iter().find(|device| device.pci_address().is_none()) {
        let wrong = Error::config(format!("`-a {}` is not a PCI address", device.name()));
        return Err(
            wrong.with_remedy("write it like 0000:03:00.0, or name a virtual device with --vdev")
        );
    }
    let port = port_config(flags)?;
    // PCI devices get the first ids, as in DPDK.
    for device in eal.allow.iter().chain(&eal.vdev) {
        for device in config.drivers.ports_of(device.clone())? {
            config.add_port(device, port.clone());
        }
    }
    if config.ports.is_empty() {
        let none = Error::config("there are no ports");
        return Err(none.with_remedy("name each device, as in `--vdev net_null0 --vdev net_null1`"));
    }
    Ok(())
}

fn port_config(flags: &AppFlags) -> Result<PortConfig> {
    let rx_bits = flags.rx_offloads.as_ref().map_or(&[][..], |bits| &bits.0);
    let tx_bits = flags.tx_offloads.as_ref().map_or(&[][..], |bits| &bits.0);
    check_offloads(
        "--rx-offloads",
        rx_bits,
        &[&RX_CHECKSUMS[..], &RX_ALWAYS, &[RX_VLAN_STRIP, RX_RSS_HASH]].concat(),
    )?;
    check_offloads("--tx-offloads", tx_bits, &TX_ALWAYS)?;

    let mut port = PortConfig::default();
    (port.rx_queues, port.tx_queues) = (flags.rxq, flags.txq);
    (port.rx_depth, port.tx_depth) =
        (Some(flags.rxd).filter(|&depth| depth > 0), Some(flags.txd).filter(|&depth| depth > 0));
    port.mtu = flags.max_pkt_len.map(|len| len - FRAMING);
    port.strip_vlan = flags.enable_hw_vlan_strip || rx_bits.contains(&RX_VLAN_STRIP);
    port.verify_checksums =
        flags.enable_rx_cksum || RX_CHECKSUMS.iter().any(|bit| rx_bits.contains(bit));
    port.hash_packets = flags.enable_rss || rx_bits.contains(&RX_RSS_HASH);
    port.filter.isolated = flags.flow_isolate_all;
    port.rss = match (flags.disable_rss, flags.rss_ip, flags.rss_udp) {
        (true, ..) => Rss::Off,
        (false, false, false) => Rss::Any,
        (false, true, false) => Rss::Toeplitz(RssConfig::new(RssFields::IP)),
        (false, _, true) => Rss::Toeplitz(RssConfig::new(RssFields::IP | RssFields::UDP)),
    };
    Ok(port)
}

fn check_offloads(flag: &str, asked: &[usize], known: &[usize]) -> Result<()> {
    let Some(bit) = asked.iter().find(|bit| !known.contains(bit)) else { return Ok(()) };
    let known: u64 = known.iter().map(|bit| 1 << bit).sum();
    Err(Error::config(format!("{flag} sets bit {bit}, which is not supported"))
        .with_remedy(format!("stay within {known:#x}")))
}

fn forwarding_ports(flags: &AppFlags, count: usize) -> Result<Vec<PortId>> {
    let check = |flag: &str, port: Option<&usize>| match port {
        Some(port) if *port >= count => Err(Error::config(format!("{flag} names port {port}"))
            .with_remedy(format!("the ports are 0 to {}", count - 1))),
        _ => Ok(()),
    };
    check("--eth-peer", flags.eth_peer.iter().map(|(port, _)| port).max())?;
    check("--portlist", flags.portlist.as_ref().and_then(|list| list.0.iter().max()))?;
    // Scripts write 0xff for "all", so a mask only has to select some port.
    check("--portmask", flags.portmask.as_ref().and_then(|mask| mask.0.first()))?;

    let mut ports = flags
        .portlist
        .as_ref()
        .or(flags.portmask.as_ref())
        .map_or_else(|| (0..count).collect(), |list| list.0.clone());
    ports.retain(|&port| port < count);
    if let Some(wanted) = flags.nb_ports.map(usize::from) {
        if wanted > ports.len() {
            return Err(Error::config(format!("--nb-ports={wanted} is too many"))
                .with_remedy(format!("there are {}", ports.len())));
        }
        ports.truncate(wanted);
    }
    if flags.port_topology == Topology::Paired && ports.len() % 2 == 1 && ports.len() > 1 {
        log::warn!("the number of ports is odd, so the last one is paired with itself");
    }
    Ok(ports)
}

fn forwarding_lcores(eal: &EalFlags, flags: &AppFlags) -> Result<(Lcore, Vec<Lcore>)> {
    let (main, mut lcores) = eal.lcores(flags.nb_cores.unwrap_or(1).into())?;
    if let Some(mask) = &flags.coremask {
        let ids: Vec<_> = lcores.iter().map(|lcore| lcore.id).collect();
        if let Some(id) = mask.0.iter().find(|id| !ids.contains(id)) {
            return Err(Error::config(format!(
                "--coremask names lcore {id}, which cannot forward"
            ))
            .with_remedy(format!("choose from {ids:?}")));
        }
        lcores.retain(|lcore| mask.0.contains(&lcore.id));
    }
    let wanted =
        flags.nb_cores.map_or(if flags.coremask.is_some() { lcores.len() } else { 1 }, usize::from);
    if wanted > lcores.len() {
        let too_many = Error::config(format!(
            "--nb-cores={wanted}, but only {} besides the main lcore can forward",
            lcores.len()
        ));
        return Err(too_many.with_remedy(
            "list more lcores, which may share CPUs as in --lcores 0@0,1@0,2@1, or list none",
        ));
    }
    lcores.truncate(wanted);
    Ok((main, lcores))
}

fn worker(lcore: &Lcore, routes: &[Route], flags: &AppFlags) -> Result<WorkerConfig> {
    let mode = flags.mode();
    let (receives, sends) = (mode != Mode::TxOnly, mode != Mode::RxOnly || flags.tx_first);
    for (flag, needed, queues) in [("--rxq", receives, flags.rxq), ("--txq", sends, flags.txq)] {
        if needed && queues == 0 {
            return Err(Error::config(format!("{flag}=0 leaves {mode} with no queue"))
                .with_remedy("ask for at least 1"));
        }
    }
    let mut worker = WorkerConfig::new(
        routes
            .iter()
            .map(|route| Stream::new(receives.then_some(route.rx), sends.then_some(route.tx))),
    );
    worker.cpus.clone_from(&lcore.cpus);
    Ok(worker)
}

fn frames(flags: &AppFlags, data_room: usize) -> Result<FrameSettings> {
    let frames = FrameSettings {
        segments: flags.txpkts.0.clone(),
        source: SocketAddrV4::new(flags.tx_ip.0, flags.tx_udp.0),
        destination: SocketAddrV4::new(flags.tx_ip.1, flags.tx_udp.1),
        txonly_flows: flags.txonly_multi_flow.then_some(flags.txonly_flows),
        flowgen_flows: flags.flowgen_flows,
    };
    let shortest =
        FrameSettings::HEADERS + if flags.mode() == Mode::FlowGen { FrameSettings::FCS } else { 0 };
    if !(shortest..=u16::MAX.into()).contains(&frames.len()) {
        let wrong = Error::config(format!("--txpkts makes a frame of {} bytes", frames.len()));
        return Err(wrong.with_remedy(format!("ask for {shortest} to {}", u16::MAX)));
    }
    // A frame that the ports were told to expect is chained as needed.
    let is_expected = flags.max_pkt_len.is_some_and(|longest| frames.len() <= longest.into());
    if let Some(len) = frames.segments.iter().find(|&&len| len > data_room && !is_expected) {
        let long = Error::config(format!(
            "--txpkts has a segment of {len} bytes, and a buffer holds {data_room}"
        ));
        return Err(
            long.with_remedy("raise --max-pkt-len or --mbuf-size, or list shorter segments")
        );
    }
    Ok(frames)
}
