//! Each example between network namespaces, against Linux's own stack, ping and curl.

use std::io::{BufRead, BufReader};
use std::net::{SocketAddr, UdpSocket};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use pollmode_testbed::host::{Requirement, program, run};
use pollmode_testbed::network::{Neighbour, isolate};
use pollmode_testbed::{TIMEOUT, eventually, require};
use rustix::process::{Pid, Signal, kill_process};

const A: &str = "net_af_packet0,iface=a";
const B: &str = "net_af_packet1,iface=b";

struct Example(Child, #[expect(dead_code, reason = "it is kept")] tempfile::TempDir);

macro_rules! start {
    ($name:literal, $($argument:expr),*) => {
        Example::start(Command::new(env!(concat!("CARGO_BIN_EXE_", $name)))$(.arg($argument))*)
    };
}

mod gateways;

impl Example {
    fn start(command: &mut Command) -> Self {
        let folder = tempfile::tempdir().unwrap();
        command
            .env("POLLMODE_RUNTIME_DIR", folder.path())
            .stdin(Stdio::piped())
            .stdout(Stdio::piped());
        Self(command.spawn().unwrap(), folder)
    }
}

impl Drop for Example {
    fn drop(&mut self) {
        let _ = (self.0.kill(), self.0.wait());
    }
}

/// 192.0.2.1 behind `a`, and 192.0.2.2 behind `b`.
fn two_hosts() -> Requirement<[Neighbour; 2]> {
    program("ping").and(program("curl")).and(isolate())?;
    Ok([Neighbour::new("a", 1), Neighbour::new("b", 2)])
}

fn pings(from: &Neighbour, to: &str) -> bool {
    from.inside(|| Command::new("ping").args(["-c1", "-W1", to]).output().unwrap().status.success())
}

#[test]
fn the_forwarder_carries_ping_and_tcp() {
    let [a, b] = require!(two_hosts());
    let _example = start!("forwarder", A, B);
    eventually("ping crosses", || pings(&a, "192.0.2.2"));
    a.copy_to(&b, "2001:db8::2", 4 << 20);
}

#[test]
fn the_switch_joins_three_hosts_and_spares_the_third_their_traffic() {
    let [a, b] = require!(two_hosts());
    let c = Neighbour::new("c", 3);
    let _example = start!("switch", A, B, "net_af_packet2,iface=c");
    eventually("ping crosses", || pings(&c, "192.0.2.1") && pings(&c, "192.0.2.2"));
    a.copy_to(&b, "192.0.2.2", 4 << 20);
    let counters = c.inside(|| std::fs::read_to_string("/proc/thread-self/net/dev").unwrap());
    let bytes = counters.split_whitespace().skip_while(|&word| word != "eth0:").nth(1).unwrap();
    assert!(bytes.parse::<u32>().unwrap() < 100_000, "{counters}");
}

#[test]
fn the_firewall_lets_connections_out_and_not_in() {
    let [inside, outside] = require!(two_hosts());
    let _example = start!("firewall", A, B, "3");
    let (near, far) = (inside.inside(udp(1)), outside.inside(udp(2)));
    let say = |from: &UdpSocket, to: &UdpSocket, word| {
        from.send_to(&[word], to.local_addr().unwrap()).unwrap();
    };
    eventually("ping goes out", || pings(&inside, "192.0.2.2"));
    for _ in 0..10 {
        inside.copy_to(&outside, "192.0.2.2", 200_000);
    }

    say(&far, &near, b'x');
    let stranger = inside.inside(udp(1));
    say(&far, &stranger, b'x');
    assert!(near.recv(&mut [0]).is_err());
    eventually("a question goes out", || (say(&near, &far, b'?'), far.recv(&mut [0])).1.is_ok());
    eventually("its answer comes in", || (say(&far, &near, b'!'), near.recv(&mut [0])).1.is_ok());
    assert!(stranger.recv(&mut [0]).is_err());
}

#[cfg(feature = "verbs")]
#[test]
fn the_firewall_finds_every_answer_between_a_card_and_a_software_port() {
    use pollmode::header::Frame;
    use pollmode_testbed::test_port::TestPort;
    use pollmode_testbed::{network::veth, softnic};

    require!(softnic::cabled("mlx5"));
    veth("c", "d");
    let [mut inside, mut outside] =
        ["b", "d"].map(|name| TestPort::new(&format!("net_af_packet,iface={name}")));
    let _example = start!("firewall", "net_verbs0,dev=soft0", "net_af_packet1,iface=c", "4");

    let server = SocketAddr::from(([198, 51, 100, 7], 53));
    let frame = |from, to| Frame::udp(from, to, &[0; 18]).to_vec();
    let crosses = |from: &mut TestPort, to: &mut TestPort, frame: Vec<u8>| {
        eventually("it crosses", || from.offer(0, &frame) && to.poll().contains(&frame));
    };
    for nth in 0..64 {
        let client = SocketAddr::from(([192, 0, 2, nth], 5000 + u16::from(nth)));
        crosses(&mut inside, &mut outside, frame(client, server));
        crosses(&mut outside, &mut inside, frame(server, client));
    }
}

fn udp(host: u8) -> impl FnOnce() -> UdpSocket {
    move || {
        let socket = UdpSocket::bind(SocketAddr::from(([192, 0, 2, host], 0))).unwrap();
        socket.set_read_timeout(Some(Duration::from_millis(300))).unwrap();
        socket
    }
}

/// Answers every datagram with `name`, until one says to stop.
fn backend(socket: UdpSocket, name: u8) -> std::thread::JoinHandle<()> {
    socket.set_read_timeout(Some(TIMEOUT)).unwrap();
    std::thread::spawn(move || {
        let mut word = [0; 16];
        while let Ok((len, from)) = pollmode_testbed::uninterrupted(|| socket.recv_from(&mut word))
            && word[..len] != *b"stop"
        {
            socket.send_to(&[name], from).unwrap();
        }
    })
}

#[test]
fn the_balancer_spreads_clients_and_leaves_a_dead_back_end() {
    let [clients, servers] = require!(two_hosts());
    let sockets = [0, 1].map(|_| servers.inside(udp(2)));
    let addresses = sockets.each_ref().map(|socket| socket.local_addr().unwrap().to_string());
    let _backends: Vec<_> =
        sockets.into_iter().zip(*b"AB").map(|(socket, name)| backend(socket, name)).collect();
    let mut example = start!("balancer", A, B, "192.0.2.9:53", &addresses[0], &addresses[1]);
    let mut lines = BufReader::new(example.0.stdout.take().unwrap()).lines().map(Result::unwrap);
    let answer = || {
        let (socket, mut name) = (clients.inside(udp(1)), [0]);
        socket.connect("192.0.2.9:53").unwrap();
        eventually("it is answered", || socket.send(b"who?").and(socket.recv(&mut name)).is_ok());
        name[0]
    };

    assert!(lines.any(|line| line == "2 of 2 back ends are healthy"));
    eventually("both answer", || [answer(), answer()] == *b"AB");
    clients.inside(udp(1)).send_to(b"stop", &addresses[0]).unwrap();
    assert!(lines.any(|line| line == "1 of 2 back ends are healthy"));
    assert!((0..20).all(|_| answer() == b'B'));
    kill_process(Pid::from_child(&example.0), Signal::INT).unwrap();
    assert!(example.0.wait().unwrap().success());
}

#[test]
fn curl_gets_a_page_from_smoltcp() {
    let [client, _] = require!(two_hosts());
    let _example = start!("http", A, "192.0.2.9/24");
    let curl = || {
        client.inside(|| {
            Command::new("curl")
                .args(["--noproxy", "*", "-sm5", "http://192.0.2.9/"])
                .output()
                .unwrap()
        })
    };
    eventually("it answers", || curl().status.success());
    for _ in 0..10 {
        assert_eq!(curl().stdout, b"Hello from pollmode!\n");
    }
}

#[test]
fn two_ends_of_the_outside_driver_make_a_cable() {
    let [a, b] = require!(two_hosts());
    run("ip link set dev lo up");
    let _one = start!("driver", A, "net_udp0,local=127.0.0.1:7001,remote=127.0.0.1:7002");
    let _other = start!("driver", B, "net_udp0,local=127.0.0.1:7002,remote=127.0.0.1:7001");
    eventually("ping crosses", || pings(&a, "192.0.2.2"));
    a.copy_to(&b, "192.0.2.2", 1 << 20);
}
