//! What rules and `csum` make of tunnels, as tshark and Linux's own tunnel devices see it.

use std::collections::BTreeSet;
use std::net::UdpSocket;

use pollmode_testbed::frames::{Frame, noise};
use pollmode_testbed::host::{program, run};
use pollmode_testbed::tshark::dissected;
use pollmode_testbed::tunnels::{KINDS, inner, sctp, wrapped};
use pollmode_testbed::{TIMEOUT, guest, require};

use crate::process::Folder;
use crate::prompt::through;

fn with_rule(actions: &str, before: &str, frame: &[u8]) -> Vec<Frame> {
    let rule = format!("{before}\nflow create 0 ingress pattern eth / end actions {actions} / end");
    through(&[frame.to_vec()], "", rule.trim()).0
}

#[test]
fn tshark_finds_what_rules_have_written() {
    require!(program("tshark"));
    let frame = inner(5000, b"");
    let v4 = "eth / ipv4 src is 192.0.2.1 dst is 192.0.2.2";
    let in_place_of_ethernet =
        |headers: &str| format!("raw_decap size 14 / raw_encap {headers} / end_set");
    let stored_vxlan = "set vxlan-with-vlan ip-version ipv6 vni 7 udp-src 4 udp-dst 4789 ip-src ::1 ip-dst ::2 vlan-tci 34 \
                        eth-src 02:00:00:00:00:01 eth-dst 02:00:00:00:00:02";
    let stored_raw = format!(
        "set raw_decap 1 eth / end_set\nset raw_encap 1 {v4} / gre protocol is 0x800 / gre_key value is 9 / end_set"
    );
    for (actions, before, field, expected) in [
        ("set_ipv4_dscp dscp_value 46 / dec_ttl".into(), "", "ip.dsfield.dscp", "eth:ip:tcp 46"),
        (
            "vxlan_encap vni 7 ip-src 192.0.2.1 ip-dst 192.0.2.2".into(),
            "",
            "vxlan.vni",
            "eth:ip:udp:vxlan:eth:ip:tcp 7",
        ),
        (
            "vxlan_encap / set_ipv6_dscp dscp_value 10".into(),
            stored_vxlan,
            "ipv6.tclass.dscp",
            "eth:vlan:ipv6:udp:vxlan:eth:ip:tcp 10",
        ),
        (
            format!("raw_encap {v4} / udp / geneve vni is 7 / end_set"),
            "",
            "geneve.vni",
            "eth:ip:udp:geneve:eth:ip:tcp 0x000007",
        ),
        (
            format!("raw_encap {v4} / nvgre tni is 7 / end_set"),
            "",
            "gre.key",
            "eth:ip:gre:eth:ip:tcp 0x00000700",
        ),
        (
            in_place_of_ethernet(&format!("{v4} / udp src is 2152 / gtpu teid is 7")),
            "",
            "gtp.length",
            "eth:ip:udp:gtp:ip:tcp 40",
        ),
        (in_place_of_ethernet(&format!("{v4} proto is 4")), "", "ip.len", "eth:ip:ip:tcp 60,40"),
        (
            in_place_of_ethernet(&format!("{v4} / gre / gre_key value is 5 / mpls label is 7")),
            "",
            "gre.proto",
            "eth:ip:gre:mpls:ip:tcp 0x8847",
        ),
        (
            in_place_of_ethernet(&format!("{v4} / udp / geneve / mpls label is 7")),
            "",
            "mpls.label",
            "eth:ip:udp:geneve:mpls:ip:tcp 7",
        ),
        (in_place_of_ethernet("eth / mpls label is 77"), "", "mpls.label", "eth:mpls:ip:tcp 77"),
        (
            in_place_of_ethernet("eth / pppoes seid is 7"),
            "",
            "pppoe.payload_length",
            "eth:pppoes:ppp:ip:tcp 42",
        ),
        (
            "raw_decap index 1 / raw_encap index 1".into(),
            &stored_raw,
            "gre.key",
            "eth:ip:gre:ip:tcp 0x00000009",
        ),
    ] {
        assert_eq!(
            dissected(&with_rule(&actions, before, &frame), &[field]),
            [expected],
            "{actions}"
        );
    }
}

