//! The same command line on `dpdk-testpmd` and on us.

use std::path::Path;

use etherparse::{IpHeaders, IpNumber, Ipv4Header, Ipv6Extensions, Ipv6Header, Ipv6RawExtHeader};
use pollmode_testbed::frames::{self, Frame, ethernet, noise, tagged};
use pollmode_testbed::host::{Requirement, program, root};
use pollmode_testbed::{eventually, require};

use crate::process::{Ended, FILE_TO_FILE, Folder, TESTPMD};

pub fn dpdk() -> Requirement<std::path::PathBuf> {
    root().and(program("dpdk-testpmd"))
}

pub fn eal(folder: &Folder) -> String {
    let cpu = pollmode::allowed_cpus()[0];
    let prefix = folder.path("").file_name().unwrap().to_str().unwrap().to_owned();
    format!(
        "--no-pci --no-huge -m 256 --no-shconf --no-telemetry --file-prefix {prefix} --lcores (0-2)@{cpu}"
    )
}

/// Runs until `out.pcap`, if there is to be one, has `len` bytes.
fn run(program: &Path, folder: &Folder, devices: &str, flags: &str, len: u64) -> Ended {
    let eal = eal(folder);
    let _ = std::fs::remove_file(folder.path("out.pcap"));
    // DPDK holds its output back unless that goes to a terminal.
    let running = folder.spawn_program(
        "stdbuf",
        &format!(
            "-oL {} {eal} {devices} -- --no-flush-rx --total-num-mbufs=8192 {flags}",
            program.display()
        ),
    );
    let mut running = running.until_it_prints("Press enter");
    eventually("the output is written", || {
        std::fs::metadata(folder.path("out.pcap")).map_or(0, |file| file.len()) >= len
    });
    running.type_enter();
    running.wait().succeeded()
}

/// Checks that both programs write the same frames, and returns them.
#[track_caller]
fn same_output(
    dpdk: &Path,
    input: &[Frame],
    devices: &str,
    flags: &str,
    expected: usize,
) -> Vec<Frame> {
    let folder = Folder::with_input(input);
    let len = 24 + input.iter().take(expected).map(|frame| 16 + frame.len() as u64).sum::<u64>();
    let [theirs, ours] = [dpdk, Path::new(TESTPMD)].map(|program| {
        run(program, &folder, devices, flags, len);
        folder.frames("out.pcap")
    });
    assert_eq!((ours.len(), theirs.len()), (expected, expected), "{flags}");
    for (index, (ours, theirs)) in ours.iter().zip(&theirs).enumerate() {
        assert_eq!(ours, theirs, "frame {index} with {flags}");
    }
    ours
}

/// Every kind of frame on which DPDK has no known fault. Every other one has wrong checksums.
fn corpus() -> Vec<Frame> {
    let ipv4 = |options: &[u8]| {
        let mut header =
            Ipv4Header::new(0, 64, IpNumber::UDP, [10, 1, 2, 3], [172, 16, 9, 8]).unwrap();
        header.options = options.try_into().unwrap();
        IpHeaders::Ipv4(header, etherparse::Ipv4Extensions::default())
    };
    let ipv6 = |hop_by_hop_options| {
        let header =
            Ipv6Header { source: [0x20; 16], destination: [0xfe; 16], ..Default::default() };
        IpHeaders::Ipv6(header, Ipv6Extensions { hop_by_hop_options, ..Default::default() })
    };
    let mut corpus = Vec::new();
    for ip in [
        ipv4(&[]),
        ipv4(&[1; 12]),
        ipv6(None),
        ipv6(Ipv6RawExtHeader::new_raw(IpNumber::UDP, &[0; 6]).ok()),
    ] {
        for (kind, len) in
            (0..4).flat_map(|kind| [0, 1, 18, 333, 1400, 5001].map(|len| (kind, len)))
        {
            let (network, payload, mut frame) =
                (ethernet().ip(ip.clone()), noise(len as u32, len), Vec::new());
            match kind {
                0 => network.tcp(1234, 80, 7, 100).write(&mut frame, &payload),
                1 | 2 => network.udp(1234, 53).write(&mut frame, &payload),
                _ => network.write(&mut frame, IpNumber::GRE, &payload),
            }
            .unwrap();
            if kind == 2 {
                let checksum = frame.len() - len - 2;
                frame[checksum..][..2].fill(0);
            }
            let mut damaged = frame.clone();
            (damaged[26], damaged[29]) = (damaged[26] ^ 0x10, damaged[29] ^ 0x01);
            // Padding follows the packet, and no checksum covers it.
            damaged.extend([0xee; 3]);
            corpus.extend([
                tagged(&frame, 0x8100, 5),
                tagged(&tagged(&damaged, 0x8100, 5), 0x88a8, 6),
                frame,
                damaged,
            ]);
        }
    }
    corpus.extend([crate::modes::arp_request(), crate::modes::ping([10, 0, 0, 2]), noise(9, 100)]);
    corpus
}

