//! From flags to a plan.

use std::time::Duration;

use pollmode::{
    Config, Error, Hugepages, Plan, PoolConfig, PortConfig, PortId, Result, Retry, Rss, RssConfig,
    RssFields,
};

use super::azure::Aliases;
use super::cli::{AppFlags, EalFlags, Lcore, Topology};
use super::settings::{FRAMING, Output, Selection, Settings};
use super::split::Split;
use super::{bonds, probe};
use crate::host::Host;
use crate::modes::{FrameSettings, Mode};

/// Bits of DPDK's offload masks.
const RX_VLAN_STRIP: usize = 0;
const RX_CHECKSUMS: [usize; 4] = [1, 2, 3, 17];
const RX_QINQ_STRIP: usize = 5;
const RX_VLAN_EXTEND: usize = 10;
const RX_BUFFER_SPLIT: usize = 20;
const RX_RSS_HASH: usize = 19;
const RX_VLAN_FILTER: usize = 9;
/// Jumbo frames, scatter and timestamps: allowed without asking.
const RX_ALWAYS: [usize; 3] = [11, 13, 14];
/// Inserting tags, checksums, segmentation, chains and fast freeing: allowed without asking.
const TX_ALWAYS: [usize; 16] = [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 15, 16, 20];

/// What a run of testpmd starts with.
pub struct Setup {
    pub settings: Settings,
    pub plan: Plan,
    pub main_lcore: Lcore,
}

impl Setup {
    pub fn new(eal: &EalFlags, flags: &AppFlags) -> Result<Self> {
        eal.check()?;
        let (mut config, port) = (Config::default(), port_config(flags)?);
        add_ports(&mut config, eal, flags, &port)?;
        let (main_lcore, all_lcores) = eal.lcores(flags.nb_cores.unwrap_or(1).into())?;
        let mut buffer = PoolConfig::new(1);
        buffer.buffer_size = match flags.mbuf_size.0[..] {
            [size] if size > 0 || flags.rxpkts.is_none() => size as u16,
            // One pool serves all segments, and whole frames arrive in it first.
            ref sizes => {
                sizes.iter().fold(buffer.buffer_size, |largest, &size| largest.max(size as u16))
            }
        };
        buffer.check().map_err(|error| Error::config(error).about("--mbuf-size"))?;
        let aliases = Aliases::new(eal, &config);
        let output =
            |&(port, peer)| (aliases.port(port), Output { peer: Some(peer), ..Output::default() });
        let settings = Settings {
            mode: flags.forward_mode.unwrap_or(Mode::Io),
            retries: false,
            retry: Retry::new(64, Duration::from_micros(1)),
            burst: if flags.burst > 0 { flags.burst.into() } else { config.burst },
            first_bursts: flags.tx_first.into(),
            frames: frames(flags),
            topology: flags.port_topology,
            ports: forwarding_ports(flags, &config, aliases)?,
            lcores: forwarding_lcores(flags, &all_lcores)?,
            all_lcores,
            port,
            outputs: flags.eth_peer.iter().map(output).collect(),
            queue_csums: std::collections::BTreeMap::new(),
            split: Split {
                lengths: flags.rxpkts.clone().map(|lengths| lengths.0).unwrap_or_default(),
                buffer_sizes: flags.mbuf_size.0.clone(),
            },
            splits: flags
                .rx_offloads
                .as_ref()
                .is_some_and(|bits| bits.0.contains(&RX_BUFFER_SPLIT)),
            record_cycles: flags.record_core_cycles,
            record_bursts: flags.record_burst_stats,
            numa: !flags.no_numa,
            no_pci: eal.no_pci,
            data_room: buffer.data_room(),
        };
        // Commands may yet supply what the mode lacks.
        if takes_commands(flags) {
            settings.check_frames()?;
        } else {
            settings.check()?;
            settings.split.parts(settings.splits)?;
        }
        settings.describe(&mut config);

        let memory = &mut config.memory;
        (memory.buffers, memory.buffer_size, memory.cache_size) =
            (flags.total_num_mbufs, buffer.buffer_size, flags.mbcache.into());
        (memory.numa, memory.lock) = (!flags.no_numa, !flags.no_mlockall);
        memory.hugepages = if eal.no_huge { Hugepages::Never } else { Hugepages::Prefer };
        config.reserved_files.extend(flags.json.clone());
        config.input_files = [&flags.cmdline_file[..], &flags.cmdline_file_noecho].concat();
        Ok(Self { plan: Plan::new(config)?, settings, main_lcore })
    }
}

