//! Everything in `configs/`.

use std::fs;

use pollmode_testbed::frames::{self, Frame, numbered, sequence, serial};
use pollmode_testbed::host::program;
use pollmode_testbed::network::{Neighbour, isolate};
use pollmode_testbed::test_port::TestPort;
use pollmode_testbed::{eventually, require};

use super::{CONFIGS, Cables};
use crate::process::{Folder, POLLMODE, Running};

pub(super) fn start(folder: &Folder, example: &str, variables: &str) -> Running {
    fs::copy(format!("{CONFIGS}/{example}.toml"), folder.path("main.toml")).unwrap();
    folder
        .spawn_program("env", &format!("{variables} {POLLMODE} run main.toml"))
        .until_it_prints("Forwarding")
}

fn tcp_to(port: u16) -> Frame {
    let mut frame = Vec::new();
    frames::ethernet()
        .ipv4([10, 0, 0, 1], [10, 0, 0, 2], 64)
        .tcp(5000, port, 0, 100)
        .write(&mut frame, &[0; 10])
        .unwrap();
    frame
}

#[test]
fn the_schema_is_current_and_another_validator_agrees_with_it() {
    const VALIDATE: &str = "import json, sys, tomllib, jsonschema
schema = json.load(open(sys.argv[1]))
jsonschema.Draft7Validator.check_schema(schema)
jsonschema.validate(tomllib.loads(sys.stdin.read()), schema)";
    let folder = Folder::new();
    let schema = folder.pollmode("check --schema").wait().printed(&[]).stdout;
    assert!(
        schema == fs::read_to_string(format!("{CONFIGS}/schema.json")).unwrap(),
        "run `pollmode check --schema >configs/schema.json`"
    );
    require!(program("/usr/bin/jsonschema"));
    folder.write("validate.py", VALIDATE);
    let status = |text: &str| {
        let mut python =
            folder.spawn_program("/usr/bin/python3", &format!("validate.py {CONFIGS}/schema.json"));
        python.type_in(text);
        python.close_stdin().wait().status
    };
    let examples = [
        "bridge",
        "bonded-uplink",
        "capture-splitter",
        "connectx-rss",
        "container-uplink",
        "guest-uplink",
        "rdma-link",
        "rotating-recorder",
        "sensor-balancer",
        "tap-aggregator",
    ];
    let texts = examples.map(|name| fs::read_to_string(format!("{CONFIGS}/{name}.toml")).unwrap());
    assert_eq!(texts.each_ref().map(|text| status(text)), examples.map(|_| 0));
    assert_eq!(
        [("iface", "ifcae"), ("= true", "= 1"), ("af_packet", "pcap2")]
            .map(|(from, to)| status(&texts[0].replace(from, to))),
        [1; 3]
    );
    let all = fs::read_dir(CONFIGS)
        .unwrap()
        .filter(|file| file.as_ref().unwrap().path().extension().unwrap() == "toml");
    assert_eq!(all.count(), examples.len(), "each example needs a test here");
}

#[test]
fn the_manual_has_every_key() {
    fn keys(schema: &serde_json::Value) -> Vec<&String> {
        let own = schema["properties"].as_object().into_iter().flat_map(serde_json::Map::keys);
        let objects = schema
            .as_object()
            .into_iter()
            .flatten()
            .filter(|(key, _)| *key != "allOf")
            .map(|(_, value)| value);
        own.chain(objects.chain(schema.as_array().into_iter().flatten()).flat_map(keys)).collect()
    }
    let manual = fs::read_to_string(format!("{CONFIGS}/../docs/config.md")).unwrap();
    let schema =
        serde_json::from_slice(&fs::read(format!("{CONFIGS}/schema.json")).unwrap()).unwrap();
    assert!(keys(&schema).len() > 40);
    for key in keys(&schema) {
        assert!(
            [format!("`{key}`"), format!("[{key}]"), format!("[{key}.")]
                .iter()
                .any(|form| manual.contains(form)),
            "{key}"
        );
    }
}

#[test]
fn the_bridge_carries_tcp_with_offloads_on() {
    require!(isolate());
    let (left, right, folder) =
        (Neighbour::new("eth1", 1), Neighbour::new("other", 2), Folder::new());
    let running = start(&folder, "bridge", "RIGHT=other");
    left.copy_to(&right, "192.0.2.2", 16 << 20);
    right.copy_to(&left, "2001:db8::1", 4 << 20);
    running.terminate();
}

#[test]
fn the_uplink_gives_the_container_its_port_and_no_other() {
    let (mut cables, folder) = (require!(Cables::new(&["eth1"])), Folder::new());
    let running = start(&folder, "container-uplink", "SOCKET=memif.sock");
    let mut app = TestPort::new(&format!(
        "net_memif,socket-abstract=no,socket={}",
        folder.path("memif.sock").display()
    ));
    app.send(0, &[tcp_to(80)]);
    assert!(cables.receive(0, 1) == [tcp_to(80)]);
    cables.send(0, &[tcp_to(22), numbered(1, 60)]);
    assert!(app.receive(1) == [numbered(1, 60)]);
    assert_eq!(folder.count("/ports/0/rx/packets"), 1);
    running.terminate();
}

