//! Changing a deployment under traffic.

use std::collections::BTreeSet;
use std::net::TcpListener;
use std::os::unix::fs::symlink;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};

use pollmode_testbed::frames::{numbered, sequence, serial};
use pollmode_testbed::network::{isolate, veth_with_queues};
use pollmode_testbed::{eventually, require};
use rustix::process::Signal;

use super::{Cables, METRICS, bridge};
use crate::process::Folder;

/// Runs `change` for each round, while frames go from cable 0 to cable 1. None may be lost or doubled, nor
/// overtake another of its `flows`. No more are under way than a queue holds, so that speed does not matter.
fn under_traffic(cables: &mut Cables, rounds: u32, flows: u32, mut change: impl FnMut(u32)) -> u64 {
    let (is_done, received) = (AtomicBool::new(false), AtomicU32::new(0));
    let carry = || {
        let (mut sent, mut next): (u32, Vec<_>) = (0, (0..flows).collect());
        while !is_done.load(Relaxed) || received.load(Relaxed) < sent {
            while !is_done.load(Relaxed) && sent - received.load(Relaxed) < 200 {
                cables.send(0, &[numbered(sent, 60)]);
                sent += 1;
            }
            for frame in cables.receive(1, usize::from(received.load(Relaxed) < sent)) {
                let expected = &mut next[(serial(&frame) % flows) as usize];
                assert_eq!(serial(&frame), *expected);
                *expected += flows;
                received.fetch_add(1, Relaxed);
            }
        }
    };
    std::thread::scope(|scope| {
        let traffic = scope.spawn(carry);
        let changes = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
            for round in 0..rounds {
                let before = received.load(Relaxed);
                eventually("traffic flows", || {
                    received.load(Relaxed) > before || traffic.is_finished()
                });
                change(round);
            }
        }));
        is_done.store(true, Relaxed);
        changes.unwrap();
    });
    received.into_inner().into()
}

/// The first rule would drop everything if it were ever there without the second.
fn rules(round: u32) -> String {
    let rule = |priority, item: &str, fate| {
        format!(
            "'group 1 priority {priority} ingress pattern eth / ipv4 / {item} / end actions {fate} / end'"
        )
    };
    let mut rules = vec![
        rule(2, "udp", "drop"),
        rule(1, &format!("udp dst spec {} dst last 3000", 2000 - round), "queue index 0"),
    ];
    rules.extend((0..round % 7).map(|nth| rule(0, &format!("tcp dst is {}", round + nth), "drop")));
    format!(
        "rules = [{}, {{ name = 'all', rule = 'ingress pattern eth / end actions count / jump group 1 / end' }}]",
        rules.join(", ")
    )
}

#[test]
fn a_hundred_reloads_of_the_rules_lose_and_reorder_nothing() {
    let mut cables = require!(Cables::new(&["left", "right"]));
    let folder = Folder::new();
    let running = folder.deploy(&bridge(&rules(100), "", ""));
    let carried = under_traffic(&mut cables, 100, 1, |round| {
        folder
            .reload(&bridge(&rules(round), "", ""))
            .printed(&["Reloaded:\n  port `left` has other rules\n"]);
    });
    let counts = [
        "/ports/0/rx/packets",
        "/ports/1/tx/packets",
        "/ports/0/rules/0/packets",
        "/reloads/applied",
        "/ports/0/starts",
    ];
    assert_eq!(counts.map(|pointer| folder.count(pointer)), [carried, carried, carried, 100, 1]);
    running.terminate();
}

#[test]
fn a_watched_file_is_reloaded_without_loss_however_it_is_replaced() {
    let mut cables = require!(Cables::new(&["left", "right"]));
    let folder = Folder::new();
    // The kubelet writes a new folder, and renames a link to that.
    let publish = |round: u32, text: &str| {
        std::fs::create_dir(folder.path(&round.to_string())).unwrap();
        folder.write(&format!("{round}/main.toml"), text);
        symlink(round.to_string(), folder.path("next")).unwrap();
        std::fs::rename(folder.path("next"), folder.path("data")).unwrap();
    };
    publish(100, &bridge(&rules(100), "", ""));
    symlink("data/main.toml", folder.path("main.toml")).unwrap();
    let running = folder.pollmode("run --watch main.toml").until_it_prints("Forwarding");
    let reloads = || ["applied", "refused"].map(|which| folder.count(&format!("/reloads/{which}")));
    let carried = under_traffic(&mut cables, 4, 1, |round| {
        let text = bridge(&rules(round), "", "");
        match round {
            1 => publish(round, "nonsense"),
            3 => folder.write("main.toml", text),
            _ => publish(round, &text),
        }
        let expected = [[1, 0], [1, 1], [2, 1], [3, 1]][round as usize];
        eventually("it has tried the file", || reloads() == expected);
    });
    assert_eq!((folder.count("/ports/1/tx/packets"), reloads()), (carried, [3, 1]));
    assert_eq!(running.terminate().stderr.matches("has other rules").count(), 3);
}

