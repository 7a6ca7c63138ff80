//! `net_bonding` in 802.3ad mode: against Linux's bonding driver in the guest, and against itself.

use std::net::UdpSocket;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use pollmode::driver::MemberState::{Active, Down, Negotiating};
use pollmode::{Burst, DropReason};
use pollmode_testbed::frames::{self, Frame};
use pollmode_testbed::host::{Requirement, run};
use pollmode_testbed::network::{Neighbour, bonds_over_veths, isolate, veth};
use pollmode_testbed::test_port::TestPort;
use pollmode_testbed::{TIMEOUT, eventually, guest, require, tshark};

use crate::bonding::{flow, until_states};

const OURS: &str = "02:00:00:00:00:01";
/// Longer than the short timeout, and than the three more seconds until a partner is given up.
const SEVERAL_TIMEOUTS: Duration = Duration::from_secs(7);

/// Linux at 192.0.2.2, with a bond over `far0` and `far1`, whose peers are `m0` and `m1`.
struct Linux {
    host: Neighbour,
    socket: UdpSocket,
}

impl Linux {
    fn new() -> Requirement<Self> {
        guest::shared().and_then(|()| isolate())?;
        let host = Neighbour::empty();
        (0..2).for_each(|nth| host.add_link(&format!("m{nth}"), &format!("far{nth}")));
        let socket = host.inside(|| {
            run("ip link add up0 address 02:00:00:00:00:02 type bond mode 802.3ad lacp_rate fast miimon 100 xmit_hash_policy layer3+4");
            for far in ["far0", "far1"] {
                run(&format!("ip link set {far} down"));
                run(&format!("ip link set {far} master up0"));
            }
            run("ip link set up0 up");
            run("ip address add 192.0.2.2/24 dev up0");
            run(&format!("ip neighbour add 192.0.2.1 lladdr {OURS} dev up0"));
            UdpSocket::bind("192.0.2.2:7").unwrap()
        });
        socket.set_read_timeout(Some(TIMEOUT)).unwrap();
        Ok(Self { host, socket })
    }

    /// For each member, how many of its two ends Linux has as in sync, collecting and distributing.
    fn aggregated(&self) -> [usize; 2] {
        let report =
            self.host.inside(|| std::fs::read_to_string("/proc/thread-self/net/bonding/up0"));
        let report = report.unwrap();
        ["far0", "far1"].map(|far| {
            let own = report.split("Slave Interface: ").find(|part| part.starts_with(far)).unwrap();
            own.matches("port state: 63\n").count() * usize::from(own.contains(OURS))
        })
    }

    #[track_caller]
    fn until_aggregated(&self, members: [usize; 2]) {
        eventually(&format!("Linux has {members:?}"), || self.aggregated() == members);
    }

    /// Checks that 32 connections work both ways.
    #[track_caller]
    fn exchange(&self, bond: &mut TestPort) {
        for port in 5000..5032 {
            let mut buffer = [0; 64];
            bond.send(0, &[datagram(port, 7)]);
            eventually("it has left", || !bond.tx[0].reap(&mut bond.caches));
            let (len, from) = self.socket.recv_from(&mut buffer).unwrap();
            assert_eq!(from.port(), port);
            self.socket.send_to(&buffer[..len], from).unwrap();
            eventually("the reply has come", || {
                bond.poll().iter().any(|frame| frame[36..38] == port.to_be_bytes())
            });
        }
    }
}

fn datagram(from: u16, to: u16) -> Frame {
    let ethernet = etherparse::PacketBuilder::ethernet2([2, 0, 0, 0, 0, 1], [2, 0, 0, 0, 0, 2]);
    let mut frame = Vec::new();
    ethernet
        .ipv4([192, 0, 2, 1], [192, 0, 2, 2], 64)
        .udp(from, to)
        .write(&mut frame, &[7; 18])
        .unwrap();
    frame
}

fn device(members: &[u8]) -> String {
    let members: Vec<_> =
        members.iter().map(|nth| format!("member=net_af_packet{nth}(iface=m{nth})")).collect();
    format!(
        "net_bonding0,mode=802.3ad,lacp_rate=fast,xmit_policy=l34,mac={OURS},{}",
        members.join(",")
    )
}

/// Checks, until the time is over, that neither end lets go of a member.
fn stays_aggregated(linux: &Linux, bond: &mut TestPort, mut work: impl FnMut(&mut TestPort)) {
    let start = Instant::now();
    while start.elapsed() < SEVERAL_TIMEOUTS {
        work(bond);
        assert_eq!(linux.aggregated(), [2; 2], "after {:?}", start.elapsed());
        assert!(bond.port.bond().unwrap().members.iter().all(|member| member.state == Active));
    }
}

