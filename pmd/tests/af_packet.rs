//! What is particular to packet sockets, on veth pairs in a namespace of the test's own.

use std::net::UdpSocket;
use std::os::fd::AsRawFd;

use pollmode::header::MacAddr;
use pollmode::{
    Config, DropReason, ErrorKind, Event, MacFilter, Plan, PortConfig, Runtime, Steering,
};
use pollmode_testbed::conformance::{Rig, Wire};
use pollmode_testbed::frames::{self, numbered, sequence};
use pollmode_testbed::host::{self, run};
use pollmode_testbed::network::{Neighbour, isolate, veth};
use pollmode_testbed::{eventually, require};

fn rig(sender: &str, receiver: &str) -> Rig {
    Rig::new(&format!("net_af_packet1,iface={sender}"), &format!("net_af_packet0,iface={receiver}"))
}

fn pair(arguments: &str) -> Rig {
    veth("a", "b");
    rig(&format!("a{arguments}"), &format!("b{arguments}"))
}

#[test]
fn only_inbound_frames_of_the_named_interface_are_received() {
    require!(isolate());
    veth("a", "b");
    run("ip link set lo up");
    for queues in [1, 2] {
        // The same interface sends, through the path on which the kernel shows frames to listeners.
        let mut same =
            Wire::new(&rig("a,qdisc_bypass=0", "a,qpairs=2"), |port| port.rx_queues = queues);
        let mut looped =
            Wire::new(&rig("lo,qdisc_bypass=0", "lo,qpairs=2"), |port| port.rx_queues = queues);
        let mut burst = same.burst(&sequence(10, 60));
        assert_eq!(same.send(&mut burst), 10);
        assert_eq!(looped.carry(&sequence(10, 60)).len(), 10);
        assert!(looped.poll_all(32).is_empty() && same.poll_all(32).is_empty());
        assert_eq!(same.receiver.stats().rx.total_dropped(), 0);
    }
}

#[test]
fn a_port_that_starts_during_a_flood_receives_from_no_other_interface_and_nothing_twice() {
    require!(isolate());
    veth("c", "d");
    let mut flood = Wire::new(&pair(""), |_| ());
    let flooding = std::sync::atomic::AtomicBool::new(true);
    let (mut elsewhere, mut serials) = std::thread::scope(|scope| {
        scope.spawn(|| {
            for serial in
                (0..2_000_000).take_while(|_| flooding.load(std::sync::atomic::Ordering::Relaxed))
            {
                let mut burst = flood.burst(&[numbered(serial, 60)]);
                flood.send(&mut burst);
            }
        });
        let elsewhere = Wire::new(&rig("c", "d"), |_| ());
        let mut fanned = Wire::new(&rig("c", "b,qpairs=4"), |port| port.rx_queues = 4);
        let mut serials = Vec::new();
        eventually("the flood is heard", || {
            serials.extend(fanned.poll_all(512).iter().map(|frame| frames::serial(frame)));
            serials.len() > 500
        });
        flooding.store(false, std::sync::atomic::Ordering::Relaxed);
        (elsewhere, serials)
    });
    assert!(elsewhere.poll_all(32).is_empty());
    serials.sort_unstable();
    assert!(serials.is_sorted_by(|earlier, later| earlier < later));
}

#[test]
fn fanout_keeps_the_kernels_queues_and_each_flow_on_one() {
    require!(isolate());
    let mut wire = Wire::new(&pair(",qpairs=3"), |port| port.rx_queues = 3);
    assert_eq!(wire.receiver.info().steering, Steering::Device);
    let mut burst = wire.burst(&sequence(502, 60));
    assert_eq!(wire.send(&mut burst), 502);
    for queue in 0..3 {
        let serials: Vec<_> =
            wire.poll(queue, 512).iter().map(|packet| frames::serial(packet.data())).collect();
        let (first_lap, second_lap) = serials.split_at(serials.len() / 2);
        assert!(
            !first_lap.is_empty()
                && first_lap.iter().map(|serial| serial + 251).eq(second_lap.iter().copied())
        );
    }
    assert_eq!(wire.receiver.stats().rx.packets, 502);
}

#[test]
fn kernel_drops_are_missed_and_add_up_across_readings_and_restarts() {
    require!(isolate());
    let mut wire = Wire::new(&pair(",framecnt=64"), |_| ());
    for round in 1..=3 {
        let mut burst = wire.burst(&sequence(100, 60));
        eventually("all is sent", || wire.send(&mut burst) == 0);
        assert_eq!(wire.poll_all(512).len(), 64);
        for _ in 0..2 {
            assert_eq!(wire.receiver.stats().rx.dropped(DropReason::Missed), 36 * round);
        }
        wire.receiver.stop();
        wire.receiver.start().unwrap();
    }
}

