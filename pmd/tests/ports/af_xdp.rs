//! XDP sockets on veth pairs, in a namespace of the test's own.

use std::process::Command;

use pollmode::{Burst, DropReason};
use pollmode_testbed::conformance::{Rig, Wire};
use pollmode_testbed::frames::{mixed, numbered, sequence, serial};
use pollmode_testbed::host::{alone, program, run};
use pollmode_testbed::network::{isolate, veth, veth_with_queues};
use pollmode_testbed::test_port::TestPort;
use pollmode_testbed::{eventually, extra, require};
use rustix::net::{AddressFamily, sockopt};
use rustix::process::{PidfdFlags, PidfdGetfdFlags, getpid, pidfd_getfd, pidfd_open};

use crate::assert_says;

fn xdp(arguments: &str) -> TestPort {
    TestPort::new(&format!("net_af_xdp,iface={arguments}"))
}

fn packet(name: &str) -> TestPort {
    TestPort::new(&format!("net_af_packet,iface={name}"))
}

#[test]
fn the_best_mode_that_works_is_reported_and_a_forced_one_fails_with_the_reason() {
    require!(isolate());
    veth("a", "b");
    run("ip link add name bridge up type bridge");
    for (arguments, datapath, hook) in [
        ("a", "native", " xdp "),
        ("a,mode=skb", "generic", "xdpgeneric"),
        ("bridge", "generic", "xdpgeneric"),
    ] {
        let port = xdp(arguments);
        assert_eq!(port.port.info().datapath, datapath);
        assert_says(&run("ip link"), &[hook]);
    }
    assert_says(
        &TestPort::error_of("net_af_xdp,iface=bridge,mode=drv"),
        &["refuses native XDP", "its driver has none"],
    );
    run("ip link set dev b mtu 9000");
    assert_says(
        &TestPort::error_of("net_af_xdp,iface=a,mode=drv"),
        &["MTU is too large", "both ends the same"],
    );
    for (arguments, says) in [
        ("mode=hw", "mode=drv"),
        ("xdp_prog=a.o", "use_pinned_map=1"),
        ("dp_path=map", "use_pinned_map"),
        ("use_pinned_map=1", "/tmp/afxdp_dp/a/xsks_map"),
        ("queue_count=2", "has no queue 1"),
    ] {
        assert_says(&TestPort::error_of(&format!("net_af_xdp,iface=a,{arguments}")), &[says]);
    }
    eventually("nothing is left attached", || !run("ip link").contains("xdp"));
}

#[test]
fn a_queue_can_be_taken_again_at_once_but_not_twice() {
    require!(isolate());
    veth("a", "b");
    let mut far = packet("b");
    for _ in 0..20 {
        far.expect_to_reach(&mut xdp("a"), &sequence(3, 60), 3);
    }
    assert_says(
        &TestPort::error_of("net_af_xdp0,iface=a net_af_xdp1,iface=a"),
        &["queue 0 of `a` is in use", "start_queue"],
    );
}

#[test]
fn receiving_goes_on_after_a_stall_an_empty_pool_and_many_ring_wraps() {
    require!(isolate());
    veth("a", "b");
    let (mut port, mut far) = (
        TestPort::with("net_af_xdp,iface=a", |port| port.rx_depth = Some(64)).unwrap(),
        packet("b"),
    );
    far.send(0, &sequence(100, 60));
    let pool = port.port.pool();
    let mut hoard: Vec<_> = std::iter::from_fn(|| port.caches.of(&pool).alloc(0)).collect();
    let free = hoard.len();
    eventually("the ring is empty", || {
        hoard.extend(port.poll_queue(0));
        hoard.len() == free + 64
    });
    assert!(port.port.stats().rx.alloc_failures > 0);
    assert_eq!(
        [port.port.stats().rx.dropped(DropReason::Missed), extra(&port.port, "xsk_rx_dropped")],
        [36; 2]
    );
    drop(hoard);
    assert!(port.poll().is_empty());
    far.expect_to_reach(&mut port, &mixed(1000, 1514), 50);
    assert_eq!(extra(&port.port, "ethtool_rx_queue_0_xdp_packets"), 1100);
}

