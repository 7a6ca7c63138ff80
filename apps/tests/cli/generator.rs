//! `pollmode gen`. A frame may be late on a busy machine, so these tests only ever say that none is early.

use std::collections::HashSet;
use std::time::Duration;

use etherparse::{NetSlice, SlicedPacket, TransportSlice};
use pollmode_testbed::frames::{Frame, sequence};
use pollmode_testbed::host::{program, run};
use pollmode_testbed::network::{Neighbour, isolate, veth};
use pollmode_testbed::{capture, eventually, require};
use rustix::process::Signal;

use crate::process::Folder;

const TO_FILE: &str = "gen --tx net_pcap0,tx_pcap=out.pcap";

fn generated(flags: &str) -> Vec<Frame> {
    let folder = Folder::new();
    folder
        .pollmode(&format!("{TO_FILE} {flags}"))
        .wait()
        .printed(&["with preamble and gap", "without"]);
    folder.frames("out.pcap")
}

/// Checks the lengths and checksums, and returns the source address and port.
pub fn source_of(frame: &[u8]) -> (Vec<u8>, u16) {
    let packet = SlicedPacket::from_ethernet(frame).unwrap();
    let Some(TransportSlice::Udp(udp)) = &packet.transport else { panic!("{packet:?}") };
    let (source, checksum) = match packet.net.as_ref().unwrap() {
        NetSlice::Ipv4(ip) => {
            let header = ip.header().to_header();
            assert_eq!(header.header_checksum, header.calc_header_checksum());
            (header.source.to_vec(), udp.to_header().calc_checksum_ipv4(&header, udp.payload()))
        }
        NetSlice::Ipv6(ip) => (
            ip.header().source().to_vec(),
            udp.to_header().calc_checksum_ipv6(&ip.header().to_header(), udp.payload()),
        ),
        NetSlice::Arp(_) => panic!(),
    };
    assert!(
        udp.checksum() == checksum.unwrap()
            && udp.slice().as_ptr_range().end == frame.as_ptr_range().end
    );
    (source, udp.source_port())
}

#[test]
fn frames_have_their_size_their_flows_and_right_checksums() {
    for (flags, len, flows, hosts) in [
        ("", 60, 1, 1),
        ("--flows 1024 --size 65", 61, 1024, 251),
        ("--flows 70000", 60, 70_000, 251),
        (
            "--flows 20000 --src-ip 10.0.0.255 --src-port 60000 --vlan 7 --size 1522",
            1518,
            20_000,
            1,
        ),
        ("--flows 300 --ipv6", 62, 300, 251),
        ("--flows 9 --dst-ip 2001:db8::1 --size 9001", 8997, 9, 9),
    ] {
        let frames = generated(&format!("--count {} {flags}", 2 * flows + 1));
        let sources: Vec<_> = frames.iter().map(|frame| source_of(frame)).collect();
        assert!(
            frames.len() == 2 * flows + 1 && frames.iter().all(|frame| frame.len() == len),
            "{flags}"
        );
        assert!(
            sources.iter().collect::<HashSet<_>>().len() == flows
                && sources[..flows] == sources[flows..2 * flows],
            "{flags}"
        );
        assert_eq!(
            sources.iter().map(|(host, _)| host).collect::<HashSet<_>>().len(),
            hosts,
            "{flags}"
        );
    }
    let frame = generated(
        "--count 1 --vlan 7 --src-mac 02:00:00:00:00:0a --dst-mac 02:00:00:00:00:0b --dst-port 53",
    )
    .remove(0);
    assert_eq!(
        (&frame[..16], &frame[40..42]),
        (&[2, 0, 0, 0, 0, 11, 2, 0, 0, 0, 0, 10, 0x81, 0, 0, 7][..], &[0, 53][..])
    );

    let mix = generated("--count 1200 --size imix --flows 5");
    let count = |size: usize| {
        mix.iter().filter(|frame| frame.len() + 4 == size && source_of(frame).1 > 0).count()
    };
    assert_eq!([64, 594, 1518].map(count), [700, 400, 100]);
}

#[test]
fn queues_share_the_count_and_a_duration_holds_what_is_due_in_it() {
    let folder = Folder::new();
    folder
        .pollmode(&format!("{TO_FILE},tx_pcap=1.pcap,tx_pcap=2.pcap --queues 3 --count 1000"))
        .wait()
        .printed(&["Sent 1000 frames, 64000 bytes"]);
    assert_eq!(
        ["out.pcap", "1.pcap", "2.pcap"].map(|name| folder.frames(name).len()),
        [334, 333, 333]
    );
    // With preamble and gap, a frame of 105 bytes is a thousand bits.
    assert_eq!(
        ["--rate 10pps", "--rate 10kbps --size 105"]
            .map(|rate| generated(&format!("{rate} --duration 500ms")).len()),
        [5, 5]
    );
}

#[test]
fn a_capture_is_replayed_whole_and_never_early() {
    let (input, folder) = (sequence(4, 100), Folder::new());
    let mut file = capture::Dialect::USUAL.encode(&[]);
    // The third is stamped before the second.
    for (frame, millis) in input.iter().zip([5000_u32, 5200, 5100, 5300]) {
        file.extend([millis / 1000, millis % 1000 * 1000, 100, 100].map(u32::to_le_bytes).concat());
        file.extend(frame);
    }
    std::fs::write(folder.path("in.pcap"), file).unwrap();
    for (flags, least) in [
        ("", 300),
        ("--speed 0.5", 600),
        ("--rate 5pps", 600),
        ("--rate 9920bps", 300),
        ("--rate max", 0),
    ] {
        let start = std::time::Instant::now();
        folder
            .pollmode(&format!("{TO_FILE} --replay in.pcap {flags}"))
            .wait()
            .printed(&["Sent 4 frames"]);
        assert!(
            folder.frames("out.pcap") == input && start.elapsed() >= Duration::from_millis(least),
            "{flags}"
        );
    }
    folder
        .pollmode(&format!("{TO_FILE} --replay in.pcap --loop --speed 1000 --count 10"))
        .wait()
        .printed(&[]);
    assert!(folder.frames("out.pcap").iter().eq(input.iter().cycle().take(10)));
    folder
        .pollmode("gen --tx net_pcap0,tx_pcap=in.pcap --replay in.pcap")
        .wait()
        .failed(2, &["would overwrite"]);
}

