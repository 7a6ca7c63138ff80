//! What forwarding did: by stream, by port, and in all.

use std::cmp::Reverse;

use pollmode::{Counts, PortId, StreamReport};

use super::{add_line, missed};
use crate::modes::Mode;
use crate::testpmd::forwarding::Summary;
use crate::testpmd::streams::Route;

/// A stream, what it did, and the bad IP and transport checksums that it received.
type Row<'a> = ((&'a Route, &'a StreamReport), &'a (u64, u64));

pub fn forward_stats(summary: &Summary) -> String {
    let (settings, ports, routes) =
        (&summary.settings, summary.settings.ports.chosen(), summary.settings.routes());
    let reports = summary.workers.iter().flat_map(|worker| &worker.streams);
    let rows: Vec<Row<'_>> = routes.iter().zip(reports).zip(&summary.bad_checksums).collect();
    let (by_stream, is_csum) = (rows.len() > ports.len(), settings.mode == Mode::Csum);

    let mut text = String::new();
    if by_stream {
        text.extend(rows.iter().map(|row| stream_block(row, is_csum)));
    }
    text.extend(ports.iter().map(|&port| port_block(port, summary, &rows, !by_stream)));

    let rx: Counts = ports.iter().map(|&port| counts(summary, port).0).sum();
    let tx: Counts = ports.iter().map(|&port| counts(summary, port).1).sum();
    add_line!(text, "\n  {0} Accumulated forward statistics for all ports{0}", "+".repeat(15));
    text += &totals("RX", rx.packets, missed(&rx));
    text += &totals("TX", tx.packets, tx.total_dropped());
    if rx.alloc_failures > 0 {
        add_line!(text, "  RX-nombufs: {:<14}", rx.alloc_failures);
    }
    add_line!(text, "  {}", "+".repeat(76));
    if settings.record_cycles {
        text += &cycles(summary, if settings.mode.generates() { tx.packets } else { rx.packets });
    }
    text
}

/// What a port received and sent. One that has never forwarded has done neither.
fn counts(summary: &Summary, port: PortId) -> (Counts, Counts) {
    summary.ports.get(port).map(|stats| (stats.rx, stats.tx)).unwrap_or_default()
}

fn totals(side: &str, packets: u64, dropped: u64) -> String {
    // DPDK leaves no space after the dropped count, so one of 14 digits would run into the next label.
    format!(
        "  {side}-packets: {packets:<14} {side}-dropped: {dropped:<13} {side}-total: {}\n",
        packets + dropped
    )
}

fn stream_block(
    &((Route { rx, tx }, report), (bad_ip, bad_l4)): &Row<'_>,
    is_csum: bool,
) -> String {
    if report.received + report.sent + report.dropped == 0 {
        return String::new();
    }
    let mut text = format!(
        "\n  ------- Forward Stats for RX Port={:>2}/Queue={:>2} -> TX Port={:>2}/Queue={:>2} -------\n",
        rx.port, rx.queue, tx.port, tx.queue
    );
    let counts = format!(
        "  RX-packets: {:<14} TX-packets: {:<14} TX-dropped: {:<14}",
        report.received, report.sent, report.dropped
    );
    if is_csum {
        // A port checks only the outermost headers, which these call the inner ones.
        add_line!(
            text,
            "{counts}  RX- bad IP checksum: {bad_ip:<14}  Rx- bad L4 checksum: {bad_l4:<14} Rx- bad outer L4 checksum: {:<14}",
            0
        );
        add_line!(text, " RX- bad outer IP checksum: {:<14}", 0);
    } else {
        add_line!(text, "{counts}");
    }
    text + &bursts("RX", &report.rx_bursts) + &bursts("TX", &report.tx_bursts)
}

fn port_block(port: PortId, summary: &Summary, rows: &[Row<'_>], with_bursts: bool) -> String {
    let (rx, tx) = &counts(summary, port);
    let receiving = rows.iter().filter(|((route, _), _)| route.rx.port == port);
    let sending = rows.iter().filter(|((route, _), _)| route.tx.port == port);

    let mut text = format!("\n  {0} Forward statistics for port {port:<2} {0}\n", "-".repeat(22));
    text += &totals("RX", rx.packets, missed(rx));
    if summary.settings.mode == Mode::Csum {
        let (bad_ip, bad_l4) =
            receiving.clone().fold((0, 0), |(ip, l4), (_, bad)| (ip + bad.0, l4 + bad.1));
        add_line!(
            text,
            "  Bad-ipcsum: {bad_ip:<14} Bad-l4csum: {bad_l4:<14}Bad-outer-l4csum: {:<14}",
            0
        );
        add_line!(text, "  Bad-outer-ipcsum: {:<14}", 0);
    }
    if rx.errors() + rx.alloc_failures > 0 {
        add_line!(text, "  RX-error: {}", rx.errors());
        add_line!(text, "  RX-nombufs: {:<14}", rx.alloc_failures);
    }
    text += &totals("TX", tx.packets, tx.total_dropped());
    if with_bursts {
        text.extend(receiving.map(|((_, report), _)| bursts("RX", &report.rx_bursts)));
        text.extend(sending.map(|((_, report), _)| bursts("TX", &report.tx_bursts)));
    }
    add_line!(text, "  {}", "-".repeat(76));
    text
}

/// The share of empty bursts, of the two commonest sizes, and of the rest.
fn bursts(side: &str, sizes: &[(usize, u64)]) -> String {
    let total: u64 = sizes.iter().map(|(_, count)| count).sum();
    if total == 0 {
        return String::new();
    }
    let mut sizes = sizes.to_vec();
    if sizes[0].0 != 0 {
        sizes.insert(0, (0, 0));
    }
    sizes[1..].sort_by_key(|&(_, count)| Reverse(count));
    let named = (sizes.len() - 1).min(3);
    let last =
        if sizes.len() > 3 { "other".to_owned() } else { format!("{} pkts", sizes[named].0) };

    let (mut shares, mut left) = (Vec::new(), 100);
    for (size, count) in &sizes[..named] {
        let percent = count * 100 / total;
        shares.push(format!("{percent}% of {size} pkts"));
        left -= percent;
    }
    shares.push(format!("{left}% of {last}"));
    format!("  {side}-bursts : {total} [{}]\n", shares.join(" + "))
}

fn cycles(summary: &Summary, packets: u64) -> String {
    let Some(first) = summary.workers.first().filter(|_| packets > 0) else { return String::new() };
    let streams = summary.workers.iter().flat_map(|worker| &worker.streams);
    let busy: u64 = streams.map(|stream| stream.busy_cycles).sum();
    let mode = summary.settings.mode;
    let (each, megahertz) =
        (busy as f64 / packets as f64, first.cycles as f64 / first.elapsed.as_secs_f64() / 1e6);
    format!(
        "\n  CPU cycles/packet={each:.2} (busy cycles={busy} / total {mode} packets={packets}) at {megahertz:.0} MHz Clock\n"
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn burst_shares_add_up_to_100() {
        assert_eq!(bursts("RX", &[(32, 9)]), "  RX-bursts : 9 [0% of 0 pkts + 100% of 32 pkts]\n");
        assert_eq!(bursts("RX", &[(0, 5)]), "  RX-bursts : 5 [100% of 0 pkts]\n");
        assert_eq!(
            bursts("TX", &[(0, 10), (1, 5), (7, 25), (32, 60)]),
            "  TX-bursts : 100 [10% of 0 pkts + 60% of 32 pkts + 25% of 7 pkts + 5% of other]\n"
        );
    }
}
