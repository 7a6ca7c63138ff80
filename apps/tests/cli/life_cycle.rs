//! Starting, running and ending.

use std::fs;
use std::time::Duration;

use pollmode_testbed::frames::sequence;
use pollmode_testbed::host::{program, root};
use pollmode_testbed::{eventually, require};
use rustix::process::Signal;

use crate::process::{FILE_TO_FILE, Folder, Running, TESTPMD};

const NULL_PORTS: &str = "--vdev net_null0 --vdev net_null1";

/// Waits until the process has taken over `signal`, which is the first thing that it does.
fn until_it_catches(running: &Running, signal: Signal) {
    eventually("the handler is in place", || {
        let status = fs::read_to_string(format!("/proc/{}/status", running.id())).unwrap();
        let caught = status.lines().find_map(|line| line.strip_prefix("SigCgt:")).unwrap();
        u64::from_str_radix(caught.trim(), 16).unwrap() >> (signal.as_raw() - 1) & 1 == 1
    });
}

#[test]
fn a_signal_at_any_moment_leaves_complete_files_and_totals() {
    let folder = Folder::with_input(&sequence(500, 300));
    for (moment, signal) in (0..24).zip([Signal::INT, Signal::TERM].into_iter().cycle()) {
        let running = folder.spawn(&format!(
            "{FILE_TO_FILE},infinite_rx=1 -- --rxq=2 --txq=2 --nb-cores=2 --json=stats.json"
        ));
        until_it_catches(&running, Signal::XFSZ);
        std::thread::sleep(Duration::from_micros(moment * moment * 60));
        running.signal(signal);
        let ended = running.wait().succeeded();
        let (written, stats) = (folder.frames("out.pcap").len() as u64, folder.json("stats.json"));
        assert_eq!(
            (ended.last("TX-packets:"), ended.last("RX-packets:"), &stats["tx"]["packets"]),
            (written, written, &written.into())
        );
    }
}

#[test]
fn other_signals_change_nothing_and_a_duplicate_counts_once() {
    let folder = Folder::new();
    let mut running = folder
        .spawn(&format!("{NULL_PORTS} -- --stats-period=1"))
        .close_stdin()
        .until_it_prints("Port statistics");
    for signal in [
        Signal::HUP,
        Signal::USR1,
        Signal::USR2,
        Signal::ALARM,
        Signal::WINCH,
        Signal::PIPE,
        Signal::CONT,
    ] {
        running.signal(signal);
    }
    eventually("the next display", || {
        running.has_ended() || running.stdout().matches("Port statistics").count() > 1
    });
    assert!(!running.has_ended(), "neither the signals nor the end of stdin may end it");
    // Stopped, so that the two come together, as they do from `timeout`.
    for signal in [Signal::STOP, Signal::INT, Signal::TERM, Signal::CONT] {
        running.signal(signal);
    }
    running.wait().succeeded();
}

#[test]
fn a_second_signal_ends_it_even_when_it_is_stuck() {
    let folder = Folder::new();
    // Opening a pipe that nobody reads never returns.
    pollmode_testbed::host::run(&format!("mkfifo {}", folder.path("stats.json").display()));
    let mut running = folder.spawn(&format!("{NULL_PORTS} -- --json=stats.json"));
    until_it_catches(&running, Signal::XFSZ);
    running.signal(Signal::TERM);
    std::thread::sleep(Duration::from_millis(300));
    assert!(!running.has_ended());
    eventually("it ends", || {
        running.signal(Signal::INT);
        running.has_ended()
    });
    assert_eq!(running.wait().status, 130);
}

#[test]
fn stdin_ends_a_run_only_if_nothing_else_was_asked_to() {
    let folder = Folder::new();
    folder.run(NULL_PORTS).succeeded();
    let mut running = folder.spawn(NULL_PORTS).until_it_prints("Press enter to exit");
    assert!(!running.has_ended());
    running.type_enter();
    running.wait().succeeded();

    folder.run(&format!("{NULL_PORTS} -- --duration=300ms --json=stats.json")).succeeded();
    assert!(folder.json("stats.json")["seconds"].as_f64().unwrap() >= 0.3);
}

#[test]
fn a_closed_stdout_neither_panics_nor_loses_packets() {
    let folder = Folder::with_input(&sequence(5000, 60));
    fs::write(folder.path("run.sh"), format!("{TESTPMD} {FILE_TO_FILE} -- --exit-on-eof | true\n{TESTPMD} {NULL_PORTS} -- --stats-period=1 | true")).unwrap();
    let ended = folder.spawn_program("sh", "run.sh").wait();
    assert!(!ended.stderr.contains("panic") && folder.frames("out.pcap").len() == 5000);
}

#[test]
fn periodic_statistics_have_the_layout_and_the_rates_that_scripts_expect() {
    let folder = Folder::new();
    let running = folder.spawn("--vdev net_null0,size=100 --vdev net_null1,size=100 -- --stats-period 1 --record-core-cycles --record-burst-stats");
    eventually("two displays", || running.stdout().matches("Tx-bps").count() >= 4);
    let ended = running.interrupt();
    let block = "\nPort statistics ====================================\n  ######################## NIC statistics for port 0  ########################\n  RX-packets: ";
    assert!(
        ended.stdout.contains(block)
            && ended.stdout.contains("\n  Rx-pps:            0          Rx-bps:            0\n")
    );
    assert!(
        ended.stdout.contains("100% of 32 pkts]")
            && ended.stdout.contains("CPU cycles/packet=")
            && !ended.stdout.contains('\x1b')
    );

    let (pps, bps, packets) =
        (ended.all("Rx-pps:")[2], ended.all("Rx-bps:")[2], ended.all("RX-packets:"));
    assert!(
        pps > 0 && (bps / 800).abs_diff(pps) <= 1000,
        "bits are 8 times bytes, with no framing: {pps} and {bps}"
    );
    let [.., first, second, total] = packets[..] else { panic!() };
    assert_eq!((first + second, ended.last("TX-packets:")), (total, total));
}