#[test]
fn it_aggregates_with_linux_when_idle_and_under_full_load() {
    let linux = require!(Linux::new());
    let mut bond = TestPort::new(&device(&[0, 1]));
    until_states(&bond, &[Active; 2]);
    linux.until_aggregated([2; 2]);
    // Nobody polls the port, or sends on it.
    stays_aggregated(&linux, &mut bond, |_| std::thread::sleep(Duration::from_millis(100)));
    linux.exchange(&mut bond);
    for member in bond.port.bond().unwrap().members {
        assert_eq!(member.partner.unwrap().to_string(), "02:00:00:00:00:02");
        assert!(member.rx.packets > 8 + 7 && member.tx.packets > 8 + 7, "{member:?}");
    }

    // Each end sends all that it can, and ours reads too little to keep up.
    let (is_over, mut taken, before) = (AtomicBool::new(false), 0, bond.port.stats().tx);
    let deadline = Instant::now() + 2 * SEVERAL_TIMEOUTS;
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let is_on = |_: &u16| !is_over.load(Ordering::Relaxed) && Instant::now() < deadline;
            for port in (6000..6064).cycle().take_while(is_on) {
                let _ = linux.socket.send_to(&[0; 18], ("192.0.2.1", port));
            }
        });
        let (pool, mut burst) = (bond.port.pool(), Burst::new(512));
        stays_aggregated(&linux, &mut bond, |bond| {
            for port in 0..burst.room() as u16 {
                burst.push(bond.caches.of(&pool).alloc_copy(&datagram(port, 9)).unwrap()).unwrap();
            }
            taken += bond.tx[0].send(&mut burst, &mut bond.caches) as u64;
            bond.poll();
        });
        is_over.store(true, Ordering::Relaxed);
    });
    assert!(bond.port.stats().rx.dropped(DropReason::Missed) > 0, "the load was not full");
    eventually("the port has counted its own packets, and no LACPDU", || {
        let (_, sent) = (bond.poll(), bond.port.stats().tx.since(&before));
        (sent.packets + sent.total_dropped(), sent.bytes) == (taken, 60 * sent.packets)
    });
}

#[test]
fn it_survives_the_loss_of_each_member_and_tells_linux_of_one_that_leaves() {
    let linux = require!(Linux::new());
    let mut bond = TestPort::new(&device(&[0, 1]));
    for (lost, states) in [(0, [Down, Active]), (1, [Active, Down])] {
        until_states(&bond, &[Active; 2]);
        linux.until_aggregated([2; 2]);
        linux.exchange(&mut bond);
        linux.host.inside(|| run(&format!("ip link set far{lost} down")));
        until_states(&bond, &states);
        eventually("Linux has seen it", || {
            linux
                .host
                .inside(|| run(&format!("ip -d link show far{lost}")))
                .contains("mii_status DOWN")
        });
        linux.exchange(&mut bond);
        linux.host.inside(|| run(&format!("ip link set far{lost} up")));
    }
    until_states(&bond, &[Active; 2]);
    linux.until_aggregated([2; 2]);

    let mut config = bond.runtime.config();
    config.ports[0].0 = device(&[1]).parse().unwrap();
    bond.runtime.reconfigure(config).unwrap();
    assert_eq!(bond.port.bond().unwrap().members[0].state, Active);
    linux.until_aggregated([0, 2]);
    linux.exchange(&mut bond);
}

#[test]
fn without_a_partner_it_carries_nothing_and_its_lacpdus_are_well_formed() {
    require!(isolate());
    veth("m0", "far0");
    let (mut far, mut bond) =
        (TestPort::new("net_af_packet,iface=far0"), TestPort::new(&device(&[0])));
    until_states(&bond, &[Negotiating]);
    assert!(!bond.offer(0, &flow(0, false)) && bond.tx[0].refusal_reason() == DropReason::LinkDown);
    let fields =
        ["eth.dst", "lacp.actor.sysid", "lacp.actor.port", "lacp.actor.state", "_ws.expert"];
    let dissected = tshark::dissected(&far.receive(1), &fields);
    assert_eq!(
        dissected[0].split_whitespace().collect::<Vec<_>>(),
        ["eth:slow:lacp", "01:80:c2:00:00:02", OURS, "1", "0xc7"]
    );
    bond.finish();
}

#[test]
fn ports_that_only_send_or_only_receive_aggregate_too_and_unpolled_frames_wait() {
    let [a, b] = require!(bonds_over_veths(2, "mode=4,xmit_policy=l34"));
    let mut sender = TestPort::with(&a, |port| port.rx_queues = 0).unwrap();
    let mut receiver =
        TestPort::with(&b, |port| (port.tx_queues, port.rx_depth) = (0, Some(256))).unwrap();
    [&sender, &receiver].into_iter().for_each(|bond| until_states(bond, &[Active; 2]));
    let arrived = |receiver: &TestPort| -> u64 {
        receiver.port.bond().unwrap().members.iter().map(|member| member.rx.bytes).sum()
    };
    for batch in 0..3 {
        let before = arrived(&receiver);
        sender.send(
            0,
            &(0..100).map(|nth| frames::numbered(100 * batch + nth, 1000)).collect::<Vec<_>>(),
        );
        eventually("the bond has read them", || arrived(&receiver) >= before + 100_000);
    }
    assert_eq!(receiver.receive(256).len(), 256);
    assert_eq!(receiver.port.stats().rx.dropped(DropReason::Missed), 44);
    assert_eq!((sender.port.stats().tx.packets, sender.port.stats().rx.total_dropped()), (300, 0));

    // At the slow rate, silence would take 90 seconds to be noticed.
    receiver.finish();
    until_states(&sender, &[Negotiating; 2]);
    sender.finish();
}

#[test]
fn bonds_that_have_the_same_spare_address_aggregate() {
    let socket = pollmode_testbed::network::socket_name();
    let bonds = ["server", "client"].map(|role| {
        TestPort::new(&format!(
            "net_bonding0,mode=4,member=net_memif0(socket={socket},role={role})"
        ))
    });
    assert_eq!(bonds[0].port.info().mac, bonds[1].port.info().mac);
    bonds.iter().for_each(|bond| until_states(bond, &[Active]));
}