pub fn takes_commands(flags: &AppFlags) -> bool {
    flags.interactive || !flags.cmdline_file.is_empty() || !flags.cmdline_file_noecho.is_empty()
}

fn add_ports(
    config: &mut Config,
    eal: &EalFlags,
    flags: &AppFlags,
    port: &PortConfig,
) -> Result<()> {
    if let Some(device) = eal.allow.iter().find(|device| device.pci_address().is_none()) {
        let wrong = Error::config(format!("`-a {}` is not a PCI address", device.name()));
        return Err(
            wrong.with_remedy("write it like 0000:03:00.0, or name a virtual device with --vdev")
        );
    }
    for device in eal.allow.iter().chain(&eal.vdev) {
        if eal.no_pci && device.pci_address().is_some() {
            log::warn!("{} is not opened, because of --no-pci", device.name());
        }
    }
    let probes = eal.allow.is_empty() && eal.vdev.is_empty() && !eal.no_pci;
    let found = if probes { probe::cards(&Host("/".into()), &eal.block)? } else { Vec::new() };
    let mut devices = config.drivers.ports_of_all(eal.devices().chain(&found))?;
    bonds::gather(&config.drivers, &mut devices)?;
    for device in devices {
        config.add_port(device, port.clone());
    }
    if config.ports.is_empty() && !takes_commands(flags) {
        let none = Error::config("there are no ports");
        return Err(none.with_remedy("name each device, as in `--vdev net_null0 --vdev net_null1`, or hand a card over with `pollmode devices bind`"));
    }
    Ok(())
}

fn port_config(flags: &AppFlags) -> Result<PortConfig> {
    let rx_bits = flags.rx_offloads.as_ref().map_or(&[][..], |bits| &bits.0);
    let tx_bits = flags.tx_offloads.as_ref().map_or(&[][..], |bits| &bits.0);
    let rx_known = [
        &RX_CHECKSUMS[..],
        &RX_ALWAYS,
        &[
            RX_VLAN_STRIP,
            RX_VLAN_FILTER,
            RX_RSS_HASH,
            RX_QINQ_STRIP,
            RX_VLAN_EXTEND,
            RX_BUFFER_SPLIT,
        ],
    ];
    check_offloads("--rx-offloads", rx_bits, &rx_known.concat())?;
    check_offloads("--tx-offloads", tx_bits, &TX_ALWAYS)?;

    let mut port = PortConfig::default();
    (port.rx_queues, port.tx_queues) = (flags.rxq, flags.txq);
    (port.rx_depth, port.tx_depth) =
        (Some(flags.rxd).filter(|&depth| depth > 0), Some(flags.txd).filter(|&depth| depth > 0));
    port.mtu = flags.max_pkt_len.map(|len| len - FRAMING);
    let vlan_offload = |flag: bool, bit| flag || flags.enable_hw_vlan || rx_bits.contains(&bit);
    port.strip_vlan = vlan_offload(flags.enable_hw_vlan_strip, RX_VLAN_STRIP);
    port.qinq.strip = vlan_offload(flags.enable_hw_qinq_strip, RX_QINQ_STRIP);
    port.qinq.extend = vlan_offload(flags.enable_hw_vlan_extend, RX_VLAN_EXTEND);
    port.verify_checksums =
        flags.enable_rx_cksum || RX_CHECKSUMS.iter().any(|bit| rx_bits.contains(bit));
    port.hash_packets = flags.enable_rss || rx_bits.contains(&RX_RSS_HASH);
    port.filter.isolated = flags.flow_isolate_all;
    port.filter
        .vlans
        .extend(vlan_offload(flags.enable_hw_vlan_filter, RX_VLAN_FILTER).then_some(0));
    port.rss = match (flags.disable_rss, flags.rss_ip, flags.rss_udp) {
        (true, ..) => Rss::Off,
        _ if flags.rss_symmetric => {
            let mut rss = RssConfig::new(RssFields::all());
            rss.symmetric = true;
            Rss::Toeplitz(rss)
        }
        (false, false, false) if !flags.rss_level_inner => Rss::Any,
        (false, _, false) => Rss::Toeplitz(RssConfig::new(RssFields::IP)),
        (false, _, true) => Rss::Toeplitz(RssConfig::new(RssFields::IP | RssFields::UDP)),
    };
    if let Rss::Toeplitz(rss) = &mut port.rss {
        rss.options.inner = flags.rss_level_inner;
    }
    Ok(port)
}