#[test]
fn csum_mends_and_cuts_what_is_in_each_tunnel() {
    require!(program("tshark"));
    let payload = noise(1, 1000);
    let mut spoiled = inner(5000, &payload);
    (spoiled[24], spoiled[50]) = (0, 0);
    let frames: Vec<_> =
        KINDS.iter().map(|(kind, _)| wrapped(kind, &spoiled)).chain([sctp(1, 2, 3)]).collect();
    let csum = "set fwd csum\nport stop all\ncsum parse-tunnel on 0";
    for outer in ["", "csum set outer-ip hw 0\ncsum set outer-udp hw 0\ncsum set tcp hw 0\n"] {
        let (mended, _) = through(&frames, "", &format!("{csum}\n{outer}port start all"));
        assert_eq!(dissected(&mended, &[]).len(), frames.len());
    }
    let in_ip: Vec<_> = ["vxlan", "vxlan6", "geneve", "nvgre", "ipip", "gtp"]
        .map(|kind| wrapped(kind, &spoiled))
        .into();
    let (pieces, _) = through(&in_ip, "", &format!("{csum}\ntunnel_tso set 400 0\nport start all"));
    let lens = dissected(&pieces, &["tcp.len"])
        .into_iter()
        .map(|line| line.rsplit(' ').next().unwrap().to_owned());
    assert!(lens.eq(["400", "400", "200"].repeat(in_ip.len())));
    let in_gtp = dissected(&pieces[pieces.len() - 3..], &["gtp.length"]);
    assert!(
        in_gtp.iter().zip([" 448", " 448", " 248"]).all(|(line, len)| line.ends_with(len)),
        "{in_gtp:?}"
    );
}

#[test]
fn verbose_output_has_types_and_verdicts() {
    let mut good = sctp(1, 2, 3);
    good = through(&[good], "", "set fwd csum").0.remove(0);
    let frames =
        [wrapped("vxlan6", &inner(1, b"")), wrapped("ipip", &inner(1, b"")), good, sctp(1, 2, 3)];
    let (_, printed) = through(&frames, "--enable-rx-cksum", "set verbose 1");
    let packets: Vec<_> = printed.split("  src=").skip(1).collect();
    for (packet, parts) in packets.iter().zip([
        [
            "L4_UDP TUNNEL_VXLAN INNER_L2_ETHER INNER_L3_IPV4 INNER_L4_TCP  - sw",
            "tunnel_id=42",
            "L4_CKSUM_GOOD RTE_MBUF_F_RX_IP_CKSUM_GOOD",
        ],
        [
            "sw ptype: L2_ETHER L3_IPV4 TUNNEL_IP INNER_L3_IPV4 INNER_L4_TCP",
            "inner_l4_len=20",
            "IP_CKSUM_GOOD",
        ],
        ["L4_SCTP", "l4_len=12", "L4_CKSUM_GOOD"],
        ["L4_SCTP", "l4_len=12", "L4_CKSUM_BAD"],
    ]) {
        assert!(parts.iter().all(|part| packet.contains(part)), "{packet}");
    }
    assert_eq!(packets.len(), frames.len());
}

#[test]
fn the_connections_in_one_tunnel_are_split_and_stay_whole() {
    let both_ways = |port| {
        let (there, mut back) =
            (inner(port, b""), pollmode::header::Headers::parse(inner(port, b"")).unwrap());
        back.turn_around();
        [wrapped("gtp", &there), wrapped("gtp", back.bytes())]
    };
    let folder = Folder::with_input(&(1000..1060).flat_map(both_ways).collect::<Vec<_>>());
    let check = || {
        let client_of = |frame: &Frame| {
            u16::from_be_bytes([frame[78], frame[79]])
                .max(u16::from_be_bytes([frame[80], frame[81]]))
        };
        let shares = ["0.pcap", "1.pcap"].map(|name| folder.frames(name));
        let clients =
            shares.each_ref().map(|frames| frames.iter().map(client_of).collect::<BTreeSet<_>>());
        assert!(clients[0].is_disjoint(&clients[1]) && clients.iter().all(|some| some.len() > 10));
        assert_eq!(shares[0].len() + shares[1].len(), 120);
    };
    folder.forward(
        "--vdev net_pcap0,rx_pcap=in.pcap,tx_pcap=0.pcap,tx_pcap=1.pcap",
        "--rxq=2 --txq=2 --rss-symmetric --rss-level-inner",
    );
    check();
    let outputs = [0, 1]
        .map(|nth| format!("[ports.out{nth}]\ndriver = \"pcap\"\ntx_pcap = \"{nth}.pcap\"\n"))
        .concat();
    let input = "[ports.in]\ndriver = \"pcap\"\nrx_pcap = \"in.pcap\"\n";
    let forward =
        "[[forward]]\nfrom = \"in\"\nto = [\"out0\", \"out1\"]\nspread = \"inner_hash\"\n";
    folder
        .write("split.toml", format!("version = 1\nexit_on_eof = true\n{input}{outputs}{forward}"));
    ["0.pcap", "1.pcap"]
        .into_iter()
        .for_each(|name| std::fs::remove_file(folder.path(name)).unwrap());
    folder.pollmode("run split.toml").wait().printed(&[]);
    check();
}

