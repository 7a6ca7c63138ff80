//! Captures that rotate, are compressed, or have a disk that is slow or full.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use pollmode::limits::MAX_DEPTH;
use pollmode_testbed::frames::{Frame, mixed, numbered, sequence, serial};
use pollmode_testbed::host::{Requirement, program, run};
use pollmode_testbed::network::{isolate, isolate_mounts};
use pollmode_testbed::{capture, eventually, require};
use rustix::process::Signal;
use serde_json::Value;

use super::{CONFIGS, Cables, METRICS};
use crate::process::{Folder, POLLMODE};

const EXTENSIONS: [&str; 4] = ["pcap", "pcapng", "pcap.zst", "pcapng.zst"];
const FROM_FILE: &str = "driver = 'pcap', rx_pcap = 'in.pcap'";
const FROM_WIRE: &str = "driver = 'af_packet', iface = 'wire'";

fn recorder(input: &str, output: &str) -> String {
    format!(
        "ports.in = {{ {input} }}\nports.out = {{ driver = 'pcap', {output} }}
         forward = [{{ from = 'in', to = 'out' }}]\nworkers = {{ idle = 'sleep' }}\n"
    )
}

fn drops(counts: &Value) -> u64 {
    counts["drops"].as_object().unwrap().values().map(|count| count.as_u64().unwrap()).sum()
}

impl Folder {
    fn for_captures(input: &[Frame]) -> Self {
        let folder = Self::with_input(input);
        fs::create_dir(folder.path("disk")).unwrap();
        folder
    }

    /// The paths of the files in `disk` that begin with `stem`, in the order of their names.
    fn captures(&self, stem: &str) -> Vec<String> {
        let names =
            fs::read_dir(self.path("disk")).unwrap().map(|entry| entry.unwrap().file_name());
        let names =
            names.map(|name| name.into_string().unwrap()).filter(|name| name.starts_with(stem));
        let mut paths: Vec<_> = names.map(|name| format!("disk/{name}")).collect();
        paths.sort();
        paths
    }

    fn joined(&self, stem: &str) -> Vec<Frame> {
        self.captures(stem).iter().flat_map(|path| self.frames(path)).collect()
    }

    fn size_of(&self, path: &str) -> u64 {
        fs::metadata(self.path(path)).unwrap().len()
    }

    fn record(&self, arguments: &str) {
        self.forward(&format!("--vdev net_pcap0,rx_pcap=in.pcap,{arguments}"), "--json stats.json");
    }

    /// The times and frames of files in any format, as Wireshark reads them.
    fn read_by_wireshark(&self, paths: &[String]) -> Vec<(std::time::Duration, Frame)> {
        let arguments = format!("-a -F nsecpcap -w merged {}", paths.join(" "));
        assert_eq!(self.spawn_program("mergecap", &arguments).wait().printed(&[]).stderr, "");
        capture::decode(&fs::read(self.path("merged")).unwrap())
    }

    fn read_by_us(&self, path: &str) -> Vec<Frame> {
        self.forward(&format!("--vdev net_pcap0,rx_pcap={path},tx_pcap=copy.pcap"), "");
        self.frames("copy.pcap")
    }

    /// Waits until each of `count` packets from the wire is written or counted. Returns the output's counts.
    fn until_settled(&self, count: usize) -> Value {
        let mut stats = Value::Null;
        eventually("each packet is written or counted", || {
            stats = self.stats();
            let (rx, tx) = (&stats["ports"][0]["rx"], &stats["ports"][1]["tx"]);
            drops(rx) + drops(tx) + tx["packets"].as_u64().unwrap() == count as u64
        });
        stats["ports"][1].take()
    }
}

/// A file system on a folder's `disk`, which only this thread and its children see.
struct Disk(PathBuf);

impl Disk {
    fn small(folder: &Folder) -> Requirement<Self> {
        isolate().and_then(|()| isolate_mounts())?;
        run(&format!("mount -t tmpfs -o size=16m none {}", folder.path("disk").display()));
        Ok(Self(folder.path("disk")))
    }

    /// Leaves room for a few small files.
    fn fill(&self) {
        self.leave(16 << 10);
    }

    fn leave(&self, bytes: u64) {
        let room = rustix::fs::statvfs(&self.0).map(|disk| disk.f_bavail * disk.f_frsize).unwrap();
        fs::write(self.0.join("filler"), vec![0; (room - bytes) as usize]).unwrap();
    }

