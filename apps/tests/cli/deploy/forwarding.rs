//! What a deployment does to packets.

use std::fs;

use pollmode_testbed::frames::{addressed, numbered, sequence, serial, tagged};
use pollmode_testbed::host::{program, run};
use pollmode_testbed::network::{Neighbour, isolate};
use pollmode_testbed::{capture, eventually, require};
use rustix::process::Signal;

use super::{Cables, METRICS, NULLS, bridge};
use crate::process::Folder;

#[test]
fn a_ten_line_bridge_carries_tcp_and_agrees_with_the_kernel() {
    require!(isolate().and(program("promtool")).and(program("ethtool")));
    run("ip link set lo up");
    let (left, right) = (Neighbour::new("left", 1), Neighbour::new("right", 2));
    let text = "metrics.listen = '127.0.0.1:0'
        ports.left = { driver = 'af_packet', iface = 'left' }
        [ports.right]
        driver = 'af_packet'
        iface = 'right'
        [[forward]]
        from = 'left'
        to = 'right'
        bidirectional = true";
    let (folder, offloads) = (Folder::new(), "ethtool -K eth0 tso off gso off");
    // The kernel counts an offloaded packet once, and what comes before the start is not ours.
    for neighbour in [&left, &right] {
        neighbour.inside(|| {
            ["ip -6 address flush dev eth0", "sysctl net.ipv6.conf.eth0.disable_ipv6=1", offloads]
                .map(run)
        });
    }
    let kernel = |name: &str| {
        let link: serde_json::Value =
            serde_json::from_str(&run(&format!("ip -json -stats link show {name}"))).unwrap();
        ["rx/packets", "tx/packets", "tx/bytes"].map(|count| {
            link[0]["stats64"].pointer(&format!("/{count}")).unwrap().as_u64().unwrap()
        })
    };
    let before = ["left", "right"].map(kernel);
    let running = folder.deploy(text);
    left.copy_to(&right, "192.0.2.2", 16 << 20);
    right.copy_to(&left, "192.0.2.1", 4 << 20);

    for (name, before) in ["left", "right"].into_iter().zip(before) {
        let ours =
            |metric| running.metric(&format!("{metric}_total{{port=\"{name}\",queue=\"0\"}}"));
        let missed =
            || running.metric(&format!("rx_drops_total{{port=\"{name}\",reason=\"missed\"}}"));
        eventually("the counts agree", || {
            let theirs = kernel(name);
            [ours("rx_packets") + missed(), ours("tx_packets"), ours("tx_bytes")]
                == [0, 1, 2].map(|nth| theirs[nth] - before[nth])
        });
        assert!(ours("tx_bytes") > 4 << 20);
    }
    let mut promtool = folder.spawn_program("promtool", "check metrics");
    promtool.type_in(running.get("/metrics").1);
    promtool.close_stdin().wait().printed(&[]);
    running.terminate();
}

#[test]
fn several_inputs_feed_several_outputs_with_any_queue_counts() {
    let sent = sequence(6000, 100);
    for (spread, queues) in
        [("hash", [1, 1, 1]), ("hash", [3, 2, 5]), ("copy", [1, 1, 1]), ("copy", [4, 1, 2])]
    {
        let (folder, [first, second, out]) = (Folder::new(), queues);
        // Paths are relative to the file, not to the process.
        fs::create_dir(folder.path("job")).unwrap();
        capture::write(folder.path("job/a.pcap"), &sent[..3000]);
        capture::write(folder.path("job/b.pcap"), &sent[3000..]);
        let text = format!(
            "exit_on_eof = true
            ports.a = {{ driver = 'pcap', rx_pcap = 'a.pcap', queues = {first} }}
            ports.b = {{ driver = 'pcap', rx_pcap = ['b.pcap'], queues = {second} }}
            ports.x = {{ driver = 'pcap', tx_pcap = 'x.pcap', queues = {out} }}
            ports.y = {{ driver = 'pcap', tx_pcap = 'y.pcap' }}
            forward = [{{ from = ['a', 'b'], to = ['x', 'y'], spread = '{spread}' }}]
            workers.cpus = {:?}",
            pollmode::allowed_cpus()
        );
        folder.write("job/main.toml", text);
        folder.pollmode("run job/main.toml").wait().printed(&["a+b>x+y"]);
        let outputs = ["job/x.pcap", "job/y.pcap"].map(|name| folder.frames(name));
        for frames in &outputs {
            let mut last = std::collections::HashMap::new();
            let is_in_order = |serial: u32| {
                last.insert((serial % 251, serial / 3000), serial).is_none_or(|last| last < serial)
            };
            assert!(
                frames.len() > 2000 && frames.iter().map(|frame| serial(frame)).all(is_in_order)
            );
        }
        let sets = if spread == "copy" { outputs.to_vec() } else { vec![outputs.concat()] };
        for mut frames in sets {
            frames.sort_by_key(|frame| serial(frame));
            assert!(frames == sent, "{spread} {queues:?}");
        }
    }
}

