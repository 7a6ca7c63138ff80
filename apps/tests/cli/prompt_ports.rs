//! The prompt's commands for outer tags, buffer split, offloads, single queues, resets, events and flow control.

use pollmode_testbed::frames::{Frame, numbered, sequence, tagged};
use pollmode_testbed::host::run;
use pollmode_testbed::network::{isolate, veth, wait_until_up};
use pollmode_testbed::test_port::TestPort;
use pollmode_testbed::{eventually, guest, require};

use crate::process::{Folder, Running};
use crate::prompt::{SILENT, through};

fn accepts(running: &mut Running, commands: &str) -> String {
    let replies: String = commands.lines().map(|command| running.ask(command.trim())).collect();
    assert!(!replies.contains('^') && !replies.contains("Error"), "{replies}");
    replies
}

#[test]
fn outer_tags_are_stripped_passed_over_and_inserted() {
    let plain = numbered(0, 60);
    let with = |tags: &[(u16, u16)]| {
        tags.iter().rev().fold(plain.clone(), |frame, &(kind, id)| tagged(&frame, kind, id))
    };
    let (service, legacy, customer) = ((0x88a8, 1), (0x9100, 1), (0x8100, 2));
    let input = [
        with(&[service, customer]),
        with(&[service]),
        with(&[customer, customer]),
        with(&[legacy, customer]),
    ];
    let out = |commands: &str| through(&input, "", commands).0;
    let [both, one] = [with(&[customer, customer]), with(&[customer])];
    assert_eq!(out("vlan set qinq_strip on 0"), [&one, &plain, &both, &input[3]].map(Clone::clone));
    assert_eq!(
        out("vlan set qinq_strip on 0\nvlan set strip on 0"),
        [&plain, &plain, &one, &one].map(Clone::clone)
    );
    assert_eq!(
        out("vlan set outer tpid 0x9100 0\nvlan set qinq_strip on 0")[2..],
        [both.clone(), one.clone()]
    );
    assert_eq!(
        out("vlan set extend on 0\nvlan set strip on 0"),
        [&input[1], &input[1], &one, &one].map(Clone::clone)
    );
    assert_eq!(out("vlan set filter on 0\nrx_vlan add 2 0"), [both]);
    assert_eq!(out("vlan set extend on 0\nvlan set filter on 0\nrx_vlan add 2 0"), input[..3]);

    let sent = through(
        std::slice::from_ref(&plain),
        "",
        "set fwd mac\nport stop 0\ntx_vlan set 0 2 1\nport start 0",
    )
    .0;
    assert_eq!(sent[0][12..], input[0][12..]);
}

#[test]
fn buffer_split_delivers_the_chosen_parts_in_buffers_of_their_own() {
    let frame = numbered(0, 3000);
    let split = |lengths: &str, sizes: &str| {
        let flags = format!(
            "--max-pkt-len=4000 --rx-offloads=0x100000 --rxpkts={lengths} --mbuf-size={sizes}"
        );
        let (mut frames, printed) = through(std::slice::from_ref(&frame), &flags, "set verbose 1");
        (frames.remove(0), printed.split("nb_segs=").nth(1).unwrap()[..1].to_owned())
    };
    let part = |parts: &[std::ops::Range<usize>], segments: &str| -> (Frame, _) {
        (parts.iter().flat_map(|part| frame[part.clone()].to_vec()).collect(), segments.to_owned())
    };
    assert_eq!(split("14,20,0", "4000"), (frame.clone(), "3".into()));
    assert_eq!(split("34,0", "256,0"), (frame[..34].to_vec(), "1".into()));
    assert_eq!(split("14,20,100,100,0", "0,256,0,256,0"), part(&[14..34, 134..234], "2"));
    assert_eq!(split("2500,100,50,0", "0,256,256,0"), part(&[2500..2600, 2600..2650], "2"));

    for (flags, cause) in [
        ("--rxpkts=34,0 --mbuf-size=256,0", "buffer split is off"),
        ("--rx-offloads=0x100000 --rxpkts=4096,0 --mbuf-size=128,0", "segment 0 has 4096 bytes"),
        ("--rx-offloads=0x100000 --rxpkts=0 --mbuf-size=0", "every segment would be discarded"),
    ] {
        Folder::new().run(&format!("{SILENT} -- {flags}")).failed(2, &[cause]);
    }
}

