//! Bonds in a deployment: their members' tables, what the commands show, and reloads.

use std::fs;

use pollmode::driver::MemberState;
use pollmode_testbed::frames::{numbered, sequence, serial};
use pollmode_testbed::host::run;
use pollmode_testbed::network::{bonds_over_veths, isolate, veth};
use pollmode_testbed::test_port::TestPort;
use pollmode_testbed::{eventually, require};

use super::bridge;
use super::examples::start;
use crate::process::Folder;

/// Checks that each frame that `from` sends during a reload reaches `to` once.
#[track_caller]
fn reload_under_traffic(folder: &Folder, text: &str, from: &mut TestPort, to: &mut TestPort) {
    folder.write("main.toml", text);
    let (mut reload, mut sent, mut heard) = (folder.pollmode("reload"), 0, Vec::new());
    eventually("the reload has ended", || {
        // The window keeps the rings from overflowing.
        if (sent as usize) < heard.len() + 400 {
            from.send(0, &[numbered(sent, 60)]);
            sent += 1;
        }
        heard.extend(to.poll());
        reload.has_ended()
    });
    reload.wait().printed(&["has restarted"]);
    heard.extend(to.receive(sent as usize - heard.len()));
    let mut serials: Vec<_> = heard.iter().map(|frame| serial(frame)).collect();
    serials.sort_unstable();
    assert!(serials.into_iter().eq(0..sent), "{text}");
}