#[test]
fn the_json_report_keeps_its_keys_and_agrees_with_the_text() {
    let folder = Folder::with_input(&sequence(10, 100));
    fs::write(folder.path("stats.json"), "x".repeat(100_000)).unwrap();
    folder.forward(FILE_TO_FILE, "--json stats.json");
    let report = folder.json("stats.json");
    let keys = |value: &serde_json::Value| {
        value.as_object().unwrap().keys().cloned().collect::<Vec<_>>().join(" ")
    };
    assert_eq!(keys(&report), "error mode ports rx seconds streams tx version");
    assert_eq!(keys(&report["ports"][0]), "driver extra id mac name rx rx_queues tx tx_queues");
    assert_eq!(keys(&report["streams"][0]), "consumed dropped generated lcore received rx sent tx");
    assert_eq!(keys(&report["tx"]), "alloc_failures bytes dropped drops packets");
    assert_eq!(
        (
            &report["version"],
            &report["rx"]["packets"],
            &report["ports"][0]["tx_queues"][0]["bytes"]
        ),
        (&1.into(), &10.into(), &1000.into())
    );
}

#[test]
fn the_flags_that_scripts_paste_are_accepted() {
    let (folder, cpu) = (Folder::new(), pollmode::allowed_cpus()[0]);
    let eal = "-n4 -m 256 --socket-mem 1024,0 --file-prefix=x --in-memory --no-pci -b 0000:03:00.0 -v -d librte_net_null.so \
               --single-file-segments --huge-dir /mnt/huge --proc-type auto --no-shconf --no-telemetry --iova-mode=va \
               --log-level=lib.eal,8 --log-level pmd.*:debug --numa-mem=1 --vd=eth_null0 --vdev net_null";
    let app = "-a --forward=mac --forward-mode rxonly --nb-c 1 --rxd=1024 --txd 1024 --mbcache=0 --mbuf-size=4096 --burst=0 --rxfreet=64 \
               --rss-ip --disable-rss --no-flush-rx --no-mlockall --numa --tx-offloads=0x8000 --enable-scatter --txonly \
               --disable-link-check --no-lsc-interrupt --portmask=0xff --txq=0";
    for lcores in [
        format!("-l {cpu}"),
        format!("-c {:x}", 1_u128 << cpu),
        format!("--lcores=0@{cpu},1@{cpu} --master-lcore 1"),
        format!("-l {cpu} -R"),
    ] {
        let ended = folder.run(&format!("{lcores} {eal} -- {app}")).succeeded();
        assert!(ended.stdout.contains("rxonly packet forwarding - ports=2 - cores=1 - streams=2"));
    }
    let unstarted = folder
        .run(&format!("{NULL_PORTS} -- --disable-device-start"))
        .failed(0, &["Not all ports were started"]);
    assert!(!unstarted.stdout.contains("packet forwarding"));
    let help = folder.pollmode("testpmd --no-pci -- --help").wait();
    assert!(
        help.status == 0
            && ["--vdev", "--forward-mode", "fanout_mode=hash|lb"]
                .iter()
                .all(|part| help.stdout.contains(part))
    );
}

#[test]
fn two_instances_run_on_one_cpu_without_root_or_a_core_list() {
    require!(root().and(program("setpriv")).and(program("taskset")));
    let (folder, cpu) = (Folder::new(), *pollmode::allowed_cpus().last().unwrap());
    folder.copy_program(TESTPMD, "testpmd");
    fs::set_permissions(folder.path(""), std::os::unix::fs::PermissionsExt::from_mode(0o755))
        .unwrap();
    let arguments = format!(
        "--reuid=65534 --regid=65534 --clear-groups taskset -c {cpu} ./testpmd {NULL_PORTS} -- --duration=300ms --nb-cores=2"
    );
    for running in [0, 1].map(|_| folder.spawn_program("setpriv", &arguments)) {
        let ended = running.wait().succeeded();
        assert!(
            ended.stdout.contains("cores=2")
                && ended.all("TX-packets:").iter().all(|&packets| packets > 0)
        );
    }
}

#[test]
fn too_few_hugepages_fall_back_to_ordinary_pages_with_a_message() {
    let meminfo = fs::read_to_string("/proc/meminfo").unwrap();
    let total = meminfo.lines().find_map(|line| {
        line.strip_prefix("Hugetlb:")?.trim().strip_suffix(" kB")?.parse::<u64>().ok()
    });
    let buffers = total.unwrap_or(0) / 64 + 1000;
    let ended = Folder::new()
        .run(&format!("{NULL_PORTS} -- --mbuf-size=65535 --total-num-mbufs={buffers}"))
        .succeeded();
    assert!(ended.stdout.contains("KiB of ordinary pages"));
    ended.failed(0, &["uses ordinary pages", "vm.nr_hugepages"]);
}