#[test]
fn offloads_are_switched_by_name_for_a_port_or_a_queue() {
    let commands = "port stop 0\nport config 0 rx_offload vlan_strip on\nport 0 txq 1 tx_offload udp_cksum on\n\
                    port start 0\nshow port 0 rx_offload configuration\nshow port 0 tx_offload configuration\n\
                    set fwd csum\ncsum mac-swap off 0\nset verbose 2";
    let frames = sequence(40, 60);
    let input: Vec<_> = frames.iter().map(|frame| tagged(frame, 0x8100, 5)).collect();
    let (mut output, printed) = through(&input, "--rxq=2 --txq=2 --rss-udp", commands);
    output.sort_by_key(|frame| pollmode_testbed::frames::serial(frame));
    assert_eq!(output, frames);
    assert!(
        printed.contains("Port : VLAN_STRIP SCATTER\n")
            && printed.contains("Queue[ 0] :\n  Queue[ 1] : UDP_CKSUM\n")
    );
    for (queue, flag) in [(0, "L4_NO_CKSUM"), (1, "UDP_CKSUM")] {
        let flags: Vec<_> = printed.split(&format!("Send queue=0x{queue}\n")).skip(1).collect();
        assert!(
            !flags.is_empty()
                && flags.iter().all(|rest| rest.lines().next().unwrap().contains(flag))
        );
    }
}

/// A prompt on the veth `near`, and a port at its other end.
fn on_a_veth(folder: &Folder, flags: &str) -> (Running, TestPort) {
    veth("near", "far");
    let far = TestPort::with("net_af_packet,iface=far", |port| port.rx_depth = Some(2048)).unwrap();
    (folder.prompt(&format!("--no-huge --vdev net_af_packet0,iface=near -- -i {flags}")), far)
}

fn count(running: &mut Running, name: &str) -> usize {
    let stats = running.ask("show port xstats 0");
    stats.split(name).nth(1).unwrap().split_whitespace().next().unwrap().parse().unwrap()
}

#[test]
fn a_deferred_queue_waits_for_its_own_start() {
    require!(isolate());
    let folder = Folder::new();
    let (mut running, mut far) = on_a_veth(&folder, "--rxq=2 --txq=2");
    let replies = accepts(
        &mut running,
        "port stop 0\nport 0 rxq 1 deferred_start on\nport start 0\nshow rxq info 0 1
        flow create 0 ingress pattern udp / end actions queue index 1 / end\nstart",
    );
    assert!(replies.contains("deferred start: on") && replies.contains("queue state: stopped"));
    far.send(0, &sequence(5, 60));
    eventually("they are counted", || count(&mut running, "rx_drop_stopped:") == 5);
    accepts(&mut running, "port 0 rxq 1 start");
    far.expect_echo(&sequence(5, 60), 5);
}

#[test]
fn one_queue_gets_another_ring_while_its_port_runs() {
    let folder = Folder::new();
    let mut running =
        folder.prompt("--no-huge --vdev net_ring0 -- -i --rxq=2 --txq=2 --rss-udp --rxd=256");
    assert!(
        accepts(&mut running, "port config 0 rxq 1 ring_size 64\nshow rxq info 0 1")
            .contains("RXDs: 256")
    );
    let replies = accepts(&mut running, "port 0 rxq 1 setup\nshow rxq info 0 0\nshow rxq info 0 1");
    assert!(replies.contains("RXDs: 256") && replies.contains("RXDs: 64"), "{replies}");
    assert!(
        running
            .ask("port config 0 txq 1 ring_size 64")
            .contains("the device's own queues all have one depth")
    );
}

#[test]
fn a_queue_holds_as_many_as_its_own_depth() {
    require!(isolate());
    veth("near", "far");
    let mut near = TestPort::with("net_af_packet,iface=near", |port| {
        port.rx_queues = 2;
        port.rx_queue_depths.insert(1, 64);
    })
    .unwrap();
    near.port
        .add_rule("ingress pattern eth / end actions queue index 1 / end".parse().unwrap())
        .unwrap();
    TestPort::new("net_af_packet,iface=far").send(0, &sequence(200, 60));
    eventually("the rest are dropped", || {
        assert!(near.poll_queue(0).is_empty());
        near.port.stats().rx.dropped(pollmode::DropReason::QueueFull) == 200 - 64
    });
}

#[test]
fn a_stream_that_starts_with_no_transmit_queue_receives_once_it_has_one() {
    require!(isolate());
    let folder = Folder::new();
    let (mut running, mut far) = on_a_veth(&folder, "");
    accepts(&mut running, "port 0 txq 0 stop\nstart");
    far.send(0, &sequence(5, 60));
    assert_eq!(count(&mut running, "rx_good_packets:"), 0);
    accepts(&mut running, "port 0 txq 0 start");
    assert_eq!(far.receive(5), sequence(5, 60));
}

#[test]
fn a_frame_may_use_the_room_of_a_tag() {
    require!(isolate());
    let folder = Folder::new();
    let (mut running, mut far) = on_a_veth(&folder, "-a --max-pkt-len=1018");
    far.send(0, &[numbered(0, 1019)]);
    far.expect_echo(&[numbered(1, 1018)], 1);
    assert_eq!(count(&mut running, "rx_drop_oversize:"), 1);
    let info = accepts(&mut running, "stop\nport stop 0\nport config mtu 0 2400\nshow port info 0");
    assert!(info.contains("MTU: 2400"), "{info}");
}

