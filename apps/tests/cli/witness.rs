//! What the tests share that run DPDK's driver and ours on one model of a card, whose cable ends at the interface `far`.

use pollmode_testbed::frames::{self, Frame, ethernet, numbered, sequence, tagged};
use pollmode_testbed::test_port::TestPort;

use crate::process::Folder;

/// A jumbo frame is a chain of five buffers.
pub const CHAINED: &str = "--max-pkt-len=9018 --enable-scatter --tx-offloads=0x8000";
/// DPDK's capture port takes no chains.
pub const UNCHAINED: &str = "--max-pkt-len=9018 --mbuf-size=9400";

/// Short frames, and then jumbo ones. They all fit the rings, so that a slow receiver loses none.
pub fn traffic() -> Vec<Frame> {
    let short = (0..1500).map(|serial| numbered(serial, 60 + serial as usize % 200));
    short
        .chain((1500..1540).map(|serial| numbered(serial, 200 * (serial as usize - 1496))))
        .collect()
}

/// A folder with `frames` as its input, and commands that set the same RSS key, of this length, and then do `more`.
pub fn with_commands(frames: &[Frame], key_len: usize, more: &str) -> Folder {
    let folder = Folder::with_input(frames);
    let key = pollmode::RssConfig::new(pollmode::RssFields::IP).effective_long_key();
    let key = pollmode_testbed::peer::hex(&key[..key_len]);
    let commands =
        format!("port stop 0\nport config 0 rss-hash-key ipv4-udp {key}\n{more}\nport start 0\n");
    folder.write("commands", commands);
    folder
}

pub fn far_end() -> TestPort {
    TestPort::with("net_af_packet,iface=far", |port| {
        (port.mtu, port.rx_depth) = (Some(9000), Some(2048));
    })
    .unwrap()
}

/// A TCP frame with so much payload.
pub fn tcp(is_ipv6: bool, len: usize) -> Frame {
    let mut frame = Vec::new();
    let network = if is_ipv6 {
        ethernet().ipv6([1; 16], [2; 16], 9)
    } else {
        ethernet().ipv4([1; 4], [2; 4], 9)
    };
    network.tcp(len as u16, 2, 3, 4).psh().write(&mut frame, &frames::noise(1, len)).unwrap();
    frame
}

/// Sound and damaged frames, of each kind that a card tells apart.
pub fn every_kind() -> Vec<Frame> {
    let spoiled = |at: usize| {
        let mut frame = numbered(1, 100);
        frame[at] ^= 1;
        frame
    };
    let not_ip = [&numbered(0, 60)[..12], &[0x88, 0xb5], &[7; 50]].concat();
    let kinds = [
        tcp(false, 30),
        tcp(true, 30),
        spoiled(99),
        spoiled(22),
        not_ip,
        tagged(&numbered(5, 60), 0x8100, 0xa005),
    ];
    // Runs of one kind, so that they are compressed.
    [sequence(60, 60), kinds.iter().flat_map(|kind| vec![kind.clone(); 10]).collect()].concat()
}

/// What testpmd has `printed` of each packet, as far as a driver decides that.
pub fn described(printed: &str) -> Vec<String> {
    let names = ["type=", "length=", "RSS hash", "VLAN tci", "Receive queue", "ol_flags"];
    let describe = |packet: &str| {
        let parts = packet.lines().take(2).flat_map(|line| line.split(" - ")).map(str::trim);
        parts
            .filter(|part| names.iter().any(|name| part.starts_with(name)))
            .collect::<Vec<_>>()
            .join(", ")
    };
    printed.split(" src=").skip(1).map(describe).collect()
}
