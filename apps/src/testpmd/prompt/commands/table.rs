//! Every command. Parsing, `help`, completion and the manual's table all follow from this.

use super::{
    Arguments, CommandResult, Session, bonding, control, filters, flow, flow_control, forwarding,
    offloads, ports, queues, rss, show,
};

pub struct Command {
    pub syntax: &'static str,
    pub help: &'static str,
    pub run: fn(&mut Session<'_>, &Arguments<'_>) -> CommandResult,
}

macro_rules! commands {
    ($($syntax:literal => $run:path, $help:literal;)*) => {
        pub const COMMANDS: &[Command] = &[$(Command { syntax: $syntax, help: $help, run: $run }),*];
    };
}

commands! {
    "start [tx_first] [N]" => control::start, "Start forwarding, after so many bursts of txonly frames";
    "stop" => control::stop, "Stop forwarding, and show its statistics";
    "quit" => control::quit, "Stop everything, and end";
    "load FILE" => control::load, "Run the commands in a file";
    "help [TOPIC]" => control::help, "List the commands, or those that have a word";

    "set fwd MODE [retry]" => forwarding::mode, "Choose the mode, and whether to retry when a queue is full";
    "set burst BURST" => forwarding::burst, "Set the packets in a burst";
    "set burst tx delay MICROSECONDS retry TIMES" => forwarding::retry, "Set how to retry, for up to a second in all";
    "set nbcore N" => forwarding::core_count, "Forward on so many lcores";
    "set corelist LIST" => forwarding::cores, "Choose the lcores, in order";
    "set coremask MASK" => forwarding::cores, "Choose the lcores";
    "set nbport N" => forwarding::port_count, "Forward on so many ports";
    "set portlist LIST" => forwarding::ports, "Choose the ports, in order";
    "set portmask MASK" => forwarding::ports, "Choose the ports";
    "set eth-peer PORT MAC" => forwarding::peer, "Set the destination of what a port sends";
    "set txpkts LENGTHS" => forwarding::lengths, "Set the length of generated frames, or of their segments";
    "set record-core-cycles|record-burst-stats on|off" => forwarding::record, "Report the cycles for each packet, or the sizes of bursts";
    "set flush_rx on|off" => forwarding::flush, "Have `start` discard what waits on live ports";
    "set verbose LEVEL" => forwarding::verbose, "Describe each packet that is received (1), sent (2) or either (3)";
    "tx_vlan set PORT VLAN [VLAN]" => forwarding::insert_vlan, "Have mac, txonly and flowgen tag what a stopped port will send; a second VLAN is the outer tag's";
    "tx_vlan reset PORT" => forwarding::insert_vlan, "Undo that";
    "csum set ip|udp|tcp|sctp|outer-ip|outer-udp hw|sw PORT" => offloads::checksum, "Have csum leave a checksum to a stopped port, or compute it";
    "csum parse-tunnel on|off PORT" => offloads::checksum, "Have it work on the packet inside a tunnel too";
    "csum show PORT" => offloads::checksum, "Show which it does";
    "csum mac-swap on|off PORT" => offloads::checksum_addresses, "Have csum address what a port sends, or not";
    "tso|tunnel_tso set MSS PORT" => offloads::segmentation, "Have csum leave it to a stopped port to cut TCP packets, or those in tunnels, to this much payload; 0 ends that";
    "tso|tunnel_tso show PORT" => offloads::segmentation, "Show the size";
    "rx_vxlan_port add|rm N PORT" => offloads::vxlan_port, "Know VXLAN by this UDP port";

    "show port stats PORT|all" => show::stats, "Show the counts, and the rates since they were last shown";
    "show port xstats PORT|all" => show::extended_stats, "Show the counts of each queue, each drop reason and the device";
    "clear port stats|xstats PORT|all" => show::clear_stats, "Count from 0 again";
    "set xstats-hide-zero on|off" => show::hide_zeros, "Leave counts of 0 out of xstats";
    "show fwd stats all" => show::forward_stats, "Show what has been forwarded since the start";
    "clear fwd stats all" => show::clear_forward_stats, "Count that from 0 again";
    "show port info PORT|all" => show::port_info, "Describe a port";
    "show port summary PORT|all" => show::port_summary, "Describe it in a line";
    "show rxq|txq info PORT QUEUE" => show::queue_info, "Describe a queue";
    "show port PORT rx_offload|tx_offload capabilities|configuration" => offloads::show, "List the offloads that a port has, or uses";
    "show config fwd|rxtx|cores|txpkts" => show::config, "Show the streams, the queues, the lcores or the frames";
    "show config rxpkts" => offloads::show_segments, "Show the segments of received frames";
    "show port PORT flow_ctrl" => flow_control::show, "Show which pause frames are used";

    "port start PORT|all" => ports::start, "Start a port";
    "port stop PORT|all" => ports::stop, "Stop it, and destroy its rules unless `--disable-flow-flush` was given";
    "port close PORT|all" => ports::close, "Let go of a stopped port's device";
    "port reset PORT|all" => ports::reset, "Close a stopped port's device, and open it again";
    "port attach DEVICE" => ports::attach, "Open a device as a stopped port";
    "port detach PORT" => ports::detach, "Close a stopped port";
    "port PORT rxq|txq QUEUE start|stop" => queues::switch, "Start or stop one queue, under traffic too";
    "port PORT rxq|txq QUEUE deferred_start on|off" => queues::defer, "Have a queue of a stopped port stay stopped when that starts";
    "port config PORT rxq|txq QUEUE ring_size N" => queues::ring_size, "Choose the depth that one queue gets when it is set up, or its port starts";
    "port PORT rxq|txq QUEUE setup" => queues::set_up, "Give it that depth now";
    "port config all rxq|txq|rxd|txd N" => ports::queues, "Set the number or the depth of queues, while all ports are stopped";
    "port config all burst BURST" => ports::burst, "Set the packets in a burst, likewise";
    "port config all max-pkt-len LENGTH" => ports::longest_frame, "Set the longest frame, with its FCS, likewise";
    "port config mtu PORT N" => ports::mtu, "Set the MTU, which restarts a started port";
    "port config PORT rx_offload RX_OFFLOAD on|off" => offloads::receive, "Switch a receive offload of a stopped port";
    "port PORT rxq QUEUE rx_offload RX_OFFLOAD on|off" => offloads::receive_on_queue, "Switch VLAN stripping or checksum checks for one queue of a stopped port";
    "port config PORT tx_offload TX_OFFLOAD on|off" => offloads::transmit, "Have csum leave a checksum to a stopped port";
    "port PORT txq QUEUE tx_offload TX_OFFLOAD on|off" => offloads::transmit, "Or to one of its queues";
    "set rxpkts SIZES" => offloads::segments, "Set the segments that frames are split into, from a port's next start";
    "set flow_ctrl rx|tx|autoneg on|off PORT" => flow_control::set, "Heed pause frames, send them, or negotiate that";
    "set flow_ctrl rx on|off tx on|off N N N N mac_ctrl_frame_fwd off autoneg on|off PORT" => flow_control::set, "Set all three";

    "set promisc|allmulti PORT|all on|off" => filters::mode, "Admit every address, or every multicast one";
    "mac_addr add|remove|set PORT MAC" => filters::address, "Admit another address, or change the port's own";
    "mcast_addr add|remove PORT MAC" => filters::group, "Admit a multicast group";
    "show port PORT macs|mcast_macs" => filters::show, "List those";
    "vlan set strip on|off PORT" => filters::vlan_offload, "Take the outer tag off received frames";
    "vlan set qinq_strip on|off PORT" => filters::vlan_offload, "Take off a service tag, so that `strip` takes the next";
    "vlan set extend on|off PORT" => filters::vlan_offload, "Have `strip` and `filter` pass over a service tag";
    "vlan set inner|outer tpid N PORT" => filters::tag_type, "Set the type of a service tag, which is 0x88a8 at first";
    "vlan set filter on|off PORT" => filters::vlan_offload, "Admit only untagged frames and the VLANs below";
    "rx_vlan add|rm VLAN PORT" => filters::vlan, "Admit a VLAN";

    "port config all rss TYPE|none|default" => rss::fields, "Choose what to hash";
    "port config all rss l3-src-only|l3-dst-only|l4-src-only|l4-dst-only" => rss::part, "Hash only that end, until the types are chosen again";
    "port config all rss level-default|level-outer|level-inner" => rss::part, "Hash a tunnel, or the innermost packet in it";
    "port config PORT rss-hash-algo default|toeplitz|simple_xor|symmetric_toeplitz" => rss::function, "Choose the function";
    "port config PORT rss-hash-key TYPE KEY" => rss::key, "Choose that and the key";
    "port config PORT rss reta ENTRIES" => rss::entries, "Change entries of the table, each given as (index,queue)";
    "show port PORT rss-hash [key]" => rss::show, "Show what is hashed, and the key";
    "show port PORT rss reta N MASKS" => rss::show_table, "Show the entries that the masks select, 64 for each";

    "flow create PORT RULE" => flow::create, "Add a rule";
    "flow validate PORT RULE" => flow::validate, "Say whether that would work";
    "flow destroy PORT rule ID [rule ID]..." => flow::destroy, "Remove rules";
    "flow flush PORT" => flow::flush, "Remove them all";
    "flow list PORT [group ID]..." => flow::list, "List them, each with where it runs";
    "flow query PORT ID count" => flow::query, "Show what a rule has counted";
    "flow aged PORT [destroy]" => flow::aged, "List the rules that have aged, and perhaps remove them";
    "set vxlan|vxlan-with-vlan|vxlan-tos-ttl|raw_encap|raw_decap HEADERS" => flow::store_headers, "Store headers for the actions of later rules";
    "flow isolate PORT 0|1|false|true" => flow::isolate, "Receive only what rules send to a queue";

    "create bonding|bonded device BONDMODE N" => bonding::create, "Make a bond with no members. The socket `N` is ignored";
    "add bonding member|slave MEMBER PORT" => bonding::add_member, "Hand a port's device to a bond";
    "remove bonding member|slave MEMBER PORT" => bonding::remove_member, "Make it a stopped port again";
    "set bonding mode BONDMODE PORT" => bonding::mode, "Choose round-robin (0), active-backup (1), balance (2), broadcast (3) or 802.3ad (4)";
    "set bonding primary MEMBER PORT" => bonding::primary, "Choose the member that active-backup returns to";
    "set bonding mac_addr PORT MAC" => bonding::address, "Set a bond's address";
    "set bonding balance_xmit_policy PORT l2|l23|l34" => bonding::xmit_policy, "Choose the headers that choose a member";
    "set bonding agg_mode PORT stable|bandwidth|count" => bonding::agg_mode, "Choose how 802.3ad chooses among partners";
    "set bonding mon_period PORT MILLISECONDS" => bonding::monitoring, "Nothing: links are always checked every 50 ms";
    "set bonding lacp dedicated_queues PORT enable|disable" => bonding::dedicated_queues, "Nothing: LACP never depends on polling";
    "show bonding config PORT" => bonding::show, "Show a bond's mode and its members";
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_manual_lists_exactly_these_commands() {
        let manual = include_str!("../../../../../docs/prompt.md");
        let section =
            manual.split("\n## ").find(|section| section.starts_with("Commands")).unwrap();
        let rows: Vec<_> = section.lines().filter(|line| line.starts_with("| `")).collect();
        let row = |command: &Command| {
            format!("| `{}` | {} |", command.syntax.replace('|', "\\|"), command.help)
        };
        let expected: Vec<_> = COMMANDS.iter().map(row).collect();
        let beginnings: Vec<_> = rows
            .iter()
            .zip(&expected)
            .map(|(row, start)| row.get(..start.len()).unwrap_or(row))
            .collect();
        assert_eq!(
            (beginnings, rows.len()),
            (expected.iter().map(String::as_str).collect(), expected.len())
        );
    }
}