#[test]
fn what_cannot_work_is_refused_and_a_full_port_ends_the_run() {
    let folder = Folder::new();
    for (flags, message) in [
        ("--rate 100000", &["its unit", "100kpps"][..]),
        ("--size 63", &["64 to 16383"]),
        ("--size 64 --ipv6", &["at least 66"]),
        ("--src-ip 10.0.0.1 --ipv6", &["10.0.0.1 is IPv4"]),
        ("--flows 100000 --src-ip 10.0.0.1", &["64512 flows"]),
        ("--cpus 4000", &["CPU 4000"]),
        ("--replay in.pcap --size 64", &["cannot be used with"]),
        ("--replay in.pcap --vlan 4", &["cannot be used with"]),
        ("--spacing poisson", &["--rate"]),
    ] {
        folder.pollmode(&format!("{TO_FILE} {flags}")).wait().failed(2, message);
    }
    assert!(
        folder
            .pollmode("gen --tx net_ring0")
            .wait()
            .failed(1, &["taken no frame for 5s"])
            .stdout
            .contains("Sent 1024 frames")
    );
}

#[test]
fn a_signal_ends_an_endless_run_with_its_totals() {
    let folder = Folder::new();
    let running = folder.pollmode(&format!("{TO_FILE} --rate 10kpps --spacing poisson"));
    eventually("frames are written", || {
        std::fs::metadata(folder.path("out.pcap")).is_ok_and(|file| file.len() > 10_000)
    });
    running.signal(Signal::INT);
    assert_eq!(running.wait().printed(&[]).last("Sent") as usize, folder.frames("out.pcap").len());
}

/// The kernel's count.
fn received_by(interface: &str) -> u64 {
    let links: serde_json::Value =
        serde_json::from_str(&run(&format!("ip -j -s link show dev {interface}"))).unwrap();
    links[0]["stats64"]["rx"]["packets"].as_u64().unwrap()
}

#[test]
fn the_kernel_counts_exactly_what_was_asked_for() {
    require!(isolate());
    veth("a", "b");
    let (folder, before) = (Folder::new(), received_by("b"));
    let ended =
        folder.pollmode("gen --tx net_af_packet0,iface=a --rate 100kpps --count 200000").wait();
    // A busy machine falls behind the rate. That fails the run, and must not change the count.
    let is_late = ended.stderr.contains("error: the generator could not keep to its schedule");
    assert_eq!(ended.status, i32::from(is_late), "{}", ended.stderr);
    assert!(ended.stdout.contains("Sent 200000 frames"), "{}", ended.stdout);
    assert_eq!(received_by("b") - before, 200_000);
    folder
        .pollmode("gen --tx net_af_packet0,iface=a --size 1519 --count 1")
        .wait()
        .failed(2, &["MTU of 1500", "at most 1518"]);
    assert!(run("ip link show dev a").contains("mtu 1500"));
}

#[test]
fn linux_answers_as_a_gateway_and_takes_the_datagrams() {
    require!(isolate().and(program("ip")));
    let (neighbour, folder) = (Neighbour::new("near", 1), Folder::new());
    for (own, gateway) in [("192.0.2.9", "192.0.2.1"), ("2001:db8::9", "2001:db8::1")] {
        let socket = neighbour.inside(|| std::net::UdpSocket::bind((gateway, 7)).unwrap());
        socket.set_read_timeout(Some(pollmode_testbed::TIMEOUT)).unwrap();
        let flags =
            format!("--src-ip {own} --dst-ip {gateway} --gateway {gateway} --count 20 --size 100");
        folder
            .pollmode(&format!("gen --tx net_af_packet0,iface=near {flags}"))
            .wait()
            .printed(&["Sent 20 frames"]);
        (0..20).for_each(|_| {
            let (_, from) =
                pollmode_testbed::uninterrupted(|| socket.recv_from(&mut [0; 100])).unwrap();
            assert_eq!(from.ip().to_string(), own);
        });
    }
    folder
        .pollmode("gen --tx net_af_packet0,iface=near --gateway 192.0.2.77")
        .wait()
        .failed(1, &["192.0.2.77 does not answer"]);
}

#[test]
fn a_port_that_stops_taking_frames_shows_in_the_time_and_a_warning() {
    let ended = Folder::new().pollmode("gen --tx net_ring0 --rate 100kpps --duration 500ms").wait();
    ended.printed(&["Sent 1024 frames", "in 0.500 s"]).failed(0, &["behind"]);
}

#[test]
fn queues_share_the_flows_of_a_short_run() {
    let folder = Folder::new();
    folder
        .pollmode("gen --tx net_pcap0,tx_pcap=out.pcap --queues 2 --flows 1000 --count 1000")
        .wait()
        .printed(&[]);
    assert_eq!(
        folder.frames("out.pcap").into_iter().collect::<std::collections::HashSet<_>>().len(),
        1000
    );
}
