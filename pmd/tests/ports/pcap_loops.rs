//! A looped capture gives the same from memory as when it is streamed.

use std::fs;
use std::io::Write;
use std::time::Duration;

use pollmode::{
    Burst, Config, Counts, DropReason, Flags, Hugepages, Mbuf, Plan, PortConfig, Runtime,
};
use pollmode_testbed::capture::Dialect;
use pollmode_testbed::frames::{Frame, mixed, numbered, sequence};
use pollmode_testbed::{allocations, eventually};
use tempfile::TempDir;

const RAW_IP: u32 = 101;
const BLUETOOTH: u32 = 187;

/// All that can be seen of a packet.
#[derive(Debug, PartialEq)]
struct Seen {
    segments: Vec<Vec<u8>>,
    time: Option<Duration>,
    wire_len: usize,
    flags: Flags,
}

impl Seen {
    fn of(packet: &Mbuf) -> Self {
        let segments = packet.segments().map(<[u8]>::to_vec).collect();
        Self { segments, time: packet.time(), wire_len: packet.wire_len(), flags: packet.flags() }
    }
}

#[derive(Debug, PartialEq)]
struct Outcome {
    /// Those of each queue.
    packets: Vec<Vec<Seen>>,
    counts: Vec<Counts>,
    extra: Vec<(String, u64)>,
    error: Option<String>,
}

/// A port with a queue for each of `files`.
fn start(folder: &TempDir, files: &[Vec<u8>], arguments: &str) -> Runtime {
    let (mut config, mut port) = (Config::default(), PortConfig::default());
    let mut device = vec![format!("net_pcap0,infinite_rx=1{arguments}")];
    for (nth, file) in files.iter().enumerate() {
        let path = folder.path().join(nth.to_string());
        fs::write(&path, file).unwrap();
        device.push(format!("rx_pcap={}", path.display()));
    }
    port.rx_queues = files.len() as u16;
    config.add_port(device.join(",").parse().unwrap(), port);
    config.memory.hugepages = Hugepages::Never;
    Runtime::start(Plan::new(config).unwrap()).unwrap()
}

/// Takes `count` packets from each queue, or all that it has, in bursts of many sizes, and restarts the port between.
fn take(runtime: &Runtime, count: usize) -> Outcome {
    let (port, mut caches, mut packets) = (&runtime.ports()[0], runtime.caches(), Vec::new());
    for queue in 0..port.stats().rx_queues.len() {
        let (mut rx, mut seen) = (port.rx_queue(queue as u16).unwrap(), Vec::new());
        for (round, size) in [32, 1, 7, 64, 33].into_iter().cycle().enumerate() {
            let mut burst = Burst::new(size.min(count - seen.len()));
            while burst.room() > 0 && rx.has_backlog() {
                rx.receive(&mut burst, &mut caches);
            }
            seen.extend(burst.iter().map(Seen::of));
            caches.free(&mut burst);
            if seen.len() == count || !rx.has_backlog() {
                break;
            }
            if round == 3 {
                port.stop();
                port.start().unwrap();
            }
        }
        packets.push(seen);
    }
    if packets.iter().any(|seen| seen.len() < count) {
        eventually("the port fails", || runtime.check().is_err());
    }
    let (stats, error) = (port.stats(), runtime.check().err().map(|error| error.to_string()));
    Outcome { packets, counts: stats.rx_queues, extra: stats.extra, error }
}

#[track_caller]
fn agreed(files: &[Vec<u8>], arguments: &str, count: usize) -> Outcome {
    let folder = tempfile::tempdir().unwrap();
    let [preloaded, streamed] = ["", ",preload_mib=0"]
        .map(|limit| take(&start(&folder, files, &format!("{arguments}{limit}")), count));
    for (ours, theirs) in preloaded.packets.iter().flatten().zip(streamed.packets.iter().flatten())
    {
        assert_eq!(ours, theirs);
    }
    assert_eq!((&preloaded.counts, &preloaded.extra), (&streamed.counts, &streamed.extra));
    assert!(preloaded == streamed, "{:?}, {:?}", preloaded.error, streamed.error);
    preloaded
}

#[track_caller]
fn assert_loops(seen: &[Seen], frames: &[Frame]) {
    assert!(seen.len() > 2 * frames.len());
    for (packet, frame) in seen.iter().zip(frames.iter().cycle()) {
        assert_eq!(packet.segments.concat(), *frame);
    }
}

fn block(kind: u32, words: &[u32], bytes: &[u8]) -> Vec<u8> {
    let len = (12 + 4 * words.len() + bytes.len().next_multiple_of(4)) as u32;
    let mut block: Vec<_> =
        [&[kind, len], words].concat().into_iter().flat_map(u32::to_le_bytes).collect();
    block.extend(bytes);
    block.resize(len as usize - 4, 0);
    [block, len.to_le_bytes().into()].concat()
}

