//! What is about to run.

use pollmode::{Port, PortId, Runtime, Steering};

use super::add_line;
use crate::modes::Mode;
use crate::testpmd::setup::Setup;

pub fn pools(runtime: &Runtime) -> String {
    let mut text = String::new();
    for (index, pool) in runtime.pools().iter().enumerate() {
        let config = pool.config();
        let (count, size, socket) =
            (config.count, config.buffer_size, config.placement.node.unwrap_or(0));
        add_line!(
            text,
            "testpmd: create a new mbuf pool <mb_pool_{index}>: n={count}, size={size}, socket={socket}"
        );
        add_line!(
            text,
            "testpmd: <mb_pool_{index}> takes {} KiB of {}",
            pool.region().size() >> 10,
            pool.region().pages()
        );
    }
    text
}

pub fn ports(runtime: &Runtime) -> String {
    let mut text = String::new();
    for port in runtime.ports() {
        let (id, info) = (port.id(), port.info());
        add_line!(text, "Configuring Port {id} (socket {})", socket(port));
        add_line!(text, "Port {id}: {}", info.mac);
    }
    text
}

/// Names the links that are down, as the end of the link check.
pub fn links(runtime: &Runtime) -> String {
    let mut text = String::new();
    for port in runtime.ports().iter().filter(|port| !port.info().link_up) {
        add_line!(text, "Port {} Link down", port.id());
    }
    text + "Done\n"
}

pub fn forwarding(setup: &Setup, runtime: &Runtime) -> String {
    let (mode, ports, cores) = (setup.flags.mode(), setup.ports.len(), setup.lcores.len());
    let socket_of = |port: PortId| socket(&runtime.ports()[port]);
    let numa = if setup.flags.no_numa { "disabled" } else { "enabled" };
    let mut text = String::new();
    add_line!(
        text,
        "{mode} packet forwarding - ports={ports} - cores={cores} - streams={} - NUMA support {numa}, MP allocation mode: native",
        setup.routes().count()
    );
    for (lcore, routes) in &setup.lcores {
        let socket = lcore.cpus.first().and_then(|&cpu| pollmode::node_of_cpu(cpu)).unwrap_or(0);
        add_line!(
            text,
            "Logical Core {} (socket {socket}) forwards packets on {} streams:",
            lcore.id,
            routes.len()
        );
        for route in routes {
            let end = |queue: pollmode::QueueId| {
                format!("P={}/Q={} (socket {})", queue.port, queue.queue, socket_of(queue.port))
            };
            add_line!(
                text,
                "  RX {} -> TX {} peer={}",
                end(route.rx),
                end(route.tx),
                setup.peer(route.tx.port)
            );
        }
    }
    add_line!(text, "\n  {mode} packet forwarding packets/burst={}", setup.plan.config().burst);
    if matches!(mode, Mode::TxOnly | Mode::FlowGen) {
        add_line!(
            text,
            "  packet len={} - nb packet segments={}",
            setup.frames.len(),
            setup.frames.segments.len()
        );
    }
    add_line!(text, "  nb forwarding cores={cores} - nb forwarding ports={ports}");
    text.extend(runtime.ports().iter().map(queues));
    text
}

fn queues(port: &Port) -> String {
    let info = port.info();
    let (rx_queues, tx_queues) = (info.config.rx_queues, info.config.tx_queues);
    let mut text = String::new();
    add_line!(
        text,
        "  port {}: RX queue number: {rx_queues} Tx queue number: {tx_queues}",
        port.id()
    );
    match info.steering {
        Steering::Software(fields) if fields.is_empty() => {
            add_line!(text, "    RSS: off, so every packet goes to queue 0");
        }
        Steering::Software(fields) => add_line!(text, "    RSS: Toeplitz in software, on {fields}"),
        _ if rx_queues > 1 => add_line!(text, "    RSS: the queues are the device's own"),
        _ => {}
    }
    if info.active_rx_queues < rx_queues {
        add_line!(
            text,
            "    RSS: {} of the queues are active, and the others are inactive",
            info.active_rx_queues
        );
    }
    if (1..tx_queues).contains(&info.device_tx_queues) {
        add_line!(text, "    Tx: the queues share the device's {}", info.device_tx_queues);
    }
    text
}

fn socket(port: &Port) -> u32 {
    port.info().node.or(port.pool().config().placement.node).unwrap_or(0)
}
