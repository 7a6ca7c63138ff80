//! Ports on Linux's drivers for emulated cards, with default settings. `ci/lab` runs this on each card, kernel and driver.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use pollmode::DropReason;
use pollmode_testbed::conformance::{Rig, Wire};
use pollmode_testbed::frames::{Frame, mixed, numbered, sequence, serial, tagged};
use pollmode_testbed::guest::{has_current_kernel, port_on_card, set_link, with_kernel_cards};
use pollmode_testbed::host::run;
use pollmode_testbed::network::{Neighbour, wait_until_up};
use pollmode_testbed::{TIMEOUT, eventually, require};

use crate::process::Folder;

/// One test has all the steps, since a guest is slow to boot.
#[test]
fn a_card_carries_everything_and_is_left_as_it_was() {
    require!(with_kernel_cards());
    let settings = || {
        wait_until_up("card0");
        ["ip -d link show dev card0", "ethtool -k card0", "ethtool -g card0"].map(run)
    };
    let before = settings();
    a_capture_crosses(0, 1);
    a_capture_crosses(1, 0);
    the_ledger_balances_through_flaps();
    a_sender_accounts_for_what_it_held_at_a_flap();
    bench_names_the_card();
    tcp_crosses_a_bridge();
    run("ip link set dev card0 up");
    eventually("the card is as it was", || settings() == before);
}

/// The order of different flows is lost where a card has several queues.
fn sorted(mut frames: Vec<Frame>) -> Vec<Frame> {
    frames.sort_unstable();
    frames
}

fn a_capture_crosses(from: usize, to: usize) {
    let mut frames = mixed(800, 1514);
    frames.retain(|frame| frame.len() >= 60);
    frames
        .extend([tagged(&numbered(1, 1514), 0x8100, 0x2005), tagged(&numbered(2, 60), 0x88a8, 7)]);
    let folder = Folder::with_input(&frames);
    let receiver =
        format!("--vdev {} --vdev net_pcap9,tx_pcap=out.pcap -- -i -a", port_on_card(to));
    let mut receiver = folder.spawn(&receiver).until_it_prints("testpmd> ");
    wait_until_up(&format!("card{to}"));
    let sender = format!("--vdev net_pcap9,rx_pcap=in.pcap --vdev {}", port_on_card(from));
    folder.run(&format!("{sender} -- --exit-on-eof")).succeeded();
    let len = |name| std::fs::metadata(folder.path(name)).unwrap().len();
    let start = Instant::now();
    while len("out.pcap") < len("in.pcap") {
        assert!(
            start.elapsed() < TIMEOUT,
            "some never came: {}",
            receiver.ask("show port xstats 0")
        );
        std::thread::sleep(Duration::from_millis(10));
    }
    let info = receiver.ask("show port info 0");
    if port_on_card(to).starts_with("net_af_xdp") && has_current_kernel() {
        assert!(info.contains("Datapath: zero-copy"), "{info}");
    }
    if run(&format!("ethtool -i card{to}")).contains("driver: igb") {
        let counters = receiver.ask("show port xstats 0");
        assert!(counters.contains("rx_flow_control_xoff"), "{counters}");
    }
    receiver.interrupt().succeeded();
    assert!(sorted(folder.frames("out.pcap")) == sorted(frames));
}

fn the_ledger_balances_through_flaps() {
    let mut wire = Wire::new(&Rig::new(&port_on_card(0), &port_on_card(1)), |_| ());
    let (frames, mut sent) = (sequence(200, 200), 0);
    let switches: [fn(bool); 2] = [
        |is_up| set_link("card0", is_up),
        |is_up| drop(run(&format!("ip link set dev card0 {}", if is_up { "up" } else { "down" }))),
    ];
    for switch in switches {
        assert!(sorted(wire.carry(&frames)) == sorted(frames.clone()));
        sent += frames.len();
        wire.settle(sent);
        switch(false);
        eventually("the link is down", || !wire.sender.info().link_up);
        let mut burst = wire.burst(&frames);
        assert_eq!(wire.send(&mut burst), 0);
        switch(true);
        let mut arrived = wire.pass(burst, 32, frames.len());
        arrived.sort_by_key(|frame| serial(frame));
        assert!(arrived == frames);
        sent += frames.len();
        assert!(wire.settle(sent).is_empty());
    }
    let (tx, rx) = (wire.sender.stats().tx, wire.receiver.stats().rx);
    assert_eq!([tx.total_dropped(), rx.dropped(DropReason::Missed)], [0, 0]);
}

/// The card and the cable lose what they hold, so only the sender's side can balance.
fn a_sender_accounts_for_what_it_held_at_a_flap() {
    let mut wire = Wire::new(&Rig::new(&port_on_card(0), &port_on_card(1)), |_| ());
    let (mut taken, mut arrived) = (0, Vec::new());
    std::thread::scope(|scope| {
        let flap = scope
            .spawn(|| ["down", "up"].map(|state| run(&format!("ip link set dev card0 {state}"))));
        eventually("it has flapped, and sent", || {
            let frames: Vec<_> = (taken..taken + 8).map(|serial| numbered(serial, 200)).collect();
            let mut burst = wire.burst(&frames);
            let count = wire.send(&mut burst);
            taken += count as u32;
            arrived.extend(wire.poll_all(32));
            flap.is_finished() && count > 0
        });
    });
    eventually("each is sent or dropped", || {
        arrived.extend(wire.poll_all(32));
        let tx = wire.sender.stats().tx;
        tx.packets + tx.total_dropped() == u64::from(taken)
    });
    assert!(arrived.iter().all(|frame| *frame == numbered(serial(frame), 200)));
    let serials: BTreeSet<_> = arrived.iter().map(|frame| serial(frame)).collect();
    assert_eq!(serials.len(), arrived.len(), "some came twice");
}

fn bench_names_the_card() {
    let (folder, [tx, rx]) = (Folder::new(), [0, 1].map(port_on_card));
    let flags = "--sizes 1518 --rate 100pps --trial 200ms --repeat 1 --json out.json";
    folder
        .pollmode(&format!("bench latency --tx {tx} --rx {rx} {flags}"))
        .wait()
        .printed(&["Latency"]);
    let settings = &folder.json("out.json")["settings"];
    let card = settings["tx_card"].as_str().unwrap();
    assert!(card.starts_with("card0, ") && card.contains(" at 0000:00:08.0"), "{card}");
    // A virtio card has no speed.
    let has_speed = card.ends_with(", 1000 Mbit/s");
    assert_eq!([has_speed, settings["max_rate"] != "max"], [card.contains("igb"); 2], "{settings}");
}

/// Between a host on the far card and one on a veth, whose offloads stay on.
fn tcp_crosses_a_bridge() {
    let (far, near) = (Neighbour::taking("card1", 1), Neighbour::new("card2", 2));
    let bridge = format!("--vdev {} --vdev {} -- -i -a", port_on_card(0), port_on_card(2));
    let folder = Folder::new();
    let bridge = folder.spawn(&bridge).until_it_prints("testpmd> ");
    wait_until_up("card0");
    far.copy_to(&near, "192.0.2.2", 2 << 20);
    near.copy_to(&far, "2001:db8::1", 2 << 20);
    bridge.interrupt().succeeded();
}