    fn make_room(&self) {
        fs::remove_file(self.0.join("filler")).unwrap();
    }
}

impl Drop for Disk {
    fn drop(&mut self) {
        // A folder that has a mount cannot be removed.
        run(&format!("umount --lazy {}", self.0.display()));
    }
}

/// Sends the next `count` numbered frames.
fn send(cables: &mut Cables, sent: &mut usize, count: usize) {
    let frames: Vec<_> = (*sent..*sent + count).map(|nth| numbered(nth as u32, 300)).collect();
    cables.send(0, &frames);
    *sent += count;
}

#[test]
fn a_thousand_rotations_with_reloads_and_a_full_disk_lose_nothing_uncounted() {
    require!(program("tcpdump"));
    let folder = Folder::for_captures(&[]);
    let disk = require!(Disk::small(&folder));
    let (mut cables, mut sent) = (require!(Cables::new(&["wire"])), 0);
    let text = recorder(FROM_WIRE, "tx_pcap = 'disk/link.pcap', rotate_size = '1KiB'");
    let running = folder.deploy(&text);
    for next in
        [text.clone(), text.replace("'1KiB'", "'2KiB', snaplen = 400, max_files = 9999"), text]
    {
        for _ in 0..7 {
            send(&mut cables, &mut sent, 200);
            folder.until_settled(sent);
        }
        folder.write("main.toml", next);
        let mut reload = folder.pollmode("reload");
        for _ in 0..500 {
            send(&mut cables, &mut sent, 1);
            if reload.has_ended() {
                break;
            }
            std::thread::sleep(std::time::Duration::from_micros(200));
        }
        reload.wait().printed(&[]);
    }
    let out = folder.until_settled(sent);
    assert_eq!((&out["tx"]["packets"], &out["starts"]), (&sent.into(), &1.into()));

    disk.fill();
    send(&mut cables, &mut sent, 200);
    let running = running.until_it_logs("No space left");
    send(&mut cables, &mut sent, 200);
    eventually("all have come", || folder.count("/ports/0/rx/packets") == sent as u64);
    disk.make_room();
    let running = running.until_it_logs("is being written again");
    let healed_at = sent;
    send(&mut cables, &mut sent, 200);
    let out = folder.until_settled(sent);
    let lost = drops(&out["tx"]);
    assert!((200..400).contains(&lost) && out["tx"]["drops"]["link_down"] == lost, "{out}");
    running.signal(Signal::TERM);
    running.wait().failed(1, &[&format!("{lost} packets were lost"), "No space left"]);

    let expected = (0..healed_at - lost as usize).chain(healed_at..sent);
    let expected: Vec<_> = expected.map(|nth| numbered(nth as u32, 300)).collect();
    let files = folder.captures("");
    assert!(folder.joined("") == expected);
    folder.write("list", files.join("\n") + "\n");
    folder.spawn_program("tcpdump", "-Z root --nano -V list -w all.pcap").wait().printed(&[]);
    assert!(folder.frames("all.pcap") == expected);
    assert!(files.len() > 1000 && out["extra"]["tx_files_written"].as_u64() > Some(1000));
    assert!(files.iter().any(|path| folder.size_of(path) > 1024), "the reload had no effect");
}

#[test]
fn a_files_packets_wait_through_a_full_disk_and_a_restart_in_each_format() {
    require!(program("mergecap"));
    let frames = mixed(3000, 1000);
    for extension in EXTENSIONS {
        let folder = Folder::for_captures(&frames);
        let disk = require!(Disk::small(&folder));
        disk.fill();
        let output =
            format!("tx_pcap = 'disk/link.{extension}', rotate_size = '100kB', buffer_mib = 1");
        let running = folder.deploy(&recorder(FROM_FILE, &output)).until_it_logs("No space left");
        let next = recorder(FROM_FILE, &format!("{output}, tx_depth = 64"))
            .replace("'sleep'", "'sleep', burst = 16");
        folder.reload(&next).printed(&["port `out` has restarted", "the workers have restarted"]);
        disk.make_room();
        eventually("all is written", || folder.count("/ports/1/tx/packets") == 3000);
        running.terminate();
        let read = folder.read_by_wireshark(&folder.captures(""));
        assert!(read.iter().map(|(_, frame)| frame).eq(&frames), "{extension}");
    }
}