#[test]
fn the_guest_reaches_the_host_and_a_front_end_from_a_file_wakes_for_it() {
    require!(isolate());
    let (folder, guest) = (Folder::new(), Folder::new());
    let running = start(&folder, "guest-uplink", "SOCKET=vm0.sock");
    let reflector = guest.deploy(&format!(
        "ports.card = {{ driver = 'virtio_user', path = '{}', packed_vq = true }}
         forward = [{{ from = 'card', to = 'card' }}]
         workers = {{ idle = 'sleep' }}",
        folder.path("vm0.sock").display()
    ));
    let mut kernel = TestPort::new("net_af_packet,iface=vm0");
    eventually("the guest is there", || folder.count("/ports/0/extra/connections") == 1);
    kernel.until_link(true);
    kernel.expect_echo(&sequence(10, 60), 1);
    reflector.terminate();
    running.terminate();
}

#[test]
fn a_tap_works_from_a_file_and_wakes_its_worker() {
    require!(isolate());
    let folder = Folder::new();
    let running = folder.deploy(
        "ports.host = { driver = 'tap', iface = 't' }\nforward = [{ from = 'host', to = 'host' }]",
    );
    let mut kernel = TestPort::new("net_af_packet,iface=t");
    kernel.until_link(true);
    kernel.expect_echo(&sequence(10, 60), 1);
    running.terminate();
}

#[test]
fn the_splitter_loses_nothing_and_ends() {
    let folder = Folder::with_input(&sequence(5000, 80));
    start(&folder, "capture-splitter", "").wait().printed(&[]);
    let parts = ["0.pcap", "1.pcap", "2.pcap"].map(|name| folder.frames(name));
    let mut all = parts.concat();
    all.sort_by_key(|frame| serial(frame));
    assert!(all == sequence(5000, 80) && parts.iter().all(|part| part.len() > 1000));
}

#[test]
fn the_aggregator_keeps_both_directions_of_a_connection_together() {
    let mut cables = require!(Cables::new(&["tap-east", "tap-west", "sensor-a", "sensor-b"]));
    let folder = Folder::new();
    let running = start(&folder, "tap-aggregator", "METRICS=127.0.0.1:0");
    let reply = |serial| {
        let mut frame = numbered(serial, 60);
        frame[26..34].rotate_left(4);
        frame[34..38].rotate_left(2);
        frame
    };
    cables.send(0, &[sequence(200, 60), vec![tcp_to(873)]].concat());
    cables.send(1, &(0..200).map(reply).collect::<Vec<_>>());
    let mut seen = [Vec::new(), Vec::new()];
    eventually("all have come", || {
        (0..2).for_each(|sensor| {
            seen[sensor].extend(cables.poll(2 + sensor).iter().map(|frame| serial(frame)));
        });
        seen[0].len() + seen[1].len() == 400
    });
    for mut serials in seen {
        serials.sort_unstable();
        assert!(serials.len() > 100 && serials.chunks(2).all(|pair| pair[0] == pair[1]));
    }
    eventually("the rule has counted", || {
        running.metric("rule_packets_total{port=\"eastbound\",rule=\"backups\"}") == 1
    });
}

#[test]
fn the_balancer_logs_dns_leaves_out_backups_and_has_a_spare() {
    let mut cables = require!(Cables::new(&[
        "tap-east", "tap-west", "sensor-a", "sensor-b", "spare", "dns-log"
    ]));
    let folder = Folder::new();
    let running = start(&folder, "sensor-balancer", "METRICS=127.0.0.1:0");
    let frames = [sequence(200, 60), vec![tcp_to(873), tcp_to(53)]].concat();
    let round = |cables: &mut Cables, sensors: [usize; 2]| {
        cables.send(0, &frames);
        let mut seen = [Vec::new(), Vec::new()];
        eventually("all have come", || {
            seen.iter_mut()
                .zip(sensors)
                .for_each(|(seen, sensor)| seen.extend(cables.poll(sensor)));
            seen.concat().len() == 201
        });
        assert!(cables.receive(5, 1) == [tcp_to(53)] && !seen.concat().contains(&tcp_to(873)));
        seen
    };
    let state = |port: &str, state: &str| {
        running.metric(&format!(
            "output_state{{forward=\"sensors\",port=\"{port}\",state=\"{state}\"}}"
        ))
    };
    let before = round(&mut cables, [2, 3]);
    assert!(before[1].len() > 50 && state("spare", "standby") == 1);
    pollmode_testbed::host::run("ip link set far3 down");
    eventually("the spare has taken over", || {
        state("sensor-b", "down") + state("spare", "active") == 2
    });
    assert!(round(&mut cables, [2, 4]) == before);
    pollmode_testbed::host::run("ip link set far3 up");
    eventually("the sensor waits out its delay", || state("sensor-b", "returning") == 1);
    assert_eq!(running.metric("forward_consumed_packets_total{forward=\"backups\"}"), 2);
    assert_eq!(
        running.metric("output_sent_packets_total{forward=\"sensors\",port=\"spare\"}"),
        before[1].len() as u64
    );
    folder.pollmode("stats").wait().printed(&["returning", "tcp port 873"]);
    running.terminate();
}

