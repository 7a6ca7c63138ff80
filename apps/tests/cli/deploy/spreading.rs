//! Connections keep their outputs while others fail, come and go.

use std::collections::HashMap;

use pollmode_testbed::frames::{self, Frame};
use pollmode_testbed::host::run;
use pollmode_testbed::{eventually, require};

use super::Cables;
use crate::process::Folder;

const CONNECTIONS: u16 = 10_000;
const NAMES: [&str; 6] = ["a", "b", "c", "d", "east", "west"];

fn balancer(keys: &str) -> String {
    let is_used = |name: &&str| name.len() > 1 || keys.contains(&format!("'{name}'"));
    let port = |name| format!("ports.{name} = {{ driver = 'af_packet', iface = '{name}' }}\n");
    let ports: String = NAMES.into_iter().filter(is_used).map(port).collect();
    format!("{ports}[[forward]]\nfrom = ['east', 'west']\n{keys}\n")
}

fn frame(connection: u16, is_reply: bool) -> Frame {
    let mut ends = [([10, 0, 0, 1], 20_000 + connection), ([10, 0, 0, 2], 80)];
    ends.rotate_left(is_reply.into());
    let ([(source, from), (destination, to)], mut frame) = (ends, Vec::new());
    let headers = frames::ethernet().ipv4(source, destination, 64).udp(from, to);
    headers.write(&mut frame, &connection.to_be_bytes().repeat(9)).unwrap();
    frame
}

/// Sends both directions of each connection, and returns its output. All must arrive, each pair on one output.
fn outputs(cables: &mut Cables, connections: u16) -> Vec<usize> {
    let mut seen = HashMap::<u16, Vec<usize>>::new();
    for batch in (0..connections).collect::<Vec<_>>().chunks(100) {
        for (cable, is_reply) in [(4, false), (5, true)] {
            cables.send(cable, &batch.iter().map(|&nth| frame(nth, is_reply)).collect::<Vec<_>>());
        }
        eventually("all have come", || {
            for output in 0..4 {
                for frame in cables.poll(output) {
                    seen.entry(u16::from_be_bytes([frame[42], frame[43]]))
                        .or_default()
                        .push(output);
                }
            }
            batch.iter().all(|nth| seen.get(nth).is_some_and(|outputs| outputs.len() == 2))
        });
    }
    assert!(seen.values().all(|outputs| *outputs == [outputs[0]; 2]));
    (0..connections).map(|nth| seen[&nth][0]).collect()
}

fn set_link(folder: &Folder, cables: &Cables, output: usize, is_up: bool) {
    run(&format!("ip link set far{output} {}", if is_up { "up" } else { "down" }));
    eventually("both ends have seen it", || {
        let stats = folder.stats();
        let port =
            stats["ports"].as_array().unwrap().iter().find(|port| port["name"] == NAMES[output]);
        port.unwrap()["link_up"] == is_up && cables.runtime.ports()[output].info().link_up == is_up
    });
}

fn count(outputs: &[usize], output: usize) -> usize {
    outputs.iter().filter(|&&each| each == output).count()
}

#[test]
fn only_the_connections_of_a_cut_output_move_and_they_return_after_the_delay() {
    let (mut cables, folder) = (require!(Cables::new(&NAMES)), Folder::new());
    let text = balancer("to = ['a', 'b', 'c', 'd']\nreturn_after = '1h'");
    let running = folder.deploy(&text);
    let before = outputs(&mut cables, CONNECTIONS);
    assert!((0..4).all(|output| count(&before, output).abs_diff(2500) < 250));

    set_link(&folder, &cables, 1, false);
    let during = outputs(&mut cables, CONNECTIONS);
    assert!(before.iter().zip(&during).all(|(&old, &new)| (old == new) != (old == 1)));
    set_link(&folder, &cables, 1, true);
    assert!(outputs(&mut cables, CONNECTIONS) == during);
    folder.reload(&text.replace("1h", "1ms")).printed(&[]);
    assert!(outputs(&mut cables, CONNECTIONS) == before);
    folder.reload(&text).printed(&[]);
    assert!(outputs(&mut cables, 1000) == before[..1000], "a longer delay took it out again");
    running.terminate();
}

#[test]
fn a_reload_moves_only_the_share_of_the_output_that_comes_or_goes() {
    let (mut cables, folder) = (require!(Cables::new(&NAMES)), Folder::new());
    let running = folder.deploy(&balancer("to = ['b', 'c', 'd']"));
    let three = outputs(&mut cables, 2000);
    folder.reload(&balancer("to = ['d', 'a', 'c', 'b']")).printed(&[]);
    let four = outputs(&mut cables, 2000);
    assert!(count(&four, 0).abs_diff(500) < 100);
    assert!(three.iter().zip(&four).all(|(old, &new)| *old == new || new == 0));
    folder.reload(&balancer("to = ['a', 'b', 'd']")).printed(&[]);
    assert!(
        four.iter().zip(outputs(&mut cables, 2000)).all(|(&old, new)| (old == new) != (old == 2))
    );
    running.terminate();
}