#[test]
fn a_file_has_not_ended_while_more_of_it_than_a_ring_holds_is_in_the_buffer() {
    // The compressor is slow, so all of it is in the buffer long before the disk is full.
    let frames = sequence(3 * MAX_DEPTH, 60);
    for queues in [1, 2] {
        let folder = Folder::for_captures(&frames);
        let disk = require!(Disk::small(&folder));
        folder.record("tx_pcap=whole,compression=zstd");
        disk.leave(folder.size_of("whole") * 3 / 4);
        let output = format!("tx_pcap = 'disk/link', compression = 'zstd', queues = {queues}");
        let text = format!("exit_on_eof = true\n{}", recorder(FROM_FILE, &output));
        let running = folder.deploy(&text).until_it_logs("No space left");
        disk.make_room();
        running.wait().printed(&[]);
        assert!(folder.read_by_us("disk/link") == frames);
    }
}

#[test]
fn a_slow_disk_holds_up_no_other_output_and_what_it_misses_is_counted() {
    require!(program("strace"));
    for rotation in ["", ", rotate_size = '1GB'"] {
        let (mut cables, folder) =
            (require!(Cables::new(&["wire", "sensor"])), Folder::for_captures(&[]));
        let text =
            recorder(FROM_WIRE, &format!("tx_pcap = 'disk/link.pcap', buffer_mib = 1{rotation}"));
        let text = text.replace("to = 'out'", "to = ['out', 'sensor'], spread = 'copy'");
        let running = folder
            .deploy(&format!("{text}ports.sensor = {{ driver = 'af_packet', iface = 'sensor' }}"));
        let frames = sequence(2000, 1400);
        cables.send(0, &frames[..1]);
        cables.receive(1, 1);
        folder.until_settled(1);

        // Each write to the capture now takes a minute, whichever thread makes it.
        let path = folder.path(&folder.captures("link")[0]);
        let arguments = format!(
            "-f -p {} -P {} -e trace=write -e inject=write:delay_enter=60s",
            running.id(),
            path.display()
        );
        let delay = folder.spawn_program("strace", &arguments).until_it_logs("attached");
        for batch in frames[1..].chunks(100) {
            cables.send(0, batch);
            assert!(cables.receive(1, batch.len()) == batch);
        }
        // Nor does a reload that restarts the workers wait for it, or drop what waits for it.
        let next = fs::read_to_string(folder.path("main.toml")).unwrap();
        folder
            .reload(&next.replace("'sleep'", "'sleep', burst = 16"))
            .printed(&["the workers have restarted"]);
        assert_eq!(folder.count("/ports/1/tx/packets"), 1);
        drop(delay);

        let tx = folder.until_settled(frames.len())["tx"].take();
        assert!(drops(&tx) > 1000 && tx["drops"]["queue_full"] == drops(&tx), "{tx}");
        running.terminate();
        let written = folder.joined("");
        assert!(frames.starts_with(&written) && tx["packets"] == written.len());
    }
}

#[test]
fn each_format_is_what_wireshark_and_zstd_expect() {
    require!(program("mergecap").and(program("tshark")).and(program("zstd")));
    let mut state = 1_u32;
    let mut noise = || {
        state = state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
        (state >> 24) as u8
    };
    let noisy = (0..200).map(|_| (0..1001).map(|_| noise()).collect());
    let frames =
        [mixed(500, 1514), noisy.collect(), vec![vec![7; 262_144]], mixed(50, 70)].concat();
    for extension in EXTENSIONS {
        let folder = Folder::for_captures(&frames);
        let (format, is_zstd) =
            extension.split_once('.').map_or((extension, false), |(format, _)| (format, true));
        let compression = if is_zstd { "zstd" } else { "none" };
        folder.record(&format!("tx_pcap=disk/single,format={format},compression={compression}"));
        folder.record(&format!("tx_pcap=disk/link.{extension},rotate_size=50kB"));
        let (series, expected) =
            (folder.captures("link"), folder.read_by_wireshark(&["in.pcap".into()]));
        assert!(
            series.len() > 3 && series.iter().all(|path| path.ends_with(&format!("Z.{extension}")))
        );
        let too_long = series.iter().filter(|path| folder.size_of(path) > 50_000);
        assert_eq!(
            too_long.count(),
            usize::from(!is_zstd),
            "only the longest packet may pass the limit"
        );
        assert!(folder.read_by_wireshark(&series) == expected);
        assert!(folder.read_by_wireshark(&folder.captures("single")) == expected);
        assert!(folder.read_by_us("disk/single") == frames);
        let listed = folder.spawn_program("tshark", "-n -r disk/single").wait().printed(&[]);
        assert_eq!(listed.stdout.lines().count(), frames.len());
        let unpack = if is_zstd { "zstd -dc" } else { "cat" };
        folder.write("join.sh", format!("{unpack} disk/link* >joined"));
        folder.spawn_program("sh", "join.sh").wait().printed(&[]);
        let magic = if format == "pcap" { 0xa1b2_3c4d_u32 } else { 0x0a0d_0d0a };
        assert!(fs::read(folder.path("joined")).unwrap().starts_with(&magic.to_ne_bytes()));
        assert!(folder.read_by_us("joined") == frames);
        assert!(!is_zstd || folder.size_of("disk/single") < folder.size_of("joined"));
    }
}

