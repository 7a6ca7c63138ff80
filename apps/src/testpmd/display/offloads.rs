//! The offloads that a port has, or uses.

use pollmode::{Port, PortId, QueueId};

use super::add_line;
use crate::modes::CsumSettings;
use crate::testpmd::offloads::{CHECKSUMS, RX, RX_QUEUE, RxOffloads};
use crate::testpmd::settings::Settings;

fn names<'a>(offloads: impl IntoIterator<Item = (&'a str, bool)>, only_enabled: bool) -> String {
    let shown = offloads.into_iter().filter(|&(_, is_on)| is_on || !only_enabled);
    shown.flat_map(|(name, _)| [" ".to_owned(), name.to_uppercase()]).collect()
}

fn capabilities(side: &str, port: PortId, per_queue: &str, per_port: &str) -> String {
    format!(
        "{side} Offloading Capabilities of port {port} :\n  Per Queue :{per_queue}\n  Per Port  :{per_port}\n\n"
    )
}

fn configuration(
    side: &str,
    port: PortId,
    whole: &str,
    queues: impl Iterator<Item = String>,
) -> String {
    let mut text = format!("{side} Offloading Configuration of port {port} :\n  Port :{whole}\n");
    queues.enumerate().for_each(|(queue, names)| add_line!(text, "  Queue[{queue:2}] :{names}"));
    text + "\n"
}

pub fn rx_offloads(port: PortId, offloads: &RxOffloads, only_enabled: bool) -> String {
    let mut offloads = offloads.clone();
    let all = RX.map(|(name, switch)| (name, switch.is_none_or(|switch| *switch(&mut offloads))));
    let of_queue = |queue| {
        let mut own = offloads.port.rx_queue_offloads.get(&queue).copied().unwrap_or_default();
        names(RX_QUEUE.map(|(name, switch)| (name, *switch(&mut own))), only_enabled)
    };
    if !only_enabled {
        let others =
            all.into_iter().filter(|(name, _)| RX_QUEUE.iter().all(|(own, _)| own != name));
        return capabilities("Rx", port, &of_queue(0), &names(others, false));
    }
    configuration("Rx", port, &names(all, true), (0..offloads.port.rx_queues).map(of_queue))
}

pub fn tx_offloads(port: &Port, settings: &Settings, only_enabled: bool) -> String {
    let (id, output) = (port.id(), settings.output(port.id()));
    let checksums = |mut csum: CsumSettings| {
        names(CHECKSUMS.map(|(name, _, switch)| (name, *switch(&mut csum))), only_enabled)
    };
    let in_tunnels = ["vxlan_tnl_tso", "gre_tnl_tso", "ipip_tnl_tso", "geneve_tnl_tso"]
        .map(|name| (name, output.csum.tunnel_segment_size > 0));
    let others = [
        ("vlan_insert", output.vlan.is_some()),
        ("tcp_tso", output.csum.segment_size > 0),
        ("qinq_insert", output.outer_vlan.is_some()),
    ];
    let others =
        names(others.into_iter().chain(in_tunnels).chain([("multi_segs", true)]), only_enabled);
    if !only_enabled {
        return capabilities("Tx", id, &checksums(output.csum), &others);
    }
    let queues = (0..port.info().config.tx_queues)
        .map(|queue| checksums(settings.csum(QueueId::new(id, queue))));
    configuration("Tx", id, &(checksums(output.csum) + &others), queues)
}
