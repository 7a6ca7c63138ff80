//! What the modes do where DPDK is wrong, or is not there to compare with.

use std::collections::HashSet;

use pollmode_testbed::capture;
use pollmode_testbed::frames::{self, Frame, ethernet, numbered, sequence, tagged};

use crate::process::{FILE_TO_FILE, Folder};

pub fn arp_request() -> Frame {
    [
        &[0xff; 6][..],
        &frames::SOURCE,
        &[8, 6, 0, 1, 8, 0, 6, 4, 0, 1],
        &frames::SOURCE,
        &[10, 0, 0, 1],
        &[0; 6],
        &[10, 0, 0, 2],
    ]
    .concat()
}

pub fn ping(to: [u8; 4]) -> Frame {
    let mut frame = Vec::new();
    ethernet()
        .ipv4([10, 0, 0, 1], to, 64)
        .icmpv4_echo_request(7, 9)
        .write(&mut frame, b"are you there?")
        .unwrap();
    frame
}

fn through(mode: &str, input: &[Frame]) -> Vec<Frame> {
    let folder = Folder::with_input(input);
    folder.forward(FILE_TO_FILE, &format!("--forward-mode={mode}"));
    folder.frames("out.pcap")
}

#[test]
fn the_payload_of_a_fragment_is_never_taken_for_a_header() {
    let fragment = |place: [u8; 2]| {
        let mut frame = numbered(1, 200);
        frame[20..22].copy_from_slice(&place);
        frame
    };
    let (first, later) = (fragment([0x20, 0]), fragment([0, 0x20]));
    let [checked, swapped] =
        ["csum", "5tswap"].map(|mode| through(mode, &[first.clone(), later.clone()]));
    assert_eq!(
        [&checked[0][34..], &checked[1][34..], &swapped[1][34..]],
        [&first[34..], &later[34..], &later[34..]]
    );
    assert_eq!(swapped[0][34..], [&first[36..38], &first[34..36], &first[38..]].concat());
}

#[test]
fn runts_and_damaged_headers_pass_with_their_payload_untouched() {
    let whole = [
        numbered(1, 80),
        tagged(&numbered(1, 80), 0x8100, 1),
        ping([10, 0, 0, 2]),
        arp_request(),
        [0x81, 0].repeat(100),
    ];
    let mut input: Vec<Frame> =
        whole.iter().flat_map(|frame| (0..=frame.len()).map(|len| frame[..len].to_vec())).collect();
    for (offset, value) in
        [(14, 0x40), (14, 0x4f), (14, 0x65), (16, 0xff), (17, 0), (17, 21), (38, 0xff)]
    {
        input.push(numbered(2, 200));
        input.last_mut().unwrap()[offset] = value;
    }
    for mode in ["mac", "macswap", "5tswap", "csum"] {
        let output = through(mode, &input);
        assert_eq!(output.len(), input.len());
        for (after, before) in output.iter().zip(&input) {
            let headers = if before.get(14) == Some(&0x4f) { 82 } else { 46 };
            assert!(
                after.len() == before.len() && after.get(headers..) == before.get(headers..),
                "{mode}: {before:x?}"
            );
            assert!(before.len() >= 14 || after == before);
        }
    }
    let answered: Vec<_> = through("icmpecho", &input).iter().map(Vec::len).collect();
    assert_eq!(
        answered,
        (42..=56).chain([42]).collect::<Vec<_>>(),
        "only requests with whole headers"
    );
}

#[test]
fn icmpecho_handles_ip_options_and_accounts_for_what_it_ignores() {
    let mut request = ping([10, 0, 0, 2]);
    (request[14], request[17]) = (0x46, request[17] + 4);
    request.splice(34..34, [1; 4]);
    let folder = Folder::with_input(&[request, numbered(0, 60)]);
    folder.forward(FILE_TO_FILE, "--forward-mode=icmpecho --json=stats.json");
    let reply = folder.frames("out.pcap").remove(0);
    let (icmp, payload) = etherparse::Icmpv4Header::from_slice(&reply[38..]).unwrap();
    assert!(matches!(icmp.icmp_type, etherparse::Icmpv4Type::EchoReply(_)));
    assert_eq!(icmp.checksum, icmp.icmp_type.calc_checksum(payload));
    assert_eq!(folder.json("stats.json")["streams"][0]["consumed"], 1);
}