#[test]
fn an_mtu_raised_from_outside_is_followed_unless_the_port_has_its_own() {
    require!(isolate());
    let mut wire = Wire::new(&pair(""), |_| ());
    let mut strict = Wire::new(&rig("a", "b"), |port| port.mtu = Some(1500));
    let mut narrow = Wire::new(&rig("a", "b,framesz=256"), |_| ());
    run("ip link set dev a mtu 9000");
    run("ip link set dev b mtu 9000");
    eventually("the ports notice", || {
        [&wire.sender, &wire.receiver, &narrow.receiver].iter().all(|port| port.info().mtu == 9000)
    });

    let sent = [numbered(0, 9014), numbered(1, 60)];
    assert!(wire.carry(&sent) == sent);
    assert!(narrow.poll_all(32) == sent, "a frame longer than its slot is fetched whole");
    assert!(strict.poll_all(32) == sent[1..]);
    assert_eq!(strict.receiver.stats().rx.dropped(DropReason::Oversize), 1);
}

#[test]
fn a_frame_that_the_interface_refuses_does_not_strand_the_rest() {
    require!(isolate());
    let rig = pair(",framecnt=8");
    run("ip link set dev b mtu 600");
    let mut wire = Wire::new(&rig, |_| ());
    for _ in 0..10 {
        let sent = [
            numbered(0, 60),
            numbered(1, 1500),
            numbered(2, 1500),
            numbered(3, 60),
            numbered(4, 1500),
        ];
        let mut burst = wire.burst(&sent);
        assert_eq!(wire.send(&mut burst), 5);
        assert!(wire.poll_all(32) == [&sent[0][..], &sent[3]]);
    }
    let tx = wire.sender.stats().tx;
    assert_eq!((tx.packets, tx.dropped(DropReason::DeviceError)), (20, 30));
}

#[test]
fn a_slow_interface_pushes_back_and_closing_waits_for_it() {
    require!(isolate().and(host::program("tc")));
    veth("a", "b");
    // A veth has a queue for each CPU, so frames from the shaper's timer could be overtaken from another.
    pollmode::pin_current_thread(&[rustix::thread::sched_getcpu()]).unwrap();
    run("tc qdisc add dev a root tbf rate 20mbit burst 2000 limit 100000");
    let mut wire = Wire::new(&rig("a,qdisc_bypass=0,framecnt=16", "b"), |_| ());
    let sent = sequence(400, 1000);
    let (mut burst, mut refusals) = (wire.burst(&sent), 0);
    eventually("all is taken", || {
        wire.send(&mut burst);
        refusals += burst.len();
        burst.is_empty()
    });
    wire.sender.stop();
    assert!(refusals > 0);
    assert!(wire.settle(400) == sent);
}

#[test]
fn odd_ring_sizes_work_or_name_the_broken_constraint() {
    require!(isolate());
    veth("a", "b");
    for (arguments, mtu) in [
        ("", 68),
        (",framesz=1600,framecnt=37", 1500),
        (",blocksz=12288,framesz=2000", 1500),
        (",blocksz=4096", 3000),
    ] {
        let mut wire =
            Wire::new(&rig(&format!("a{arguments}"), &format!("b{arguments}")), |port| {
                port.mtu = Some(mtu);
            });
        let sent = sequence(700, usize::from(mtu) + 14);
        assert!(wire.carry(&sent) == sent, "{arguments}");
    }
    for (arguments, mtu, complaint) in [
        ("blocksz=5000", 1500, "multiple of the page size"),
        ("framesz=2040", 1500, "multiple of 16"),
        ("framesz=2048", 9000, "at least 9104"),
        ("blocksz=4096", 9000, "does not fit `blocksz=4096`"),
        ("framesz=1048576,framecnt=1048576", 1500, "over 2 GiB"),
    ] {
        let error =
            Plan::new(rig("a", &format!("b,{arguments}")).config(|port| port.mtu = Some(mtu)))
                .unwrap_err();
        assert!(
            error.kind() == ErrorKind::Config && error.to_string().contains(complaint),
            "{error}"
        );
    }
}

#[test]
fn what_was_changed_on_the_interface_is_undone() {
    require!(isolate());
    veth("a", "b");
    let shows = |text: &str| run("ip -d link show dev a").contains(text);
    let (mut config, mut port) = (Config::default(), PortConfig::default());
    port.mtu = Some(9000);
    config.add_port("net_af_packet0,iface=a".parse().unwrap(), port);
    let runtime = Runtime::start(Plan::new(config).unwrap()).unwrap();
    assert!(shows("mtu 9000") && shows("promiscuity 1"));

    let mut filter = MacFilter::default();
    filter.macs.insert(MacAddr([1, 0, 0x5e, 0, 0, 0x42]));
    runtime.ports()[0].set_filter(filter).unwrap();
    eventually("promiscuous mode ends", || shows("promiscuity 0"));
    assert!(run("ip maddress show dev a").contains("01:00:5e:00:00:42"));
    drop(runtime);
    eventually("the group is left", || {
        !run("ip maddress show dev a").contains("01:00:5e:00:00:42")
    });
    assert!(shows("mtu 1500"));
}