#[test]
fn modes_macs_workers_and_other_ports_change_without_loss() {
    let mut cables = require!(Cables::new(&["left", "right", "third"]));
    let (folder, cpus) = (Folder::new(), pollmode::allowed_cpus());
    let third = |keys| {
        format!(
            "[ports.third]\ndriver = 'af_packet'\niface = 'third'\n{keys}\n[[forward]]\nfrom = 'third'\nto = 'right'"
        )
    };
    let steps = [
        (bridge("queues = 2", "", "mode = 'macswap'"), "modes have changed in place"),
        (
            bridge("queues = 2\nmac = '02:bb:00:00:00:02'\npromiscuous = false", "", ""),
            "port `left` has changed in place",
        ),
        (bridge("queues = 2", "", &third("")), "port `third` is new"),
        (
            bridge("queues = 2", "", &third("queues = 8\nrx_depth = 4096")),
            "port `third` has restarted",
        ),
        (
            format!(
                "workers.cpus = {cpus:?}\nworkers.idle = 'poll'\n{}",
                bridge("queues = 2", "", &third("framecnt = 64"))
            ),
            "the workers have restarted",
        ),
        (bridge("queues = 2", "", ""), "port `third` is closed"),
        (bridge("queues = 2", "", ""), "nothing has changed"),
    ];
    let running = folder.deploy(&steps[6].0);
    let carried = under_traffic(&mut cables, 21, 251, |round| {
        let (text, expected) = &steps[round as usize % steps.len()];
        folder.reload(text).printed(&[expected]);
    });
    assert_eq!(
        ["/ports/0/starts", "/ports/1/starts", "/forwards/0/sent"]
            .map(|pointer| folder.count(pointer)),
        [1, 1, carried]
    );

    folder.reload(&steps[0].0).printed(&[]);
    let frame = numbered(0, 60);
    cables.send(0, std::slice::from_ref(&frame));
    assert_eq!(cables.receive(1, 1), [[&frame[6..12], &frame[..6], &frame[12..]].concat()]);
    running.terminate();
}

#[test]
fn a_new_rss_table_is_followed_in_place_on_sighup() {
    let mut cables = require!(Cables::new(&["left", "right"]));
    let (folder, text) =
        (Folder::new(), |table| bridge(&format!("queues = 2\nrss.table = [{table}]"), "", ""));
    let mut running = folder.deploy(&text(0));
    for queue in [0, 1] {
        folder.write("main.toml", text(queue));
        running.signal(Signal::HUP);
        running = running.until_it_logs(["nothing has changed", "has changed in place"][queue]);
        cables.send(0, &sequence(100, 60));
        cables.receive(1, 100);
        assert_eq!(folder.count(&format!("/ports/0/rx_queues/{queue}/packets")), 100);
    }
    assert_eq!(folder.count("/ports/0/starts"), 1);
}

#[test]
fn a_refused_reload_leaves_the_old_configuration_running() {
    let mut cables = require!(Cables::new(&["left", "right", "third"]));
    let (folder, taken) = (Folder::new(), TcpListener::bind("127.0.0.1:0").unwrap());
    let more = |port: &str| {
        format!("[ports.more]\n{port}\n[[forward]]\nfrom = 'more'\nto = 'more'{METRICS}")
    };
    let third = more("driver = 'af_packet'\niface = 'third'");
    let good = bridge("", "", &third);
    let running = folder.deploy(&good);
    let harmless = "rules = ['ingress pattern eth / ipv6 / end actions count / drop / end']";
    let late = "[ports.late]\ndriver = 'pcap'\ntx_pcap = '/dev/full'\n[[forward]]\nmode = 'txonly'\nto = 'late'\n";
    let errors = [
        (good.replace("bidirectional", "bidirectionl"), 2, "did you mean `bidirectional`"),
        (
            good.replace("127.0.0.1:0", &taken.local_addr().unwrap().to_string()),
            1,
            "cannot listen for metrics",
        ),
        (bridge(harmless, "", &third).replace("iface = 'right'", "iface = 'absent'"), 1, "absent"),
        (bridge(harmless, "", &more("driver = 'pcap'\nrx_pcap = 'absent.pcap'")), 1, "absent.pcap"),
        // These fail only after another port has restarted with another device.
        (
            format!(
                "require = ['device_rules']\n{}",
                bridge(harmless, "", &more("driver = 'ring'\nqueues = 2"))
            ),
            1,
            "would run in software",
        ),
        (bridge(harmless, "", &format!("{late}{}", more("driver = 'ring'"))), 1, "/dev/full"),
    ];
    under_traffic(&mut cables, 6, 1, |round| {
        let (text, status, expected) = &errors[round as usize];
        folder.reload(text).failed(*status, &["not reloaded", expected]);
        let stats = folder.stats();
        assert!(stats["reloads"]["last_error"].as_str().unwrap().contains(expected));
        assert_eq!(
            (&stats["ports"][0]["rules_in_software"], &stats["ports"][2]["driver"]),
            (&0.into(), &"af_packet".into())
        );
    });
    cables.send(2, &sequence(10, 60));
    assert_eq!(cables.receive(2, 10), sequence(10, 60));
    assert_eq!(
        [
            running.metric("last_reload_successful"),
            running.metric("reloads_total{result=\"refused\"}")
        ],
        [0, 6]
    );
    folder.reload(&good.replace(METRICS, "")).printed(&["metrics"]);
    assert!(
        std::net::TcpStream::connect(running.metrics_address()).is_err()
            && folder.stats()["reloads"]["last_error"].is_null()
    );
    running.terminate();
}