fn check_offloads(flag: &str, asked: &[usize], known: &[usize]) -> Result<()> {
    let Some(bit) = asked.iter().find(|bit| !known.contains(bit)) else { return Ok(()) };
    let known: u64 = known.iter().map(|bit| 1 << bit).sum();
    Err(Error::config(format!("{flag} sets bit {bit}, which is not supported"))
        .with_remedy(format!("stay within {known:#x}")))
}

fn forwarding_ports(
    flags: &AppFlags,
    config: &Config,
    aliases: Aliases,
) -> Result<Selection<PortId>> {
    let count = config.ports.len();
    let check = |flag: &str, port: Option<PortId>| match port {
        Some(port) if port >= count => Err(Error::config(format!("{flag} names port {port}"))
            .with_remedy(match count.checked_sub(1) {
                Some(last) => format!("the ports are 0 to {last}"),
                None => "there are no ports, so leave it out".to_owned(),
            })),
        _ => Ok(()),
    };
    let [list, mask] = [&flags.portlist, &flags.portmask]
        .map(|numbers| numbers.as_ref().map(|numbers| aliases.ports(&numbers.0)));
    check("--eth-peer", flags.eth_peer.iter().map(|&(port, _)| aliases.port(port)).max())?;
    check("--portlist", list.iter().flatten().copied().max())?;
    // Scripts write 0xff for "all", so a mask only has to select some port.
    check("--portmask", mask.iter().flatten().copied().min())?;

    let mut ports = list.or(mask).unwrap_or_else(|| (0..count).collect());
    ports.retain(|&port| port < count && !bonds::is_holder(config.ports[port].0.name()));
    let wanted = flags.nb_ports.map_or(ports.len(), usize::from);
    if wanted > ports.len() {
        return Err(Error::config(format!("--nb-ports={wanted} is too many"))
            .with_remedy(format!("there are {}", ports.len())));
    }
    if flags.port_topology == Topology::Paired && wanted % 2 == 1 && wanted > 1 {
        log::warn!("the number of ports is odd, so the last one is paired with itself");
    }
    Ok(Selection { listed: ports, count: wanted })
}

fn forwarding_lcores(flags: &AppFlags, all: &[Lcore]) -> Result<Selection<Lcore>> {
    let mut lcores = all.to_vec();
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
    Ok(Selection { listed: lcores, count: wanted })
}

fn frames(flags: &AppFlags) -> FrameSettings {
    FrameSettings {
        segments: flags.txpkts.0.clone(),
        addresses: flags.tx_ip.into(),
        ports: flags.tx_udp.into(),
        txonly_flows: flags.txonly_multi_flow.then_some(flags.txonly_flows),
        flowgen_flows: flags.flowgen_flows,
    }
}
