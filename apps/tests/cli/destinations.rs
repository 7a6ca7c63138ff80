//! The many destinations of `gen` and `bench`.

use std::collections::HashSet;
use std::fmt::Write;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use etherparse::{NetSlice, SlicedPacket, TransportSlice};
use itertools::Itertools;
use pollmode_testbed::eventually;

use crate::generator::source_of;
use crate::process::Folder;

const TO_FILE: &str = "gen --tx net_pcap0,tx_pcap=out.pcap";

/// The source port and the destination of a frame whose checksums are right.
fn flow_of(frame: &[u8]) -> (u16, SocketAddr) {
    let packet = SlicedPacket::from_ethernet(frame).unwrap();
    let Some(TransportSlice::Udp(udp)) = &packet.transport else { panic!("{packet:?}") };
    let address: IpAddr = match packet.net.unwrap() {
        NetSlice::Ipv4(ip) => ip.header().destination_addr().into(),
        NetSlice::Ipv6(ip) => ip.header().destination_addr().into(),
        NetSlice::Arp(_) => panic!(),
    };
    (source_of(frame).1, (address, udp.destination_port()).into())
}

#[track_caller]
fn flows(folder: &Folder, flags: &str) -> Vec<(u16, SocketAddr)> {
    folder.pollmode(&format!("{TO_FILE} {flags}")).wait().printed(&[]);
    folder.frames("out.pcap").iter().map(|frame| flow_of(frame)).collect()
}

#[track_caller]
fn sent_to(folder: &Folder, flags: &str) -> Vec<SocketAddr> {
    flows(folder, flags).into_iter().map(|(_, to)| to).collect()
}

#[test]
fn in_order_the_address_changes_first_then_the_port_then_the_source() {
    let folder = Folder::new();
    for (list, addresses) in [
        (
            "10.0.0.255-10.0.1.0,255.255.255.254/31",
            "10.0.0.255 10.0.1.0 255.255.255.254 255.255.255.255",
        ),
        ("2001:db8::ffff-2001:db8::1:0,ffff::/127", "2001:db8::ffff 2001:db8::1:0 ffff:: ffff::1"),
    ] {
        let mut expected = Vec::new();
        for (source, port) in [5, 6, 5].into_iter().cartesian_product([53, 65534, 65535]) {
            let to = |address: &str| (source, SocketAddr::new(address.parse().unwrap(), port));
            expected.extend(addresses.split(' ').map(to));
        }
        for frames in ["", "--size imix --vlan 9", "--size 129 --rate 1Mpps", "--size 9001"] {
            let flags = "--dst-port 53,65534-65535 --flows 2 --src-port 5 --count 36";
            assert_eq!(flows(&folder, &format!("--dst-ip {list} {flags} {frames}")), expected);
        }
    }
    // Every sum of the address and the port comes, so one checksum is the 0 that UDP cannot send.
    assert_eq!(
        sent_to(&folder, "--dst-ip 10.1.0.0/16 --count 65536").iter().unique().count(),
        65536
    );
    let shared =
        sent_to(&folder, "--dst-ip 10.0.0.0/30,11.0.0.0/29 --dst-port 1-5 --queues 3 --count 60");
    assert_eq!(shared.iter().unique().count(), 60);
    for everything in ["0.0.0.0/0", "::/0,::/0"] {
        for order in ["sequential", "random"] {
            let flags = format!("--dst-ip {everything} --dst-port 0-65535 --order {order}");
            let all = sent_to(&folder, &format!("{flags} --queues 4 --count 40"));
            assert_eq!(all.iter().unique().count(), 40);
        }
    }
}

#[test]
fn at_random_each_entry_is_as_likely_and_a_seed_repeats_the_run() {
    let folder = Folder::new();
    let flags = "--dst-ip 10.0.0.0/8,192.0.2.1,172.16.0.0/30 --dst-port 100-103 --count 6000";
    let sent = sent_to(&folder, &format!("{flags} --order random"));
    let counts =
        sent.iter().counts_by(|to| to.ip().to_string().split('.').next().unwrap().to_owned());
    assert!(
        counts.len() == 3
            && ["10", "192", "172"].iter().all(|net| counts[*net].abs_diff(2000) < 200)
    );
    let few: HashSet<_> = sent.iter().filter(|to| !to.to_string().starts_with("10.")).collect();
    assert!(few.len() == 5 * 4 && few.iter().all(|to| (100..=103).contains(&to.port())));
    assert!(sent.iter().unique().count() > 1800);

    assert_eq!(sent_to(&folder, &format!("{flags} --seed 1 --size imix")), sent);
    assert_ne!(sent_to(&folder, &format!("{flags} --seed 2")), sent);
    let wide = sent_to(&folder, "--dst-ip 2001:db8::/32 --seed 7 --queues 2 --count 1000");
    assert!(wide.iter().all(|to| to.to_string().starts_with("[2001:db8:")));
    assert_eq!(wide.iter().unique().count(), 1000);
}