#[cfg(feature = "verbs")]
mod on_the_software_device {
    use pollmode_testbed::softnic;

    use super::*;

    /// Starts the program with a card on each of the interfaces `a` and `b`.
    fn start(folder: &Folder, text: &str, variables: &str) -> Running {
        folder.write("main.toml", text);
        let arguments =
            format!("--model mlx5 --wire a --wire b -- env {variables} {POLLMODE} run main.toml");
        folder.spawn_program(softnic::RUN, &arguments).until_it_prints("Forwarding")
    }

    fn example(name: &str) -> String {
        fs::read_to_string(format!("{CONFIGS}/{name}")).unwrap()
    }

    #[test]
    fn the_cards_spread_and_drop_by_themselves() {
        let mut cables = require!(Cables::new(&["a", "b"]));
        let (folder, text) = (Folder::new(), example("connectx-rss.toml"));
        let running = start(&folder, &text, "WAN=soft0 LAN=soft1");
        cables.send(0, &[vec![tcp_to(23)], sequence(300, 60)].concat());
        let mut frames = cables.receive(1, 300);
        frames.sort_by_key(|frame| serial(frame));
        let wan = &folder.stats()["ports"][0];
        assert!(
            frames == sequence(300, 60)
                && wan["rx_queues"]
                    .as_array()
                    .unwrap()
                    .iter()
                    .all(|queue| queue["packets"].as_u64() > Some(20))
        );
        assert_eq!(
            [&wan["datapath"], &wan["steering"], &wan["rules_in_device"]].map(ToString::to_string),
            ["\"direct\"", "\"device\"", "1"]
        );

        folder
            .reload(&text.replace("actions drop", "actions count / drop"))
            .failed(1, &["rule `no-telnet` of port `wan` would run in software"]);
        folder.reload(&text.replace("is 23", "is 22")).printed(&["has other rules"]);
        cables.send(0, &[tcp_to(22), tcp_to(23)]);
        assert_eq!(cables.receive(1, 1), [tcp_to(23)]);
        running.terminate();
    }

    #[test]
    fn the_daemonsets_file_takes_its_device_from_the_plugins_variable() {
        require!(pollmode_testbed::host::hugepages());
        let mut cables = require!(Cables::new(&["a", "b"]));
        let (folder, yaml) = (Folder::new(), example("daemonset-sriov.yaml"));
        let text = yaml.split("pollmode.toml: |").nth(1).unwrap().split("---").next().unwrap();
        let running = start(&folder, text, "PCIDEVICE_EXAMPLE_COM_CONNECTX=0000:5e:00.0");
        let frame = frames::addressed(&numbered(0, 60), [2, 0x50, 0x4d, 0, 0, 0]);
        cables.send(0, std::slice::from_ref(&frame));
        assert_eq!(cables.receive(0, 1)[0][..6], frames::SOURCE);
        assert_eq!(running.get("/readyz").0, 200);
        running.terminate();
    }

    #[test]
    fn the_rdma_link_carries_frames_and_its_secret_can_be_changed() {
        let mut cables = require!(Cables::new(&["eth1", "eth2", "a", "b"]));
        let (near, text) = (Folder::new(), example("rdma-link.toml"));
        near.write("link.secret", "hunter2\n");
        // The far end is in the same process.
        let other = text
            .replace("local", "local2")
            .replace("ports.link", "ports.link2")
            .replace("\"link\"", "\"link2\"")
            .replace("eth1", "eth2");
        let both = format!("{text}{}", other.replace("listen =", "connect ="));
        let running = start(&near, &both, "RDMA_DEVICE=soft0 ADDRESS=127.0.0.1:7471");
        for secret in ["hunter2", "hunter3"] {
            near.write("link.secret", secret);
            near.pollmode("reload").wait().printed(&[]);
            eventually("the link is up", || {
                near.stats()["ports"].as_array().unwrap().iter().all(|port| port["link_up"] == true)
            });
            cables.send(0, &sequence(100, 1000));
            assert!(cables.receive(1, 100) == sequence(100, 1000));
        }
        assert_eq!(near.count("/ports/1/starts") - near.count("/ports/1/recoveries"), 2);
        assert!(!format!("{}{:?}", near.stats(), running.terminate()).contains("hunter"));
    }
}
