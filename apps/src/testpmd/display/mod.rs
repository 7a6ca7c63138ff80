//! What testpmd prints. Scripts parse it, so labels, order and widths are DPDK's, and a block never
//! gains a line.

mod configuration;
mod forward_stats;
mod port_stats;

pub use configuration::{forwarding, links, pools, ports};
pub use forward_stats::forward_stats;
use pollmode::{Counts, DropReason};
pub use port_stats::{Rates, drop_ledger};

/// Appends a formatted line to a `String`, which cannot fail.
macro_rules! add_line {
    ($text:expr, $($format:tt)*) => {{
        $text.push_str(&std::fmt::format(format_args!($($format)*)));
        $text.push('\n');
    }};
}
use add_line;

/// What testpmd calls missed: all that was lost for want of room, a buffer or a poller.
fn missed(rx: &Counts) -> u64 {
    rx.total_dropped() - rx.errors() - rx.dropped(DropReason::Filtered)
}