#[test]
fn a_full_or_dead_output_loses_only_its_own_share() {
    let mut cables = require!(Cables::new(&["in", "good", "dead"]));
    let folder = Folder::new();
    let running = folder.deploy(&format!(
        "ports.in = {{ driver = 'af_packet', iface = 'in' }}
        ports.full = {{ driver = 'ring' }}
        ports.dead = {{ driver = 'af_packet', iface = 'dead' }}
        ports.disk = {{ driver = 'pcap', tx_pcap = 'out.pcap' }}
        ports.good = {{ driver = 'af_packet', iface = 'good' }}
        forward = [{{ from = 'in', to = ['full', 'dead', 'disk', 'good'], spread = 'copy' }}]{METRICS}"
    ));
    assert_eq!(running.get("/readyz").0, 200);
    run("ip link set dead down");
    let limit = rustix::process::Rlimit { current: Some(50_000), maximum: Some(50_000) };
    rustix::process::prlimit(
        rustix::process::Pid::from_raw(running.id().cast_signed()),
        rustix::process::Resource::Fsize,
        limit,
    )
    .unwrap();
    for frames in sequence(3000, 200).chunks(100) {
        cables.send(0, frames);
        assert!(cables.receive(1, 100) == frames);
    }
    let dropped = |port, reason| {
        running.metric(&format!("tx_drops_total{{port=\"{port}\",reason=\"{reason}\"}}"))
    };
    assert_eq!([dropped("full", "queue_full"), dropped("dead", "link_down")], [3000 - 1024, 3000]);
    eventually("the link's change is counted", || {
        running.metric("link_changes_total{port=\"dead\"}") == 1
    });
    eventually("the disk's failure is seen", || running.metric("port_failed{port=\"disk\"}") == 1);
    assert_eq!(
        (running.get("/readyz"), running.get("/healthz").0),
        ((503, "the link of port `dead` is down\n".to_owned()), 200)
    );
    running.signal(Signal::TERM);
    running.wait().failed(1, &["out.pcap"]);
}

#[test]
fn a_file_whose_output_can_never_drain_fails_the_run() {
    let folder = Folder::with_input(&sequence(5000, 60));
    let text = "exit_on_eof = true
        ports.in = { driver = 'pcap', rx_pcap = 'in.pcap', queues = 2 }
        ports.full = { driver = 'ring' }
        ports.out = { driver = 'pcap', tx_pcap = 'out.pcap' }
        forward = [{ from = 'in', to = ['out', 'full'], spread = 'copy' }]";
    folder.write("main.toml", text);
    folder.pollmode("run main.toml").wait().failed(1, &["no packet has moved", "of port 1"]);
}

#[test]
fn sigterm_drains_the_queues() {
    let mut cables = require!(Cables::new(&["left", "right"]));
    let folder = Folder::new();
    let running = folder.deploy(&format!(
        "workers.burst = 1\n{}",
        bridge("queues = 2\nrss.symmetric = true", "", "")
    ));
    running.signal(Signal::STOP);
    cables.send(0, &sequence(400, 60));
    running.signal(Signal::TERM);
    running.signal(Signal::CONT);
    assert!(!running.wait().printed(&[]).stdout.contains("stopped"));
    assert_eq!(cables.poll(1).len(), 400);
    // Endless traffic does not delay the exit.
    folder.deploy(NULLS).terminate();
}

#[test]
fn a_sleeping_worker_misses_no_wake_up() {
    let mut cables = require!(Cables::new(&["left", "right"]));
    let cpus = pollmode::allowed_cpus();
    for keys in ["", "queues = 3", "queues = 3\nrss.symmetric = true"] {
        let folder = Folder::new();
        let running = folder.deploy(&format!("workers.cpus = {cpus:?}\n{}", bridge(keys, "", "")));
        eventually("every worker sleeps", || {
            worker_states(running.id()).iter().all(|state| state == "S")
        });
        eventually("none wakes by itself", || {
            let before = worker_wakeups(running.id());
            std::thread::sleep(std::time::Duration::from_millis(20));
            worker_wakeups(running.id()) == before
        });
        for serial in 0..1500 {
            // Frames come one at a time, each at a different point while the worker is going to sleep.
            let (frame, start) = (numbered(serial, 60), std::time::Instant::now());
            while start.elapsed().as_micros() < u128::from(serial % 300) {}
            cables.send(0, std::slice::from_ref(&frame));
            assert_eq!(cables.receive(1, 1), [frame]);
        }
        running.terminate();
    }
    let folder = Folder::new();
    let running = folder.deploy(&format!("workers.idle = 'poll'\n{}", bridge("", "", "")));
    eventually("it has found nothing to do", || {
        folder.stats()["workers"][0]["seconds"].as_f64() > Some(0.1)
    });
    assert!((0..100).all(|_| worker_states(running.id()).iter().all(|state| state == "R")));
}