#[test]
fn an_undone_change_keeps_what_a_file_has_been_sent() {
    let mut cables = require!(Cables::new(&["left"]));
    let text = |file, head| {
        format!("{head}\nports.left = {{ driver = 'af_packet', iface = 'left', rules = ['ingress pattern eth / end actions count / end'] }}
            ports.out = {{ driver = 'pcap', tx_pcap = '{file}' }}\nforward = [{{ from = 'left', to = 'out' }}]")
    };
    let (folder, sent) = (Folder::new(), sequence(30, 60));
    let running = folder.deploy(&text("a.pcap", ""));
    for (nth, (head, status)) in
        [("require = ['device_rules']", 1), ("", 0), ("", 0)].into_iter().enumerate()
    {
        cables.send(0, &sent[10 * nth..][..10]);
        eventually("they are written", || {
            folder.count("/ports/1/tx/packets") == 10 * (nth as u64 + 1)
        });
        assert_eq!(folder.reload(&text("b.pcap", head)).status, status);
    }
    running.terminate();
    assert_eq!([folder.frames("a.pcap"), folder.frames("b.pcap")], [&sent[..20], &sent[20..]]);
}

#[test]
fn a_device_that_cannot_be_opened_is_found_before_anything_changes() {
    let mut cables = require!(Cables::new(&["left", "right"]));
    let (folder, rule) = (Folder::new(), |actions| {
        format!("rules = ['ingress pattern eth / end actions {actions} / end']")
    });
    let _running = folder.deploy(&bridge(&rule("count"), "", ""));
    let wrong = bridge(&(rule("drop") + "\nrx_depth = 64"), "", "")
        .replace("iface = 'right'", "iface = 'absent'");
    let carried =
        under_traffic(&mut cables, 10, 1, |_| drop(folder.reload(&wrong).failed(1, &["absent"])));
    assert_eq!(
        ["/ports/0/rules/0/packets", "/ports/0/starts"].map(|pointer| folder.count(pointer)),
        [carried, 1]
    );
}

#[test]
fn ports_follow_their_interfaces_through_any_renaming() {
    let mut cables = require!(Cables::new(&["left", "right", "third"]));
    let text = |names: &[&str]| {
        let port = |(name, interface)| {
            format!("ports.{name} = {{ driver = 'af_packet', iface = '{interface}' }}\n")
        };
        let ports: String = names.iter().zip(["left", "right", "third"]).map(port).collect();
        format!(
            "{ports}forward = [{{ from = '{}', to = '{}', bidirectional = true }}",
            names[0], names[1]
        ) + &names
            .get(2)
            .map_or("]".to_owned(), |name| format!(", {{ from = '{name}', to = '{name}' }}]"))
    };
    let steps = [&["b", "a"][..], &["c", "a", "b"], &["b", "c"], &["a", "b"]];
    let folder = Folder::new();
    let _running = folder.deploy(&text(steps[3]));
    under_traffic(&mut cables, 8, 1, |round| {
        drop(folder.reload(&text(steps[round as usize % 4])).printed(&[]));
    });
    assert_eq!([folder.count("/ports/0/starts"), folder.count("/ports/1/starts")], [1, 1]);
}

#[test]
fn full_outputs_that_a_reload_adds_do_not_starve_the_others() {
    let mut cables = require!(Cables::new(&["left", "right"]));
    let text = |rings: usize| {
        let names: Vec<_> = (0..rings).map(|nth| format!("ring{nth}")).collect();
        let ports: String =
            names.iter().flat_map(|name| ["ports.", name, ".driver = 'ring'\n"]).collect();
        let interfaces = "ports.left = { driver = 'af_packet', iface = 'left' }\nports.right = { driver = 'af_packet', iface = 'right' }";
        format!(
            "{ports}{interfaces}\nforward = [{{ from = 'left', to = {:?} }}]",
            [&names[..], &["right".to_owned()]].concat()
        )
    };
    let folder = Folder::new();
    let _running = folder.deploy(&text(0));
    for (rings, starts) in [(2, 1), (12, 2)] {
        folder.reload(&text(rings)).printed(&[]);
        let left = |key| folder.count(&format!("/ports/{rings}/{key}"));
        let before = left("rx/packets");
        for round in 1..=50 {
            cables.send(0, &sequence(500, 60));
            eventually("all are received", || left("rx/packets") == before + 500 * round);
        }
        assert_eq!([left("starts"), left("rx/alloc_failures")], [starts, 0]);
    }
}

#[test]
fn a_reload_overwrites_no_running_file_and_sends_no_first_packets_again() {
    let text = |keys, name| {
        format!(
            "app.tx_first = true\nports.out = {{ driver = 'pcap', tx_pcap = 'out.pcap'{keys} }}\nforward = [{{ name = 'f', from = 'in', to = 'out' }}]\nports.in = {{ driver = 'ring' }}\nworkers.idle = '{name}'"
        )
    };
    let folder = Folder::new();
    let running = folder.deploy(&text("", "sleep"));
    folder
        .reload(&text(", snaplen = 60", "sleep"))
        .failed(2, &["would overwrite", "being written"]);
    folder.reload(&text("", "poll")).printed(&["the workers have restarted"]);
    running.terminate();
    assert_eq!(folder.frames("out.pcap").len(), 32);
}

#[test]
fn an_xdp_port_gives_up_the_queues_that_a_new_one_names_and_takes_them_back() {
    require!(isolate());
    veth_with_queues("a", "b", 4);
    let file = |names: &[&str], more: &str| {
        let forwards: Vec<_> =
            names.iter().map(|name| format!("{{ from = '{name}', to = '{name}' }}")).collect();
        format!(
            "ports.x = {{ driver = 'af_xdp', iface = 'a' }}\n{more}\nforward = [{}]",
            forwards.join(",")
        )
    };
    let (folder, alone) = (Folder::new(), file(&["x"], ""));
    let running = folder.deploy(&alone);
    let maps = || std::fs::read_to_string(format!("/proc/{}/maps", running.id())).unwrap();
    let sockets = || {
        maps()
            .lines()
            .filter_map(|line| line.split_once("socket:"))
            .map(|(_, inode)| inode)
            .collect::<BTreeSet<_>>()
            .len()
    };
    assert_eq!(sockets(), 4);
    let shared = file(&["x", "y"], "ports.y = { driver = 'af_xdp', iface = 'a', start_queue = 2 }");
    folder.reload(&shared).printed(&["Reloaded"]);
    eventually("they have three queues", || sockets() == 3);
    folder.reload(&alone).printed(&["Reloaded"]);
    eventually("it has all again", || sockets() == 4);
}

#[test]
fn memory_follows_the_file() {
    let text = |buffers, more| {
        format!(
            "memory = {{ buffers = {buffers}, hugepages = false }}\nports.a.driver = 'ring'\n{more}"
        )
    };
    let alone = "forward = [{ from = 'a', to = 'a' }]";
    let folder = Folder::new();
    let running = folder.deploy(&text(500, alone));
    let resident = || running.memory_kib("VmRSS:") >> 10;
    folder.reload(&text(90_000, "ports.b = { driver = 'ring', queues = 16 }\nforward = [{ from = 'b', to = 'a', bidirectional = true }]")).printed(&[]);
    assert!(folder.count("/pools/0/buffers") == 90_000 && resident() > 180);
    folder.reload(&text(500, alone)).printed(&[]);
    assert!(resident() < 100, "{} MiB", resident());
}

#[test]
fn a_rule_that_sends_to_a_port_comes_and_goes_without_loss() {
    let mut cables = require!(Cables::new(&["left", "right"]));
    let folder = Folder::new();
    let rules = ["rules = ['ingress pattern eth / end actions port_id id right / end']", ""];
    let running = folder.deploy(&bridge("", "", ""));
    let carried = under_traffic(&mut cables, 20, 1, |round| {
        folder.reload(&bridge(rules[round as usize % 2], "", "")).printed(&["has other rules"]);
    });
    let counts = ["/ports/0/rx/packets", "/ports/1/tx/packets"];
    assert_eq!(counts.map(|pointer| folder.count(pointer)), [carried; 2]);
    assert!(folder.count("/forwards/0/sent") < carried, "the rule sent nothing");
    running.terminate();
}