#[test]
fn forwarding_modes_write_the_same_bytes() {
    let (dpdk, corpus) = (require!(dpdk()), corpus());
    for mode in ["io", "mac", "macswap", "5tswap", "csum"] {
        let flags = format!("--forward-mode={mode} --eth-peer=0,02:12:34:56:78:9a");
        let output = same_output(&dpdk, &corpus, FILE_TO_FILE, &flags, corpus.len());
        assert_eq!(output == corpus, mode == "io");
    }
}

#[test]
fn icmpecho_gives_the_same_answers() {
    let (arp, ping) = (crate::modes::arp_request(), crate::modes::ping([10, 0, 0, 2]));
    let requests = [
        tagged(&arp, 0x8100, 7),
        tagged(&ping, 0x8100, 7),
        arp,
        ping,
        crate::modes::ping([224, 0, 0, 1]),
        frames::numbered(0, 60),
    ];
    same_output(&require!(dpdk()), &requests, FILE_TO_FILE, "--forward-mode=icmpecho", 5);
}

#[test]
fn generated_headers_are_the_same() {
    let (dpdk, folder) = (require!(dpdk()), Folder::new());
    for flags in [
        "--tx-first --txpkts=20,30,50 --tx-ip=10.0.0.1,10.0.0.2 --tx-udp=7,8",
        "--forward-mode=flowgen --flowgen-flows=300",
    ] {
        let [theirs, ours] = [&dpdk, Path::new(TESTPMD)].map(|program| {
            let count = if flags.contains("flowgen") { 700 } else { 32 };
            run(
                program,
                &folder,
                "--vdev net_pcap0,tx_pcap=out.pcap",
                flags,
                24 + 76 * count as u64,
            );
            folder.frames("out.pcap")[..count]
                .iter()
                .map(|frame| (frame.len(), frame[..42].to_vec()))
                .collect::<Vec<_>>()
        });
        assert_eq!(ours, theirs, "{flags}");
    }
}

/// The lines that scripts parse, from the announcement of forwarding on.
fn parsed_lines(ended: &Ended) -> Vec<&str> {
    let marks = [
        "packet forwarding",
        "Logical Core",
        "RX P=",
        "nb forwarding",
        "queue number",
        "packets:",
        "---",
        "+++",
        "csum:",
        "Done",
        "is closed",
        "Bye",
    ];
    ended
        .stdout
        .lines()
        .filter(|line| marks.iter().any(|mark| line.contains(mark)))
        .map(str::trim_end)
        .collect()
}

#[test]
fn streams_and_statistics_are_printed_alike() {
    let (dpdk, input) = (require!(dpdk()), frames::sequence(100, 60));
    let folder = Folder::with_input(&input);
    let silent = |ports: usize| {
        (0..ports)
            .map(|port| format!("--vdev net_null{port},no-rx=1"))
            .collect::<Vec<_>>()
            .join(" ")
    };
    let two_queues =
        "--vdev net_pcap0,rx_pcap=in.pcap,rx_pcap=empty.pcap,tx_pcap=out.pcap,tx_pcap=other.pcap";
    pollmode_testbed::capture::write(folder.path("empty.pcap"), &[]);
    for (devices, flags, len) in [
        (FILE_TO_FILE.into(), "--forward-mode=csum", 24 + 7600),
        (two_queues.into(), "--rxq=2 --txq=2", 24 + 7600),
        (silent(5), "--nb-cores=2 --forward=macswap", 0),
        (
            silent(3),
            "--port-topology=chained --rxq=2 --txq=3 --nb-cores=2 --eth-peer=1,02:00:00:00:aa:bb",
            0,
        ),
        (silent(4), "--portlist=3,0-1 --port-topology=loop --no-numa --burst=64", 0),
        (silent(4), "--portmask=d --nb-ports=2 --forward-mode=icmpecho --rxq=2 --txq=2", 0),
    ] {
        let [theirs, ours] =
            [&dpdk, Path::new(TESTPMD)].map(|program| run(program, &folder, &devices, flags, len));
        assert_eq!(parsed_lines(&ours), parsed_lines(&theirs), "{flags}");
    }
}