#[test]
fn one_call_sends_a_whole_burst_and_a_port_that_only_sends_leaves_arrivals_to_the_kernel() {
    require!(isolate());
    veth("a", "b");
    for arguments in ["", ",busy_budget=64"] {
        let mut port =
            TestPort::with(&format!("net_af_xdp,iface=a{arguments}"), |port| port.rx_queues = 0)
                .unwrap();
        let (mut far, frames, mut burst) = (packet("b"), sequence(500, 60), Burst::new(500));
        for frame in &frames {
            burst.push(port.caches.of(&port.port.pool()).alloc_copy(frame).unwrap()).unwrap();
        }
        assert_eq!(port.tx[0].send(&mut burst, &mut port.caches), 500);
        assert!(far.receive(500) == frames);
        far.expect_to_reach(&mut packet("a"), &frames[..5], 5);
    }
}

/// Asks the kernel about this process's only XDP socket.
fn is_busy_polled() -> bool {
    let process = pidfd_open(getpid(), PidfdFlags::empty()).unwrap();
    let socket = (0..1024)
        .filter_map(|number| pidfd_getfd(&process, number, PidfdGetfdFlags::empty()).ok())
        .find(|socket| sockopt::socket_domain(socket) == Ok(AddressFamily::XDP))
        .unwrap();
    let ask = format!(
        "from socket import *; print(socket({}, SOCK_RAW, 0, fileno=0).getsockopt(SOL_SOCKET, {}))",
        libc::AF_XDP,
        libc::SO_BUSY_POLL
    );
    let answer = Command::new("python3").args(["-c", &ask]).stdin(socket).output().unwrap();
    String::from_utf8(answer.stdout).unwrap().trim().parse::<u32>().unwrap() > 0
}

#[test]
fn a_socket_that_copies_is_busy_polled_only_on_request() {
    require!(program("python3"));
    require!(alone());
    require!(isolate());
    veth("a", "b");
    for (arguments, expected) in
        [("a", false), ("a,busy_budget=64", true), ("a,busy_budget=0", false)]
    {
        let _port = xdp(arguments);
        assert_eq!(is_busy_polled(), expected, "{arguments}");
    }
}

#[test]
fn every_queue_of_every_port_works_on_one_umem_in_any_order_of_closing() {
    require!(isolate());
    veth_with_queues("a", "b", 3);
    let device = |name| format!("net_af_xdp_{name},iface={name},queue_count=3,shared_umem=1");
    for first in [0, 1] {
        let mut wire = Wire::new(&Rig::new(&device("a"), &device("b")), |port| {
            (port.rx_queues, port.tx_queues) = (3, 3);
        });
        for queue in [1, 2] {
            let mut burst = wire.burst(&sequence(queue, 60));
            wire.sender.tx_queue(queue as u16).unwrap().send(&mut burst, &mut wire.caches);
            eventually("they arrive", || wire.poll(queue as usize, 32).len() == queue as usize);
        }
        let umems: std::collections::BTreeSet<_> = run("ss --xdp -e -a")
            .split("umem:id:")
            .skip(1)
            .map(|rest| rest.split(',').next().unwrap().to_owned())
            .collect();
        assert!(umems.len() <= 1, "{umems:?}");
        let (port, pool) = (wire.runtime.ports()[first].clone(), wire.sender.pool());
        port.stop();
        port.start().unwrap();
        assert!(wire.carry(&sequence(9, 60)) == sequence(9, 60));
        drop((wire, port));
        assert_eq!(pool.available(), pool.config().buffers as usize);
    }
}

