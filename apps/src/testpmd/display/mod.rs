//! What testpmd prints. Scripts parse it, so labels, order and widths are DPDK's, and a block never
//! gains a line.

mod bond;
mod configuration;
mod forward_stats;
mod offloads;
mod port_info;
mod port_stats;
mod rss;
mod rules;

pub use bond::bond_config;
pub use configuration::{links, pool_name, pools, queues, started_port, streams};
pub use forward_stats::forward_stats;
pub use offloads::{rx_offloads, tx_offloads};
use pollmode::{Counts, DropReason, Phase, Port, PortInfo, Runtime};
pub use port_info::{STARS, port_info, port_summary, queue_info};
pub use port_stats::{drop_ledger, extended_stats, port_stats};
pub use rss::{rss_hash, rss_mask};
pub use rules::{aged_rules, rule_hits, rules};

use super::bonds;

/// Appends a formatted line to a `String`, which cannot fail.
macro_rules! add_line {
    ($text:expr, $($format:tt)*) => {{
        $text.push_str(&std::fmt::format(format_args!($($format)*)));
        $text.push('\n');
    }};
}
use add_line;

/// What testpmd calls missed: packets lost because a queue was full, stopped or had no buffer.
fn missed(rx: &Counts) -> u64 {
    rx.total_dropped()
        - rx.errors()
        - rx.dropped(DropReason::Filtered)
        - rx.dropped(DropReason::Rule)
}

pub fn open_ports(runtime: &Runtime) -> impl Iterator<Item = &Port> {
    let is_open = |info: PortInfo| info.phase != Phase::Closed && !bonds::is_holder(&info.name);
    runtime.ports().iter().filter(move |port| is_open(port.info()))
}

pub fn on_off(is_on: bool) -> &'static str {
    if is_on { "on" } else { "off" }
}

fn socket(port: &Port) -> u32 {
    port.info().node.or(port.pool().config().placement.node).unwrap_or(0)
}