#[test]
fn a_link_that_goes_down_or_is_replaced_comes_back_by_itself() {
    for arguments in ["", ",qdisc_bypass=0"] {
        require!(isolate());
        survives_each_fault(Wire::new(&pair(arguments), |_| ()));
    }
}

fn survives_each_fault(mut wire: Wire) {
    let elsewhere = Neighbour::empty();
    let (lend, here) = (
        format!("ip link set dev a netns {}", elsewhere.path()),
        std::fs::File::open("/proc/thread-self/ns/net").unwrap(),
    );
    let take_back = || {
        let here = format!("/proc/{}/fd/{}", std::process::id(), here.as_raw_fd());
        elsewhere.inside(|| run(&format!("ip link set dev a netns {here}")));
        run("ip link set dev a up");
    };
    let faults: [(&str, &dyn Fn()); 4] = [
        (&lend, &take_back),
        ("ip link set dev a down", &|| drop(run("ip link set dev a up"))),
        ("ip link set dev b down", &|| drop(run("ip link set dev b up"))),
        ("ip link del dev a", &|| veth("a", "b")),
    ];
    for (fault, repair) in faults {
        run(fault);
        eventually("the loss is reported", || {
            wire.runtime.next_event() == Some(Event::LinkDown(1))
        });
        let mut burst = wire.burst(&sequence(5, 60));
        assert_eq!(wire.send(&mut burst), 0, "{fault}");
        assert_eq!(wire.sender.stats().tx.total_dropped(), 0);

        repair();
        eventually("the return is reported", || {
            wire.runtime.next_event() == Some(Event::LinkUp(1))
        });
        wire.adopt_settings();
        assert!(wire.carry(&sequence(50, 60)) == sequence(50, 60));
        assert!(run("ip -d link show dev a").contains("promiscuity 1"), "{fault}");
    }
}

#[test]
#[expect(unsafe_code, reason = "`UDP_SEGMENT` has no safe wrapper")]
fn udp_that_the_kernel_left_unfinished_arrives_as_it_would_on_a_wire() {
    require!(isolate());
    let neighbour = Neighbour::new("near", 1);
    let mut wire = Wire::new(&rig("near", "near"), |_| ());
    let socket = neighbour.inside(|| {
        run("ip neighbour add 192.0.2.2 lladdr 02:00:00:00:00:02 dev eth0");
        UdpSocket::bind("192.0.2.1:0").unwrap()
    });
    let payload = frames::noise(1, 50_001);
    socket.send_to(&payload[..333], "192.0.2.2:9").unwrap();
    let size: libc::c_int = 1000;
    let (descriptor, value) = (socket.as_raw_fd(), (&raw const size).cast());
    // SAFETY: the pointer and the length describe `size`.
    let result =
        unsafe { libc::setsockopt(descriptor, libc::SOL_UDP, libc::UDP_SEGMENT, value, 4) };
    assert_eq!(result, 0);
    socket.send_to(&payload, "192.0.2.2:9").unwrap();

    let mut arrived = Vec::new();
    eventually("the datagrams arrive", || {
        // Fewer at a time than there are pieces, so that cutting must pause.
        arrived.extend(wire.poll_all(7).into_iter().filter(|frame| frame[12..14] == [8, 0]));
        arrived.len() == 52
    });
    for (frame, expected) in
        arrived.iter().zip([&payload[..333]].into_iter().chain(payload.chunks(1000)))
    {
        let (ip, rest) = etherparse::Ipv4Header::from_slice(&frame[14..]).unwrap();
        let (udp, data) = etherparse::UdpHeader::from_slice(rest).unwrap();
        assert!(data == expected);
        assert_eq!(
            (ip.header_checksum, udp.checksum),
            (ip.calc_header_checksum(), udp.calc_checksum_ipv4(&ip, data).unwrap())
        );
    }
    let extra = wire.receiver.stats().extra;
    assert_eq!(extra, [("rx_offloaded_packets".into(), 1), ("rx_offloaded_pieces".into(), 51)]);
}

#[test]
fn pcap_rx_iface_also_sees_what_is_sent() {
    require!(isolate());
    veth("a", "b");
    let mut both = Wire::new(&Rig::new("net_pcap1,tx_iface=a", "net_pcap0,rx_iface=a"), |_| ());
    let mut inbound =
        Wire::new(&Rig::new("net_pcap1,iface=b,phy_mac=1", "net_pcap0,rx_iface_in=a"), |_| ());
    assert!(both.carry(&sequence(3, 60)) == sequence(3, 60));
    assert!(inbound.carry(&sequence(2, 70)) == sequence(2, 70));
    assert!(
        run("ip link show dev b").contains(&inbound.sender.info().mac.to_string().to_lowercase())
    );
}