fn worker_wakeups(pid: u32) -> Vec<String> {
    let threads = fs::read_dir(format!("/proc/{pid}/task"))
        .unwrap()
        .filter_map(|task| fs::read_to_string(task.ok()?.path().join("status")).ok());
    let workers = threads.filter(|status| status.contains("pollmode-w"));
    workers
        .map(|status| status.split_once("voluntary_ctxt_switches").unwrap().1.to_owned())
        .collect()
}

fn worker_states(pid: u32) -> Vec<String> {
    let threads = fs::read_dir(format!("/proc/{pid}/task"))
        .unwrap()
        .filter_map(|task| fs::read_to_string(task.ok()?.path().join("stat")).ok());
    let states: Vec<_> = threads
        .filter(|stat| stat.contains("(pollmode-w"))
        .map(|stat| stat.split(' ').nth(2).unwrap().to_owned())
        .collect();
    if states.is_empty() { vec!["unnamed".to_owned()] } else { states }
}

#[test]
fn macs_vlans_isolation_and_the_rss_table_take_effect() {
    let frame = |serial, last, vlan| {
        tagged(&addressed(&numbered(serial, 60), [2, 0xab, 0, 0, 0, last]), 0x8100, vlan)
    };
    let sent = [frame(0, 1, 7), frame(1, 2, 7), frame(2, 3, 7), frame(3, 1, 8)];
    for (keys, first, second) in [
        (
            "mac = '02-AB-00-00-00-01'\nmacs = ['02:ab:00:00:00:02']\nvlans = [7]\nrss.table = [1]",
            &[][..],
            &sent[..2],
        ),
        (
            "isolated = true\nrules = ['ingress pattern eth / vlan vid is 8 / end actions queue index 0 / end']",
            &sent[3..],
            &[][..],
        ),
    ] {
        let folder = Folder::with_input(&sent);
        let port =
            "driver = 'pcap'\nrx_pcap = 'in.pcap'\ntx_pcap = ['0.pcap', '1.pcap']\nqueues = 2";
        folder.write("main.toml", format!("exit_on_eof = true\nforward = [{{ from = 'p', to = 'p' }}]\n[ports.p]\n{port}\n{keys}"));
        folder.pollmode("run main.toml").wait().printed(&["filtered"]);
        assert_eq!([folder.frames("0.pcap"), folder.frames("1.pcap")], [first, second]);
    }
}

#[test]
fn a_required_setting_has_no_fallback() {
    let folder = Folder::new();
    let rule = "rules = ['ingress pattern eth / end actions drop / end'] }";
    folder.write(
        "rules.toml",
        format!("require = ['device_rules']\n{}", NULLS.replacen(" }", &format!(", {rule}"), 1)),
    );
    folder
        .pollmode("run rules.toml")
        .wait()
        .failed(1, &["rule `0` of port `a` would run in software"]);
    folder.write("pages.toml", format!("require = ['hugepages']\nmemory.size = '500GiB'\n{NULLS}"));
    folder.pollmode("run pages.toml").wait().failed(1, &["vm.nr_hugepages"]);
}

#[test]
fn a_rule_sends_a_files_packets_to_a_port_by_name_and_their_loss_fails_the_run() {
    let sent = sequence(20_000, 100);
    let text = |target: &str, side: &str| {
        format!(
            "exit_on_eof = true
            ports.side = {{ {side} }}
            ports.out = {{ driver = 'pcap', tx_pcap = 'out.pcap' }}
            forward = [{{ from = 'in', to = 'out' }}]
            [ports.in]
            driver = 'pcap'
            rx_pcap = 'in.pcap'
            rules = ['ingress pattern eth / vlan / end actions of_pop_vlan / port_id id {target} / end']"
        )
    };
    let run = |text: &str| {
        let folder = Folder::new();
        let input = sent.iter().flat_map(|frame| [tagged(frame, 0x8100, 5), frame.clone()]);
        capture::write(folder.path("in.pcap"), &input.collect::<Vec<_>>());
        folder.write("main.toml", text);
        (folder.pollmode("run main.toml").wait(), folder)
    };
    let file = "driver = 'pcap', tx_pcap = 'side.pcap'";
    let (outcome, folder) = run(&text("side", file));
    outcome.printed(&[]);
    assert!(["side.pcap", "out.pcap"].iter().all(|file| capture::read(folder.path(file)) == sent));
    require!(isolate());
    pollmode_testbed::network::veth("narrow", "far");
    let narrow = "driver = 'af_packet', iface = 'narrow', mtu = 68";
    run(&text("side", narrow)).0.failed(1, &["could not send 20000", "oversize"]);
    run(&text("0", file)).0.failed(2, &["main.toml:8:", "a port's name"]);
}
