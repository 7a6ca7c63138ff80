//! Packets in each kind of tunnel, built without pollmode's own headers.

use etherparse::{IpNumber, PacketBuilder};

use crate::frames::{Frame, ethernet};

/// The network identifier, key, endpoint, session or label of every tunnel here.
pub const ID: u8 = 42;

/// Each kind's name, and the pattern that matches it and no other.
pub const KINDS: [(&str, &str); 12] = [
    ("vxlan", "ipv4 / udp / vxlan vni is 42 / eth"),
    ("vxlan-gpe", "udp / vxlan-gpe vni is 42 protocol is 1"),
    ("geneve", "udp / geneve vni is 42 protocol is 0x6558 / eth"),
    ("gtp", "udp / gtpu teid is 42 msg_type is 255"),
    ("gre", "ipv4 / gre protocol is 0x800 / gre_key value is 42"),
    ("nvgre", "nvgre tni is 42 / eth"),
    ("ipip", "ipv4 src is 192.0.2.1"),
    ("mpls", "eth type is 0x8847 / mpls label is 42 tc is 5 s is 0 ttl is 9"),
    ("mpls-in-udp", "udp / mpls label is 42"),
    ("mpls-in-gre", "gre / mpls label is 42"),
    ("pppoe", "eth / pppoes seid is 42 proto_id is 0x21"),
    ("vxlan6", "ipv6 / udp / vxlan vni is 42 / eth"),
];

/// A TCP frame from 10.0.0.1 and the port `source`, to 10.0.0.2 and port 80.
pub fn inner(source: u16, payload: &[u8]) -> Frame {
    let mut frame = Vec::new();
    let tcp = ethernet().ipv4([10, 0, 0, 1], [10, 0, 0, 2], 7).tcp(source, 80, 1, 2).syn();
    tcp.write(&mut frame, payload).unwrap();
    frame
}

/// The IPv4 `frame`, or its packet, in a tunnel of one of the [`KINDS`] from 192.0.2.1 to 192.0.2.2.
pub fn wrapped(kind: &str, frame: &[u8]) -> Frame {
    let (packet, outer) = (&frame[14..], || ethernet().ipv4([192, 0, 2, 1], [192, 0, 2, 2], 64));
    let in_udp = |port: u16, shim: &[u8], rest: &[u8]| {
        let mut frame = Vec::new();
        let ip =
            if kind == "vxlan6" { ethernet().ipv6([0x20; 16], [0x21; 16], 64) } else { outer() };
        ip.udp(50_000, port).write(&mut frame, &[shim, rest].concat()).unwrap();
        frame
    };
    let in_ip = |protocol: u8, shim: &[u8], rest: &[u8]| {
        let mut frame = Vec::new();
        outer().write(&mut frame, IpNumber(protocol), &[shim, rest].concat()).unwrap();
        frame
    };
    let labels = [0, ID >> 4, ID << 4 | 5 << 1, 9, 0, 1, 1, 9];
    let len = |more: usize| (packet.len() + more) as u16;
    match kind {
        "vxlan" | "vxlan6" => in_udp(4789, &[8, 0, 0, 0, 0, 0, ID, 0], frame),
        "vxlan-gpe" => in_udp(4790, &[0x0c, 0, 0, 1, 0, 0, ID, 0], packet),
        // With one option.
        "geneve" => {
            in_udp(6081, &[2, 0, 0x65, 0x58, 0, 0, ID, 0, 0xff, 0x70, 1, 1, 0, 0, 0, 0], frame)
        }
        // With 5G's session container.
        "gtp" => {
            let rest = [0, 0, 0, ID, 0, 0, 0, 0x85, 1, 0x10, 9, 0];
            in_udp(2152, &[&[0x34, 0xff], &len(8).to_be_bytes()[..], &rest].concat(), packet)
        }
        "gre" => in_ip(47, &[0x30, 0, 8, 0, 0, 0, 0, ID, 0, 0, 0, 1], packet),
        "nvgre" => in_ip(47, &[0x20, 0, 0x65, 0x58, 0, 0, ID, 3], frame),
        "ipip" => in_ip(4, &[], packet),
        "mpls" => [&frame[..12], &[0x88, 0x47], &labels, packet].concat(),
        "mpls-in-udp" => in_udp(6635, &labels, packet),
        "mpls-in-gre" => in_ip(47, &[&[0, 0, 0x88, 0x47], &labels[..]].concat(), packet),
        "pppoe" => {
            [&frame[..12], &[0x88, 0x64, 0x11, 0, 0, ID], &len(2).to_be_bytes(), &[0, 0x21], packet]
                .concat()
        }
        other => panic!("there is no tunnel `{other}`"),
    }
}

/// An SCTP frame whose checksum is 0.
pub fn sctp(source: u16, destination: u16, tag: u32) -> Frame {
    let header = [
        &source.to_be_bytes()[..],
        &destination.to_be_bytes(),
        &tag.to_be_bytes(),
        &[0; 4],
        &[11, 0, 0, 4],
    ];
    let mut frame = Vec::new();
    let ip = PacketBuilder::ethernet2([2; 6], [4; 6]).ipv4([1; 4], [2; 4], 9);
    ip.write(&mut frame, IpNumber::SCTP, &header.concat()).unwrap();
    frame
}