/// Slows `a` down with a queue that makes room by dropping an older frame, and tells the sender that all is well.
fn add_lossy_qdisc(rate: &str, frames: usize) {
    run(&format!("tc qdisc add dev a root handle 1: tbf rate {rate} burst 2k limit 2k"));
    run(&format!("tc qdisc add dev a parent 1:1 pfifo_head_drop limit {frames}"));
}

#[test]
fn pcap_loses_no_frame_to_a_queueing_discipline() {
    require!(isolate().and(host::program("tc")));
    veth("a", "b");
    add_lossy_qdisc("100kbit", 10);
    let mut wire = Wire::new(&Rig::new("net_pcap1,tx_iface=a", "net_pcap0,rx_iface_in=b"), |_| ());
    assert!(wire.carry(&sequence(200, 60)) == sequence(200, 60));
}

#[test]
fn pcap_sends_past_a_queueing_discipline_that_is_added_later() {
    require!(isolate().and(host::program("tc")));
    veth("a", "b");
    let mut wire = Wire::new(&Rig::new("net_pcap1,tx_iface=a", "net_pcap0,rx_iface_in=b"), |_| ());
    add_lossy_qdisc("100kbit", 10);
    eventually("a frame passes it by", || {
        let before = run("tc -s qdisc show dev a");
        wire.carry(&sequence(1, 60));
        run("tc -s qdisc show dev a") == before
    });
    assert!(wire.carry(&sequence(200, 60)) == sequence(200, 60));
}

#[test]
fn a_sender_waits_for_the_queueing_discipline_of_a_lower_interface() {
    require!(isolate().and(host::program("tc")));
    veth("a", "b");
    run("ip link add link a name upper type macvlan mode passthru");
    run("ip link set dev upper up");
    add_lossy_qdisc("20mbit", 200);
    for sender in ["net_af_packet1,iface=upper", "net_pcap1,tx_iface=upper"] {
        let mut wire = Wire::new(&Rig::new(sender, "net_af_packet0,iface=b"), |_| ());
        let sent = sequence(400, 1000);
        let mut burst = wire.burst(&sent);
        eventually("all is taken", || {
            wire.send(&mut burst);
            burst.is_empty()
        });
        let qdiscs = run("tc -s qdisc show dev a");
        assert_eq!(qdiscs.matches("dropped 0,").count(), 2, "{sender}: {qdiscs}");
        let mut arrived = wire.settle(400);
        // Frames from the shaper's timer can be overtaken from another CPU.
        arrived.sort_by_key(|frame| frames::serial(frame));
        assert!(arrived == sent, "{sender}");
    }
}

#[test]
fn what_an_egress_filter_drops_is_counted_and_stalls_nothing() {
    require!(isolate().and(host::program("tc")));
    veth("a", "b");
    // Unlike a veth, it could be busy.
    run("ip link add link a name upper type macvlan mode passthru");
    run("ip link set dev upper up");
    run("tc qdisc add dev upper clsact");
    let drop_if_100_bytes_long = "4,128 0 0 0,21 0 1 100,6 0 0 2,6 0 0 0";
    let mut tc = std::process::Command::new("tc");
    tc.args("filter add dev upper egress bpf da bytecode".split(' ')).arg(drop_if_100_bytes_long);
    assert!(tc.status().unwrap().success());
    let mut wire = Wire::new(&rig("upper,qdisc_bypass=0", "b"), |_| ());
    // A second for each would outlast the test.
    let frames: Vec<_> =
        (0..600).map(|serial| numbered(serial, 99 + serial as usize % 2)).collect();
    let mut arrived = Vec::new();
    for frames in frames.chunks(30) {
        let burst = wire.burst(frames);
        arrived.extend(wire.pass(burst, 32, 15));
    }
    assert!(arrived.iter().eq(frames.iter().step_by(2)));
    let tx = wire.sender.stats().tx;
    assert_eq!((tx.packets, tx.dropped(DropReason::DeviceError)), (300, 300));
}

#[test]
fn a_bridges_mtu_is_left_to_follow_its_members() {
    require!(isolate());
    veth("a", "b");
    run("ip link add name bridge0 type bridge");
    run("ip link set dev a master bridge0");
    let start =
        || Runtime::start(Plan::new(rig("bridge0", "b").config(|port| port.mtu = Some(9000)))?);
    assert!(start().unwrap_err().to_string().contains("raise that of its members"));
    run("ip link set dev a mtu 9000");
    start().unwrap();
}