#[test]
fn weights_set_the_shares_and_a_standby_takes_that_of_a_cut_output() {
    let (mut cables, folder) = (require!(Cables::new(&NAMES)), Folder::new());
    let running = folder.deploy(&balancer("to = ['a', 'b']\nweights = { a = 3 }\nstandby = 'c'"));
    folder
        .pollmode("check main.toml")
        .wait()
        .printed(&["-> a:0 (io, its share by hash, of weight 3)", "-> c:0 (io, a standby)"]);
    let before = outputs(&mut cables, 2000);
    assert!(count(&before, 0).abs_diff(1500) < 100 && count(&before, 2) == 0);
    set_link(&folder, &cables, 0, false);
    assert!(before.iter().zip(outputs(&mut cables, 2000)).all(|(&old, new)| new == [2, 1][old]));
    running.terminate();
}

#[test]
fn keys_that_would_do_nothing_are_refused() {
    let folder = Folder::new();
    for (keys, message) in [
        ("to = ['a', 'b']\nweights = { c = 2 }", "`c` is no output of this forward"),
        ("to = 'a'\nbidirectional = true\nweights = { east = 2, a = 2 }", "`a` is no output"),
        ("to = ['a', 'b']\nweights = { a = 0 }", "1 to 1000"),
        ("to = ['a', 'b']\nstandby = 'a'", "is in `to` too"),
        ("to = ['a', 'b']\nreturn_after = 'soon'", "a time, such as"),
        ("to = ['a', 'b']\nspread = 'copy'\nstandby = 'c'", "shares no connections"),
        ("to = 'a'\nreturn_after = '1s'", "shares no connections"),
    ] {
        folder.write("main.toml", balancer(keys));
        folder.pollmode("check main.toml").wait().failed(2, &[message]);
    }
}

#[test]
fn an_output_is_cut_and_restored_under_traffic_and_every_packet_is_delivered_or_counted() {
    let (mut cables, folder) = (require!(Cables::new(&NAMES)), Folder::new());
    let running = folder.deploy(&balancer("to = ['a', 'b', 'c', 'd']\nreturn_after = '200ms'"));
    let before = outputs(&mut cables, CONNECTIONS);
    let (mut sent, mut moved) = (2 * u64::from(CONNECTIONS), HashMap::new());
    let mut heard = [0, 1, 2, 3].map(|output| 2 * count(&before, output) as u64);
    let mut listen = |cables: &mut Cables| {
        for (output, heard) in heard.iter_mut().enumerate() {
            for frame in cables.poll(output) {
                let connection = usize::from(u16::from_be_bytes([frame[42], frame[43]]));
                *heard += 1;
                if output != before[connection] {
                    assert_eq!(before[connection], 1, "a connection of another output moved");
                    assert_eq!(
                        *moved.entry(connection).or_insert(output),
                        output,
                        "its directions parted"
                    );
                }
            }
        }
        heard
    };
    let mut connections = (0..CONNECTIONS).cycle();
    for (change, state) in [("down", "down"), ("up", "active")] {
        let (mut ip, mut rounds_left) =
            (folder.spawn_program("ip", &format!("link set far1 {change}")), 100);
        eventually("all connections have had a turn since the change", || {
            let batch: Vec<_> = connections.by_ref().take(100).collect();
            for (cable, is_reply) in [(4, false), (5, true)] {
                cables.send(
                    cable,
                    &batch.iter().map(|&nth| frame(nth, is_reply)).collect::<Vec<_>>(),
                );
            }
            sent += 200;
            // The window keeps the far ends from overflowing.
            eventually("the balancer has caught up", || {
                listen(&mut cables);
                folder.count("/forwards/0/received") == sent
            });
            rounds_left -= u32::from(
                ip.has_ended() && folder.stats()["forwards"][0]["outputs"][1]["state"] == state,
            );
            rounds_left == 0
        });
    }
    eventually("all that was sent on has come", || {
        let (heard, stats) = (listen(&mut cables), folder.stats());
        let count = |output: usize, key: &str| {
            stats["forwards"][0]["outputs"][output][key].as_u64().unwrap()
        };
        // The far end of the cut cable counts what it had not read.
        let unread = cables.runtime.ports()[1].stats().rx.total_dropped();
        (0..4).all(|output| {
            count(output, "sent") == heard[output] + if output == 1 { unread } else { 0 }
        }) && (0..4).map(|output| count(output, "sent") + count(output, "dropped")).sum::<u64>()
            == sent
            && [0, 2, 3].map(|output| count(output, "dropped")) == [0; 3]
    });
    assert_eq!(moved.len(), count(&before, 1));
    assert!(outputs(&mut cables, CONNECTIONS) == before);
    running.terminate();
}