#[test]
fn a_port_takes_every_queue_unless_some_are_named() {
    require!(isolate());
    veth_with_queues("a", "b", 3);
    let mut far = TestPort::with("net_af_xdp,iface=b", |port| port.tx_queues = 3).unwrap();
    let frames = sequence(3, 60);
    for (arguments, taken) in [("a", &frames[..]), ("a,start_queue=0", &frames[..1])] {
        let mut port = xdp(arguments);
        (0..3).rev().for_each(|queue| far.send(queue, &frames[queue..=queue]));
        let mut arrived = port.receive(taken.len());
        arrived.extend(port.poll());
        arrived.sort_by_key(|frame| serial(frame));
        assert!(arrived == taken, "{arguments}");
    }
}

#[test]
fn two_ports_can_split_an_interface() {
    require!(isolate());
    veth_with_queues("a", "b", 2);
    let mut second = TestPort::new("net_af_xdp0,iface=a,start_queue=1 net_af_xdp1,iface=a");
    let mut far =
        TestPort::with("net_af_xdp,iface=b,queue_count=2", |port| port.tx_queues = 2).unwrap();
    far.send(0, &[numbered(0, 60)]);
    far.send(1, &[numbered(1, 60)]);
    assert!(second.receive(1) == [numbered(1, 60)]);
    let (mut first, mut burst) = (second.runtime.ports()[1].rx_queue(0).unwrap(), Burst::new(8));
    eventually("it arrives", || first.receive(&mut burst, &mut second.caches) == 1);
}

#[test]
fn what_one_port_receives_another_sends_with_no_buffer_to_copy_into() {
    require!(isolate());
    veth("a", "b");
    veth("c", "d");
    let (mut input, mut source, mut sink) =
        (xdp("b net_af_xdp1,iface=c"), packet("a"), packet("d"));
    let (mut output, mut burst) = (input.runtime.ports()[1].tx_queue(0).unwrap(), Burst::new(20));
    let (pool, frames) = (input.port.pool(), mixed(20, 1514));
    let _hoard: Vec<_> = std::iter::from_fn(|| input.caches.of(&pool).alloc(0)).collect();
    source.send(0, &frames);
    eventually("they arrive", || {
        input.rx[0].receive(&mut burst, &mut input.caches) == 0 && burst.len() == 20
    });
    assert_eq!(output.send(&mut burst, &mut input.caches), 20);
    assert!(sink.receive(20) == frames);
}

#[test]
fn promiscuous_mode_reaches_the_interface_and_is_undone() {
    require!(isolate());
    veth("a", "b");
    let is = |count: u8| run("ip -d link show dev a").contains(&format!("promiscuity {count}"));
    let port = xdp("a");
    assert!(is(1));
    port.port.set_filter(pollmode::MacFilter::default()).unwrap();
    eventually("it is off", || is(0));
    port.port.set_filter(pollmode::MacFilter::promiscuous()).unwrap();
    drop(port);
    eventually("it is undone", || is(0));
}

#[test]
fn the_port_follows_its_interface_down_larger_and_away() {
    require!(isolate());
    veth("a", "b");
    let (mut port, frames) = (xdp("a"), sequence(5, 60));
    run("ip link set dev b down");
    port.until_link(false);
    assert!(!port.offer(0, &frames[0]));
    let sent = port.port.stats().tx;
    assert_eq!((sent.packets, sent.total_dropped()), (0, 0));

    run("ip link delete dev a");
    eventually("it is gone", || port.runtime.next_event() == Some(pollmode::Event::Removed(0)));
    run("ip link add name a mtu 9000 type veth peer name b mtu 9000");
    ["a", "b"].iter().for_each(|name| drop(run(&format!("ip link set dev {name} up"))));
    port.until_link(true);
    let (mut far, frames) = (packet("b"), mixed(200, 9014));
    far.until_link(true);
    far.expect_to_reach(&mut port, &frames, 10);
    port.expect_to_reach(&mut far, &frames, 10);
    port.finish();
}