#[test]
fn a_port_that_only_sends_has_egress_rules_and_their_drops_are_no_loss() {
    let frames = [inner(1, b""), inner(2, b"")];
    let folder = Folder::with_input(&frames);
    let file = |rule: &str| {
        let ports = "[ports.a]\ndriver = \"pcap\"\nrx_pcap = \"in.pcap\"\n[ports.b]\ndriver = \"pcap\"\ntx_pcap = \"out.pcap\"";
        let rules = format!("rules = [\"{rule} pattern tcp src is 1 / end actions drop / end\"]");
        folder.write("it.toml", format!("version = 1\nexit_on_eof = true\n{ports}\n{rules}\n[[forward]]\nfrom = \"a\"\nto = \"b\"\n"));
        folder.pollmode("run it.toml").wait()
    };
    file("ingress").failed(2, &["port `b` is never polled"]);
    file("egress").printed(&[]);
    assert_eq!(folder.frames("out.pcap"), frames[1..]);
}

/// pollmode is the far end of each: it takes the tunnel off, changes a port, answers, and puts the tunnel on again.
#[test]
fn linux_talks_through_its_own_tunnel_devices() {
    require!(guest::shared());
    let folder = Folder::new();
    let mut running = folder.prompt("--no-huge --vdev virtio_user0,path=/dev/vhost-net,iface=wire -- -i -a --forward-mode=5tswap");
    run("ip link set dev wire address 02:00:00:00:00:01");
    run("ip address add 198.51.100.1/24 dev wire");
    run("ip neighbour add 198.51.100.2 lladdr 02:00:00:00:00:02 dev wire");
    let outer = "eth dst is 02:00:00:00:00:01 src is 02:00:00:00:00:02 / ipv4 src is 198.51.100.2 dst is 198.51.100.1";
    let routed = |len| format!("raw_decap size {len} / raw_encap eth type is 0x800 / end_set");
    let vxlan =
        "vxlan_encap vni 7 ip-src 198.51.100.2 ip-dst 198.51.100.1 eth-dst 02:00:00:00:00:01";
    for (nth, (device, pattern, decap, encap)) in [
        ("vxlan id 7 dstport 4789", "vxlan vni is 7", "vxlan_decap".to_owned(), vxlan.to_owned()),
        (
            "geneve id 8",
            "geneve vni is 8",
            "raw_decap size 50".into(),
            format!("raw_encap {outer} / udp / geneve vni is 8 / end_set"),
        ),
        (
            "gretap key 2304",
            "nvgre tni is 9",
            "nvgre_decap".into(),
            format!("raw_encap {outer} / nvgre tni is 9 / end_set"),
        ),
        (
            "gre",
            "gre protocol is 0x800",
            routed(38),
            format!("raw_decap size 14 / raw_encap {outer} / gre protocol is 0x800 / end_set"),
        ),
        (
            "ipip",
            "ipv4",
            routed(34),
            format!("raw_decap size 14 / raw_encap {outer} proto is 4 / end_set"),
        ),
    ]
    .into_iter()
    .enumerate()
    {
        let (name, far) = (format!("carrier{nth}"), format!("10.9.{nth}.2"));
        run(&format!("ip link add {name} up type {device} remote 198.51.100.2"));
        run(&format!("ip address add 10.9.{nth}.1/24 dev {name}"));
        if nth < 3 {
            run(&format!("ip neighbour add {far} lladdr 02:00:00:00:00:03 dev {name}"));
        }
        for rule in [
            format!(
                "ingress pattern {pattern} / ipv4 dst is {far} / udp / end actions {decap} / set_tp_dst port 7 / end"
            ),
            format!("egress pattern ipv4 src is {far} / end actions {encap} / end"),
        ] {
            assert!(running.ask(&format!("flow create 0 {rule}")).contains("created"), "{rule}");
        }
        let (socket, mut reply) = (UdpSocket::bind("0.0.0.0:0").unwrap(), [0; 2000]);
        socket.set_read_timeout(Some(TIMEOUT / 4)).unwrap();
        socket.send_to(&noise(3, 1001), (&*far, 9)).unwrap();
        let (len, from) = socket.recv_from(&mut reply).expect(device);
        assert_eq!((from.to_string(), &reply[..len]), (format!("{far}:7"), &noise(3, 1001)[..]));
        run(&format!("ip link del {name}"));
    }
    running.interrupt().succeeded();
}
