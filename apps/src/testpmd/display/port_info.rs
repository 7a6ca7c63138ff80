//! What a port and its queues are like.

use pollmode::limits;
use pollmode::{Phase, Port, PortConfig, PortInfo, RssConfig, RssFields, Runtime};

use super::{add_line, on_off, pool_name, rss, socket};
use crate::testpmd::queue::Queue;
use crate::testpmd::settings::FRAMING;

pub const STARS: &str = "*********************";

/// As `rte_eth_link_speed_to_str` words it.
fn speed(mbps: Option<u32>) -> String {
    match mbps {
        None => "Unknown".to_owned(),
        Some(mbps @ ..1000) => format!("{mbps} Mbps"),
        Some(mbps) => format!("{} Gbps", f64::from(mbps) / 1000.0),
    }
}

pub fn port_info(port: &Port) -> String {
    let PortInfo {
        name,
        driver,
        phase,
        mac,
        mtu,
        link_up,
        link_speed,
        link_duplex,
        config,
        datapath,
        ..
    } = port.info();
    // A device gets its MTU when it starts, and DPDK shows the new one at once.
    let mtu = config.mtu.filter(|_| phase == Phase::Stopped).unwrap_or(mtu);
    let socket = socket(port);
    let enabled = |is_on| if is_on { "enabled" } else { "disabled" };
    let rss = config.toeplitz().unwrap_or(RssConfig::new(RssFields::IP));
    let mut text = format!(
        "\n{STARS} Infos for port {id:<2} {STARS}\n\
         MAC address: {mac}\n\
         Device name: {name}\n\
         Driver name: net_{driver}\n\
         Firmware-version: not available\n\
         Connect to socket: {socket}\n\
         memory allocation on the socket: {socket}\n\
         Link status: {link}\n\
         Link speed: {speed}\n\
         Link duplex: {duplex}\n\
         Autoneg status: Off\n\
         MTU: {mtu}\n\
         Promiscuous mode: {promiscuous}\n\
         Allmulticast mode: {all_multicast}\n\
         Maximum number of MAC addresses: {addresses}\n\
         Maximum number of MAC addresses of hash filtering: 0\n\
         VLAN offload: \n  strip {strip}, filter {filter}, extend {extend}, qinq strip {qinq_strip}\n\
         Hash key size in bytes: {key}\n\
         Redirection table size: {table}\n\
         Supported RSS offload flow types:\n{types}\n\
         Minimum size of RX buffer: 0\n\
         Maximum configurable length of RX packet: {longest}\n\
         Maximum configurable size of LRO aggregated packet: 0\n",
        id = port.id(),
        link = if link_up { "up" } else { "down" },
        speed = speed(link_speed),
        duplex = link_duplex.map_or("Unknown".to_owned(), |mode| format!("{}-duplex", mode.name())),
        promiscuous = enabled(config.filter.promiscuous),
        all_multicast = enabled(config.filter.all_multicast),
        addresses = limits::MAX_MACS + 1,
        strip = on_off(config.strip_vlan),
        filter = on_off(!config.filter.vlans.is_empty()),
        extend = on_off(config.qinq.extend),
        qinq_strip = on_off(config.qinq.strip),
        key = rss.key_len(),
        table = rss.effective_table(config.rx_queues).map_or(0, |table| table.len()),
        types = rss::names(RssFields::all()),
        longest = u32::from(u16::MAX) + u32::from(FRAMING),
    );
    for (side, queues) in [("RX", config.rx_queues), ("TX", config.tx_queues)] {
        add_line!(text, "Current number of {side} queues: {queues}");
        add_line!(text, "Max possible {side} queues: {}", limits::MAX_QUEUES);
        add_line!(text, "Max possible number of {side}Ds per queue: {}", limits::MAX_DEPTH);
        add_line!(text, "Min possible number of {side}Ds per queue: 1");
        add_line!(text, "{side}Ds number alignment: 1");
    }
    if datapath != driver {
        add_line!(text, "Datapath: {datapath}");
    }
    // A chain that is too long for a device is copied, so there is no limit.
    text + "Max segment number per packet: 65535\nMax segment number per MTU/TSO: 65535\n\
            Device capabilities: 0xb( RUNTIME_RX_QUEUE_SETUP RUNTIME_TX_QUEUE_SETUP FLOW_RULE_KEEP )\n\
            Selective Rx: supported\nDevice error handling mode: proactive\n"
}

pub fn port_summary(ports: &[Port], available: usize) -> String {
    let mut text = format!(
        "Number of available ports: {available}\nPort MAC Address       Name         Driver         Status   Link\n"
    );
    for port in ports {
        let PortInfo { name, driver, mac, link_up, link_speed, .. } = port.info();
        let (id, link, speed) = (port.id(), if link_up { "up" } else { "down" }, speed(link_speed));
        add_line!(text, "{id:<4} {mac} {name:<12} net_{driver:<10} {link:<8} {speed}");
    }
    text
}

pub fn queue_info(
    runtime: &Runtime,
    port: &Port,
    Queue { is_rx, number: queue }: Queue,
    is_deferred: bool,
) -> String {
    let PortInfo { phase, config, stopped_rx_queues, stopped_tx_queues, .. } = port.info();
    let (side, depth, stopped) = if is_rx {
        ("RX", config.rx_queue_depths.get(&queue).copied().or(config.rx_depth), stopped_rx_queues)
    } else {
        ("TX", config.tx_queue_depths.get(&queue).copied().or(config.tx_depth), stopped_tx_queues)
    };
    let state =
        if phase == Phase::Started && !stopped.contains(&queue) { "started" } else { "stopped" };
    let mut text =
        format!("\n{STARS} Infos for port {:<2}, {side} queue {queue:<2} {STARS}\n", port.id());
    if is_rx {
        add_line!(text, "Mempool: {}", pool_name(runtime, port.id()));
        add_line!(text, "RX drop packets: off\nRX scattered packets: on");
        add_line!(text, "RX buffer size: {}", port.pool().config().data_room());
    }
    add_line!(text, "{side} deferred start: {}", on_off(is_deferred));
    add_line!(text, "Number of {side}Ds: {}", depth.unwrap_or(PortConfig::DEFAULT_DEPTH));
    add_line!(text, "{} queue state: {state}", if is_rx { "Rx" } else { "Tx" });
    text
}