#[test]
fn a_single_file_is_plain_pcap_whatever_its_name() {
    let folder = Folder::for_captures(&sequence(10, 60));
    folder.record("tx_pcap=disk/out.pcapng.zst");
    assert!(folder.frames("disk/out.pcapng.zst") == sequence(10, 60));
}

#[test]
fn after_sigkill_the_last_file_opens_and_the_next_start_finishes_it() {
    require!(program("mergecap"));
    let frames = mixed(300, 1000);
    for extension in EXTENSIONS {
        let folder = Folder::for_captures(&frames);
        let text = recorder(
            FROM_FILE,
            &format!("tx_pcap = 'disk/link.{extension}', rotate_interval = '1h'"),
        );
        let running = folder.deploy(&text);
        eventually("all is written", || folder.count("/ports/1/tx/packets") == 300);
        folder
            .run("--vdev net_pcap0,tx_pcap=disk/link,rotate_size=1MB")
            .failed(1, &["`disk/link`", "locked"]);
        running.signal(Signal::KILL);
        running.wait();
        let left = folder.captures("link");
        assert!(folder.read_by_wireshark(&left).iter().map(|(_, frame)| frame).eq(&frames));
        assert!(folder.read_by_us(&left[0]) == frames);

        // As if it had been killed in the middle of a write.
        let whole = fs::read(folder.path(&left[0])).unwrap();
        let torn = match extension {
            "pcap" => [&whole[..], &whole[24..][..50]].concat(),
            "pcapng" => [&whole[..], &[6, 100, 0].map(u32::to_ne_bytes).concat()].concat(),
            // The frame has lost its end, and has the start of a block of 20 bytes.
            _ => [&whole[..whole.len() - 3], &[0, 0, 0, 20 << 3, 0, 0, 7]].concat(),
        };
        folder.write(&left[0], torn);
        folder.record(&format!("tx_pcap=disk/link.{extension},rotate_size=1GB"));
        let files = folder.captures("");
        assert_eq!((files.len(), left[0].strip_suffix(".part")), (2, Some(&*files[0])));
        assert!(fs::read(folder.path(&files[0])).unwrap() == whole);
    }
}

#[test]
fn retention_counts_earlier_runs_and_deletes_only_its_own_files() {
    // Ten fit in a file.
    let (frames, file_len) = (sequence(200, 84), 1024);
    let folder = Folder::for_captures(&frames);
    let foreign = [
        "disk/a-20200101T000000Z.pcap",
        "disk/a-20200101T000000.000000Z.pcap.bak",
        "disk/a-b-20200101T000000.000000Z.pcap",
        "disk/a-20200101T000000.000001Z.pcap.part",
        "disk/a.pcap",
    ];
    foreign.iter().for_each(|path| folder.write(path, "precious"));
    let link = folder.path("disk/a-20200101T000000.000002Z.pcap");
    std::os::unix::fs::symlink("a.pcap", &link).unwrap();
    // An earlier run, whose clock was ahead.
    folder.write("disk/a-29990101T000000.000000Z.pcapng.zst", "old");
    for (limit, kept, deleted) in [("max_files=5", 5, 16), ("max_total_size=3500", 3, 22)] {
        folder.record(&format!("tx_pcap=disk/a.pcap,rotate_size={file_len},{limit}"));
        assert!(folder.joined("a-2999") == frames[200 - 10 * kept..]);
        let extra = &folder.json("stats.json")["ports"][0]["extra"];
        assert_eq!([&extra["tx_files_written"], &extra["tx_files_deleted"]], [20, deleted]);
    }
    assert!(foreign.iter().all(|path| fs::read(folder.path(path)).unwrap() == b"precious"));
    assert!(link.is_symlink());
}