#[test]
fn frames_of_any_length_loop_with_their_times_on_each_queue() {
    let odd = [0, 1, 63, 64, 65, 2047, 2048, 2049, 9000, 65_535, 65_536, 262_144];
    let odd = odd.map(|len| (0..len).map(|at: u32| (at % 251) as u8).collect::<Frame>());
    let captures = [sequence(1, 60), sequence(700, 64), mixed(700, 1514), odd.into()];
    let dialect = Dialect { big_endian: true, nanoseconds: true, link: 1 };
    let files = captures.each_ref().map(|frames| dialect.encode(frames));
    let (plain, odd) = (agreed(&files[..3], "", 1500), agreed(&files[3..], "", 30));
    for (seen, frames) in plain.packets.iter().chain(&odd.packets).zip(&captures) {
        assert_loops(seen, frames);
        for (nth, packet) in seen.iter().enumerate() {
            assert_eq!(packet.time, Some(dialect.time_of(nth % frames.len())));
        }
    }
}

#[test]
fn truncated_and_oversize_frames_are_counted_in_every_lap() {
    let record = |nth: u32| {
        let len = if nth == 50 { 262_145 } else { 60 };
        let frame = [numbered(nth, 60), vec![0; len - 60]].concat();
        (Duration::from_secs(nth.into()), frame, len + if nth % 10 == 3 { 70_000 } else { 0 })
    };
    let outcome = agreed(&[Dialect::USUAL.encode_records((0..101).map(record))], "", 300);
    assert_eq!(outcome.packets[0][203].wire_len, 70_060);
    assert_eq!(outcome.counts[0].dropped(DropReason::Oversize), 3);
    assert!(outcome.extra.contains(&("rx_cut_short_packets".into(), 30)));
}

#[test]
fn other_links_are_converted_or_counted_and_a_packet_may_have_no_time() {
    let mut file = block(0x0a0d_0d0a, &[0x1a2b_3c4d, 1, !0, !0], &[]);
    for link in [1, RAW_IP, BLUETOOTH] {
        file.extend(block(1, &[link, 0], &[]));
    }
    for (nth, frame) in (0..).zip(sequence(20, 100)) {
        let enhanced = |interface, ticks, bytes: &[u8]| {
            block(6, &[interface, ticks, nth, bytes.len() as u32, bytes.len() as u32], bytes)
        };
        file.extend(enhanced(2, 0, &frame));
        // A time beyond what a packet can hold.
        file.extend(enhanced(0, if nth == 5 { 1 << 21 } else { 0 }, &frame));
        file.extend(enhanced(1, 0, &frame[14..]));
        file.extend(enhanced(1, 0, &[0xff; 20]));
        file.extend(block(3, &[100], &frame));
        file.extend(enhanced(2, 0, &frame));
    }
    let files = [file];
    let skipping = agreed(&files, "", 200);
    assert_eq!(skipping.counts[0].dropped(DropReason::OtherLinkType), 401);
    assert_eq!(skipping.packets[0][41].time, None);
    let converting = agreed(&files, ",add_ethernet=1", 300);
    assert_eq!(converting.counts[0].dropped(DropReason::Malformed), 100);
    assert_eq!(converting.packets[0][61].segments[0][14..], numbered(0, 100)[14..]);
}

#[test]
fn a_compressed_or_cut_off_capture_loops_and_a_damaged_one_fails() {
    let frames = mixed(600, 1514);
    let whole = Dialect::USUAL.encode(&frames);
    let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    gzip.write_all(&whole).unwrap();
    let files = [gzip.finish().unwrap(), whole[..whole.len() - 9].to_vec(), whole.repeat(2)];
    let outcome = agreed(&files, "", 1900);
    for (seen, len) in outcome.packets.iter().zip([600, 599, 600]) {
        assert_loops(seen, &frames[..len]);
    }
    let damaged = agreed(&[[whole, vec![0; 64]].concat()], "", 1900);
    assert_eq!(damaged.packets[0].len(), 600);
    assert!(damaged.error.unwrap().contains("damaged"));
}

#[test]
fn only_a_capture_over_the_limit_is_read_again() {
    // As a file the second is under 1 MiB too, but each of its frames takes two cache lines.
    for (count, len, is_preloaded) in [(12_000, 64, true), (12_000, 65, false), (14_000, 64, false)]
    {
        let (folder, frames) = (tempfile::tempdir().unwrap(), sequence(count, len));
        let runtime = start(&folder, &[Dialect::USUAL.encode(&frames)], ",preload_mib=1");
        let other = sequence(count + 1, len);
        fs::write(folder.path().join("0"), Dialect::USUAL.encode(&other)).unwrap();
        assert_loops(
            &take(&runtime, 30_000).packets[0],
            if is_preloaded { &frames } else { &other },
        );
    }
}

#[test]
fn an_empty_pool_delays_packets_and_loses_none() {
    let (folder, frames) = (tempfile::tempdir().unwrap(), mixed(37, 3000));
    let runtime = start(&folder, &[Dialect::USUAL.encode(&frames)], "");
    let (port, mut caches) = (&runtime.ports()[0], runtime.caches());
    let (mut rx, mut burst, mut seen) = (port.rx_queue(0).unwrap(), Burst::new(32), Vec::new());
    for failures in 1..4 {
        let mut held = Vec::new();
        while port.stats().rx.alloc_failures < failures {
            allocations::forbidden(|| rx.receive(&mut burst, &mut caches));
            held.extend(burst.drain());
        }
        seen.extend(held.iter().map(Seen::of));
    }
    assert_loops(&seen, &frames);
}