fn generated(flags: &str) -> Vec<Frame> {
    let folder = Folder::new();
    let running = folder.spawn(&format!(
        "--lcores 0@{0},5@{0} --vdev net_pcap0,tx_pcap=out.pcap -- {flags}",
        pollmode::allowed_cpus()[0]
    ));
    pollmode_testbed::eventually("frames are written", || {
        std::fs::metadata(folder.path("out.pcap")).is_ok_and(|file| file.len() > 300_000)
    });
    running.interrupt();
    folder.frames("out.pcap")
}

#[test]
fn txonly_sends_the_documented_frame() {
    let words =
        [0x0800_u16, 0x4500, 0x0032, 0, 0, 0x4011, 0xee93, 0xc612, 1, 0xc612, 2, 9, 9, 0x001e, 0]
            .map(u16::to_be_bytes);
    let expected =
        [&[2, 0, 0, 0, 0, 0][..], b"\x02pcap\x00", words.as_flattened(), &[0; 22]].concat();
    assert!(generated("--forward-mode=txonly").iter().all(|frame| *frame == expected));

    for lengths in ["64", "42", "14,20,30"] {
        let frames = generated(&format!(
            "--forward-mode=txonly --txonly-multi-flow --txonly-flows=3 --txpkts={lengths}"
        ));
        assert!(
            frames
                .iter()
                .map(|frame| [frame[34], frame[35]])
                .zip([[0xc0, 5], [0xc1, 5], [0xc2, 5]].iter().cycle())
                .all(|(port, expected)| port == *expected)
        );
    }
    let jumbo = generated("--forward-mode=txonly --max-pkt-len=9018 --txpkts=9014");
    assert!(
        jumbo.iter().all(|frame| frame.len() == 9014 && frame[16..18] == 9000_u16.to_be_bytes())
    );
}

#[test]
fn flowgen_drains_its_input_and_leaks_none_of_it() {
    let folder = Folder::with_input(&sequence(500, 300));
    let ended = folder.forward(
        FILE_TO_FILE,
        "--forward-mode=flowgen --txpkts=200 --flowgen-flows=70000 --duration=100ms",
    );
    let frames = folder.frames("out.pcap");
    assert!(ended.last("RX-packets:") > 0 && frames.iter().all(|frame| frame[42..] == [0; 154]));
    let headers =
        frames.iter().map(|frame| etherparse::Ipv4Header::from_slice(&frame[14..]).unwrap().0);
    let flows: HashSet<_> = headers
        .inspect(|ip| assert_eq!(ip.header_checksum, ip.calc_header_checksum()))
        .map(|ip| ip.destination)
        .collect();
    assert_eq!(flows.len(), frames.len().min(70_000));
}

#[test]
fn tx_first_seeds_a_loop_with_one_burst_for_each_stream() {
    let folder = Folder::new();
    let ended = folder.run("--vdev net_ring0 --vdev net_ring1 -- --tx-first --forward-mode=5tswap --txpkts=14,50 --duration=200ms").succeeded();
    assert_eq!(ended.last("TX-packets:"), ended.last("RX-packets:") + 64);
    assert!(ended.last("RX-packets:") > 64 && ended.last("TX-dropped:") == 0);
    assert_eq!(ended.all("rx_stopped=").iter().sum::<u64>(), 64);
}

#[test]
fn receive_offloads_strip_tags_and_count_bad_checksums() {
    let (mut bad_ip, mut bad_udp) = (numbered(1, 60), numbered(2, 60));
    (bad_ip[24], bad_udp[59]) = (!bad_ip[24], !bad_udp[59]);
    let folder = Folder::with_input(&[tagged(&bad_ip, 0x8100, 3), bad_udp.clone(), bad_udp]);
    for flags in ["--enable-rx-cksum --enable-hw-vlan-strip", "--rx-offloads=0xf"] {
        let ended = folder.forward(FILE_TO_FILE, &format!("--forward-mode=csum {flags}"));
        assert_eq!((ended.last("Bad-ipcsum:"), ended.last("Bad-l4csum:")), (1, 2));
        assert_eq!(capture::read(folder.path("out.pcap"))[0][12..], numbered(1, 60)[12..]);
    }
}
