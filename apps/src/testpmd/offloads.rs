//! DPDK's names for offloads, and the setting that each stands for. Software supplies what a device lacks, so every
//! port has them all.

use pollmode::{PortConfig, QueueOffloads};

use crate::modes::CsumSettings;

/// Finds whether an offload is in use.
type Switch<T> = fn(&mut T) -> &mut bool;

/// What the prompt keeps of a port's receive offloads.
#[derive(Clone)]
pub struct RxOffloads {
    pub port: PortConfig,
    pub filters_vlans: bool,
    pub splits: bool,
}

/// In the order of their bits. One that is always on has no switch. The checksums are checked all together, or not at all.
pub const RX: [(&str, Option<Switch<RxOffloads>>); 11] = [
    ("vlan_strip", Some(|it| &mut it.port.strip_vlan)),
    ("ipv4_cksum", Some(|it| &mut it.port.verify_checksums)),
    ("udp_cksum", Some(|it| &mut it.port.verify_checksums)),
    ("tcp_cksum", Some(|it| &mut it.port.verify_checksums)),
    ("qinq_strip", Some(|it| &mut it.port.qinq.strip)),
    ("vlan_filter", Some(|it| &mut it.filters_vlans)),
    ("vlan_extend", Some(|it| &mut it.port.qinq.extend)),
    ("scatter", None),
    ("sctp_cksum", Some(|it| &mut it.port.verify_checksums)),
    ("rss_hash", Some(|it| &mut it.port.hash_packets)),
    ("buffer_split", Some(|it| &mut it.splits)),
];

/// Those of them that can be set for each receive queue.
pub const RX_QUEUE: [(&str, Switch<QueueOffloads>); 5] = [
    ("vlan_strip", |it| &mut it.strip_vlan),
    ("ipv4_cksum", |it| &mut it.verify_checksums),
    ("udp_cksum", |it| &mut it.verify_checksums),
    ("tcp_cksum", |it| &mut it.verify_checksums),
    ("sctp_cksum", |it| &mut it.verify_checksums),
];

/// Those that can be set for each transmit queue, each with its name in `csum set`.
pub const CHECKSUMS: [(&str, &str, Switch<CsumSettings>); 6] = [
    ("ipv4_cksum", "ip", |it| &mut it.offloads_ip),
    ("udp_cksum", "udp", |it| &mut it.offloads_udp),
    ("tcp_cksum", "tcp", |it| &mut it.offloads_tcp),
    ("sctp_cksum", "sctp", |it| &mut it.offloads_sctp),
    ("outer_ipv4_cksum", "outer-ip", |it| &mut it.offloads_outer_ip),
    ("outer_udp_cksum", "outer-udp", |it| &mut it.offloads_outer_udp),
];