#[test]
fn a_reset_makes_the_device_anew_and_keeps_the_settings() {
    require!(isolate());
    let folder = Folder::new();
    let mut running = folder
        .prompt("--no-huge --vdev virtio_user0,path=/dev/vhost-net,mac=02:00:00:00:00:09 -- -i");
    let index = || run("ip -o link show dev tap0").split(':').next().unwrap().to_owned();
    let before = index();
    assert!(running.ask("port reset 0").contains("please stop port(s) first"));
    let info = accepts(
        &mut running,
        "vlan set strip on 0\nport stop 0\nport reset 0\nport start 0\nstart\nshow port info 0",
    );
    assert!(
        index() != before
            && info.contains("strip on")
            && info.contains("MAC address: 02:00:00:00:00:09"),
        "{info}"
    );
    wait_until_up("tap0");
    let mut kernel = TestPort::new("net_af_packet,iface=tap0");
    kernel.send(0, &[tagged(&numbered(0, 60), 0x8100, 5)]);
    assert_eq!(kernel.receive(1), [numbered(0, 60)]);
}

#[test]
fn events_are_reported_unless_they_are_masked() {
    require!(isolate());
    veth("near", "far");
    for (flags, is_shown) in [
        ("", true),
        ("--mask-event=intr_lsc", false),
        ("--mask-event=all --print-event=intr_lsc --print-event=flow_aged", true),
    ] {
        run("ip link set far up");
        wait_until_up("near");
        let folder = Folder::new();
        let mut running =
            folder.prompt(&format!("--no-huge --vdev net_af_packet0,iface=near -- -i {flags}"));
        run("ip link set far down");
        eventually("the link is down", || {
            running.ask("show port info 0").contains("Link status: down")
        });
        accepts(
            &mut running,
            "flow create 0 ingress pattern eth / end actions age timeout 1 / end",
        );
        let mut running = running.until_it_prints("Port 0: flow aged event");
        assert_eq!(running.stdout().contains("link state change event"), is_shown, "{flags}");
        assert!(running.ask("flow aged 0 destroy").contains("total aged flows: 1"));
        assert_eq!(running.ask("flow list 0"), "");
    }
}

/// A veth has no flow control, and does not pad what a buffer split has left of a frame.
#[test]
fn a_card_has_flow_control_and_pads_short_frames() {
    require!(guest::with_two_idle("igb"));
    for card in ["card0", "card1"] {
        std::fs::write(format!("/proc/sys/net/ipv6/conf/{card}/disable_ipv6"), "1").unwrap();
        run(&format!("ip link set dev {card} up"));
    }
    ["card0", "card1"].into_iter().for_each(wait_until_up);
    let (folder, pause) = (Folder::new(), || {
        run("ethtool -a card0").split_whitespace().collect::<Vec<_>>().join(" ")
    });
    let (before, split) = (pause(), "--rx-offloads=0x100000 --rxpkts=34,0 --mbuf-size=256,0");
    let mut running =
        folder.prompt(&format!("--no-huge --vdev net_af_packet0,iface=card0 -- -i -a {split}"));
    let mut far = TestPort::new(guest::FAR_END);
    far.send(0, &[numbered(0, 290)]);
    assert_eq!(far.receive(1), [[&numbered(0, 290)[..34], &[0; 26]].concat()]);

    for (rx, tx) in [("on", "off"), ("off", "on")] {
        let set =
            format!("set flow_ctrl rx {rx} tx {tx} 0 0 0 0 mac_ctrl_frame_fwd off autoneg off 0");
        let shown = accepts(
            &mut running,
            &format!("stop\n{set}\nport stop 0\nport start 0\nshow port 0 flow_ctrl"),
        );
        assert!(
            shown.contains(&format!("Rx pause: {rx}\n   Tx pause: {tx}\nAutoneg: off")),
            "{shown}"
        );
        assert!(pause().contains(&format!("Autonegotiate: off RX: {rx} TX: {tx}")), "{}", pause());
    }
    running.interrupt().succeeded();
    eventually("it is as it was", || pause() == before);
}

#[test]
fn one_receive_queue_strips_tags_for_itself() {
    let commands = "port stop 0\nport 0 rxq 1 rx_offload vlan_strip on\nport start 0\n\
                    show port 0 rx_offload configuration";
    let input: Vec<_> = sequence(40, 60).iter().map(|frame| tagged(frame, 0x8100, 5)).collect();
    let (output, printed) = through(&input, "--rxq=2 --txq=2 --rss-udp", commands);
    assert!(printed.contains("Queue[ 0] :\n  Queue[ 1] : VLAN_STRIP\n"), "{printed}");
    let stripped = output.iter().filter(|frame| frame.len() == 60).count();
    assert!(output.len() == 40 && (1..40).contains(&stripped), "{stripped}");
}