#[test]
fn the_bonded_uplink_shows_its_members_and_reloads_under_traffic() {
    let [switch, _] = require!(bonds_over_veths(2, "mode=4,lacp_rate=fast"));
    run("ip link set lo up");
    let (mut switch, folder) = (TestPort::new(&switch), Folder::new());
    let running = start(&folder, "bonded-uplink", "LEFT=b0 RIGHT=b1 METRICS=127.0.0.1:0");
    let until_states = |states: &[&str]| {
        eventually(&format!("the members are {states:?}"), || {
            let members = folder.stats()["ports"][1]["members"].clone();
            members.as_array().unwrap().iter().map(|member| &member["state"]).eq(states)
        });
    };
    until_states(&["active"; 2]);
    switch.until_link(true);
    let mut host = TestPort::new("net_af_packet,iface=uplink0");
    let frames = sequence(2000, 60);
    switch.expect_to_reach(&mut host, &frames[..100], 50);
    folder
        .pollmode("check main.toml")
        .wait()
        .printed(&["uplink: bonding mode=802.3ad", "member left: af_xdp iface="]);

    let text = fs::read_to_string(folder.path("main.toml")).unwrap();
    folder.write("main.toml", text.replace("l34", "l23"));
    let (mut reload, mut sent, mut heard) = (folder.pollmode("reload"), 0, Vec::new());
    for batch in frames.chunks(10).take_while(|_| !reload.has_ended()) {
        switch.send(0, batch);
        sent += batch.len() as u32;
        heard.extend(host.receive(batch.len()).iter().map(|frame| serial(frame)));
    }
    reload.wait().printed(&[]);
    assert!(heard.into_iter().eq(0..sent));

    run("ip link set a0 down");
    until_states(&["down", "active"]);
    folder.pollmode("stats").wait().printed(&["member down: left of uplink", "BOND", "active"]);
    assert_eq!(running.metric(r#"member_state{port="uplink",member="left",state="down"}"#), 1);
    assert_eq!(running.metric(r#"member_link_changes_total{port="uplink",member="left"}"#), 1);
    host.send(0, &frames[..100]);
    assert_eq!(switch.receive(100).len(), 100);

    let without_left = text.replace(r#""left", "#, "").replace("left = ", "# ");
    folder.reload(&without_left).printed(&[]);
    until_states(&["active"]);
    assert!(!running.terminate().stdout.contains("down"));
}

#[test]
fn every_frame_from_the_partner_arrives_once_while_reloads_change_the_bond() {
    let [switch, _] = require!(bonds_over_veths(3, "mode=4,xmit_policy=l34"));
    let (mut switch, folder) = (TestPort::new(&switch), Folder::new());
    let text = |name: &str, members: &[u8], more: &str| {
        let table = |nth| format!("ports.m{nth} = {{ driver = 'af_packet', iface = 'b{nth}' }}\n");
        let names: Vec<_> = members.iter().map(|nth| format!("m{nth}")).collect();
        format!(
            "{}ports.{name} = {{ driver = 'bonding', mode = '802.3ad', member = {names:?}{more} }}
             ports.host = {{ driver = 'tap', iface = 'host' }}
             forward = [{{ from = '{name}', to = 'host' }}]",
            members.iter().map(table).collect::<String>()
        )
    };
    let running = folder.deploy(&text("bond", &[0, 1, 2], ", queues = 2"));
    eventually("all are aggregated", || {
        switch.port.bond().unwrap().members.iter().all(|member| member.state == MemberState::Active)
    });
    let mut host = TestPort::new("net_af_packet,iface=host");
    let uncounted = |switch: &TestPort| {
        let counted = folder.count("/ports/0/members/0/rx_packets");
        switch.port.bond().unwrap().members[0].tx.packets.saturating_sub(counted)
    };
    switch.expect_to_reach(&mut host, &sequence(300, 60), 1);
    let sent_before_start = uncounted(&switch);
    for next in [
        text("bond", &[0, 1, 2], ""),
        text("renamed", &[0, 1, 2], ", up_delay = 5"),
        text("renamed", &[0, 1], ", up_delay = 5"),
    ] {
        reload_under_traffic(&folder, &next, &mut switch, &mut host);
    }
    let members = switch.port.bond().unwrap().members;
    assert_eq!(
        members.iter().map(|it| it.state.name()).collect::<Vec<_>>(),
        ["active", "active", "negotiating"]
    );
    // An LACPDU may be on its way at either reading.
    assert!(uncounted(&switch) <= sent_before_start + 2, "the member's counts began anew");
    running.terminate();
}

#[test]
fn a_file_reaches_every_member_of_a_broadcast_whole() {
    let frames = sequence(20_000, 100);
    let folder = Folder::with_input(&frames);
    folder.write(
        "main.toml",
        "exit_on_eof = true
         ports.in = { driver = 'pcap', rx_pcap = 'in.pcap' }
         ports.a = { driver = 'pcap', tx_pcap = 'a.pcap' }
         ports.b = { driver = 'pcap', tx_pcap = 'b.pcap' }
         ports.both = { driver = 'bonding', member = ['a', 'b'], mode = 'broadcast' }
         forward = [{ from = 'in', to = 'both' }]",
    );
    folder.pollmode("run main.toml").wait().printed(&["BOND"]);
    assert!(folder.frames("a.pcap") == frames && folder.frames("b.pcap") == frames);
}

#[test]
fn wrong_members_are_refused_with_their_places() {
    let folder = Folder::new();
    for (member, bond, to, message) in [
        ("", "", "bond", "has no members"),
        ("", "member = ['a', 'c']", "bond", "unknown port `c`"),
        ("", "member = ['a', 'a']", "bond", "is a member already"),
        ("", "member = ['a', 'bond']", "bond", "cannot be a member"),
        ("", "member = 'a'\nprimary = 'in'", "bond", "`in` is not a member"),
        ("", "member = 'a'", "a", "is a member of the bond `bond`"),
        ("mtu = 9000", "member = 'a'", "bond", "move this to the table of `bond`"),
    ] {
        folder.write(
            "main.toml",
            format!(
                "forward = [{{ from = 'in', to = '{to}' }}]\n[ports.in]\ndriver = 'null'\n\
                 [ports.a]\ndriver = 'null'\n{member}\n[ports.bond]\ndriver = 'bonding'\n{bond}\n"
            ),
        );
        folder.pollmode("check main.toml").wait().failed(2, &[message, "main.toml:"]);
    }
}

#[test]
fn a_reload_moves_an_interface_into_a_bond_and_out_again() {
    require!(isolate());
    let [mut from, mut to] = ["left", "right"].map(|name| {
        veth(name, &format!("far-{name}"));
        TestPort::new(&format!("net_af_packet,iface=far-{name}"))
    });
    let (plain, folder) = (bridge("", "", ""), Folder::new());
    let bonded = plain.replace("from = 'left'", "from = 'bond'")
        + "[ports.bond]\ndriver = 'bonding'\nmember = 'left'\n";
    let running = folder.deploy(&plain);
    for text in [&bonded, &plain] {
        reload_under_traffic(&folder, text, &mut from, &mut to);
    }
    running.terminate();
}

#[test]
fn a_move_between_a_bond_and_another_port_takes_two_reloads() {
    require!(isolate());
    ["a", "b"].into_iter().for_each(|name| veth(name, &format!("far-{name}")));
    for driver in ["af_packet", "pcap"] {
        let folder = Folder::new();
        let text = |members: &[&str], plain: &[&str]| {
            let table =
                |name| format!("ports.{name} = {{ driver = '{driver}', iface = '{name}' }}\n");
            let tables: String = members.iter().chain(plain).map(table).collect();
            let bond = format!("ports.bond = {{ driver = 'bonding', member = {members:?} }}\n");
            let (bond, name) =
                if members.is_empty() { ("", None) } else { (&*bond, Some(&"bond")) };
            let from: Vec<_> = plain.iter().chain(name).collect();
            format!("{tables}{bond}forward = [{{ from = {from:?}, mode = 'rxonly' }}]")
        };
        let running = folder.deploy(&text(&["a", "b"], &[]));
        for next in [text(&["a"], &["b"]), text(&[], &["a", "b"])] {
            folder.reload(&next).failed(2, &["from port `bond` to port `b`", "in the next"]);
        }
        for next in [text(&["a"], &[]), text(&["a"], &["b"])] {
            folder.reload(&next).printed(&[]);
        }
        folder.reload(&text(&["a", "b"], &[])).failed(2, &["from port `b` to port `bond`"]);
        running.terminate();
    }
}

#[test]
fn frames_are_counted_when_a_reload_fails_after_one_member_has_started() {
    require!(isolate());
    ["a", "b"].into_iter().for_each(|name| veth(name, &format!("far-{name}")));
    let _owner = TestPort::new("net_af_xdp,iface=b");
    let (mut far, folder) = (TestPort::new("net_af_packet,iface=far-a"), Folder::new());
    let text = |members: &[&str]| {
        let table = |name| format!("ports.{name} = {{ driver = 'af_xdp', iface = '{name}' }}\n");
        format!(
            "{}ports.bond = {{ driver = 'bonding', member = {members:?} }}
             forward = [{{ from = 'bond', mode = 'rxonly' }}]",
            members.iter().map(table).collect::<String>()
        )
    };
    let running = folder.deploy(&text(&["a"]));
    folder.write("main.toml", text(&["a", "b"]));
    let (mut reload, mut sent) = (folder.pollmode("reload"), 0);
    eventually("the reload has ended", || {
        far.send(0, &[numbered(sent, 60)]);
        sent += 1;
        reload.has_ended()
    });
    reload.wait().failed(1, &["somebody else's XDP program"]);
    eventually("all are counted", || {
        folder.count("/ports/0/rx/packets") + folder.count("/ports/0/rx/dropped") == u64::from(sent)
    });
    running.terminate();
}