#[test]
fn a_reload_changes_format_and_retention_in_place_and_a_refused_one_deletes_nothing() {
    let folder = Folder::for_captures(&sequence(100, 84));
    let text = recorder(FROM_FILE, "tx_pcap = 'disk/link.pcap', rotate_size = '1KiB'");
    let running = folder.deploy(&text);
    eventually("all is written", || folder.count("/ports/1/tx/packets") == 100);
    let next = text.replace("link.pcap'", "link.pcapng', max_files = 2");
    let broken = next.replace("'out' }]", "'out' }, { mode = 'txonly', to = 'late' }]")
        + "ports.late = { driver = 'pcap', tx_pcap = '/dev/full' }";
    folder.reload(&broken).failed(1, &["/dev/full"]);
    assert_eq!(folder.captures("link").len(), 10);
    folder.reload(&next).printed(&["port `out` has changed in place"]);
    eventually("the open file is finished", || {
        folder.count("/ports/1/extra/tx_files_written") == 10
    });
    assert!(folder.joined("link") == sequence(100, 84)[80..]);
    running.terminate();
}

#[test]
fn each_transmit_queue_has_a_series_or_they_share_one() {
    let frames = sequence(5000, 100);
    for outputs in ["'disk/a.pcap'", "['disk/a.pcap', 'disk/b.pcap']"] {
        let folder = Folder::for_captures(&frames);
        let output = format!("tx_pcap = {outputs}, rotate_size = '20kB', queues = 2");
        let text = recorder(&format!("{FROM_FILE}, queues = 2"), &output);
        folder.deploy(&format!("exit_on_eof = true\n{text}")).wait().printed(&[]);
        assert_eq!(folder.joined("b").len() > 1000, outputs.contains("b.pcap"));
        let mut all = folder.joined("");
        all.sort_by_key(|frame| serial(frame));
        assert!(all == frames);
    }
}

#[test]
fn the_recorder_finishes_a_file_when_the_link_is_idle_and_makes_no_empty_ones() {
    require!(program("mergecap"));
    let (mut cables, folder) = (require!(Cables::new(&["eth1"])), Folder::for_captures(&[]));
    fs::copy(format!("{CONFIGS}/rotating-recorder.toml"), folder.path("main.toml")).unwrap();
    let command = format!("FOLDER=disk INTERVAL=100ms {POLLMODE} run main.toml");
    let running = folder.spawn_program("env", &command).until_it_prints("Forwarding");
    let frames = sequence(3, 60);
    for (nth, frame) in (1..).zip(frames.chunks(1)) {
        cables.send(0, frame);
        eventually("it is finished", || folder.count("/ports/1/extra/tx_files_written") == nth);
    }
    std::thread::sleep(std::time::Duration::from_millis(300));
    let files = folder.captures("link");
    assert!(files.len() == 3 && files.iter().all(|path| path.ends_with("Z.pcapng")), "{files:?}");
    running.terminate();
    assert_eq!(folder.captures(""), files);
    assert!(folder.read_by_wireshark(&files).iter().map(|(_, frame)| frame).eq(&frames));
}