#[test]
fn files_are_read_as_people_save_them() {
    let folder = Folder::new();
    let text = "\u{feff}# Zürich\n\n 10.0.0.1 \t\n10.0.0.4 - 10.0.0.5 # two\n\u{feff}10.0.0.8/31";
    let utf16 = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
    folder.write("ports", b"# caf\xe9\r\n80\r\n\r\n");
    for contents in [
        text.into(),
        text.replace('\n', "\r\n").into(),
        text.replace('\n', "\r").into_bytes(),
        utf16,
    ] {
        folder.write("addresses", contents);
        assert_eq!(
            sent_to(&folder, "--dst-ip-file addresses --dst-port-file ports --count 6"),
            [1, 4, 5, 8, 9, 1].map(|host| SocketAddr::from(([10, 0, 0, host], 80)))
        );
    }
    let many: Vec<_> =
        (0..100_000_u32).map(|nth| Ipv4Addr::from(nth.wrapping_mul(2_654_435_761))).collect();
    folder.write("addresses", many.iter().join("\n"));
    let sent = sent_to(&folder, "--dst-ip-file addresses --count 100000");
    assert!(sent.iter().map(SocketAddr::ip).eq(many));
}

#[test]
fn what_is_wrong_is_named_with_its_line() {
    let folder = Folder::new();
    let refused = |flags: &str, parts: &[&str]| {
        folder.pollmode(&format!("{TO_FILE} --count 1 {flags}")).wait().failed(2, parts);
    };
    for (line, cause) in [
        ("10.0.0.256", "expected an address"),
        ("10.0.0.9-10.0.0.1", "ends before it begins"),
        ("10.0.0.1-::1", "from IPv4 to IPv6"),
        ("10.1.2.3/8", "write 10.0.0.0/8"),
        ("10.0.0.0/33", "from 0 to 32"),
        ("::1", "those before it are IPv4"),
        ("10.0.0.0/8 1", "one value on each line"),
        ("1\0.\0", "UTF-16"),
        ("\u{1b}[2J", "`\\u{1b}[2J`"),
    ] {
        folder.write("list", format!("10.0.0.1\r\n\r\n{line}\r\n"));
        refused("--dst-ip-file list", &["`list`, line 3", cause]);
    }
    for (contents, cause) in
        [("65536", "0 to 65535"), ("1,024", "one value"), ("# no\n", "nothing")]
    {
        folder.write("list", contents);
        refused("--dst-port-file list", &["`list`", cause]);
    }
    folder.write("list", "7\n".repeat(4_000_001));
    refused("--dst-port-file list", &["line 4000001", "at most 4000000"]);
    refused("--dst-ip-file /dev/zero", &["over 128 MiB"]);
    refused("--dst-ip-file missing", &["cannot read `missing`"]);
    refused("--dst-ip 10.0.0.1,x", &["`x`: expected an address"]);
    refused("--dst-ip 10.0.0.0/8 --ipv6", &["10.0.0.0 is IPv4"]);
    refused("--dst-port 1 --dst-port-file list", &["cannot be used with"]);
    refused("--seed 1 --order sequential", &["--seed"]);
    refused("--replay in.pcap --dst-ip-file list", &["cannot be used with"]);
    folder.write("out.pcap", "10.0.0.1");
    refused("--dst-ip-file out.pcap", &["would overwrite"]);
}

#[test]
fn bench_sends_to_them_all_and_records_the_choice() {
    let (folder, socket) = (Folder::new(), pollmode_testbed::network::socket_name());
    // The device returns each frame, and keeps a copy.
    let device = folder.deploy(&format!(
        "ports.wire = {{ driver = 'memif', role = 'server', socket = '{socket}' }}
         ports.copy = {{ driver = 'pcap', tx_pcap = 'seen.pcap' }}
         forward = [{{ from = 'wire', to = ['wire', 'copy'], spread = 'copy' }}]"
    ));
    let mut list = String::new();
    (1..=5).for_each(|host| writeln!(list, "10.0.0.{host}").unwrap());
    folder.write("list", list);
    let run = format!(
        "bench latency --tx net_memif0,socket={socket} --rx net_memif0 --sizes 64 --rate 5kpps --trial 100ms --wait 5s --dst-ip-file list"
    );
    folder.pollmode(&format!("{run} --dst-port 8-9 --seed 42 --json out.json")).wait().printed(&[]);
    let report = folder.json("out.json");
    assert!(report["version"] == 1 && report["results"][0]["lost"] == 0);
    assert_eq!(
        ["dst_ip", "dst_port", "order", "seed"]
            .map(|key| report["settings"][key].as_str().unwrap()),
        ["`list` (5 entries)", "8-9", "random", "42"]
    );
    eventually("the copies are written", || {
        folder.stats()["ports"][1]["tx"]["packets"].as_u64() > Some(500)
    });
    device.terminate();
    let seen: HashSet<_> =
        folder.frames("seen.pcap").iter().map(|frame| flow_of(frame).1).collect();
    let all = (1..=5).cartesian_product(8..=9).map(|(host, port)| ([10, 0, 0, host], port).into());
    assert_eq!(seen, all.collect());
    folder.pollmode(&format!("{run} --json list")).wait().failed(2, &["would overwrite"]);
}
