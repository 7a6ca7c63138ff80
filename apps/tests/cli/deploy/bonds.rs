//! Bonds in a deployment: their members' tables, what the commands show, and reloads.

use std::fs;

use pollmode_testbed::frames::{sequence, serial};
use pollmode_testbed::host::run;
use pollmode_testbed::network::bonds_over_veths;
use pollmode_testbed::test_port::TestPort;
use pollmode_testbed::{eventually, require};

use super::examples::start;
use super::{Cables, bridge};
use crate::process::Folder;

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
    let (mut cables, folder) = (require!(Cables::new(&["left", "right"])), Folder::new());
    let plain = bridge("", "", "");
    let bonded = plain.replace("from = 'left'", "from = 'bond'")
        + "[ports.bond]\ndriver = 'bonding'\nmember = 'left'\n";
    let running = folder.deploy(&plain);
    for text in [&bonded, &plain] {
        folder.reload(text).printed(&[]);
        cables.send(0, &sequence(20, 60));
        assert!(cables.receive(1, 20) == sequence(20, 60));
    }
    running.terminate();
}