#[test]
fn check_stats_and_the_metrics_show_the_files_and_a_full_disk() {
    let folder = Folder::for_captures(&[]);
    let disk = require!(Disk::small(&folder));
    let (mut cables, mut sent) = (require!(Cables::new(&["wire"])), 0);
    let output = "tx_pcap = 'disk/link.pcap', rotate_size = '1KiB', max_files = 20";
    let running = folder.deploy(&(recorder(FROM_WIRE, output) + METRICS));
    folder.pollmode("check main.toml").wait().printed(&["rotate_size=1KiB", "max_files=20"]);
    let shows = |row: &str| {
        eventually(row, || {
            let text = folder.pollmode("stats").wait().printed(&["FILES WRITTEN"]).stdout;
            text.split_whitespace().collect::<Vec<_>>().join(" ").contains(row)
        });
    };
    // Three fit in a file. The disk fills before any is deleted, since that would make room.
    send(&mut cables, &mut sent, 3 * 10 + 1);
    shows("DELETED out up 10 0");
    disk.fill();
    assert!(fs::write(folder.path("disk/rest"), vec![0; 1 << 20]).is_err());
    send(&mut cables, &mut sent, 3);
    shows("DELETED out down 11 0");
    assert_eq!(running.metric("link_up{port=\"out\"}"), 0);
    disk.make_room();
    shows("DELETED out up 11 0");

    send(&mut cables, &mut sent, 3 * 14);
    shows("DELETED out up 25 5");
    assert_eq!(running.metric("capture_files_written_total{port=\"out\"}"), 25);
    assert_eq!(running.metric("capture_files_deleted_total{port=\"out\"}"), 5);
    assert_eq!(folder.until_settled(sent)["tx"]["packets"], sent);
    running.terminate();
}

#[test]
fn capture_rotates_by_size_and_keeps_the_newest_files() {
    require!(program("mergecap").and(program("tshark")).and(program("tcpdump")));
    let (mut cables, folder) = (require!(Cables::new(&["wire"])), Folder::for_captures(&[]));
    let running = folder.deploy(&recorder(FROM_WIRE, "tx_pcap = '/dev/null'"));
    let frames = sequence(300, 300);
    let captures = [
        "all.pcap -C 0.01",
        "packed.zst -C 2KiB",
        "last -C 10kB -W 3",
        "sum -C 10kB --max-total-size 25kB",
    ]
    .map(|flags| {
        let command = format!("capture --port in --count 300 -w disk/{flags}");
        folder.pollmode(&command).until_it_logs("capturing")
    });
    cables.send(0, &frames);
    for capture in captures {
        capture.wait().failed(0, &["300 packets captured, 0 copies lost"]);
    }
    running.terminate();
    let read = |stem| -> Vec<_> {
        let read = folder.read_by_wireshark(&folder.captures(stem));
        read.into_iter().map(|(_, frame)| frame).collect()
    };
    for (stem, ending, limit) in [("all", "Z.pcapng", 10_000), ("packed", "Z.pcapng.zst", 2048)] {
        let files = folder.captures(stem);
        assert!(files.len() > 3 && read(stem) == frames, "{files:?}");
        for path in &files {
            let file = fs::metadata(folder.path(path)).unwrap();
            assert!(path.ends_with(ending) && file.len() <= limit, "{path}");
            assert_eq!(file.permissions().mode() & 0o777, 0o600);
        }
        let fields = format!("-r {} -c 1 -T fields -e frame.interface_name", files[2]);
        assert_eq!(folder.spawn_program("tshark", &fields).wait().stdout, "in\n");
        folder.spawn_program("capinfos", &files[2]).wait().printed(&["stat entries = 1"]);
    }
    folder.write("list", folder.captures("all").join("\n") + "\n");
    folder.spawn_program("tcpdump", "-Z root --nano -V list -w all.pcap").wait().printed(&[]);
    assert!(folder.frames("all.pcap") == frames);
    assert!(folder.captures("last").len() == 3 && frames.ends_with(&read("last")));
    let total: u64 = folder.captures("sum").iter().map(|path| folder.size_of(path)).sum();
    assert!((15_000..=25_000).contains(&total) && frames.ends_with(&read("sum")));
}

