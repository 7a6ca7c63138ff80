//! The memory that `check` prints, against what the kernel says of the running process.

use std::fmt::Write;

use pollmode_testbed::frames::sequence;
use pollmode_testbed::host::{program, run};
use pollmode_testbed::network::{isolate, veth};
use pollmode_testbed::{eventually, require};

use super::bridge;
use crate::process::{Folder, POLLMODE, Running};

fn one_port(keys: &str) -> String {
    format!("[ports.a]\n{keys}\n[[forward]]\nfrom = 'a'\nto = 'a'\n")
}

fn with_ordinary_pages(text: &str) -> String {
    format!("{text}[memory]\nhugepages = false\n")
}

fn printed_mib(folder: &Folder, text: &str) -> f64 {
    folder.write("main.toml", with_ordinary_pages(text));
    folder.pollmode("check main.toml").wait().printed(&[]).last("Memory:") as f64
}

/// Its resident memory, less the pages of files: a test build has several times the code of a release.
fn resident_mib(running: &Running) -> f64 {
    let mappings = std::fs::read_to_string(format!("/proc/{}/smaps", running.id())).unwrap();
    let (mut is_code, mut kib) = (false, 0.0);
    for line in mappings.lines() {
        match *line.split_whitespace().collect::<Vec<_>>() {
            ["Rss:", size, _] if !is_code => kib += size.parse::<f64>().unwrap(),
            [range, ..] if range.contains('-') => {
                is_code = line.ends_with(POLLMODE) || line.contains(".so");
            }
            _ => {}
        }
    }
    kib / 1024.0
}

/// The figure includes about 6 MiB of code, and buffers that only traffic touches.
#[track_caller]
fn takes_what_is_printed(folder: &Folder, text: &str) -> f64 {
    let printed = printed_mib(folder, text);
    let running = folder.pollmode("run main.toml").until_it_prints("Forwarding");
    eventually("the links are up", || folder.stats()["ports"][0]["link_up"] == true);
    let resident = resident_mib(&running);
    assert!(
        (0.9 * printed - 10.0..=printed).contains(&resident),
        "{printed} MiB were printed, and {resident} are taken:\n{}",
        running.stdout()
    );
    printed
}

#[test]
fn packet_rings_are_counted_by_the_mtu_of_the_port_or_of_its_interface() {
    require!(isolate());
    let folder = Folder::new();
    for name in ["left", "right"] {
        veth(name, &format!("{name}-far"));
        run(&format!("ip link set {name} mtu 9000"));
    }
    let deep = "rx_depth = 16384";
    assert!(takes_what_is_printed(&folder, &bridge(deep, deep, "")) > 540.0);
    for keys in [
        "driver = 'af_packet'\niface = 'left'\nmtu = 1500\nqueues = 4\ntx_depth = 8192",
        "driver = 'af_packet'\niface = 'left'\nframesz = 4096\nframecnt = 8192",
        "driver = 'pcap'\niface = 'left'\nrx_depth = 4096",
    ] {
        takes_what_is_printed(&folder, &one_port(keys));
    }
}

#[test]
fn the_other_ports_of_the_kernel_are_counted() {
    require!(isolate());
    veth("near", "far");
    for keys in [
        "driver = 'af_xdp'\niface = 'near'\nrx_depth = 32768",
        "driver = 'tap'\nqueues = 16",
        "driver = 'vdev_netvsc'\niface = 'near'\nforce = true\nqueues = 4\ntx_depth = 4096",
    ] {
        takes_what_is_printed(&Folder::new(), &one_port(keys));
    }
}

#[test]
fn rings_that_are_shared_with_a_peer_are_counted() {
    let (folder, socket) = (Folder::new(), pollmode_testbed::network::socket_name());
    let path = folder.path("vhost").display().to_string();
    let _peer = folder
        .spawn(&format!(
            "--vdev net_memif0,role=server,socket={socket} --vdev net_vhost0,iface={path} -- --disable-link-check -i"
        ))
        .until_it_prints("testpmd>");
    for keys in [
        format!("driver = 'memif'\nsocket = '{socket}'\nrsize = 14"),
        format!("driver = 'memif'\nsocket = '{socket}'\nrsize = 14\nzero_copy = true"),
        format!("driver = 'virtio_user'\npath = '{path}'\nqueue_size = 32768"),
    ] {
        takes_what_is_printed(&folder, &one_port(&keys));
    }
    for keys in ["driver = 'memif'\nrole = 'server'", "driver = 'vhost'\niface = 'other'"] {
        folder.write("main.toml", one_port(keys));
        folder.pollmode("check main.toml").wait().printed(&["besides what its peer shares"]);
    }
}

#[test]
fn software_queues_replayed_files_and_rules_are_counted() {
    let folder = Folder::with_input(&sequence(10_000, 1500));
    let mut rules = String::new();
    for port in 0..20_000 {
        write!(rules, "'ingress pattern udp dst is {port} / end actions count / drop / end',")
            .unwrap();
    }
    for keys in [
        "driver = 'null'\nno_rx = true",
        "driver = 'ring'\nqueues = 256\nrx_depth = 16\ntx_depth = 16",
        "driver = 'pcap'\nrx_pcap = 'in.pcap'\ninfinite_rx = true\ntx_pcap = '/dev/null'",
        &format!("driver = 'ring'\nrules = [{rules}]"),
    ] {
        takes_what_is_printed(&folder, &one_port(keys));
    }
}

#[test]
fn a_preloaded_capture_is_counted_and_a_host_that_cannot_spare_it_streams() {
    require!(program("prlimit").and(program("gzip")));
    let folder = Folder::with_input(&sequence(2000, 1500));
    let lap = std::fs::read(folder.path("in.pcap")).unwrap();
    folder.write("in.pcap", lap.repeat(60));
    let looped = |keys: &str| {
        one_port(&format!("driver = 'pcap'\ninfinite_rx = true\ntx_pcap = '/dev/null'\n{keys}"))
    };
    let streamed =
        takes_what_is_printed(&folder, &looped("rx_pcap = 'in.pcap'\npreload_mib = 100"));
    let preloaded = takes_what_is_printed(&folder, &looped("rx_pcap = 'in.pcap'"));
    // Each of the 120,000 frames takes 24 cache lines, a length and a time.
    assert!((176.0..=178.0).contains(&(preloaded - streamed)), "{preloaded}, {streamed}");

    let capped = format!("--as={} {POLLMODE} run main.toml", 400 << 20);
    let running = folder.spawn_program("prlimit", &capped).until_it_prints("Forwarding");
    eventually("it loops", || folder.stats()["ports"][0]["rx"]["packets"].as_u64() > Some(130_000));
    assert!(resident_mib(&running) < streamed);
    drop(running);

    folder.write("lap.pcap", lap);
    run(&format!("gzip -1 {}", folder.path("lap.pcap").display()));
    folder.write("main.toml", looped("rx_pcap = 'lap.pcap.gz'"));
    folder.pollmode("check main.toml").wait().printed(&["2.9 MiB for", "which a preloads"]);
}

#[test]
fn rings_that_do_not_fit_are_refused_before_the_kernel_makes_any() {
    require!(isolate().and(program("prlimit")));
    veth("near", "far");
    let folder = Folder::new();
    folder.write(
        "main.toml",
        one_port("driver = 'af_packet'\niface = 'near'\nqueues = 4\nrx_depth = 65536\nmtu = 9000"),
    );
    let capped =
        folder.spawn_program("prlimit", &format!("--as={} {POLLMODE} run main.toml", 1 << 30));
    capped.wait().failed(1, &["the queues need 41", "MiB are available"]);
}