#[test]
fn capture_rotates_by_time_and_survives_sigkill_and_a_full_disk() {
    require!(program("mergecap"));
    let folder = Folder::for_captures(&[]);
    let disk = require!(Disk::small(&folder));
    let (mut cables, mut sent) = (require!(Cables::new(&["wire"])), 0);
    let running = folder.deploy(&recorder(FROM_WIRE, "tx_pcap = '/dev/null'"));
    let capture = |flags| {
        folder
            .pollmode(&format!("capture --port in -w disk/link {flags}"))
            .until_it_logs("capturing")
    };
    let killed = capture("-G 3600");
    send(&mut cables, &mut sent, 1);
    eventually("it is written", || {
        folder.captures("link").first().is_some_and(|path| folder.size_of(path) > 300)
    });
    killed.signal(Signal::KILL);
    killed.wait();
    assert_eq!(folder.read_by_wireshark(&folder.captures("link")).len(), 1);

    let timed = capture("-G 0.1");
    for files in [2, 3] {
        send(&mut cables, &mut sent, 1);
        eventually("it is finished", || {
            folder.captures("link").iter().filter(|path| path.ends_with(".pcapng")).count() == files
        });
    }
    disk.fill();
    send(&mut cables, &mut sent, 200);
    let ended = timed.wait();
    let (files, read) =
        (folder.captures("link"), folder.read_by_wireshark(&folder.captures("link")));
    ended.failed(1, &["No space left", &format!("{} packets captured", read.len() - 1)]);
    assert!(read.len() > 3 && files.iter().all(|path| path.ends_with(".pcapng")), "{files:?}");
    assert!((0..).zip(read).all(|(nth, (_, frame))| frame == numbered(nth, 300)));

    for (flags, parts) in [
        ("-w a -W 3", ["--rotate-size", "--rotate-interval"]),
        ("-w a -C 10B", ["--rotate-size", "1KiB or more"]),
        ("-w a -G 0", ["--rotate-interval", "above zero"]),
        ("-w a -C 2 --max-total-size 1", ["more than", "a fraction"]),
        ("-w - -C 1", ["cannot rotate", "-C and -G"]),
        ("-w disk -C 1", ["`-w disk` is a folder", "the start of"]),
        ("-w a-%Y%m%d.pcap -G 60", ["`strftime`", "gets its time"]),
    ] {
        folder.pollmode(&format!("capture --port in {flags}")).wait().failed(2, &parts);
    }
    running.terminate();
}

#[test]
fn wrong_arguments_are_refused_with_their_remedy() {
    let folder = Folder::for_captures(&sequence(1, 60));
    fs::copy(folder.path("in.pcap"), folder.path("a-20200101T000000.000000Z.pcap")).unwrap();
    for (arguments, parts) in [
        ("tx_pcap=a,rotate_size=100", ["`rotate_size=100`", "1KiB or more"]),
        ("tx_pcap=a,rotate_size=big", ["`rotate_size=big`", "500MB"]),
        ("tx_pcap=a,rotate_interval=60", ["`rotate_interval=60`", "30s"]),
        ("tx_pcap=a,rotate_interval=0s", ["`rotate_interval=0s`", "10ms or more"]),
        ("tx_pcap=a,max_files=3", ["`max_files`", "add `rotate_size`"]),
        ("tx_pcap=a,rotate_size=1MB,max_files=0", ["`max_files=0`", "from 1"]),
        ("tx_pcap=a,rotate_size=2GB,max_total_size=1GB", ["more than", "a fraction"]),
        ("tx_pcap=a,compression=gzip", ["`compression=gzip`", "zstd"]),
        ("rx_pcap=in.pcap,rotate_size=1MB", ["`rotate_size`", "add `tx_pcap`"]),
        ("tx_pcap=-,rotate_size=1MB", ["cannot rotate", "name a file"]),
        ("tx_pcap=a-%F.pcap,rotate_size=1MB", ["`strftime`", "leave them out"]),
        ("tx_pcap=disk,rotate_size=1MB", ["is a folder", "`disk/link.pcap`"]),
        ("tx_pcap=/dev/null,format=pcapng", ["only plain pcap", "editcap"]),
        ("tx_pcap=a.pcap,tx_pcap=./a.pcapng,rotate_size=1MB", ["would overwrite", "another file"]),
        (
            "rx_pcap=a-20200101T000000.000000Z.pcap,tx_pcap=a,rotate_size=1MB",
            ["one of its rotating files", "another name"],
        ),
    ] {
        folder.run(&format!("--vdev net_pcap0,{arguments}")).failed(2, &parts);
    }
    folder
        .run("--vdev net_pcap0,tx_pcap=missing/a,rotate_size=1MB")
        .failed(1, &["`missing/a`", "No such file"]);
    folder.write("main.toml", recorder(FROM_FILE, "tx_pcap = 'a', rotate_size = 'big'"));
    folder.pollmode("check main.toml").wait().failed(2, &["main.toml:2", "`rotate_size=big`"]);
}
